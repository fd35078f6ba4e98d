"""Laplace's approximation to the integral over the inner coordinates: REML's fixed effects and the latents.

With F the joint log-likelihood, u(t) its mode in the inner coordinates at outer ones t, and N = -F_uu there,

    L(t) = F(u(t), t) - log det N / 2 + q log(2 pi) / 2.

The derivatives of L need u(t) to second order, and N along that path. Every quantity is linear in F, so it is a
sum over parts of the data, and a stream serves as well as an array. N is dense here; `laplace`
uses its structure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, take
from jaxmle.numerics.linalg import diagonal, identity, inverse_root, matmul, matvec, transpose
from jaxmle.objective.terms import WORKING_SIZE, Part, map_within
from jaxmle.solver.climbing import climb, climb_each
from jaxmle.solver.implicit import follow_maximum
from jaxmle.solver.newton import Point, has_saturated, is_resolved, new_task
from jaxmle.solver.status import INTERIOR, INVALID

MOST_INNER_STEPS = 200

# total(function, *arguments) adds function(part, *arguments) over the parts of the joint log-likelihood.
Total = Callable[..., Any]


class Mode(NamedTuple):
    """The conditional mode of the inner coordinates, their variances, and the fixed effects' covariance.

    The variances are infinite where a search from a valid start found no mode.
    """

    z: Array
    variance: Array
    covariance: Array


def marginalize(total: Total, outer: Array, previous: Mode, differentiable: bool = False) -> Point:
    """The marginal objective, NaN where the inner maximum is not found. `previous` gives a warm start.

    On the host, all may have a last axis of datasets.
    """
    xp, size = namespace(outer, previous), len(outer)

    def joint(z: Array, _: Any = ()) -> Point:
        return Point(*total(Part.derivatives, z))

    start = xp.concatenate([outer, previous.z])
    task = new_task(start, MOST_INNER_STEPS, held=np.arange(len(start)).reshape(-1, *[1] * (start.ndim - 1)) < size)
    if differentiable:
        inner = climb(lambda z, _: jax.lax.stop_gradient(joint(z)), jax.lax.stop_gradient(task), exacting=True)
        mode = follow_maximum(lambda u: joint(xp.concatenate([outer, u])).gradient[size:], inner.z[size:])
        z = xp.concatenate([outer, mode])
        value, gradient, hessian, _ = joint(z)
    else:
        inner = climb(joint, task, True) if start.ndim == 1 else climb_each(partial(_some, joint, start), task, True)
        z, (value, gradient, hessian, _) = inner.z, inner.point

    root = inverse_root(-hessian[size:, size:])
    covariance, count = matmul(root, transpose(root)), len(root)
    eye = xp.broadcast_to(identity(hessian[:size, :size]), hessian[:size, :size].shape)
    path = xp.concatenate([eye, matmul(root, matmul(transpose(root), hessian[size:, :size]))])
    bend = total(_second_change_of_gradient, z, path)
    bend = xp.einsum("ij...,jkl...->ikl...", root, xp.einsum("ji...,jkl...->ikl...", root, bend))
    trace, change, second_trace = total(_whitened_information, z, path, bend, root)

    # The whitened information is the identity but for the inner climb's last correction, which `trace` restores.
    value = value + xp.log(diagonal(root)).sum(0) - (trace - count) / 2 + count * np.log(2 * np.pi) / 2
    gradient = matvec(transpose(path), gradient) - xp.trace(change) / 2
    hessian = matmul(hessian[:size], path) + (xp.einsum("ijk...,jil...->kl...", change, change) - second_trace) / 2

    is_found = (inner.outcome == INTERIOR) & is_resolved(task, inner) & ~has_saturated(inner)
    variance, effects = (
        xp.where(is_found | (inner.outcome == INVALID), diagonal(covariance), np.inf),
        len(previous.covariance),
    )
    mode = Mode(z[size:], variance, covariance[:effects, :effects])
    return Point(xp.where(is_found, value, np.nan).astype(z.dtype), gradient, (hessian + transpose(hessian)) / 2, mode)


def _some(joint: Callable[[Array], Point], like: np.ndarray, members: np.ndarray, z: np.ndarray, _: Any) -> Point:
    """`joint` for some datasets. The sums skip those whose point is NaN."""
    every = np.full_like(like, np.nan)
    every[:, members] = z
    return take(joint(every), members)


def map_sparing(function: Callable[[Array], Any], items: Array, size_of_each: int) -> Any:
    """`map_within`, whose reverse pass repeats each turn rather than store them all."""
    size_of_each *= int(np.clip(len(items) // 4, 1, 16))  # Many items go in narrower turns, which stay in the cache.
    is_large = len(items) > 1 and len(items) * size_of_each > WORKING_SIZE
    return map_within(jax.checkpoint(function, prevent_cse=False) if is_large else function, items, size_of_each)


def _expand(function: Callable[[Array], Array], size: int, dtype: Any) -> tuple[Array, Array, Array]:
    """A function's value and first two derivatives at zero, the directions last."""

    def with_slope(delta: Array) -> tuple[Array, tuple[Array, Array]]:
        slope, value = jax.jacfwd(lambda delta: (function(delta),) * 2, has_aux=True)(delta)
        return slope, (value, slope)

    second, (value, first) = jax.jacfwd(with_slope, has_aux=True)(jnp.zeros(size, dtype))
    return value, first, second


def _second_change_of_gradient(part: Part, z: Array, path: Array) -> Array:
    """The second derivative of F_u along the straight path; the mode bends by N⁻¹ times it."""
    size = path.shape[1]
    return _expand(lambda delta: part.slope(z + path @ delta)[1][size:], size, z.dtype)[2]


def _whitened_information(part: Part, z: Array, path: Array, bend: Array, root: Array) -> tuple[Array, Array, Array]:
    """Of A = root' N root along the bent path: its trace, its derivative, and its second derivative's trace."""
    size = path.shape[1]

    def expand_column(column: Array) -> tuple[Array, Array, Array]:
        def information_times_column(delta: Array) -> Array:
            point = z + path @ delta + jnp.pad(bend @ delta @ delta / 2, (size, 0))
            return -part.curvature(point, jnp.pad(column, (size, 0)))[size:]

        value, first, second = _expand(information_times_column, size, z.dtype)
        return column @ value, root.T @ first, jnp.tensordot(column, second, 1)

    own, change, second_diagonal = map_within(expand_column, root.T, part.terms.largest * max(1, size) ** 2)
    return own.sum(), change, second_diagonal.sum(0)
