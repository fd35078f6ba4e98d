"""A linear mixed model of crossed factors with one effect a level, reduced to one dense matrix. It runs on the host.

Here V = I + ZΛ²Z', where the diagonal Λ holds the standard deviations over sigma. Henderson's equations for the effects
have the matrix C = Z'Z + Λ⁻². Split Z into Z₁, of the factor with the most levels, and Z₂, of the rest. Z₁'Z₁ is
diagonal, with entries d_j. Call row j of Z₁'Z₂ the links l_j of that level, and λ the factor's entry of Λ. Eliminating
its equations leaves the dense matrix S + Λ₂⁻², whose inverse is called R. With the pivots p_j = 1 + λ² d_j,

    S = Z₂'Z₂ - Σ (λ² / p_j) l_j l_j'    and    log det V = Σ log p_j + log det(S + Λ₂⁻²) + log det Λ₂².

The outer products l_j l_j' are the same at every step, so they are formed once.

V is linear in the factors' variances. Let T = Z'V⁻¹Z and U = Z'V⁻¹[X y], with a subscript for a factor's block. The
first and second derivatives in the variances of factors k and l are

    tr T_kk    and  -|T_kl|²                          for log det V, where |.| is the Frobenius norm;
    -U_k'U_k   and  U_k' T_kl U_l + its transpose     for the Gram matrix [X y]'V⁻¹[X y].
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from jaxmle.numerics.arrays import pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.gaussian import GramExpansion
from jaxmle.running.workers import in_threads

# A standard deviation of zero is taken as this. All that is divided by it holds it as a factor, so no digit is lost.
TINY = 1e-30
# A difference from 1 that is below this has lost too many digits.
CANCELS = 1e-4
# The rows of the dense matrix that are multiplied at a time, and the dense products that cost as much as two sparse.
BAND, SPARSE_COST = 32, 12


class Crossing:
    """The cross-products of the design Z, which all responses and all steps share.

    The largest factor's effects come first, and a symmetric matrix is held as its upper triangle.
    """

    def __init__(self, blocks: Sequence[DesignBlock]) -> None:
        order = np.argsort([-block.count for block in blocks], kind="stable")
        counts = [blocks[k].count for k in order]
        codes = [block.codes for block in blocks if block.codes is not None]
        rows = len(codes[0])
        self.factors = np.repeat(order, counts)  # the factor of each effect
        self.first = counts[0]  # how many effects the largest factor has
        self.size = len(self.factors) - self.first  # of the dense matrix
        self.members = 1.0 * (self.factors == np.arange(len(blocks))[:, None])  # (factors, effects)
        columns = np.column_stack([codes[k] for k in order]) + np.cumsum([0, *counts[:-1]])
        loadings = [np.ones(rows) if block.values is None else block.values[0] for block in blocks]
        values = np.column_stack([loadings[k] for k in order])
        starts = np.arange(rows + 1) * len(blocks)
        self.design = sparse.csr_array((values.ravel(), columns.ravel(), starts), (rows, len(self.factors)))
        self.gram = (self.design.T @ self.design).tocsr()
        self.gram.sort_indices()
        self.lengths = self.gram.diagonal()[: self.first]  # the d_j
        self.links = self.gram[: self.first, self.first :]  # the l_j, as rows
        self.rest = sparse.triu(self.gram[self.first :, self.first :])  # Z₂'Z₂

    @classmethod
    def of(cls, blocks: Sequence[DesignBlock]) -> "Crossing | None":
        """Their crossing, or None if the blocks are of another kind, or S would be mostly zeros or too large."""
        counts = sorted(block.count for block in blocks)
        is_plain = all(
            block.width == 1 and block.codes is not None and not (block.is_flat or block.links) for block in blocks
        )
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
        """A matrix with a column for each flattened l_j l_j', and the level j of each column.

        The levels are sorted by their number of links, so that those with equally many are multiplied at once.
        """
        degrees, cells, values = np.diff(self.links.indptr), [], []
        levels, index = np.argsort(degrees, kind="stable"), self.links.indices.astype(np.int32)
        for alike in np.split(levels, np.flatnonzero(np.diff(degrees[levels])) + 1):
            places = self.links.indptr[alike, None] + np.arange(degrees[alike[0]])
            (i, j), linked, weights = np.triu_indices(places.shape[1]), index[places], self.links.data[places]
            cells.append(((linked * self.size).take(i, 1) + linked.take(j, 1)).ravel())
            values.append((weights.take(i, 1) * weights.take(j, 1)).ravel())
        starts = np.r_[0, np.cumsum((degrees * (degrees + 1) // 2)[levels])].astype(np.int32)
        parts = np.concatenate(values), np.concatenate(cells), starts
        return sparse.csc_array(parts, (self.size**2, self.first)), levels

    def outer_sum(self, weights: np.ndarray) -> np.ndarray:
        """The upper triangle of the sum of `weights[j]` l_j l_j'."""
        products, levels = self.products
        return (products @ weights[levels]).reshape(self.size, self.size)

    @property
    def bands(self) -> list[slice]:
        """Runs of rows of the dense matrix, each of which fits in a core's cache."""
        return [slice(start, min(start + BAND, self.size)) for start in range(0, self.size, BAND)]

    def sandwiched(self, upper: np.ndarray, pivots: np.ndarray) -> tuple[float, np.ndarray]:
        """tr(AMAM) and the diagonal of AMA, for the sum M of l_j l_j' / `pivots[j]`² and the `upper` triangle of A.

        What lies below that triangle may be overwritten.
        """
        if SPARSE_COST * self.links.nnz > self.size**2:
            whole = np.where(np.tri(self.size, dtype=bool), upper.T, upper)
            product = blas.dsymm(1.0, self.outer_sum(pivots**-2).T, whole.T, lower=True).T
            return np.einsum("ij,ji", product, product), np.einsum("ij,ij->i", product, whole)
        links, trace, diagonal = (sparse.diags_array(1 / pivots) @ self.links).tocsr(), 0.0, np.empty(self.size)
        transposed = links.T.tocsr()

        def of_band(band: slice) -> np.ndarray:
            """These columns of MA."""
            columns = np.vstack([upper[: band.start, band], upper[band, band.start :].T])
            columns[band] = np.tril(columns[band]) + np.tril(columns[band], -1).T
            linked = links @ columns
            diagonal[band] = np.einsum("ij,ij->j", linked, linked)
            return transposed @ linked

        for band, product in zip(self.bands, in_threads(of_band, self.bands), strict=True):
            upper[band.stop :, band] = product[band.stop :]  # It waits there for its mirror image.
            trace += 2 * np.einsum("ij,ji", upper[band, : band.start], product[: band.start])
            trace += np.einsum("ij,ji", product[band], product[band])
        return trace, diagonal

    def quadratic_forms(self, upper: np.ndarray) -> np.ndarray:
        """l_j' A l_j for each level j, given the `upper` triangle of a symmetric A."""
        (products, levels), forms = self.products, -(self.links.power(2) @ upper.diagonal())
        forms[levels] += 2 * (products.T @ upper.ravel())
        return forms


