"""Families for maxima and for excesses over a threshold. A positive `shape` means a heavy upper tail.

The parameters are those of Coles (2001), chapters 3 and 4.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.statistics import average, mean_and_sd, median_and_iqr, positive_or, quantiles
from jaxmle.families.support import NONNEGATIVE
from jaxmle.numerics.elementary import exp_remainder, expm1_ratio, log1mexp, log1p_ratio, log_cloglog

# The support moves with the parameters, so a start is the likeliest of these shapes. Zero always covers the data.
_SHAPES = np.array([0.0, -0.4, -0.2, 0.2, 0.5, 1.0, 2.0])


@dataclass(eq=False)
class Gumbel(Family):
    """Gumbel's distribution of maxima, with location `mu` and scale `scale`.

    Its distribution function is exp(-exp(-(x - mu) / scale)).
    """

    mu: Real
    scale: Positive

    names = ("gumbel",)

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean, sd = mean_and_sd(x, weights, given.get("mu"))
        scale = given.get("scale", sd * (math.sqrt(6) / math.pi))
        # The best mu for that scale, so that no low outlier overflows.
        weights = jnp.broadcast_to(weights, x.shape)
        return cls(given.get("mu", mean - scale * logsumexp((mean - x) / scale, b=weights / weights.sum())), scale)

    def _centre(self) -> Array:
        return self.mu

    def _logpdf(self, x: Array) -> Array:
        return -exp_remainder((self.mu - x) / self.scale) - (1 + jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return _gumbel_tails((x - self.mu) / self.scale)

    def _quantile(self, p: Array) -> Array:
        return self.mu - self.scale * jnp.log(-jnp.log(p))


@dataclass(eq=False)
class GEV(Family):
    """The generalized extreme value distribution, with location `mu`, scale `scale` and shape `shape`.

    Its distribution function is `exp(-(1 + shape * (x - mu) / scale) ** (-1 / shape))`. A positive shape is a heavy
    upper tail, and a shape of 0 gives Gumbel's distribution.
    """

    mu: Real
    scale: Positive
    shape: Real

    names = ("gev",)
    holds = Gumbel.names
    has_moving_end = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        """The likeliest of a Gumbel start and, for each of a few shapes, the member with the data's quartiles."""
        (median, iqr), gumbel = median_and_iqr(x, weights), Gumbel.start(x, weights, **Gumbel._among(given))
        shape = _choices(given, "shape", _SHAPES)
        low, middle, high = GEV(0.0, 1.0, shape).quantile(np.array([[0.25], [0.5], [0.75]]))
        scale = _choices(given, "scale", iqr / (high - low))
        mu = _choices(given, "mu", median - scale * middle)
        mu, scale, shape = jnp.append(mu, gumbel.mu), jnp.append(scale, gumbel.scale), jnp.append(shape, shape[0])
        if "shape" in given:
            least = _least_scale(shape, x - mu[:, None], weights)
            scale = _choices(given, "scale", jnp.maximum(scale, least))
            mu = _choices(given, "mu", mu - jnp.where(least > scale, (least - scale) / shape, 0))
        return cls(*_likeliest(cls, (mu, scale, shape), x, weights))

    @classmethod
    def caveats(cls, params: Mapping[str, float]) -> list[str]:
        return _short_tail(params["shape"], "")

    def _centre(self) -> Array:
        return self.mu

    def _ends(self) -> tuple[ArrayLike, ArrayLike]:
        end = self.mu - self.scale / jnp.where(self.shape == 0, 1.0, self.shape)
        return jnp.where(self.shape > 0, end, -jnp.inf), jnp.where(self.shape < 0, end, jnp.inf)

    def _inside(self, x: Array) -> Array:
        return jnp.isfinite(x) & (self.shape * ((x - self.mu) / self.scale) > -1)

    def _logpdf(self, x: Array) -> Array:
        reduced = _reduce(self.shape, (x - self.mu) / self.scale)
        return -exp_remainder(-reduced) - self.shape * reduced - (1 + jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return _gumbel_tails(_reduce(self.shape, (x - self.mu) / self.scale))

    def _quantile(self, p: Array) -> Array:
        return self.mu + self.scale * _expand(self.shape, -jnp.log(-jnp.log(p)))


@dataclass(eq=False)
class GeneralizedPareto(Family):
    """The generalized Pareto distribution of excesses over a threshold, with scale `scale` and shape `shape`.

    Its survival function is `(1 + shape * x / scale) ** (-1 / shape)`. A shape of 0 gives the exponential distribution.
    """

    scale: Positive
    shape: Real

    names = "generalized_pareto", "gpd"
    holds = ("exponential",)
    support = NONNEGATIVE
    has_moving_end = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        """Of the members that have the data's median and one of a few shapes, the likeliest."""
        median = positive_or(quantiles(x, weights, [0.5])[0], positive_or(average(x, weights), 1.0))
        shape = _choices(given, "shape", _SHAPES)
        scale = median / GeneralizedPareto(1.0, shape).quantile(0.5)
        if "shape" in given:
            scale = jnp.maximum(scale, _least_scale(shape, x, weights))
        return cls(*_likeliest(cls, (_choices(given, "scale", scale), shape), x, weights))

    @classmethod
    def caveats(cls, params: Mapping[str, float]) -> list[str]:
        return _short_tail(params["shape"], " Check that the threshold has been subtracted from the values.")

    def _centre(self) -> Array:
        return self.scale / (1 + jnp.abs(self.shape))

    def _ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, jnp.where(self.shape < 0, -self.scale / jnp.where(self.shape < 0, self.shape, -1.0), jnp.inf)

    def _inside(self, x: Array) -> Array:
        return self.support.contains(x) & (self.shape * (x / self.scale) > -1)

    def _logpdf(self, x: Array) -> Array:
        return -(1 + self.shape) * _reduce(self.shape, x / self.scale) - jnp.log(self.scale)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        above = -_reduce(self.shape, x / self.scale)
        return log1mexp(above), above

    def _quantile(self, p: Array) -> Array:
        return self.scale * _expand(self.shape, -jnp.log1p(-p))


def _reduce(shape: Array, z: Array) -> Array:
    """log(1 + shape z) / shape, which carries each family to its member of shape zero."""
    return z * log1p_ratio(shape * z)


def _expand(shape: Array, reduced: Array) -> Array:
    """The inverse of `_reduce`."""
    return reduced * expm1_ratio(shape * reduced)


def _gumbel_tails(z: Array) -> tuple[Array, Array]:
    """log P(Z ≤ z) and log P(Z > z) for the standard Gumbel."""
    return -jnp.exp(-z), log_cloglog(-z)


def _choices(given: Mapping[str, Any], name: str, candidates: Any) -> Array:
    """The candidate values of a parameter, each replaced by the given one if there is one."""
    return jnp.broadcast_to(given.get(name, candidates), candidates.shape)


def _least_scale(shape: Array, excess: Array, weights: Any) -> Array:
    """For each shape, a scale at which the support holds every value with room to spare."""
    return 1.25 * jnp.where(jnp.asarray(weights) > 0, -shape[:, None] * excess, 0).max(-1)


def _likeliest(family: type[Family], candidates: tuple[Any, ...], x: Array, weights: Any) -> list[Array]:
    """The parameters of the likeliest candidate. `candidates` has a vector for each parameter."""
    logliks = average(family(*(values[:, None] for values in candidates)).logpdf(x), weights)
    return [jnp.asarray(values)[jnp.nanargmax(logliks)] for values in candidates]


def _short_tail(shape: float, advice: str) -> list[str]:
    """The caveat for a shape at which the usual asymptotics fail (Smith 1985), if this is one."""
    if shape < -0.99:
        return [f"From a shape of -1 down there is no maximum: the upper end closes in on the largest value.{advice}"]
    if shape < -0.5:
        return ["With a shape below -0.5, estimates are not asymptotically normal: distrust the errors."]
    return []
