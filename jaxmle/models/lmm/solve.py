"""Run the Newton loop on the profiled likelihood: for one response, or for blocks of many on all cores."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import Profile, profiled_loglik
from jaxmle.models.lmm.maximum import Maximum, describe
from jaxmle.models.lmm.reduction import Reduction, Responses
from jaxmle.models.lmm.search import Search
from jaxmle.numerics.arrays import Tree, take
from jaxmle.running.blocks import block_capacity, in_blocks, lane_count, run_block
from jaxmle.running.slabs import padded
from jaxmle.running.whole import run_compiled
from jaxmle.solver.newton import Climb, Point, Run, Task, new_task
from jaxmle.solver.status import BOUNDARY, UNBOUNDED


class Solved(NamedTuple):
    """With a leading axis of responses."""

    maximum: Maximum
    loglik: np.ndarray  # of the weighted rows, in the basis of the fixed effects
    status: np.ndarray
    blamed: np.ndarray  # which entries of theta, and lastly whether sigma, are at fault in a failure
    steps: np.ndarray


def objective(theta: jax.Array, aux: tuple[jax.Array, Profile], data: Reduced) -> Point:
    """The axes travel with the task, so that one program serves a restart in new axes."""
    value, gradient, hessian, profile = profiled_loglik(theta, replace(data, axes=aux[0]))
    return Point(value, gradient, hessian, (aux[0], profile))


def solve_one(reduction: Reduction, y: np.ndarray, reml: bool, max_steps: int, **start: np.ndarray) -> Solved:
    """`start` may replace the `axes` and `theta` that moments suggest."""
    responses = reduction.responses(y[None])._replace(**{name: value[None] for name, value in start.items()})
    data = reduction.reduced(responses.fronts[0], responses.side[0], responses.corner[0], reml)
    alone = run_compiled(objective, data)

    def run(task: Task) -> Climb:
        return jax.tree.map(lambda leaf: leaf[..., None], alone(take(task, 0)))

    return rows_of(_solve(run, reduction, responses, reml, max_steps), 0)


def solve_many(reduction: Reduction, Y: np.ndarray, reml: bool, max_steps: int, batch_size: int | None) -> Solved:
    (path, width, levels), border = reduction.matrix.fronts.shape, len(reduction.matrix.remainder.border)
    entries = len(reduction.layout.entries[0]) + 1
    numbers = (path * levels + border) * (width + 1) + entries * (width**2 + entries)
    work = entries * (numbers + border**2)
    capacity = block_capacity(len(Y), 8 * (Y.shape[1] + numbers), 50 * work, batch_size)
    lanes = 1 if border else lane_count(numbers)
    mapped = jax.tree.map(lambda leaf: leaf is True, reduction.reduced(True, True, True, reml))

    def block(members: slice, device: Any) -> Solved:
        responses = reduction.responses(Y[members])
        fronts, side, corner = (padded(part, np.float64, capacity, capacity) for part in responses[:3])
        data = reduction.reduced(fronts, side, corner, reml)
        return _solve(run_block(objective, data, mapped, lanes, device), reduction, responses, reml, max_steps)

    blocks = [slice(first, first + capacity) for first in range(0, len(Y), capacity)]
    return in_blocks(((members, partial(block, members)) for members in blocks), len(Y))


def rows_of(tree: Tree, which: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[which], tree)


def _solve(run: Run, reduction: Reduction, responses: Responses, reml: bool, max_steps: int) -> Solved:
    layout, (count, p), entries = reduction.layout, responses.shift.shape, responses.theta.shape[1]
    profile = Profile(*(np.zeros((*shape, count)) for shape in [(p,), (), (p, p), (entries, p + 1, p + 1)]))
    task = new_task(responses.theta.T, max_steps, aux=(np.moveaxis(responses.axes, 0, -1), profile))
    task = task._replace(budget=np.where(responses.exact, 0, task.budget).astype(np.int32))
    found = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), Search(run, task, reduction).finish(reml))

    fit, status = found.verdict.fit, np.where(responses.exact, UNBOUNDED, found.verdict.status)
    dof, errors = len(reduction.fixed) - reml * p, np.where((status <= BOUNDARY)[:, None, None], fit.root, np.nan)
    axes, profile = fit.point.aux
    theta = np.where(found.pinned[:, layout.entries[1]], 0.0, fit.z)
    maximum = describe(layout, theta, errors, axes, profile, responses, dof, found.is_noiseless)
    loglik = np.where(responses.exact, np.inf, fit.point.value - dof * np.log(responses.scale))
    return Solved(maximum, loglik, status, found.verdict.blamed, fit.steps)
