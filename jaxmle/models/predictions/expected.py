"""The expected responses of a regression, with intervals for them and for new responses.

Throughout, `sides` maps `trials`, `var_weights` and `known_variance` to what the user gave for the rows, or to None.
`p` maps names to the predictors and scalar parameters, and `d` to the rows' trials and weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import combinations_with_replacement
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import ndtr
from scipy import sparse

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.table import InputTable
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.rows import Combination, Request
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.coded import dense
from jaxmle.problem.labels import require_same_order
from jaxmle.problem.messages import choose
from jaxmle.regression.categories import Categorical
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.response import FamilyResponse, Named
from jaxmle.regression.specification import Specification
from jaxmle.results.wald import half_width, normal_quantile, wald_ends
from jaxmle.tracing.rowwise import rowwise

AVERAGE = "average"
_COVARIANCE_OF = "covariance of "
# The Gauss-Hermite nodes for each predictor, where one, two and so on have random terms.
_NODE_COUNTS = 60, 60, 16, 9


def predict(
    fitted: Fitted,
    data: Any,
    random: Any,
    interval: str | None,
    level: float,
    scale: str,
    name: str | None,
    sides: Named,
) -> Any:
    """Carry out `RegressionFit.predict`, whose option `predictor` is `name` here."""
    model = fitted.solver.model
    frame, response = model.frame, model.response
    if interval not in (None, "confidence", "prediction"):
        raise ValueError(f"interval must be None, 'confidence' or 'prediction', not {interval!r}.")
    if scale not in ("response", "link") or (scale, interval) == ("link", "prediction"):
        raise ValueError("scale must be 'response', or 'link' without a prediction interval.")
    random = read_random(random)
    normal_quantile(level)  # Refuses a bad level.
    require_known_sides(model, sides)
    has_no_response = name is not None or not response.is_ready_made or (scale == "link" and not model.is_linear)
    has_no_response |= response.has_baseline
    if interval == "prediction" and (
        has_no_response or isinstance(response, Categorical) or fitted.maximum.dispersion is not None
    ):
        raise ValueError(
            "A prediction interval needs the distribution of a numeric response. Use interval='confidence'."
        )
    if has_no_response:
        names = [name] if name is not None else list(frame.predictors)[: 1 if response.is_numeric else None]
        by_predictor = {key: _of_predictor(fitted, data, random, interval, level, scale, key) for key in names}
        if len(by_predictor) == 1:
            return by_predictor[names[0]]
        return pd.concat(by_predictor, axis=1) if interval else pd.DataFrame(by_predictor, row_index(frame, data))
    if model.is_linear:
        estimate, ends = _linear(fitted, data, bool(random) and random != AVERAGE, interval, level, sides)
    elif isinstance(response, Categorical):
        return _probabilities(fitted, data, random, interval, level)
    else:
        estimate, ends = _general(fitted, data, random, interval, level, sides)
    return estimate if interval is None else interval_table(frame, data, estimate, ends)


def read_random(random: Any) -> bool | str:
    """The option `random`, as True, False or `AVERAGE`."""
    if not isinstance(random, str | int | np.integer | np.bool_) or random not in (True, False, AVERAGE):
        raise ValueError(f"random must be True, False or 'average', not {random!r}.")
    return random if isinstance(random, str) else bool(random)


def require_known_sides(model: Specification, sides: Named) -> None:
    """Refuse trials, weights or known variances for the rows of a model that has no use for them."""
    is_used = {
        "trials": model.response.takes_trials,
        "var_weights": model.response.takes_var_weights,
        "known_variance": "known_variance" in model.frame.columns,
    }
    for name, values in sides.items():
        if values is not None and not is_used[name]:
            raise ValueError(f"This model's rows have no {name}, so leave {name}= out.")
        if values is not None and np.asarray(values).dtype.kind in "SU":
            raise ValueError(f"{name} must be a positive number, or one for each row, not {values!r}.")


def side_columns(frame: ModelFrame, given: Named, data: Any, count: int) -> dict[str, np.ndarray]:
    """The weights, trials or known variances of the `count` rows to predict: those given, or else the data's column."""
    columns = {}
    for name, values in given.items():
        require_same_order(name, values, row_index(frame, data))
        if values is None and name in frame.columns and data is not None:
            if (column := frame.side_names.get(name)) is None or column not in (table := InputTable(data)):
                raise ValueError(f"This prediction depends on the new rows' {name}. Pass {name}= to predict.")
            values = table.read([column])[0][column].numbers()
        if values is not None or name in frame.columns:
            values = np.asarray(frame.columns[name] if values is None else values, np.float64)
            if values.shape not in ((), (count,)) or (values <= 0).any():
                raise ValueError(f"{name} must be a positive number, or one for each of the {count} rows.")
            columns[name] = np.broadcast_to(values, count)
    return columns


