"""The likelihood of a mixed model with nothing profiled out, which is what a profile of any one parameter needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from jaxmle.inference.profile import Surface
from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import expand
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.arrays import to_host
from jaxmle.solver.newton import Point, new_task
from jaxmle.tracing.compiled import compiled

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm

# Keeps the slope of a standard deviation finite at zero; a share of sigma^2.
_TINY = 1e-60


def surface(model: "Lmm", y: np.ndarray, maximum: Maximum, refit: Callable[..., Any]) -> Surface:
    """The coordinates are the reduced response's coefficients and log sigma, then theta. `refit` takes axes, theta."""
    reduction, layout = model.reduction, model.reduction.layout
    fronts, side, corner, shift, scale, *_ = (part[0] for part in reduction.responses(y[None]))
    axes, theta = principal_axes(layout, maximum.root @ maximum.root.T / maximum.variance, np.zeros(layout.size))
    data = jax.device_put(replace(reduction.reduced(fronts, side, corner, False), axes=axes))
    p, (rows, columns) = len(shift), layout.entries
    z = np.concatenate([(maximum.coef - shift) / scale, [np.log(maximum.variance / scale**2) / 2], theta])
    floor = np.pad(0.05 * np.sqrt(reduction.sampling[rows]) * (rows == columns), (p + 1, 0))

    terms = sorted(model.term_spans, key=lambda pair: pair[1].start)
    to_user = linalg.block_diag(np.eye(0), *(term.design.transform for term, _ in terms))
    lengths = np.linalg.norm(to_user, axis=1)
    spans = [np.arange(span.start, span.stop) for _, span in model.term_spans]
    pairs = [(span[i], span[j]) for span in spans for i, j in zip(*np.tril_indices(len(span), -1), strict=True)]
    effects, (first, second) = np.concatenate([rows[:0], *spans]), np.array(pairs, int).reshape(-1, 2).T

    def quantities(z: jax.Array) -> jax.Array:
        sigma = scale * jnp.exp(z[p])
        root = to_user / lengths[:, None] @ layout.root(z[p + 1 :], axes)
        sd = jnp.sqrt((root**2).sum(1) + _TINY)
        cor = (root[first] * root[second]).sum(1) / sd[first] / sd[second]
        coef = model.frame.mean.fixed.transform @ (shift + scale * z[:p])
        return jnp.concatenate([coef, sigma[None] * np.sqrt(model.mean_weight), (sigma * lengths * sd)[effects], cor])

    return Surface(
        lambda z, _: to_host(compiled(_loglik)(z, data)),
        new_task(np.where(abs(z) < floor, 10 * floor, z), 0),
        z,
        quantities,
        lambda z: refit(axes=axes, theta=z[p + 1 :]),
        floor,
    )


def _loglik(z: jax.Array, data: Reduced) -> Point:
    """Up to a constant. Only the curvature in theta needs more than the slopes of the log det and the Gram matrix."""
    p = len(z) - len(data.layout.entries[0]) - 1
    theta = z[p + 1 :]
    logdet, gram, logdet_slopes, gram_slopes, nearby = expand(theta, data)

    def weights(z: jax.Array) -> jax.Array:
        residual = jnp.append(-z[:p], 1.0) * jnp.exp(-z[p])
        return jnp.outer(residual, residual)

    def deviance(z: jax.Array) -> jax.Array:
        change = z[p + 1 :] - theta
        squares = (weights(z) * (gram + jnp.tensordot(change, gram_slopes, 1))).sum()
        return logdet + logdet_slopes @ change + 2 * data.nrows * z[p] + squares

    hessian = jax.hessian(deviance)(z) + jnp.pad(jax.hessian(nearby)(theta, weights(z)), (p + 1, 0))
    return Point(-deviance(z) / 2, -jax.grad(deviance)(z) / 2, -hessian / 2)
