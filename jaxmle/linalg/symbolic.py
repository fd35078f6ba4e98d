"""The symbolic analysis: order a pattern, batch its fronts and find the place of every entry and update."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.linalg import ordering
from jaxmle.linalg.ordering import Graph, incidence
from jaxmle.linalg.plan import FrontBatch, Plan

MOST_BYTES = 8e9
# A factor, its selected inverse and the changes of both may be held at once.
COPIES = 4
# Calling the operations of one batch costs as much as working on this many numbers.
BATCH_COST = 8000
# A batch of more numbers than this is cut, so that its temporaries stay in the cache.
BATCH_SIZE = 2**18
# A dense border of up to so many unknowns is quicker whole than cut into blocks.
MOST_UNDIVIDED = 100
# Fewer updates than this are stored in the type that NumPy indexes by. More are stored in half the memory.
WIDE_INDICES = 2**22


class TooLargeError(ValueError):
    """Says how much memory the factor would need."""


class _Fronts(NamedTuple):
    """The unknowns of a batch, with a row for each front. Padding is -1."""

    pivots: np.ndarray
    reach: np.ndarray


def analyse(
    rows: np.ndarray,
    columns: np.ndarray,
    size: int,
    last: Sequence[int] | np.ndarray = (),
    negative: int = 0,
    first: range = range(0),
) -> Plan:
    """The plan for symmetric matrices with entries at (`rows`, `columns`), or else `TooLargeError`.

    The unknowns in `last` are eliminated last, and together. The rest of the matrix must be positive definite, and the
    whole must have exactly `negative` negative eigenvalues. Those in `first` are suggested for the first round.
    """
    graph = incidence(rows, columns, (size, size))
    graph = graph + graph.T + sparse.eye_array(size, dtype=bool, format="csr")
    is_border = _hubs(graph, first)
    is_border[np.asarray(last, int)] = True
    inner, border = (np.flatnonzero(mask).astype(np.int32) for mask in (~is_border, is_border))
    groups: list[_Fronts] = []
    needed = 8.0 * COPIES * len(border) * size
    _require_room(needed, 0)
    is_first = (first.start <= inner) & (inner < first.stop)
    graph = graph[inner][:, inner] if len(border) else graph
    for fronts in ordering.rounds(graph, is_first, partial(_require_room, needed)):
        width, reach = (np.diff(sets.indptr).astype(float) for sets in fronts)
        needed += 8 * COPIES * width @ (width + reach) + 4 * reach @ (reach + 2 * len(border)) * (len(reach) > 1)
        _require_room(needed, reach.max())
        for chosen in _alike(width, reach, border):
            groups.append(_Fronts(_padded(fronts.pivots, chosen, inner), _padded(fronts.reach, chosen, inner)))
    if len(border):
        groups.append(_Fronts(border[None], border[None, :0]))
    return _laid_out(groups, border, np.asarray(rows), np.asarray(columns), size, negative)


def _hubs(graph: Graph, first: range) -> np.ndarray:
    """Mark the unknowns that have so many neighbours that they belong in the dense border.

    Where that is most of them, a part may be enough to cut the rest into independent blocks: those with the most
    neighbours, as beside a few large groups; or all but the `first`, as with fully crossed factors.
    """
    degree, index = np.diff(graph.indptr), np.arange(graph.shape[0])
    is_hub = degree > max(len(index) / 8, ordering.FEW)
    if is_hub.sum() > max(len(index) / 2, MOST_UNDIVIDED):
        for is_cut in (degree > 1.5 * np.median(degree), (index < first.start) | (index >= first.stop)):
            rest = np.flatnonzero(~(is_cut := is_cut & is_hub))
            if len(rest) and degree[rest].max() <= is_cut.sum() + len(rest) / 2:
                blocks = sparse.csgraph.connected_components(graph[rest][:, rest], connection="weak")[1]
                if 2 * np.bincount(blocks).max() <= len(rest):
                    return is_cut
    return is_hub


def _require_room(needed: float, clique: float, updates: float = 0) -> None:
    """Refuse a factor of too many bytes: those `needed` so far, a dense block of `clique` unknowns, and any `updates`.

    The rows that a front reaches become such a block, whatever the later order.
    """
    if (needed := needed + 4 * COPIES * clique**2 + 4 * updates) > MOST_BYTES:
        raise TooLargeError(
            f"its Cholesky factor would need over {needed / 1e9:,.1f} GB to work with, "
            f"and the limit is {MOST_BYTES / 1e9:.0f} GB"
        )


def _alike(width: np.ndarray, reach: np.ndarray, border: np.ndarray) -> Iterator[np.ndarray]:
    """Share a round's fronts out among batches, padding them wherever that is cheaper than another batch."""

    def cost(width: float, reach: float) -> float:
        return (2 * width + reach) * (width + reach + len(border))

    grade = (np.log(width) * 3).astype(np.int16) * 128 + (np.log1p(reach) * 5).astype(np.int16)
    order = np.argsort(grade, kind="stable")
    batches: list[tuple[np.ndarray, float, float]] = []
    for fronts in np.split(order, np.flatnonzero(np.diff(grade[order])) + 1)[::-1]:
        k, r = width[fronts].max(), reach[fronts].max()
        extra = [
            (len(fronts) + len(other)) * cost(max(k, a), max(r, b)) - len(fronts) * cost(k, r) - len(other) * cost(a, b)
            for other, a, b in batches
        ]
        if min(extra, default=np.inf) < BATCH_COST:
            other, a, b = batches.pop(int(np.argmin(extra)))
            fronts, k, r = np.sort(np.r_[other, fronts]), max(k, a), max(r, b)
        batches.append((fronts, k, r))
    for fronts, k, r in batches:
        yield from np.array_split(fronts, min(len(fronts), int(len(fronts) * cost(k, r) / BATCH_SIZE) + 1))


