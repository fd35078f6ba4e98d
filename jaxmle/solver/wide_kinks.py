"""A maximum on kinks among too many coordinates for a dense Hessian, as in a lasso of thousands of coefficients.

As in `solver.kinks`, it follows the maxima of an objective whose corners are ever less rounded. It runs on the host.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.solver import status
from jaxmle.solver.failures import failure
from jaxmle.solver.kinks import ATTEMPTS, PROBE, STAGES, is_pinned, step_aside, with_rounding
from jaxmle.solver.matrix_free import MatrixFree
from jaxmle.solver.mode import padded
from jaxmle.solver.newton import Climb, Point, Task
from jaxmle.solver.verdict import Verdict

# No probe can visit each direction, so more of the stages must succeed than for a dense Hessian.
FEWEST_STAGES = 4
MOST_CLIMBS = 4
# The stages take many short steps. Conjugate gradients are quicker than a Hessian that takes more products than this.
MOST_COLOURS = 20


class OnKinks(NamedTuple):
    """A verified maximum that may lie on kinks."""

    verdict: Verdict  # its `blamed` coordinates are those that the kinks pin
    factor: Factor | None  # of the information between the kinks, where that is sparse and definite


def settle_wide_kinks(exact: MatrixFree, rounded: MatrixFree, task: Task, failed: Verdict) -> OnKinks | None:
    """A verified maximum that is no lower than the failure, if there is one.

    `exact` is the objective itself, and `rounded` the one with rounded corners, as `kinks.with_rounding` lays it out.
    """
    size, share, sparse = len(task.z), ATTEMPTS[0][0], rounded.sparse
    if sparse is not None and sparse.kinds.max() > MOST_COLOURS:
        rounded = replace(rounded, sparse=None)
    z = failed.fit.z if failed.status in (status.STALLED, status.MAX_STEPS) else task.z
    reference = z + step_aside(z, task.z, failed.fit.peak)

    def stage(z: np.ndarray, share: float, held: np.ndarray = task.held) -> Task:
        return with_rounding(task._replace(held=held), z, reference, share)

    def climb(z: np.ndarray, share: float, held: np.ndarray) -> Climb:
        """Climb one stage. It may stall while a coordinate that barely touches its kink still changes curvature."""
        # The curvature of a rounded corner holds only over its width.
        solver = replace(rounded, nudge=rounded.nudge * np.sqrt(share / ATTEMPTS[0][0]))
        for _ in range(MOST_CLIMBS):
            if (fit := solver.run(stage(z, share, held))).outcome != status.STALLED:
                break
            z = fit.z[:size]
        return fit

    first = rounded.judge(stage(task.z, share), False, stage(z, share).z)
    if not first.converged:
        return None
    side, last, before = first.side[:size], first.fit, first.fit.z[:size]
    steps = failed.fit.steps + first.fit.steps
    held, unit = task.held | (side != 0), np.sqrt(abs(first.fit.point.hessian[:size]))
    for count in range(1, STAGES):
        new = climb(last.z[:size] + (last.z[:size] - before) / 10, share / 10, held)
        if new.outcome != status.INTERIOR:
            if count < FEWEST_STAGES:
                return None
            break
        before, last, share, steps = last.z[:size], new, share / 10, steps + new.steps
        if (leaves := last.point.gradient[:size] * side < 0).any():  # Less rounded, they may belong off their edges.
            again = rounded.judge(stage(task.z, share), False, stage(np.where(leaves, task.z, last.z[:size]), share).z)
            if not again.converged:
                return None
            side, last = again.side[:size], again.fit
            held, before = task.held | (side != 0), np.where(held | (side != 0), last.z[:size], before)

    z = last.z[:size] + (last.z[:size] - before) / 9  # Each further stage would move a tenth as far as the last.
    frozen = stage(last.z[:size], -share, held)  # A negative share gives the derivatives between the kinks.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, size)) * ~held
    early, late, smooth = (_curvatures(rounded, at, signs, unit) for at in (first.fit.z, last.z, frozen.z))
    value, gradient = exact.slope(z)
    noise, moves = 1e-9 + 1e-13 * abs(value), PROBE * signs / np.sqrt(np.where(late > 0, late, np.inf))
    # Beside a jump, the rounded maximum is held by a slope that the objective itself does not have.
    from_jumps = (rounded.slope(last.z)[1] - rounded.slope(frozen.z)[1])[:size]
    is_continuous = (abs(from_jumps) <= PROBE * unit)[~held].all()
    falls = all(exact.slope(z + move)[0] < value + noise for move in (*moves[:2], *-moves[:2]))
    if not (is_continuous and falls and value > failed.fit.point.value - 1e-6):
        return None

    pinned = is_pinned(early, late, smooth) & ~held
    pinned |= exact.hidden_kinks(task, z, smooth, held | pinned)
    code = status.BOUNDARY if pinned.any() or side.any() else status.INTERIOR
    fit = failed.fit._replace(z=z, point=Point(np.asarray(value), gradient, -smooth, task.aux), steps=steps)
    verdict = Verdict(fit, side, *failure(code, status.KINK if pinned.any() else status.UNKNOWN, pinned, 0 * z))
    if sparse is None:
        return OnKinks(verdict, None)
    # A pinned coordinate may have no curvature between the kinks.
    entries = sparse.holding(frozen.held, frozen.z)[2]
    factor = factorize(sparse.plan, entries + padded(1e-7 * early * pinned, len(entries)))
    return OnKinks(verdict, factor if np.isfinite(factor.logdet) else None)


def _curvatures(objective: MatrixFree, z: np.ndarray, signs: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The size of each row of the Hessian in the first coordinates, from its products with some random signs."""
    moves = signs / np.where(unit > 0, unit, 1)
    images = [objective.curvature(z, padded(move, len(z)))[: len(unit)] for move in moves]
    return unit * np.sqrt(np.mean(np.square(images), 0))
