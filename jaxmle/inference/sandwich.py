"""Sandwich covariances, from the scores of rows or of clusters of rows."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from jaxmle.inference.clusters import by_row, clusters_of_terms, require_apart, slope
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.objective.terms import Part, map_within
from jaxmle.problem.labels import as_labels, index_of, require_distinct_spellings, require_same_order
from jaxmle.running.problem import Problem
from jaxmle.running.whole import WholeEngine
from jaxmle.tracing.substitutes import apply


def read_clusters(cluster: Any, rows: int, weights: Array = None) -> np.ndarray:
    """Codes from 0 for the labels of `rows` rows."""
    import pandas as pd

    if isinstance(cluster, str):
        raise ValueError(f"A fit does not keep its table, so cluster takes the labels: pass data[{cluster!r}].")
    labels = as_labels("cluster", cluster)
    if labels.shape != (rows,):
        raise ValueError(f"cluster must have one label for each of the {rows:,} rows, but has shape {labels.shape}.")
    counts = np.ones(rows, bool) if weights is None else np.asarray(weights) > 0
    codes = np.zeros(rows, np.intp)
    codes[counts], levels = pd.factorize(labels[counts])
    if codes.min() < 0:
        raise ValueError(f"cluster has a missing label in row {codes.argmin()}.")
    require_distinct_spellings("cluster", pd.Index(levels))
    if len(levels) < 2:
        raise ValueError("cluster has one label for all rows, but it takes at least two clusters.")
    return codes


def clusters_of(problem: Problem, z: np.ndarray, cluster: Any, axis: int) -> np.ndarray:
    """The code of each of the log-likelihood's values along `axis`."""
    program = problem.traced.terms.program
    output = program.slots[program.outputs[0]]
    if (own := index_of(cluster)) is not None and (index := problem.data.index) is not None:
        require_same_order("cluster", cluster, index[index.isin(own)])
    if (rows := problem.traced.rows) and np.shape(cluster) == (rows,) and 2 * output.shape[axis] <= rows:
        return clusters_of_terms(problem, z, axis, read_clusters(cluster, rows))
    codes = read_clusters(cluster, output.shape[axis], problem.weights)
    if output.row_axis is None:  # Or else its rows are proved apart.
        require_apart(problem, z, axis, codes)
    return codes


def cluster_root(influence: np.ndarray) -> np.ndarray:
    """A square root of the covariance, given each cluster's influence on the estimates in a row."""
    return qr_triangle(influence).T * np.sqrt(len(influence) / (len(influence) - 1))


def sandwich_root(source: Source, cluster: Any) -> tuple[np.ndarray, int | None]:
    """A square root of the covariance of all coordinates, and the number of clusters if there are any."""
    problem, solution = source.problem, source.solution
    if problem.layout.count(integrated=True, latent=True):
        raise ValueError(
            "robust needs the score of each row, but rows that share a latent() have only a joint likelihood."
        )
    if problem.traced.is_total:
        raise ValueError("robust needs a log-likelihood that returns one value per row, but it returns a total.")
    # Scores are taken along the columns of this root, where units and collinearity are gone.
    outer, root = problem.layout.outer, np.zeros((len(solution.z),) * 2)
    root[:outer, :outer], root[outer:, outer:] = solution.root, np.linalg.cholesky(solution.fixed_effects_covariance)
    axis = row_axis(source)
    if cluster is None:
        values, vectors = np.linalg.eigh(source.engine.rows(meat(axis), solution.z, root))
        return root @ vectors * np.sqrt(np.maximum(values, 0)), None
    if source.stream:
        raise ValueError("Clusters need a label for each row at once, which a stream cannot give.")
    codes = clusters_of(problem, solution.z, cluster, axis)
    count, engine = codes.max() + 1, WholeEngine(problem.model, problem.arguments())
    return root @ cluster_root(engine.rows(_on_axis(_totals, axis), solution.z, root, codes, np.zeros(count)).T), count


def row_axis(source: Source) -> int:
    """The first or else the last axis of the log-likelihood's value. Lags may have shortened it."""
    program, rows = source.problem.traced.terms.program, source.problem.traced.rows
    shape = program.slots[program.outputs[0]].shape
    axis = -1 if shape[0] != rows == shape[-1] else 0
    if shape[axis] == 1 and not source.nobs > 1 == rows:
        raise ValueError("This needs a log-likelihood with a value for each of several rows, but it returns one.")
    return axis


def _scores(axis: int, part: Part, z: Array, direction: Array) -> Array:
    """The slope of each row along a direction, before any weights."""
    rows = lambda z: by_row(part.terms.program.run([*part.terms.pieces(z), *part.inputs], apply)[0], axis)
    return slope(part.terms, rows, z, direction)


def meat(axis: int) -> Callable[..., Array]:
    """A function of a part, the coordinates and a root: the cross-product of the rows' scores along its columns."""
    return _on_axis(_meat, axis)


def _meat(axis: int, part: Part, z: Array, root: Array) -> Array:
    scores = map_within(partial(_scores, axis, part, z), root.T, part.terms.largest)
    return (scores if part.weights is None else scores * part.weights) @ scores.T


def _totals(axis: int, part: Part, z: Array, root: Array, codes: Array, zeros: Array) -> Array:
    weights = 1.0 if part.weights is None else part.weights
    along = lambda direction: zeros.at[codes].add(weights * _scores(axis, part, z, direction))
    return map_within(along, root.T, part.terms.largest)


_on_axis = cache(partial)  # Programs are cached by the identity of their function.
