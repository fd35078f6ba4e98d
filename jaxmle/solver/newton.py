"""The trust-region Newton iteration that every fit uses.

A *task* says what to maximize and from where, and a *climb* is where it ended. The *information* is the negative
Hessian, and the *decrement* is g' information⁻¹ g for the gradient g: the squared length of Newton's step in standard
errors, and twice the gain that it promises.

Vectors have shape (p, *batch) and matrices (p, p, *batch), where the batch of datasets may be empty. `advance` takes
one evaluation and names the next point to try, so the same iteration runs in a compiled loop, across a pool of
datasets, or from Python when an evaluation is a pass over a stream.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, Integer, Numeric, namespace, select
from jaxmle.numerics.linalg import diagonal, identity, matmul, matvec, transpose
from jaxmle.problem.constraints import AROUND_ZERO, NO_EDGE
from jaxmle.solver.status import INTERIOR, INVALID, MAX_STEPS, RUNNING, STALLED
from jaxmle.solver.trust_region import Step, propose

# The most coordinates for which a dense Hessian is formed.
MOST_DENSE = 2000
# At a maximum, a Newton step changes the curvature by far less than this; on a drift to infinity, by half or more.
STEADY = 0.1
# The most that the spacing of floating-point numbers may add to the decrement: a tenth of a standard error.
RESOLUTION = 1e-2
# The largest rounding error in a log-likelihood that a climb allows for.
MOST_ROUNDING = 0.02
# The share of its trust-region scale that a coordinate keeps from one step to the next.
SCALE_MEMORY = 0.5
# The steps after which a climb stops if its Hessian is singular to rounding.
PATIENCE = 50


class Point(NamedTuple):
    """An objective at one point. `aux` is whatever else it computed there, and comes back as its next warm start."""

    value: Array
    gradient: Array
    hessian: Array
    aux: Any = ()

    @classmethod
    def undefined(cls, size: int, aux: Any) -> "Point":
        """A point of `size` coordinates at which the objective has no value, so that a climb steps back from it."""
        return cls(np.full((), np.nan), np.full(size, np.nan), np.full((size, size), np.nan), aux)


class Task(NamedTuple):
    """A maximization from `z`, over the coordinates that are not `held`."""

    z: Array
    aux: Any  # the objective's first warm start
    held: Array
    edges: Array  # of each coordinate: NO_EDGE, LOWER_EDGE, BOTH_EDGES or AROUND_ZERO
    budget: Array  # of steps; 0 only evaluates, and a negative one marks a member of a batch to skip
    dataset: Array  # which member of a batch of datasets this task is for

    @property
    def constrained(self) -> Array:
        """The coordinates that stand for a constrained parameter, and so have an edge to reach."""
        return self.edges > NO_EDGE

    @property
    def logarithmic(self) -> Array:
        """The coordinates whose natural unit is 1, however close to zero they are."""
        return self.constrained & (self.edges != AROUND_ZERO)


def new_task(z: Array, budget: Integer, edges: Integer = 0, aux: Any = (), held: Flag = False) -> Task:
    """Make a task that starts from `z`, which is (p,), or (p, datasets) for a batch."""
    xp, batch = namespace(z, edges, held), z.shape[1:]
    held, edges = xp.broadcast_to(held, z.shape), xp.broadcast_to(xp.asarray(edges, np.int8), z.shape)
    dataset = np.arange(np.prod(batch), dtype=np.int32).reshape(batch)
    return Task(z, aux, held, edges, np.full(batch, budget, np.int32), dataset)


class Climb(NamedTuple):
    """Where a task ended. An `outcome` of INTERIOR is the loop's opinion, which the verdict then examines."""

    z: Array
    point: Point
    root: Array  # W with W W' the covariance of the free coordinates
    decrement: Array
    peak: Array  # the largest curvature scale that each coordinate has had
    blocked: Array  # whether the objective was not finite at the last point tried that made a difference
    confirmed: Array  # whether the gradient there was what the Hessian foretold
    steps: Array
    outcome: Array


