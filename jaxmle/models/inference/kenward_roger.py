"""Kenward and Roger's covariance of the coefficients, in the variant that takes V as linear in its parameters."""

import numpy as np
from scipy import linalg

from jaxmle.models.inference.errors import Errors
from jaxmle.regression.linear.equations import SolvedEquations
from jaxmle.regression.linear.gaussian import invert
from jaxmle.regression.linear.information import FLAT, expected_information, linear_prior
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution

# The largest Λ that `resummed` believes. At 1 the variance would be infinite.
_MOST_SHARE = 0.75


def kenward_roger(solver: LinearSolver, maximum: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For one REML fit, the adjusted covariance of the coefficients, the plain one, and the plain one's spread.

    The shapes are (p, p), (p, p) and (errors, p, p); `Errors` says what a spread is. The adjustment is that of Kenward
    and Roger (1997). As in pbkrtest, the variances' errors come from the expected information; under a covariance
    structure they come from the observed, as in mmrm.
    """
    model, p = solver.model, solver.model.frame.mean.fixed.width
    count = model.spans.size - p
    if not maximum.converged:
        return np.full((p, p), np.nan), np.full((p, p), np.nan), np.full((count, p, p), np.nan)
    solved, variance = solver.solved(maximum), solver.variance(maximum)
    k = model.estimated_rank
    if not model.is_relative or not model.effects or solver.method.penalty is not None:
        errors, expansion = maximum.root[p + model.is_relative :, p:].T, solved.expansion()
        growth = 2 * maximum.root[p, p:] if model.is_relative else np.zeros(len(errors))
    else:
        # A root has no derivative in a singular covariance. This shift moves the results by about 1e-8.
        root, lengths = model.triangles.root(maximum.z[model.spans.theta], maximum.axes), np.square(maximum.axes).sum(0)
        psi = root @ root.T
        psi = psi + np.diag(1e-8 * model.sampling_variances * lengths + 1e-10 * psi.diagonal())
        prior = linear_prior(model.covariances, psi)
        expansion = (solved := solved.equations.solve(np.zeros(prior.size), prior)).expansion()
        information, scale = expected_information(expansion, k, solver.dof, True)
        information = information / scale / scale[:, None]
        if not solver.restriction.is_empty:
            estimated = linalg.orth(_changes(model, maximum, root, psi) * scale[:, None], 1e-9)
            information = estimated @ estimated.T @ information @ estimated @ estimated.T
        values, vectors = np.linalg.eigh(information)
        *errors, growth = vectors / scale[:, None] / np.sqrt(np.where(values > FLAT, values, np.inf))
        errors = np.transpose(errors)

    cov, moved = invert(expansion.gram[:k, :k])[1], np.tensordot(errors, expansion.gram_slopes[:, :k, :k], 1)
    bias = _squared_changes(solved, errors, k) - (moved @ cov @ moved).sum(0)
    spread = growth[:, None, None] * cov - cov @ moved @ cov
    parts = cov + 2 * cov @ bias @ cov, cov, spread
    adjusted, cov, spread = (variance * solver.widened(solver.widened(part).mT).mT for part in parts)
    return adjusted, cov, spread


def _squared_changes(solved: SolvedEquations, errors: np.ndarray, k: int) -> np.ndarray:
    """The sum of X'V⁻¹ dV V⁻¹ dV V⁻¹X over the changes dV along the rows of `errors`, for the `k` columns of X."""
    precision, residual, X = solved.equations.residual, solved.residual, solved.errors[:k]
    if residual and precision and not solved.equations.system:
        summed = precision.squared_changes(residual.jet.value, errors @ residual.jet.slopes)
        if summed is not None:
            return X @ solved.precise(X, summed).T
    total = np.zeros((k, k))
    for dz in errors:
        effects = solved.covariance_times(dz)[:k] if solved.equations.system else None
        entries = None if residual is None else residual.dual(dz[None]).change
        total += solved.products(effects, None if entries is None else solved.precise(X, entries[0]))
    return total


def _changes(model: Specification, maximum: Solution, root: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """In columns, what each error of a fit does to the parameters of `linear_prior` at `psi`, and to log sigma²."""
    (rows, columns), sd = model.triangles.entries, np.sqrt(psi.diagonal())
    half = model.triangles.root(maximum.root[model.spans.theta].T, maximum.axes) @ root.T
    return np.vstack([((half + half.mT) / sd / sd[:, None])[:, rows, columns].T, 2 * maximum.root[model.spans.scalars]])


def resummed(adjusted: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Kenward and Roger's covariance, carried past the first order. Any axis of responses is first.

    In units where the plain covariance is I, theirs is I + 2Λ. For Potthoff and Roy's growth curve, with an
    unstructured covariance on ν degrees of freedom and m more visits than coefficients, Λ = m / ν. The true variance is
    then (ν - 1) / (ν - m - 1) times that of generalized least squares, and the plain estimate (ν - m) / ν times it. So
    the factor that is wanted is close to (I - Λ)⁻², of which I + 2Λ is the beginning.
    """
    values, vectors = np.linalg.eigh(np.nan_to_num(cov))
    root = vectors * np.sqrt(values.clip(0))[..., None, :]
    whitener = np.linalg.pinv(root, 1e-7)
    shares, axes = np.linalg.eigh(whitener @ np.nan_to_num(adjusted - cov) @ whitener.mT / 2)
    shares, root = shares.clip(0, _MOST_SHARE), root @ axes
    return adjusted + root * ((1 - shares) ** -2 - 1 - 2 * shares)[..., None, :] @ root.mT


def as_errors(plain: Errors, adjusted: np.ndarray, cov: np.ndarray, spread: np.ndarray) -> Errors:
    """`plain`, with the results of `kenward_roger` in place of the block of the mean's coefficients."""

    def with_block(block: np.ndarray) -> np.ndarray:
        root, p, is_lost = plain.root.copy(), cov.shape[-1], np.isnan(block).any((-2, -1), keepdims=True)
        values, vectors = np.linalg.eigh(np.where(is_lost, np.eye(p), block))  # Held coefficients make it singular.
        root[..., :p, :p] = np.where(is_lost, np.nan, vectors * np.sqrt(values.clip(0))[..., None, :])
        return root

    return Errors(with_block(adjusted), spread, None, with_block(cov))
