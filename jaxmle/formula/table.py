"""Columns of a user's table: finding them, reading them, and refusing what would be misread."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxmle.problem.labels import require_distinct_spellings
from jaxmle.problem.messages import nearest

# What spreadsheets and other programs write for "no value". "None" is absent: it is a common level.
MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "#DIV/0!", "#VALUE!")
_DIGITS = r"[-+−(']?[$€£¥]?\s?[-−]?(\d+([.,'’\s]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?"
_NUMBER = re.compile(_DIGITS + r"\s?[%$€£¥)-]?")
_MEASUREMENT = re.compile(r"[<>≤≥~]?\s?" + _DIGITS + r"(\s\S+|[%$€£¥)])?|\d+[.,]\d+\S+|\d+[-/]\d+[-/]\d+([T ].*)?")
_PLACEHOLDER = re.compile(r"\W+|na|n\.a\.?|none|missing|[-+]?inf", re.IGNORECASE)
_INVISIBLE = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
_MANY_LEVELS = 20
_BOXED_TYPES = {
    "integer": "Int64",
    "boolean": "boolean",
    **dict.fromkeys(("timedelta", "timedelta64"), "timedelta64[us]"),
    **dict.fromkeys(("floating", "mixed-integer-float", "decimal", "empty"), "float64"),
}


@dataclass(frozen=True)
class Column:
    """Numbers, times or levels. `text` marks levels that arrived as strings, not declared as categories."""

    name: str
    values: pd.Series
    text: bool = False

    @property
    def categorical(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)

    @cached_property
    def _all_finite(self) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.values.dtype == np.float64 and bool(np.isfinite(self.values.to_numpy().sum()))

    def missing(self) -> np.ndarray | None:
        if self._all_finite:
            return None
        mask = self.values.isna().to_numpy()
        return mask if mask.any() else None

    def take(self, kept: np.ndarray) -> "Column":
        return Column(self.name, self.values[kept], self.text)

    def numbers(self) -> np.ndarray:
        """The values in float64; dates and durations count days."""
        if self.categorical:
            self.refuse_disguised_numbers()
            example = self.values.iloc[0]
            raise ValueError(f"Column {self.name!r} must hold numbers, but it holds levels such as {example!r}.")
        values = self.values.to_numpy()
        if values.dtype.kind == "M":
            values = values - np.datetime64("1970-01-01")
        if values.dtype.kind == "m":
            return values / np.timedelta64(1, "D")
        return values.astype(np.float64, copy=False)

    def refuse_infinite(self) -> None:
        if self.values.dtype == np.float64 and not self._all_finite:
            infinite = self.values.index[np.isinf(self.values.to_numpy())]
            if len(infinite):
                raise ValueError(
                    f"Column {self.name!r} is infinite in {len(infinite)} of its rows, first in row {infinite[0]}. "
                    "Correct those values, or set them to NaN to leave their rows out."
                )

    def labels(self, learning: bool) -> pd.Series:
        """The values as levels. A text "NA" may be a missing value or North America, and only the user knows which."""
        if learning and self.text and len(found := self.values.cat.categories.intersection(MISSING_MARKERS)):
            raise ValueError(
                f"Column {self.name!r} holds the text {found[0]!r}. If that marks a missing value, replace it with "
                "NaN or None; if it is a level, give the column a categorical type."
            )
        if learning and self.text:
            require_distinct_spellings(f"Column {self.name!r}", self.values.cat.categories)
        return self.values

    def refuse_disguised_numbers(self) -> None:
        """Numbers read as text would silently become a level each."""
        if not self.text:
            return
        levels = self.values.cat.categories
        levels = levels[:: max(1, len(levels) // 1000)].difference(MISSING_MARKERS)
        levels = [level for level in levels if not _PLACEHOLDER.fullmatch(level)]
        others = [level for level in levels if not _NUMBER.fullmatch(level)]
        measurements = sum(bool(_MEASUREMENT.fullmatch(level)) for level in levels)
        mostly_measurements = len(levels) > _MANY_LEVELS and measurements > 0.8 * len(levels)
        if levels and (len(others) <= len(levels) // 8 or mostly_measurements):
            unreadable = self.values.cat.categories[np.isnan(pd.to_numeric(self.values.cat.categories, "coerce"))]
            example = (others or list(unreadable) or levels)[0]
            raise ValueError(
                f"Column {self.name!r} holds numbers or dates stored as text, such as {example!r}. Convert it, "
                "minding decimal commas, thousands separators, units and markers of missing values; "
                "or give it a categorical type if its values are levels."
            )


def read_column(name: str, values: Any) -> Column:
    """Bring any one-dimensional container to one of a few types, indexed by position."""
    if not isinstance(values, pd.Series) and nw.dependencies.is_into_series(values):
        return _read_narwhals(name, nw.from_native(values, series_only=True))
    if not isinstance(values, pd.Series | pd.api.extensions.ExtensionArray | list):
        values = np.asanyarray(values)
    if getattr(values, "ndim", 1) != 1 or (isinstance(values, list) and any(map(_is_sequence, values[:1]))):
        raise ValueError(f"{name!r} must be one column of values, but has shape {np.shape(values)}.")
    series = pd.Series(values, copy=False).reset_index(drop=True)
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return Column(name, _stripped(series.cat.codes.to_numpy(), dtype.categories, sort=False))
    if isinstance(dtype, pd.PeriodDtype):
        return Column(name, series.dt.to_timestamp())
    if dtype.kind in "iub" or dtype == np.float64:
        return Column(name, series)
    if dtype.kind == "f":
        return Column(name, pd.Series(series.to_numpy(np.float64, na_value=np.nan), copy=False))
    if dtype.kind == "M":
        return Column(name, pd.Series(pd.to_datetime(series, utc=True).to_numpy("datetime64[us]")))
    if dtype.kind == "m":
        return Column(name, series.astype("timedelta64[us]"))
    if dtype.kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers.")
    codes, levels = pd.factorize(series)
    kind = pd.api.types.infer_dtype(levels)
    if kind in ("date", "datetime", "datetime64"):
        return read_column(name, pd.to_datetime(series, utc=True))
    if kind in _BOXED_TYPES:
        return read_column(name, series.astype(object).where(codes >= 0, None).astype(_BOXED_TYPES[kind]))
    return Column(name, _stripped(codes, levels.astype(str), sort=True), text=True)


def _read_narwhals(name: str, series: nw.Series) -> Column:
    if series.implementation.is_pyarrow():
        return read_column(name, series.to_native().to_pandas(integer_object_nulls=True))
    if series.null_count() == len(series):
        return read_column(name, np.full(len(series), np.nan))
    if series.dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String)
        levels = list(series.dtype.categories) if isinstance(series.dtype, nw.Enum) else text.unique().drop_nulls()
        codes = text.replace_strict(list(levels), range(len(levels)), return_dtype=nw.Int32).fill_null(-1).to_numpy()
        values = _stripped(codes, pd.Index(list(levels), dtype=str), sort=series.dtype != nw.Enum)
        return Column(name, values, text=series.dtype == nw.String)
    if series.dtype == nw.Int64 and series.null_count():  # As floats, long identifiers would lose their last digits.
        return read_column(name, pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy()))
    return read_column(name, series.to_numpy())


def _stripped(codes: np.ndarray, levels: pd.Index, sort: bool) -> pd.Series:
    """Surrounding space and the encoding of accents do not tell levels apart, and a blank is missing."""
    if pd.api.types.is_string_dtype(levels):
        levels = levels.str.normalize("NFC").str.strip(_INVISIBLE)
        merged, levels = pd.factorize(levels.where(levels != ""), sort=sort)
        codes = np.append(merged, -1)[codes]
    return pd.Series(pd.Categorical.from_codes(codes, levels, validate=False))


def _tidy(header: str) -> str:
    return " ".join(unicodedata.normalize("NFC", header).strip(_INVISIBLE).split())


class Table:
    """A pandas, polars or Arrow table, or a mapping of columns. Only the columns asked for are read."""

    def __init__(self, data: Any) -> None:
        if not isinstance(data, pd.DataFrame | Mapping):
            if not nw.dependencies.is_into_dataframe(data):
                raise TypeError(f"data must be a table or a dict of columns, not {type(data).__name__}.")
            data = nw.from_native(data, eager_only=True)
        self._data = data
        self._headers: dict[str, list[Any]] = {}
        for header in data if isinstance(data, Mapping) else data.columns:
            self._headers.setdefault(_tidy(str(header)), []).append(header)
        self.index = data.index if isinstance(data, pd.DataFrame) else None

    @property
    def names(self) -> list[str]:
        return list(self._headers)

    def __contains__(self, name: str) -> bool:
        return _tidy(name) in self._headers

    def require(self, name: str) -> None:
        if name in self:
            return
        hint = nearest(name, self.names)
        if len(self.names) == 1 and name in self.names[0]:
            hint = f"The only column is {self.names[0]!r}: was the file read with the wrong separator?"
        elif any(header.startswith("Unnamed: ") for header in self.names[1:]):
            hint += " Does the file have rows above its header?"
        elif longer := [header for header in self.names if re.match(re.escape(name) + r"[^\w.]", header)]:
            hint = f"Did you mean `{longer[0]}`? Such a name needs the back-ticks."
        raise ValueError(f"The data have no column {name!r}. {hint}")

    def read(self, names: Iterable[str]) -> tuple[dict[str, Column], int]:
        """The named columns and the number of rows. In a mapping, a single value stands for every row."""
        raw = {name: self._values(name) for name in names}
        if not isinstance(self._data, Mapping):
            return {name: read_column(name, values) for name, values in raw.items()}, len(self._data)
        lengths = {name: len(values) for name, values in (raw or self._data).items() if _is_sequence(values)}
        if raw and len(set(lengths.values())) > 1:
            raise ValueError(f"The columns differ in length: {lengths}.")
        nrows = next(iter(lengths.values()), 1)
        return {name: read_column(name, v if name in lengths else [v] * nrows) for name, v in raw.items()}, nrows

    def _values(self, name: str) -> Any:
        self.require(name)
        headers = self._headers[_tidy(name)]
        headers = [header for header in headers if header == name] or headers
        if len(headers) > 1:
            raise ValueError(f"The data have {len(headers)} columns named {name!r}. Rename or drop all but one.")
        return self._data[headers[0]]


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
