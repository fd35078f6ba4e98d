"""Turn values into JSON and a list of arrays, and back.

None, truth values, finite numbers, texts and lists stand for themselves. Anything else is an object with one key,
which names its kind, over the list of its parts. A kind is looked up in `_BUILDERS`, so a file can call nothing else.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.families.censoring import Censored
from jaxmle.problem import constraints, ordering
from jaxmle.problem.constraints import FormulaParameter, Parameter
from jaxmle.problem.correlation import Correlation, correlation
from jaxmle.problem.data import column_names, is_table
from jaxmle.problem.history import Absent
from jaxmle.problem.labels import as_series

_CONSTRAINTS = {
    constraints.Constraint: "none",
    constraints.Positive: "positive",
    constraints.Bounded: "bounded",
    constraints.Simplex: "simplex",
    constraints.PositiveDefinite: "covariance",
    Correlation: "correlation",
} | dict.fromkeys([ordering.Ordered, ordering.OrderedFromBound, ordering.OrderedBetween], "ordered")


class NotPlain(TypeError):
    """A value is, or holds, something that a file cannot: a function, a stream or an object of the user's."""


def encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """The JSON for a value. Its arrays are appended to `arrays`, and go by their positions there."""
    if isinstance(value, np.number | np.bool_ | np.str_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [encoded(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufmMU" and not np.ma.isMaskedArray(value):
        arrays.append(value)
        return {"array": [len(arrays) - 1]}
    kind, *parts = _parts(value)
    return {kind: encoded(parts, arrays)}


def decoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """The value that `encoded` was given, or its equal in plain types."""
    if isinstance(value, list):
        return [decoded(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, parts),) = value.items()
    return arrays[parts[0]] if kind == "array" else _BUILDERS[kind](*decoded(parts, arrays))


def _parts(value: Any) -> tuple[Any, ...]:
    """The kind of a value, followed by its parts."""
    if value is Absent:
        return ("absent",)
    if isinstance(value, float) or value is pd.NA or value is pd.NaT:
        return "float", repr(value) if isinstance(value, float) else "nan"
    if type(value) is tuple or isinstance(value, range):
        return "tuple", *value
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, Mapping):
        return "dict", *([key, item] for key, item in value.items())
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return ("key", np.asarray(jax.random.key_data(value))) if is_key else ("same", np.asarray(value))
    if np.ma.isMaskedArray(value):
        return "same", np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray) and value.dtype == object:
        codes, distinct = pd.factorize(value.ravel())
        return "objects", codes.reshape(value.shape), *distinct
    if sparse.issparse(value):
        entries = sparse.coo_array(value)
        return "sparse", entries.data, entries.row, entries.col, entries.shape
    if isinstance(value, Parameter) and type(value.constraint) in _CONSTRAINTS:
        name, held = _CONSTRAINTS[type(value.constraint)], np.array(value.where_fixed)
        return "parameter", name, value.value, value.lower, value.upper, held, value.is_latent
    if isinstance(value, FormulaParameter):
        return "predictor", value.formula, value.start, value.known_cov, value.known_precision, value.kinds
    if isinstance(value, Censored):
        return "censored", value.lower, value.upper, value.index
    return _parts_of_table(value)


def _parts_of_table(value: Any) -> tuple[Any, ...]:
    """The same for a table, and for what is found in one."""
    if isinstance(value, pd.DataFrame):
        return "table", value.index, value.columns, *(_values(column) for _, column in value.items())
    if isinstance(value, pd.Series):
        return "series", _values(value), value.index, value.name
    if isinstance(value, pd.RangeIndex):
        return "range", value.start, value.stop, value.step, value.name
    if isinstance(value, pd.MultiIndex):
        return "levels", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pd.Index):
        return "index", _values(value), value.name
    if isinstance(value, pd.Categorical):
        return "categorical", value.codes, value.categories, bool(value.ordered)
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        return "time", np.array(value.to_numpy()), str(value.tz) if getattr(value, "tz", None) else None
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    if is_table(value):
        return _parts_of_table(pd.DataFrame({name: as_series(name, value[name]) for name in column_names(value)}))
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return "same", as_series("A column", value)
    raise NotPlain(type(value).__name__)


def _values(column: pd.Series | pd.Index) -> Any:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(object)


def _parameter(name: str, value: Any, lower: Any, upper: Any, held: np.ndarray, is_latent: bool) -> Parameter:
    wrappers: dict[str, Callable[[Any], Parameter]] = {
        "none": Parameter,
        "positive": constraints.positive,
        "bounded": lambda value: constraints.bounded(value, lower, upper),
        "simplex": constraints.simplex,
        "ordered": lambda value: ordering.ordered(value, lower, upper),
        "covariance": constraints.covariance,
        "correlation": correlation,
    }
    parameter = constraints.fixed(wrappers[name](value), held)
    return constraints.latent(parameter) if is_latent else parameter


def _objects(codes: np.ndarray, *distinct: Any) -> np.ndarray:
    """The code of a missing value is -1."""
    return np.fromiter([*distinct, None], object)[codes]


def _time(value: np.ndarray, zone: str | None) -> Any:
    if value.dtype.kind == "m":
        return pd.Timedelta(value[()])
    return pd.Timestamp(value[()]) if zone is None else pd.Timestamp(value[()], tz="UTC").tz_convert(zone)


def _table(index: pd.Index, columns: pd.Index, *values: Any) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(values)), index).infer_objects().set_axis(columns, axis=1)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "absent": lambda: Absent,
    "same": lambda value: value,
    "float": float,
    "tuple": lambda *items: items,
    "slice": slice,
    "dict": lambda *pairs: dict(pairs),
    "key": jax.random.wrap_key_data,
    "objects": _objects,
    "sparse": lambda data, rows, columns, shape: sparse.coo_array((data, (rows, columns)), shape),
    "parameter": _parameter,
    "predictor": FormulaParameter,
    "censored": Censored,
    "table": _table,
    "series": lambda values, index, name: pd.Series(values, index, name=name).infer_objects(),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": lambda values, name: pd.Index(values, name=name, tupleize_cols=False).infer_objects(),
    "categorical": lambda codes, levels, is_ordered: pd.Categorical.from_codes(codes, levels, is_ordered),
    "time": _time,
    "interval": pd.Interval,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
}
