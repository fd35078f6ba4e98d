"""The arrays of some datasets, in the shape (datasets, series, steps), and the pieces in which they are computed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxmle.progress import checkpoint
from jaxmle.recurrence.graph import Scalar

Piece = tuple[slice, slice, slice]


@dataclass
class Panel:
    """The values of nodes for datasets of so many `steps`, longest first. An axis of length 1 is shared."""

    values: dict[Scalar, np.ndarray]
    steps: np.ndarray
    series: int
    piece_rows: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.steps), self.series, int(self.steps[0])

    def runs(self) -> Iterator[list[Piece]]:
        """Pieces of about `piece_rows` numbers. Each list takes some series through all their steps."""
        first = 0
        while first < len(self.steps):
            steps = int(self.steps[first])
            series, width = _even(self.series, self.piece_rows // steps), _even(steps, self.piece_rows)
            datasets = slice(
                first, first := min(len(self.steps), first + max(1, self.piece_rows // (steps * self.series)))
            )
            for start in range(0, self.series, series):
                which = slice(start, min(self.series, start + series))
                yield [(datasets, which, slice(k, min(steps, k + width))) for k in range(0, steps, width)]

    def reader(self, piece: Piece, others: dict[Scalar, np.ndarray] | None = None) -> Callable[[Scalar], np.ndarray]:
        """A function that gives a node's values in one piece. `others` holds those that were made for that piece."""
        checkpoint()

        def read(node: Scalar) -> np.ndarray:
            if others and node in others:
                return others[node]
            x = self.values[node]
            if node.name == "table":
                return x[piece[0]] if len(x) > 1 else x
            x = x[tuple([part if size > 1 else slice(None) for part, size in zip(piece, x.shape, strict=True)])]
            return x.reshape(()) if x.size == 1 else x  # NumPy is quickest with a plain number.

        return read


def shape_of(piece: Piece) -> tuple[int, ...]:
    return tuple([part.stop - part.start for part in piece])


def _even(count: int, most: int) -> int:
    """The length of equal parts of `count`, of which none is longer than `most`, or than 1."""
    return -(-count // -(-count // max(1, most)))
