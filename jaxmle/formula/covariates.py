"""The columns that a model's terms read, kept for its marginal means and its plots."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.design import Design
from jaxmle.formula.functions import FACTORS
from jaxmle.formula.grammar import Node
from jaxmle.formula.predictor import Predictor, Variables
from jaxmle.formula.table import Column

# Beyond this many rows, a continuous column that a design holds is not copied.
MOST_COPIED = 200_000
_FIRST_ROWS = 1000


class Covariate(NamedTuple):
    """A column on the fitted rows, kept as a copy or recovered from a design. A factor's `mean` is None."""

    name: str
    source: Column | Design
    mean: float | None

    @property
    def column(self) -> Column:
        if isinstance(self.source, Column):
            return self.source
        return Column(self.name, pd.Series(self.source.original(self.name), copy=False))


def read_covariates(
    predictors: Collection[Predictor], variables: Variables, weights: np.ndarray | None
) -> dict[str, Covariate]:
    """The columns that the predictors' terms read, by name, with their weighted means.

    As in emmeans, a column of numbers is a factor if the formula wraps it in one.
    """
    used, designs = [], {}
    for predictor in predictors:
        used += predictor.syntax.variables(False) + [smooth.by for smooth in predictor.syntax.smooths if smooth.by]
        for term in predictor.syntax.terms:
            if len(term) == 1 and term[0].is_column:
                designs[term[0].name] = predictor.fixed
    for predictor in predictors:
        used += [variable for term in predictor.syntax.random for product in term.terms for variable in product]
    wrapped = {
        name
        for v in used
        if v.tree.value in FACTORS and not (v.is_column or v.is_factor)
        for name in _plain_arguments(v.tree)
    }
    covariates = {}
    for name in dict.fromkeys(name for variable in used for name in variable.columns):
        column, mean = variables.columns[name], None
        if not (column.categorical or column.values.dtype.kind == "b" or name in wrapped):
            present = slice(None) if column.missing is None else ~column.missing
            mean = float(np.average(column.numbers()[present], None, None if weights is None else weights[present]))
        is_held = mean is not None and name in designs and _can_recover(column, designs[name])
        source = designs[name] if is_held else replace(column, values=column.values.copy())
        covariates[name] = Covariate(name, source, mean)
    return covariates


def _can_recover(column: Column, design: Design) -> bool:
    """Whether to recover a long column from the design. That is exact only to rounding, so it must not have ties."""
    values = column.values
    if len(values) <= MOST_COPIED or values.dtype != np.float64 or column.name not in design.names or design.origins:
        return False
    return not design.aliased[design.names.index(column.name)] and values.iloc[:_FIRST_ROWS].is_unique


def _plain_arguments(node: Node) -> list[str]:
    """The columns that a call such as `factor` takes by their bare names, directly or through other such calls."""
    inner = (_plain_arguments(arg) for arg in node.args if arg.kind == "call" and arg.value in FACTORS)
    return [arg.value for arg in node.args if arg.kind == "name"] + [name for names in inner for name in names]
