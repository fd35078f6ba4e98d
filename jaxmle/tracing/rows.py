"""Prove that rows do not interact, by reading two traces of one function at different numbers of rows.

The proof is conservative: an operation that is not known to keep rows apart counts as mixing them.
"""

import math

import numpy as np

from jaxmle.tracing.operations import ELEMENTWISE as ELEMENTWISE
from jaxmle.tracing.operations import Kind
from jaxmle.tracing.program import Op, Program, digest

_SHAPE_PARAMS = frozenset({"limit_indices", "new_sizes", "shape", "sizes", "slice_sizes"})


class InteractionError(ValueError):
    """Says how the rows interact."""


def mark_rows(program: Program, other: Program, rows: int, other_rows: int) -> Program:
    """`program` with the row axis of each value marked. Raises `InteractionError` unless rows stay apart."""
    if (program.arity, len(program.slots), program.outputs) != (other.arity, len(other.slots), other.outputs):
        raise InteractionError("what it computes depends on the number of rows")
    axes: list[int | None] = []
    for mine, theirs in zip(program.slots, other.slots, strict=True):
        changed = [k for k, (a, b) in enumerate(zip(mine.shape, theirs.shape, strict=False)) if a != b]
        sizes = [(mine.shape[k], theirs.shape[k]) for k in changed]
        if (
            len(mine.shape) != len(theirs.shape)
            or mine.dtype != theirs.dtype
            or sizes not in ([], [(rows, other_rows)])
        ):
            raise InteractionError("it shifts, slices or pairs the rows")
        axes.append(changed[0] if changed else None)
    marked = program.with_row_axes(axes)
    positions: dict[int, int] = {}
    for op, twin in zip(program.ops, other.ops, strict=False):
        if op[0] is not twin[0] or (op.inputs, op.outputs) != (twin.inputs, twin.outputs):
            raise InteractionError("what it computes depends on the number of rows")
        if not op.is_effect and not _follows_positions(op, marked, positions):
            _require_same(op, twin, program, other, rows, other_rows)
            if not _keeps_rows_apart(op, marked, positions):
                raise InteractionError(f"it combines rows (in `{op.name}`)")
    if not positions.keys().isdisjoint(program.outputs):
        raise InteractionError("it uses the position of a row")
    return marked


def _require_same(op: Op, twin: Op, program: Program, other: Program, rows: int, other_rows: int) -> None:
    for body, twin_body in zip(op.bodies, twin.bodies, strict=True):
        mark_rows(body, twin_body, rows, other_rows)
    same_literals = all(
        k in other.literals and digest(program.literals[k]) == digest(other.literals[k])
        for k in op.inputs
        if k in program.literals
    )
    same_params = all(
        _without_programs(value) == _without_programs(twin.signature[name])
        for name, value in op.signature.items()
        if name not in _SHAPE_PARAMS
    )
    if not (same_literals and same_params):
        raise InteractionError("it runs along the rows" if op.name == "scan" else "it uses the number of rows")


def _without_programs(signature: object) -> object:
    if isinstance(signature, tuple):
        return tuple(map(_without_programs, signature))
    return None if isinstance(signature, Program) else signature


def _follows_positions(op: Op, program: Program, positions: dict[int, int]) -> bool:
    """Track `arange(n)` through the steps that `table[arange(n), column]` takes; record its index column."""
    inputs, output = op.inputs, op.outputs[0]
    if op.name == "iota" and op.params["dimension"] == program.slots[output].row_axis:
        positions[output] = 0
        return True
    if positions.keys().isdisjoint(inputs) or op.name == "gather":
        return False
    sources = {k: source for source in program.ops for k in source.outputs}

    def wraps_negatives(test: Op, kept: int) -> bool:
        return test.name == "lt" and test.inputs[0] == kept and program.literals.get(test.inputs[1]) == 0

    if op.name in ("lt", "add") and inputs[1] in program.literals:
        positions[output] = -1  # Good for nothing but the choice below.
    elif op.name == "select_n" and positions.get(inputs[1]) == 0 and inputs[0] in sources:
        positions[output] = 0 if wraps_negatives(sources[inputs[0]], inputs[1]) else -1
    elif op.name in ("broadcast_in_dim", "convert_element_type") and program.slots[output].dtype.kind == "i":
        positions[output] = positions[inputs[0]]
    elif op.name == "concatenate" and all(program.slots[k].shape[op.params["dimension"] :] == (1,) for k in inputs):
        columns = [column if positions[k] == 0 else -1 for column, k in enumerate(inputs) if k in positions]
        positions[output] = columns[0] if len(columns) == 1 else -1
    else:
        raise InteractionError("it uses the position of a row")
    return True


def _keeps_rows_apart(op: Op, program: Program, positions: dict[int, int]) -> bool:
    inputs, outputs = [program.slots[k] for k in op.inputs], [program.slots[k] for k in op.outputs]
    facts = op.facts
    if all(slot.row_axis is None for slot in inputs + outputs) or facts.kind in (Kind.CALL, Kind.CONTROL):
        return True
    if any(slot.row_axis is None for slot in outputs):
        return False
    if facts.kind is Kind.ELEMENTWISE or op.name in ("after_effects", "iota"):
        return True
    axis = inputs[0].row_axis
    if op.name == "tile":
        return axis is not None and op.params["reps"][axis] == 1
    if op.name == "dynamic_update_slice":
        return inputs[1].row_axis is not None
    if facts.shows_mixing:
        return True
    if facts.axes:
        return axis not in np.ravel(op.params[facts.axes])
    if op.name == "gather":
        indexed = op.params["dimension_numbers"].start_index_map
        own_row = indexed.index(axis) if axis in indexed else None
        return positions.get(op.inputs[1]) == own_row and op.inputs[0] not in positions
    if axis is None:
        return False
    if facts.kind is Kind.SCATTER:
        return axis not in op.params["dimension_numbers"].scatter_dims_to_operand_dims
    if op.name == "reshape":
        before = math.prod(outputs[0].shape[: outputs[0].row_axis])
        return op.params["dimensions"] is None and math.prod(inputs[0].shape[:axis]) == before
    if op.name == "pad":
        return not any(op.params["padding_config"][axis])
    return facts.kind is Kind.MATRIX
