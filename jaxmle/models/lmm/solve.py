"""Maximize over theta with the Newton loop and its verdict, and make exact the variances that belong at zero."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.layout import Layout
from jaxmle.models.lmm.likelihood import Profile, profiled_loglik
from jaxmle.models.lmm.maximum import Maximum, describe
from jaxmle.models.lmm.reduction import Reduction, Response, Responses, join
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.arrays import Tree, put, take
from jaxmle.running.blocks import block_capacity, in_blocks, lane_count
from jaxmle.running.compiled import run_compiled
from jaxmle.running.pool import run_pooled
from jaxmle.running.slabs import padded
from jaxmle.solver.newton import Climb, Point, Run, Task, new_task
from jaxmle.solver.status import BOUNDARY, INTERIOR, INVALID, UNBOUNDED
from jaxmle.solver.verdict import Verdict, judge

# A variance below this share of a level's sampling variance is tried at zero.
_SUSPECT = 1e-4
# Zero is a maximum if, per such sampling variance, the likelihood rises from it by less than this.
_LEVEL = 1e-7


class Solved(NamedTuple):
    """With a leading axis of responses."""

    maximum: Maximum
    loglik: np.ndarray  # of the weighted rows, in the basis of the fixed effects
    status: np.ndarray
    blamed: np.ndarray  # the entries of theta that are at fault in a failure
    steps: np.ndarray


def objective(theta: jax.Array, aux: tuple[jax.Array, Profile], arguments: tuple[Reduced, Response]) -> Point:
    """The axes travel with the task, so that one program serves a restart in new axes."""
    (axes, _), (design, response) = aux, arguments
    *derivatives, profile = profiled_loglik(theta, replace(design, matrix=join(design.matrix, response), axes=axes))
    return Point(*derivatives, (axes, profile))


def solve_one(reduction: Reduction, y: np.ndarray, reml: bool, max_steps: int) -> Solved:
    design, responses = reduction.design(reml), reduction.responses(y[None])
    alone = run_compiled(objective, jax.device_put((design, rows_of(responses.columns, 0))))

    def run(task: Task) -> Climb:
        return jax.tree.map(lambda leaf: leaf[..., None], alone(take(task, 0)))

    return rows_of(_solve(run, design, responses, max_steps), 0)


def solve_many(reduction: Reduction, Y: np.ndarray, reml: bool, max_steps: int, batch_size: int | None) -> Solved:
    design = reduction.design(reml)
    (path, width, levels), border = design.matrix.fronts.shape, len(design.matrix.remainder.border)
    entries = len(design.layout.entries[0]) + 1
    widest = path * (width + 1) * levels + entries * (border**2 + width**2 + entries)
    capacity = block_capacity(len(Y), 8 * (Y.shape[1] + entries * (width**2 + entries)), 100 * widest, batch_size)
    lanes = 1 if border else lane_count(widest)
    mapped = jax.tree.map(lambda _: False, design), Response(True, True, True)

    def block(members: slice, device: Any) -> Solved:
        responses = reduction.responses(Y[members])
        columns = Response(*(padded(part, np.float64, capacity, capacity) for part in responses.columns))
        return _solve(run_pooled(objective, (design, columns), mapped, lanes, device), design, responses, max_steps)

    blocks = [slice(first, first + capacity) for first in range(0, len(Y), capacity)]
    return in_blocks(((members, partial(block, members)) for members in blocks), len(Y))


def rows_of(tree: Tree, which: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[which], tree)


def _solve(run: Run, design: Reduced, responses: Responses, max_steps: int) -> Solved:
    """Inside, as in the solver, the axis of responses comes last."""
    layout, (count, p), entries = design.layout, responses.shift.shape, responses.theta.shape[1]
    profile = Profile(*(np.zeros((*shape, count)) for shape in [(p,), (), (p, p), (entries, p + 1, p + 1)]))
    task = new_task(responses.theta.T, max_steps, aux=(np.moveaxis(responses.axes, 0, -1), profile))
    task = task._replace(budget=np.where(responses.exact, 0, task.budget).astype(np.int32))
    sampling = layout.of_effects(np.array(layout.counts) / design.nrows)
    verdict, pinned = _pin_zeros(run, task, judge(run, task), layout, sampling)

    (fit, _, status, _, blamed, _), pinned = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), (verdict, pinned))
    status = np.where(responses.exact, UNBOUNDED, np.where((status == INTERIOR) & pinned.any(axis=1), BOUNDARY, status))
    dof, errors = design.nrows - design.reml * p, np.where((status <= BOUNDARY)[:, None, None], fit.root, np.nan)
    maximum = describe(layout, fit.z, errors, *fit.point.aux, responses, dof)
    loglik = np.where(responses.exact, np.inf, fit.point.value - dof * np.log(responses.scale))
    return Solved(maximum, loglik, status, blamed & ~responses.exact[:, None], fit.steps)


def _restart(task: Task, fit: Climb, layout: Layout, floor: Any) -> tuple[Task, np.ndarray]:
    """The task from where `fit` ended, in its principal axes; and the variance along each."""
    axes, profile = fit.point.aux
    root = np.nan_to_num(layout.root(fit.z.T, np.moveaxis(axes, -1, 0)))
    axes, theta = principal_axes(layout, root @ root.mT, floor)
    rows, columns = layout.entries
    return task._replace(z=theta.T, aux=(np.moveaxis(axes, 0, -1), profile)), theta.T[rows == columns] ** 2


def _pin_zeros(
    run: Run, task: Task, verdict: Verdict, layout: Layout, sampling: np.ndarray
) -> tuple[Verdict, np.ndarray]:
    """Newton's method stops near a zero, not on it. Pin the smallest variance there, refit, compare, and repeat."""
    columns = layout.entries[1]
    pinned = np.zeros((layout.size, len(task.budget)), bool)
    which = np.flatnonzero((verdict.status != INVALID) & (task.budget > 0) & (layout.size > 0))
    while len(which):
        old = take(verdict, which)
        trial, variances = _restart(take(task, which), old.fit, layout, 0.0)
        unit = sampling[:, None] + _SUSPECT * variances.max(axis=0)
        share = np.where(pinned[:, which], np.inf, variances / unit)
        # Of equal variances the last goes first, so that the zero columns of each L are its last.
        smallest = layout.size - 1 - share[::-1].argmin(axis=0)
        pins = pinned[:, which] | (np.arange(layout.size)[:, None] == smallest)
        trial = trial._replace(z=np.where(pins[columns], 0.0, trial.z), held=pins[columns])
        if not len(tried := np.flatnonzero(share.min(axis=0) < _SUSPECT)):
            break
        which, old, trial, pins, unit = take((which, old, trial, pins, unit), tried)

        new = judge(run, trial)
        scale = np.where(trial.held, np.sqrt(unit[columns]), 0.0)
        curvature = np.nan_to_num(new.fit.point.hessian * scale * scale[:, None], nan=1.0)
        is_level = np.linalg.eigvalsh(curvature.T)[:, -1] < _LEVEL
        is_as_high = new.fit.point.value > old.fit.point.value - 1e-6
        better = np.flatnonzero(is_level & is_as_high)
        new = new._replace(fit=new.fit._replace(steps=new.fit.steps + old.fit.steps))
        which = which[better]
        verdict, pinned = put((verdict, pinned), which, take((new, pins), better))
    return verdict, pinned
