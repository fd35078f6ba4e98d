"""Z, the design of a model's effects, block by block; and the maps from the rows' weights W to the entries of Z'WZ.

A block has `width` effects at each of `count` levels, in shape (width, count) flattened. Each effect adds to one linear
predictor, which is called its direction. Two levels that share a row form a cell, and a pair of blocks has a small
dense matrix of Z'WZ for each cell, with the cells along the last axis.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.formula.levels import TABLE_ROWS, compress
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree
from jaxmle.numerics.coded import Coded, Matrix, weighted_cross
from jaxmle.objective.rows import summed
from jaxmle.running.workers import in_threads

_RUN_NUMBERS = 2**18

Pair = tuple[int, int]  # of blocks, or of directions
Key = TypeVar("Key", int, Pair)


class DesignBlock(NamedTuple):
    """The columns of Z for one term. Row i has `values[:, i]`, or else ones, on the effects of level `codes[i]`.

    With `slots`, row i reaches only the effect `slots[i]` of its level. With no `codes` the block is dense, and
    `values` has a row for each level. A flat block has no prior: it holds fixed effects. `links` are the rows and
    columns of the entries of its Q, if that is not the identity. With `mixing` (levels, count), the `codes` number
    levels whose effects are those combinations of the block's, as under a dense kinship.
    """

    direction: int | tuple[int, ...]  # the linear predictor to which the effects add, or that of each effect of a level
    count: int  # type: ignore[assignment]
    width: int
    codes: np.ndarray | None
    values: np.ndarray | None = None
    slots: np.ndarray | None = None
    is_flat: bool = False
    links: tuple[np.ndarray, np.ndarray] | None = None
    mixing: np.ndarray | None = None

    def take(self, rows: np.ndarray | None) -> "DesignBlock":
        """The block on these rows, or on all for None."""
        if rows is None:
            return self
        codes, values, slots = (None if x is None else x[..., rows] for x in (self.codes, self.values, self.slots))
        return self._replace(codes=codes, values=values, slots=slots)

    @property
    def levels(self) -> np.ndarray:
        """The levels that each row reaches, in a shape that broadcasts to (reached, rows)."""
        return np.arange(self.count)[:, None] if self.codes is None else self.codes[None].astype(np.intp)

    @property
    def effects(self) -> np.ndarray:
        """The effects of a level that each row reaches, in a shape that broadcasts to (reached, rows)."""
        return np.arange(self.width)[:, None] if self.slots is None else self.slots[None].astype(np.intp)

    @property
    def directions(self) -> np.ndarray:
        """The direction of each effect or level that a row reaches."""
        return np.broadcast_to(self.direction, self.width * self.count if self.codes is None else len(self.effects))

    @property
    def unmixed(self) -> "DesignBlock":
        """The block whose effects are those of the levels themselves."""
        return self if self.mixing is None else self._replace(count=len(self.mixing), mixing=None)

    def on_levels(self, levels: np.ndarray) -> "DesignBlock":
        """A block of width 1, with a row for each of these `levels`, that gives its effect from the block's."""
        if self.mixing is None:
            return DesignBlock(0, self.count, 1, levels)
        return DesignBlock(0, self.count, 1, None, self.mixing[levels].T)


