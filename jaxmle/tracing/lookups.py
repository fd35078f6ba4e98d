"""Find the values that a program uses as indices, and say which of their entries are bad."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program

# The values that may hold labels, each with a size: infinity if it is made from data, and otherwise the size of the
# largest captured array that it is made from.
Labels = dict[int, float]


class IndexCheck(NamedTuple):
    """A value that must be valid for one input of an operation to be so."""

    value: int  # its number in the program
    user: int  # the operation's first output
    position: int  # among its inputs
    largest: Array | None = None  # by column for a gather; None where any label that is not missing will do

    def is_bad(self, index: Array) -> Array:
        """Mark the entries that are negative or too large, or, for floats that become indices, NaN."""
        if index.dtype.kind == "f":
            return index != index
        return index < 0 if self.largest is None else (index < 0) | (index > self.largest)


@lru_cache(256)
def indices(program: Program, parameters: int) -> list[IndexCheck]:
    """The indices outside loops and branches that do not depend on the first `parameters` inputs."""
    moving = program.downstream(range(parameters))
    return [index for index in find_indices(program, input_labels(program, parameters)) if index.value not in moving]


@lru_cache(256)
def has_indices(program: Program, parameters: int) -> bool:
    """Whether there is any index to check, inside loops and branches too."""
    return bool(indices(program, parameters)) or any(map(has_indices_inside, program.ops))


def input_labels(program: Program, parameters: int) -> Labels:
    """The `Labels` of a program's inputs after the first `parameters`."""
    inputs = enumerate(program.slots[parameters : program.arity], parameters)
    return {k: slot.size if slot.is_constant else math.inf for k, slot in inputs}


def with_derived_labels(program: Program, labels: Labels) -> Labels:
    """Extend `labels` from some values to all that are computed from them."""
    labels = dict(labels)
    for op in program.ops:
        if sizes := [labels[k] for k in op.inputs if k in labels]:
            labels |= dict.fromkeys(op.outputs, max(sizes))
    return labels


def has_indices_inside(op: Op) -> bool:
    """Whether the bodies of an operation, such as a loop, use an index at any depth."""
    return any(has_indices_inside(inner) for body in op.bodies for inner in body.ops) or any(
        find_indices(body, dict.fromkeys(range(body.arity), math.inf)) for body in op.bodies
    )


def _is_indexing(op: Op) -> bool:
    return (op.facts.kind is OpKind.SCATTER and not op.drops) or op.facts.operands is not None


def find_indices(program: Program, labels: Labels) -> list[IndexCheck]:
    """List the values that must be checked as indices, in the order of the program.

    These are the indices of lookups and updates, the labels given to `one_hot`, floats that are converted to indices,
    and labels that JAX would count from the end if they were negative.
    """
    labels = with_derived_labels(program, labels)

    def is_label(k: int, size: int) -> bool:
        """A captured array with no more entries than the axis is taken as written, like the -1 of `x[-1]`."""
        return labels.get(k, 0) > size

    def origin(k: int) -> Op | None:
        """The last operation before this value that does more than rearrange."""
        while (op := program.makers.get(k)) and (op.facts.is_view or op.name in ("slice", "copy")) and op.inputs:
            k = op.inputs[0]
        return op

    users = [op for op in program.ops if _is_indexing(op)]
    used = (op.inputs[1:2] if op.facts.kind is OpKind.SCATTER else op.inputs[op.facts.operands :] for op in users)
    leads_to_index = program.needs(k for values in used for k in values)[1]
    checks: list[IndexCheck] = []
    for op in program.ops:
        kinds = [getattr(program.slots[k].dtype, "kind", None) for k in (*op.inputs, op.outputs[0])]
        if _is_indexing(op):
            checks += _ranges(op, program)
        elif op.name == "eq" and kinds[0] == "i":  # `one_hot`, but not of `labels - 1`, which drops a reference level
            for position, (label, levels) in enumerate([op.inputs, op.inputs[::-1]]):
                counts = origin(levels)
                is_one_hot = counts and counts.name == "iota" and not origin(label)
                if counts and is_one_hot and is_label(label, counts.params["shape"][counts.params["dimension"]]):
                    checks.append(IndexCheck(label, op.outputs[0], position))
        elif op.outputs[0] not in leads_to_index:
            continue
        elif op.name == "convert_element_type" and kinds[0] == "f" and kinds[1] in ("i", "u"):
            checks.append(IndexCheck(op.inputs[0], op.outputs[0], 0))
        elif (size := _wrapped_by(op, program)) is not None and is_label(op.inputs[1], size):
            checks.append(IndexCheck(op.inputs[1], op.outputs[0], 0))
    return checks


def _wrapped_by(op: Op, program: Program) -> int | None:
    """The size in `where(index < 0, index + size, index)`, by which JAX counts from the end."""
    shift = program.makers.get(op.inputs[-1]) if op.name == "select_n" else None
    if shift is None or shift.name != "add" or shift.inputs[0] != op.inputs[1]:
        return None
    test, size = program.makers.get(op.inputs[0]), np.asarray(program.literals.get(shift.inputs[1])).tolist()
    is_sign = test is None or (test.name, test.inputs[:1]) == ("lt", op.inputs[1:2])  # NumPy tests a captured index.
    return size if is_sign and isinstance(size, int) else None


def _ranges(op: Op, program: Program) -> Iterator[IndexCheck]:
    """Yield the indices of a lookup or an update, each with its largest valid value.

    An operation that chooses its `mode` for indices out of range yields none.
    """
    mode, fill = op.params.get("mode"), op.params.get("fill_value")
    if mode == GatherScatterMode.CLIP or (mode == GatherScatterMode.FILL_OR_DROP and fill is not None and fill == fill):
        return
    shape, first = np.array(program.slots[op.inputs[0]].shape, np.int32), op.facts.operands or 1
    if op.name == "gather":
        ends = [(shape - op.params["slice_sizes"])[list(op.params["dimension_numbers"].start_index_map)]]
    elif op.facts.kind is OpKind.SCATTER:
        ends = [shape[list(op.params["dimension_numbers"].scatter_dims_to_operand_dims)] - 1]
    else:
        ends = list(shape - (op.params["slice_sizes"] if first == 1 else program.slots[op.inputs[1]].shape))
    for position, largest in enumerate(ends, first):
        index = IndexCheck(op.inputs[position], op.outputs[0], position, largest)
        if index.value not in program.literals or np.any(index.is_bad(np.asarray(program.literals[index.value]))):
            yield index
