"""Scans, loops and branches, given the plans of their bodies."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from jaxmle.progress import checkpoint
from jaxmle.tracing.host.elementwise import choose
from jaxmle.tracing.host.plan import Plan
from jaxmle.tracing.host.shapes import in_step, stretch


class OverBudget(Exception):
    """A loop of unknown length has run for as long as compiling it would take."""


@dataclass
class Budget:
    left: float


budget: ContextVar[Budget] = ContextVar("budget")


def run_while(test: Plan, body: Plan, counts: tuple[int, int], *values: np.ndarray) -> list[np.ndarray]:
    """A lane that has finished keeps its values while the others go on."""
    of_test, of_body, carry = values[: counts[0]], values[counts[0] : sum(counts)], values[sum(counts) :]
    remaining = budget.get(Budget(np.inf))
    while (goes_on := test(*of_test, *carry)[0]).any():
        new = body(*of_body, *carry)
        remaining.left -= body.cost(max(x.shape[-1] for x in new)) + test.cost()
        if remaining.left < 0:
            raise OverBudget
        checkpoint()
        carry = tuple(_where(goes_on, *pair) for pair in zip(carry, new, strict=True))
    return list(carry)


def run_cond(branches: Sequence[Plan], index: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    taken, which = np.unique(np.clip(index, 0, len(branches) - 1), return_inverse=True)
    results = [branches[k](*values) for k in taken]
    return results[0] if len(taken) == 1 else [_where(which, *cases) for cases in zip(*results, strict=True)]


def _where(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """By lane. A test under `vmap` has the leading axes of the values too."""
    return choose(which.reshape(*which.shape[:-1], *[1] * (cases[0].ndim - which.ndim), which.shape[-1]), *cases)


class Scan:
    """Only the recurrence goes step by step. What precedes or follows it takes a stretch of steps as more lanes."""

    def __init__(self, body: Plan, shared: int, carried: int, length: int, reverse: bool) -> None:
        self._shared, self._carried, self._length, self._reverse = shared, carried, length, reverse
        carry, rows = body.inputs[shared : shared + carried], body.inputs[shared + carried :]
        self._once, each = body.split([*carry, *rows])
        self._ahead, behind = each.split(carry)
        ahead, invariant = self._ahead.outputs, set(self._once.outputs)

        recurrence = behind.part(behind.inputs, body.outputs[:carried])
        known = {*carry, *(k for step in recurrence.steps for k in step.outputs)}
        after = behind.part([*known, *ahead], body.outputs[carried:])
        self._kept = sorted(_read_by(after) & known)
        self._fixed = sorted(_read_by(recurrence) & invariant)
        self._fed = sorted(_read_by(recurrence) & set(ahead) - invariant)
        self._recurrence = behind.part([*self._fixed, *carry, *self._fed], [*body.outputs[:carried], *self._kept])
        self._after = after.part([*self._kept, *ahead], after.outputs)
        self._lanes = each.lanes
        self.work = length * each.work + self._once.work
        self.calls = length * (self._recurrence.calls + 3) + each.calls * -(-length // each.lanes) + self._once.calls

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        lanes, first_row = max([1, *(x.shape[-1] for x in values)]), self._shared + self._carried
        turn = slice(None, None, -1 if self._reverse else 1)
        invariant = dict(zip(self._once.outputs, self._once(*values[: self._shared]), strict=True))
        fixed, carry = [invariant[k] for k in self._fixed], list(values[self._shared : first_row])
        stride, pieces = max(1, self._lanes // lanes), []
        for first in range(0, self._length, stride):
            checkpoint()
            count = min(stride, self._length - first)
            rows = [_fold(x[turn][first : first + count], count, lanes) for x in values[first_row:]]
            ahead = self._ahead(*rows, *(_fold(x[None], count, lanes) for x in invariant.values()))
            by_value, history = dict(zip(self._ahead.outputs, ahead, strict=True)), []
            for _, *fed in zip(range(count), *(_unfold(by_value[k], count) for k in self._fed), strict=True):
                results = self._recurrence(*fixed, *carry, *fed)
                carry = results[: self._carried]
                history.append(results[self._carried :])
            kept = [_fold(_stacked(own), count, lanes) for own in zip(*history, strict=True)]
            pieces.append([_unfold(x, count) for x in self._after(*kept, *ahead)])
        return [*carry, *(np.concatenate(in_step(own))[turn] for own in zip(*pieces, strict=True))]


def _read_by(plan: Plan) -> set[int]:
    return plan.read | set(plan.outputs)


def _stacked(values: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(values if len({x.shape for x in values}) == 1 else np.broadcast_arrays(*values))


def _fold(x: np.ndarray, steps: int, lanes: int) -> np.ndarray:
    """From a leading axis of steps to as many times the lanes."""
    shape = x.shape[1:-1]
    if len(x) == x.shape[-1] == 1:
        return x[0]
    return stretch(x.transpose(*range(1, x.ndim - 1), 0, -1), (*shape, steps), lanes).reshape(*shape, steps * lanes)


def _unfold(x: np.ndarray, steps: int) -> np.ndarray:
    x = stretch(x, x.shape[:-1], max(steps, x.shape[-1]))
    return x.reshape(*x.shape[:-1], steps, x.shape[-1] // steps).transpose(-2, *range(x.ndim - 1), -1)
