"""Look around a point where a climb failed: along its flat direction, and off any plateau. Batch axes come last.

A likelihood that is flat to second order may be a ridge, but also an inflection, or a start at which a parameter
has no effect yet. Only values further away tell these apart.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, repeat, select
from jaxmle.numerics.linalg import diagonal
from jaxmle.solver.newton import Climb, Run, Task, has_run_away, rerun, rounding_floor
from jaxmle.solver.status import INVALID

MOST_PROBES = 48  # on each side
MOST_WALKS = 8
STEPS_PER_PROBE = 20
# A walk ends this far below the best log-likelihood that it has seen.
DEEP = 2.0
# A parameter is felt once it changes the log-likelihood by this much.
FELT = 0.02


class Walk(NamedTuple):
    """What lies on either side of a point."""

    best: Climb  # the highest point seen
    below_plateau: Climb  # the highest point that is clearly lower than where the walk began
    is_level: Array  # whether the likelihood stays the same for a good part of the way on some side


class _WalkState(NamedTuple):
    """The state of `walk`."""

    here: Climb
    heading: Array  # 1 toward zero, then -1, then 0 when done
    stride: Array
    probes: Array
    level_reach: Array  # how far from its origin the walk last saw the same likelihood
    seen: Walk


def value_noise(task: Task, fit: Climb) -> Array:
    """The change in the log-likelihood that rounding, or a climb's tolerance, could explain."""
    eps, floor = np.finfo(fit.z.dtype).eps, rounding_floor(task._replace(z=fit.z), fit.point).sum(0)
    return 1e-6 + 100 * eps * (1 + abs(fit.point.value)) + 3 * floor**0.5


def walk(run: Run, task: Task, fit: Climb, lead: Array, direction: Array, refits: Array, active: Array) -> Walk:
    """Move the `lead` coordinate through its whole range, in strides that shrink wherever the likelihood changes.

    The others follow along `direction`, and where `refits` they then climb.
    """
    xp, base = namespace(fit, lead, direction, active), fit.point.value

    def of_lead(vector: Array) -> Array:
        return xp.where(lead, vector, 0).sum(0)

    # A coordinate of unknown units is walked by factors, and through zero.
    is_log, origin = of_lead(task.logarithmic) > 0, of_lead(fit.z)
    sizes = abs(xp.stack([origin, of_lead(task.z), 1 / of_lead(fit.peak), xp.ones_like(origin)]))
    tiny = np.finfo(fit.z.dtype).eps ** 0.6 * xp.where(sizes > 0, sizes, np.inf).min(0)
    direction, held = direction / of_lead(direction), task.held | lead

    def probe(now: _WalkState) -> _WalkState:
        here, heading, stride, probes, level_reach, seen = now
        is_open, x = heading != 0, of_lead(here.z)
        move = xp.where(origin > 0, -heading, heading) * stride
        move = xp.where(is_log, move, tiny * xp.sinh(xp.arcsinh(x / tiny) + move) - x)
        z = here.z + move * direction
        is_out = has_run_away(z, task.constrained & lead).any(0)
        # A sign changes only as a last resort, and never by scaling several coordinates.
        has_risen = seen.best.point.value > base + FELT
        is_out |= ~is_log & ~refits & ((x + move) * origin < 0) & (has_risen | ((direction != 0).sum(0) > 1))
        # Along a ridge, the coordinates grow until their last digits show.
        is_out |= refits & (rounding_floor(task._replace(z=z), here.point).sum(0) > 1e-5)
        there = rerun(run, task, here, z, held, is_open & ~is_out, xp.where(refits, STEPS_PER_PROBE, 0))
        there = there._replace(peak=fit.peak, steps=fit.steps)
        value = xp.where(is_out | (there.outcome == INVALID), -np.inf, there.point.value)
        jump, change = abs(value - here.point.value), value - base
        is_hasty = ((jump > FELT) & (stride > 0.5)) | ((jump > 1 + abs(here.point.value - base)) & (stride > 1 / 64))
        is_hasty &= ~(is_out & (stride <= 4))
        is_seen, distance = is_open & ~is_hasty, abs(x + move - origin)

        best = select(is_seen & (value > seen.best.point.value + value_noise(task, there)), there, seen.best)
        is_below_plateau = is_seen & (change < -FELT) & (change > -DEEP)
        is_below_plateau &= (value > seen.below_plateau.point.value) | (seen.below_plateau.point.value == base)
        level_reach = xp.where(is_seen & (abs(change) < value_noise(task, there)), distance, level_reach)
        ends = is_open & ((is_seen & ~(value > best.point.value - DEEP)) | (probes + 1 >= MOST_PROBES))
        is_level = seen.is_level | (ends & (level_reach > 0.1 * abs(x - origin)))
        stride = xp.where(is_hasty, stride / 4, xp.where(jump < FELT / 4, 2 * stride, xp.minimum(2 * stride, 0.5)))
        # The other side is walked too, unless this one has led far higher.
        heading_after = xp.where((heading > 0) & ~(best.point.value > base + DEEP), -1, 0)
        return _WalkState(
            here=select(ends, fit, select(is_seen, there, here)),
            heading=xp.where(ends, heading_after, heading).astype(fit.z.dtype),
            stride=xp.where(ends, 2, stride),
            probes=xp.where(ends, 0, probes + 1),
            level_reach=xp.where(ends, 0, level_reach),
            seen=Walk(best, select(is_below_plateau, there, seen.below_plateau), is_level),
        )

    zero = xp.zeros_like(base)
    first = _WalkState(fit, zero + active, zero + 2, zero, zero, Walk(fit, fit, active & False))
    return repeat(lambda now: (now.heading != 0).any(), probe, first).seen


