"""Climb by gradients alone, where an exact Hessian costs as much as many of them.

A rough Hessian gives coordinates in which the information is about the identity, and the changes of the gradient
correct it there, by the update of BFGS. Nothing here verifies a maximum; exact steps follow, and then the verdict.
"""

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.progress import checkpoint
from jaxmle.solver.climbing import step_on_host
from jaxmle.solver.newton import Point, State, Task, begin, has_run_away, is_definite, restrict
from jaxmle.solver.objective import Sloped
from jaxmle.solver.shortcuts import CLOSE
from jaxmle.solver.status import RUNNING
from jaxmle.solver.trust_region import LONGEST_LOG_STEP

# The most rough Hessians that secants start from, the fewest steps from each, and the most tries of one step.
MOST_ROUNDS, FEWEST_STEPS, MOST_TRIES = 8, 4, 5
# A Hessian from within this decrement of the maximum is not worth taking again.
FAR = 50.0
# A step is at most this many times as long as the longest since the last rough Hessian.
GROWTH = 3.0


@np.errstate(all="ignore")
def climb_by_secants(objective: Sloped, task: Task, near: float) -> tuple[np.ndarray, np.ndarray]:
    """Climb until the decrement seems to be below `near`, or the climb stalls.

    Gives the point from which exact steps should take over, and the last one that was evaluated and accepted. Secants
    begin only where the function is concave and Newton's step can be trusted, so that they head for the same maximum.
    """
    z, known = task.z, None

    def roughly(z: Array, aux: object) -> Point:
        nonlocal known
        point, known = known or objective.slope(z, aux), None
        is_finite = np.isfinite(point.value)
        return point._replace(hessian=objective.rough_hessian(z, aux) if is_finite else np.zeros((len(z), len(z))))

    for _ in range(MOST_ROUNDS if task.budget > 0 else 0):
        state = begin(task._replace(z=z))
        while state.outcome == RUNNING and not _is_quadratic(state):
            state = step_on_host(roughly, state)
        if state.outcome != RUNNING:
            return state.task.z, state.task.z
        z, known, ahead = _by_secants(objective, state.task, state.point, state.step.root, near)
        if ahead is not None:
            return ahead, z
    return z, z


def _is_quadratic(state: State) -> bool:
    """Whether the curvature is definite, and Newton's step fits in the trust region."""
    if not state.step.is_newton:
        return False
    information = restrict(state.point, state.task.held)[1]
    return (
        bool(np.linalg.eigvalsh(information)[0] > 0)
        if len(information) <= 2
        else is_definite(state.step.root, information)
    )


def _by_secants(
    objective: Sloped, task: Task, point: Point, root: np.ndarray, near: float
) -> tuple[np.ndarray, Point, np.ndarray | None]:
    """Climb from `point`, where `root` is a root of the inverse of the rough information.

    Gives the last point accepted, the objective there, and the point for exact steps. That is None if another rough
    Hessian is due: once the gradients have cost as much, unless they are converging quickly.
    """
    z, secants, reach, last_decrement = task.z, _Secants(), 0.0, np.inf
    gradient = np.where(task.held, 0, point.gradient) @ root
    renewal, is_far = max(objective.rough_price, FEWEST_STEPS), gradient @ gradient > FAR
    for steps in range(int(min(float(task.budget), renewal + 2 * min(objective.hessian_price, len(z) + 10)))):
        move = secants.solve(gradient)
        step, decrement, length = np.where(task.held, 0, root @ move), gradient @ move, np.linalg.norm(move)
        share = min(1, LONGEST_LOG_STEP / abs(step[task.constrained]).max(initial=0), GROWTH * reach / length or 1)
        if decrement < near or decrement**2 < near * last_decrement / 10 < np.inf:
            return z, point, z + share * step
        if steps >= renewal and is_far and decrement > max(CLOSE, last_decrement / 30):
            return z, point, None
        # Below this, the value is too noisy to judge a step.
        unreadable = max(1e-6, 1000 * np.finfo(float).eps * abs(float(point.value)))
        for _ in range(MOST_TRIES):
            checkpoint(steps=1)
            new = objective.slope(z + share * step, point.aux)
            gain, least = new.value - point.value, -unreadable if decrement < unreadable else 0.1 * share * decrement
            if np.isfinite(gain + new.gradient.sum()) and gain > least:
                break
            # The top of the parabola through the two values, within limits.
            share *= np.fmin(0.5, np.fmax(0.1, 0.5 / (1 - gain / (share * decrement))))
        else:
            break
        last_gradient, gradient = gradient, np.where(task.held, 0, new.gradient) @ root
        secants.add(share * move, last_gradient - gradient)
        z, point, reach, last_decrement = z + share * step, new, max(reach, share * length), decrement
        if has_run_away(z, task.constrained).any():
            break
    return z, point, z


class _Secants:
    """An inverse information, from the identity and the steps since."""

    def __init__(self) -> None:
        self._pairs: list[tuple[np.ndarray, np.ndarray, float]] = []

    def add(self, step: np.ndarray, fall: np.ndarray) -> None:
        """Learn from a step and the fall of the gradient over it, if that shows a positive curvature."""
        if (curvature := step @ fall) > 1e-8 * (step @ step):
            self._pairs.append((step, fall, curvature))

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """The inverse information times `gradient`.

        Each step s with its fall y turns the inverse C into (I - sy'/s'y) C (I - ys'/s'y) + ss'/s'y. The first C is the
        multiple of the identity that suits the last step.
        """
        shares = []
        for step, fall, curvature in reversed(self._pairs):
            shares.append(step @ gradient / curvature)
            gradient = gradient - shares[-1] * fall
        if self._pairs:
            _, fall, curvature = self._pairs[-1]
            gradient = gradient * (curvature / (fall @ fall))
        for (step, fall, curvature), share in zip(self._pairs, reversed(shares), strict=True):
            gradient = gradient + (share - fall @ gradient / curvature) * step
        return gradient
