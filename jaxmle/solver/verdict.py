"""Turn the end of a climb into a verdict. Batch axes come last.

A small decrement and a definite Hessian do not prove a maximum: separation and edges have both. A doubtful fit is
therefore examined by further climbs. The same code runs on the host, where only those climbs are compiled, and
under a trace.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, Integer, is_traced, namespace, put, repeat, select, take
from jaxmle.numerics.linalg import matvec, transpose, uneven
from jaxmle.problem.constraints import CHAINED, LOWER_EDGE
from jaxmle.solver import status
from jaxmle.solver.edges import (
    NOISY_EDGE,
    back_from_noise,
    falls_outward,
    flatness,
    look_inward,
    next_to_pin,
    remaining_gain,
)
from jaxmle.solver.failures import Failure, classify, failure, hidden_kinks
from jaxmle.solver.newton import (
    STEADY,
    Climb,
    Run,
    Task,
    begin,
    curvature_change,
    finish,
    inflation,
    is_resolved,
    rerun,
    restrict,
    rounding_floor,
)
from jaxmle.solver.restarts import Restart, plan_restart
from jaxmle.solver.ridges import whole_root
from jaxmle.solver.walks import FELT, value_noise

MOST_ROUNDS = 12  # of pinning coordinates at their edges
MOST_ATTEMPTS = 6  # climbs, each from a new start


class Verdict(NamedTuple):
    """A climb, and what its end has proved to be. The last four fields are those of `Failure`."""

    fit: Climb
    side: Array  # -1 or 1 for a coordinate that belongs at that infinite end, else 0
    status: Array
    cause: Array
    blamed: Array
    direction: Array

    @property
    def converged(self) -> Array:
        return self.status <= status.BOUNDARY

    @property
    def is_unsettled(self) -> Array:
        """Whether a restart may do better: after a failure, or an edge reached without ever leaving a plateau."""
        is_stranded = ((self.side != 0) & (self.fit.peak**2 < FELT)).any(0)
        return is_stranded | (~self.converged & (self.status != status.INVALID))


class EdgeSearch(NamedTuple):
    """The state of `search_edges`."""

    fit: Climb
    pinned: Array  # the coordinates that are held because the likelihood has gone flat along them
    side: Array  # -1 or 1 for the edge at which a pinned one belongs, or 0 if it is flat both ways
    verified: Array  # whether the other coordinates are at a true maximum
    is_open: Array  # whether this member of the batch is still being searched
    rounds: Array


def judge(
    run: Run, task: Task, kinked: bool = False, head_start: Array | None = None, is_concave: bool = False
) -> Verdict:
    """Maximize and verify.

    `kinked` says that the objective may have kinks, which costs two more evaluations. The climb begins at
    `head_start` if one is given; `task.z` still says which way the coordinates came. If the objective
    `is_concave` in its unconstrained coordinates, then no restart can mend a rise without end, so none is tried.
    """
    z = task.z if head_start is None else head_start
    with np.errstate(all="ignore"):
        if is_traced(task, z) and len(z):  # One loop holds every attempt, so that each part is compiled once.
            nothing = finish(begin(task))
            everyone = np.ones(z.shape[1:], bool)
            first = Restart(everyone, z, np.zeros(z.shape, bool), nothing.root, ~everyone)
            return _climb_from_restarts(run, task, kinked, as_it_ended(nothing), first, 0)
        verdict = judge_once(run, task, z, kinked)
        if not len(z) or not (is_open := verdict.is_unsettled).any():
            return verdict
        if is_concave:
            is_escape = (verdict.status == status.UNBOUNDED) & (verdict.cause == status.UNKNOWN)
            if not (is_open := is_open & ~(is_escape & ~(verdict.blamed & task.constrained).any(0))).any():
                return verdict

        def try_again(task: Task, verdict: Verdict) -> Verdict:
            verdict, restart = _reconsider(run, task, verdict, verdict.is_unsettled, np.True_)
            return _climb_from_restarts(run, task, kinked, verdict, restart, 1)

        return _on_some(is_open, verdict, (task, verdict), try_again)


def _on_some(chosen: Array, verdict: Verdict, inputs: tuple, function: Callable[..., Verdict]) -> Verdict:
    """On the host, replace the verdicts of the chosen members of a batch."""
    if chosen.all():
        return function(*inputs)
    which = np.flatnonzero(chosen)
    return put(verdict, which, function(*take(inputs, which)))


@np.errstate(all="ignore")
def judge_once(run: Run, task: Task, z: Array, kinked: bool) -> Verdict:
    """Climb from `z`, and examine the end unless it is plainly a maximum. It does not start again after a failure."""
    fit = run(task._replace(z=z))
    doubtful = is_doubtful(task, fit, kinked)
    if is_traced(fit) and len(z):
        examined = lambda: select(doubtful, _examine(run, task, fit, kinked), as_it_ended(fit))
        return jax.lax.cond(doubtful.any(), examined, lambda: as_it_ended(fit))
    if not len(z) or not doubtful.any():
        return as_it_ended(fit)
    return _on_some(doubtful, as_it_ended(fit), (task, fit), lambda task, fit: _examine(run, task, fit, kinked))


def is_doubtful(task: Task, fit: Climb, kinked: bool) -> Array:
    """Whether a climb must be examined: it began at a valid point, and did not plainly end at a maximum."""
    is_sure = (fit.outcome == status.INTERIOR) & ~_is_suspect(task, fit) & (not kinked)
    return ~is_sure & (fit.outcome != status.INVALID)


def as_it_ended(fit: Climb) -> Verdict:
    """The verdict that takes the climb's outcome on trust."""
    zero = namespace(fit).zeros_like(fit.z)
    return Verdict(fit, zero, *failure(fit.outcome, status.UNKNOWN, zero != 0, zero))


