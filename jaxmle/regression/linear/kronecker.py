"""Several traits of related animals, by one eigendecomposition of their kinship K. It runs on the host.

If every animal has every trait, V = G ⊗ K + R ⊗ I, where G is the genetic and R the residual covariance among the
traits. With K = U diag(λ) U', multiplying each trait by U' leaves independent vectors of traits, one for each
eigenvalue, with the covariances λG + R. Write W for the inverse of this block-diagonal matrix.

A trait that an animal lacks is filled with a zero, and integrated out again. Let E pick the missing values, after the
same rotation, and let S = EWE'. For the values that were observed, and with their inverse covariance P padded by zeros,

    log det V = log det S - log det W    and    P = W - WE'S⁻¹EW.

The derivatives in the coordinates are those of `objective.dense_normal`, with this P. A step takes work in proportion
to the animals, times the square of the number of missing values if there are any.

"Traits" are the times or places of the residual structure. Vectors have the shape (..., traits, eigenvalues).
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from jaxmle.covariances.known import KnownRoot
from jaxmle.covariances.precision import expand
from jaxmle.covariances.structure import Structure
from jaxmle.numerics.arrays import pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import consecutive
from jaxmle.regression.effects.design_blocks import rows_map
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.gaussian import GramExpansion, invert
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.groups import nests
from jaxmle.regression.terms.known import RelatedTerm

# Vectors go through a product in batches of about so many numbers.
_BATCH = 2**22


@immutable(eq=False)
class TraitTable:
    """A model's rows as a table of traits by animals, with the rotation that makes the animals independent."""

    residual: Structure  # whose groups are the animals, and whose places are the traits
    known: KnownRoot
    levels: np.ndarray  # each animal's position in K
    design: np.ndarray  # (traits, width): what an animal's effects add to each of its traits

    @classmethod
    def of(cls, model: Specification) -> "TraitTable | None":
        """The table of a model whose covariance is G ⊗ K + R ⊗ I, if at least half of it is filled; or else None."""
        residual, term = model.residual if model.frame.residual else None, next(iter(model.terms), None)
        if residual is None or len(model.terms) > 1 or not isinstance(term, RelatedTerm):
            return None
        (codes, slots, places, scales, offset), block = residual.cells, term.unrelated.block
        if not isinstance(term.known, KnownRoot) or block.codes is None or scales is not None or offset is not None:
            return None
        levels, traits = nests(codes, block.codes), len(places.points)
        if levels is None or nests(block.codes, codes) is None or traits * len(levels) > 2 * len(codes):
            return None
        if traits > len(levels):  # Long series are quicker by their sparse precision.
            return None
        one_level = block._replace(count=1, codes=0 * block.codes)
        by_row, design = rows_map(one_level).gather(np.eye(block.width)).T, np.zeros((traits, block.width))
        design[slots] = by_row
        return cls(residual, term.known, levels, design) if np.allclose(design[slots], by_row, 1e-12, 1e-12) else None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.design), len(self.levels)

    @property
    def missing_count(self) -> int:
        return self.shape[0] * self.shape[1] - len(self.residual.cells.codes)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """λ and U, for the animals that have rows."""
        matrix, is_whole = self.known.matrix, np.array_equal(self.levels, np.arange(len(self.known.labels)))
        values, vectors = np.linalg.eigh(matrix if is_whole else matrix.take(self.levels, 0).take(self.levels, 1))
        return values.clip(0), vectors

    @cached_property
    def gaps(self) -> list[tuple[slice, np.ndarray]]:
        """E, trait by trait: where its missing values stand among all, and the rows of U for their animals."""
        is_missing = np.ones(self.shape, bool)
        is_missing[self.residual.cells.slots, self.residual.cells.codes] = False
        spans = (slice(span.start, span.stop) for span in consecutive(is_missing.sum(1)))
        return [(span, self.spectrum[1][lacks]) for span, lacks in zip(spans, is_missing, strict=True)]

    @cached_property
    def mixing(self) -> np.ndarray:
        """U' times the root of K. It takes the independent effects of the term's block to the rotated animals."""
        return self.spectrum[1].T @ self.known.root[self.levels]

    def rotated(self, columns: np.ndarray) -> np.ndarray:
        """Vectors (..., rows) in the table, with zeros for what is missing, times U."""
        table = np.zeros((*columns.shape[:-1], *self.shape))
        table[..., self.residual.cells.slots, self.residual.cells.codes] = columns
        return _times(table, self.spectrum[1])

    def to_rows(self, vectors: np.ndarray) -> np.ndarray:
        """The transpose of `rotated`."""
        return _times(vectors, self.spectrum[1].T)[..., self.residual.cells.slots, self.residual.cells.codes]

    def at_gaps(self, vectors: np.ndarray) -> np.ndarray:
        """E times the vectors, in shape (..., missing values)."""
        return np.concatenate([_times(vectors[..., j, :], rows.T) for j, (_, rows) in enumerate(self.gaps)], -1)

    def among_gaps(self, blocks: np.ndarray) -> np.ndarray:
        """EME', for a symmetric block-diagonal M that is given by its `blocks` (traits, traits, eigenvalues)."""
        product = np.empty(2 * [self.missing_count])
        for j, (rows, left) in enumerate(self.gaps):
            for k, (columns, right) in enumerate(self.gaps[: j + 1]):
                product[rows, columns] = (left * blocks[j, k]) @ right.T
                product[columns, rows] = product[rows, columns].T
        return product

    def diagonal_blocks(self, matrix: np.ndarray) -> np.ndarray:
        """The blocks on the diagonal of E'ME, for a symmetric matrix M. This is the transpose of `among_gaps`."""
        blocks = np.empty((self.shape[0], *self.shape))
        for j, (rows, left) in enumerate(self.gaps):
            for k, (columns, right) in enumerate(self.gaps[: j + 1]):
                blocks[j, k] = blocks[k, j] = np.einsum("mi,mi->i", matrix[rows, columns] @ right, left)
        return blocks


