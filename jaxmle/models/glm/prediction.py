"""Expected responses, their intervals, and simulated responses."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.formula.predictor import Predictor
from jaxmle.models.glm.reporting import Report
from jaxmle.models.glm.response import Named, Response
from jaxmle.models.linear import combine_errors
from jaxmle.models.requests import check_interval, check_simulation, generator, interval_table, side_column
from jaxmle.results.wald import normal_quantile
from jaxmle.running.compiled import compiled, double_precision


def predict(report: Report, data: Any, interval: str | None, level: float, scale: str, columns: Named) -> Any:
    check_interval(interval)
    if scale not in ("response", "link") or (scale, interval) == ("link", "prediction"):
        raise ValueError("scale must be 'response', or 'link' without a prediction interval.")
    frame, response = report.model.frame, report.model.response
    needed = ["mean"] + ["zero_inflation"] * (scale == "response") + ["dispersion"] * (interval == "prediction")
    predictors = frame.predictors if data is None else frame.at(data, only=tuple(needed))
    etas = _etas(report, predictors)
    with double_precision():
        estimate = etas["mean"] if scale == "link" else np.array(compiled(Response.mean, response)(etas))
        if interval is None:
            return estimate
        reach, span = normal_quantile(level) * np.array([[-1.0], [1.0]]), report.spans["mean"]
        stderr = combine_errors(predictors["mean"].fixed.matrix, report.cov[span, span])
        if interval == "prediction":
            read = {name: side_column(frame, name, values, data, len(estimate)) for name, values in columns.items()}
            given = {name: values for name, values in read.items() if values is not None}
            ends = np.array(compiled(_new_response, response)(reach, stderr, etas, _scalars(report), given))
        elif scale == "link":
            ends = etas["mean"] + reach * stderr
        elif response.inflates_zeros:
            ends = _inflated_mean(report, predictors, etas, estimate, reach)
        else:
            ends = np.sort(response.family.link.mean(_moved(response, etas["mean"], reach * stderr)), axis=0)
    return interval_table(frame, data, estimate, ends)


def simulate(report: Report, count: int, seed: Any) -> np.ndarray:
    frame, response = report.model.frame, report.model.response
    check_simulation(report.inner, count)
    etas, columns = _etas(report, frame.predictors), dict(frame.columns)
    if (weights := columns.pop("freq_weights", None)) is not None:
        if (weights % 1).any():
            raise ValueError("simulate draws a response for each repeat of a row, so freq_weights must be whole.")
        etas, columns = jax.tree.map(lambda column: np.repeat(column, weights.astype(int)), (etas, columns))
    with double_precision():
        key, sample = jax.random.key(generator(seed).integers(2**62)), compiled(Response.sample, response, int(count))
        return np.array(sample(key, etas, _scalars(report), columns))


def _etas(report: Report, predictors: Mapping[str, Predictor]) -> dict[str, np.ndarray]:
    return {
        name: p.fixed.matrix @ report.estimate[report.spans[name]] + (0.0 if p.offset is None else p.offset)
        for name, p in predictors.items()
    }


def _scalars(report: Report) -> Named:
    return {name: report.inner.params[name] for name in report.model.response.scalars}


def _moved(response: Response, eta: Any, shift: Any) -> Array:
    """`eta + shift`, stopped short of zero where the link would fold back or give a negative mean."""
    moved = jnp.asarray(eta + shift)
    return jnp.where(moved * eta <= 0, 1e-100 * eta, moved) if response.restricts_predictor else moved


def _inflated_mean(
    report: Report, predictors: Mapping[str, Predictor], etas: Named, estimate: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """The delta method on the logarithm of the mean, or on its log odds where it is a proportion."""
    link = report.model.response.family.link
    gradient = np.zeros((len(estimate), len(report.estimate)))
    slopes = {
        "mean": jax.jvp(link.log_mean, (jnp.asarray(etas["mean"]),), (jnp.ones(len(estimate)),))[1],
        "zero_inflation": -jax.nn.sigmoid(etas["zero_inflation"]),
    }
    for name, slope in slopes.items():
        gradient[:, report.spans[name]] = np.asarray(slope)[:, None] * predictors[name].fixed.matrix
    shift = reach * combine_errors(gradient, report.cov)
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
