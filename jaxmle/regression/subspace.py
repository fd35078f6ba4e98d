"""The directions in which the coefficients of a predictor are estimated.

Two things take directions away. A coefficient that `fix=` holds turns its column into an offset. And a part of a
table, such as one group of `by=`, may leave a column redundant, as when it lacks a level. The others make up for any
value of such a coefficient, so it stays at its start, and whatever depends on it is reported as NaN.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxmle.formula.design import Design
from jaxmle.regression.limits import Limits

# A column of mean square 1 in the whole table is redundant if its residual on the earlier ones is smaller than this.
_LEFT_OVER = 1e-9
# Stands for the infinite error in a direction that nothing determines.
_VAST = 1e8


class Subspace(NamedTuple):
    """The p basis coefficients of a design's dense columns are `origin + directions @ w`, for k free numbers w."""

    origin: np.ndarray  # (p,)
    directions: np.ndarray  # (p, k), orthonormal
    log_scales: np.ndarray  # (k,); their sum turns an integral over w into one over the user's free coefficients
    undetermined: np.ndarray  # (p, r): directions that change no row

    @classmethod
    def holding(cls, design: Design, held: dict[int, float]) -> "Subspace":
        """The subspace in which some coefficients have `held` values, keyed by position among the design's names."""
        basis, kept = design.basis, ~design.basis.aliased
        columns = linalg.solve_triangular(basis.rotation[kept], np.eye(design.width))  # the user's, in the basis
        columns[:1] += basis.centre[kept]
        values = np.array([held.get(k, np.nan) for k in np.flatnonzero(design.encoding.is_dense)[kept]])
        is_free = np.isnan(values)
        directions, triangle = np.linalg.qr(columns[:, is_free])
        directions, origin = directions * np.sign(triangle.diagonal()), columns[:, ~is_free] @ values[~is_free]
        origin = origin - directions @ (directions.T @ origin)
        return cls(origin, directions, -np.log(abs(triangle.diagonal())), columns[:, :0])

    def nearest(self, coefficients: np.ndarray) -> np.ndarray:
        """Project coefficients (..., p) onto the subspace, which changes the fitted rows as little as possible."""
        return self.origin + coefficients @ self.directions @ self.directions.T

    def determined_by(self, matrix: np.ndarray) -> "Subspace":
        """Drop each direction that repeats earlier ones in the rows of `matrix` (rows, p)."""
        triangle = np.linalg.qr(matrix, mode="r") / np.sqrt(len(matrix)) @ self.directions
        kept, undetermined = list[int](), [self.undetermined]
        for k, column in enumerate(triangle.T):
            combination = np.linalg.lstsq(triangle[:, kept], column)[0]
            if np.linalg.norm(column - triangle[:, kept] @ combination) > _LEFT_OVER:
                kept.append(k)
            else:
                undetermined.append((self.directions[:, k] - self.directions[:, kept] @ combination)[:, None])
        return Subspace(self.origin, self.directions[:, kept], self.log_scales[kept], np.hstack(undetermined))


def has_full_rank(matrix: np.ndarray) -> bool:
    """Whether these rows (rows, p) are far from leaving any direction undetermined, which is quick to see."""
    return bool((np.linalg.eigvalsh(matrix.T @ matrix) > 1e-6 * len(matrix)).all())


def undetermined_limits(size: int, spaces: list[tuple[range, Subspace]]) -> Limits:
    """Make the `Limits` that mark undetermined directions, for one response of `size` coordinates.

    `spaces` pairs the coordinates of each predictor with its subspace.
    """
    axes = np.zeros((size, size))
    for span, space in spaces:
        axes[span.start : span.stop, span.start : span.start + space.undetermined.shape[1]] = space.undetermined
    return Limits(_VAST * axes[None], np.eye(size)[None], np.zeros((1, size)), np.zeros(1))
