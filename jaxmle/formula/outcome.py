"""The left side of a formula: numbers, levels, successes and failures, or censored values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.expression import Expression
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import factorize, locate, require_known
from jaxmle.formula.predictor import Variables
from jaxmle.formula.table import Column


class Outcome(NamedTuple):
    """A response's `values`, its `levels` if those values are codes, and its further `columns`.

    `cbind` gives the column `trials`. A censored response lies between `values` and the column `upper`, and was seen
    only beyond any `entry`.
    """

    values: np.ndarray | None
    levels: tuple[Any, ...] | None
    columns: dict[str, np.ndarray]


class OutcomeSyntax(NamedTuple):
    """The left side as parsed, with the `bounds` of a censored response and the `kind` that the family expects.

    `kind` is "numbers", "levels", "ordered", a Cox model's "times", or "binary", which admits two levels and `cbind`.
    """

    response: Expression | None
    bounds: list[Expression]
    kind: str

    @property
    def variables(self) -> list[Expression]:
        return self.bounds or ([self.response] if self.response else [])


def read_response(reader: OutcomeSyntax, variables: Variables, levels: tuple[Any, ...] | None = None) -> Outcome:
    """Evaluate the response. It is coded by `levels` if other rows have already given those."""
    if (response := reader.response) is None:
        return Outcome(None, None, {})
    if reader.bounds:
        return _censored(response, reader.bounds, variables)
    if levels:
        labels, known = variables.labels(response), pd.Index(levels)
        return Outcome(1.0 * require_known(response.name, labels, locate(labels, known), known), levels, {})
    is_column, kind = response.is_column, reader.kind
    has_levels = variables.columns[response.name].categorical if is_column else isinstance(variables[response], Levels)
    if kind in ("levels", "ordered") or (kind == "binary" and has_levels):
        return _levels(response, variables, kind)
    if kind == "binary" and not is_column and isinstance(pair := variables[response], dict) and len(pair) == 2:
        successes, failures = pair.values()
        return Outcome(successes.copy(), None, {"trials": successes + failures})
    return Outcome(variables.numbers(response).copy(), None, {})


def require_both_bounds(reader: OutcomeSyntax, columns: Mapping[str, Column]) -> None:
    """Refuse a censored row that lacks one bound. R writes an open end so, and dropping it would bias the fit."""
    if reader.response and reader.response.tree.value == "censored" and reader.bounds:
        lower, upper = (np.any([*bound.missing(columns).values()], axis=0) for bound in reader.bounds)
        if np.any(is_half := lower != upper):
            raise ValueError(
                f"{reader.response.name} lacks one bound in row {is_half.argmax()}. Write -inf or inf for an end that "
                "is open, or leave both bounds missing to drop the row."
            )


def _levels(response: Expression, variables: Variables, kind: str) -> Outcome:
    """A categorical response as codes from 0. For an ordinal model, the order of its levels must be known."""
    values, name = variables.labels(response), response.name
    codes, levels = factorize(values)
    if len(levels) < 2 or (kind == "binary" and len(levels) > 2):
        variables.columns[response.columns[0]].refuse_disguised_numbers()
        raise ValueError(f"The response {name!r} needs two levels, but has {levels[:6].tolist()}.")
    is_unordered = response.is_column and hasattr(values, "cat") and not values.cat.ordered
    is_sorted_text = len(response.tree.args) < 2 and any(variables.columns[column].text for column in response.columns)
    if kind == "ordered" and levels.dtype.kind not in "biuf" and (is_unordered or is_sorted_text):
        raise ValueError(
            f"The response {name!r} holds text such as {values.iloc[0]!r} in row {variables.rows[0]}, whose order is "
            "unknown. Make it an ordered categorical, or write factor(y, levels=c('low', 'middle', 'high'))."
        )
    return Outcome(codes.astype(np.float64), tuple(levels.tolist()), {})


def _censored(response: Expression, arguments: list[Expression], variables: Variables) -> Outcome:
    """The bounds that `censored(lower, upper)` or `Surv([entry,] time, event)` stands for."""

    def numbers(argument: Expression) -> np.ndarray:
        value = argument.evaluate(variables.columns, variables.rows, variables.learning, is_bound=True)
        if isinstance(value, Levels) or len(value) != 1:
            first = variables.labels(argument).tolist()[0]
            raise ValueError(
                f"In {response.name}, {argument.name!r} needs numbers, but is {first!r} in row {variables.rows[0]}. "
                "For events, write a comparison such as status == 'dead'."
            )
        return next(iter(value.values())).copy()

    def refuse(is_bad: np.ndarray, message: str, *columns: np.ndarray) -> None:
        if is_bad.any():
            row = is_bad.argmax()
            problem = message.format(*(f"{column[row]:.15g}" for column in columns))
            raise ValueError(f"In row {variables.rows[row]} of {response.name}, {problem}")

    *entry, first, second = map(numbers, arguments)
    if response.tree.value == "censored":
        refuse(first > second, "the lower bound {} is above the upper bound {}.", first, second)
        refuse((first == second) & np.isinf(first), "both bounds are {}.", first)
        return Outcome(first, None, {"upper": second})
    code = "the event code is {}, but must be 1 for an event and 0 for none. Write a comparison, as in status == 2."
    refuse((second != 0) & (second != 1), code, second)
    refuse(np.isinf(first), "the time is {}.", first)
    for start in entry:
        refuse(start >= first, "the entry at {} is not before the time {}.", start, first)
    columns = {"upper": np.where(second == 1, first, np.inf)}
    if entry:
        columns["entry"] = entry[0]
    return Outcome(first, None, columns)