@pytree()
class CrossedEquations:
    """A `GramSource` for one response. `columns` (p + 1, rows) is [X y]'."""

    columns: np.ndarray
    crossing: Crossing

    def expand(self, z: np.ndarray, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates, of which each factor has one."""
        crossing, members = self.crossing, self.crossing.members
        roots = np.array([root.jet.value[0] for root in prior.roots])
        units = np.array([root.jet.slopes[0, 0] for root in prior.roots])
        roots = np.where(abs(roots) < TINY, TINY, roots)
        eliminated = EliminatedCrossing(crossing, roots[crossing.factors])
        variance_slopes = 2 * roots * units
        effects = eliminated.solve(crossing.design.T @ self.columns.T)
        errors, modes = self.columns - (crossing.design @ effects).T, effects / eliminated.scale[:, None]
        # As in Henderson's equations, this form of the Gram matrix is stationary in the modes.
        gram = errors @ errors.T + modes.T @ modes
        scores = members[..., None] * (
            modes / eliminated.scale[:, None]
        )  # the U_k, each padded with zeros to all the effects
        traces, squares = members @ eliminated.diagonal, scores.mT @ scores

        def curvature(weights: np.ndarray) -> np.ndarray:
            of_gram = 2 * np.einsum(
                "kea,lea->kl", scores @ weights, np.stack([eliminated.times(part) for part in scores])
            )
            slopes = traces - (squares * weights).sum((1, 2))
            return np.outer(variance_slopes, variance_slopes) * (of_gram - eliminated.squared_norms()) + np.diag(
                2 * units**2 * slopes
            )

        def guess(contrast: np.ndarray) -> np.ndarray:
            directions = (scores @ contrast).T * variance_slopes
            return directions.T @ eliminated.times(directions)

        return GramExpansion(
            eliminated.logdet,
            gram,
            variance_slopes * traces,
            -variance_slopes[:, None, None] * squares,
            curvature,
            guess,
            eliminated.rounding,
        )


@immutable()
class EliminatedCrossing:
    """The matrix C with its largest factor eliminated, where `scale` (effects,) is the diagonal of Λ."""

    crossing: Crossing
    scale: np.ndarray

    @property
    def logdet(self) -> float:
        """log det V."""
        return np.log(self._pivots).sum() + np.log(self._factored[1] ** 2 * self._variances).sum()

    @property
    def rounding(self) -> float:
        """The likely error of `logdet`. S is a difference of cross-products, and has their rounding errors."""
        return 4 * np.finfo(float).eps * self.crossing.rest.diagonal() @ self._inverse.diagonal()

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """C⁻¹ times `sides` (effects, columns)."""
        links, weights = self.crossing.links, self._weights[:, None]
        head, tail = np.split(sides, [self.crossing.first])
        (both, of_root), of_inverse = self._factored, self._inverse.diagonal().copy()
        np.fill_diagonal(both, of_root)
        tail = lapack.dpotrs(both.T, tail - links.T @ (weights * head))[0]
        np.fill_diagonal(both, of_inverse)
        return np.vstack([weights * (head - links @ tail), tail])

    def times(self, columns: np.ndarray) -> np.ndarray:
        """T times `columns` (effects, columns), as Λ⁻² C⁻¹ Z'Z times them."""
        return self.solve(self.crossing.gram @ columns) / self.scale[:, None] ** 2

    @cached_property
    def diagonal(self) -> np.ndarray:
        """The diagonal of T: d_j / p_j - l_j'R l_j / p_j² for the largest factor, and then that of Λ₂⁻²(I - RΛ₂⁻²)."""
        of_largest = self.crossing.lengths / self._pivots - self._forms / self._pivots**2
        return np.r_[of_largest, self._shrinkage / self._variances]

    def squared_norms(self) -> np.ndarray:
        """|T_kl|² for each pair of factors, without forming the rows of T that belong to the largest.

        Those rows enter only through the sum of l_j l_j' / p_j², and its product with R.
        """
        crossing, pivots, inverse = self.crossing, self._pivots, self._inverse
        rest, largest = crossing.members[:, crossing.first :] / self._variances**2, crossing.members[:, 0]
        plain = crossing.lengths / pivots
        among = (rest * (self._shrinkage * self._variances) ** 2) @ rest.T
        within = plain @ (plain - 2 * self._forms / pivots**2)
        trace, across = crossing.sandwiched(inverse, pivots)
        del vars(self)["_factored"]  # Its Cholesky factor is spent.
        for band in crossing.bands:
            squares = np.square(inverse[band, band.start :])
            squares[:, : len(squares)] = np.triu(squares[:, : len(squares)], 1)
            upper = rest[:, band] @ (squares @ rest[:, band.start :].T)
            among += upper + upper.T
        half = np.outer(largest, rest @ across + largest * (within + trace) / 2)
        return among + half + half.T

    @cached_property
    def _variances(self) -> np.ndarray:
        return self.scale[self.crossing.first :] ** 2

    @cached_property
    def _pivots(self) -> np.ndarray:
        return 1 + self.scale[0] ** 2 * self.crossing.lengths

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.scale[0] ** 2 / self._pivots

    def _schur_complement(self) -> np.ndarray:
        """The upper triangle of S, which is what remains of Z₂'Z₂ when the largest factor is eliminated."""
        upper, rest = self.crossing.outer_sum(-self._weights), self.crossing.rest
        upper[rest.coords] += rest.data
        return upper

    @cached_property
    def _factored(self) -> tuple[np.ndarray, np.ndarray]:
        """R in the upper triangle, and below it the Cholesky factor of S + Λ₂⁻², whose diagonal comes apart.

        They share one array, which halves the memory. They are NaN where rounding errors have left the matrix
        indefinite.
        """
        both = self._schur_complement()
        np.fill_diagonal(both, both.diagonal() + 1 / self._variances)
        if lapack.dpotrf(both.T, lower=True, clean=False, overwrite_a=True)[1]:
            return both * np.nan, np.full(len(both), np.nan)
        diagonal = both.diagonal().copy()
        for band in self.crossing.bands:
            both[band.stop :, band] = both[band, band.stop :].T
            both[band, band] += np.triu(both[band, band], 1).T
        lapack.dpotri(both.T, lower=True, overwrite_c=True)
        return both, diagonal

    @property
    def _inverse(self) -> np.ndarray:
        """R, of which only the upper triangle may be read."""
        return self._factored[0]

    @cached_property
    def _forms(self) -> np.ndarray:
        """l_j' R l_j for each level of the largest factor."""
        return self.crossing.quadratic_forms(self._inverse)

    @cached_property
    def _shrinkage(self) -> np.ndarray:
        """The diagonal of I - RΛ₂⁻². Where that would cancel, it is taken from the equal matrix RS."""
        plain = 1 - self._inverse.diagonal() / self._variances
        if (plain > CANCELS).all():
            return plain
        terms = self._schur_complement() * self._inverse
        return np.where(plain > CANCELS, plain, terms.sum(0) + terms.sum(1) - terms.diagonal())
