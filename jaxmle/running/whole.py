"""The engine for data that are evaluated in one piece."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.objective.normal_model import normal_pieces
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.running.loops import OneSeries
from jaxmle.running.objective import ModelObjective, hessian_price
from jaxmle.running.runner import Runner, evaluation
from jaxmle.running.swept import sweeps, swept
from jaxmle.solver.first_order import Optimizer, ascend
from jaxmle.solver.newton import Task
from jaxmle.solver.objective import Objective
from jaxmle.solver.sparse import Sparse
from jaxmle.tracing.compiled import compiled


class WholeEngine:
    """An `Engine` for one dataset whose rows are all evaluated at once. It is also the `Sums` of its model."""

    def __init__(self, model: TracedModel, arguments: Arguments) -> None:
        self._model, self._arguments = model, arguments
        self._sums: dict[Hashable, Callable[..., Any]] = {}

    def runner(self, model: TracedModel) -> Runner:
        if self.dense_normal and model == self._model:
            return Runner.of(self.dense_normal)
        if not model.inner and sweeps(model.terms, SumPart.derivatives):
            return Runner.of(ModelObjective(model, self, hessian_price=hessian_price(model)))
        if model.inner:  # The inner climb, too, steps on the host.
            return Runner.of(ModelObjective(model, self, model.laplace(self._arguments)))
        return run_compiled(model, self._arguments)

    @cached_property
    def dense_normal(self) -> Objective | None:
        """The objective by the closed form of a dense normal density, if the model has one that allows it."""
        if (pieces := normal_pieces(self._model)) is None or is_traced(self._arguments):
            return None
        from jaxmle.running.dense_normal import NormalObjective, Unsuitable  # SciPy's LAPACK is slow to import.

        try:
            return NormalObjective(self._model, pieces, self._arguments, self)
        except Unsuitable:
            return None

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        if optimizer is None:
            return None
        return np.asarray(compiled(optax_loop, model, optimizer)(task, self._arguments))

    def sums(self, model: TracedModel) -> "WholeEngine":
        """The sums of the same model with its corners rounded, whose curvature may couple more of the parameters."""
        arguments = self._arguments._replace(structure=None)
        if self._arguments.structure is not None:
            from jaxmle.structure.discovery import discover  # SciPy's sparse matrices are slow to import.

            arguments = arguments._replace(structure=discover(model, arguments, 1, None)[1])
        return WholeEngine(model, arguments)

    def sparse(self, model: TracedModel) -> Sparse | None:
        """The objective with its sparse Hessian, if that was found for many ordinary parameters."""
        structure, laplace = self._arguments.structure, model.all_inner.laplace(self._arguments)
        if structure is None or laplace is None:
            return None
        pattern = structure.pattern
        return Sparse(partial(laplace.expand, np.zeros(0)), pattern.plan, pattern.colour, pattern.touching)

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        terms, (inputs, weights) = self._model.terms, self._arguments[:2]
        is_swept = self._arguments.structure is None and not is_traced(arguments, inputs) and sweeps(terms, function)
        if is_swept and (sums := swept(terms, function, arguments[0], [(inputs, weights)])) is not None:
            return sums
        key = function, *map(np.shape, arguments)
        if key not in self._sums:
            self._sums[key] = compiled(on_part, self._model.terms, function).given(self._arguments[:2], calls=1)
        return self._sums[key](arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return apply_to(self._model.penalty, self._arguments.penalty_inputs, None, function, *arguments)


def optax_loop(model: TracedModel, optimizer: Optimizer, task: Task, arguments: Arguments) -> Array:
    """Where a first-order optimizer ends after the task's budget of steps."""
    return ascend(optimizer, lambda z: model.slope(z, task.aux, arguments), task.z, task.budget)


def apply_to(
    terms: Terms | None, inputs: Sequence[Array], weights: Array | None, function: Callable[..., Any], *arguments: Array
) -> Any:
    """Evaluate `function(part, *arguments)` on these terms and data, through `compiled`."""
    return compiled(on_part, terms, function)(arguments, (inputs, weights))


def on_part(terms: Terms, function: Callable[..., Any], arguments: Sequence[Array], data: tuple[Any, Any]) -> Any:
    """Call `function(part, *arguments)`, where `data` are the part's inputs and weights."""
    return function(SumPart(terms, *data), *arguments)


def run_compiled(model: TracedModel, arguments: Arguments) -> Runner:
    """A runner for a model that has no inner coordinates, so that its evaluation is one program."""
    program = compiled(evaluation, model).given(arguments)
    sums = WholeEngine(model, arguments)
    if not is_traced(arguments) and (series := OneSeries.of(model, arguments, program)):
        return Runner.of(series)
    return Runner.of(ModelObjective(model, sums, as_one_program=program, hessian_price=hessian_price(model)))
