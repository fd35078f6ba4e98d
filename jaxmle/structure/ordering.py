"""From the graph of coupled latents to a pattern that is cheap to eliminate.

The heuristics here decide only the cost: any border, levels or order give a pattern that holds the whole graph.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from jaxmle.numerics.banded import cut
from jaxmle.numerics.structured import Pattern
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.tracing.links import EntangledError, Links

WIDEST, MOST_TIERS = 64, 5
# The numbers that a factorization may hold: about a gigabyte with its derivatives.
MOST_ENTRIES = 2**25
# A pattern with so few colours is not worth improving.
FEW_COLOURS = 3


class Plan(NamedTuple):
    """A pattern's members, parents and border, in the graph's numbers. Padding is -1."""

    members: list[np.ndarray]
    parents: list[np.ndarray]
    border: np.ndarray

    def pattern(self, fixed_effects: int, latents: int) -> Pattern:
        """The fixed effects come before the latents, and lead the border."""
        size = fixed_effects + latents
        members = tuple(np.where(own < 0, size, own + fixed_effects).astype(np.int32) for own in self.members)
        border = np.concatenate([np.arange(fixed_effects), self.border + fixed_effects]).astype(np.int32)
        colour, first = np.zeros(size + 1, np.int32), 0
        for own in members:
            turn = np.arange(own[0].size).reshape(own[0].T.shape).T % 3 if own.ndim == 3 else np.zeros_like(own[0])
            colour[own] = first + np.add.outer(np.arange(len(own)), len(own) * turn)
            first += len(own) * (3 if own.ndim == 3 else 1)
        colour[border] = first + np.arange(len(border))
        return Pattern(colour[:size], members, tuple(self.parents), border)

    @property
    def colours(self) -> int:
        return sum(len(own) * (3 if own.ndim == 3 else 1) for own in self.members) + len(self.border)

    def entries(self, fixed_effects: int) -> float:
        """Those of the products, and those that the first tier's nodes pass to their ancestors."""
        border, above = len(self.border) + fixed_effects, sum(map(len, self.members[1:]))
        size = sum(own.size for own in self.members) + border + above * self.members[0][0].size
        return (self.colours + fixed_effects) * size if border <= MOST_DENSE else math.inf


def blocks(graph: Links) -> Plan:
    """The groups of latents that share no term."""
    return Plan([_members(*_components(graph))], [], np.arange(0))


def arrange(graph: Links, leaves: Sequence[range], fixed_effects: int) -> Plan:
    """The cheapest plan found. `leaves` are the latents' arrays, of which the smaller may cross the largest."""
    best, least = None, math.inf
    for border in _borders(graph, leaves):
        if len(border) * graph.shape[0] >= least:
            continue
        kept = np.delete(np.arange(graph.shape[0]), border)
        for plan in _plans(graph[kept][:, kept] if len(border) else graph):
            members = [np.where(own < 0, -1, kept[own]) for own in plan.members]
            plan = Plan(members, plan.parents, np.concatenate([border, kept[plan.border]]))
            if plan.entries(fixed_effects) < least:
                best, least = plan, plan.entries(fixed_effects)
            if best and best.colours <= FEW_COLOURS:
                return best
    if best is None:
        raise EntangledError(
            f"they form neither blocks, nested groups nor a band of width up to {WIDEST}, even with a dense border "
            f"of up to {MOST_DENSE:,}"
        )
    if least > max(MOST_ENTRIES, 16 * graph.shape[0]):
        raise EntangledError(f"its structure has {least:,} entries, and the limit is {MOST_ENTRIES:,}")
    return best


def _borders(graph: Links, leaves: Sequence[range]) -> Iterator[np.ndarray]:
    """None; the smallest arrays; and the latents with the most neighbours, down to each wide gap in that number."""
    yield np.arange(0)
    by_size = sorted(leaves, key=len)
    for count in range(1, len(by_size)):
        if sum(map(len, by_size[:count])) <= MOST_DENSE:
            yield np.concatenate([np.arange(leaf.start, leaf.stop) for leaf in by_size[:count]])
    degree = np.diff(graph.indptr)
    busiest = np.argsort(-degree, kind="stable")[: MOST_DENSE + 1]
    gaps = degree[busiest[:-1]] / degree[busiest[1:]]
    yield from (busiest[: last + 1] for last in np.argsort(-gaps)[:2] if gaps[last] > 1.2)


def _plans(graph: Links) -> Iterator[Plan]:
    if tiers := _tiers(graph):
        yield tiers
    for order in (lambda: np.arange(graph.shape[0]), lambda: csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)):
        if chain := _chain(graph, order()):
            yield chain


def _tiers(graph: Links) -> Plan | None:
    """Peel off the latents with no less busy neighbour, tier by tier. A node is a component of all that is peeled."""
    members: list[np.ndarray] = []
    is_peeled, node, parents = np.zeros(graph.shape[0], bool), np.full(graph.shape[0], -1), []
    while not is_peeled.all() and len(members) < MOST_TIERS:
        rest = np.flatnonzero(~is_peeled)
        among = graph[rest][:, rest] if members else graph
        degree = np.diff(among.indptr)
        is_least = degree <= np.minimum.reduceat(degree[among.indices], among.indptr[:-1])
        # A school may have fewer classes than each class has pupils, yet it must wait for them.
        fresh = rest[is_least & (degree <= np.median(degree[is_least]) * 1.5)]
        for chosen, widest in ((rest, FEW_COLOURS), (fresh, WIDEST), (rest, WIDEST)):
            taken = np.union1d(np.flatnonzero(is_peeled), chosen) if members else chosen
            count, labels = _components(graph if len(taken) == len(node) else graph[taken][:, taken])
            own = labels[~is_peeled[taken]]
            if own.min() < own.max() and np.bincount(own).max() <= widest:
                break
        else:
            break
        if members:
            parents.append(np.zeros(members[-1].shape[1], np.int32))
            parents[-1][node[is_peeled]] = labels[is_peeled[taken]]
        places = _members(count, own)
        members.append(np.where(places < 0, -1, chosen[places]))
        node[taken], is_peeled[chosen] = labels, True
    return Plan(members, parents, np.flatnonzero(~is_peeled)) if members else None


def _chain(graph: Links, order: np.ndarray) -> Plan | None:
    """Nodes of consecutive latents, as narrow as leaves each coupled to its two neighbours alone."""
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    furthest = np.maximum.reduceat(place[graph.indices], graph.indptr[:-1])
    for width in range(max(1, (furthest - place).max() // 2), WIDEST + 1):
        if (furthest // width - place // width).max() <= 1:
            steps, segments = cut(-(-len(order) // width), width)
            padded = np.pad(order, (0, steps * segments * width - len(order)), constant_values=-1)
            return Plan([padded.reshape(segments, steps, width).T], [], np.arange(0))
    return None


def _components(graph: Links) -> tuple[int, np.ndarray]:
    if graph.nnz == graph.shape[0]:
        return graph.nnz, np.arange(graph.nnz)
    return csgraph.connected_components(graph, directed=False)


def _members(count: int, labels: np.ndarray) -> np.ndarray:
    """The positions (width, count) of each label."""
    sizes, order = np.bincount(labels, minlength=count), np.argsort(labels, kind="stable")
    if sizes.max() > WIDEST:
        raise EntangledError(f"{sizes.max():,} of them depend on one another")
    members = np.full((sizes.max(), count), -1)
    members[np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes), labels[order]] = order
    return members
