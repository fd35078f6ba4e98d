"""The estimator as a pure JAX function."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, take
from jaxmle.objective.model import Arguments, TracedModel, Whole
from jaxmle.policy import policy
from jaxmle.problem.weights import is_weight
from jaxmle.results.estimates import estimate
from jaxmle.running.engine import as_solution, at_point, first_task
from jaxmle.running.problem import pose, require_dense, require_steps
from jaxmle.running.solve import best_of
from jaxmle.running.whole import optax_loop
from jaxmle.solver.embedded import blank_verdict, with_compiled_climb, with_compiled_objective, with_compiled_verdict
from jaxmle.solver.first_order import Optimizer, read_optimizer
from jaxmle.solver.newton import Point, Task, restrict
from jaxmle.solver.solution import Solution
from jaxmle.solver.verdict import Verdict
from jaxmle.tracing.settings import standard_settings, traced_settings
from jaxmle.tracing.whole_batch import OverBatch, call_on_whole_batch
from jaxmle.tracing.xla import nested


class Maximum(NamedTuple):
    """The result of `maximize`.

    Attributes:
        params: The estimates, shaped like `init`.
        stderr: Their standard errors, in the same shape.
        loglik: The log-likelihood at the estimates.
        status: The verdict's position in `list(Status)`. It is 0 at an interior maximum, 1 on a boundary, and higher
            after a failure.
    """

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
    """Do what `fit` does as a pure JAX function, for your own `jit`, `vmap` and `grad`, in your own precision.

    The results are differentiable in the data and in whatever `loglik` and `penalty` close over. A failed solve raises
    nothing: its `status` is above 1, and its values and their derivatives are NaN.

    Args:
        loglik, init, data, reml, freq_weights, penalty, optimizer, max_steps: These are as in `fit`, but the data
            cannot be a stream.
        quadrature: It must be 1, since any latents are integrated out by Laplace's method.
        starts: A list of further starting values, each shaped like `init`. The best verified maximum wins.

    Returns:
        A `Maximum`, which is a named tuple of JAX arrays.
    """
    problem = pose(loglik, init, data, reml, quadrature, freq_weights, penalty, starts, is_dense=True)
    layout, model, arguments = problem.layout, problem.model, problem.arguments()
    require_dense(layout, quadrature)
    if arguments.weights is not None:
        arguments = arguments._replace(weights=jnp.where(is_weight(arguments.weights), arguments.weights, np.nan))
    options = read_optimizer(optimizer, layout), require_steps(max_steps)
    kernel = nested(_differentiable_solution, model, *options)
    with traced_settings():
        solution = kernel(arguments, problem.starts, layout.edges(problem.settings))
        estimates = estimate(layout, problem.settings, solution, problem.nobs)
    # A product, unlike a choice, makes the derivatives NaN as well.
    unless_failed = jnp.where(solution.converged, 1, np.nan)
    params, stderr = (
        layout.structure.unflatten([unless_failed * x for x in leaves])
        for leaves in (estimates.values, estimates.stderr)
    )
    return Maximum(params, stderr, unless_failed * solution.loglik, solution.status)


def _differentiable_solution(model: TracedModel, optimizer: Optimizer | None, max_steps: int, *inputs: Any) -> Solution:
    """The solution, with derivatives by the implicit function theorem and not through the solver's steps."""

    @jax.custom_jvp
    def solved(arguments: Arguments, starts: list[Array], edges: Array) -> Solution:
        solve = partial(_solve_from, model, optimizer, max_steps, arguments, edges)
        if len(starts) == 1:
            return solve(starts[0])
        solutions = jax.vmap(solve, out_axes=-1)(jnp.stack(starts))
        return best_of([take(solutions, k) for k in range(len(starts))])

    @solved.defjvp
    @traced_settings()
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Solution, Solution]:
        solution = solved(*primals)
        return solution, _change(model, solution, primals[0], tangents[0])

    return solved(*inputs)


def _solve_from(
    model: TracedModel, optimizer: Optimizer | None, max_steps: int, arguments: Arguments, edges: Array, start: Array
) -> Solution:
    """Climb from one start and give the verdict. The caller's `vmap`s become one batch of the solver's."""
    task = first_task(model, start, edges, max_steps)
    z = task.z if optimizer is None or not model.outer else optax_loop(model, optimizer, task, arguments)
    return as_solution(call_on_whole_batch(partial(_judge_batch, model), (task, z), arguments, blank_verdict(task)))


def _judge_batch(
    model: TracedModel, members: tuple[Task, Array], over_batch: OverBatch, may_call_host: bool
) -> Verdict:
    """The verdicts on a batch of tasks, each with the point where its climb begins."""
    task, z = members
    task = task._replace(dataset=np.arange(z.shape[-1], dtype=np.int32))
    evaluate = over_batch(lambda at, arguments: model(at[0], at[1], arguments))
    if not may_call_host or not model.outer:
        return with_compiled_verdict(evaluate, task, model.is_kinked, z)
    is_dear = policy().steps_on_host(z.shape[-1], model.outer, (1 + model.inner) * model.terms.largest)
    return (with_compiled_objective if is_dear else with_compiled_climb)(evaluate, task, model.is_kinked, z)


def _change(model: TracedModel, solution: Solution, arguments: Arguments, moves: Arguments) -> Solution:
    """How the solution changes as the arguments move. Coordinates on an edge stay there.

    The gradient g stays zero, so the coordinates move by W W' dg, where W is the root of their covariance and dg is the
    change at fixed coordinates. As the information changes by dN on the way, the root changes by -W W' dN W / 2.
    """
    root, z, held = solution.root, solution.z[: model.outer], solution.side != 0
    extras = model.first_extras(jax.lax.stop_gradient(solution.z[model.outer :]))

    def evaluate(z: Array, arguments: Arguments) -> Point:
        return model.evaluate(Whole(model, arguments), z, extras, differentiable=True)

    def gradient(arguments: Arguments) -> Array:
        return evaluate(z, arguments).gradient if model.inner else model.slope(z, extras, arguments)[1]

    def results(z: Array, arguments: Arguments) -> tuple[dict[str, Any], Array]:
        point = evaluate(z, arguments)
        return at_point(z, point), restrict(point, held)[1]

    step = root @ (root.T @ jnp.where(held, 0, jax.jvp(gradient, (arguments,), (moves,))[1]))
    fields, information = jax.jvp(results, (z, arguments), (step, moves))[1]
    unchanged = jax.tree.map(lambda leaf: jax.custom_derivatives.zero_from_primal(leaf), solution)
    return unchanged._replace(root=root @ (root.T @ information @ root) / -2, **fields)
