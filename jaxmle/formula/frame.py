"""Everything that a model reads from its data, on the rows that are complete in all of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.expression import Expression
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import factorize
from jaxmle.formula.predictor import Predictor, Variables, build_predictor, complete_rows, read_new_rows
from jaxmle.formula.syntax import FormulaReader
from jaxmle.formula.table import Column, Table, read_column
from jaxmle.problem.labels import require_same_order
from jaxmle.problem.messages import listing, nearest, warn


@dataclass(frozen=True)
class ModelFrame:
    """Arrays with a row per kept row of the data. None of them shares memory with the data."""

    formula: str
    response_name: str
    response: np.ndarray | None
    response_levels: tuple[Any, Any] | None
    predictors: dict[str, Predictor]
    columns: dict[str, np.ndarray]
    kept: np.ndarray
    index: pd.Index | None
    notes: tuple[str, ...]

    @property
    def mean(self) -> Predictor:
        return self.predictors["mean"]

    @property
    def nrows(self) -> int:
        return len(self.mean.fixed.matrix)

    def at(self, data: Any, random: bool = True, only: tuple[str, ...] | None = None) -> dict[str, Predictor]:
        """The predictors, or `only` some, on new data in the fitted bases. Incomplete rows are NaN."""
        predictors = {name: p for name, p in self.predictors.items() if only is None or name in only}
        table = Table(data)
        for term in self.mean.random if random else ():
            if lacking := [name for factor in term.factors for name in factor.columns if name not in table]:
                raise ValueError(
                    f"The data have no column {lacking[0]!r}, which groups the rows. "
                    f"{nearest(lacking[0], table.names)} To predict without random effects, pass random=False."
                )
        variables = read_new_rows(data, [v for p in predictors.values() for v in p.syntax.variables(random)])
        result = {name: predictor.at(variables, random) for name, predictor in predictors.items()}
        for design in (predictor.fixed for predictor in result.values() if predictor.fixed.aliased.any()):
            if count := np.isnan(design.matrix[variables.kept]).any(axis=1).sum():
                names = listing(list(np.array(design.names)[design.aliased]))
                warn(f"{count} rows are NaN: they need the aliased coefficients ({names}).")
        return result

    def with_response(self, response: np.ndarray | None, offset: np.ndarray | None) -> "ModelFrame":
        """The same rows with another response, and with `offset` added to the mean's."""
        mean = self.mean
        if offset is not None:
            mean = replace(mean, offset=offset if mean.offset is None else mean.offset + offset, has_extra_offset=True)
        return replace(self, response=response, predictors=self.predictors | {"mean": mean})


