"""Find the top of a ridge so narrow that rounding hides its curvature in the Hessian. Batch axes come last.

A covariate far from zero makes one: at a mean of 1e8 standard deviations, the Hessian has no digit left for the
difference between a slope and an intercept. The gradient still has half of its own. So one coordinate of each such
direction is held, the others climb as usual, and differences of the profile's gradient give its curvature.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, repeat, select
from jaxmle.numerics.linalg import diagonal, eigh, identity, inverse_root, matmul, matvec, transpose
from jaxmle.solver.newton import Climb, Run, Task, rerun, restrict, rounding_floor
from jaxmle.solver.status import INVALID

MOST_STEPS = 40
STEPS_PER_PROBE = 50
# In standard errors. Only a true quadratic shows the same curvature over both, to within the tolerance.
WIDTHS, TOLERANCE = (0.05, 0.02), 5e-3


class Ridge(NamedTuple):
    """Where the climb along a ridge ended."""

    z: Array
    root: Array  # of the covariance of the coordinates that are held
    is_top: Array  # whether that is a verified maximum


def blurred(task: Task, fit: Climb) -> Array:
    """Mark one coordinate for each direction whose curvature is lost to rounding, by pivoted elimination."""
    xp, information = namespace(task, fit), restrict(fit.point, task.held)[1]
    scale = xp.sqrt(abs(diagonal(information)))
    scale = xp.where(scale > 0, scale, 1)
    values, vectors = eigh(information / scale / scale[:, None])
    weak = xp.where(abs(values) < 5e3 * np.finfo(fit.z.dtype).eps, vectors, 0)
    place = np.arange(len(scale)).reshape(-1, *[1] * (scale.ndim - 1))

    def pivot(state: tuple[Array, Array]) -> tuple[Array, Array]:
        projector, chosen = state
        # A ridge that is straight in the values bends in a logarithm, unless that is the one held.
        lead = (place == (diagonal(projector) * (1 + task.constrained)).argmax(0)) & (diagonal(projector).sum(0) > 0.5)
        column = matvec(projector, lead.astype(scale.dtype))
        column = column / xp.sqrt(xp.where(lead.any(0), (column * lead).sum(0), 1))
        return projector - column * column[:, None], chosen | lead

    first = matmul(weak, transpose(weak)), xp.zeros(scale.shape, bool)
    return repeat(lambda state: (diagonal(state[0]).sum(0) > 0.5).any(), pivot, first)[1]


def along_profile(fit: Climb, moves: Array) -> Array:
    """Extend `moves` (p, k) of held coordinates by the moves that keep the others at their maximum."""
    return moves + matmul(fit.root, matmul(transpose(fit.root), matmul(fit.point.hessian, moves)))


def whole_root(fit: Climb, held: Array, root: Array) -> Array:
    """The root of the covariance of a climb that held a ridge's coordinates, given theirs."""
    xp = namespace(fit, held, root)
    conditional = xp.where(held[:, None], 0, inverse_root(restrict(fit.point, held)[1]))
    return conditional + along_profile(fit, root)


class _RidgeState(NamedTuple):
    """The state of `climb_ridge`."""

    steps: Array
    is_open: Array
    here: Climb
    step: Array
    root: Array  # whitens the profile's curvature as last measured
    is_top: Array


def climb_ridge(run: Run, task: Task, fit: Climb, weak: Array, active: Array) -> Ridge:
    """Maximize the profile of the `weak` coordinates, by Newton's method with a Hessian from differences."""
    xp, held, eps = namespace(fit, weak, active), task.held | weak, np.finfo(fit.z.dtype).eps
    eye, rank = identity(fit.root), xp.cumsum(weak, 0) * weak
    both = weak & weak[:, None]

    def measure(now: _RidgeState, width: Array) -> tuple[Climb, Array, Array]:
        """The profile after a step, with its slope and curvature in the coordinates that `now.root` whitens."""

        def probe(state: tuple[Array, Climb, Array, Array]) -> tuple[Array, Climb, Array, Array]:
            """Probe 0 takes the step. Each later pair moves one weak coordinate either way."""
            number, centre, slope, curvature = state
            column, sign = (number > 0) & (rank == (number + 1) // 2), xp.where(number % 2 == 1, width, -width)
            is_open = now.is_open & ((number == 0) | column.any(0))
            move = xp.where(
                number == 0, now.step, sign * matvec(along_profile(centre, now.root), column.astype(slope.dtype))
            )
            end = rerun(run, task, centre, centre.z + move, held, is_open, STEPS_PER_PROBE)
            end_slope = matvec(transpose(along_profile(end, now.root)), end.point.gradient)
            end_slope = xp.where(end.outcome == INVALID, np.nan, end_slope)
            curvature -= xp.where(column, end_slope[:, None] / (2 * sign), 0)
            return number + 1, *select(number == 0, (end, end_slope), (centre, slope)), curvature

        first = xp.int32(0), now.here, xp.zeros_like(fit.z), xp.zeros_like(fit.root)
        probes = 2 * xp.where(now.is_open, weak.sum(0), 0).max()
        _, centre, slope, curvature = repeat(lambda state: now.is_open.any() & (state[0] <= probes), probe, first)
        return centre, slope, xp.where(both, (curvature + transpose(curvature)) / 2, eye)

    def iterate(now: _RidgeState) -> _RidgeState:
        there, slope, curvature = measure(now, xp.where(now.steps % 2, *WIDTHS).astype(fit.z.dtype))
        floor = rounding_floor(task._replace(z=there.z), there.point).sum(0)
        is_finite = xp.isfinite(slope + curvature.sum(0)).all(0)
        accepted = now.is_open & is_finite & (there.point.value > now.here.point.value - 1e-3 - 10 * floor**0.5)
        values, vectors = eigh(curvature)
        rescale = xp.where(both, matmul(vectors / xp.sqrt(xp.maximum(abs(values), 1e-4)), transpose(vectors)), 0)
        root, slope = matmul(now.root, rescale), matvec(rescale, slope)
        # A curvature far from the one that set the widths was not measured well enough to step by.
        is_known = (abs(xp.log10(abs(values))) < 2).all(0)
        step = xp.where(is_known, matvec(along_profile(there, root), slope), 0)
        is_top = accepted & (abs(values - 1) < TOLERANCE).all(0) & ((slope**2).sum(0) < 1e-8 + 10 * floor)
        is_beyond = (abs(eps * along_profile(there, root)).max(1) ** 2 * abs(diagonal(there.point.hessian)) > 1e-4).any(
            0
        )
        retry = now._replace(step=xp.where(now.is_open, now.step / 4, now.step))
        new = select(accepted, now._replace(here=there, step=step, root=root), retry)
        is_open = now.is_open & ~is_top & ~(accepted & is_beyond) & (accepted | (now.step != 0).any(0))
        return new._replace(steps=now.steps + 1, is_open=is_open, is_top=now.is_top | is_top)

    root = xp.where(both, eye / xp.sqrt(1e4 * eps * abs(diagonal(fit.point.hessian))), 0)
    first = _RidgeState(xp.int32(0), active, fit, xp.zeros_like(fit.z), root, active & False)
    end = repeat(lambda now: now.is_open.any() & (now.steps < MOST_STEPS), iterate, first)
    return Ridge(end.here.z + end.step, end.root, end.is_top)
