"""Run a user's program with faster special functions, and with right derivatives where JAX's own fail."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.scipy.special import xlogy

from jaxmle.numerics import special
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import softplus
from jaxmle.numerics.incomplete import log_beta_tails, log_gamma_tails
from jaxmle.tracing.equations import as_call, inside, rewritten
from jaxmle.tracing.program import PLAIN_CALLS, Op, flatten, smooth

# JAX's rules square a denominator. Past 1e154 that silently drops a term: log(1 + exp(x)) gets a curvature of 1
# from x = 355 on. These rules never form the square, nor 1 / x, which XLA flushes to zero for the largest numbers.


@jax.custom_jvp
def _four_over(x: Array) -> Array:
    return 4 / x


@_four_over.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = _four_over(*primals)
    return result, (tangents[0] * -0.25 * result) * result


_divide = jax.custom_jvp(lambda a, b: jax.lax.div(a, b))
_log = jax.custom_jvp(lambda x: jax.lax.log(x))
_log1p = jax.custom_jvp(lambda x: jax.lax.log1p(x))
_log.defjvp(lambda primals, tangents: (_log(*primals), tangents[0] * 0.25 * _four_over(*primals)))
_log1p.defjvp(lambda primals, tangents: (_log1p(*primals), tangents[0] * 0.25 * _four_over(1 + primals[0])))


@partial(_divide.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    result = _divide(*primals)
    da, db = tangents
    if isinstance(db, SymbolicZero):
        change = da
    elif isinstance(da, SymbolicZero):
        change = -result * db
    else:
        change = da - result * db
    return result, change * 0.25 * _four_over(primals[1])


_power = jax.custom_jvp(lambda x, y: jax.lax.pow(x, y))


@partial(_power.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """The slope of x ** 0 is 0 at x = 0 too, so a whole power has all its derivatives there, and not 0 times inf."""
    x, y = primals
    dx, dy = tangents
    result = _power(x, y)
    changes = []
    if not isinstance(dx, SymbolicZero):
        exponent = jnp.asarray(y, result.dtype)
        changes.append(dx * (exponent * _power(jnp.where((x == 0) & (y == 0), 1, x), exponent - 1)))
    if not isinstance(dy, SymbolicZero):
        changes.append(dy * (_log(jnp.where(x == 0, 1, x)) * result))
    return result, sum(changes[1:], changes[0])


def _is_void(x: Array, y: Array) -> Array:
    """Where x log(y) is 0 although the logarithm is not finite. Its derivative is then 0 too, and not 0 / 0."""
    return (x == 0) & ((y <= 0) | (y == np.inf) if _keeps_nan() else ~((y > 0) & (y < np.inf)))


@cache
def _keeps_nan() -> bool:
    """Whether this JAX takes xlogy(0, NaN) for NaN, as SciPy does. Older ones look at x alone, and give 0."""
    program = flatten(jax.make_jaxpr(xlogy)(np.float32(0), np.float32(0)))[0]
    return any(op.name == "or" for op in program.walk())


def _xlogy(x: Array, y: Array) -> Array:
    return x * _log(jnp.where(_is_void(x, y), 1.0, y))


def _xlog1py(x: Array, y: Array) -> Array:
    return x * _log1p(jnp.where(_is_void(x, 1 + y), 0.0, y))


def _logaddexp(a: Array, b: Array) -> Array:
    """Compute log(exp(a) + exp(b)) and all its derivatives with one exponential, where JAX's rule takes three."""
    for zero, other in ((a, b), (b, a)):
        if not isinstance(zero, jax.Array) and not np.ndim(zero) and zero == 0:
            return softplus(other)
    gap = jnp.where((a == b) & jnp.isinf(a), 0.0, a - b)
    return jnp.where(gap > 0, a, b) + softplus(jnp.where(gap > 0, -gap, gap))