def row_index(frame: ModelFrame, data: Any) -> pd.Index | None:
    if data is None:
        return None if frame.index is None else frame.index[frame.kept]
    return data.index if isinstance(data, pd.DataFrame) else None


def interval_table(frame: ModelFrame, data: Any, estimate: np.ndarray, ends: Any) -> pd.DataFrame:
    return pd.DataFrame({"estimate": estimate, "lower": ends[0], "upper": ends[1]}, row_index(frame, data))


def _of_predictor(
    fitted: Fitted, data: Any, random: Any, interval: str | None, level: float, scale: str, name: str
) -> Any:
    """One predictor alone, on the scale of its link or through its inverse: an array, or with `interval` a table."""
    model = fitted.solver.model
    choose("predictor", name, model.frame.predictors)
    if random == AVERAGE and scale != "link" and model.response.is_ready_made:
        advice = "A Cox model has none: use survival" if model.response.has_baseline else "Leave predictor out"
        raise ValueError(f"random='average' is for the expected response. {advice}, or use scale='link'.")
    request = Request.of(fitted, data, random is True, [name])
    link = model.response.link_of(name)
    undo = rowwise(link.mean) if scale == "response" and link.name != "identity" else lambda eta: eta
    origin = Parameters(model).origin * model.response.has_thresholds  # The thresholds hold the intercept.
    value = request.value(name) - origin @ fitted.maximum.z
    if interval is None:
        return undo(value)
    combination = request.combination(name)
    if origin.any():
        combination = combination._replace(coordinates=dense(combination.coordinates) - origin)
    margin = np.sqrt(combination.variance(fitted))
    if name == "mean" and not model.is_linear:
        margin *= normal_quantile(level) * small_sample_factor(fitted, request, level, False)
    else:
        margin *= half_width(level, row_degrees(request, name))
    return interval_table(model.frame, data, undo(value), np.sort(undo(value + margin * np.array([[-1], [1]])), 0))


def _linear(
    fitted: Fitted, data: Any, random: bool, interval: str | None, level: float, sides: Named
) -> tuple[np.ndarray, Any]:
    """A linear model's predictions, and the ends (2, rows) of any t intervals.

    Correlated residuals add to each new row what the fitted residuals predict of it.
    """
    model, is_new = fitted.solver.model, interval == "prediction"
    uses_residuals = bool(model.frame.residual and model.frame.residual.syntax.places) and random and data is not None
    request = Request.of(
        fitted, data, random, ["mean", *["dispersion", "residual"] * (is_new or uses_residuals)], is_new
    )
    if is_new or uses_residuals:
        request = replace(request, columns=side_columns(model.frame, sides, data, request.count))

    def combination(at: Fitted) -> Combination:
        moved = replace(request, fitted=at)
        predicted = moved.combination("mean", is_new) if interval else Combination(moved.value("mean"), np.zeros(()))
        weights, variance = moved.residual_variance() if is_new or uses_residuals else (None, 0.0)
        if weights is not None:
            fitted_rows = Request.of(at, None, True, ["mean"]).combination("mean")
            effects = (
                None
                if predicted.effects is None
                else sparse.csr_array(predicted.effects - weights @ fitted_rows.effects)
            )
            value = predicted.value + weights @ (model.frame.response - fitted_rows.value)
            coordinates = dense(predicted.coordinates) - weights @ dense(fitted_rows.coordinates)
            predicted = Combination(value, coordinates, effects, predicted.noise)
        return predicted._replace(noise=predicted.noise + variance * is_new)

    if not fitted.maximum.converged:
        return request.value("mean"), np.full((2, request.count), np.nan)
    predicted = combination(fitted)
    if interval is None:
        return predicted.value, None
    variance = predicted.variance(fitted)
    is_seen = (predicted.noise == 0) & (fitted.drift is not None)
    df = np.inf if np.all(is_seen) else fitted.degrees(lambda at: combination(at).variance(at), variance)
    df = fitted.cluster_degrees(predicted.coordinates, predicted.effects) if fitted.leverage and not is_new else df
    if fitted.drift is not None:  # Under the adjustment's flat prior, a new one of G groups has tails like t on G - 2.
        df = np.where(is_seen, fitted.effects_df or np.inf, np.maximum(df, model.level_counts.min() - 2))
    elif predicted.effects is None and not is_new:
        variance = variance * fitted.widening(predicted.coordinates, df) ** 2
    margin = np.where(variance == 0, 0.0, half_width(level, df) * np.sqrt(variance))
    return predicted.value, predicted.value + margin * np.array([[-1.0], [1.0]])


