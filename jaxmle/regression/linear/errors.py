"""Complete the fit of a linear mixed model with what was profiled out, and with the errors that its tests need."""

import numpy as np

from jaxmle.numerics.arrays import Numeric
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.maximum import from_search
from jaxmle.regression.search.climbs import SearchResult
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution


def linear_solution(
    model: Specification,
    outcome: SearchResult,
    start: np.ndarray,
    shift: np.ndarray,
    scale: np.ndarray,
    dof: Numeric,
    subspace: Subspace | None = None,
) -> Solution:
    """The solution in all the model's coordinates, with a first axis of responses.

    The coefficients' covariance is sigma² (X'V⁻¹X)⁻¹, given the variances, as tests take it. `cov_spread` is its change
    along each column of the variances' root covariance, from which Satterthwaite's degrees of freedom follow.

    Args:
        outcome: The end of a search in the last of the model's coordinates. Its points carry `ProfiledEstimates`.
        start: (responses, searched): where that search began.
        shift: (responses, coefficients), and `scale` (responses,): the objective held (y - X @ shift) / scale.
        dof: The rows, less the coefficients that REML integrates out: one number, or one for each response.
        subspace: The directions of the design's basis that X has, if some coefficients are held.
    """
    p, k, first = model.frame.mean.fixed.width, shift.shape[1], model.spans.size - start.shape[1]
    widened = lambda rows: subspace.directions @ rows if subspace else rows
    profile = outcome.verdict.fit.point.aux.inner
    coef, variance, inverse, gram_slopes, squares = (np.moveaxis(array, -1, 0) for array in profile)
    scale, dof, is_found = scale[:, None], np.reshape(dof, (-1, 1)), outcome.verdict.converged[:, None, None]
    variance, estimate = np.maximum(variance, 0)[:, None] * scale**2, shift + scale * coef
    # The coordinates that were profiled out come first, and are called the lead.
    lead = np.hstack([subspace.at(estimate) if subspace else estimate, np.log(variance) / 2])[:, :first]
    cov = np.where(is_found, variance[..., None] * inverse, np.eye(k))
    lead_root = np.zeros((len(lead), first, first))
    if first:
        lead_root[:, :p, :k] = widened(np.linalg.cholesky(cov))
        lead_root[:, p:, p:] = np.sqrt(0.5 / dof)[..., None]
    maximum = from_search(model, outcome, start, lead, lead_root)

    root, of_rows = maximum.root, cov  # The second is the part of the covariance that grows with sigma².
    if first < p:  # The coefficients were searched too, under a penalty.
        root[...] = _block_diagonal(root, p)
        cov = root[:, :p] @ root[:, :p].mT
        unpenalized, inverse = np.where(is_found, inverse, np.eye(p)), cov / variance[..., None]
        of_rows = cov @ np.linalg.solve(unpenalized, inverse)
    gram_spread = np.einsum("mik,miab->mkab", root[:, p + model.is_relative :, p:], gram_slopes)
    cov_spread = -cov[:, None] @ gram_spread[..., :k, :k] @ inverse[:, None]
    if first > p:  # sigma² was profiled out, so it follows theta, and has a further error.
        contrast = np.pad(-coef, ((0, 0), (0, 1)), constant_values=1.0)[:, None]
        squares_spread = ((gram_spread @ contrast[..., None])[..., 0] * contrast).sum(-1)
        root[:, p, p:] += squares_spread * scale**2 / variance / dof / 2
        maximum.side[:, p], maximum.blamed[:, p] = -1.0 * outcome.is_noiseless, outcome.blames_sigma
    if model.is_relative:
        cov_spread += 2 * root[:, p, p:, None, None] * of_rows[:, None]
    return maximum._replace(cov_spread=widened(widened(cov_spread).mT).mT, residual_squares=squares)


def _block_diagonal(root: np.ndarray, p: int) -> np.ndarray:
    """Replace roots of covariances (responses, size, size) by block-diagonal ones.

    One block is for the first p coordinates given the rest, and the other for the rest. A row with NaN stays NaN.
    """
    is_lost, apart = np.isnan(root).any(-1, keepdims=True), np.zeros_like(root)
    first, rest = np.split(np.where(is_lost, 0.0, root), [p], axis=1)
    apart[:, :p, :p] = np.linalg.qr((first - first @ np.linalg.pinv(rest, 1e-12) @ rest).mT).R.mT
    apart[:, p:, p:] = np.linalg.qr(rest.mT).R.mT
    return np.where(is_lost, np.nan, apart)
