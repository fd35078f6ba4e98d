"""Say why a climb found no maximum, and which coordinates are at fault. Batch axes come last."""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, Integer, namespace, repeat, select
from jaxmle.numerics.linalg import diagonal, eigh, identity, inverse_root, matmul, matvec, transpose, uneven
from jaxmle.solver import status
from jaxmle.solver.newton import RESOLUTION, Climb, Run, Task, has_run_away, rerun, restrict, rounding_floor


class Failure(NamedTuple):
    """How a climb ended and why. A verified maximum is recorded in the same way, with its status."""

    status: Array  # this and `cause` are codes of `solver.status`
    cause: Array
    blamed: Array  # a mask of the coordinates at fault
    direction: Array  # along which the likelihood rises without end, or is flat


def failure(code: Integer, cause: Integer, blamed: Array, direction: Array) -> Failure:
    """Make a `Failure`, with the codes broadcast over the batch of `blamed`, which is (p, *batch)."""
    xp = namespace(code, cause, blamed, direction)
    codes, causes = (xp.broadcast_to(xp.asarray(value, np.int32), blamed.shape[1:]) for value in (code, cause))
    return Failure(codes, causes, blamed, direction)


def classify(run: Run, task: Task, fit: Climb, held: Array, kinked: bool, active: Array) -> Failure:
    """Name the failure of each `active` climb, which ended at no verified maximum.

    In order of precedence: a parameter has collapsed, as a variance does onto one observation; the likelihood rises
    without end along a ray; it is flat in some direction; or the climb has only stalled or run out of steps.
    """
    xp = namespace(fit, held)
    eps = np.finfo(fit.z.dtype).eps
    gradient, information = restrict(fit.point, held)
    travel = xp.where(held, 0, fit.z - task.z)

    # Measure each coordinate in standard errors, or in its own size where that is smaller: flat then means that a
    # change as large as the coordinate costs nothing, whatever the units.
    size = xp.maximum(xp.maximum(abs(travel), abs(fit.z)), xp.where(fit.peak > 0, 1 / fit.peak, 1))
    curvature = abs(diagonal(information))
    natural_size = xp.where(task.logarithmic, xp.maximum(size, 1), size)
    unit = xp.where(held, 1, 1 / xp.sqrt(curvature + natural_size**-2))
    scaled = information * unit * unit[:, None]
    values, vectors = eigh(scaled)
    is_flat = abs(values) < xp.clip(100 * abs(values).min(0), eps**0.45, 1e-3)
    flat = xp.where(is_flat, vectors, 0)
    steepness = abs(gradient * unit)
    is_stationary = (steepness.max(0) < 0.03) & is_flat.any(0)

    def project(vector: Array) -> Array:
        """The part of `vector` that lies in the flat directions."""
        return unit * matvec(flat, matvec(transpose(flat), vector / unit))

    def project_by_peaks(vector: Array) -> Array:
        """As `project`, in units of the peak curvatures. The final ones make light of a coordinate gone flat."""
        basis = flat * (unit * fit.peak)[:, None]
        gram = matmul(transpose(basis), basis)
        root = inverse_root(gram + identity(gram) * (eps**0.5 * diagonal(gram) + (diagonal(gram) == 0)))
        return unit * matvec(flat, matvec(root, matvec(transpose(root), matvec(transpose(basis), vector * fit.peak))))

    def stands_out(direction: Array) -> Array:
        """The coordinates that take a real part in `direction`."""
        share = abs(direction / unit)
        is_large = share > 1e-3 * share.max(0)
        return _first_nonempty(is_large & (abs(direction) * fit.peak > 1e-3), is_large)

    # The fourth ray is for a likelihood whose derivatives overflow while it still rises.
    rays = [project(travel), project(xp.where(held, 0, fit.z)), project(travel) / 16, 16 * travel]
    worth_trying = [active & is_stationary] * 3 + [active & fit.blocked]
    # A coordinate that was saturated from the start never showed the curvature to measure it by.
    is_vague = ~held & (fit.z**2 * abs(diagonal(information)) < eps**0.45)
    rays.append(xp.where(is_vague, fit.z, 0))
    worth_trying.append(active & ~is_stationary & (steepness.max(0) < 0.03) & is_vague.any(0))
    rays.append(project_by_peaks(travel))
    worth_trying.append(active & is_stationary)
    escapes, ray = first_escape(run, task, fit, held, xp.stack(rays), xp.stack(worth_trying))

    involved = (flat**2).sum(1) > 1e-5
    is_plateau = (involved & (abs(diagonal(scaled)) < 1e-12)).any(0) & kinked
    if kinked:  # Between two kinks the likelihood is level too, but only for a while.
        far_ahead = rerun(run, task, fit, fit.z + 1000 * ray, held, escapes & is_plateau, 0)
        escapes &= ~(fit.point.value - far_ahead.point.value > 1e-2)

    at_last_digit = rounding_floor(task._replace(z=fit.z, held=held), fit.point) > RESOLUTION / len(fit.z)
    # Derivatives may overflow well before the value does.
    ran_away = has_run_away(3 * fit.z, task.constrained) & (abs(travel) > 14)
    # Rounding can hide the gain before any estimate is at its last digit: in a gamma's shape and scale, which
    # collapse as a pair, or in a covariance matrix that the likelihood factors again.
    is_sharp = (xp.where(task.logarithmic, 1, fit.z**2) * abs(diagonal(information)) > eps**-0.65).any(0)
    is_rising = (steepness > 0.03) & (fit.outcome == status.STALLED) & (not kinked)
    is_paired = (abs(diagonal(information)) > eps**-0.6) & is_flat.any(0)
    is_spike = task.constrained & (abs(travel) > 14) & ((is_sharp & is_rising) | is_paired)
    collapsed = (ran_away | is_spike).any(0) | (at_last_digit.any(0) & (fit.outcome != status.MAX_STEPS))
    far = (abs(travel) > 10) & ~at_last_digit
    suspects = _first_nonempty(far & task.constrained, ran_away, far, at_last_digit, ran_away | is_spike)

    weakest = unit * matvec(flat, uneven(values))
    cause = xp.where(fit.blocked, status.SUPPORT, status.KINK if kinked else status.UNKNOWN)
    result = failure(
        xp.where(fit.outcome == status.MAX_STEPS, status.MAX_STEPS, status.STALLED),
        cause,
        steepness > 0.1 * steepness.max(0),
        gradient * unit**2,
    )
    unidentified = failure(status.UNIDENTIFIED, xp.where(is_plateau, status.KINK, status.UNKNOWN), involved, weakest)
    unbounded = failure(status.UNBOUNDED, status.UNKNOWN, stands_out(ray), ray)
    has_collapsed = collapsed & ~(escapes & ~at_last_digit.any(0) & ~is_spike.any(0))
    collapse = failure(status.UNBOUNDED, status.COLLAPSE, suspects, xp.where(suspects, travel, 0))
    for applies, case in [(is_stationary, unidentified), (escapes, unbounded), (has_collapsed, collapse)]:
        result = select(applies, case, result)
    return result


