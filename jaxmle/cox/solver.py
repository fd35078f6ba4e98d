"""The solver of a Cox model: any regression's starts, held values, penalties and search, on the partial likelihood."""

from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxmle.cox.frailty import Frailties, FrailtyLaplace
from jaxmle.cox.monotone import flat_direction, rising_direction
from jaxmle.cox.objective import CoxObjective, StudyRows
from jaxmle.cox.partial import PartialLikelihood
from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import Derivatives, Rows
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.general.kinked import Kinks
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.maximum import Responses, Start
from jaxmle.regression.running import Objectives
from jaxmle.solver.newton import new_task
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INTERIOR, STALLED, UNBOUNDED, UNIDENTIFIED, UNKNOWN
from jaxmle.tracing.partials import Index


@immutable(eq=False)
class CoxSolver(GeneralSolver):
    """For a response that `has_baseline`. A batch of responses differs only in its weights, as a bootstrap's does."""

    @cached_property
    def partial(self) -> CoxObjective:
        """The objective of the observed rows, without any frailties."""
        return CoxObjective(StudyRows(self.model.frame))

    @cached_property
    def frailties(self) -> Frailties:
        return Frailties(self.model.blocks, self.plain_system, self.model.covariances)

    @cached_property
    def dense_blocks(self) -> list[Any]:
        return []

    @cached_property
    def work(self) -> int:
        return self.model.frame.nrows * (1 + sum(block.width * block.count for block in self.model.blocks))

    def rows_for(self, responses: Responses) -> tuple[Rows, list[np.ndarray], np.ndarray]:
        """The predictor alone, with no density; any weights, with a row per response; and that all are valid."""
        frame, spans = self.model.frame, tuple(self.model.spans.coefficients.values())
        rows = Rows(None, spans, frame.nrows, [self.partial.cohort.X], [frame.mean.offset], [])  # type: ignore[arg-type]
        weights = [] if responses.weights is None else [np.asarray(responses.weights, float)]
        return rows, weights, np.ones(len(responses.values), bool)

    def likelihood_at(self, maximum: Solution) -> PartialLikelihood:
        """The partial likelihood at one fit, with any frailties at their mode."""
        posterior = self.posterior(maximum)
        return self.partial.at(maximum.z, self.frailties.Z @ posterior.modes if posterior else 0.0)

    def scores(self, maximum: Solution) -> np.ndarray:
        """Each row's part of the gradient: (rows, coordinates)."""
        if self.model.effects:
            raise ValueError(
                "The risk sets tie a Cox model's frailties together, so their groups have no scores. For clustered "
                "errors, drop the random terms and use robust(cluster=); or bootstrap."
            )
        scores = self.likelihood_at(maximum).score_residuals(self.partial.cohort.X)
        scores[:, 0] = 0.0
        return scores

    def posterior(self, maximum: Solution) -> Posterior | None:
        if not self.model.effects or maximum.axes is None:
            return None
        if (key := maximum.z.tobytes() + maximum.axes.tobytes()) not in self._last_posterior:
            laplace = FrailtyLaplace(self.partial, self.frailties)
            at = laplace.at_mode(maximum.z, laplace.first_aux(maximum.z, maximum.axes))
            effects = self.plain_system.scale(at.prior.duals(np.eye(len(at.z)))[0], Dual(at.u, at.path))
            self._last_posterior.clear()
            factor, slopes = cast(Factor, at), np.nan_to_num(np.asarray(effects.change))
            self._last_posterior[key] = Posterior(self.plain_system, factor, at.law.roots, effects.value, slopes)
        return self._last_posterior[key]

    def _solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        """The maxima. A climb that lost its digits toward infinity or on a ridge is told apart from other failures."""
        maxima = super()._solve(responses, capacity, device, start)
        status, cause, blamed, direction = map(np.copy, (maxima.status, maxima.cause, maxima.blamed, maxima.direction))
        X, space = self.partial.cohort.X, self.model.subspaces.get("mean")
        free = (space.directions if space else np.eye(X.shape[1]))[:, 1:]
        for k in np.flatnonzero(np.isin(status, (STALLED, UNIDENTIFIED)) & (free.size > 0) & (not self._is_penalized)):
            weights = None if responses.weights is None else np.asarray(responses.weights[k], float)
            sets = CoxObjective(self.partial.cohort, weights).sets
            found, verdict = rising_direction(sets, X @ free), UNBOUNDED
            if found is None and status[k] == STALLED:
                found, verdict = flat_direction(sets, X @ free), UNIDENTIFIED
            if found is not None:
                direction[k] = np.pad(free @ found, (0, direction.shape[1] - len(free)))
                status[k], cause[k], blamed[k] = verdict, UNKNOWN, direction[k] != 0
        return maxima._replace(status=status, cause=cause, blamed=blamed, direction=direction)

    def _objectives(self, rows: Rows, weights: list[np.ndarray], lead: np.ndarray) -> Objectives:
        objective: Any = CoxObjective(self.partial.cohort, *weights)
        objective = FrailtyLaplace(objective, self.frailties) if self.model.effects else objective
        return Objectives(objective, weights, self.work, can_be_traced=False)

    def _kinks(self, rows: Rows, weights: list[np.ndarray]) -> Kinks:
        return Kinks.of(False, None, None, self.penalties.program)

    def _without_effects(
        self, rows: Rows, weights: list[np.ndarray], z: np.ndarray, budget: np.ndarray, capacity: int, device: Any
    ) -> np.ndarray:
        """Move the start to the maximum without frailties, on a sample of the rows if they are many."""
        cohort, size = self.partial.cohort.sample or self.partial.cohort, self.model.spans.scalars.stop
        task = new_task(z[:, :size].T, 0, self.model.edges[:size, None])._replace(budget=np.minimum(budget, 30))
        fit = Objectives(CoxObjective(cohort, *weights), weights, self.work, can_be_traced=False).runner(1)(task)
        is_sure = (fit.outcome == INTERIOR) & ((fit.root**2).sum(1).max(0) < 4)
        return np.hstack([np.where(is_sure[:, None], fit.z.T, task.z.T), z[:, size:]])

    def _row_derivatives(
        self, rows: Rows, weights: list[np.ndarray], z: np.ndarray, wanted: list[Index]
    ) -> Derivatives:
        """With the baseline hazard taken as known, which is close enough to start the variances."""
        points = [self.partial.at(one) for one in z]
        expected = np.array([at.expected for at in points])
        return Derivatives({(0,): points[0].observed - expected, (0, 0): -expected}, ())
