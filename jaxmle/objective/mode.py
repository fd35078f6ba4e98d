"""Newton's method for the conditional mode of many latents, whose information is a structured matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.numerics.structured import Pattern, solve
from jaxmle.solver.newton import RESOLUTION
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING, STALLED

MOST_EVALUATIONS = 400
# Decrements: below the first a gain is too small to read, and below the second one more step leaves only rounding.
UNREADABLE, CONVERGED = 1e-6, 1e-11
LEAST_DAMPING, MOST_DAMPING = 1e-6, 1e12


class Step(NamedTuple):
    step: Array
    logdet: Array
    damping: Array  # 0 where the information is positive definite


class Search(NamedTuple):
    u: Array
    value: Array
    step: Step
    decrement: Array
    fraction: Array  # of the step, to try next
    count: Array
    outcome: Array


def find_mode(evaluate: Callable[[Array], tuple[Array, ...]], pattern: Pattern, start: Array) -> Search:
    """`evaluate` gives the value, the gradient and the information's products. The last step is left to take."""
    eps = np.finfo(float).eps

    def iterate(old: Search) -> Search:
        first, u = old.count == 0, old.u + old.fraction * old.step.step
        value, gradient, products = evaluate(u)
        diagonal, noise = abs(pattern.diagonal(products)), UNREADABLE + 100 * eps * abs(old.value)
        is_finite = jnp.isfinite(value + 0 * (gradient + products.sum(0)).sum())
        rises = (value - old.value > 0.1 * old.fraction * old.decrement - noise) | (old.decrement < UNREADABLE)
        accepted = is_finite & (first | rises)

        typical = jax.ops.segment_sum(jnp.stack([diagonal, jnp.ones_like(u)], 1), pattern.colour, pattern.colours)
        scale = diagonal + (typical[:, 0] / typical[:, 1])[pattern.colour]
        scale = jnp.where(scale > 0, scale, jnp.where(gradient == 0, 1, gradient**2))
        step = _damped_step(pattern, products, gradient, scale, old.step, accepted)
        decrement, floor = gradient @ step.step, (eps * u) ** 2 @ diagonal
        is_still = (decrement < CONVERGED + floor) | (
            ~first & (decrement < UNREADABLE) & (decrement > old.decrement / 2)
        )
        is_still &= accepted & (step.damping == 0)
        # Symmetry can hold the gradient at zero on a saddle.
        kick = jnp.where((step.damping > 0) & (decrement < UNREADABLE), scrambled(len(u)) / jnp.sqrt(scale), 0)

        new = Search(
            u, value, step._replace(step=step.step + kick), decrement, jnp.fmin(1, 4 * old.fraction), *old[-2:]
        )
        new = select(accepted, new, old._replace(fraction=old.fraction / jnp.where(is_finite, 4, 16)))
        gives_up = is_still | (old.count >= MOST_EVALUATIONS) | (new.fraction < 1e-30) | jnp.isnan(new.decrement)
        outcome = jnp.where(is_still & (floor < RESOLUTION), INTERIOR, jnp.where(gives_up, STALLED, RUNNING))
        return new._replace(
            count=old.count + 1, outcome=jnp.where(first & ~is_finite, INVALID, outcome).astype(np.int32)
        )

    zero = np.zeros(())
    first = Search(start, zero, Step(jnp.zeros_like(start), zero, zero), zero, zero + 1, np.int32(0), np.int32(RUNNING))
    return jax.lax.while_loop(lambda search: search.outcome == RUNNING, iterate, first)


def scrambled(size: int) -> Array:
    """Fixed numbers between -1/2 and 1/2, with no pattern that a model could share."""
    index = jnp.arange(1.0, size + 1)
    turns = index * (index * 0.6180339887498949 + 0.4142135623730951)
    return turns - jnp.floor(turns) - 0.5


def _damped_step(pattern: Pattern, products: Array, gradient: Array, scale: Array, last: Step, active: Array) -> Step:
    """Newton's step, or else one with a few times the least damping that makes the information definite."""

    def attempt(state: tuple[Array, Array, Step]) -> tuple[Array, Array, Step]:
        _, damping, before = state
        step, logdet = solve(pattern, pattern.add_diagonal(products, damping * scale), gradient[None])
        is_done = jnp.isfinite(logdet) & ((damping == 0) | jnp.isfinite(before.logdet)) | (damping > MOST_DAMPING)
        more = jnp.where(damping == 0, jnp.maximum(LEAST_DAMPING, last.damping / 64), 2 * damping)
        return ~is_done, more, Step(step[0], logdet, damping)

    return jax.lax.while_loop(lambda state: state[0], attempt, (active, np.zeros(()), last))[2]
