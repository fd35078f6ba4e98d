"""Samples whose values may be censored or truncated: reading them, checking them, and laying them out for a fit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.families.support import Support
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.data import as_numbers
from jaxmle.problem.labels import index_of, require_same_order
from jaxmle.problem.messages import listing

Bounds = tuple[np.ndarray, np.ndarray]


@immutable(eq=False)
class Censored:
    """Values known only to lie between two bounds. See `censored`."""

    lower: np.ndarray
    upper: np.ndarray
    index: pd.Index | None  # of the rows, if a bound had one


def censored(lower: Any, upper: Any) -> Censored:
    """Describe values that are known only to lie from `lower` to `upper`, ends included, for `distribution`.

    Equal bounds give an exact value, an `upper` of `inf` a right-censored one, and a `lower` of `-inf` a left-censored
    one. Either bound may be one number for all rows.
    """
    index = index_of({"lower": lower, "upper": upper})
    require_same_order("upper", upper, index)
    lower, upper = _as_column(read_numbers("lower", lower)), _as_column(read_numbers("upper", upper))
    if lower.shape != upper.shape and lower.ndim and upper.ndim:
        raise ValueError(f"censored needs bounds of one shape, but lower has {lower.shape} and upper {upper.shape}.")
    if upper.ndim and np.isin(upper, (0, 1)).all() and (lower > upper).any():
        raise ValueError(
            "censored takes two bounds, but upper looks like an indicator of events. "
            "Write censored(time, numpy.where(event, time, numpy.inf))."
        )
    lower, upper = np.broadcast_arrays(lower, upper)
    return Censored(lower, upper, index)


def _name_of(values: Any, default: str) -> str:
    """A column's own name, if it has one."""
    name = getattr(values, "name", None)
    return name if isinstance(name, str) and name else default


def read_numbers(default_name: str, values: Any) -> np.ndarray:
    """A float64 copy, which later changes to the caller's array cannot reach."""
    name = _name_of(values, default_name)
    numbers = np.asarray(as_numbers(name, values))
    if numbers.dtype.kind == "c":
        raise ValueError(f"{name!r} holds complex numbers.")
    return numbers.astype(np.float64)


def _as_column(numbers: np.ndarray) -> np.ndarray:
    """A table of one column is that column."""
    return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers


def read_sample(x: Any, support: Support, truncate: Any, trials: Any, freq_weights: Any) -> "Sample":
    """The arguments of `distribution` as arrays of matching shapes. `Sample.check` checks their values."""
    if isinstance(x, Censored):
        name, lower, upper = "x", x.lower, x.upper
    else:
        name = _name_of(x, "x")
        lower = upper = _as_column(read_numbers(name, x))
    if lower.ndim not in (1, 2):
        raise ValueError(f"{name!r} must be a column of values, or one row per dataset, but has shape {lower.shape}.")
    if not lower.size:
        raise ValueError(f"The data are empty: {name!r} has no values.")

    def beside(option: str, values: Any, default: float) -> np.ndarray:
        if isinstance(values, str):
            raise ValueError(f"distribution has no table, so {option} takes values: pass table[{values!r}].")
        require_same_order(option, values, index_of(x))
        numbers = read_numbers(option, default if values is None else values)
        numbers = _as_column(numbers) if lower.ndim == 1 else numbers
        if numbers.shape not in ((), lower.shape, lower.shape[-1:], (len(lower), 1)):
            raise ValueError(
                f"{option} must be one number or one for each value, in shape {lower.shape}, not {numbers.shape}."
            )
        return np.broadcast_to(numbers, lower.shape) if numbers.ndim else numbers

    if truncate is not None and not (isinstance(truncate, tuple | list | np.ndarray) and len(truncate) == 2):
        raise ValueError("truncate must be a pair (lower, upper). Write -inf or inf for an end that is open.")
    first, last = (None, None) if truncate is None else truncate
    window = beside("truncate[0]", first, -np.inf), beside("truncate[1]", last, np.inf)
    if support.discrete and not window[0].any() and (window[1] == np.inf).all():
        raise ValueError(
            "truncate includes its ends, so (0, inf) cuts off no count. To leave out zero, write (1, inf)."
        )
    return Sample(
        name,
        support,
        (lower, upper),
        window,
        None if trials is None else beside("trials", trials, 1.0),
        None if freq_weights is None else np.broadcast_to(beside("freq_weights", freq_weights, 1.0), lower.shape),
        index_of(x),
    )


