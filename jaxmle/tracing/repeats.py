"""Frequency weights for rows that share their latents, where a repeated row stays in its group.

Such a log-likelihood is a total, of which only some terms belong to rows. If it meets its rows only one at a time or
in sums, then repeating a row changes just those sums. So the weights go where the rows are summed.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.tracing.compiled import MOST_PROGRAMS
from jaxmle.tracing.program import Op, Program, Slot, flatten
from jaxmle.tracing.rows import mark_rows, summed_input


@lru_cache(MOST_PROGRAMS)
def weighted_sums(program: Program, other: Program, rows: int, other_rows: int) -> tuple[Program, frozenset[int]]:
    """A program that takes a weight for each row as a further input, and gives the sum for the repeated rows.

    `other` is the same function as `program`, traced at `other_rows`. The second result holds the inputs that reach
    the total by some way that passes through no row, as latents do through their prior.

    Raises:
        InteractionError: The rows meet otherwise than in sums.
    """
    marked = mark_rows(program, other, rows, other_rows, may_sum=True)
    slots = [*program.slots, Slot((rows,), jnp.result_type(float))]
    literals = dict(program.literals)
    ops: list[Op] = []

    def weighted(value: int) -> int:
        """Append the operations that multiply a value by the weights."""
        product = _product(marked.slots[value])
        numbers = [value, len(program.slots), *range(len(slots), len(slots) + len(product.slots) - 2)]
        slots.extend(product.slots[2:])
        literals.update({numbers[k]: literal for k, literal in product.literals.items()})
        for op in product.ops:
            inputs, outputs = (tuple(numbers[k] for k in values) for values in (op.inputs, op.outputs))
            ops.append(op._replace(inputs=inputs, outputs=outputs))
        return numbers[product.outputs[0]]

    for op in program.ops:
        position = summed_input(op, marked)
        inputs = tuple(weighted(k) if n == position else k for n, k in enumerate(op.inputs))
        ops.append(op._replace(inputs=inputs))
    (output,) = program.outputs
    output = output if marked.slots[output].row_axis is None else weighted(output)
    whole = replace(program, slots=tuple(slots), ops=tuple(ops), literals=literals)
    return whole.part([*range(program.arity), len(program.slots)], [output]), frozenset(_beside_rows(marked))


def _product(slot: Slot) -> Program:
    """The program that multiplies a value of this type by a weight for each of its rows."""
    shape = np.where(np.arange(len(slot.shape)) == slot.row_axis, slot.shape, 1).tolist()
    types = slot.abstract, jax.ShapeDtypeStruct((max(shape),), slot.dtype)
    return flatten(jax.make_jaxpr(lambda values, weights: values * weights.reshape(shape))(*types))[0]


def _beside_rows(marked: Program) -> Iterator[int]:
    """Yield the inputs that reach the output through values that have no row axis."""
    reached = {k for k in marked.outputs if marked.slots[k].row_axis is None}
    for op in reversed(marked.ops):
        if not reached.isdisjoint(op.outputs):
            reached.update(k for k in op.inputs if marked.slots[k].row_axis is None)
    return (k for k in reached if k < marked.arity)
