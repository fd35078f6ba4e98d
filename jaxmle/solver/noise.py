"""Verify a maximum whose derivatives are blurred by rounding errors, from values far enough apart to outweigh them.

A stiff prior, such as that of a long smooth trend, leaves the latents' information ill-conditioned. Its
log-determinant then has only a few decimals and its gradient fewer, so Newton's last steps never settle. It runs on
the host, one dataset at a time.
"""

from functools import partial

import numpy as np

from jaxmle.numerics.arrays import select
from jaxmle.problem.constraints import LOWER_EDGE
from jaxmle.solver import status
from jaxmle.solver.edges import NOISY_EDGE, flatness
from jaxmle.solver.failures import failure
from jaxmle.solver.members import each_member
from jaxmle.solver.newton import (
    STEADY,
    Climb,
    Run,
    Task,
    rerun,
    restrict,
)
from jaxmle.solver.verdict import Verdict, judge

# Where each axis is read, as shares of the reach. A quartic through them leaves two residuals.
PLACES = np.array([-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1])
# In standard errors: the shortest reach and the longest, and the most error that noise may leave in an estimate.
SHORTEST, LONGEST, MOST_ERROR = 0.01, 1.0, 0.03
# The most that a reach changes a coordinate on a log scale.
LONGEST_IN_LOGS = 0.5
MOST_ROUNDS = 4
# Noise in the log-likelihood above this is named as the cause of a failure.
TO_BLAME = 1e-4
# A profile toward an edge is read at logarithms this far apart, each so many times, until it has dropped by so much.
SPACING, MOST_LEVELS, READINGS, DEEPEST = 0.25, 32, 6, 1.0
# In the log-likelihood: the most noise in a reading that counts, and the most doubt about the limit at an edge.
MOST_NOISE, MOST_DOUBT = 0.02, 0.01
# How far back from an edge to look, on a logarithmic scale.
RETREATS = (3.0, 6.0)


def settle_noise(run: Run, task: Task, verdict: Verdict) -> Verdict:
    """Replace each stalled climb by a maximum that is verified above the noise, or blame noise that is too large.

    A maximum on an edge is read again from further inside if its own log-likelihood is blurred.
    """
    if (is_on_edge := (verdict.status == status.BOUNDARY) & ((verdict.side != 0).sum(0) == 1)).any():
        fit, move = verdict.fit, 1e-5 * verdict.side
        values = [rerun(run, task, fit, fit.z + k * move, task.held, is_on_edge, 0).point.value for k in (-1, 1, 2)]
        verdict = each_member(_unblurred, run, task, verdict, is_on_edge & (np.ptp(values, 0) > 10 * TO_BLAME))
    is_stalled = (verdict.status == status.STALLED) & (task.budget > 0) & ~task.held.all(0)
    return each_member(_settle, run, task, verdict, is_stalled)


def _unblurred(run: Run, task: Task, edge: Verdict) -> Verdict:
    """The same maximum, with the limit of its profile for a log-likelihood, if that can be read."""
    again = _edge_maximum(run, task, blurred := edge._replace(status=np.array(status.STALLED, np.int32)))
    return edge if again is blurred or (again.side != edge.side).any() else again


def _settle(run: Run, task: Task, failed: Verdict) -> Verdict:
    verdict = _interior_maximum(run, task, failed)
    return _edge_maximum(run, task, verdict) if verdict.cause == status.ROUNDING else verdict


