"""The bootstrap of a regression: its fits to rows or clusters drawn with replacement, or to simulated responses."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxmle.batched.general import GeneralBatch
from jaxmle.batched.linear import LinearBatch
from jaxmle.batched.members import BatchMembers, MemberDesign
from jaxmle.batched.solving import engine_of, solve_members
from jaxmle.formula.levels import factorize
from jaxmle.formula.predictor import Variables
from jaxmle.inference.bootstrap import Lazy, Resampling, Simulations
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.inference.sandwich import independent_clusters
from jaxmle.models.predictions.simulation import simulate
from jaxmle.placement import within_memory
from jaxmle.policy import policy
from jaxmle.problem.options import generator
from jaxmle.progress import progress
from jaxmle.regression.maximum import Method, Responses, observed_response
from jaxmle.regression.solve import Solver, solve_many, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.groups import nests
from jaxmle.running.blocks import block_capacity, in_blocks
from jaxmle.solver.solution import Solution, rows_of, stacked
from jaxmle.solver.status import INVALID
from jaxmle.tracing.settings import double_precision

# The weight of a cluster that was not drawn. It moves the other estimates by about this share of their errors.
_SLIGHT = 1e-4


def resampled(fitted: Fitted, count: int, entropy: int, cluster: Any) -> tuple[Solution, Responses]:
    """The solutions for `count` draws of the rows or clusters, and the original response once for each.

    The replicates keep no rows, and so predict the original ones. `entropy` seeds the draws.
    """
    solver: Solver = fitted.solver
    model, frame, options = solver.model, solver.model.frame, solver.method
    codes, weights = independent_clusters(model, cluster), frame.columns.get("freq_weights")
    if options.firth:
        raise ValueError("Firth's penalty belongs to the rows that were fitted. Use method='parametric'.")
    draws = Resampling(entropy, frame.nrows, weights, codes)
    responses = Responses(np.broadcast_to(y := observed_response(model).values, (count, y.shape[1])))
    has_latents, engine = bool(model.response.latents[0].entries), engine_of(model, options)
    is_copied = not has_latents and (model.is_linear or bool(model.blocks))
    if has_latents and options.reml:
        raise ValueError("REML ties the blocks of latents together, so they cannot be drawn. Fit without reml.")
    if codes is not None and (factor := _factor_within(model, codes)):
        return _with_every_cluster(solver, draws, count, factor), responses
    # The user's latents cannot be copied, so their units are weighted. The rows of a drawn cluster keep their weights.
    if has_latents or (is_copied and codes is not None):
        draws = replace(draws, weights=None)
    elif is_copied and weights is not None:
        columns = {name: values for name, values in frame.columns.items() if name != "freq_weights"}
        model, engine = model.with_frame(replace(frame, columns=columns)), None

    def by_single_fits(replicates: np.ndarray) -> Solution:
        if is_copied:
            return _solve_each((_drawn(model, draws.counts(k)) for k in replicates), len(replicates), fitted)
        counts = Lazy(lambda k: draws.counts(replicates[k]) * 1.0)
        return solve_many(solver, Responses(responses.values[: len(replicates)], None, counts))

    is_dense = all(isinstance(predictor.fixed.columns, np.ndarray) for predictor in frame.predictors.values())
    if not isinstance(engine, LinearBatch | GeneralBatch) or not (
        engine.has_independent_levels and is_dense and policy().traces(count)
    ):
        return by_single_fits(np.arange(count)), responses
    return _in_batches(engine, draws, count, fitted.maximum, by_single_fits), responses


def _factor_within(model: Specification, clusters: np.ndarray) -> str | None:
    """The name of a fixed factor or interaction whose every level lies within one cluster, as in a panel."""
    frame = model.frame
    for predictor in frame.predictors.values():
        for term in predictor.syntax.terms:
            if not (factors := [v for v in term if v in predictor.fixed.encoding.levels]):
                continue
            columns = {name: frame.covariates[name].column for v in factors for name in v.columns}
            values = Variables(columns, np.ones(frame.nrows, bool), False)
            cells = np.unique([factorize(values.labels(v))[0] for v in factors], axis=1, return_inverse=True)[1]
            if nests(cells.ravel(), clusters) is not None:
                return ":".join(v.columns[0] if len(v.columns) == 1 else v.name for v in factors)
    return None


def _with_every_cluster(solver: Solver, draws: Resampling, count: int, factor: str) -> Solution:
    """Fit replicates in which the clusters that were not drawn keep a slight weight.

    That weight determines their levels of the fixed `factor`, and moves no other estimate perceptibly.
    """
    model, frame = solver.model, solver.model.frame
    if model.effects or model.response.latents[0].entries or (model.is_linear and not model.is_relative):
        raise ValueError(
            f"Each level of {factor!r} lies within one cluster, so a draw of clusters leaves some levels without rows. "
            "Beside random terms or a model of the residuals, use method='parametric' or robust()."
        )
    slight = _SLIGHT * frame.columns.get("freq_weights", 1.0)
    weights = Lazy(lambda k: draws.counts(k) + slight)
    if not model.is_linear:
        y = observed_response(model).values
        return solve_many(solver, Responses(np.broadcast_to(y, (count, y.shape[1])), None, weights))
    maxima, given = [], frame.columns.get("var_weights", 1.0)
    with progress(count, " fits") as advance_bar:
        for k in range(count):
            # In least squares, a repeat is a weight. Those average 1, so that sigma keeps its scale.
            repeats = draws.counts(k) + slight
            weighted = model.with_frame(frame.with_columns(var_weights=given * repeats / repeats.mean()))
            maxima.append(solve_one(solver_of(weighted, solver.method)))
            advance_bar(1)
    return stacked(maxima)


@within_memory
def _in_batches(
    engine: LinearBatch | GeneralBatch,
    draws: Resampling,
    count: int,
    maximum: Solution,
    by_single_fits: Callable[[np.ndarray], Solution],
) -> Solution:
    """Fit the replicates in blocks from the original `maximum`. They share its rows, and differ in their repeats."""
    frame = engine.model.frame

    def block(replicates: np.ndarray, device: Any) -> Solution:
        repeats = np.array([draws.counts(k) for k in replicates.tolist()], float)
        repeats = repeats if draws.weights is None else repeats / draws.weights
        designs = {name: MemberDesign.same(p.fixed.matrix, len(replicates)) for name, p in frame.predictors.items()}
        members = BatchMembers(designs, repeats=repeats)
        solution, fitted = solve_members(engine, members, np.ones(len(replicates), bool), rows_of(maximum, None))
        if solution is not None and len(fitted) == len(replicates):
            return solution
        rest = np.delete(np.arange(len(replicates)), fitted)
        parts = [part for part in (solution, by_single_fits(replicates[rest])) if part is not None]
        return rows_of(stacked(parts), np.argsort(np.r_[fitted, rest]))

    bytes_each = engine.bytes_drawn
    size = block_capacity(count, bytes_each, 8 * bytes_each)
    with one_blas_thread():
        return in_blocks(
            ((part, partial(block, part)) for part in np.split(np.arange(count), range(size, count, size))), count
        )


def _solve_each(models: Iterable[Specification], count: int, original: Fitted) -> Solution:
    """Fit `count` models that differ in their rows, one after another, and stack their solutions.

    One whose rows leave a coefficient undetermined is not fitted: it gets the `original` maximum with the status
    `INVALID`.
    """
    maxima, like = [], original.maximum
    with progress(count, " fits") as advance_bar:
        for model in models:
            X = model.frame.mean.fixed.matrix
            if np.linalg.matrix_rank(X.T @ X, 1e-9 * len(X), hermitian=True) < X.shape[1]:
                maxima.append(rows_of(like._replace(status=np.array(INVALID, like.status.dtype)), None))
            else:
                maxima.append(solve_one(solver_of(model, original.solver.method)))
            advance_bar(1)
    return stacked(maxima)


def simulated(fitted: Fitted, count: int, entropy: int) -> tuple[Solution, Responses]:
    """The solutions for `count` simulated responses, and those responses, which are drawn again when they are read."""
    frame = fitted.solver.model.frame
    if frame.columns.keys() & {"freq_weights", "upper"}:
        raise ValueError(
            "A parametric bootstrap needs a row for each observation, and has no model of censoring. Repeat the "
            "weighted rows, or use method='resample'."
        )
    solver = fitted.solver
    responses = Simulations.of(partial(_draw, solver.model, solver.method, fitted.maximum), count, frame.nrows, entropy)
    maxima = stacked([solve_many(solver, Responses(Y)) for Y in responses.blocks()])
    return rows_of(maxima, slice(count)), Responses(responses)


def _draw(model: Specification, method: Method, solution: Solution, count: int, seed: Any) -> np.ndarray:
    with double_precision():
        return simulate(Fitted(solver_of(model, method), solution), count, generator(seed))


def _drawn(model: Specification, counts: np.ndarray) -> Specification:
    """The model with each row repeated `counts` times. Each copy of a cluster gets new groups."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return model.take(rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows])
