"""Run a user's program with faster special functions, and with derivatives where JAX's own are NaN."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxmle.numerics import special
from jaxmle.numerics.arrays import Array
from jaxmle.problem.program import Op


def _xlogy(x: Array, y: Array) -> Array:
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1, y))


def _xlog1py(x: Array, y: Array) -> Array:
    return x * jnp.log1p(jnp.where((x == 0) & (y == -1), 0, y))


_PRIMITIVES: dict[str, Callable[..., Array]] = {"lgamma": special.lgamma, "digamma": special.digamma}
# A count of zero at a mean of zero, or a saturated Bernoulli, has a derivative of 0 and not 0 / 0.
_RULES: dict[str, Callable[..., Array]] = {"_xlogy_jvp": _xlogy, "_xlog1py_jvp": _xlog1py}


def apply(op: Op, *values: Array) -> list[Array]:
    rule = str(op.signature.get("jvp_jaxpr_fun", "")).partition(" ")[0]
    substitute = _PRIMITIVES.get(op.name) or _RULES.get(rule)
    return [substitute(*values)] if substitute else op.bind(*values)
