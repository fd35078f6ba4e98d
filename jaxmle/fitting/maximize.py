"""The estimator as a pure JAX function."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.linalg import inverse_root
from jaxmle.objective.model import Arguments, TracedModel, Whole
from jaxmle.problem.weights import is_weight
from jaxmle.results.estimates import estimate
from jaxmle.running.problem import pose, require_dense, require_steps
from jaxmle.running.solution import Solution, at_point, solve
from jaxmle.running.whole import optax_loop
from jaxmle.solver.climbing import climb
from jaxmle.solver.first_order import Optimizer, read_optimizer
from jaxmle.solver.implicit import follow_maximum
from jaxmle.solver.newton import Point, Run, Task, restrict
from jaxmle.tracing.settings import standard_settings
from jaxmle.tracing.xla import nested


class Maximum(NamedTuple):
    """What `maximize` returns. `status` is 0 at an interior maximum and 1 on a boundary; see `Status`."""

    params: Any
    stderr: Any
    loglik: Array
    status: Array


@standard_settings()
def maximize(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any = None,
    *,
    reml: str | Iterable[str] | None = None,
    quadrature: int = 1,
    freq_weights: Any = None,
    penalty: Callable[[Any], Array] | None = None,
    starts: Iterable[Any] | None = None,
    optimizer: Any = None,
    max_steps: int = 1000,
) -> Maximum:
    """`fit` as a pure function, for your own `jit`, `vmap` and `grad`, in your own precision.

    The results are differentiable in the data and in whatever `loglik` and `penalty` close over. A failed solve
    raises nothing: its `status` is above 1, and its values and their derivatives are NaN.
    """
    problem = pose(loglik, init, data, reml, quadrature, freq_weights, penalty, starts, is_dense=True)
    layout, model, arguments = problem.layout, problem.model, problem.arguments()
    require_dense(layout, quadrature)
    if arguments.weights is not None:
        arguments = arguments._replace(weights=jnp.where(is_weight(arguments.weights), arguments.weights, np.nan))
    options = read_optimizer(optimizer, layout), require_steps(max_steps)
    kernel = nested(_differentiable_solution, model, *options)
    with jax.default_matmul_precision("highest"):  # An accelerator's default has ten bits.
        solution = kernel(arguments, problem.starts, layout.edges(problem.settings))
    estimates = estimate(layout, problem.settings, solution, problem.nobs)
    # A product, unlike a choice, makes the derivatives NaN as well.
    unless_failed = jnp.where(solution.converged, 1, np.nan)
    params, stderr = (
        layout.structure.unflatten([unless_failed * x for x in leaves])
        for leaves in (estimates.values, estimates.stderr)
    )
    return Maximum(params, stderr, unless_failed * solution.loglik, solution.status)


class _TracedEngine(NamedTuple):
    """Runs the solver as a loop inside the caller's trace, where the host cannot steer it."""

    arguments: Arguments

    def runner(self, model: TracedModel) -> Run:
        # The verdict calls this in several places, and under `jit` they share one trace.
        return jax.jit(lambda task: climb(lambda z, extras: model(z, extras, self.arguments), task))

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        return None if optimizer is None else optax_loop(model, optimizer, task, self.arguments)


def _differentiable_solution(model: TracedModel, optimizer: Optimizer | None, max_steps: int, *inputs: Any) -> Solution:
    """The solution, with derivatives by the implicit function theorem and not through the solver's steps."""

    @jax.custom_jvp
    def solved(arguments: Arguments, starts: list[Array], edges: Array) -> Solution:
        return solve(_TracedEngine(arguments), model, starts, edges, optimizer, max_steps)

    @solved.defjvp
    @standard_settings()
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Solution, Solution]:
        solution = solved(*jax.lax.stop_gradient(primals))
        return jax.jvp(lambda arguments: _follow(model, solution, arguments), primals[:1], tangents[:1])

    return solved(*inputs)


def _follow(model: TracedModel, solution: Solution, arguments: Arguments) -> Solution:
    """The same solution as a differentiable function of the arguments. Coordinates on an edge stay there."""
    held, outer, extras = solution.side != 0, solution.z[: model.outer], model.first_extras(solution.z[model.outer :])

    def evaluate(z: Array) -> Point:
        return model.evaluate(Whole(model, arguments), z, extras, differentiable=True)

    z = follow_maximum(lambda z: jnp.where(held, outer - z, evaluate(z).gradient), outer)
    point = evaluate(z)
    root = jnp.where(held[:, None], 0, inverse_root(restrict(point, held)[1]))
    return solution._replace(root=root, **at_point(z, point))