def first_escape(
    run: Run, task: Task, fit: Climb, held: Array, rays: Array, worth_trying: Array
) -> tuple[Array, Array]:
    """Find a ray on which the likelihood is worse behind and no worse ahead, as it is under separation.

    `rays` is (k, p, *batch), and `worth_trying` (k, *batch). Gives whether there is such a ray, and the first one.
    """
    xp = namespace(fit, rays)

    def try_next(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        """Each ray takes two probes: one ahead, and then one behind."""
        probe, escapes, best, loss_ahead = state
        ray, is_behind = rays[probe // 2], probe % 2 == 1
        active = worth_trying[probe // 2] & ~escapes
        end = rerun(run, task, fit, fit.z + xp.where(is_behind, -ray, ray), held, active, 0)
        loss = fit.point.value - end.point.value
        is_escape = active & is_behind & ~(loss <= 1e-6) & (loss_ahead < xp.fmin(0.1 * loss, 1e-2))
        # Unless it overflows on the way, a likelihood that still gains much has yet to show that it has no top.
        is_escape &= fit.blocked | (-loss_ahead < xp.fmin(0.1 * loss, 1e-2))
        return probe + 1, escapes | is_escape, xp.where(is_escape, ray, best), loss

    start = xp.int32(0), worth_trying[0] & False, rays[0], fit.point.value
    return repeat(lambda state: state[0] < 2 * len(rays), try_next, start)[1:3]


def _first_nonempty(*masks: Array) -> Array:
    """The first mask that marks any coordinate, for each member of the batch."""
    result = masks[-1]
    for mask in reversed(masks[:-1]):
        result = select(mask.any(0), mask, result)
    return result


def hidden_kinks(run: Run, task: Task, fit: Climb, held: Array, active: Array) -> Array:
    """The coordinates whose standard errors a kink nearby makes false.

    Over half a standard error, a smooth likelihood's slope changes about as its Hessians say. At a kink the slope
    jumps unseen by the Hessian, and near a cusp the Hessian holds for no distance at all.
    """
    xp = namespace(fit, held)
    reach = 0.6 * uneven(fit.z) / xp.maximum(1, xp.where(task.constrained[:, None], abs(fit.root), 0).max(0))
    reach = xp.where(abs(fit.root).max(0) > 0, reach, 0)
    move = matvec(fit.root, reach)

    def whiten(vector: Array) -> Array:
        return matvec(transpose(fit.root), xp.where(held, 0, vector)) / reach

    def visit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sign, secant, tangent = state
        end = rerun(run, task, fit, fit.z + sign * move, held, active, 0)
        gradient, information = restrict(end.point, held)
        secant = secant - sign * whiten(gradient) / 2
        tangent = xp.maximum(tangent, abs(whiten(matvec(information, move))))
        return sign + 2, secant, tangent

    zero = xp.zeros_like(fit.z)
    _, secant, tangent = repeat(lambda state: state[0] < 2, visit, (xp.asarray(-1, fit.z.dtype), zero, zero))
    is_false = (abs(secant) > 2 * xp.maximum(1, tangent)) | (xp.maximum(abs(secant), tangent) < 0.25)
    return active & (xp.where(is_false, fit.root**2, 0).sum(1) > 0.3 * (fit.root**2).sum(1))
