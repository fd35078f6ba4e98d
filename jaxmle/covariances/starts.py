"""Starting values for a structured covariance: its standard deviations, and a correlation for each lag or pair.

In what follows, `picks` (places², correlations) has a 1 where an entry of the matrix, row by row, is that correlation.
"""

import math

import numpy as np

# Enough steps to start standard deviations that differ by ten orders of magnitude.
_MOST_SCORING = 50
# For a start that has given correlations: the least eigenvalue to aim at, and the most projections toward it.
_DEFINITE, _MOST_PROJECTIONS = 1e-2, 500


def log_scale_start(
    design: np.ndarray, offset: np.ndarray, variance: np.ndarray, residuals: np.ndarray | None
) -> np.ndarray:
    """Coefficients (responses, columns) of log sd = `design` b + `offset`, at which a cell has about `variance`.

    Where there are `residuals` (responses, cells), Fisher scoring on their squares improves on that.
    """
    fit = np.linalg.pinv(design.T @ design, hermitian=True) @ design.T
    scales = (np.log(variance)[:, None] / 2 - offset) @ fit.T
    if residuals is None:
        return scales
    # A row that the mean reproduces says nothing of its variance.
    is_informative = abs(residuals) > 1e-12 * abs(residuals).max(1, keepdims=True)
    is_moving = np.ones((len(scales), 1), bool)
    for _ in range(_MOST_SCORING):  # A step lowers a log scale by at most 1/2.
        excess = (residuals * np.exp(-offset - scales @ design.T)) ** 2 - 1
        step = (excess * is_informative) @ fit.T / 2
        longest = abs(step @ design.T).max(1, keepdims=True)
        scales += is_moving * step / np.maximum(1, longest)
        if not (is_moving := is_moving & (longest > 0.02)).any():
            break
    return scales


def moment_correlations(table: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """The mean products of standardized residuals, shrunk until they make a definite matrix.

    `table` (groups, places) holds the residuals, with zero where a group lacks a place.
    """
    seen, count = 1.0 * (table != 0), table.shape[1]
    products, squares = (table.T @ table).ravel() @ picks, ((table**2).T @ seen).ravel() @ picks
    rho = np.clip(products / np.maximum(squares, 1e-300), -0.99, 0.99)
    while np.linalg.eigvalsh((picks @ rho).reshape(count, count))[0] < 1e-3 - 1:
        rho *= 0.9
    return rho


def completed_correlations(rho: np.ndarray, is_given: np.ndarray, picks: np.ndarray) -> np.ndarray | None:
    """`rho`, with those that are not given moved until the matrix is definite; or None if it cannot be.

    This alternates projections on the definite matrices and on those with the pattern of `picks`.
    """
    count = math.isqrt(len(picks))
    for _ in range(_MOST_PROJECTIONS):
        spectrum, vectors = np.linalg.eigh((picks @ rho).reshape(count, count) + np.eye(count))
        if spectrum[0] > _DEFINITE / 10:
            break
        nearest = (vectors * spectrum.clip(_DEFINITE) @ vectors.T).ravel() @ picks / picks.sum(0)
        rho = np.where(is_given, rho, nearest.clip(-0.9999, 0.9999))
    return None if spectrum[0] <= 0 else rho
