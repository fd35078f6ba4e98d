"""Elementary functions whose values and derivatives keep their relative accuracy at zero and in the tails."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.promotion import standard_promotion

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_NEAR_ZERO, _TERMS = 0.125, 18  # where power series take over from formulas that cancel, and how many terms that needs
_FAR = -10.0  # where the asymptotic series of the normal tail reaches rounding error


# One operation stands for each derivative of a special function, so that tracing never enters its formula.
_special = Primitive("special")
_special.def_impl(lambda x, formula, order: _eager(x, formula, order))
_special.def_abstract_eval(lambda x, **_: x.update(weak_type=False))
ad.defjvp(_special, lambda dx, x, formula, order: lax.mul(dx, _special.bind(x, formula=formula, order=order + 1)))
batching.defvectorized(_special)
_spelled_out = standard_promotion()(lambda x, formula, order: formula(order, x))
mlir.register_lowering(_special, mlir.lower_fun(_spelled_out, multiple_results=False))
_eager: Callable[..., Array] = jax.jit(_spelled_out, static_argnums=(1, 2))


def with_derivatives(formula: Callable[[int, Array], Array]) -> Callable[..., Array]:
    """Turn `formula(order, x)`, the `order`-th derivative of an elementwise function, into that function.

    Autodiff then steps from one order to the next. Graphs stay small, and a formula may select away infinities
    without making its derivatives NaN. It must run on NumPy's arrays as on JAX's.
    """

    def evaluate(x: ArrayLike, order: int = 0) -> Array:
        dtype = jnp.result_type(x, float)
        widened = jnp.asarray(x, jnp.promote_types(dtype, jnp.float32))
        return _special.bind(widened, formula=formula, order=order).astype(dtype)

    evaluate.__doc__ = formula.__doc__
    return evaluate


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, constant first. `jnp.polyval` would trace a loop."""
    total: Any = coefficients[-1]  # A constant polynomial stays a number, which broadcasts.
    for coefficient in coefficients[-2::-1]:
        total = total * x
        total += coefficient  # in place on the host
    return total


def power(x: Array, y: int) -> Array:
    """x to the whole power y, by products. Past a square NumPy would call `pow`, which takes twenty times as long."""
    if y < 0:
        return 1 / power(x, -y)
    if y < 2:
        return x if y else namespace(x).ones_like(x)
    half = power(x, y // 2)
    return half * half * x if y % 2 else half * half


def _eulerian(degree: int, x: Array) -> Array:
    """The Eulerian polynomial A, for which the sum of k^degree x^k over k from 1 is x A(x) / (1 - x)^(degree + 1)."""
    count = lambda k: sum((-1) ** j * math.comb(degree + 1, j) * (k + 1 - j) ** degree for j in range(k + 1))
    return horner([count(k) for k in range(max(degree, 1))], x)


@with_derivatives
def softplus(order: int, x: Array) -> Array:
    """log(1 + exp(x))."""
    xp = namespace(x)
    if order == 1 and xp is np:  # It has half the passes. Compiled, all orders share the exponential below.
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-x))
    small = xp.exp(-abs(x))
    if order == 0:
        return xp.maximum(x, 0) + xp.log1p(small)
    if order == 1:
        return xp.maximum(small, x >= 0) / (1 + small)
    value = (small if order == 2 else small * _eulerian(order - 1, -small)) / power(1 + small, order)
    return xp.where(x < 0, value, -value) if order % 2 else value


def log_sigmoid(x: Array) -> Array:
    """log(1 / (1 + exp(-x)))."""
    return -softplus(-x)


@with_derivatives
def exp_remainder(order: int, x: Array) -> Array:
    """exp(x) - 1 - x."""
    xp = namespace(x)
    if order > 0:
        return xp.expm1(x) if order == 1 else xp.exp(x)
    series = x * x * horner([1 / math.factorial(k) for k in range(2, 12)], x)
    return xp.where(abs(x) < _NEAR_ZERO, series, xp.expm1(x) - xp.minimum(x, 1e3))


@with_derivatives
def log1p_ratio(order: int, x: Array) -> Array:
    """log(1 + x) / x, which is 1 at zero."""
    xp = namespace(x)
    value = xp.log1p(x) / x
    if order == 0:
        return xp.where(x == 0, 1.0, value)
    for k in range(1, order + 1):
        value = (math.factorial(k - 1) * (-1) ** (k - 1) / power(1 + x, k) - k * value) / x
    series = [(-1) ** k * math.perm(k, order) / (k + 1) for k in range(order, order + _TERMS)]
    return xp.where(abs(x) < _NEAR_ZERO, horner(series, x), value)


