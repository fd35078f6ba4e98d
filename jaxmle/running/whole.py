"""The engine for data that are evaluated in one piece."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.objective.model import Arguments, Model
from jaxmle.objective.terms import Part, Terms
from jaxmle.solver.climbing import climb
from jaxmle.solver.first_order import Optimizer, ascend
from jaxmle.solver.newton import Objective, Run, Task
from jaxmle.tracing.compiled import compiled


class WholeEngine:
    """Runs each climb as one compiled loop. It is also the `Sums` of a model too wide for that."""

    def __init__(self, model: Model, arguments: Arguments) -> None:
        self._model = model
        is_large = any(array.size > 2**14 for array in jax.tree.leaves(arguments))
        self._arguments = jax.device_put(arguments) if is_large else arguments

    def runner(self, model: Model) -> Run:
        return run_compiled(model, self._arguments)

    def head_start(self, model: Model, task: Task, optimizer: Optimizer | None) -> Array | None:
        return optimizer and np.asarray(compiled(optax_loop, model, optimizer)(task, self._arguments))

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return apply_to(self._model.terms, self._arguments.inputs, self._arguments.weights, function, *arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return apply_to(self._model.penalty, self._arguments.penalty_inputs, None, function, *arguments)


def optax_loop(model: Model, optimizer: Optimizer, task: Task, arguments: Arguments) -> Array:
    return ascend(optimizer, lambda z: model.slope(z, task.aux, arguments), task.z, task.budget)


def apply_to(
    terms: Terms | None, inputs: Sequence[Array], weights: Array, function: Callable[..., Any], *arguments: Array
) -> Any:
    return to_host(compiled(_apply, terms, function)(inputs, weights, arguments))


def _apply(
    terms: Terms, function: Callable[..., Any], inputs: Sequence[Array], weights: Array, arguments: Sequence[Array]
) -> Any:
    return function(Part(terms, inputs, weights), *arguments)


def run_compiled(objective: Objective, arguments: Any) -> Run:
    """Run tasks on one dataset."""
    evaluate = compiled(_evaluate, objective)
    return lambda task: climb(lambda z, aux: evaluate(z, aux, arguments), task)


def _evaluate(objective: Objective, z: Array, aux: Any, arguments: Any) -> Any:
    return objective(z, aux, arguments)
