"""Block elimination of a symmetric matrix whose unknowns are nested groups, a sparse border and a few shared columns.

The unknowns come in tiers, finest first. A node of a tier has `width` unknowns. It is coupled to one node of each
later tier (its ancestors), to some columns of the border (its links) and to all shared columns. Eliminating a tier
changes nothing outside that pattern, so the work is linear in the nodes. Arrays keep the node axis last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.linalg import diagonal, inverse_root, matmul, transpose

# A scattered pair of links costs about as much as this many multiplications in a dense product.
_PAIR_COST = 150
MAX_ENTRIES = 100_000_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tier:
    """Where a tier's entries stand. Link i couples the node `node[i]` to the border column `column[i]`."""

    count: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    parent: Any  # Each node's node in the next tier; None in the last.
    node: Any
    column: Any
    parent_link: Any  # Each link's link in the next tier; None in the last.
    pairs: Any  # Two links that share a node, and their place in the border. None where a dense product is cheaper.


class Remainder(NamedTuple):
    """The matrix on the border and the shared columns."""

    border: Any  # (border, border)
    side: Any  # (border, shared)
    corner: Any  # (shared, shared)


class BlockMatrix(NamedTuple):
    """A sum over the first tier's nodes. With `path` the widths of a node and its ancestors, laid end to end:"""

    fronts: Any  # (path, path + shared, nodes)
    links: Any  # (path, links)
    remainder: Remainder


def analyse(
    parents: Sequence[np.ndarray], counts: Sequence[int], widths: Sequence[int], links: np.ndarray, border: int
) -> tuple[Tier, ...]:
    """The tiers of a pattern. `links` lists the first tier's, sorted, each as `node * border + column`."""
    tiers = []
    for k, (count, width) in enumerate(zip(counts, widths, strict=True)):
        node, column = (part.astype(np.int32) for part in np.divmod(links, max(border, 1)))
        parent = parent_link = None
        if k < len(parents):
            parent = parents[k].astype(np.int32)
            links, inverse = np.unique(parent[node].astype(np.int64) * border + column, return_inverse=True)
            parent_link = inverse.astype(np.int32)
        tiers.append(Tier(count, width, parent, node, column, parent_link, _pairs(node, column, count * width, border)))
    return tuple(tiers)


def _pairs(node: np.ndarray, column: np.ndarray, unknowns: int, border: int) -> tuple[np.ndarray, ...] | None:
    later = np.cumsum(np.bincount(node))[node] - np.arange(1, len(node) + 1)
    count, dense = int(later.sum()), unknowns * border
    if min(count, dense) > MAX_ENTRIES:
        raise ValueError(
            f"The crossing of the groups is too dense: it needs {min(count, dense):,} entries, "
            f"and the limit is {MAX_ENTRIES:,}."
        )
    if dense <= MAX_ENTRIES and (count > MAX_ENTRIES or count * _PAIR_COST >= dense * (border + _PAIR_COST)):
        return None
    own = np.arange(len(node), dtype=np.int32)
    skip = (own + 1 + later - np.cumsum(later)).astype(np.int32)
    second = np.arange(count, dtype=np.int32) + np.repeat(skip, later)
    return np.repeat(own, later), second, np.repeat(column * border, later) + column[second]


def eliminate(
    matrix: BlockMatrix,
    tiers: Sequence[Tier],
    pivot: Callable[[int, jax.Array], tuple[jax.Array, jax.Array]],
    own_rows: Sequence[jax.Array] = (),
) -> tuple[jax.Array, Remainder]:
    """The summed log-determinants of the tiers, and what they leave.

    `pivot(k, blocks)` gives the log-determinant of tier k's diagonal blocks and a weight W for each. With B the rest
    of a node's rows, B'WB is added to the later unknowns. For a Schur complement, W is minus the block's inverse.
    `own_rows` are entries that `matrix` leaves out: for each tier, the leading rows of its nodes' fronts.
    """
    fronts, links, (border, side, corner) = matrix
    total = jnp.zeros(())
    for k, tier in enumerate(tiers):
        q, path = tier.width, len(fronts)
        if own_rows:
            fronts += jnp.pad(own_rows[k], ((0, path - q), (0, 0), (0, 0)))
        logdet, weight = pivot(k, fronts[:q, :q])
        total += logdet
        ancestors, weighted = transpose(fronts[:q, q:path]), product(weight, fronts[:q, q:])
        corner += summed_product(weighted[:, path - q :], fronts[:q, path:])
        if len(border):
            own = links[:q, None]
            weighted_links = product(weight[..., tier.node], own)
            border += _border_update(tier, links[:q], weighted_links[:, 0], len(border))
            shared = (own * weighted[:, path - q :, tier.node]).sum(axis=0)
            side += _sum_by(shared, tier.column, len(side)).T
        if tier.parent is not None:
            above = tiers[k + 1]
            fronts = _sum_by(fronts[q:, q:] + product(ancestors, weighted), tier.parent, above.count)
            if len(border):
                links = links[q:] + product(ancestors[..., tier.node], weighted_links)[:, 0]
                links = _sum_by(links, tier.parent_link, len(above.node))
    return total, Remainder(border, side, corner)


def _border_update(tier: Tier, links: jax.Array, weighted: jax.Array, size: int) -> jax.Array:
    if tier.pairs is None:
        where = tier.node * size + tier.column
        left, right = (_sum_by(values, where, tier.count * size).reshape(-1, size) for values in (links, weighted))
        return left.T @ right
    first, second, place = tier.pairs
    values = sum(_take(a, first) * _take(b, second) for a, b in zip(links, weighted, strict=True))
    half = _sum_by(values, place, size**2).at[tier.column * (size + 1)].add((links * weighted).sum(axis=0) / 2)
    return half.reshape(size, size) + half.reshape(size, size).T


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_by(values: Any, index: jax.Array, count: int) -> jax.Array:
    zeros = jnp.zeros((*values.shape[:-1], count), values.dtype)
    return zeros.at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_jvp
def invert_blocks(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The summed log-determinant and the inverses of positive definite blocks (q, q, nodes)."""
    root = inverse_root(blocks)
    return -2 * jnp.log(diagonal(root)).sum(), matmul(root, transpose(root))


@invert_blocks.defjvp
def _invert_blocks_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    logdet, inverse = invert_blocks(*primals)
    (change,) = tangents
    return (logdet, inverse), ((inverse * change).sum(), -product(product(inverse, change), inverse))


def product(left: Any, right: Any) -> jax.Array:
    """`matmul` of small blocks in a form whose derivatives are small programs too."""
    return (left[:, :, None] * right[None]).sum(axis=1)


def summed_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """The sum over the nodes of left' right."""
    return jnp.einsum("ain,ajn->aij", left, right).sum(axis=0)
