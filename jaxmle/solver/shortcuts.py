"""Climbs on the host that spare exact Hessians: a head start by cheap curvature, and a challenge to a known maximum.

Each takes one task, without a batch axis. None of them verifies a maximum; the verdict does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.solver.climbing import climb, step_on_host
from jaxmle.solver.newton import Climb, Evaluate, Point, State, Task, begin, finish, rounding_error
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING, STALLED

# Cheap curvature leads to within this decrement. Over a step so short, the exact Hessian does not change.
NEAR, SHORT_STEP = 1e-6, 1e-5
# The same for a climb by gradients alone, whose own measure of the decrement is less sure.
NEARER = 1e-7
# The step, in standard errors, over which gradients measure the curvature; and the change in it that counts as none.
PROBE, UNCHANGED = 1e-6, 1e-4
# A climb that converges quadratically knows its height from this decrement on; or from 1, if that is so far too low.
CLOSE, FAR_BELOW = 1e-3, 10.0
# A log-scale coordinate with a variance above this is poorly determined, so its climb is not cut short.
PLATEAU = 4.0

Approximate = Callable[[Array, Any, bool], Point]  # as `CheaplyCurved.approximate`
# Given where the last exact Hessian was taken: the value and gradient at a climb's trial point, if the climb's Hessian
# serves there too, and else None.
Spare = Callable[[State, Array], Point | None]


@np.errstate(all="ignore")
def approach(approximate: Approximate, task: Task, near: float) -> tuple[Task, np.ndarray]:
    """Climb by cheap curvature, corrected by secants, until the Newton decrement is below `near`.

    Gives the task moved to where exact steps should take over, and the last point that was evaluated and accepted.
    If a log-scale coordinate becomes poorly determined, both go back to the last point at which none was.
    """
    state, evaluate, sure = begin(task), _with_secants(approximate), task
    while task.budget > 0 and state.outcome == RUNNING and (state.steps < 0 or state.step.decrement > near):
        state = step_on_host(evaluate, state)
        # Cheap curvature fades faster than the slope toward an edge, and would lead far out on a plateau.
        variance = np.square(state.step.root[task.logarithmic & ~task.held]).sum(1).max(initial=0)
        if variance > PLATEAU * max(1.0, float(state.step.decrement)):
            return sure, sure.z
        sure = state.task._replace(aux=state.point.aux) if variance < PLATEAU else sure
    is_near = state.outcome == RUNNING and state.step.is_newton and state.steps > 0
    return state.task._replace(z=state.trial if is_near else state.task.z, aux=state.point.aux), state.task.z


@np.errstate(all="ignore")
def finish_approach(evaluate: Evaluate, spare: Spare, task: Task, accepted: np.ndarray) -> Climb:
    """Climb exactly after a head start, whose last step was not evaluated. If that is invalid, start from `accepted`.

    `spare` may let the last exact Hessian serve the next point too.
    """
    state, exact_z = begin(task), None

    def sparing(z: Array, aux: Any) -> Point:
        nonlocal exact_z
        if exact_z is not None and (point := spare(state, exact_z)) is not None:
            return point._replace(hessian=state.point.hessian)
        exact_z = z
        return evaluate(z, aux)

    while state.outcome == RUNNING:
        state = step_on_host(sparing, state)
    return climb(evaluate, task._replace(z=accepted)) if state.outcome == INVALID else to_host(finish(state))


@np.errstate(all="ignore")
def challenge(evaluate: Evaluate, task: Task, height: float) -> Climb:
    """Climb, but spare the last steps toward a maximum that is no higher than the known `height`."""
    state = begin(task)
    while state.outcome == RUNNING:
        last, state = state.step, step_on_host(evaluate, state)
        step, gap = state.step, height - state.point.value - state.step.predicted
        is_closing_in = last.is_newton and step.is_newton and step.decrement < last.decrement / 10
        is_closing_in &= (np.square(step.root[task.constrained]).sum(1) < PLATEAU).all()
        if is_closing_in and gap > -step.decrement / 10 and step.decrement < (1.0 if gap > FAR_BELOW else CLOSE):
            fit = to_host(finish(state._replace(outcome=np.array(INTERIOR, np.int32))))
            value = height if gap < step.decrement / 10 else fit.point.value
            return fit._replace(point=fit.point._replace(value=np.array(value, np.float64)))
        if step.predicted < (noise := 10 * rounding_error(state.point)) < gap / 10 and noise > NEAR:
            return to_host(finish(state._replace(outcome=np.array(STALLED, np.int32))))  # It would only wander on.
    return to_host(finish(state))


def after_short_step(slope: Evaluate, state: State, exact_z: Array) -> Point | None:
    """A `Spare` for which an exact Hessian serves one more point, if that is a short step away."""
    z = state.trial
    scale = np.maximum(abs(z), abs(state.point.hessian.diagonal()) ** -0.5).clip(0, 1 + abs(z))
    is_short = (state.task.z == exact_z).all() and (abs(z - exact_z) <= SHORT_STEP * scale).all()
    return slope(z, state.point.aux) if is_short else None


def after_probe(slope: Evaluate, state: State, exact_z: Array) -> Point | None:
    """A `Spare` for which an exact Hessian serves for as long as gradients show that it has not changed.

    With N the information, W W' its inverse and u a vector of signs, the gradient must fall by h N W u over a step of
    h W u. What is left over, times W' / h, estimates the Frobenius norm that `curvature_change` computes.
    """
    z, held, step = state.trial, state.task.held, state.step
    if not (step.is_newton and step.decrement < CLOSE / 10):
        return None
    beside = z + PROBE * np.where(held, 0, step.root @ np.random.default_rng(0).choice([-1.0, 1.0], len(z)))
    point = slope(z, state.point.aux)
    surprise = point.gradient - slope(beside, point.aux).gradient + state.point.hessian @ (beside - z)
    is_felt = (np.spacing(abs(z)) * step.scale)[~held].max(initial=0) < PROBE / 10  # Or rounding swallows the probe.
    return point if is_felt and np.linalg.norm(np.where(held, 0, surprise) @ step.root) < UNCHANGED * PROBE else None


def _with_secants(approximate: Approximate) -> Evaluate:
    """Add to the cheap curvature what the gradients' changes show it to lack, by the update of BFGS.

    With the information B, a step s and the gradient's fall y, B becomes B + yy'/(s'y) - Bss'B/(s'Bs). The difference
    from the cheap curvature is carried to the next point, and dropped if the sum there is not positive definite.
    """
    last: list[Array] = []  # the point before, its gradient and its correction

    def corrected(z: Array, aux: Any) -> Point:
        point = approximate(z, aux, True)
        if not np.isfinite(point.value):
            return point
        information = -point.hessian
        if last:
            last_z, last_gradient, correction = last
            step, change = z - last_z, last_gradient - point.gradient
            information = information + correction
            if np.linalg.eigvalsh(information)[0] <= 0:
                information = -point.hessian
            expected = information @ step
            # A long step says little of the curvature at its end.
            if 0.25 < (step @ change) / (step @ expected) < 4 and abs(step).max() < 0.1:
                information = information + np.outer(change, change) / (step @ change)
                information = information - np.outer(expected, expected) / (step @ expected)
        last[:] = z, point.gradient, information + point.hessian
        return point._replace(hessian=-information)

    return corrected
