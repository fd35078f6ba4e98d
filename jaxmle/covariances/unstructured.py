"""The coordinates of unstructured terms such as (1 + x | g).

Each term's covariance is (axes L)(axes L)'. The axes are orthogonal, of one length within a term, and fixed during a
climb. L is lower triangular and unconstrained, so that a zero variance is an ordinary point. `theta` lists the
entries of every L.
"""

from functools import cached_property
from itertools import chain

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import consecutive


@immutable()
class Triangles:
    """The map from `theta` to a block-diagonal root. `widths` has the sides of the triangles, by grouping factor."""

    widths: tuple[tuple[int, ...], ...]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each factor's effects stand among all factors'."""
        return [slice(span.start, span.stop) for span in consecutive(map(sum, self.widths))]

    @cached_property
    def term_spans(self) -> list[slice]:
        """Where the effects of each triangle stand among all."""
        return [slice(span.start, span.stop) for span in consecutive(chain.from_iterable(self.widths))]

    @property
    def size(self) -> int:
        """The number of effects."""
        return sum(map(sum, self.widths))

    @property
    def count(self) -> int:
        """The length of `theta`."""
        return len(self.entries[0])

    @cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each entry of `theta` in the block-diagonal L of all terms."""
        pairs = [(i, j) for s in self.term_spans for i in range(s.start, s.stop) for j in range(s.start, i + 1)]
        rows, columns = np.array(pairs, int).reshape(-1, 2).T
        return rows, columns

    def root(self, theta: Array, axes: Array) -> Array:
        """axes @ L, in shape (..., size, size), for `theta` of shape (..., count)."""
        rows, columns = self.entries
        return (axes[..., : self.size, rows] * theta[..., None, :]) @ np.eye(self.size)[columns]

    def principal_axes(self, cov: np.ndarray, floor: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Axes of length 1 in which each term's L is diagonal, longest first, and theta in them.

        A Cholesky factor is ill-determined when a small pivot precedes a large one. In these axes none does.
        """
        axes, variances = np.zeros_like(cov), np.zeros(cov.shape[:-1])
        for span in self.term_spans:
            values, vectors = np.linalg.eigh(cov[..., span, span])
            variances[..., span], axes[..., span, span] = values[..., ::-1], vectors[..., ::-1]
        rows, columns = self.entries
        return axes, np.sqrt(np.maximum(variances, floor))[..., rows] * (rows == columns)

    def in_principal_axes(self, theta: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same covariance in its principal axes, which keep their lengths. Batch axes come first."""
        effects, axes = slice(self.size), axes.copy()
        lengths = np.linalg.norm(axes[..., effects, effects], axis=-1, keepdims=True)
        root = np.nan_to_num(self.root(theta, axes) / lengths)
        unit, theta = self.principal_axes(np.nan_to_num(root @ root.mT))
        axes[..., effects, effects] = unit * lengths
        return axes, theta
