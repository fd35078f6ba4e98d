"""The expected information, and what rests on it: Kenward and Roger's covariance, and which variances a design hides.

The parameters here are those in which V is linear: the entries of sigma^2 Psi, and lastly sigma^2. In them the
expected information is minus half the Hessian of log det V + log det X'V^-1 X, so no n x n matrix is needed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import expand
from jaxmle.models.lmm.reduction import Reduction
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.arrays import to_host
from jaxmle.numerics.inverse import invert
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

# The share of its own information below which a direction has none.
_FLAT = 1e-10


def adjust_covariance(reduction: Reduction, psi: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each Psi, over sigma^2: the coefficients' adjusted covariance, the plain one, and its spread."""
    # The Cholesky factor has no derivative at a singular Psi. This shift moves the results by about 1e-8.
    axes, theta = principal_axes(reduction.layout, psi, 1e-8 * reduction.sampling)
    with double_precision():
        variances = theta[:, np.equal(*reduction.layout.entries)] ** 2
        return to_host(compiled(_adjust_each)(variances, axes, _without_response(reduction, reml=True)))


def unidentified(reduction: Reduction, reml: bool) -> np.ndarray:
    """Which parameters take part in a direction in which no response has any information."""
    with double_precision():
        information, scale = to_host(compiled(_information)(reduction.sampling, _without_response(reduction, reml)))
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return np.square(vectors[:, values < _FLAT]).sum(axis=1) > 1e-6


def _without_response(reduction: Reduction, reml: bool) -> Reduced:
    fronts, _, (_, side, corner) = reduction.matrix
    return reduction.reduced(fronts, side, corner, reml)


def _theta(variances: jax.Array, data: Reduced, change: jax.Array) -> jax.Array:
    """After a change from sigma = 1 and a Psi with these `variances` along the data's axes."""
    rows, columns = data.layout.entries
    lower = jnp.diag(variances).at[rows, columns].add(change[:-1])
    return jnp.linalg.cholesky((lower + jnp.tril(lower, -1).T) / (1 + change[-1]))[rows, columns]


def _expand(variances: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array, jax.Array, Callable[..., jax.Array]]:
    """The information; the covariance; it times the Gram matrix's slopes; and `nearby` as a function of a change."""
    theta, zero = partial(_theta, variances, data), jnp.zeros(len(data.layout.entries[0]) + 1)
    expansion = expand(theta(zero), data)
    nearby = lambda change, weights: expansion.nearby(theta(change), weights)
    cov = invert(expansion.gram)[1]
    moved = cov @ jnp.tensordot(jax.jacfwd(theta)(zero).T, expansion.gram_slopes, 1)
    hessian = jax.hessian(nearby)(zero, data.reml * cov) - data.reml * jnp.einsum("iab,jba->ij", moved, moved)
    return -hessian.at[-1, -1].add(data.reml * len(cov) - data.nrows) / 2, cov, moved, nearby


def _information(variances: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array]:
    """With the size that each parameter's would have if the fixed effects took none of it."""
    information, _, moved, _ = _expand(variances, data)
    return information, jnp.sqrt(jnp.abs(jnp.diag(information)) + jnp.einsum("iab,iba->i", moved, moved) + _FLAT)


def _adjust_each(variances: jax.Array, axes: jax.Array, data: Reduced) -> Any:
    return jax.lax.map(lambda own: _adjust(own[0], replace(data, axes=own[1])), (variances, axes))


def _adjust(variances: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The adjustment is minus the covariance's Hessian, summed against the inverse of the information."""
    information, cov, moved, nearby = _expand(variances, data)

    def along(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and second derivatives of sigma^2 Gram^-1."""
        bend = jax.jacfwd(jax.jacfwd(lambda t: jax.grad(nearby, 1)(t * direction, cov)))(0.0)
        step = jnp.tensordot(direction, moved, 1)
        first = direction[-1] * cov - step @ cov
        return first, -2 * step @ first - cov @ (bend + bend.T) @ cov / 2

    scale = jnp.sqrt(jnp.diag(information))[:, None]
    values, vectors = jnp.linalg.eigh(information / scale / scale.T)
    spread, bends = jax.lax.map(along, (vectors / scale / jnp.sqrt(jnp.where(values > _FLAT, values, jnp.inf))).T)
    return cov - bends.sum(axis=0), cov, spread
