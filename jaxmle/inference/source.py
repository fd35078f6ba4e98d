"""A problem and its solution, as a fit keeps them for the inference that may follow."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxmle.inference.profile import Surface
from jaxmle.inference.record import (
    CHANGED,
    DataIdentity,
    Kept,
    Record,
    fixed_effects_of,
    keep_inputs,
    require_unchanged,
)
from jaxmle.numerics.arrays import Array, Numeric, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.running.engine import first_task
from jaxmle.running.peers import Peers
from jaxmle.running.problem import Problem
from jaxmle.running.schedule import Schedule, schedule_arrays
from jaxmle.running.solve import solve
from jaxmle.solver.kinks import rounded_objective
from jaxmle.solver.newton import Evaluate, Point
from jaxmle.solver.solution import Solution


@immutable(eq=False)
class Source:
    """One dataset's problem and its solution, from which profiles, sandwiches and the bootstrap start.

    `problem` is traced already, so later changes to the user's function or its globals do not reach it.
    """

    problem: Problem
    solution: Solution
    nobs: Numeric
    max_steps: int
    identify: Callable[[], DataIdentity]
    kept: list[Kept]
    stream: Schedule | None = None  # for a stream, of which `problem` holds only the first batch
    call: Any = None  # how to fit again

    @classmethod
    def of_arrays(cls, problem: Problem, solution: Solution, nobs: Numeric, max_steps: int, call: Any) -> "Source":
        """The source of a fit to data in memory. It copies small arrays, and keeps checksums of large ones."""
        traced, penalty = problem.traced, problem.penalty
        data, captured = keep_inputs(traced, problem.data.arrays)
        of_penalty = [] if penalty is None else keep_inputs(penalty, [])[1]
        weights = Kept.of(problem.weights)
        read: list[Any] = [k in data and data[k].array for k in range(len(traced.types))]  # The rest are let go.
        kept_problem = replace(
            problem,
            data=replace(problem.data, arrays=read),
            traced=traced._replace(captured=[kept.array for kept in captured]),
            penalty=penalty and penalty._replace(captured=[kept.array for kept in of_penalty]),
            weights=weights.array,
        )

        def identify() -> DataIdentity:
            arrays = {kept_problem.data.names[k]: kept.mark for k, kept in data.items() if kept.array.ndim}
            fixed_effects = fixed_effects_of(kept_problem.layout, kept_problem.traced, data, captured)
            rows = () if weights.array is None else (weights.mark,)
            return DataIdentity(arrays, rows, fixed_effects)

        return cls(
            kept_problem,
            solution,
            nobs,
            max_steps,
            identify,
            [*data.values(), *captured, *of_penalty, weights],
            None,
            call,
        )

    @classmethod
    def of_stream(cls, schedule: Schedule, solution: Solution, max_steps: int, call: Any) -> "Source":
        """The source of a fit to a stream. It keeps no checksums, since each pass is checked against the first."""
        checksum = cast(Any, schedule.engine)._source.checksum
        source = cls.of_arrays(schedule.problem, solution, schedule.nobs, max_steps, call)
        identity = source.identify()._replace(stream=checksum)
        return replace(source, identify=lambda: identity, kept=[], stream=schedule)

    @property
    def record(self) -> Record:
        # Each use gets a fresh copy, so that the fit does not keep an engine's buffers alive.
        return Record(lambda _: self.identify(), lambda _: replace(self).verified())

    @cached_property
    def _schedule(self) -> Schedule:
        """Its problem may be traced at one chunk of rows, and is the one that its engine runs."""
        return self.stream or schedule_arrays(self.problem, Peers(), False)

    @property
    def engine(self) -> Any:
        return self._schedule.engine

    @property
    def interior(self) -> np.ndarray:
        """The solution, with the coordinates that lie on an edge back at their start."""
        side, z = self.solution.side, self.solution.z
        on_edge = np.pad(side, (0, len(z) - len(side))) != 0
        return np.asarray(np.where(on_edge, self.problem.starts[0], z))

    def verified(self) -> "Source":
        """This source, once it is checked that the data have not changed since the fit.

        Checksums see only part of a large design, so the objective at the maximum is computed again too.
        """
        require_unchanged(self.kept)
        if self.stream or any(kept.then for kept in self.kept):
            outer = self.problem.layout.outer
            require_same_value(self._evaluate(self.solution.z[:outer], self._task.aux).value, self.solution.objective)
        return self

    def surface(self, quantities: Callable[[list[Array]], Array], refit: Callable[["Source"], Any]) -> Surface:
        """The log-likelihood around its maximum, for profiles.

        `quantities` maps the parameters' leaves to a vector. `refit` makes a result of the solution from a better
        start.
        """
        layout, settings, solution = self.problem.layout, self.problem.settings, self.solution
        inner = solution.z[layout.outer :]

        def with_inner(z: Array) -> Array:
            return namespace(z).concatenate([z, inner])

        return Surface(
            self._evaluate,
            self._task._replace(z=self.interior[: layout.outer]),
            solution.z[: layout.outer],
            lambda z: quantities(layout.values(with_inner(z), settings)),
            lambda z: refit(self._solved_from(with_inner(z))),
            rounded=self._rounded if self.problem.model.is_kinked and not self.problem.model.inner else None,
            slope=self._run.slope(),
            conditions=self.problem.conditions,
        )

    @cached_property
    def _task(self) -> Any:
        problem = self.problem
        return first_task(problem.model, self.solution.z, problem.layout.edges(problem.settings), 0)

    @cached_property
    def _run(self) -> Any:
        return self.engine.runner(self._schedule.problem.model)

    def _evaluate(self, z: Array, aux: Any) -> Point:
        """The objective at `z`, by the program that the fit ran, given no steps to take."""
        return self._run(self._task._replace(z=z, aux=aux)).point

    def _rounded(self, share: float) -> Evaluate:
        return rounded_objective(self.engine.runner(self._schedule.problem.model.rounded), self._task, share)

    def _solved_from(self, start: np.ndarray) -> "Source":
        problem = self._schedule.problem
        edges = problem.layout.edges(problem.settings)
        solution = solve(self.engine, problem.model, [start], edges, None, self.max_steps, problem.conditions)
        return replace(self, solution=solution)


def require_same_value(now: Array, then: Array) -> None:
    """Raise unless the objective at the maximum is what it was when the model was fitted."""
    if not abs(now - then) <= 1e-5 + 1e-10 * abs(then):
        raise ValueError(CHANGED)
