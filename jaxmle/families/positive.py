"""Families of positive values and of proportions."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.extremes import Gumbel
from jaxmle.families.statistics import average, beta_precision, gamma_shape, positive_or
from jaxmle.families.support import NONNEGATIVE, POSITIVE, PROPORTIONS
from jaxmle.families.symmetric import Logistic, Normal
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import exp_remainder, log1mexp, log_cloglog
from jaxmle.numerics.incomplete import log_beta_kernel, log_beta_tails, log_gamma_kernel, log_gamma_tails


@dataclass(eq=False)
class LogNormal(Family):
    """log(x) is normal with mean `mu` and standard deviation `sigma`."""

    mu: Real
    sigma: Positive
    support = POSITIVE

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


@dataclass(eq=False)
class Exponential(Family):
    """Mean `scale`, the reciprocal of the rate."""

    scale: Positive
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


@dataclass(eq=False)
class Gamma(Family):
    """Mean `shape * scale` and variance `shape * scale**2`."""

    shape: Positive
    scale: Positive
    support = POSITIVE

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = average(x, weights)
        shape = given.get(
            "shape", mean / given["scale"] if "scale" in given else gamma_shape(jnp.log(x / mean), weights)
        )
        return cls(shape, given.get("scale", mean / shape))

    def _centre(self) -> Array:
        return self.scale * (1 + self.shape)

    def _logpdf(self, x: Array) -> Array:
        return log_gamma_kernel(self.shape, jnp.log(x / (self.shape * self.scale))) - jnp.log(x)

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        return _power_law_limit(x == 0, self.shape, -jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_gamma_tails(self.shape, jnp.log(x) - jnp.log(self.scale))

    def _sample(self, draw: Variates) -> Array:
        return self.scale * draw.gamma(self.shape)


@dataclass(eq=False)
class Weibull(Family):
    """The survival function is exp(-(x / scale) ** shape)."""

    shape: Positive
    scale: Positive
    support = POSITIVE

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        known = {"scale": 1 / given["shape"]} if "shape" in given else {}
        known |= {"mu": -jnp.log(given["scale"])} if "scale" in given else {}
        gumbel = Gumbel.start(-jnp.log(x), weights, **known)
        return cls(1 / gumbel.scale, jnp.exp(-gumbel.mu))

    def _centre(self) -> Array:
        return self.scale

    def _logpdf(self, x: Array) -> Array:
        return (jnp.log(self.shape) - 1) - jnp.log(x) - exp_remainder(self._log_hazard(x))

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        return _power_law_limit(x == 0, self.shape, -jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_cloglog(self._log_hazard(x)), -jnp.exp(self._log_hazard(x))

    def _quantile(self, p: Array) -> Array:
        return self.scale * (-jnp.log1p(-p)) ** (1 / self.shape)

    def _log_hazard(self, x: Array) -> Array:
        """The log of the cumulative hazard."""
        return self.shape * (jnp.log(x) - jnp.log(self.scale))


@dataclass(eq=False)
class LogLogistic(Family):
    """The survival function is 1 / (1 + (x / scale) ** shape), so `scale` is the median."""

    shape: Positive
    scale: Positive
    support = POSITIVE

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


@dataclass(eq=False)
class Beta(Family):
    """The density is proportional to x ** (alpha - 1) * (1 - x) ** (beta - 1)."""

    alpha: Positive
    beta: Positive
    support = PROPORTIONS

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = average(x, weights)
        precision = given["beta"] / (1 - mean) if "beta" in given else beta_precision(x, mean, weights)
        alpha = given.get("alpha", mean * precision)
        return cls(alpha, given.get("beta", alpha * (1 - mean) / mean))

    def _centre(self) -> Array:
        return jnp.full_like(self.alpha, 0.5)

    def _logpdf(self, x: Array) -> Array:
        return log_beta_kernel(self.alpha, self.beta, logit(x)) - jnp.log(x * (1 - x))

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        at_zero = _power_law_limit(x == 0, self.alpha, jnp.log(self.beta))
        return jnp.where(x == 0, at_zero, _power_law_limit(x == 1, self.beta, jnp.log(self.alpha)))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_beta_tails(self.alpha, self.beta, logit(x))

    def _sample(self, draw: Variates) -> Array:
        return draw.beta(self.alpha, self.beta)


def _power_law_limit(at_edge: Array, power: Array, log_constant: Array) -> Array:
    """The log of constant * distance ** (power - 1) at an edge of the support, and of zero elsewhere."""
    return jnp.where(at_edge & (power <= 1), jnp.where(power == 1, log_constant, jnp.inf), -jnp.inf)
