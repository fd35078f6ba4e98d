"""Choose where to climb from after a failure, and withdraw a claim that lacks evidence. Batch axes come last."""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, repeat, select
from jaxmle.solver import status
from jaxmle.solver.failures import Failure, failure
from jaxmle.solver.newton import Climb, Run, Task, rerun
from jaxmle.solver.ridges import blurred, climb_ridge
from jaxmle.solver.walks import STEPS_PER_PROBE, idle, is_unfelt, survey


class Restart(NamedTuple):
    is_open: Array
    z: Array
    weak: Array  # the coordinates of a narrow ridge, which are held at its top
    root: Array  # of their covariance
    is_fresh: Array  # whether this goes back to the start, so that the failure itself is yet to be looked at


def plan(run: Run, task: Task, fit: Climb, claim: Failure, active: Array, is_first: Array) -> tuple[Restart, Failure]:
    xp = namespace(fit, claim, active)
    is_escape = (claim.status == status.UNBOUNDED) & (claim.cause == status.UNKNOWN)
    is_flat = (claim.status == status.UNIDENTIFIED) | (is_escape & ~fit.blocked)
    # Coordinates that were all driven far out, and are still being pushed, lie on no plateau of the start's making.
    travel, asleep = fit.z - task.z, idle(task, fit)
    is_driven = (~asleep | (abs(travel) * fit.peak > 5)).all(0) & ((travel * fit.point.gradient).sum(0) > 0)
    active = active & ~(is_escape & is_driven & asleep.any(0))

    # From a plateau a climb goes anywhere, so its end says little.
    start, asleep_at_start = _settle_start(run, task, fit, active & is_first)
    is_fresh = asleep_at_start.any(0)
    active &= ~is_fresh & (claim.status > status.BOUNDARY)
    base, asleep = select(is_fresh, (start, asleep_at_start), (fit, asleep & active))
    is_flat &= active
    look = survey(run, task, base, asleep, xp.where(is_flat, claim.direction, 0))
    weak = blurred(task, fit) & active & ~look.is_level
    ridge = climb_ridge(run, task, look.end, weak, weak.any(0))

    is_moving = ~weak.any(0) & (look.has_moved | (fit.outcome == status.MAX_STEPS))
    code = xp.where(is_moving, status.MAX_STEPS, status.STALLED)
    cause = xp.where(is_moving, status.UNKNOWN, xp.where(weak.any(0), status.ROUNDING, status.FLAT))
    is_withdrawn = (is_flat | weak.any(0)) & ~look.is_level & (claim.cause != status.KINK)
    is_withdrawn &= (claim.cause != status.COLLAPSE) & (claim.cause != status.SUPPORT)
    claim = select(is_withdrawn, failure(code, cause, claim.blamed, claim.direction), claim)
    weak &= ridge.is_top
    z, root = xp.where(ridge.is_top, ridge.z, look.end.z), xp.where(weak, ridge.root, 0)
    return Restart(look.has_moved | ridge.is_top | is_fresh, z, weak, root, is_fresh), claim


def _settle_start(run: Run, task: Task, fit: Climb, active: Array) -> tuple[Climb, Array]:
    """The coordinates that are idle at the start, and where the others climb to without them."""
    xp = namespace(fit, active)

    def evaluate_then_climb(state: tuple[Array, Climb, Array]) -> tuple[Array, Climb, Array]:
        turn, start, asleep = state
        is_open = active & ((turn == 0) | asleep.any(0))
        start = rerun(run, task, start, task.z, task.held | asleep, is_open, turn * STEPS_PER_PROBE)
        return turn + 1, start, xp.where(turn == 0, is_unfelt(task, start) & active, asleep)

    unseen = fit._replace(point=fit.point._replace(aux=task.aux))
    first = xp.int32(0), unseen, np.zeros(fit.z.shape, bool)
    return repeat(lambda state: active.any() & (state[0] < 2), evaluate_then_climb, first)[1:]
