"""A linear mixed model of crossed factors with one effect a level, reduced to one dense matrix. It runs on the host.

The largest factor's equations are diagonal. Eliminating them takes a weighted sum of fixed outer products from the
other factors' cross-products. With T = Z'V⁻¹Z, the log-determinant's slope in a factor's variance is the trace of its
block of T, and the curvature in two is minus the squared norm of theirs; the dense inverse gives both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from jaxmle.numerics.arrays import pytree
from jaxmle.policy import policy
from jaxmle.regression.gaussian import Expansion
from jaxmle.regression.prior import Prior
from jaxmle.regression.system import Block

# A standard deviation of zero is taken as this. All that is divided by it holds it as a factor, so no digit is lost.
TINY = 1e-30
# A difference from 1 that is below this has lost too many digits.
CANCELS = 1e-4


class Crossing:
    """The design's part. The largest factor's effects come first, and a symmetric matrix is its upper triangle."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        order = np.argsort([-block.count for block in blocks], kind="stable")
        counts, rows = [blocks[k].count for k in order], len(blocks[0].codes)  # type: ignore[arg-type]
        self.factors, self.first = np.repeat(order, counts), counts[0]
        self.size = len(self.factors) - self.first  # of the dense matrix
        self.members = 1.0 * (self.factors == np.arange(len(blocks))[:, None])  # the effects of each factor
        columns = np.column_stack([blocks[k].codes for k in order]) + np.cumsum([0, *counts[:-1]])
        values = np.column_stack([np.ones(rows) if (own := blocks[k].values) is None else own[0] for k in order])
        starts = np.arange(rows + 1) * len(blocks)
        self.design = sparse.csr_array((values.ravel(), columns.ravel(), starts), (rows, len(self.factors)))
        self.gram = (self.design.T @ self.design).tocsr()
        self.gram.sort_indices()
        self.lengths, self.links = self.gram.diagonal()[: self.first], self.gram[: self.first, self.first :]
        self.rest = sparse.triu(self.gram[self.first :, self.first :])

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Crossing | None":
        """Unless the blocks are of another kind, or the matrix would be mostly zeros."""
        counts = sorted(block.count for block in blocks)
        is_plain = all(own.width == 1 and own.codes is not None and not (own.is_flat or own.links) for own in blocks)
        fewest, most = policy().crossed_effects
        if not is_plain or not fewest <= sum(counts[:-1]) <= most:
            return None
        crossing = cls(blocks)
        least = policy().crossed_fill * crossing.size**2 / 2
        if not least <= np.square(np.diff(crossing.links.indptr), dtype=float).sum() / 2 <= policy().crossed_pairs:
            return None
        is_linked = np.zeros(crossing.size**2, bool)
        is_linked[crossing.products[0].indices] = True
        return crossing if np.count_nonzero(is_linked) >= least else None

    @property
    def work(self) -> int:
        """The numbers that one step goes through."""
        return self.size**2 + self.products[0].nnz + self.gram.nnz

    @cached_property
    def products(self) -> tuple[sparse.csc_array, np.ndarray]:
        """A column with the outer product of each level's links; and the levels, which come in order of degree."""
        degrees, cells, values = np.diff(self.links.indptr), [], []
        levels, index = np.argsort(degrees, kind="stable"), self.links.indices.astype(np.int32)
        for own in np.split(levels, np.flatnonzero(np.diff(degrees[levels])) + 1):
            places = self.links.indptr[own, None] + np.arange(degrees[own[0]])
            (i, j), linked, weights = np.triu_indices(places.shape[1]), index[places], self.links.data[places]
            cells.append(((linked * self.size).take(i, 1) + linked.take(j, 1)).ravel())
            values.append((weights.take(i, 1) * weights.take(j, 1)).ravel())
        starts = np.r_[0, np.cumsum((degrees * (degrees + 1) // 2)[levels])].astype(np.int32)
        parts = np.concatenate(values), np.concatenate(cells), starts
        return sparse.csc_array(parts, (self.size**2, self.first)), levels

    def outer_sum(self, weights: np.ndarray) -> np.ndarray:
        products, levels = self.products
        return (products @ weights[levels]).reshape(self.size, self.size)

    def quadratic_forms(self, upper: np.ndarray) -> np.ndarray:
        """Of each level's links."""
        (products, levels), forms = self.products, -(self.links.power(2) @ upper.diagonal())
        forms[levels] += 2 * (products.T @ upper.ravel())
        return forms


@pytree()
class Crossed:
    """`columns` is [X y]'."""

    columns: np.ndarray
    crossing: Crossing

    def expand(self, z: np.ndarray, prior: Prior) -> Expansion:
        crossing, members = self.crossing, self.crossing.members
        roots = np.array([own.jet.value[0] for own in prior.roots])
        units = np.array([own.jet.slopes[0, 0] for own in prior.roots])
        roots = np.where(abs(roots) < TINY, TINY, roots)
        at, moves = Eliminated(crossing, roots[crossing.factors]), 2 * roots * units
        effects = at.solve(crossing.design.T @ self.columns.T)
        errors, modes = self.columns - (crossing.design @ effects).T, effects / at.scale[:, None]
        # As in Henderson's equations, this form of the Gram matrix is stationary in the modes.
        gram, scores = errors @ errors.T + modes.T @ modes, members[..., None] * (modes / at.scale[:, None])
        traces, squares = members @ at.diagonal, scores.mT @ scores

        def curvature(weights: np.ndarray) -> np.ndarray:
            bend = 2 * np.einsum("kea,lea->kl", scores @ weights, np.stack([at.times(own) for own in scores]))
            slopes = traces - (squares * weights).sum((1, 2))
            return np.outer(moves, moves) * (bend - at.squared_norms()) + np.diag(2 * units**2 * slopes)

        def guess(residual: np.ndarray) -> np.ndarray:
            moved = (scores @ residual).T * moves
            return moved.T @ at.times(moved)

        return Expansion(
            at.logdet, gram, moves * traces, -moves[:, None, None] * squares, curvature, guess, at.rounding
        )


@dataclass(frozen=True)
class Eliminated:
    """Z'Z + Λ⁻², where `scale` is the diagonal of Λ. The largest factor leaves G + Λ⁻² of it, whose inverse is R."""

    crossing: Crossing
    scale: np.ndarray

    @property
    def logdet(self) -> float:
        """Of V."""
        return np.log(self._pivots).sum() + np.log(self._root.diagonal() ** 2 * self._variances).sum()

    @property
    def rounding(self) -> float:
        """The likely error of `logdet`. G is a difference of cross-products, and has their rounding errors."""
        return 4 * np.finfo(float).eps * self.crossing.rest.diagonal() @ self._inverse.diagonal()

    def solve(self, sides: np.ndarray) -> np.ndarray:
        links, weights, (head, tail) = (
            self.crossing.links,
            self._weights[:, None],
            np.split(sides, [self.crossing.first]),
        )
        tail = lapack.dpotrs(self._root, tail - links.T @ (weights * head), lower=True)[0]
        return np.vstack([weights * (head - links @ tail), tail])

    def times(self, columns: np.ndarray) -> np.ndarray:
        """T times them."""
        return self.solve(self.crossing.gram @ columns) / self.scale[:, None] ** 2

    @cached_property
    def diagonal(self) -> np.ndarray:
        """Of T."""
        own = self.crossing.lengths / self._pivots - self._forms / self._pivots**2
        return np.r_[own, self._shrinkage / self._variances]

    def squared_norms(self) -> np.ndarray:
        """Of T's block for each pair of factors."""
        crossing, pivots, inverse = self.crossing, self._pivots, self._inverse + self._inverse.T
        rest, largest = crossing.members[:, crossing.first :] / self._variances**2, crossing.members[:, 0]
        np.fill_diagonal(inverse, self._inverse.diagonal())
        product = blas.dsymm(1.0, crossing.outer_sum(pivots**-2).T, inverse.T, lower=True).T
        across, own = rest @ np.einsum("ij,ij->i", product, inverse), crossing.lengths / pivots
        own = own @ (own - 2 * self._forms / pivots**2) + np.einsum("ij,ji", product, product)
        np.fill_diagonal(inverse, self._shrinkage * self._variances)
        half = np.outer(largest, across + largest * own / 2)
        return rest @ np.square(inverse, out=inverse) @ rest.T + half + half.T

    @cached_property
    def _variances(self) -> np.ndarray:
        return self.scale[self.crossing.first :] ** 2

    @cached_property
    def _pivots(self) -> np.ndarray:
        return 1 + self.scale[0] ** 2 * self.crossing.lengths

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.scale[0] ** 2 / self._pivots

    def _gram(self) -> np.ndarray:
        """G."""
        upper, rest = self.crossing.outer_sum(-self._weights), self.crossing.rest
        upper[rest.coords] += rest.data
        return upper

    @cached_property
    def _root(self) -> np.ndarray:
        """NaN where rounding errors have left the matrix indefinite."""
        upper = self._gram()
        np.fill_diagonal(upper, upper.diagonal() + 1 / self._variances)
        root, failed = lapack.dpotrf(upper.T, lower=True, clean=False, overwrite_a=True)
        return root * np.nan if failed else root

    @cached_property
    def _inverse(self) -> np.ndarray:
        return lapack.dpotri(self._root, lower=True)[0].T

    @cached_property
    def _forms(self) -> np.ndarray:
        return self.crossing.quadratic_forms(self._inverse)

    @cached_property
    def _shrinkage(self) -> np.ndarray:
        """The diagonal of I - RΛ⁻². Where that would cancel, it is taken from RG."""
        plain = 1 - self._inverse.diagonal() / self._variances
        if (plain > CANCELS).all():
            return plain
        terms = self._gram() * self._inverse
        return np.where(plain > CANCELS, plain, terms.sum(0) + terms.sum(1) - terms.diagonal())
