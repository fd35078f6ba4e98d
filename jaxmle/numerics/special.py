"""The log-gamma function and its derivatives, as branch-free arithmetic that XLA vectorizes.

Arguments below 8 are shifted up by 8, where Stirling's series reaches rounding error, and negative ones are
reflected. Results match XLA's own primitives for every input, at a fraction of their cost on a CPU.
"""

import math

import numpy as np
from jax.typing import ArrayLike

from jaxmle.numerics.arrays import Array, Numeric, namespace
from jaxmle.numerics.elementary import HALF_LOG_2PI, horner, power, with_derivatives

_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_SINE = tuple((-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(11))


def log_gamma(order: int, x: Array) -> Array:
    """The `order`-th derivative of log |Γ(x)|, where 0 is the function itself.

    Negative arguments follow from Γ(x) Γ(1 - x) = π / sin(πx).
    """
    xp, negative = namespace(x), x < 0
    if xp is np and (x > 0).all():
        return _polygamma(order, x) if order else np.where((x == 1) | (x == 2), 0, _lgamma(x, 1.0))
    fraction, integer, mirrored = x - xp.round(x), x == xp.round(x), xp.where(negative, 1 - x, x)
    if order == 0:
        value = _lgamma(mirrored, xp.where(negative, 1 / abs(_sine(fraction)), 1.0))
        # The zeros at 1 and 2, and the poles.
        return xp.where(integer & (x <= 0), np.inf, xp.where(integer & (x <= 2), 0, xp.where(negative, -value, value)))
    value = _polygamma(order, mirrored)
    pole = np.nan if order % 2 else np.inf  # an odd derivative changes sign there
    reflected = _log_cosecant(order, fraction) - (-1) ** order * value
    return xp.where(negative, xp.where(integer, pole, reflected), value)


lgamma = with_derivatives(log_gamma)


def digamma(x: ArrayLike) -> Array:
    """The first derivative of `lgamma`."""
    return lgamma(x, 1)


def trigamma(x: ArrayLike) -> Array:
    """The second derivative of `lgamma`."""
    return lgamma(x, 2)


@with_derivatives
def stirling_error(order: int, x: Array) -> Array:
    """lgamma(x) - (x - 1/2) log x + x - log(2π)/2, for positive x: the part of lgamma that vanishes at infinity."""
    xp = namespace(x)
    small, z, u = _shifted(x)
    inverse = 1 / z
    if order == 0:
        ratio = power(inverse, 7) * (x + 7) * (u + 6) * (u + 10) * (u + 12)
        shift = -(x + 0.5) * xp.log(x * inverse) - xp.log(ratio) - _SHIFT
    elif order == 1:
        shift = 0.5 * (1 / x - inverse) - xp.log(x * inverse) - _skipped(order, x, u)
    else:
        scale = (-1) ** order * math.factorial(order - 1)
        shift = _leading(order, inverse) - _leading(order, 1 / x) + scale * _skipped(order, x, u)
    return _series(order, inverse) + xp.where(small, shift, 0.0)


def _shifted(x: Array) -> tuple[Array, Array, Array]:
    """Whether x is shifted, the shifted value, and u = x (x + 7).

    Paired from both ends, x (x + 1) ... (x + 7) is u (u + 6) (u + 10) (u + 12).
    """
    xp = namespace(x)
    small = x < _SHIFT
    return small, xp.where(small, x + _SHIFT, x), x * (x + 7)


def _series(order: int, inverse: Array) -> Array:
    """The `order`-th derivative of `stirling_error` at 1 / inverse, which is 8 or more."""
    coefficients = [
        (-1) ** order * bernoulli * math.factorial(2 * k + order) / math.factorial(2 * k + 2)
        for k, bernoulli in enumerate(_BERNOULLI)
    ]
    return power(inverse, order + 1) * horner(coefficients, inverse * inverse)


def _leading(order: int, inverse: Array) -> Array:
    """The second or a later derivative of (x - 1/2) log x, at x = 1 / inverse."""
    return (-1) ** order * math.factorial(order - 1) * power(inverse, order - 1) * (1 / (order - 1) + 0.5 * inverse)


def _skipped(order: int, x: Array, u: Array) -> Array:
    """The sum of (x + k)^-order for k below 8. The first two orders take one division."""
    if order > 2:
        return sum((power(x + k, -order) for k in range(1, _SHIFT)), power(x, -order))
    outer, inner, slope = u * (u + 12), (u + 6) * (u + 10), 2 * x + 7
    if order == 1:
        return 2 * slope * ((u + 6) * inner + (u + 8) * outer) / (outer * inner)
    squares = lambda total, product: slope**2 * (total**2 - 2 * product) - 2 * total * product
    return (squares(2 * u + 12, outer) * inner**2 + squares(2 * u + 16, inner) * outer**2) / (outer * inner) ** 2


def _lgamma(x: Array, factor: Numeric) -> Array:
    """lgamma(x) - log(factor), for x that is not negative."""
    xp = namespace(x)
    small, z, u = _shifted(x)
    product = xp.where(small, u * (u + 6) * (u + 10) * (u + 12), 1.0)
    return (z - 0.5) * (xp.log(z) - 1) + (_series(0, 1 / z) + (HALF_LOG_2PI - 0.5)) - xp.log(product * factor)


def _polygamma(order: int, x: Array) -> Array:
    """The `order`-th derivative of lgamma, for x that is not negative."""
    xp = namespace(x)
    small, z, u = _shifted(x)
    inverse = 1 / z
    leading = xp.log(z) - 0.5 * inverse if order == 1 else _leading(order, inverse)
    scale = (-1) ** order * math.factorial(order - 1)
    return leading + _series(order, inverse) + xp.where(small, scale * _skipped(order, x, u), 0.0)


def _sine(x: Array) -> Array:
    """sin(πx) / π, for |x| up to 1/2."""
    return x * horner(_SINE, x * x)


def _log_cosecant(order: int, x: Array) -> Array:
    """The `order`-th derivative of -log |sin(πx)|: a polynomial in c = π cot(πx), since c' = -(π² + c²)."""
    if order == 2:
        return _sine(x) ** -2
    polynomial = np.polynomial.Polynomial([0.0, -1.0])
    for _ in range(order - 1):
        polynomial = polynomial.deriv() * np.polynomial.Polynomial([-(math.pi**2), 0.0, -1.0])
    return horner(list(map(float, polynomial.coef)), math.pi * _sine(0.5 - abs(x)) / _sine(x))