@immutable(eq=False)
class Sample:
    """Each value lies within `bounds`, and would have gone unrecorded outside `window`.

    The bounds have shape (rows,) or (datasets, rows). The ends of the window and `trials` may also be single numbers.
    """

    name: str
    support: Support
    bounds: Bounds
    window: Bounds
    trials: np.ndarray | None
    weights: np.ndarray | None
    index: pd.Index | None  # of the values, or of the datasets where each is a row of a table

    @property
    def is_truncated(self) -> bool:
        """Whether any row's window has a finite end."""
        return bool((self.window[0] > -np.inf).any() or (self.window[1] < np.inf).any())

    @property
    def fits_one_point(self) -> bool:
        """Whether one value lies within the bounds of every row, so that the rows show no spread."""
        return bool(self.bounds[0][self._has_weight].max() <= self.bounds[1][self._has_weight].min())

    def check(self, family: str, labels: np.ndarray | None = None) -> None:
        """Raise a `ValueError` for the first unusable row of one dataset. `labels` number the rows."""
        counts = self._has_weight
        labels = np.arange(len(counts)) if labels is None else labels
        for rows, message in self._faults():
            if (rows := rows & counts).any():
                row = int(rows.argmax())
                ends = (f"{np.broadcast_to(end, rows.shape)[row]:.15g}" for end in (*self.bounds, *self.window))
                others = f" {rows.sum():,} rows have this fault." if rows.sum() > 1 else ""
                raise ValueError(message.format(*ends, name=repr(self.name), row=labels[row]) + others)
        exact = np.flatnonzero(counts & self._is_exact)
        trials = None if self.trials is None else np.broadcast_to(self.trials, counts.shape)[exact]
        self.support.check(self.bounds[0][exact], repr(self.name), family, trials, labels[exact])

    def columns(self) -> dict[str, np.ndarray]:
        """The data of a fit, with only the columns that this sample needs. `x` is NaN in an unusable row.

        In a censored row `x` is some value within the bounds, from which to start. Bounds that exclude nothing
        are infinite, and are left out if all are.
        """
        (lower, upper), is_exact = self._narrowed(), self._is_exact
        columns = {"x": self.bounds[0]}
        if not is_exact.all():
            columns = {"x": np.where(is_exact, self.bounds[0], self._within(lower, upper)), "exact": is_exact}
            columns |= self._opened(np.where(is_exact, -np.inf, lower), np.where(is_exact, np.inf, upper), "")
        columns |= self._opened(*self.window, "window_")
        unusable = is_exact & ~self.support.contains(self.bounds[0], self.trials)
        for rows, _ in self._faults():
            unusable |= rows
        if unusable.any():
            columns["x"] = np.where(unusable, np.nan, columns["x"])
        optional = {"trials": self.trials, "weights": self.weights}
        return columns | {name: values for name, values in optional.items() if values is not None}

    def notes(self, with_counts: bool) -> list[str]:
        """Sentences for a summary. Counts of the whole sample would mislead in the summary of one group."""
        (lower, upper), (first, last), notes = self.bounds, self.window, []
        kind = np.select([self._is_exact, upper == np.inf, lower == -np.inf], [0, 1, 2], 3).ravel()
        counts = np.bincount(kind, None if self.weights is None else self.weights.ravel(), 4)[1:]
        if with_counts and counts.any():
            named = zip(counts, ("on the right", "on the left", "to an interval"), strict=True)
            notes.append(f"Censored: {listing([f'{count:,.10g} {side}' for count, side in named if count])}.")
        if self.is_truncated:
            window = (
                "a range for each row" if first.ndim or last.ndim else f"the range from {first:.15g} to {last:.15g}"
            )
            notes.append(f"Truncated to {window}. The parameters are those of the distribution before truncation.")
        return notes

    @property
    def _has_weight(self) -> np.ndarray:
        """Whether each row has any weight."""
        return np.full(self.bounds[0].shape, True) if self.weights is None else self.weights > 0

    @property
    def _is_exact(self) -> np.ndarray:
        return self.bounds[0] == self.bounds[1]

    @property
    def _highest(self) -> Any:
        return self.support.upper if self.trials is None else self.trials

    def _narrowed(self) -> Bounds:
        """The bounds, cut down to the window and the support."""
        lower = np.maximum(self.bounds[0], np.maximum(self.window[0], self.support.lower))
        upper = np.minimum(self.bounds[1], np.minimum(self.window[1], self._highest))
        return (np.ceil(lower), np.floor(upper)) if self.support.discrete else (lower, upper)

    def _opened(self, lower: np.ndarray, upper: np.ndarray, prefix: str) -> dict[str, np.ndarray]:
        """The columns for a range in each row, in which an end that excludes nothing of the support is infinite."""
        lower = np.where(lower <= self.support.lower, -np.inf, lower)
        upper = np.where(upper >= self.support.upper, np.inf, upper)
        is_closed = (lower > -np.inf) | (upper < np.inf)
        if ((lower > -np.inf) & (upper < np.inf)).any():
            return {prefix + "lower": lower, prefix + "upper": upper}
        if not is_closed.any():
            return {}
        # One end per row halves the work.
        is_above = upper == np.inf
        return {prefix + "end": np.where(is_above, lower, upper), prefix + "is_above": is_above}

    def _within(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The middle of each interval or its finite end; one that excludes nothing borrows from another row."""
        with np.errstate(invalid="ignore"):
            point = np.where(upper == np.inf, lower, np.where(lower == -np.inf, upper, lower / 2 + upper / 2))
        point = np.floor(point) if self.support.discrete else point
        is_usable = self.support.contains(point)
        donor = np.take_along_axis(np.where(is_usable, point, 0.5), is_usable.argmax(-1, keepdims=True), -1)
        return np.where(is_usable, point, donor)

    def _faults(self) -> Iterator[tuple[np.ndarray, str]]:
        """Masks of rows, each with a message in which {0} and {1} are the bounds, and {2} and {3} the window."""
        (lower, upper), (first, last), is_exact = self.bounds, self.window, self._is_exact
        if lower is upper:
            yield np.isnan(lower), "{name} is missing (NaN) in row {row}. Leave such rows out, as dropna() does."
        else:
            yield (
                np.isnan(lower) | np.isnan(upper),
                "The bounds in row {row} are {0} and {1}. Write -inf or inf for an end that is open, "
                "and leave out rows that are missing.",
            )
        yield is_exact & np.isinf(lower), "{name} is infinite in row {row}. For a value beyond a limit, use censored()."
        yield lower > upper, "The lower bound {0} is above the upper bound {1} in row {row}."
        is_window = first <= last if self.support.discrete else first < last
        yield ~is_window, "truncate must have its lower end below its upper end, but is ({2}, {3}) in row {row}."
        yield is_exact & ((lower < first) | (lower > last)), "{name} is {0} in row {row}, outside truncate=({2}, {3})."
        if self.trials is not None:
            yield ~self.support.contains(self.trials), "trials must be a whole number from 0, but is not in row {row}."
        if not is_exact.all():
            low, high = self._narrowed()
            within = " within truncate=({2}, {3})" if self.is_truncated else ""
            yield (
                ~is_exact & (low > high if self.support.discrete else low >= high),
                "The bounds {0} and {1} in row {row} leave no room for " + self.support.description + within + ".",
            )
