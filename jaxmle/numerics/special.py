"""The log-gamma function and its derivatives, as branch-free arithmetic that XLA vectorizes.

Arguments below 8 are shifted up by 8, where Stirling's series reaches rounding error, and negative ones are
reflected. Results match XLA's own primitives for every input, at a fraction of their cost on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

SHIFT = 8
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_SINE = tuple((-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(11))


def lgamma(x: ArrayLike) -> Array:
    """log |Γ(x)|."""
    return _evaluate(0, x, reflect=True)


def digamma(x: ArrayLike) -> Array:
    """The first derivative of `lgamma`."""
    return _evaluate(1, x, reflect=True)


def trigamma(x: ArrayLike) -> Array:
    """The second derivative of `lgamma`."""
    return _evaluate(2, x, reflect=True)


def lgamma_positive(x: ArrayLike) -> Array:
    """`lgamma` where x is known not to be negative, without the cost of reflection."""
    return _evaluate(0, x, reflect=False)


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, constant first. `jnp.polyval` would trace a loop."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def stirling_series(order: int, inverse: Array) -> Array:
    """The `order`-th derivative of lgamma(z) - (z - 1/2) log z + z - log(2π)/2, from 1/z, for z of 8 or more."""
    coefficients = [
        (-1) ** order * bernoulli * math.factorial(2 * k + order) / math.factorial(2 * k + 2)
        for k, bernoulli in enumerate(_BERNOULLI)
    ]
    return inverse ** (order + 1) * horner(coefficients, inverse * inverse)


def _evaluate(order: int, x: ArrayLike, reflect: bool) -> Array:
    dtype = jnp.result_type(x, float)
    return _derivative(order, reflect)(jnp.asarray(x, jnp.promote_types(dtype, jnp.float32))).astype(dtype)


@cache
def _derivative(order: int, reflect: bool) -> Callable[[Array], Array]:
    """The `order`-th derivative of lgamma. Its own derivative is the next one, so graphs stay small at any order."""

    @jax.custom_jvp
    @jax.jit
    def function(x: Array) -> Array:
        if order == 0:
            return _reflected_lgamma(x) if reflect else _lgamma(x)
        return _reflected_polygamma(order, x) if reflect else _polygamma(order, x)

    function.defjvps(lambda tangent, _, x: tangent * _derivative(order + 1, reflect)(x))
    return function


def _shifted(x: Array) -> tuple[Array, Array, Array]:
    """Whether x is shifted, the shifted value, and u = x (x + 7).

    Paired from both ends, x (x + 1) ... (x + 7) is u (u + 6) (u + 10) (u + 12).
    """
    small = x < SHIFT
    return small, jnp.where(small, x + SHIFT, x), x * (x + (SHIFT - 1))


def _lgamma(x: Array, factor: Array | float = 1.0) -> Array:
    """lgamma(x) - log(factor), for x that is not negative."""
    small, z, u = _shifted(x)
    product = jnp.where(small, u * (u + 6) * (u + 10) * (u + 12), 1.0)
    series = stirling_series(0, 1 / z) + (HALF_LOG_2PI - 0.5)
    return (z - 0.5) * (jnp.log(z) - 1) + series - jnp.log(product * factor)


def _polygamma(order: int, x: Array) -> Array:
    """The `order`-th derivative of lgamma, for x that is not negative."""
    small, z, u = _shifted(x)
    inverse = 1 / z
    scale = (-1) ** order * math.factorial(order - 1)
    if order == 1:
        leading = jnp.log(z) - 0.5 * inverse
    else:
        leading = scale * inverse ** (order - 1) * (1 / (order - 1) + 0.5 * inverse)
    return leading + stirling_series(order, inverse) + jnp.where(small, scale * _skipped(order, x, u), 0.0)


def _skipped(order: int, x: Array, u: Array) -> Array:
    """The sum of (x + k)^-order for k below 8. The first two orders take one division."""
    if order > 2:
        return sum(((x + k) ** -order for k in range(1, SHIFT)), x**-order)
    outer, inner, slope = u * (u + 12), (u + 6) * (u + 10), 2 * x + 7
    if order == 1:
        return 2 * slope * ((u + 6) * inner + (u + 8) * outer) / (outer * inner)
    squares = lambda total, product: slope**2 * (total**2 - 2 * product) - 2 * total * product
    return (squares(2 * u + 12, outer) * inner**2 + squares(2 * u + 16, inner) * outer**2) / (outer * inner) ** 2


def _sine(x: Array) -> Array:
    """sin(πx) / π, for |x| up to 1/2."""
    return x * horner(_SINE, x * x)


def _reflected_lgamma(x: Array) -> Array:
    negative = x < 0
    factor = jnp.where(negative, 1 / jnp.abs(_sine(x - jnp.round(x))), 1.0)
    value = _lgamma(jnp.where(negative, 1 - x, x), factor)
    exact = (x <= 2) & (x == jnp.round(x))  # the poles, and the zeros at 1 and 2
    return jnp.where(exact, jnp.where(x > 0, 0.0, jnp.inf), jnp.where(negative, -value, value))


def _reflected_polygamma(order: int, x: Array) -> Array:
    """By Γ(x) Γ(1 - x) = π / sin(πx). The derivatives of c = π cot(πx) are polynomials in c, as c' = -(π² + c²)."""
    negative = x < 0
    fraction = x - jnp.round(x)
    sine = _sine(fraction)
    if order == 2:
        correction = 1 / (sine * sine)
    else:
        cotangent = _sine(0.5 - jnp.abs(fraction)) * math.pi / sine
        polynomial = np.polynomial.Polynomial([0.0, -1.0])
        for _ in range(order - 1):
            polynomial = polynomial.deriv() * np.polynomial.Polynomial([-(math.pi**2), 0.0, -1.0])
        correction = horner(polynomial.coef.tolist(), cotangent)
    value = _polygamma(order, jnp.where(negative, 1 - x, x))
    pole = np.nan if order % 2 else np.inf  # an odd derivative changes sign there
    reflected = jnp.where(x == jnp.round(x), pole, correction + value if order % 2 else correction - value)
    return jnp.where(negative, reflected, value)
