"""Each row's survival curve and quantiles: given its groups' effects, or over all new groups together."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.families.censoring import read_numbers
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.expected import (
    AVERAGE,
    group_variances,
    over_groups,
    read_random,
    require_known_sides,
    row_degrees,
    row_index,
    side_columns,
)
from jaxmle.models.predictions.rows import Request
from jaxmle.numerics.arrays import Array
from jaxmle.regression.response import FamilyResponse, Named
from jaxmle.results.wald import half_width, wald_ends
from jaxmle.tracing.rowwise import rowwise

# Up to this share of new groups may lie outside a link's range. They count as typical ones.
_MOST_LOST = 1e-3


def survival(fitted: Fitted, times: Any, data: Any, random: Any, level: float, sides: Named) -> pd.DataFrame:
    """A table of the chance that each row's response exceeds each time, with errors by the delta method.

    The intervals are symmetric in the logarithm of the cumulative hazard. `sides` holds any trials or weights.
    """
    times, rows = read_times(times), _Rows(fitted, "survival", data, random, sides)
    log_hazard, stderr = rows.delta(lambda p: rows.log_hazard(times[:, None], p))
    with np.errstate(all="ignore"):
        stderr = np.where(np.isinf(log_hazard), 0.0, stderr)
        margin = half_width(level, row_degrees(rows.request, axes=2)) * stderr
        ends = np.exp(-np.exp(log_hazard[..., None] + margin[..., None] * [1, -1]))
        stderr = np.where(stderr == 0, 0.0, stderr * np.exp(log_hazard - np.exp(log_hazard)))
        return rows.table(pd.Index(times, name="time"), np.exp(-np.exp(log_hazard)), stderr, ends)


def quantiles(fitted: Fitted, chances: Any, data: Any, random: Any, level: float, sides: Named) -> pd.DataFrame:
    """A table of the quantiles of each row's response, with errors by the delta method.

    A count's quantile moves in steps, so it has no standard error. It gets Woodruff's interval, which maps an interval
    for the distribution function back through the quantile function.
    """
    chances, rows = read_chances(chances), _Rows(fitted, "quantile", data, random, sides)
    index, support = pd.Index(chances, name="p"), rows.response.family.support
    estimate = rows.quantile(chances[:, None], rows.values)
    if rows.response.discrete:
        stderr = np.nan_to_num(rows.delta(lambda p: rows.log_hazard(estimate, p))[1].T)
        factors = np.exp(half_width(level, row_degrees(rows.request)) * np.array([-stderr, stderr]))
        ends = rows.quantile(-np.expm1(np.log1p(-chances[:, None]) * factors).clip(1e-15 - 1), rows.values)
        return rows.table(index, estimate.T, np.nan * estimate.T, ends.T)
    if rows.variances:  # The error of the distribution function at the quantile, over its slope.
        stderr = rows.delta(lambda p: rows.average(_tails, estimate, p)[..., 0])[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            stderr = np.where(support.lower == estimate.T, 0, stderr / rows.average(_density, estimate, rows.values).T)
    else:
        stderr = rows.delta(lambda p: rows.quantile(chances[:, None], p))[1]
    columns = np.array(np.broadcast_arrays(estimate.T, stderr, support.lower, support.upper))
    return rows.table(index, estimate.T, stderr, wald_ends(columns, level, row_degrees(rows.request, axes=2)))


def read_times(times: Any) -> np.ndarray:
    """The argument `time` as a vector."""
    if np.isnan(times := read_numbers("time", times).ravel()).any():
        raise ValueError(f"time must be numbers, but is {times.tolist()}.")
    return times


def read_chances(chances: Any) -> np.ndarray:
    """The argument `p` as a vector."""
    chances = read_numbers("p", chances).ravel()
    if not ((chances > 0) & (chances < 1)).all():
        raise ValueError(f"p must lie strictly between 0 and 1, as 0.5 does, but is {chances.tolist()}.")
    return chances


class _Rows:
    """The fitted distributions of some rows' responses, which `what` names in any refusal.

    Arrays have the rows last. An argument `p` maps names to the predictors and scalar parameters, as `values` does at
    the estimates. Under `random="average"` it also has the `variances` that new groups add.
    """

    def __init__(self, fitted: Fitted, what: str, data: Any, random: Any, sides: Named) -> None:
        model, random = fitted.solver.model, read_random(random)
        if not isinstance(model.response, FamilyResponse) or model.is_linear or model.response.is_quasi:
            raise ValueError(f"{what} needs the distribution of a numeric response, from glm or glmm.")
        require_known_sides(model, sides)
        self.response, self._index = model.response, row_index(model.frame, data)
        self.request = request = Request.of(fitted, data, random is True, None, random == AVERAGE)
        self._settings = side_columns(model.frame, sides, data, request.count)
        self.variances = group_variances(request) if random == AVERAGE else {}
        self.values = request.values() | {name: variance.value for name, variance in self.variances.items()}

    def average(self, function: Callable[..., Array], y: np.ndarray, p: Named) -> np.ndarray:
        """The mean of `function(response, y, predictors, settings)` over new groups."""
        by_row = rowwise(function, self.response)
        if not self.response.restricts_predictor:
            return over_groups(lambda predictors: by_row(y, predictors, self._settings), p)

        # Normal effects put a few groups past the link's range, and those have no distribution.
        is_past = lambda predictors: predictors["mean"] * p["mean"] <= 0
        if ((lost := over_groups(is_past, p)) > _MOST_LOST).any():
            raise ValueError(
                f"{np.nanmax(lost):.1%} of new groups fall outside the range of the {self.response.link.name} link, "
                "so random='average' has no meaning. Use another link, or random=False."
            )
        inside = lambda predictors: {**predictors, "mean": np.where(is_past(predictors), p["mean"], predictors["mean"])}
        return over_groups(lambda predictors: by_row(y, inside(predictors), self._settings), p)

    def log_hazard(self, y: np.ndarray, p: Named) -> np.ndarray:
        """The logarithm of the cumulative hazard."""
        if not self.variances:
            return rowwise(_log_hazard, self.response)(y, p, self._settings)
        below, above = np.moveaxis(self.average(_tails, y, p), -1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(-np.where(below < above, np.log1p(-below), np.log(above)))

    def quantile(self, chances: np.ndarray, p: Named) -> np.ndarray:
        """The quantiles, in shape (chances, rows). Those of a mixture over new groups are found by bisection."""
        if not self.variances:
            return rowwise(FamilyResponse.quantile, self.response)(chances, p, self._settings)
        # Floats are ordered as their bits are, so halving those needs no bracket.
        as_float = lambda bits: np.sign(bits) * abs(bits).view(np.float64)
        high = np.full((*chances.shape[:-1], self.request.count), np.inf).view(np.int64)
        low, target = -high, np.log(-np.log1p(-chances))
        for _ in range(64):
            middle = (low & high) + ((low ^ high) >> 1)
            is_reached = (hazard := self.log_hazard(as_float(middle), p)) >= target
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        # JAX takes a subnormal number for zero.
        return np.where(np.isnan(hazard), np.nan, as_float(high) * (abs(as_float(high)) > np.finfo(float).tiny) + 0.0)

    def delta(self, function: Callable[[Named], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """A function of `p` and its standard errors, with the rows first."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.request.delta(lambda p: function(p).T, self.variances)

    def table(self, points: pd.Index, estimate: np.ndarray, stderr: np.ndarray, ends: np.ndarray) -> pd.DataFrame:
        """A table indexed by row and point, from arrays in shape (rows, points). `ends` has a last axis of 2."""
        rows = range(self.request.count) if self._index is None else self._index.to_flat_index()
        columns = {"estimate": estimate, "stderr": stderr, "lower": ends[..., 0], "upper": ends[..., 1]}
        index = pd.MultiIndex.from_product([rows, points], names=["row", points.name])
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, index)


def _log_hazard(response: FamilyResponse, y: Array, p: Named, d: Named) -> Array:
    return jnp.log(-response.log_tails(y, p, d)[1])


def _tails(response: FamilyResponse, y: Array, p: Named, d: Named) -> Array:
    return jnp.exp(jnp.stack(response.log_tails(y, p, d)))


def _density(response: FamilyResponse, y: Array, p: Named, d: Named) -> Array:
    return jnp.exp(response.logpdf(p, {**d, "y": y}))
