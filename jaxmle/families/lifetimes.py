"""Families of lifetimes, which in a regression are accelerated failure time models."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.extremes import Gumbel
from jaxmle.families.form import Predicted
from jaxmle.families.links import Log
from jaxmle.families.positive import power_law_limit
from jaxmle.families.statistics import (
    average,
    positive_or,
    spread,
)
from jaxmle.families.support import NONNEGATIVE, POSITIVE
from jaxmle.families.symmetric import Logistic, Normal
from jaxmle.numerics.elementary import (
    exp_remainder,
    log1mexp,
    log_cloglog,
)
from jaxmle.numerics.special import lgamma


class _Lifetime(Family):
    """log(y) = predictor + s W, for an error W of a standard distribution (Kalbfleisch and Prentice 2002, chapter 2).

    The predictor is thus the logarithm of the scale, as in R's survreg, and s is 1 / `shape` or `sigma`.

    Attributes:
        error_variance: The variance of W. The default is that of a Gumbel error.
        error_information: Fisher's information about the location of W.
    """

    links = (Log(),)
    is_log_linear = True
    dispersion_power = -1.0
    error_variance: ClassVar[float] = math.pi**2 / 6
    error_information: ClassVar[float] = 1.0

    @classmethod
    def _moment(cls, order: int, *extra: Array) -> Any:
        """The expectation of y ** order at a predictor of zero."""
        raise NotImplementedError

    @classmethod
    def at(cls, row: Predicted) -> Self:
        return cls(*(*row.extra, row.mean))

    @classmethod
    def mean_at(cls, row: Predicted) -> Array:
        return row.mean * cls._moment(1, *row.extra)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return jnp.exp(2 * row.eta) * (cls._moment(2, *row.extra) - cls._moment(1, *row.extra) ** 2)

    @classmethod
    def variance_of_log_at(cls, row: Predicted) -> Array:
        return cls.error_variance * cls._squared_error_scale(row)

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        return cls.error_information / cls._squared_error_scale(row)

    @classmethod
    def _squared_error_scale(cls, row: Predicted) -> Array:
        """s², which is NaN in a row that has no predictor."""
        return (row.extra[0] if row.extra else 1.0) ** (2 * cls.dispersion_power) + 0 * row.eta


@dataclass(eq=False)
class Exponential(_Lifetime):
    """The exponential distribution with mean `scale`, which is the reciprocal of its rate."""

    scale: Positive

    names = ("exponential",)
    support = NONNEGATIVE

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        return cls(given.get("scale", positive_or(average(x, weights), 1.0)))

    def _centre(self) -> Array:
        return self.scale

    def _logpdf(self, x: Array) -> Array:
        return -x / self.scale - jnp.log(self.scale)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log1mexp(-x / self.scale), -x / self.scale

    def _quantile(self, p: Array) -> Array:
        return -self.scale * jnp.log1p(-p)

    @classmethod
    def _moment(cls, order: int, *extra: Array) -> Any:
        return math.factorial(order)


@dataclass(eq=False)
class Weibull(_Lifetime):
    """Weibull's distribution of lifetimes, with shape `shape` and scale `scale`.

    Its survival function is `exp(-(x / scale) ** shape)`, so the hazard rises with age if the shape is above 1.
    """

    shape: Positive
    scale: Positive

    names = ("weibull",)
    holds = Exponential.names
    support = POSITIVE
    extra = ("shape",)

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        """-log(x) is Gumbel, with location -log(`scale`) and scale 1 / `shape`."""
        known = {"scale": 1 / given["shape"]} if "shape" in given else {}
        known |= {"mu": -jnp.log(given["scale"])} if "scale" in given else {}
        gumbel = Gumbel.start(-jnp.log(x), weights, **known)
        return cls(1 / gumbel.scale, jnp.exp(-gumbel.mu))

    def _centre(self) -> Array:
        return self.scale

    def _logpdf(self, x: Array) -> Array:
        return (jnp.log(self.shape) - 1) - jnp.log(x) - exp_remainder(self._log_cumulative_hazard(x))

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        return power_law_limit(x == 0, self.shape, -jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_cloglog(self._log_cumulative_hazard(x)), -jnp.exp(self._log_cumulative_hazard(x))

    def _quantile(self, p: Array) -> Array:
        return self.scale * (-jnp.log1p(-p)) ** (1 / self.shape)

    def _log_cumulative_hazard(self, x: Array) -> Array:
        return self.shape * (jnp.log(x) - jnp.log(self.scale))

    @classmethod
    def _moment(cls, order: int, *extra: Array) -> Any:
        return jnp.exp(lgamma(1 + order / extra[0]))

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (1 / spread(np.log(y / mean), weights),)


@dataclass(eq=False)
class LogNormal(_Lifetime):
    """The distribution of a value whose logarithm is normal, with mean `mu` and standard deviation `sigma`."""

    mu: Real
    sigma: Positive

    names = ("lognormal",)
    support = POSITIVE
    extra = ("sigma",)
    dispersion_power = 1.0
    error_variance = 1.0

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        return cls(**vars(Normal.start(jnp.log(x), weights, **given)))

    def _centre(self) -> Array:
        return jnp.ones_like(self.mu)

    def _logpdf(self, x: Array) -> Array:
        return Normal(self.mu, self.sigma)._logpdf(jnp.log(x)) - jnp.log(x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return Normal(self.mu, self.sigma)._log_tails(jnp.log(x))

    def _quantile(self, p: Array) -> Array:
        return jnp.exp(Normal(self.mu, self.sigma)._quantile(p))

    @classmethod
    def at(cls, row: Predicted) -> Self:
        return cls(row.eta, *row.extra)

    @classmethod
    def _moment(cls, order: int, *extra: Array) -> Any:
        return jnp.exp((order * extra[0]) ** 2 / 2)

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (spread(np.log(y / mean), weights),)


@dataclass(eq=False)
class LogLogistic(_Lifetime):
    """The log-logistic distribution of lifetimes, with shape `shape` and median `scale`.

    Its survival function is `1 / (1 + (x / scale) ** shape)`.
    """

    shape: Positive
    scale: Positive

    names = ("loglogistic",)
    support = POSITIVE
    extra = ("shape",)
    error_variance = math.pi**2 / 3
    error_information = 1 / 3

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        logistic = Logistic.start(jnp.log(x), weights, **({"mu": jnp.log(given["scale"])} if "scale" in given else {}))
        return cls(given.get("shape", 1 / logistic.scale), jnp.exp(logistic.mu))

    def _centre(self) -> Array:
        return self.scale

    def _logpdf(self, x: Array) -> Array:
        return self._of_logarithm()._logpdf(jnp.log(x)) - jnp.log(x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self._of_logarithm()._log_tails(jnp.log(x))

    def _quantile(self, p: Array) -> Array:
        return jnp.exp(self._of_logarithm()._quantile(p))

    def _of_logarithm(self) -> Logistic:
        return Logistic(jnp.log(self.scale), 1 / self.shape)

    @classmethod
    def _moment(cls, order: int, *extra: Array) -> Any:
        return jnp.where(extra[0] > order, 1 / jnp.sinc(order / extra[0]), jnp.inf)

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (cls.error_variance**0.5 / spread(np.log(y / mean), weights),)
