"""Where a sparse factor's entries are stored: the result of the symbolic analysis.

A front is a run of consecutive pivots with the later rows that they reach. The last few unknowns form a dense border,
which every front reaches. Fronts that do not depend on one another are padded to one shape, and form a batch.
"""

import math
from dataclasses import field
from typing import NamedTuple

import jax

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable

# Batches of up to this many pivots a front are stored with the fronts last, and multiplied element by element.
NARROW = 3


class FrontBatch(NamedTuple):
    """Fronts of one shape that are eliminated together."""

    fronts: int  # how many
    width: int  # the pivots of each front
    reach: int  # its later rows, but for the border
    border: int  # its rows in the border
    is_panel: bool  # a single front that reaches all later unknowns, as do those after it; it needs no `Plan.updates`
    # Where the batch starts in a vector, in the factor, in `Plan.rows` and in `Plan.updates`.
    first_pivot: int
    first_entry: int
    first_row: int
    first_update: int

    @property
    def is_narrow(self) -> bool:
        return self.width <= NARROW

    def view(self, flat: Array, start: int, rows: int, columns: int) -> Array:
        """A matrix for each front, from the last axis of `flat`, in shape (..., fronts, rows, columns)."""
        entries = flat[..., start : start + self.fronts * rows * columns]
        if self.width > NARROW:
            return entries.reshape((*flat.shape[:-1], self.fronts, rows, columns))
        return entries.reshape((*flat.shape[:-1], rows, columns, self.fronts)).swapaxes(-1, -2).swapaxes(-2, -3)

    def flat(self, matrices: Array) -> Array:
        """The inverse of `view`."""
        ordered = matrices.swapaxes(-2, -3).swapaxes(-1, -2) if self.is_narrow else matrices
        return ordered.reshape(*matrices.shape[:-3], math.prod(matrices.shape[-3:]))

    def blocks(self, storage: Array) -> tuple[Array, Array]:
        """The pivots' square blocks, and the rows below them."""
        below = self.first_entry + self.fronts * self.width**2
        return (
            self.view(storage, self.first_entry, self.width, self.width),
            self.view(storage, below, self.reach + self.border, self.width),
        )


@jax.tree_util.register_dataclass
@immutable()
class Plan:
    """How to factorize any matrix with one pattern of entries.

    A *slot* is a position in a vector, once that is reordered and padded, and a *place* is a position in the factor's
    flat storage. A vector and the factor each end in a spare zero, at which padded rows point.
    """

    batches: tuple[FrontBatch, ...] = field(metadata={"static": True})
    length: int = field(metadata={"static": True})  # of a padded vector
    storage: int = field(metadata={"static": True})  # the numbers in the factor
    border: int = field(metadata={"static": True})  # the unknowns in the border
    negative: int = field(metadata={"static": True})  # how many eigenvalues must be negative
    slots: Array  # of each unknown, in a vector
    places: Array  # of each given entry, in the factor
    padding: Array  # the places of the padded pivots' diagonal
    rows: Array  # for each front, the slots of the rows below its pivots
    updates: Array  # for each front, the places of the pairs of those rows, but for pairs within the border

    @property
    def widest(self) -> int:
        """The size of the largest dense matrix that a pass over the factor multiplies."""
        return max(batch.width + batch.reach * batch.is_panel for batch in self.batches)
