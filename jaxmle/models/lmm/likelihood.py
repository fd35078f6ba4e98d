"""The REML or ML log-likelihood with the coefficients and sigma profiled out, as a pure function of theta."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmle.models.lmm.crossed import expand_crossed
from jaxmle.models.lmm.expansion import Expansion, Reduced, expand_nested, expand_single
from jaxmle.numerics.inverse import invert


class Profile(NamedTuple):
    """The coefficients and sigma^2 that are best at some theta, and what their covariance needs."""

    coef: Any
    variance: Any
    inverse: Any  # (X' V^-1 X)^-1
    gram_slopes: Any


def expand(theta: jax.Array, data: Reduced) -> Expansion:
    if len(data.tiers) < len(data.layout.counts):
        return expand_crossed(theta, data)
    return expand_single(theta, data) if len(data.tiers) == 1 else expand_nested(theta, data)


def profiled_loglik(theta: jax.Array, data: Reduced) -> tuple[jax.Array, jax.Array, jax.Array, Profile]:
    """The value, gradient and Hessian."""
    logdet, gram, logdet_slopes, slopes, nearby = expand(theta, data)
    p = len(gram) - 1
    dof = data.nrows - data.reml * p
    fixed_logdet, inverse = invert(gram[:p, :p])
    coef = inverse @ gram[:p, p]
    residual = jnp.append(-coef, 1.0)
    variance = residual @ gram @ residual / dof
    deviance = logdet + data.reml * fixed_logdet + dof * (1 + jnp.log(2 * jnp.pi * variance))

    weights = data.reml * jnp.pad(inverse, (0, 1)) + jnp.outer(residual, residual) / variance
    gradient = logdet_slopes + (slopes * weights).sum(axis=(1, 2))
    moved, pulled = inverse @ slopes[:, :p, :p], slopes @ residual
    growth = pulled @ residual / variance
    hessian = (
        jax.hessian(nearby)(theta, weights)
        - data.reml * jnp.einsum("iab,jba->ij", moved, moved)
        - 2 * pulled[:, :p] @ inverse @ pulled[:, :p].T / variance
        - jnp.outer(growth, growth) / dof
    )
    return -deviance / 2, -gradient / 2, -hessian / 2, Profile(coef, variance, inverse, slopes)