def _interior_maximum(run: Run, task: Task, failed: Verdict) -> Verdict:
    """Newton's method with slopes from differences of the values, whose curvature must agree with the Hessian."""
    free = np.flatnonzero(~task.held)

    def evaluate(near: Climb, z: np.ndarray) -> Climb:
        return rerun(run, task, near, z, task.held, np.True_, 0)

    def axes_of(information: np.ndarray) -> np.ndarray:
        """Directions of one standard error, or NaN unless the information is positive definite."""
        unit, axes = np.sqrt(abs(information.diagonal()[free])), np.zeros((len(information), len(information)))
        values, vectors = np.linalg.eigh(np.nan_to_num(information[np.ix_(free, free)] / unit / unit[:, None]))
        axes[np.ix_(free, free)] = vectors / np.sqrt(np.where(values > 1e-10, values, np.nan)) / unit[:, None]
        return axes

    fit, information = failed.fit, restrict(failed.fit.point, task.held)[1]
    # So close together, values differ from their expansion by rounding alone.
    moves = np.outer([-2e-5, -1e-5, 1e-5, 2e-5], ~task.held / np.sqrt(abs(information.diagonal()) + task.constrained))
    errors = [evaluate(fit, fit.z + move).point.value - fit.point.value - move @ fit.point.gradient for move in moves]
    noise = np.sqrt(np.nanmean(np.square([0.0, *errors])))
    if not noise > 1e-13 * abs(fit.point.value):
        return failed

    is_blurred = noise > TO_BLAME and failed.cause != status.KINK
    powers, axes = np.vander(PLACES, 5, increasing=True), axes_of(information)
    for _ in range(MOST_ROUNDS if np.isfinite(axes).all() else 0):
        longest = LONGEST_IN_LOGS / np.maximum(abs(axes[task.constrained][:, free]).max(0, initial=0), 1e-300)
        reach = np.minimum(np.clip(30 * np.sqrt(noise), SHORTEST, LONGEST), longest)
        points = [
            [evaluate(fit, fit.z + place * axis).point if place else fit.point for place in PLACES]
            for axis in (axes[:, free] * reach).T
        ]
        values = np.array([[point.value - fit.point.value for point in row] for row in points]).T
        if not np.isfinite(values).all():
            break
        terms = np.linalg.pinv(powers) @ values
        noise = np.sqrt(np.square(values - powers @ terms).sum() / (2 * len(free)))
        slopes, curvatures = terms[1] / reach, -2 * terms[2] / reach**2
        slope_error, curvature_error = np.linalg.norm(np.linalg.pinv(powers)[1:3], axis=1)[:, None] * noise
        slope_error, curvature_error = slope_error / reach, 2 * curvature_error / reach**2

        information = np.mean([restrict(point, task.held)[1] for row in points for point in row[2:5]], 0)
        whitened = axes[:, free].T @ information @ axes[:, free]
        agrees = (abs(curvatures - whitened.diagonal()) < STEADY * whitened.diagonal() + 3 * curvature_error).all()
        if not np.isfinite(root := axes_of(information)).all():
            break
        step = np.linalg.solve(whitened, slopes)
        fit, axes = evaluate(fit, fit.z + axes[:, free] @ step / max(1, abs(step).max())), root
        is_readable = (slope_error < MOST_ERROR).all() and (curvature_error < 0.2).all()
        if is_readable and agrees and (abs(step) < reach / 10).all() and fit.outcome != status.INVALID:
            fit = fit._replace(root=root, outcome=np.array(status.INTERIOR, np.int32))
            return Verdict(fit, 0 * fit.z, *failure(status.INTERIOR, status.UNKNOWN, task.held & False, 0 * fit.z))
    return failed._replace(cause=np.array(status.ROUNDING, np.int32)) if is_blurred else failed


