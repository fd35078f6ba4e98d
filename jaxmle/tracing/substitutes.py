"""Run a user's program with faster special functions, and with right derivatives where JAX's own fail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxmle.numerics import special
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import softplus
from jaxmle.tracing.program import Op

# JAX's rules square a denominator. Past 1e154 that silently drops a term: log(1 + exp(x)) gets a curvature of 1
# from x = 355 on. These rules never form the square.


@jax.custom_jvp
def _reciprocal(x: Array) -> Array:
    return 1 / x


@_reciprocal.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = _reciprocal(*primals)
    return result, -(tangents[0] * result) * result


_divide = jax.custom_jvp(lambda a, b: jax.lax.div(a, b))
_log = jax.custom_jvp(lambda x: jax.lax.log(x))
_log1p = jax.custom_jvp(lambda x: jax.lax.log1p(x))
_log.defjvp(lambda primals, tangents: (_log(*primals), tangents[0] * _reciprocal(*primals)))
_log1p.defjvp(lambda primals, tangents: (_log1p(*primals), tangents[0] * _reciprocal(1 + primals[0])))


@partial(_divide.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    result, (da, db) = _divide(*primals), tangents
    change = da if isinstance(db, SymbolicZero) else -result * db if isinstance(da, SymbolicZero) else da - result * db
    return result, change * _reciprocal(primals[1])


def _xlogy(x: Array, y: Array) -> Array:
    return x * _log(jnp.where((x == 0) & (y == 0), 1.0, y))


def _xlog1py(x: Array, y: Array) -> Array:
    return x * _log1p(jnp.where((x == 0) & (y == -1), 0.0, y))


def _logaddexp(a: Array, b: Array) -> Array:
    """With one exponential for the value and all its derivatives, where JAX's rule takes three."""
    gap = jnp.where((a == b) & jnp.isinf(a), 0.0, a - b)
    return jnp.where(gap > 0, a, b) + softplus(jnp.where(gap > 0, -gap, gap))


_SUBSTITUTES: dict[str, Callable[..., Array]] = {
    "div": _divide,
    "log": _log,
    "log1p": _log1p,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "_logaddexp_jvp": _logaddexp,
    # A count of zero at a mean of zero, or a saturated Bernoulli, has a derivative of 0 and not 0 / 0.
    "_xlogy_jvp": _xlogy,
    "_xlog1py_jvp": _xlog1py,
}


def apply(op: Op, *values: Array) -> list[Array]:
    substitute = _SUBSTITUTES.get(str(op.signature.get("jvp_jaxpr_fun", op.name)).partition(" ")[0])
    if substitute is None or not jnp.issubdtype(jnp.result_type(*values), jnp.floating):
        return op.bind(*values)
    return [substitute(*values)]
