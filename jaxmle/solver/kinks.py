"""Find and verify a maximum on a kink, by following the maxima of an objective whose corners are ever less rounded.

A rounded objective takes the coordinates, a reference point that sets each corner's unit, and the share of that unit
by which to round, all in one vector of which the last two parts are held. A coordinate that a kink fixes is *pinned*.
It runs on the host, and batch axes come last.
"""

from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, Flag, Numeric, select
from jaxmle.numerics.linalg import diagonal, matvec, uneven
from jaxmle.solver import status
from jaxmle.solver.confined import Confined
from jaxmle.solver.failures import failure, hidden_kinks
from jaxmle.solver.feasible import Conditions, ConditionValues
from jaxmle.solver.newton import Climb, Evaluate, Point, Run, Task, rerun, restrict
from jaxmle.solver.verdict import Verdict, judge

# Each stage rounds a tenth as much as the last. Those before the third must succeed.
STAGES, FEWEST_STAGES = 7, 3
# Each attempt's first share, and whether it begins where the climb failed. The last stays closest to there.
ATTEMPTS = ((1e-2, True), (1e-2, False), (1e-4, True))
# How far to look on either side, in the standard errors of the last stage.
PROBE = 1e-3


def settle_kinks(run: Run, rounded: Run, task: Task, verdict: Verdict) -> Verdict:
    """Replace each failure by a verified maximum that is no lower, if there is one.

    `run` climbs the objective itself, and `rounded` the one with rounded corners.
    """
    for share, resumes in ATTEMPTS:
        if not (active := ~verdict.converged & (verdict.status != status.INVALID) & (task.budget > 0)).any():
            break
        with np.errstate(all="ignore"):
            new = _follow(run, rounded, task, verdict, active, share, resumes)
        tie = 1e-6 + 1e-12 * abs(verdict.fit.point.value)
        verdict = select(active & new.converged & (new.fit.point.value > verdict.fit.point.value - tie), new, verdict)
    return verdict


def settle_confined_kinks(run: Run, rounded: Run, conditions: Conditions, task: Task, verdict: Verdict) -> Verdict:
    """As `settle_kinks`, where `run` keeps to some `conditions`, and the rounded objective is made to as well.

    The conditions tie the pinned coordinates to the others, so a maximum that is found here has no standard errors.
    """
    size = len(task.z)

    def expand(datasets: np.ndarray, z: np.ndarray, aux: Any, multipliers: np.ndarray) -> ConditionValues:
        values, slopes, curvature = conditions.expand(datasets, z[:, :size], aux, multipliers)
        same, tail = (0, 0), (0, size + 1)
        return ConditionValues(values, np.pad(slopes, (same, same, tail)), np.pad(curvature, (same, tail, tail)))

    new = settle_kinks(run, Confined(rounded, conditions._replace(expand=expand)), task, verdict)
    on_kink = new._replace(
        fit=new.fit._replace(root=np.full_like(new.fit.root, np.nan)),
        status=np.full_like(new.status, status.BOUNDARY),
        cause=np.full_like(new.cause, status.KINK),
    )
    return select(new.converged & ~verdict.converged, on_kink, verdict)


def rounded_objective(rounded: Run, task: Task, share: float) -> Evaluate:
    """The rounded objective as a function of the coordinates alone, in the units of the corners near `task.z`."""
    reference = task.z + 0.01 * uneven(task.z) * np.where(abs(task.z) < 1e-12, 1, task.z)
    task = task._replace(budget=0 * task.budget)
    return lambda z, aux: without_rounding(
        rounded(with_rounding(task._replace(aux=aux), z, reference, share)).point, len(z)
    )


def with_rounding(task: Task, z: Array, reference: Array, share: Numeric) -> Task:
    """The task for the rounded objective from `z`, with `reference` and `share` appended as held coordinates."""
    tail = np.concatenate([reference, np.broadcast_to(share, z.shape[1:])[None]])
    held = np.concatenate([task.held, np.ones(tail.shape, task.held.dtype)])
    edges = np.concatenate([task.edges, np.zeros(tail.shape, task.edges.dtype)])
    return task._replace(z=np.concatenate([z, tail]), held=held, edges=edges)


def without_rounding(point: Point, size: int) -> Point:
    """An evaluation of the rounded objective, with derivatives in the first `size` coordinates only."""
    return Point(point.value, point.gradient[:size], point.hessian[:size, :size], point.aux)


def step_aside(z: Array, start: Array, peak: Array) -> Array:
    """A move off every corner at `z`, in the units that a climb from `start` showed, if only by its curvature."""
    extent = np.maximum(np.maximum(abs(z), abs(z - start)), 1 / np.where(peak > 0, peak, np.inf))
    return 0.1 * uneven(z) * np.where(extent == 0, 1, extent)


def is_pinned(early: Array, late: Array, smooth: Array) -> Array:
    """Which coordinates owe their curvature to a kink, given it at the first stage, the last, and between kinks."""
    return (late > 100 * abs(smooth)) | (smooth < 1e-3 * early)


