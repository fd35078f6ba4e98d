"""Maximize a model from each start on some engine, and keep the best verified maximum. Batch axes come last."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, Flag, namespace, select
from jaxmle.objective.model import Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.objective.work import is_swept
from jaxmle.running.runner import Runner
from jaxmle.running.whole import WholeEngine
from jaxmle.solver import status
from jaxmle.solver.bundle import settle_by_bundle
from jaxmle.solver.confined import Confined
from jaxmle.solver.edges import NOISY_EDGE, flatness
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.kinks import settle_kinks
from jaxmle.solver.matrix_free import MatrixFree
from jaxmle.solver.newton import MOST_DENSE, RESOLUTION, Climb, Point, Run, Task, is_resolved, new_task, rerun
from jaxmle.solver.noise import settle_noise
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import Verdict, judge
from jaxmle.solver.wide_kinks import settle_wide_kinks
from jaxmle.tracing.rounding import is_roundable

# A climb in the integrated coordinates names those that have no maximum. Up to this many coordinates it is dense,
# and past them it takes so many steps by products with the Hessian.
MOST_TO_DIAGNOSE, STEPS_TO_DIAGNOSE = 400, 30
# Among very many coordinates, a climb zigzags on kinks for as long as it is let.
STEPS_BEFORE_ROUNDING = 30
# How far back from an edge to look, on a logarithmic scale.
RETREATS = (3.0, 6.0)

Judged = TypeVar("Judged", Solution, Verdict)


class Engine(Protocol):
    """What holds the data, and a schedule for computing on them."""

    def runner(self, model: TracedModel) -> Run: ...

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        """A point nearer the maximum than `task.z`, where one is to be had."""


class WideEngine(Sums, Protocol):
    """An engine for one dataset, which can sum any derivative of its model."""

    def sums(self, model: TracedModel) -> Sums:
        """The sums of the same model with its corners rounded."""


def solve(
    engine: Engine,
    model: TracedModel,
    starts: Sequence[Array],
    edges: Array,
    optimizer: Optimizer | None,
    max_steps: int,
    conditions: Conditions | None = None,
) -> Solution:
    """Maximize `model` from each of the `starts`, and return the best solution.

    A start and `edges` have the shape (coordinates,), or (coordinates, datasets) for a block. `edges` says which ends
    of each coordinate are edges of its constraint. A first-order `optimizer` gives Newton's method a head start.
    """
    from_start = partial(_solve_within, conditions) if conditions else _solve_from
    # A sweep's products are too small for BLAS's threads, which are slow to wake.
    has_sweep = not model.inner and is_swept(model.terms)
    with blas_threads(model.outer, is_small=False) if has_sweep else nullcontext():
        return best_of([from_start(engine, model, start, edges, optimizer, max_steps) for start in starts])


def best_of(solutions: Sequence[Solution]) -> Solution:
    """The highest verified maximum, or else the highest point reached."""
    best = solutions[0]
    for other in solutions[1:]:
        is_higher = (other.objective > best.objective) | (best.status == status.INVALID)
        is_better = (other.converged > best.converged) | ((other.converged == best.converged) & is_higher)
        if best.root is not None:
            best = select(is_better, other, best)
        elif is_better:  # One dataset, whose sparse factor cannot be chosen entry by entry.
            best = other
    return best


def first_task(model: TracedModel, start: Array, edges: Array, max_steps: int) -> Task:
    """The task of climbing in the outer coordinates of `start`. The inner ones begin the search for their mode."""
    return new_task(start[: model.outer], max_steps, edges[: model.outer], model.first_extras(start[model.outer :]))


def _solve_from(
    engine: Engine, model: TracedModel, start: Array, edges: Array, optimizer: Optimizer | None, max_steps: int
) -> Solution:
    task, run = first_task(model, start, edges, max_steps), engine.runner(model)
    head_start = engine.head_start(model, task, optimizer) if model.outer else None
    if model.outer > MOST_DENSE:
        return _solve_wide(cast(WideEngine, engine), model, task, head_start)
    warm = task
    if optimizer is None and isinstance(run, Runner) and model.outer:
        ahead = run.head_start(task if head_start is None else task._replace(z=head_start), is_probed=True)
        if ahead is not None:
            head_start, warm = ahead.z, task._replace(aux=ahead.aux)
    verdict = judge(run, warm, model.is_kinked, head_start)
    solution = as_solution(verdict)
    if namespace(verdict) is not np:
        return solution
    if head_start is not None and optimizer is None and verdict.status >= status.UNIDENTIFIED:
        solution = as_solution(verdict := judge(run, task, model.is_kinked))  # A head start must not decide the answer.
    if not verdict.converged.all():
        solution = as_solution(verdict := _reconsider(engine, model, run, task, verdict))
    return _blame_inner(engine, model, verdict, solution, start, edges) if model.inner else solution


def _solve_within(
    conditions: Conditions,
    engine: Engine,
    model: TracedModel,
    start: Array,
    edges: Array,
    optimizer: Optimizer | None,
    max_steps: int,
) -> Solution:
    """Maximize among the points that meet the conditions. An optimizer ignores them, and its end is projected."""
    task, run = first_task(model, start, edges, max_steps), Confined(engine.runner(model), conditions)
    if optimizer is not None and (ahead := engine.head_start(model, task, optimizer)) is not None:
        task = task._replace(z=ahead)
    task = task._replace(z=run.feasible_start(task))
    verdict, binding = run.with_boundary(task, judge(run, task, model.is_kinked))
    solution = as_solution(verdict)._replace(redundant=0 * binding + conditions.equalities, binding=binding)
    return _blame_inner(engine, model, verdict, solution, start, edges) if model.inner else solution


def _reconsider(engine: Engine, model: TracedModel, run: Run, task: Task, verdict: Verdict) -> Verdict:
    """Look for a maximum that Newton's method cannot verify: on a kink, or under the latents' rounding errors."""
    if model.latents:
        verdict = retreat(run, task, verdict, model.is_kinked) or verdict
    if model.is_kinked and not (_has_inner_kink(model) if model.inner else _is_roundable(model)):
        verdict = settle_by_bundle(run, task, verdict)
    if model.is_kinked and not model.inner and not verdict.converged.all():
        verdict = settle_kinks(run, engine.runner(model.rounded), task, verdict)
    return settle_noise(run, task, verdict) if model.latents else verdict


def _is_roundable(model: TracedModel) -> bool:
    return all(is_roundable(terms.program, range(len(terms.spans))) for terms in (model.terms, model.penalty) if terms)


def _has_inner_kink(model: TracedModel) -> bool:
    """Whether an integrated coordinate reaches a corner, which Laplace's approximation does not see."""
    return any(terms.given(model.outer).is_kinked for terms in (model.terms, model.penalty) if terms)


