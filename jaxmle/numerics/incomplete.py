"""The gamma and beta densities and their tail areas, in logs, differentiable to any order in every argument.

The textbook densities subtract terms that grow with the counts and shapes. These use the saddle-point form instead:
a deviance plus Stirling errors, all of which stay small.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.numerics.elementary import HALF_LOG_2PI, exp_remainder, log1mexp, log_sigmoid, softplus
from jaxmle.numerics.special import digamma, stirling_error

# A double-exponential rule for integrals over (0, ∞) of functions that decay at a rate near 1; its error is 1e-13.
_GRID, _STEP = np.linspace(-3.3, 3.75, 48, retstep=True)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID))
_SMALL_SHAPE = 2e-3


def capped(x: Array) -> Array:
    """x, or a value that is as good as infinite but whose derivatives do not overflow."""
    cap = float(jnp.finfo(jnp.result_type(x, float)).max) ** 0.3
    return jnp.where(x > cap, cap, x)


def log_gamma_kernel(shape: Array, log_ratio: Array) -> Array:
    """log(t^shape exp(-t) / Γ(shape)) at t = shape * exp(log_ratio)."""
    return 0.5 * jnp.log(shape) - HALF_LOG_2PI - stirling_error(shape) - shape * exp_remainder(log_ratio)


@jax.jit
def log_poisson(count: Array, log_mean: Array) -> Array:
    """The Poisson log-probability. The count need not be whole."""
    zero = count == 0
    count = jnp.where(zero, 1.0, count)
    log_count = jnp.log(count)
    return jnp.where(zero, -jnp.exp(log_mean), log_gamma_kernel(count, log_mean - log_count) - log_count)


@jax.jit
def log_negative_binomial(count: Array, log_mean: Array, size: Array) -> Array:
    """The negative binomial log-probability, as the Poisson one and corrections that vanish as `size` grows."""
    size = capped(size)
    growth = jnp.log1p(count / size)
    shift = growth - softplus(log_mean - jnp.log(size))  # log((size + count) / (size + mean))
    correction = stirling_error(size + count) - stirling_error(size) - 0.5 * growth - size * exp_remainder(shift)
    return log_poisson(count, log_mean + shift) + correction


def log_beta_kernel(a: Array, b: Array, log_odds: Array) -> Array:
    """log(x^a (1 - x)^b / B(a, b)) at x / (1 - x) = exp(log_odds)."""
    swap = a > b  # the negative binomial form is accurate when the larger one is the size
    count, size = jnp.where(swap, b, a), capped(jnp.where(swap, a, b))
    return log_negative_binomial(count, jnp.where(swap, -log_odds, log_odds) + jnp.log(size), size) + jnp.log(count)


@jax.jit
def log_beta_tails(a: Array, b: Array, log_odds: Array) -> tuple[Array, Array]:
    """The logs of the beta distribution's areas below and above x, where x / (1 - x) = exp(log_odds)."""
    upper = log_odds > jnp.log1p(a) - jnp.log1p(b)
    tail = _log_lower_tail(jnp.where(upper, b, a), jnp.where(upper, a, b), jnp.where(upper, -log_odds, log_odds))
    rest = log1mexp(tail)
    return jnp.where(upper, rest, tail), jnp.where(upper, tail, rest)


def log_gamma_tails(shape: Array, log_x: Array) -> tuple[Array, Array]:
    """The logs of the unit-scale gamma distribution's areas below and above x: a beta's, in the limit of large b."""
    precision = jnp.finfo(jnp.result_type(shape, log_x, float))
    b = lax.stop_gradient(jnp.minimum((1 + shape + jnp.exp(log_x)) / precision.eps, precision.max / 1e3))
    return log_beta_tails(shape, b, log_x - jnp.log(b))


def _log_lower_tail(a: Array, b: Array, log_odds: Array) -> Array:
    """The log area below x, for odds up to (a + 1) / (b + 1).

    The area is x^a (1 - x)^b / (a B(a, b)) times 1 + (a + b) odds ∫ f(s) ds over positive s, where
    f(s) = exp(-(a + 1) s) (1 + odds (1 - exp(-s)))^(b - 1). A fixed rule, unlike a continued fraction, has no loop to
    differentiate through and is no slower for large shapes.
    """
    odds = jnp.exp(log_odds)
    pull = jnp.maximum(b - 1, 0) * odds
    rate = lax.stop_gradient(jnp.maximum(a + 1 - pull, 0) + jnp.sqrt(pull) * jnp.sqrt(1 + odds))  # slope and curvature
    s = _NODES.astype(rate.dtype) / rate[..., None]
    log_f = (b - 1)[..., None] * jnp.log1p(-odds[..., None] * jnp.expm1(-s)) - (a + 1)[..., None] * s
    terms = jnp.exp(log_f) * _WEIGHTS.astype(rate.dtype)
    area = terms.sum(-1) / rate
    log_tail = log_beta_kernel(a, b, log_odds) - jnp.log(a) + jnp.log1p((a + b) * (odds * area))

    # As a goes to 0 the area goes to 1. Rearranged so that each term is of order a, it keeps its complement.
    small = a < _SMALL_SHAPE
    a, b = jnp.where(small, a, _SMALL_SHAPE), jnp.where(small, b, 1.0)
    excess = a * area - b * (terms * jnp.expm1(a[..., None] * s)).sum(-1) / rate
    correction = jnp.log1p(jnp.where(small, odds * jnp.exp(b * log_sigmoid(-log_odds)) * excess, 0.0))
    rearranged = a * (log_sigmoid(log_odds) + _mean_digamma_gap(a, b)) - jnp.log1p(a / b) + correction
    return jnp.where(small, rearranged, log_tail)


def _mean_digamma_gap(a: Array, b: Array) -> Array:
    """(lgamma(1 + b + a) - lgamma(1 + b) - lgamma(1 + a)) / a for small a, by two-point Gaussian quadrature."""
    points = 1 + a[..., None] * (0.5 + jnp.array([-1, 1], a.dtype) / 12**0.5)
    return (digamma(points + b[..., None]) - digamma(points)).mean(-1)