def climb_without_hessian(
    z: Array, point: Point, root: Array, peak: Array, blocked: bool, steps: int, outcome: int
) -> Climb:
    """The end of a climb on the host that formed no dense Hessian, and so has no decrement or prediction to report."""
    counts = np.array(steps, np.int32), np.array(outcome, np.int32)
    return Climb(z, point, root, np.zeros(()), peak, np.array(blocked), np.array(True), *counts)


class State(NamedTuple):
    """A climb in progress. The fields from `peak` on are those of `Climb`."""

    task: Task  # whose `z` is the last point accepted
    point: Point  # the objective there
    step: Step  # proposed from there
    radius: Array  # of the trust region
    peak: Array
    blocked: Array
    confirmed: Array
    steps: Array
    outcome: Array

    @property
    def trial(self) -> Array:
        """The point to evaluate next. NumPy may have widened a float32 step, and the tolerances follow the type."""
        return (self.task.z + self.step.step).astype(self.task.z.dtype, copy=False)


Evaluate = Callable[[Array, Any], Point]  # an objective, from the coordinates and a warm start
Run = Callable[[Task], Climb]  # climbs an objective that it closes over


def begin(task: Task) -> State:
    """The state before any evaluation. Its step is zero, so the first trial is the start itself."""
    xp, dtype = namespace(task), task.z.dtype
    batch = task.z.shape[1:]
    zero, no = np.zeros(batch, dtype), np.zeros(batch, bool)
    vector, matrix = xp.zeros(task.z.shape, dtype), xp.zeros((len(task.z), *task.z.shape), dtype)
    step = Step(vector, zero, zero, no, no, matrix, zero, vector)
    count = np.full(batch, -1, np.int32)
    point = Point(zero, vector, matrix, task.aux)
    return State(task, point, step, zero + np.inf, vector, no, no, count, np.full_like(count, RUNNING))