def is_unfelt(task: Task, fit: Climb) -> Array:
    """The coordinates that could double, or change by their natural unit, with little effect."""
    size = namespace(task, fit).where(task.logarithmic | (fit.z == 0), 1, abs(fit.z))
    return ~task.held & (size * abs(fit.point.gradient) + size**2 * abs(diagonal(fit.point.hessian)) < FELT / 4)


def is_idle(task: Task, fit: Climb) -> Array:
    """The unfelt coordinates that have no curvature to speak of, and do not merely happen to be near zero."""
    curvature = abs(diagonal(fit.point.hessian))
    has_faded = ~(curvature > 1e-4 * fit.peak**2) | (fit.peak * namespace(fit).maximum(abs(fit.z), 1) < 1e-3)
    return is_unfelt(task, fit) & has_faded


class Survey(NamedTuple):
    """Where a series of walks has led."""

    end: Climb
    has_moved: Array
    is_level: Array  # whether the flat direction or an idle coordinate stays flat, as one not identified does


class _SurveyState(NamedTuple):
    """The state of `survey`."""

    walks: Array
    so_far: Survey
    is_joint: Array  # whether the next walk moves several coordinates together
    waiting: Array  # the idle coordinates that are yet to be walked
    unfelt: Array  # those that have been walked to no effect


def survey(run: Run, task: Task, fit: Climb, idle: Array, flat: Array) -> Survey:
    """Walk along a `flat` direction, or else scale the idle coordinates together; then walk each of those alone.

    An idle coordinate stays at the best point of its walk, or else where it begins to be felt: an amplitude at zero
    hides the length scale that it multiplies. One that was never felt is walked again once a later one has moved.
    """
    xp, place = namespace(fit, flat, idle), np.arange(len(fit.z)).reshape(-1, *[1] * (fit.z.ndim - 1))
    weight = xp.where(idle, 0, abs(flat) * xp.sqrt(abs(diagonal(fit.point.hessian))) * (1 + task.constrained))
    is_ridge, saturated = weight.max(0) > 0, xp.where(idle & ~task.logarithmic, fit.z, 0)
    together, weight = select(is_ridge, (xp.where(idle, 0, flat), weight), (saturated, abs(saturated)))

    def visit(state: _SurveyState) -> _SurveyState:
        count, (here, has_moved, is_level), is_joint, waiting, unfelt = state
        # Scales go first, since widening one brings a location into view.
        lead = place == xp.where(is_joint, weight, waiting * (1 + task.logarithmic)).argmax(0)
        alone = lead & waiting & ~is_joint
        direction, refits = xp.where(is_joint, together, lead), is_joint & is_ridge
        walked = walk(run, task, here, lead, direction, refits, is_joint | alone.any(0))
        rises = walked.best.point.value > here.point.value
        moves = rises | (~is_joint & walked.is_level & (walked.below_plateau.point.value < here.point.value))
        here = select(moves, select(rises, walked.best, walked.below_plateau), here)
        waiting, unfelt = (waiting & ~alone) | (unfelt & moves), (unfelt | alone) & ~moves
        so_far = Survey(here, has_moved | moves, is_level | (walked.is_level & (alone.any(0) | (refits & ~rises))))
        return _SurveyState(count + 1, so_far, is_joint & False, waiting, unfelt)

    no = is_ridge & False
    starts_jointly = is_ridge | ((saturated != 0).sum(0) > 1)
    first = _SurveyState(xp.int32(0), Survey(fit, no, no), starts_jointly, idle, idle & False)
    return repeat(lambda now: (now.is_joint | now.waiting.any(0)).any() & (now.walks < MOST_WALKS), visit, first).so_far
