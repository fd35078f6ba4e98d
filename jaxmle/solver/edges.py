"""Decide whether coordinates along which the likelihood has gone flat lie at the edge of their constraint."""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, repeat
from jaxmle.numerics.linalg import diagonal
from jaxmle.solver.newton import Climb, Run, Task, has_run_away, rerun
from jaxmle.solver.status import INTERIOR, INVALID

# A loop that stops with a slope and a curvature below this, per unit of logarithm, may have met rounding error on
# its way to an edge: `lgamma` at a million degrees of freedom is that noisy.
NOISY_EDGE = 2e-2


class Look(NamedTuple):
    """The search for the first readable slope on either side of each pinned coordinate."""

    searching: Array
    heading: Array
    has_turned: Array
    distance: Array
    level: Array  # the size of the last slope seen
    side: Array  # -1 or 1 where the likelihood falls on moving away from that edge; 0 where it is flat both ways
    rises: Array  # whether some point away from the edges is better
    z: Array  # that point


def flatness(fit: Climb) -> Array:
    """The larger of each coordinate's slope and curvature. A climb without a Hessian carries its diagonal."""
    _, gradient, hessian, _ = fit.point
    return namespace(fit).maximum(abs(gradient), abs(hessian if hessian.ndim == gradient.ndim else diagonal(hessian)))


def next_to_pin(fit: Climb, eligible: Array) -> Array:
    """The coordinates that are flat to rounding, or else the flattest, so that a weak interior one stays free."""
    xp = namespace(fit, eligible)
    level = xp.where(eligible, flatness(fit), np.inf)
    return (level <= xp.maximum(level.min(0), np.finfo(fit.z.dtype).eps ** 0.55)) & (level < NOISY_EDGE)


def look_inward(run: Run, task: Task, fit: Climb, pinned: Array, active: Array) -> Look:
    """Move the pinned coordinates back the way they came, refitting the others, until their slopes can be read."""
    xp = namespace(fit, pinned, active)
    eps = np.finfo(fit.z.dtype).eps
    readable = xp.maximum(eps**0.6, 100 * flatness(fit))
    readable_gain = xp.where(pinned, readable, 0).max(0) + eps**0.5 + 100 * eps * abs(fit.point.value)

    def move(look: Look) -> Look:
        # A slope grows at most as the square of the distance from the edge, so this stride skips no peak.
        stride = xp.clip(xp.log(10 * readable / look.level) / 2, 1, 3)
        distance = xp.where(look.searching, look.distance + stride, 0)
        z = fit.z + look.heading * distance
        is_open = look.searching.any(0)
        profile = rerun(run, task, fit, z, pinned | task.held, is_open, task.budget)
        slope, usable = look.heading * profile.point.gradient, profile.outcome != INVALID
        is_higher = profile.point.value - fit.point.value > readable_gain
        rises = is_open & usable & (is_higher | (look.searching & (slope > readable)).any(0))
        drops = look.searching & (slope < -readable)
        falls = drops & (profile.outcome == INTERIOR)
        ends = look.searching & ~falls & (drops | ~usable | has_run_away(z, pinned))
        return Look(
            searching=look.searching & ~falls & ~rises & ~(ends & look.has_turned),
            heading=xp.where(ends, -look.heading, look.heading),
            has_turned=look.has_turned | ends,
            distance=xp.where(ends, 0, distance),
            level=xp.where(ends | ~xp.isfinite(slope), flatness(fit), abs(slope)),
            side=xp.where(falls, -look.heading, look.side),
            rises=look.rises | rises,
            z=xp.where(rises, profile.z, look.z),
        )

    zero = xp.zeros_like(fit.z)
    heading = xp.where(fit.z > task.z, zero - 1, zero + 1)
    first = Look(pinned & active, heading, xp.zeros_like(pinned), zero, flatness(fit), zero, active & False, fit.z)
    return repeat(lambda look: look.searching.any(), move, first)


def falls_outward(run: Run, task: Task, fit: Climb, side: Array, active: Array) -> Array:
    """Whether the flat stretch ends before the edge, as it does between two kinks."""
    xp = namespace(fit, side)
    level = xp.where(side != 0, flatness(fit), 0)
    # Rounding error grows toward an edge, so go far only where there is none.
    z = fit.z + side * xp.where(level < 1e-14, 30, 3)
    beyond = rerun(run, task, fit, z, side != 0, active, 0)
    return active & (fit.point.value - beyond.point.value > 1e-3 + 1e3 * level.max(0))
