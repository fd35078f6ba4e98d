"""Integer codes for the levels of a categorical variable, and for the groups of a random term."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd


def factorize(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Codes and the levels in use, in the order of the categories or else sorted. No value may be missing."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, used = _compress(values.cat.codes.to_numpy())
        return codes, values.cat.categories[used]
    array = values.to_numpy()
    codes, levels = _compress(array) if array.dtype.kind == "i" else pd.factorize(array, sort=True)
    return codes.astype(np.int32, copy=False), pd.Index(levels)


def _compress(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(integers) or integers.min() < 0 or integers.max() > 4 * len(integers):
        codes, levels = pd.factorize(integers, sort=True)
        return codes.astype(np.int32), levels
    used = np.zeros(int(integers.max()) + 1, bool)  # A lookup table is several times faster than hashing.
    used[integers] = True
    return (np.cumsum(used, dtype=np.int32) - 1).take(integers), np.flatnonzero(used)


def locate(values: pd.Series, levels: pd.Index) -> np.ndarray:
    """The position of each value among `levels`, or -1. The label 308 is the same as a number or as text."""
    codes, found = factorize(values)
    positions = levels.get_indexer(found)
    if (positions < 0).any() and (spelled := _spelled(levels)).is_unique:
        positions = np.where(positions < 0, spelled.get_indexer(_spelled(found)), positions)
    return positions.astype(np.int32)[codes]


def _spelled(labels: pd.Index) -> pd.Index:
    text = labels.astype(str)
    return text.str.removesuffix(".0") if labels.dtype.kind == "f" else text


@dataclass(frozen=True)
class Grouping:
    """The combinations of some columns' levels that occur. Row k of `members` holds group k's level of each."""

    parts: tuple[pd.Index, ...]
    members: np.ndarray

    @functools.cached_property
    def labels(self) -> pd.Index:
        if len(self.parts) == 1:
            return self.parts[0]
        spelled = [_spelled(part)[codes] for part, codes in zip(self.parts, self.members.T, strict=True)]
        return functools.reduce(lambda left, right: left + ":" + right, spelled)

    def locate(self, columns: Sequence[pd.Series]) -> np.ndarray:
        """The group of each new row, or -1."""
        codes = [locate(values, part) for values, part in zip(columns, self.parts, strict=True)]
        if len(codes) == 1:
            return codes[0]
        known = pd.MultiIndex.from_arrays(list(self.members.T))
        return known.get_indexer(pd.MultiIndex.from_arrays(codes)).astype(np.int32)


def group_rows(columns: Sequence[pd.Series]) -> tuple[np.ndarray, Grouping]:
    """The group of each row, and the groups."""
    codes, levels = factorize(columns[0])
    parts, members = [levels], np.arange(len(levels))[:, None]
    for column in columns[1:]:
        inner, levels = factorize(column)
        codes, pairs = _compress(codes.astype(np.int64) * len(levels) + inner)
        parts.append(levels)
        members = np.column_stack([members[pairs // len(levels)], pairs % len(levels)])
    return codes, Grouping(tuple(parts), members)
