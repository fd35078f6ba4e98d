"""Expected responses, their intervals, and simulated responses."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmle.formula.predictor import Predictor
from jaxmle.models.glm.reporting import Report
from jaxmle.models.glm.response import Named, Response
from jaxmle.models.linear import combine_errors
from jaxmle.results.wald import normal_quantile
from jaxmle.running.compiled import compiled, double_precision

DRAWS = 20_000  # behind each prediction interval
_ROWS_AT_ONCE = 32


def predict(report: Report, data: Any, interval: str | None, level: float, scale: str, columns: Named) -> Any:
    if interval not in (None, "confidence", "prediction"):
        raise ValueError(f"interval must be None, 'confidence' or 'prediction', not {interval!r}.")
    if scale not in ("response", "link") or (scale, interval) == ("link", "prediction"):
        raise ValueError("scale must be 'response', or 'link' without a prediction interval.")
    frame, response = report.model.frame, report.model.response
    needed = ["mean"] + ["zero_inflation"] * (scale == "response") + ["dispersion"] * (interval == "prediction")
    predictors = frame.predictors if data is None else frame.at(data, only=tuple(needed))
    etas = _etas(report, predictors, report.estimate)
    with double_precision():
        estimate = etas["mean"] if scale == "link" else np.array(compiled(Response.mean, response)(etas))
        if interval is None:
            return estimate
        reach = normal_quantile(level) * np.array([[-1.0], [1.0]])
        if interval == "prediction":
            ends = _new_response(report, predictors, level, _columns(frame.columns, columns, data, len(estimate)))
        elif response.inflates_zeros and scale == "response":
            ends = _inflated_mean(report, predictors, etas, estimate, reach)
        else:
            span = report.spans["mean"]
            ends = etas["mean"] + reach * combine_errors(predictors["mean"].fixed.matrix, report.cov[span, span])
            ends = ends if scale == "link" else _through_link(response, ends, etas["mean"])
    index = data.index if isinstance(data, pd.DataFrame) else None
    if data is None and frame.index is not None:
        index = frame.index[frame.kept]
    return pd.DataFrame({"estimate": estimate, "lower": ends[0], "upper": ends[1]}, index)


def simulate(report: Report, count: int, seed: Any) -> np.ndarray:
    frame, response = report.model.frame, report.model.response
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"The number of simulations must be a positive whole number, not {count!r}.")
    if not report.inner.converged:
        raise ValueError(f"A fit with no maximum ({report.inner.status}) cannot simulate.")
    rows = _etas(report, frame.predictors, report.estimate), dict(frame.columns)
    if (weights := rows[1].pop("freq_weights", None)) is not None:
        if (weights % 1).any():
            raise ValueError("simulate draws a response for each repeat of a row, so freq_weights must be whole.")
        rows = jax.tree.map(lambda column: np.repeat(column, weights.astype(int)), rows)
    scalars, shape = {name: report.inner.params[name] for name in response.scalars}, (count, len(rows[0]["mean"]))
    with double_precision():
        return np.array(compiled(_sample, response, shape)(random_key(seed), rows[0], scalars, rows[1]))


def random_key(seed: Any) -> Array:
    return seed if isinstance(seed, jax.Array) else jax.random.key(np.random.default_rng(seed).integers(2**62))


def _sample(response: Response, shape: tuple[int, ...], key: Array, *arguments: Named) -> Array:
    return response.sample(key, shape, *arguments)


def _etas(
    report: Report, predictors: Mapping[str, Predictor], vector: np.ndarray, rows: slice = slice(None)
) -> dict[str, np.ndarray]:
    """The linear predictors at one vector of parameters, or at several, with the rows last."""
    return {
        name: vector[..., report.spans[name]] @ p.fixed.matrix[rows].T + (0.0 if p.offset is None else p.offset[rows])
        for name, p in predictors.items()
    }


def _through_link(response: Response, ends: np.ndarray, eta: np.ndarray) -> np.ndarray:
    family = response.family
    is_positive = family.name not in ("gaussian", "student_t")
    if family.link.name in ("inverse", "sqrt") or (family.link.name == "identity" and is_positive):
        ends = np.where(
            ends * eta < 0, np.copysign(0.0, eta), ends
        )  # Past zero, these links fold back or turn negative.
    return np.sort(family.link.mean(jnp.asarray(ends)), axis=0)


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


def _columns(fitted: Named, given: Named, data: Any, nrows: int) -> dict[str, np.ndarray]:
    columns = {}
    for name, values in given.items():
        if name not in fitted and values is None:
            continue
        if values is None and data is not None:
            raise ValueError(f"A prediction interval depends on the new rows' {name}. Pass {name}= to predict.")
        values = np.asarray(fitted[name] if values is None else values, np.float64)
        if values.shape not in ((), (nrows,)) or (values <= 0).any():
            raise ValueError(f"{name} must be a positive number, or one for each of the {nrows} rows.")
        columns[name] = np.broadcast_to(values, nrows)
    return columns


def _new_response(report: Report, predictors: Mapping[str, Predictor], level: float, columns: Named) -> np.ndarray:
    """Quantiles of responses drawn with parameters from their own sampling distribution.

    Every row uses the same random numbers, so its interval does not depend on the other rows, and bands are smooth.
    """
    response, nrows = report.model.response, len(predictors["mean"].fixed.matrix)
    ends = np.full((2, nrows), np.nan)
    if not report.inner.converged:
        return ends
    spread = np.sqrt(np.diag(report.cov))
    unit = np.where(spread > 0, spread, 1.0)
    noise = np.random.default_rng(0).multivariate_normal(0 * unit, report.cov / unit / unit[:, None], DRAWS) * unit
    scalars = {}
    for name in response.scalars:
        value = report.inner.params[name]
        scalars[name] = value * np.exp(noise[:, report.spans[name].start] / (value or 1.0))
    draw, vectors = compiled(_draw_rows, response), report.estimate + noise
    for first in range(0, nrows, _ROWS_AT_ONCE):
        rows = np.minimum(np.arange(first, first + _ROWS_AT_ONCE), nrows - 1)
        own = {name: values[rows] for name, values in columns.items()}
        etas = _etas(report, predictors, vectors, rows)
        draws = np.asarray(draw(etas, scalars, own)) / np.reshape(own.get("trials", 1.0), (-1, 1))
        quantiles = np.nanquantile(
            np.where(np.isnan(draws).all(1, keepdims=True), 0, draws),
            [(1 - level) / 2, (1 + level) / 2],
            axis=1,
            method="inverted_cdf",
        )
        ends[:, rows] = np.where(np.isnan(sum(eta[0] for eta in etas.values())), np.nan, quantiles)
    return ends


def _draw_rows(response: Response, etas: Named, scalars: Named, columns: Named) -> Array:
    one_row = lambda etas, columns: response.sample(jax.random.key(0), (DRAWS,), etas, scalars, columns)
    return jax.vmap(one_row, (1, 0))(etas, columns)
