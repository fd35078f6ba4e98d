"""Sandwich covariances, from the scores of independent units: rows, clusters of rows, or blocks of latents.

With V the model's own covariance and s the score of a unit, the sandwich is V (Σ s s') V (White, 1982; for clusters,
Liang and Zeger, 1986). Scores are taken along the columns of a root of V, where units of measurement and collinearity
are gone. This file finds the scores of a hand-written fit, and `meat.py` has the variants of their sum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.inference.clusters import by_row, clusters_of, labels_of, slope
from jaxmle.inference.leverage import (
    MOST_LEVERAGE,
    ClusterLeverage,
    explained_by_scores,
    information_by_differences,
    shares_along,
)
from jaxmle.inference.meat import POWERS, LabelledRows, RobustOptions, SamplingDesign, SandwichKind, read_design
from jaxmle.inference.source import Source
from jaxmle.inference.units import UnitSample
from jaxmle.numerics.arrays import Array
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.rows import summed
from jaxmle.objective.terms import SumPart, map_within
from jaxmle.policy import policy
from jaxmle.running.problem import Problem
from jaxmle.running.whole import WholeEngine
from jaxmle.tracing.rows import InteractionError
from jaxmle.tracing.substitutes import apply


def require_row_values(traced: Traced) -> None:
    if traced.is_total:
        raise ValueError("robust needs a log-likelihood that returns one value per row, but it returns a total.")


def sandwich_root(
    source: Source, options: RobustOptions, is_sampled: bool
) -> tuple[np.ndarray, SamplingDesign, ClusterLeverage | None]:
    """A square root of a hand-written fit's covariance, the design that it is for, and any clusters' leverage.

    The root has a row for each coordinate but those of latents. `is_sampled` says that the weights are of sampling.
    """
    problem, solution = source.problem, source.solution
    if problem.model.latents:
        return _with_latents(source, options, is_sampled)
    require_row_values(problem.traced)
    assert solution.fixed_effects_covariance is not None
    outer, root = problem.layout.outer, np.zeros((len(solution.z),) * 2)
    root[:outer, :outer], root[outer:, outer:] = solution.root, np.linalg.cholesky(solution.fixed_effects_covariance)
    axis, program = row_axis(source), problem.traced.terms.program
    if source.stream:
        design = SamplingDesign.of_stream(options, int(source.nobs))
    else:
        rows = _labelled_rows(problem, options, program.slots[program.outputs[0]].shape[axis], is_sampled)
        design = read_design(options, rows, partial(clusters_of, problem, solution.z, axis=axis))
    design = design.corrected(source.nobs, problem.layout.degrees_of_freedom)
    if not (design.needs_units or design.power):
        return root @ design.of_products(source.engine.rows(meat(axis, is_sampled), solution.z, root)).T, design, None
    engine, codes = WholeEngine(problem.model, problem.arguments()), _units(design)[0]
    found = _cluster_by_cluster(problem, z := solution.z, design)
    scores = engine.rows(_on_axis(_totals, axis), z, root, *_units(design)).T if found is None else found[1].T @ root

    def shares(way: SamplingDesign) -> np.ndarray:
        of_way = _cluster_by_cluster(problem, z, way) if design.ways else found
        information, plain = of_way or engine.rows(_on_axis(_information, axis), z, np.eye(len(root)), *_units(way))
        return shares_along(root, _without_noise(np.nan_to_num(information.T), plain.T))

    leverage = ClusterLeverage.of(design, root, scores, shares, np.bincount(codes, problem.weights, design.count))
    return root @ design.meat(leverage.ways[0].adjusted(scores) if leverage else scores).T, design, leverage


def _units(design: SamplingDesign) -> tuple[np.ndarray, np.ndarray]:
    """The unit of each of the log-likelihood's values, and a zero for each unit."""
    return np.arange(design.count) if design.codes is None else design.codes, np.zeros(design.count)


def _labelled_rows(problem: Problem, options: RobustOptions, values: int, is_sampled: bool) -> LabelledRows:
    """The rows that the labels are of: those of the data, or the `values` that the log-likelihood returns."""
    table, weights = problem.data.table, problem.weights
    count = len(labels_of(options.clusters[0], table)) if options.clusters else values
    weights = np.asarray(weights, float) if weights is not None and len(weights) == count else None
    return LabelledRows(table, problem.data.index, np.ones(count, bool), weights, is_sampled)


def _with_latents(
    source: Source, options: RobustOptions, is_sampled: bool
) -> tuple[np.ndarray, SamplingDesign, ClusterLeverage | None]:
    """`sandwich_root` for a fit with latents. Unless clusters are given, each repeat of each unit is one."""
    problem, samples = source.problem, []
    if POWERS[options.kind] or options.lags is not None:
        what = options.kind if options.lags is None else "lags"
        raise ValueError(f"{what} needs each row's part of the likelihood, which latents tie together. Use HC0 or HC1.")
    if options.strata is not None and not options.clusters:
        raise ValueError("With latents, strata need cluster= too: a label for each row's block of latents.")

    def units_of(cluster: Any) -> Any:
        samples.append(UnitSample.of(problem, cluster, "robust needs"))
        return samples[0].clusters

    if options.clusters:
        design = read_design(options, _labelled_rows(problem, options, 0, is_sampled), units_of)
    else:
        units_of(None)
        count, repeats = len(samples[0].members), None if is_sampled else samples[0].weights
        total = count if repeats is None else float(repeats.sum())
        design = SamplingDesign(SandwichKind.of(options, is_sampled), None, count, total, total - 1.0)
        design = replace(design, factor=total / (total - 1), repeats=repeats)
    if not problem.model.outer:
        raise ValueError("robust needs a parameter that is neither latent nor fixed.")
    design, sample = design.corrected(source.nobs, problem.layout.outer), samples[0]
    z, root = source.solution.z, source.solution.root

    def totals(way: SamplingDesign, step: np.ndarray) -> np.ndarray:
        scores = sample.scores(z + np.pad(step, (0, len(z) - len(step))), np.eye(len(root))).T
        scores = scores if sample.weights is None else scores * sample.weights
        return (scores if way.codes is None else summed(way.codes, scores, way.count)).T

    shares = lambda way: shares_along(root, information_by_differences(partial(totals, way), root))
    leverage = ClusterLeverage.of(design, root, scores := totals(design, np.zeros(0)) @ root, shares)
    return root @ design.meat(scores).T, design, leverage


