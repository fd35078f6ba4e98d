"""Conditions among the parameters, and the nearest point that meets them. Batch axes come first.

The conditions are m smooth functions c of the p coordinates. The first few must be zero, and the others not negative.
Distances are measured with a *basis* B (p, p), whose columns are moves of about one standard error, so that nothing
depends on the units of a parameter or of a condition.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmle.solver.trust_region import LONGEST_LOG_STEP

# In standard errors: how exactly a condition is met.
PRECISION = 1e-11
MOST_CORRECTIONS = 60


class ConditionValues(NamedTuple):
    """The conditions at one point of each dataset."""

    values: np.ndarray  # (datasets, m)
    slopes: np.ndarray  # (datasets, m, p)
    curvature: np.ndarray  # (datasets, p, p): the Hessian of their sum, weighted by some multipliers


class Conditions(NamedTuple):
    """`expand(datasets, z, aux, multipliers)` gives `ConditionValues`. `aux` is a task's, with its batch axis last."""

    expand: Callable[[np.ndarray, np.ndarray, Any, np.ndarray], ConditionValues]
    equalities: int
    size: int  # m
    name: Callable[[int], str]  # of one condition, for messages

    @property
    def is_equality(self) -> np.ndarray:
        return np.arange(self.size) < self.equalities


class Projection(NamedTuple):
    """The end of a search for a feasible point."""

    z: np.ndarray
    is_feasible: np.ndarray
    at_fault: np.ndarray  # (datasets, m): where there is none, the conditions that cannot hold together


def project(
    expand: Callable[[np.ndarray, np.ndarray], ConditionValues],
    z: np.ndarray,
    basis: np.ndarray,
    is_equality: np.ndarray,
    binding: np.ndarray,
    is_logarithmic: np.ndarray,
) -> Projection:
    """Move each z the least way that meets the conditions, with those that are `binding` at zero.

    Each correction solves the problem for the conditions' tangents. `expand(rows, z)` evaluates some rows of the batch.
    An inequality is left just above zero, since the likelihood may have no value below.
    """
    z, rows = z.copy(), np.arange(len(z))
    is_feasible, at_fault = np.zeros(len(z), bool), np.zeros(binding.shape, bool)
    for _ in range(MOST_CORRECTIONS):
        values, slopes, _ = expand(rows, z[rows])
        normals = slopes @ basis[rows]
        rounding = 16 * np.finfo(float).eps * (abs(slopes) @ (abs(z[rows]) + is_logarithmic[rows])[..., None])[..., 0]
        tolerance = PRECISION * np.linalg.norm(normals, axis=2) + rounding
        shortfall = 2 * tolerance * ~is_equality - values
        is_exact = is_equality | binding[rows]
        at_fault[rows] = ~(np.where(is_exact, abs(shortfall), shortfall - tolerance) <= tolerance)
        is_feasible[rows] = ~at_fault[rows].any(1)
        is_open = ~is_feasible[rows] & np.isfinite(shortfall).all(1)
        for k in np.flatnonzero(is_open):
            move, weights = shortest_move(normals[k], shortfall[k], is_exact[k])
            if move is None:
                is_open[k], at_fault[rows[k]] = False, weights > 1e-9 * weights.max()
                continue
            step = basis[rows[k]] @ move
            z[rows[k]] += step / max(1, abs(step[is_logarithmic[rows[k]]]).max(initial=0) / LONGEST_LOG_STEP)
        if not len(rows := rows[is_open]):
            break
    return Projection(z, is_feasible, at_fault)


def shortest_move(normals: np.ndarray, shortfall: np.ndarray, is_exact: np.ndarray) -> tuple[Any, np.ndarray]:
    """The shortest x with `normals @ x` at least `shortfall`, and equal to it where `is_exact`; or None.

    It is Lawson and Hanson's least distance problem, which nonnegative least squares solves: fit (0, ..., 0, 1) by the
    columns (normal, shortfall). An exact fit proves that there is no such x. The weights of the fit are returned too,
    and show which conditions take part.
    """
    from scipy.optimize import nnls  # It is slow to import.

    lengths = np.linalg.norm(normals, axis=1)
    if (is_stuck := (lengths == 0) & np.where(is_exact, shortfall != 0, shortfall > 0)).any():
        return None, 1.0 * is_stuck
    distances = np.where(lengths > 0, shortfall / lengths, -np.inf)
    # Of very many conditions, as with one for each row, only the nearest matter to this correction.
    nearest = np.argsort(np.where(is_exact & (lengths > 0), -np.inf, -distances))[: 50 + 5 * normals.shape[1]]
    nearest = nearest[lengths[nearest] > 0]
    scale = np.where(is_exact, abs(distances), distances)[nearest].max(initial=0) or 1.0
    columns = np.vstack([normals[nearest].T / lengths[nearest], np.maximum(distances[nearest] / scale, -1e6)])
    columns, which = np.hstack([columns, -columns[:, is_exact[nearest]]]), np.r_[nearest, nearest[is_exact[nearest]]]
    if not len(which):
        return np.zeros(normals.shape[1]), np.zeros(len(lengths))
    target = np.eye(len(columns))[-1]
    weights = nnls(columns, target, maxiter=30 * len(which))[0]
    residual = columns @ weights - target
    move = scale * residual[:-1] / -residual[-1] if -residual[-1] > 1e-14 else None
    return move, np.bincount(which, weights, len(lengths))


def pressing(values: np.ndarray, normals: np.ndarray, gradient: np.ndarray, is_equality: np.ndarray) -> np.ndarray:
    """Which inequalities stop Newton's step, which is the `gradient` itself in the units of the basis.

    The best step that keeps to the conditions' tangents is the nearest one to that.
    """
    return (shortest_move(normals, -values - normals @ gradient, is_equality)[1] > 0) & ~is_equality


def repeated(normals: np.ndarray) -> np.ndarray:
    """Which of some equalities, with these `normals` (equalities, p), take part in a linear dependence."""
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    left, sizes, _ = np.linalg.svd(normals / np.where(lengths > 0, lengths, 1))
    return abs(left[:, (sizes > 1e-9).sum() :]).max(1, initial=0) > 1e-6
