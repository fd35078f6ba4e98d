"""Fit a regression of any density: directly, by Laplace's method, or by quadrature.

A fit builds the rows' log-density, finds a start, makes the objective, and hands that to the solver or, with random
effects, to the search. Throughout, z is (responses, size) in the coordinates of the `Specification`, and `per_response`
lists the arrays of the `rows` that have a row for each response.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg

from jaxmle.linalg.cholesky import NEVER_THREADED
from jaxmle.linalg.threads import blas_threads, one_blas_thread
from jaxmle.numerics.arrays import select
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.quadrature import MOST_POINTS
from jaxmle.objective.rows import Derivatives, Rows
from jaxmle.policy import policy
from jaxmle.regression.coordinates.conditions import searched_within
from jaxmle.regression.coordinates.named import started
from jaxmle.regression.coordinates.penalty import Penalties
from jaxmle.regression.coordinates.restriction import Restriction
from jaxmle.regression.effects.dense_covariance import DenseBlock, dense_blocks, dense_step_work
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.iterated import LEADING_PROBES, REPORTED_PROBES, Iterated, climbs_iteratively
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.effects.prior import Covariance, widest_root
from jaxmle.regression.effects.system import System, build_system
from jaxmle.regression.general.barriers import barriers_of, with_limits
from jaxmle.regression.general.false_maxima import without_false_maxima
from jaxmle.regression.general.independent import IndependentLoglik
from jaxmle.regression.general.kinked import Kinks
from jaxmle.regression.general.limits import limit_gap
from jaxmle.regression.general.rows import density_rows, with_coefficients_as_offsets
from jaxmle.regression.general.sampling import is_representative
from jaxmle.regression.general.start import coefficient_start, variance_start
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.integrals.dense_laplace import DenseLaplace
from jaxmle.regression.integrals.laplace import AtMode, RegressionLaplace
from jaxmle.regression.integrals.quadrature import RegressionQuadrature
from jaxmle.regression.integrals.restricted_quadrature import RemlAdjustment, RestrictedQuadrature
from jaxmle.regression.integrals.stacking import StackedRows
from jaxmle.regression.integrals.wide_quadrature import WideQuadrature
from jaxmle.regression.maximum import Method, Responses, Start, from_search, observed_response
from jaxmle.regression.running import Objectives
from jaxmle.regression.search.climbs import SearchedVariances, SearchResult
from jaxmle.regression.search.first_order import optimized
from jaxmle.regression.search.steps import Search
from jaxmle.regression.specification import Specification
from jaxmle.running.runner import Runner
from jaxmle.running.workers import in_threads
from jaxmle.solver import status
from jaxmle.solver.newton import Task, new_task
from jaxmle.solver.shortcuts import CLOSE, NEAR
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import judge
from jaxmle.tracing.partials import Index
from jaxmle.tracing.rowwise import rowwise

# A model is cheap to climb again if a step goes through at most this many numbers.
CHEAP = 40_000


@immutable(eq=False)
class GeneralSolver:
    """The solver for a model that is not linear. Subclasses replace the rows or the objective."""

    model: Specification
    method: Method
    given_gap: float | None = None  # replaces the usual `gap`, as for rows that are only a part of those fitted

    def solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        """Fit up to `capacity` responses on a JAX `device`, from one start. The result's axis of responses is first."""
        if self.dense_blocks:
            return self._solve(responses, capacity, device, start)
        plan_width = self.system.plan.widest if self.system else 0
        widest = max(self.model.spans.size, widest_root(self.model.covariances), plan_width)
        # BLAS's idle threads would spin, on the cores that XLA needs.
        with blas_threads(widest, self.work < NEVER_THREADED):
            return self._solve(responses, capacity, device, start)

    def _solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        return self.maximize(responses, capacity, device, start)[0]

    def maximize(self, responses: Responses, capacity: int, device: Any, start: Start) -> tuple[Solution, Any]:
        """Find the maxima with the method's number of nodes. Also return the modes of any latents there, or None."""
        model, first, restriction = self.model, self._integrated, self.restriction
        rows, per_response, is_valid = self.rows_for(responses)
        z, axes = coefficient_start(self.model, rows, responses) if start.z is None else start.z, start.axes
        budget = np.where(is_valid, self.method.max_steps, 0).astype(np.int32)
        if axes is None and (self.dense_blocks or self.system):
            z = self._without_effects(rows, per_response, started(model, z, None, start)[0], budget, capacity, device)
        if axes is None:
            z, axes = self._with_variances(
                rows, per_response, started(model, z, None, start)[0] if model.effects else z
            )
        z, axes = started(model, z, axes, start)
        objectives = self._penalized(rows, per_response, z)
        run = restriction.objectives(objectives).runner(capacity, device)
        task = restriction.task(objectives.objective, z, axes)
        kinks = self._kinks(rows, per_response)
        searching = partial(self._search, rows=rows, per_response=per_response, kinks=kinks)
        search, with_conditions = searched_within(
            model, self.method, restriction, run, task._replace(budget=budget), searching
        )
        search = restriction.lifted(search)

        # REML's coefficients are the last of the effects, so their estimates and covariance come with the mode.
        directions = self._integrated_directions
        lead, lead_root, dense = z[:, self._order[:first]], np.zeros((len(z), first, first)), directions.shape[1]
        if dense:
            modes, converged = search.verdict.fit.point.aux.inner, search.verdict.converged[:, None, None]
            lead = lead + modes.u[-dense:].T @ directions.T
            lead_root[..., :dense] = directions @ np.linalg.cholesky(
                np.where(converged, modes.covariance.T, np.eye(dense))
            )
        maximum = with_conditions(self._in_order(from_search(model, search, z[:, self.free], lead, lead_root)))
        code = np.where(is_valid, maximum.status, status.INVALID)
        maximum = maximum._replace(status=code, loglik=np.where(is_valid, maximum.loglik + self.reml_constant, np.nan))
        if model.wide_blocks:
            effects = search.verdict.fit.point.aux.inner.u
            last, count = len(effects) - dense, model.wide_count
            maximum = maximum._replace(wide=effects[last - count : last].T)
        assert maximum.axes is not None
        maximum = maximum._replace(loglik=maximum.loglik + self.penalties.at(maximum.z, maximum.axes))
        maximum = with_limits(model, self._barriers, maximum, responses)
        # A penalty can give a variance the maximum that the likelihood alone denies it.
        maximum = maximum if self._is_penalized else without_false_maxima(model, maximum, responses)
        if not self._has_latents:
            return maximum, None
        return maximum._replace(nodes=np.full(len(z), self.method.quadrature)), search.verdict.fit.point.aux.inner

    def surface(self, responses: Responses) -> tuple[Objectives, np.ndarray]:
        """Return the objectives in the `free` coordinates, and the usual start of all the coordinates."""
        rows, per_response, _ = self.rows_for(responses)
        z = started(self.model, coefficient_start(self.model, rows, responses), None, Start())[0]
        z = self._with_variances(rows, per_response, z)[0]
        return self._penalized(rows, per_response, z), z

    @cached_property
    def restriction(self) -> Restriction:
        """What the model holds, for an objective in the `free` coordinates."""
        model = self.model
        held = [name for name in model.threshold_names if name in model.fix]
        if self.method.reml and held and held[0] != model.threshold_names[0]:
            raise ValueError(
                f"The threshold {held[0]} is measured from the first, which reml integrates out. Hold that too, or "
                "drop reml."
            )
        return Restriction(model, self.free)

    @property
    def surface_restriction(self) -> Restriction:
        """The restriction that goes with `surface`."""
        return self.restriction

    @cached_property
    def penalties(self) -> Penalties:
        return Penalties.of(self.model, self.method)

    def usual_start(self) -> np.ndarray:
        """The usual start (1, size) for the observed response, before any variances are set."""
        return coefficient_start(self.model, self.observed_rows, observed_response(self.model))

    def pearson_squares(self, maximum: Solution, posterior: Posterior | None) -> float:
        """The sum of the squared Pearson residuals of one fit, for a quasi-likelihood's dispersion."""
        frame, rows, response = self.model.frame, self.observed_rows, self.model.response
        of_effects = posterior.system.to_rows(Dual(posterior.modes))[0].value if posterior else 0
        eta = rows.predictors(maximum.z)[0] + of_effects
        scores, counts = rows.derivatives([eta], [(0,)])[0,], frame.columns.get("freq_weights", 1.0)
        information = rowwise(type(response).information, response)({"mean": eta}, frame.row_settings)
        return float((scores**2 / information / counts).sum())

    def posterior(self, maximum: Solution) -> Posterior | None:
        """The normal approximation to the effects, given the data and one fit. None if the model has none."""
        if not self.model.blocks:
            return None
        assert maximum.axes is not None
        key = maximum.z.tobytes() + maximum.axes.tobytes()
        if (posterior := self._last_posterior.get(key)) is None:
            at = self.at_mode(maximum)
            system, u = at.objective.system, Dual(at.u, at.path)
            effects = system.scale(at.prior.duals(np.eye(len(at.z)))[0], u)
            slopes = np.nan_to_num(np.asarray(effects.change))
            posterior = Posterior(system, at.factor, at.prior.duals()[0], effects.value, slopes)
            self._last_posterior.clear()
            self._last_posterior[key] = posterior
        return posterior

    def row_scores(self, maximum: Solution) -> dict[int, np.ndarray]:
        """The slope (rows,) of the objective in each direction: each predictor and scalar, by its position."""
        if self.model.blocks:
            return {k: slope.value for k, slope in enumerate(self.at_mode(maximum).slopes(None).of_rows)}
        with one_blas_thread():
            parts = list(in_threads(lambda run: run.scores(maximum.z), self.observed_rows.split(policy().run_numbers)))
        return {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}

    def block_scores(self, maximum: Solution) -> np.ndarray:
        """By quadrature, the gradient of each of the `blocks`' terms: (blocks, coordinates)."""
        assert maximum.axes is not None
        rule = RegressionQuadrature(self.at_mode(maximum).objective, self.blocks, self.method.quadrature)
        return rule.scores(maximum.z, rule.first_aux(maximum.z, maximum.axes))

    def at_mode(self, maximum: Solution) -> AtMode:
        """Find the effects' mode for the observed response at one fit. No dense coefficient is integrated out."""
        assert maximum.axes is not None
        laplace = RegressionLaplace(
            self.observed_rows, self.plain_system, self.model.covariances, 0, self._maximizes_wide
        )
        aux = laplace.first_aux(maximum.z, maximum.axes)
        if maximum.wide is not None:
            aux.inner.u[-len(maximum.wide) :] = maximum.wide
        if (nodes := self.method.quadrature) > 1 and self.model.wide_blocks:
            return WideQuadrature(laplace, self.random_system, self.blocks, nodes).at_mode(maximum.z, aux)
        return laplace.at_mode(maximum.z, aux)

    @cached_property
    def observed_rows(self) -> Rows:
        """The rows' log-density for the observed response."""
        rows, per_response, _ = self.rows_for(observed_response(self.model))
        return Objectives(rows, per_response, 0).member(0)

    @cached_property
    def system(self) -> System | None:
        """The sparse system of the effects, the wide factors and REML's coefficients. None if there are none."""
        reml = bool(self._among_effects)
        blocks = self.model.blocks + (self._coefficient_blocks if reml else [])
        return build_system(blocks, reml, probes=self._probes, is_differentiated=reml) if blocks else None

    @cached_property
    def random_system(self) -> System:
        """The system of the random effects alone."""
        if not self.model.wide_blocks:
            return self.plain_system
        return build_system([term.block for term in self.model.effects], False)

    def adjustment(self, rows: Rows) -> RemlAdjustment:
        """What REML adds to the log-likelihood of some `rows` by quadrature."""
        system, spans = self.adjustment_system, self.model.spans
        covariances = self.model.covariances + [Covariance()] * len(self._coefficient_blocks)
        others = set(range(spans.size)).difference(*(spans.coefficients[name] for name in self.method.reml))
        return RemlAdjustment(RegressionLaplace(rows, system, covariances), tuple(sorted(others)))

    @cached_property
    def adjustment_system(self) -> System:
        """The system of all that REML integrates out, with a `volume` of the random effects alone."""
        return build_system(self.model.blocks + self._coefficient_blocks, False)

    @property
    def _coefficient_blocks(self) -> list[DesignBlock]:
        """The designs of the dense coefficients that REML integrates out."""
        blocks = []
        for k, (name, predictor) in enumerate(self.model.frame.predictors.items()):
            if name not in self.method.reml:
                continue
            X, space = predictor.fixed.matrix, self.model.subspaces.get(name)
            if (X := X @ space.directions if space else X).size:
                blocks.append(DesignBlock(k, X.shape[1], 1, None, X.T, is_flat=True))
        return blocks

    @property
    def _among_effects(self) -> tuple[str, ...]:
        """The predictors whose coefficients REML makes effects. Under quadrature they stay among the coordinates."""
        return self.method.reml if self.method.quadrature == 1 else ()

    @cached_property
    def dense_blocks(self) -> list[DenseBlock]:
        """The blocks of the effects' covariance, if Laplace's method is to work with those and not with `system`."""
        method, response = self.method, self.model.response
        is_plain = method.quadrature == 1 and not (method.reml or response.is_kinked or response.is_traced_whole)
        return dense_blocks(self.model) if is_plain and self.model.effects else []

    @cached_property
    def work(self) -> int:
        """How many numbers one step goes through, as a measure of its cost."""
        if self.dense_blocks:
            return self.model.frame.nrows + dense_step_work(self.dense_blocks)
        penalized = sum(p.penalized.size for p in self.model.frame.predictors.values() if p.penalized is not None)
        return self.model.frame.nrows + 2 * penalized + (self.system.work if self.system else 0)

    @property
    def gap(self) -> float:
        """The log-likelihood by which these rows stop short of a limit."""
        return self.given_gap or limit_gap(self.model.frame.nobs)

    @property
    def free(self) -> np.ndarray:
        """The coordinates of the objective: all but those that REML integrates out."""
        return self._order[self._integrated :]

    @cached_property
    def _last_posterior(self) -> dict[bytes, Posterior]:
        """A cache of one posterior, since wide coefficients need it once for their estimates and again for tests."""
        return {}

    @cached_property
    def plain_system(self) -> System:
        """The `system` without REML's dense coefficients."""
        if self.system and not self._among_effects:
            return self.system
        return build_system(self.model.blocks, False, probes=self._probes)

    @property
    def _probes(self) -> int:
        """The random probes of the `system`, which has none if it is exact."""
        return REPORTED_PROBES * self.method.is_approximate

    @cached_property
    def _leading_system(self) -> System | None:
        """The iterative system that leads the climb of an exact fit, or None if that would not pay."""
        system = self.system
        # An exact point takes about three factorizations to find its mode, so iterating pays sooner.
        is_worthwhile = system and climbs_iteratively(self.model, system.plan.widest, len(system.left) // 3)
        return system.iterative(LEADING_PROBES) if system and is_worthwhile else None

    @property
    def _has_latents(self) -> bool:
        """Whether anything but REML's coefficients is integrated out."""
        return bool(self.model.effects)

    @property
    def _maximizes_wide(self) -> bool:
        """Whether wide coefficients are maximized, not integrated out, beside random effects."""
        return bool(self.model.wide_blocks and self.model.effects and not self._among_effects)

    @property
    def _is_penalized(self) -> bool:
        return self.method.firth or self.method.penalty is not None

    @cached_property
    def _order(self) -> np.ndarray:
        """The coordinates, with those first that REML integrates out."""
        lead = [k for name in self._among_effects for k in self.model.spans.coefficients[name]]
        return np.r_[lead, np.setdiff1d(np.arange(self.model.spans.size), lead)].astype(int)

    @property
    def _integrated(self) -> int:
        """How many coordinates REML integrates out."""
        return sum(len(self.model.spans.coefficients[name]) for name in self._among_effects)

    @property
    def reml_constant(self) -> float:
        """What REML's log-likelihood gains when its prior is made flat in the user's coefficients, not the basis."""
        total = 0.0
        for name in self.method.reml:
            design, space = self.model.frame.predictors[name].fixed, self.model.subspaces.get(name)
            count = design.rank - (design.width - len(space.log_scales) if space else 0)
            total += (space.log_scales.sum() if space else design.log_det) + count * np.log(2 * np.pi) / 2
        return total

    @cached_property
    def _integrated_directions(self) -> np.ndarray:
        """The directions in which REML integrates, as columns with a row for each of the coordinates concerned."""
        spaces, spans = self.model.subspaces, self.model.spans.coefficients
        blocks = [
            spaces[name].directions if name in spaces else np.eye(len(spans[name])) for name in self._among_effects
        ]
        return linalg.block_diag(*blocks) if blocks else np.zeros((0, 0))

    def _in_order(self, maximum: Solution) -> Solution:
        """Put a fit whose coordinates are in `_order` back in the order of the model."""
        back = np.argsort(self._order)
        return maximum._replace(
            **{name: getattr(maximum, name)[:, back] for name in ("z", "side", "root", "blamed", "direction")}
        )

    @cached_property
    def _barriers(self) -> dict[str, np.ndarray]:
        return barriers_of(self.model, self.gap)

    def rows_for(self, responses: Responses) -> tuple[Rows, list[np.ndarray], np.ndarray]:
        """The `density_rows` of a batch of responses."""
        return density_rows(self.model, self.method.reml, responses, self._barriers)

    def _penalized(self, rows: Rows, per_response: list[np.ndarray], z: np.ndarray) -> Objectives:
        """The objectives in the `free` coordinates, less any penalties. `z` is a start of all the coordinates."""
        objectives = self._objectives(rows, per_response, z[:, self._order[: self._integrated]])
        return self.penalties.subtracted_from(objectives, self.model.spans.size, self.free)

    def _objectives(self, rows: Rows, per_response: list[np.ndarray], lead: np.ndarray) -> Objectives:
        """The log-likelihoods in the `free` coordinates, with any effects integrated out.

        The coefficients that REML integrates out become effects, measured from `lead` (responses, coefficients).
        """
        model, nodes = self.model, self.method.quadrature
        if self.dense_blocks:
            dense = DenseLaplace(rows, self.dense_blocks, model.effects[0].direction)
            return Objectives(dense, per_response, self.work, can_be_traced=False)
        if self._integrated:
            places = np.argsort(self._order) - self._integrated
            rows, offsets = with_coefficients_as_offsets(model, self.method.reml, rows, lead, places)
            per_response = per_response + offsets
        objective: Any = IndependentLoglik(rows)
        if self.system:
            covariances = model.covariances + [Covariance()] * (len(self.system.shapes) - len(model.covariances))
            objective = RegressionLaplace(
                rows, self.system, covariances, self._integrated_directions.shape[1], self._maximizes_wide
            )
        if nodes > 1 and model.wide_blocks:
            objective = WideQuadrature(objective, self.random_system, self.blocks, nodes)
        elif nodes > 1:
            objective = RegressionQuadrature(objective, self.blocks, nodes)
        numbers = self.work * (1 + (model.spans.size if self.system else 1))
        if nodes > 1 and self.method.reml:
            restricted = RestrictedQuadrature(objective, self.adjustment(rows))
            return Objectives(restricted, per_response, numbers, can_be_traced=False)
        if self.method.is_approximate:
            return Objectives(Iterated(None, objective), per_response, numbers, can_be_traced=False)
        if nodes == 1 and (leading := self._leading_system):
            iterated = Iterated(objective, replace(objective, system=leading))
            return Objectives(iterated, per_response, numbers, can_be_traced=False)
        is_small = self.work < policy().most_traced_laplace or not self.system
        can_be_traced = not (model.wide_blocks or rows.is_coded)
        is_simple = (
            self.system is not None
            and len(self.system.plan.batches) <= policy().most_compiled_batches
            and can_be_traced
        )
        return Objectives(objective, per_response, numbers, can_be_traced, is_simple, is_small)

    @cached_property
    def blocks(self) -> EffectBlocks:
        """The independent blocks of effects for the method's quadrature. Raises a ValueError if they are too large."""
        nodes = self.method.quadrature
        widest = int(np.log(MOST_POINTS + 0.5) / np.log(nodes))
        if (blocks := EffectBlocks.of(self.system, len(self.model.effects), widest)) is None:
            raise ValueError(
                f"quadrature={nodes} needs effects that fall into small independent blocks, of at most {widest} for "
                f"the limit of {MOST_POINTS:,} points: one grouping factor or nested ones, with no known covariance "
                "and no smooth. Use fewer nodes, or quadrature=1."
            )
        return blocks

    def _without_effects(
        self, rows: Rows, per_response: list[np.ndarray], z: np.ndarray, budget: np.ndarray, capacity: int, device: Any
    ) -> np.ndarray:
        """Move the start z to the maximum of the model without its effects, where that has a clear one."""
        size = self.model.spans.scalars.stop
        if capacity == 1:
            rows = IndependentLoglik(Objectives(rows, per_response, 0).member(0)).sample.rows
            frame = self.model.frame
            if rows.count < frame.nrows and not is_representative(rows.designs[: len(frame.predictors)]):
                return z
        task = new_task(z[:, :size].T, 0, self.model.edges[:size, None])._replace(budget=np.minimum(budget, 30))
        run = Objectives(IndependentLoglik(rows), per_response, rows.count, not rows.is_coded).runner(capacity, device)
        # A sample's maximum is itself off by many standard errors, so the last steps toward it are spared.
        fit = run.challenge(task, np.full(len(z), np.inf)) if rows.count < self.model.frame.nrows else run(task)
        largest_variance = np.where(task.constrained, (fit.root**2).sum(1), 0).max(0, initial=0)
        is_sure = (fit.outcome == status.INTERIOR) & (largest_variance < 4)
        return np.hstack([np.where(is_sure[:, None], fit.z.T, task.z.T), z[:, size:]])

    def _row_derivatives(
        self, rows: Rows, per_response: list[np.ndarray], z: np.ndarray, wanted: list[Index]
    ) -> Derivatives:
        """The `wanted` derivatives (responses, rows) of the rows' log-densities, with the effects at zero."""
        stacked = StackedRows(rows, per_response, len(z))
        return stacked.derivatives(stacked.predictors(z), wanted)

    def _kinks(self, rows: Rows, per_response: list[np.ndarray]) -> Kinks:
        """Where the objective has kinks. Corners can be rounded only if no value is held."""
        if self.dense_blocks:  # Only a penalty can then have any.
            return Kinks.of(False, None, None, self.penalties.program)
        of_first = Objectives(rows, per_response, 0).member(0)
        kinks = Kinks.of(self.model.response.is_kinked, of_first, self.system, self.penalties.program)
        return kinks if self.restriction.is_empty else kinks._replace(rows=None)

    def _with_variances(
        self, rows: Rows, per_response: list[np.ndarray], z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A copy of z with a start for the variances, and the axes of that start."""
        model = self.model
        if not model.effects:
            return z.copy(), np.zeros((len(z), 0, 0))
        wanted = [(k,) * order for term in model.effects for k in set(term.directions) for order in (1, 2)]
        derivatives = self._row_derivatives(rows, per_response, z, wanted)
        return variance_start(model, z, derivatives, rows.count)

    def _search(
        self, run: Runner, task: Task, rows: Rows, per_response: list[np.ndarray], kinks: Kinks
    ) -> SearchResult:
        """Climb to the maxima, after any head start. With random effects, also search for higher ones and for zeros."""
        model, is_kinked, no = self.model, kinks.anywhere, np.zeros(len(task.budget), bool)
        near = optimized(self.method.optimizer, run, task)
        if not model.effects:
            takes_sample = not self.system and policy().starts_from_sample(rows.count) and self.restriction.is_empty
            if near is None and takes_sample and len(no) == 1:
                near = self._without_effects(rows, per_response, task.z.T, task.budget, 1, None).T
                has_maximum = (near != task.z).any()  # in the sample
                is_plain = not (is_kinked or self._barriers or self._is_penalized or model.frame.batches)
                if is_plain and has_maximum and policy().prefers_cheap_curvature(len(near)):
                    near = (run.head_start(task._replace(z=near)) or task).z
            elif near is None and self.system:
                task, near = self._with_head_start(run, task)
            verdict = judge(run, task, is_kinked, near, self._is_concave)
            # A subsample or an optimizer must not decide the answer.
            if near is not None and (has_failed := verdict.status >= status.UNIDENTIFIED).any():
                verdict = select(has_failed, judge(run, task, is_kinked, None, self._is_concave), verdict)
            return SearchResult(kinks.settle(run, task, verdict), np.zeros((0, len(no)), bool), no, no, no)
        counts = model.level_counts
        variances = SearchedVariances(
            model.triangles,
            counts,
            np.minimum(1, counts / rows.count),
            *model.switches_and_ranges(self._integrated),
            self.work <= CHEAP,
            False,  # The objective is an approximation,
            lambda: False,  # and the levels are not known to be even.
            is_kinked=is_kinked,
            settle_kinks=kinks.settle,
        )
        if near is None and self.method.quadrature == 1 and (not model.switched or self.dense_blocks):
            task, near = self._with_head_start(run, task)
        return Search(run, task, self.restriction.variances(variances), near).finish()

    @property
    def _is_concave(self) -> bool:
        """Whether the objective is that of plain counts or levels, which is concave in the coefficients."""
        model, response = self.model, self.model.response
        if not (response.is_ready_made and response.discrete) or self._is_penalized or self.system:
            return False
        return response.has_predictor_per_level or not (len(model.frame.predictors) > 1 or response.restricts_predictor)

    def _with_head_start(self, run: Runner, task: Task) -> tuple[Task, np.ndarray | None]:
        """The task with the mode at the end of any `_head_start`, and that end. Only a large model gets one."""
        is_worthwhile = self.work > policy().laplace_head_start and not self._is_penalized
        ahead = self._head_start(run, task) if is_worthwhile else None
        return (task._replace(aux=ahead.aux), ahead.z) if ahead else (task, None)

    def _head_start(self, run: Runner, task: Task) -> Task | None:
        """Move the task near its maximum with an approximate Hessian, or return None if there is none.

        Where the rows cost more than the factorization, exact Hessians are cheap enough to take over sooner.
        """
        return run.head_start(task, CLOSE if self.work < 2 * self.model.frame.nrows else NEAR)
