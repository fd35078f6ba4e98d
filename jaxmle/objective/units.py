"""Weights for the independent units of a model with latents. A unit is a block of latents, with its rows and priors.

The joint log-likelihood is a sum over the units, F = Σ F_b, and so is the marginal one: by Laplace's method,

    L = Σ F_b - log det N_b / 2 + q_b log(2 pi) / 2,

at the mode of each block's q_b latents, where their information is N_b. A weight w_b multiplies the whole of a unit's
term, and leaves its mode where it is. The slope of the weighted sum in w_b is that unit's log-likelihood, from
which its score follows.
"""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmle.linalg.cholesky import Factor, inverse_root
from jaxmle.linalg.indexing import gather, set_from
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.program import Program


class Summation(NamedTuple):
    """How a program adds up its terms, by the numbers of its values and operations.

    `total` is linear in the `terms`. `steps` lead from those to it: each is an operation, with the positions of the
    inputs that it adds up. Its other inputs are coefficients and indices. A term that `is_spread` belongs to no one
    unit, as `-n * log(sigma)` does, and is shared out.
    """

    program: Program
    total: int
    terms: tuple[int, ...]
    is_spread: tuple[bool, ...]
    steps: tuple[tuple[int, tuple[int, ...]], ...]

    def weighted(self, inputs: Sequence[Array], factors: Sequence[Array]) -> Array:
        """The total, with each term multiplied by its factor."""
        program = self.program
        steps = [(program.ops[number], added) for number, added in self.steps]
        needed = sorted({*self.terms, *(k for op, added in steps for n, k in enumerate(op.inputs) if n not in added)})
        plain = dict(zip(needed, program.part(range(program.arity), needed).run(inputs), strict=True))
        scaled = {k: plain[k] * factor for k, factor in zip(self.terms, factors, strict=True)}
        for op, added in steps:
            results = op.bind(*(scaled[k] if n in added else plain[k] for n, k in enumerate(op.inputs)))
            scaled = dict(zip(op.outputs, results, strict=True)) | scaled
        return scaled[self.total]


@jax.tree_util.register_dataclass
@immutable()
class Units:
    """The unit of each latent and of each term of the joint log-likelihood, and how often each unit counts."""

    summation: Summation = field(metadata={"static": True})
    of_latents: Array  # (latents,)
    of_terms: Sequence[Array]  # shaped like each term; for one that is spread, the unit of each equal share
    weights: Array  # (units,), or (datasets, units) in a block of many

    def with_weights(self, weights: Array) -> "Units":
        return replace(self, weights=weights)

    @property
    def latent_weights(self) -> Array:
        return gather(self.weights, self.of_latents)

    def excess(self, inputs: Sequence[Array]) -> Array:
        """What the weights add to the joint log-likelihood: Σ (w_b - 1) F_b. `inputs` are those of its program."""
        factors = [gather(jnp.asarray(self.weights) - 1, units) for units in self.of_terms]
        pairs = zip(factors, self.summation.is_spread, strict=True)
        return self.summation.weighted(inputs, [factor.mean() if is_spread else factor for factor, is_spread in pairs])


def log_pivots(factor: Factor) -> Array:
    """A number for each unknown of a positive definite matrix. Those of an independent block add up to its log det."""
    xp = namespace(factor.plan, factor.numbers)
    pivots = xp.zeros(factor.plan.length)
    for batch in factor.plan.batches:  # The factor holds the inverse of each front's square block.
        diagonal = inverse_root(batch.blocks(factor.numbers)[0]).diagonal(0, -2, -1)
        pivots = set_from(pivots, batch.first_pivot, batch.flat(2 * xp.log(diagonal)[..., None]))
    return gather(pivots, factor.plan.slots)
