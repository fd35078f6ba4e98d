"""Adaptive Gauss-Hermite quadrature, as a correction to Laplace's approximation for each independent block."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import inverse_root
from jaxmle.objective.joint import constants_apart
from jaxmle.objective.marginal import map_sparing
from jaxmle.tracing.program import Program

MOST_NODES, MOST_POINTS = 100, 10_000


class Blocks(NamedTuple):
    """The independent blocks of the latents, padded to one width. An index past the end is padding."""

    members: Array  # the latents (width, blocks)
    entries: Array  # the information's entry for each pair of them (width, width, blocks)
    owners: Sequence[Array]  # the block of each element of each summand


@immutable()
class BlockQuadrature:
    """The joint objective cut in two, so that all blocks can move at once and each one's gain can be read.

    `head` computes the summands, whose elements each belong to one block. `tail` adds them up.
    """

    nodes: int
    head: Program
    tail: Program

    def correction(
        self, blocks: Blocks, inputs: Sequence[Array], t: Array, u: Array, entries: Array, weights: Numeric = 1.0
    ) -> Array:
        """The logarithm of the integral over that of the Gaussian with the information `entries` at the mode `u`.

        Each block counts as often as `weights` say.
        """
        members, (width, count), latents = blocks.members, blocks.members.shape, len(u)
        eye = np.eye(width)[..., None]
        information = jnp.asarray(entries).at[blocks.entries].get(mode="fill", fill_value=0)
        # Entries off the diagonal come doubled, and padding is standard normal.
        root = inverse_root(jnp.where(members < latents, information * (1 + eye) / 2, eye))
        of_data, head = constants_apart(self.head)  # Or each node would compute them again.
        given = [*inputs, *of_data.run(inputs)]
        at_mode = head.run([t, u, *given])
        place = (
            jnp.zeros(latents, np.int32).at[members.ravel()].set(jnp.arange(members.size, dtype=np.int32), mode="drop")
        )

        def log_ratio(point: Array) -> Array:
            """For each block, the log of the integrand over the Gaussian, at a standard normal `point` (width,)."""
            shift = (root * point[:, None]).sum(1).ravel()[place]
            moved = head.run([t, u + shift, *given])
            # The tail is at most quadratic, so its slope at the midpoint gives the exact change.
            midpoint = [(a + b) / 2 for a, b in zip(moved, at_mode, strict=True)]
            slopes = jax.grad(lambda values: self.tail.run([t, *inputs, *values])[0])(midpoint)
            gain = jnp.where(members < latents, point[:, None] ** 2 / 2, 0).sum(0)
            for new, old, slope, block in zip(moved, at_mode, slopes, blocks.owners, strict=True):
                gain = gain.at[block].add(((new - old) * slope).ravel(), wrap_negative_indices=False)
            return gain

        points, log_weights = hermite_grid(self.nodes, width)
        largest = max(count, *(math.prod(value.shape) for value in at_mode))
        ratios = map_sparing(log_ratio, points, largest)
        return (weights * jax.nn.logsumexp(ratios + log_weights[:, None], axis=0)).sum()


def hermite_grid(nodes: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of the product rule for a standard normal of `width` dimensions, a row each, and their log weights."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=width)))
    return points[grid], np.log(weights / weights.sum())[grid].sum(1)