def _padded(sets: Graph, chosen: np.ndarray, names: np.ndarray) -> np.ndarray:
    """The `chosen` rows of `sets` as a table of the `names` of their unknowns, padded with -1."""
    starts, ends = sets.indptr[chosen], sets.indptr[chosen + 1]
    places = starts[:, None] + np.arange((ends - starts).max(), dtype=np.int32)
    return np.where(places < ends[:, None], names[sets.indices.take(places, mode="clip")], -1)


def _laid_out(
    groups: list[_Fronts], border: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int, negative: int
) -> Plan:
    """Give each unknown its slot in a vector, and each entry and update its place in the factor."""
    batches, ends = [], np.zeros(4, int)
    # The panels are the last batches, for as long as each is one front that reaches all later unknowns.
    first_panel, later = len(groups), 0
    for pivots, reach in groups[::-1]:
        if len(pivots) > 1 or (later and reach.size + len(border) < later):
            break
        first_panel, later = first_panel - 1, later + pivots.size
    for k, (pivots, reach) in enumerate(groups):
        count, width = pivots.shape
        r, b = reach.shape[1], len(border) * (k < len(groups) - 1)
        batches.append(FrontBatch(count, width, r, b, k >= first_panel, *ends.tolist()))
        ends += count * np.array([width, width * (width + r + b), r + b, r * (r + b) * (k < first_panel)])
    length, storage = (int(end) + 1 for end in ends[:2])
    slots = np.full(size + 1, length - 1, np.int32)
    for batch, group in zip(batches, groups, strict=True):
        slots[group.pivots] = _pivots(batch)
    slots[-1] = length - 1
    reached = [np.sort(slots[group.reach], 1) for group in groups]
    table = _PlaceTable(batches, reached, length, len(border))

    below = np.empty(ends[2], np.int32)
    updates = np.empty(ends[3], np.intp if ends[3] < WIDE_INDICES else np.int32)
    for batch, later_slots in zip(batches, reached, strict=True):
        r, b = batch.reach, batch.border
        view = batch.view(below, batch.first_row, r + b, 1)[..., 0]
        view[:, :r], view[:, r:] = later_slots, slots[border[:b]]
        if r and not batch.is_panel:
            batch.view(updates, batch.first_update, r, r)[:] = table.pairs(later_slots, storage - 1)
            batch.view(updates, batch.first_update + later_slots.size * r, b, r)[:] = np.where(
                later_slots[:, None] < length - 1,
                table.in_border(np.arange(b)[:, None], later_slots[:, None]),
                storage - 1,
            )
    is_padding = np.ones(length, bool)
    is_padding[slots] = False
    padding, (i, j) = np.flatnonzero(is_padding), (slots[rows], slots[columns])
    places = table.find(np.maximum(i, j), np.minimum(i, j))
    sizes = length, storage, len(border), negative
    return Plan(tuple(batches), *sizes, slots[:-1], places, table.find(padding, padding), below, updates)


