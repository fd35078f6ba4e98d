"""Everything that a model reads from its data, on the rows that are complete in all of it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.covariates import Covariate, read_covariates
from jaxmle.formula.expression import Expression
from jaxmle.formula.outcome import OutcomeSyntax, read_response, require_both_bounds
from jaxmle.formula.predictor import (
    GroupedPlaces,
    Predictor,
    Variables,
    build_predictor,
    build_structured,
    complete_rows,
    read_new_rows,
    regrouped,
)
from jaxmle.formula.syntax import FormulaReader
from jaxmle.formula.table import Column, InputTable, read_column, refuse_totals
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.labels import require_same_order
from jaxmle.problem.messages import listing, nearest, warn
from jaxmle.problem.table_reference import TableReference


@immutable()
class ModelFrame:
    """The arrays of a model, with a row for each row of the data that the mask `kept` marks.

    None shares memory with the data. `columns` holds the side columns, such as weights and trials, by option.
    """

    formula: str
    response_name: str
    response: np.ndarray | None
    response_levels: tuple[Any, ...] | None
    predictors: dict[str, Predictor]
    columns: dict[str, np.ndarray]
    kept: np.ndarray
    index: pd.Index | None
    notes: tuple[str, ...]
    covariates: dict[str, Covariate]
    residual: GroupedPlaces | None
    outcome: OutcomeSyntax
    side_names: dict[str, str]  # of those `columns` that were given by name
    batches: Any = None  # all the rows, where these are only a sample of a stream's
    table: TableReference = field(default_factory=TableReference)  # all its columns, on all its rows
    is_sampled: bool = False  # whether "freq_weights" holds sampling weights, scaled to a mean of 1

    @property
    def mean(self) -> Predictor:
        """The first predictor."""
        return next(iter(self.predictors.values()))

    @property
    def nrows(self) -> int:
        return len(self.mean.fixed.columns)

    @property
    def nobs(self) -> float:
        """The number of observations, with each row counted by its frequency weight."""
        if self.batches:
            return self.batches.nobs
        return float(self.columns["freq_weights"].sum()) if "freq_weights" in self.columns else float(self.nrows)

    @property
    def row_settings(self) -> dict[str, np.ndarray]:
        """The columns that set each row's distribution, beside the predictors."""
        return {name: self.columns[name] for name in ("trials", "var_weights") if name in self.columns}

    @property
    def is_mixed(self) -> bool:
        return any(predictor.is_mixed for predictor in self.predictors.values())

    @property
    def has_smooths(self) -> bool:
        return any(predictor.penalized is not None for predictor in self.predictors.values())

    def at(
        self, data: Any, random: bool = True, only: Collection[str] | None = None, grouped: bool = True
    ) -> tuple[dict[str, Predictor], GroupedPlaces | None]:
        """The predictors, or `only` some and perhaps the `"residual"`, on new data. Incomplete rows are NaN."""
        predictors = {name: p for name, p in self.predictors.items() if only is None or name in only}
        residual = self.residual if random and (only is None or "residual" in only) else None
        residual = residual if residual and residual.syntax.places else None  # A known matrix has no new rows.
        table = InputTable(data)
        structures = [t.syntax for p in predictors.values() for t in (*p.structured, residual) if random and t]
        terms = [term for p in predictors.values() for term in p.syntax.random if random]
        groupings = [t.group for t in terms] + [t.group for t in structures]
        groups = [factor for grouping in groupings for factor in grouping if grouped]
        if lacking := [name for factor in groups for name in factor.columns if name not in table]:
            raise ValueError(
                f"The data have no column {lacking[0]!r}, which groups the rows. "
                f"{nearest(lacking[0], table.names)} To predict without random effects, pass random=False."
            )
        needed = [v for p in predictors.values() for v in p.syntax.variables(False)] + groups
        needed += [v for term in terms for part in term.terms for v in part] + [v for t in structures for v in t.places]
        variables = read_new_rows(data, needed)
        result = {name: predictor.at(variables, random, grouped) for name, predictor in predictors.items()}
        for design in (predictor.fixed for predictor in result.values() if predictor.fixed.aliased.any()):
            if count := design.is_missing[variables.kept].sum():
                names = listing(list(np.array(design.names)[design.aliased]))
                warn(f"{count} rows are NaN: they need the aliased coefficients ({names}).")
        return result, residual and residual.at(variables, grouped)

    def usable_rows(self, read: Mapping[str, Column], nrows: int) -> np.ndarray:
        """A mask of the rows of other columns, such as a part of a stream, that this model would keep."""
        sides = {option: read[name] for option, name in self.side_names.items()}
        return rows_to_keep(self.variables, read, sides, nrows)[0]

    def like(self, read: Mapping[str, Column], nrows: int) -> "ModelFrame | None":
        """The fixed part and the response on the usable rows of other columns, or None if no row is usable."""
        require_both_bounds(self.outcome, read)
        if not (kept := self.usable_rows(read, nrows)).any():
            return None
        used = {name: read[name] for expression in self.variables for name in expression.columns}
        variables = Variables(used, kept, False, [name for bound in self.outcome.bounds for name in bound.columns])
        response, _, columns = read_response(self.outcome, variables, self.response_levels)
        columns |= {option: read[name].take(kept).numbers() for option, name in self.side_names.items()}
        variables.kept = kept[kept]
        predictors = {name: predictor.at(variables, False) for name, predictor in self.predictors.items()}
        return replace(self, response=response, predictors=predictors, columns=columns, kept=kept, batches=None)

    @property
    def variables(self) -> list[Expression]:
        """The variables of all the model's formulas, with those of the response first."""
        of_predictors = (variable for p in self.predictors.values() for variable in p.syntax.variables())
        return [*self.outcome.variables, *of_predictors, *self._residual_variables]

    @property
    def columns_read(self) -> list[str]:
        """The names of the columns that the model's formulas and options read."""
        return list(dict.fromkeys([*(name for v in self.variables for name in v.columns), *self.side_names.values()]))

    @property
    def columns_beyond_fixed_terms(self) -> set[str]:
        """Those of them that something other than a fixed design reads, such as an offset or a random term."""
        others = [*self.outcome.variables, *self._residual_variables]
        for syntax in (predictor.syntax for predictor in self.predictors.values()):
            others += [*syntax.smooths, *replace(syntax, terms=()).variables()]
        return {name for variable in others for name in variable.columns} | set(self.side_names.values())

    @property
    def _residual_variables(self) -> list[Expression]:
        return [*self.residual.syntax.places, *self.residual.syntax.group] if self.residual else []

    def covariate_rows(self, names: Sequence[str]) -> Iterator[tuple[dict[str, Column], Any]]:
        """Some covariates and the frequency weights, on all the fitted rows: at once, or of a stream part by part."""
        if not self.batches:
            yield {name: self.covariates[name].column for name in names}, self.columns.get("freq_weights", 1.0)
            return
        for _, read, nrows in self.batches.parts():
            kept, weights = self.usable_rows(read, nrows), self.side_names.get("freq_weights")
            yield {name: read[name].take(kept) for name in names}, read[weights].numbers()[kept] if weights else 1.0

    def column(self, name: str) -> Any:
        """A column of the table, for all its rows; or in a pickle, a covariate on the kept rows."""
        if self.table.is_pickled and name in self.covariates:
            return self.covariates[name].column.values.to_numpy()
        return self.table.column(name)

    def require_rows(self) -> None:
        if self.batches:
            raise ValueError(
                "This needs every row at once, which a fit to a stream does not keep. Pass a table of rows."
            )

    def with_response(self, response: np.ndarray | None, offset: np.ndarray | None) -> "ModelFrame":
        """The same rows with another response, and with `offset` added to the mean's."""
        (name, mean), *_ = self.predictors.items()
        if offset is not None:
            mean = replace(mean, offset=offset if mean.offset is None else mean.offset + offset, has_extra_offset=True)
        return replace(self, response=response, predictors=self.predictors | {name: mean})

    def with_columns(self, **columns: np.ndarray) -> "ModelFrame":
        return replace(self, columns=self.columns | columns)

    def take(self, rows: np.ndarray, copies: np.ndarray | None = None) -> "ModelFrame":
        """Some of the kept rows, in the same bases. Rows with different values of `copies` are in different groups."""
        copies, kept = 0 * rows if copies is None else copies, np.zeros_like(self.kept)
        kept[np.flatnonzero(self.kept)[rows]] = True
        return replace(
            self,
            response=None if self.response is None else self.response[rows],
            predictors={name: predictor.take(rows, copies) for name, predictor in self.predictors.items()},
            columns={name: values[rows] for name, values in self.columns.items()},
            kept=kept,
            residual=self.residual and regrouped(self.residual, rows, copies),
        )


