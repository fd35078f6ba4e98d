"""Sandwich covariances, from the scores of independent units: rows, clusters of rows, or blocks of latents.

With V the model's own covariance and s the score of a unit, the sandwich is V (Σ s s') V (White, 1982; for clusters,
Liang and Zeger, 1986). Scores are taken along the columns of a root of V, where units of measurement and collinearity
are gone.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.inference.clusters import by_row, clusters_of, slope
from jaxmle.inference.source import Source
from jaxmle.inference.units import UnitSample
from jaxmle.linalg.cholesky import NEVER_THREADED
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.rows import summed
from jaxmle.objective.terms import SumPart, map_within
from jaxmle.running.whole import WholeEngine
from jaxmle.tracing.substitutes import apply


def sandwich(root: np.ndarray, scores: np.ndarray, clusters: float | None) -> np.ndarray:
    """A square root of the sandwich, with a row for each coordinate.

    Args:
        root: A square root of the model's own covariance, in shape (coordinates, columns).
        scores: Of each unit along those columns, in shape (units, columns). `score_rows` gives their like.
        clusters: How many clusters the units are, or None if they are rows.
    """
    with blas_threads(scores.shape[1], scores.size < NEVER_THREADED):
        return root @ qr_triangle(scores).T * cluster_factor(clusters)


def cluster_factor(clusters: float | None) -> float:
    """What the standard errors from G clusters are multiplied by: the root of G / (G - 1)."""
    return 1.0 if clusters is None else np.sqrt(clusters / (clusters - 1))


def score_rows(products: np.ndarray) -> np.ndarray:
    """Rows with the cross-product `products` (..., p, p), which stand for scores that were only ever summed."""
    values, vectors = np.linalg.eigh(products)
    return (vectors * np.sqrt(values.clip(0))[..., None, :]).mT


def require_row_values(traced: Traced) -> None:
    if traced.is_total:
        raise ValueError("robust needs a log-likelihood that returns one value per row, but it returns a total.")


def sandwich_root(source: Source, cluster: Any) -> tuple[np.ndarray, float | None]:
    """A square root of a hand-written fit's covariance, and the number of clusters if there are any.

    The root has a row for each coordinate but those of latents.
    """
    problem, solution = source.problem, source.solution
    if problem.model.latents:
        scores, count = _scores_with_latents(source, cluster)
        return sandwich(solution.root, scores, count), count
    require_row_values(problem.traced)
    assert solution.fixed_effects_covariance is not None
    outer, root = problem.layout.outer, np.zeros((len(solution.z),) * 2)
    root[:outer, :outer], root[outer:, outer:] = solution.root, np.linalg.cholesky(solution.fixed_effects_covariance)
    axis = row_axis(source)
    if cluster is None:
        return sandwich(root, score_rows(source.engine.rows(meat(axis), solution.z, root)), None), None
    if source.stream:
        raise ValueError("Clusters need a label for each row at once, which a stream cannot give.")
    codes = clusters_of(problem, solution.z, cluster, axis)
    count, engine = codes.max() + 1, WholeEngine(problem.model, problem.arguments())
    scores = engine.rows(_on_axis(_totals, axis), solution.z, root, codes, np.zeros(count)).T
    return sandwich(root, scores, count), count


def _scores_with_latents(source: Source, cluster: Any) -> tuple[np.ndarray, float]:
    """The scores of the clusters, and their number. Unless they are given, each repeat of each unit is one."""
    sample = UnitSample.of(source.problem, cluster, "robust needs")
    if not source.problem.model.outer:
        raise ValueError("robust needs a parameter that is neither latent nor fixed.")
    scores = sample.scores(source.solution.z, source.solution.root)
    weights = np.ones(len(scores)) if sample.weights is None else sample.weights
    if sample.clusters is None:
        return scores * np.sqrt(weights)[:, None], total if (total := weights.sum()) % 1 else int(total)
    count = sample.clusters.max() + 1
    return summed(sample.clusters, scores.T * weights, count).T, count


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


def meat(axis: int) -> Callable[..., Array]:
    """A function of a part, the coordinates and a root: the cross-product of the rows' scores along its columns."""
    return _on_axis(_meat, axis)


def _meat(axis: int, part: SumPart, z: Array, root: Array) -> Array:
    scores = map_within(partial(_scores, axis, part, z), root.T, part.terms.largest)
    return (scores if part.weights is None else scores * part.weights) @ scores.T


def _totals(axis: int, part: SumPart, z: Array, root: Array, codes: Array, zeros: Array) -> Array:
    """Each cluster's score along each column of `root`, in shape (columns, clusters). `zeros` sets their number."""
    weights = 1.0 if part.weights is None else part.weights
    along = lambda direction: jnp.asarray(zeros).at[codes].add(weights * _scores(axis, part, z, direction))
    return map_within(along, root.T, part.terms.largest)


_on_axis = cache(partial)  # Programs are cached by the identity of their function.
