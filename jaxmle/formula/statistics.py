"""What a summary, a scale or a curve needs to know of a whole column, whether it is in memory or comes in parts."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from jaxmle.numerics.immutable import immutable

# The most distinct values of a stream's column that are held at once.
MOST_DISTINCT = 2**21
_MOST_NODES, _BINS = 1000, 4096

Weighted = tuple[np.ndarray, np.ndarray]  # distinct values in increasing order, and the weight of each


class Moments(NamedTuple):
    """A summary of the `size` values that are not NaN. `squares` is their sum of squares about their mean."""

    size: int = 0
    missing: int = 0
    total: float = 0.0
    squares: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def of(cls, x: np.ndarray) -> "Moments":
        if not len(present := x[~np.isnan(x)]):
            return cls(missing=len(x))
        total = present.sum()
        squares = np.square(present - total / len(present)).sum()
        return cls(len(present), len(x) - len(present), total, squares, present.min(), present.max())

    @property
    def mean(self) -> float:
        return self.total / self.size if self.size else np.nan

    def pooled(self, other: "Moments") -> "Moments":
        """The moments of the two sets of values together."""
        size = self.size + other.size
        between = (self.mean - other.mean) ** 2 * self.size * other.size / size if self.size and other.size else 0.0
        squares = self.squares + other.squares + between
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Moments(size, self.missing + other.missing, self.total + other.total, squares, low, high)


@immutable()
class Statistics:
    """The statistics of the values `x` in memory, leaving out any NaN."""

    x: np.ndarray

    def moments(self) -> Moments:
        return Moments.of(self.x)

    def quantiles(self, p: Any, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """The quantiles `p` of the values from `low` to `high`, interpolated as R does by default."""
        return np.quantile(self.x[(low <= self.x) & (self.x <= high)], p)

    def nodes(self, degree: int) -> Weighted:
        """Points and weights that have the same orthogonal polynomials as the values, up to `degree`."""
        return np.unique(self.x[~np.isnan(self.x)], return_counts=True)


@dataclass
class RunningStatistic:
    """A statistic of a stream's column, gathered over one pass: `of_part` gives a part's, and `merge` joins two."""

    of_part: Callable[[np.ndarray], Any]
    merge: Callable[[Any, Any], Any]
    value: Any = None
    is_finished: bool = False

    def add(self, part: np.ndarray) -> None:
        self.value = self.of_part(part) if self.value is None else self.merge(self.value, self.of_part(part))


class PassNeededError(Exception):
    """A statistic has been asked for, and will be known after the next pass over the stream."""


@immutable()
class StreamStatistics(Statistics):
    """The exact statistics of all a stream's values, of which `x` is a sample. They are kept in `reductions`."""

    reductions: dict[Hashable, RunningStatistic]

    def moments(self) -> Moments:
        return self._reduced("moments", Moments.of, Moments.pooled)

    def quantiles(self, p: Any, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """One pass counts the values in bins that the sample suggests, and another sorts the bins that matter."""
        if not np.size(p):
            return np.zeros(0)
        inside = lambda x: np.sort(x[(low <= x) & (x <= high)])
        edges = np.unique(inside(self.x)[:: 1 + len(self.x) // _BINS])
        bin_ends = lambda ordered: np.r_[0, np.searchsorted(ordered, edges), len(ordered)]
        ends = self._reduced("bins", lambda x: bin_ends(inside(x)), operator.add)
        if not ends[-1]:
            raise ValueError(f"it has no values from {low:g} to {high:g}.")
        position = np.asarray(p) * (ends[-1] - 1)
        ranks = np.array([np.floor(position), np.ceil(position)], np.int64)
        bins = np.searchsorted(ends, ranks, "right") - 1
        is_wanted = np.isin(np.arange(len(ends) - 1), bins)

        def tally(x: np.ndarray) -> Weighted:
            ordered = inside(x)
            return np.unique(ordered[np.repeat(is_wanted, np.diff(bin_ends(ordered)))], return_counts=True)

        values, counts = self._reduced("values in bins", tally, _joined)
        skipped = np.cumsum(np.diff(ends) * ~is_wanted)
        below, above = values[np.searchsorted(np.cumsum(counts), ranks - skipped[bins], "right")]
        return np.where(below == above, below, below + (above - below) * (position % 1))

    def nodes(self, degree: int) -> Weighted:
        of_part = lambda x: _gauss_rule(Statistics(x).nodes(degree), degree)
        return self._reduced("nodes", of_part, lambda *parts: _gauss_rule(_joined(*parts), degree))

    def distinct(self) -> np.ndarray | None:
        """The distinct values, or None if they are too many to hold."""
        of_part = lambda x: np.unique(x[~np.isnan(x)])
        merge = lambda seen, new: seen if len(seen) > MOST_DISTINCT else np.union1d(seen, new)
        values = self._reduced("distinct", of_part, merge)
        return values if len(values) <= MOST_DISTINCT else None

    def mean_of(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The mean over the stream of each row of `function(x)`, which has a column for each value."""
        total = self._reduced("total", partial(_total_of, function), operator.add)
        return total / self.moments().size

    def _reduced(self, name: str, of_part: Callable[[np.ndarray], Any], merge: Callable[[Any, Any], Any]) -> Any:
        """The statistic `name` if a pass has gathered it. If not, ask for it and raise `PassNeededError`."""
        if not (reduction := self.reductions.setdefault(name, RunningStatistic(of_part, merge))).is_finished:
            raise PassNeededError
        return reduction.value


def recurrence(nodes: np.ndarray, weights: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The a and b of the orthonormal polynomials b[k+1] p[k+1] = (x - a[k]) p[k] - b[k] p[k-1], where p[0] = 1 / b[0].

    This is Stieltjes' procedure. Both have `degree + 1` entries.
    """
    a, b = np.zeros((2, degree + 1))
    previous, scaled = np.zeros(len(nodes)), np.sqrt(weights)
    for k in range(degree + 1):
        b[k] = np.sqrt(np.square(scaled).sum())
        current = scaled / b[k]
        a[k] = (nodes * current**2).sum()
        previous, scaled = current, (nodes - a[k]) * current - b[k] * previous
    return a, b


def _gauss_rule(points: Weighted, degree: int) -> Weighted:
    """Replace many points by `degree + 1` that have the same moments up to the order `2 degree + 1`.

    This is the method of Golub and Welsch (1969), "Calculation of Gauss quadrature rules".
    """
    if len(points[0]) <= _MOST_NODES or not np.isfinite(points[0]).all():
        return points
    a, b = recurrence(*points, degree)
    nodes, vectors = linalg.eigh_tridiagonal(a - a[0], b[1:])
    return a[0] + nodes, (b[0] * vectors[0]) ** 2


def _joined(one: Weighted, other: Weighted) -> Weighted:
    values, places = np.unique(np.r_[one[0], other[0]], return_inverse=True)
    return values, np.bincount(places, np.r_[one[1], other[1]], len(values))


def _total_of(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> Any:
    return function(present).sum(-1) if len(present := x[~np.isnan(x)]) else 0.0
