"""Columns of a user's table: finding them, reading them, and refusing what would be misread."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.levels import factorize
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.data import column_names, is_table
from jaxmle.problem.labels import (
    UNDECLARED,
    as_series,
    index_of,
    require_aligned,
    require_all_digits,
    require_distinct_spellings,
)
from jaxmle.problem.messages import listing, nearest

# What spreadsheets and other programs write for "no value". "None" is absent: it is a common level.
MISSING_MARKERS: tuple[str, ...] = ("NA", "N/A", "n/a", "n.a.", "<NA>", "NaN", "nan", "NaT", "NULL", "null", ".")
MISSING_MARKERS += ("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?")
_DIGITS = r"[-+−(']?[$€£¥]?\s?[-−]?(\d+([.,'’\s]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?"
_NUMBER = _DIGITS + r"\s?[%$€£¥)-]?"
_MEASUREMENT = r"[<>≤≥~]?\s?" + _DIGITS + r"(\s\S+|[%$€£¥)])?|\d+[.,]\d+\S+"
_BOUND = r"[<>≤≥~]=?\s?" + _DIGITS
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR, _CLOCK = r"\d\d?(st|nd|rd|th)?", r"(\d\d){1,2}", r"[012]?\d:[0-5]\d(:\d\d([.,]\d+)?)?"
_DATE = (
    r"(?i)"
    rf"([a-z]+,? )?(\d{{4}}[-/.] ?\d\d?[-/.] ?\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}|{_DAY}[-/. ]*{_MONTH}[-/, ]*{_YEAR}"
    rf"|{_MONTH}[- ]*({_DAY},? )?{_YEAR}|\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY})([T, ].*)?"
    rf"|(19|20)\d\d[-/](0[1-9]|1[0-2])|\d\d?/(19|20)\d\d|\d{{8}}T\d+Z?|{_CLOCK}( ?[ap]m)?"
)
_PLACEHOLDER = re.compile(r"\W+|na|n\.a\.?|none|missing|[-+]?inf", re.IGNORECASE)
_INVISIBLE = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
_MANY_LEVELS = 20
FEWEST_TOTALLED = 6  # rows, for the last to be taken as their total
_BOXED_TYPES = {
    "boolean": "boolean",
    **dict.fromkeys(("timedelta", "timedelta64"), "timedelta64[us]"),
    **dict.fromkeys(("floating", "mixed-integer-float", "decimal", "empty"), "float64"),
}


@immutable()
class Column:
    """One column of a table, which holds numbers, times or levels.

    `text` marks levels that arrived as strings and were not declared as categories. Dates are held in UTC, and
    `is_zoned` marks those that arrived with a time zone.
    """

    name: str
    values: pd.Series
    text: bool = False
    is_zoned: bool = False

    @property
    def categorical(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)

    @cached_property
    def _all_finite(self) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.values.dtype == np.float64 and bool(np.isfinite(self.values.to_numpy().sum()))

    @cached_property
    def missing(self) -> np.ndarray | None:
        """A mask of the rows that have no value, or None if all have one."""
        if self._all_finite:
            return None
        mask = self.values.isna().to_numpy()
        return mask if mask.any() else None

    def take(self, kept: np.ndarray) -> "Column":
        return Column(self.name, self.values[kept], self.text, self.is_zoned)

    def row_of_each_level(self) -> tuple[pd.Index, np.ndarray]:
        """The levels in use, and for each the position of a row that has it."""
        codes, levels = factorize(self.values)
        rows = np.zeros(len(levels) + 1, int)  # The last is a spare place for a missing value.
        rows[codes] = np.arange(len(codes))
        return levels, rows[:-1]

    def numbers(self) -> np.ndarray:
        """The values in float64; dates and durations count days."""
        if self.categorical:
            self.refuse_disguised_numbers()
            example = self.values.cat.categories[0]
            raise ValueError(f"Column {self.name!r} must hold numbers, but it holds levels such as {example!r}.")
        if self.values.dtype.kind not in "mM":
            return self.values.to_numpy(np.float64, na_value=np.nan)
        values = self.values.to_numpy()
        if values.dtype.kind == "M":
            values = values - np.datetime64("1970-01-01")
        return values / np.timedelta64(1, "D")

    def refuse_infinite(self) -> None:
        if self.values.dtype == np.float64 and not self._all_finite:
            infinite = self.values.index[np.isinf(self.values.to_numpy())]
            if len(infinite):
                raise ValueError(
                    f"Column {self.name!r} is infinite in {len(infinite)} of its rows, first in row {infinite[0]}. "
                    "Correct those values, or set them to NaN to leave their rows out."
                )

    def labels(self, learning: bool) -> pd.Series:
        """The values as levels. When `learning`, a text such as "NA" is refused: it may be missing or North America."""
        if (
            learning
            and self.text
            and (markers := [text for text in self.values.cat.categories.tolist() if text in MISSING_MARKERS])
        ):
            raise ValueError(
                f"Column {self.name!r} holds the text {markers[0]!r}. If that marks a missing value, replace it with "
                "NaN or None; if it is a level, give the column a categorical type."
            )
        if learning and self.text:
            require_distinct_spellings(f"Column {self.name!r}", self.values.cat.categories)
        if self.values.dtype == np.float64:
            require_all_digits(f"Column {self.name!r}", self.values.to_numpy())
        return self.values

    def refuse_disguised_numbers(self) -> None:
        """Refuse text that is mostly numbers or dates, since each value would silently become a level."""
        if not self.text:
            return
        codes, levels = self.values.cat.codes.to_numpy(), self.values.cat.categories
        step = max(1, len(levels) // 1000)
        counts = zip(levels[::step], np.bincount(codes + np.intp(1), minlength=len(levels) + 1)[1::step], strict=True)
        row_counts = {
            level: n for level, n in counts if n and not (level in MISSING_MARKERS or _PLACEHOLDER.fullmatch(level))
        }
        others = [level for level in row_counts if not (re.fullmatch(_NUMBER, level) or re.fullmatch(_DATE, level))]
        readable = len(row_counts) - len(others)
        # A score with a stray entry is mostly numbers by its rows; "0", "1-2" and "3+" are levels.
        has_strays = readable > len(others) and 10 * sum(row_counts[level] for level in others) <= sum(
            row_counts.values()
        )
        has_bounds = readable > 2 and all(re.fullmatch(_BOUND, level) for level in others)
        measurements = (level for level in row_counts if re.fullmatch(_MEASUREMENT, level))
        has_units = len(row_counts) > _MANY_LEVELS and len(list(measurements)) > 0.8 * len(row_counts)
        if row_counts and (len(others) <= len(row_counts) // 8 or has_strays or has_bounds or has_units):
            unreadable = others or list(levels[np.isnan(pd.to_numeric(levels, "coerce"))])
            example = [*unreadable, *row_counts][0]
            advice = "decimal commas, thousands separators, units, the order of day and month, and marks for no value"
            raise ValueError(
                f"Column {self.name!r} holds numbers or dates stored as text, such as {example!r}. "
                f"Convert it, minding {advice if unreadable else 'spaces and quotes in the file'}; "
                "or if its values are levels, write C(...) around it or give it a categorical type."
            )

    def ends_in_total(self, earlier_total: float = 0.0, earlier_largest: float = 0.0) -> bool:
        """Whether the last value is the sum of the others, and too far beyond them for that to be chance.

        Of a stream, the rows before these are known by their total and their largest magnitude.
        """
        if self.values.dtype.kind not in "iuf" or len(self.values) < FEWEST_TOTALLED or self.values.iloc[-2:].hasnans:
            return False
        if not abs(float(self.values.iloc[-1])) > 4 * abs(float(self.values.iloc[-2])):
            return False
        values = self.numbers()
        with np.errstate(over="ignore", invalid="ignore"):
            above, last = values[:-1], float(values[-1])
            largest, total = max(float(np.nanmax(abs(above))), earlier_largest), float(np.nansum(above)) + earlier_total
            # Small counts add up by chance.
            return abs(last) > max(4 * largest, 0 if last % 1 else 50) and abs(total / last - 1) < 1e-9


def refuse_totals(names: Iterable[str]) -> None:
    """Refuse a last row of totals. `names` are the columns that end in their total, if any do."""
    if totals := list(map(repr, names)):
        raise ValueError(
            f"The last row looks like a row of totals: in {listing(totals)} it is the sum of the others. "
            "Drop it, or move it up if it is an observation."
        )


def read_column(name: str, values: Any) -> Column:
    """Bring any one-dimensional container to one of a few types, indexed by position."""
    series = as_series(repr(name), values).reset_index(drop=True)
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        is_text = series.attrs.get(UNDECLARED, False)
        return Column(name, _stripped(series.cat.codes.to_numpy(), dtype.categories, is_text, dtype.ordered), is_text)
    if isinstance(dtype, pd.PeriodDtype):
        return Column(name, series.dt.to_timestamp())
    if dtype.kind in "iub" or dtype == np.float64:
        return Column(name, series)
    if dtype.kind == "f":
        return Column(name, pd.Series(series.to_numpy(np.float64, na_value=np.nan), copy=False))
    if dtype.kind == "M":
        dates = pd.Series(pd.to_datetime(series, utc=True).to_numpy("datetime64[us]"))
        return Column(name, dates, is_zoned=series.dt.tz is not None)
    if dtype.kind == "m":
        return Column(name, series.astype("timedelta64[us]"))
    if dtype.kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers.")
    codes, levels = pd.factorize(series)
    kind = pd.api.types.infer_dtype(levels)
    if kind == "mixed" and _is_sequence(levels[0]):
        raise ValueError(f"{name!r} must be one column of values, but holds entries such as {levels[0]!r}.")
    if kind in ("date", "datetime", "datetime64"):
        return read_column(name, pd.to_datetime(series, utc=True))
    if kind == "integer" or (kind == "decimal" and all(level == level.to_integral() for level in levels)):
        whole = [int(level) for level in levels]  # As floats, long identifiers would lose their last digits.
        exact = pd.array(whole, "Int64" if max(map(abs, whole)) < 2**63 else object)
        return Column(name, pd.Series(exact.take(codes, allow_fill=True)))
    if kind in _BOXED_TYPES:
        return read_column(name, series.astype(object).where(codes >= 0, None).astype(_BOXED_TYPES[kind]))
    return Column(name, _stripped(codes, levels.astype(str), sort=True), text=True)


def _stripped(codes: np.ndarray, levels: pd.Index, sort: bool, is_ordered: bool = False) -> pd.Series:
    """A categorical Series whose levels ignore surrounding space and the encoding of accents. A blank is missing."""
    if pd.api.types.is_string_dtype(levels):
        tidied = [unicodedata.normalize("NFC", level).strip(_INVISIBLE) for level in levels.tolist()]
        distinct = [level for level in dict.fromkeys(sorted(tidied) if sort else tidied) if level]
        places = {level: k for k, level in enumerate(distinct)}
        codes = np.array([*(places.get(level, -1) for level in tidied), -1])[codes]
        levels = pd.Index(distinct, levels.dtype)
    return pd.Series(pd.Categorical.from_codes(codes, levels, is_ordered, validate=False))


def _tidy(header: str) -> str:
    return " ".join(unicodedata.normalize("NFC", header).strip(_INVISIBLE).split())


class InputTable:
    """A pandas, polars or Arrow table, or a mapping of columns. Only the columns asked for are read."""

    def __init__(self, data: Any) -> None:
        if not isinstance(data, Mapping) and not is_table(data):
            raise TypeError(f"data must be a table or a dict of columns, not {type(data).__name__}.")
        self._data = data
        self._headers: dict[str, list[Any]] = {}
        for header in data if isinstance(data, Mapping) else column_names(data):
            self._headers.setdefault(_tidy(str(header)), []).append(header)
        self.index = data.index if isinstance(data, pd.DataFrame) else None

    @property
    def names(self) -> list[str]:
        return list(self._headers)

    def __contains__(self, name: str) -> bool:
        return _tidy(name) in self._headers

    def require(self, name: str) -> None:
        """Refuse a name that is not a column, with a hint at the likeliest cause."""
        if name in self:
            return
        hint = nearest(name, self.names)
        if self.index is not None and name in self.index.names:
            hint = "It is in the index, which reset_index() turns into columns."
        elif len(self.names) == 1 and name in self.names[0]:
            hint = f"The only column is {self.names[0]!r}: was the file read with the wrong separator?"
        elif any("\r" in str(originals[0]).strip() for originals in self._headers.values()):
            hint = "A header holds a carriage return: was the file read with the wrong line ends?"
        elif any(header.startswith(("Unnamed: ", "_duplicated_")) for header in self.names[1:]) or "```" in hint:
            hint += " Does the file have rows above its header?"
        elif longer := [header for header in self.names if re.match(re.escape(name) + r"[^\w.]", header)]:
            hint = f"Did you mean `{longer[0]}`? Such a name needs the back-ticks."
        raise ValueError(f"The data have no column {name!r}. {hint}")

    def read(self, names: Iterable[str]) -> tuple[dict[str, Column], int]:
        """The named columns and the number of rows. In a mapping, a single value stands for every row."""
        raw = {name: self.values(name) for name in names}
        if not isinstance(self._data, Mapping):
            return {name: read_column(name, values) for name, values in raw.items()}, self._data.shape[0]
        lengths = {name: len(values) for name, values in (raw or self._data).items() if _is_sequence(values)}
        if raw and len(set(lengths.values())) > 1:
            raise ValueError(f"The columns differ in length: {lengths}.")
        require_aligned(raw.items())
        self.index = index_of(raw)
        nrows = next(iter(lengths.values()), 1)
        return {name: read_column(name, v if name in lengths else [v] * nrows) for name, v in raw.items()}, nrows

    def values(self, name: str) -> Any:
        """A column as the table holds it."""
        self.require(name)
        headers = self._headers[_tidy(name)]
        headers = [header for header in headers if header == name] or headers
        if len(headers) > 1:
            raise ValueError(f"The data have {len(headers)} columns named {name!r}. Rename or drop all but one.")
        return self._data[headers[0]]


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
