"""Labels read exactly, and the slips in their spelling or order that would silently regroup the rows."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Case is part of a genotype such as "Aa", and of the letters that number many levels.
_GENOTYPE = re.compile(r"(?:([a-z])\1)+")
_SHORT_CODE, _MANY_LEVELS = 3, 20
UNDECLARED = "jaxmle.undeclared"  # In a Series' `attrs`, marks categories that the user gave as plain text.
_PADDING = re.compile(r"(?<![\d.,])0+(?=\d)|(\.\d*?)0+$")


def loosely(label: str, keep_case: bool = False) -> str:
    """A label without what typing and spreadsheets change: case, spacing, padding zeros and a final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    return _PADDING.sub(r"\1", text if keep_case else text.casefold()).removesuffix(".")


def require_all_digits(name: str, labels: np.ndarray) -> None:
    """Refuse floating-point labels that are too large for their last digits to be exact."""
    if labels.dtype.kind == "f" and (is_long := np.abs(labels) >= 2.0 ** (np.finfo(labels.dtype).nmant + 1)).any():
        raise ValueError(
            f"{name} holds labels such as {labels[is_long][0]:.0f} in floating point, which has lost their last digits "
            "and may have merged them. Read the column as integers or text, or give it a categorical type."
        )


def require_distinct_spellings(name: str, levels: "pd.Index") -> None:
    """Refuse labels that differ only in surrounding space or in type; and unless declared as categories, in case."""
    if levels.dtype.kind not in "OU":
        return require_all_digits(name, np.asarray(levels))
    seen: dict[str, Any] = {}
    is_declared, are_many = levels.dtype == "category", len(levels) > _MANY_LEVELS
    for label in levels.tolist():
        text = str(label).strip()
        loose = " ".join(unicodedata.normalize("NFKC", text).split()).casefold().removesuffix(".")
        is_exact = is_declared or _GENOTYPE.fullmatch(loose) or (are_many and len(loose) <= _SHORT_CODE)
        key = text if is_exact else loose
        if text.isdigit() and not is_declared:
            key = text.lstrip("0") or "0"
        if (twin := seen.setdefault(key, label)) is not label:
            raise ValueError(
                f"{name} has the labels {twin!r} and {label!r}, which differ only in spaces, case, punctuation, "
                "leading zeros or type. Spell them alike; or if they do differ, give the column a categorical type."
            )


def require_same_order(name: str, values: Any, index: Any, other: str = "the data") -> None:
    """Refuse pandas `values` whose index contradicts the `index` of the data, since columns are paired by position.

    `index` is None if the data have none, and `other` names the data in the message.
    """
    labels = index_of(values)
    if labels is None or index is None or len(labels) != len(index) or labels.equals(index):
        return
    is_shared = labels.isin(index)
    # A renumbered index overlaps any other by accident; and a lagged column keeps the order of the labels it shares.
    if not is_shared.all() and (_counts_rows(labels) or _counts_rows(index)):
        return
    if is_shared.all() or not labels[is_shared].equals(index[index.isin(labels)]):
        raise ValueError(
            f"{name} has the index of {other} in another order. Pass it reindexed to match by label, "
            "or as an array to match by position."
        )


def _counts_rows(index: Any) -> bool:
    """Whether the index is 0, 1, 2 and so on."""
    return index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))


def require_aligned(columns: Iterable[tuple[Any, Any]]) -> None:
    """Refuse (name, column) pairs whose pandas indexes hold the same labels in different orders."""
    distinct: dict[Any, Any] = {}
    for name, column in columns:
        index = index_of(column)
        if index is not None and not any(index.equals(index_of(other)) for other in distinct.values()):
            for other in itertools.islice(distinct, _MANY_LEVELS):
                require_same_order(repr(name), column, index_of(distinct[other]), repr(other))
            distinct[name] = column


def index_of(data: Any) -> Any:
    """The index of a pandas table or column, or of the first such column in a dict or tuple; or else None."""
    if isinstance(data, dict):
        data = tuple(data.values())
    for column in data if isinstance(data, tuple) else [data]:
        if hasattr(index := getattr(column, "index", None), "isin"):
            return index
    return None


def as_labels(name: str, column: Any) -> "pd.Series":
    """Any one-dimensional container as a Series that keeps its nulls, its declared levels and every digit."""
    series = as_series(name, column)
    return series.astype(object) if series.attrs.get(UNDECLARED) else series


def as_series(name: str, column: Any) -> "pd.Series":
    """As `as_labels`, but text may come as categories, which saves a string per row; `attrs` then says so."""
    import pandas as pd

    if isinstance(column, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        is_arrow = isinstance(column.dtype, pd.ArrowDtype)
        return _from_arrow(pd.array(column).__arrow_array__()) if is_arrow else pd.Series(column, copy=False)
    if is_arrow_array(column):
        return _from_arrow(column)
    import narwhals as nw

    if nw.dependencies.is_into_series(column):
        return _from_narwhals(nw.from_native(column, series_only=True))
    if isinstance(column, list | tuple) and not any(np.ndim(k) and not isinstance(k, tuple) for k in column[:1]):
        series = pd.Series(column)
        is_inexact = series.dtype.kind == "f" and series.abs().max() >= 2**53
        return pd.Series(column, dtype=object) if is_inexact else series
    if (array := np.asanyarray(column)).ndim != 1:
        raise ValueError(f"{name} must be one column, with a value for each of the rows, but has shape {array.shape}.")
    return pd.Series(array.astype(object) if np.ma.is_masked(array) and array.dtype.kind in "iu" else array, copy=False)


def is_arrow_array(values: Any) -> bool:
    return hasattr(values, "null_count") and hasattr(values, "type")


def _from_arrow(array: Any) -> "pd.Series":
    """An Arrow array as a Series, which is categorical if the array is dictionary-encoded."""
    import pandas as pd

    if not hasattr(array.type, "index_type") or not len(array):
        return array.to_pandas(integer_object_nulls=True)
    # Each chunk has a dictionary of its own, and a null may stand in the dictionary or among the indices.
    chunks = getattr(array, "chunks", [array])
    merged, levels = pd.factorize(pd.concat([_from_arrow(chunk.dictionary) for chunk in chunks]))
    recodings = np.split(merged, np.cumsum([len(chunk.dictionary) for chunk in chunks]))
    codes = [
        np.append(recodings[k], -1)[chunk.indices.cast("int64").fill_null(-1).to_numpy()]
        for k, chunk in enumerate(chunks)
    ]
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), levels.infer_objects(), array.type.ordered))


def _from_narwhals(series: Any) -> "pd.Series":
    """A column of another library, such as polars, as a Series. Text comes as categories, and integers stay exact."""
    import narwhals as nw
    import pandas as pd

    if series.implementation.is_pyarrow():
        return _from_arrow(series.to_native())
    if series.null_count() == len(series):
        return pd.Series(np.full(len(series), np.nan))
    if series.dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String)
        levels = (
            list(series.dtype.categories) if series.dtype == nw.Enum else text.unique().drop_nulls().sort().to_list()
        )
        codes = text.replace_strict(levels, range(len(levels)), return_dtype=nw.Int32).fill_null(-1).to_numpy()
        values = pd.Series(pd.Categorical.from_codes(codes, levels, series.dtype == nw.Enum))
        values.attrs[UNDECLARED] = series.dtype == nw.String
        return values
    if series.dtype in (nw.Int128, nw.UInt128):
        return pd.Series(series.to_list(), dtype=object)
    if series.dtype.is_integer() and series.null_count():
        return pd.Series(pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy()))
    return pd.Series(series.to_numpy(), copy=False)
