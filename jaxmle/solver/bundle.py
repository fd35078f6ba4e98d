"""Find and verify a maximum on a kink whose corners cannot be rounded, from the objective's own derivatives.

This serves a marginal likelihood, and a corner inside a loop, a sort or a table look-up. Near a kink the objective is
the least of a few smooth pieces, and each evaluation gives the quadratic expansion of one of them. The bundle-Newton
method of Lukšan and Vlček steps to the highest point under all the expansions. At a maximum, some weighted mean of
the pieces' gradients is zero. It runs on the host, one dataset at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.solver import status
from jaxmle.solver.failures import failure
from jaxmle.solver.kinks import falls_on_every_side, root_between_kinks
from jaxmle.solver.members import each_member
from jaxmle.solver.newton import Climb, Point, Run, Task, has_run_away, rerun, restrict
from jaxmle.solver.trust_region import LONGEST_LOG_STEP
from jaxmle.solver.verdict import Verdict, judge

# The expansions that prove a maximum are taken within this many standard errors of it.
NEAR = 1e-3
# The most numbers in all the Hessians that are kept.
MOST_KEPT = 2**24
# For the probes, a jump in the gradient counts as the curvature that it would have over so many standard errors.
KINK_WIDTH = 1e-6


class SmoothPiece(NamedTuple):
    """The objective's expansion at `z`, in which held coordinates have no slope."""

    z: np.ndarray
    value: float
    gradient: np.ndarray
    information: np.ndarray


class BundleTop(NamedTuple):
    """Where the steps ended, with means over the pieces that meet there, weighted by their Lagrange multipliers."""

    fit: Climb
    gradient: np.ndarray
    information: np.ndarray  # the curvature between the kinks
    jumps: np.ndarray  # the covariance of the gradients


def settle_by_bundle(run: Run, task: Task, verdict: Verdict) -> Verdict:
    """Replace each failure that a kink may have caused by a verified maximum that is no lower, if there is one."""
    is_stuck = np.isin(verdict.status, (status.STALLED, status.MAX_STEPS)) | (verdict.cause == status.KINK)
    with blas_threads(len(task.z), len(task.z) < 25):
        return each_member(_settle, run, task, verdict, is_stuck & ~verdict.converged & (task.budget > 0))


def _settle(run: Run, task: Task, failed: Verdict) -> Verdict:
    """For one dataset, climb by the bundle and verify the end. Gives `failed` back if any check fails."""
    top = _ascend(lambda near, z: rerun(run, task, near, z, task.held, np.True_, 0), task, failed.fit)
    if top is None or top.fit.point.value < failed.fit.point.value - 1e-6:
        return failed
    curvatures, jumps = abs(top.information.diagonal()), top.jumps.diagonal()
    pinned = jumps > 1e-8 * (curvatures + task.logarithmic)

    # With the pinned coordinates held the rest is smooth, and the usual verdict finds its edges.
    def judge_rest(pinned: np.ndarray) -> Verdict:
        return judge(run, task._replace(held=task.held | pinned, aux=top.fit.point.aux), True, top.fit.z)

    rest = judge_rest(pinned)
    if rest.status == status.STALLED and rest.cause == status.KINK:  # A kink nearby makes their errors false too.
        rest = judge_rest(pinned := pinned | rest.blamed)
    held = task.held | (rest.side != 0)
    if not rest.converged or (~held * (rest.fit.z - top.fit.z) ** 2) @ (curvatures + jumps) > NEAR**2:
        return failed

    def among_free(information: np.ndarray) -> np.ndarray:
        return restrict(Point(np.zeros(()), top.gradient, -information), held)[1]

    coarse, sharp = (among_free(top.information + top.jumps / width) for width in (1.0, KINK_WIDTH))
    unit = np.sqrt(abs(sharp.diagonal()))
    values, vectors = np.linalg.eigh(np.nan_to_num(sharp / unit / unit[:, None]))
    axes = ~held[:, None] * vectors / np.sqrt(values) / unit[:, None]
    if not (values[0] > 1e-14 and np.square(top.gradient @ axes).sum() < 1e-8):
        return failed
    end = rerun(run, task, rest.fit, rest.fit.z, held, np.True_, 0)
    if not falls_on_every_side(run, task, end, held, axes, coarse, np.array(True)):
        return failed

    root = np.where(pinned[:, None], np.nan, root_between_kinks(among_free(top.information), held, pinned, coarse))
    fit = rest.fit._replace(root=root, steps=top.fit.steps + rest.fit.steps)
    if not np.isnan(root).any():
        return rest._replace(fit=fit)
    return Verdict(fit, rest.side, *failure(status.BOUNDARY, status.KINK, pinned & False, 0 * fit.z))