def _follow(run: Run, rounded: Run, task: Task, failed: Verdict, active: Array, share: float, resumes: bool) -> Verdict:
    """Follow the rounded maxima from `share` down, extrapolate them to no rounding, and verify that point.

    The first stage starts where the climb `failed` if it `resumes`, and otherwise from the task's start.
    """
    size, steps = len(task.z), failed.fit.steps
    z: Array = np.where(resumes & np.isin(failed.status, (status.STALLED, status.MAX_STEPS)), failed.fit.z, task.z)
    aside = step_aside(z, task.z, failed.fit.peak)

    def stage(z: Array, share: Numeric, active: Array, held: Flag = False, budget: Array = task.budget) -> Task:
        staged = task._replace(held=task.held | held, budget=np.where(active, budget, -1).astype(np.int32))
        return with_rounding(staged, z, reference, share)

    def judged(z: Array, share: float, active: Array) -> Verdict:
        return judge(rounded, stage(task.z, share, active), False, stage(z, share, active).z)

    reference = z + aside
    rough = rounded(stage(z, share, active))
    z = np.where(rough.outcome == status.INTERIOR, rough.z[:size], z)
    reference = z + np.fmin(aside, uneven(z) * np.linalg.norm(rough.root[:size], axis=1))
    first = judged(z, share, active)
    active, last, side = active & first.converged, first.fit, first.side[:size]
    before, reached, is_open = last.z[:size], np.zeros_like(last.decrement), active
    for count in range(1, STAGES):
        if not is_open.any():
            break
        # The maximum moves about in proportion to the rounding, so the next move is a tenth of the last.
        z = last.z[:size] + (last.z[:size] - before) / 10 * (side == 0)
        if count == FEWEST_STAGES - 1 and (is_open & side.any(0)).any():  # Less rounded, it may leave an edge.
            again = judged(np.where(side == 0, z, task.z), share / 10**count, is_open)
            z, side = select(is_open & side.any(0), (again.fit.z[:size], again.side[:size]), (z, side))
        new = rounded(stage(z, share / 10**count, is_open, side != 0))
        is_open = is_open & (new.outcome == status.INTERIOR)
        before, last, reached = select(is_open, (last.z[:size], new, reached + 1), (before, last, reached))
        steps = steps + np.where(is_open, new.steps, 0)
    active &= reached >= FEWEST_STAGES - 1
    if not active.any():
        return failed

    held = task.held | (side != 0)
    z = last.z[:size] + (last.z[:size] - before) / 9 * (side == 0)  # 1/10 + 1/100 + ... of the last move
    top = rerun(run, task, failed.fit, z, held, active, 0)
    # A negative share makes the corners' rounded signs constants, which leaves the curvature between the kinks.
    frozen = rounded(stage(last.z[:size], -share / 10**reached, active, side != 0, 0 * task.budget))
    early, late, smooth = (restrict(without_rounding(fit.point, size), held)[1] for fit in (first.fit, last, frozen))
    active &= falls_on_every_side(run, task, top, held, last.root[:size], early, active)

    pinned = is_pinned(*map(diagonal, (early, late, smooth)))
    given = root_between_kinks(
        restrict(Point(np.zeros(()), z, -smooth), held | pinned)[1], held | pinned, pinned & False, early
    )
    pinned |= hidden_kinks(run, task, top._replace(root=np.nan_to_num(given)), held | pinned, active)
    root = np.where(pinned[:, None], np.nan, root_between_kinks(smooth, held, pinned, early))
    is_kink = np.isnan(root).any((0, 1))
    code = np.where(active, np.where(is_kink | side.any(0), status.BOUNDARY, status.INTERIOR), status.STALLED)
    claim = failure(code, np.where(is_kink, status.KINK, status.UNKNOWN), pinned & False, 0 * z)
    return Verdict(top._replace(root=root, steps=steps), side, *claim)


def falls_on_every_side(
    run: Run, task: Task, top: Climb, held: Array, root: Array, early: Array, active: Array
) -> Array:
    """Whether the objective itself falls both ways along each column of `root`, and by its slope, not by a jump.

    Lengths are measured by the information `early`. A column is long if the objective is level along it, as between the
    middle two of an even number of values.
    """
    noise = 1e-9 + 1e-13 * abs(top.point.value)
    for column in np.moveaxis(root, 1, 0):
        length = PROBE * np.sqrt((column * matvec(early, column)).sum(0))
        for move in np.multiply.outer((-PROBE, PROBE), column / np.maximum(length, 1)):
            there = rerun(run, task, top, top.z + move, held, active & (length > 0), 0)
            drop, slope = top.point.value - there.point.value, (there.point.gradient * move).sum(0)
            falls = (drop > np.where(length > 30 * PROBE, 1e-3, -noise)) & (slope < noise - drop / 4)
            active = active & (falls | (length == 0))
    return active


def root_between_kinks(information: Array, held: Array, pinned: Array, early: Array) -> Array:
    """A root of the covariance from the `information` between the kinks, with the pinned coordinates unknown too.

    Those may have no curvature, and then must be orthogonal to the rest. Otherwise the root is NaN. The diagonal of the
    information `early` sets the units.
    """
    unit = np.moveaxis(np.sqrt(abs(diagonal(early))), 0, -1)
    scaled = np.nan_to_num(np.moveaxis(information, (0, 1), (-2, -1)) / unit[..., None] / unit[..., None, :])
    on_kink, eye = np.moveaxis(pinned, 0, -1), np.eye(len(held))
    is_free = ~on_kink[..., None] & ~on_kink[..., None, :]
    values, vectors = np.linalg.eigh(scaled * on_kink[..., None] * on_kink[..., None, :])
    across = scaled * ~on_kink[..., None] * on_kink[..., None, :]
    shared = across @ vectors / np.sqrt(abs(values) + 1e-7)[..., None, :]
    # The Schur complement of the pinned block is the information of the others, with the pinned ones estimated.
    values, vectors = np.linalg.eigh(np.where(is_free, scaled - shared @ shared.mT, eye))
    root = vectors / np.sqrt(np.where(values[..., :1] > 1e-12, values, np.nan))[..., None, :] / unit[..., None]
    return np.where(held[:, None], 0.0, np.moveaxis(root, (-2, -1), (0, 1)))
