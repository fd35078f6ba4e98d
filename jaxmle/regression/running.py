"""Run tasks on a regression's objective: on the host for one response, and traced for a block of many."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take, to_host
from jaxmle.policy import policy
from jaxmle.running.runner import Runner as BlockRunner
from jaxmle.running.runner import _account_of as account_of
from jaxmle.running.slabs import padded
from jaxmle.solver.climbing import climb, step_on_host
from jaxmle.solver.newton import Climb, Point, Task, begin, finish
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING
from jaxmle.tracing.kernel import Account
from jaxmle.tracing.xla import jitted

# Fewer responses than this are done in less time than tracing their objective would take.
FEWEST_TRACED = 12
# A guessed Hessian leads to within this decrement. Over a step so short, the exact one does not change.
NEAR, SHORT_STEP = 1e-6, 1e-5
# A climb that converges quadratically knows its height from this decrement on; or from 1, if that is so far too low.
CLOSE, FAR_BELOW = 1e-3, 10.0
# A logarithm of this variance may lie on a plateau, from which a climb can yet rise.
PLATEAU = 4.0
# What compiling one response's objective costs, and what it saves on each of its numbers, in the work of
# `tracing.host.plan`. Past the third, XLA loses as much in paging its temporaries.
SAVED_EACH, MOST_COMPILED_NUMBERS = 100, 2**21


class Objectives(NamedTuple):
    """An objective for some responses. The arrays `own` among its leaves have a row for each."""

    objective: Any
    own: list[np.ndarray]
    numbers: int  # in the widest array of one evaluation
    can_be_traced: bool = True
    suits_compiler: bool = False  # for a single response

    @property
    def mapped(self) -> Any:
        return jax.tree.map(lambda leaf: any(leaf is own for own in self.own), self.objective)

    def member(self, which: int) -> Any:
        return jax.tree.map(lambda leaf, is_own: leaf[which] if is_own else leaf, self.objective, self.mapped)

    def runner(self, capacity: int, device: Any = None) -> Any:
        return Runner(self, capacity, device)


class Runner:
    """A `Run` for a batch. Blocks of one `capacity` share their programs."""

    def __init__(self, objectives: Objectives, capacity: int, device: Any = None) -> None:
        self._member, self._traced, self._guesses = cache(objectives.member), None, False
        self._near: dict[int, Array] = {}  # the last point that each head start evaluated
        self._account, self._saving, self._is_compiled = Account(), SAVED_EACH * objectives.numbers, False
        if objectives.suits_compiler and objectives.numbers <= MOST_COMPILED_NUMBERS and capacity < FEWEST_TRACED:
            leaves, structure = jax.tree.flatten(self._member(0))
            self._account = account_of(structure, *map(np.shape, leaves))
            self._is_compiled = self._account.settled >= policy().regression_cost  # as in a loop of simulations
            if self._is_compiled:
                self._member = cache(lambda which: jax.device_put(objectives.member(which), device))
        if capacity >= FEWEST_TRACED and objectives.can_be_traced:
            pad = lambda leaf, is_own: padded(leaf, leaf.dtype, capacity, capacity) if is_own else leaf
            data = jax.tree.map(pad, objectives.objective, objectives.mapped)
            self._traced = BlockRunner.of_block(
                _evaluate, data, objectives.mapped, policy().loop_lanes(objectives.numbers), device, None
            )

    def __call__(self, tasks: Task) -> Climb:
        if self._traced:
            return self._traced(tasks)
        return _stacked([self._climb(take(tasks, k)) for k in range(len(tasks.budget))])

    def challenge(self, tasks: Task, heights: np.ndarray) -> Climb:
        """Climb, but spare the last steps toward a maximum that is no higher than one already known."""
        if self._traced:
            return self._traced(tasks)
        return _stacked([self._challenge(take(tasks, k), height) for k, height in enumerate(heights)])

    def head_start(self, tasks: Task, near: float = NEAR) -> Task | None:
        """Where exact Hessians are dear, approach the maximum by guessed ones that secants correct."""
        if self._traced or self._is_compiled:
            return None
        ends, self._guesses = [], True
        for task in (take(tasks, k) for k in range(len(tasks.budget))):
            state, evaluate = begin(task), _with_secants(partial(self._evaluate, int(task.dataset)))
            while task.budget > 0 and state.outcome == RUNNING and (state.steps < 0 or state.step.decrement > near):
                state = step_on_host(evaluate, state)
            is_near = state.outcome == RUNNING and state.step.is_newton and state.steps > 0
            ends.append(state.task._replace(z=state.trial if is_near else state.task.z, aux=state.point.aux))
            self._near[int(task.dataset)] = state.task.z
        return _stacked(ends)

    def probe(self, tasks: Task) -> Climb:
        """Evaluate, with a guessed Hessian where a head start was worth taking."""
        tasks = tasks._replace(budget=0 * tasks.budget)
        if not self._guesses:
            return self(tasks)
        each = (take(tasks, k) for k in range(len(tasks.budget)))
        return _stacked(
            [climb(partial(self._member(int(t.dataset)).evaluate, is_exact=False, is_rough=True), t) for t in each]
        )

    def _climb(self, task: Task) -> Climb:
        if task.budget < 0:
            return finish(begin(task))._replace(outcome=np.int32(INVALID))
        evaluate, known = partial(self._evaluate, int(task.dataset)), self._near.pop(int(task.dataset), None)
        fit = climb(evaluate if known is None else _sparing_hessians(evaluate), task)
        return climb(evaluate, task._replace(z=known)) if known is not None and fit.outcome == INVALID else fit

    def _challenge(self, task: Task, height: float) -> Climb:
        state, evaluate = begin(task), partial(self._evaluate, int(task.dataset))
        while state.outcome == RUNNING:
            with np.errstate(all="ignore"):
                last, state = state.step, step_on_host(evaluate, state)
            step, gap = state.step, height - state.point.value - state.step.predicted
            is_closing_in = last.is_newton and step.is_newton and step.decrement < last.decrement / 10
            is_closing_in &= (np.square(step.root[task.constrained]).sum(1) < PLATEAU).all()
            if is_closing_in and gap > -step.decrement / 10 and step.decrement < (1.0 if gap > FAR_BELOW else CLOSE):
                fit = to_host(finish(state._replace(outcome=np.int32(INTERIOR))))
                value = height if gap < step.decrement / 10 else fit.point.value
                return fit._replace(point=fit.point._replace(value=np.float64(value)))
        return to_host(finish(state))

    def _evaluate(self, member: int, z: Array, aux: Any, *shortcuts: bool) -> Point:
        if self._is_compiled:
            return jitted(_evaluate, is_hot=True)(z, aux, self._member(member))
        self._account.spent += self._saving
        if shortcuts and hasattr(self._member(member), "approximate"):
            return self._member(member).approximate(z, aux, any(shortcuts))
        return self._member(member).evaluate(z, aux, *shortcuts)


def _evaluate(z: Array, aux: Any, objective: Any) -> Point:
    return objective.evaluate(z, aux)


def _stacked(members: list[Any]) -> Any:
    if len(members) == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], members[0])
    return jax.tree.map(lambda *leaves: np.stack(leaves, -1), *members)


def _sparing_hessians(evaluate: Callable[..., Point]) -> Callable[[Array, Any], Point]:
    """An exact Hessian also serves the next point, if that is a short step away."""
    last: list[Any] = []

    def sparing(z: Array, aux: Any) -> Point:
        if last:
            then, hessian = last.pop()
            scale = np.maximum(abs(z), abs(hessian.diagonal()) ** -0.5).clip(0, 1 + abs(z))
            if (abs(z - then) <= SHORT_STEP * scale).all():
                return evaluate(z, aux, False)._replace(hessian=hessian)
        last.append((z, (point := evaluate(z, aux)).hessian))
        return point

    return sparing


def _with_secants(evaluate: Callable[..., Point]) -> Callable[[Array, Any], Point]:
    """BFGS, on what the guess lacks."""
    last: list[Any] = []

    def corrected(z: Array, aux: Any) -> Point:
        point = evaluate(z, aux, False, True)
        if not np.isfinite(point.value):
            return point
        information = -point.hessian
        if last:
            step, change, information = z - last[0], last[1] - point.gradient, information + last[2]
            if np.linalg.eigvalsh(information)[0] <= 0:
                information = -point.hessian
            # A long step says little of the curvature at its end.
            if 0.25 < (step @ change) / (step @ (moved := information @ step)) < 4 and abs(step).max() < 0.1:
                information = (
                    information + np.outer(change, change) / (step @ change) - np.outer(moved, moved) / (step @ moved)
                )
        last[:] = z, point.gradient, information + point.hessian
        return point._replace(hessian=-information)

    return corrected
