"""From the entries of covariance matrices to their inverses or their roots, with two derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import inverse_root, root_and_inverse
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.objective.rows import Rows, consecutive


class Jet(NamedTuple):
    """A vector, its slopes with a row per coordinate, and for any weights the Hessian of their product with it."""

    value: Array
    slopes: Array
    curvature: Callable[[Array], Array] | None = None


def expand(entries: Rows, z: Array) -> Jet:
    found = entries.derivatives(entries.predictors(z))

    def curvature(weights: Array) -> Array:
        return entries.curvature(found.map(lambda rows: weights * rows), len(z))

    return Jet(found[()], entries.slopes(found, len(z)), curvature)


def root_of(covariance: Jet, size: int, jitter: float = 0.0) -> Jet:
    """Some L with L L' the covariance. Any root serves, so its changes are the simplest and not triangular."""
    root, inverse = root_and_inverse(covariance.value.reshape(size, size) * (1 + jitter * np.eye(size)))
    slopes = covariance.slopes.reshape(-1, size, size) @ inverse / 2

    def curvature(weights: Array) -> Array:
        pulled = weights.reshape(size, size) @ inverse.T / 2
        own = ((pulled + pulled.T) @ slopes).reshape(len(slopes), -1) @ slopes.reshape(len(slopes), -1).T
        return (covariance.curvature(pulled.ravel()) if covariance.curvature else 0) - own

    return Jet(root.ravel(), slopes.reshape(len(slopes), -1), curvature)


@pytree("sizes")
class Precision:
    """A sparse precision, as a signed sum of the inverses of small covariance matrices.

    Independent groups are one matrix each. A Markov chain is its pairs of neighbours, less the nodes that two share.
    Equal matrices are computed once: `entries` lists the distinct ones by their `sizes`, and `counts` says how often
    each is added or, if negative, taken away. The sum's entry at (`left`, `right`) comes from the place `source`.
    """

    entries: Rows
    sizes: tuple[int, ...]
    counts: Sequence[Array]
    left: Array
    right: Array
    source: Array

    def expand(self, z: Array) -> Jet:
        """The distinct entries, and lastly the log-determinant of the covariance."""
        covariance, xp, blocks = expand(self.entries, z), namespace(z, self.counts), []
        spans = consecutive(len(counts) * size**2 for size, counts in zip(self.sizes, self.counts, strict=True))
        values, slopes, logdet, logdet_slopes = [], [], 0.0, 0.0
        for size, counts, span in zip(self.sizes, self.counts, spans, strict=True):
            root = inverse_root(covariance.value[span.start : span.stop].reshape(-1, size, size))
            inverse, sign = _product(root, root.mT), xp.where(counts < 0, -1.0, 1.0)[:, None, None]
            moved = _product(inverse, covariance.slopes[:, span.start : span.stop].reshape(len(z), -1, size, size))
            values.append((sign * inverse).ravel())
            slopes.append(_product(moved, -sign * inverse).reshape(len(z), -1))
            logdet -= 2 * counts @ xp.log(root.diagonal(0, -2, -1)).sum(-1)
            logdet_slopes += moved.diagonal(0, -2, -1).sum(-1) @ counts
            blocks.append((counts[:, None, None], span, sign, inverse, moved))

        def curvature(weights: Array) -> Array:
            pulls, total = [], 0.0
            for counts, span, sign, inverse, moved in blocks:
                own = sign * weights[span.start : span.stop].reshape(inverse.shape)
                own = _product(inverse, own + own.mT) - weights[-1] * counts * np.eye(inverse.shape[-1])
                pulls.append(_product(weights[-1] * counts * np.eye(inverse.shape[-1]) - own, inverse).ravel() / 2)
                total += moved.mT.reshape(len(z), -1) @ _product(moved, own).reshape(len(z), -1).T
            assert covariance.curvature
            return covariance.curvature(xp.concatenate(pulls)) + (total + total.T) / 2  # type: ignore[attr-defined]

        return Jet(
            xp.concatenate([*values, xp.reshape(logdet, 1)]),
            xp.concatenate([*slopes, xp.reshape(logdet_slopes, (-1, 1))], 1),
            curvature,
        )


@pytree()
class KnownPrecision:
    """The same for a matrix without parameters. `values` ends in the log-determinant of its inverse."""

    values: Array
    left: Array
    right: Array
    source: Array

    def expand(self, z: Array) -> Jet:
        return Jet(self.values, np.zeros((0, len(self.values))))


def _product(left: Array, right: Array) -> Array:
    if left.shape[-1] > 2:
        return left @ right
    return sum(left[..., k, None] * right[..., None, k, :] for k in range(left.shape[-1]))