def advance(state: State, new: Point, exacting: bool = False) -> State:
    """Accept or reject the step that led to the evaluation `new`, decide whether to stop, and propose the next step.

    `exacting` asks for a last step so short that the curvature is as precise as the estimate.
    """
    xp = namespace(state.outcome, new)
    task, old, last = state.task, state.point, state.step
    is_first = state.steps < 0
    gradient, information = restrict(new, task.held)
    is_finite = xp.isfinite(new.value + 0 * (gradient + information.sum(0)).sum(0))
    if not len(task.z):
        return state._replace(
            point=new, steps=state.steps + 1, outcome=_first_of((is_finite, INTERIOR), (True, INVALID))
        )

    eps = float(np.finfo(task.z.dtype).eps)
    gain, noise = new.value - old.value, 8 * eps * abs(old.value)
    new_decrement = (matvec(transpose(last.root), gradient) ** 2).sum(0)
    # Once the gain is too small to read from the objective, a step must shrink the decrement instead.
    unreadable = xp.maximum(1e-6, 100 * noise) + 10 * rounding_error(old) + rounding_floor(task, old).sum(0)
    # For one dataset on the host, work that would be thrown away is skipped.
    is_alone = xp is np and not np.ndim(state.steps)
    is_same = is_alone and new.hessian is old.hessian and is_definite(last.root, information)
    if is_same or (is_alone and not (last.is_newton and min(new_decrement, last.decrement) < 1 + 2 * unreadable)):
        change = np.array(0.0 if is_same else np.inf)
    else:
        change = curvature_change(last.root, information)
    closes_in = (
        (last.decrement < unreadable) & (new_decrement < last.decrement) & (gain > -unreadable) & ~last.leaves_saddle
    )
    accepted = is_first | (is_finite & (closes_in | (gain > 0.01 * last.predicted + noise)))

    # The region grows where the quadratic model predicted the gain well, and shrinks where it did not.
    ratio = xp.where(closes_in, 1, gain / last.predicted)
    radius = xp.where(ratio < 0.25, last.length / 2, xp.where(ratio < 0.75, 1, 3) * last.length)
    radius = xp.where(accepted & (ratio >= 0.25) & xp.isfinite(state.radius), xp.maximum(radius, state.radius), radius)
    radius = xp.where(is_first, xp.inf, xp.where(accepted, radius, last.length / xp.where(is_finite, 4, 16)))

    task = task._replace(z=xp.where(accepted, state.trial, task.z))
    point = (new if accepted else old) if is_alone else select(accepted, new, old)
    scale = xp.where(accepted, SCALE_MEMORY, 1) * last.scale
    gradient, information = (gradient, information) if point is new else restrict(point, task.held)
    step = propose(gradient, information, scale, radius, task.constrained, last.root if is_same else None)

    floor = rounding_floor(task, point).sum(0)
    # Whatever an objective returns in `aux` comes from its last evaluation, so the final correction must be negligible.
    exacting = exacting or bool(jax.tree.leaves(task.aux))
    converged = step.decrement <= (eps if exacting else 50 * eps) + floor
    is_spent = last.decrement <= 500 * eps + floor
    at_noise = (~accepted | is_spent) & (step.decrement <= eps**0.5 + floor)
    confirmed = new_decrement < STEADY**2 * last.decrement
    nearly_quadratic = confirmed & (change < 1e-4) & (step.decrement <= 1e-8) & (not exacting)
    # A small decrement proves nothing unless the curvature has also stopped changing.
    settled = ~is_first & is_finite & last.is_newton & (change < STEADY) & (converged | at_noise | nearly_quadratic)
    drifting = ~is_first & is_spent & ~last.leaves_saddle & ~step.leaves_saddle
    stuck = ~accepted & ~(last.predicted > xp.maximum(1e-12, noise))
    # Where rounding hides a curvature, steps along it are too short to get anywhere.
    if xp is not np or (state.steps >= PATIENCE).any():
        stuck |= (state.steps >= PATIENCE) & (_inflation(step.root, xp.where(task.held, 0, point.hessian)) > 0.02 / eps)
    outcome = _first_of(
        (is_first & ~is_finite, INVALID),
        (settled, INTERIOR),
        (drifting | stuck | has_run_away(task.z, task.constrained & ~task.held).any(0), STALLED),
        (state.steps + 1 >= task.budget, MAX_STEPS),
    )
    peak = xp.maximum(state.peak, xp.sqrt(abs(diagonal(point.hessian))))
    blocked = ~is_finite | (state.blocked & (abs(gain) < 1e-9))
    return State(task, point, step, radius, peak, blocked, confirmed, state.steps + 1, outcome)


def finish(state: State) -> Climb:
    """Turn a state that has stopped into its result. At a maximum, the last Newton step is taken unevaluated."""
    xp, step = namespace(state), state.step
    polish = (state.outcome == INTERIOR) & step.is_newton
    point = state.point._replace(value=state.point.value + xp.where(polish, step.predicted, 0))
    root = xp.where(state.task.held[:, None], 0, step.root)
    z = xp.where(polish, state.trial, state.task.z)
    return Climb(z, point, root, step.decrement, state.peak, state.blocked, state.confirmed, state.steps, state.outcome)


def rerun(run: Run, task: Task, fit: Climb, z: Array, held: Array, active: Flag, budget: Integer) -> Climb:
    """Climb again from `z` where `active`, and keep `fit` elsewhere."""
    xp = namespace(z, active)
    if xp is np and not np.asarray(active).any():
        return fit
    budget = xp.where(active, budget, -1).astype(np.int32)
    new = run(task._replace(z=z.astype(task.z.dtype), aux=fit.point.aux, held=held, budget=budget))
    return select(active, new._replace(peak=xp.maximum(new.peak, fit.peak), steps=new.steps + fit.steps), fit)


