"""Kenward and Roger's covariance of the coefficients, in the variant that takes V as linear in its parameters."""

import numpy as np

from jaxmle.models.errors import Errors
from jaxmle.regression.gaussian import invert
from jaxmle.regression.information import FLAT, expected_information, linear_prior
from jaxmle.regression.linear import LinearEstimator
from jaxmle.regression.maximum import Maximum


def kenward_roger(estimator: LinearEstimator, maximum: Maximum) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For one fit, the adjusted covariance, the plain one and its spread.

    As in pbkrtest, the variances' errors come from the expected information; under a covariance structure they come
    from the observed, as in mmrm.
    """
    model, p = estimator.model, estimator.model.frame.mean.fixed.width
    count = model.spans.size - p
    if not maximum.converged:
        return np.full((p, p), np.nan), np.full((p, p), np.nan), np.full((count, p, p), np.nan)
    solved, variance = estimator.solved(maximum), estimator.variance(maximum)
    if not model.is_relative or not model.factors:
        errors, expansion = maximum.root[p + model.is_relative :, p:].T, solved.expansion()
        growth = 2 * maximum.root[p, p:] * model.is_relative
    else:
        # A root has no derivative in a singular covariance. This shift moves the results by about 1e-8.
        root, lengths = model.triangles.root(maximum.z[model.spans.theta], maximum.axes), np.square(maximum.axes).sum(1)
        psi = root @ root.T
        prior = linear_prior(
            model.covariances, psi + np.diag(1e-8 * estimator.sampling * lengths + 1e-10 * psi.diagonal())
        )
        expansion = (solved := solved.equations.solve(np.zeros(prior.size), prior)).expansion()
        information, scale = expected_information(expansion, p, estimator.dof, True)
        values, vectors = np.linalg.eigh(information / scale / scale[:, None])
        *errors, growth = vectors / scale[:, None] / np.sqrt(np.where(values > FLAT, values, np.inf))
        errors = np.transpose(errors)

    cov, moved = invert(expansion.gram[:p, :p])[1], np.tensordot(errors, expansion.gram_slopes[:, :p, :p], 1)
    bias = np.zeros((p, p))
    for dz, change in zip(errors, moved, strict=True):
        effects = solved.covariance_times(dz)[:p] if solved.equations.system else None
        entries = solved.residual and solved.residual.dual(dz[None]).change
        rows = None if entries is None else solved.precise(solved.errors[:p], entries)
        bias += solved.products(effects, rows) - change @ cov @ change
    spread = growth[:, None, None] * cov - cov @ moved @ cov
    return variance * (cov + 2 * cov @ bias @ cov), variance * cov, variance * spread


def as_errors(plain: Errors, adjusted: np.ndarray, cov: np.ndarray, spread: np.ndarray) -> Errors:
    """With these in place of the mean's part."""

    def with_block(block: np.ndarray) -> np.ndarray:
        root, p, is_lost = plain.root.copy(), cov.shape[-1], np.isnan(block).any((-2, -1), keepdims=True)
        root[..., :p, :p] = np.where(is_lost, np.nan, np.linalg.cholesky(np.where(is_lost, np.eye(p), block)))
        return root

    return Errors(with_block(adjusted), spread, None, with_block(cov))
