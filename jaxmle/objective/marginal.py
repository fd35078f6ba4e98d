"""Laplace's approximation to the integral over the inner coordinates: REML's fixed effects and the latents.

With F the joint log-likelihood, u(t) its mode in the inner coordinates at outer ones t, and N = -F_uu there,

    L(t) = F(u(t), t) - log det N / 2 + q log(2 pi) / 2.

Let A be N whitened at the present point, v = N⁻¹ (-tr A / 2)_u, and S = F - tr A / 2 + v' F_u. Along the tangent of
u(t), the implicit function theorem gives exactly

    L' = S'    and    L''_kl = S''_kl + tr(A'_k A'_l) / 2.

S and A are linear in F, so they are sums over parts of the data, and a stream serves as well as an array. What depends
on t alone, such as the factor of a dense covariance, is differentiated once, not for each column of N. N is dense here;
`laplace` uses its structure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, take
from jaxmle.numerics.linalg import diagonal, inverse_root, matmul, transpose
from jaxmle.objective.terms import SumPart, map_within
from jaxmle.policy import policy
from jaxmle.solver.climbing import climb, climb_each
from jaxmle.solver.implicit import follow_maximum
from jaxmle.solver.newton import Point, has_saturated, is_resolved, new_task
from jaxmle.solver.status import INTERIOR, INVALID

MOST_INNER_STEPS = 200

# total(function, *arguments) adds function(part, *arguments) over the parts of the joint log-likelihood.
SumOverParts = Callable[..., Any]


class Mode(NamedTuple):
    """The conditional mode of the inner coordinates, their variances, and the fixed effects' covariance.

    The variances are infinite where a search from a valid start found no mode.
    """

    z: Array
    variance: Array
    covariance: Array


def marginalize(total: SumOverParts, outer: Array, previous: Mode, differentiable: bool = False) -> Point:
    """The marginal objective at the `outer` coordinates, with its gradient and Hessian, and the mode as `aux`.

    The value is NaN where the inner maximum is not found. `previous` gives a warm start. If `differentiable`, JAX can
    differentiate the result through the mode. On the host, all may have a last axis of datasets.
    """
    xp, task = namespace(outer, previous), new_task(previous.z, MOST_INNER_STEPS)

    def conditional(u: Array, _: Any = ()) -> Point:
        return Point(*total(_conditional, u, outer))

    if differentiable:
        inner = climb(lambda u, _: jax.lax.stop_gradient(conditional(u)), jax.lax.stop_gradient(task), exacting=True)
        u = follow_maximum(lambda u: conditional(u).gradient, inner.z)
        root = inverse_root(-conditional(u).hessian)
    else:
        if previous.z.ndim > 1:
            inner = climb_each(partial(_evaluate_members, conditional, task.z), task, True)
        else:
            inner = climb(conditional, task, True)
        u, root = inner.z, inverse_root(-inner.point.hessian)

    def solve(sides: Array) -> Array:
        return matmul(root, matmul(transpose(root), sides))

    cross, trace_slope = total(_first_changes, u, outer, root)
    adjoint = solve(trace_slope[:, None])[:, 0] / -2
    value, gradient, hessian, change = total(_expansion, u, outer, root, solve(cross), adjoint)
    # The whitened information is the identity but for the inner climb's last correction, which its trace restores.
    value = value + xp.log(diagonal(root)).sum(0) + len(root) * (1 + np.log(2 * np.pi)) / 2
    hessian = hessian + xp.einsum("ijk...,jil...->kl...", change, change) / 2

    is_found = (inner.outcome == INTERIOR) & is_resolved(task, inner) & ~has_saturated(inner)
    fixed = root[: len(previous.covariance)]
    variance = xp.where(is_found | (inner.outcome == INVALID), (root**2).sum(1), np.inf)
    mode = Mode(u, variance, matmul(fixed, transpose(fixed)))
    return Point(xp.where(is_found, value, np.nan).astype(u.dtype), gradient, (hessian + transpose(hessian)) / 2, mode)


def _evaluate_members(
    evaluate: Callable[[Array], Point], like: np.ndarray, members: np.ndarray, u: np.ndarray, _: Any
) -> Point:
    """Evaluate for some datasets. The sums skip those whose point is NaN."""
    every = np.full_like(like, np.nan)
    every[:, members] = u
    return take(evaluate(every), members)


def map_sparing(function: Callable[[Array], Any], items: Array, size_of_each: int) -> Any:
    """As `map_within`, but the reverse pass computes each batch again rather than store them all."""
    size_of_each *= int(np.clip(len(items) // 4, 1, 16))  # Many items go in narrower batches, which stay in the cache.
    is_large = len(items) > 1 and len(items) * size_of_each > policy().working_numbers
    return map_within(jax.checkpoint(function, prevent_cse=False) if is_large else function, items, size_of_each)


def _conditional(part: SumPart, u: Array, t: Array) -> tuple[Array, Array, Array]:
    """The joint log-likelihood, with its gradient and Hessian in u at a fixed t."""
    return part.given(t).derivatives(u)


def _whitened(part: SumPart, u: Array, root: Array, directions: int) -> Array:
    """A = root' N root, for a part whose outer coordinates are given."""
    products = map_sparing(partial(part.curvature, u), root.T, part.terms.largest * (1 + directions))
    return -products @ root


def _first_changes(part: SumPart, u: Array, t: Array, root: Array) -> tuple[Array, Array]:
    """F_ut, and the slope of A's trace in u."""
    in_t = jax.jacrev if "custom_vjp_call" in part.terms.uses else jax.jacfwd
    cross = in_t(lambda t: part.given(t).slope(u)[1])(t)
    return cross, part.gradient(lambda u: (jnp.trace(_whitened(part.given(t), u, root, 0)), ()), u)[0]


def _expansion(part: SumPart, u: Array, t: Array, root: Array, path: Array, adjoint: Array) -> tuple[Array, ...]:
    """Along the tangent of the mode's path: S with its first two derivatives, and the first of A."""

    def lagrangian(delta: Array) -> tuple[Array, tuple[Array, Array]]:
        moved, at = part.given(t + delta), u + path @ delta
        (value, slope), whitened = moved.slope(at), _whitened(moved, at, root, len(t))
        value += adjoint @ slope - jnp.trace(whitened) / 2
        return value, (value, whitened)

    def slopes(delta: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        gradient, (value, whitened) = part.gradient(lagrangian, delta)
        return (gradient, whitened), (value, gradient)

    (hessian, change), (value, gradient) = jax.jacfwd(slopes, has_aux=True)(jnp.zeros_like(t))
    return value, gradient, hessian, change
