"""Starting values by the method of moments: a one-way analysis of variance for each factor, coarsest first."""

from collections.abc import Sequence

import numpy as np

from jaxmle.models.lmm.layout import Layout
from jaxmle.models.lmm.levels import LevelQR

# Zero is a stationary point, so a start stays this share of a level's sampling variance away from it.
_FLOOR = 0.03


def moment_start(
    layout: Layout, levels: Sequence[LevelQR], y: np.ndarray, first: tuple[np.ndarray, np.ndarray], lost: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """sigma^2, axes and theta for each column of `y`, the residuals of least squares.

    `first` has y's coordinates in the first factor and the sum of squares that they leave. The fixed effects have
    taken `lost` degrees of freedom from that sum.
    """
    nrows, count = y.shape
    cov, floor = np.zeros((count, layout.size, layout.size)), np.zeros(layout.size)
    variance = first[1] / (nrows - lost)
    for k in sorted(range(len(levels)), key=lambda k: layout.counts[k]):
        if len(levels) > 1:
            coordinates, y = levels[k].split(y)
            first = coordinates, np.einsum("nm,nm->m", y, y)
        variance = first[1] / max(nrows - levels[k].rank - lost, 1)
        span = layout.spans[k]
        cov[:, span, span] = _one_way(levels[k].triangle, first[0], variance)
        floor[span] = _FLOOR * layout.counts[k] / nrows
    variance = np.maximum(variance, np.finfo(float).tiny)
    return variance, *principal_axes(layout, cov / variance[:, None, None], floor)


def _one_way(triangle: np.ndarray, coordinates: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Solves sum w (u u' - variance A - A cov A) = 0 over the levels, where A = Z'Z and u = Z'y."""
    width, count, _ = triangle.shape
    triangle = np.ascontiguousarray(triangle.mT)
    gram = np.einsum("kaj,kbj->abj", triangle, triangle)
    weight = 1 / (2 + np.trace(gram) / width)
    totals = np.einsum("kaj,kmj->maj", triangle * weight, coordinates.mT)
    moments = totals @ totals.mT * (count / (count - 1)) - variance[:, None, None] * (gram @ weight**2)
    weighted = (gram * weight).reshape(width**2, count)
    system = (weighted @ weighted.T).reshape((width,) * 4).transpose(0, 2, 1, 3).reshape(width**2, -1)
    return (moments.reshape(-1, width**2) @ np.linalg.pinv(system, 1e-6, hermitian=True)).reshape(moments.shape)


def principal_axes(layout: Layout, cov: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Axes in which each term's L is diagonal, longest first, and theta in them.

    A Cholesky factor is ill-determined when a small pivot precedes a large one. In these axes none does.
    """
    axes, variances = np.zeros_like(cov), np.zeros(cov.shape[:-1])
    for span in layout.term_spans:
        values, vectors = np.linalg.eigh(cov[..., span, span])
        variances[..., span], axes[..., span, span] = values[..., ::-1], vectors[..., ::-1]
    rows, columns = layout.entries
    return axes, np.sqrt(np.maximum(variances, floor))[..., rows] * (rows == columns)
