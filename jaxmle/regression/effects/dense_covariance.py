"""The covariance that a regression's random terms give its rows, as dense matrices.

A field or a kinship links all its rows, so there is no sparsity for the effects' equations to use, and a root of the
covariance only adds products of matrices. The sum of the terms is then treated as one normal vector, with an entry for
each *cell*: a set of rows that every term treats alike. Cells that no term links fall into separate blocks. A large
block's places and kinships are sent to an accelerator once, and its matrices are formed there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.covariances.precision import Entries, expand
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.formula.levels import compress
from jaxmle.numerics.arrays import pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.dense_normal import DenseNormal, Symmetric, library_of, with_diagonal
from jaxmle.objective.rows import Rows, summed
from jaxmle.policy import policy
from jaxmle.regression.effects.prior import JITTER, Covariance
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.known import KnownRootTerm
from jaxmle.regression.terms.structured import StructuredTerm
from jaxmle.regression.terms.unstructured import UnstructuredTerm
from jaxmle.tracing.xla import jitted


class MatrixJet(NamedTuple):
    """A symmetric matrix with its slopes in some coordinates. `curvature(W)` is the Hessian of sum(W * it)."""

    value: np.ndarray
    slopes: list[Symmetric]
    curvature: Callable[[np.ndarray], np.ndarray]


@pytree("from_end", "switch", "may_be_indefinite")
class StructuredPart:
    """The share of a field, or of the residuals. `entries` lists each distinct pair of places once.

    `source` (cells, cells) says which entry stands where, and one past the last is zero. It is (cells,) for a diagonal.
    """

    from_end: range  # its coordinates, as negative indices
    switch: int | None  # its place on the diagonal of the axes
    entries: Rows | Entries
    source: np.ndarray
    may_be_indefinite: bool  # as us, toep and a user's kind may, which the sum with the other parts could hide

    @classmethod
    def of(
        cls, structure: Structure, cells: Cells, codes: np.ndarray, which: np.ndarray, from_end: range, axis: int | None
    ) -> "StructuredPart":
        """For a block whose cells are in the groups `codes`, and are like those numbered `which` among `cells`."""
        distinct, which = np.unique(which, return_inverse=True)
        occupied = np.unique(codes.astype(np.int64) * len(distinct) + which)
        if structure.kind.correlation is None and len(occupied) == len(codes):
            return cls(from_end, axis, structure.entries(cells, distinct, cells, distinct), which, False)
        structure.require_dense(np.bincount(occupied // len(distinct)).max())
        left, right = np.tril_indices(len(distinct))
        firsts = which * (which + 1) // 2
        source = np.where(which[:, None] > which, firsts[:, None] + which, firsts + which[:, None])
        if (codes != codes[0]).any():
            is_linked = codes[:, None] == codes
            source[is_linked], used = compress(source[is_linked])
            source[~is_linked], left, right = len(used), left[used], right[used]
        entries = structure.entries(cells, distinct[left], cells, distinct[right])
        return cls(from_end, axis, entries, source, bool(structure.kind.per) or not structure.kind.is_stationary)

    def at(self, z: np.ndarray, axes: np.ndarray) -> MatrixJet | None:
        """The matrix at the part's coordinates `z`, or None if the term is switched off."""
        if self.switch is not None and not axes[self.switch, self.switch]:
            return None
        run: Any = jitted if isinstance(self.source, jax.Array) else partial
        value, slopes = run(StructuredPart._matrices)(self, z)
        if self.may_be_indefinite:
            slack = 1e-10 * (value.diagonal() + (value.diagonal() <= 0) * value.max())  # Variances may differ vastly.
            value += 0 * DenseNormal(with_diagonal(value.copy(), value.diagonal() + slack), ()).logdet
        return MatrixJet(value, slopes, partial(run(StructuredPart._curvature), self, z))

    def sent(self, device: Any) -> "StructuredPart":
        return jax.device_put(self, device)

    def _matrices(self, z: np.ndarray) -> tuple[np.ndarray, list[Symmetric]]:
        if isinstance(self.entries, Rows):
            value, slopes = self._of_rows(self.entries, z)
        else:
            jet = expand(self.entries, z)
            value, slopes = self._spread(jet.value), list(map(self._spread, jet.slopes))
        return with_diagonal(value, value.diagonal() * (1 + JITTER)) if value.ndim == 2 else value, slopes

    def _of_rows(self, entries: Rows, z: np.ndarray) -> tuple[np.ndarray, list[Symmetric]]:
        etas = entries.predictors(z)
        # Every entry is proportional to the variance, so one standard deviation's slope needs no pass of its own.
        is_scaled = entries.designs[0] is None
        first = entries.derivatives(etas, [(), *((k,) for k in range(is_scaled, len(etas)))])
        value, slopes = self._spread(first[()]), []
        for k, design in enumerate(entries.designs):
            if is_scaled and not k:
                slopes.append(2 * value)
            elif (rows := first.get((k,))) is None:
                slopes += [None] * len(entries.spans[k])
            else:
                slopes += map(self._spread, [rows] if design is None else rows * design.T)
        return value, slopes

    def _curvature(self, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        entries, weights = self.entries, weights.ravel() if self.source.ndim == 2 else weights.diagonal()
        of_entries = summed(self.source.ravel(), weights, entries.count + 1)[: entries.count]
        if not isinstance(entries, Rows):
            return expand(entries, z).hessian(of_entries)
        second = entries.derivatives(entries.predictors(z), [index for index in entries.indices if len(index) == 2])
        return entries.curvature(second.map(lambda rows: of_entries * rows), len(z))

    def _spread(self, entries: np.ndarray) -> np.ndarray:
        return library_of(self.source).append(entries, 0.0).take(self.source, mode="clip")


@immutable()
class UnstructuredPart:
    """The share of a term whose effects have the covariance LL' at each level, with L linear in the coordinates."""

    covariance: Covariance
    columns: np.ndarray  # what the effects multiply, in shape (width, cells)
    related: np.ndarray  # the correlation of two cells' levels: a kinship, or else whether they are the same

    @property
    def from_end(self) -> range:
        return self.covariance.from_end

    def sent(self, device: Any) -> "UnstructuredPart":
        return replace(self, related=jax.device_put(self.related, device))

    def at(self, z: np.ndarray, axes: np.ndarray) -> MatrixJet:
        """The matrix at the part's coordinates `z`."""
        padded = np.r_[z, np.zeros(-self.from_end.stop)]
        jet, width = self.covariance.at(padded, axes)[0].jet, len(self.columns)
        loadings = jet.value.reshape(width, width).T @ self.columns
        changes = jet.slopes.reshape(-1, width, width).mT @ self.columns

        def related(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            """The product left' right, entry by entry times `related`."""
            if (left == left[:, :1]).all() and (right == right[:, :1]).all():
                return self.related * (left[:, 0] @ right[:, 0])
            return self.related * library_of(self.related).matmul(left.T, right)

        def curvature(weights: np.ndarray) -> np.ndarray:
            weighted = weights * self.related
            return np.tensordot(changes @ weighted + changes @ weighted.T, changes, ((1, 2), (1, 2)))

        slopes: list[Symmetric] = [related(np.r_[change, loadings], np.r_[loadings, change]) for change in changes]
        return MatrixJet(related(loadings, loadings), slopes, curvature)


@immutable(eq=False)
class DenseBlock:
    """Some `rows` that are independent of all others, with the cell of each, and the parts of the cells' covariance."""

    rows: np.ndarray
    cells: np.ndarray
    size: int  # the number of cells
    parts: Sequence[StructuredPart | UnstructuredPart]

    def at(self, z: np.ndarray, axes: np.ndarray) -> MatrixJet:
        """The cells' covariance, as a new array, with its slopes in all the coordinates `z` of an objective."""
        total, diagonal, jets = None, np.zeros(self.size), []
        is_sent = policy().sends_covariance(self.size, len(z))
        slopes: list[Symmetric] = [None] * len(z)
        for part in self._sent if is_sent else self.parts:
            span = slice(len(z) + part.from_end.start, len(z) + part.from_end.stop)
            if jet := part.at(z[span], axes):
                slopes[span] = jet.slopes
                jets.append((span, jet.curvature))
                if jet.value.ndim == 1:
                    diagonal += np.asarray(jet.value)
                elif total is None:
                    total = jet.value
                else:
                    total += jet.value
        zeros: Any = jax.numpy.zeros if is_sent else np.zeros
        total = zeros((self.size, self.size)) if total is None else total
        total = with_diagonal(total, total.diagonal() + diagonal)

        def curvature(weights: np.ndarray) -> np.ndarray:
            hessian = np.zeros((len(z), len(z)))
            for span, of_part in jets:
                hessian[span, span] = of_part(weights)
            return hessian

        return MatrixJet(total, slopes, curvature)

    @cached_property
    def _sent(self) -> list[StructuredPart | UnstructuredPart]:
        return [part.sent(policy().devices()[0]) for part in self.parts]


def has_one_variance(residual: Structure) -> bool:
    """Whether the residuals are independent, and their variances known up to one factor."""
    return residual.kind.correlation is None and residual.has_scale and not residual.kind.has_variances


def dense_blocks(model: Specification) -> list[DenseBlock]:
    """The model's blocks, or none if its terms do not allow them or the sparse equations take less work.

    The covariance includes that of a linear model's residuals, unless they have one variance.
    """
    residual = model.residual if model.residual and not has_one_variance(model.residual) else None
    structures = [term.structure for term in model.terms if isinstance(term, StructuredTerm)]
    structures += [residual] if residual else []
    is_known = any(isinstance(term, KnownRootTerm) for term in model.terms)
    if not (structures or is_known) or any(structure.kind.window for structure in structures):
        return []
    # A matrix for each pair or lag pays only where a kinship has made the effects' equations dense too.
    if any(structure.kind.per and not (is_known and _has_full_group(structure)) for structure in structures):
        return []
    if any(isinstance(term, StructuredTerm) and term.level for term in model.terms):
        return []
    if any(type(term) not in (StructuredTerm, UnstructuredTerm, KnownRootTerm) for term in model.terms):
        return []
    sparse_work = sum(map(_dense_work, model.terms)) + (residual.dense_work / _RESIDUAL_SHARE if residual else 0)
    if sparse_work < policy().fewest_dense_cells ** 3 or len({k for term in model.terms for k in term.directions}) > 1:
        return []
    count, groups = model.frame.nrows, [_groups(term, model.frame.nrows) for term in model.terms]
    cells = np.arange(count) if residual else _combined([key for term in model.terms for key in _keys(term)])
    blocks = _components([*groups, residual.cells.codes] if residual else groups)
    sizes = np.bincount(blocks[np.unique(cells, return_index=True)[1]])
    if not policy().prefers_dense_covariance(sizes, sparse_work):
        return []
    by_block = np.split(np.argsort(blocks, kind="stable"), np.cumsum(np.bincount(blocks))[:-1])
    return [_block(model, residual, rows, cells[rows]) for rows in by_block]


def dense_step_work(blocks: Sequence[DenseBlock]) -> int:
    """The numbers that one step goes through: about three matrices of each block."""
    return sum(3 * block.size**2 for block in blocks)


# Dense residuals are inverted directly by the sparse route too, which then takes only this many times less work.
_RESIDUAL_SHARE = 8


def _block(model: Specification, residual: Structure | None, rows: np.ndarray, cells: np.ndarray) -> DenseBlock:
    _, firsts, cells = np.unique(cells, return_index=True, return_inverse=True)
    examples, parts = rows[firsts], list[StructuredPart | UnstructuredPart]()
    if residual:
        span = range(model.residual_span.start - model.spans.size, model.residual_span.stop - model.spans.size)
        parts.append(StructuredPart.of(residual, residual.cells, residual.cells.codes[rows], rows, span, None))
    for term, placement in model.placed:
        if isinstance(term, StructuredTerm):
            codes, slots = (numbers[examples].astype(np.intp) for numbers in (term.parsed.codes, term.parsed.slots))
            every = np.arange(len(term.parsed.places.points))
            places, where = Cells(0 * every, every, term.parsed.places), (placement.from_end, placement.axes.start)
            parts.append(StructuredPart.of(term.structure, places, codes, slots, *where))
        elif isinstance(term, UnstructuredTerm):
            codes = term.codes[examples]
            if isinstance(term, KnownRootTerm):
                related = term.known.matrix.take(codes, 0).take(codes, 1)
            else:
                related = 1.0 * (codes[:, None] == codes)
            parts.append(UnstructuredPart(term.covariance(placement), term.columns[:, examples], related))
    return DenseBlock(rows, cells, len(examples), parts)


def _has_full_group(structure: Structure) -> bool:
    """Whether some group has every place, so that the rows' covariance is definite only if that of the places is."""
    return bool(np.bincount(structure.cells.codes).max() == len(structure.cells.places.points))


def _dense_work(term: RandomTerm) -> float:
    """The sum of the cubes of the dense matrices' sides, which the sparse equations would hold for a term."""
    if isinstance(term, KnownRootTerm):
        return float(len(term.codes)) * (term.axis_count * term.known.root.shape[1]) ** 2
    return term.structure.dense_work if isinstance(term, StructuredTerm) else 0.0


def _groups(term: RandomTerm, count: int) -> np.ndarray:
    """A code for each row, such that the term links no rows of different codes."""
    if isinstance(term, KnownRootTerm):
        return np.zeros(count, np.intp)
    return term.codes if isinstance(term, UnstructuredTerm) else term.parsed.codes


def _keys(term: RandomTerm) -> list[np.ndarray]:
    """The columns in which two rows must agree, for a term to treat them alike."""
    return [term.codes, *term.columns] if isinstance(term, UnstructuredTerm) else [term.parsed.codes, term.parsed.slots]


def _combined(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Number the distinct combinations of some columns' values."""
    codes = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        codes = pd.factorize(codes * len(key) + pd.factorize(key)[0])[0]
    return codes


def _components(groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Number the sets of rows that are linked through a shared group in any of the `groupings`."""
    codes = compress(groupings[0])[0]
    for other in groupings[1:]:
        count = codes.max() + 1
        links = sparse.coo_array((np.ones(len(codes)), (codes, count + other)), 2 * (count + other.max() + 1,))
        codes = compress(sparse.csgraph.connected_components(links, directed=False)[1][codes])[0]
    return codes
