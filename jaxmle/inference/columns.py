"""Whether two hand-written likelihoods have the same response, offsets and known variances.

Nothing labels those, so they are told by their use. A covariate is multiplied by a parameter, which can rescale it or
switch it off. Any other column must be the same in both models. Passing these checks proves nothing.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxmle.inference.nesting import SUMS, VIEWS, spans
from jaxmle.numerics.arrays import to_host
from jaxmle.running.problem import Problem
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Op, Program

NOT_READ = "the larger model does not read all the data that the smaller does"
TRANSFORMED = "the models transform the response, an offset or a known variance differently"
_POWERS = frozenset({"mul", "div", "sqrt", "square", "integer_pow"})
_LOOPS = ("scan", "while", "cond")


def why_columns_differ(null: Problem, full: Problem) -> str | None:
    """The reason, if the columns that they read show that `full` does not hold `null`."""
    rows = null.traced.rows or max((len(array) for array in _arrays(null).values()), default=0)
    smaller, larger = _Reading(null, rows), _Reading(full, rows)
    for slot, array in smaller.arrays.items():
        twin = next((k for k, other in larger.arrays.items() if _is_same(array, other)), None)
        if twin is None and not larger.accounts_for(array, larger) and not larger.is_factor(array):
            return NOT_READ + ", in the same units"
        if twin is not None and _is_transformed(smaller, slot, larger, twin):
            return TRANSFORMED
    for slot in larger.imposed:
        is_read = larger.accounts_for(larger.arrays[slot], smaller) or smaller.is_factor(larger.arrays[slot])
        if not is_read and not all(larger.accounts_for(form, smaller) for form in larger.forms([slot])):
            return "the larger model has a response, an offset or a known variance that the smaller lacks"
    return None


class _Use(NamedTuple):
    """An operation in which a function of the data alone first meets the parameters."""

    op: Op
    value: int


class _Reading:
    """How a log-likelihood uses its `arrays`: those with a value for each row, by their place in its program."""

    def __init__(self, problem: Problem, rows: int) -> None:
        self._problem, self._rows, self._program = problem, rows, problem.traced.terms.program
        self.arrays = {slot: array for slot, array in _arrays(problem).items() if len(array) == rows}
        program, traced = self._program, problem.traced
        self._moving = program.downstream(range(len(traced.terms.spans) + len(traced.settings_used)))
        meetings = [_Use(op, k) for op in program.ops if op.outputs[0] in self._moving for k in op.inputs]
        reached = {slot: program.downstream([slot]) - self._moving for slot in self.arrays}
        self.uses = {slot: [use for use in meetings if use.value in values] for slot, values in reached.items()}

        # Backward from the result: its terms; the factors of what it takes the logarithm of, such as a mean or a
        # variance; and the values that reach it with no parameter to switch them off.
        self._terms, self._factors, self._exposed = set(program.outputs), set[int](), set(program.outputs)
        for op in reversed(program.ops):
            is_scaled = op.name in ("mul", "div") and any(k in program.literals for k in op.inputs)
            if op.outputs[0] in self._terms and (op.name in SUMS | VIEWS | {"reduce_sum", "select_n"} or is_scaled):
                self._terms.update(op.inputs)
            if op.name == "log" or (op.outputs[0] in self._factors and op.name in VIEWS | _POWERS):
                self._factors.update(op.inputs)
            if not self._exposed.isdisjoint(op.outputs) and op.name not in _LOOPS:
                self._exposed.update(k for k in op.inputs if not self._can_switch_off(_Use(op, k)))

    def is_factor(self, array: np.ndarray) -> bool:
        """Whether it is proportional to a column that a free scale multiplies, as an exposure or a weight may be."""
        slots = (slot for slot, uses in self.uses.items() if uses and all(use.op.name == "mul" for use in uses))
        return any(_is_proportional(array, self.arrays[slot]) for slot in slots if slot in self._factors)

    def is_multiplied(self, slot: int) -> bool:
        return any(map(self._can_switch_off, self.uses[slot]))

    @property
    def imposed(self) -> list[int]:
        """The columns whose effect no parameter can remove."""
        columns = (slot for slot, array in self.arrays.items() if array.ndim == 1)
        return [slot for slot in columns if slot in self._exposed and not self.is_multiplied(slot)]

    def accounts_for(self, array: np.ndarray, reader: "_Reading") -> bool:
        """Whether each column is one that `reader` reads or computes, or a combination of this model's covariates."""
        left = _without(_columns(array), list(reader.arrays.values()))
        if not left or self._spans(left, [self.arrays[slot] for slot in self._covariates]):
            return True
        left = _without(left, [value for value in reader.values.values() if value.shape[:1] == (self._rows,)])
        return not left or self.has_covariates_for(left)

    def has_covariates_for(self, columns: Sequence[np.ndarray]) -> bool:
        return self._spans(columns, self.forms(self._covariates))

    def forms(self, slots: Sequence[int]) -> list[np.ndarray]:
        """Some arrays as they meet the parameters, where that is with a value for each row."""
        values = [self.values[use.value] for slot in slots for use in self.uses[slot]]
        return [value for value in values if value.shape[:1] == (self._rows,)]

    @cached_property
    def values(self) -> dict[int, np.ndarray]:
        """The functions of the data that meet the parameters."""
        program, first = self._program, len(self._problem.traced.terms.spans)
        slots = sorted({use.value for uses in self.uses.values() for use in uses})
        part = program.part(range(first, program.arity), slots)
        found = to_host(compiled(Program.run, part)(list(self._problem.arguments().inputs))) if slots else []
        return dict(zip(slots, map(np.asarray, found), strict=True))

    @property
    def _covariates(self) -> list[int]:
        return [slot for slot in self.arrays if slot not in self._exposed and self.is_multiplied(slot)]

    def _spans(self, columns: Sequence[np.ndarray], covariates: Sequence[np.ndarray]) -> bool:
        basis = [column - column[0] for array in covariates for column in _columns(array)]
        varying = [column - column[0] for column in columns if np.ptp(column) > 1e-12 * abs(column).max()]
        return not varying or spans(basis, varying)

    def _can_switch_off(self, use: _Use) -> bool:
        """Whether a parameter can remove the effect of the data in this use, as a coefficient can a covariate's.

        A product has no covariate if it is a term, as y times the predictor is, or a whole mean or variance.
        """
        op, first = use.op, use.value == use.op.inputs[0]
        is_whole = op.outputs[0] in self._terms or (op.name in ("mul", "div") and op.outputs[0] in self._factors)
        if is_whole or not any(k in self._moving for k in op.inputs if k != use.value):
            return False
        by_place = {"div": first, "select_n": first, "gather": not first, "dynamic_slice": not first}
        return by_place.get(op.name, op.name in ("mul", "dot_general", "pow"))


