"""The columns of factors with many levels, which stay sparse: each row's entry, and which columns are aliased."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.formula.basis import Basis
from jaxmle.formula.encoding import Encoding, Fill
from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.linalg import gram_of

MOST_RELATIONS = 512
# Of the columns' correlation matrix, an eigenvalue below this is zero.
_RIDGE = 1e-11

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
    relations: np.ndarray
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
        is_off = abs(rows @ self.relations) > 1e-6 * (abs(rows) @ abs(self.relations)) + 1e-6
        return (abs(rows) @ self.empty == 0) & ~is_off.any(1)

    def breaks_relation(self, encoding: Encoding, fill: Fill, raw: Raw) -> np.ndarray:
        """A mask of the new rows at which the fit does not determine the linear predictor."""
        count = len(raw[0][0])
        if not self.aliased.any():
            return np.zeros(count, bool)
        fill(slice(0, count), dense := np.empty((encoding.is_dense.sum(), count)))
        rows = sparse.hstack([sparse.csr_array(dense.T), _matrix(encoding, raw)], "csc")
        return ~self.is_estimable(rows[:, np.argsort(np.argsort(~encoding.is_dense, kind="stable"))])


def find_aliases(encoding: Encoding, basis: Basis, matrix: np.ndarray, raw: Raw) -> Wide:
    """Find the aliased columns of a design with the dense columns `matrix`, in `basis`, and the wide ones `raw`.

    Inverse iteration on the scaled Gram matrix, plus a small ridge, takes random vectors to its null space. As in a
    dense design, of two aliased columns the later one goes.
    """
    wide, is_dense = _matrix(encoding, raw), encoding.is_dense
    nrows, width = matrix.shape
    across = wide.T @ matrix
    # The levels of a single factor share no row.
    among = wide.T @ wide if len(raw) > 1 else sparse.diags_array(wide.T @ wide.data)
    gram = sparse.block_array([[among, across], [across.T, gram_of(matrix)]] if width else [[among]])
    gram, count = sparse.coo_array(gram), wide.shape[1]
    is_empty, size = gram.diagonal() == 0, gram.shape[0]
    scale, diagonal = np.sqrt(np.where(is_empty, 1, gram.diagonal())), np.arange(size)
    try:
        plan = analyse(np.r_[diagonal, gram.row], np.r_[diagonal, gram.col], size)
    except TooLargeError as error:
        raise ValueError(f"The fixed factors have too many levels that cross: {error}.") from None
    factor = factorize(plan, np.r_[_RIDGE + is_empty, gram.data / scale[gram.row] / scale[gram.col]])
    for probes in (4, 64, MOST_RELATIONS):
        vectors = np.random.default_rng(0).standard_normal((probes, size))
        for _ in range(3):
            vectors = _RIDGE * factor.solve(vectors)
        _, lengths, null = np.linalg.svd(vectors, full_matrices=False)
        if len(null := null[lengths > 1e-3]) < probes:
            break
    else:
        raise ValueError(
            f"Over {MOST_RELATIONS} columns of the formula are aliased, as when one factor of many levels is nested in "
            "another. Keep only the finer one."
        )

    # Back from the Gram matrix's order and scale to the user's columns.
    relations, sizes = np.zeros((len(is_dense), len(null))), np.zeros(len(is_dense))
    relations[~is_dense], sizes[~is_dense] = (null / scale).T[:count], scale[:count]
    relations[is_dense], sizes[is_dense] = basis.transform @ (null / scale).T[count:], basis.spread * np.sqrt(nrows)
    empty, aliased = np.zeros((2, len(is_dense)), bool)
    empty[~is_dense] = aliased[~is_dense] = is_empty[:count]
    aliased[is_dense] = basis.aliased

    # Each relation costs the last column that takes part in it, which is then eliminated from the others.
    rest = relations * sizes[:, None]
    for _ in null:
        last = np.flatnonzero(np.linalg.norm(rest, axis=1) > 1e-6)[-1]
        aliased[last], unit = True, rest[last] / np.linalg.norm(rest[last])
        rest -= np.outer(rest @ unit, unit)
    among_dense = np.zeros((len(is_dense), basis.relations.shape[1]))
    among_dense[is_dense] = basis.relations
    among_dense[:1] -= basis.centre @ basis.relations
    return Wide(aliased, empty, np.hstack([relations * np.sqrt(nrows), among_dense]), sizes / np.sqrt(nrows))


def _matrix(encoding: Encoding, raw: Raw) -> sparse.csr_array:
    """The wide blocks side by side, as a sparse matrix of shape (rows, wide columns)."""
    ends = np.cumsum([0, *(encoding.spans[k].stop - encoding.spans[k].start for k in encoding.wide)])
    columns = np.column_stack([codes + first for (codes, _), first in zip(raw, ends, strict=False)])
    values, starts = np.column_stack([values for _, values in raw]), np.arange(0, columns.size + 1, len(raw))
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(columns), ends[-1]))
