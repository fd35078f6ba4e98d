"""Guard the derivatives of values that are singular whatever the parameters, such as a power of a zero dose.

Such a value is constant, but the chain rule gives NaN for its slope. It is recognized by running the program at a
second point nearby.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.promotion import callers_promotion, standard_promotion
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program, flatten, smooth
from jaxmle.tracing.taylor import differentiated_for

_STEEP_AT_ZERO = frozenset({"cbrt", "pow", "sqrt"})
# These may have no slope where all their inputs are zero, as an angle or an entropy has none.
_SINGULAR_AT_ORIGIN = frozenset({"atan2", "custom_jvp_call"})
_SINGULAR = _STEEP_AT_ZERO | {"atan2", "div", "log", "log1p", "rsqrt"}


def may_be_singular(program: Program) -> bool:
    """Whether a program has an operation whose slope can be infinite, such as a root or a logarithm."""
    return any(op.name in _SINGULAR for op in program.ops)


def has_powers(program: Program, sources: Iterable[int]) -> bool:
    """Whether the sources reach the base of a power.

    A power of zero has finite derivatives for some exponents, so one point may not show that it is singular.
    """
    moving = program.downstream(sources)
    powers = {op.outputs[0] for op in program.ops if op.name == "pow" and op.inputs[0] in moving}
    return bool(powers and powers & differentiated_for(program, program.outputs))


def without_singular_slopes(loglik: Callable[[Any, Any], Array], by_entry: bool = True) -> Callable[[Any, Any], Array]:
    """The same function, in which a singular value is a constant if it stays the same when all the parameters move.

    Unless `by_entry`, the entries of an array move alike, as those that stand for rows must.
    """

    @standard_promotion()
    def guarded(params: Any, data: Any) -> Array:
        leaves, structure = jax.tree.flatten(params)
        with callers_promotion():
            closed = jax.make_jaxpr(lambda values: loglik(jax.tree.unflatten(structure, values), data))(leaves)
        program, captured = flatten(closed)
        moving = program.downstream(range(len(leaves)))
        values = dict(enumerate([*leaves, *captured])) | program.literals
        nearby = values | {k: _nudged(k, leaf, by_entry) for k, leaf in enumerate(leaves)}
        for op in program.ops:
            bind = op.bind if op.is_corner or op.bodies else smooth(op.bind)
            operands = [values[k] for k in op.inputs]
            if moving.isdisjoint(op.inputs) or op.is_effect:
                results = nearby_results = bind(*operands)
            else:
                nearby_results = bind(*(inputs := [nearby[k] for k in op.inputs]))
                is_real = all(jnp.issubdtype(program.slots[k].dtype, np.floating) for k in (*op.inputs, *op.outputs))
                results = (
                    [_guard(op, bind, operands, inputs, *nearby_results)]
                    if is_real and _is_elementwise(op)
                    else bind(*operands)
                )
            values.update(zip(op.outputs, results, strict=True))
            nearby.update(zip(op.outputs, nearby_results, strict=True))
        return values[program.outputs[0]]

    return guarded


def _nudged(number: int, leaf: Array, by_entry: bool) -> Array:
    """Move the parameter array with this number slightly, as a constant. A symmetric matrix stays symmetric."""
    entries = np.arange(leaf.size).reshape(leaf.shape) if by_entry else np.zeros(())
    shifts = 1e-7 * (1.5 + np.cos(number + 0.7 * entries))
    shifts = (shifts + shifts.mT) / 2 if shifts.ndim > 1 and leaf.shape[-1] == leaf.shape[-2] else shifts
    return jax.lax.stop_gradient(leaf) * (1 + shifts) + 1e-5 * shifts


def _is_elementwise(op: Op) -> bool:
    if op.name == "custom_jvp_call":
        return len(op.outputs) == 1 and all(
            inner.facts.kind is OpKind.ELEMENTWISE or inner.facts.is_view or inner.name == op.name
            for inner in op.bodies[0].walk()
        )
    return op.facts.kind is OpKind.ELEMENTWISE and not op.facts.is_corner


def _guard(
    op: Op, bind: Callable[..., list[Array]], operands: list[Array], nearby: list[Array], nearby_result: Array
) -> Array:
    """Run an elementwise operation, with zero slope in the elements that are singular and the same nearby."""
    is_singular = jnp.isinf(nearby_result) | ((nearby[0] == 0) & (op.name in _STEEP_AT_ZERO))
    if op.name in _SINGULAR_AT_ORIGIN:
        is_singular |= reduce(jnp.logical_and, (values == 0 for values in nearby))
    for values in nearby:
        is_singular |= jnp.isinf(values)
    is_constant = is_singular & (bind(*map(jax.lax.stop_gradient, operands))[0] == nearby_result)
    if op.name == "custom_jvp_call" and any(np.shape(values) != nearby_result.shape for values in operands):
        return bind(*operands)[0]
    return jnp.where(is_constant, nearby_result, bind(*(jnp.where(is_constant, 0.5, values) for values in operands))[0])
