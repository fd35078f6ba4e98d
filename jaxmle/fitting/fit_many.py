"""Fit many datasets in one call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.fitting.call import Call, met_singular_slope, naming_the_operation
from jaxmle.fitting.estimator import LikelihoodEstimator
from jaxmle.fitting.fit import fit_call
from jaxmle.inference.members import Members
from jaxmle.inference.source import Source, require_same_value
from jaxmle.numerics.arrays import Array
from jaxmle.objective.likelihood import Repeat, stand_in_params, trace_penalty, trial_call
from jaxmle.placement import within_memory
from jaxmle.problem.constraints import has_predictors
from jaxmle.problem.data import Data
from jaxmle.problem.datasets import read_axes, read_datasets
from jaxmle.problem.history import recorded
from jaxmle.problem.holding import still_integrated, with_held
from jaxmle.problem.parameters import read_init
from jaxmle.problem.restraints import Restraints, is_penalty, with_conditions
from jaxmle.problem.weights import (
    NO_SAMPLED_GROUPS,
    either_weights,
    naming_the_weights,
    read_sampling_weights,
    read_weights,
    with_unit_mean,
)
from jaxmle.results.estimates import report
from jaxmle.results.fits import Fits, warn_of_failures
from jaxmle.results.uneven import resized, widest
from jaxmle.running.blocks import in_blocks
from jaxmle.running.cohorts import form_cohorts
from jaxmle.running.many import BlockFitter, shaped_weights
from jaxmle.running.problem import require_function, require_small_enough, require_steps
from jaxmle.running.starts import is_computed, require_one_start_each, starts_of
from jaxmle.solver.first_order import read_optimizer
from jaxmle.solver.scattering import with_seed
from jaxmle.tracing.rows import InteractionError, unsplittable
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.singular import without_singular_slopes


@recorded("data")
def fit_many(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any,
    *,
    by: Any = None,
    in_axes: Any = 0,
    batch_size: int | None = None,
    reml: str | Iterable[str] | None = None,
    quadrature: int | None = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    fix: Mapping[str, Any] | None = None,
    penalty: Callable[[Any], Array] | None = None,
    equal: Callable[[Any], Any] | None = None,
    nonnegative: Callable[[Any], Any] | None = None,
    starts: Iterable[Any] | int | None = None,
    seed: Any = 0,
    optimizer: Any = None,
    max_steps: int = 1000,
) -> Fits:
    """Give each of many datasets the answer and the verdict that `fit` gives it alone.

    A dataset without a verified maximum gets its status and NaN estimates, and one warning counts such datasets.

    Args:
        loglik: The log-likelihood of one dataset.
        init: As in `fit`, or a JAX function that computes it from one dataset. With `by`, the groups' numbers of
            latents may differ: the result's arrays are then padded with NaN, and each group's own fit has no padding.
        data: Datasets stacked along axis 0, or long data with `by`.
        by: A column's name, a list of them, or one label per row. Each label's rows are a dataset.
        in_axes: As in `jax.vmap`: `None` marks the arrays that all datasets share.
        batch_size: The most datasets in one block of work. It changes memory and speed, not results.
        reml, quadrature, fix, penalty, equal, nonnegative, seed, optimizer, max_steps: These are as in `fit`, and apply
            to every dataset.
        freq_weights: One weight per row of long data; for stacked data, of each dataset or common to all.
        sampling_weights: The same for a survey's weights, as in `fit`.
        starts: As in `fit`. A value may have a further first axis, with an entry for each dataset.

    Returns:
        A `Fits`, whose values have a first axis of datasets.
    """
    penalty, starts = with_conditions(penalty, equal, nonnegative), with_seed(starts, seed)
    options: dict[str, Any] = dict(quadrature=quadrature, penalty=penalty, optimizer=optimizer, max_steps=max_steps)
    if has_predictors(init):
        from jaxmle.models.handwritten import fit_groups  # A fit without formulas should not wait for pandas.

        weighted = {"freq_weights": freq_weights, "sampling_weights": sampling_weights}
        return fit_groups(loglik, init, data, by, starts, batch_size, weights=weighted, reml=reml, fix=fix, **options)
    freq_weights, is_sampled = either_weights(freq_weights, sampling_weights)
    if fix is not None:
        given, reml = init, still_integrated(reml, fix)
        init = (lambda dataset: with_held(given(dataset), fix)) if is_computed(given) else with_held(given, fix)
    with double_precision(), naming_the_weights(is_sampled):
        require_function(loglik)

        def params_for(dataset: Any) -> Any:
            try:
                start = init(dataset) if is_computed(init) else init
            except TypeError:  # It may count a group's latents from its values.
                if by is None:
                    raise
                with jax.core.eval_context(), np.errstate(all="ignore"):
                    start = init(dataset)
            return stand_in_params(read_init(start, reml, np.float64)[0])

        datasets = read_datasets(data, by, in_axes, trial_call(loglik, params_for))
        cohorts = form_cohorts(loglik, init, reml, datasets, freq_weights is not None, penalty)
        padded = widest([cohort.start.layout for cohort in cohorts])
        layout, count = padded or cohorts[0].start.layout, sum(len(cohort.members) for cohort in cohorts)
        require_small_enough(layout, "fit_many")
        weights = None
        if freq_weights is not None:
            axis = read_axes(in_axes, data)(freq_weights) if isinstance(freq_weights, str) else 0
            read = (read_sampling_weights if is_sampled else read_weights)(freq_weights, data)
            weights = shaped_weights(np.moveaxis(np.atleast_1d(read), axis or 0, 0), datasets, cohorts[0])
            weights = with_unit_mean(weights, datasets.groups) if is_sampled else weights
            if is_sampled and cohorts[0].traced.repeats is Repeat.ROW_IN_GROUP:
                raise ValueError(NO_SAMPLED_GROUPS)
        further = list(starts) if isinstance(starts, Iterator) else starts
        require_one_start_each(further, layout, count)
        fitter = BlockFitter(
            datasets,
            weights,
            trace_penalty(penalty, layout),
            further,
            read_optimizer(optimizer, layout),
            require_steps(max_steps),
            quadrature,
            report,
        )

        @within_memory
        def fit_all(function: Callable[[Any, Any], Array], cohorts: Any = None) -> tuple[Any, Any]:
            cohorts = cohorts or form_cohorts(function, init, reml, datasets, freq_weights is not None, penalty)
            work = (lambda cohort, block: resized(layout, *fitter.fit(cohort, block))) if padded else None
            try:
                return cohorts, in_blocks((job for one in cohorts for job in fitter.jobs(one, batch_size, work)), count)
            except InteractionError:  # Tiles failed their check, so each size gets its own program.
                return fit_all(unsplittable(function))

        with naming_the_operation(terms := cohorts[0].traced.terms):
            cohorts, (solution, estimates) = fit_all(loglik, cohorts)
        if met_singular_slope(terms, solution.status, solution.cause, solution.objective):
            cohorts, (solution, estimates) = fit_all(without_singular_slopes(loglik))
    warn_of_failures(solution.status)
    layouts = np.empty(count, object) if padded else None
    for cohort in cohorts if padded else ():
        layouts[cohort.members] = cohort.start.layout  # type: ignore[index]

    def refit(member: int, dataset: Data, its_weights: Array) -> Source:
        """One dataset's problem. The functions are traced anew, so they must prove that they give the same answer."""
        start = init(dataset.build(jax.tree.map(jnp.asarray, dataset.arrays))) if is_computed(init) else init
        its_starts = starts_of(further, layout, member)
        weights = freq_weights if isinstance(freq_weights, str) else freq_weights is not None
        call = Call(
            fit_call,
            loglik,
            start,
            weights,
            None,
            reml,
            starts=its_starts,
            is_sampled=is_sampled,
            local=True,
            **options,
        )
        alone = call.on_arrays(loglik, dataset, its_weights)
        require_same_value(alone.loglik, solution.loglik[member])
        return alone._estimator.source

    record = Members(fitter, cohorts, refit, solution.nodes).record(count)
    labels = datasets.groups and datasets.groups.labels
    estimator = LikelihoodEstimator(
        layout,
        is_penalty(penalty),
        record,
        datasets.data.named_levels,
        labels,
        isinstance(penalty, Restraints),
        is_sampled=is_sampled,
    )
    return replace(estimator, layouts=layouts).result(solution, estimates)._by_design()
