"""Draws of a mixed model's predictors from their distribution given the data.

The fitted effects have absorbed part of each row's noise, so residuals from them are too small. A true model's
residuals from a draw of the effects are distributed as those from the true effects are.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.rows import Request
from jaxmle.numerics.dual import Dual
from jaxmle.progress import checkpoint
from jaxmle.regression.general.solver import GeneralSolver

# The number of trajectories that take a draw from Laplace's normal approximation to the exact, skewed distribution.
WARM_UP = 4


def conditional_draws(fitted: Fitted, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Yield draws without end, each shaped like `Request.values()`. The mean's coefficients are drawn too."""
    request, posterior = Request.of(fitted, None, True), fitted.posterior
    values = request.values()
    rows = {name: request.combination(name) for name in request.predictors}
    # The normal errors of the coefficients know nothing of a link's range, nor of a limit such as no extra zeros.
    varied = ["mean"] if request.model.response.is_numeric else list(rows)
    if is_restricted := request.model.response.restricts_predictor:
        varied = []
    root = np.nan_to_num(fitted.maximum.root, posinf=0.0, neginf=0.0)
    root[request.model.spans.scalars.start :] = 0  # Near zero, a variance moves the effects far from linearly.
    if isinstance(fitted.solver, GeneralSolver):
        chain = _Chain(fitted.solver, fitted).departures(rng)
        draws = (posterior.system.scale(posterior.roots, Dual(departure)).value for departure in chain)
    else:
        draws = (posterior.departure(rng) for _ in count())
    for moved in draws:
        checkpoint()
        dz = root @ rng.standard_normal(root.shape[1])
        p = dict(values)
        for name, (value, coordinates, effects, _) in rows.items():
            change = dz * (name in varied)
            of_effects = 0.0 if effects is None else effects @ (moved + change @ posterior.slopes)
            p[name] = value + of_effects + coordinates @ change
        if is_restricted:
            p["mean"] = np.where(p["mean"] * values["mean"] > 0, p["mean"], values["mean"])
        yield p


class _Chain:
    """Hamiltonian Monte Carlo on the standardized effects, with their information at the mode for its mass.

    Each cluster of effects that shares no row with the others accepts or rejects a move by itself.
    """

    def __init__(self, solver: GeneralSolver, fitted: Fitted) -> None:
        at = solver.at_mode(fitted.maximum)
        self._system, self._rows, self._factor, self._mode = at.objective.system, at.objective.rows, at.factor, at.u
        self._etas, (self._roots, self._links) = at.etas, at.prior.duals()
        system, first = self._system, self._system.indexed[0]
        graph = sparse.coo_array((np.ones(len(system.left)), (system.left, system.right)), (system.size,) * 2)
        self._count, self._cluster = sparse.csgraph.connected_components(graph, directed=False)
        self._row_cluster = self._cluster[first.index[0] if first else np.zeros(self._rows.count, int)]
        # The error in the energy stays bounded if the steps grow as the fourth root of the dimension.
        self._steps = max(5, int(2 * np.bincount(self._cluster).max() ** 0.25))

    def departures(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the effects' departures from their mode. A quarter of a period apart, they are nearly independent."""
        x = self._normal(rng)
        x = np.where(np.isfinite(self._expand(x)[0])[self._cluster], x, 0.0)
        state = x, *self._expand(x)
        for trajectory in count():
            state = self._moved(*state, rng)
            if trajectory >= WARM_UP:
                yield state[0]

    def _moved(
        self, start: np.ndarray, density: np.ndarray, gradient: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The state after one leapfrog trajectory: the departure, each cluster's log-density, and the gradient."""
        step, x, velocity, slope = np.pi / 2 / self._steps, start, self._normal(rng), gradient
        work = np.zeros(self._count)  # the gain in kinetic energy
        for k in range(self._steps + 1):
            if k:
                x = x + step * velocity
                reached, slope = self._expand(x)
                work[~np.isfinite(reached)] = np.inf
            kick = step * slope / (1 if 0 < k < self._steps else 2)
            before, velocity = velocity, velocity + self._factor.solve(kick)
            work += np.bincount(self._cluster, kick * (before + velocity) / 2, self._count)
        with np.errstate(invalid="ignore"):
            accepts = reached - density - work > -rng.exponential(size=self._count)
        moves = accepts[self._cluster]
        return np.where(moves, x, start), np.where(accepts, reached, density), np.where(moves, slope, gradient)

    def _expand(self, departure: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's joint log-density, and the gradient. A cluster that has run away gets NaN and no gradient."""
        system, u = self._system, self._mode + departure
        added = system.to_rows(system.scale(self._roots, Dual(departure)))
        etas = [eta + added[k].value if k in added else eta for k, eta in enumerate(self._etas)]
        with np.errstate(all="ignore"):
            derivatives = self._rows.derivatives(etas, [(), *((k,) for k in added)])
            scores = system.from_rows({k: Dual(derivatives.get((k,), 0 * derivatives[()])) for k in added})
            of_prior = system.prior_times(self._links, Dual(u)).value
            gradient = system.scale(self._roots, scores, True).value - of_prior
            density = np.bincount(self._row_cluster, derivatives[()], self._count)
            density = density - np.bincount(self._cluster, u * of_prior / 2, self._count)
        is_lost = np.bincount(self._cluster, ~(abs(gradient) < 1e50), self._count) > 0
        return np.where(is_lost, np.nan, density), np.where(is_lost[self._cluster], 0.0, gradient)

    def _normal(self, rng: np.random.Generator) -> np.ndarray:
        """A draw from Laplace's normal approximation, as a departure from the mode."""
        return self._factor.correlate(rng.standard_normal(self._factor.plan.length))
