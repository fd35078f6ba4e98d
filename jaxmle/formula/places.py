"""The times or places that a covariance structure runs over."""

from collections.abc import Sequence
from dataclasses import field, replace
from datetime import timedelta

import numpy as np
import pandas as pd

from jaxmle.formula.levels import compress, factorize, locate
from jaxmle.formula.table import Column
from jaxmle.numerics.immutable import immutable

# The kinds of covariance whose names begin so count whole lags.
LAGGED_KINDS = "ar1", "toep", "arma"
# Monthly dates may differ by this many days within their months, as the last working days do.
_MONTHLY_SLACK = 3


@immutable()
class Calendar:
    """The regular steps at which a series of dates or durations was observed, so that one step is one lag.

    `origin` and `step` count months if it `is_monthly`, and otherwise microseconds.
    """

    origin: int
    step: int
    is_monthly: bool

    @classmethod
    def of(cls, times: pd.Index) -> "Calendar | None":
        """The calendar of some distinct times in order, or None if they keep to no regular steps."""
        if len(times) < 2:
            return None
        if isinstance(times, pd.DatetimeIndex) and (gaps := np.diff(months := _ticks(times, True))).all():
            days = times.day.to_numpy()
            if min(np.ptp(days), np.ptp(times.days_in_month.to_numpy() - days)) <= _MONTHLY_SLACK:
                return cls(int(months[0]), int(np.gcd.reduce(gaps)), True)
        gaps = np.diff(ticks := _ticks(times, False))
        return None if (gaps % gaps.min()).any() else cls(int(ticks[0]), int(gaps.min()), False)

    def lags(self, name: str, times: pd.Series | pd.Index) -> np.ndarray:
        """The number of steps from the origin to each of the `times`, which are values of the column `name`."""
        if times.dtype.kind not in "mM":
            raise ValueError(f"{name!r} was fitted as dates or durations, so give it as those and not as numbers.")
        lags, rest = np.divmod(_ticks(times, self.is_monthly) - self.origin, self.step)
        if rest.any():
            raise ValueError(f"{name!r} was fitted in steps of {self}, and {times.array[rest.argmax()]} is not on one.")
        return lags.astype(float)

    def __str__(self) -> str:
        if self.is_monthly:
            return f"{self.step} month{'s' * (self.step > 1)}"
        return str(timedelta(microseconds=self.step)).removesuffix(", 0:00:00")


def _ticks(times: pd.Series | pd.Index, in_months: bool) -> np.ndarray:
    """Dates or durations as whole numbers of months or of microseconds."""
    return times.to_numpy().astype(f"{times.dtype.kind}8[{'M' if in_months else 'us'}]").astype(np.int64)


@immutable()
class Places:
    """The distinct times or places in order, with their `points` of shape (places, coordinates).

    A factor's coordinate is the position among its `declared` levels, so that a level with no row is still a gap.
    Places may be combinations of those along several `axes`, which `members` (places, axes) then number.
    """

    labels: pd.Index
    points: np.ndarray
    declared: pd.Index | None
    is_text: bool  # whether those levels are merely sorted
    axes: tuple["Places", ...] = ()
    members: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int))
    calendar: Calendar | None = None  # if the points count the steps of a series of dates

    @property
    def calendars(self) -> list[Calendar]:
        """Its own calendar, or those of its axes."""
        return [self.calendar] if self.calendar else [each for axis in self.axes for each in axis.calendars]

    def locate(self, name: str, columns: Sequence[pd.Series]) -> tuple[np.ndarray, "Places"]:
        """The index of each new row's place, and these places extended by any that only the new rows have."""
        if self.axes:
            ends = np.cumsum([axis.points.shape[1] for axis in self.axes])
            pairs = zip(self.axes, ends, strict=True)
            along, axes = zip(
                *(a.locate(name, columns[end - a.points.shape[1] : end]) for a, end in pairs), strict=True
            )
            both = np.vstack([self.members, np.column_stack(along)])
            slots = pd.factorize(_distinct(both)[0])[0]
            return slots[len(self.points) :], _combined(axes, both[np.unique(slots, return_index=True)[1]])
        if self.calendar:
            points = self.calendar.lags(name, columns[0])[:, None]
        elif self.declared is None:
            points = np.column_stack([Column(name, column).numbers() for column in columns])
        elif (points := locate(columns[0], self.declared, name)[:, None]).min(initial=0) < 0:
            unseen = columns[0][points[:, 0] < 0].tolist()[0]
            raise ValueError(f"{name!r} has the level {unseen!r}, which is not among {self.declared[:12].tolist()}.")
        both = np.vstack([self.points, points])
        slots = pd.factorize(_distinct(both)[0])[0]
        points = both[np.unique(slots, return_index=True)[1]]
        labels = _labels(points) if self.declared is None else self.declared[points[:, 0].astype(int)]
        return slots[len(self.points) :], replace(self, labels=labels, points=points)

    def of_level(self, level: int, fitted: int) -> tuple[np.ndarray, np.ndarray, "Places"]:
        """For places whose first axis is a factor: those of one level, as places along the second axis.

        Returns a mask of them, the index of each, or 0, and the places that those index. The first `fitted` stay first.
        """
        levels, inner = self.axes
        if (unseen := self.members[:, 0].max()) > self.members[:fitted, 0].max():
            raise ValueError(
                f"by= has no covariance for the level {levels.labels.tolist()[unseen]!r}, which was not fitted."
            )
        is_of_level = self.members[:, 0] == level
        slots, used = is_of_level * (np.cumsum(is_of_level) - 1), self.members[is_of_level, 1]
        if inner.axes:  # Each axis keeps only the places that this level has, too.
            along, kept = zip(
                *(_fitted_first(column, is_of_level[:fitted].sum()) for column in inner.members[used].T), strict=True
            )
            axes = [axis._take(rows) for axis, rows in zip(inner.axes, kept, strict=True)]
            return is_of_level, slots, _combined(axes, np.column_stack(along))
        return is_of_level, slots, inner._take(used)

    def _take(self, rows: np.ndarray) -> "Places":
        return replace(self, labels=self.labels[rows], points=self.points[rows])


