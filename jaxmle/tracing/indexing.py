"""Catch indices out of range, which JAX would clamp or drop in silence."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.tracing.program import Op, Program, flatten

Apply = Callable[..., list[Array]]

_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


class Index(NamedTuple):
    """A value that a program uses as an index, and its largest valid entry, by column for a gather."""

    value: int
    largest: Array
    may_be_nan: bool = False

    def is_valid(self, index: Array) -> Array:
        return ~namespace(index).isnan(index) if self.may_be_nan else (index >= 0) & (index <= self.largest)


def indices(program: Program, parameters: int) -> list[Index]:
    """The indices that do not depend on the first `parameters` inputs, nor choose their own out-of-range `mode`."""
    moving = program.downstream(range(parameters))
    found = [index for op in program.ops for index in _indices_of(op, program) if index.value not in moving]
    sources = program.needs(index.value for index in found)[0]
    casts = [op for op in sources if op.name == "convert_element_type" and op.params["new_dtype"].kind in "iu"]
    return found + [Index(op.inputs[0], 0, True) for op in casts if program.slots[op.inputs[0]].dtype.kind == "f"]


def run_checked(program: Program, parameters: int, inputs: Sequence[Array], apply: Apply) -> tuple[list[Array], Array]:
    """The outputs, and whether every index is in range. A bad index inside a loop or a branch makes its outputs NaN."""
    checks = indices(program, parameters)

    def apply_checked(op: Op, *values: Array) -> list[Array]:
        reads_labels = any(np.ndim(value) and jnp.issubdtype(value.dtype, jnp.integer) for value in values)
        if (
            op.name in _BODIES
            and reads_labels
            and any(_is_indexing(inner) for body in op.bodies for inner in body.walk())
        ):
            op = _poisoning(op, apply)
        return apply(op, *values)

    extended = program.part(range(program.arity), [*program.outputs, *(check.value for check in checks)])
    results, count = extended.run(inputs, apply_checked), len(program.outputs)
    in_range: Array = True
    for check, index in zip(checks, results[count:], strict=True):
        in_range = in_range & jnp.all(check.is_valid(index))
    return results[:count], in_range


def _poisoning(op: Op, apply: Apply) -> Op:
    def poison(closed: Any) -> Any:
        body, captured = flatten(closed)

        def checked_body(*arguments: Array) -> list[Array]:
            outputs, in_range = run_checked(body, 0, [*arguments, *captured], apply)
            fault = jnp.where(in_range, 0, np.nan)
            return [x + fault if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x for x in outputs]

        return jax.make_jaxpr(checked_body)(*closed.in_avals)

    name = _BODIES[op.name]
    bodies = tuple(map(poison, op.params[name])) if op.name == "cond" else poison(op.params[name])
    return op._replace(params=op.params | {name: bodies})


def _is_indexing(op: Op) -> bool:
    if op.name == "gather":
        fill = op.params["fill_value"]
        fills_on_purpose = op.params["mode"] == GatherScatterMode.FILL_OR_DROP and fill is not None and fill == fill
        return op.params["mode"] != GatherScatterMode.CLIP and not fills_on_purpose
    return op.name == "dynamic_slice" or (op.name.startswith("scatter") and op.params["mode"] != GatherScatterMode.CLIP)


def _indices_of(op: Op, program: Program) -> Iterator[Index]:
    if not _is_indexing(op):
        return
    shape = np.array(program.slots[op.inputs[0]].shape, np.int32)
    if op.name == "dynamic_slice":
        yield from map(Index, op.inputs[1:], shape - op.params["slice_sizes"])
    elif op.name == "gather":
        yield Index(
            op.inputs[1], (shape - op.params["slice_sizes"])[list(op.params["dimension_numbers"].start_index_map)]
        )
    else:
        yield Index(op.inputs[1], shape[list(op.params["dimension_numbers"].scatter_dims_to_operand_dims)] - 1)
