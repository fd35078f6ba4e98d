"""Climb from a start at which all the members of a batch have the same predictors, as in a scan or a bootstrap.

There the density is evaluated once for all, and each member gets its exact Hessian from products with its own columns
or weights. Its maximum is usually near, so steps with that Hessian and fresh gradients reach it, and one further exact
evaluation verifies it.
"""

from functools import partial

import numpy as np

from jaxmle.batched.rows import RowBatch, evaluate_independent, gradient_independent
from jaxmle.numerics.linalg import matvec, transpose
from jaxmle.solver.newton import STEADY, Climb, Run, Task, advance, begin, curvature_change, finish, rerun, restrict
from jaxmle.solver.status import INTERIOR, RUNNING

# The most steps with the first Hessian.
_MOST_CHORDS = 4
# A Newton step with a decrement this small is taken unevaluated, if the long way there hardly changed the Hessian.
_NEGLIGIBLE = 1e-7


def climb_from_shared(batch: RowBatch, run: Run, task: Task) -> Climb:
    """The same as `run(task)`, for the objective of independent rows, but quicker where the start is shared."""
    if len(task.budget) < 2 or (task.budget < 2).any() or not batch.is_alike_at(task.z):
        return run(task)
    members, in_parts = task.dataset, batch.in_parts
    with np.errstate(all="ignore"):
        first = advance(begin(task), in_parts(partial(evaluate_independent, is_alike=True), members, task.z, ()))
        step, root = first.step.step.copy(), first.step.root
        which = np.flatnonzero(first.step.is_newton & (first.outcome == RUNNING))
        bound = first.step.decrement[which]
        for _ in range(_MOST_CHORDS):
            if len(which):
                gradient = in_parts(gradient_independent, members[which], (task.z + step)[:, which])
                whitened = matvec(transpose(root[..., which]), np.where(task.held[:, which], 0, gradient))
                is_closer = (decrement := (whitened**2).sum(0)) < STEADY * bound
                step[:, which] += np.where(is_closer, matvec(root[..., which], whitened), 0)
                # Each step shrinks the decrement by about the same factor, and the first by a quarter of that.
                goes_on = is_closer & (6 * decrement**2 > _NEGLIGIBLE * bound)
                which, bound = which[goes_on], decrement[goes_on]
        first = first._replace(step=first.step._replace(step=step))
        state = advance(first, point := in_parts(evaluate_independent, members, first.trial, ()))
        is_steady = curvature_change(root, restrict(point, task.held)[1]) < STEADY
        is_there = (state.task.z == first.trial).all(0) & state.step.is_newton & (state.step.decrement < _NEGLIGIBLE)
        is_done = (first.outcome == RUNNING) & first.step.is_newton & state.confirmed & is_steady & is_there
        fit = finish(state._replace(outcome=np.where(is_done, np.int32(INTERIOR), state.outcome)))
    is_newton = state.step.is_newton & (state.step.decrement < 1)
    return rerun(run, task, fit, np.where(is_newton, state.trial, fit.z), task.held, ~is_done, task.budget)
