"""A sparse positive definite matrix, known through its products with a few vectors of zeros and ones.

Unknowns of one colour share a vector. They are chosen so that each entry that elimination needs stands alone in some
product. `products` has a row for each colour, and the border's colours come last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.banded import eliminate_chain
from jaxmle.numerics.blocked import BlockMatrix, Remainder, Tier, eliminate, invert_blocks
from jaxmle.numerics.inverse import invert


class Pattern(NamedTuple):
    """Nested tiers of blocks or one chain of them, and a dense border. An index past the end is padding."""

    colour: Array  # of each unknown
    members: tuple[Array, ...]  # of each tier (width, nodes), or of the chain (width, steps, segments)
    parents: tuple[Array, ...]  # each node's node in the next tier
    border: Array

    @property
    def is_chain(self) -> bool:
        return bool(self.members) and self.members[0].ndim == 3

    @property
    def colours(self) -> int:
        """A chain's nodes take three sets of colours in turn."""
        return sum(map(len, self.members)) * (3 if self.is_chain else 1) + len(self.border)

    def seed(self, colour: Array) -> Array:
        return (self.colour == colour).astype(float)

    def diagonal(self, products: Array) -> Array:
        return (products * self.seed(np.arange(self.colours)[:, None])).sum(0)

    def add_diagonal(self, products: Array, diagonal: Array) -> Array:
        return products + diagonal * self.seed(np.arange(self.colours)[:, None])


class Factored(NamedTuple):
    """All NaN unless the matrix is positive definite."""

    logdet: Array
    border_inverse: Array  # the border's block of the inverse
    quadratic: Array  # the sum of r' N⁻¹ r over the right-hand sides


def factor(pattern: Pattern, products: Array, sides: Array | None = None) -> Factored:
    """Eliminate, with each row of `sides` as one more shared column."""
    sides = products[:0] if sides is None else sides
    shared = jnp.concatenate([products[len(products) - len(pattern.border) :], sides])
    corner = jnp.pad(shared[:, pattern.border], ((0, 0), (0, len(sides))))
    logdet, rest = (_of_chain if pattern.is_chain else _of_tiers)(pattern, products, shared, corner)
    size = len(rest) - len(sides)
    quadratic, inverse = -jnp.trace(rest[size:, size:]), rest[:0, :0]
    if size:
        dense_logdet, inverse = _invert(rest[:size, :size])
        logdet, quadratic = logdet + dense_logdet, quadratic + (rest[size:, :size] @ inverse * rest[size:, :size]).sum()
    first = size - len(pattern.border)
    return Factored(logdet, inverse[first:, first:], quadratic)


def solve(pattern: Pattern, products: Array, sides: Array) -> tuple[Array, Array]:
    """N⁻¹ times each row of `sides`, and the log-determinant. Back substitution is elimination in reverse mode."""

    def half_quadratic(sides: Array) -> tuple[Array, Array]:
        found = factor(pattern, products, sides)
        return found.quadratic / 2, found.logdet

    return jax.grad(half_quadratic, has_aux=True)(sides)


def tier_rows(members: Array, columns: Array) -> Array:
    """The entries (width, columns, nodes) of a tier's rows, given its own columns first. Padding is the identity."""
    identity = np.eye(len(members), len(columns)).reshape(len(members), len(columns), *[1] * (members.ndim - 1))
    return jnp.where(members[:, None] < columns.shape[1], _entries(members, columns), identity)


def _entries(members: Array, columns: Array) -> Array:
    return columns.at[:, members].get(mode="fill", fill_value=0, wrap_negative_indices=False).swapaxes(0, 1)


def _of_tiers(pattern: Pattern, products: Array, shared: Array, corner: Array) -> tuple[Array, Array]:
    path, rows, tiers = len(products) - len(pattern.border), [], []
    columns = jnp.concatenate([products[:path], shared])
    for members, parent in zip(pattern.members, (*pattern.parents, None), strict=True):
        width, count = members.shape
        rows.append(tier_rows(members, columns))
        tiers.append(Tier(count, width, parent, None, None, None, None))
        columns = columns[width:]

    def pivot(_: int, blocks: Array) -> tuple[Array, Array]:
        logdet, inverse = invert_blocks(blocks)
        return logdet, -inverse

    empty = BlockMatrix(jnp.zeros((path, *rows[0].shape[1:])), None, Remainder(corner[:0], corner[:0], corner))
    logdet, remainder = eliminate(empty, tiers, pivot, rows)
    return logdet, remainder.corner


def _of_chain(pattern: Pattern, products: Array, shared: Array, corner: Array) -> tuple[Array, Array]:
    (members,) = pattern.members
    width, steps, segments = members.shape
    turn = (jnp.arange(steps)[:, None] + steps * jnp.arange(segments)) % 3
    by_turn = [tier_rows(members, products[k * width : (k + 1) * width]) for k in range(3)]
    blocks, onward = (jax.lax.select_n(jnp.broadcast_to(k, by_turn[0].shape), *by_turn) for k in (turn, (turn + 1) % 3))
    onward = jnp.where(members[:, None] < products.shape[1], onward, 0)
    return eliminate_chain(blocks, onward, _entries(members, shared), corner)


_invert = jax.custom_jvp(invert)


@_invert.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    logdet, inverse = _invert(*primals)
    return (logdet, inverse), ((inverse * tangents[0]).sum(), -inverse @ tangents[0] @ inverse)
