"""The covariance parameters.

Each term's covariance over sigma^2 is (axes L)(axes L)'. The axes are orthogonal and fixed during a solve. L is lower
triangular and unconstrained, so that a zero variance is an ordinary point. `theta` lists the entries of every L.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Layout:
    """The factors in the order of elimination: the widths of each one's terms, and its number of levels."""

    widths: tuple[tuple[int, ...], ...]
    counts: tuple[int, ...]

    @property
    def spans(self) -> list[slice]:
        """Where each factor's effects stand among all factors'."""
        return _spans([sum(widths) for widths in self.widths])

    @property
    def term_spans(self) -> list[slice]:
        return _spans([width for widths in self.widths for width in widths])

    @property
    def size(self) -> int:
        return sum(map(sum, self.widths))

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each entry of `theta` in the block-diagonal L of all terms."""
        pairs = [(i, j) for s in self.term_spans for i in range(s.start, s.stop) for j in range(s.start, i + 1)]
        rows, columns = np.array(pairs, int).reshape(-1, 2).T
        return rows, columns

    def root(self, theta: Any, axes: Any) -> Any:
        """The block-diagonal square root of Psi."""
        rows, columns = self.entries
        return (axes[..., rows] * theta[..., None, :]) @ np.eye(self.size)[columns]


def _spans(widths: list[int]) -> list[slice]:
    return [slice(int(stop - width), int(stop)) for width, stop in zip(widths, np.cumsum(widths), strict=True)]
