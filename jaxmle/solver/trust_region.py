"""The step that maximizes a quadratic model within a trust region.

Vectors have shape (p, *batch) and matrices (p, p, *batch). The information is the negative Hessian.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, put, select, take
from jaxmle.numerics.linalg import diagonal, eigh, identity, inverse_root, matvec, transpose

# The most that one step changes a constrained coordinate: a factor of 55 in a positive parameter.
LONGEST_LOG_STEP = 4.0
# Below this decrement, a direction of negative curvature is a way off a saddle and not a passing effect.
NEAR_STATIONARY = 1e-6
# Of the search for the damping that puts a step on the edge of the region. It need not be exact.
DAMPING_ITERATIONS = 2


class Step(NamedTuple):
    """A proposed move of the coordinates, and what the quadratic model says of it."""

    step: Array
    length: Array  # in the scaled coordinates of the trust region
    predicted: Array  # the gain that the model promises
    is_newton: Array  # whether it is taken whole, without damping or shortening
    leaves_saddle: Array  # whether it follows negative curvature away from a stationary point
    root: Array  # W with W W' the inverse of the information, or of its absolute value
    decrement: Array  # the squared length of the Newton step, in standard errors
    scale: Array  # of each coordinate: the region is a ball in `scale * step`


def propose(
    gradient: Array, information: Array, scale: Array, radius: Array, constrained: Array, root: Array | None = None
) -> Step:
    """Take Newton's step where it fits in the region, and pay for an eigendecomposition only where it does not.

    `scale` is a lower limit on each coordinate's scale, kept from the last step. No `constrained` coordinate moves by
    more than `LONGEST_LOG_STEP`. `root` is that of the inverse information, if it is known.
    """
    xp = namespace(gradient, information, scale)
    scale = xp.maximum(scale, xp.sqrt(abs(diagonal(information))))
    scale = xp.where(scale > 0, scale, xp.where(gradient == 0, 1, abs(gradient)))
    if len(gradient) <= 2:
        return _constrained_step(gradient, information, scale, radius, constrained)
    root = inverse_root(information) if root is None else root
    whitened = matvec(transpose(root), gradient)
    step, decrement = matvec(root, whitened), (whitened**2).sum(0)
    length = _norm(scale * step)
    fits = (length <= radius) & ~(constrained & (abs(step) > LONGEST_LOG_STEP)).any(0)
    newton = Step(step, length, decrement / 2, fits, xp.zeros_like(fits), root, decrement, scale)

    if xp is np and fits.all():
        return newton
    if xp is np:
        problem = gradient, information, scale, radius, constrained
        if not fits.any():
            return _constrained_step(*problem)
        rest = np.flatnonzero(~fits)
        return put(newton, rest, _constrained_step(*take(problem, rest)))

    def careful() -> Step:
        # LAPACK is quick on the identity, which stands in for the problems that are done.
        remaining = xp.where(fits, identity(information), information)
        return select(fits, newton, _constrained_step(gradient, remaining, scale, radius, constrained))

    return jax.lax.cond(fits.all(), lambda: newton, careful)


def _constrained_step(gradient: Array, information: Array, scale: Array, radius: Array, constrained: Array) -> Step:
    """Damp Newton's step until it about fits in the region, with the information's eigenvalues made positive."""
    xp, eps = namespace(gradient, information, scale), np.finfo(gradient.dtype).eps
    scaled = information / scale / scale[:, None]
    values, vectors = eigh(scaled)
    rounding = eps * matvec(transpose(vectors**2), abs(diagonal(scaled))) + eps**4
    curvature = xp.maximum(abs(values), rounding)
    slope = matvec(transpose(vectors), gradient / scale)
    decrement = (slope**2 / curvature).sum(0)
    is_definite = (values > rounding).all(0)
    radius = xp.where(xp.isfinite(radius) | is_definite, radius, xp.maximum(1, _norm(slope / xp.maximum(curvature, 1))))

    # Newton's method on 1 / length - 1 / radius, which is nearly linear in the damping (Moré and Sorensen, 1983).
    damping = xp.maximum(0, (abs(slope) / radius - curvature).max(0))
    for _ in range(DAMPING_ITERATIONS):
        move = slope / (curvature + damping)
        excess = _norm(move) / radius - 1
        damping += xp.where(excess > 0, excess * (move**2).sum(0) / (move**2 / (curvature + damping)).sum(0), 0)

    # On a saddle there is no slope to follow, so go along the most negative curvature.
    lowest = values.min(0)
    leaves = (decrement < NEAR_STATIONARY) & (-lowest > xp.maximum(xp.sqrt(eps) * curvature.max(0), 1e3 * _norm(slope)))
    escape = xp.where(values == lowest, xp.where(slope < 0, -radius, radius), 0)
    move = xp.where(leaves, escape, slope / (curvature + damping))
    step = matvec(vectors, move) / scale
    excess = xp.maximum(1, xp.where(constrained, abs(step) / LONGEST_LOG_STEP, 0).max(0))
    move = move / excess
    return Step(
        step=step / excess,
        length=_norm(move),
        predicted=(slope * move - xp.where(leaves, values, curvature) * move**2 / 2).sum(0),
        is_newton=(damping == 0) & (excess == 1) & ~leaves,
        leaves_saddle=leaves,
        root=vectors / scale[:, None] / xp.sqrt(curvature),
        decrement=decrement,
        scale=scale * xp.sqrt(xp.maximum(1, matvec(vectors**2, curvature))),
    )


def _norm(vector: Array) -> Array:
    return namespace(vector).sqrt((vector**2).sum(0))
