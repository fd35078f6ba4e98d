"""A regression's conditions: the user's `equal` and `nonnegative`, and the bounds that the model itself sets."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select, take
from jaxmle.objective.conditions import TracedConditions
from jaxmle.problem.restraints import Restraints
from jaxmle.regression.coordinates.penalty import named_parameters
from jaxmle.regression.coordinates.restriction import Restriction
from jaxmle.regression.maximum import Method
from jaxmle.regression.search.climbs import SearchResult
from jaxmle.regression.specification import Specification
from jaxmle.running.runner import Runner
from jaxmle.solver.confined import Confined
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.newton import Task
from jaxmle.solver.solution import Solution

Searching = Callable[[Runner, Task], SearchResult]

# The share of a trait's residual variance, given the earlier traits, that stands for none.
_SINGULAR = 1e-7
# The most log-likelihood that stopping there may cost. More shows that there is no maximum.
_SHORTFALL = 1e-3


def mean_bound(model: Specification, method: Method) -> int:
    """1 if the link needs a predictor that is not negative, -1 if it needs one that is not positive, and else 0.

    Only a discrete response can have its maximum there, as counts of zero do at a mean of zero. Effects that are
    integrated out have no bound.
    """
    sign = 0 if method.reml or model.frame.batches else model.response.predictor_sign
    return 0 if sign and model.blocks else sign


def bounded_traits(model: Specification) -> int:
    """The number of traits whose residual covariance may be singular at the maximum, or else 0.

    A kinship can explain all of some combination of traits. With three or more, no correlation need then reach 1, so
    the limit lies at no edge of the coordinates.
    """
    residual = model.residual if model.known else None
    if residual is None or residual.kind.per != "pair":
        return 0
    count = len(residual.cells.places.points)
    return count if count > 2 and residual.size - residual.scale_count == count * (count - 1) // 2 else 0


def searched_within(
    model: Specification, method: Method, restriction: Restriction, run: Runner, task: Task, search: Searching
) -> tuple[SearchResult, Callable[[Solution], Solution]]:
    """Run `search(run, task)` within any conditions. Also return a function that records them in the solution.

    The model's own bounds are imposed only on the responses that have no maximum without them.
    """
    is_asked = isinstance(method.penalty, Restraints)
    free = None if is_asked else search(run, task)
    if free is not None and not (mean_bound(model, method) or bounded_traits(model)):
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
        if bounded_traits(model):  # Toward a singular covariance, the likelihood may instead rise without limit.
            end = verdict.fit
            slopes = run(task._replace(z=end.z, aux=end.point.aux, budget=0 * task.budget)).point.gradient
            is_due &= (abs(slopes) * task.constrained).max(0) * _SINGULAR < _SHORTFALL
            is_due &= ~(free.verdict.fit.point.value > end.point.value + _SHORTFALL)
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
        if count := bounded_traits(model):
            last = model.residual_span.stop
            parts.append(_pivots(jnp.tanh(z[last - count * (count - 1) // 2 : last] / 2), count) - _SINGULAR)
            names.extend(["a semidefinite residual covariance"] * len(parts[-1]))
        return jnp.concatenate(parts)

    def arrays_of(datasets: np.ndarray, aux: Any) -> Sequence[Array]:
        axes = aux.axes if aux else np.zeros((0, 0, len(datasets)))
        return [axes] if restriction.is_empty else [axes, *aux.inner[1]]

    arguments = take([task.z, *arrays_of(task.dataset, task.aux)], 0)
    return TracedConditions.of(of_coordinates, arguments, names).given(arrays_of)


def _pivots(correlations: Array, count: int) -> Array:
    """For each variable after the first, its variance given the earlier ones, from the correlations row by row."""
    places, pivots = np.zeros((count, count), int), []
    places[np.tril_indices(count, -1)] = 1 + np.arange(len(correlations))
    matrix = jnp.concatenate([jnp.ones(1), correlations])[places + places.T]
    while len(matrix) > 1:
        matrix = matrix[1:, 1:] - jnp.outer(matrix[0, 1:], matrix[0, 1:]) / matrix[0, 0]
        pivots.append(matrix[0, 0])
    return jnp.stack(pivots)
