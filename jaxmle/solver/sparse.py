"""Newton's method for many ordinary parameters whose Hessian is sparse. It runs on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.plan import Plan
from jaxmle.solver import status
from jaxmle.solver.mode import UNREADABLE, find_mode
from jaxmle.solver.newton import Climb, Point, Task, climb_without_hessian

# A variance that correlation inflates by more than this may be a zero curvature and its rounding error.
MOST_INFLATION = 1e11


class Sparse(NamedTuple):
    """An objective whose information, the negative Hessian, is given by its entries in a fixed pattern."""

    expand: Callable[[np.ndarray], tuple[np.ndarray, ...]]  # the value, the gradient, the entries and the diagonal
    plan: Plan  # for factorizing those entries
    kinds: np.ndarray  # the same number for coordinates of similar units
    touching: Callable[[np.ndarray], np.ndarray]  # from a mask of coordinates, that of the entries in their rows

    def climb(self, task: Task) -> Climb:
        """Run a task to its end. The result has the Hessian's diagonal for a Hessian, and no root."""
        size, peak = len(task.z), np.zeros(len(task.z))

        def evaluate(z: np.ndarray) -> tuple[np.ndarray, ...]:
            results = self.holding(task.held, z)
            np.fmax(peak, np.sqrt(abs(results[3])), out=peak, where=np.isfinite(results[3]))
            return results

        search = find_mode(evaluate, self.plan, self.kinds, task.z, np, int(task.budget))
        z, outcome, steps = search.place.u, int(search.outcome), int(search.evaluations) - 1
        value, gradient, _, diagonal = self.expand(z)
        if outcome == status.INTERIOR:
            variances = Factor(self.plan, search.factor).selected_inverse()[:size] * ~task.held
            is_clear = (variances * diagonal < MOST_INFLATION) & ~(task.constrained & (variances > 1 / UNREADABLE))
            outcome = status.INTERIOR if is_clear.all() else status.STALLED
        elif steps >= task.budget:
            outcome = status.MAX_STEPS
        point = Point(np.asarray(value), gradient[:size], -diagonal, task.aux)
        return climb_without_hessian(z, point, 0 * z, peak, False, steps, outcome)

    def factor(self, z: np.ndarray, held: np.ndarray) -> Factor:
        """Factorize the information at `z`, given the `held` coordinates."""
        return factorize(self.plan, self.holding(held, z)[2])

    def holding(self, held: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """As `expand`, for the problem in which the held coordinates cannot move."""
        value, gradient, entries, diagonal = self.expand(z)
        if held.any():
            gradient, diagonal = np.where(held, 0, gradient[: len(z)]), np.where(held, 1, diagonal)
            entries = np.r_[diagonal, np.where(self.touching(held), 0, entries)[len(z) :]]
        return value, gradient, entries, diagonal
