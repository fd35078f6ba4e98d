"""Fit a regression whose rows come in batches. Its frame holds a sample of them, which gives the start."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmle.inference.meat import SamplingDesign
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import Rows
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.general.independent import IndependentLoglik
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.general.summed_reml import SummedReml
from jaxmle.regression.maximum import Responses
from jaxmle.regression.running import Objectives
from jaxmle.running.peers import together
from jaxmle.running.runner import Runner
from jaxmle.solver.newton import Point, Task
from jaxmle.solver.solution import Solution


@immutable(eq=False)
class StreamedSolver(GeneralSolver):
    """The solver for a stream. Each evaluation is one pass, which adds up the batches' contributions."""

    def total(self, function: Callable[[GeneralSolver], Any]) -> Any:
        """The sum of some arrays over the parts of the stream, in every process that holds some of it.

        `function` takes the solver of one part.
        """
        batches, sums = self.model.frame.batches, None
        with together(is_local=not batches.is_spread) as peers:
            for part in self._parts():
                term = function(part)
                sums = term if sums is None else jax.tree.map(np.add, sums, term)
            # A process may have no usable row.
            first, *others = (shared for shared in peers.share(sums) if shared is not None)
        return jax.tree.map(lambda *terms: sum(terms), first, *others)

    def pearson_squares(self, maximum: Solution, posterior: Posterior | None) -> float:
        return float(self.total(lambda part: part.pearson_squares(maximum, None)))

    def sandwich(self, maximum: Solution, design: SamplingDesign) -> Solution:
        """Give the fit the heteroskedasticity-robust covariance, from the scores of the rows."""
        root, unit = maximum.root, 1.0 if maximum.dispersion is None else maximum.dispersion

        def products(part: GeneralSolver) -> np.ndarray:
            rows = part.observed_rows
            scores = root.T @ rows.slopes(rows.derivatives(rows.predictors(maximum.z)), len(root)) / unit
            return scores / part.model.frame.columns.get("freq_weights", 1.0) @ scores.T

        return maximum._replace(root=root @ design.of_products(self.total(products)).T)

    def surface(self, responses: Responses) -> tuple[Objectives, np.ndarray]:
        self.model.frame.batches.require_one_process()  # A table may ask for a profile, in just one process.
        return super().surface(responses)

    def _parts(self) -> Iterator[GeneralSolver]:
        """Yield a solver for each batch in this process, with its share of the gap at a limit."""
        frame = self.model.frame
        for part in frame.batches.frames(frame):
            gap = self.gap * part.nrows / frame.batches.nrows
            yield GeneralSolver(self.model.with_frame(part), self.method, gap)

    def _objectives(self, rows: Rows, per_response: list[np.ndarray], lead: np.ndarray) -> Objectives:
        if self.method.firth:
            raise ValueError("A stream takes no firth, whose effect fades with the number of rows.")

        def over_rows(function: Callable[[Rows], Any]) -> Any:
            return self.total(lambda part: function(part.observed_rows))

        objective: Any = _OverBatches(over_rows)
        if self._integrated:
            taken, outer = np.split(np.eye(self.model.spans.size)[self._order], [self._integrated])
            objective = SummedReml(over_rows, lead[0] @ taken, self._integrated_directions.T @ taken, outer)
        return Objectives(objective, [], rows.count, False)

    def _head_start(self, run: Runner, task: Task) -> None:
        """Take no head start, since an approximate Hessian would need as many passes as the exact one."""


@immutable()
class _OverBatches:
    """The log-likelihood as an objective. `total(function)` adds `function(rows)` over the parts of the stream."""

    total: Callable[[Callable[[Rows], Any]], Any]

    def first_aux(self, z: Array, axes: Array) -> tuple[()]:
        return ()

    def evaluate(self, z: Array, aux: Any) -> Point:
        return Point(*self.total(lambda rows: IndependentLoglik(rows).evaluate(z, ())[:3]))
