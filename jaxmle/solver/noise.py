"""Verify a maximum whose derivatives are blurred by rounding errors, from values far enough apart to outweigh them.

A stiff prior, such as that of a long smooth trend, leaves the latents' information ill-conditioned. Its
log-determinant then has only a few decimals and its gradient fewer, so Newton's last steps never settle. It runs on
the host, one dataset at a time.
"""

import numpy as np

from jaxmle.solver import status
from jaxmle.solver.failures import failure
from jaxmle.solver.members import each_member
from jaxmle.solver.newton import STEADY, Climb, Run, Task, rerun, restrict
from jaxmle.solver.verdict import Verdict

# Where each axis is read, as shares of the reach. A quartic through them leaves two residuals.
PLACES = np.array([-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1])
# In standard errors: the shortest reach and the longest, and the most error that noise may leave in an estimate.
SHORTEST, LONGEST, MOST_ERROR = 0.01, 1.0, 0.03
# The most that a reach changes a coordinate on a log scale.
LONGEST_IN_LOGS = 0.5
MOST_ROUNDS = 4
# Noise in the log-likelihood above this is named as the cause of a failure.
TO_BLAME = 1e-4


def settle_noise(run: Run, task: Task, verdict: Verdict) -> Verdict:
    """Replace each stalled climb by a maximum that is verified above the noise, or blame noise that is too large."""
    is_stalled = (verdict.status == status.STALLED) & (task.budget > 0) & ~task.held.all(0)
    return each_member(_settle, run, task, verdict, is_stalled)


def _settle(run: Run, task: Task, failed: Verdict) -> Verdict:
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
    noise = np.std([0.0, *errors], ddof=1)
    if not noise > 1e-13 * abs(fit.point.value):
        return failed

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
        slope_error, bend_error = np.linalg.norm(np.linalg.pinv(powers)[1:3], axis=1)[:, None] * noise
        slope_error, bend_error = slope_error / reach, 2 * bend_error / reach**2

        information = np.mean([restrict(point, task.held)[1] for row in points for point in row[2:5]], 0)
        whitened = axes[:, free].T @ information @ axes[:, free]
        agrees = (abs(curvatures - whitened.diagonal()) < STEADY * whitened.diagonal() + 3 * bend_error).all()
        if not np.isfinite(root := axes_of(information)).all():
            break
        step = np.linalg.solve(whitened, slopes)
        fit, axes = evaluate(fit, fit.z + axes[:, free] @ step / max(1, abs(step).max())), root
        is_readable = (slope_error < MOST_ERROR).all() and (bend_error < 0.2).all()
        if is_readable and agrees and (abs(step) < reach / 10).all() and fit.outcome != status.INVALID:
            fit = fit._replace(root=root, outcome=np.int32(status.INTERIOR))
            return Verdict(fit, 0 * fit.z, *failure(status.INTERIOR, status.UNKNOWN, task.held & False, 0 * fit.z))
    is_blurred = noise > TO_BLAME and failed.cause != status.KINK
    return failed._replace(cause=np.int32(status.ROUNDING)) if is_blurred else failed