def _cluster_by_cluster(problem: Problem, z: np.ndarray, design: SamplingDesign) -> tuple[Array, Array] | None:
    """What `_information` gives, from the Hessian of each cluster's rows; or None unless those are many and separate.

    This costs as much as one Hessian, where following each row's slopes costs one for each parameter.
    """
    codes, traced, count = design.codes, problem.traced, design.count
    if codes is None or len(codes) != traced.rows or count * len(z) ** 2 > MOST_LEVERAGE:
        return None
    if len(codes) * len(z) < policy().run_numbers * max(1, count / 32) or design.ways:
        return None
    length = max(2, min(policy().run_rows(len(z)), len(codes) // count // 3))
    arrays = [np.asarray(problem.data.arrays[k]) for k in traced.row_arrays]
    weights = np.ones(len(codes)) if problem.weights is None else np.asarray(problem.weights, float)
    try:
        problem = problem.on_rows([array[:length] for array in arrays], None)
    except InteractionError:
        return None
    information, scores = np.zeros((count, len(z), len(z))), np.zeros((count, len(z)))
    order = np.flatnonzero(weights)
    order = order[np.argsort(codes[order].astype(np.min_scalar_type(count)), kind="stable")]
    for cluster, rows in enumerate(np.split(order, np.cumsum(np.bincount(codes[order]))[:-1])):
        for first in range(0, len(rows), length):  # The last run is filled with rows of no weight.
            run = rows[np.minimum(places := first + np.arange(length), len(rows) - 1)]
            part = problem.on_rows([array[run] for array in arrays], weights[run] * (places < len(rows)))
            _, gradient, hessian = WholeEngine(part.model, part.arguments()).rows(SumPart.derivatives, z)
            information[cluster] -= hessian
            scores[cluster] += gradient
    return information.T, scores.T


def _without_noise(information: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The units' observed `information`, less the entries that are a multiple of a score and so have a mean of zero.

    Such is the entry between a normal mean and its sigma. Without it, a regression has the leverage of least squares.
    """
    is_noise = explained_by_scores(information, scores) > 1 - 1e-9
    return np.where(is_noise | is_noise.T, 0.0, information)


def row_axis(source: Source) -> int:
    """The first or else the last axis of the log-likelihood's value. Lags may have shortened it."""
    program, rows = source.problem.traced.terms.program, source.problem.traced.rows
    shape = program.slots[program.outputs[0]].shape
    axis = -1 if shape[0] != rows == shape[-1] else 0
    if shape[axis] == 1 and not source.nobs > 1 == rows:
        raise ValueError("This needs a log-likelihood with a value for each of several rows, but it returns one.")
    return axis


def _scores(axis: int, part: SumPart, z: Array, direction: Array) -> Array:
    """The slope of each row along a direction, before any weights."""
    rows = lambda z: by_row(part.terms.program.run([*part.terms.pieces(z), *part.inputs], apply)[0], axis)
    return slope(part.terms, rows, z, direction)


def meat(axis: int, is_sampled: bool = False) -> Callable[..., Array]:
    """A function of a part, the coordinates and a root: the cross-product of the rows' scores along its columns."""
    return _on_axis(_meat, axis, is_sampled)


def _meat(axis: int, is_sampled: bool, part: SumPart, z: Array, root: Array) -> Array:
    """A frequency repeats a row's score, and a sampling weight multiplies it."""
    scores = map_within(partial(_scores, axis, part, z), root.T, part.terms.largest)
    return (scores if part.weights is None else scores * part.weights ** (1 + is_sampled)) @ scores.T


def _totals(axis: int, part: SumPart, z: Array, root: Array, codes: Array, zeros: Array) -> Array:
    """Each cluster's score along each column of `root`, in shape (columns, clusters). `zeros` sets their number."""
    weights = 1.0 if part.weights is None else part.weights
    along = lambda direction: jnp.asarray(zeros).at[codes].add(weights * _scores(axis, part, z, direction))
    return map_within(along, root.T, part.terms.largest)


def _information(axis: int, part: SumPart, z: Array, identity: Array, codes: Array, zeros: Array) -> Any:
    """Each cluster's information and score in the coordinates, with the clusters along the last axis."""
    totals = lambda z: _totals(axis, part, z, identity, codes, zeros)
    along = lambda direction: -slope(part.terms, totals, z, direction)
    return map_within(along, identity, part.terms.largest * len(identity)), totals(z)


_on_axis = cache(partial)  # Programs are cached by the identity of their function.
