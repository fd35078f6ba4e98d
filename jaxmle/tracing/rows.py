"""Prove that rows do not interact, by reading two traces of one function at different numbers of rows.

An axis whose length follows the number of rows is a row axis. The proof follows those axes forward from the data:
each operation must hand row i of its inputs to row i of its results, and only a broadcast may start a new row axis.
In all else the two traces must be the same. An operation that is not known to keep rows apart counts as mixing them.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program, Slot, digest, flatten

# The parameters that only restate the shapes of an operation's inputs and results.
SHAPE_PARAMS = frozenset({"limit_indices", "new_sizes", "reps", "shape", "sizes", "slice_sizes"})
CHANGES_WHEN_SPLIT = "its value for a row changes when the rows are split or reordered"
_UNSPLITTABLE = "jaxmle.unsplittable"


class InteractionError(ValueError):
    """Says how the rows interact."""


class _RowPosition(Enum):
    """What a value holds that was made from `arange(len(x))`. A whole number names the index column that holds it."""

    ROW = auto()  # every element holds the position of the row that it is in
    WRAPPED = auto()  # JAX's allowance for negative indices, which no position needs


_RowPositions = dict[int, _RowPosition | int]


def unsplittable(loglik: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """The same function, with a mark in its trace that fails the proof."""
    return wraps(loglik)(lambda params, data: checkpoint_name(loglik(params, data), _UNSPLITTABLE))


def mark_rows(program: Program, other: Program, rows: int, other_rows: int, may_sum: bool = False) -> Program:
    """`program` with the row axis of each value marked. Raises `InteractionError` unless rows stay apart.

    `other` is the same function traced at `other_rows`. The caller answers for which inputs have rows. With
    `may_sum`, the rows may also meet in sums, outside any loop or call.
    """
    if _outline(program) != _outline(other):
        raise InteractionError("what it computes depends on the number of rows")
    pairs = zip(program.slots, other.slots, strict=True)
    marked = program.with_row_axes([_row_axis(slot, twin_slot, rows, other_rows) for slot, twin_slot in pairs])
    positions: _RowPositions = {}
    for op, twin in zip(program.ops, other.ops, strict=True):
        if op.is_effect or _follows_positions(op, marked, positions):
            continue
        _require_same_literals(op.inputs, program, other)
        if op.name == "name" and op.params["name"] == _UNSPLITTABLE:
            raise InteractionError(CHANGES_WHEN_SPLIT)
        if op.name == "call_hi_primitive":  # Newer versions of JAX keep `searchsorted` in one piece.
            _require_same_function(_expanded(op, program), _expanded(twin, other), rows, other_rows)
            continue
        is_map = _maps_over_rows(op, marked)
        _require_same_params(op, twin, SHAPE_PARAMS | {"length"} if is_map else SHAPE_PARAMS)
        for body, twin_body in zip(op.bodies, twin.bodies, strict=True):
            mark_rows(body, twin_body, rows, other_rows)
        if not may_sum or summed_input(op, marked) is None:
            _require_apart(op, marked, positions)
    if not positions.keys().isdisjoint(program.outputs):
        raise InteractionError("it uses the position of a row")
    _require_same_literals(program.outputs, program, other)
    return marked


def summed_input(op: Op, marked: Program) -> int | None:
    """If an operation adds up real numbers over the rows, the position of an input that holds them."""
    inputs, output = [marked.slots[k] for k in op.inputs], marked.slots[op.outputs[0]]
    if op.name not in ("reduce_sum", "dot_general", "scatter-add") or output.row_axis is not None:
        return None
    has_terms = [slot.row_axis is not None and slot.dtype == output.dtype for slot in inputs]
    return has_terms.index(True) if any(has_terms) and output.dtype.kind == "f" else None


def wraps_negatives(op: Op, program: Program) -> bool:
    """Whether this is `where(index < 0, other, index)`, for the index that is its second input."""
    if op.name != "select_n":
        return False
    test = program.makers.get(op.inputs[0])
    if test is None or test.name != "lt" or test.inputs[0] != op.inputs[1]:
        return False
    return np.array_equal(program.literals.get(test.inputs[1], 1), 0)


def _outline(program: Program) -> tuple[Any, ...]:
    """What two traces of one function must share: the operations and how they are connected."""
    ops = [(op.primitive, op.inputs, op.outputs, len(op.bodies)) for op in program.ops]
    return program.arity, len(program.slots), program.outputs, ops


def _row_axis(slot: Slot, twin: Slot, rows: int, other_rows: int) -> int | None:
    """Find the axis whose length follows the number of rows, from a value's type in each of the two traces."""
    changed = [k for k, (a, b) in enumerate(zip(slot.shape, twin.shape, strict=False)) if a != b]
    sizes = [(slot.shape[k], twin.shape[k]) for k in changed]
    if len(slot.shape) != len(twin.shape) or slot.dtype != twin.dtype or sizes not in ([], [(rows, other_rows)]):
        raise InteractionError("it shifts, slices or pairs the rows")
    return changed[0] if changed else None


