"""Climb by gradients alone, where an exact Hessian costs as much as many of them.

A rough Hessian gives coordinates in which the information is about the identity, and the changes of the gradient
correct it there, by the update of BFGS. Nothing here verifies a maximum; exact steps follow, and then the verdict.
"""

import numpy as np

from jaxmle.numerics.linalg import inverse_root
from jaxmle.progress import checkpoint
from jaxmle.solver.newton import Point, Task, has_run_away, restrict
from jaxmle.solver.objective import Sloped
from jaxmle.solver.trust_region import LONGEST_LOG_STEP

# The most gradients in one climb, the fewest between two rough Hessians, and the most tries of one step.
MOST_GRADIENTS, FEWEST_GRADIENTS, MOST_TRIES = 300, 6, 5
# A step is at most this many times as long as the longest since the last rough Hessian.
GROWTH = 3.0


@np.errstate(all="ignore")
def climb_by_secants(objective: Sloped, task: Task, near: float) -> tuple[np.ndarray, np.ndarray]:
    """Climb until the decrement seems to be below `near`, or the climb stalls.

    Gives the point from which exact steps should take over, and the last one that was evaluated and accepted. Another
    rough Hessian is taken once the gradients since the last have cost as much, unless they are converging quickly.
    """
    z, point = task.z, objective.slope(task.z, task.aux)
    secants, last_decrement, gradients = None, np.inf, 0
    budget = min(MOST_GRADIENTS, int(task.budget))
    while gradients < budget and _is_finite(point):
        if secants is None:
            information = restrict(point._replace(hessian=objective.rough_hessian(z, point.aux)), task.held)[1]
            if not np.isfinite(information).all():
                break
            secants, reach, renewal = _Secants(information), 0.0, gradients + objective.rough_price
        gradient = np.where(task.held, 0, point.gradient) @ secants.root
        move = secants.solve(gradient)
        step, decrement, length = secants.root @ move, gradient @ move, np.linalg.norm(move)
        share = min(1, LONGEST_LOG_STEP / abs(step[task.constrained]).max(initial=0), GROWTH * reach / length or 1)
        if decrement < near or decrement**2 < near * last_decrement / 10 < np.inf:
            return z + share * step, z
        # Below this, the value is too noisy to judge a step.
        unreadable = max(1e-6, 1000 * np.finfo(float).eps * abs(float(point.value)))
        for _ in range(MOST_TRIES):
            checkpoint(steps=1)
            new, gradients = objective.slope(z + share * step, point.aux), gradients + 1
            gain = new.value - point.value
            if _is_finite(new) and gain > (-unreadable if decrement < unreadable else 0.1 * share * decrement):
                break
            # The top of the parabola through the two values, within limits.
            share *= np.fmin(0.5, np.fmax(0.1, 0.5 / (1 - gain / (share * decrement))))
        else:
            break
        secants.add(share * move, gradient - np.where(task.held, 0, new.gradient) @ secants.root)
        z, point, reach = z + share * step, new, max(reach, share * length)
        if has_run_away(z, task.constrained).any():
            break
        if gradients > max(renewal, FEWEST_GRADIENTS) and decrement > max(1.0, last_decrement / 4):
            secants, decrement = None, np.inf
        elif gradients > renewal + 2 * objective.hessian_price:
            break
        last_decrement = decrement
    return z, z


def _is_finite(point: Point) -> bool:
    return bool(np.isfinite(point.value + point.gradient.sum()))


class _Secants:
    """An inverse information, from a first guess and the steps since. Its vectors are in the columns of `root`."""

    def __init__(self, information: np.ndarray) -> None:
        scale = np.sqrt(abs(information.diagonal()))
        scale[scale == 0] = 1
        scaled = information / scale / scale[:, None] + 1e-10 * np.eye(len(scale))
        root = inverse_root(scaled)
        if not np.isfinite(root[0, 0] + root[-1, -1]):
            # Far from a maximum, no curvature is to be trusted that is small beside the negative ones.
            values, vectors = np.linalg.eigh(scaled)
            root = vectors / np.sqrt(abs(values) + abs(values[0]) / 2 + 1e-10)
        self.root = root / scale[:, None]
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
