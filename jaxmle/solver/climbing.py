"""Drive Newton's method to its end: in Python on the host, or as one loop under a trace."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced, select, take, to_host
from jaxmle.progress import checkpoint
from jaxmle.solver.newton import Climb, Evaluate, Point, State, Task, advance, begin, finish
from jaxmle.solver.status import INVALID, RUNNING

EvaluateEach = Callable[[Array, Array, Any], Point]  # from the numbers of some datasets, their z and their aux

_advance_traced_once = jax.jit(advance, static_argnums=2)  # for all objectives with as many coordinates


def climb(evaluate: Evaluate, task: Task, exacting: bool = False) -> Climb:
    """Run one task to its end, or under a trace a batch of them in step.

    `exacting` is for a caller that needs the curvature as precisely as the estimate.
    """
    state = begin(task)
    if is_traced(state):

        def step(state: State) -> State:
            advanced = _advance_traced_once(state, evaluate(state.trial, state.point.aux), exacting)
            return select(state.outcome == RUNNING, advanced, state) if state.outcome.size > 1 else advanced

        return finish(jax.lax.while_loop(lambda state: (state.outcome == RUNNING).any(), step, state))
    with np.errstate(all="ignore"):
        while state.outcome == RUNNING:
            state = step_on_host(evaluate, state, exacting)
        return to_host(finish(state))


def step_on_host(evaluate: Evaluate, state: State, exacting: bool = False) -> State:
    """Evaluate the trial point and advance. Between steps, progress shows and Ctrl-C takes effect."""
    checkpoint(steps=1)
    return advance(state, to_host(evaluate(state.trial, state.point.aux)), exacting)


def climb_each(evaluate: EvaluateEach, tasks: Task, exacting: bool = False) -> Climb:
    """Run a batch of tasks on the host. `evaluate(datasets, z, aux)` sees only those that are still running."""
    return step_each(
        lambda state: advance(state, evaluate(state.task.dataset, state.trial, state.point.aux), exacting), tasks
    )


def step_each(step: Callable[[State], State], tasks: Task) -> Climb:
    """Apply `step` to the states of those tasks that are still running, until none is."""
    state, places = begin(tasks), np.flatnonzero(tasks.budget >= 0)
    results = jax.tree.map(np.array, finish(state._replace(outcome=np.full_like(state.outcome, INVALID))))
    state = take(state, places)
    with np.errstate(all="ignore"):
        while len(places):
            state = step(state)
            if not (is_running := state.outcome == RUNNING).all():
                done, rest = np.flatnonzero(~is_running), np.flatnonzero(is_running)
                for whole, part in zip(*map(jax.tree.leaves, (results, finish(take(state, done)))), strict=True):
                    whole[..., places[done]] = part
                state, places = take(state, rest), places[rest]
    return results
