"""Record which latents each element of an array depends on.

The *links* of an array are a boolean sparse matrix, with a row for each element in C order and a column for each
latent. The functions here give the links of a result from those of an operation's inputs.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.linalg.ordering import incidence

Links = Any  # a boolean CSR array of shape (elements, latents)
Shape = tuple[int, ...]

# An array may have this many links in all, or this many for each element.
MOST_LINKS, MOST_LINKS_PER_ELEMENT = 2**23, 32


class EntangledError(ValueError):
    """Says why the latents' Hessian has no structure to use."""


def require_few(count: float, elements: int, per_element: int = MOST_LINKS_PER_ELEMENT) -> None:
    """Raise an `EntangledError` if `count` links are too many for an array of this many elements."""
    if count > max(MOST_LINKS, per_element * elements):
        raise EntangledError("its terms each depend on many latents, as through a running total or a dense matrix")


def positions(shape: Shape) -> np.ndarray:
    """Number the elements of an array of this shape, in C order."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def pick(links: Links, rows: np.ndarray) -> Links:
    """The links of elements copied from `rows`. Row -1 has none."""
    rows = rows.ravel()
    if len(rows) and rows.min() < 0:
        links = sparse.vstack([links, sparse.csr_array((1, links.shape[1]), dtype=bool)], "csr")
    if (counts := np.diff(links.indptr)).max(initial=0) > MOST_LINKS_PER_ELEMENT:
        require_few(counts[rows].sum(), len(rows))
    return links[rows]


def stretch(links: Links, shape: Shape, target: Shape) -> Links:
    """The links of an array of `shape` after it is broadcast to `target`."""
    return links if math.prod(shape) == math.prod(target) else pick(links, np.broadcast_to(positions(shape), target))


def merge(links: Links, destinations: np.ndarray, count: int) -> Links:
    """The links of `count` sums, given the sum that each element goes to. Destination -1 is none."""
    kept = np.flatnonzero(destinations >= 0)
    return incidence(destinations.ravel()[kept], kept, (count, links.shape[0])) @ links


def collapse(links: Links, shape: Shape, axes: Sequence[int]) -> tuple[Links, Shape]:
    """The links of a reduction over `axes`, and its shape, in which those axes have length 1."""
    reduced = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    if math.prod(reduced) == 1:
        is_used = np.zeros((1, links.shape[1]), bool)
        is_used[0, links.indices] = True
        return sparse.csr_array(is_used), reduced
    return merge(links, np.broadcast_to(positions(reduced), shape), math.prod(reduced)), reduced


def mix(links: Links, shape: Shape, axes: Sequence[int]) -> Links:
    """The links of an array whose elements may each depend on all those along `axes`."""
    return stretch(*collapse(links, shape, axes), shape)


def union(parts: Sequence[Links | None]) -> Links | None:
    """The links of an elementwise function of arrays of one shape, or None if none of them has any."""
    distinct = list({id(part): part for part in parts if part is not None}.values())
    return reduce(lambda a, b: a + b, distinct) if distinct else None


def couplings(pairs: Sequence[tuple[Links, Links]], latents: int) -> Links:
    """The symmetric graph of the latents that meet in some element of a pair, each latent with itself included."""
    graph = sparse.eye_array(latents, dtype=bool, format="csr")
    for left, right in pairs:
        counts = np.diff(left.indptr)
        if left is not right or counts.max(initial=0) > 1:
            require_few((counts * np.diff(right.indptr).astype(float)).sum(), len(counts), MOST_LINKS_PER_ELEMENT**2)
            met = left.T.tocsr() @ right
            graph += met if left is right else met + met.T
    return graph
