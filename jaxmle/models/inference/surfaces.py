"""A regression's objective around its maximum, for profiles and likelihood intervals."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.inference.ends import Surfaces, Work, at_each
from jaxmle.inference.profile import Surface
from jaxmle.numerics.arrays import take
from jaxmle.policy import policy
from jaxmle.problem.restraints import Restraints
from jaxmle.regression.coordinates.conditions import conditions_of
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.restriction import Restricted
from jaxmle.regression.maximum import Responses
from jaxmle.regression.running import Objectives
from jaxmle.regression.solve import Solver, observed_response, solver_of
from jaxmle.running.blocks import in_blocks
from jaxmle.solver.newton import Evaluate, Point, Task
from jaxmle.solver.objective import has_cheap_curvature
from jaxmle.solver.solution import Solution, rows_of

_BLOCK_NUMBERS = 2**21


def surface(solver: Solver, maximum: Solution, refit: Callable[[np.ndarray, np.ndarray], Any]) -> Surface:
    """One fit's objective around its maximum, for profiling. `refit` fits again from some coordinates and axes."""
    restriction, parameters = solver.surface_restriction, Parameters(solver.model)
    objectives, task, top, given = _around(solver, observed_response(solver.model), rows_of(maximum, None))
    is_confined = isinstance(solver.method.penalty, Restraints) or np.any(maximum.binding)
    conditions = conditions_of(solver.model, solver.method, restriction, task) if is_confined else None
    task, floor, given = take(task, 0), restriction.floor, rows_of(given, 0)
    slope = _slope(solver, objectives)
    return Surface(
        partial(_scaled, objectives.member(0).evaluate, _unit(maximum)),
        task._replace(z=np.where(abs(task.z) < floor, 10 * floor, task.z)),
        top[:, 0],
        lambda w: parameters.tabled(*restriction.whole(w, *given)),
        lambda w: refit(*restriction.whole(w, *given)),
        floor,
        slope=slope and partial(_scaled, slope, _unit(maximum)),
        conditions=conditions,
    )


def on_surfaces(solver: Solver, responses: Responses, maxima: Solution, work: Work) -> np.ndarray:
    """Call `work` on the objectives of many responses, a block at a time, and gather what it gives for each."""
    count, parameters = len(maxima.z), Parameters(solver.model)

    def block(members: np.ndarray, device: Any) -> np.ndarray:
        block_responses = Responses(*(None if part is None else np.asarray(part[members]) for part in responses))
        block_maxima = rows_of(maxima, members)
        rule = solver if block_maxima.nodes is None else by_rule(int(block_maxima.nodes[0]))
        objectives, task, at_top, given = _around(rule, block_responses, block_maxima)
        quantities = lambda *arrays: parameters.tabled(*rule.surface_restriction.whole(*arrays))
        if len(members) == 1:
            evaluate, slope = at_each(objectives.member(0).evaluate), _slope(rule, objectives)
            quick = slope and at_each(slope)
            top = (quick or evaluate)(task._replace(z=at_top)).value
            return work(Surfaces(members, evaluate, task, top, quantities, given, True, quick))
        run = objectives.runner(len(members), device)
        top = run(task._replace(z=at_top)).point.value
        return work(Surfaces(members, lambda task: run(task).point, task, top, quantities, given))

    @cache
    def by_rule(nodes: int) -> Solver:
        is_same = nodes == solver.method.quadrature
        return solver if is_same else solver_of(solver.model, solver.method.by_rule(nodes))

    # The responses of a block share their rule of quadrature.
    nodes, numbers = np.ones(count) if maxima.nodes is None else maxima.nodes, solver.work + maxima.root[0].size
    blocks = []
    for rule_nodes in np.unique(nodes):
        alike = np.flatnonzero(nodes == rule_nodes)
        blocks += np.array_split(alike, min(len(alike), 1 + len(alike) * numbers // _BLOCK_NUMBERS))
    return in_blocks(((members, partial(block, members)) for members in blocks), count)


def _slope(solver: Solver, objectives: Objectives) -> Evaluate | None:
    """The first response's objective with cheap curvature, if it has that and is large enough to gain by it."""
    objective = objectives.member(0)
    unrestricted = objective.objective if isinstance(objective, Restricted) else objective
    is_quicker = has_cheap_curvature(unrestricted) and solver.work > policy().linear_head_start
    return partial(objective.approximate, is_rough=False) if is_quicker else None


def _around(solver: Solver, responses: Responses, maxima: Solution) -> tuple[Any, Task, np.ndarray, list[np.ndarray]]:
    """Set up the objectives of some responses near their maxima.

    Returns:
        The objectives; tasks that start at the maxima, moved off any edge; the maxima in the objectives' coordinates;
            and the further arguments of `Restriction.whole`.
    """
    model, z, axes, restriction = solver.model, maxima.z.copy(), maxima.axes, solver.surface_restriction
    if restriction.is_empty:
        axes, z[:, model.spans.theta] = model.triangles.in_principal_axes(z[:, model.spans.theta], axes)
    objectives, start = solver.surface(responses)
    has_edges = restriction.is_absolute or not model.is_relative
    task = restriction.task(objectives.objective, z, axes, is_start=False)
    inside = restriction.inside(task.z, np.where((maxima.side != 0) & (model.edges != 0) & has_edges, start, z))
    given = [axes] if restriction.is_empty else [np.moveaxis(a, -1, 0) for a in (task.aux.axes, *task.aux.inner[1])]
    return (
        restriction.objectives(objectives),
        task._replace(z=inside, edges=task.edges * has_edges),
        task.z,
        [z, *given],
    )


def _unit(maximum: Solution) -> Any:
    return 1.0 if maximum.dispersion is None else maximum.dispersion


def _scaled(evaluate: Callable[..., Point], unit: Any, z: np.ndarray, aux: Any) -> Point:
    """The objective and its derivatives over `unit`, which is a quasi family's dispersion."""
    point = evaluate(z, aux)
    return Point(*jax.tree.map(lambda leaf: leaf / unit, point[:3]), point.aux)  # type: ignore[call-arg]
