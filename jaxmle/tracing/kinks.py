"""Whether a program may have a kink or a jump in its parameters, which the verdict must then look for."""

from collections.abc import Callable, Iterable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.program import Op, Program, flatten

# JAX's functions that choose between formulas only where these join smoothly, each with a primitive that it uses.
_SMOOTH_IN_JAX: tuple[tuple[str, Callable[[Array], Array]], ...] = (
    ("erfc", special.ndtr),
    ("erfc", special.log_ndtr),
    ("lgamma", lambda x: special.betaln(x, x)),
    ("reduce_max", special.logsumexp),
    ("reduce_max", lambda x: special.logsumexp(x, b=x)),
    ("round", jnp.sinc),
)


def has_kink(program: Program, sources: Iterable[int]) -> bool:
    """Whether one of the inputs numbered `sources` reaches a choice or a corner, such as `abs` or a comparison.

    A custom derivative is taken to vouch for smoothness, unless it only wraps a corner, as relu's does.
    """
    ops = _moving(program, sources := list(sources))
    return any(map(wraps_corner, ops)) or has_nested_kink(program, sources) or bool(corners(program, sources))


def has_nested_kink(program: Program, sources: Iterable[int]) -> bool:
    """Whether a source reaches a loop or a branch with a corner inside."""
    nested = (body for op in _moving(program, sources) if op.name != "custom_jvp_call" for body in op.bodies)
    return any(has_kink(body, _floats(body)) for body in nested)


def wraps_corner(op: Op) -> bool:
    """Whether an operation is a corner under a custom derivative, as `jax.nn.relu` is."""
    return (
        op.name == "custom_jvp_call"
        and len(op.bodies[0].ops) <= 2
        and has_kink(op.bodies[0], range(op.bodies[0].arity))
    )


def corners(program: Program, sources: Iterable[int]) -> set[tuple[int, ...]]:
    """The outputs of the operations, outside any loop, that put a corner between a source and the result."""
    outputs = {op.outputs for op in _moving(program, sources) if op.is_corner}
    for name, function in _SMOOTH_IN_JAX:
        if outputs and any(op.name == name for op in program.ops):
            outputs -= _made_by(function, program)
    return outputs


def _moving(program: Program, sources: Iterable[int]) -> list[Op]:
    """List the operations through which derivatives pass from the sources to the outputs."""
    moving = program.downstream(sources, blocked_by=["stop_gradient"])
    ignored = [op.outputs[0] for op in program.ops if op.name == "stop_gradient" or op.is_effect]
    matters = program.needs(program.outputs, ignored)[1]
    return [op for op in program.ops if not moving.isdisjoint(op.inputs) and not matters.isdisjoint(op.outputs)]


def _made_by(function: Callable[[Array], Array], program: Program) -> set[tuple[int, ...]]:
    """The outputs of each run of operations that spells out `function`."""
    ops, spelling = _arithmetic(program), _spelling(function, jax.enable_x64.value)
    names = [op.name for op in ops]
    starts = [k for k, name in enumerate(names) if name == spelling[0] and names[k : k + len(spelling)] == spelling]
    return {op.outputs for start in starts for op in ops[start : start + len(spelling)]}


@cache
def _spelling(function: Callable[[Array], Array], is_double: bool) -> list[str]:
    """List the names of the operations in `function`. A series may have more terms in double precision."""
    return [op.name for op in _arithmetic(flatten(jax.make_jaxpr(function)(np.ones(2)))[0])]


def _arithmetic(program: Program) -> list[Op]:
    """The operations that are the same whatever the shapes and types of the arguments."""
    return [op for op in program.ops if not op.facts.is_view]


def _floats(body: Program) -> list[int]:
    return [k for k in range(body.arity) if jax.dtypes.issubdtype(body.slots[k].dtype, np.floating)]
