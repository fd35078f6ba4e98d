"""The crossed factors, which stay dense after the nested ones are eliminated.

Autodiff through a dense factorization would cost several products of large matrices per parameter. This second-order
expansion costs one per parameter of the nested factors, and none for the crossed factors' own.

In effects scaled to unit variance at the point of expansion, let A and B be the border and side of the remainder,
C = (I + A)^-1, R = I - C and U = CB. When A and B change by dA and dB, and the effects' covariance by D:

    log det  gains  tr(C dA) + tr(R D) - tr(C dA C dA) / 2 - tr(R D R D) / 2 + tr(C dA C D)
    Gram     gains  U'dA U - U'dB - dB'U - U'DU - r'Cr - r'Ct - t'Cr + t'Rt,    where r = dB - dA U and t = DU.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.models.lmm.expansion import Expansion, Reduced, eliminate_nested
from jaxmle.numerics.inverse import invert
from jaxmle.numerics.linalg import eigh

# Stands for a zero standard deviation. It is too small to change a sum, and cancels exactly from products.
_TINY = 1e-40


def expand_crossed(centre: jax.Array, data: Reduced) -> Expansion:
    layout, tiers = data.layout, len(data.tiers)
    first = int(np.searchsorted(layout.entries[0], layout.spans[tiers].start))  # theta[first:] is the crossed factors'
    effects = _Effects([sum(widths) for widths in layout.widths[tiers:]], layout.counts[tiers:])
    starts = data.roots(centre)[tiers:]
    scales, unscales = zip(*map(_scaling, starts), strict=True)

    def changes(theta: jax.Array) -> list[jax.Array]:
        result = []
        for unscale, root, start in zip(unscales, data.roots(theta)[tiers:], starts, strict=True):
            before, shift = unscale @ start, unscale @ (root - start)
            result.append(before @ shift.T + shift @ before.T + shift @ shift.T)
        return result

    def scaled(theta: jax.Array) -> tuple[jax.Array, ...]:
        logdet, (border, side, corner) = eliminate_nested(theta, data)
        return logdet, effects.sandwich(scales, border), effects.apply(scales, side), corner

    (logdet, border, side, corner), differential = jax.linearize(scaled, centre)
    unit = jnp.eye(len(border), dtype=bool)
    dense_logdet, kept = invert(border + unit)
    removed = jnp.where(unit, (kept * border).sum(axis=1), -kept)  # 1 - C would cancel where a variance is tiny.
    modes = kept @ side
    # One step of refinement: the explicit inverse alone is too coarse when the levels differ greatly.
    modes += kept @ (side - modes - border @ modes)

    def along(direction: jax.Array) -> tuple[Any, ...]:
        logdet, border, side, corner = differential(direction)
        moved, pull = kept @ border, side - border @ modes
        mixed = [(a[:, None] * b).sum(axis=(2, 3)) for a, b in zip(*map(effects.split, (moved, kept)), strict=True)]
        return logdet + jnp.diagonal(moved).sum(), corner - modes.T @ pull - side.T @ modes, moved, mixed, pull

    logdet_slopes, gram_slopes, moved, mixed_curvature, pulls = jax.lax.map(along, jnp.eye(first, len(centre)))
    blocks = [effects.split(rows, axis=2) for rows in effects.split(removed)]
    traces = [jnp.diagonal(row[k], axis1=1, axis2=3).sum(axis=-1) for k, row in enumerate(blocks)]
    outers = [jnp.einsum("ajk,bjl->abkl", part, part) for part in effects.split(modes)]
    slopes = [jnp.moveaxis(slope, -1, 0)[first:] for slope in jax.jacfwd(changes)(centre)]

    nested_curvature = jnp.einsum("iab,jba->ij", moved, moved)
    crossed_curvature = [[jnp.einsum("ajck,bjdk->abcd", block, block) for block in row] for row in blocks]
    transposed = [scale.T for scale in scales]
    plain_kept, plain_modes = effects.sandwich(transposed, kept), effects.apply(transposed, modes)
    kept_pulls = jnp.einsum("ab,ibk->iak", kept, pulls)

    def nearby(theta: jax.Array, weights: jax.Array) -> jax.Array:
        total, remainder = eliminate_nested(theta, data)
        weighted = plain_modes @ (weights + weights.T) / 2
        total += (remainder.border * (plain_kept + weighted @ plain_modes.T)).sum()
        total += (remainder.corner * weights).sum() - 2 * (remainder.side * weighted).sum()

        step, crossed = (theta - centre)[:first], changes(theta)
        total -= step @ nested_curvature @ step / 2
        for change, trace, mixed, row in zip(crossed, traces, mixed_curvature, crossed_curvature, strict=True):
            slope = trace + jnp.tensordot(step, mixed, 1)
            slope -= sum(jnp.tensordot(curvature, other) for curvature, other in zip(row, crossed, strict=True)) / 2
            total += (change * slope).sum()
        pull, kept_pull = jnp.tensordot(step, pulls, 1), jnp.tensordot(step, kept_pulls, 1)
        push = effects.apply(crossed, modes)
        gain = push.T @ (removed @ push - modes - 2 * kept_pull) - pull.T @ kept_pull
        return total + (gain * (weights + weights.T)).sum() / 2

    return Expansion(
        logdet + dense_logdet,
        corner - side.T @ modes,
        jnp.concatenate([logdet_slopes, sum(map(jnp.tensordot, slopes, traces))]),
        jnp.concatenate([gram_slopes, -sum(map(jnp.tensordot, slopes, outers))]),
        nearby,
    )


def _scaling(root: jax.Array) -> tuple[jax.Array, jax.Array]:
    """F' and F^-1, where F F' = root root' and the columns of F are orthogonal, so that each has a size of its own."""
    axes = eigh(root @ root.T)[1]
    lengths = jnp.maximum(jnp.linalg.norm(axes.T @ root, axis=1), _TINY)
    return (axes * lengths).T, (axes / lengths).T


class _Effects:
    """An axis of effects that runs through the factors, and within each through its columns and then its levels."""

    def __init__(self, widths: Sequence[int], counts: Sequence[int]) -> None:
        self.shapes = list(zip(widths, counts, strict=True))
        self.starts = np.cumsum([0, *(width * count for width, count in self.shapes)])

    def split(self, array: jax.Array, axis: int = 0) -> list[jax.Array]:
        """Each factor's part, with that axis unfolded into (width, count)."""
        parts = jnp.split(array, self.starts[1:-1], axis)
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        return [part.reshape(*before, *shape, *after) for part, shape in zip(parts, self.shapes, strict=True)]

    def apply(self, matrices: Sequence[jax.Array], array: jax.Array, axis: int = 0) -> jax.Array:
        """Multiplies the effects of every level by its factor's small matrix."""
        if all(width == 1 for width, _ in self.shapes):
            diagonal = jnp.concatenate(
                [jnp.tile(m[0], count) for m, (_, count) in zip(matrices, self.shapes, strict=True)]
            )
            return array * jnp.expand_dims(diagonal, 1 - axis)
        pieces = [
            jnp.moveaxis(jnp.tensordot(matrix, part, (1, axis)), 0, axis).reshape(
                *array.shape[:axis], -1, *array.shape[axis + 1 :]
            )
            for matrix, part in zip(matrices, self.split(array, axis), strict=True)
        ]
        return jnp.concatenate(pieces, axis)

    def sandwich(self, matrices: Sequence[jax.Array], array: jax.Array) -> jax.Array:
        return self.apply(matrices, self.apply(matrices, array), axis=1)
