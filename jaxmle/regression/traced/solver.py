"""Fit predictors beside latents or many other parameters, by JAX's derivatives of the whole log-likelihood.

The other route differentiates one row's density in every number that it reads, and in every pair of them. That is
quicker while the numbers are few, and impossible where the function adds the density of latents.
"""

from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.inference.latents import NormalApproximation, given_parameters
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.model import Arguments
from jaxmle.objective.rows import Derivatives, Rows
from jaxmle.problem.constraints import latent
from jaxmle.problem.parameters import read_init
from jaxmle.regression.effects.marginal_factor import MarginalFactor
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.general.kinked import Kinks
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.maximum import Method, Responses, Start
from jaxmle.regression.running import Objectives
from jaxmle.regression.traced.check import checked_maximum
from jaxmle.regression.traced.expanded import ExpandedModel, ExpandedObjective, spans_of, with_slopes
from jaxmle.running.runner import Runner
from jaxmle.running.whole import WholeEngine
from jaxmle.solver.newton import Task, new_task
from jaxmle.solver.solution import Solution, rows_of, stacked
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.kinks import has_kink
from jaxmle.tracing.partials import Index
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot


@immutable(eq=False)
class TracedSolver(GeneralSolver):
    """For a response that has a `whole_loglik`. Starts, holding, penalties and the search are any regression's."""

    @cached_property
    def expanded(self) -> ExpandedModel:
        """The joint log-likelihood on the model's rows, under the method's rule of quadrature."""
        model, loglik = self.model, self.model.response.whole_loglik().on(self.model.frame)
        if self.method.quadrature > 1 and self.method.reml:
            raise ValueError(
                f"quadrature={self.method.quadrature} needs latents that fall into small independent blocks, but the "
                "fixed effects that reml integrates out tie them together. Drop reml, or use quadrature=1."
            )
        return ExpandedModel(model, loglik, self.free, self._integrated_directions, self.method.quadrature)

    def rows_for(self, responses: Responses) -> tuple[Rows, list[np.ndarray], np.ndarray]:
        """The predictors alone, with no density; any weights, with a row per response; and that all are valid."""
        frame, spans = self.model.frame, tuple(self.model.spans.coefficients.values())
        designs = [predictor.fixed.matrix for predictor in frame.predictors.values()]
        offsets = [predictor.offset for predictor in frame.predictors.values()]
        weights = [] if responses.weights is None else [np.asarray(responses.weights, float)]
        rows = Rows(None, spans, frame.nrows, designs, offsets, [])  # type: ignore[arg-type]
        return rows, weights, np.ones(len(responses.values), bool)

    def at_maximum(self, maximum: Solution) -> tuple[Arguments, np.ndarray]:
        """For one response: the expanded model's arguments, and its coordinates, the inner ones at their mode."""
        assert maximum.axes is not None
        lead, t = maximum.z[self._order[: self._integrated]], maximum.z[self.free]
        objective = ExpandedObjective(self.expanded, lead, None)
        aux = objective.first_aux(t, maximum.axes)
        if maximum.latents is not None:
            aux.inner.z[-len(maximum.latents) :] = maximum.latents
        mode = objective.evaluate(t, aux).aux.inner.z if self.expanded.model.inner else aux.inner.z
        return self.expanded.arguments(maximum.axes, lead), np.r_[t, mode]

    def posterior(self, maximum: Solution) -> Posterior | None:
        """The random terms' effects given the data and the coordinates, with the user's latents integrated out."""
        if not self.model.blocks or maximum.axes is None:
            return None
        plain, system = self._with_coefficients_given, self.plain_system
        model, (arguments, z) = plain.expanded.model, plain.at_maximum(maximum)
        solve, path = given_parameters(model, arguments, WholeEngine(model, arguments), z)
        roots = [Dual(*pair) for pair in plain.expanded.root_slopes(maximum.z, maximum.axes)]
        effects = system.scale(roots, Dual(z[model.outer :][: system.size], path[:, : system.size]))
        factor: Any = MarginalFactor(system, solve, model, arguments, z)
        roots = [Dual(root.value) for root in roots]
        return Posterior(system, factor, roots, effects.value, np.nan_to_num(np.asarray(effects.change)))

    def conditional(self, maximum: Solution) -> NormalApproximation:
        """The normal approximation of a list of three vectors: the coordinates, the effects u and the latents."""
        plain = self._with_coefficients_given
        model, (arguments, z) = plain.expanded.model, plain.at_maximum(maximum)
        t, u, latents = np.split(z, [model.outer, len(z) - len(plain.expanded.latent_start)])
        layout, settings = read_init([t, latent(u), latent(latents)], None, np.float64)
        parts = given_parameters(model, arguments, WholeEngine(model, arguments), z)
        return NormalApproximation(layout, settings, z, maximum.root, *parts, (model, arguments))

    def scores(self, maximum: Solution) -> np.ndarray:
        """Each row's part of the gradient: (rows, coordinates). One row of each independent unit has all the unit's."""
        expanded, spans = self.expanded, self.model.spans
        if not expanded.model.latents:

            def by_row(z: Array) -> Array:
                etas = expanded.predictors(coordinates := spans_of(z))
                return expanded.loglik.terms(etas, coordinates(spans.scalars), np.zeros(0), expanded.weights)

            return with_slopes(by_row, maximum.z)[1].T
        division, (arguments, z) = expanded.division, self.at_maximum(maximum)
        laplace = expanded.model.laplace(arguments._replace(structure=division.structure))
        assert laplace is not None
        of_units = laplace.unit_scores(z[: spans.size], z[spans.size :], np.eye(spans.size))
        (units, firsts), scores = np.unique(expanded.row_units, True), np.zeros((self.model.frame.nrows, spans.size))
        scores[firsts] = of_units[units]
        return scores

    def has_singular_slope(self) -> bool:
        """Whether the function is finite near the start, off any round number, while its derivatives there are not."""
        z = self.usual_start()[0]
        point = 1.001 * np.array(self.observed_rows.predictors(z)), z[self.model.spans.scalars]
        program, _, captured = take_snapshot(self._at_latent_start, point, 2, "loglik")
        value, derivatives = compiled(_along_all, program)(*point, captured)
        return bool(np.isfinite(value) and not np.isfinite(derivatives))

    @property
    def has_inner_kink(self) -> bool:
        """Whether a coordinate that is integrated out reaches a corner, which Laplace's approximation does not see."""
        model = self.expanded.model
        return model.terms.given(model.outer).is_kinked

    def _solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        """The maxima, with the modes of the user's latents."""
        model, size = self.expanded.model, self.model.spans.size
        if not model.latents:
            return self.maximize(responses, capacity, device, start)[0]
        maxima = self._packed_maxima(responses, device, start)
        if self.method.checks_laplace and not self.method.reml:
            members = [rows_of((maxima, responses, start), slice(k, k + 1)) for k in range(len(maxima.z))]
            maxima = stacked([self._checked(*member) for member in members])
        end, count = size + model.inner, len(self.expanded.latent_start)
        return maxima._replace(z=maxima.z[:, :size], latents=maxima.z[:, end - count : end] if count else None)

    def _packed_maxima(self, responses: Responses, device: Any, start: Start) -> Solution:
        """Their z goes on with the mode of the inner coordinates, and then with the axes, as in `check.py`."""
        maxima, mode = self.maximize(responses, 1, device, start)
        count = len(self.expanded.latent_start)
        variance = np.where(maxima.converged[:, None], mode.variance.T[:, -count:], np.nan) if count else None
        z = np.hstack([maxima.z, mode.z.T, np.asarray(maxima.axes).reshape(len(maxima.z), -1)])
        return maxima._replace(z=z, inner_variance=variance)

    def _checked(self, laplace: Solution, response: Responses, start: Start) -> Solution:
        """A packed maximum for a batch of one, or that by quadrature if the estimates depend on Laplace's method."""

        @cache
        def by_rule(nodes: int) -> TracedSolver:
            return self if nodes == 1 else TracedSolver(self.model, self.method.by_rule(nodes))

        def solve(nodes: int) -> Solution:
            return rows_of(by_rule(nodes)._packed_maxima(response, None, start), 0)

        weights = None if response.weights is None else response.weights[0]
        return rows_of(checked_maximum(rows_of(laplace, 0), by_rule, solve, weights), None)

    @cached_property
    def _with_coefficients_given(self) -> "TracedSolver":
        """The same model by Laplace's method, and without REML."""
        is_plain = not self.method.reml and self.method.quadrature == 1
        return self if is_plain else TracedSolver(self.model, Method())

    @property
    def _has_latents(self) -> bool:
        return bool(self.expanded.model.latents)

    def _objectives(self, rows: Rows, weights: list[np.ndarray], lead: np.ndarray) -> Objectives:
        objective = ExpandedObjective(self.expanded, lead, weights[0] if weights else None)
        return Objectives(objective, [lead, *weights], self.work, can_be_traced=False)

    def _kinks(self, rows: Rows, weights: list[np.ndarray]) -> Kinks:
        model, penalty = self.expanded.model, self.penalties.program
        if not (model.is_kinked or (penalty and has_kink(penalty, [0]))):
            return Kinks()
        is_plain = self.restriction.is_empty and not (model.inner or penalty or weights)
        whole = (model, self.expanded.arguments(np.zeros((0, 0)), np.zeros(0))) if is_plain else None
        return Kinks(True, self.has_inner_kink, None, whole)

    def _head_start(self, run: Runner, task: Task) -> None:
        """There is no cheaper curvature than the exact one."""

    def _without_effects(
        self, rows: Rows, weights: list[np.ndarray], z: np.ndarray, budget: np.ndarray, capacity: int, device: Any
    ) -> np.ndarray:
        """The start, moved to the maximum without the random terms. Axes of no length leave those out."""
        model, first, count = self.model, self._order[: self._integrated], len(z)
        if not model.effects:
            return z
        objectives, size = self._objectives(rows, weights, z[:, first]), model.axis_count
        aux = objectives.objective.first_aux(z[:, self.free].T, np.zeros((size, size, count)))
        task = new_task(z[:, self.free].T, 0, model.edges[self.free, None], aux)
        held = task.held | (self.free >= model.spans.scalars.stop)[:, None]
        fit, moved = objectives.runner(1)(task._replace(held=held, budget=np.minimum(budget, 30))), z.copy()
        moved[:, self.free] = fit.z.T
        moved[:, first] += fit.point.aux.inner.z[: self.expanded.model.fixed_effects].T @ self._integrated_directions.T
        is_sure = np.where(task.constrained, (fit.root**2).sum(1), 0).max(0, initial=0) < 4
        return np.where((is_sure & (fit.outcome == INTERIOR))[:, None], moved, z)

    def _row_derivatives(
        self, rows: Rows, weights: list[np.ndarray], z: np.ndarray, wanted: list[Index]
    ) -> Derivatives:
        """With the user's latents at their start. They only set the variances' start, so other weights are ignored."""
        points = [(np.array(rows.predictors(one)), one[self.model.spans.scalars]) for one in z]
        program, _, captured = take_snapshot(self._at_latent_start, points[0], 2, "loglik")
        derivatives = np.array([compiled(_slopes_by_row, program)(*point, captured) for point in points])
        return Derivatives({index: derivatives[:, len(index) - 1, index[0]] for index in wanted}, ())

    def _at_latent_start(self, etas: Array, scalars: Array) -> Array:
        """The user's function, of the predictors (predictors, rows) and the other parameters' coordinates."""
        return self.expanded.loglik.terms(etas, scalars, self.expanded.latent_start, self.expanded.weights).sum()


def _along_all(program: Program, etas: Array, scalars: Array, captured: list[Array]) -> tuple[Array, Array]:
    """The value, and a sum that any first or second derivative spoils unless it is finite."""
    function = jax.value_and_grad(lambda *point: program.run([*point, *captured])[0], (0, 1))
    (value, slopes), (_, bends) = jax.jvp(function, (etas, scalars), (jnp.ones_like(etas), jnp.ones_like(scalars)))
    return value, sum((part.sum() for part in (*slopes, *bends)), 0 * value)


def _slopes_by_row(program: Program, etas: Array, scalars: Array, captured: list[Array]) -> tuple[Array, Array]:
    """The first and second derivatives in each predictor, which moves in all rows at once: (predictors, rows) each."""
    slope = jax.grad(lambda etas: program.run([etas, scalars, *captured])[0])
    moves = [jnp.zeros_like(etas).at[k].set(1.0) for k in range(len(etas))]
    return slope(etas), jnp.stack([jax.jvp(slope, (etas,), (move,))[1][k] for k, move in enumerate(moves)])
