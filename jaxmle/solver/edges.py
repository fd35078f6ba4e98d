"""Decide whether coordinates along which the likelihood has gone flat lie at the edge of their constraint.

An edge, such as a variance of zero, is at infinity in the unconstrained coordinates, so a climb toward it only sees the
slope die away. Such a coordinate is *pinned*: held where it is while the others climb. Batch axes come last.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, repeat, select
from jaxmle.numerics.linalg import diagonal
from jaxmle.solver.newton import Climb, Run, Task, curvature_change, has_run_away, rerun, restrict
from jaxmle.solver.status import INTERIOR, INVALID

# A loop that stops with a slope and a curvature below this, per unit of logarithm, may have met rounding error on
# its way to an edge: `lgamma` at a million degrees of freedom is that noisy.
NOISY_EDGE = 2e-2
MOST_STEPS_BACK = 10


class InwardSearch(NamedTuple):
    """The search for the first readable slope on either side of each pinned coordinate."""

    searching: Array  # the coordinates that have shown no slope yet
    heading: Array  # -1 or 1: the way that each is being moved
    has_reversed: Array  # whether its first heading has been given up
    distance: Array  # from where it was pinned
    longest_stride: Array
    level: Array  # the size of the last slope seen
    side: Array  # -1 or 1 where the likelihood falls on moving away from that edge; 0 where it is flat both ways
    rises: Array  # whether some point away from the edges is better
    z: Array  # that point


class _Retreat(NamedTuple):
    """The state of `back_from_noise`."""

    steps: Array
    is_open: Array
    here: Climb
    steadiest: Climb
    least_change: Array  # in the curvature or the slope, over the stride from `steadiest`


def flatness(fit: Climb) -> Array:
    """The larger of each coordinate's slope and curvature. A climb without a Hessian carries its diagonal."""
    _, gradient, hessian, _ = fit.point
    return namespace(fit).maximum(abs(gradient), abs(hessian if hessian.ndim == gradient.ndim else diagonal(hessian)))


def next_to_pin(fit: Climb, eligible: Array) -> Array:
    """The coordinates that are flat to rounding, or else the flattest, so that a weak interior one stays free."""
    xp = namespace(fit, eligible)
    level = xp.where(eligible, flatness(fit), np.inf)
    return (level <= xp.maximum(level.min(0), np.finfo(fit.z.dtype).eps ** 0.55)) & (level < NOISY_EDGE)


def back_from_noise(run: Run, task: Task, fit: Climb, pinned: Array, active: Array) -> Climb:
    """The climb with its pinned coordinates moved back to where the curvature of the others is steadiest.

    Usually that is where they are. But a likelihood that factors a nearly singular matrix loses its Hessian to rounding
    well before its slope has vanished.
    """
    xp, held = namespace(fit, pinned, active), pinned | task.held
    stride, settled = 1.5 * pinned * _way_back(task, fit), 1e3 * np.finfo(fit.z.dtype).eps ** 0.5

    def step_back(state: _Retreat) -> _Retreat:
        count, is_open, here, best, least = state
        there = rerun(run, task, here, here.z + stride, held, is_open, xp.minimum(task.budget, 50))
        are_maxima = (here.outcome == INTERIOR) & (there.outcome == INTERIOR)
        change = xp.where(are_maxima, curvature_change(here.root, restrict(there.point, held)[1], True), np.inf)
        # A slope that dies away geometrically is known from the one behind it, so any difference is noise.
        slope = there.point.gradient
        foretold = slope * xp.exp(-abs(stride) * flatness(there) / xp.where(slope == 0, 1, abs(slope)))
        change = xp.maximum(change, xp.where(pinned, abs(here.point.gradient - foretold), 0).max(0))
        best, new_least = select(is_open & (change < least), (here, change), (best, least))
        is_past_best = (change > least) & (least < 1e-5)
        is_near_edge = (xp.where(pinned, flatness(there), 0) < NOISY_EDGE).all(0)
        return _Retreat(count + 1, is_open & ~(change < settled) & ~is_past_best & is_near_edge, there, best, new_least)

    first = _Retreat(xp.int32(0), active, fit, fit, xp.full_like(fit.decrement, np.inf))
    return repeat(lambda state: state.is_open.any() & (state.steps < MOST_STEPS_BACK), step_back, first).steadiest


