"""The sparse information of the effects, H = Q + Λ' Z'WZ Λ, where the effects are b = Λu and u has precision Q.

Effects come in blocks. A block has `width` effects at each of `count` levels, and Λ repeats one small root for each
level. Z'WZ is held as a small dense matrix for each pair of levels that meet, with those pairs along the last axis.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.plan import Plan
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree
from jaxmle.numerics.dual import Dual, joined, linear
from jaxmle.objective.rows import consecutive, summed
from jaxmle.regression.stiffness import STIFF, LongAxes

Pair = tuple[int, int]


class Block(NamedTuple):
    """Row i has `values[:, i]` on the effects of level `codes[i]`, or ones if there are no values.

    With `slots` it reaches only that one effect. With no codes, `values` has a row for each level. A flat block has
    no prior: it holds fixed effects. `links` are the entries of its Q, if that is not the identity.
    """

    direction: int
    count: int  # type: ignore[assignment]
    width: int
    codes: np.ndarray | None
    values: np.ndarray | None = None
    slots: np.ndarray | None = None
    is_flat: bool = False
    links: tuple[np.ndarray, np.ndarray] | None = None

    def take(self, rows: np.ndarray | None) -> "Block":
        if rows is None:
            return self
        codes, values, slots = (None if own is None else own[..., rows] for own in self[3:6])
        return self._replace(codes=codes, values=values, slots=slots)

    @property
    def levels(self) -> np.ndarray:
        return np.arange(self.count)[:, None] if self.codes is None else self.codes[None].astype(np.intp)

    @property
    def effects(self) -> np.ndarray:
        return np.arange(self.width)[:, None] if self.slots is None else self.slots[None].astype(np.intp)


@pytree("size")
class Indexed:
    """A linear map in which row i adds up `values[:, i]` times the entries `index[:, i]`."""

    index: Array
    values: Array | None
    size: int

    def gather(self, entries: Array) -> Array:
        picked = gather(entries, self.index) if self.values is None else gather(entries, self.index) * self.values
        return picked[..., 0, :] if len(self.index) == 1 else picked.sum(-2)

    def scatter(self, rows: Array) -> Array:
        if self.values is None:
            return summed(self.index[0], rows, self.size)
        if rows.ndim > 1 and self.index.size > 10_000 and not is_traced(rows, self):
            return np.stack([self.scatter(own) for own in rows])
        return summed(self.index.ravel(), (rows[..., None, :] * self.values).reshape(*rows.shape[:-1], -1), self.size)

    def scatter_design(self, weights: Array, design: Array) -> Array:
        """Of the weights times each column, in shape (entries, columns)."""
        if self.index.size <= 10_000 or is_traced(weights, design, self):
            return self.scatter(weights * design.T).T
        values = weights if self.values is None else (weights * self.values).T.ravel()
        starts = np.arange(0, self.index.size + 1, len(self.index))
        return sparse.csc_array((values, self.index.T.ravel(), starts), (self.size, len(design))) @ design


@pytree()
class Dense:
    """The same for dense columns, or for the products of two sets of them."""

    left: Array
    right: Array | None = None

    def gather(self, entries: Array) -> Array:
        if self.right is None:
            return entries @ self.left
        return (entries.reshape(*entries.shape[:-1], len(self.left), -1) @ self.right * self.left).sum(-2)

    def scatter(self, rows: Array) -> Array:
        if self.right is None:
            return rows @ self.left.T
        return (self.left * rows[..., None, :] @ self.right.T).reshape(*rows.shape[:-1], -1)

    def scatter_design(self, weights: Array, design: Array) -> Array:
        return self.left @ (weights[:, None] * design)


@pytree("shapes", "pairs", "integrated")
class System:
    """The entries of H are Q's constant diagonal, its further entries, and then those of each pair of blocks.

    The first `integrated` effects count in the determinant. If some do not, `volume` is the plan without them.
    """

    shapes: tuple[tuple[int, int, int], ...]  # each block's direction, width and count
    pairs: tuple[Pair, ...]
    integrated: int
    maps: Sequence[Indexed | Dense]
    pair_maps: Sequence[Indexed | Dense]
    diagonal: Array
    left: Array  # of each entry
    right: Array
    on_diagonal: Array  # the entries that are
    kinds: Array  # the block of each effect
    plan: Plan
    volume: tuple[Plan, Array] | None

    @property
    def size(self) -> int:
        return len(self.diagonal)

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(own.start, own.stop) for own in consecutive(width * count for _, width, count in self.shapes)]

    @cached_property
    def pair_spans(self) -> list[slice]:
        sizes = [own.size if isinstance(own, Indexed) else len(own.left) * len(own.right) for own in self.pair_maps]  # type: ignore[arg-type]
        return [slice(own.start, own.stop) for own in consecutive(sizes, len(self.left) - sum(sizes))]

    @property
    def work(self) -> int:
        """The numbers that one factorization goes through."""
        return self.plan.storage + len(self.plan.updates) + len(self.left)

    def key(self, pair: Pair) -> Pair:
        """The two directions whose weights a pair of blocks takes."""
        first, second = sorted(self.shapes[k][0] for k in pair)
        return first, second

    def to_rows(self, effects: Dual) -> dict[int, Dual]:
        """Z b, for each direction that has effects."""
        rows: dict[int, Any] = {}
        for (direction, _, _), own, span in zip(self.shapes, self.maps, self.spans, strict=True):
            rows[direction] = linear(own.gather, effects[span]) + rows.get(direction, 0)
        return rows

    def from_rows(self, rows: Mapping[int, Dual]) -> Dual:
        return joined([linear(own.scatter, rows[shape[0]]) for shape, own in zip(self.shapes, self.maps, strict=True)])

    def from_design(self, weights: Mapping[int, Array | None], design: Array | None) -> Array:
        """Z'WX, with the weights of each direction, or None for zeros. No design is a column of ones."""

        def of_block(own: Indexed | Dense, rows: Array | None, size: int) -> Array:
            if rows is None:
                return np.zeros((size, 1 if design is None else design.shape[1]))
            return own.scatter(rows)[:, None] if design is None else own.scatter_design(rows, design)

        both = zip(self.maps, self.shapes, strict=True)
        parts = [of_block(own, weights[direction], width * count) for own, (direction, width, count) in both]
        return namespace(parts).concatenate(parts)

    def scale(self, roots: Sequence[Dual], effects: Dual, is_transposed: bool = False) -> Dual:
        """Λ or Λ' times the effects."""
        product = _left if is_transposed else lambda root, flat: _left(root.mT, flat)
        return joined([linear(product, root, effects[span]) for root, span in zip(roots, self.spans, strict=True)])

    def outer(self, left: Dual, right: Dual) -> list[Dual]:
        """The gradient of left' Λ right in each root."""

        def of_block(width: int, span: slice) -> Dual:
            shaped = lambda flat: flat.reshape(*flat.shape[:-1], width, -1)
            return linear(lambda a, b: shaped(a) @ shaped(b).mT, left[span], right[span])

        return [of_block(shape[1], span) for shape, span in zip(self.shapes, self.spans, strict=True)]

    def prior_times(self, links: Dual | None, effects: Dual) -> Dual:
        plain = linear(lambda own: own * self.diagonal, effects)
        if links is None:
            return plain
        return plain + linear(lambda values, x: times(*self.links, values, x), links, effects)

    @property
    def links(self) -> tuple[Array, Array]:
        """Where Q's further entries stand."""
        return self.left[self.size : self.pair_spans[0].start], self.right[self.size : self.pair_spans[0].start]

    def gram(self, weights: Mapping[Pair, Dual]) -> list[Dual]:
        """Z'WZ. A pair of two blocks stands for its mirror image too, and so is doubled."""
        both = zip(self.pairs, self.pair_maps, strict=True)
        return [linear(own.scatter, weights[self.key((a, b))]) * (1.0 + (a != b)) for (a, b), own in both]

    def gram_slopes(self, inverse: Sequence[Dual]) -> dict[Pair, Dual]:
        """The transpose of `gram`."""
        rows: dict[Pair, Any] = {}
        for (a, b), own, entries in zip(self.pairs, self.pair_maps, inverse, strict=True):
            rows[self.key((a, b))] = linear(own.gather, entries * (1.0 + (a != b))) + rows.get(self.key((a, b)), 0)
        return rows

    def gram_times(self, gram: Sequence[Dual], effects: Array) -> Array:
        first, values = self.pair_spans[0].start, joined([Dual(own.value) for own in gram]).value / 2
        left, right = self.left[first:], self.right[first:]
        return times(left, right, values, effects) + times(right, left, values, effects)

    def congruent(self, entries: Sequence[Dual], roots: Sequence[Dual], is_transposed: bool = False) -> list[Dual]:
        """Λ' M Λ, or Λ M Λ'."""
        roots = [linear(lambda own: own.mT, root) for root in roots] if is_transposed else roots
        return [
            linear(self._right(a), linear(_left, roots[a], own), roots[b])
            for (a, b), own in zip(self.pairs, entries, strict=True)
        ]

    def information(self, gram: Sequence[Dual], roots: Sequence[Dual], links: Dual | None) -> Dual:
        return joined([Dual(self.diagonal), *([] if links is None else [links]), *self.congruent(gram, roots)])

    def diagonal_of(self, entries: Array) -> Array:
        return summed(gather(self.left, self.on_diagonal), gather(entries, self.on_diagonal), self.size)

    def volume_of(self, entries: Array, factor: Factor) -> Factor | None:
        """The factor of the effects that are integrated out, given that of all."""
        if self.volume is None:
            return factor if self.integrated else None
        return factorize(self.volume[0], gather(entries, self.volume[1]))

    def logdet_slopes(
        self, volume: Factor, entries: Array, gram: Sequence[Dual], roots: Sequence[Dual], links: Dual | None
    ) -> tuple[list[Dual], list[Dual], Dual]:
        """The gradient of log det H in the entries of Z'WZ, in each root, and in Q's further entries."""
        may_cancel = len(self.shapes) > 1 and (is_traced(entries) or entries.max() > STIFF)
        axes = self._long_axes(gram, roots) if may_cancel else []
        inverse = Dual(volume.selected_inverse())
        if any(own and own.change is not None for own in (*gram, *roots, links)):
            moved = self.information(gram, [own.remaining for own in axes] or roots, links)
            if axes:
                prior = (
                    axes[a].prior if a == b else Dual(0 * own.value)
                    for (a, b), own in zip(self.pairs, gram, strict=True)
                )
                moved += joined([Dual(np.zeros(self.pair_spans[0].start)), *prior])
            inverse.change = volume.inverse_change((moved if self.volume is None else moved[self.volume[1]]).change)
        if self.volume is not None:
            inverse = linear(lambda part: summed(self.volume[1], part, len(self.left)), inverse)  # type: ignore[index]
        parts = [inverse[span] for span in self.pair_spans]
        parts = self.congruent(parts, [own.turn for own in axes], True) if axes else parts
        of_roots: list[Any] = [0] * len(self.shapes)
        for (a, b), own, part in zip(self.pairs, gram, parts, strict=True):
            rows, columns = self.shapes[a][1], self.shapes[b][1]
            first = linear(self._contracted(rows, 1), linear(self._right(a), own, roots[b]), part)
            of_roots[a] = first * (1.0 + (a == b)) + of_roots[a]
            if a != b:
                second = linear(self._contracted(columns, rows), linear(_left, roots[a], own), part)
                of_roots[b] = second + of_roots[b]
        for a, long in enumerate(axes):
            of_roots[a] = long.refined(of_roots[a], parts[self.pairs.index((a, a))])
        return self.congruent(parts, roots, True), of_roots, inverse[self.size : self.pair_spans[0].start]

    def _long_axes(self, gram: Sequence[Dual], roots: Sequence[Dual]) -> list[LongAxes]:
        """Only a block whose prior precision is the identity has any."""
        axes = []
        for (a, b), span, own in zip(self.pairs, self.pair_spans, gram, strict=True):
            if a == b:
                cells = slice(span.start, span.start + (span.stop - span.start) // self.shapes[a][1] ** 2)
                weight = abs(own.value).max() * self.diagonal[self.spans[a].start]
                axes.append(LongAxes.of(roots[a], weight, 1.0 * (self.left[cells] == self.right[cells])))
        return axes

    def _right(self, a: int) -> Any:
        def product(flat: Array, root: Array) -> Array:
            if root.shape[-1] == 1:
                return root[..., 0] * flat
            result = root.mT @ _columns_first(flat, self.shapes[a][1], root.shape[-1])
            result = result.reshape(*result.shape[:-1], self.shapes[a][1], -1).swapaxes(-2, -3)
            return result.reshape(*result.shape[:-3], -1)

        return product

    def _contracted(self, width: int, before: int) -> Any:
        return lambda x, y: _columns_first(x, before, width) @ _columns_first(y, before, width).mT


def _left(root: Array, flat: Array) -> Array:
    if root.shape[-1] == 1:
        return root[..., 0] * flat
    result = root.mT @ flat.reshape(*flat.shape[:-1], root.shape[-1], -1)
    return result.reshape(*result.shape[:-2], -1)


def _columns_first(flat: Array, rows: int, columns: int) -> Array:
    shaped = flat.reshape(*flat.shape[:-1], rows, columns, -1).swapaxes(-2, -3)
    return shaped.reshape(*flat.shape[:-1], columns, -1)


def times(left: Array, right: Array, values: Array, x: Array) -> Array:
    """A square sparse matrix times vectors. The values and the vectors broadcast over leading axes."""
    batch, size = np.broadcast_shapes(values.shape[:-1], x.shape[:-1]), x.shape[-1]
    if len(left) < 10_000 or namespace(left, values, x) is not np:
        return summed(left, values * gather(x, right), size)
    if values.ndim == 1:
        matrix = sparse.coo_array((values, (left, right)), (size, size))
        return (matrix @ x.reshape(-1, size).T).T.reshape(x.shape)
    values, x, result = (
        np.broadcast_to(values, (*batch, len(left))),
        np.broadcast_to(x, (*batch, size)),
        np.empty((*batch, size)),
    )
    for row in np.ndindex(batch):
        result[row] = np.bincount(left, values[row] * x[row].take(right), size)
    return result


def build_system(blocks: Sequence[Block], integrates_flat: bool, rows: tuple[Any, Any] = (None, None)) -> System:
    """Flat blocks come last. W is diagonal, or else has its entries at the pairs of `rows`."""
    spans = consecutive(block.width * block.count for block in blocks)
    size, pairs = spans[-1].stop, [(a, b) for a in range(len(blocks)) for b in range(a + 1)]
    entries = [(np.arange(size),) * 2]
    entries += [
        (own.links[0] + span.start, own.links[1] + span.start)
        for own, span in zip(blocks, spans, strict=True)
        if own.links
    ]
    pair_maps = []
    for a, b in pairs:
        first, second = blocks[a].take(rows[0]), blocks[b].take(rows[1])
        own, left, right = _pair(first, second, a == b and rows[0] is None)
        pair_maps.append(own)
        left = spans[a].start + np.arange(first.width)[:, None, None] * first.count + left
        right = spans[b].start + np.arange(second.width)[:, None] * second.count + right
        left, right = np.broadcast_arrays(left, right)
        entries.append((left.ravel(), right.ravel()))
    left, right = (np.concatenate(side) for side in zip(*entries, strict=True))
    random = sum(len(span) for block, span in zip(blocks, spans, strict=True) if not block.is_flat)
    # Minimum degree would take the small levels of each crossed factor in turn, in many rounds with much fill.
    largest = max(spans, key=len)
    try:
        plan, volume = analyse(left, right, size, first=largest), None
        if 0 < random < size and not integrates_flat:
            inside = np.flatnonzero((left < random) & (right < random))
            volume = analyse(left[inside], right[inside], random, first=largest), inside
    except TooLargeError as error:
        raise ValueError(f"The model's {size:,} effects cross too densely: {error}. Drop or pool a factor.") from None
    return System(
        tuple((block.direction, block.width, block.count) for block in blocks),
        tuple(pairs),
        size if integrates_flat else random,
        [rows_map(block) for block in blocks],
        pair_maps,
        np.repeat([float(not block.is_flat and not block.links) for block in blocks], list(map(len, spans))),
        left,
        right,
        np.flatnonzero(left == right),
        np.repeat(np.arange(len(blocks)), list(map(len, spans))),
        plan,
        volume,
    )


def rows_map(block: Block) -> Indexed | Dense:
    if block.codes is None:
        return Dense(block.values)
    return Indexed(block.effects * block.count + block.levels, block.values, block.width * block.count)


def _pair(first: Block, second: Block, is_same: bool) -> tuple[Indexed | Dense, np.ndarray, np.ndarray]:
    """The map from the rows' weights to a pair's entries, and the two levels of each cell in which they meet."""
    if first.codes is None or second.codes is None:
        keys, cells = np.arange(first.count * second.count), first.levels[:, None] * second.count + second.levels
        if first.codes is None and second.codes is None:
            return Dense(first.values, second.values), *np.divmod(keys, second.count)
    elif is_same:
        keys, cells = np.arange(first.count) * (first.count + 1), first.levels[None]
    else:
        cells, keys = pd.factorize(first.levels[0] * second.count + second.levels[0])
        cells = cells[None, None]
    index = (first.effects[:, None] * second.width + second.effects) * len(keys) + cells
    parts = [
        own
        for own in (first.values if first.values is None else first.values[:, None], second.values)
        if own is not None
    ]
    values = None if not parts else parts[0] if len(parts) == 1 else parts[0] * parts[1]
    count = index.shape[-1]
    own = Indexed(
        index.reshape(-1, count),
        None if values is None else values.reshape(-1, count),
        first.width * second.width * len(keys),
    )
    return own, *np.divmod(keys, second.count)