def _climb_from_restarts(run: Run, task: Task, kinked: bool, verdict: Verdict, restart: Restart, count: int) -> Verdict:
    """Climb from one restart after another, for as long as a failure gives way to something higher.

    `count` attempts have been made already. With none, `verdict` is a placeholder that the first replaces.
    """

    def attempt(state: tuple[Verdict, Restart, Integer]) -> tuple[Verdict, Restart, Integer]:
        old, (is_open, z, weak, root, is_fresh), count = state
        xp, held = namespace(state), task.held | weak
        new = judge_once(run, task._replace(held=held, budget=xp.where(is_open, task.budget, -1)), z, kinked)
        root = xp.where(weak.any(0), whole_root(new.fit, held | (new.side != 0), root), new.fit.root)
        fit = new.fit._replace(root=root, steps=new.fit.steps + xp.maximum(old.fit.steps, 0))
        gain, tie = fit.point.value - old.fit.point.value, value_noise(task, old.fit)
        is_better = (new.converged >= old.converged) & (gain > xp.where(new.converged > old.converged, -tie, tie))
        is_better &= new.status != status.INVALID
        is_better = is_open & (is_better | (count == 0))
        verdict = select(is_better, new._replace(fit=fit), old)
        return *_reconsider(run, task, verdict, is_better | is_fresh, count == 0), count + 1

    first: tuple[Verdict, Restart, Integer] = verdict, restart, np.int32(count)
    return repeat(lambda state: state[1].is_open.any() & (state[2] < MOST_ATTEMPTS), attempt, first)[0]


def _reconsider(run: Run, task: Task, verdict: Verdict, active: Array, is_first: Flag) -> tuple[Verdict, Restart]:
    """The verdict without any claim that lacks evidence, and where to climb from next."""
    fit, side, *claim = verdict
    restart, revised = plan_restart(run, task, fit, Failure(*claim), active & verdict.is_unsettled, is_first)
    return Verdict(fit, side, *revised), restart


def _is_suspect(task: Task, fit: Climb) -> Array:
    """Whether rounding or a wrong derivative could have faked this maximum.

    The gradient of a saturated term, for one, cancels to zero before its curvature does.
    """
    variance = (fit.root**2).sum(1)
    is_vague = (task.constrained & (variance > 1e3)) | (~task.logarithmic & (variance > 1e6 * fit.z**2))
    is_collinear = inflation(fit) > np.finfo(fit.z.dtype).eps ** -0.4
    return is_vague.any(0) | is_collinear | ~fit.confirmed | ~is_resolved(task, fit)


def _verify(run: Run, task: Task, fit: Climb, held: Array, active: Array) -> Array:
    """Whether a climb has ended at a true maximum of the coordinates that are not `held`.

    A suspect one is moved a tiny way in every direction. It must keep its curvature there, and have the slope that this
    curvature predicts.
    """
    xp, task = namespace(fit), task._replace(z=fit.z, held=held)
    plausible = active & is_resolved(task, fit)
    suspect = plausible & _is_suspect(task, fit)
    error = xp.sqrt(fit.decrement + rounding_floor(task, fit.point).sum(0))
    reach = xp.maximum(np.finfo(fit.z.dtype).eps ** (1 / 3), xp.minimum(100 * error, 1e-3))
    # On a log scale, a maximum close to an edge is very broad, and noise could pass for one: move by 1% and allow none.
    broadest = xp.sqrt(xp.where(task.constrained, (fit.root**2).sum(1), 0).max(0))
    reach, error = xp.where(broadest > 30, 0.01 / broadest, reach), xp.where(broadest > 30, 0, error)
    nudged = rerun(run, task, fit, fit.z + reach * _in_every_coordinate(fit), held, suspect, 0)
    gradient, information = restrict(nudged.point, held)
    is_steady = curvature_change(fit.root, information, is_finished=True) < STEADY
    surprise = matvec(transpose(fit.root), gradient + matvec(information, nudged.z - fit.z))
    return plausible & (~suspect | (is_steady & (abs(surprise) < STEADY * reach + 10 * error).all(0)))


def _in_every_coordinate(fit: Climb) -> Array:
    """A move of about one standard error in each coordinate, whichever root of the covariance the climb left."""
    xp = namespace(fit)
    stderr = xp.sqrt((fit.root**2).sum(1))
    whitened = matvec(transpose(fit.root), uneven(fit.z) / xp.where(stderr > 0, stderr, np.inf))
    return matvec(fit.root, whitened / xp.sqrt((whitened**2).mean(0) + np.finfo(fit.z.dtype).eps))


