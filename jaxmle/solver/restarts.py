"""Choose where to climb from after a failure, and withdraw a claim that lacks evidence. Batch axes come last."""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, Flag, namespace, repeat, select
from jaxmle.solver import status
from jaxmle.solver.failures import Failure, failure
from jaxmle.solver.newton import Climb, Run, Task, rerun
from jaxmle.solver.ridges import blurred, climb_ridge
from jaxmle.solver.walks import STEPS_PER_PROBE, is_idle, is_unfelt, survey


class Restart(NamedTuple):
    """The start of another climb."""

    is_open: Array  # whether there is one to make
    z: Array
    weak: Array  # the coordinates of a narrow ridge, which are held at its top
    root: Array  # of their covariance
    is_fresh: Array  # whether this goes back to the start, so that the failure itself is yet to be looked at


def plan_restart(
    run: Run, task: Task, fit: Climb, claim: Failure, active: Array, is_first: Flag
) -> tuple[Restart, Failure]:
    """Look around the end of each `active` climb for a better start, and test the `claim` of why it failed.

    A claim that the likelihood is flat stands only if a walk finds it so. Gives the restart and the revised claim.
    After the first climb, the start itself is examined for idle coordinates: those with no effect on the likelihood
    yet.
    """
    xp = namespace(fit, claim, active)
    is_escape = (claim.status == status.UNBOUNDED) & (claim.cause == status.UNKNOWN)
    is_flat = (claim.status == status.UNIDENTIFIED) | (is_escape & ~fit.blocked)
    # Coordinates that were all driven far out, and are still being pushed, lie on no plateau of the start's making.
    travel, idle = fit.z - task.z, is_idle(task, fit)
    is_driven = (~idle | (abs(travel) * fit.peak > 5)).all(0) & ((travel * fit.point.gradient).sum(0) > 0)
    active = active & ~(is_escape & is_driven & idle.any(0))

    # From a plateau a climb goes anywhere, so its end says little.
    start, idle_at_start = _climb_without_idle(run, task, fit, active & is_first)
    is_fresh = xp.any(idle_at_start, 0)
    active &= ~is_fresh & (claim.status > status.BOUNDARY)
    base, idle = select(is_fresh, (start, idle_at_start), (fit, idle & active))
    is_flat &= active
    surveyed = survey(run, task, base, idle, xp.where(is_flat, claim.direction, 0))
    weak = blurred(task, fit) & active & ~surveyed.is_level
    ridge = climb_ridge(run, task, surveyed.end, weak, weak.any(0))

    is_moving = ~weak.any(0) & (surveyed.has_moved | (fit.outcome == status.MAX_STEPS))
    code = xp.where(is_moving, status.MAX_STEPS, status.STALLED)
    cause = xp.where(is_moving, status.UNKNOWN, xp.where(weak.any(0), status.ROUNDING, status.FLAT))
    is_withdrawn = (is_flat | weak.any(0)) & ~surveyed.is_level & (claim.cause != status.KINK)
    is_withdrawn &= (claim.cause != status.COLLAPSE) & (claim.cause != status.SUPPORT)
    claim = select(is_withdrawn, failure(code, cause, claim.blamed, claim.direction), claim)
    weak &= ridge.is_top
    z, root = xp.where(ridge.is_top, ridge.z, surveyed.end.z), xp.where(weak, ridge.root, 0)
    return Restart(surveyed.has_moved | ridge.is_top | is_fresh, z, weak, root, is_fresh), claim


def _climb_without_idle(run: Run, task: Task, fit: Climb, active: Array) -> tuple[Climb, Array]:
    """The coordinates that are idle at the start, and where the others climb to without them."""
    xp = namespace(fit, active)

    def evaluate_then_climb(state: tuple[Array, Climb, Array]) -> tuple[Array, Climb, Array]:
        stage, start, idle = state
        is_open = active & ((stage == 0) | idle.any(0))
        start = rerun(run, task, start, task.z, task.held | idle, is_open, stage * STEPS_PER_PROBE)
        return stage + 1, start, xp.where(stage == 0, is_unfelt(task, start) & active, idle)

    unseen = fit._replace(point=fit.point._replace(aux=task.aux))
    first = xp.int32(0), unseen, np.zeros(fit.z.shape, bool)
    return repeat(lambda state: active.any() & (state[0] < 2), evaluate_then_climb, first)[1:]
