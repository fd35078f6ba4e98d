"""What `solve` asks of whatever holds the data, and the way from a model to the solver's task and back."""

from functools import partial
from typing import Any, Protocol

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.objective.model import Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.matrix_free import MatrixFree
from jaxmle.solver.newton import Point, Run, Task, new_task
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import Verdict


class Engine(Protocol):
    """Holds a model's data, and evaluates the model on them: whole, in passes, or for a block of datasets."""

    def runner(self, model: TracedModel) -> Run: ...

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        """A point nearer the maximum than `task.z`, where one is to be had."""


class WideEngine(Sums, Protocol):
    """An engine for one dataset, which can sum any derivative of its model."""

    def sums(self, model: TracedModel) -> Sums:
        """The sums of the same model with its corners rounded."""


def first_task(model: TracedModel, start: Array, edges: Array, max_steps: int) -> Task:
    """The task of climbing in the outer coordinates of `start`. The inner ones begin the search for their mode."""
    return new_task(start[: model.outer], max_steps, edges[: model.outer], model.first_extras(start[model.outer :]))


def by_products(sums: Sums, model: TracedModel) -> MatrixFree:
    """The model as an objective that gives gradients and Hessian-vector products, summed by `sums`."""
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
