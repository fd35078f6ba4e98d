"""Integer codes for the levels of a categorical variable, and for the groups of a random term."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxmle.numerics.immutable import immutable
from jaxmle.problem.labels import loosely

# Integers are renumbered through a table if it has at most so many entries for each of them.
TABLE_ROWS = 8


class UnseenLevelsError(ValueError):
    """New rows have levels that were not fitted. `rows` has the position of one row for each."""

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


def require_known(name: str, values: pd.Series, codes: np.ndarray, levels: pd.Index) -> np.ndarray:
    """The `codes` that `locate` gave, unless some value is not among the levels."""
    if codes.min(initial=0) < 0:
        rows = np.flatnonzero(codes < 0)[~values[codes < 0].duplicated().to_numpy()]
        unseen, known = values.iloc[rows[:5]].tolist(), levels[:12].tolist()
        message = f"{name!r} has the levels {unseen}, which are not among those fitted: {known}."
        raise UnseenLevelsError(message, rows.tolist())
    return codes


def factorize(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Codes and the levels in use, in the order of the categories or else sorted. A missing value has the code -1."""
    if values.hasnans:
        codes, is_present = np.full(len(values), -1, np.int32), values.notna().to_numpy()
        codes[is_present], levels = factorize(values[is_present])
        return codes, levels
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, used = compress(values.cat.codes.to_numpy())
        return codes, values.cat.categories[used]
    array = values.to_numpy()
    codes, levels = compress(array) if array.dtype.kind == "i" else pd.factorize(array, sort=True)
    if array.dtype.kind == "f" and (np.diff(levels) < 1e-14 * np.abs(levels[1:])).any():
        merged, levels = pd.factorize(_rounded(levels))
        codes = merged[codes]
    return codes.astype(np.int32, copy=False), pd.Index(levels)


def _rounded(numbers: np.ndarray | pd.Index) -> np.ndarray:
    """As in R, labels agree if 15 digits do, so that 0.1 + 0.2 is the level 0.3. Whole numbers keep every digit."""
    return np.array([float(f"{number:.15g}") if number % 1 else number for number in numbers.tolist()])


def compress(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Renumber integers from 0 without gaps. Returns the int32 codes and the sorted distinct values."""
    if not len(integers) or integers.min() < 0 or (largest := int(integers.max())) > TABLE_ROWS * len(integers):
        codes, levels = pd.factorize(integers, sort=True)
        return codes.astype(np.int32), levels
    used = np.zeros(largest + 1, bool)  # A lookup table is several times faster than hashing.
    used[integers] = True
    if len(levels := np.flatnonzero(used)) == len(used):
        return integers.astype(np.int32), levels
    table = np.empty(len(used), np.int32)
    table[levels] = np.arange(len(levels))
    return table.take(integers, mode="clip"), levels


def locate(values: pd.Series, levels: pd.Index, name: str | None = None) -> np.ndarray:
    """The position of each value among `levels`, or -1. The label 308 is the same as a number or as text.

    With the `name` of the column, no label that only respells a level is left at -1.
    """
    codes, distinct = factorize(values)
    positions = levels.get_indexer(distinct)
    is_comparable = levels.dtype.kind in "iu" and distinct.dtype.kind in "iu"
    if (positions < 0).any() and not is_comparable and (texts := spelled(levels)).is_unique:
        positions = np.where(positions < 0, texts.get_indexer(spelled(distinct)), positions)
    if name and (positions < 0).any() and not is_comparable:
        positions[positions < 0] = _respelled(name, distinct[positions < 0], levels)
    return np.append(positions, -1).astype(np.int32)[codes]


def _respelled(name: str, unseen: pd.Index, levels: pd.Index) -> list[int]:
    """For each `unseen` label, the position of the level that it only respells, or -1.

    A number cannot keep the zeros of "007", so it is that level. Text that respells text is refused, since only the
    user knows whether it is the same.
    """
    known, new = spelled(levels), spelled(unseen)
    has_cases = not known.str.lower().is_unique
    digits = lambda labels: labels.str.replace("[^1-9]", "", regex=True)  # A quick sieve, which no respelling changes.
    alike: dict[str, list[int]] = {}
    places = np.flatnonzero(digits(known).isin(digits(new)))
    for k, level in zip(places, known[places].tolist(), strict=True):
        alike.setdefault(loosely(level, has_cases), []).append(int(k))
    twins = [alike.get(loosely(label, has_cases), []) for label in new.tolist()]
    for label, matches in zip(unseen.tolist(), twins, strict=True):
        if len(matches) > 1 or (matches and isinstance(label, str) and isinstance(levels[matches[0]], str)):
            raise ValueError(
                f"{name!r} has the label {label!r}, where the fitted data had {levels[matches].tolist()[0]!r}. "
                "Spell it as it was fitted; or if it is a new level, give it a label unlike the others."
            )
    return [matches[0] if matches else -1 for matches in twins]


def spelled(labels: pd.Index) -> pd.Index:
    """The labels as text, with whole numbers written without a decimal point."""
    if labels.dtype.kind != "f":
        return labels.astype(str)
    return pd.Index(_rounded(labels)).astype(str).str.removesuffix(".0")


@immutable()
class Grouping:
    """The combinations of some columns' levels that occur. Row k of `members` holds group k's level of each."""

    parts: tuple[pd.Index, ...]
    members: np.ndarray

    @functools.cached_property
    def labels(self) -> pd.Index:
        """A label for each group, with the levels of several columns joined by colons."""
        if len(self.parts) < 2:
            return self.parts[0] if self.parts else pd.Index([1])
        texts = [spelled(part)[codes] for part, codes in zip(self.parts, self.members.T, strict=True)]
        return functools.reduce(lambda left, right: left + ":" + right, texts)

    def take(self, groups: np.ndarray) -> "Grouping":
        """Some of the groups."""
        if len(self.parts) == 1:
            return Grouping((self.parts[0][groups],), np.arange(len(groups))[:, None])
        return Grouping(self.parts, self.members[groups])

    def locate(self, columns: Mapping[str, pd.Series]) -> np.ndarray:
        """The group of each new row, or -1."""
        codes = [locate(values, part, name) for (name, values), part in zip(columns.items(), self.parts, strict=True)]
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
        codes, pairs = compress(codes.astype(np.int64) * len(levels) + inner)
        parts.append(levels)
        members = np.column_stack([members[pairs // len(levels)], pairs % len(levels)])
    return codes, Grouping(tuple(parts), members)
