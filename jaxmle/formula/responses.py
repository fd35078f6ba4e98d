"""Many responses to one design, and their offsets: matched to the data's rows by name, or else by position."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.table import read_column
from jaxmle.problem.data import column_names, is_table
from jaxmle.problem.labels import index_of
from jaxmle.problem.messages import listing

# Names the axes of an array, which only count its rows and columns.
_UNNAMED = "(position)"


class ResponseMatrix(NamedTuple):
    """Many responses to one `frame`. `values` and any `offsets` have shape (responses, kept rows)."""

    frame: ModelFrame  # with any offset that all responses share
    values: np.ndarray
    labels: pd.Index
    offsets: np.ndarray | None


def read_responses(frame: ModelFrame, Y: Any, offset: Any) -> ResponseMatrix:
    """Read `Y`, which has a row per response. `offset` is None, a number, one row for all, or shaped like `Y`."""
    table = as_table(Y, "Y")
    order = order_by_name(frame, table.columns, "Y")
    values, labels = _kept_columns(frame, table, order, "Y"), table.index
    labels = labels.rename(None) if labels.name == _UNNAMED else labels
    if offset is None:
        return ResponseMatrix(frame.with_response(None, None), values, labels, None)

    if np.ndim(offset) < 2:
        row = read_column("offset", np.full(frame.nrows, offset) if np.ndim(offset) == 0 else offset).numbers()
        is_constant, names = np.ndim(offset) == 0, index_of(offset)
        offset = as_table(row[None], "offset")
        offset = offset if names is None else offset.set_axis(names, axis=1)
    else:
        is_constant, offset = False, as_table(offset, "offset")
    offset_order = order_by_name(frame, offset.columns, "offset")
    if offset_order is None and not is_constant and order is not None and (np.diff(order) < 0).any():
        raise ValueError(
            "The columns of Y name the data's rows in another order, so it is unclear which order offset follows. "
            "Give offset the same names, as a pandas Series or DataFrame."
        )
    offsets = _kept_columns(frame, offset, offset_order, "offset")
    if len(offsets) == 1:
        if not (is_finite := np.isfinite(offsets[0])).all():
            raise ValueError(f"offset is not finite in row {np.flatnonzero(frame.kept)[is_finite.argmin()]}.")
        return ResponseMatrix(frame.with_response(None, offsets[0]), values, labels, None)
    if len(offsets) != len(labels):
        raise ValueError(f"offset has {len(offsets)} rows, but there are {len(labels)} responses.")
    rows = _matched(offset.index, labels, "The rows of offset", "responses")
    return ResponseMatrix(frame.with_response(None, None), values, labels, offsets if rows is None else offsets[rows])


def as_table(values: Any, name: str) -> pd.DataFrame:
    """A table or matrix of numbers as a DataFrame. The axes of an array are marked as having no names."""
    if not isinstance(values, pd.DataFrame) and is_table(values):
        values = pd.DataFrame({header: read_column(header, values[header]).values for header in column_names(values)})
    if not isinstance(values, pd.DataFrame):
        if isinstance(values, dict):
            raise ValueError(f"{name} must be an array or a table with a row per response. Try DataFrame({name}).T.")
        array = np.ma.filled(np.ma.asanyarray(values, np.float64), np.nan)
        if array.ndim != 2:
            raise ValueError(f"{name} must have a row per response, but has shape {array.shape}.")
        return pd.DataFrame(array, copy=False).rename_axis(index=_UNNAMED, columns=_UNNAMED)
    if text := [header for header, dtype in values.dtypes.items() if dtype.kind not in "fiub"]:
        raise ValueError(f"Column {text[0]!r} of {name} does not hold numbers. Labels belong in the index.")
    return values


def order_by_name(frame: ModelFrame, headers: pd.Index, name: str) -> np.ndarray | None:
    """For each of the data's rows, its position among `headers`, or None if they go by position.

    The rows are named by the data's index, or else by a column. Headers that only count from 0 or 1 name no column.
    """
    if frame.index is not None and len(headers) in (len(frame.kept), frame.nrows):
        rows = frame.index if len(headers) == len(frame.kept) else frame.index[frame.kept]
        if (order := _matched(headers, rows, f"The samples of {name}", "data's rows")) is not None:
            return order
    if frame.table.data is None or headers.name == _UNNAMED or isinstance(headers, pd.MultiIndex):
        return None
    spelled, counted = pd.Index(headers.astype(str).str.strip()), np.arange(len(headers))
    is_counted = any(spelled.equals(pd.Index(counted + first).astype(str)) for first in (0, 1))
    return _order_by_column(frame, spelled, name) if spelled.is_unique and not is_counted else None


def _order_by_column(frame: ModelFrame, headers: pd.Index, name: str) -> np.ndarray | None:
    """`order_by_name`, by the column of text or whole numbers whose labels spell the `headers`, if there is one."""
    data, orders = frame.table.data, {}
    has_one_each = len(headers) in (len(frame.kept), frame.nrows)
    groups = {term.group for predictor in frame.predictors.values() for term in predictor.random}
    columns = list(data.items()) if hasattr(data, "items") else [(key, data[key]) for key in column_names(data)]
    if frame.index is not None:
        columns.append((frame.index.name or "index", frame.index))
    for key, values in columns:
        labels = np.asarray(values)
        # Numbers may be among the headers by accident, so they must be all of them, or else group the rows.
        is_text = labels.dtype.kind in "OU"
        is_whole = labels.dtype.kind in "iu" and (has_one_each or key in groups)
        if labels.shape != frame.kept.shape or not (is_text or (is_whole and str(labels[frame.kept][0]) in headers)):
            continue
        labels = pd.Index(labels[frame.kept] if len(headers) == frame.nrows else labels).astype(str).str.strip()
        if has_one_each and not labels.dropna().is_unique:
            continue  # A column of mothers also holds the samples' names, but it does not say which row is whose.
        order = headers.get_indexer(labels)
        if has_one_each and is_text:
            _matched(headers, labels, f"The samples of {name}", f"column {key!r}")  # Refuses a partial match.
        if (order[frame.kept] if len(order) > frame.nrows else order).min() >= 0:
            orders[key] = order
    if not orders:
        return None
    first, *others = orders.values()
    if any((other != first).any() for other in others):
        raise ValueError(
            f"The samples of {name} are named in the columns {listing(list(map(repr, orders)))}, which differ. "
            "Pass an array with a column for each row of the data."
        )
    return first


def _matched(given: pd.Index, wanted: pd.Index, what: str, others: str) -> np.ndarray | None:
    """Where each wanted name stands among those given, or None if they go by position."""
    if given.name == _UNNAMED or not (given.is_unique and wanted.is_unique):
        return None
    places = given.get_indexer(wanted)
    if (is_found := places >= 0).all():
        if isinstance(given, pd.RangeIndex) and not given.equals(wanted):
            raise ValueError(
                f"{what} are numbered in order, and the {others} have those numbers in another. Pass an array to "
                "match by position, or reindex to match by label."
            )
        return places
    # Numbers may overlap by accident, as when one side counts from 1.
    if given.dtype.kind not in "iu" and (is_found & (places != np.arange(len(places)))).any():
        lacking = listing([repr(label) for label in wanted[~is_found].tolist()])
        raise ValueError(f"{what} have the names of the {others} in another order, but lack {lacking}.")
    return None


def _kept_columns(frame: ModelFrame, table: pd.DataFrame, order: np.ndarray | None, name: str) -> np.ndarray:
    """The table's columns for the kept rows, in the data's order, as a copy that the caller cannot change."""
    if table.shape[1] not in (len(frame.kept), frame.nrows) or not len(table):
        kept = f", or each of the {frame.nrows} kept" if frame.nrows < len(frame.kept) else ""
        raise ValueError(
            f"{name} must have a row per response and a column for each of the data's {len(frame.kept)} rows"
            f"{kept}, but has shape {table.shape}."
        )
    columns = np.arange(table.shape[1]) if order is None else order
    columns = columns if len(columns) == frame.nrows else columns[frame.kept]
    return table.to_numpy(np.float64, na_value=np.nan).take(columns, axis=1)
