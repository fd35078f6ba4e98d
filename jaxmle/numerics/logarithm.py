"""Float64 logarithms in plain arithmetic, which vectorizes on a CPU where XLA calls the C library per element.

They are accurate to 2 units in the last place. They have no derivatives: substitute them after differentiating.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array

_ROOT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_MANTISSA_BITS = 52


def log(x: Array) -> Array:
    exponent, mantissa = _split(x)
    return _join(x, exponent, mantissa - 1)


def log1p(x: Array) -> Array:
    exponent, mantissa = _split(1 + x)
    return _join(1 + x, exponent, jnp.where(exponent == 0, x, mantissa - 1))


def _split(x: Array) -> tuple[Array, Array]:
    """x as 2**exponent times a mantissa between the square roots of 1/2 and 2."""
    bits = jax.lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    return exponent.astype(np.int32), jax.lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), np.float64)


def _join(x: Array, exponent: Array, excess: Array) -> Array:
    """The logarithm of x from log(1 + excess) = 2 artanh(s), with s = excess / (2 + excess) below 0.172."""
    s = excess / (2 + excess)
    square, series = s * s, 2 / 21
    for power in range(19, 1, -2):
        series = series * square + 2 / power
    result = exponent * np.log(2) + (excess - s * (excess - square * series))
    return jnp.where(x > 0, jnp.where(x < np.inf, result, x), jnp.where(x == 0, -np.inf, np.nan))
