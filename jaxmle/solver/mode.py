"""Newton's method for many unknowns whose information is sparse, such as latents at their conditional mode."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import add_at, gather
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, Flag, Tree, is_traced, namespace, repeat, select
from jaxmle.solver.newton import RESOLUTION, STEADY
from jaxmle.solver.status import INTERIOR, INVALID, RUNNING, STALLED

if TYPE_CHECKING:  # They need SciPy's matrices, which are slow to import.
    from jaxmle.linalg.iterative import IterativePlan, Preconditioned
    from jaxmle.linalg.schur import SchurFactor, SchurPlan

# Decrements: below the first a gain is too small to read, and the second leaves the log-determinant right to rounding.
UNREADABLE, CONVERGED = 1e-6, 1e-20
# A loss along one whole step that no rounding of the gradient explains.
OVERSHOOT = 1e-10
LEAST_DAMPING, MOST_DAMPING = 1e-6, 1e12


class DampedStep(NamedTuple):
    """Newton's step, with a ridge added to the information if that is not positive definite."""

    step: Array
    logdet: Array  # of the information with its ridge
    damping: Array  # 0 where the information is positive definite


class Iterate(NamedTuple):
    """The last point that was accepted, and the step from it."""

    u: Array
    value: Array
    step: DampedStep
    decrement: Array  # gradient times step: twice the gain that the step promises
    fraction: Array  # of the step, to try next


class ModeSearch(NamedTuple):
    """The state of `find_mode`, and at the end its result."""

    place: Iterate
    # The information and its `Factor.numbers` at the last point tried, which is the mode if one is found.
    entries: Array
    factor: Array
    evaluations: Array
    idle: Array  # steps in a row that needed damping and gained nothing, as along a flat direction
    outcome: Array  # INTERIOR at a mode, or else STALLED or INVALID


def find_mode(
    evaluate: Callable[[Array], tuple[Array, ...]],
    plan: "Plan | IterativePlan | SchurPlan",
    kinds: Array,
    start: Array,
    xp: ModuleType,
    most: int = 400,
    converged: float = CONVERGED,
    is_warm: Flag = False,
) -> ModeSearch:
    """Maximize from `start` by damped Newton steps with a line search, until the decrement is below `converged`.

    `evaluate` gives the value, the gradient, the information's entries as `plan` orders them, and its diagonal. It is
    called about `most` times at most. The first entries lie on the diagonal, in order. Unknowns with the same number in
    `kinds` have similar units. A start `is_warm` if it comes from a mode nearby, and may then be accepted as it is.
    `xp` is `numpy` on the host and `jax.numpy` under a trace.
    """
    eps = np.finfo(float).eps

    def iterate(search: ModeSearch) -> ModeSearch:
        first, old = search.evaluations == 0, search.place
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
        is_mode = is_still & ~is_flat & (floor < RESOLUTION)

        new = Iterate(u, value, step, decrement, xp.fmin(1, 4 * old.fraction))
        back = old._replace(fraction=old.fraction / xp.where(is_finite, 4, 16))
        if xp is not np:
            new = select(accepted, new, back)
        elif not accepted:
            new = back
        idle = xp.where(~first & (step.damping > 0) & ~(value - old.value > 10 * noise), search.idle + 1, 0)
        ends = is_still | (idle > 20) | (search.evaluations >= most) | (new.fraction < 1e-30) | xp.isnan(new.decrement)
        outcome = xp.where(first & ~is_finite, INVALID, xp.where(is_mode, INTERIOR, xp.where(ends, STALLED, RUNNING)))
        return ModeSearch(new, entries, factor, search.evaluations + 1, idle.astype(np.int32), outcome.astype(np.int32))

    zero, blank = xp.zeros(()), (xp.zeros(len(plan.places)), xp.zeros(plan.storage + 1))
    place = Iterate(start, zero, DampedStep(xp.zeros(len(start)), zero, zero), zero, zero + 1)
    none = np.array(0, np.int32)
    initial = ModeSearch(place, *blank, none, none, np.array(RUNNING, np.int32))
    return repeat(lambda search: search.outcome == RUNNING, iterate, initial)


def scrambled(size: int, xp: ModuleType = np) -> Array:
    """Fixed numbers between -1/2 and 1/2, with no pattern that a model could share."""
    index = xp.arange(1.0, size + 1)
    phase = index * (index * 0.6180339887498949 + 0.4142135623730951)
    return phase - xp.floor(phase) - 0.5


def padded(vector: Array, size: int) -> Array:
    """`vector` with zeros appended, up to `size`."""
    xp = namespace(vector)
    return vector if len(vector) == size else xp.concatenate([vector, xp.zeros(size - len(vector))])


def _damped_step(
    plan: "Plan | IterativePlan | SchurPlan",
    kinds: Array,
    entries: Array,
    diagonal: Array,
    gradient: Array,
    last: tuple[DampedStep, Array],
    active: Array,
) -> tuple[DampedStep, Array]:
    """Newton's step, or else one with a few times the least damping that makes the information definite.

    Gives the step and its factor's numbers. `last` has those of the point before, which stand unless `active`.
    """
    xp, count = namespace(entries), len(gradient)

    def damped(damping: Array) -> tuple[Array, Array]:
        """The information's entries with a ridge, and the gradient with a small disturbance."""
        # One unknown's curvature may be passing through zero, so the mean of its kind counts too.
        sums = add_at(xp.zeros((2, len(kinds))), kinds[:count], xp.stack([diagonal, xp.ones(count)]))
        both = diagonal + gather(sums[0] / sums[1], kinds[:count])
        ridge = damping * xp.where(both > 0, both, xp.where(gradient == 0, 1, gradient**2))
        # Symmetry can hold the gradient at zero on a saddle.
        return entries + padded(ridge, len(entries)), gradient + xp.sqrt(UNREADABLE * ridge) * scrambled(count, xp)

    def attempt(state: tuple[Array, Array, DampedStep, Array]) -> tuple[Array, Array, DampedStep, Array]:
        _, damping, before, _ = state
        values, right_side = _branch(damping > 0, lambda: damped(damping), lambda: (entries, gradient))
        factor = _factor(plan, values)
        is_definite = xp.isfinite(factor.logdet)
        is_done = is_definite & ((damping == 0) | xp.isfinite(before.logdet)) | (damping > MOST_DAMPING)
        next_damping = xp.where(damping == 0, xp.maximum(LEAST_DAMPING, last[0].damping / 64), 2 * damping)
        step = factor.solve(padded(right_side, len(plan.slots)))[:count] + 0 * factor.logdet
        return ~is_done, next_damping, DampedStep(step, factor.logdet, damping), factor.numbers

    return repeat(lambda state: state[0], attempt, (active, np.zeros(()), *last))[2:]


def _factor(plan: "Plan | IterativePlan | SchurPlan", values: Array) -> "Factor | Preconditioned | SchurFactor":
    return factorize(plan, values) if isinstance(plan, Plan) else plan.factor(values)


def _branch(condition: Array, chosen: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    if is_traced(condition):
        return jax.lax.cond(condition, chosen, otherwise)
    return chosen() if condition else otherwise()


def _dot(a: Array, b: Array) -> Array:
    """The inner product without BLAS, whose threads would spin on and take the cores from XLA's."""
    return (a * b).sum() if is_traced(a, b) else np.einsum("i,i", a, b)