def restrict(point: Point, held: Array) -> tuple[Array, Array]:
    """The gradient and the information of the problem in which the held coordinates cannot move."""
    xp = namespace(point, held)
    if xp is np and not held.any():
        return point.gradient, -point.hessian
    return xp.where(held, 0, point.gradient), xp.where(held | held[:, None], identity(point.hessian), -point.hessian)


def curvature_change(root: Array, information: Array, is_finished: bool = False) -> Array:
    """How much the information has changed since `root` was computed, whatever the units.

    With W the root, it is the Frobenius norm of W' information W - I. A finished climb's root has a zero row for each
    held coordinate, and a zero column for each condition, so there a projector of its rank takes the place of I.
    """
    xp, whitened = namespace(root, information), matmul(transpose(root), matmul(information, root))
    if is_finished:
        rank = xp.minimum((root != 0).any(1).sum(0), (root != 0).any(0).sum(0))
        return xp.sqrt(abs((whitened**2).sum((0, 1)) - 2 * diagonal(whitened).sum(0) + rank))
    return xp.sqrt(((whitened - identity(whitened)) ** 2).sum((0, 1)))


def rounding_floor(task: Task, point: Point) -> Array:
    """What each coordinate adds to the decrement by being stored in finitely many digits, or by a blurred slope."""
    xp = namespace(task, point)
    spacing = np.finfo(task.z.dtype).eps * xp.where(task.logarithmic, 1 + abs(task.z), task.z)
    blur = (rounding_error(point) / 10) ** 2 / max(1, len(task.z))
    return xp.where(task.held, 0, spacing**2 * abs(diagonal(point.hessian)) + blur)


def rounding_error(point: Point) -> Numeric:
    """The error that an objective declares for its own value, as `aux.rounding`, so far as a climb allows for it."""
    declared = getattr(point.aux, "rounding", None)
    return 0.0 if declared is None else namespace(declared).fmin(declared, MOST_ROUNDING)


def inflation(fit: Climb) -> Array:
    """The largest factor by which correlation with the others inflates the variance of a coordinate."""
    return _inflation(fit.root, fit.point.hessian)


def _inflation(root: Array, hessian: Array) -> Array:
    return ((root**2).sum(1) * abs(diagonal(hessian))).max(0, initial=0)


def is_resolved(task: Task, fit: Climb) -> Array:
    """Whether the precision at hand can tell the curvature from zero, and the estimates from their neighbours."""
    floor = rounding_floor(task._replace(z=fit.z), fit.point).sum(0)
    return (inflation(fit) < 1 / (500 * np.finfo(fit.z.dtype).eps)) & (floor < RESOLUTION)


def has_saturated(fit: Climb) -> Array:
    """Whether a coordinate lost nearly all its curvature on the way, and now has an error far beyond its size."""
    variance = (fit.root**2).sum(1)
    return ((variance > 1e6 * fit.z**2) & (variance * fit.peak**2 > np.finfo(fit.z.dtype).eps ** -0.6)).any(0)


def has_run_away(z: Array, constrained: Array) -> Array:
    """Which coordinates are so large that their cube, or that of a constrained parameter, would overflow."""
    limit = float(np.finfo(z.dtype).max) ** (1 / 3)
    return (abs(z) > limit) | (constrained & (abs(z) > np.log(limit)))


def is_definite(root: Array, information: Array) -> bool:
    """Whether a root is Cholesky's. One of eigenvectors is triangular only if the information is diagonal."""
    return bool((information.diagonal() > 0).all() and not np.tril(root, -1).any())


def _first_of(*cases: tuple[Flag, int]) -> Array:
    """The code of the first case that applies, or RUNNING."""
    xp = namespace(cases)
    outcome = xp.int32(RUNNING)
    for applies, code in reversed(cases):
        outcome = xp.where(applies, np.int32(code), outcome)
    return outcome
