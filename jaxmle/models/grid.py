"""The reference grid of marginal means. Each term is averaged over its own factors, so the whole is never built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.encoding import width
from jaxmle.formula.expression import Expression
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import factorize, locate
from jaxmle.formula.predictor import Predictor, Variables
from jaxmle.formula.table import Column, read_column
from jaxmle.objective.rows import summed
from jaxmle.problem.messages import choose, nearest

MOST_CELLS, MOST_MEANS = 5_000_000, 20_000


@dataclass(frozen=True)
class Grid:
    """There is a mean for each combination of the `keys`. A column takes the values that `at` gives it, if any."""

    frame: ModelFrame
    keys: Sequence[str]
    at: Mapping[str, Any]
    is_proportional: bool

    @cached_property
    def values(self) -> dict[str, Column]:
        """Of each column."""
        covariates, found = self.frame.covariates, dict[str, Any]()
        for name in (*self.keys, *self.at):
            choose("column of the formula's fixed terms", name, covariates)
        for name, (column, mean) in covariates.items():
            if mean is not None and name in self.at:
                found[name] = read_column(name, np.atleast_1d(self.at[name]))
                found[name] = Column(name, pd.Series(found[name].numbers()))
            elif mean is not None and name in self.keys and (column is None or column.values.nunique() > 2):
                raise ValueError(
                    f"{name!r} holds numbers. Choose its values, as in at={{{name!r}: [1, 2]}}, or make it a factor."
                )
            elif column is None or (mean is not None and name not in self.keys):
                found[name] = mean
            else:
                codes, levels = factorize(column.values)
                chosen = (
                    locate(wanted := pd.Series(np.atleast_1d(self.at[name])), levels)
                    if name in self.at
                    else np.arange(len(levels))
                )
                if (chosen < 0).any():
                    label = wanted.tolist()[chosen.argmin()]
                    raise ValueError(f"{name!r} has no level {label!r}. {nearest(label, levels.tolist())}")
                found[name] = Column(
                    name, column.values.iloc[np.unique(codes, return_index=True)[1][int(codes.min() < 0) :][chosen]]
                )
        return found

    @cached_property
    def index(self) -> pd.Index:
        levels = [np.asarray(self.values[name].values) for name in self.keys]
        if math.prod(map(len, levels)) > MOST_MEANS:
            raise ValueError(
                f"{' by '.join(self.keys)} has {math.prod(map(len, levels)):,} means, and the limit is {MOST_MEANS:,}."
            )
        if len(levels) == 1:
            return pd.Index(levels[0], name=self.keys[0])
        return pd.MultiIndex.from_product(levels, names=self.keys) if levels else pd.Index(["overall"], name="mean")

    def rows(self, predictor: Predictor, shift: tuple[str, float] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The means of the design's columns, and of the offset. `shift` moves a numeric column first."""
        encoding, parts, offset = predictor.fixed.encoding, [np.zeros((len(self.index), 0))], np.zeros(len(self.index))
        for k, block in enumerate(encoding.blocks):
            variables, cell, weights, of_mean = self._cells([part.variable for part in block], shift)
            if k in encoding.wide:
                column, values = encoding.indicator(block, variables)
                means = summed(cell * width(block) + column, weights * values, (cell.max() + 1) * width(block)).reshape(
                    -1, width(block)
                )
            else:
                encoding.only(block).filler(variables)(
                    slice(0, len(cell)), columns := np.empty((width(block), len(cell)))
                )
                means = summed(cell, weights * columns, cell.max() + 1).T
            parts.append(means[of_mean])
        for expression in predictor.syntax.offsets:
            variables, cell, weights, of_mean = self._cells([expression], shift)
            offset += summed(cell, weights * variables.numbers(expression), cell.max() + 1)[of_mean]
        return np.hstack(parts), offset

    def table(self) -> pd.DataFrame:
        """One row for each mean, with any other factor at its first value."""
        shape = [len(self.values[name].values) for name in self.keys]
        places = dict(zip(self.keys, np.indices(shape).reshape(len(shape), -1), strict=True)) if shape else {}
        return pd.DataFrame(
            {
                name: own.values.iloc[places.get(name, np.zeros(len(self.index), int))].array
                for name, own in self.values.items()
            }
        )

    def _cells(
        self, expressions: Sequence[Expression], shift: tuple[str, float] | None
    ) -> tuple[Variables, np.ndarray, np.ndarray, np.ndarray]:
        """All combinations of the columns that some expressions read. Each adds with a weight to one combination of the
        keys among those; and each mean has one such combination.
        """
        read = dict.fromkeys(name for expression in expressions for name in expression.columns)
        keys, others = [name for name in self.keys if name in read], [name for name in read if name not in self.keys]
        sizes = {name: len(self.values[name].values) for name in (*keys, *others)}
        if (count := math.prod(sizes.values())) > MOST_CELLS:
            raise ValueError(f"A term of {', '.join(read)} has {count:,} cells to average over. Narrow it with at=.")
        places = dict(zip(sizes, np.indices(list(sizes.values())).reshape(len(sizes), count), strict=True))
        columns = {
            name: Column(name, self.values[name].values.iloc[own].reset_index(drop=True))
            for name, own in places.items()
        }
        if shift and shift[0] in columns:
            columns[shift[0]] = Column(shift[0], columns[shift[0]].values + shift[1])
        each = math.prod(sizes[name] for name in others)
        shares = self._shares(others) if self.is_proportional else np.ones(each)
        shape = [len(self.values[name].values) for name in self.keys]
        of_means = dict(zip(self.keys, np.indices(shape).reshape(len(shape), len(self.index)), strict=True))
        of_mean = (
            np.ravel_multi_index([of_means[name] for name in keys], [sizes[name] for name in keys])
            if keys
            else np.zeros(len(self.index), int)
        )
        return (
            Variables(columns, np.ones(count, bool), False),
            np.arange(count) // each,
            np.tile(shares / shares.sum(), count // each),
            of_mean,
        )

    def _shares(self, names: Sequence[str]) -> np.ndarray:
        """How many rows have each combination of some columns' values, of those within the grid."""
        self.frame.require_rows()
        frame, cell = self.frame, np.zeros(self.frame.nrows, np.int64)
        weights, shape = frame.columns.get("freq_weights", np.ones(frame.nrows)), []
        for name, (column, mean) in frame.covariates.items():
            if column is not None and mean is None:
                codes = locate(column.values, pd.Index(np.asarray(self.values[name].values)))
                weights = weights * (codes >= 0)
        for name in names:
            column, mean = frame.covariates[name]
            shape.append(len(self.values[name].values) if mean is None else 1)
            if column is not None and mean is None:
                cell = cell * shape[-1] + locate(column.values, pd.Index(np.asarray(self.values[name].values))).clip(0)
        counts = np.bincount(cell, weights, math.prod(shape)).reshape(shape)
        return np.broadcast_to(counts, [len(self.values[name].values) for name in names]).ravel()