def retreat(run: Run, task: Task, verdict: Verdict, kinked: bool) -> Verdict | None:
    """Judge a fit that stalled close to an edge again, from further inside.

    As the latents' covariance turns singular, the Hessian's rounding error grows as its condition number squared.
    """
    stalled = verdict.fit
    travel = stalled.z - task.z
    near_edge = task.constrained & (abs(travel) > RETREATS[0]) & (flatness(stalled) < NOISY_EDGE)
    if not (near_edge & (verdict.status == status.STALLED)).any():
        return None
    for distance in RETREATS:
        if (active := near_edge.any(0) & (verdict.status == status.STALLED)).any():
            z = stalled.z - distance * np.sign(travel) * near_edge
            inside = rerun(run, task, stalled, z, near_edge, active, task.budget)
            inside = inside._replace(outcome=np.where(active, status.STALLED, status.INVALID))
            again = judge(partial(_with_known_climb, run, task, inside), task, kinked)
            verdict = select(active & again.converged, again, verdict)
    return verdict


def _with_known_climb(run: Run, known: Task, climb: Climb, task: Task) -> Climb:
    """Run a task, unless it is the `known` one, whose `climb` has been made."""
    return climb if task is known else run(task)


def _solve_wide(engine: WideEngine, model: TracedModel, task: Task, head_start: Array | None) -> Solution:
    """Maximize over more coordinates than a dense Hessian allows. The solution has no `root`."""
    solver, on_kinks = _matrix_free(engine, model), None
    may_round = model.is_kinked and _is_roundable(model)
    budget = np.minimum(task.budget, STEPS_BEFORE_ROUNDING) if may_round else task.budget
    verdict = solver.judge(task._replace(budget=budget), model.is_kinked, head_start)
    if may_round and not verdict.converged and verdict.status != status.INVALID and task.budget > 0:
        with np.errstate(all="ignore"):
            on_kinks = settle_wide_kinks(solver, _matrix_free(engine.sums(model.rounded), model.rounded), task, verdict)
    if not on_kinks and verdict.status == status.MAX_STEPS and budget < task.budget:
        verdict = solver.judge(task, model.is_kinked, head_start)
    factor = solver.sparse.factor(verdict.fit.z, verdict.side != 0) if solver.sparse and verdict.converged else None
    verdict, factor = on_kinks or (verdict, factor)
    solution = as_solution(verdict)
    penalty = -engine.penalty(SumPart.value, solution.z) if model.penalty else 0
    return solution._replace(root=None, loglik=solution.objective + penalty, factor=factor)  # type: ignore[arg-type]


