"""Fit one formula to many variants of its table, each as if it were the only one.

Whatever `batches` can share is fitted there. Any other variant gets a model of its own and the single fit, which is
also what defines the answer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from jaxmle.formula.encoding import allowing_single_levels
from jaxmle.inference.meat import RobustOptions, SandwichKind
from jaxmle.inference.record import DataIdentity
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.models.fits.estimates import parameter_map
from jaxmle.models.fits.estimator import RegressionEstimator
from jaxmle.models.separate.batches import batched_jobs
from jaxmle.models.separate.fits import SeparateFits
from jaxmle.models.separate.portions import GatheredFits, Portion, PortionEstimates
from jaxmle.models.separate.variants import Variants
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.placement import placed, within_memory
from jaxmle.policy import policy
from jaxmle.problem.messages import quietly, warn
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.progress import progress
from jaxmle.regression.coordinates.components import Component
from jaxmle.regression.maximum import Method
from jaxmle.regression.solve import solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.regression.windows import solved_in_windows
from jaxmle.results.estimates import Estimates
from jaxmle.results.estimator import Estimator
from jaxmle.results.fits import warn_of_failures
from jaxmle.results.uncertainty import Sandwich
from jaxmle.running.workers import in_threads
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.solver.status import INVALID
from jaxmle.tracing.settings import double_precision


def fit_variants(model: Specification, options: Method, variants: Variants, batch_size: int | None) -> SeparateFits:
    """Fit `model` to each variant of its table. Those that fail keep their status, and a warning counts them."""
    estimator = SeparateEstimator(model, options, labels=variants.labels, variants=variants, batch_size=batch_size)
    with placed(len(variants) * variants.nrows * model.spans.size):
        fits = replace(estimator, robust=RobustOptions() if estimator.is_sampled else None).fit()
    warn_of_failures(fits._solution.status)
    if (refused := fits._estimator.first_refused) is not None:
        warn(
            f"The model cannot be built for the dataset {variants.labels[refused[0] :][:1].tolist()[0]!r}: {refused[1]}"
        )
    return fits


@immutable(eq=False, kw_only=True)
class SeparateEstimator(RegressionEstimator):
    """A regression with the `variants` of its table. `model` is of the whole table, and is not itself fitted."""

    variants: Variants
    batch_size: int | None = None
    robust: RobustOptions | None = None  # the arguments of `robust`, if the errors are a sandwich's
    # The rest is known once the variants have been fitted.
    components: list[Component] = field(default_factory=list)  # every parameter that any variant has
    degrees: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each predictor's t tests
    kept: tuple[Portion, ...] | None = None  # all the portions, unless they would take too much memory
    fullest: int = 0  # the first variant with the most parameters
    first_refused: tuple[int, ValueError] | None = None

    @within_memory
    def fit(self) -> SeparateFits:
        """Fit every variant. If the model can be built for none, the first reason is raised."""
        gathered, kept, refused = GatheredFits(len(self.variants), self.named.catalogue), list[Portion](), None
        room, refusals = policy().kept_bytes, 0
        for readings in self.each(PortionEstimates.of):
            gathered.add(readings)
            if not (portion := readings.portion).is_fitted:
                refused, refusals = refused or (int(portion.members[0]), portion.result), refusals + 1
            room -= _bytes_of(portion)
            kept.append(portion)
            if room < 0:
                kept.clear()
        if refused and refusals == len(self.variants):
            raise refused[1]
        estimator = replace(
            self,
            components=[*gathered.components.values()],
            degrees=gathered.degrees,
            kept=tuple(kept) or None,
            fullest=int(np.nan_to_num(gathered.verdicts["count"]).argmax()),
            first_refused=refused,
        )
        solution = gathered.solution(estimator.parameters.count)
        sandwich = self.robust and Sandwich(SandwichKind.of(self.robust, self.is_sampled))
        return SeparateFits(estimator, solution, gathered.estimates(), _sandwich=sandwich)

    def each(self, function: Callable[[Portion], Any], needs_rows: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """Yield `function(portion)` for portions that cover all the variants. Any not kept are fitted again.

        `needs_rows` takes a batch, and marks the members for which `function` needs a whole fit with its rows.
        """

        def run(job: Callable[[], Iterable[Portion]]) -> tuple[int, list[Any]]:
            with double_precision():
                portions = [part for portion in job() for part in self._split(portion, needs_rows)]
                return sum(len(portion.members) for portion in portions), list(map(function, portions))

        with progress(len(self.variants), " fits") as advance_bar, double_precision():
            jobs, is_parallel = self._jobs(needs_rows)
            with one_blas_thread() if is_parallel else nullcontext():
                for count, results in (in_threads if is_parallel else map)(run, jobs):
                    advance_bar(count)
                    yield from results

    def in_portions(self, fits: Any, function: Callable[[Portion], Any], needs_rows: Any) -> Iterator[Any]:
        return self.each(function, needs_rows)

    def alone(self, member: int) -> Portion:
        """Build the model of one variant and fit it."""
        members, variants = np.array([member]), self.variants
        try:
            with double_precision(), allowing_single_levels():
                model, options = self.model.on_variant(variants, member, self.options)  # type: ignore[attr-defined]
                model, solver, solution = solved_in_windows(model, options, solve_one)
                fit = RegressionEstimator(model, options).at(rows_of(solution, 0), solver)
                if self.robust and fit.converged:
                    fit = fit._robust(self.robust.with_labels(lambda labels: variants.by_row(labels, member)))
        except ValueError as error:
            return Portion(members, error.with_traceback(None))
        return Portion(members, _as_member(fit))

    def member(self, position: int) -> Any:
        """One variant's whole fit. If its model cannot be built, that is an invalid fit of the whole table's."""
        portion = self._whole_fits.get(position) or self.alone(position)
        if portion.is_fitted:
            return portion.result
        with double_precision(), quietly():
            shaped = rows_of(solve_one(solver_of(self.model, self.options.by_rule(1)._replace(max_steps=0))), 0)
            blank = jax.tree.map(lambda leaf: leaf * np.nan if leaf.dtype.kind == "f" else leaf, shaped)
            solution = blank._replace(status=np.array(INVALID), axes=shaped.axes)
            return _as_member(RegressionEstimator(self.model, self.options).at(solution))

    @cached_property
    def parameters(self) -> ParameterMap:
        return parameter_map(self.named, self.options.reml, self.components)

    def criterion_loglik(self, solution: Solution) -> Array:
        return solution.objective

    def result(self, solution: Solution, estimates: Estimates, **fields: Any) -> Any:
        return SeparateFits(self, solution, estimates, **fields)

    def take(self, solution: Solution, estimates: Estimates, which: Any) -> tuple[Self, Solution, Estimates]:
        variants, positions = self.variants.take(which), np.arange(len(self.variants))[which].tolist()
        kept = [self._whole_fits.get(position) for position in positions]
        estimator = replace(
            self,
            variants=variants,
            labels=variants.labels,
            fullest=int(np.argmin(np.asarray(solution.redundant)[which])),
            degrees=rows_of(dict(self.degrees), which),
            kept=tuple(Portion(np.array([k]), portion.result) for k, portion in enumerate(kept) if portion)
            if all(kept)
            else None,
        )
        return estimator, *rows_of((solution, estimates), which)

    def for_pickle(self, solution: Solution) -> tuple[Self, bool]:
        estimator = super().for_pickle(solution)[0]
        return replace(estimator, variants=self.variants.for_pickle(self.model.frame.columns_read)), False

    @property
    def identity(self) -> DataIdentity:
        identity = super().identity
        # The table's own version of a changing column may be aliased, and so hide how two designs differ.
        integrated = identity.fixed_effects and (identity.fixed_effects, *self.named.coefficient_names)
        return identity._replace(arrays={**identity.arrays, **self.variants.marks}, fixed_effects=integrated)

    def why_not_within(self, full: Estimator) -> str | None:
        """The reason that holds for one variant: of those that have the most coefficients, the first."""
        if not isinstance(full, SeparateEstimator):
            return None
        return self.member(full.fullest)._estimator.why_not_within(full.member(full.fullest)._estimator)

    def by_ml(self) -> Any:
        return replace(self, options=self.options._replace(reml=()), kept=None).fit() if self.options.reml else None

    @cached_property
    def _whole_fits(self) -> dict[int, Portion]:
        return {int(portion.members[0]): portion for portion in self.kept or () if not portion.is_batch}

    def _jobs(self, needs_rows: Any) -> tuple[Iterable[Callable[[], Iterable[Portion]]], bool]:
        """Functions that give portions, and whether they are worth a thread each."""
        if self.kept:
            return (lambda portion=portion: [portion] for portion in self.kept), False  # type: ignore[misc]
        if not self.robust and (
            jobs := batched_jobs(self.model, self.options, self.variants, self.batch_size, self.alone)
        ):
            return jobs, len(jobs) > 1
        # A small fit is mostly Python, which threads would only queue for.
        is_long = self.variants.nrows > policy().run_numbers
        return (lambda k=k: [self.alone(k)] for k in range(len(self.variants))), is_long  # type: ignore[misc]

    def _split(self, portion: Portion, needs_rows: Callable[[Any], Any] | None) -> list[Portion]:
        """The portion, with a whole fit in place of each member of a batch that `needs_rows` marks."""
        if not (needs_rows and portion.is_batch):
            return [portion]
        lacks = np.broadcast_to(needs_rows(portion.result), len(portion.members))
        rest = (
            []
            if lacks.all()
            else [Portion(portion.members[~lacks], portion.result[~lacks]) if lacks.any() else portion]
        )
        return [*rest, *map(self.alone, portion.members[lacks].tolist())]


def _as_member(fit: Any) -> Any:
    """A fit as one of many, whose estimates are NaN after a failure."""
    solution = fit._solution if fit.converged else fit._solution._replace(z=fit._solution.z * np.nan)
    return replace(fit, _solution=solution, _is_member=True)


def _bytes_of(portion: Portion) -> int:
    """About the memory that keeping a portion takes. A whole fit holds its rows several times over."""
    if not portion.is_fitted:
        return 1000
    frame, arrays = portion.result.model.frame, jax.tree.leaves(portion.result._solution)
    of_rows = 0 if portion.is_batch else 50_000 + 32 * frame.nrows * (portion.result.model.spans.size + 2)
    return of_rows + 2 * sum(np.size(array) * 8 for array in arrays)
