"""Newton's method and its verdict from Hessian-vector products alone, in memory linear in the parameters.

It runs on the host. A climb's `hessian` holds an estimate of the diagonal, and its `root` the direction, if any,
in which verification failed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import uneven
from jaxmle.solver import status
from jaxmle.solver.failures import Failure, failure, first_escape
from jaxmle.solver.newton import STEADY, Climb, Point, Task, climb_without_hessian, has_run_away
from jaxmle.solver.sparse import Sparse
from jaxmle.solver.trust_region import LONGEST_LOG_STEP
from jaxmle.solver.verdict import Verdict, conclude, search_edges

MOST_PRODUCTS_PER_STEP, MOST_PRODUCTS_TO_VERIFY = 500, 5000
# Curvature below this, in units in which each coordinate's curvature is about 1, is flat.
FLAT = 1e-11
EPS = np.finfo(float).eps

Product = Callable[[np.ndarray], np.ndarray]


class SteihaugStep(NamedTuple):
    """Where conjugate gradients stopped."""

    x: np.ndarray
    residual: np.ndarray
    is_done: bool  # whether the residual is within the tolerance
    weak: np.ndarray | None = None  # a direction without positive curvature, if one was met
    curvature: float = 0.0  # along it


def steihaug_step(
    product: Product, target: np.ndarray, tolerance: float, most: int, radius: float = np.inf
) -> SteihaugStep:
    """Solve product(x) = target, stopping at `radius` or at a direction without curvature (Steihaug's method)."""
    x, residual, direction = np.zeros_like(target), target, target
    for _ in range(most):
        if (size := residual @ residual) <= tolerance**2:
            return SteihaugStep(x, residual, True)
        image = product(direction)
        length, curvature = direction @ direction, direction @ image
        to_edge = (np.sqrt((x @ direction) ** 2 + length * (radius**2 - x @ x)) - x @ direction) / length
        if not curvature > FLAT * length:
            stride = to_edge if curvature < -FLAT * length and radius < np.inf else min(to_edge, size / length)
            weak = direction / np.sqrt(length)
            return SteihaugStep(x + stride * direction, residual - stride * image, False, weak, curvature / length)
        stride = min(size / curvature, to_edge)
        x, residual = x + stride * direction, residual - stride * image
        if stride == to_edge:
            break
        direction = residual + (residual @ residual) / size * direction
    return SteihaugStep(x, residual, False)


@immutable()
class MatrixFree:
    """An objective with too many coordinates for a dense Hessian, and the means to maximize it."""

    slope: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # the value and the gradient at a point
    curvature: Callable[[np.ndarray, np.ndarray], np.ndarray]  # the Hessian at a point, times a vector
    sparse: Sparse | None = None  # the same objective with its Hessian's entries, if they are few
    nudge: float = EPS ** (1 / 3)  # the move, in standard errors, that the curvature of a maximum must survive

    def judge(self, task: Task, kinked: bool, head_start: np.ndarray | None) -> Verdict:
        """Maximize and verify, as `verdict.judge` does with a dense Hessian."""
        fit = self.run(task if head_start is None else task._replace(z=head_start))
        search = search_edges(self.run, task, fit, has_hessian=False)
        fit, held = search.fit, search.pinned | task.held
        verdict = conclude(task, search, self._classify(task, fit, held, kinked, ~search.verified), kinked)
        if kinked and verdict.converged and (hidden := self.hidden_kinks(task, fit.z, -fit.point.hessian, held)).any():
            return Verdict(fit, 0 * fit.z, *failure(status.STALLED, status.KINK, hidden, 1.0 * hidden))
        return verdict

    def hidden_kinks(self, task: Task, z: np.ndarray, curvatures: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The coordinates whose slope, over half a standard error, changes by twice what the Hessians there allow."""
        scale = np.sqrt(np.maximum(abs(curvatures), task.constrained))
        move = ~held * 0.6 * uneven(z) / np.where(scale > 0, scale, np.inf)
        secant = abs(self.slope(z - move)[1] - self.slope(z + move)[1]) / 2
        tangents = [abs(self.curvature(at, move)) for at in (z - move, z, z + move)]
        return ~held & (secant > 2 * np.max([move * scale**2, *tangents], 0))

    def run(self, task: Task) -> Climb:
        """Climb one task, by the sparse Hessian if there is one.

        Where that shows no maximum, products with the Hessian take over, and find the direction at fault.
        """
        if self.sparse is None or task.budget < 1:
            return self._by_products(task)
        if (fit := self.sparse.climb(task)).outcome != status.STALLED:
            return fit
        rest = self._by_products(task._replace(z=fit.z, budget=task.budget - fit.steps))
        return rest._replace(peak=np.maximum(rest.peak, fit.peak), steps=rest.steps + fit.steps)

    def _by_products(self, task: Task) -> Climb:
        """Climb by trust-region steps from conjugate gradients, in coordinates scaled to a curvature of about 1."""
        rng, z, free = np.random.default_rng(0), task.z, ~task.held
        value, gradient = self.slope(z)
        scale, peak, weak = np.ones_like(z), np.zeros_like(z), np.zeros_like(z)
        is_finite = bool(np.isfinite(value + gradient[free].sum()))
        outcome = status.RUNNING if is_finite else status.INVALID
        steps, radius, moved = 0, np.nan, True
        while outcome == status.RUNNING:
            if steps >= task.budget:
                outcome = status.MAX_STEPS
                break
            for _ in range(moved * (1 if steps else 8)):
                scale = self._equilibrate(z, scale, rng)
            peak = np.maximum(peak, scale)
            product, scaled_gradient = self._scaled(z, scale, free), free * gradient / scale
            norm, noise = float(np.linalg.norm(scaled_gradient)), 8 * EPS * abs(float(value))
            radius = max(1.0, norm) if np.isnan(radius) else radius
            tolerance = np.clip(np.sqrt(norm), 1e-3, 0.3) * norm
            solve = steihaug_step(product, scaled_gradient, tolerance, MOST_PRODUCTS_PER_STEP, radius)
            move, predicted = solve.x, solve.x @ (scaled_gradient + solve.residual) / 2
            if not predicted > max(1e-13, ((EPS * z * scale) ** 2).sum()):
                outcome, weak = self._verify(z, scale, free, rng) if norm < 1e-3 else (status.STALLED, 0 * z)
                if outcome != status.RUNNING:
                    break
                # This is a saddle, so leave it along the negative curvature.
                move, predicted, radius = np.copysign(1, weak @ gradient) * weak * scale, 0.0, 1.0
            shrink = max(1, (task.constrained * abs(move / scale)).max() / LONGEST_LOG_STEP)
            trial = z + move / scale / shrink
            new_value, new_gradient = self.slope(trial)
            gain, unreadable = new_value - value, max(1e-6, 100 * noise)
            is_finite = bool(np.isfinite(new_value + new_gradient[free].sum()))
            # Once the gain is too small to read, a step must shrink the gradient instead.
            is_unreadable = 0 < predicted < unreadable and gain > -unreadable
            closes_in = is_unreadable and np.linalg.norm(free * new_gradient / scale) < norm
            moved = is_finite and bool(closes_in or gain > 0.01 * predicted / shrink + noise)
            length = np.linalg.norm(move) / shrink
            if not moved:
                radius = length / 4
            elif closes_in or gain > 0.75 * predicted / shrink:
                radius = max(radius, 3 * length)
            else:
                radius = length
            if moved:
                z, value, gradient = trial, new_value, new_gradient
            if has_run_away(z, task.constrained & free).any() or (not moved and not predicted):
                outcome = status.STALLED
            steps += 1
        point = Point(np.asarray(value), gradient, -(scale**2), task.aux)
        return climb_without_hessian(z, point, weak, peak, not is_finite, steps, outcome)

    def _scaled(self, z: np.ndarray, scale: np.ndarray, free: np.ndarray) -> Product:
        """Multiplication by the information of the `free` coordinates, each measured in units of 1 / `scale`."""
        return lambda vector: np.where(free, -self.curvature(z, vector / scale) / scale, 0)

    def _equilibrate(self, z: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move toward the scale at which every row of the Hessian has length 1, whatever the units."""
        images = [self.curvature(z, rng.choice([-1.0, 1.0], len(z)) / scale) / scale for _ in range(4)]
        lengths = np.sqrt(np.mean(np.square(images), 0))
        return scale * np.where(lengths > 0, np.sqrt(lengths), 1)

    def _verify(
        self, z: np.ndarray, scale: np.ndarray, free: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, np.ndarray]:
        """The outcome at a stationary point, which is RUNNING on a saddle, and the direction at fault, if any.

        A random right-hand side reaches every direction, so it is solved only if all have positive curvature.
        """
        target = free * rng.normal(size=len(z))
        solve = steihaug_step(self._scaled(z, scale, free), target, 1e-3, MOST_PRODUCTS_TO_VERIFY)
        if solve.weak is not None:
            return status.RUNNING if solve.curvature < -1e-6 else status.STALLED, solve.weak / scale
        if not solve.is_done:
            return status.STALLED, solve.x / np.linalg.norm(solve.x) / scale
        # On a drift to infinity the curvature is positive too, but does not survive a tiny move.
        nudge = self.nudge * solve.x / np.sqrt(np.mean(solve.x * target))
        change = self._scaled(z + nudge / scale, scale, free)(solve.x) - (target - solve.residual)
        is_unsteady = ~(abs(change) < STEADY * np.maximum(abs(target), 1))
        return (status.STALLED, is_unsteady / scale) if is_unsteady.any() else (status.INTERIOR, 0 * z)

    def _classify(self, task: Task, fit: Climb, held: np.ndarray, kinked: bool, active: np.ndarray) -> Failure:
        """Name the failure of a climb, as `failures.classify` does with a dense Hessian."""
        scale, travel = np.sqrt(-fit.point.hessian), np.where(held, 0, fit.z - task.z)
        if fit.outcome == status.INVALID:
            return failure(status.INVALID, status.UNKNOWN, held, 0 * travel)
        if (ran_away := has_run_away(fit.z, task.constrained) & ~held).any():
            return failure(status.UNBOUNDED, status.COLLAPSE, ran_away, ran_away * travel)
        if not fit.root.any():
            steepness = abs(fit.point.gradient / scale) * ~held
            cause = status.KINK if kinked else status.UNKNOWN
            if fit.blocked:
                cause = status.SUPPORT
            return failure(
                np.maximum(fit.outcome, status.MAX_STEPS), cause, steepness > 0.1 * steepness.max(), steepness / scale
            )
        rays = np.stack([travel * (scale < 1e-3 * fit.peak), travel])
        escapes, ray = first_escape(self.run, task, fit, held, rays, np.array([active] * 2))
        if escapes:
            return failure(status.UNBOUNDED, status.UNKNOWN, ray != 0, ray)
        share = abs(fit.root * scale)
        return failure(status.UNIDENTIFIED, status.UNKNOWN, share > 0.01 * share.max(), fit.root)