def _examine(run: Run, task: Task, fit: Climb, kinked: bool) -> Verdict:
    """Give the verdict on a doubtful climb: a maximum inside, one on an edge, or a failure and its cause."""
    search = search_edges(run, task, fit)
    fit, pinned, side, verified, _, _ = search
    held = pinned | task.held
    if is_traced(verified) or not verified.all():
        if_unverified = classify(run, task, fit, held, kinked, ~verified)
    else:
        if_unverified = failure(status.STALLED, status.UNKNOWN, held, side)
    verdict = conclude(task, search, if_unverified, kinked)
    if not kinked:
        return verdict
    false_errors = hidden_kinks(run, task, fit, held, verdict.converged)
    false_errors |= pinned & falls_outward(run, task, fit, side, verdict.status == status.BOUNDARY)
    refused = Verdict(fit, 0 * side, *failure(status.STALLED, status.KINK, false_errors, 0 * side + false_errors))
    return select(false_errors.any(0), refused, verdict)


def search_edges(run: Run, task: Task, fit: Climb, has_hessian: bool = True) -> EdgeSearch:
    """Pin flat coordinates and refit until the rest is verified, resuming the climb where an edge proves false.

    A climb without a Hessian has verified itself.
    """
    xp = namespace(fit)

    def pin_and_refit(search: EdgeSearch) -> EdgeSearch:
        fit = search.fit
        verified = search.is_open & (fit.outcome == status.INTERIOR)
        if has_hessian:
            verified = _verify(run, task, fit, search.pinned | task.held, verified)
        verified |= search.verified
        has_stopped = (fit.outcome == status.INTERIOR) | (fit.outcome == status.STALLED)
        eligible = task.constrained & ~search.pinned & ~task.held
        newly_pinned = next_to_pin(fit, eligible) & search.is_open & ~verified & has_stopped
        is_open, pinned = newly_pinned.any(0), search.pinned | newly_pinned
        fit = rerun(run, task, fit, fit.z, pinned | task.held, is_open, task.budget)
        if has_hessian:
            fit = back_from_noise(run, task, fit, pinned, is_open & (fit.outcome != status.MAX_STEPS))
        # The others may have left the saddle or the plateau that made a pinned coordinate flat.
        is_flat_no_longer = is_open & (pinned & (flatness(fit) > 10 * NOISY_EDGE)).any(0)
        inward = look_inward(run, task, fit, pinned, is_open & ~is_flat_no_longer & (fit.outcome == status.INTERIOR))
        resumes = inward.rises | is_flat_no_longer
        fit = rerun(run, task, fit, inward.z, task.held, resumes, task.budget)
        side = xp.where(resumes, 0, xp.where(is_open, inward.side, search.side))
        return EdgeSearch(fit, pinned & ~resumes, side, verified, is_open, search.rounds + 1)

    everyone, zero = xp.ones(fit.outcome.shape, bool), xp.zeros_like(fit.z)
    first = EdgeSearch(fit, zero != 0, zero, ~everyone, everyone, xp.int32(0))
    return repeat(lambda search: search.is_open.any() & (search.rounds < MOST_ROUNDS), pin_and_refit, first)


def _follows_upper_edge(task: Task, side: Array) -> Array:
    """The coordinates of a chain that come after one at its upper edge, as ordered values do above one at its bound."""
    xp, places = namespace(task, side), np.arange(len(side)).reshape(-1, *[1] * (side.ndim - 1))
    latest = lambda marks: xp.maximum.accumulate(xp.where(marks, places, -1), axis=0)
    return (task.edges == CHAINED) & (latest(side > 0) >= latest(task.edges != CHAINED))


def conclude(task: Task, search: EdgeSearch, if_unverified: Failure, kinked: bool) -> Verdict:
    """Turn a finished search of the edges into a verdict, which is `if_unverified` where it verified no maximum.

    A pinned coordinate that is flat both ways is not identified, and one that grows without an upper edge is unbounded.
    """
    fit, pinned, side, verified, _, _ = search
    xp = namespace(search)
    side = xp.where(pinned & (side == 0) & _follows_upper_edge(task, side), 1, side)
    flat = pinned & (side == 0)
    unbounded = (side > 0) & (task.edges == LOWER_EDGE)
    zero = xp.zeros_like(side)
    result = failure(xp.where(pinned.any(0), status.BOUNDARY, status.INTERIOR), status.UNKNOWN, zero != 0, zero)
    for applies, case in [
        (flat.any(0), failure(status.UNIDENTIFIED, status.KINK if kinked else status.UNKNOWN, flat, zero + flat)),
        (unbounded.any(0), failure(status.UNBOUNDED, status.UNKNOWN, unbounded, zero + unbounded)),
        (~verified, if_unverified),
    ]:
        result = select(applies, case, result)
    side = xp.where(result.status == status.BOUNDARY, side, 0)
    at_limit = fit.point._replace(value=fit.point.value + remaining_gain(fit, side))
    return Verdict(fit._replace(point=at_limit), side, *result)
