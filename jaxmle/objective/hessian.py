"""A sparse Hessian, known through its products with a few vectors of zeros and ones.

Unknowns of one colour share a vector. They are chosen so that each entry stands alone in some product.
"""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import numpy as np

from jaxmle.linalg.indexing import add_at, gather
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.progress import checkpoint
from jaxmle.solver.mode import padded


@jax.tree_util.register_dataclass
@immutable()
class Pattern:
    """Where the entries of a sparse Hessian lie, and how to read them from its products with the colours' vectors.

    The entries are the diagonal, in order, and then one of each symmetric pair.
    """

    colours: int = field(metadata={"static": True})
    colour: Array  # of each unknown
    sources: Array  # of each entry, in the flattened products (colours, unknowns)
    columns: Array  # of each entry
    plan: Plan

    @property
    def size(self) -> int:
        return len(self.colour)

    def touching(self, unknowns: np.ndarray) -> np.ndarray:
        """Which entries lie in the row or the column of an unknown that is marked."""
        marks = padded(unknowns.astype(float), self.size) > 0
        return marks[self.sources % self.size] | marks[self.columns]

    def entries(self, products: Array) -> Array:
        """Read the information, which is minus the Hessian, from the flattened products.

        Entries off the diagonal are doubled, as `factorize` takes them.
        """
        return self._signed(gather(products, self.sources))

    def to_products(self, slopes: Array, length: int) -> Array:
        """The transpose of the linear map `entries`: from slopes in the entries to slopes in `length` products."""
        return add_at(namespace(slopes, self).zeros((*slopes.shape[:-1], length)), self.sources, self._signed(slopes))

    def _signed(self, entries: Array) -> Array:
        if entries.shape[-1] == self.size:
            return -entries
        return namespace(entries).concatenate([-entries[..., : self.size], -2 * entries[..., self.size :]], -1)


def index_batches(count: int, most: int) -> np.ndarray:
    """The numbers up to `count` in rows of one length, at most `most`. The last row may run past the end."""
    rows = -(-count // max(1, most))
    return np.arange(rows * -(-count // rows), dtype=np.int32).reshape(rows, -1)


def map_stacked(function: Callable[..., Any], *items: Array | list[Array], traced: bool) -> Any:
    """The stacked results of `function` along the first axis of `items`."""
    if len(items[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*(item[0] for item in items)))
    if traced or is_traced(items):
        return jax.lax.map(lambda row: function(*row), items)
    results = []
    for row in zip(*items, strict=True):
        checkpoint()
        results.append(function(*row))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
