"""The `Estimator` of a regression, for one response or many, and the calls that fit one.

A result asks its estimator for whatever needs the model or the data: refits, profiles, bootstraps and sandwiches. The
estimator hands the numerical work to a solver from `jaxmle.regression`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from jaxmle.covariances.kinds import Kind
from jaxmle.inference.columns import NOT_READ, TRANSFORMED
from jaxmle.inference.draws import Draws
from jaxmle.inference.ends import Work
from jaxmle.inference.latents import NormalApproximation
from jaxmle.inference.meat import RobustOptions, SandwichKind
from jaxmle.inference.profile import Surface
from jaxmle.inference.record import DataIdentity
from jaxmle.models.comparison.identity import identity_of, reads_all, transforms_differently
from jaxmle.models.comparison.nesting import why_not_nested
from jaxmle.models.fits.cox_fit import CoxFit
from jaxmle.models.fits.estimates import estimates_of, parameter_map
from jaxmle.models.fits.failures import diagnosed, explain
from jaxmle.models.fits.many_fits import RegressionFits
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.models.inference import resampling
from jaxmle.models.inference.degrees import Z
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.inference.sampling import regression_draws
from jaxmle.models.inference.sandwich import design_of, with_sandwich
from jaxmle.models.inference.surfaces import on_surfaces, surface
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.models.separate.portions import Portion
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import quietly
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.problem.pickling import can_pickle
from jaxmle.problem.restraints import Restraints, for_pickle, is_penalty
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.restriction import needs_sigma
from jaxmle.regression.general.streamed import StreamedSolver
from jaxmle.regression.maximum import Method, Responses, observed_response
from jaxmle.regression.solve import Solver, solve_many, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.regression.textbook.objective import regression_objective
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.regression.windows import solved_in_windows
from jaxmle.results.errors import FitError
from jaxmle.results.estimates import Estimates
from jaxmle.results.estimator import NO_DATA, Estimator
from jaxmle.results.fits import warn_of_failures
from jaxmle.results.uncertainty import Sandwich
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.tracing.settings import double_precision

# A solver that goes through more numbers than this is not worth its memory in a result.
_MOST_KEPT_WORK = 1e5


def fit_one(model: Specification, options: Method, starts: Sequence[Any] = (None,)) -> RegressionFit:
    """Fit the model's response from each start and return the best verified maximum, or else raise `FitError`."""

    def highest(solver: Solver) -> Solution:
        solutions = [rows_of(solve_one(solver, start), 0) for start in starts]
        return max(solutions, key=lambda solution: (solution.converged, np.nan_to_num(solution.objective, nan=-np.inf)))

    with double_precision():
        model, solver, best = solved_in_windows(model, options, highest)
        estimator = RegressionEstimator(model, options)
        fit = estimator.at(best, solver)
        if fit.converged:
            return fit._by_design()
        best, wide = diagnosed(fit._errors.fitted())
        fit = estimator.at(best, solver)
        names, diagnosis, advice = explain(model, best, fit._errors.components)
    raise FitError(fit, wide or names, diagnosis, advice)


def fit_responses(
    model: Specification, options: Method, responses: Responses, labels: pd.Index, batch_size: int | None = None
) -> RegressionFits:
    """Fit one model to many responses. Those that fail keep their status, and a warning counts them."""
    with double_precision():
        model, _, solutions = solved_in_windows(
            model, options, lambda solver: solve_many(solver, responses, batch_size)
        )
    warn_of_failures(solutions.status)
    return RegressionEstimator(model, options, responses, labels=labels).at(solutions)._by_design()