def averaged(request: Request, function: Callable[[Named], np.ndarray]) -> tuple[Any, dict[str, Combination]]:
    """Turn a function of the predictors into its mean over new groups, and give the variances that this also reads."""
    return partial(over_groups, function), group_variances(request)


def group_variances(request: Request) -> dict[str, Combination]:
    """What new groups add to the variances of the predictors and to their covariances, and how that errs."""
    fitted, model, z = request.fitted, request.model, request.fitted.maximum.z
    mixed = [name for name, predictor in request.predictors.items() if predictor.is_mixed]
    if len(mixed) > len(_NODE_COUNTS):
        raise ValueError(f"random='average' takes random terms in at most {len(_NODE_COUNTS)} predictors.")

    def covariance(first: str, second: str, z: np.ndarray) -> Any:
        moved = replace(request, fitted=Fitted(fitted.solver, fitted.maximum._replace(z=z)))
        return moved.group_variance(first) if first == second else moved.group_covariance(first, second)

    variances = {}
    for pair in combinations_with_replacement(mixed, 2):
        if (value := covariance(*pair, z)) is None:
            continue
        slopes = np.zeros((request.count, len(z)))
        for k in range(model.spans.scalars.stop, len(z)):
            step = 1e-6 * max(1, abs(z[k])) * np.eye(len(z))[k]
            slopes[:, k] = (covariance(*pair, z + step) - covariance(*pair, z - step)) / (2 * step[k])
        variances[_covariance_key(*pair)] = Combination(value, slopes)
    return variances


def over_groups(function: Callable[[Named], np.ndarray], values: Named) -> np.ndarray:
    """The mean of `function(predictors)` by quadrature. `values` has the predictors and their `group_variances`.

    Each predictor in turn is put at its nodes, and the later ones follow it by their regression on it.
    """
    mixed = [name for name in values if _covariance_key(name, name) in values]
    left = {(a, b): values[key] for a in mixed for b in mixed if (key := _covariance_key(a, b)) in values}
    plain = {name: value for name, value in values.items() if not name.startswith(_COVARIANCE_OF)}
    columns: list[dict[str, np.ndarray]] = []  # of the Cholesky factor of the covariance
    for name in mixed:
        sd = np.sqrt(np.clip(left.pop((name, name)), 0, None))
        column = {b: left.pop((name, b)) / np.where(sd > 0, sd, np.inf) for b in mixed if (name, b) in left}
        # Rounding, or a difference taken at a singular covariance, must not leave a correlation past 1.
        column = {b: np.clip(part, -(most := np.sqrt(abs(left[b, b]))), most) for b, part in column.items()}
        for a, b in combinations_with_replacement(column, 2):
            left[a, b] = left.get((a, b), 0.0) - column[a] * column[b]
        columns.append({name: sd, **column})
    nodes, weights = _hermite_rule(_NODE_COUNTS[len(mixed) - 1])

    def mean(p: Named, columns: list[dict[str, np.ndarray]], weight: float) -> Any:
        if not columns:
            return weight * function(p)
        moved = ({**p, **{name: p[name] + node * part for name, part in columns[0].items()}} for node in nodes)
        shares = weight * weights
        return sum(mean(at, columns[1:], share) for at, share in zip(moved, shares, strict=True) if share > 1e-30)

    return mean(plain, columns, 1.0)


def _covariance_key(first: str, second: str) -> str:
    return f"{_COVARIANCE_OF}{first!r} and {second!r}"


@cache
def _hermite_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def _probabilities(fitted: Fitted, data: Any, random: Any, interval: str | None, level: float) -> pd.DataFrame:
    """The chance of each level of a categorical response, with a column for each, and any intervals."""
    model, request = fitted.solver.model, Request.of(fitted, data, random is True, None, random == AVERAGE)
    chances = rowwise(type(model.response).probabilities, model.response)  # type: ignore[attr-defined]
    function, extra = (
        averaged(request, lambda p: chances(p, {})) if random == AVERAGE else (lambda p: chances(p, {}), {})
    )
    table = partial(pd.DataFrame, index=row_index(model.frame, data), columns=list(model.frame.response_levels or ()))
    if interval is None:
        return table(function(request.values() | {name: variance.value for name, variance in extra.items()}))
    estimate, stderr = request.delta(function, extra)
    ends = wald_ends(np.array(np.broadcast_arrays(estimate, stderr, 0.0, 1.0)), level, row_degrees(request, axes=2))
    return pd.concat({"estimate": table(estimate), "lower": table(ends[..., 0]), "upper": table(ends[..., 1])}, axis=1)


