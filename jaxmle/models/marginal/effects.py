"""Average marginal effects: how the expected response changes with one column, averaged over the rows.

Let m be the expected response, as a function of the predictors p. A factor's effect is the mean of m(p + c) with every
row at one level, less that with every row at the first. A number's is the mean of m'(p) c. In both, c is a `Change` of
the predictors, in which only the terms that read the column take part. The errors are by the delta method, and every
derivative is exact.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.formula.expression import Expression
from jaxmle.formula.levels import group_rows
from jaxmle.formula.predictor import Variables, complete_rows
from jaxmle.formula.slopes import slopes_of
from jaxmle.formula.smooths import Smooth
from jaxmle.formula.table import Column, InputTable, read_column
from jaxmle.models.inference.errors import WideErrors
from jaxmle.models.inference.t_tests import t_columns
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.models.marginal.changes import Move, change_of, products_of
from jaxmle.models.predictions.expected import AVERAGE, group_variances, over_groups, read_random, side_columns
from jaxmle.models.predictions.rows import Combination, Request
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.coded import sums_by
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import choose
from jaxmle.progress import checkpoint
from jaxmle.regression.categories import Categorical
from jaxmle.regression.response import FamilyResponse, Named, Response
from jaxmle.results.tables import Table
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.rowwise import rowwise

MOST_EFFECTS = 5000  # levels of the factor, times the groups of `by`


class Average(NamedTuple):
    """Some averages with their gradients. There is a row for each group, and within it for each level of a response."""

    value: np.ndarray
    coordinates: np.ndarray
    effects: sparse.csr_array | None


def average_effects(
    errors: RegressionUncertainty, variables: Any, by: Any, data: Any, random: Any, name: str | None, level: float
) -> pd.DataFrame:
    """Carry out `RegressionFit.effects`, whose option `predictor` is `name` here."""
    frame, response = errors.model.frame, errors.model.response
    normal_quantile(level)  # Refuses a bad level.
    if response.has_baseline:
        raise ValueError("A Cox model has no expected response to average. For hazard ratios, use means or slopes.")
    variables = list(frame.covariates) if variables is None else _listed(variables)
    if not variables:
        raise ValueError("The formula's terms read no column, so there is no effect to average.")
    if name is not None:
        choose("predictor", name, frame.predictors)
    elif not response.is_ready_made:
        if len(frame.predictors) > 1:
            raise ValueError(f"Say which predictor, as in predictor={next(iter(frame.predictors))!r}.")
        name = next(iter(frame.predictors))
    averages = _AveragedRows(errors, _listed(by), data, read_random(random) is True, random == AVERAGE, name)
    keys = averages.groups[1]
    if name is None and isinstance(response, Categorical):
        keys = keys.merge(pd.DataFrame({"response": frame.response_levels}), "cross")
    found = dict(pair for variable in variables for pair in averages.effects_of(variable))
    labels = pd.DataFrame({"effect": list(found)}).merge(keys, "cross")
    index = pd.MultiIndex.from_frame(labels) if keys.columns.size else pd.Index(labels["effect"])
    table = pd.concat([pd.DataFrame(_tests(errors, estimates, level)) for estimates in found.values()]).set_axis(index)
    title = f"Average marginal effects{f' on {name}' * bool(name)}, with {100 * level:g}% intervals"
    notes = ["A blank row needs a combination of levels that the fit does not determine."]
    return Table.of(table, title, notes * bool(table["estimate"].isna().any()))


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _tests(errors: RegressionUncertainty, estimates: Average, level: float) -> dict[str, np.ndarray]:
    """The columns of the table. The degrees of freedom are those of the same contrast of coefficients and effects."""
    value, coordinates, effects = estimates
    stderr = np.sqrt(errors.fitted().variances(coordinates, effects)) + 0 * value
    plain, df = errors.coefficients().errors, None
    reads_effects = effects is not None and effects.count_nonzero() > 0
    if isinstance(plain, WideErrors) and plain.fitted.leverage:
        df = plain.fitted.cluster_degrees(coordinates, effects)
    elif plain.has_degrees and (isinstance(plain, WideErrors) or (plain.spread is not None and reads_effects)):
        df = errors.fitted().degrees(lambda fitted: fitted.variances(coordinates, effects), stderr**2)
    elif plain.has_degrees:
        df = plain.degrees(coordinates[:, : errors.parameters.dense])
    widening = plain.widening(coordinates[:, : errors.parameters.dense], df) if effects is None else 1.0
    return t_columns(value, stderr, df if plain.has_degrees else None, level, 0.0, widening)


@immutable()
class _AveragedRows:
    """The rows to average over: those of `given`, or if it is None the fitted ones, in the groups of `by`.

    What is averaged is the expected response, or the predictor `name` through its inverse link. Each row keeps
    the effects of its groups if `random`, and is averaged over `new_groups` if so.
    """

    errors: RegressionUncertainty
    by: Sequence[str]
    given: Any
    random: bool
    new_groups: bool
    name: str | None

    def effects_of(self, variable: str) -> Iterator[tuple[str, Average]]:
        """The slope in a number, or each level's change from the first, with its label."""
        covariate = choose("column of the formula's terms", variable, self.errors.model.frame.covariates)
        for predictor in self._request.predictors.values() if self.new_groups else ():
            of_random = products_of(predictor, True)[len(products_of(predictor, False)) :]
            if any(variable in e.columns for product in of_random for e in product):
                raise ValueError(
                    f"A random term reads {variable!r}, so its variance moves with it, which random='average' does not "
                    "follow. Use random=True, or compare predict(random='average') at two values."
                )
        products = [product for p in self._request.predictors.values() for product in products_of(p, self.random)]
        touched = [e for product in products if any(variable in e.columns for e in product) for e in product]
        reading = [e for e in dict.fromkeys(touched) if variable in e.columns]
        smooths = [e for e in reading if isinstance(e, Smooth)]
        names = {variable, *(name for e in touched for name in e.columns)}
        values = Variables({name: self._column(name) for name in names}, np.ones(self._request.count, bool), False)
        fitted = values.columns[variable] if self.given is None else covariate.column
        if covariate.mean is not None and not _is_binary(fitted.values):
            # A term is linear in each of its variables, so the product rule is a sum of differences.
            scale = float(np.nanstd(fitted.numbers())) or 1.0  # What is estimable is judged on the column's scale.
            slope_of, moves = partial(slopes_of, columns=values.columns, name=variable), []
            for e in reading:
                if (slopes := slope_of(e)) is not None:
                    penalized = {s: s.slopes(values.columns, slope_of, True) for s in smooths if s == e}
                    for sign, factor in ((1, scale), (-1, 0.0)):
                        columns = {label: factor * column for label, column in slopes.items()}
                        moves.append(Move(sign, {e: columns}, {s: factor * part for s, part in penalized.items()}))
            yield variable, jax.tree.map(lambda part: part / scale, self._average(values, moves, True))
            return
        labels, rows = self._levels(fitted, reading)
        if (count := len(labels) * len(self.groups[1])) > MOST_EFFECTS:
            raise ValueError(f"{variable!r} has {count:,} effects, and the limit is {MOST_EFFECTS:,}. Use means.")

        def move_to(sign: int, table: Variables) -> Move:
            penalized = {s: s.penalized(s.inputs(table.columns, table.rows)) for s in smooths}
            return Move(sign, {e: table[e] for e in reading}, penalized, table)

        def at(row: int) -> Average:
            column = Column(variable, fitted.values.iloc[np.full(self._request.count, row)], fitted.text)
            moved = Variables({**values.columns, variable: column}, values.kept, False)
            return self._average(values, [move_to(1, moved), back], False)

        back = move_to(-1, values)
        first = at(rows[0])
        for label, row in zip(labels[1:], rows[1:], strict=True):
            yield f"{variable}: {label} - {labels[0]}", jax.tree.map(lambda a, b: a - b, at(row), first)

    @cached_property
    def groups(self) -> tuple[np.ndarray, pd.DataFrame]:
        """The group of each row, and a table of the groups' levels."""
        if not self.by:
            return np.zeros(self._request.count, int), pd.DataFrame(index=[0])
        columns = [self._column(name) for name in self.by]
        if lacking := [column.name for column in columns if column.missing is not None]:
            raise ValueError(f"by= needs a value in every row, but {lacking[0]!r} has missing ones.")
        codes, grouping = group_rows([column.labels(False) for column in columns])
        if len(grouping.members) > MOST_EFFECTS:
            raise ValueError(f"by= has {len(grouping.members):,} groups, and the limit is {MOST_EFFECTS:,}.")
        levels = (part[members] for part, members in zip(grouping.parts, grouping.members.T, strict=True))
        return codes, pd.DataFrame(dict(zip(self.by, levels, strict=True)))

    @cached_property
    def _data(self) -> pd.DataFrame | None:
        """The complete rows of the given table."""
        frame = self.errors.model.frame
        if self.given is None:
            return None
        needed = [e for predictor in frame.predictors.values() for e in predictor.syntax.variables(self.random)]
        names = [*(name for e in needed for name in e.columns), *frame.covariates, *self.by]
        names += [frame.side_names["trials"]] if self._reads_trials and "trials" in frame.side_names else []
        columns, count = InputTable(self.given).read(dict.fromkeys(names))
        if not (kept := complete_rows(needed, columns, count)[0]).any():
            raise ValueError("The data have no complete row to average over.")
        return pd.DataFrame({name: column.values[kept] for name, column in columns.items()})

    @cached_property
    def _request(self) -> Request:
        response = self.errors.model.response
        names = [self.name] if self.name else response.mean_reads if isinstance(response, FamilyResponse) else None
        return Request.of(self.errors.fitted(), self._data, self.random, names, self.new_groups)

    @cached_property
    def _variances(self) -> dict[str, Combination]:
        """What new groups add to the covariance of the predictors, if the rows are averaged over those."""
        return group_variances(self._request) if self.new_groups else {}

    @property
    def _reads_trials(self) -> bool:
        response = self.errors.model.response
        return self.name is None and response.zeros == "hurdle" and response.takes_trials

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each row's share of its group."""
        weights = self._request.columns.get("freq_weights", np.ones(self._request.count))
        return weights / np.bincount(self.groups[0], weights)[self.groups[0]]

    @cached_property
    def _point(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The predictors and scalar parameters, and the rows' trials if the mean depends on them."""
        sides = {"trials": None} if self._reads_trials else {}
        return self._request.values(), side_columns(self.errors.model.frame, sides, self._data, self._request.count)

    def _column(self, name: str) -> Column:
        frame = self.errors.model.frame
        if self._data is not None:
            return read_column(name, self._data[name])
        if name in frame.covariates:
            return frame.covariates[name].column
        return read_column(name, frame.column(name)).take(frame.kept)

    def _levels(self, column: Column, reading: Sequence[Expression]) -> tuple[list[Any], np.ndarray]:
        """A column's levels in the order of the fit, and a row that has each."""
        levels, rows = column.row_of_each_level()
        order = np.arange(len(levels))
        some = Variables({column.name: Column(column.name, column.values.iloc[rows], column.text)}, order >= 0, False)
        for encoding in (predictor.fixed.encoding for predictor in self._request.predictors.values()):
            for e in (e for e in reading if e in encoding.levels and len(e.columns) == 1):
                order = np.argsort(encoding.source(e, some[e])[0], stable=True)
        return [f"{label:g}" if isinstance(label, float) else label for label in levels[order]], rows[order]

    def _average(self, values: Variables, moves: Sequence[Move], is_slope: bool) -> Average:
        """The mean of m(p + c), or with `is_slope` of m'(p) c, where c is what the `moves` do to the predictors."""
        checkpoint()
        request, (point, sides), plain = self._request, self._point, self.errors.coefficients()
        changes = {name: change_of(request, plain, name, values, moves) for name in request.predictors}
        function = rowwise(_with_gradients, request.model.response, self.name, is_slope)
        at = lambda point: function(point, {name: c.value for name, c in changes.items()}, sides)
        (value, by_point, by_change), by_variance = _over_new_groups(at, point, self._variances)
        ones, whole = np.ones((request.count, 1)), np.broadcast_to(1.0, value.shape)
        value, effects = self._means(value, ones)[:, 0], []
        coordinates = np.zeros((len(value), request.model.spans.size))
        for name, part in request.scalars().items():
            coordinates += self._means(_finite(by_point[name]), ones) * part.coordinates
        for name, part in self._variances.items():
            coordinates += self._means(_finite(by_variance[name]), part.coordinates)
        for name, change in changes.items():
            design, of_point, of_change = (
                request.predictors[name].fixed,
                *map(_finite, (by_point[name], by_change[name])),
            )
            coordinates[:, request.model.spans.coefficients[name]] += self._means(of_point, design.columns)
            parts = (of_point, request.effects(name)), (of_change, change.effects)
            effects += [self._means(slopes, matrix) for slopes, matrix in parts if matrix is not None]
            gradient, unweighted = np.zeros((2, len(value), len(design.names)))
            for span, sign, matrix in change.columns:
                gradient[:, span] += sign * self._means(of_change, matrix)
                unweighted[:, span] += sign * self._means(whole, matrix) if design.aliased.any() else 0.0
            value[np.isnan(design.of_columns(unweighted)).any(1)] = np.nan
            rows = plain.parameters.placed(name, gradient @ design.transform)
            if isinstance(plain.errors, WideErrors):
                rows, of_wide = plain.errors.split(rows)
                effects.append(of_wide)
            coordinates[:, : rows.shape[1]] += rows
        return Average(value, _finite(coordinates), sum(effects[1:], effects[0]) if effects else None)

    def _means(self, slopes: np.ndarray, matrix: Any) -> Any:
        """Each group's mean of a matrix's rows, times each column of `slopes` (rows, levels of the response)."""
        codes, count, is_sparse = self.groups[0], len(self.groups[1]), sparse.issparse(matrix)
        parts = [
            sums_by(matrix, codes, count, weights) if count > 1 or is_sparse else weights[None] @ matrix
            for weights in self._shares * slopes.T
        ]
        by_group = np.arange(count * len(parts)).reshape(-1, count).T.ravel()
        return (sparse.vstack(parts, "csr") if is_sparse else np.vstack(parts))[by_group]


def _over_new_groups(
    function: Callable[[Named], Any], point: Named, variances: Mapping[str, Combination]
) -> tuple[Any, dict[str, np.ndarray]]:
    """The mean of a function's results over normal effects, and the slopes of the first in each of the `variances`."""
    results, slopes = function(point), dict[str, np.ndarray]()
    if not variances:
        return results, slopes
    point = {**point, **{name: part.value for name, part in variances.items()}}
    means = over_groups(lambda p: np.stack(np.broadcast_arrays(*jax.tree.leaves(function(p)))), point)
    for name, part in variances.items():
        step = 1e-6 * (abs(part.value) + 1e-2)  # It is upward, since a variance may be zero.
        moved = over_groups(lambda p: function(p)[0], {**point, name: part.value + step})
        slopes[name] = (moved - means[0]) / step[:, None]
    return jax.tree.unflatten(jax.tree.structure(results), means), slopes


def _finite(slopes: np.ndarray) -> np.ndarray:
    """Zero in place of the slopes that a predictor at its limit leaves undefined."""
    return slopes if np.isfinite(slopes.sum()) else np.nan_to_num(slopes, posinf=0.0, neginf=0.0)


def _is_binary(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and values.min() == 0 and values.max() == 1 and values.nunique() == 2


def _expected(response: Response, name: str | None, p: Named, d: Named) -> Array:
    """The expected response of one row as a vector, or else its predictor `name` through the inverse link."""
    if name is None:
        mean = response.probabilities if isinstance(response, Categorical) else response.mean  # type: ignore[attr-defined]
        return jnp.atleast_1d(mean(p, d))
    return response.link_of(name).mean(p[name])[None]


def _with_gradients(
    response: Response, name: str | None, is_slope: bool, p: Named, change: Mapping[str, Array], d: Named
) -> tuple[Array, Named, Named]:
    """One row's m(p + c), or with `is_slope` its m'(p) c, and the gradients of that in p and in c."""

    def value(p: Named, change: Mapping[str, Array]) -> Array:
        along = lambda step: _expected(response, name, {**p, **{k: p[k] + step * c for k, c in change.items()}}, d)
        return jax.jvp(along, (0.0,), (1.0,))[1] if is_slope else along(1.0)

    by_point, by_change = jax.jacfwd(value, (0, 1))(p, change)
    return value(p, change), by_point, by_change
