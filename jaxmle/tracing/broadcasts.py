"""Catch a column of n values broadcast against a vector of n, which sums n² terms in place of n."""

from collections.abc import Iterable

from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Program

_KEEPING_SHAPE = ("custom_jvp_call", "broadcast_in_dim")


def accidental_square(program: Program, data: Iterable[int]) -> tuple[int, ...] | None:
    """Return the shape (n, n) of such a broadcast if the program sums it, and otherwise None.

    `data` has the numbers of the inputs that are data. A column spelled `x[:, None]` is taken to be deliberate.
    """

    def is_column(value: int) -> bool:
        shape = program.slots[value].shape
        return len(shape) == 2 and shape[0] > 1 and shape[1] == 1

    # The values that hold a column running down their first axis, and those with a vector across their second.
    down, across = set(filter(is_column, data)), set()
    summed = list(program.outputs)
    for op in program.ops:
        output = op.outputs[0]
        shape = program.slots[output].shape
        if op.name == "reduce_sum" and not shape:
            summed.append(op.inputs[0])
        elif op.name in ("dot_general", "slice") and is_column(output):
            down.add(output)
        elif op.name == "broadcast_in_dim" and len(shape) == 2 and op.params["broadcast_dimensions"] == (1,):
            across.add(output)
        elif op.name == "after_effects" and op.outputs == program.outputs:
            summed.append(op.inputs[0])
        elif len(shape) == 2 and (op.facts.kind is OpKind.ELEMENTWISE or op.name in _KEEPING_SHAPE):
            for repeated in (down, across):
                if not repeated.isdisjoint(op.inputs):
                    repeated.add(output)
    squares = (program.slots[value].shape for value in summed if value in down and value in across)
    return next((shape for shape in squares if shape[0] == shape[1]), None)
