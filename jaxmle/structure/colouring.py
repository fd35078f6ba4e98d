"""Colour the unknowns of a sparse Hessian, so that one product with a vector for each colour gives all its entries."""

import numpy as np
from scipy import sparse

from jaxmle.linalg.ordering import Graph, incidence, owners
from jaxmle.linalg.symbolic import analyse
from jaxmle.objective.hessian import Pattern
from jaxmle.tracing.links import EntangledError

# The numbers in all products together.
MOST_PRODUCTS = 2**27
# Runs of this many unknowns are coloured side by side. A band's colours repeat, so its runs agree at their ends.
RUN = 60


def compress(graph: Graph, last: np.ndarray, negative: int) -> tuple[Pattern, np.ndarray, np.ndarray]:
    """The pattern of a symmetric graph, and the two unknowns of each entry. `last` and `negative` are `analyse`'s.

    An entry is read in the row of the unknown that is eliminated first, where few others compete with it.
    """
    size, rows = graph.shape[0], owners(graph)
    is_upper, diagonal = rows < graph.indices, np.arange(size, dtype=np.int32)
    i, j = (np.concatenate([diagonal, ends[is_upper]]) for ends in (rows, graph.indices))
    plan = analyse(i, j, size, last, negative)
    is_swapped = plan.slots[i] > plan.slots[j]
    i, j = np.where(is_swapped, j, i), np.where(is_swapped, i, j)

    is_border = plan.slots >= plan.length - 1 - plan.border
    colour = np.zeros(size, np.int32)
    if (is_inner := ~is_border[j])[size:].any():
        read = incidence(i[is_inner], j[is_inner], graph.shape)
        rivals = read.T.tocsr() @ (read + read.T)
        colour = _greedy(rivals + rivals.T)
    colour[is_border] = colour[~is_border].max(initial=-1) + 1 + np.arange(plan.border)
    colours = int(colour.max()) + 1
    if colours * size > max(MOST_PRODUCTS, 16 * size):
        raise EntangledError(
            f"finding its entries takes {colours:,} products of {size:,} numbers, "
            f"and the limit is {MOST_PRODUCTS:,} in all"
        )
    return Pattern(colours, colour, colour[j] * size + i, j, plan), i, j


def numbered(i: np.ndarray, j: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Which of the entries (i, j) stands at each of (rows, columns), or else their count."""
    rows, columns = np.broadcast_arrays(rows, columns)
    if not rows.size:
        return np.zeros(rows.shape, np.int32)
    size = max(i.max(), rows.max()) + 1
    table = sparse.csr_array((np.arange(1, len(i) + 1), (np.minimum(i, j), np.maximum(i, j))), (size, size))
    found = table[np.minimum(rows, columns).ravel(), np.maximum(rows, columns).ravel()]
    return np.where(found > 0, found - 1, len(i)).reshape(rows.shape).astype(np.int32)


def _greedy(rivals: Graph) -> np.ndarray:
    """Give each node in turn the first colour that no rival has. Of two that take one at once, the later waits."""
    colour = np.full(rivals.shape[0], -1, np.int32)
    nodes, count = np.arange(0, len(colour), RUN), 0
    while len(nodes):
        starts, lengths = rivals.indptr[nodes], rivals.indptr[nodes + 1] - rivals.indptr[nodes]
        run = np.repeat(np.arange(len(nodes)), lengths)
        others = rivals.indices[np.arange(len(run)) + (starts + lengths - np.cumsum(lengths))[run]]
        is_taken = np.zeros((len(nodes), count + 2), bool)
        is_taken[run, colour[others]] = True
        colour[nodes] = own = is_taken.argmin(1)
        waits = np.zeros(len(nodes), bool)
        waits[run[(colour[others] == own[run]) & (others < nodes[run])]] = True
        colour[nodes[waits]], count = -1, max(count, int(own.max()) + 1)
        nodes = nodes + ~waits
        nodes = nodes[waits | ((nodes % RUN > 0) & (nodes < len(colour)))]
    return colour
