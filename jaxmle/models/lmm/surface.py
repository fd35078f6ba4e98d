"""The likelihood of a mixed model with nothing profiled out, which is what a profile of any one parameter needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from jaxmle.inference.ends import Surfaces, Work
from jaxmle.inference.profile import Surface
from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.likelihood import expand
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.inverse import invert
from jaxmle.running.blocks import in_blocks
from jaxmle.solver.newton import Point, new_task
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm

# Keeps the slope of a standard deviation finite at zero; a share of sigma^2.
_TINY = 1e-60
_BLOCK_NUMBERS = 2**21


def surface(model: "Lmm", y: np.ndarray, maximum: Maximum, refit: Callable[..., Any]) -> Surface:
    """The coordinates are the reduced response's coefficients and log sigma, then theta. `refit` takes axes, theta."""
    reduction, (rows, columns), p = model.reduction, model.reduction.layout.entries, len(maximum.coef)
    z, parts, own = jax.tree.map(
        lambda leaf: leaf[0], _reduce(model, y[None], jax.tree.map(lambda leaf: leaf[None], maximum))
    )
    data, quantities = replace(reduction.reduced(*parts, False), axes=own[0]), _quantities(model)
    loglik = compiled(_loglik).given(data, calls=100)
    floor = np.pad(0.05 * np.sqrt(reduction.sampling[rows]) * (rows == columns), (p + 1, 0))
    return Surface(
        lambda z, _: loglik(z),
        new_task(np.where(abs(z) < floor, 10 * floor, z), 0),
        z,
        lambda z: quantities(z, *own),
        lambda z: refit(axes=own[0], theta=z[p + 1 :]),
        floor,
    )


def on_surfaces(model: "Lmm", Y: np.ndarray, maxima: Maximum, reml: bool, work: Work) -> np.ndarray:
    """What `work` gives for each response, in blocks."""
    reduction, quantities = model.reduction, _quantities(model)
    mapped = jax.tree.map(lambda leaf: leaf is True, replace(reduction.reduced(True, True, True, reml), axes=True))
    numbers = Y.shape[1] + reduction.matrix.fronts.size + (maxima.coef[0].size + maxima.root[0].size) ** 2

    def block(members: np.ndarray, device: Any) -> np.ndarray:
        z, parts, own = _reduce(model, Y[members], jax.tree.map(lambda leaf: leaf[members], maxima))
        loglik = Batch(compiled(_loglik), replace(reduction.reduced(*parts, reml), axes=own[0]), mapped, device)
        evaluate = lambda task: loglik(task.dataset, task.z)
        return work(Surfaces(members, evaluate, new_task(z.T, 0), None, quantities, own))

    blocks = np.array_split(np.arange(len(Y)), min(len(Y), 1 + len(Y) * numbers // _BLOCK_NUMBERS))
    return in_blocks(((members, partial(block, members)) for members in blocks), len(Y))


def _reduce(model: "Lmm", Y: np.ndarray, maxima: Maximum) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """For each response: its coordinates, what the likelihood needs of it, and what the parameters need."""
    layout, (fronts, side, corner, shift, scale, *_) = model.reduction.layout, model.reduction.responses(Y)
    axes, theta = principal_axes(
        layout, maxima.root @ maxima.root.mT / maxima.variance[:, None, None], np.zeros(layout.size)
    )
    z = np.column_stack([(maxima.coef - shift) / scale[:, None], np.log(maxima.variance / scale**2) / 2, theta])
    return z, [fronts, side, corner], [axes, shift, scale]


def _quantities(model: "Lmm") -> Callable[..., jax.Array]:
    layout, p = model.reduction.layout, model.frame.mean.fixed.rank
    terms = sorted(model.term_spans, key=lambda pair: pair[1].start)
    to_user = linalg.block_diag(np.eye(0), *(term.design.transform for term, _ in terms))
    lengths = np.linalg.norm(to_user, axis=1)
    spans = [np.arange(span.start, span.stop) for _, span in model.term_spans]
    pairs = [(span[i], span[j]) for span in spans for i, j in zip(*np.tril_indices(len(span), -1), strict=True)]
    effects, (first, second) = np.concatenate([np.zeros(0, int), *spans]), np.array(pairs, int).reshape(-1, 2).T

    def quantities(z: jax.Array, axes: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
        sigma = scale * jnp.exp(z[p])
        root = to_user / lengths[:, None] @ layout.root(z[p + 1 :], axes)
        sd = jnp.sqrt((root**2).sum(1) + _TINY)
        cor = (root[first] * root[second]).sum(1) / sd[first] / sd[second]
        coef = model.frame.mean.fixed.transform @ (shift + scale * z[:p])
        return jnp.concatenate([coef, sigma[None] * np.sqrt(model.mean_weight), (sigma * lengths * sd)[effects], cor])

    return quantities


def _loglik(z: jax.Array, data: Reduced) -> Point:
    """Up to a constant. Only the curvature in theta needs more than the slopes of the log det and the Gram matrix."""
    p = len(z) - len(data.layout.entries[0]) - 1
    theta = z[p + 1 :]
    logdet, gram, logdet_slopes, gram_slopes, nearby = expand(theta, data)
    fixed_logdet, inverse = invert(gram[:p, :p])
    count, variance, residual = data.nrows - data.reml * p, jnp.exp(2 * z[p]), jnp.append(-z[:p], 1.0)
    weights = jnp.outer(residual, residual) / variance + data.reml * jnp.pad(inverse, (0, 1))
    # Halves of the slopes of the sum of squares in the coefficients, and its slopes in theta.
    pull, pulls = gram @ residual / variance, gram_slopes @ residual / variance
    squares, growth, moved = pull @ residual, pulls @ residual, inverse @ gram_slopes[:, :p, :p]
    of_theta = jax.hessian(nearby)(theta, weights) - data.reml * jnp.einsum("iab,jba->ij", moved, moved)
    deviance = logdet + data.reml * fixed_logdet + 2 * count * z[p] + squares
    gradient = jnp.hstack([pull[:p], squares - count, -(logdet_slopes + (gram_slopes * weights).sum((1, 2))) / 2])
    information = jnp.block(
        [
            [gram[:p, :p] / variance, 2 * pull[:p, None], -pulls[:, :p].T],
            [2 * pull[None, :p], 2 * squares[None, None], -growth[None]],
            [-pulls[:, :p], -growth[:, None], of_theta / 2],
        ]
    )
    return Point(-deviance / 2, gradient, -information)
