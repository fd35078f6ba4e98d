"""The objective of a regression without effects: a sum over its rows, taken in runs that stay in the cache."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, is_traced, pytree
from jaxmle.objective.rows import Rows
from jaxmle.running.workers import in_threads
from jaxmle.solver.newton import Point
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.compiled import compiled

# The fewest numbers in the designs that are worth sending to an accelerator.
ACCELERATED_NUMBERS = 2**22
# A sample has a sixteenth of the rows, and at least this many.
SHARE, FEWEST_SAMPLED = 16, 16_000


@pytree()
class Independent:
    rows: Rows

    def first_aux(self, z: Array, axes: Array) -> Any:
        return ()

    def evaluate(self, z: Array, aux: Any, is_exact: bool = True, is_rough: bool = False) -> Point:
        """Unless `is_exact`, the Hessian may be that of a sample of the rows."""
        if is_traced(z, self.rows):
            return Point(*totals(z, self.rows))
        if self._on_accelerator:
            return Point(*self._on_accelerator(z))
        if is_exact:
            return Point(*(over_runs(z, self._runs) if len(self._runs) > 1 else totals(z, self.rows)))
        value, gradient, _ = over_runs(z, self._runs, False)
        return Point(value, gradient, self.sample.evaluate(z, aux).hessian * self.rows.count / self.sample.rows.count)

    @cached_property
    def sample(self) -> "Independent":
        count = max(FEWEST_SAMPLED, 100 * self.rows.width, self.rows.count // SHARE)
        return Independent(self.rows.sample(count)) if self.rows.count > 2 * count else self

    @cached_property
    def _runs(self) -> list[Rows]:
        return self.rows.split(self.rows.run_length)

    @cached_property
    def _on_accelerator(self) -> Callable[[np.ndarray], Any] | None:
        is_worth_it = self.rows.count * self.rows.width > ACCELERATED_NUMBERS and not on_cpu()
        return compiled(totals).given(self.rows, calls=1000) if is_worth_it else None


def totals(z: Array, rows: Rows, has_hessian: bool = True) -> tuple[Array, Array, Array]:
    found = rows.derivatives(rows.predictors(z))
    return rows.totals({index: own for index, own in found.items() if has_hessian or len(index) < 2}, len(z))


def over_runs(z: np.ndarray, runs: Iterable[Rows], has_hessian: bool = True) -> list[np.ndarray]:
    sums: list[Any] = [0.0] * 3
    with one_blas_thread():
        for parts in in_threads(lambda run: totals(z, run, has_hessian), runs):
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
    return sums
