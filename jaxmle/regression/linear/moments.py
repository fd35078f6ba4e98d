"""Starting variances by the method of moments: a one-way analysis of variance for each factor, coarsest first.

In a level with design Z, let A = Z'Z and u = Z'y. If the level's effects have the covariance Ψ, then E uu' = sigma² A +
AΨA. Sigma² is estimated from the residuals within levels, and Ψ from a weighted sum of these equations over the levels.
The next factor works on the residuals that this one leaves.
"""

from collections.abc import Sequence

import numpy as np

from jaxmle.covariances.unstructured import Triangles
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.effects.penalized_effects import DenseQR
from jaxmle.regression.linear.reduction import ReducedResponses

# Zero is a stationary point, so a start stays this share of a level's sampling variance away from it.
FLOOR = 0.03


def moment_start(
    triangles: Triangles,
    levels: Sequence[LevelQR | Rotation | DenseQR],
    responses: ReducedResponses,
    swept: Sequence[LevelQR],
    lost: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Estimate the variances roughly, for each response.

    `levels` are the random factors, and `swept` those whose effects are fixed. The dense fixed effects have taken
    `lost` degrees of freedom from within the levels. The results are sigma² (responses,); the principal axes of the
    effects' covariance over sigma² (responses, size, size); theta in those axes (responses, entries); and the residuals
    (rows, responses), from which the factors are removed unless there is just one.
    """
    y, (nrows, count) = responses.residuals, responses.residuals.shape
    cov, floor = np.zeros((count, triangles.size, triangles.size)), np.zeros(triangles.size)
    coordinates, squares = responses.coordinates, responses.squares
    for factor in swept:
        y, lost = factor.split(y)[1], lost + factor.rank
        squares = np.einsum("nm,nm->m", y, y)
    variance = squares / max(nrows - lost, 1)
    for k in sorted(range(len(levels)), key=lambda k: levels[k].count):
        if len(levels) + len(swept) > 1:
            coordinates, y = levels[k].split(y)
            squares = np.einsum("nm,nm->m", y, y)
        span, dof = triangles.spans[k], nrows - levels[k].rank - lost
        # With about an effect for each row, half the variance is a fair guess for each.
        is_saturated = dof < max(1, nrows / 50)
        variance = (squares + np.square(coordinates).sum((0, 1))) / nrows / 2 if is_saturated else squares / dof
        if isinstance(smooths := levels[k], DenseQR):
            cov[:, span, span] = smooths.covariance(coordinates, variance)
            y = responses.residuals / 2**0.5 if is_saturated else y
        elif is_saturated:
            cov[:, span, span] = variance[:, None, None] * np.eye(len(coordinates)) / len(coordinates)
            y = responses.residuals / 2**0.5
        else:
            cov[:, span, span] = _one_way(levels[k].triangle, coordinates, variance)
        floor[span] = FLOOR * min(1, levels[k].count / nrows)
    variance = np.maximum(variance, np.finfo(float).tiny)
    return variance, *triangles.principal_axes(np.nan_to_num(cov / variance[:, None, None]), floor), y


def _one_way(triangle: np.ndarray, coordinates: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Solve Σ w² (uu' - variance A - AΨA) = 0 for Ψ (responses, width, width), given each level's R and Q'y.

    The weights w keep large levels from dominating. The uu' are scaled up for the mean that y has lost.
    """
    width, count, _ = triangle.shape
    triangle = np.ascontiguousarray(triangle.mT)
    gram = np.einsum("kaj,kbj->abj", triangle, triangle)
    weight = 1 / (2 + np.trace(gram) / width)
    totals = np.einsum("kaj,kmj->maj", triangle * weight, coordinates.mT)
    moments = totals @ totals.mT * (count / max(1, count - 1)) - variance[:, None, None] * (gram @ weight**2)
    weighted = (gram * weight).reshape(width**2, count)
    system = (weighted @ weighted.T).reshape((width,) * 4).transpose(0, 2, 1, 3).reshape(width**2, -1)
    return (moments.reshape(-1, width**2) @ np.linalg.pinv(system, 1e-6, hermitian=True)).reshape(moments.shape)
