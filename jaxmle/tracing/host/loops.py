"""Scans, loops and branches in NumPy, given the plans of their bodies. Arrays have a last axis of lanes."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from jaxmle.progress import checkpoint
from jaxmle.tracing.host.elementwise import choose
from jaxmle.tracing.host.plan import HostPlan
from jaxmle.tracing.host.shapes import in_step, stretch


class OverBudget(Exception):
    """A loop of unknown length has run for as long as compiling it would take."""


@dataclass
class Budget:
    """The work that loops of unknown length may still do in NumPy."""

    left: float


budget: ContextVar[Budget] = ContextVar("budget")


def run_while(test: HostPlan, body: HostPlan, counts: tuple[int, int], *values: np.ndarray) -> list[np.ndarray]:
    """Run a while loop. A lane that has finished keeps its values while the others go on.

    `values` are the constants of the test, those of the body, and the carry. `counts` has the numbers of the first two.
    """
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


def run_cond(branches: Sequence[HostPlan], index: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Run each branch that some lane's `index` names, and give every lane the results of its branch."""
    taken, which = np.unique(np.clip(index, 0, len(branches) - 1), return_inverse=True)
    results = [branches[k](*values) for k in taken]
    return results[0] if len(taken) == 1 else [_where(which, *cases) for cases in zip(*results, strict=True)]


def _where(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """Choose a case for each lane. Under `vmap`, `which` has the leading axes of the cases too."""
    return choose(which.reshape(*which.shape[:-1], *[1] * (cases[0].ndim - which.ndim), which.shape[-1]), *cases)


class Scan:
    """Runs `jax.lax.scan`, whose body takes `shared` constants, `carried` values, and a slice of each other input.

    Only the recurrence goes step by step. What precedes or follows it treats a stretch of steps as further lanes.
    """

    def __init__(self, body: HostPlan, shared: int, carried: int, length: int, reverse: bool) -> None:
        self._shared, self._carried, self._length, self._reverse = shared, carried, length, reverse
        carry, rows = body.inputs[shared : shared + carried], body.inputs[shared + carried :]
        self._once, per_step = body.split([*carry, *rows])
        self._ahead, behind = per_step.split(carry)
        ahead, invariant = self._ahead.outputs, set(self._once.outputs)

        recurrence = behind.part(behind.inputs, body.outputs[:carried])
        known = {*carry, *(k for step in recurrence.steps for k in step.outputs)}
        after = behind.part([*known, *ahead], body.outputs[carried:])
        self._kept = sorted(_read_by(after) & known)
        self._fixed = sorted(_read_by(recurrence) & invariant)
        self._fed = sorted(_read_by(recurrence) & set(ahead) - invariant)
        self._recurrence = behind.part([*self._fixed, *carry, *self._fed], [*body.outputs[:carried], *self._kept])
        self._after = after.part([*self._kept, *ahead], after.outputs)
        self._lanes = per_step.lanes
        self.work = length * per_step.work + self._once.work
        self.calls = (
            length * (self._recurrence.calls + 3) + per_step.calls * -(-length // per_step.lanes) + self._once.calls
        )

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        lanes, first_row = max([1, *(x.shape[-1] for x in values)]), self._shared + self._carried
        order = slice(None, None, -1 if self._reverse else 1)
        invariant = dict(zip(self._once.outputs, self._once(*values[: self._shared]), strict=True))
        fixed, carry = [invariant[k] for k in self._fixed], list(values[self._shared : first_row])
        stride, pieces = max(1, self._lanes // lanes), []
        for first in range(0, self._length, stride):
            checkpoint()
            count = min(stride, self._length - first)
            rows = [_fold(x[order][first : first + count], count, lanes) for x in values[first_row:]]
            ahead = self._ahead(*rows, *(_fold(x[None], count, lanes) for x in invariant.values()))
            by_value, history = dict(zip(self._ahead.outputs, ahead, strict=True)), []
            for _, *fed in zip(range(count), *(_unfold(by_value[k], count) for k in self._fed), strict=True):
                results = self._recurrence(*fixed, *carry, *fed)
                carry = results[: self._carried]
                history.append(results[self._carried :])
            kept = [_fold(_stacked(by_step), count, lanes) for by_step in zip(*history, strict=True)]
            pieces.append([_unfold(x, count) for x in self._after(*kept, *ahead)])
        return [*carry, *(np.concatenate(in_step(by_piece))[order] for by_piece in zip(*pieces, strict=True))]


def _read_by(plan: HostPlan) -> set[int]:
    return plan.read | set(plan.outputs)


def _stacked(values: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(values if len({x.shape for x in values}) == 1 else np.broadcast_arrays(*values))


def _fold(x: np.ndarray, steps: int, lanes: int) -> np.ndarray:
    """Merge a leading axis of steps into the lanes: from (steps, ..., lanes) to (..., steps * lanes)."""
    shape = x.shape[1:-1]
    if len(x) == x.shape[-1] == 1:
        return x[0]
    return stretch(x.transpose(*range(1, x.ndim - 1), 0, -1), (*shape, steps), lanes).reshape(*shape, steps * lanes)


def _unfold(x: np.ndarray, steps: int) -> np.ndarray:
    """Undo `_fold`: from (..., steps * lanes) to (steps, ..., lanes)."""
    x = stretch(x, x.shape[:-1], max(steps, x.shape[-1]))
    return x.reshape(*x.shape[:-1], steps, x.shape[-1] // steps).transpose(-2, *range(x.ndim - 1), -1)
