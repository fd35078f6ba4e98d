"""Say why a marginal log-likelihood failed, where the fault lies with the latents or with REML's fixed effects."""

from typing import TypeVar

import numpy as np

from jaxmle.numerics.arrays import Array, Flag, select
from jaxmle.objective.model import TracedModel
from jaxmle.running.engine import Engine, by_products, first_task
from jaxmle.running.whole import WholeEngine
from jaxmle.solver import status
from jaxmle.solver.newton import RESOLUTION, is_resolved
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import Verdict, judge

# A climb in the integrated coordinates names those that have no maximum. Up to this many coordinates it is dense,
# and past them it takes so many steps by products with the Hessian.
MOST_TO_DIAGNOSE, STEPS_TO_DIAGNOSE = 400, 30


Judged = TypeVar("Judged", Solution, Verdict)


def has_inner_kink(model: TracedModel) -> bool:
    """Whether an integrated coordinate reaches a corner, which Laplace's approximation does not see."""
    return any(terms.given(model.outer).is_kinked for terms in (model.terms, model.penalty) if terms)


def _stalled(fit: Judged, cause: int) -> Judged:
    """The same record, with the status of a stall for this cause."""
    return fit._replace(status=np.full_like(fit.status, status.STALLED), cause=np.full_like(fit.cause, cause))


def blame_inner(
    engine: Engine, model: TracedModel, verdict: Verdict, solution: Solution, start: Array, edges: Array
) -> Solution:
    """The solution with the cause of its failure, where the search for the inner coordinates' mode is at fault.

    The inner coordinates are climbed alone, with the outer ones held, and the verdict on that climb names the fault.
    """
    variance = solution.inner_variance
    assert variance is not None
    floor = (np.finfo(float).eps * solution.z[model.outer :]) ** 2 / variance
    is_blocked = (solution.status == status.STALLED) & verdict.fit.blocked & (solution.cause != status.ROUNDING)
    has_kink = model.is_kinked and has_inner_kink(model)
    no_mode = status.KINK if has_kink else status.INNER
    collapsed = (solution.status == status.STALLED) & (floor.sum(0) > RESOLUTION / 1e4)
    solution = solution._replace(
        status=np.where(collapsed, status.UNBOUNDED, solution.status),
        cause=np.where(collapsed, status.COLLAPSE, np.where(is_blocked, no_mode, solution.cause)),
    )
    at_start = solution.status == status.INVALID
    # The outer verdict cannot see a kink in an integrated coordinate.
    may_hide_kink = solution.converged & has_kink
    if not (active := at_start | may_hide_kink).any():
        return solution
    # Climb in the inner coordinates alone, and let the verdict on that climb name the fault.
    task = first_task(model.joint, np.where(at_start, start, solution.z), edges, 1000)
    held = np.zeros(start.shape, bool)
    held[: model.outer] = True
    task = task._replace(held=held, budget=np.where(active, task.budget, -1))
    is_rounding: Flag
    if len(start) <= MOST_TO_DIAGNOSE:
        joint = judge(engine.runner(model.joint), task, has_kink)
        is_rounding = ~is_resolved(task, joint.fit)
    else:
        has_no_mode = at_start & np.isinf(variance).all(0)
        if not isinstance(engine, WholeEngine) or not (has_no_mode or may_hide_kink):
            return select(has_no_mode, _stalled(solution, no_mode), solution)
        # From where the search for the mode ended, so that a few steps tell why.
        solver = by_products(engine, model)
        joint = solver.judge(task._replace(budget=np.array(STEPS_TO_DIAGNOSE, np.int32)), has_kink, solution.z)
        is_rounding, is_moving = False, joint.status == status.MAX_STEPS
        joint = select(is_moving, _stalled(joint, no_mode), joint)
    diagnosed = solution._replace(
        z=joint.fit.z,
        side=0 * solution.side,
        status=np.where(joint.converged, status.STALLED, joint.status),
        cause=np.where(joint.converged, np.where(is_rounding, status.ROUNDING, status.INNER), joint.cause),
        blamed=joint.blamed,
        direction=joint.direction,
    )
    return select(at_start | (may_hide_kink & (joint.cause == status.KINK)), diagnosed, solution)