def _is_transformed(null: _Reading, slot: int, full: _Reading, twin: int) -> bool:
    """Whether an array that is no covariate enters both models alike but in other forms, such as y and log y."""
    if null.is_multiplied(slot) or full.is_multiplied(twin):
        return False
    uses, others = null.uses[slot], full.uses[twin]
    if [use.op.name for use in uses] != [use.op.name for use in others]:
        return False
    for use, other in zip(uses, others, strict=True):
        value, counterpart = null.values[use.value], full.values[other.value]
        if value.shape != counterpart.shape or value.shape[:1] != null.arrays[slot].shape[:1]:
            continue
        if _is_same(value, counterpart) or _is_same(-1.0 * value, counterpart):
            continue
        if full.is_factor(full.arrays[twin]) and _is_proportional(value, counterpart):
            continue
        # The larger model's covariates, or its intercept, can make up for a difference in an offset.
        if use.op.name not in SUMS or not full.has_covariates_for(_columns(1.0 * value - counterpart)):
            return True
    return False


def _arrays(problem: Problem) -> dict[int, np.ndarray]:
    """What the log-likelihood reads, as data or from its closure, by its place in the program."""
    traced = problem.traced
    arrays = [*(problem.data.arrays[k] for k in traced.data_used), *traced.captured]
    return {
        slot: np.asarray(array)
        for slot, array in enumerate(arrays, len(traced.terms.spans) + len(traced.settings_used))
        if np.ndim(array) and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    }


def _columns(array: np.ndarray) -> list[np.ndarray]:
    return list(np.nan_to_num(array.real.reshape(len(array), -1).astype(float), posinf=0.0, neginf=0.0).T)


def _without(columns: Sequence[np.ndarray], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The `columns` that are in none of the arrays. Columns are compared by one fixed random contrast."""
    if not columns or not arrays:
        return list(columns)
    contrast = np.random.default_rng(0).standard_normal(len(columns[0]))
    known = np.array([contrast @ column for array in arrays for column in _columns(array)])
    return [column for column in columns if abs(known - contrast @ column).min() > 1e-9 * np.linalg.norm(column)]


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and (one is other or np.allclose(one, other, 1e-10, 0, equal_nan=True))


def _is_proportional(one: np.ndarray, other: np.ndarray) -> bool:
    return _is_same(one * abs(1.0 * other).sum(), other * abs(1.0 * one).sum())
