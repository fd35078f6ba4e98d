"""The gamma and beta densities and their tail areas, in logs, differentiable to any order in every argument.

The textbook densities subtract terms that grow with the counts and shapes. These use the saddle-point form instead
(Loader, 2000): a deviance plus Stirling errors, all of which stay small.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.numerics.elementary import HALF_LOG_2PI, both_tails, exp_remainder, log_sigmoid, softplus
from jaxmle.numerics.special import digamma, stirling_error

# A double-exponential rule for integrals over (0, ∞) of functions that decay at a rate near 1; its error is 1e-13.
_GRID, _STEP = np.linspace(-3.3, 3.75, 48, retstep=True)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID))
# As a shape goes to 0 the area below goes to 1. Under this value its log is rearranged into terms of the order of the
# shape, so that the area above keeps its relative accuracy.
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
def log_gamma_tails(shape: Array, log_x: Array) -> tuple[Array, Array]:
    """The logs of the unit-scale gamma distribution's areas below and above x.

    With k the kernel at x and integrals over positive s, the area above is k ∫ (1 + s)^(shape - 1) exp(-x s) ds, and
    the area below is k / shape times 1 + x ∫ exp(x (1 - exp(-s)) - (shape + 1) s) ds.
    """
    x = jnp.exp(log_x)
    upper = x > shape + 1
    s, weights = _rule(jnp.where(upper, x - jnp.maximum(shape - 1, 0), shape + 1 - x), jnp.where(upper, shape, x))
    side = upper[..., None]
    power, decay = jnp.where(side, jnp.log1p(s), -s), jnp.where(side, s, jnp.expm1(-s))
    terms = weights * jnp.exp(jnp.where(upper, shape - 1, shape + 1)[..., None] * power - x[..., None] * decay)
    area, log_shape = terms.sum(-1), jnp.log(shape)
    tail = log_gamma_kernel(shape, log_x - log_shape) + jnp.log(jnp.where(upper, area, (1 + x * area) / shape))

    small = ~upper & (shape < _SMALL_SHAPE)
    a = jnp.where(small, shape, 0.0)
    loss = x * jnp.exp(-x) * (terms * jnp.expm1(a[..., None] * s)).sum(-1)
    return both_tails(upper, jnp.where(small, a * (log_x - _lgamma_slope(1.0, a)) + jnp.log1p(-loss), tail))


@jax.jit
def log_beta_tails(a: Array, b: Array, log_odds: Array) -> tuple[Array, Array]:
    """The logs of the beta distribution's areas below and above x, where x / (1 - x) = exp(log_odds).

    With k the kernel at x and an integral over positive s, the area below is k / a times
    1 + (a + b) odds ∫ (1 + odds (1 - exp(-s)))^(b - 1) exp(-(a + 1) s) ds. The area above is its mirror image.
    """
    log_kernel = log_beta_kernel(a, b, log_odds)
    upper = log_odds > jnp.log1p(a) - jnp.log1p(b)
    a, b, log_odds = jnp.where(upper, b, a), jnp.where(upper, a, b), jnp.where(upper, -log_odds, log_odds)
    odds = jnp.exp(log_odds)
    growth = jnp.maximum(b - 1, 0) * odds
    s, weights = _rule(a + 1 - growth, growth * (1 + odds))
    terms = weights * jnp.exp((b - 1)[..., None] * jnp.log1p(-odds[..., None] * jnp.expm1(-s)) - (a + 1)[..., None] * s)
    area = terms.sum(-1)
    tail = log_kernel + jnp.log((1 + (a + b) * (odds * area)) / a)

    small = a < _SMALL_SHAPE
    a = jnp.where(small, a, 0.0)
    loss = odds * jnp.exp(-b * softplus(log_odds)) * (b * (terms * jnp.expm1(a[..., None] * s)).sum(-1) - a * area)
    power = a * (log_sigmoid(log_odds) + _lgamma_slope(1 + b, a) - _lgamma_slope(1.0, a)) - jnp.log1p(a / b)
    return both_tails(upper, jnp.where(small, power + jnp.log1p(-loss), tail))


def _rule(slope: Array, curvature: Array) -> tuple[Array, Array]:
    """Nodes and weights, on a new last axis, for an integrand whose log falls from zero with this slope and curvature.

    A fixed rule, unlike a continued fraction, has no loop to differentiate through and is no slower for large shapes.
    """
    scale = lax.stop_gradient(1 / (jnp.maximum(slope, 0) + jnp.sqrt(curvature)))[..., None]
    return scale * _NODES.astype(scale.dtype), scale * _WEIGHTS.astype(scale.dtype)


def _lgamma_slope(x: Array | float, step: Array) -> Array:
    """(lgamma(x + step) - lgamma(x)) / step, for x from 1 and a small step."""
    points = 0.5 + jnp.array([-1, 1], step.dtype) / 12**0.5  # Gauss-Legendre
    return digamma(jnp.asarray(x)[..., None] + step[..., None] * points).mean(-1)
