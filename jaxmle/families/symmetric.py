"""Symmetric families on the whole line."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, ndtri

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.form import Predicted
from jaxmle.families.links import Identity, Inverse, Link, Log
from jaxmle.families.statistics import (
    average,
    mean_and_sd,
    median_and_iqr,
    positive_or,
    spread,
)
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import (
    HALF_LOG_2PI,
    both_tails,
    log1p_ratio,
    log_ndtr,
    log_sigmoid,
)
from jaxmle.numerics.incomplete import (
    capped,
    log_beta_tails,
)
from jaxmle.numerics.special import stirling_error


class _NormalLike(Family):
    """In a regression, the predictor gives `mu`, and `sigma` is the dispersion."""

    links = Identity(), Log(), Inverse()
    dispersion_power = 1.0
    takes_var_weights = True

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        """The other links need values of one sign, away from zero."""
        if link == Identity():
            return y
        typical = positive_or(average(abs(y), weights), 1.0)[..., None]
        sign = np.where((link == Inverse()) & (average(y, weights)[..., None] < 0), -1.0, 1.0)
        return link.apply(sign * np.maximum(sign * y, 0.1 * typical))


@dataclass(eq=False)
class Normal(_NormalLike):
    """The normal distribution with mean `mu` and standard deviation `sigma`."""

    mu: Real
    sigma: Positive

    names = "gaussian", "normal"
    extra = ("sigma",)
    is_normal = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean, sd = mean_and_sd(x, weights, given.get("mu"))
        return cls(mean, given.get("sigma", sd))

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        return -0.5 * ((x - self.mu) / self.sigma) ** 2 - (jnp.log(self.sigma) + HALF_LOG_2PI)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.mu) / self.sigma
        return both_tails(z > 0, log_ndtr(jnp.where(z > 0, -z, z)))

    def _quantile(self, p: Array) -> Array:
        return self.mu + self.sigma * ndtri(p)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return row.extra[0] ** 2

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (spread(y - mean, weights),)


@dataclass(eq=False)
class Logistic(Family):
    """The logistic distribution, with mean `mu` and distribution function 1 / (1 + exp(-z)).

    Here z is (x - `mu`) / `scale`.
    """

    mu: Real
    scale: Positive

    names = ("logistic",)

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean, sd = mean_and_sd(x, weights, given.get("mu"))
        return cls(mean, given.get("scale", sd * (math.sqrt(3) / math.pi)))

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        below, above = self._log_tails(x)
        return below + above - jnp.log(self.scale)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.mu) / self.scale
        return log_sigmoid(z), log_sigmoid(-z)

    def _quantile(self, p: Array) -> Array:
        return self.mu + self.scale * logit(p)


@dataclass(eq=False)
class StudentT(_NormalLike):
    """The distribution of `mu` plus `sigma` times Student's t on `df` degrees of freedom.

    An infinite `df` gives the normal distribution.
    """

    mu: Real
    sigma: Positive
    df: Positive

    names = ("student_t",)
    holds = Normal.names
    extra = "sigma", "df"
    vanishing = ("df",)

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        median, iqr = median_and_iqr(x, weights)
        mu = given.get("mu", median)
        return cls(mu, given.get("sigma", jnp.hypot(iqr / 1.45, median - mu)), given.get("df", 5.0))

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        df, square = capped(self.df), ((x - self.mu) / self.sigma) ** 2
        return _log_peak(df) - jnp.log(self.sigma) - square * log1p_ratio(square / df) * (0.5 + 0.5 / df)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        df, z = capped(self.df), (x - self.mu) / self.sigma
        # The beta form has a kink at zero. Near it, a series gives the area from -z to z.
        central = z**2 * (1 + 1 / df) < 1e-4
        near, far = jnp.where(central, z, 0.0), jnp.where(central, 1.0, z)
        series = 2 - near**2 * (1 + 1 / df) / 3 * (1 - 0.15 * near**2 * (1 + 3 / df))
        within = jnp.exp(_log_peak(df)) * near * series
        _, beyond = log_beta_tails(jnp.asarray(0.5, df.dtype), df / 2, 2 * jnp.log(jnp.abs(far)) - jnp.log(df))
        return both_tails(~central & (z > 0), jnp.where(central, jnp.log1p(within), beyond) - math.log(2))

    def _sample(self, draw: Variates) -> Array:
        return self.mu + self.sigma * draw.t(self.df.clip(max=1e12))

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        sigma, df = row.extra
        return sigma**2 / jnp.maximum(1 - 2 / df, 0)

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """The normal's, times (df + 1) / (df + 3) (Lange, Little and Taylor 1989)."""
        sigma, df = row.extra
        return (row.slope(cls.mean_at) / sigma) ** 2 * (1 - 2 / (df + 3))

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        """From the median residual, which outliers leave alone. At 5 degrees of freedom it is 0.73 `sigma`."""
        sigma = positive_or(np.median(abs(y - mean), -1) / 0.73, spread(y - mean, weights))
        return sigma, np.full_like(sigma, 5.0)


def _log_peak(df: Array) -> Array:
    """The log of the standard t density at zero."""
    return stirling_error((df + 1) / 2) - stirling_error(df / 2) + 0.5 * (log1p_ratio(1 / df) - 1) - HALF_LOG_2PI
