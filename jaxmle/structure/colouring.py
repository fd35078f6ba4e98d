"""Colour the unknowns of a sparse Hessian, so that one product with a vector for each colour gives all its entries.

The vector of a colour is 1 at the unknowns of that colour and 0 elsewhere. An entry (i, j) can be read from row i of
the product for j's colour, provided that no other unknown of that colour has an entry in row i.
"""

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


def coloured_pattern(graph: Graph, last: np.ndarray, negative: int) -> tuple[Pattern, np.ndarray, np.ndarray]:
    """Plan how to compute and factorize a Hessian whose entries are the edges of a symmetric graph.

    Returns its `Pattern`, and the two unknowns i and j of each entry, the diagonal first. `last` and `negative` are
    passed to `linalg.symbolic.analyse`. An entry is read in the row of the unknown that is eliminated first, where few
    others compete with it.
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
        conflicts = read.T.tocsr() @ (read + read.T)
        colour = _greedy(conflicts + conflicts.T)
    colour[is_border] = colour[~is_border].max(initial=-1) + 1 + np.arange(plan.border)
    colours = int(colour.max()) + 1
    if colours * size > max(MOST_PRODUCTS, 16 * size):
        raise EntangledError(
            f"finding its entries takes {colours:,} products of {size:,} numbers, "
            f"and the limit is {MOST_PRODUCTS:,} in all"
        )
    return Pattern(colours, colour, colour[j] * size + i, j, plan), i, j


def numbered(i: np.ndarray, j: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the number of the entry (i, j) at each of the places (rows, columns), or `len(i)` where there is none."""
    rows, columns = np.broadcast_arrays(rows, columns)
    if not rows.size:
        return np.zeros(rows.shape, np.int32)
    size = max(i.max(), rows.max()) + 1
    table = sparse.csr_array((np.arange(1, len(i) + 1), (np.minimum(i, j), np.maximum(i, j))), (size, size))
    numbers = table[np.minimum(rows, columns).ravel(), np.maximum(rows, columns).ravel()]
    return np.where(numbers > 0, numbers - 1, len(i)).reshape(rows.shape).astype(np.int32)


def _greedy(conflicts: Graph) -> np.ndarray:
    """Give each node the first colour that none of its neighbours in `conflicts` has.

    Runs of nodes advance side by side. If two neighbours take one colour at once, the later one tries again.
    """
    colour = np.full(conflicts.shape[0], -1, np.int32)
    nodes, count = np.arange(0, len(colour), RUN), 0
    while len(nodes):
        starts, lengths = conflicts.indptr[nodes], conflicts.indptr[nodes + 1] - conflicts.indptr[nodes]
        run = np.repeat(np.arange(len(nodes)), lengths)
        neighbours = conflicts.indices[np.arange(len(run)) + (starts + lengths - np.cumsum(lengths))[run]]
        is_taken = np.zeros((len(nodes), count + 2), bool)
        is_taken[run, colour[neighbours]] = True
        colour[nodes] = chosen = is_taken.argmin(1)
        waits = np.zeros(len(nodes), bool)
        waits[run[(colour[neighbours] == chosen[run]) & (neighbours < nodes[run])]] = True
        colour[nodes[waits]], count = -1, max(count, int(chosen.max()) + 1)
        nodes = nodes + ~waits
        nodes = nodes[waits | ((nodes % RUN > 0) & (nodes < len(colour)))]
    return colour
