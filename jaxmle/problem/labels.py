"""Slips in typed labels, and in the order of a labelled column, that would silently regroup the rows."""

import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Case is part of a genotype such as "Aa", and of the letters that number many levels.
_GENOTYPE = re.compile(r"(?:([a-z])\1)+")
_SHORT_CODE, _MANY_LEVELS = 3, 20


def require_distinct_spellings(name: str, levels: "pd.Index") -> None:
    """Refuse labels that differ only in surrounding space or in type; and unless declared as categories, in case."""
    if levels.dtype.kind not in "OU":
        return
    seen: dict[str, Any] = {}
    is_declared, are_many = levels.dtype == "category", len(levels) > _MANY_LEVELS
    for label in levels.tolist():
        text = str(label).strip()
        loose = unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
        is_exact = is_declared or _GENOTYPE.fullmatch(loose) or (are_many and len(loose) <= _SHORT_CODE)
        if (twin := seen.setdefault(text if is_exact else loose, label)) is not label:
            raise ValueError(
                f"{name} has the labels {twin!r} and {label!r}, which differ only in spaces, case, punctuation or "
                "type. Spell them alike; or if they do differ, give the column a categorical type."
            )


def require_same_order(name: str, values: Any, index: Any) -> None:
    """A pandas column is read by position, which its labels must not contradict. `index` is the data's, or None."""
    own = index_of(values)
    if (
        own is not None
        and index is not None
        and len(own) == len(index)
        and not own.equals(index)
        and own.isin(index).all()
    ):
        raise ValueError(
            f"{name} has the data's index in another order. Pass it reindexed to match by label, "
            "or as an array to match by position."
        )


def as_labels(name: str, column: Any) -> "pd.Series":
    import narwhals as nw
    import pandas as pd

    if not isinstance(column, pd.Series) and nw.dependencies.is_into_series(column):
        is_declared = nw.from_native(column, series_only=True).dtype in (nw.Categorical, nw.Enum)
        return pd.Series(np.asarray(column), dtype="category" if is_declared else None)
    is_typed = isinstance(column, list | pd.Series | pd.Index | pd.Categorical | np.ma.MaskedArray)
    if not is_typed and np.ndim(column := np.asarray(column)) != 1:
        raise ValueError(f"{name} must have one label for each of the rows, but has shape {column.shape}.")
    return pd.Series(column)


def index_of(data: Any) -> Any:
    """The index of a pandas table or column, or of the first such column in a dict; or else None."""
    for column in data.values() if isinstance(data, dict) else [data]:
        if hasattr(index := getattr(column, "index", None), "isin"):
            return index
    return None
