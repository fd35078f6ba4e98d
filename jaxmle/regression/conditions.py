"""A regression's conditions: the user's `equal` and `nonnegative`, and the bounds that a link sets on the mean."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select, take
from jaxmle.objective.conditions import TracedConditions
from jaxmle.problem.restraints import Restraints
from jaxmle.regression.maximum import Method
from jaxmle.regression.penalty import named_parameters
from jaxmle.regression.restriction import Restriction
from jaxmle.regression.search import SearchResult
from jaxmle.regression.specification import Specification
from jaxmle.running.runner import Runner
from jaxmle.solver.confined import Confined
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.newton import Task
from jaxmle.solver.solution import Solution

Searching = Callable[[Runner, Task], SearchResult]


def mean_bound(model: Specification, method: Method) -> int:
    """1 if the link needs a predictor that is not negative, -1 if it needs one that is not positive, and else 0.

    Only a discrete response can have its maximum there, as counts of zero do at a mean of zero. Effects that are
    integrated out have no bound.
    """
    return 0 if model.blocks or method.reml or model.frame.batches else model.response.predictor_sign


def searched_within(
    model: Specification, method: Method, restriction: Restriction, run: Runner, task: Task, search: Searching
) -> tuple[SearchResult, Callable[[Solution], Solution]]:
    """Run `search(run, task)` within any conditions. Also return a function that records them in the solution.

    A link's bound is imposed only on the responses that have no maximum without it.
    """
    is_asked = isinstance(method.penalty, Restraints)
    free = None if is_asked else search(run, task)
    if free is not None and not mean_bound(model, method):
        return free, lambda solution: solution
    is_due = task.budget > 0 if free is None else ~free.verdict.converged & (task.budget > 0)
    if free is not None and not is_due.any():
        return free, lambda solution: solution._replace(redundant=0 * task.budget, binding=0 * task.budget)
    confined = Confined(run, conditions := conditions_of(model, method, restriction, task))
    task = task._replace(z=confined.feasible_start(task), budget=np.where(is_due, task.budget, -1))
    found = search(Runner(block=confined), task)
    verdict, binding = confined.with_boundary(task, found.verdict)
    found = found._replace(verdict=verdict)
    if free is not None:
        found, binding = select(is_due & verdict.converged, (found, binding), (free, 0 * binding))
    return found, lambda solution: solution._replace(redundant=0 * binding + conditions.equalities, binding=binding)


def conditions_of(model: Specification, method: Method, restriction: Restriction, task: Task) -> Conditions:
    """The conditions as functions of the coordinates of `task`, which is a batch that `restriction` has made."""
    restraints, bound, design = method.penalty, mean_bound(model, method), model.frame.mean
    names: list[str] = []

    def of_coordinates(w: Array, *given: Array) -> Array:
        z, axes = restriction.whole(w, np.zeros(model.spans.size), *given)
        parts, names[:] = [], []
        if isinstance(restraints, Restraints):
            parts.append(restraints.conditions(named_parameters(model, z, axes), names))
        if bound:
            span = model.spans.coefficients["mean"]
            offset = 0.0 if design.offset is None else design.offset
            parts.append(bound * (design.fixed.matrix @ z[span.start : span.stop] + offset))
            names.extend(["the bound of the mean"] * len(parts[-1]))
        return jnp.concatenate(parts)

    def arrays_of(datasets: np.ndarray, aux: Any) -> Sequence[Array]:
        axes = aux.axes if aux else np.zeros((0, 0, len(datasets)))
        return [axes] if restriction.is_empty else [axes, *aux.inner[1]]

    arguments = take([task.z, *arrays_of(task.dataset, task.aux)], 0)
    return TracedConditions.of(of_coordinates, arguments, names).given(arrays_of)