def _general(
    fitted: Fitted, data: Any, random: Any, interval: str | None, level: float, sides: Named
) -> tuple[np.ndarray, Any]:
    """The expected responses of a numeric family, and the ends (2, rows) of their intervals, or NaN for none."""
    model, is_new = fitted.solver.model, interval == "prediction"
    response: Any = model.response
    request = Request.of(
        fitted, data, random is True, None if is_new else response.mean_reads, is_new or random == AVERAGE
    )
    needs_sides = is_new or (response.zeros == "hurdle" and response.family_has_zeros)
    d = side_columns(model.frame, sides, data, request.count) if needs_sides else {}
    function: Any = lambda p: rowwise(FamilyResponse.mean, response)(p, d)
    function, extra = averaged(request, function) if random == AVERAGE else (function, {})
    values = request.values()
    estimate = function(values | {name: variance.value for name, variance in extra.items()})
    if interval is None or not fitted.maximum.converged:
        return estimate, np.broadcast_to(np.nan, (2, request.count))
    z_ends = normal_quantile(level) * np.array([[-1.0], [1.0]])
    factor = small_sample_factor(fitted, request, level, is_new)
    if not is_new and (response.mean_reads != ("mean",) or extra):
        support, stderr = response.family.support, factor * request.delta(function, extra)[1]
        upper = 1.0 if response.takes_trials else support.upper
        return estimate, wald_ends(np.array(np.broadcast_arrays(estimate, stderr, support.lower, upper)), level).T
    stderr = factor * np.sqrt(request.combination("mean", is_new).variance(fitted))
    if not is_new:
        return estimate, np.sort(rowwise(_moved_mean, response)(values["mean"], z_ends * stderr), axis=0)
    if response.dispersion_name and response.models_dispersion:
        values["dispersion"] = values["dispersion"] + response.dispersion_power * np.log(factor)
    elif name := response.dispersion_name:
        values[name] = values[name] * factor**response.dispersion_power
    return estimate, rowwise(_new_response, response)(z_ends, stderr, values, d)


def row_degrees(request: Request, name: str | None = None, axes: int = 1) -> Any:
    """The fit's degrees of freedom; or with few clusters, each row's in one predictor, along the first of `axes`."""
    if not request.fitted.leverage:
        return request.fitted.df
    combination = request.combination(name or next(iter(request.predictors)))
    return request.fitted.cluster_degrees(combination.coordinates, combination.effects).reshape(-1, *[1] * (axes - 1))


def small_sample_factor(fitted: Fitted, request: Request, level: float, for_response: bool) -> Any:
    """How much wider an interval is for few clusters, or for the bias and the error of an estimated dispersion."""
    model, response = fitted.solver.model, fitted.solver.model.response
    if fitted.df is not None and not for_response:
        return half_width(level, row_degrees(request)) / normal_quantile(level)
    if not (response.dispersion_name or response.is_quasi) or model.is_linear or "upper" in model.frame.columns:
        return 1.0
    if not for_response and (response.discrete or model.frame.mean.is_mixed):
        return 1.0
    rows = model.frame.nobs
    df: Any = max(rows - model.estimated_rank, 1)
    bias = 1.0 if fitted.solver.method.reml or response.is_quasi else df / rows
    if "dispersion" in request.predictors and not response.discrete:
        # Satterthwaite's degrees of freedom, since a row's dispersion may rest on few other rows.
        variance = request.combination("dispersion").variance(fitted)
        df = np.clip(bias * response.dispersion_power**2 / (2 * variance), 1, df)
    return half_width(level, df) / normal_quantile(level) / np.sqrt(bias)


def _moved(response: FamilyResponse, eta: Array, shift: Array) -> Array:
    """`eta + shift`, stopped short of zero where the link would fold back or leave the mean's range."""
    moved = eta + shift
    return jnp.where(moved * eta <= 0, 1e-100 * eta, moved) if response.restricts_predictor else moved


def _moved_mean(response: FamilyResponse, eta: Array, shift: Array) -> Array:
    return response.link.mean(_moved(response, eta, shift))


def _new_response(response: FamilyResponse, z_ends: Array, stderr: Array, p: Named, d: Named) -> Array:
    """Quantiles of the fitted distribution, moved outward for the error of the mean's predictor.

    One response measures its predictor with a variance of one over the information. The move adds the estimate's
    variance to that, which is exact for a normal response of known variance.
    """
    noise = response.information(p, d) ** -0.5
    shift = z_ends * stderr**2 / (jnp.sqrt(noise**2 + stderr**2) + noise)
    moved = {**p, "mean": _moved(response, p["mean"], -shift if response.link.name == "inverse" else shift)}
    ends = response.quantile(ndtr(z_ends), moved, d) / d.get("trials", 1.0)
    return jnp.where(jnp.isnan(sum(moved.values())), jnp.nan, ends)
