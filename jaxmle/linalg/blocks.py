"""The independent blocks of a sparse symmetric matrix, where all of them are small."""

from typing import NamedTuple

import numpy as np


class Partition(NamedTuple):
    """Each unknown's `block`, and its `place` within that block."""

    block: np.ndarray
    place: np.ndarray

    @classmethod
    def of(cls, block: np.ndarray) -> "Partition":
        """The partition with each unknown in the given `block`, where they keep their order."""
        sizes, order = np.bincount(block), np.argsort(block, kind="stable")
        place = np.empty(len(block), np.intp)
        place[order] = np.arange(len(block)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return cls(block, place)

    @property
    def width(self) -> int:
        """The size of the largest block."""
        return int(self.place.max()) + 1

    @property
    def members(self) -> np.ndarray:
        """The unknowns of each block, in shape (width, blocks). An index past the last unknown is padding."""
        members = np.full((self.width, self.block.max() + 1), len(self.block), np.int32)
        members[self.place, self.block] = np.arange(len(self.block))
        return members


def small_blocks(rows: np.ndarray, columns: np.ndarray, size: int, widest: int) -> Partition | None:
    """The blocks of the matrix with entries at `rows` and `columns`, or None if one has over `widest` unknowns."""
    if len(rows) > size * (widest + 1):
        return None
    first = np.arange(size)  # Each unknown's lowest known partner, which settles within the length of a block.
    for _ in range(widest):
        if np.array_equal(first[rows], first[columns]):
            partition = Partition.of((np.cumsum(first == np.arange(size)) - 1)[first])
            return partition if partition.width <= widest else None
        np.minimum.at(first, rows, first[columns])
        np.minimum.at(first, columns, first[rows])
    return None
