"""The reference grid of marginal means. Each term is averaged over its own factors, so the whole is seldom built."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.encoding import Block, Encoding, Values, width
from jaxmle.formula.expression import Expression
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import factorize, locate
from jaxmle.formula.predictor import Predictor, Variables
from jaxmle.formula.slopes import slopes_of
from jaxmle.formula.table import Column, read_column
from jaxmle.models.marginal.nested_factors import find_nests, linked
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import summed
from jaxmle.problem.messages import choose, nearest

MOST_CELLS, MOST_MEANS = 5_000_000, 20_000
# A "place" is a position among the values that the grid gives a column. A table of places has a column for each of
# some factors, and the weights under this label, which no column of the data has.
_WEIGHT = 0


class GridCells(NamedTuple):
    """Combinations of some columns' values. Each adds with its weight to one of `size` groups, which are the means."""

    columns: dict[str, Column]
    weights: np.ndarray
    groups: np.ndarray
    size: int
    group_of_mean: np.ndarray

    def average(self, values: np.ndarray) -> np.ndarray:
        """The weighted average for each mean, from values in shape (..., cells). The result has the means first."""
        return summed(self.groups, self.weights * values, self.size).T[self.group_of_mean]


@immutable()
class Grid:
    """The combinations of values at which a model is evaluated for its marginal means.

    There is a mean for each combination of the columns in `keys`. A column takes the values that `at` gives it, if any.
    Other factors are averaged over, with equal weights or, if `is_proportional`, by their shares of the rows.
    """

    frame: ModelFrame
    keys: Sequence[str]
    at: Mapping[str, Any]
    is_proportional: bool

    @cached_property
    def values(self) -> dict[str, Column]:
        """The values that each column takes: those in `at`, or else its levels or its mean. Times are in days."""
        covariates, values = self.frame.covariates, {}
        for name in (*self.keys, *self.at):
            choose("column of the formula's fixed terms", name, covariates)
        if empty := [name for name, given in self.at.items() if not np.size(given)]:
            raise ValueError(f"at= gives {empty[0]!r} no value.")
        for name, covariate in covariates.items():
            if covariate.mean is None:
                values[name] = self._levels(covariate.column)
                continue
            if name in self.at:
                given = np.atleast_1d(self.at[name])
                is_date = given.dtype.kind == "U" and covariate.column.values.dtype.kind == "M"
                numbers = read_column(name, pd.to_datetime(given, format="ISO8601") if is_date else given).numbers()
            elif name not in self.keys:
                numbers = np.array([covariate.mean])
            elif covariate.column.values.nunique() <= 2:
                values[name] = self._levels(covariate.column)
                continue
            else:
                raise ValueError(
                    f"{name!r} holds numbers. Choose its values, as in at={{{name!r}: [1, 2]}}, or make it a factor."
                )
            values[name] = Column(name, pd.Series(numbers))
        return values

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the means."""
        levels = [self._labels(name) for name in self.keys]
        if math.prod(map(len, levels)) > MOST_MEANS:
            raise ValueError(
                f"{' by '.join(self.keys)} has {math.prod(map(len, levels)):,} means, and the limit is {MOST_MEANS:,}."
            )
        if len(levels) == 1:
            return pd.Index(levels[0], name=self.keys[0])
        return pd.MultiIndex.from_product(levels, names=self.keys) if levels else pd.Index(["overall"], name="mean")

    @cached_property
    def exists(self) -> np.ndarray:
        """For each mean, whether its levels of nested factors go together."""
        cells = self.cells([name for name in self.keys if any(name in names for names in self._nested_cells)])
        return cells.average(np.ones(len(cells.weights))) > 0

    @cached_property
    def nests(self) -> dict[str, list[str]]:
        """For each nested factor, those that it is nested in."""
        factors = [covariate.column for covariate in self.frame.covariates.values() if covariate.mean is None]
        codes = {column.name: factorize(column.values)[0] for column in factors if column.missing is None}
        return find_nests(self.frame, codes, self.keys)

    def rows(self, predictor: Predictor, slope_of: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The means of the design's columns and of the offset, or those of their slopes in a numeric column."""
        encoding, parts, offset = predictor.fixed.encoding, [np.zeros((len(self.index), 0))], np.zeros(len(self.index))
        for k, block in enumerate(encoding.blocks):
            parts.append(np.zeros((len(self.index), width(block))))
            for cells, values in self._evaluated([part.variable for part in block], slope_of):
                parts[-1] += _block_means(encoding, block, k in encoding.wide, cells, values)
        for expression in predictor.syntax.offsets:
            for cells, values in self._evaluated([expression], slope_of):
                (column,) = values[expression].values()
                offset += cells.average(column)
        return np.hstack(parts), offset

    def penalized_rows(self, predictor: Predictor, slope_of: str | None = None) -> np.ndarray:
        """The means of the penalized columns of the predictor's smooths, or those of their slopes."""
        parts = [np.zeros((len(self.index), 0))]
        for smooth in predictor.syntax.smooths:
            columns = (cells := self.cells(smooth.columns)).columns
            if slope_of is None:
                values = smooth.penalized(smooth.inputs(columns, pd.RangeIndex(len(cells.weights))))
            else:
                values = smooth.slopes(columns, partial(slopes_of, columns=columns, name=slope_of), True)
            parts.append(cells.average(values))
        return np.hstack(parts)

    def cells(self, read: Collection[str]) -> GridCells:
        """The combinations of some columns, and of any factors that nesting ties to them."""
        nested = [table for table in self._nested_cells if not set(table).isdisjoint(read)]
        axes = nested + [
            pd.DataFrame({name: np.arange(len(self.values[name].values)), _WEIGHT: 1.0})
            for name in read
            if not any(name in table for table in nested)
        ]
        if self.is_proportional:
            axes = self._by_shares(axes)
        if (count := math.prod(map(len, axes))) > MOST_CELLS:
            raise ValueError(f"{', '.join(read)} have {count:,} cells to average over. Narrow them with at=.")
        places, weights = dict[str, np.ndarray](), np.ones(count)
        for axis, rows in zip(axes, np.indices(list(map(len, axes))).reshape(len(axes), count), strict=True):
            places |= {name: axis[name].to_numpy()[rows] for name in axis if name != _WEIGHT}
            weights *= axis[_WEIGHT].to_numpy()[rows]
        groups, of_mean, size = np.zeros(count, int), np.zeros(len(self.index), int), 1
        for name in (name for name in self.keys if name in places):
            groups, of_mean = groups + size * places[name], of_mean + size * self._places[name]
            size *= len(self.values[name].values)
        columns = {
            name: Column(name, self.values[name].values.iloc[rows].reset_index(drop=True), self.values[name].text)
            for name, rows in places.items()
        }
        return GridCells(columns, weights / np.bincount(groups, weights)[groups], groups, size, of_mean)

    def _evaluated(self, expressions: Sequence[Expression], slope_of: str | None) -> Iterator[tuple[GridCells, Values]]:
        """The values of a product of expressions; or for its slope, each of the product rule's terms."""
        read = dict.fromkeys(name for expression in expressions for name in expression.columns)
        if slope_of is not None and slope_of not in read:
            return
        cells = self.cells(read)
        variables = Variables(cells.columns, np.ones(len(cells.weights), bool), False)
        values = {expression: variables[expression] for expression in expressions}
        if slope_of is None:
            yield cells, values
            return
        for expression in expressions:
            if (slopes := slopes_of(expression, cells.columns, slope_of)) is not None:
                yield cells, values | {expression: slopes}

    def _labels(self, name: str) -> np.ndarray:
        """The values of a key as the user would write them, so that whole numbers in `at` stay whole."""
        given = np.atleast_1d(self.at.get(name, np.nan))
        is_whole = given.dtype.kind in "iu" and self.frame.covariates[name].mean is not None
        return given if is_whole else np.asarray(self.values[name].values)

    def _levels(self, column: Column) -> Column:
        """A factor's column, cut down to one row for each level that the grid uses."""
        name, (levels, rows) = column.name, column.row_of_each_level()
        chosen = np.arange(len(levels))
        if name in self.at and (chosen := locate(wanted := pd.Series(np.atleast_1d(self.at[name])), levels)).min() < 0:
            label = wanted.tolist()[chosen.argmin()]
            raise ValueError(f"{name!r} has no level {label!r}. {nearest(label, levels.tolist())}")
        return Column(name, column.values.iloc[rows[chosen]], column.text)

    @cached_property
    def _places(self) -> dict[str, np.ndarray]:
        """For each key, the place of each mean among the key's values."""
        shape = [len(self.values[name].values) for name in self.keys]
        return dict(zip(self.keys, np.indices(shape).reshape(len(shape), len(self.index)), strict=True))

    def _row_places(self, column: Column) -> np.ndarray:
        """The place of each row's level among the grid's, or -1 if the grid leaves it out."""
        return locate(column.values, pd.Index(np.asarray(self.values[column.name].values)))

    @cached_property
    def _nested_cells(self) -> list[pd.DataFrame]:
        """For each set of linked factors, the places that occur. The levels within one outer cell share its weight."""
        tables = []
        for tied in linked(self.nests):
            table = reduce(_joined, (self._levels_within(name) for name in self.nests if name in tied))
            if table.empty:
                raise ValueError(
                    f"{' and '.join(sorted(tied))} are nested, and no row has the levels that at= chooses."
                )
            tables.append(table)
        return tables

    def _levels_within(self, inner: str) -> pd.DataFrame:
        """The places of a nested factor that occur with its outer ones, weighted equally within each outer cell."""
        names = [*self.nests[inner], inner]
        table = pd.DataFrame({name: self._row_places(self.frame.covariates[name].column) for name in names})
        table = table[(table >= 0).all(axis=1)].drop_duplicates()
        table[_WEIGHT] = 1 / table.groupby(self.nests[inner])[inner].transform("size")
        return table

    def _by_shares(self, axes: list[pd.DataFrame]) -> list[pd.DataFrame]:
        """The factors that are averaged over get their joint shares of the rows: within a key only if nested in it."""
        kept, pooled = [], []
        for axis in axes:
            factors = [name for name in axis if name != _WEIGHT and self.frame.covariates[name].mean is None]
            if set(factors) <= set(self.keys):
                kept.append(axis)
            elif set(factors).isdisjoint(self.keys):
                pooled += factors
            else:
                kept.append(self._shares(factors))
        return kept + ([self._shares(pooled)] if pooled else [])

    def _shares(self, names: list[str]) -> pd.DataFrame:
        return self._counts.groupby(names, as_index=False)[[_WEIGHT]].sum()

    @cached_property
    def _counts(self) -> pd.DataFrame:
        """How many rows have each combination of the factors' levels, of those within the grid."""
        factors, counts = (
            [name for name, covariate in self.frame.covariates.items() if covariate.mean is None],
            pd.DataFrame(),
        )
        for columns, weights in self.frame.covariate_rows(factors):
            table = pd.DataFrame({name: self._row_places(columns[name]) for name in factors} | {_WEIGHT: weights})
            table = table[(table[factors] >= 0).all(axis=1)]
            counts = pd.concat([counts, table]).groupby(factors, as_index=False).sum()
        if counts.empty:
            raise ValueError("No row has the levels that at= chooses, so they have no shares. Use weights='equal'.")
        return counts


def _joined(one: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """The combinations of two tables of places that agree wherever they share a factor."""
    shared = [name for name in one if name in other and name != _WEIGHT]
    count = (one.value_counts(shared) * other.value_counts(shared)).sum() if shared else len(one) * len(other)
    if count > MOST_CELLS:
        raise ValueError(f"The nested factors have {count:,.0f} cells to average over. Narrow them with at=.")
    table = one.merge(other.rename(columns={_WEIGHT: 1}), "inner" if shared else "cross", shared or None)
    table[_WEIGHT] *= table.pop(1)
    return table


def _block_means(encoding: Encoding, block: Block, is_wide: bool, cells: GridCells, values: Values) -> np.ndarray:
    """The average of a block of the design's columns for each mean, in shape (means, columns)."""
    count = width(block)
    if is_wide:
        column, entries = encoding.indicator(block, values)
        sums = summed(cells.groups * count + column, cells.weights * entries, cells.size * count)
        return sums.reshape(-1, count)[cells.group_of_mean]
    encoding.only(block).filler(values)(slice(0, len(cells.weights)), columns := np.empty((count, len(cells.weights))))
    return cells.average(columns)