def remaining_gain(fit: Climb, side: Array) -> Array:
    """What the likelihood still gains on the way to the edges, where each slope dies away geometrically."""
    xp = namespace(fit, side)
    slope = xp.where(side * fit.point.gradient > 0, abs(fit.point.gradient), 0)
    return xp.where(slope > 0, slope**2 / flatness(fit), 0).sum(0)


def _way_back(task: Task, fit: Climb) -> Array:
    """-1 or 1 for each coordinate: the direction from the end of a climb toward its start."""
    return namespace(task, fit).where(fit.z > task.z, -1, 1).astype(fit.z.dtype)


def look_inward(run: Run, task: Task, fit: Climb, pinned: Array, active: Array) -> InwardSearch:
    """Move the pinned coordinates back the way they came, refitting the others, until their slopes can be read."""
    xp = namespace(fit, pinned, active)
    eps = np.finfo(fit.z.dtype).eps
    readable = xp.maximum(eps**0.6, 100 * flatness(fit))
    readable_gain = xp.where(pinned, readable, 0).max(0) + eps**0.5 + 100 * eps * abs(fit.point.value)

    def move(search: InwardSearch) -> InwardSearch:
        # This stride skips no peak if the slope grows at most as the square of the distance from the edge.
        stride = xp.minimum(xp.clip(xp.log(10 * readable / search.level) / 2, 1, 3), search.longest_stride)
        distance = xp.where(search.searching, search.distance + stride, 0)
        z = fit.z + search.heading * distance
        is_open = search.searching.any(0)
        profile = rerun(run, task, fit, z, pinned | task.held, is_open, task.budget)
        slope, usable = search.heading * profile.point.gradient, profile.outcome != INVALID
        is_higher = profile.point.value - fit.point.value > readable_gain
        rises = is_open & usable & (is_higher | (search.searching & (slope > readable)).any(0))
        # One that grew faster, as a Gaussian kernel's does, is approached again in shorter strides.
        is_hasty = (slope < -1e3 * xp.maximum(readable, search.level * xp.exp(2 * stride))) & (stride > 0.1)
        drops = search.searching & (slope < -readable) & ~is_hasty
        falls = drops & (profile.outcome == INTERIOR)
        # So far past the start that it is lost in rounding, a slope that still dies away is that of the other edge.
        has_crossed = (search.heading * (z - task.z) > -np.log(eps)) & (slope != 0) & (abs(slope) < search.level / 2)
        ends = search.searching & ~falls & (drops | ~usable | has_crossed | has_run_away(z, pinned))
        return InwardSearch(
            searching=search.searching & ~falls & ~rises & ~(ends & search.has_reversed),
            heading=xp.where(ends, -search.heading, search.heading),
            has_reversed=search.has_reversed | ends,
            distance=xp.where(ends, 0, xp.where(is_hasty, search.distance, distance)),
            longest_stride=xp.where(
                ends, 3, xp.where(is_hasty, stride / 3, xp.minimum(1.3 * search.longest_stride, 3))
            ),
            level=xp.where(ends | ~xp.isfinite(slope), flatness(fit), xp.where(is_hasty, search.level, abs(slope))),
            side=xp.where(falls, -search.heading, search.side),
            rises=search.rises | rises,
            z=xp.where(rises, profile.z, search.z),
        )

    zero = xp.zeros_like(fit.z)
    heading = _way_back(task, fit)
    first = InwardSearch(
        searching=pinned & active,
        heading=heading,
        has_reversed=pinned & False,
        distance=zero,
        longest_stride=zero + 3,
        level=flatness(fit),
        side=zero,
        rises=active & False,
        z=fit.z,
    )
    return repeat(lambda search: search.searching.any(), move, first)


def falls_outward(run: Run, task: Task, fit: Climb, side: Array, active: Array) -> Array:
    """Whether the flat stretch ends before the edge, as it does between two kinks."""
    xp = namespace(fit, side)
    level = xp.where(side != 0, flatness(fit), 0)
    # Rounding error grows toward an edge, so go far only where there is none.
    z = fit.z + side * xp.where(level < 1e-14, 30, 3)
    beyond = rerun(run, task, fit, z, side != 0, active, 0)
    return active & (fit.point.value - beyond.point.value > 1e-3 + 1e3 * level.max(0))
