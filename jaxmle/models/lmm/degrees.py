"""Denominator degrees of freedom: how well the coefficients' covariance is itself known.

Both methods describe that by `spread` (..., k, p, p): to first order, the covariance's error is the sum of these k
matrices, each times an independent standard normal.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import Profile, expand
from jaxmle.numerics.inverse import invert


@dataclass(frozen=True)
class Satterthwaite:
    cov: np.ndarray
    spread: np.ndarray

    def each(self, rows: np.ndarray) -> np.ndarray:
        variance = ((rows @ self.cov) * rows).sum(axis=-1)
        rows = rows[..., None, :, :]
        with np.errstate(invalid="ignore"):
            return 2 / np.square(((rows @ self.spread) * rows).sum(axis=-1) / variance[..., None, :]).sum(axis=-2)

    def joint(self, rows: np.ndarray) -> tuple[Any, Any]:
        """Fai and Cornelius: match the mean of F to that of its independent components' t^2."""
        rows = rows / np.abs(rows).max()
        # The singular vectors of a root stay accurate where the rows' units differ greatly.
        values, vectors = np.linalg.eigh(np.nan_to_num(self.cov))
        directions = np.linalg.svd(rows @ vectors * np.sqrt(np.maximum(values, 0))[..., None, :], full_matrices=False)[
            0
        ]
        df = self.each(directions.mT @ rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            matched = 2 + rows.shape[-2] / (1 / (df - 2)).sum(axis=-1)
        smallest = df.min(axis=-1)
        equal = df.max(axis=-1) - smallest < 1e-6
        return np.where(equal, smallest, np.where(smallest <= 2, 2.0, matched)), 1.0


@dataclass(frozen=True)
class KenwardRoger(Satterthwaite):
    """For one hypothesis, Satterthwaite's formula with the expected information."""

    def joint(self, rows: np.ndarray) -> tuple[Any, Any]:
        q, root = len(rows), np.linalg.cholesky(self.cov)
        if q == 1:
            return self.each(rows / np.abs(rows).max())[0], 1.0
        whitened = np.linalg.solve(root.T, np.linalg.qr((rows @ root).T)[0])
        errors = whitened.T @ self.spread @ whitened
        a1, a2 = np.square(np.trace(errors, axis1=1, axis2=2)).sum(), np.square(errors).sum()
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        b = (a1 + 6 * a2) / (2 * q) / (3 * q + 2 * (1 - g))
        inverse_mean = 1 - a2 / q
        if abs(inverse_mean) < 1e-6:  # An exact F on 2 degrees of freedom, which has no mean to match.
            return 2.0, 1.0
        ratio = (1 + g * b) * (inverse_mean / (1 - (q - g) * b)) ** 2
        rest = 1 - (q + 2 - g) * b
        df = 4 + (q + 2) * rest / (ratio - rest)
        return df, df * inverse_mean / (df - 2)


def satterthwaite(profile: Profile, information: np.ndarray, dof: float) -> Satterthwaite:
    """From the observed information in theta, with sigma^2 profiled out on `dof` degrees of freedom."""
    coef, variance, inverse, slopes = profile
    residual = np.concatenate([-coef, np.ones_like(variance)[..., None]], axis=-1)
    variance_slopes = np.einsum("...iab,...a,...b->...i", slopes, residual, residual) / dof
    cov, inverse = variance[..., None, None] * inverse, inverse[..., None, :, :]
    cov_slopes = variance_slopes[..., None, None] * inverse - cov[..., None, :, :] @ slopes[..., :-1, :-1] @ inverse
    spread = np.einsum("...ik,...iab->...kab", _inverse_root(information), cov_slopes)
    return Satterthwaite(cov, np.concatenate([spread, cov[..., None, :, :] * np.sqrt(2 / dof)], axis=-3))


def _inverse_root(information: Any, xp: Any = np) -> Any:
    """W with W W' the inverse. Directions without information are left out."""
    scale = xp.sqrt(xp.abs(xp.diagonal(information, axis1=-2, axis2=-1)))
    scale = xp.where(scale > 0, scale, 1.0)[..., None]
    values, vectors = xp.linalg.eigh(information / scale / scale.mT)
    return vectors / scale / xp.sqrt(xp.where(values > 1e-12, values, xp.inf))[..., None, :]


@jax.jit
def kenward_roger(variances: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The adjusted covariance, the plain one and its spread, over sigma^2, where Psi is diagonal in the data's axes.

    In parameters in which V is linear, the expected information is minus the Hessian of (log det V + log det X'V^-1 X)
    / 2, and the adjustment is minus the covariance's Hessian, summed against the inverse information.
    """
    rows, columns = data.layout.entries

    def theta_at(change: jax.Array) -> jax.Array:
        """`change` adds to the entries of sigma^2 Psi, and lastly to sigma^2, which is 1."""
        lower = jnp.diag(variances).at[rows, columns].add(change[:-1])
        return jnp.linalg.cholesky((lower + jnp.tril(lower, -1).T) / (1 + change[-1]))[rows, columns]

    zero = jnp.zeros(len(rows) + 1)
    _, gram, _, gram_slopes, nearby = expand(theta_at(zero), data)
    precision, p = gram[:-1, :-1], len(gram) - 1
    cov = invert(precision)[1]
    weights = jnp.pad(cov, (0, 1))
    slopes = jnp.tensordot(jax.jacfwd(theta_at)(zero).T, gram_slopes[:, :p, :p], 1)
    moved = cov @ slopes
    hessian = jax.hessian(lambda change: nearby(theta_at(change), weights))(zero)
    hessian = (hessian - jnp.einsum("iab,jba->ij", moved, moved)).at[-1, -1].add(p - data.nrows)

    def along(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and second derivatives of (1 + change[-1]) Gram^-1."""
        gram_at = lambda t: jax.grad(nearby, 1)(theta_at(t * direction), weights)[:p, :p]
        bend = jax.jacfwd(jax.jacfwd(gram_at))(0.0)
        step = jnp.tensordot(direction, moved, 1)
        first = direction[-1] * cov - step @ cov
        return first, -2 * step @ first - cov @ (bend + bend.T) @ cov / 2

    spread, bends = jax.lax.map(along, _inverse_root(-hessian / 2, jnp).T)
    return cov - bends.sum(axis=0), cov, spread