@with_derivatives
def expm1_ratio(order: int, x: Array) -> Array:
    """(exp(x) - 1) / x, which is 1 at zero."""
    xp = namespace(x)
    value = xp.expm1(x) / x
    for k in range(1, order + 1):
        value = (xp.exp(x) - k * value) / x
    series = [1 / (math.factorial(k) * (k + order + 1)) for k in range(_TERMS)]
    return xp.where(abs(x) < 1, horner(series, x), value)


@with_derivatives
def log1mexp(order: int, x: Array) -> Array:
    """log(1 - exp(x)), for x that is not positive."""
    xp = namespace(x)
    part, rest = xp.exp(x), -xp.expm1(x)
    if order == 0:
        return xp.where(x > -math.log(2), xp.log(rest), xp.log1p(-part))
    # Where the value is -inf, a finite derivative lets a caller select it away.
    return xp.where(x == 0, 0.0, -part * _eulerian(order - 1, part) / power(rest, order))


def both_tails(is_upper: Array, log_tail: Array) -> tuple[Array, Array]:
    """The logs of the areas below and above a point, from `log_tail`, which is the one above where `is_upper`."""
    rest = log1mexp(log_tail)
    return jnp.where(is_upper, rest, log_tail), jnp.where(is_upper, log_tail, rest)


def log_cloglog(x: Array) -> Array:
    """log(1 - exp(-exp(x))): the log-probability of an event whose cumulative hazard has logarithm x."""
    hazard = jnp.exp(jnp.where(x > 7, 7.0, x))  # beyond that the result underflows
    rare = hazard < 0.05
    series = horner([0.0, 1 / 24, -1 / 2880, 1 / 181440], hazard * hazard) - hazard / 2
    return jnp.where(rare, x + series, log1mexp(-jnp.where(rare, 1.0, hazard)))


@with_derivatives
def log_ndtr(order: int, x: Array) -> Array:
    """The log of the standard normal distribution function."""
    xp = namespace(x)
    near, far = xp.clip(x, _FAR, 40.0), _far_log_ndtr(order, xp.minimum(x, _FAR))  # Past 40 the density underflows.
    tail = 0.5 * _erfc(abs(near) / math.sqrt(2))
    if order == 0:
        return xp.where(x < _FAR, far, xp.where(x < 0, xp.log(tail), xp.log1p(-tail)))
    # The slope r has r' = -r (x + r), and Leibniz's rule gives the rest.
    slopes = [xp.exp(-0.5 * near * near - HALF_LOG_2PI) / xp.where(x < 0, tail, 1 - tail)]
    for n in range(order - 1):
        sums = [slope + (near if k == 0 else k == 1) for k, slope in enumerate(slopes)]
        slopes.append(-sum(math.comb(n, k) * slopes[k] * sums[n - k] for k in range(n + 1)))
    return xp.where(x < _FAR, far, slopes[-1])


def _erfc(x: Array) -> Array:
    if namespace(x) is not np:
        return lax.erfc(x)
    from scipy import special  # It takes longer to import than a small model takes to fit.

    return special.erfc(x)


def _far_log_ndtr(order: int, x: Array) -> Array:
    """`log_ndtr` far in the lower tail, by the series of the log of Mills' ratio, differentiated term by term."""
    inverse = 1 / x
    terms = [term * math.prod(range(-2 * k, -2 * k - order, -1)) for k, term in enumerate(_log_mills_series())]
    if order == 0:
        return -0.5 * x * x - HALF_LOG_2PI - namespace(x).log(-x) + horner(terms, inverse * inverse)
    terms[0] = (-1) ** order * math.factorial(order - 1)
    return power(inverse, order) * horner(terms, inverse * inverse) - (x if order == 1 else order == 2)


@cache
def _log_mills_series() -> list[float]:
    """The coefficients, in powers of 1 / x², of the log of 1 - 1 / x² + 3 / x⁴ - ..."""
    mills, logs = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(_TERMS)], [0.0]
    for n in range(1, _TERMS):
        logs.append(mills[n] - sum(k * logs[k] * mills[n - k] for k in range(n)) / n)
    return logs
