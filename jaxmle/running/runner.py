"""The one runner: it drives the solver on any `Objective`, for one dataset or a batch, on the host or compiled."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, stack, take
from jaxmle.policy import policy
from jaxmle.running.pool import run_pooled
from jaxmle.solver.climbing import EvaluateEach, climb, climb_each
from jaxmle.solver.newton import Climb, Evaluate, Point, Run, Task, begin, finish
from jaxmle.solver.objective import Objective, PureObjective, has_cheap_curvature, has_costly_hessian
from jaxmle.solver.secants import climb_by_secants
from jaxmle.solver.shortcuts import (
    CLOSE,
    NEAR,
    NEARER,
    after_probe,
    after_short_step,
    approach,
    challenge,
    finish_approach,
)
from jaxmle.solver.status import INVALID
from jaxmle.tracing.backend import host_devices, on_cpu
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import USUAL_EVALUATIONS, compiled
from jaxmle.tracing.host.plan import CALL
from jaxmle.tracing.kernel import Account, account_of, block_count
from jaxmle.tracing.xla import jitted

# A job that has been repeated is expected to come this many times as often again: a large one is more likely to be
# part of a simulation.
REPEATS_OF_SMALL, REPEATS_OF_LARGE = 3, 12
# Of a challenge. Cheap curvature that needs more is crawling, as it does toward a variance of zero.
MOST_CHEAP_STEPS = 8


class Runner:
    """Climbs an objective for the verdict, which calls it with one `Task` after another.

    Make one with `of`, `in_sequence` or `of_block`. Either `member(k)` is the objective of dataset k, and the tasks
    climb in turn with the shortcuts of `solver.shortcuts`; or `block` runs them all at once, without shortcuts. Tasks
    and results may have a batch axis, which comes last.
    """

    def __init__(self, member: Callable[[int], Objective] | None = None, block: Run | None = None) -> None:
        self._member: Any = member
        self._block, self._account, self._saving = block, Account(), 0
        self._accepted: dict[int, np.ndarray] = {}  # the last point of each head start whose climb is yet to come
        self._has_head_start = self._is_probed = False

    @classmethod
    def of(cls, objective: Objective) -> Self:
        """A runner for one dataset."""
        return cls(lambda _: objective)

    @classmethod
    def in_sequence(cls, member: Callable[[int], Objective], saving: int = 0, device: Any = None) -> Self:
        """A runner for a few datasets, whose objectives `member(k)` are pytrees of one shape.

        Compiling a whole evaluation would save the cost `saving` each time. Once earlier fits of that shape have
        lost enough, as in a loop of simulations, it is compiled for the `device`, if that is a CPU, or else the host.
        """
        runner = cls(member := lru_cache(None)(member))
        if saving:
            leaves, structure = jax.tree.flatten(member(0))
            account = account_of(structure, *map(np.shape, leaves))
            if account.settled >= policy().regression_cost:
                device = device if on_cpu(device) else host_devices()[0]
                return cls(lru_cache(None)(lambda k: _Compiled(jax.device_put(member(k), device))))
            runner._account, runner._saving = account, saving
        return runner

    @classmethod
    def of_block(
        cls, function: PureObjective, data: Any, mapped: Any, lanes: int, device: Any, on_host: EvaluateEach | None
    ) -> Self:
        """A runner for a block of datasets. `mapped` is a pytree like `data`, true where an array has a row for each.

        Steps are taken on the host for all at once, with evaluations by `on_host` or else by `function`, until
        compiling Newton's whole loop would pay. That loop vectorizes so many `lanes`.
        """
        return cls(block=_on_block(function, data, mapped, lanes, device, on_host))

    def __call__(self, tasks: Task) -> Climb:
        return self._block(tasks) if self._block else _map_tasks(self._climb, tasks)

    def head_start(self, tasks: Task, near: float = NEAR, is_probed: bool = False) -> Task | None:
        """The tasks moved to within a decrement `near` of their maxima, by cheap curvature or else by secants.

        The result is None if the objective offers neither. `is_probed` is for an objective that may have any shape: one
        exact Hessian then serves two points only if gradients show that it has not changed between them.
        """
        if self._block:
            return None
        self._is_probed = is_probed
        if not has_cheap_curvature(self._member(0)):
            return _map_tasks(self._by_secants, tasks) if has_costly_hessian(self._member(0)) else None

        def move(task: Task) -> Task:
            k = int(task.dataset)
            moved, self._accepted[k] = approach(partial(self._approximate, k), task, near)
            return moved

        self._has_head_start = True
        return _map_tasks(move, tasks)

    def slope(self) -> Evaluate | None:
        """One dataset's exact value and gradient without its Hessian, or None unless that is much quicker."""
        objective = self._member(0)
        if has_cheap_curvature(objective):
            return partial(objective.approximate, is_rough=False)
        return objective.slope if has_costly_hessian(objective) else None

    def probe(self, tasks: Task) -> Climb:
        """Evaluate where the tasks start, with cheap curvature if a head start was worth taking."""
        tasks = tasks._replace(budget=0 * tasks.budget)
        if not self._has_head_start:
            return self(tasks)
        return _map_tasks(lambda t: climb(partial(self._member(int(t.dataset)).approximate, is_rough=True), t), tasks)

    def challenge(self, tasks: Task, heights: np.ndarray) -> Climb:
        """Climb, but spare the last steps toward a maximum that is no higher than the task's known height."""
        if self._block:
            return self._block(tasks)
        if self._has_head_start:
            brief = tasks._replace(budget=np.minimum(tasks.budget, MOST_CHEAP_STEPS))
            moved = _map_tasks(lambda t: approach(partial(self._approximate, int(t.dataset)), t, NEAR)[0], brief)
            tasks = moved._replace(budget=tasks.budget)
        return _map_tasks(
            lambda t, height: challenge(partial(self._evaluate, int(t.dataset)), t, height), tasks, heights
        )

    def _climb(self, task: Task) -> Climb:
        if task.budget < 0:
            return finish(begin(task))._replace(outcome=np.array(INVALID, np.int32))
        evaluate = partial(self._evaluate, k := int(task.dataset))
        if k in self._accepted:
            slope = partial(self._approximate, k, is_rough=False) if self._has_head_start else self._member(k).slope
            spare = partial(after_probe if self._is_probed else after_short_step, slope)
            return finish_approach(evaluate, spare, task, self._accepted.pop(k))
        return climb(evaluate, task)

    def _by_secants(self, task: Task) -> Task:
        """Climb so near that one exact Hessian will do, if that takes fewer gradients than a second would cost."""
        objective = self._member(k := int(task.dataset))
        if objective.hessian_price < policy().price_of_sparing:
            return task._replace(z=climb_by_secants(objective, task, CLOSE)[0])
        z, self._accepted[k] = climb_by_secants(objective, task, NEARER)
        return task._replace(z=z)

    def _evaluate(self, k: int, z: Array, aux: Any) -> Point:
        self._account.spent += self._saving
        return self._member(k).evaluate(z, aux)

    def _approximate(self, k: int, z: Array, aux: Any, is_rough: bool) -> Point:
        self._account.spent += self._saving
        return self._member(k).approximate(z, aux, is_rough)


