"""Maximize a model from each start on some engine, and keep the best verified maximum. Batch axes come last."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, namespace, select
from jaxmle.objective.model import Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.objective.work import is_swept
from jaxmle.running.engine import Engine, WideEngine, as_solution, by_products, first_task
from jaxmle.running.inner_failures import blame_inner, has_inner_kink
from jaxmle.running.runner import Runner
from jaxmle.running.whole import WholeEngine
from jaxmle.solver import status
from jaxmle.solver.bundle import settle_by_bundle
from jaxmle.solver.confined import Confined
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.kinks import settle_confined_kinks, settle_kinks
from jaxmle.solver.matrix_free import MatrixFree
from jaxmle.solver.newton import MOST_DENSE, Run, Task
from jaxmle.solver.noise import retreat, settle_noise
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import Verdict, judge
from jaxmle.solver.wide_kinks import settle_wide_kinks
from jaxmle.tracing.rounding import is_roundable

# Among very many coordinates, a climb zigzags on kinks for as long as it is let.
STEPS_BEFORE_ROUNDING = 30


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


def _solve_from(
    engine: Engine, model: TracedModel, start: Array, edges: Array, optimizer: Optimizer | None, max_steps: int
) -> Solution:
    """Climb from one start, with any head start, and judge the end. A failure gets a second look and a diagnosis."""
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
    if not verdict.converged.all() or (model.latents and verdict.side.any()):
        solution = as_solution(verdict := _reconsider(engine, model, run, task, verdict))
    return blame_inner(engine, model, verdict, solution, start, edges) if model.inner else solution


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
    verdict = judge(run, task, model.is_kinked)
    if model.is_kinked and not model.inner and not verdict.converged.all():
        verdict = settle_confined_kinks(run, engine.runner(model.rounded), conditions, task, verdict)
    verdict, binding = run.with_boundary(task, verdict)
    solution = as_solution(verdict)._replace(redundant=0 * binding + conditions.equalities, binding=binding)
    return blame_inner(engine, model, verdict, solution, start, edges) if model.inner else solution


def _reconsider(engine: Engine, model: TracedModel, run: Run, task: Task, verdict: Verdict) -> Verdict:
    """Look for a maximum that Newton's method cannot verify: on a kink, or under the latents' rounding errors."""
    if model.latents:
        verdict = retreat(run, task, verdict, model.is_kinked) or verdict
    if model.is_kinked and not (has_inner_kink(model) if model.inner else _is_roundable(model)):
        verdict = settle_by_bundle(run, task, verdict)
    if model.is_kinked and not model.inner and not verdict.converged.all():
        verdict = settle_kinks(run, engine.runner(model.rounded), task, verdict)
    return settle_noise(run, task, verdict) if model.latents else verdict


def _is_roundable(model: TracedModel) -> bool:
    return all(is_roundable(terms.program, range(len(terms.spans))) for terms in (model.terms, model.penalty) if terms)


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
    return replace(by_products(sums, model), sparse=sparse)
