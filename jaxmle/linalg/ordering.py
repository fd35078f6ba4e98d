"""Minimum-degree ordering, which eliminates a whole independent set of nodes in each round.

The fronts of one round do not touch, so they can be factorized as a batch. Independent blocks take one round, nested
groups one for each tier, and a band is halved in each, as by cyclic reduction.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

Graph: TypeAlias = sparse.csr_array  # of booleans

# An entry scattered into the factor costs as much as this many multiplications in a dense product.
SCATTER_COST = 1000
# A node of up to this degree is never left to the dense front for its degree alone.
SMALL = 80
# A degree may exceed the least by this factor, which saves a third of the rounds for a tenth more arithmetic.
SLACK = 1.2
# So few unknowns are quicker as one dense front than in further rounds.
FEW = 24
# Wider fronts are cut into panels, which saves arithmetic and keeps each product short enough to interrupt.
WIDEST = 160
# Before a graph of more unknowns and more entries than these is formed, its last front is foreseen.
MANY_UNKNOWNS, MANY_ENTRIES = 20_000, 4_000_000
# That takes at most this many rounds without fill, each checked on a sample of so many nodes.
REHEARSED_ROUNDS, SAMPLED = 40, 100


class Round(NamedTuple):
    """Fronts that can be eliminated together. Both fields have a row for each front, and a column for each unknown."""

    pivots: Graph
    reach: Graph  # the later unknowns in the pivots' columns of the factor


def rounds(graph: Graph, is_first: np.ndarray, foresee: Callable[[float, float], None]) -> Iterator[Round]:
    """Order the elimination of a matrix whose pattern is `graph`, which is symmetric and has its diagonal.

    A round is yielded before its fill is formed, so it can be refused. The first round takes the nodes that `is_first`
    marks, as far as they are independent and have few neighbours. `foresee` is told the size of a dense front that is
    bound to come and the pairs to be scattered before it, and can refuse those before the rounds fill the memory.
    """
    members = sparse.eye_array(graph.shape[0], dtype=bool, format="csr")  # the unknowns that each node stands for
    unfilled, is_foreseen = list[tuple[Graph, Graph, np.ndarray]](), False  # The list keeps what round one leaves.
    while graph.shape[0]:
        graph, members = _merge_twins(graph, members)
        weight = np.diff(members.indptr)
        if graph.nnz == len(weight):
            yield from _cut(members, sparse.csr_array(members.shape, dtype=bool))
            return
        degree, left = _over_neighbours(np.add, graph, weight) - weight, int(weight.sum())
        is_open = _is_cheap(degree, weight, left) & (left > FEW)
        is_chosen = _suggested(graph, degree, is_open & (members @ is_first))
        is_first = is_first & False
        if is_open.any() and not is_chosen.any():
            is_chosen = _independent_set(graph, degree, is_open)
        chosen, rest = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
        if SCATTER_COST / 8 * np.square(degree[chosen] / left).sum() >= weight[chosen].sum():
            whole = sparse.csr_array((members.data, members.indices, [0, left]), (1, members.shape[1]))
            yield from _cut(whole, sparse.csr_array(whole.shape, dtype=bool))
            return
        to_rest = graph[:, rest]
        pivots, reach, members = members[chosen], to_rest[chosen], members[rest]
        yield from _cut(pivots, reach @ members)
        graph = to_rest[rest]
        unfilled = unfilled or [(graph, reach, weight[rest])]
        entries = graph.nnz + np.square(np.diff(reach.indptr), dtype=float).sum()
        if left > MANY_UNKNOWNS and entries > MANY_ENTRIES and not is_foreseen:
            foresee(*_rehearsed(*unfilled[0]))
            is_foreseen = True
        graph = graph + reach.T.tocsr() @ reach


def owners(graph: Graph) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(graph.shape[0], dtype=np.int32), np.diff(graph.indptr))


def incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Graph:
    """The boolean matrix with entries at (`rows`, `columns`)."""
    return sparse.csr_array((np.ones(len(rows), bool), (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _over_neighbours(reduction: np.ufunc, graph: Graph, values: np.ndarray) -> np.ndarray:
    """Reduce `values` over each node's neighbours, itself included."""
    return reduction.reduceat(values.take(graph.indices), graph.indptr[:-1])


def _merge_twins(graph: Graph, members: Graph) -> tuple[Graph, Graph]:
    """Nodes with the same neighbours, themselves included, become one. They are told by a 64-bit hash."""
    size = graph.shape[0]
    if graph.nnz == size:
        return graph, members
    hashes = _over_neighbours(np.add, graph, np.random.default_rng(0).bit_generator.random_raw(size))
    is_twin = hashes.take(graph.indices) == np.repeat(hashes, np.diff(graph.indptr))
    if np.count_nonzero(is_twin) == size:
        return graph, members
    first = np.minimum.reduceat(np.where(is_twin, graph.indices, size), graph.indptr[:-1])
    is_kept = first == np.arange(size)
    kept, number = np.flatnonzero(is_kept), np.cumsum(is_kept) - 1
    return graph[kept][:, kept], incidence(number[first], np.arange(size), (len(kept), size)) @ members


