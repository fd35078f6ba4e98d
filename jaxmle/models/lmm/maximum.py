"""The estimates in the response's units and the designs' bases, and how well the variances among them are known."""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.models.lmm.layout import Layout
from jaxmle.models.lmm.likelihood import Profile
from jaxmle.models.lmm.reduction import Responses


class Maximum(NamedTuple):
    """Any axis of responses comes first.

    A spread has a further axis, for the independent errors in theta and sigma^2: it is the first-order change that one
    standard error of each makes.
    """

    coef: Any
    cov: Any
    variance: Any  # of a residual whose weight is the mean weight
    root: Any  # a square root of the random effects' covariance; a column is zero where that is singular
    is_noiseless: Any  # sigma belongs at zero, and `variance` is a stand-in too small to matter
    cov_spread: Any
    variance_spread: Any
    root_spread: Any

    def moved(self, error: int, size: float) -> "Maximum":
        """One fit's variances after `size` standard errors of one error."""
        pairs = zip(("cov", "variance", "root"), self[-3:], strict=True)
        return self._replace(**{name: getattr(self, name) + size * spread[error] for name, spread in pairs})


def describe(
    layout: Layout,
    theta: np.ndarray,
    errors: np.ndarray,
    axes: np.ndarray,
    profile: Profile,
    responses: Responses,
    dof: float,
    is_noiseless: np.ndarray,
) -> Maximum:
    """`errors @ errors.T` is theta's covariance. sigma^2 follows theta, and has an error of its own on `dof`."""
    changes = np.pad(errors.mT, ((0, 0), (0, 1), (0, 0)))
    gram_spread = np.einsum("mki,miab->mkab", changes, profile.gram_slopes)
    residual = np.pad(-profile.coef, ((0, 0), (0, 1)), constant_values=1.0)
    growth = np.einsum("mkab,ma,mb->mk", gram_spread, residual, residual) / (dof * profile.variance[:, None])
    growth[:, -1] = np.sqrt(2 / dof) + 0 * growth.sum(axis=1)

    variance = np.maximum(profile.variance, 0) * responses.scale**2
    cov, sigma = variance[:, None, None] * profile.inverse, np.sqrt(variance)[:, None, None]
    root, factor = sigma * layout.root(theta, axes), growth[..., None, None]
    return Maximum(
        coef=responses.shift + responses.scale[:, None] * profile.coef,
        cov=np.where(np.isnan(growth[:, -1:, None]), np.nan, cov),
        variance=variance,
        root=root,
        is_noiseless=is_noiseless,
        cov_spread=factor * cov[:, None] - cov[:, None] @ gram_spread[..., :-1, :-1] @ profile.inverse[:, None],
        variance_spread=growth * variance[:, None],
        root_spread=factor * root[:, None] / 2 + sigma[:, None] * layout.root(changes, axes[:, None]),
    )