def model_frame(
    formula: str,
    data: Any,
    *,
    predictors: Mapping[str, str | None] | None = None,
    columns: Mapping[str, Any] | None = None,
    binary: bool = False,
) -> ModelFrame:
    """Build the arrays of `formula`, of further one-sided `predictors`, and of side `columns` such as weights.

    A side column is a name, an array or one number. A row in which one is zero carries no information, and leaves
    with the incomplete rows. `binary` admits a two-level response, and `cbind(successes, failures)`.
    """
    table = Table(data)
    reader = FormulaReader(table)
    syntaxes = {"mean": reader.read(formula)}
    syntaxes |= {name: reader.read(text, name) for name, text in (predictors or {}).items() if text is not None}
    response = reader.response
    given = {option: value for option, value in (columns or {}).items() if value is not None}
    expressions = ([response] if response else []) + [v for syntax in syntaxes.values() for v in syntax.variables()]
    used = dict.fromkeys(name for expression in expressions for name in expression.columns)
    read, nrows = table.read([*used, *(value for value in given.values() if isinstance(value, str))])
    sides = {
        option: read[value] if isinstance(value, str) else _side_column(option, value, nrows, table.index)
        for option, value in given.items()
    }

    kept, notes = _rows_to_keep(expressions, read, sides, nrows)
    if kept[-1] and (totals := [repr(name) for name in used if read[name].ends_in_total()]):
        raise ValueError(
            f"The last row looks like a row of totals: in {listing(totals)} it is the sum of the others. "
            "Drop it, or move it up if it is an observation."
        )
    variables = Variables({name: read[name] for name in used}, kept, learning=True)
    values, levels, trials = _response(response, variables, binary) if response else (None, None, None)
    side_values = {option: column.take(kept).numbers().copy() for option, column in sides.items()}
    if trials is not None:
        if "trials" in side_values:
            raise ValueError("Give either cbind(successes, failures) or trials=, not both.")
        side_values["trials"] = trials
    built = {name: build_predictor(syntax, variables) for name, syntax in syntaxes.items()}

    if levels:
        notes.append(f"A success is {levels[1]!r}, against {levels[0]!r}.")
    numeric = {n for p in built.values() for term in p.fixed.terms.values() for n in term.numeric}
    notes += [
        f"{name} is counted in days." for name in used if name in numeric and read[name].values.dtype.kind in "mM"
    ]
    for name, predictor in built.items():
        if aliased := [n for n, flag in zip(predictor.fixed.names, predictor.fixed.aliased, strict=True) if flag]:
            listed = ", ".join(coefficient_name(name, column) for column in aliased)
            notes.append(f"Aliased with earlier columns, so not estimated: {listed}.")
    name = response.name if response else "the response"
    return ModelFrame(formula, name, values, levels, built, side_values, kept, table.index, tuple(notes))


def coefficient_name(predictor: str, column: str) -> str:
    return column if predictor == "mean" else f"{predictor}:{column}"


def _side_column(option: str, values: Any, nrows: int, index: pd.Index | None) -> Column:
    column = read_column(option, np.full(nrows, values) if np.ndim(values) == 0 else values)
    if len(column.values) != nrows:
        raise ValueError(f"{option} has {len(column.values)} values, but the data have {nrows} rows.")
    require_same_order(option, values, index)
    return column


def _rows_to_keep(
    variables: list[Expression], read: dict[str, Column], sides: dict[str, Column], nrows: int
) -> tuple[np.ndarray, list[str]]:
    kept, missing = complete_rows(variables, read, nrows, sides.values())
    counts = ", ".join(f"{name}: {count}" for name, count in missing.items())
    notes = [f"Dropped {nrows - kept.sum()} of {nrows} rows with missing values ({counts})."] if missing else []
    for option, column in sides.items() if kept.any() else ():
        column = column.take(kept)
        column.refuse_infinite()
        values = column.numbers()
        if (values < 0).any():
            row = column.values.index[values.argmin()]
            raise ValueError(f"{option} cannot be negative, but {column.name!r} is {values.min():g} in row {row}.")
        if not values.all():
            kept[column.values.index[values == 0]] = False
            notes.append(f"Dropped {(values == 0).sum()} of {nrows} rows in which {column.name} is zero.")
    if not kept.any():
        raise ValueError(" ".join(["The data have no rows to fit.", *notes]))
    return kept, notes


def _response(
    response: Expression, variables: Variables, binary: bool
) -> tuple[np.ndarray, tuple[Any, Any] | None, np.ndarray | None]:
    """Its values, its two levels if it has levels, and the trials if it counts successes and failures."""
    plain = response.is_column
    if binary and (variables.columns[response.name].categorical if plain else isinstance(variables[response], Levels)):
        codes, levels = factorize(variables.labels(response))
        if len(levels) != 2:
            variables.columns[response.columns[0]].refuse_disguised_numbers()
            raise ValueError(f"The response {response.name!r} needs two levels, but has {levels[:6].tolist()}.")
        return codes.astype(np.float64), tuple(levels.tolist()), None
    if binary and not plain and isinstance(pair := variables[response], dict) and len(pair) == 2:
        successes, failures = pair.values()
        return successes.copy(), None, successes + failures
    return variables.numbers(response).copy(), None, None
