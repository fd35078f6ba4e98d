"""Replace some equations of a jaxpr, at any depth. An equation is JAX's record of one operation.

Whatever does not change stays the same object, so that JAX's caches still know it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

# Gives an equation's replacement, or None to have the jaxprs inside it rewritten.
Rewrite = Callable[[JaxprEqn], JaxprEqn | None]


def rewritten(value: Any, rule: Rewrite) -> Any:
    """Apply `rule` to every equation in `value`, which is a jaxpr or any parameter of an operation."""
    if isinstance(value, Jaxpr):
        equations = [rule(equation) or inside(equation, rule) for equation in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        return value if (jaxpr := rewritten(value.jaxpr, rule)) is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple) and not _are_same(parts := [rewritten(part, rule) for part in value], value):
        return getattr(value, "_make", tuple)(parts)
    return value


def inside(equation: JaxprEqn, rule: Rewrite) -> JaxprEqn:
    """Apply `rule` within the bodies of an equation, such as a loop, but not to the equation itself."""
    params = {key: rewritten(value, rule) for key, value in equation.params.items()}
    return equation if _are_same(params.values(), equation.params.values()) else equation.replace(params=params)


def as_call(equation: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """An equation with the same inputs and outputs that runs `function`."""
    (call,) = jax.make_jaxpr(jax.jit(lambda *values: function(*values), keep_unused=True, inline=False))(
        *(atom.aval for atom in equation.invars)
    ).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def has_operation(jaxpr: Jaxpr, name: str) -> bool:
    """Whether an operation of this name occurs, at any depth."""
    return any(
        equation.primitive.name == name or any(has_operation(body, name) for body in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _are_same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
