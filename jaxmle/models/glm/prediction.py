"""Expected responses, their intervals, and simulated responses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxmle.formula.predictor import Predictor
from jaxmle.inference.bootstrap import generator
from jaxmle.models.glm.reporting import Report
from jaxmle.models.glm.response import Named, Response
from jaxmle.models.linear import combine_errors
from jaxmle.models.requests import check_interval, check_simulation, interval_table, side_column
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision


def predict(
    report: Report, data: Any, random: bool, interval: str | None, level: float, scale: str, columns: Named
) -> Any:
    check_interval(interval)
    if scale not in ("response", "link") or (scale, interval) == ("link", "prediction"):
        raise ValueError("scale must be 'response', or 'link' without a prediction interval.")
    frame, response = report.model.frame, report.model.response
    needed = ["mean"] + ["zero_inflation"] * (scale == "response") + ["dispersion"] * (interval == "prediction")
    predictors = frame.predictors if data is None else frame.at(data, random, only=tuple(needed))
    predictors = predictors if random else _without_groups(predictors)
    etas = linear_predictors(report, predictors)
    with double_precision():
        estimate = etas["mean"] if scale == "link" else np.array(compiled(Response.mean, response)(etas))
        if interval is None:
            return estimate
        reach = normal_quantile(level) * np.array([[-1.0], [1.0]])
        stderr = report.mean_error(predictors["mean"], data, interval == "prediction")
        factor = _small_sample_factor(report, predictors, level, interval == "prediction")
        if interval == "prediction":
            read = {name: side_column(frame, name, values, data, len(estimate)) for name, values in columns.items()}
            given = {name: values for name, values in read.items() if values is not None}
            widened = _widened(response, etas, _scalars(report), factor)
            ends = np.array(compiled(_new_response, response)(reach, factor * stderr, *widened, given))
        elif scale == "link":
            ends = etas["mean"] + reach * factor * stderr
        elif response.inflates_zeros:
            ends = _inflated_mean(report, predictors, etas, estimate, stderr, reach * factor)
        else:
            ends = np.sort(compiled(_moved_mean, response)(etas["mean"], reach * factor * stderr), axis=0)
    return interval_table(frame, data, estimate, ends)


def simulate(report: Report, count: int, seed: Any) -> np.ndarray:
    frame, response = report.model.frame, report.model.response
    check_simulation(report.inner, count)
    etas, columns, rng = (
        linear_predictors(report, _without_groups(frame.predictors)),
        dict(frame.columns),
        generator(seed),
    )
    etas["mean"] = etas["mean"] + report.random_draws(count, rng)
    if (weights := columns.pop("freq_weights", None)) is not None:
        if (weights % 1).any():
            raise ValueError("simulate draws a response for each repeat of a row, so freq_weights must be whole.")
        etas, columns = jax.tree.map(lambda column: np.repeat(column, weights.astype(int), -1), (etas, columns))
    with double_precision():
        return np.array(compiled(_sample, response, int(count))(rng.integers(2**62), etas, _scalars(report), columns))


def _sample(response: Response, count: int, seed: Array, *point: Named) -> Array:
    return response.sample(count, jax.random.key(seed), *point)


def quantile_residuals(report: Report) -> np.ndarray:
    """The normal quantile of each response's place in its distribution, spread evenly over any step there."""
    frame, response = report.model.frame, report.model.response
    y, etas = np.asarray(frame.response), linear_predictors(report, frame.predictors)
    tails, point = compiled(_log_tails, response), (etas, _scalars(report), dict(frame.columns))
    extra = special.expit(etas.get("zero_inflation", -np.inf))
    with double_precision():
        before, after = (np.exp(tails(at, *point)) for at in (y - response.family.discrete, y))
    share = np.random.default_rng(0).random(len(y))
    below, above = (1 - extra) * (share * after + (1 - share) * before)
    below, above = below + extra * np.where(y == 0, share, 1), above + extra * np.where(y == 0, 1 - share, 0)
    return np.where(below < above, 1, -1) * special.ndtri(np.maximum(np.minimum(below, above), np.finfo(float).tiny))


def _log_tails(response: Response, y: Array, *point: Named) -> tuple[Array, Array]:
    return response._plain(*point).log_tails(y)


def _without_groups(predictors: Mapping[str, Predictor]) -> dict[str, Predictor]:
    return {name: replace(predictor, random=()) for name, predictor in predictors.items()}


