"""Newton's method for the conditional mode of many latents, whose information is a structured matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.numerics.structured import Pattern, solve
from jaxmle.solver.newton import RESOLUTION, STEADY
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING, STALLED

MOST_EVALUATIONS = 400
# Decrements: below the first a gain is too small to read, and the second leaves the log-determinant right to rounding.
UNREADABLE, CONVERGED = 1e-6, 1e-20
LEAST_DAMPING, MOST_DAMPING = 1e-6, 1e12


class Step(NamedTuple):
    step: Array
    logdet: Array
    damping: Array  # 0 where the information is positive definite


class Search(NamedTuple):
    u: Array
    value: Array
    products: Array
    step: Step
    decrement: Array
    fraction: Array  # of the step, to try next
    count: Array
    outcome: Array


def find_mode(evaluate: Callable[[Array], tuple[Array, ...]], pattern: Pattern, start: Array) -> Search:
    """`evaluate` gives the value, the gradient and the information's products."""
    eps = np.finfo(float).eps

    def iterate(old: Search) -> Search:
        first, u = old.count == 0, old.u + old.fraction * old.step.step
        value, gradient, products = evaluate(u)
        diagonal, noise = abs(pattern.diagonal(products)), UNREADABLE + 100 * eps * abs(old.value)
        is_finite = jnp.isfinite(value + 0 * (gradient + diagonal).sum())
        rises = (value - old.value > 0.1 * old.fraction * old.decrement - noise) | (old.decrement < UNREADABLE)
        accepted = is_finite & (first | rises)

        step = _damped_step(pattern, products, gradient, old.step, accepted)
        decrement, floor = gradient @ step.step, (eps * u) ** 2 @ diagonal
        at_noise = (old.decrement < UNREADABLE) & (decrement > old.decrement / 2)
        is_still = ~first & accepted & (step.damping == 0) & ((decrement < CONVERGED + floor) | at_noise)
        # On a drift to infinity the decrement vanishes too, but the curvature does not settle.
        is_flat = (old.decrement < UNREADABLE) & ~(abs(step.logdet - old.step.logdet) < STEADY)
        is_found = is_still & ~is_flat & (floor < RESOLUTION)

        new = Search(u, value, products, step, decrement, jnp.fmin(1, 4 * old.fraction), old.count, old.outcome)
        new = select(accepted, new, old._replace(fraction=old.fraction / jnp.where(is_finite, 4, 16)))
        ends = is_still | (old.count >= MOST_EVALUATIONS) | (new.fraction < 1e-30) | jnp.isnan(new.decrement)
        outcome = jnp.select([first & ~is_finite, is_found, ends], [INVALID, INTERIOR, STALLED], RUNNING)
        return new._replace(count=old.count + 1, outcome=outcome.astype(np.int32))

    zero, products = np.zeros(()), jnp.zeros((pattern.colours, len(start)))
    step = Step(jnp.zeros_like(start), zero, zero)
    first = Search(start, zero, products, step, zero, zero + 1, np.int32(0), np.int32(RUNNING))
    return jax.lax.while_loop(lambda search: search.outcome == RUNNING, iterate, first)


def scrambled(size: int) -> Array:
    """Fixed numbers between -1/2 and 1/2, with no pattern that a model could share."""
    index = jnp.arange(1.0, size + 1)
    turns = index * (index * 0.6180339887498949 + 0.4142135623730951)
    return turns - jnp.floor(turns) - 0.5


def _damped_step(pattern: Pattern, products: Array, gradient: Array, last: Step, active: Array) -> Step:
    """Newton's step, or else one with a few times the least damping that makes the information definite."""

    def scale() -> Array:
        """A latent's own curvature may be passing through zero, so that of its colour counts too."""
        own = abs(pattern.diagonal(products))
        sums = jax.ops.segment_sum(jnp.stack([own, jnp.ones_like(own)], 1), pattern.colour, pattern.colours)
        both = own + (sums[:, 0] / sums[:, 1])[pattern.colour]
        return jnp.where(both > 0, both, jnp.where(gradient == 0, 1, gradient**2))

    def attempt(state: tuple[Array, Array, Step]) -> tuple[Array, Array, Step]:
        _, damping, before = state
        ridge = jax.lax.cond(damping > 0, lambda: damping * scale(), lambda: jnp.zeros_like(gradient))
        # Symmetry can hold the gradient at zero on a saddle.
        pull = gradient + jnp.sqrt(UNREADABLE * ridge) * scrambled(len(ridge))
        step, logdet = solve(pattern, pattern.add_diagonal(products, ridge), pull[None])
        is_done = jnp.isfinite(logdet) & ((damping == 0) | jnp.isfinite(before.logdet)) | (damping > MOST_DAMPING)
        more = jnp.where(damping == 0, jnp.maximum(LEAST_DAMPING, last.damping / 64), 2 * damping)
        return ~is_done, more, Step(step[0], logdet, damping)

    return jax.lax.while_loop(lambda state: state[0], attempt, (active, np.zeros(()), last))[2]
