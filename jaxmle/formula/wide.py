"""The columns of factors with many levels, which stay sparse: each row's entry, and which columns are aliased."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.formula.basis import Basis
from jaxmle.formula.encoding import Encoding, Fill, width
from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.schur import SchurFactor, SchurPlan
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.coded import Matrix, mean_square, sums_by

MOST_RELATIONS = 512
# Of the columns' correlation matrix, an eigenvalue below this may be zero.
_RIDGE = 1e-11
# A combination of columns of unit length is zero if it is shorter than this.
_DEPENDENT = 1e-7
# Where factors are so weakly linked that more steps would be needed, their factorization is sparse and quick.
_MOST_ITERATIONS = 50

Raw = Sequence[tuple[np.ndarray, np.ndarray]]  # for each wide block, each row's column and its value there


class Indicator(NamedTuple):
    """A block of `count` columns, in which row i has `values[i]` in column `codes[i]` and zero elsewhere."""

    codes: np.ndarray
    values: np.ndarray
    count: int  # type: ignore[assignment]


class Wide(NamedTuple):
    """What is aliased in a design with wide blocks. Each array has a first axis over all its columns, dense or not.

    On the fitted rows, the `empty` columns are zero, and so is the design times `relations`. `spread` is each column's
    root mean square, about its centre if it is dense.
    """

    aliased: np.ndarray
    empty: np.ndarray
    relations: sparse.csr_array
    spread: np.ndarray

    def indicators(self, encoding: Encoding, raw: Raw) -> Iterator[Indicator]:
        """The wide blocks without their aliased columns."""
        for k, (codes, values) in zip(encoding.wide, raw, strict=True):
            if (is_kept := ~self.aliased[encoding.spans[k]]).all():
                yield Indicator(codes, values, len(is_kept))
            elif is_kept.any():
                yield Indicator((np.cumsum(is_kept) - 1).clip(0)[codes], values * is_kept[codes], int(is_kept.sum()))

    def is_estimable(self, rows: np.ndarray | sparse.sparray) -> np.ndarray:
        """Whether the fit determines the linear predictor at each of these rows of the design."""
        is_off = abs(rows @ self.relations) - 1e-6 * (abs(rows) @ abs(self.relations)) > 1e-6
        return (abs(rows) @ self.empty == 0) & (is_off.sum(1) == 0)

    def breaks_relation(self, encoding: Encoding, fill: Fill, raw: Raw) -> np.ndarray:
        """A mask of the new rows at which the fit does not determine the linear predictor."""
        count = len(raw[0][0])
        if not self.aliased.any():
            return np.zeros(count, bool)
        fill(slice(0, count), dense := np.empty((encoding.is_dense.sum(), count)))
        rows = sparse.hstack([sparse.csr_array(dense.T), _matrix(encoding, raw)], "csc")
        return ~self.is_estimable(rows[:, np.argsort(np.argsort(~encoding.is_dense, kind="stable"))])


def find_aliases(encoding: Encoding, basis: Basis, matrix: Matrix, raw: Raw) -> Wide:
    """Find the aliased columns of a design with the dense columns `matrix`, in `basis`, and the wide ones `raw`.

    As in a dense design, of two aliased columns the later one goes. The Gram matrix has the wide columns first.
    """
    is_dense, nrows = encoding.is_dense, len(matrix)
    blocks = [Indicator(*pair, width(encoding.blocks[k])) for pair, k in zip(raw, encoding.wide, strict=True)]
    gram, count, wide_places = _Gram.of(blocks, matrix), sum(block.count for block in blocks), np.flatnonzero(~is_dense)
    empty, aliased, sizes = np.zeros(len(is_dense), bool), np.zeros(len(is_dense), bool), np.zeros(len(is_dense))
    empty[~is_dense], sizes[~is_dense] = gram.is_empty[:count], gram.scale[:count]
    aliased[is_dense], sizes[is_dense] = basis.aliased, basis.spread * np.sqrt(nrows)
    null, of_islands = np.zeros((0, len(gram.scale))), list[sparse.csc_array]()
    if not gram.has_full_rank():
        starts = np.cumsum([0, *(block.count for block in blocks)])
        for a, b in itertools.combinations(range(len(blocks)), 2):
            relations, is_kept = _islands(blocks[a], blocks[b])
            blocks[b] = blocks[b]._replace(values=blocks[b].values * is_kept[blocks[b].codes])
            places = wide_places[np.r_[starts[a] : starts[a + 1], starts[b] : starts[b + 1]]]
            of_islands.append(sparse.eye_array(len(is_dense), format="csc")[:, places] @ relations)
        if any(relations.shape[1] for relations in of_islands):
            gram = _Gram.of(blocks, matrix)
        largest = int(np.argmax(np.diff(starts)))
        null = gram.null_space(range(starts[largest], starts[largest + 1]))
        null = _met_by_rows(null, gram.scale, blocks, matrix)
    aliased[~is_dense] = gram.is_empty[:count]

    # Back from the Gram matrix's order and scale to the user's columns.
    others, null = np.zeros((len(is_dense), len(null))), (null / gram.scale).T
    others[~is_dense], others[is_dense] = null[:count], basis.transform @ null[count:]
    # Each relation costs the last column that takes part in it, which is then eliminated from the others.
    rest = others * sizes[:, None]
    for _ in null.T:
        last = np.flatnonzero(np.linalg.norm(rest, axis=1) > 1e-6)[-1]
        aliased[last], unit = True, rest[last] / np.linalg.norm(rest[last])
        rest -= np.outer(rest @ unit, unit)
    among_dense = np.zeros((len(is_dense), basis.relations.shape[1]))
    among_dense[is_dense] = basis.relations
    among_dense[:1] -= basis.centre @ basis.relations
    every = [*of_islands, sparse.csc_array(np.hstack([others * np.sqrt(nrows), among_dense]))]
    return Wide(aliased, empty, sparse.hstack(every, "csr"), sizes / np.sqrt(nrows))


class _Gram(NamedTuple):
    """The cross-product of a design, whose columns are divided by their lengths `scale`.

    It is I + U + U', with U the strict `upper` triangle. An empty column counts as independent of the others.
    """

    upper: sparse.coo_array
    scale: np.ndarray
    is_empty: np.ndarray

    @classmethod
    def of(cls, blocks: Sequence[Indicator], matrix: Matrix) -> "_Gram":
        """The Gram matrix of the wide `blocks` and then the dense `matrix`, by counting."""
        starts = np.cumsum([0, *(block.count for block in blocks)])
        among = mean_square(matrix) * len(matrix)
        squares = [*(np.bincount(block.codes, block.values**2, block.count) for block in blocks), among.diagonal()]
        is_empty = (diagonal := np.concatenate(squares)) == 0
        scale = np.sqrt(diagonal + is_empty)
        across = [sums_by(matrix, block.codes, block.count, block.values) for block in blocks]
        dense = sparse.coo_array(np.vstack([*across, np.triu(among, 1)]) / scale[:, None] / scale[starts[-1] :])
        # The levels of one factor share no row. Each row is an entry for each pair of factors, and repeats add up.
        places = [np.add(block.codes, start, dtype=np.int32) for block, start in zip(blocks, starts, strict=False)]
        scaled = [block.values / scale[at] for block, at in zip(blocks, places, strict=True)] if blocks[1:] else []
        entries = [(dense.data, dense.row, dense.col + np.int32(starts[-1]))]
        entries += [(scaled[a] * scaled[b], places[a], places[b]) for b in range(len(blocks)) for a in range(b)]
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return cls(sparse.coo_array((values, (rows, columns)), (len(scale),) * 2), scale, is_empty)

    def has_full_rank(self) -> bool:
        """True if a few steps of conjugate gradients recover a random vector from its product with the matrix.

        They could not recover its part in a null space. False leaves the question open.
        """
        upper, lower = self.upper, self.upper.T
        gram = sparse.linalg.LinearOperator(upper.shape, lambda x: x + upper @ x + lower @ x, dtype=float)
        vector = np.random.default_rng(0).standard_normal(len(self.scale))
        with np.errstate(all="ignore"):
            recovered, _ = sparse.linalg.cg(gram, gram @ vector, rtol=1e-11, maxiter=_MOST_ITERATIONS)
        return bool(np.linalg.norm(recovered - vector) < 1e-6)

    def null_space(self, first: range) -> np.ndarray:
        """Orthonormal rows that span the null space. The columns in `first` are eliminated first.

        Inverse iteration on the matrix, plus a small ridge, takes random vectors to that space.
        """
        size, upper = len(self.scale), self.upper.tocsr().tocoo()
        upper.eliminate_zeros()
        rows, columns = np.r_[:size, upper.row], np.r_[:size, upper.col]
        values, schur = np.r_[np.full(size, 1 + _RIDGE), 2 * upper.data], SchurPlan.of(rows, columns, size, first)
        try:
            factor = (
                SchurFactor(schur, values) if schur else factorize(analyse(rows, columns, size, first=first), values)
            )
        except TooLargeError as error:
            raise ValueError(f"The fixed factors have too many levels that cross: {error}.") from None
        for probes in (4, 64, MOST_RELATIONS):
            vectors = np.random.default_rng(0).standard_normal((probes, size))
            for _ in range(3):
                vectors = _RIDGE * factor.solve(vectors)
            _, lengths, null = np.linalg.svd(vectors, full_matrices=False)
            if len(null := null[lengths > 1e-3]) < probes:
                return null
        raise ValueError(
            f"Over {MOST_RELATIONS} columns of the formula are aliased, as when a slope for each of many levels is "
            "constant within them. Leave out the term that the others determine."
        )


def _met_by_rows(null: np.ndarray, scale: np.ndarray, blocks: Sequence[Indicator], matrix: Matrix) -> np.ndarray:
    """The part of the Gram matrix's `null` space that the design itself takes to zero.

    That matrix squares lengths, so it takes a slope that varies little within levels, such as a time, for aliased.
    """
    *of_blocks, of_dense = np.split((null / scale).T, np.cumsum([block.count for block in blocks]))
    squares, step = np.zeros((len(null), len(null))), 2**18 // max(1, len(null))
    for rows in (slice(first, first + step) for first in range(0, len(matrix) * bool(len(null)), step)):
        residuals = matrix[rows] @ of_dense
        for block, weights in zip(blocks, of_blocks, strict=True):
            residuals += block.values[rows, None] * weights[block.codes[rows]]
        squares += residuals.T @ residuals
    values, vectors = np.linalg.eigh(squares)
    return vectors[:, values < _DEPENDENT**2].T @ null


def _islands(first: Indicator, second: Indicator) -> tuple[sparse.csc_array, np.ndarray]:
    """The relations between two blocks whose levels fall into sets that share no row with the rest.

    In such an island, as of some firms and all their workers, the columns of one block add up to those of the other.
    Returns a column of weights on both blocks for each island, and a mask of the columns of `second` to keep, which
    are all but the last of each island.
    """
    size, is_link = first.count + second.count, (first.values == second.values) & (first.values != 0)
    ends = first.codes, second.codes + first.count
    links = sparse.coo_array((np.ones(is_link.sum(), bool), (ends[0][is_link], ends[1][is_link])), (size, size))
    count, labels = sparse.csgraph.connected_components(links, directed=False)
    is_island = np.bincount(labels, minlength=count) > 1
    for block, end in zip((first, second), ends, strict=True):
        is_island[labels[end[~is_link & (block.values != 0)]]] = False
    members, last = np.flatnonzero(is_island[labels]), np.zeros(count, int)
    np.maximum.at(last, labels[members], members)
    entries = np.where(members < first.count, 1.0, -1.0), (members, (np.cumsum(is_island) - 1)[labels[members]])
    return sparse.csc_array(entries, (size, is_island.sum())), ~np.isin(np.arange(first.count, size), last[is_island])


def _matrix(encoding: Encoding, raw: Raw) -> sparse.csr_array:
    """The wide blocks side by side, as a sparse matrix of shape (rows, wide columns)."""
    ends = np.cumsum([0, *(encoding.spans[k].stop - encoding.spans[k].start for k in encoding.wide)])
    columns = np.column_stack([codes + first for (codes, _), first in zip(raw, ends, strict=False)])
    values, starts = np.column_stack([values for _, values in raw]), np.arange(0, columns.size + 1, len(raw))
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(columns), ends[-1]))
