"""Give forward derivatives of any order to functions that JAX differentiates in reverse only."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import ode
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.equations import as_call, has_operation, inside, rewritten
from jaxmle.tracing.program import Program, body_of
from jaxmle.tracing.substitutes import apply

# Counted from the end of what odeint's loop carries. The loop is known by its shape, and tested on each JAX.
_STEP_SIZE = -3


def with_forward_odeint(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Differentiate odeint's own steps, at the sizes that it chose. Its adjoint would nest a solver for each order."""

    def rule(equation: JaxprEqn) -> JaxprEqn | None:
        if (
            equation.primitive.name == "custom_vjp_call"
            and equation.params["bwd"].debug_info.func_filename == ode.__file__
        ):
            return as_call(equation, _as_function(rewritten(body_of(equation.params), _with_steps_held)))
        if equation.primitive.name == "jit" and equation.params["name"] == "diffeqsolve":
            # A checkpoint keeps diffrax's solver and its many checks in one piece, which can become one `Flow`.
            return as_call(equation, jax.checkpoint(_as_function(body_of(equation.params)), prevent_cse=False))
        return None

    return rewritten(closed, rule)


def with_forward_rules(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Each `custom_vjp` becomes a `custom_jvp`, whose rule is the reverse derivative of the user's."""

    def rule(equation: JaxprEqn) -> JaxprEqn | None:
        if equation.primitive.name != "custom_vjp_call":
            return None
        return as_call(equation, _forward(inside(equation, rule)))

    return rewritten(closed, rule)


def has_reverse_rules(jaxpr: Jaxpr) -> bool:
    return has_operation(jaxpr, "custom_vjp_call")


def undifferentiable(program: Program, sources: Sequence[int]) -> str | None:
    """Name the first operation that has no second derivative in the `sources`, with JAX's reason; or return None."""
    moving = program.downstream(sources, blocked_by=["stop_gradient"])
    for op in program.ops:
        types = [program.slots[k].abstract for k in op.inputs]
        which = [n for n, k in enumerate(op.inputs) if k in moving and jnp.issubdtype(types[n].dtype, np.inexact)]
        try:
            if which:
                jax.eval_shape(partial(_along, partial(_along, partial(apply, op), which), which), *types)
        except Exception as error:
            bodies = op.bodies if op.name in ("cond", "scan", "while") else ()
            for body in bodies:
                if culprit := undifferentiable(body, range(body.arity)):
                    return culprit
            reason = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
            return f"`{op.name}` ({reason})"
    return None


def _along(function: Callable[..., Any], which: Sequence[int], *values: Array) -> list[Array]:
    """Differentiate `function` in its arguments at positions `which`, in the direction of their values."""
    at = tuple(values[k] for k in which)
    changes = jax.jvp(of_some(function, which, values), at, at)[1]
    return [change for change in changes if change.dtype != jax.dtypes.float0]


def of_some(function: Callable[..., Any], which: Sequence[int], values: Sequence[Array]) -> Callable[..., Any]:
    """Return `function` as one of its arguments at positions `which`, with the others held at `values`."""
    return lambda *chosen: function(*(dict(enumerate(values)) | dict(zip(which, chosen, strict=True))).values())


def _as_function(closed: ClosedJaxpr) -> Callable[..., list[Array]]:
    return partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)


def _with_steps_held(equation: JaxprEqn) -> JaxprEqn | None:
    """Rewrite odeint's loop so that no derivative passes through its step size."""
    if equation.primitive.name != "while":
        return None
    body = equation.params["body_jaxpr"]

    def step(*values: Array) -> list[Array]:
        held = [*values[:_STEP_SIZE], jax.lax.stop_gradient(values[_STEP_SIZE]), *values[_STEP_SIZE + 1 :]]
        return _as_function(body)(*held)

    return equation.replace(params=equation.params | {"body_jaxpr": jax.make_jaxpr(step)(*body.in_avals)})


def _forward(equation: JaxprEqn) -> Callable[..., list[Array]]:
    """Turn a `custom_vjp` call into a function with a forward rule.

    The user's rule is the linear map v -> J'v, for the Jacobian J. Its reverse derivative is therefore t -> Jt.
    """
    function = jax.custom_jvp(lambda *values: _as_function(body_of(equation.params))(*values))
    bind = lambda *values: equation.primitive.bind(*values, **equation.primitive.get_bind_params(equation.params))

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        which = [
            k for k, tangent in enumerate(tangents) if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        ]

        def both(primals: Sequence[Array], changes: tuple[Array, ...]) -> Any:
            results, transposed = jax.vjp(of_some(bind, which, primals), *(primals[k] for k in which))
            return results, jax.vjp(transposed, jax.tree.map(jnp.zeros_like, results))[1](changes)[0]

        arguments = primals, tuple(tangents[k] for k in which)
        closed, shapes = jax.make_jaxpr(both, return_shape=True)(*arguments)
        values = _as_function(with_forward_rules(closed))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    function.defjvp(rule, symbolic_zeros=True)
    return function
