"""Count the work of a log-likelihood's derivatives from its program, without tracing them.

The unit is that of `tracing.host.plan`: one arithmetic operation on one number.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from jaxmle.objective.directions import Directions
from jaxmle.objective.terms import Terms
from jaxmle.policy import policy
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.sweep.graph import may_sweep
from jaxmle.tracing.host.algebra import ALGEBRA, arithmetic
from jaxmle.tracing.program import Program
from jaxmle.tracing.xla import MOST_PROGRAMS

# A gradient takes about so many times the work of the value, and its derivative in one direction so many gradients.
GRADIENT, DIRECTION = 3, 1.5
# A sweep gives the Hessian for about so many gradients, besides its products of wide designs.
SWEEP = 6.5
# One step of a compiled loop costs at least this much for each operation, however small its arrays.
LOOP_STEP = 10


class DerivativeWork(NamedTuple):
    """The work of one gradient and of one Hessian, and the number of operations that are differentiated."""

    gradient: float
    hessian: float
    operations: int


def derivative_work(terms: Terms, scale: float = 1.0) -> DerivativeWork:
    """The work on `scale` times as many rows as the terms were traced at."""
    program, size = terms.program, sum(map(len, terms.spans))
    gradient = GRADIENT * _value_work(program, terms.moving)
    if is_swept(terms):
        hessian = SWEEP * gradient + _block_work(terms)
    elif directions := terms.directions:
        count = len(directions.scalars) + len(directions.predictors)
        width = _design_columns(directions)
        rows = math.prod(program.slots[program.outputs[0]].shape[:1])
        hessian = gradient + count**2 * _value_work(directions.rows, None) / 2 + rows * width * (2 + width / 10)
    else:
        hessian = gradient * (1 + DIRECTION * size)
    factorizing = size**3 / 5
    return DerivativeWork(scale * gradient, scale * hessian + factorizing, program.operations)


@lru_cache(MOST_PROGRAMS)
def _sweep_saving(terms: Terms, fewest_columns: int) -> float:
    """The work that a sweep would save on one Hessian, for each of its operations; or 0 if it cannot run."""
    is_narrow = terms.directions and _design_columns(terms.directions) < fewest_columns
    is_dense = sum(map(len, terms.spans)) <= MOST_DENSE
    if terms.is_rounded or is_narrow or not is_dense or not may_sweep(terms.program, len(terms.spans)):
        return 0.0
    gradients = 1 + DIRECTION * sum(map(len, terms.spans)) - SWEEP
    return gradients * GRADIENT * _value_work(terms.program, terms.moving) / len(terms.moving)


def is_swept(terms: Terms) -> bool:
    """Whether the derivatives are to come from `jaxmle.sweep`."""
    sizes = policy()
    return _sweep_saving(terms, sizes.fewest_swept_columns) > sizes.sweep_cost and not sizes.is_accelerated()


def design_width(terms: Terms) -> int:
    """How many columns the designs of a sweep may have: all the parameters, if some pass through a matrix product."""
    has_product = any(op.name == "dot_general" and op.outputs[0] in terms.moving for op in terms.program.ops)
    return sum(map(len, terms.spans)) if has_product else 1


def _design_columns(directions: Directions) -> int:
    return sum(len(predictor.coordinates) for predictor in directions.predictors)


def _block_work(terms: Terms) -> float:
    """The work of X'WX for the widest design."""
    program, width = terms.program, design_width(terms)
    return math.prod(program.slots[program.outputs[0]].shape[:1]) * width * (3 + width / 20)


def _value_work(program: Program, moving: set[int] | None, least: int = 0) -> float:
    """The work of the operations that give the `moving` values, or of all. Each counts as `least` at least."""
    total = 0.0
    for op in program.ops:
        if (moving is not None and op.outputs[0] not in moving) or op.facts.is_view:
            continue
        shapes = [program.slots[k].shape for k in (*op.inputs, *op.outputs)]
        if op.name in ("scan", "while"):
            total += op.params.get("length", 10) * sum(_value_work(body, None, LOOP_STEP) for body in op.bodies)
        elif op.bodies:
            total += max(_value_work(body, None, least) for body in op.bodies)
        elif op.name in ALGEBRA:
            total += max(map(math.prod, shapes)) / 2 + arithmetic(op.name, [*shapes], op.params)
        else:
            total += max(least, max(map(math.prod, shapes)) * (3 if op.facts.is_costly else 1))
    return total
