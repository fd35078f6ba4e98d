"""Replace some equations of a jaxpr, at any depth. What does not change stays the object that JAX knows."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params


def rewritten(value: Any, rule: Callable[[Any], Any]) -> Any:
    """A jaxpr or an operation's parameter. `rule` gives an equation's replacement, or None to look inside it."""
    if isinstance(value, Jaxpr):
        equations = [rule(own) or inside(own, rule) for own in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        return value if (jaxpr := rewritten(value.jaxpr, rule)) is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple) and not _are_same(parts := [rewritten(own, rule) for own in value], value):
        return getattr(value, "_make", tuple)(parts)
    return value


def inside(equation: Any, rule: Callable[[Any], Any]) -> Any:
    own = {key: rewritten(value, rule) for key, value in equation.params.items()}
    return equation if _are_same(own.values(), equation.params.values()) else equation.replace(params=own)


def as_call(equation: Any, function: Callable[..., Any]) -> Any:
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
