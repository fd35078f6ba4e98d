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
from scipy.special import zeta

from jaxmle.families.base import Family, Positive, Real
from jaxmle.families.form import Predicted
from jaxmle.families.links import Identity, Link, Log
from jaxmle.families.statistics import average, mean_and_sd, median_and_iqr, positive_or, quantiles, spread
from jaxmle.families.support import NONNEGATIVE
from jaxmle.numerics.elementary import exp_remainder, expm1_ratio, horner, log1mexp, log1p_ratio, log_cloglog
from jaxmle.numerics.special import lgamma

# The support moves with the parameters, so a start is the likeliest of these shapes. Zero always covers the data.
_SHAPES = np.array([0.0, -0.4, -0.2, 0.2, 0.5, 1.0, 2.0])
# Fisher's information is infinite from a shape of -1/2 down. Where it serves as a weight, the shape stops short.
_LEAST_REGULAR = -0.45


class _Maximum(Family):
    """In a regression, the predictor is the location `mu`, and `scale` is the dispersion. A Gumbel's shape is 0."""

    links = (Identity(),)
    dispersion_power = 1.0

    @classmethod
    def mean_at(cls, row: Predicted) -> Array:
        """mu + scale (Γ(1 - shape) - 1) / shape, which is infinite from a shape of 1 on."""
        scale, shape = cls._scale_and_shape(row)
        return row.mean + scale * jnp.where(shape < 1, _expand(shape, np.euler_gamma + shape * _bend(shape)), jnp.inf)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        """scale² (Γ(1 - 2 shape) - Γ(1 - shape)²) / shape², which is infinite from a shape of 1/2 on."""
        scale, shape = cls._scale_and_shape(row)
        standard = jnp.exp(2 * lgamma(1 - shape)) * _expand(shape**2, 4 * _bend(2 * shape) - 2 * _bend(shape))
        return scale**2 * jnp.where(shape < 0.5, standard, jnp.inf) + 0 * row.eta

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """(1 + shape)² Γ(1 + 2 shape) / scale²."""
        scale, shape = cls._scale_and_shape(row)
        shape = jnp.maximum(shape, _LEAST_REGULAR)
        return ((1 + shape) / scale) ** 2 * jnp.exp(lgamma(1 + 2 * shape)) + 0 * row.eta

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        """A Gumbel's scale, at which no low outlier overflows. At a shape of 0, the support has no end."""
        return np.maximum(spread(y - mean, weights), (mean - y).max(-1) / 5), np.zeros(len(y))

    @staticmethod
    def _scale_and_shape(row: Predicted) -> tuple[Array, Array]:
        return row.extra[0], row.extra[1] if len(row.extra) > 1 else jnp.zeros(())


@dataclass(eq=False)
class Gumbel(_Maximum):
    """Gumbel's distribution of maxima, with location `mu` and scale `scale`.

    Its distribution function is exp(-exp(-(x - mu) / scale)).
    """

    mu: Real
    scale: Positive

    names = ("gumbel",)
    extra = ("scale",)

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
class GEV(_Maximum):
    """The generalized extreme value distribution, with location `mu`, scale `scale` and shape `shape`.

    Its distribution function is `exp(-(1 + shape * (x - mu) / scale) ** (-1 / shape))`. A positive shape is a heavy
    upper tail, and a shape of 0 gives Gumbel's distribution.
    """

    mu: Real
    scale: Positive
    shape: Real

    names = ("gev",)
    holds = Gumbel.names
    extra = "scale", "shape"
    peaks_at_response = False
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

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return _within_support(cls.at(row), y)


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
    links = (Log(),)  # of `scale`
    extra = ("shape",)
    dispersion_power = 0.0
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

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return _within_support(cls.at(row), y)

    @classmethod
    def mean_at(cls, row: Predicted) -> Array:
        return row.mean / jnp.maximum(1 - row.extra[0], 0)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return cls.mean_at(row) ** 2 / jnp.maximum(1 - 2 * row.extra[0], 0)

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        return 1 / (1 + 2 * jnp.maximum(row.extra[0], _LEAST_REGULAR)) + 0 * row.eta

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        """An excess may be zero, so each is moved halfway to the average."""
        return link.apply((y + positive_or(average(y, weights), 1.0)[..., None]) / 2)


def _within_support(member: Family, y: Array) -> Array:
    """The log-density of a member whose support moves with its parameters: minus infinity beyond the end."""
    is_inside = member._inside(y)
    return jnp.where(is_inside, member._logpdf(jnp.where(is_inside, y, member._centre())), -jnp.inf)


def _bend(x: Array) -> Array:
    """(log Γ(1 - x) - γx) / x², for Euler's γ. Near zero, where that cancels, it is Σ ζ(k) xᵏ⁻² / k from k = 2 on."""
    is_small, k = abs(x) < 0.02, np.arange(2, 10)
    far = jnp.where(is_small, 0.5, x)
    return jnp.where(is_small, horner(list(zeta(k) / k), x), (lgamma(1 - far) - np.euler_gamma * far) / far**2)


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