@pytree("size")
class Indexed:
    """A sparse matrix of `size` columns, whose row i has `values[:, i]`, or else ones, in the columns `index[:, i]`."""

    index: Array
    values: Array | None
    size: int

    def gather(self, entries: Array) -> Array:
        """The matrix times vectors (..., size), in shape (..., rows)."""
        if self._is_worth_compressing(entries):
            return _times_each(self._compressed, entries)
        picked = gather(entries, self.index) if self.values is None else gather(entries, self.index) * self.values
        return picked[..., 0, :] if len(self.index) == 1 else picked.sum(-2)

    def scatter(self, rows: Array) -> Array:
        """The transpose times vectors (..., rows), in shape (..., size)."""
        if self.values is None:
            return summed(self.index[0], rows, self.size)
        if self._is_worth_compressing(rows):
            return _times_each(self._compressed.T, rows)
        return summed(self.index.ravel(), (rows[..., None, :] * self.values).reshape(*rows.shape[:-1], -1), self.size)

    def scatter_design(self, weights: Array, design: Matrix) -> Array:
        """The transpose times a `design` (rows, columns) whose rows have `weights`, in shape (size, columns)."""
        if isinstance(design, Coded):
            scaled = np.broadcast_to(weights if self.values is None else weights * self.values, self.index.shape)
            sums = (design.sums_by(index, self.size, row) for index, row in zip(self.index, scaled, strict=True))
            return sum(sums, np.zeros(()))
        if self.index.size <= 10_000 or is_traced(weights, design, self):
            return self.scatter(weights * design.T).T
        return self._with_entries(weights[None] if self.values is None else weights * self.values).T @ design

    def part(self, is_kept: np.ndarray) -> "Indexed":
        """The matrix with only some of each row's entries."""
        if is_kept.all():
            return self
        assert self.values is not None
        return Indexed(self.index[is_kept], self.values[is_kept], self.size)

    def _is_worth_compressing(self, vectors: Array) -> bool:
        return self.values is not None and self.index.size > 10_000 and not is_traced(vectors, self)

    @cached_property
    def _compressed(self) -> sparse.csr_array:
        """The same matrix in SciPy's form, whose products make no temporary array with a number for each entry."""
        assert self.values is not None
        return self._with_entries(self.values)

    def _with_entries(self, entries: np.ndarray) -> sparse.csr_array:
        """SciPy's form of the matrix that has these `entries` in place of the `values`."""
        by_row = np.broadcast_to(entries, self.index.shape).T.ravel()
        return sparse.csr_array((by_row, *self._pattern), (self.index.shape[1], self.size))

    @cached_property
    def _pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns of the entries, row after row, and where each row starts among them."""
        dtype = np.dtype(np.int32 if max(self.index.size, self.size) < 2**31 else np.int64)
        return self.index.T.astype(dtype, "C").ravel(), np.arange(0, self.index.size + 1, len(self.index), dtype=dtype)


def _times_each(matrix: sparse.sparray, vectors: np.ndarray) -> np.ndarray:
    """A sparse matrix times each vector along the last axis."""
    products = np.empty((*vectors.shape[:-1], matrix.shape[0]))
    for which in np.ndindex(vectors.shape[:-1]):
        products[which] = matrix @ vectors[which]
    return products


@pytree()
class Dense:
    """A dense matrix with the methods of `Indexed`.

    Its columns are the rows of `left`, or with `right`, the elementwise products of each row of one with each of the
    other.
    """

    left: Array
    right: Array | None = None

    @property
    def size(self) -> int:
        return len(self.left) * (1 if self.right is None else len(self.right))

    def gather(self, entries: Array) -> Array:
        if self.right is None:
            return entries @ self.left
        if len(runs := self._runs(entries)) > 1:
            return np.concatenate(self._each(lambda part, _: part.gather(entries), runs), -1)
        products = entries.reshape(*entries.shape[:-1], len(self.left), -1) @ self.right
        return namespace(products).einsum("...ar,ar->...r", products, self.left)

    def scatter(self, rows: Array) -> Array:
        if self.right is None:
            return rows @ self.left.T
        if len(runs := self._runs(rows)) > 1:
            return np.sum(self._each(lambda part, run: part.scatter(rows[..., run]), runs), 0)
        if len(self.left) > len(self.right):
            return (self.left @ (self.right * rows[..., None, :]).mT).reshape(*rows.shape[:-1], -1)
        return (self.left * rows[..., None, :] @ self.right.T).reshape(*rows.shape[:-1], -1)

    def scatter_design(self, weights: Array, design: Matrix) -> Array:
        if isinstance(design, Coded):
            return weighted_cross(self.left.T, weights, design)
        return self.left @ (design.T * weights).T

    def _runs(self, vectors: Array) -> list[slice]:
        """Runs of the rows, whose products with a batch of `vectors` stay in the cache. A trace has only one."""
        assert self.right is not None
        width, nrows = max(len(self.left), len(self.right)), self.left.shape[1]
        step = max(_RUN_NUMBERS // width // max(1, math.prod(vectors.shape[:-1])), 16 * width)
        step = nrows if nrows <= 2 * step or is_traced(vectors, self) else step
        return [slice(first, first + step) for first in range(0, nrows, max(1, step))]

    def _each(self, product: Callable[["Dense", slice], Array], runs: list[slice]) -> list[Array]:
        """Apply `product` to the matrix on each run of rows, in parallel threads."""
        right = self.right
        assert right is not None
        with one_blas_thread():
            return list(in_threads(lambda run: product(Dense(self.left[:, run], right[:, run]), run), runs))


@pytree("width")
class MixedLevels:
    """A product of two matrices, with the methods of `Indexed`.

    `by_level` has `width` runs of columns, one for each effect or pair of effects. `mixing` multiplies each run.
    """

    by_level: Indexed
    mixing: Indexed | Dense
    width: int

    @property
    def size(self) -> int:
        return self.width * self.mixing.size

    def gather(self, entries: Array) -> Array:
        return self.by_level.gather(self._by_run(self.mixing.gather, entries))

    def scatter(self, rows: Array) -> Array:
        return self._by_run(self.mixing.scatter, self.by_level.scatter(rows))

    def scatter_design(self, weights: Array, design: Matrix) -> Array:
        return self._by_run(self.mixing.scatter, self.by_level.scatter_design(weights, design).T).T

    def _by_run(self, product: Callable[[Array], Array], vectors: Array) -> Array:
        batch = vectors.shape[:-1]
        runs = product(vectors.reshape(*batch, self.width, vectors.shape[-1] // self.width))
        return runs.reshape(*batch, self.width * runs.shape[-1])


RowMap = Indexed | Dense | MixedLevels


def rows_map(block: DesignBlock) -> Indexed | Dense:
    """The part of Z for a block that has one direction and no mixing."""
    if block.codes is None:
        assert block.values is not None
        return Dense(block.values)
    return Indexed(block.effects * block.count + block.levels, block.values, block.width * block.count)


def rows_maps(block: DesignBlock) -> Mapping[int, RowMap]:
    """Any block's part of Z, for each direction to which its effects add."""
    mixing = None if block.mixing is None else Dense(block.mixing.T)
    return _by_key(rows_map(block.unmixed), block.directions.tolist(), mixing, block.width)


