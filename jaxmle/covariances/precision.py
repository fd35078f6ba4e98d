"""From the entries of covariance matrices to their inverses or their roots, with two derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxmle.linalg.cholesky import inverse_root, root_and_inverse
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree
from jaxmle.objective.rows import Rows, consecutive


class Jet(NamedTuple):
    """A vector that depends on some coordinates, with its first two derivatives.

    `slopes` has shape (coordinates, entries). `curvature(weights)` is the Hessian of `weights @ value`, which spares
    forming one for each entry; None stands for zero.
    """

    value: Array
    slopes: Array
    curvature: Callable[[Array], Array] | None = None

    def hessian(self, weights: Array) -> Array:
        """The `curvature` as a matrix, even where it is zero."""
        return self.curvature(weights) if self.curvature else np.zeros(2 * [len(self.slopes)])


OfRows = Callable[[Rows, Array], Array]  # evaluates some `Rows` at their coordinates


class Entries(Protocol):
    """Some entries of a covariance that are not one function of each pair of places, as `Rows` are. It is a pytree."""

    @property
    def count(self) -> int: ...

    def values(self, z: Array, of_rows: OfRows) -> Array:
        """The entries at the coordinates `z`. JAX can differentiate this, if it can `of_rows`."""

    def expand(self, z: Array) -> Jet: ...


def _row_values(rows: Rows, z: Array) -> Array:
    return rows.derivatives(rows.predictors(z), [()])[()]


def values(entries: Rows | Entries, z: Array, of_rows: OfRows = _row_values) -> Array:
    """Some entries at the coordinates `z`, without derivatives."""
    return of_rows(entries, z) if isinstance(entries, Rows) else entries.values(z, of_rows)


def expand(entries: Rows | Entries, z: Array) -> Jet:
    """The entries of a covariance at the coordinates `z`."""
    if not isinstance(entries, Rows):
        return entries.expand(z)
    derivatives = entries.derivatives(entries.predictors(z))

    def curvature(weights: Array) -> Array:
        return entries.curvature(derivatives.map(lambda rows: weights * rows), len(z))

    return Jet(derivatives[()], entries.slopes(derivatives, len(z)), curvature)


def root_of(covariance: Jet, size: int, jitter: float = 0.0) -> Jet:
    """Some L with LL' the covariance C, whose (size, size) entries are listed row by row, as are L's.

    Any root serves, so only its value is triangular. Its changes are the simplest that solve dL L' + L dL' = dC, namely
    dL = dC L⁻ᵀ / 2. Differentiating again gives d²L = (d²C - 2 dL dL') L⁻ᵀ / 2.
    """
    root, inverse = root_and_inverse(covariance.value.reshape(size, size) * (1 + jitter * np.eye(size)))
    slopes = covariance.slopes.reshape(-1, size, size) @ inverse / 2

    def curvature(weights: Array) -> Array:
        of_covariance = weights.reshape(size, size) @ inverse.T / 2
        weighted = ((of_covariance + of_covariance.T) @ slopes).reshape(len(slopes), -1)
        products = weighted @ slopes.reshape(len(slopes), -1).T
        return (covariance.curvature(of_covariance.ravel()) if covariance.curvature else 0) - products

    return Jet(root.ravel(), slopes.reshape(len(slopes), -1), curvature)


@pytree("sizes")
class Precision:
    """A sparse precision, as a signed sum of the inverses of small covariance matrices.

    Independent groups are one matrix each. A Markov chain is its pairs of neighbours, less the nodes that two share.
    Equal matrices are computed once: `entries` lists the distinct ones by their `sizes`, and `counts` says how often
    each is added or, if negative, taken away. The sum's entry at (`left`, `right`) comes from the place `source`.
    """

    entries: Rows | Entries
    sizes: tuple[int, ...]
    counts: Sequence[Array]
    left: Array
    right: Array
    source: Array

    def expand(self, z: Array) -> Jet:
        """The entries of the distinct signed inverses, and lastly the log-determinant of the whole covariance.

        For each small matrix C, with M = C⁻¹ dC, the changes are d(C⁻¹) = -M C⁻¹ and d log det C = tr M.
        """
        covariance, xp, blocks = expand(self.entries, z), namespace(z, self.counts), []
        spans = consecutive(len(counts) * size**2 for size, counts in zip(self.sizes, self.counts, strict=True))
        inverses, slopes, logdet, logdet_slopes = [], [], 0.0, 0.0
        for size, counts, span in zip(self.sizes, self.counts, spans, strict=True):
            root = inverse_root(covariance.value[span.start : span.stop].reshape(-1, size, size))
            inverse, sign = _product(root, root.mT), xp.where(counts < 0, -1.0, 1.0)[:, None, None]
            relative = _product(inverse, covariance.slopes[:, span.start : span.stop].reshape(len(z), *inverse.shape))
            inverses.append((sign * inverse).ravel())
            slopes.append(_product(relative, -sign * inverse).reshape(len(z), len(span)))
            logdet -= 2 * counts @ xp.log(root.diagonal(0, -2, -1)).sum(-1)
            logdet_slopes += relative.diagonal(0, -2, -1).sum(-1) @ counts
            blocks.append((counts[:, None, None], span, sign, inverse, relative))

        def curvature(weights: Array) -> Array:
            of_covariances, total = [], np.zeros((len(z), len(z)))
            for counts, span, sign, inverse, relative in blocks:
                of_inverse = sign * weights[span.start : span.stop].reshape(inverse.shape)
                of_logdet = weights[-1] * counts * np.eye(inverse.shape[-1])
                factor = _product(inverse, of_inverse + of_inverse.mT) - of_logdet
                of_covariances.append(_product(of_logdet - factor, inverse).ravel() / 2)
                flat = len(z), len(span)
                total = total + relative.mT.reshape(flat) @ _product(relative, factor).reshape(flat).T
            assert covariance.curvature
            return covariance.curvature(xp.concatenate(of_covariances)) + (total + total.T) / 2

        return Jet(
            xp.concatenate([*inverses, xp.reshape(logdet, 1)]),
            xp.concatenate([*slopes, xp.reshape(logdet_slopes, (len(z), 1))], 1),
            _remembering(curvature),
        )

    def squared_changes(self, entries: np.ndarray, changes: np.ndarray) -> np.ndarray | None:
        """The sum of dP P⁻¹ dP over some `changes` (directions, distinct entries) of the distinct `entries` of P.

        That has P's pattern if the small matrices share no row. Otherwise the result is None.
        """
        if np.count_nonzero(self.left == self.right) > self.left.max() + 1:
            return None
        sums, numbers = [], (len(counts) * size**2 for size, counts in zip(self.sizes, self.counts, strict=True))
        for size, span in zip(self.sizes, consecutive(numbers), strict=True):
            blocks = entries[span.start : span.stop].reshape(-1, size, size)
            whitened = changes[:, span.start : span.stop].reshape(len(changes), *blocks.shape) @ inverse_root(blocks)
            sums.append((whitened @ whitened.mT).sum(0).ravel())
        return np.concatenate(sums)[self.source]


@pytree()
class KnownPrecision:
    """A sparse precision with no parameters, laid out as `Precision` is. `values` ends in its inverse's log det."""

    values: Array
    left: Array
    right: Array
    source: Array

    def expand(self, z: Array) -> Jet:
        return Jet(self.values, np.zeros((0, len(self.values))))


def _remembering(curvature: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Keep the last result on the host. A Hessian's rows come in batches, and each asks at the same weights."""
    last: list[Array] = []

    def remembered(weights: Array) -> Array:
        if is_traced(weights):
            return curvature(weights)
        if not (last and np.array_equal(last[0], weights)):
            last[:] = weights, curvature(weights)
        return last[1]

    return remembered


def _product(left: Array, right: Array) -> Array:
    """`left @ right` for stacks of matrices. Tiny ones are quicker entry by entry."""
    if left.shape[-1] > 2:
        return left @ right
    first = left[..., 0, None] * right[..., None, 0, :]
    return first + left[..., 1, None] * right[..., None, 1, :] if left.shape[-1] == 2 else first