def _gamma_tail(side: int, shape: Array, x: Array) -> Array:
    """The regularized incomplete gamma function: the lower tail for `side` 0, and the upper for 1.

    JAX's version has no second derivative in the shape.
    """
    shape, x = jnp.broadcast_arrays(shape, x)
    is_inside = _is_positive(shape) & _is_positive(x)
    tail = jnp.exp(log_gamma_tails(jnp.where(is_inside, shape, 1.0), jnp.log(jnp.where(is_inside, x, 1.0)))[side])
    # Elsewhere all the mass lies on one side of x, unless both are 0 or both infinite.
    is_defined = (shape >= 0) & (x >= 0) & (shape != x)
    return jnp.where(is_inside, tail, jnp.where(is_defined, (x > shape) ^ bool(side), np.nan))


def _beta_tail(a: Array, b: Array, x: Array) -> Array:
    """The regularized incomplete beta function. JAX's version has no derivative in the shapes `a` and `b`."""
    a, b, x = jnp.broadcast_arrays(a, b, x)
    is_inside = _is_positive(a) & _is_positive(b) & (x > 0) & (x < 1)
    *shapes, point = (jnp.where(is_inside, value, 0.5) for value in (a, b, x))
    tail = jnp.exp(log_beta_tails(*shapes, jnp.log(point) - jnp.log1p(-point))[0])
    # A shape of 0 or infinity puts all the mass at one end, unless both shapes are such.
    is_defined = (a >= 0) & (b >= 0) & ((a != b) | _is_positive(a)) & (x >= 0) & (x <= 1)
    is_below = (x == 1) | ((x > 0) & (a < b))
    return jnp.where(is_inside, tail, jnp.where(is_defined, is_below, np.nan))


def _is_positive(x: Array) -> Array:
    return (x > 0) & (x < np.inf)


_SUBSTITUTES: dict[str, Callable[..., Array]] = {
    "div": _divide,
    "log": _log,
    "log1p": _log1p,
    "pow": _power,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "igamma": partial(_gamma_tail, 0),
    "igammac": partial(_gamma_tail, 1),
    "regularized_incomplete_beta": _beta_tail,
}


# Those for which JAX's own derivative is missing or NaN, and not only slower or less exact.
_NEEDED = frozenset({"igamma", "igammac", "pow", "regularized_incomplete_beta"})


def with_substitutes_inside(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Put the substitutes that derivatives need into loops, branches and checkpoints, which `apply` does not enter."""

    def substituted(equation: JaxprEqn) -> JaxprEqn | None:
        name = equation.primitive.name
        if name == "custom_jvp_call":  # Its body is never differentiated.
            return equation
        return as_call(equation, smooth(_SUBSTITUTES[name])) if name in _NEEDED else None

    def entered(equation: JaxprEqn) -> JaxprEqn | None:
        if equation.primitive.name in ("checkpoint", "cond", "remat2", "scan", "while"):
            return inside(equation, substituted)
        return None if equation.primitive.name in PLAIN_CALLS else equation

    return rewritten(closed, entered)


# The substitutes for JAX's composite functions, by the names of their derivative rules.
_BY_RULE = {"_logaddexp_jvp": _logaddexp, "_xlogy_jvp": _xlogy, "_xlog1py_jvp": _xlog1py}


def has_substitute(op: Op) -> bool:
    """Whether this is one of JAX's composite functions whose substitute runs at any shapes."""
    return len(op.inputs) == 2 and op.jax_rule_name in _BY_RULE


def is_shift_invariant(op: Op) -> bool:
    """Whether this is JAX's `logsumexp` or `softmax`, whose rule is the derivative of its body at a fixed maximum."""
    return op.jax_rule_name.startswith(("_logsumexp", "_softmax")) and len(op.inputs) == op.bodies[0].arity


def apply(op: Op, *values: Array) -> list[Array]:
    """Run an operation, or its substitute if it has one and its operands are real."""
    substitute = _BY_RULE[op.jax_rule_name] if has_substitute(op) else _SUBSTITUTES.get(op.name)
    if substitute is None or not jnp.issubdtype(jnp.result_type(*values), jnp.floating):
        return op.bind(*values)
    return [substitute(*values)]
