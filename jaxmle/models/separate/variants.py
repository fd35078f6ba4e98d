"""The tables of many fits of one formula: the groups of a long table, or one table with a column that changes.

Each such table is a *variant*. It is made only when it is needed, so that their number costs no memory.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmle.covariances.known_rows import among, is_matrix
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.responses import as_table, order_by_name
from jaxmle.formula.table import InputTable
from jaxmle.inference.record import Mark, mark
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.data import column_names, is_table
from jaxmle.problem.datasets import Groups, read_groups
from jaxmle.problem.labels import as_series
from jaxmle.problem.messages import choose


@immutable(eq=False)
class Variants(ABC):
    """The variants of the table `data`, which has `nrows` rows, with a label for each."""

    data: Any
    nrows: int
    labels: pd.Index

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def table(self, member: int) -> Any:
        """The table of one variant."""

    @abstractmethod
    def by_row(self, values: Any, member: int) -> Any:
        """The part of an option that belongs to one variant, if the option has a value for each row of `data`."""

    @abstractmethod
    def take(self, which: Any) -> Self:
        """Some of the variants, chosen by a slice, a mask or their positions."""

    @property
    @abstractmethod
    def marks(self) -> dict[str, Mark]:
        """Fingerprints, by which two sets of fits show that they are of the same variants."""

    def for_pickle(self, used: Collection[str]) -> Self:
        """A copy in which only the columns `used` keep their values."""
        table = InputTable(self.data)
        return replace(self, data={name: table.values(name) if name in used else None for name in table.names})


@immutable(eq=False)
class GroupVariants(Variants):
    """The groups of rows that `by=` names."""

    groups: Groups

    @classmethod
    def read(cls, by: Any, data: Any, nrows: int) -> Self:
        groups = read_groups(by, data)
        if len(groups.order) != nrows:
            raise ValueError(f"by has {len(groups.order)} labels, but the data have {nrows} rows.")
        return cls(data, nrows, groups.labels, groups)

    def rows(self, member: int) -> np.ndarray:
        """The positions in `data` of one group's rows."""
        return self.groups.order[self.groups.firsts[member] :][: self.groups.sizes[member]]

    def table(self, member: int) -> Any:
        if isinstance(self.data, Mapping):
            return {name: self.by_row(values, member) for name, values in self.data.items()}
        return self.data.take(self.rows(member)) if hasattr(self.data, "take") else self.data[self.rows(member)]

    def by_row(self, values: Any, member: int) -> Any:
        if not isinstance(values, str | Mapping) and is_matrix(values):
            return among(values, self.rows(member))
        if isinstance(values, str | Mapping) or np.shape(values) != (self.nrows,):
            return values
        rows = self.rows(member)
        return values[rows] if isinstance(values, np.ndarray) else as_series("A column", values).iloc[rows]

    def take(self, which: Any) -> Self:
        labels, groups = self.labels[which], self.groups
        groups = replace(groups, labels=labels, firsts=groups.firsts[which], sizes=groups.sizes[which])
        return replace(self, labels=labels, groups=groups)

    @property
    def marks(self) -> dict[str, Mark]:
        return {"by": mark(np.r_[self.groups.order, self.groups.firsts])}


@immutable(eq=False)
class ColumnVariants(Variants):
    """The table with some columns replaced. Each of `matrices` has a row for each variant, and is read in parts."""

    matrices: dict[str, Any]
    orders: dict[str, np.ndarray | None]  # where each row of the data stands in a matrix that names them
    places: np.ndarray | None = None  # the rows of the matrices that are meant, if not all

    @classmethod
    def read(cls, columns: Any, frame: ModelFrame) -> Self:
        """Check the option `columns` against the `frame` of the model."""
        if not isinstance(columns, Mapping) or not columns:
            raise ValueError("columns maps a column's name to a matrix with a row for each fit, as in {'snp': G}.")
        nrows, matrices, orders, labels = len(frame.kept), {}, dict[str, np.ndarray | None](), list[pd.Index]()
        for name, given in columns.items():
            choose("column in the model", name, dict.fromkeys(frame.columns_read))
            option, orders[name] = f"columns[{name!r}]", None
            if is_table(given):
                table = as_table(given, option)
                is_plain = all(isinstance(dtype, np.dtype) for dtype in table.dtypes) and table.dtypes.nunique() == 1
                given = table.to_numpy() if is_plain else table.to_numpy(np.float64, na_value=np.nan)
                orders[name] = order_by_name(frame, table.columns, option)
                labels.append(table.index)
            matrices[name] = matrix = given if hasattr(given, "shape") else np.asarray(given)
            width = matrix.shape[-1:] if (order := orders[name]) is None else order.shape
            if len(matrix.shape) != 2 or width != (nrows,) or not matrix.shape[0]:
                raise ValueError(
                    f"{option} must have a row for each fit and a column for each of the data's {nrows} rows, but "
                    f"has shape {tuple(matrix.shape)}."
                )
            if np.dtype(matrix.dtype).kind not in "biuf":
                raise ValueError(f"{option} must hold numbers, with NaN for a missing one, but holds {matrix.dtype}.")
        counts = {name: matrix.shape[0] for name, matrix in matrices.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"The matrices in columns differ in their number of rows: {counts}.")
        if any(not other.equals(labels[0]) for other in labels):
            raise ValueError("The tables in columns differ in their index. Give them the same rows in the same order.")
        index = labels[0] if labels else pd.RangeIndex(max(counts.values()), name="dataset")
        return cls(frame.table.whole, nrows, index, matrices, orders)

    def values(self, members: slice) -> dict[str, np.ndarray]:
        """Each changing column for some variants, in shape (members, rows). Integers stay integers."""
        rows, values = members if self.places is None else self.places[members], {}
        for name, matrix in self.matrices.items():
            block = matrix[rows]
            block = block.astype(float).filled(np.nan) if np.ma.is_masked(block) else np.asarray(block)
            if isinstance(matrix, np.memmap):
                block = block.copy()
                _release(matrix)
            values[name] = block if (order := self.orders[name]) is None else block[:, order]
        return values

    def table(self, member: int) -> Any:
        return self.table_with({name: block[0] for name, block in self.values(slice(member, member + 1)).items()})

    def table_with(self, columns: dict[str, np.ndarray]) -> Any:
        """The table with these `columns` in place of its own."""
        if isinstance(data := self.data, pd.DataFrame):
            return data.assign(**columns)
        return {name: data[name] for name in (data if isinstance(data, Mapping) else column_names(data))} | columns

    def by_row(self, values: Any, member: int) -> Any:
        return values

    def take(self, which: Any) -> Self:
        places = np.arange(len(self)) if self.places is None else self.places
        return replace(self, labels=self.labels[which], places=places[which])

    @property
    def marks(self) -> dict[str, Mark]:
        sample = self.take(slice(None, None, 1 + len(self) // 64))
        return {name: mark(block) for name, block in sample.values(slice(None)).items()}


def _release(matrix: np.memmap) -> None:
    """Let go of the pages of a mapped file, which would otherwise count as the process's memory once they are read.

    A mapping that is copied on write holds changes that the file lacks, so it keeps its pages.
    """
    mapping: Any = matrix
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if isinstance(mapping, mmap.mmap) and matrix.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
