"""What the likelihood needs of V = I + Z Psi Z', with its first and second derivatives in theta.

That is log det V and the Gram matrix [X y]' V^-1 [X y]. Nested factors are eliminated tier by tier, under autodiff.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmle.models.lmm.layout import Layout
from jaxmle.numerics.blocked import BlockMatrix, Remainder, Tier, eliminate, invert_blocks, product, summed_product
from jaxmle.numerics.linalg import identity, matmul, transpose


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reduced:
    """All that the likelihood needs of the data; the shared columns of `matrix` are X and then y.

    Within each level of the first factor, its design is QR. That level's own rows of `matrix` hold R and Q' times the
    other columns, and all else in `matrix` is the cross-product of what Q leaves. So the first elimination only adds,
    and nothing cancels when the levels differ by far more than the rows within them.
    """

    layout: Layout = field(metadata={"static": True})
    tiers: tuple[Tier, ...]
    matrix: BlockMatrix
    axes: Any
    nrows: Any
    reml: Any

    def roots(self, theta: jax.Array) -> list[jax.Array]:
        """A square root of each factor's Psi."""
        root = self.layout.root(theta, self.axes)
        return [root[span, span] for span in self.layout.spans]


class Expansion(NamedTuple):
    """At some theta. `nearby(theta, weights)` has the same two derivatives there as log det + sum(weights * Gram)."""

    logdet: jax.Array
    gram: jax.Array
    logdet_slopes: jax.Array  # (theta,)
    gram_slopes: jax.Array  # (theta, p + 1, p + 1)
    nearby: Callable[[jax.Array, jax.Array], jax.Array]


def eliminate_nested(theta: jax.Array, data: Reduced) -> tuple[jax.Array, Remainder]:
    roots = data.roots(theta)

    def pivot(k: int, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        root = roots[k][..., None]
        if k == 0:
            return _first_pivot(root, blocks)
        logdet, inverse = invert_blocks(identity(blocks) + product(transpose(root), product(blocks, root)))
        return logdet, -product(product(root, inverse), transpose(root))

    return eliminate(data.matrix, data.tiers, pivot)


def _first_pivot(root: jax.Array, triangles: jax.Array) -> tuple[jax.Array, jax.Array]:
    scaled = product(triangles, root)
    return invert_blocks(identity(scaled) + product(scaled, transpose(scaled)))


def expand_nested(centre: jax.Array, data: Reduced) -> Expansion:
    def values(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        logdet, remainder = eliminate_nested(theta, data)
        return logdet, remainder.corner

    def nearby(theta: jax.Array, weights: jax.Array) -> jax.Array:
        logdet, gram = values(theta)
        return logdet + (weights * gram).sum()

    (logdet_slopes, gram_slopes), (logdet, gram) = jax.jacfwd(lambda t: (values(t),) * 2, has_aux=True)(centre)
    return Expansion(logdet, gram, logdet_slopes, jnp.moveaxis(gram_slopes, -1, 0), nearby)


def expand_single(centre: jax.Array, data: Reduced) -> Expansion:
    """One factor, in closed form: the levels are visited once, however many parameters there are.

    With T = Z'V^-1 Z and U = Z'V^-1 [X y] in a level, a change D in Psi adds tr(TD) - tr(TDTD) / 2 to the log det,
    and U'DTDU - U'DU to the Gram matrix.
    """
    fronts, q = data.matrix.fronts, data.layout.size
    cov = lambda theta: (root := data.roots(theta)[0]) @ root.T
    logdet, weight = _first_pivot(data.roots(centre)[0][..., None], fronts[:, :q])
    weighted = matmul(weight, fronts)
    gram = data.matrix.remainder.corner + summed_product(fronts, weighted)[q:, q:]
    both = matmul(transpose(fronts[:, :q]), weighted)  # T beside U
    trace, outer = both[:, :q].sum(axis=-1), jnp.einsum("akn,bln->abkl", both, both)[..., q:, q:]

    def nearby(theta: jax.Array, weights: jax.Array) -> jax.Array:
        pulled = jnp.einsum(
            "akl,aln->akn", jnp.broadcast_to(jnp.pad(weights, (q, 0)), (q, *(len(gram) + q,) * 2)), both
        )
        spread = matmul(pulled, transpose(both))
        curvature = jnp.einsum("adn,bcn->abcd", spread - both[:, :q] / 2, both[:, :q])
        change = cov(theta) - cov(centre)
        slope = trace - (outer * weights).sum(axis=(2, 3))
        return (change * (slope + (curvature * change).sum(axis=(2, 3)))).sum()

    slopes = jnp.moveaxis(jax.jacfwd(cov)(centre), -1, 0)
    return Expansion(logdet, gram, (slopes * trace).sum(axis=(1, 2)), -jnp.tensordot(slopes, outer), nearby)