class _Compiled:
    """An objective that is a pytree, evaluated by one program."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def evaluate(self, z: Array, aux: Any) -> Point:
        return jitted(evaluate_tree, is_hot=True)(z, aux, self._objective)


def evaluate_tree(z: Array, aux: Any, objective: Objective) -> Point:
    """The `PureObjective` of any objective that is a pytree, and so can be passed as its own data."""
    return objective.evaluate(z, aux)


def evaluation(function: PureObjective, z: Array, aux: Any, data: Any) -> Point:
    """Call a `PureObjective`. This is the form that `compiled` takes, with the function as its key."""
    return function(z, aux, data)


def _map_tasks(function: Callable[..., Any], tasks: Task, *others: np.ndarray) -> Any:
    """Call `function(task, *others)` for one task, or for each of a batch with the results stacked on a last axis."""
    if not np.ndim(tasks.budget):
        return function(tasks, *others)
    return stack([function(take(tasks, k), *(other[k] for other in others)) for k in range(len(tasks.budget))])


def _on_block(
    function: PureObjective, data: Any, mapped: Any, lanes: int, device: Any, on_host: EvaluateEach | None
) -> Run:
    """The `Run` behind `Runner.of_block`. Its first call decides between the compiled loop and steps on the host."""
    arrays, flags = jax.tree.leaves(data), jax.tree.leaves(mapped)
    account = account_of(function, *map(np.shape, arrays))
    numbers = sum(math.prod(array.shape[1:]) for array, flag in zip(arrays, flags, strict=True) if flag)
    batch = Batch(compiled(evaluation, function), data, mapped, device)
    pooled, is_pooled = run_pooled(function, data, mapped, lanes, device) if any(flags) else None, list[bool]()

    def run(task: Task) -> Climb:
        def saving(steps: np.ndarray, repeats: int) -> int:
            """Each round of steps takes many calls, and each step some arithmetic and a copy of its data."""
            arithmetic = (1000 + 250 * len(task.z) ** 2 + 3 * numbers) * steps.sum()
            return int(min(repeats, REPEATS_OF_SMALL) * 1000 * CALL * steps.max(initial=0) + repeats * arithmetic)

        if not is_pooled:
            foreseen = saving(USUAL_EVALUATIONS * (task.budget > 0), 1) * block_count()
            is_pooled.append(account.settled + foreseen >= policy().loop_cost)
        fit = pooled(task) if pooled and is_pooled[0] else climb_each(on_host or batch, task)
        account.spent += saving((fit.steps + 1) * (task.budget >= 0), REPEATS_OF_LARGE)
        # The loop spares compiling the evaluations on their own.
        account.spent, batch.work_in_numpy = account.spent + REPEATS_OF_SMALL * batch.work_in_numpy, 0
        return fit

    return run