def _suggested(graph: Graph, degree: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """The marked nodes that touch no other, but for hubs, whose neighbours may be cheaper to take first."""
    if not is_marked.any():
        return is_marked
    is_marked = is_marked & (degree <= 4 * np.median(degree[is_marked]))
    return is_marked & (graph @ is_marked.astype(np.int32) == 1)


def _independent_set(graph: Graph, degree: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Open nodes that share no edge, each with about the least degree in its neighbourhood and in the whole graph.

    A node whose neighbours all have many more neighbours need not wait for the rest of the graph.
    """
    index, others = np.arange(len(degree)), np.where(is_open, degree, np.inf).take(graph.indices)
    others[graph.indices == owners(graph)] = np.inf
    least = np.minimum.reduceat(others, graph.indptr[:-1])
    is_open = is_open & (degree <= SLACK * least)
    is_open &= (degree <= SLACK * np.median(degree[is_open]) + 1) | (2 * degree <= least)
    # Ties go to even nodes, which halves a band exactly, and then at random.
    priority = degree + (index % 2 + index * 0.6180339887498949 % 1) / 2
    is_chosen = np.zeros(len(degree), bool)
    for _ in range(4):
        rank = np.where(is_open, priority, np.inf)
        is_chosen |= is_open & (rank == _over_neighbours(np.minimum, graph, rank))
        is_open &= ~(graph @ is_chosen)
        if not is_open.any():
            break
    return is_chosen


def _is_cheap(degree: np.ndarray, weight: np.ndarray, left: int) -> np.ndarray:
    """Whether scattering each node's update costs less than leaving it to a dense front of all that are `left`."""
    return SCATTER_COST * (np.square(degree, dtype=float) - SMALL**2) < weight * float(left) ** 2


def _rehearsed(graph: Graph, cliques: Graph, weight: np.ndarray) -> tuple[float, float]:
    """Foresee the last dense front, and the pairs scattered before it, once each row of `cliques` has been joined up.

    The rounds are rehearsed without their fill. Eliminating a node merges the cliques that hold it, and a degree is
    taken as the sum of their sizes. That is right for randomly crossed factors, whose cliques seldom overlap, and a
    sample of exact degrees checks it. Meshes and bands fail the check, and give a front of 0.
    """
    edges = sparse.triu(graph, 1, format="coo")
    ends = incidence(np.tile(np.arange(edges.nnz), 2), np.concatenate(edges.coords), (edges.nnz, len(weight)))
    cliques, is_left, scattered = sparse.vstack([cliques, ends], format="csr"), np.ones(len(weight), bool), 0.0
    rng = np.random.default_rng(0)

    def sampled(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some of the `nodes`, and their exact degrees."""
        some = rng.choice(nodes, SAMPLED)
        return some, ((cliques[:, some].T.tocsr() @ cliques) @ weight - weight[some]).clip(0)

    for _ in range(REHEARSED_ROUNDS):
        degree = cliques.T @ (cliques @ weight) - weight * np.bincount(cliques.indices, minlength=len(weight))
        is_open = is_left & _is_cheap(degree, weight, weight @ is_left)
        if not is_open.any():
            break
        nodes = np.flatnonzero(is_open & (degree <= np.quantile(degree[is_open], 0.3)))
        some, exact = sampled(nodes)
        if exact.sum() < degree[some].sum() / 2:
            return 0.0, scattered
        # A node is taken if it has the least degree in each of its cliques, with ties broken at random.
        nodes = nodes[np.argsort(degree[nodes] + rng.random(len(nodes)))]
        held, least = cliques[:, nodes].tocoo(), np.full(cliques.shape[0], len(nodes), np.int32)
        np.minimum.at(least, held.row, held.col)
        is_taken = np.bincount(held.col, least[held.row] < held.col, len(nodes)) == 0
        is_left[nodes[is_taken]] = False
        scattered += np.square(degree[nodes[is_taken]] * (exact.sum() / max(1, degree[some].sum()))).sum()
        merged, is_kept = held.tocsc()[:, is_taken].T, np.bincount(held.row, is_taken[held.col], len(least)) == 0
        cliques = sparse.vstack([cliques[is_kept], merged @ cliques], format="csr")
        cliques.data &= is_left[cliques.indices]
        cliques.eliminate_zeros()
        if not is_left.any():
            return 0.0, scattered
    (some, exact), left = sampled(np.flatnonzero(is_left)), weight @ is_left
    near = np.arange(len(weight)) == some[np.argsort(exact)[SAMPLED // 2]]
    for _ in range(2):  # What is left is sure to end as one front only if two steps lead from a node to most of it.
        near = cliques.T @ (cliques @ near)
    return float(weight @ near * np.mean(~_is_cheap(exact, weight[some], left))), scattered


def _cut(pivots: Graph, reach: Graph) -> Iterator[Round]:
    """Yield a round, or several if it has fronts of more than `WIDEST` pivots."""
    while np.diff(pivots.indptr).max() > WIDEST:
        front = owners(pivots)
        is_early = np.arange(pivots.nnz) - pivots.indptr[front] < WIDEST
        early, later = (incidence(front[part], pivots.indices[part], pivots.shape) for part in (is_early, ~is_early))
        yield Round(early, reach + later)
        unfinished = np.flatnonzero(np.diff(later.indptr))
        pivots, reach = later[unfinished], reach[unfinished]
    yield Round(pivots, reach)