def _by_key(whole: Indexed | Dense, keys: list[Key], mixing: Indexed | Dense | None, width: int) -> dict[Key, RowMap]:
    """Split a map among the directions or pairs of them, of which `keys` has one for each entry of a row."""
    if isinstance(whole, Dense):
        return {keys[0]: whole}
    parts = {key: whole.part(np.array([other == key for other in keys])) for key in sorted(set(keys))}
    return {key: part if mixing is None else MixedLevels(part, mixing, width) for key, part in parts.items()}


def pair_maps_of(first: DesignBlock, second: DesignBlock, is_same: bool) -> tuple[Mapping[Pair, RowMap], Array, Array]:
    """The maps from the rows' weights to a pair's entries, and the two levels of each cell in which they meet."""
    (whole, left, right), mixing = _cells(first.unmixed, second.unmixed, is_same), None
    if first.mixing is not None or second.mixing is not None:
        mixing, left, right = _cells(first.on_levels(left), second.on_levels(right), False)
    # A dense block has one direction, however many entries a row has in it.
    reached = [block.directions[: 1 if isinstance(whole, Dense) else None].tolist() for block in (first, second)]
    keys = [(min(a, b), max(a, b)) for a in reached[0] for b in reached[1]]
    return _by_key(whole, keys, mixing, first.width * second.width), left, right


def _cells(first: DesignBlock, second: DesignBlock, is_same: bool) -> tuple[Indexed | Dense, np.ndarray, np.ndarray]:
    """`pair_maps_of` for blocks without mixing, with one map for all their directions."""
    if first.codes is None or second.codes is None:
        keys, cells = np.arange(first.count * second.count), first.levels[:, None] * second.count + second.levels
        if first.codes is None and second.codes is None:
            # The entries are listed by the two effects, and then by the two levels.
            slow, fast = (second, first) if first.count > 1 and second.width > 1 else (first, second)
            assert slow.values is not None
            return Dense(slow.values, fast.values), *np.divmod(keys, second.count)
    elif is_same:
        keys, cells = np.arange(first.count) * (first.count + 1), first.levels[None]
    else:
        is_dense = first.count * second.count <= TABLE_ROWS * len(first.codes)
        cells, keys = (compress if is_dense else pd.factorize)(first.levels[0] * second.count + second.levels[0])
        cells = cells.astype(np.intp, copy=False)
        cells = cells[None, None]
    index = (first.effects[:, None] * second.width + second.effects) * len(keys) + cells
    if first.values is None:
        values = second.values
    elif second.values is None:
        values = first.values[:, None]
    else:
        values = first.values[:, None] * second.values
    count, size = index.shape[-1], first.width * second.width * len(keys)
    pair_map = Indexed(index.reshape(-1, count), None if values is None else values.reshape(-1, count), size)
    return pair_map, *np.divmod(keys, second.count)
