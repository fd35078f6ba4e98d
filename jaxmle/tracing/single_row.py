"""Compare a trace at one row with a trace at several, in which JAX has more operations that only rearrange axes."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxmle.tracing.program import Op, Program, Slot, digest
from jaxmle.tracing.rows import SHAPE_PARAMS, mark_rows, without_programs, wraps_negatives


def is_same_on_one_row(single: Program, several: Program, other: Program, rows: int, other_rows: int) -> bool:
    """Whether `single` computes what `several` would on one row. False only says that this could not be shown.

    `several` and `other` are traces at `rows` and `other_rows`, whose rows do not interact.
    """
    formulas = _Formulas(rows, other_rows)
    return formulas.of(single, None) == formulas.of(several, other)


class _Formulas:
    """Numbers the distinct formulas in the inputs of programs, which are read as if they had one row."""

    def __init__(self, rows: int, other_rows: int) -> None:
        self._lengths, self._numbers = (rows, other_rows), dict[Hashable, int]()

    def of(self, program: Program, other: Program | None) -> Hashable:
        """The formulas of the outputs. `other` shows which axes are rows, unless there is one row already."""
        marked = program if other is None else mark_rows(program, other, *self._lengths)
        shapes = list(map(_on_one_row, marked.slots))
        formulas = {k: self._number("input", k, shapes[k]) for k in range(program.arity)}
        formulas |= {
            k: self._number("literal", program.slots[k][:2], digest(value)) for k, value in program.literals.items()
        }
        counters = set[int]()
        for place, op in enumerate(program.ops):
            if op.name == "iota":
                counters.add(op.outputs[0])
            if op.name == "after_effects" or _only_moves_unit_axes(op, shapes):
                formulas[op.outputs[0]] = formulas[op.inputs[0]]
            elif not counters.isdisjoint(op.inputs[1:2]) and wraps_negatives(op, program):
                formulas[op.outputs[0]] = formulas[op.inputs[1]]  # This drops a mention of the number of rows.
            else:
                twins = [None] * len(op.bodies) if other is None else other.ops[place].bodies
                bodies = () if op.is_effect else tuple(map(self.of, op.bodies, twins))
                step = op.primitive, _params(op), bodies, tuple((formulas[k], shapes[k]) for k in op.inputs)
                if op.name == "broadcast_in_dim":  # Its input may have gained unit axes on the way.
                    axes = zip(op.params["broadcast_dimensions"], shapes[op.inputs[0]], strict=True)
                    step = op.primitive, tuple(k for k, size in axes if size != 1), (), ((formulas[op.inputs[0]], ()),)
                for n, k in enumerate(op.outputs):
                    formulas[k] = self._number(step, n, shapes[k], program.slots[k].dtype)
        return tuple((formulas[k], shapes[k]) for k in program.outputs)

    def _number(self, *formula: Hashable) -> int:
        return self._numbers.setdefault(formula, len(self._numbers))


def _on_one_row(slot: Slot) -> tuple[int, ...]:
    return tuple(1 if axis == slot.row_axis else size for axis, size in enumerate(slot.shape))


def _only_moves_unit_axes(op: Op, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether the result holds the same numbers as the input, in the same order."""
    if op.name not in ("broadcast_in_dim", "reshape", "slice", "squeeze", "tile"):
        return False
    order = op.params.get("broadcast_dimensions" if op.name != "reshape" else "dimensions") or ()
    return list(order) == sorted(order) and np.prod(shapes[op.inputs[0]]) == np.prod(shapes[op.outputs[0]])


def _params(op: Op) -> Hashable:
    """An operation's parameters, without its bodies and without those that only restate shapes."""
    return tuple((name, without_programs(value)) for name, value in op.signature.items() if name not in SHAPE_PARAMS)