def linear_predictors(report: Report, predictors: Mapping[str, Predictor]) -> dict[str, np.ndarray]:
    return {
        name: p.fixed.matrix @ report.estimate[report.spans[name]]
        + report.random_part(p)
        + (0.0 if p.offset is None else p.offset)
        for name, p in predictors.items()
    }


def _scalars(report: Report) -> Named:
    return {name: report.inner.params[name] for name in report.model.response.scalars}


def _moved(response: Response, eta: Any, shift: Any) -> Array:
    """`eta + shift`, stopped short of zero where the link would fold back or give a negative mean."""
    moved = jnp.asarray(eta + shift)
    return jnp.where(moved * eta <= 0, 1e-100 * eta, moved) if response.restricts_predictor else moved


def _moved_mean(response: Response, eta: Array, shift: Array) -> Array:
    return response.family.link.mean(_moved(response, eta, shift))


def _log_mean_slope(response: Response, eta: Array) -> Array:
    return jax.jvp(response.family.link.log_mean, (eta,), (jnp.ones_like(eta),))[1]


def _small_sample_factor(report: Report, predictors: Mapping[str, Predictor], level: float, for_response: bool) -> Any:
    """How much wider an interval is for the bias and the error of an estimated dispersion. Exact for least squares."""
    frame, response = report.model.frame, report.model.response
    family = response.family
    if not family.extra or (not for_response and (family.discrete or frame.mean.random)):
        return 1.0
    rows = frame.columns["freq_weights"].sum() if "freq_weights" in frame.columns else frame.nrows
    df = max(rows - frame.mean.fixed.rank, 1)
    bias = 1.0 if report.inner._layout.count(integrated=True) else df / rows
    if "dispersion" in predictors and not family.discrete:  # Satterthwaite's, since a row's may rest on few others.
        span = report.spans["dispersion"]
        error = combine_errors(predictors["dispersion"].fixed.matrix, report.cov[span, span]) / _power(response)
        df = np.clip(bias / (2 * error**2), 1, df)
    return special.stdtrit(df, (1 + level) / 2) / normal_quantile(level) / np.sqrt(bias)


def _power(response: Response) -> int:
    """The family's dispersion parameter goes as this power of the standard deviation that it causes."""
    return 1 if response.family.extra[0] == "sigma" else -2


def _widened(response: Response, etas: Named, scalars: Named, factor: Any) -> tuple[Named, Named]:
    if response.models_dispersion:
        return {**etas, "dispersion": etas["dispersion"] + _power(response) * np.log(factor)}, scalars
    return etas, {**scalars, **{name: scalars[name] * factor ** _power(response) for name in response.scalars[:1]}}


def _inflated_mean(
    report: Report,
    predictors: Mapping[str, Predictor],
    etas: Named,
    estimate: np.ndarray,
    stderr: np.ndarray,
    reach: np.ndarray,
) -> np.ndarray:
    """The delta method on the logarithm of the mean, or on its log odds where it is a proportion."""
    gradient = np.zeros((len(estimate), len(report.estimate)))
    slopes = {
        "mean": np.asarray(compiled(_log_mean_slope, report.model.response)(etas["mean"])),
        "zero_inflation": -special.expit(etas["zero_inflation"]),
    }
    for name, slope in slopes.items():
        gradient[:, report.spans[name]] = slope[:, None] * predictors[name].fixed.matrix
    of_groups = stderr**2 - Report.mean_error(report, predictors["mean"], None, False) ** 2
    shift = reach * np.sqrt(np.maximum(combine_errors(gradient, report.cov) ** 2 + slopes["mean"] ** 2 * of_groups, 0))
    if report.model.response.family.name not in ("binomial", "beta"):
        return estimate * np.exp(shift)
    return estimate / (estimate + (1 - estimate) * np.exp(-shift / (1 - estimate)))


def _new_response(
    response: Response, reach: Array, stderr: Array, etas: Named, scalars: Named, columns: Named
) -> Array:
    """Quantiles of the fitted distribution, moved outward for the error of the mean's predictor.

    One response measures its predictor with a variance of one over the information. The move adds the estimate's
    variance to that, which is exact for a normal response of known variance.
    """
    noise = response.information(etas, scalars, columns) ** -0.5
    shift = reach * stderr**2 / (jnp.hypot(noise, stderr) + noise)
    shift = -shift if response.family.link.name == "inverse" else shift
    moved = {**etas, "mean": _moved(response, etas["mean"], shift)}
    ends = response.quantile(jax.scipy.special.ndtr(reach), moved, scalars, columns) / columns.get("trials", 1.0)
    return jnp.where(jnp.isnan(sum(moved.values())), jnp.nan, ends)