def _require_same_literals(values: Sequence[int], program: Program, other: Program) -> None:
    if any(digest(program.literals[k]) != digest(other.literals[k]) for k in values if k in program.literals):
        raise InteractionError("it uses the number of rows")


def _require_same_params(op: Op, twin: Op, ignored: frozenset[str]) -> None:
    """Raise unless an operation has the same parameters in both traces, counting what its bodies captured."""
    for name in op.signature.keys() - ignored:
        if without_programs(op.signature[name]) != without_programs(twin.signature.get(name)):
            raise InteractionError("it runs along the rows" if name == "length" else "it uses the number of rows")


def without_programs(signature: object) -> object:
    """Replace the nested programs in the signature of a parameter by None, so that the rest can be compared."""
    if isinstance(signature, tuple):
        return tuple(map(without_programs, signature))
    return None if isinstance(signature, Program) else signature


def _expanded(op: Op, program: Program) -> tuple[Program, list[Array]]:
    """A composite operation in terms of plain ones."""
    types = [program.slots[k].abstract for k in op.inputs]
    return flatten(jax.jit(lambda *values: op.bind(*values)).trace(*types).lojax.jaxpr)


def _require_same_function(
    traced: tuple[Program, list[Array]], twin: tuple[Program, list[Array]], rows: int, other_rows: int
) -> None:
    mark_rows(traced[0], twin[0], rows, other_rows)
    if list(map(digest, traced[1])) != list(map(digest, twin[1])):
        raise InteractionError("it uses the number of rows")


def _maps_over_rows(op: Op, program: Program) -> bool:
    """Whether it is `lax.map` over the rows: a scan that carries nothing, and whose steps see one row each."""
    if op.name != "scan":
        return False
    body = op.bodies[0]
    inputs = [(program.slots[k], inner) for k, inner in zip(op.inputs, body.slots, strict=False)]
    outputs = [(program.slots[k], body.slots[inner]) for k, inner in zip(op.outputs, body.outputs, strict=True)]

    def is_scanned(outer: Slot, inner: Slot) -> bool:
        return outer.row_axis == 0 and len(outer.shape) > len(inner.shape)

    return all(is_scanned(*pair) for pair in outputs) and all(
        outer.row_axis is None or is_scanned(outer, inner) for outer, inner in inputs
    )


def _follows_positions(op: Op, program: Program, positions: _RowPositions) -> bool:
    """Whether `op` is a step from `arange(n)` to the indices of `table[arange(n), column]`. It is then recorded."""
    output = program.slots[op.outputs[0]]
    held = [positions.get(k) for k in op.inputs]
    is_index = output.dtype in (np.int32, np.int64, np.uint32, np.uint64)  # A narrower type would wrap around.
    position: _RowPosition | int | None = None
    if op.name == "iota" and op.params["dimension"] == output.row_axis:
        position = _RowPosition.ROW if is_index else None
    elif all(entry is None for entry in held):
        return False
    elif op.name == "gather" or op.facts.kind is OpKind.SCATTER:
        if all(entry is None for entry in (held[0], *held[2:])):
            return False
    elif op.name in ("lt", "add") and op.inputs[1] in program.literals:
        position = _RowPosition.WRAPPED
    elif (op.name in ("broadcast_in_dim", "reshape") and held == [_RowPosition.ROW]) or (
        op.name == "convert_element_type" and is_index
    ):
        _require_apart(op, program, positions)
        position = held[0]
    elif wraps_negatives(op, program) and held[1] is _RowPosition.ROW:
        position = _RowPosition.ROW
    elif op.name == "concatenate" and [entry for entry in held if entry is not None] == [_RowPosition.ROW]:
        are_columns = all(program.slots[k].shape[op.params["dimension"] :] == (1,) for k in op.inputs)
        position = held.index(_RowPosition.ROW) if are_columns else None
    if position is None:
        raise InteractionError("it uses the position of a row")
    positions[op.outputs[0]] = position
    return True


