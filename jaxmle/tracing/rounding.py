"""Run a program with its corners rounded, so that Newton's method can find a maximum that lies on one.

Every corner is a choice by the sign of some value s. Here that sign is s / (sqrt(s² + w²) + w), for a width w. Then
|s| becomes sqrt(s² + w²) - w, which is convex, however the program spells it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.kinks import corners, has_nested_kink, wraps_corner
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program
from jaxmle.tracing.substitutes import apply

_ROUNDED = frozenset({"abs", "sign", "ge", "gt", "le", "lt", "max", "min"})


def run_rounded(
    program: Program, inputs: Sequence[Array], reference: Sequence[Array], moving: int, share: Array
) -> list[Array]:
    """Run a program on `inputs`, of which the first `moving` vary, with the corners that those reach rounded.

    A corner's width is `share` times the root mean square of its s at the inputs `reference`. If `share` is negative,
    each sign is a constant: the slope of the rounded |s|, which is the kink's multiplier.
    """
    values = dict(enumerate(inputs)) | program.literals
    reference_values = dict(enumerate(reference)) | program.literals
    truths: dict[int, Array] = {}  # of the booleans, between 0 and 1
    chosen, reached = corners(program, range(moving)), program.downstream(range(moving))
    for op in program.ops:
        operands, references = [values[k] for k in op.inputs], [reference_values[k] for k in op.inputs]
        reference_values.update(zip(op.outputs, apply(op, *references), strict=True))
        results = apply(op, *operands)

        def step(s: Array, at_reference: Array) -> Array:
            """A rounded step in `s`, which rises from 0 to 1."""
            size = jnp.sqrt(jnp.mean(jnp.where(jnp.isfinite(at_reference), at_reference, 0) ** 2))
            width, bounded = abs(share) * jnp.where(size > 0, size, 1), jnp.where(jnp.isinf(s), 0, s)
            sign = jnp.where(
                jnp.isinf(s), jnp.sign(s), bounded / (jnp.sqrt(bounded**2 + width**2) + width * (share > 0))
            )
            return (1 + jnp.where(share < 0, jax.lax.stop_gradient(sign), sign)) / 2

        is_real = jnp.issubdtype(program.slots[op.inputs[0]].dtype, jnp.floating) if op.inputs else False
        if wraps_corner(op) and not reached.isdisjoint(op.inputs):
            results = run_rounded(op.bodies[0], operands, references, len(operands), share)
        elif op.outputs in chosen and is_real and op.name in ("abs", "sign"):
            results = [(2 * step(operands[0], references[0]) - 1) * (operands[0] if op.name == "abs" else 1)]
        elif op.outputs in chosen and is_real and op.name in _ROUNDED:
            above = step(operands[0] - operands[1], references[0] - references[1])
            first = above if op.name in ("ge", "gt", "max") else 1 - above
            if op.name in ("max", "min"):
                results = [_blend(first, operands[0], operands[1], results[0])]
            else:
                truths[op.outputs[0]] = first
        elif not truths.keys().isdisjoint(op.inputs):
            results = _with_truths(op, operands, truths, results)
        values.update(zip(op.outputs, results, strict=True))
    return [values[k] for k in program.outputs]


def is_roundable(program: Program, sources: Sequence[int]) -> bool:
    """Whether `run_rounded` reaches every corner that the sources do. It cannot follow a choice through an index."""
    chosen, reached = corners(program, sources), program.downstream(sources, blocked_by=["stop_gradient"])
    return (
        all(op.name in _ROUNDED for op in program.ops if op.outputs in chosen)
        and not any(jnp.issubdtype(program.slots[k].dtype, jnp.integer) for k in reached)
        and not has_nested_kink(program, sources)
    )


def _with_truths(op: Op, operands: Sequence[Array], truths: dict[int, Array], results: list[Array]) -> list[Array]:
    """Run an operation on booleans that are now `truths` between 0 and 1, given its exact `results`.

    A real result is returned in its rounded form. A boolean one is returned as it is, and added to `truths`.
    """
    soft = [truths.get(k, x) for k, x in zip(op.inputs, operands, strict=True)]
    is_real = jnp.issubdtype(results[0].dtype, jnp.floating)
    if op.name == "select_n" and len(operands) == 3 and is_real:
        return [_blend(soft[0], operands[2], operands[1], results[0])]
    if op.name == "convert_element_type" and is_real:
        return [soft[0].astype(results[0].dtype)]
    if op.name in ("and", "mul", "or", "not"):
        both = soft[0] * soft[-1]
        if op.name == "not":
            truths[op.outputs[0]] = 1 - soft[0]
        else:
            truths[op.outputs[0]] = sum(soft) - both if op.name == "or" else both
    elif op.name == "convert_element_type" or (op.facts.kind is OpKind.MOVE and len(operands) == len(results) == 1):
        truths[op.outputs[0]] = soft[0] if op.name == "convert_element_type" else op.bind(*soft)[0]
    return results


def _blend(weight: Array, first: Array, second: Array, exact: Array) -> Array:
    """Mix two cases, with `weight` on the first. Where either is not finite, the `exact` choice stays."""
    are_finite = jnp.isfinite(first) & jnp.isfinite(second)
    first, second = (jnp.where(are_finite, case, 0) for case in (first, second))
    return jnp.where(are_finite, second + weight * (first - second), exact)
