"""Tweedie's compound Poisson: a Poisson number of gamma amounts, so zero or positive.

The density and the tails are series over the number of amounts, of which only the terms around the largest matter
(Dunn and Smyth 2005).
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.families.base import Family, Positive
from jaxmle.families.form import Predicted
from jaxmle.families.links import Link, Log
from jaxmle.families.statistics import average, positive_or, spread
from jaxmle.families.support import AMOUNTS
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import HALF_LOG_2PI, both_tails, exp_remainder
from jaxmle.numerics.incomplete import log_gamma_tails, log_poisson
from jaxmle.numerics.special import stirling_error

_TERMS = 96  # of each series


@dataclass(eq=False)
class Tweedie(Family):
    """Tweedie's distribution of amounts that may be exactly zero, with mean `mu` and dispersion `phi`.

    Its variance is `phi * mu**power`, for a `power` between 1 and 2. It is the sum of a Poisson number of gamma
    amounts.
    """

    mu: Positive
    phi: Positive
    power: Annotated[Any, 1.0, 2.0]

    names = ("tweedie",)
    holds = ("gamma",)
    support = AMOUNTS
    links = (Log(),)
    extra = "phi", "power"
    dispersion_power = 2.0
    takes_var_weights = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean, power = given.get("mu", positive_or(average(x, weights), 1.0)), given.get("power", 1.5)
        return cls(mean, given.get("phi", positive_or(average((x - mean) ** 2, weights) / mean**power, 1.0)), power)  # type: ignore[operator]

    def _centre(self) -> Array:
        return self.mu

    def _splits(self, x: Array) -> Array:
        return self._inside(x)

    def _logpdf(self, x: Array) -> Array:
        return _log_tweedie(x, jnp.log(self.mu), self.phi, self.power)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """The smaller tail comes from about as many amounts as make up x."""
        x, mu, phi, power = jnp.broadcast_arrays(x, self.mu, self.phi, self.power)
        log_y, log_rate = jnp.log(jnp.where(x == 0, mu, x)), _log_rate(jnp.log(mu), phi, power)
        counts, stride = _window(_log_rate(log_y, phi, power), 1.0)
        log_x = log_y - jnp.log(phi * (power - 1)) - (power - 1) * jnp.log(mu)
        below, above = log_gamma_tails(counts * ((2 - power) / (power - 1))[..., None], log_x[..., None] + 0 * counts)
        is_upper, at_zero = x > mu, -jnp.exp(log_rate)
        tail = _log_sum(log_poisson(counts, log_rate[..., None]) + jnp.where(is_upper[..., None], above, below), stride)
        return both_tails(is_upper, jnp.where(x == 0, at_zero, jnp.where(is_upper, tail, jnp.logaddexp(tail, at_zero))))

    def _sample(self, draw: Variates) -> Array:
        power = self.power.clip(1 + 1e-9, 2 - 1e-9)
        counts = draw.poisson(self.mu ** (2 - power) / (self.phi * (2 - power)))
        amounts = draw.gamma(counts.clip(min=1) * (2 - power) / (power - 1))
        return (counts > 0) * amounts * self.phi * (power - 1) * self.mu ** (power - 1)

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return _log_tweedie(y, row.log_mean, *row.extra)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        phi, power = row.extra
        return phi * row.mean**power

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        phi, power = row.extra
        return row.mean ** (2 - power) / phi

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        return link.apply((y + positive_or(average(y, weights), 1.0)[..., None]) / 2)

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        phi = spread((y - mean) / mean**0.75, weights) ** 2
        return phi, np.full_like(phi, 1.5)


def _log_tweedie(y: Array, log_mean: Array, phi: Array, power: Array) -> Array:
    """The log-density.

    In an exponential dispersion family it is the log-density at a mean of y, less the unit deviance over 2 `phi`.
    The series is summed at that mean, where its terms are all moderate.
    """
    y, log_mean, phi, power = jnp.broadcast_arrays(y, log_mean, phi, power)
    log_y = jnp.where(y == 0, lax.stop_gradient(log_mean), jnp.log(jnp.where(y == 0, 1.0, y)))
    log_rate, shape = _log_rate(log_y, phi, power), (2 - power) / (power - 1)
    counts, stride = _window(log_rate, power - 1)
    decline = counts * exp_remainder(log_rate[..., None] - jnp.log(counts)) * (1 + shape)[..., None]
    series = _log_sum(-stirling_error(counts) - stirling_error(counts * shape[..., None]) - decline, stride)
    gap = log_mean - log_y
    deviance = jnp.exp(log_rate) * (exp_remainder((2 - power) * gap) + shape * exp_remainder((1 - power) * gap))
    positive = series + jnp.log(shape) / 2 - 2 * HALF_LOG_2PI - log_y - deviance
    return jnp.where(y == 0, -jnp.exp(_log_rate(log_mean, phi, power)), positive)


def _log_rate(log_mean: Array, phi: Array, power: Array) -> Array:
    """The logarithm of the expected number of amounts."""
    return (2 - power) * log_mean - jnp.log(phi * (2 - power))


def _window(log_rate: Array, share: Array | float) -> tuple[Array, Array]:
    """The numbers of amounts to sum over, on a new last axis of `_TERMS`, and the stride between them.

    The terms form a bell around the rate, with a variance of `share` times the rate, and nine standard deviations
    on each side are covered. A wide bell is so smooth that a stride above 1 loses nothing.
    """
    rate, share = lax.stop_gradient((jnp.exp(log_rate), share))
    reach = 9 * jnp.sqrt(rate * share)
    first = jnp.maximum(1, jnp.floor(rate - reach - 2))
    stride = jnp.maximum(1, (rate + reach + 14 - first) / (_TERMS - 1))
    return first[..., None] + stride[..., None] * np.arange(_TERMS, dtype=rate.dtype), stride


def _log_sum(terms: Array, stride: Array) -> Array:
    """The logarithm of `stride` times the sum of exp(`terms`) over the last axis."""
    top = lax.stop_gradient(terms).max(-1)
    return top + jnp.log(stride * jnp.exp(terms - top[..., None]).sum(-1))