def _matrix_free(sums: Sums, model: TracedModel) -> MatrixFree:
    sparse = sums.sparse(model) if isinstance(sums, WholeEngine) else None
    return replace(_by_products(sums, model), sparse=sparse)


def _by_products(sums: Sums, model: TracedModel) -> MatrixFree:
    return MatrixFree(partial(model.total, sums, SumPart.slope), partial(model.total, sums, SumPart.curvature))


def at_point(z: Array, point: Point) -> dict[str, Any]:
    """The fields of a solution that come from the model's evaluation at the outer coordinates `z`."""
    penalty, mode = point.aux
    inner, variance, covariance = mode or (z[:0], z[:0], z[:0, None][:, :0])
    return {
        "z": namespace(z, point).concatenate([z, inner]),
        "objective": point.value,
        "loglik": point.value if penalty is None else point.value + penalty,
        "inner_variance": variance,
        "fixed_effects_covariance": covariance,
    }


def as_solution(verdict: Verdict) -> Solution:
    """The solution that a verdict on the outer coordinates stands for, with the inner ones appended."""
    xp, fit = namespace(verdict), verdict.fit
    fields = at_point(fit.z, fit.point)
    none = xp.zeros_like(fields["inner_variance"])
    blamed, direction = xp.concatenate([verdict.blamed, none != 0]), xp.concatenate([verdict.direction, none])
    return Solution(
        **fields,
        root=fit.root,
        side=verdict.side,
        status=verdict.status,
        cause=verdict.cause,
        blamed=blamed,
        direction=direction,
        steps=fit.steps,
    )


def _stalled(fit: Judged, cause: int) -> Judged:
    """The same record, with the status of a stall for this cause."""
    return fit._replace(status=np.full_like(fit.status, status.STALLED), cause=np.full_like(fit.cause, cause))


def _blame_inner(
    engine: Engine, model: TracedModel, verdict: Verdict, solution: Solution, start: Array, edges: Array
) -> Solution:
    """Where the marginal objective could not be evaluated, find what stopped the inner maximization."""
    variance = solution.inner_variance
    assert variance is not None
    floor = (np.finfo(float).eps * solution.z[model.outer :]) ** 2 / variance
    is_blocked = (solution.status == status.STALLED) & verdict.fit.blocked & (solution.cause != status.ROUNDING)
    has_kink = model.is_kinked and _has_inner_kink(model)
    no_mode = status.KINK if has_kink else status.INNER
    collapsed = (solution.status == status.STALLED) & (floor.sum(0) > RESOLUTION / 1e4)
    solution = solution._replace(
        status=np.where(collapsed, status.UNBOUNDED, solution.status),
        cause=np.where(collapsed, status.COLLAPSE, np.where(is_blocked, no_mode, solution.cause)),
    )
    at_start = solution.status == status.INVALID
    # The outer verdict cannot see a kink in an integrated coordinate.
    may_hide_kink = solution.converged & has_kink
    if not (active := at_start | may_hide_kink).any():
        return solution
    # Climb in the inner coordinates alone, and let the verdict on that climb name the fault.
    task = first_task(model.joint, np.where(at_start, start, solution.z), edges, 1000)
    held = np.zeros(start.shape, bool)
    held[: model.outer] = True
    task = task._replace(held=held, budget=np.where(active, task.budget, -1))
    is_rounding: Flag
    if len(start) <= MOST_TO_DIAGNOSE:
        joint = judge(engine.runner(model.joint), task, has_kink)
        is_rounding = ~is_resolved(task, joint.fit)
    else:
        has_no_mode = at_start & np.isinf(variance).all(0)
        if not isinstance(engine, WholeEngine) or not (has_no_mode or may_hide_kink):
            return select(has_no_mode, _stalled(solution, no_mode), solution)
        # From where the search for the mode ended, so that a few steps tell why.
        solver = _by_products(engine, model)
        joint = solver.judge(task._replace(budget=np.array(STEPS_TO_DIAGNOSE, np.int32)), has_kink, solution.z)
        is_rounding, is_moving = False, joint.status == status.MAX_STEPS
        joint = select(is_moving, _stalled(joint, no_mode), joint)
    diagnosed = solution._replace(
        z=joint.fit.z,
        side=0 * solution.side,
        status=np.where(joint.converged, status.STALLED, joint.status),
        cause=np.where(joint.converged, np.where(is_rounding, status.ROUNDING, status.INNER), joint.cause),
        blamed=joint.blamed,
        direction=joint.direction,
    )
    return select(at_start | (may_hide_kink & (joint.cause == status.KINK)), diagnosed, solution)
