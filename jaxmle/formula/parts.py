"""A stream of tables, read as parts of one table: their columns, their hashes, and one type for each column."""

import graphlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.table import FEWEST_TOTALLED, Column, InputTable
from jaxmle.numerics.hashing import content_hash
from jaxmle.progress import checkpoint
from jaxmle.running.streams import batch_place, naming, repeating

# A longer batch is read in parts, so that its design stays small.
MOST_ROWS = 2**17

MakeBatches = Callable[[], Iterable[tuple[int, Any]]]


class TablePart(NamedTuple):
    """Some consecutive rows of a stream. `place` says where they stand, for messages."""

    place: str
    columns: dict[str, Column]
    nrows: int

    @property
    def digest(self) -> bytes:
        """A hash of the values, by which a later pass is known to repeat the first."""
        series = [column.values for column in self.columns.values()]
        return content_hash(
            [
                np.asarray(values if _is_plain(values.dtype) else pd.util.hash_pandas_object(values, index=False))
                for values in series
            ]
        )

    def table(self, rows: np.ndarray) -> pd.DataFrame:
        """A copy of some rows, in which levels are plain values, whatever the batch declared."""
        taken = {name: column.values.iloc[rows] for name, column in self.columns.items()}
        return pd.DataFrame(
            {name: values.astype(object) if values.dtype == "category" else values for name, values in taken.items()}
        )


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def read_parts(batches: Iterable[tuple[int, Any]], names: Sequence[str]) -> Iterator[TablePart]:
    """Read the columns `names` from numbered batches, in parts of at most MOST_ROWS rows."""
    for number, batch in batches:
        with naming(place := batch_place(number)):
            columns, count = InputTable(batch).read(names)
        for first in range(0, count, MOST_ROWS):
            checkpoint()
            rows = slice(first, first + MOST_ROWS)
            taken = columns
            if count > MOST_ROWS:
                taken = {
                    name: Column(name, column.values.iloc[rows].reset_index(drop=True), column.text)
                    for name, column in columns.items()
                }
            suffix = f", counting from its row {first}" if first else ""
            yield TablePart(place + suffix, taken, min(MOST_ROWS, count - first))


def reread_parts(make: MakeBatches, names: Sequence[str], digests: Sequence[bytes]) -> Iterator[TablePart]:
    """Read the stream again, and refuse parts whose hashes differ from the `digests` of the first pass."""
    return repeating(((part.place, part.digest, part) for part in read_parts(make(), names)), digests)


class LastRows:
    """The end of each numeric column, with enough about the rows before it to tell a row of totals."""

    def __init__(self, names: Iterable[str]) -> None:
        self._ends = dict.fromkeys(names, (np.zeros(0), 0.0, 0.0))

    def see(self, part: TablePart) -> None:
        for name, (end, total, largest) in list(self._ends.items()):
            if part.columns[name].values.dtype.kind not in "iuf":
                del self._ends[name]
                continue
            earlier, end = np.split(np.r_[end, part.columns[name].numbers()], [-FEWEST_TOTALLED])
            with np.errstate(over="ignore", invalid="ignore"):
                self._ends[name] = end.copy(), total + np.nansum(earlier), np.nanmax(abs(earlier), initial=largest)

    def totals(self) -> list[str]:
        """The columns whose last value is the sum of the others."""
        return [name for name, (end, *rest) in self._ends.items() if Column(name, pd.Series(end)).ends_in_total(*rest)]


class DeclaredLevels:
    """The categories that the batches declare, which may differ from one batch to the next."""

    def __init__(self) -> None:
        self._types: dict[str, dict[Any, pd.CategoricalDtype]] = {}
        self._numeric: dict[str, str] = {}  # a place where each column holds numbers

    def see(self, part: TablePart) -> None:
        for name, column in part.columns.items():
            if column.categorical and not column.text:
                types, dtype = self._types.setdefault(name, {}), column.values.dtype
                types.setdefault(pd.util.hash_pandas_object(dtype.categories).to_numpy().tobytes(), dtype)
            elif not column.categorical and name not in self._numeric and column.values.notna().any():
                self._numeric[name] = part.place
        self._require_one_type()

    @classmethod
    def of_all(cls, by_process: Sequence["DeclaredLevels"]) -> "DeclaredLevels":
        """The levels of all processes, as if one stream had their batches one after another."""
        levels = cls()
        for process, declared in enumerate(by_process):
            for name, types in declared._types.items():
                levels._types.setdefault(name, {}).update(types)
            for name, place in declared._numeric.items():
                levels._numeric.setdefault(name, f"{place} of process {process}")
        levels._require_one_type()
        return levels

    def _require_one_type(self) -> None:
        if mixed := [name for name in self._types if name in self._numeric]:
            raise ValueError(
                f"Column {mixed[0]!r} is categorical in some batches, but not in {self._numeric[mixed[0]]}. "
                f"Give it one type in all, or write C({mixed[0]})."
            )

    def joined(self, tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
        """Tables from `TablePart.table` as one, with its categories restored."""
        table = pd.concat(list(tables), ignore_index=True)
        for name, types in self._types.items():
            dtype = _united(name, list(types.values()))
            as_text = pd.Index(table[name].dropna().unique()).difference(dtype.categories)
            levels = dtype.categories.append(as_text) if len(as_text) else dtype.categories
            table[name] = pd.Categorical(table[name], levels, dtype.ordered)
        return table


def _united(name: str, types: Sequence[pd.CategoricalDtype]) -> pd.CategoricalDtype:
    """One categorical type with the levels of all the batches' `types`.

    They are sorted if every batch's are, or else in an order that suits them all, or else as they first appear.
    """
    if len(declared := [dtype.categories for dtype in types if len(dtype.categories)]) < 2:
        return max(types, key=lambda dtype: len(dtype.categories))
    levels, is_ordered = declared[0].append(declared[1:]).unique(), any(dtype.ordered for dtype in types)
    if all(categories.is_monotonic_increasing for categories in declared) and (
        not is_ordered or levels.dtype.kind in "biuf"
    ):
        return pd.CategoricalDtype(levels.sort_values(), is_ordered)
    earlier: Mapping[int, set[int]] = {k: set() for k in range(len(levels))}
    for categories in declared:
        for first, second in itertools.pairwise(levels.get_indexer(categories).tolist()):
            earlier[second].add(first)
    try:
        order = list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError:
        order = None
    if is_ordered and not (order and all(a in earlier[b] for a, b in itertools.pairwise(order))):
        raise ValueError(f"The batches do not settle the order of the levels of {name!r}. Declare them all in each.")
    return pd.CategoricalDtype(levels if order is None else levels[order], is_ordered)
