"""Symmetric families on the whole line."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit, ndtri

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.statistics import mean_and_sd, median_and_iqr
from jaxmle.numerics.elementary import HALF_LOG_2PI, log1p_ratio, log_ndtr, log_sigmoid
from jaxmle.numerics.incomplete import capped, log_beta_tails
from jaxmle.numerics.special import stirling_error


@dataclass(eq=False)
class Normal(Family):
    """Mean `mu` and standard deviation `sigma`."""

    mu: Real
    sigma: Positive

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0) -> Self:
        return cls(*mean_and_sd(x, weights))

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        return -0.5 * ((x - self.mu) / self.sigma) ** 2 - (jnp.log(self.sigma) + HALF_LOG_2PI)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.mu) / self.sigma
        return log_ndtr(z), log_ndtr(-z)

    def _quantile(self, p: Array) -> Array:
        return self.mu + self.sigma * ndtri(p)


@dataclass(eq=False)
class Logistic(Family):
    """The distribution function is the logistic function of (x - mu) / scale."""

    mu: Real
    scale: Positive

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0) -> Self:
        mean, sd = mean_and_sd(x, weights)
        return cls(mean, sd * (math.sqrt(3) / math.pi))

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
class StudentT(Family):
    """(x - mu) / sigma has Student's t distribution. Infinite `df` gives the normal."""

    mu: Real
    sigma: Positive
    df: Positive

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0) -> Self:
        median, iqr = median_and_iqr(x, weights)
        return cls(median, iqr / 1.45, 5.0)

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        df, square = capped(self.df), ((x - self.mu) / self.sigma) ** 2
        constant = stirling_error((df + 1) / 2) - stirling_error(df / 2) + 0.5 * (log1p_ratio(1 / df) - 1)
        body = square * log1p_ratio(square / df) * (0.5 + 0.5 / df)
        return constant - HALF_LOG_2PI - jnp.log(self.sigma) - body

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        df, z = capped(self.df), (x - self.mu) / self.sigma
        # The beta form has a kink at zero, where a series of the integrated density takes over.
        central = z**2 * (1 + 1 / df) < 1e-4
        near, far = jnp.where(central, z, 0.0), jnp.where(central, 1.0, z)
        first, second = near**2 * (1 + 1 / df), near**2 * (1 + 3 / df)
        area = (
            jnp.exp(StudentT(0.0, 1.0, df)._logpdf(jnp.zeros_like(df))) * near * (2 - first / 3 * (1 - 0.15 * second))
        )
        _, beyond = log_beta_tails(jnp.full_like(df, 0.5), df / 2, 2 * jnp.log(jnp.abs(far)) - jnp.log(df))
        small = beyond - math.log(2)
        large = jnp.log1p(-jnp.exp(small))
        below = jnp.where(central, jnp.log1p(area) - math.log(2), jnp.where(z < 0, small, large))
        above = jnp.where(central, jnp.log1p(-area) - math.log(2), jnp.where(z < 0, large, small))
        return below, above

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.mu + self.sigma * jax.random.t(key, jnp.minimum(self.df, 1e12), shape)