def _pivots(batch: FrontBatch) -> np.ndarray:
    """The slots of a batch's pivots, in shape (fronts, width)."""
    slots = batch.first_pivot + np.arange(batch.fronts * batch.width, dtype=np.int32)
    return batch.view(slots, 0, batch.width, 1)[..., 0]


class _PlaceTable:
    """Finds where the entry in row i and column j is stored, with both given as slots.

    Its place is that of the row in j's front, plus the shift of column j within that front.
    """

    def __init__(self, batches: list[FrontBatch], reached: list[np.ndarray], length: int, border: int) -> None:
        self.length, self.first_border = length, length - 1 - border
        self.front, self.shift, self.stride, self.border = np.zeros((4, length), np.int32)
        keys, starts, count = [], [], 0
        for batch, later_slots in zip(batches, reached, strict=True):
            n, k, r = batch.fronts, batch.width, batch.reach
            pivots = _pivots(batch)
            number = np.arange(n, dtype=np.int32)[:, None]
            down, along = (n * k, n) if batch.is_narrow else (k, 1)
            square = batch.first_entry + number * (1 if batch.is_narrow else k * k)
            below = batch.first_entry + n * k * k + number * (1 if batch.is_narrow else k * (r + batch.border))
            self.front[pivots], self.shift[pivots] = number + count, np.arange(k) * along
            self.stride[pivots], self.border[pivots] = down, below + r * down if batch.border else square
            keys.append(((number + np.int64(count)) * length + np.concatenate([pivots, later_slots], 1)).ravel())
            steps = np.arange(max(k, r), dtype=np.int32) * down
            starts.append(np.concatenate([square + steps[:k], below + steps[:r]], 1).ravel())
            count += n
        self.keys, self.starts = np.concatenate(keys), np.concatenate(starts)

    def find(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The places of the entries (i, j), whose rows come no earlier than their columns."""
        places = self._row(i, self.front[j]) + self.shift[j]
        is_border = i >= self.first_border
        places[is_border] = self.in_border(i[is_border] - self.first_border, j[is_border])
        return places

    def in_border(self, row: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The places in the columns j of the rows of the border, which `row` counts from its first."""
        return self.border[j] + self.shift[j] + row * self.stride[j]

    def pairs(self, rows: np.ndarray, spare: int) -> np.ndarray:
        """The places of all pairs of each front's sorted rows. Columns of one later front share their searches."""
        fronts = self.front[rows]
        is_new = np.diff(fronts, prepend=-1) != 0
        row_places = self._row(rows[np.nonzero(is_new)[0]], fronts[is_new][:, None])
        upper = row_places[np.cumsum(is_new).reshape(rows.shape) - 1] + self.shift[rows][..., None]
        np.copyto(upper, spare, where=rows[:, None] == self.length - 1)
        return np.where(np.tri(rows.shape[1], dtype=bool), upper.mT, upper)

    def _row(self, i: np.ndarray, front: np.ndarray) -> np.ndarray:
        return self.starts.take(np.searchsorted(self.keys, front * np.int64(self.length) + i), mode="clip")
