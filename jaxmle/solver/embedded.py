"""Climb and judge a batch of tasks inside the caller's own program. Batch axes come last.

The verdict climbs from a dozen places, and compiling all of them takes many seconds. So as little is compiled as will
do, and the host steers it. There are three ways, which run the same solver and give the same verdicts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, put, take
from jaxmle.solver.climbing import climb, climb_each
from jaxmle.solver.newton import Climb, Point, Run, Task, begin, finish
from jaxmle.solver.verdict import Verdict, as_it_ended, is_doubtful, judge
from jaxmle.tracing.steering import steered

EvaluateAll = Callable[[tuple[Array, Any]], Point]  # from every member's coordinates and warm start


def blank_verdict(task: Task) -> Verdict:
    """A verdict with the shapes of one on this task."""
    return as_it_ended(finish(begin(task)))


def with_compiled_verdict(evaluate: EvaluateAll, task: Task, kinked: bool, start: Array) -> Verdict:
    """Compile everything, for a program that cannot call the host. The climbs begin at `start`."""
    return judge(jax.jit(partial(_climb, evaluate)), task, kinked, start)  # Its many climbs share one trace.


def with_compiled_climb(evaluate: EvaluateAll, task: Task, kinked: bool, start: Array) -> Verdict:
    """Compile one climb, and call on the host only if its end is in doubt."""

    def judge_on_host(run: Run, inputs: tuple[Task, Array]) -> Verdict:
        task, start = inputs
        skipped = task._replace(z=start, budget=np.full_like(task.budget, -1))
        return judge(lambda some: take(run(put(skipped, some.dataset, some)), some.dataset), task, kinked, start)

    def if_plain(fit: Climb) -> tuple[Flag, Verdict]:
        return ~is_doubtful(task, fit, kinked).any(), as_it_ended(fit)

    first = task._replace(z=start)
    return steered(judge_on_host, partial(_climb, evaluate), (task, start), first, blank_verdict(task), if_plain)


def with_compiled_objective(evaluate: EvaluateAll, task: Task, kinked: bool, start: Array) -> Verdict:
    """Compile only the objective, and take each step on the host. This suits one that is costly beside a step."""

    def judge_on_host(evaluate: EvaluateAll, inputs: tuple[Task, Array]) -> Verdict:
        task, start = inputs
        latest = start, task.aux

        def evaluate_some(members: Array, z: Array, aux: Any) -> Point:
            nonlocal latest
            latest = put(latest, members, (z, aux))
            return take(evaluate(latest), members)

        return judge(partial(climb_each, evaluate_some, exacting=True), task, kinked, start)

    return steered(judge_on_host, evaluate, (task, start), (start, task.aux), blank_verdict(task))


def _climb(evaluate: EvaluateAll, task: Task) -> Climb:
    # The caller's derivatives rest on the last curvature, so it must be as precise as the estimate.
    return climb(lambda z, aux: evaluate((z, aux)), task, exacting=True)
