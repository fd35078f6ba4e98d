"""Adaptive Gauss-Hermite quadrature, as a correction to Laplace's approximation for each independent block."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.linalg import inverse_root
from jaxmle.numerics.structured import Pattern, tier_rows
from jaxmle.objective.marginal import map_sparing
from jaxmle.tracing.program import Program

MOST_NODES, MOST_POINTS = 100, 10_000


class Summands(NamedTuple):
    owners: Sequence[Array]  # the block of each element of each summand
    constants: Sequence[Array]  # the last inputs of the programs


@dataclass(frozen=True)
class Quadrature:
    """The joint objective cut in two, so that all blocks can move at once and each one's gain can be read.

    `head` computes the summands, whose elements each belong to one block. `tail` adds them up.
    """

    nodes: int
    head: Program
    tail: Program

    def correction(
        self, pattern: Pattern, summands: Summands, arrays: list[Array], t: Array, u: Array, products: Array
    ) -> Array:
        """The logarithm of the integral over that of the Gaussian with the curvature `products` at the mode `u`."""
        (members,), latents = pattern.members, len(pattern.colour)
        (width, count), inputs = members.shape, [*arrays, *summands.constants]
        root, at_mode = inverse_root(tier_rows(members, products)), self.head.run([t, u, *inputs])
        place = (
            jnp.zeros(latents, np.int32).at[members.ravel()].set(jnp.arange(members.size, dtype=np.int32), mode="drop")
        )

        def log_ratio(point: Array) -> Array:
            shift = (root * point[:, None]).sum(1).ravel()[place]
            moved = self.head.run([t, u + shift, *inputs])
            # The tail is at most quadratic, so its slope at the midpoint gives the exact change.
            midpoint = [(a + b) / 2 for a, b in zip(moved, at_mode, strict=True)]
            slopes = jax.grad(lambda values: self.tail.run([t, *inputs, *values])[0])(midpoint)
            gain = jnp.where(members < latents, point[:, None] ** 2 / 2, 0).sum(0)
            for new, old, slope, owner in zip(moved, at_mode, slopes, summands.owners, strict=True):
                gain = gain.at[owner].add(((new - old) * slope).ravel(), wrap_negative_indices=False)
            return gain

        nodes, weights = np.polynomial.hermite_e.hermegauss(self.nodes)
        grid = np.array(list(itertools.product(range(self.nodes), repeat=width)))
        log_weights = np.log(weights / weights.sum())[grid].sum(1)
        largest = max(count, *(math.prod(value.shape) for value in at_mode))
        ratios = map_sparing(log_ratio, nodes[grid], largest)
        return jax.nn.logsumexp(ratios + log_weights[:, None], axis=0).sum()