@immutable(eq=False)
class RegressionEstimator(Estimator):
    """A regression and the options of its fit. It holds the data, and so can always fit them again."""

    model: Specification
    options: Method
    responses: Responses | None = None  # of many fits
    labels: Any = None
    nodes: int | None = None  # of the quadrature that was used; of many fits, their finest
    has_data: bool = True  # False for bootstrap replicates, whose resampled rows are not kept
    latents: NormalApproximation | None = None  # in a pickle, what `derive` would take from the likelihood

    def at(self, solution: Solution, solver: Solver | None = None) -> Any:
        """The result for a solution, which `solver` may have just found."""
        estimator = replace(self, nodes=None if solution.nodes is None else int(solution.nodes.max(initial=1)))
        # The table of wide coefficients needs the solver's last factorization.
        is_wide = solver and self.model.wide_blocks and solver.method.quadrature == estimator.rule.quadrature
        if solver and (is_wide or (solver.work < _MOST_KEPT_WORK and solver.method == estimator.rule)):
            vars(estimator)["solver"] = solver
        return estimator.result(solution, estimator.estimates(solution))

    def estimates(self, solution: Solution) -> Estimates:
        with np.errstate(all="ignore"):
            return estimates_of(self.named, solution, self.model.frame.nobs)

    @property
    def rule(self) -> Method:
        """The options, with the quadrature that was used in place of the default."""
        return self.options if self.nodes is None else self.options.by_rule(self.nodes)

    @cached_property
    def solver(self) -> Solver:
        return solver_of(self.model, self.rule)

    @cached_property
    def named(self) -> Parameters:
        """The map from the solver's coordinates to the named parameters."""
        return Parameters(self.model)

    @cached_property
    def parameters(self) -> ParameterMap:
        return parameter_map(self.named, self.options.reml)

    @property
    def method(self) -> str:
        if self.options.firth:
            return "Firth's penalized likelihood"
        name = (
            "quasi-likelihood" if self.model.response.is_quasi else f"maximum {'pseudo-' * self.is_sampled}likelihood"
        )
        name = name.replace("maximum", "partial") if self.model.response.has_baseline else name
        return "penalized " * self.is_penalized + ("REML" if self.options.reml else name)

    @property
    def is_penalized(self) -> bool:
        return self.options.firth or is_penalty(self.options.penalty)

    @property
    def has_conditions(self) -> bool:
        return isinstance(self.options.penalty, Restraints)

    @property
    def is_sampled(self) -> bool:
        return self.model.frame.is_sampled

    @property
    def family(self) -> str | None:
        return self.model.response.name

    @property
    def description(self) -> dict[str, str]:
        options = getattr(self.model, "options", {}).items()
        written = {name: f"{name} {text}" for name, text in options if isinstance(text, str) and name != "formula"}
        return {"formula": self.model.frame.formula} | written | super().description

    @property
    def levels(self) -> Mapping[str, Any] | None:
        return getattr(self.model.response, "levels", None) if self.family is None else None

    @property
    def is_least_squares(self) -> bool:
        return self.model.is_relative and not self.model.effects and not needs_sigma(self.model)

    def criterion_loglik(self, solution: Solution) -> Array:
        """The log-likelihood behind AIC and BIC.

        Least squares uses the unrestricted maximum, known in closed form, since REML's depends on the columns' units.
        """
        if not (self.is_least_squares and self.options.reml):
            return solution.loglik
        frame, log_scale = self.model.frame, self.model.log_scale
        log_sigma = solution.at_edges[..., self.model.spans.scalars.start]
        with np.errstate(divide="ignore"):
            log_variance = 2 * log_sigma + np.log1p(-self.model.estimated_rank / frame.nrows)
        return -frame.nrows * (np.log(2 * np.pi) + log_variance + 1) / 2 - (0 if log_scale is None else log_scale.sum())

    def objective(self, solution: Solution, estimates: Estimates) -> Callable[[Any], Array]:
        self._require_data()
        return regression_objective(self.model, self.rule, solution, self.parameters, estimates.values)

    def result(self, solution: Solution, estimates: Estimates, **fields: Any) -> Any:
        one = CoxFit if self.model.response.has_baseline else RegressionFit
        return (RegressionFits if solution.status.ndim else one)(self, solution, estimates, **fields)

    def take(self, solution: Solution, estimates: Estimates, which: Any) -> tuple[Self, Solution, Estimates]:
        estimator, solution = self._of_some(solution, which)
        return estimator, solution, estimator.estimates(solution)

    def in_portions(self, fits: RegressionFits, function: Callable[[Portion], Any], needs_rows: Any) -> Iterator[Any]:
        """Yield `function(portion)` for portions that cover all of `fits`. Here each is one whole fit."""
        return (function(Portion(np.array([k]), fit)) for k, fit in enumerate(fits))

    def uncertainty(self, solution: Solution, estimates: Any, sandwich: Sandwich | None) -> RegressionUncertainty:
        return RegressionUncertainty(sandwich, solution, self.named, self.parameters, lambda: self.solver, self.labels)

    def as_modelled(self, solution: Solution) -> Fitted:
        """One fit with the errors that the model itself implies, from a `solution` that has no sandwich."""
        return self.uncertainty(solution, None, None).fitted(Z)

    @property
    def has_unpicklable_kind(self) -> bool:
        kinds = self.model.kinds.values()
        return not all(can_pickle(kind.correlation if isinstance(kind, Kind) else kind) for kind in kinds)

    def for_pickle(self, solution: Solution) -> tuple[Self, bool]:
        """A copy that can be pickled, and whether it has lost a user's likelihood, covariance function or penalty."""
        options = self.options._replace(penalty=for_pickle(self.options.penalty), optimizer=None)
        is_lost = not self.model.response.is_ready_made or options.penalty is not self.options.penalty
        latents = self.latents
        if latents is None and solution.latents is not None and not solution.status.ndim and solution.converged:
            with suppress(ValueError), double_precision():  # Then the copy's `derive` refuses as this one's does.
                latents = self._conditional(solution)
        return replace(self, options=options, latents=latents), is_lost or self.has_unpicklable_kind

    @property
    def identity(self) -> DataIdentity:
        self._require_data()
        if self.model.response.is_quasi:
            raise ValueError("A quasi family has no likelihood to compare. Test its terms with anova() or contrast().")
        return identity_of(self.model, self._all_responses, self.options.reml)

    def why_not_within(self, full: Estimator) -> str | None:
        if not isinstance(full, RegressionEstimator):
            return None
        if self.family is None and full.family is None and not reads_all(full.model, self.model):
            return NOT_READ
        if self.family is None and full.family is None and transforms_differently(full.model, self.model):
            return TRANSFORMED
        ours, theirs = (estimator._all_responses.offsets for estimator in (self, full))
        gaps = np.atleast_2d((0.0 if ours is None else ours) - (0.0 if theirs is None else theirs))
        return why_not_nested(self.model, full.model, gaps[abs(gaps).max(1) > 1e-12][:10])

    def refit(self, solution: Solution, estimates: Estimates, data: Any, fix: Mapping[str, Any] | None) -> Any:
        return self.model.rebuild(self.result(solution, estimates), data, fix)  # type: ignore[attr-defined]

    def by_ml(self) -> Any:
        self._require_data()
        return self._refitted(self.options._replace(reml=())) if self.options.reml else None

    def by_rule(self, estimates: Estimates, nodes: int) -> Any:
        self._require_data()
        return self._refitted(self.options.by_rule(nodes))

    def usual_bootstrap(self) -> str:
        is_dependent = self.model.effects or self.model.frame.residual or self.options.firth
        can_simulate = self.model.response.is_ready_made and not self.model.response.has_baseline
        return "parametric" if is_dependent and can_simulate else "resample"

    def resampled(self, solution: Solution, count: int, entropy: int, cluster: Any) -> Any:
        self._require_data()
        if self.is_sampled and cluster is None:  # A row is drawn whole, with its weight.
            cluster = np.arange(self.model.frame.nrows)
        return self._of_replicates(*resampling.resampled(self.as_modelled(solution), count, entropy, cluster), False)

    def simulated(self, solution: Solution, estimates: Estimates, count: int, entropy: int) -> Any:
        return self._of_replicates(*resampling.simulated(Fitted(self.solver, solution), count, entropy), True)

    def simulated_by(self, simulate: Callable[..., Any], params: Any, count: int, entropy: int) -> Any:
        self._require_data()
        return self.model._fit_drawn(self.rule, simulate, params, count, entropy)  # type: ignore[attr-defined]

    def surface(self, solution: Solution) -> Surface:
        self._require_data()
        refit = lambda z, axes: self.at(rows_of(solve_one(self.solver, (z[None], axes[None])), 0))
        return surface(self.solver, solution, refit)

    def on_surfaces(self, solution: Solution, which: np.ndarray, work: Work) -> np.ndarray:
        self._require_data()
        solutions = rows_of(solution, which if solution.status.ndim else None)
        return on_surfaces(self.solver, _some(self._all_responses, which), solutions, work)

    def with_sandwich(
        self, solution: Solution, estimates: Estimates, options: RobustOptions
    ) -> tuple[Solution, Estimates, Sandwich]:
        self._require_data()
        robust, sandwich = (self._sandwiches if solution.status.ndim else self._sandwich)(solution, options)
        return robust, self.estimates(robust), sandwich._replace(modelled=solution)

    def draws(
        self, solution: Solution, estimates: Estimates, uncertainty: Any, count: int, rng: np.random.Generator
    ) -> Draws:
        return regression_draws(uncertainty, lambda: self.latents or self._conditional(solution), count, rng)

    def derive_with_latents(
        self, solution: Solution, robust: Estimates | None, function: Callable[[Any], Any], bias_correct: bool
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        layout, settings = self.model.response.latents

        def of_coordinates(parts: list[Array]) -> Any:
            tabled = self.named.tabled(parts[0], solution.axes)
            return function(self.parameters.params_at(tabled, layout.values(parts[-1], settings)))

        return (self.latents or self._conditional(solution)).derive(of_coordinates, bias_correct)

    def _conditional(self, solution: Solution) -> NormalApproximation:
        self._require_data()
        return cast(TracedSolver, self.solver).conditional(solution)

    def _sandwich(self, solution: Solution, options: RobustOptions) -> tuple[Solution, Sandwich]:
        """One fit's solution with a sandwich for its errors, and the record of that sandwich."""
        design = design_of(self.model, solution, options)
        if isinstance(self.solver, StreamedSolver):
            return self.solver.sandwich(solution, design), Sandwich.of(design)
        return with_sandwich(self.as_modelled(solution), design)

    def _sandwiches(self, solution: Solution, options: RobustOptions) -> tuple[Solution, Sandwich]:
        """The same for many fits, one at a time. A fit without a smooth maximum gets NaN."""
        if self.model.wide_blocks:
            raise ValueError("Beside a fixed factor of very many levels, use fits[k].robust().")
        members = {k: self._of_some(solution, k) for k in np.flatnonzero(solution.converged & ~solution.is_on_kink)}
        sandwiches = {k: estimator._sandwich(its_solution, options) for k, (estimator, its_solution) in members.items()}
        # With few clusters a root has few columns, and the number may differ by group.
        width = max((robust.root.shape[1] for robust, _ in sandwiches.values()), default=1)
        roots = np.full((*solution.z.shape, width), np.nan)
        for k, (robust, _) in sandwiches.items():
            roots[k] = np.pad(robust.root, ((0, 0), (0, width - robust.root.shape[1])))
        robust = solution._replace(root=roots, moves=None, cov_spread=None, residual_squares=None)
        kind, records = SandwichKind.of(options, self.is_sampled), {k: found[1] for k, found in sandwiches.items()}
        return robust, Sandwich.of_many(kind, records, len(roots))

    @property
    def _all_responses(self) -> Responses:
        return self.responses or observed_response(self.model)

    def _of_some(self, solution: Solution, which: Any) -> tuple[Self, Solution]:
        """The estimator and solution of some of many fits. A single one gets a model of just its response."""
        solution, responses = rows_of(solution, which), _some(self._all_responses, which)
        if solution.status.ndim:
            return replace(self, responses=responses, labels=self.labels[which]), solution
        values = np.asarray(responses.values) if self.model.response.is_ready_made else None
        model = self.model.with_frame(self.model.frame.with_response(values, responses.offsets))
        nodes = None if solution.nodes is None else int(solution.nodes)
        alone = replace(self, model=model, responses=None, labels=None, nodes=nodes)
        return alone, solution if solution.converged else solution._replace(z=solution.z * np.nan)

    def _of_replicates(self, solutions: Solution, responses: Responses, has_data: bool) -> RegressionFits:
        labels = pd.RangeIndex(len(solutions.z), name="dataset")
        estimator = replace(self, options=self.rule, responses=responses, labels=labels, has_data=has_data)
        return estimator.at(solutions)

    def _refitted(self, options: Method) -> Any:
        if self.responses is None:
            return fit_one(self.model, options)
        return replace(self, options=options).at(self._solved(options))

    def _solved(self, options: Method) -> Solution:
        """Solve for the same data again, with these options."""
        if self.responses is None:
            return fit_one(self.model, options)._modelled
        with double_precision(), quietly():
            responses = self.responses._replace(values=np.asarray(self.responses.values))
            return solve_many(solver_of(self.model, options), responses)

    def _require_data(self) -> None:
        if not self.has_data:
            raise ValueError(NO_DATA)


def _some(responses: Responses, which: Any) -> Responses:
    """Select some of the responses, field by field, since simulated values are no pytree."""
    return Responses(*(None if part is None else part[which] for part in responses))
