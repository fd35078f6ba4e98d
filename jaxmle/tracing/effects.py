"""What a user's function may do besides compute: show values, and call Python in double precision."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.operations import OpKind, operation

CALLBACKS = frozenset({"debug_callback", "debug_print", "pure_callback"})

_ADVICE = {
    "check": "calls checkify.check, which would stop the search at any trial point that fails it. Return NaN or -inf "
    "there instead, or constrain the parameter",
    "io_callback": "calls io_callback, but it is evaluated many times, and must give the same value each time. Use "
    "jax.debug.callback to watch values, or jax.pure_callback to compute them",
}
_ADVICE |= dict.fromkeys(
    ["addupdate", "get", "new_ref", "swap"],
    "uses a mutable array (jax.new_ref), which a fit cannot follow. Use x = x.at[...].add(...) on a plain array, and "
    "the carry of a loop, instead",
)


def require_pure(jaxpr: Jaxpr, name: str) -> None:
    """Refuse any effect but those of `jax.debug`, which a program keeps."""
    for equation in (equation for equation in jaxpr.eqns if equation.effects):
        primitive, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        for body in bodies:
            require_pure(body, name)
        if not bodies and not (operation(primitive).kind is OpKind.EFFECT and equation.params.get("debug", True)):
            advice = _ADVICE.get(primitive, f"has a side effect (`{primitive}`), and must be a pure function")
            raise ValueError(f"{name} {advice}.")


def in_double_precision(equation: JaxprEqn) -> JaxprEqn:
    """Rewrite an equation of the `CALLBACKS`, so that its 64-bit values travel as pairs of 32-bit words.

    XLA may call back on a thread of its own, where JAX is in single precision and would round them.
    """
    types, results = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
    if not any(map(_is_wide, types + results)):
        return equation
    params, is_pure = equation.params, equation.primitive.name == "pure_callback"

    def on_host(*words: Array) -> Any:
        with jax.enable_x64():
            values = _unpacked([np.array(array, order="C") for array in words], types)
            if not is_pure:
                return equation.primitive.bind(*values, **params)
            returned = map(np.asarray, params["callback"](*map(jax.device_put, values)))
            return _packed(
                [np.array(x, kind.dtype, order="C") for x, kind in zip(returned, results, strict=True)], results
            )

    def call(*values: Array) -> list[Array]:
        words = _packed(list(map(jnp.asarray, values)), types)
        if not is_pure:
            jax.debug.callback(on_host, *words, ordered=any("Ordered" in type(e).__name__ for e in equation.effects))
            return []
        shapes = jax.eval_shape(lambda *arrays: _packed(arrays, results), *results)
        return _unpacked(jax.pure_callback(on_host, shapes, *words, vmap_method=params["vmap_method"]), results)

    (replacement,) = jax.make_jaxpr(jax.jit(call))(*types).eqns
    return replacement.replace(invars=equation.invars, outvars=equation.outvars)


def _is_wide(kind: Any) -> bool:
    return kind.dtype in (np.float64, np.int64, np.uint64, np.complex128)


def _packed(arrays: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    """View each 64-bit array as 32-bit words along a new last axis. `_unpacked` undoes this."""
    return [x[..., None].view(np.uint32) if _is_wide(kind) else x for x, kind in zip(arrays, types, strict=True)]


def _unpacked(arrays: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    return [x.view(kind.dtype)[..., 0] if _is_wide(kind) else x for x, kind in zip(arrays, types, strict=True)]
