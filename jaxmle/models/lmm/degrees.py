"""Denominator degrees of freedom: how well the coefficients' covariance is itself known.

Both methods describe that by `spread` (..., k, p, p): to first order, the covariance's error is the sum of these k
matrices, each times an independent standard normal.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import expand
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.lmm.reduction import Reduction, Response, join
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.arrays import to_host
from jaxmle.numerics.inverse import invert
from jaxmle.running.compiled import compiled, double_precision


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
        directions = np.linalg.svd(rows @ _root(self.cov), full_matrices=False)[0]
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
        q, root = rows.shape[-2], _root(self.cov)
        if q == 1:
            return self.each(rows / np.abs(rows).max())[..., 0], 1.0
        whitened = np.linalg.solve(root.mT, np.linalg.qr((rows @ root).mT)[0])[..., None, :, :]
        errors = whitened.mT @ self.spread @ whitened
        a1, a2 = np.square(np.linalg.trace(errors)).sum(axis=-1), np.square(errors).sum(axis=(-3, -2, -1))
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        b = (a1 + 6 * a2) / (2 * q) / (3 * q + 2 * (1 - g))
        inverse_mean, rest = 1 - a2 / q, 1 - (q + 2 - g) * b
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = (1 + g * b) * (inverse_mean / (1 - (q - g) * b)) ** 2
            df = 4 + (q + 2) * rest / (ratio - rest)
            scale = df * inverse_mean / (df - 2)
        # An exact F on 2 or 4 degrees of freedom has no mean or variance to match: the formulas are 0 / 0.
        is_exact = np.abs(a1 - q * a2) < 1e-6 * a1
        return np.where(is_exact, 2 * q / a2, df), np.where(is_exact, 1.0, scale)


def _root(cov: np.ndarray) -> np.ndarray:
    """A failed fit gets the identity, and its NaN from `spread`."""
    return np.linalg.cholesky(np.where(np.isnan(cov), np.eye(cov.shape[-1]), cov))


def kenward_roger(reduction: Reduction, maximum: Maximum) -> tuple[np.ndarray, KenwardRoger]:
    """The adjusted covariance of the coefficients, and the degrees of freedom that go with it."""
    layout, batch = reduction.layout, maximum.variance.shape
    root = np.nan_to_num(maximum.root / np.sqrt(maximum.variance)[..., None, None])
    root = root.reshape(maximum.variance.size, layout.size, layout.size)
    # The Cholesky factor has no derivative at a singular Psi. This shift moves the result by about 1e-8.
    floor = 1e-8 * layout.of_effects(np.array(layout.counts) / len(reduction.fixed))
    axes, theta = principal_axes(layout, root @ root.mT, floor)
    variances = theta[:, np.equal(*layout.entries)] ** 2
    with double_precision():
        results = to_host(compiled(_for_each)(variances, axes, reduction.design(reml=True)))
    scale = np.where(np.isnan(maximum.variance_spread[..., -1]), np.nan, maximum.variance).ravel()
    adjusted, cov, spread = ((part.T * scale).T.reshape(*batch, *part.shape[1:]) for part in results)
    return adjusted, KenwardRoger(cov, spread)


def _for_each(variances: jax.Array, axes: jax.Array, design: Reduced) -> tuple[jax.Array, ...]:
    fronts, _, (_, side, corner) = design.matrix
    matrix = join(
        design.matrix, Response(jnp.zeros(fronts.shape[::2]), jnp.zeros(len(side)), jnp.zeros(len(corner) + 1))
    )
    return jax.lax.map(lambda own: _adjust(own[0], replace(design, matrix=matrix, axes=own[1])), (variances, axes))


def _adjust(variances: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array, jax.Array]:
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

    spread, bends = jax.lax.map(along, _inverse_root(-hessian / 2).T)
    return cov - bends.sum(axis=0), cov, spread


def _inverse_root(information: jax.Array) -> jax.Array:
    """W with W W' the inverse. Directions without information are left out."""
    scale = jnp.sqrt(jnp.abs(jnp.diag(information)))
    scale = jnp.where(scale > 0, scale, 1.0)[:, None]
    values, vectors = jnp.linalg.eigh(information / scale / scale.T)
    return vectors / scale / jnp.sqrt(jnp.where(values > 1e-12, values, jnp.inf))