def model_frame(
    formula: str | None,
    data: Any,
    *,
    predictors: Mapping[str, str | None] | None = None,
    columns: Mapping[str, Any] | None = None,
    response: str = "numbers",
    residual: str | None = None,
    kinds: Collection[str] = (),
    taken: Sequence[str] = (),
    learned: Iterable[Expression] = (),
) -> ModelFrame:
    """Build the arrays of `formula`, of further one-sided `predictors`, and of side `columns` such as weights.

    A side column is a name, an array or one number. A row in which one is zero carries no information, and leaves
    with the incomplete rows. `response` is as in `OutcomeSyntax`. Without a `formula`, a likelihood reads the
    columns `taken` itself. The `learned` expressions bring their summaries and knots from other rows.
    """
    table = InputTable(data)
    reader = FormulaReader(table, kinds, taken, learned)
    syntaxes = {} if formula is None else {"mean": reader.read(formula)}
    syntaxes |= {name: reader.read(text, name) for name, text in (predictors or {}).items() if text is not None}
    structure = None if residual is None else reader.read_residual(residual)
    given = {option: value for option, value in (columns or {}).items() if value is not None}
    outcome = OutcomeSyntax(reader.response, reader.bounds, response)
    of_response = outcome.variables
    expressions = [v for syntax in syntaxes.values() for v in syntax.variables()]
    expressions += [*structure.places, *structure.group] if structure else []
    if response != "times" and (strata := [variable.name for variable in expressions if variable.is_strata]):
        raise ValueError(f"{strata[0]} gives each level a baseline hazard, so it is for the cox family. Use factor().")
    used = dict.fromkeys(name for expression in (*of_response, *expressions) for name in expression.columns)
    read, nrows = table.read([*used, *(value for value in given.values() if isinstance(value, str))])
    sides = {
        option: read[value] if isinstance(value, str) else _side_column(option, value, nrows, table.index)
        for option, value in given.items()
    }

    require_both_bounds(outcome, read)
    kept, notes = rows_to_keep([*of_response, *expressions], read, sides, nrows)
    if not kept.any():
        raise ValueError(" ".join(["The data have no rows to fit.", *notes]))
    refuse_totals(name for name in used if kept[-1] and read[name].ends_in_total())
    bounds = [name for bound in reader.bounds for name in bound.columns]
    variables = Variables({name: read[name] for name in used}, kept, True, bounds)
    values, levels, side_values = read_response(outcome, variables)
    if side_values.keys() & sides:
        raise ValueError("Give either cbind(successes, failures) or trials=, not both.")
    side_values |= {option: column.take(kept).numbers().copy() for option, column in sides.items()}
    built = {}
    for name, syntax in syntaxes.items():
        is_mean = formula is not None and name == "mean"
        prefix, may_be_wide = "" if is_mean else f"{name}:", (is_mean or formula is None) and response != "times"
        built[name] = build_predictor(syntax, variables, prefix, may_be_wide, side_values.get("freq_weights"))

    if levels and response == "binary":
        notes.append(f"A success is {levels[1]!r}, against {levels[0]!r}.")
    numeric = {n for p in built.values() for term in p.fixed.terms.values() for n in term.numeric}
    numeric |= {name for expression in of_response for name in expression.columns}
    notes += [
        f"{name} is counted in days." for name in used if name in numeric and read[name].values.dtype.kind in "mM"
    ]
    of_residuals = build_structured(structure, variables) if structure else None
    for term in filter(None, [*(term for predictor in built.values() for term in predictor.structured), of_residuals]):
        notes += [f"In {term.syntax.source}, one lag is {calendar}." for calendar in term.places.calendars]
    for predictor in built.values():
        if aliased := [predictor.prefix + predictor.fixed.names[k] for k in np.flatnonzero(predictor.fixed.aliased)]:
            notes.append(f"Aliased with earlier columns, so not estimated: {listing(aliased, 40)}.")
            if confounded := [predictor.prefix + name for name in predictor.fixed.confounded()]:
                notes.append(
                    f"The data cannot tell the effect of {listing(confounded)} from theirs, which it takes up."
                )
    return ModelFrame(
        formula or ", ".join(f"{name} {text}" for name, text in (predictors or {}).items()),
        reader.response.name if reader.response else "the response",
        values,
        levels,
        built,
        side_values,
        kept,
        table.index,
        tuple(notes),
        read_covariates(built.values(), variables, side_values.get("freq_weights")),
        of_residuals,
        outcome,
        {option: value for option, value in given.items() if isinstance(value, str)},
        table=TableReference.of(data, lambda columns, name: InputTable(columns).values(name)),
    )


def _side_column(option: str, values: Any, nrows: int, index: pd.Index | None) -> Column:
    """An option's array or single number as a column of `nrows` rows, in an order that agrees with `index`."""
    column = read_column(option, np.full(nrows, values) if np.ndim(values) == 0 else values)
    if len(column.values) != nrows:
        raise ValueError(f"{option} has {len(column.values)} values, but the data have {nrows} rows.")
    require_same_order(option, values, index)
    return column


def rows_to_keep(
    variables: list[Expression], read: Mapping[str, Column], sides: dict[str, Column], nrows: int
) -> tuple[np.ndarray, list[str]]:
    """A mask of the rows that are complete and have weight, and notes on the others."""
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
    return kept, notes
