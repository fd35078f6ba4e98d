"""Newton's method for many unknowns whose information is sparse, such as latents at their conditional mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.indexing import add_at, gather
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, Flag, is_traced, namespace, repeat, select
from jaxmle.solver.newton import RESOLUTION, STEADY
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING, STALLED

# Decrements: below the first a gain is too small to read, and the second leaves the log-determinant right to rounding.
UNREADABLE, CONVERGED = 1e-6, 1e-20
# A loss along one whole step that no rounding of the gradient explains.
OVERSHOOT = 1e-10
LEAST_DAMPING, MOST_DAMPING = 1e-6, 1e12


class Step(NamedTuple):
    step: Array
    logdet: Array
    damping: Array  # 0 where the information is positive definite


class Place(NamedTuple):
    u: Array
    value: Array
    step: Step
    decrement: Array
    fraction: Array  # of the step, to try next


class Search(NamedTuple):
    place: Place
    # At the last point tried, which is the mode if one is found.
    entries: Array
    factor: Array
    count: Array
    idle: Array  # steps in a row that needed damping and gained nothing, as along a flat direction
    outcome: Array


def find_mode(
    evaluate: Callable[[Array], tuple[Array, ...]],
    plan: Plan,
    kinds: Array,
    start: Array,
    xp: Any,
    most: int = 400,
    converged: float = CONVERGED,
    is_warm: Flag = False,
) -> Search:
    """`evaluate` gives the value, the gradient, the information's entries and its diagonal, at most `most` times.

    The first entries lie on the diagonal, in order. Unknowns of one of the `kinds` are of similar units. A start
    `is_warm` if it comes from a mode nearby, and may then be accepted as it is.
    """
    eps = np.finfo(float).eps

    def iterate(search: Search) -> Search:
        first, old = search.count == 0, search.place
        u = old.u + old.fraction * old.step.step
        value, gradient, entries, diagonal = evaluate(u)
        gradient, diagonal = gradient[: len(u)], abs(diagonal[: len(u)])
        noise, is_finite = UNREADABLE + 100 * eps * abs(old.value), xp.isfinite(value + gradient.sum() + entries.sum())
        rises = (value - old.value > 0.1 * old.fraction * old.decrement - noise) | (old.decrement < UNREADABLE)
        # Where the value shows nothing, the slope still tells a step that has gone far over a sharp ridge.
        overshoots = (value - old.value < noise) & (_dot(gradient, old.step.step) < -10 * old.decrement - OVERSHOOT)
        accepted = is_finite & (first | (rises & ~overshoots))

        step, factor = _damped_step(plan, kinds, entries, diagonal, gradient, (old.step, search.factor), accepted)
        decrement, floor = _dot(gradient, step.step), eps**2 * _dot(u * u, diagonal)
        at_noise = ~first & (old.decrement < UNREADABLE) & (decrement > old.decrement / 2)
        is_still = (~first | is_warm) & accepted & (step.damping == 0) & ((decrement < converged + floor) | at_noise)
        # On a drift to infinity the decrement vanishes too, but the curvature does not settle.
        is_flat = ~first & (old.decrement < UNREADABLE) & ~(abs(step.logdet - old.step.logdet) < STEADY)
        is_found = is_still & ~is_flat & (floor < RESOLUTION)

        new = Place(u, value, step, decrement, xp.fmin(1, 4 * old.fraction))
        back = old._replace(fraction=old.fraction / xp.where(is_finite, 4, 16))
        new = select(accepted, new, back) if xp is not np else new if accepted else back
        idle = xp.where(~first & (step.damping > 0) & ~(value - old.value > 10 * noise), search.idle + 1, 0)
        ends = is_still | (idle > 20) | (search.count >= most) | (new.fraction < 1e-30) | xp.isnan(new.decrement)
        outcome = xp.where(first & ~is_finite, INVALID, xp.where(is_found, INTERIOR, xp.where(ends, STALLED, RUNNING)))
        return Search(new, entries, factor, search.count + 1, idle.astype(np.int32), outcome.astype(np.int32))

    zero, blank = xp.zeros(()), (xp.zeros(len(plan.places)), xp.zeros(plan.storage + 1))
    place = Place(start, zero, Step(xp.zeros(len(start)), zero, zero), zero, zero + 1)
    return repeat(
        lambda search: search.outcome == RUNNING,
        iterate,
        Search(place, *blank, np.int32(0), np.int32(0), np.int32(RUNNING)),
    )


def scrambled(size: int, xp: Any = np) -> Array:
    """Fixed numbers between -1/2 and 1/2, with no pattern that a model could share."""
    index = xp.arange(1.0, size + 1)
    turns = index * (index * 0.6180339887498949 + 0.4142135623730951)
    return turns - xp.floor(turns) - 0.5


def padded(vector: Array, size: int) -> Array:
    xp = namespace(vector)
    return vector if len(vector) == size else xp.concatenate([vector, xp.zeros(size - len(vector))])


def _damped_step(
    plan: Plan, kinds: Array, entries: Array, diagonal: Array, gradient: Array, last: tuple[Step, Array], active: Array
) -> tuple[Step, Array]:
    """Newton's step, or else one with a few times the least damping that makes the information definite; its factor."""
    xp, count = namespace(entries), len(gradient)

    def damped(damping: Array) -> tuple[Array, Array]:
        """A latent's own curvature may be passing through zero, so that of its kind counts too."""
        sums = add_at(xp.zeros((2, len(kinds))), kinds[:count], xp.stack([diagonal, xp.ones(count)]))
        both = diagonal + gather(sums[0] / sums[1], kinds[:count])
        ridge = damping * xp.where(both > 0, both, xp.where(gradient == 0, 1, gradient**2))
        # Symmetry can hold the gradient at zero on a saddle.
        return entries + padded(ridge, len(entries)), gradient + xp.sqrt(UNREADABLE * ridge) * scrambled(count, xp)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, damping, before, _ = state
        values, pull = _branch(damping > 0, lambda: damped(damping), lambda: (entries, gradient))
        factor = factorize(plan, values)
        is_definite = xp.isfinite(factor.logdet)
        is_done = is_definite & ((damping == 0) | xp.isfinite(before.logdet)) | (damping > MOST_DAMPING)
        more = xp.where(damping == 0, xp.maximum(LEAST_DAMPING, last[0].damping / 64), 2 * damping)
        step = factor.solve(padded(pull, len(plan.slots)))[:count] + 0 * factor.logdet
        return ~is_done, more, Step(step, factor.logdet, damping), factor.numbers

    return repeat(lambda state: state[0], attempt, (active, np.zeros(()), *last))[2:]


def _branch(condition: Array, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return (
        jax.lax.cond(condition, chosen, otherwise) if is_traced(condition) else chosen() if condition else otherwise()
    )


def _dot(a: Array, b: Array) -> Array:
    """Without BLAS, whose threads would spin on and take the cores from XLA's."""
    return (a * b).sum() if is_traced(a, b) else np.einsum("i,i", a, b)
