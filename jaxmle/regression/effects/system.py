"""The sparse information matrix of a model's effects, H = Q + Λ' Z'WZ Λ, and the derivatives of its log-determinant.

The effects are b = Λu, where u has the precision Q (Bates, Mächler, Bolker and Walker, 2015). Z takes them to the rows'
linear predictors, which are called directions, and W holds the rows' weights.

Effects come in blocks. A block has `width` effects at each of `count` levels, in shape (width, count) flattened, and Λ
repeats one small root for each level. Two levels that share a row form a cell, and Z'WZ is held as a small dense matrix
for each cell, with the cells along the last axis. Vectors run along the last axis too.

With A = Z'WZ, the differential of the log-determinant is

    d log det H = tr(H⁻¹ dH) = tr(H⁻¹ dQ) + tr(Λ H⁻¹ Λ' dA) + 2 tr(H⁻¹ Λ'A dΛ).

It needs H⁻¹ only where H has an entry, and the factor gives those without the rest (Takahashi, Fagan and Chen, 1973).
The arguments are `Dual` numbers, so the code for this gradient also gives rows of the Hessian.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import cast

import numpy as np
from scipy import sparse

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.iterative import IterativePlan, Probed
from jaxmle.linalg.plan import Plan
from jaxmle.linalg.schur import SchurFactor, SchurPlan
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree
from jaxmle.numerics.coded import Matrix
from jaxmle.numerics.dual import Dual, joined, linear
from jaxmle.objective.rows import consecutive, summed
from jaxmle.regression.effects.design_blocks import DesignBlock, Indexed, Key, Pair, RowMap, pair_maps_of, rows_maps
from jaxmle.regression.effects.stiffness import STIFF, LongAxes

# The most effects in blocks with a `mixing`, all of which meet in H.
MOST_MIXED = 6000


@pytree("shapes", "pairs", "integrated")
class System:
    """The pattern of H, and the products with Z, Λ and Q. It holds nothing that depends on the coordinates.

    H is a list of entries, which add up where they coincide: Q's constant diagonal, Q's further entries, and then those
    of each pair of blocks. In the methods, `roots` has each block's root, `links` the values of Q's further entries,
    and `gram` each pair's entries of Z'WZ.
    """

    shapes: tuple[tuple[int, int], ...]  # each block's width and count
    pairs: tuple[Pair, ...]  # the pairs of blocks (a, b) with a >= b
    integrated: int  # how many effects, from the first on, count in the determinant
    maps: Sequence[Mapping[int, RowMap]]  # each block's part of Z, by direction
    pair_maps: Sequence[Mapping[Pair, RowMap]]  # between the weights of two directions and each pair's entries of Z'WZ
    diagonal: Array  # Q's constant diagonal: 1 for an independent random effect, and otherwise 0
    left: Array  # the row of each entry of H
    right: Array  # and its column
    on_diagonal: Array  # the positions of the entries that lie on the diagonal
    kinds: Array  # the block of each effect
    plan: Plan | IterativePlan | SchurPlan  # for the factorization of H
    volume: tuple[Plan, Array] | None  # if only some effects are integrated out, their plan and their entries

    @property
    def size(self) -> int:
        return len(self.diagonal)

    @cached_property
    def spans(self) -> list[slice]:
        """The place of each block among the effects."""
        return [slice(span.start, span.stop) for span in consecutive(width * count for width, count in self.shapes)]

    @cached_property
    def pair_spans(self) -> list[slice]:
        """The place of each pair of blocks among the entries of H."""
        sizes = [next(iter(maps.values())).size for maps in self.pair_maps]
        return [slice(span.start, span.stop) for span in consecutive(sizes, len(self.left) - sum(sizes))]

    @property
    def work(self) -> int:
        """The numbers that one factorization goes through."""
        return self.plan.storage + len(self.plan.updates) + len(self.left)

    @property
    def directions(self) -> list[int]:
        """The directions that have effects, in order."""
        return sorted({direction for maps in self.maps for direction in maps})

    @property
    def indexed(self) -> list[Indexed | None]:
        """For each block in which a row reaches only one level, its part of Z in some direction; and otherwise None."""
        return [z_map if isinstance(z_map := next(iter(maps.values())), Indexed) else None for maps in self.maps]

    def to_rows(self, effects: Dual) -> dict[int, Dual]:
        """Z times the effects, for each direction that has any."""
        rows: dict[int, Dual] = {}
        for maps, span in zip(self.maps, self.spans, strict=True):
            for direction, z_map in maps.items():
                rows[direction] = linear(z_map.gather, effects[span]) + rows.get(direction, 0)
        return rows

    def from_rows(self, rows: Mapping[int, Dual]) -> Dual:
        """Z' times a vector over the rows for each direction. It is the transpose of `to_rows`."""
        return joined([_scattered(maps, rows) for maps in self.maps])

    def from_design(self, weights: Mapping[int, Array | None], design: Matrix | None) -> Array:
        """Z'WX, with the weights of each direction, or None for zeros. No design is a column of ones."""

        def of_map(z_map: RowMap, rows: Array | None) -> Array:
            if rows is None:
                return np.zeros((z_map.size, 1 if design is None else design.shape[1]))
            return z_map.scatter(rows)[:, None] if design is None else z_map.scatter_design(rows, design)

        parts = [reduce(add, (of_map(z_map, weights[k]) for k, z_map in maps.items())) for maps in self.maps]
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

        return [of_block(width, span) for (width, _), span in zip(self.shapes, self.spans, strict=True)]

    def prior_times(self, links: Dual | None, effects: Dual) -> Dual:
        """Q times the effects."""
        plain = linear(lambda x: x * self.diagonal, effects)
        if links is None:
            return plain
        return plain + linear(lambda values, x: times(*self.links, values, x), links, effects)

    @property
    def links(self) -> tuple[Array, Array]:
        """The rows and the columns of Q's further entries."""
        return self.left[self.size : self.pair_spans[0].start], self.right[self.size : self.pair_spans[0].start]

    def gram(self, weights: Mapping[Pair, Dual]) -> list[Dual]:
        """Z'WZ, from the rows' `weights` for each pair of directions.

        A pair of two different blocks stands for its mirror image too, and so is doubled.
        """
        both = zip(self.pairs, self.pair_maps, strict=True)
        return [_scattered(maps, weights) * (1.0 + (a != b)) for (a, b), maps in both]

    def gram_slopes(self, inverse: Sequence[Dual]) -> dict[Pair, Dual]:
        """The transpose of `gram`: it takes a gradient in the entries of Z'WZ to one in the rows' weights."""
        rows: dict[Pair, Dual] = {}
        for (a, b), maps, entries in zip(self.pairs, self.pair_maps, inverse, strict=True):
            for key, pair_map in maps.items():
                rows[key] = linear(pair_map.gather, entries * (1.0 + (a != b))) + rows.get(key, 0)
        return rows

    def gram_times(self, gram: Sequence[Dual], effects: Array) -> Array:
        """Z'WZ times vectors of effects."""
        first, values = self.pair_spans[0].start, joined([Dual(of_pair.value) for of_pair in gram]).value / 2
        left, right = self.left[first:], self.right[first:]
        return times(left, right, values, effects) + times(right, left, values, effects)

    def congruent(self, entries: Sequence[Dual], roots: Sequence[Dual], is_transposed: bool = False) -> list[Dual]:
        """Λ'MΛ, or ΛMΛ' if `is_transposed`, for a matrix M that is given by its `entries` for each pair of blocks."""
        roots = [linear(lambda matrix: matrix.mT, root) for root in roots] if is_transposed else roots
        return [
            linear(self._right(a), linear(_left, roots[a], of_pair), roots[b])
            for (a, b), of_pair in zip(self.pairs, entries, strict=True)
        ]

    def information(self, gram: Sequence[Dual], roots: Sequence[Dual], links: Dual | None) -> Dual:
        """The entries of H."""
        return joined([Dual(self.diagonal), *([] if links is None else [links]), *self.congruent(gram, roots)])

    def diagonal_of(self, entries: Array) -> Array:
        """The diagonal of the matrix with these entries."""
        return summed(gather(self.left, self.on_diagonal), gather(entries, self.on_diagonal), self.size)

    def factor(self, entries: Array, numbers: Array | None = None) -> Factor:
        """The factor of H, or its iterative stand-in. `numbers` are the factor's, if a search has just found them."""
        if isinstance(self.plan, IterativePlan):
            return cast(Factor, Probed(self.plan, entries))
        if isinstance(self.plan, SchurPlan):
            return cast(Factor, SchurFactor(self.plan, entries, numbers))
        return factorize(self.plan, entries) if numbers is None else Factor(self.plan, numbers)

    def iterative(self, probes: int) -> "System":
        """The same system by iterative algebra, with so many random `probes`. All its effects are integrated out."""
        both = zip(self.shapes, self.indexed, strict=True)
        shapes = [(width, count) if z_map else (width * count, 1) for (width, count), z_map in both]
        return replace(self, plan=IterativePlan.of(self.left, self.right, shapes, probes))

    def volume_of(self, entries: Array, factor: Factor) -> Factor | None:
        """The factor of the effects that are integrated out, given that of all."""
        if self.volume is None:
            return factor if self.integrated else None
        return factorize(self.volume[0], gather(entries, self.volume[1]))

    def logdet_slopes(
        self,
        volume: Factor,
        entries: Array,
        gram: Sequence[Dual],
        roots: Sequence[Dual],
        links: Dual | None,
        deferred: np.ndarray | None = None,
    ) -> tuple[list[Dual], list[Dual], Dual]:
        """The gradient of log det H in the entries of Z'WZ, in each root, and in Q's further entries.

        `entries` are those of H, and `volume` is the factor from `volume_of`. Each gradient has its changes along those
        of `gram`, `roots` and `links`. Where H is large, `stiffness` keeps them from cancelling.

        Given an array `deferred`, H⁻¹ is held fixed, and the changes of H are added to it for `inverse_products`.
        """
        # Where the inverse is an estimate, its errors would not cancel at all.
        is_estimate = isinstance(self.plan, IterativePlan)
        may_cancel = len(self.shapes) > 1 and (is_traced(entries) or is_estimate or entries.max() > STIFF)
        axes = self._long_axes(gram, roots) if may_cancel else []
        inverse = Dual(volume.selected_inverse())
        if any(dual and dual.change is not None for dual in (*gram, *roots, links)):
            moved = self._moved(gram, roots, links, axes)
            change = (moved if self.volume is None else moved[self.volume[1]]).change
            assert change is not None
            if deferred is None:
                inverse.change = volume.inverse_change(change)
            else:
                deferred += change
        if self.volume is not None:
            inside = self.volume[1]
            inverse = linear(lambda part: summed(inside, part, len(self.left)), inverse)
        parts = [inverse[span] for span in self.pair_spans]
        parts = self.congruent(parts, [long.congruence for long in axes], True) if axes else parts
        of_roots: dict[int, Dual] = {}
        for (a, b), of_pair, part in zip(self.pairs, gram, parts, strict=True):
            rows, columns = self.shapes[a][0], self.shapes[b][0]
            first = linear(self._contracted(rows, 1), linear(self._right(a), of_pair, roots[b]), part)
            of_roots[a] = first * (1.0 + (a == b)) + of_roots.get(a, 0)
            if a != b:
                second = linear(self._contracted(columns, rows), linear(_left, roots[a], of_pair), part)
                of_roots[b] = second + of_roots.get(b, 0)
        for a, long in enumerate(axes):
            of_roots[a] = long.refined(of_roots[a], parts[self.pairs.index((a, a))])
        of_gram, of_links = self.congruent(parts, roots, True), inverse[self.size : self.pair_spans[0].start]
        return of_gram, [of_roots[a] for a in range(len(self.shapes))], of_links

    def entry_change(self, gram: Sequence[Dual], roots: Sequence[Dual], links: Dual | None) -> Array:
        """The change of H's entries along the arguments' one direction, in the form that `stiffness` differentiates."""
        moved = self._moved(gram, roots, links, self._long_axes(gram, roots))
        return 0 * moved.value if moved.change is None else moved.change[0]

    def _moved(self, gram: Sequence[Dual], roots: Sequence[Dual], links: Dual | None, axes: list[LongAxes]) -> Dual:
        """An array with the changes of H's entries, in which those of any long `axes` are made in the prior instead."""
        moved = self.information(gram, [long.remaining for long in axes] or roots, links)
        if not axes:
            return moved
        both = zip(self.pairs, gram, strict=True)
        prior = [axes[a].prior if a == b else Dual(0 * of_pair.value) for (a, b), of_pair in both]
        return moved + joined([Dual(np.zeros(self.pair_spans[0].start)), *prior])

    def _long_axes(self, gram: Sequence[Dual], roots: Sequence[Dual]) -> list[LongAxes]:
        """The long axes of each block's root. Only a block whose prior precision is the identity has any."""
        axes = []
        for (a, b), span, of_pair in zip(self.pairs, self.pair_spans, gram, strict=True):
            if a == b:
                cells = slice(span.start, span.start + (span.stop - span.start) // self.shapes[a][0] ** 2)
                weight = abs(of_pair.value).max() * self.diagonal[self.spans[a].start]
                axes.append(LongAxes.of(roots[a], weight, 1.0 * (self.left[cells] == self.right[cells])))
        return axes

    def _right(self, a: int) -> Callable[[Array, Array], Array]:
        """A function that multiplies each cell of a pair whose first block is `a` by a root on the right."""

        def product(flat: Array, root: Array) -> Array:
            if root.shape[-1] == 1:
                return root[..., 0] * flat
            result = root.mT @ _columns_first(flat, self.shapes[a][0], root.shape[-1])
            result = result.reshape(*result.shape[:-1], self.shapes[a][0], -1).swapaxes(-2, -3)
            return result.reshape(*result.shape[:-3], -1)

        return product

    def _contracted(self, width: int, before: int) -> Callable[[Array, Array], Array]:
        """A function of two flattened arrays (before, width, rest), which sums their products to (width, width)."""
        return lambda x, y: _columns_first(x, before, width) @ _columns_first(y, before, width).mT


def _scattered(maps: Mapping[Key, RowMap], rows: Mapping[Key, Dual]) -> Dual:
    """The sum over the `maps` of each one's transpose times the vectors in `rows` that have its key."""
    first, *others = (linear(row_map.scatter, rows[key]) for key, row_map in maps.items())
    return sum(others, first)


def _left(root: Array, flat: Array) -> Array:
    """The root's transpose times a flattened array whose first axis is as wide as the root."""
    if root.shape[-1] == 1:
        return root[..., 0] * flat
    result = root.mT @ flat.reshape(*flat.shape[:-1], root.shape[-1], flat.shape[-1] // root.shape[-1])
    return result.reshape(*result.shape[:-2], flat.shape[-1])


def _columns_first(flat: Array, rows: int, columns: int) -> Array:
    """Rearrange a flattened array (rows, columns, cells) as (columns, rows * cells)."""
    shaped = flat.reshape(*flat.shape[:-1], rows, columns, -1).swapaxes(-2, -3)
    return shaped.reshape(*flat.shape[:-1], columns, -1)


def times(left: Array, right: Array, values: Array, x: Array) -> Array:
    """Multiply vectors `x` by the square matrix with `values` in the rows `left` and the columns `right`.

    The values and the vectors broadcast over leading axes.
    """
    batch, size = np.broadcast_shapes(values.shape[:-1], x.shape[:-1]), x.shape[-1]
    if len(left) < 10_000 or namespace(left, values, x) is not np:
        return summed(left, values * gather(x, right), size)
    if values.ndim == 1:
        matrix = sparse.coo_array((values, (left, right)), (size, size))
        return (matrix @ x.reshape(-1, size).T).T.reshape(x.shape)
    if values.shape[1:-1] == (1,) and x.ndim == 2:  # Each matrix multiplies all the vectors.
        return np.stack([times(left, right, entries[0], x) for entries in values])
    values, x = np.broadcast_to(values, (*batch, len(left))), np.broadcast_to(x, (*batch, size))
    result = np.empty((*batch, size))
    for row in np.ndindex(batch):
        result[row] = np.bincount(left, values[row] * x[row].take(right), size)
    return result


def build_system(
    blocks: Sequence[DesignBlock],
    integrates_flat: bool,
    rows: tuple[Array | None, Array | None] = (None, None),
    probes: int = 0,
    is_differentiated: bool = True,
) -> System:
    """Lay out H for some blocks, of which the flat ones come last, and plan its factorization.

    The flat effects count in the determinant if `integrates_flat`, as under REML. W is diagonal, unless `rows` gives
    the rows and the columns of its entries. With some random `probes`, the plan is iterative. Unless the determinant
    `is_differentiated`, wide factors alone may be eliminated to one dense matrix.
    """
    spans = consecutive(block.width * block.count for block in blocks)
    size, pairs = spans[-1].stop, [(a, b) for a in range(len(blocks)) for b in range(a + 1)]
    entries = [(np.arange(size),) * 2]
    if (
        mixed := sum(len(span) for block, span in zip(blocks, spans, strict=True) if block.mixing is not None)
    ) > MOST_MIXED:
        raise ValueError(
            f"This needs a dense matrix over all {mixed:,} effects under known_cov, and the limit is {MOST_MIXED:,}. "
            "For a pedigree, pass its sparse inverse as known_precision."
        )
    for block, span in zip(blocks, spans, strict=True):
        if block.links:
            entries.append((block.links[0] + span.start, block.links[1] + span.start))
    pair_maps = []
    for a, b in pairs:
        first, second = blocks[a].take(rows[0]), blocks[b].take(rows[1])
        pair_map, left, right = pair_maps_of(first, second, a == b and rows[0] is None)
        pair_maps.append(pair_map)
        left = spans[a].start + np.arange(first.width)[:, None, None] * first.count + left
        right = spans[b].start + np.arange(second.width)[:, None] * second.count + right
        left, right = np.broadcast_arrays(left, right)
        entries.append((left.ravel(), right.ravel()))
    left, right = (np.concatenate(side) for side in zip(*entries, strict=True))
    random = sum(len(span) for block, span in zip(blocks, spans, strict=True) if not block.is_flat)
    # Minimum degree would take the small levels of each crossed factor in turn, in many rounds with much fill.
    largest = max(spans, key=len)
    try:
        schur = None if is_differentiated or random or probes else SchurPlan.of(left, right, size, largest)
        plan, volume = cast(Plan, None) if probes else schur or analyse(left, right, size, first=largest), None
        if 0 < random < size and not integrates_flat:
            inside = np.flatnonzero((left < random) & (right < random))
            volume = analyse(left[inside], right[inside], random, first=largest), inside
    except TooLargeError as error:
        advice = "Drop or pool a factor"
        if rows[0] is None and not any(block.links for block in blocks):
            advice += ". Or, in lmm and glmm, fit(approximate=True) does without it, at a small Monte Carlo error"
        raise ValueError(f"The model's {size:,} effects cross too densely: {error}. {advice}.") from None
    system = System(
        tuple((block.width, block.count) for block in blocks),
        tuple(pairs),
        size if integrates_flat else random,
        [rows_maps(block) for block in blocks],
        pair_maps,
        np.repeat([float(not block.is_flat and not block.links) for block in blocks], list(map(len, spans))),
        left,
        right,
        np.flatnonzero(left == right),
        np.repeat(np.arange(len(blocks)), list(map(len, spans))),
        plan,
        volume,
    )
    return system.iterative(probes) if probes else system