def _ascend(evaluate: Callable[[Climb, np.ndarray], Climb], task: Task, start: Climb) -> BundleTop | None:
    """Take bundle-Newton steps from `start` to the top, or give None if they come to no end.

    `evaluate` takes a climb whose `aux` is a warm start, and a point.
    """
    size = len(task.z)
    most = int(np.clip(MOST_KEPT // size**2, 4, 2 * size + 10))

    def piece_at(fit: Climb) -> SmoothPiece:
        return SmoothPiece(fit.z, float(fit.point.value), *restrict(fit.point, task.held))

    best = evaluate(start, start.z)
    if best.outcome == status.INVALID:
        return None
    pieces, weights = [piece_at(best)], np.ones(1)
    damping, gain, idle = 1e-2, 0.0, 0
    for count in range(1, int(task.budget)):
        value, noise = float(best.point.value), 1e-11 + 1e-14 * abs(float(best.point.value))
        gaps, gradients = _moved_to(best.z, value, pieces)
        information = np.sum([weights[k] * pieces[k].information for k in np.flatnonzero(weights)], 0)
        scale = abs(np.diagonal(information)) + np.square(gradients).max(0)
        whitener = _whitener(information, scale, damping) * ~task.held[:, None]
        step, weights = _highest_under(gaps, gradients, whitener, max(1.0, 10 * gain))
        predicted = (gaps + gradients @ step).min() / 2
        # A kink may curve, so aim again with each piece's own curvature along that step.
        bends = np.array([step @ piece.information @ step / 2 for piece in pieces])
        step, weights = _highest_under(gaps - bends + bends.max(), gradients, whitener, max(1.0, 10 * gain))
        if not np.isfinite(predicted + step.sum()) or idle > 40 + 4 * most:
            return None

        if predicted < noise and damping <= 1e-6:
            mean = weights @ gradients
            jumps = (gradients - mean).T * weights @ (gradients - mean)
            metric = abs(np.diagonal(information)) + jumps.diagonal()
            distances = np.sqrt(np.square([piece.z - best.z for piece in pieces]) @ metric)
            if not (is_far := (distances > NEAR) & (weights > 0)).any():
                last = evaluate(best, best.z + step) if np.square(step) @ metric < NEAR**2 else best
                best = last if last.point.value > value - noise else best
                return BundleTop(best._replace(steps=start.steps + np.int32(count)), mean, information, jumps)
            # An expansion from afar proves nothing here. Take it again from much closer, on the same side.
            for k in np.flatnonzero(is_far):
                if (closer := evaluate(best, best.z + (pieces[k].z - best.z) / 30)).outcome == status.INVALID:
                    return None
                pieces[k] = piece_at(closer)
            idle += 1
            continue
        if predicted < noise:
            damping, idle = 1e-10, idle + 1
            continue

        shrink = max(1.0, (task.constrained * abs(step)).max() / LONGEST_LOG_STEP)
        trial = evaluate(best, best.z + step / shrink)
        change = trial.point.value - value if trial.outcome != status.INVALID else -np.inf
        ratio = change * shrink / predicted
        idle = 0 if change > 1e-7 else idle + 1
        if ratio > 0.01:
            best, gain, damping = trial, change, damping / (10 if ratio > 0.5 else 1)
        elif not change > -1 - 10 * predicted:
            damping = max(10 * damping, 1e-3)
            continue
        else:
            gap, gradient = _moved_to(best.z, value, [piece_at(trial)])
            is_informative = gap[0] + gradient[0] @ step < 0.5 * (gaps + gradients @ step).min()
            damping = damping if is_informative else max(4 * damping, 1e-4)
        if has_run_away(best.z, task.constrained & ~task.held).any():
            return None
        # The piece at the best point stays, then those that bear weight, then the latest.
        is_centre = np.array([piece.z is best.z for piece in pieces])
        kept = np.sort(np.lexsort((np.arange(len(pieces)), weights, is_centre))[1 - most :])
        pieces, weights = [*(pieces[k] for k in kept), piece_at(trial)], np.r_[weights[kept], 0.0]
        weights = weights / weights.sum()
    return None


def _moved_to(z: np.ndarray, value: float, pieces: list[SmoothPiece]) -> tuple[np.ndarray, np.ndarray]:
    """At `z`, where the objective is `value`: how far each piece's expansion is from that, and its gradient."""
    gradients = np.array([piece.gradient - piece.information @ (z - piece.z) for piece in pieces])
    rises = [(piece.gradient + there) @ (z - piece.z) / 2 for piece, there in zip(pieces, gradients, strict=True)]
    return abs(np.array([piece.value - value for piece in pieces]) + rises), gradients


def _whitener(information: np.ndarray, scale: np.ndarray, damping: float) -> np.ndarray:
    """W with W W' the inverse of the information, once that is made definite and `damping` times `scale` is added."""
    unit = np.sqrt(np.where(scale > 0, scale, 1))
    values, vectors = np.linalg.eigh(np.nan_to_num(information / unit / unit[:, None]))
    return vectors / np.sqrt(abs(values) + max(damping, 1e-10)) / unit[:, None]


def _highest_under(
    gaps: np.ndarray, gradients: np.ndarray, whitener: np.ndarray, ceiling: float
) -> tuple[np.ndarray, np.ndarray]:
    """The step d = W x that maximizes min(gaps + gradients d) - |x|² / 2, and the weight of each piece.

    With the minimum v valued at v - v² / (2 ceiling), this is Lawson and Hanson's least distance problem, whose dual
    is nonnegative least squares. That only shortens a step whose gain nears the ceiling.
    """
    from scipy.optimize import nnls  # It is slow to import.

    slopes, root = gradients @ whitener, np.sqrt(ceiling)
    columns = np.vstack([slopes.T, np.full(len(gaps), root), (ceiling - gaps) / root])
    lengths = np.linalg.norm(columns, axis=0)
    if not np.isfinite(lengths).all():
        return np.full(len(whitener), np.nan), np.full(len(gaps), np.nan)
    dual = nnls(columns / lengths, np.eye(len(columns))[-1], maxiter=100 * len(gaps))[0] / lengths
    multipliers = dual * root / (1 - columns[-1] @ dual)
    return whitener @ (multipliers @ slopes), multipliers / multipliers.sum()
