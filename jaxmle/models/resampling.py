"""The bootstrap of a regression: its fits to rows or clusters drawn with replacement, or to simulated responses."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxmle.inference.bootstrap import Lazy, Resampling, Simulations, generator
from jaxmle.models.errors import Fitted
from jaxmle.models.sandwich import independent_clusters
from jaxmle.models.simulation import simulate
from jaxmle.progress import progress
from jaxmle.regression.maximum import Method, Responses, observed_response
from jaxmle.regression.solve import Solver, solve_many, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution, rows_of, stacked
from jaxmle.solver.status import INVALID
from jaxmle.tracing.settings import double_precision


def solve_each(models: Iterable[Specification], count: int, options: Method, like: Solution | None = None) -> Solution:
    """Fit `count` models that differ in their rows, one after another, and stack their solutions.

    Given the solution `like`, a model whose rows leave a coefficient undetermined is not fitted: it gets a copy of that
    solution with the status `INVALID`.
    """
    maxima = []
    with progress(count, " fits") as advance_bar:
        for model in models:
            X = model.frame.mean.fixed.matrix
            if like is not None and np.linalg.matrix_rank(X.T @ X, 1e-9 * len(X), hermitian=True) < X.shape[1]:
                maxima.append(rows_of(like._replace(status=np.array(INVALID, like.status.dtype)), None))
            else:
                maxima.append(solve_one(solver_of(model, options)))
            advance_bar(1)
    return stacked(maxima)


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
    if model.response.latents[0].entries:  # The user's latents cannot be copied, so their units are weighted instead.
        if options.reml:
            raise ValueError("REML ties the blocks of latents together, so they cannot be drawn. Fit without reml.")
        draws = replace(draws, weights=None)
    elif model.is_linear or model.blocks:
        if codes is not None:  # The rows of a drawn cluster keep their weights.
            draws = replace(draws, weights=None)
        elif weights is not None:
            model = model.with_frame(
                replace(frame, columns={k: v for k, v in frame.columns.items() if k != "freq_weights"})
            )
        models = (_drawn(model, draws.counts(k)) for k in range(count))
        return solve_each(models, count, options, fitted.maximum), responses
    return solve_many(solver, responses._replace(weights=Lazy(lambda k: draws.counts(k) * 1.0))), responses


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
