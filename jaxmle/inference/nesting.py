"""Evidence that one model is not a special case of another. Passing these checks proves nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.objective.terms import Terms
from jaxmle.running.problem import Problem
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program

MOST_ROWS = 20_000
SUMS = frozenset({"add", "add_any", "sub"})
_PRODUCTS = frozenset({"div", "dot_general", "gather", "mul"})
VIEWS = frozenset(
    {"broadcast_in_dim", "concatenate", "convert_element_type", "dynamic_slice", "neg", "reshape", "slice", "split"}
    | {"squeeze", "stack", "transpose", "unstack"}
)


def spans(columns: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> bool:
    """Whether every column of `targets` is a combination of `columns`. Each is a vector or a matrix of them."""
    rows = len(targets[0])
    basis, wanted = (np.column_stack([np.zeros((rows, 1)), *matrix]) for matrix in (columns, targets))
    if rows > MOST_ROWS:  # A sketch keeps every linear relation, and the mark of a rare level.
        signs = np.random.default_rng(0).standard_normal((rows, 1))
        starts = np.linspace(0, rows, MOST_ROWS, endpoint=False, dtype=int)
        basis, wanted = (np.add.reduceat(signs * matrix, starts) for matrix in (basis, wanted))
    basis = basis / np.maximum(abs(basis).max(0), np.finfo(float).tiny)
    residuals = wanted - basis @ np.linalg.lstsq(basis, wanted, 1e-13)[0]
    return bool((np.linalg.norm(residuals, axis=0) <= 1e-6 * np.linalg.norm(wanted, axis=0)).all())


def same_fixed_design(one: Problem, other: Problem) -> bool:
    """Whether REML's fixed effects multiply the same columns, however the log-likelihoods compute those."""
    first, second = _design_totals(one), _design_totals(other)
    is_close = np.isclose(first[:, None], second, 1e-8, 0)
    return bool(is_close.any(0).all() and is_close.any(1).all())


def _design_totals(problem: Problem) -> np.ndarray:
    """The size of a fixed random contrast of each column of the design that is not constant."""
    layout, terms = problem.layout, problem.traced.terms
    effects = range(layout.outer, layout.outer + layout.count(integrated=True))
    predictors = tuple(_predictors(terms.program, len(terms.spans), [s.start in effects for s in terms.spans]))
    rng = np.random.default_rng
    weights = [rng(0).standard_normal(terms.program.slots[k].shape) for k in predictors]
    contrasts = [(weight - weight.mean(), abs(weight)) for weight in weights]
    totals = compiled(_contrasts_of_design, terms, predictors)(
        np.zeros(layout.size), problem.arguments().inputs, contrasts
    )
    sizes, scales = abs(np.reshape(to_host(totals), (-1, 2, layout.size)))[..., effects].transpose(1, 0, 2)
    return sizes[sizes > 1e-10 * scales]


def _predictors(program: Program, count: int, are_effects: Sequence[bool]) -> Iterator[int]:
    """Yield the last values that are linear in the fixed effects, which are the linear predictors.

    Once data have been added to one it is a residual, and a later scaling is no part of it.
    """
    moving, residuals, ends = program.downstream(range(count)), set[int](), dict[Any, Any]()
    linear = {k for k in range(count) if are_effects[k]}
    for op in program.ops:
        if not (linear_inputs := [k for k in op.inputs if k in linear]):
            continue
        is_residual = not residuals.isdisjoint(linear_inputs)
        is_scaled = op.name in _PRODUCTS and sum(k in moving for k in op.inputs) == 1 and not is_residual
        if op.name in SUMS | VIEWS or (is_scaled and (op.name != "div" or op.inputs[0] in linear)):
            linear.update(op.outputs)
            if is_residual or (op.name in SUMS and any(k not in moving and program.slots[k].shape for k in op.inputs)):
                residuals.update(op.outputs)
        else:
            ends |= dict.fromkeys(linear_inputs)
    return (k for k in ends if k >= count and program.slots[k].dtype.kind == "f")


def _contrasts_of_design(terms: Terms, predictors: Sequence[int], z: Array, inputs: Any, contrasts: Any) -> list[Array]:
    """X'c for each predictor's design X and each of its `contrasts` c, by reverse differentiation."""
    totals = []
    for value, weights in zip(predictors, contrasts, strict=True):
        part = terms.program.part(range(terms.program.arity), [value])
        transposed = jax.vjp(lambda z, part=part: part.run([*terms.pieces(z), *inputs])[0], z)[1]
        totals += [transposed(contrast)[0] for contrast in weights]
    return totals