def crossed_places(axes: Sequence[tuple[np.ndarray, Places]], fills_grid: bool) -> tuple[np.ndarray, Places]:
    """Like `read_places`, for the combinations of several axes. If it `fills_grid`, holes count as places."""
    along, places = zip(*axes, strict=True)
    shape = [len(axis.points) for axis in places]
    cells = np.asarray(np.ravel_multi_index(along, shape))
    slots, used = compress(cells)
    if fills_grid and np.prod(shape) <= 2 * len(used):
        slots, used = cells, np.arange(np.prod(shape))
    return slots, _combined(places, np.column_stack(np.unravel_index(used, shape)))


def _combined(axes: Sequence[Places], members: np.ndarray) -> Places:
    pairs = list(zip(axes, members.T, strict=True))
    labels = [axis.labels.get_level_values(k)[rows] for axis, rows in pairs for k in range(axis.labels.nlevels)]
    points = np.hstack([axis.points[rows] for axis, rows in pairs])
    return Places(pd.MultiIndex.from_arrays(labels), points, None, False, tuple(axes), members)


def _fitted_first(codes: np.ndarray, fitted: int) -> tuple[np.ndarray, np.ndarray]:
    """Number some codes afresh: those among the first `fitted` in order, and then the others. Returns the old, too."""
    first = np.unique(codes[:fitted])
    numbers, old = pd.factorize(np.r_[first, codes])
    return numbers[len(first) :], old


def read_places(
    source: str, columns: Sequence[pd.Series], is_text: bool, counts_lags: bool = False
) -> tuple[np.ndarray, Places]:
    """The index of each row's place, and the places. `source` is the term's text, for messages.

    Dates count days, unless the structure `counts_lags` and they keep to a `Calendar`.
    """
    if counts_lags and len(columns) == 1 and columns[0].dtype.kind in "mM":
        slots, times = pd.factorize(columns[0], sort=True)
        if calendar := Calendar.of(times):
            return slots, Places(times, calendar.lags(source, times)[:, None], None, False, calendar=calendar)
    if not any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
        slots, points = _distinct(np.column_stack([Column(source, column).numbers() for column in columns]))
        if len(columns) == 1 and columns[0].dtype.kind != "f":
            return slots, Places(factorize(columns[0])[1], points, None, False)
        return slots, Places(_labels(points), points, None, False)
    if len(columns) > 1:
        raise ValueError(f"In {source}, the coordinates must be numbers.")
    (slots, labels), declared = factorize(columns[0]), columns[0].cat.categories
    return slots, Places(labels, declared.get_indexer(labels)[:, None].astype(float), declared, is_text)


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each row among the distinct rows of `points`, and those rows in sorted order."""
    slots = np.zeros(len(points), np.int64)
    for column in points.T:
        codes, levels = factorize(pd.Series(column))
        if slots.any():
            slots = np.unique(slots * len(levels) + codes, return_inverse=True)[1]
        else:
            slots = codes.astype(np.int64)
    distinct = np.empty((slots.max(initial=-1) + 1, points.shape[1]))
    distinct[slots] = points
    return slots, distinct


def _labels(points: np.ndarray) -> pd.Index:
    return pd.Index(points[:, 0]) if points.shape[1] == 1 else pd.MultiIndex.from_arrays(list(points.T))
