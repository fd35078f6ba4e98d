"""Run the objectives of many responses to one design by the arithmetic of this package, where that serves them.

Nothing is then traced or compiled, and the responses stay a batch at any number of rows.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.batched.laplace import ScalarLevels, evaluate_laplace
from jaxmle.batched.pooled import PooledGaussian, PooledLevels, level_classes, pooled_products
from jaxmle.batched.rows import Direction, RowBatch, evaluate_independent
from jaxmle.covariances.unstructured import Triangles
from jaxmle.numerics.coded import Coded, dense
from jaxmle.objective.rows import Rows
from jaxmle.policy import policy
from jaxmle.regression.general.independent import IndependentLoglik
from jaxmle.regression.integrals.laplace import RegressionLaplace
from jaxmle.regression.linear.gaussian import LinearLoglik
from jaxmle.regression.linear.reduction import Reduced
from jaxmle.solver.climbing import EvaluateEach
from jaxmle.solver.newton import Point


def evaluator_of(objective: Any, per_response: list[np.ndarray]) -> EvaluateEach | None:
    """The function that evaluates some responses together, or None if their objective is of another kind.

    The arrays of `objective` that are listed in `per_response` have a first axis of responses.
    """
    if type(objective) is LinearLoglik:
        return _of_gaussian(objective)
    if type(objective) not in (IndependentLoglik, RegressionLaplace) or not per_response:
        return None
    rows = objective.rows
    if any(isinstance(X, Coded) for X in rows.designs):
        return None
    if type(objective) is IndependentLoglik:
        is_long = rows.count >= policy().fewest_batched_rows
        return row_evaluator(_batch_of(rows, per_response), None) if is_long else None
    system, (covariance, *others) = objective.system, objective.covariances
    (width, count), design = system.shapes[0], system.indexed[0]
    is_scalar = not others and width == 1 and covariance.triangles and covariance.precision is None
    if not (is_scalar and design):
        return None
    levels = ScalarLevels(system.directions[0], design.index, count, design.values)
    return row_evaluator(_batch_of(rows, per_response), levels)


def row_evaluator(batch: RowBatch, levels: ScalarLevels | None) -> EvaluateEach:
    """The function that evaluates some members of a `batch`, with the effects of any `levels` integrated out."""

    def evaluate(members: np.ndarray, z: np.ndarray, aux: Any) -> Point:
        if levels is None:
            return batch.in_parts(evaluate_independent, members, z, aux)
        return batch.in_parts(partial(evaluate_laplace, levels), members, members, z, aux)

    return evaluate


def _batch_of(rows: Rows, per_response: list[np.ndarray]) -> RowBatch:
    none, directions = np.zeros((len(per_response[0]), 0, rows.count)), []
    each = lambda array: array if any(array is other for other in per_response) else array[None]
    for span, X, offset in zip(rows.spans, rows.designs, rows.offsets, strict=True):
        matrix = np.ones((rows.count, 1)) if X is None else dense(X)
        varying, shared = (none, matrix) if matrix.ndim == 2 else (matrix.mT, np.zeros((rows.count, 0)))
        directions.append(Direction(span, varying, shared, None if offset is None else each(offset)))
    return RowBatch(rows, directions, [each(column) for column in rows.columns], None).with_prepared()


def _of_gaussian(objective: LinearLoglik) -> EvaluateEach | None:
    """A linear model of one factor is served if its levels pool into a few classes."""
    source, count = objective.source, len(objective.scale)
    if type(source) is not Reduced or not objective.is_relative or objective.is_full or objective.has_sigma:
        return None
    if q := source.fronts.shape[1]:
        shared = source.fronts[0].mT
        triangles, shares = level_classes(shared[..., :q])
        if sparse.issparse(shares) and q > 1:
            return None
        products = pooled_products(
            shares, shared[..., q:-1], source.fronts[:, :, -1].transpose(1, 2, 0)[..., None], True
        )
        flat = products.reshape(count, -1, source.corner[0].size)
        levels = PooledLevels(triangles[:, :, None], np.asarray(shares.sum(1))[None], flat, source.corner)
    else:
        levels = PooledLevels.without_levels(source.corner)
    of_theta = objective.covariances[0].triangles if q else Triangles(())
    assert of_theta is not None
    return PooledGaussian(
        levels, of_theta, objective.scale, np.full(count, objective.dof), bool(objective.reml)
    ).evaluate