def _require_apart(op: Op, program: Program, positions: _RowPositions) -> None:
    """Raise an `InteractionError` unless this operation keeps the rows apart."""
    inputs, outputs = [program.slots[k] for k in op.inputs], [program.slots[k] for k in op.outputs]
    has_rows, gives_rows = ([slot.row_axis is not None for slot in slots] for slots in (inputs, outputs))
    # The bodies of calls and loops have their own proof. A print may read any rows.
    if not any(has_rows + gives_rows) or op.facts.kind in (OpKind.CALL, OpKind.CONTROL) or op.name == "after_effects":
        return
    if not any(has_rows):
        if not _is_same_in_every_row(op, inputs, outputs[0]):
            raise InteractionError(f"it uses the position of a row (in `{op.name}`)")
    elif not all(gives_rows) or not _hands_rows_on(op, inputs, outputs, positions):
        raise InteractionError(f"it combines rows (in `{op.name}`)")


def _is_same_in_every_row(op: Op, inputs: Sequence[Slot], output: Slot) -> bool:
    """Whether an operation that makes a row axis from values without one gives every row the same."""
    if op.name == "tile":
        return len(inputs[0].shape) == len(output.shape) and inputs[0].shape[output.row_axis or 0] == 1
    return op.name == "broadcast_in_dim" or (op.name == "iota" and op.params["dimension"] != output.row_axis)


def _hands_rows_on(op: Op, inputs: Sequence[Slot], outputs: Sequence[Slot], positions: _RowPositions) -> bool:
    """Whether row i of the results rests on row i of the inputs alone. All results have rows, and some input has."""
    facts, params, axis = op.facts, op.params, inputs[0].row_axis
    if facts.kind is OpKind.ELEMENTWISE or facts.shows_mixing or op.name == "broadcast_in_dim":
        return True
    if op.name == "gather":
        return _gathers_by_row(op, inputs, outputs[0], positions.get(op.inputs[1]))
    if facts.kind is OpKind.SCATTER:
        return _scatters_by_row(op, inputs, positions.get(op.inputs[1]))
    if axis is None:
        return False
    if op.name == "reshape":
        before = math.prod(outputs[0].shape[: outputs[0].row_axis])
        return params["dimensions"] is None and math.prod(inputs[0].shape[:axis]) == before
    if any(slot.row_axis != axis for slot in outputs):
        return False
    if facts.axes:
        return axis not in np.ravel(params[facts.axes])
    if facts.kind is OpKind.MATRIX:
        return axis < len(inputs[0].shape) - (1 if op.name == "lu_pivots_to_permutation" else 2)
    if op.name == "pad":
        return not any(params["padding_config"][axis])
    if op.name == "dynamic_update_slice":
        return inputs[1].row_axis == axis
    # A piece that is as long as the axis is the whole axis.
    return op.name in ("concatenate", "dynamic_slice", "slice", "split", "tile")


def _gathers_by_row(op: Op, inputs: Sequence[Slot], output: Slot, position: _RowPosition | int | None) -> bool:
    """Whether a gather keeps the rows apart."""
    numbers = op.params["dimension_numbers"]
    return _indexes_by_row(
        inputs[0],
        inputs[1],
        output,
        position,
        indexed=numbers.start_index_map,
        window=numbers.offset_dims,
        collapsed=numbers.collapsed_slice_dims,
        batches=dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
    )


def _scatters_by_row(op: Op, inputs: Sequence[Slot], position: _RowPosition | int | None) -> bool:
    """Whether a scatter keeps the rows apart. It writes its updates where a gather would read them."""
    numbers = op.params["dimension_numbers"]
    return inputs[0].row_axis is not None and _indexes_by_row(
        inputs[0],
        inputs[1],
        inputs[2],
        position,
        indexed=numbers.scatter_dims_to_operand_dims,
        window=numbers.update_window_dims,
        collapsed=numbers.inserted_window_dims,
        batches=dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)),
    )


def _indexes_by_row(
    table: Slot,
    indices: Slot,
    picked: Slot,
    position: _RowPosition | int | None,
    *,
    indexed: Sequence[int],
    window: Sequence[int],
    collapsed: Sequence[int],
    batches: dict[int, int],
) -> bool:
    """Whether row i of `picked` is found by row i of `indices`, in row i of `table` or in a table without rows.

    The named arguments are XLA's: the axes of the table that the indices address, the axes of `picked` that run over
    a window, the axes of the table that a window drops, and the axes that the table shares with the indices.
    """
    axis = table.row_axis
    if picked.row_axis is None or indices.row_axis == len(indices.shape) - 1:
        return False
    if indices.row_axis is None:  # The window spans all the rows.
        spanned = [k for k in range(len(table.shape)) if k not in collapsed and k not in batches]
        return axis in spanned and axis not in indexed and window[spanned.index(axis)] == picked.row_axis
    if axis is None:
        return position is None
    if axis in batches:
        return position is None and batches[axis] == indices.row_axis
    column = 0 if position is _RowPosition.ROW and len(indexed) == 1 else position
    return axis in indexed and axis in collapsed and column == indexed.index(axis)