class TraitCovariance:
    """V at some coordinates `z`, factorized. Everything is NaN unless R is positive definite.

    Each coordinate moves either R or G. So the slope of λG + R is `slopes[k]` times λ to the `powers[k]`, 0 or 1.
    """

    def __init__(self, table: TraitTable, z: np.ndarray, prior: Prior) -> None:
        (traits, width), size, (span, jet, _) = table.design.shape, table.residual.size, prior.roots[0]
        self.table, self._genetic_span, self._root_jet = table, slice(span.start, span.stop), jet
        self._residual_jet = expand(table.residual.matrix, z[:size])
        self.root, self.residual = jet.value.reshape(width, width), self._residual_jet.value.reshape(traits, traits)
        loadings, self._changes = table.design @ self.root, table.design @ jet.slopes.reshape(-1, width, width)
        half = self._changes @ loadings.T
        self.slopes = np.concatenate([self._residual_jet.slopes.reshape(size, traits, traits), half + half.mT])
        self.powers = 1 * (np.arange(len(z)) >= size)
        self._scales = table.spectrum[0] ** np.arange(3)[:, None]

        # One basis of the traits makes both G and R diagonal. Scaled by their sum, it is sound if either is singular.
        try:
            residual_root = np.linalg.cholesky(self.residual)
            total = table.known.typical * loadings @ loadings.T + self.residual
            basis = linalg.eigh(self.residual, total)[1]
        except (np.linalg.LinAlgError, ValueError):  # The second is for entries that are not finite.
            basis = residual_root = np.full((traits, traits), np.nan)
        genetic, residual = (np.square(basis.T @ root).sum(1, keepdims=True) for root in (loadings, residual_root))
        variances = genetic * table.spectrum[0] + residual
        self._blocks = (basis[:, None] * basis) @ (1 / variances)  # of W
        self.logdet = np.log(variances).sum() - 2 * table.shape[1] * np.log(abs(np.linalg.det(basis)))
        self.rounding = np.finfo(float).eps * float((1 / variances).sum())
        of_gaps, self._gap_inverse = invert(table.among_gaps(self._blocks))  # of S
        self.logdet += of_gaps

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """P times the vectors."""
        solved, gaps = _blockwise(self._blocks, vectors), self.table.gaps
        if not self.table.missing_count:
            return solved
        filled = _times(self.table.at_gaps(solved), self._gap_inverse)
        return solved - _blockwise(self._blocks, np.stack([_times(filled[..., at], rows) for at, rows in gaps], -2))

    def expansion(self, columns: np.ndarray) -> GramExpansion:
        """log det V and the Gram matrix of the rotated `columns`, with their derivatives in the coordinates."""
        scores, (count, traits, animals) = self.solve(columns), columns.shape
        flat, diagonal = scores.reshape(-1, animals), self._blocks - self._lost  # The second has the blocks of P.
        outer = [((flat * scale) @ flat.T).reshape(count, traits, count, traits) for scale in self._scales[:2]]
        totals = np.moveaxis(diagonal @ self._scales[:2].T, -1, 0)  # the slopes of log det V in R and in G

        def along(of_both: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
            return np.concatenate([of_both(self.slopes[self.powers == power], power) for power in (0, 1)])

        def curvature(weights: np.ndarray) -> np.ndarray:
            of_entries = [totals[power] - np.einsum("ajbk,ab->jk", outer[power], weights) for power in (0, 1)]
            products = self._products(scores, np.tensordot(weights, scores, 1))
            total = self._bends(*of_entries) - self._traces() + 2 * products
            return (total + total.T) / 2

        gram = scores.reshape(count, -1) @ columns.reshape(count, -1).T
        return GramExpansion(
            self.logdet + self.rounding,  # Rounded up, so that noise far toward an edge passes for no maximum.
            (gram + gram.T) / 2,
            along(lambda slopes, power: np.tensordot(slopes, totals[power], 2)),
            along(lambda slopes, power: -np.tensordot(slopes, outer[power], ((1, 2), (1, 3)))),
            curvature,
            lambda contrast: self._products(*2 * [np.tensordot(contrast[None], scores, 1)]),
            self.rounding,
        )

    @cached_property
    def _lost(self) -> np.ndarray:
        """The blocks on the diagonal of W - P."""
        return self._sandwiched(self.table.diagonal_blocks(self._gap_inverse))

    def _sandwiched(self, blocks: np.ndarray) -> np.ndarray:
        """WMW, for a symmetric block-diagonal M."""
        return _blockwise(self._blocks, _blockwise(self._blocks, blocks).swapaxes(0, 1))

    def _products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The sum of (V_k a)' P (V_l b) over the pairs of a vector a of `left` and the same vector b of `right`."""
        total = self._block_traces(np.einsum("aji,aki->jki", left, right))
        for pair in zip(left, right, strict=True) if self.table.missing_count else ():
            moved = self.slopes @ np.stack(pair)[:, None] * self._scales[self.powers, None]
            first, second = self.table.at_gaps(_blockwise(self._blocks, moved))
            total -= first @ self._gap_inverse @ second.T
        return total

    def _block_traces(self, blocks: np.ndarray) -> np.ndarray:
        """The matrix of tr(M V_k W V_l), for a symmetric block-diagonal M."""
        moments = np.array([np.tensordot(blocks * scale, self._blocks, (2, 2)) for scale in self._scales])
        by_power = np.tensordot(np.tensordot(moments, self.slopes, ((2, 3), (1, 2))), self.slopes, ((1, 2), (1, 2)))
        return np.take_along_axis(by_power, (self.powers[:, None] + self.powers)[None], 0)[0]

    def _traces(self) -> np.ndarray:
        """The matrix of tr(P V_k P V_l). Only the part with W - P on both sides needs more than the blocks."""
        traces = self._block_traces(self._blocks - 2 * self._lost)
        relative = np.empty((len(traces), *self._gap_inverse.shape))  # S⁻¹ times the slopes of S
        for k, (slope, power) in enumerate(zip(self.slopes, self.powers, strict=True) if relative.size else ()):
            change = self._sandwiched(slope[..., None] * self._scales[power])
            np.matmul(self._gap_inverse, self.table.among_gaps(change), out=relative[k])
            products = relative[: k + 1].reshape(k + 1, -1) @ relative[k].T.ravel()
            traces[k, : k + 1] += products
            traces[:k, k] += products[:k]
        return traces

    def _bends(self, of_residual: np.ndarray, of_genetic: np.ndarray) -> np.ndarray:
        """The Hessian of the sum of R and G, each entry times its weight in these symmetric matrices."""
        design, jet, total = self.table.design, self._root_jet, np.zeros(2 * [len(self.slopes)])
        assert self._residual_jet.curvature is not None
        residual, genetic = slice(self.table.residual.size), self._genetic_span
        total[residual, residual] = self._residual_jet.curvature(of_residual.ravel())
        total[genetic, genetic] = 2 * np.tensordot(of_genetic @ self._changes, self._changes, ((1, 2), (1, 2)))
        if jet.curvature:
            total[genetic, genetic] += jet.curvature(2 * (design.T @ of_genetic @ design @ self.root).ravel())
        return total


@pytree()
class TraitEquations:
    """A `GramSource` for one response. `columns` (p + 1, traits, eigenvalues) is [X y]', rotated."""

    columns: np.ndarray
    table: TraitTable

    def expand(self, z: np.ndarray, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates `z`."""
        return TraitCovariance(self.table, z, prior).expansion(self.columns)


@immutable()
class TraitPosterior:
    """The effects b given the data, with the methods of `Posterior`.

    If b has the prior covariance Ψ and adds Zb to the rows, its mode is ΨZ'P(y - Xβ) and its covariance Ψ - ΨZ'PZΨ.
    """

    covariance: TraitCovariance
    modes: np.ndarray
    slopes: np.ndarray  # of the modes, with a row for each coordinate
    rounding: float = 0.0

    @classmethod
    def of(cls, covariance: TraitCovariance, columns: np.ndarray, coefficients: np.ndarray) -> "TraitPosterior":
        """From the rotated [X, y - Xβ]', and the slopes (coordinates, p) of X's coefficients."""
        modes = _explained(covariance, columns)
        return cls(covariance, modes[-1], -coefficients @ modes[:-1])

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Multiply dense `rows` (combinations, effects) by the covariance."""
        root = self.covariance.root
        prior = root @ root.T @ rows.reshape(*rows.shape[:-1], len(root), -1)
        return prior.reshape(rows.shape) - _explained(self.covariance, self._on_traits(prior))

    def variances(self, rows: sparse.csr_array) -> np.ndarray:
        """The variance of the combination of effects in each of the `rows` (combinations, effects)."""
        table, root, parts = self.covariance.table, self.covariance.root, [np.zeros(0)]
        for first in range(0, rows.shape[0], step := 1 + _BATCH // rows.shape[1]):
            weights = rows[first : first + step].toarray().reshape(-1, len(root), table.mixing.shape[1])
            is_used, rotated = weights.any(-1), np.zeros((*weights.shape[:2], table.shape[1]))
            rotated[is_used] = weights[is_used] @ table.mixing.T  # Most rows weigh one trait.
            moved = table.design @ root @ root.T @ rotated
            parts.append(np.square(root.T @ weights).sum((1, 2)) - (moved * self.covariance.solve(moved)).sum((1, 2)))
        return np.concatenate(parts).clip(0)

    def departure(self, rng: np.random.Generator) -> np.ndarray:
        """A draw of b less its mode: that of new effects from what new data would make of them."""
        table, root = self.covariance.table, self.covariance.root
        effects = root @ rng.standard_normal((len(root), table.mixing.shape[1]))
        noise = np.linalg.cholesky(self.covariance.residual) @ rng.standard_normal(table.shape)
        return effects.ravel() - _explained(self.covariance, self._on_traits(effects) + noise)

    def _on_traits(self, effects: np.ndarray) -> np.ndarray:
        """Z times effects (..., width, rank), rotated."""
        table = self.covariance.table
        return table.design @ _times(effects, table.mixing.T)


def _explained(covariance: TraitCovariance, vectors: np.ndarray) -> np.ndarray:
    """ΨZ'P times rotated vectors, in shape (..., effects)."""
    table, root = covariance.table, covariance.root
    effects = _times(root @ root.T @ table.design.T @ covariance.solve(vectors), table.mixing)
    return effects.reshape(*vectors.shape[:-2], -1)


def _blockwise(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """A block-diagonal matrix (traits, traits, eigenvalues) times vectors."""
    return np.einsum("jki,...ki->...ji", blocks, vectors)


def _times(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`vectors @ matrix` as one product, where NumPy would make one for each entry of the leading axes."""
    return np.tensordot(vectors, matrix, 1)
