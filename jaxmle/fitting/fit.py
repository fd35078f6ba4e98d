"""Fit one dataset, of any size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from jaxmle.fitting.call import Call, met_singular_slope, naming_the_operation
from jaxmle.fitting.estimator import LikelihoodEstimator
from jaxmle.inference.record import DataIdentity, Record
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array, Numeric, is_traced
from jaxmle.objective.likelihood import Repeat
from jaxmle.placement import placed, within_memory
from jaxmle.problem.constraints import has_predictors
from jaxmle.problem.history import recorded
from jaxmle.problem.holding import still_integrated, with_held
from jaxmle.problem.options import require_flag
from jaxmle.problem.restraints import Restraints, is_penalty, with_conditions
from jaxmle.problem.weights import (
    NO_SAMPLED_GROUPS,
    NO_SAMPLED_STREAM,
    either_weights,
    naming_the_weights,
    read_sampling_weights,
    with_unit_mean,
)
from jaxmle.results.errors import fit_error
from jaxmle.results.estimates import estimate, report
from jaxmle.results.fit import Fit
from jaxmle.running.checked import Rule, by_nodes, checked, is_clearly_accurate, marginal_slope, may_be_checked
from jaxmle.running.peers import together
from jaxmle.running.problem import Problem, pose, require_nodes, require_steps, seeks_structure
from jaxmle.running.scattered import as_a_batch, best_start, in_turn, is_worth_a_batch
from jaxmle.running.schedule import schedule_arrays, schedule_stream
from jaxmle.running.solve import best_of, solve
from jaxmle.running.streams import Stream
from jaxmle.running.whole import WholeEngine
from jaxmle.solver.first_order import read_optimizer
from jaxmle.solver.scattering import RandomStarts, with_seed
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INVALID
from jaxmle.tracing.rows import unsplittable
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.singular import without_singular_slopes


@recorded("data")
def fit(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any = None,
    *,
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
    local: bool = False,
) -> Fit:
    """Maximize `loglik(params, data).sum()` in float64, and verify the maximum.

    Args:
        loglik: A pure JAX function that returns a scalar, one value per row, or an array shaped like the data.
        init: A pytree of starting values, usually a dict. Each may be wrapped in `positive`, `bounded`, `simplex`,
            `ordered`, `covariance`, `correlation`, `fixed` or `latent`, or be a `predictor`.
        data: An array, a pytree of arrays, a pandas, polars or Arrow table, or a `stream`.
        reml: The names in `init` of the fixed effects to integrate out under a flat prior.
        quadrature: Gauss-Hermite nodes for each latent, where they fall into small independent blocks. 1 is Laplace's
            method. By default that is checked, and gives way to quadrature if an estimate depends on it.
        freq_weights: How often each row counts: an array or the name of a column.
        sampling_weights: For how many of a surveyed population each row stands. The errors are then the design's.
        fix: Values at which to hold some parameters, by their names in tables.
        penalty: A scalar function of the parameters, subtracted once.
        equal: A smooth function of the parameters whose values must all be zero. The start need not satisfy it.
        nonnegative: The same, for values that must not be below zero.
        starts: Further starting values, each shaped like `init`; or how many to draw around it. The best verified
            maximum wins.
        seed: An integer or a JAX key, from which any random starts are drawn.
        optimizer: An optax optimizer to run first. Newton's method finishes from its best point.
        max_steps: The most steps that the optimizer, and then Newton's method, may take.
        local: Under `jax.distributed`, fit this process's data alone and wait for no other process.

    Returns:
        A `Fit`, with the estimates, their errors and the methods for inference.

    Raises:
        FitError: No maximum was verified. The message names the parameters at fault.
        ValueError: The data or the start cannot be used.
    """
    penalty, starts = with_conditions(penalty, equal, nonnegative), with_seed(starts, seed)
    options: dict[str, Any] = dict(quadrature=quadrature, penalty=penalty, optimizer=optimizer, max_steps=max_steps)
    if has_predictors(init):
        from jaxmle.models.handwritten import fit_predictors  # A fit without formulas should not wait for pandas.

        given = {"freq_weights": freq_weights, "sampling_weights": sampling_weights}
        return fit_predictors(loglik, init, data, starts, weights=given, reml=reml, fix=fix, **options)
    freq_weights, is_sampled = either_weights(freq_weights, sampling_weights)
    call = Call(
        fit_call,
        loglik,
        with_held(init, fix),
        weights=freq_weights if isinstance(freq_weights, str) else freq_weights is not None,
        stream=data if isinstance(data, Stream) else None,
        reml=still_integrated(reml, fix),
        starts=list(starts) if isinstance(starts, Iterator) else starts,
        is_sampled=is_sampled,
        local=require_flag("local", local),
        **options,
    )
    return fit_call(call, loglik, data, freq_weights)


@within_memory
def fit_call(
    call: Call,
    loglik: Callable[[Any, Any], Array],
    data: Any,
    freq_weights: Any,
    levels: Any = None,
    is_guarded: bool = False,
) -> Fit:
    """Make the fit that `call` describes.

    `loglik` may be the call's own on its data in another form, which has lost the `levels` of its categoricals.
    `is_guarded` says that its singular slopes have been removed already.
    """
    init, reml, quadrature, penalty = call.init, call.reml, call.quadrature, call.penalty
    optimizer, starts, is_sampled = call.optimizer, call.starts, call.is_sampled
    if is_sampled:
        if isinstance(data, Stream):
            raise ValueError(NO_SAMPLED_STREAM)
        freq_weights = with_unit_mean(read_sampling_weights(freq_weights, data))

    def posed(data: Any, is_batch: bool = False) -> Problem:
        with naming_the_weights(is_sampled):
            problem = pose(loglik, init, data, reml, require_nodes(quadrature), freq_weights, penalty, starts, is_batch)
        if is_sampled and problem.traced.repeats is Repeat.ROW_IN_GROUP:
            raise ValueError(NO_SAMPLED_GROUPS)
        if is_traced(problem.starts, problem.data.arrays, problem.traced.captured, problem.weights):
            raise TypeError(
                "fit cannot run under jit, vmap or grad. Use jaxmle.maximize there, or fit_many for many datasets."
            )
        return problem

    with double_precision(), together(call.local) as peers, ExitStack() as stack:
        max_steps = require_steps(call.max_steps)
        if isinstance(data, Stream):
            schedule = schedule_stream(data, lambda batch: posed(batch, True), freq_weights, peers, stack)
        else:
            stack.enter_context(placed((whole := posed(data)).step_numbers))
            schedule = schedule_arrays(whole, peers, optimizer is not None)
        problem, engine, nobs = schedule.problem, schedule.engine, schedule.nobs
        if nobs == 0:
            raise ValueError("The data are empty: all freq_weights are zero.")
        layout, edges = problem.layout, problem.layout.edges(problem.settings)
        maximize = partial(
            solve,
            starts=problem.starts,
            edges=edges,
            optimizer=read_optimizer(optimizer, layout),
            conditions=problem.conditions,
        )
        with naming_the_operation(terms := problem.traced.terms):
            solution = maximize(engine, problem.model, max_steps=max_steps)
        if not is_guarded and met_singular_slope(terms, solution.status, solution.cause, solution.objective):
            return fit_call(call, without_singular_slopes(loglik), data, freq_weights, levels, True)
        if solution.status == INVALID:
            if (message := schedule.explain_invalid()) is None:
                peers.roll_call()
            raise ValueError(
                message or "The log-likelihood's Hessian is not finite at the start. Choose another start in init."
            )
        counts = None
        if isinstance(starts, RandomStarts):
            from_starts = partial(maximize, engine, problem.model, max_steps=max_steps)
            is_small = isinstance(engine, WholeEngine) and optimizer is None and is_worth_a_batch(problem)
            climbs = partial(as_a_batch, problem, max_steps) if is_small else partial(in_turn, from_starts)
            best, counts = best_start(starts, solution, problem.starts[0], edges, nobs, climbs)
            solution, maximize = best_of([solution, from_starts(starts=[best])]), partial(maximize, starts=[best])
        if not schedule.agrees_unsplit(solution):
            return fit_call(call, unsplittable(loglik), data, freq_weights, levels, is_guarded)
        solution = by_nodes(solution, problem.quadrature) if problem.model.latents else solution
        if quadrature is None and peers.count == 1 and not isinstance(data, Stream):
            whole, solution = checked_alone(whole, solution, partial(maximize, max_steps=max_steps), nobs)
        if peers.count > 1:
            record = Record.without_source(DataIdentity({}), "This needs the data, which are spread over processes.")
        elif isinstance(data, Stream):
            record = Source.of_stream(schedule, solution, max_steps, call).record
        else:
            record = Source.of_arrays(whole, solution, nobs, max_steps, call).record
        levels = problem.data.named_levels if levels is None else levels
        estimator = LikelihoodEstimator(
            layout, is_penalty(penalty), record, levels, None, isinstance(penalty, Restraints), is_sampled=is_sampled
        )
        result = estimator.result(*report(layout, problem.settings, solution._replace(starts=counts), nobs))
        if not result.converged:
            names, direction = layout.labels(solution.blamed), layout.shaped(solution.direction)
            raise fit_error(result, solution.status, solution.cause, names, solution.steps, direction)
        return result._by_design()


def checked_alone(
    problem: Problem, laplace: Solution, maximize: Callable[..., Solution], nobs: Numeric
) -> tuple[Problem, Solution]:
    """The problem and its solution, by quadrature if the estimates depend on Laplace's approximation."""
    if not problem.model.latents:
        return problem, laplace
    layout, by_rule, posed = problem.layout, cache(problem.by_rule), (problem.model, problem.arguments())
    if not may_be_checked(*posed, seeks_structure(layout, 1)) or is_clearly_accurate(*posed, laplace):
        return problem, laplace

    def rule_with(nodes: int) -> Rule:
        model, arguments = by_rule(nodes).model, by_rule(nodes).arguments()
        return Rule(model, arguments, WholeEngine(model, arguments), lambda z, _: marginal_slope(model, z, arguments))

    def solve_by(rule: Rule, _: np.ndarray) -> Solution:
        """Climb from the usual start. Laplace's maximum may be a false one, near which each rule has one too."""
        return maximize(rule.engine, rule.model)

    solution = checked(laplace, rule_with, solve_by, lambda fit: estimate(layout, problem.settings, fit, nobs))
    return problem if solution.nodes == 1 else by_rule(np.asarray(solution.nodes).item()), solution