def _edge_maximum(run: Run, task: Task, failed: Verdict) -> Verdict:
    """Verify a maximum at a variance of zero, or give `failed` back.

    The noise grows as the variance falls, so the profile is read further inside and extrapolated to the edge.
    """
    travel = (failed.fit.z - task.z) * (task.logarithmic & ~task.held)
    is_edge = np.arange(len(travel)) == abs(travel).argmax()
    side, held = np.sign(travel) * is_edge, task.held | is_edge
    if abs(travel).max() < 3 or ((side > 0) & (task.edges == LOWER_EDGE)).any():
        return failed

    fit = failed.fit
    profile: list[tuple[float, float, float]] = []  # each distance from the end of the climb, its value and its noise
    for distance in SPACING * np.arange(MOST_LEVELS):
        z = fit.z - distance * side
        fits = [rerun(run, task, fit, z + 1e-5 * k * ~task.held, held, np.True_, 0) for k in range(READINGS)]
        # Half the decrement is what the other coordinates would gain by climbing.
        values = np.array([reading.point.value + reading.decrement / 2 for reading in fits])
        if not (noise := np.diff(values).std() / np.sqrt(2)) < MOST_NOISE or fits[0].decrement > 1:
            profile.clear()
            continue
        profile.append((distance, values.mean(), noise))
        if values.mean() < max(value for _, value, _ in profile) - DEEPEST:
            break
    if (limit := _limit(*np.reshape(profile, (-1, 3)).T)) is None:
        return failed

    z, rest = failed.fit.z - profile[0][0] * side, task._replace(held=held, aux=fit.point.aux)
    verdict = judge(run, rest, False, z)
    if verdict.status == status.STALLED and not held.all():
        verdict = _interior_maximum(run, rest, verdict)
    if not verdict.converged:
        return failed
    point = verdict.fit.point._replace(value=np.asarray(limit))
    fit = verdict.fit._replace(point=point, steps=fit.steps + verdict.fit.steps)
    return verdict._replace(fit=fit, side=verdict.side + side, status=np.array(status.BOUNDARY, np.int32))


def _limit(distances: np.ndarray, values: np.ndarray, noises: np.ndarray) -> np.float64 | None:
    """The profile's limit at the edge, if it is clear and nothing further inside is higher.

    The profile is smooth in the variance, which is the first or the second power of the parameter. A cubic in that is
    fitted to as many of the readings nearest the edge as it explains.
    """
    if len(values) < 7:
        return None
    # Nearby readings share much of their rounding error, so their mean is little better than one of them.
    errors = np.exp(np.polyval(np.polyfit(distances, np.log(noises + 1e-12), 1), distances)) + 5e-4
    for count in range(len(values), 6, -1):
        for power in (2, 1):
            variances = np.exp(power * (distances[:count] - distances[count - 1]))
            design = np.vander(variances, 4, increasing=True) / errors[:count, None]
            inverse, scaled = np.linalg.pinv(design), (values - values[0])[:count] / errors[:count]
            if np.square(scaled - design @ (terms := inverse @ scaled)).sum() > 3 * count:
                continue
            limit = values[0] + terms[0]
            inside = values[0] + np.polyval(terms[::-1], np.linspace(0, 1, 100))
            is_highest = np.r_[inside, values[count:]].max() < limit + MOST_DOUBT / 2 and values[-1] < limit - 0.1
            return limit if is_highest and np.linalg.norm(inverse[0]) < MOST_DOUBT else None
    return None


def retreat(run: Run, task: Task, verdict: Verdict, kinked: bool) -> Verdict | None:
    """Judge a fit that stalled close to an edge again from further inside; or give None if there is no such fit.

    As the latents' covariance turns singular, the Hessian's rounding error grows as its condition number squared.
    """
    stalled = verdict.fit
    travel = stalled.z - task.z
    # Far out, rounding errors alone can give a steep slope.
    is_flat = (flatness(stalled) < NOISY_EDGE) | (abs(travel) > sum(RETREATS))
    near_edge = task.constrained & ~task.held & (abs(travel) > RETREATS[0]) & is_flat
    if not (near_edge & (verdict.status == status.STALLED)).any():
        return None
    for distance in RETREATS:
        if (active := near_edge.any(0) & (verdict.status == status.STALLED)).any():
            z = stalled.z - distance * np.sign(travel) * near_edge
            inside = rerun(run, task, stalled, z, near_edge | task.held, active, task.budget)
            inside = inside._replace(outcome=np.where(active, status.STALLED, status.INVALID))
            again = judge(partial(_after, [inside], run), task, kinked)
            verdict = select(active & again.converged, again, verdict)
    return verdict


def _after(made: list[Climb], run: Run, task: Task) -> Climb:
    """Hand out the climbs that have been `made`, and then run each task."""
    return made.pop() if made else run(task)
