"""The Wald statistic of thousands of coefficients, from products with their covariance, which is never formed."""

import numpy as np
from scipy import sparse

from jaxmle.models.inference.errors import Weights, WideErrors

MOST_ITERATIONS = 2000


def wald_statistic(
    errors: WideErrors, estimate: np.ndarray, tested: Weights, containing: Weights
) -> tuple[float, np.ndarray]:
    """The chi-square statistic of the `tested` rows, ignoring the `containing` ones, and a contrast that attains it.

    The statistic is that of both sets together, less that of the containing ones. It equals the squared t of the
    contrast, which is a vector of weights on `estimate`. It is NaN if the iterations fail.
    """
    together = _strongest_contrast(errors, estimate, sparse.vstack([containing, tested], "csr"))
    contrast = together - _strongest_contrast(errors, estimate, containing)
    return max(contrast @ estimate, 0.0), contrast


def _strongest_contrast(errors: WideErrors, estimate: np.ndarray, rows: Weights) -> np.ndarray:
    """L' (L V L')⁻¹ L b by conjugate gradients, where L is `rows`, b is `estimate` and V is its covariance.

    For the levels of a factor, L V L' is a diagonal plus a few large directions, so few iterations are needed.
    """
    if not (count := rows.shape[0]):
        return np.zeros(len(estimate))
    if not ((stderr := errors.stderr(rows)) > 0).all():
        return np.full(len(estimate), np.nan)
    rows, fitted = sparse.diags_array(1 / stderr) @ rows, errors.fitted
    coordinates, effects = errors.split(rows)
    loadings = fitted.loadings(coordinates, effects)

    def times(weights: np.ndarray) -> np.ndarray:
        return loadings @ (weights @ loadings) + effects @ fitted.times_given((weights @ effects)[None])[0]

    correlation, statistics = sparse.linalg.LinearOperator((count, count), times, dtype=float), rows @ estimate
    with np.errstate(all="ignore"):
        weights, failure = sparse.linalg.cg(correlation, statistics, rtol=1e-9, maxiter=MOST_ITERATIONS)
    is_singular = weights @ weights > 1e12 * (weights @ statistics)
    return weights @ rows * (np.nan if failure or is_singular else 1.0)
