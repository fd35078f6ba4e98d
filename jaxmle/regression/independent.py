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

# The numbers in the designs of one run, and the fewest in all that are worth sending to an accelerator.
RUN_NUMBERS, ACCELERATED_NUMBERS = 2**18, 2**22


@pytree()
class Independent:
    rows: Rows

    def first_aux(self, z: Array, axes: Array) -> Any:
        return ()

    def evaluate(self, z: Array, aux: Any) -> Point:
        return Point(*(totals(z, self.rows) if is_traced(z, self.rows) else self._on_host(z)))

    @cached_property
    def _on_host(self) -> Callable[[np.ndarray], Any]:
        rows = self.rows
        width = sum(map(len, rows.spans))
        if not on_cpu() and rows.count * width > ACCELERATED_NUMBERS:
            return compiled(totals).given(rows, calls=1000)
        if len(runs := rows.split(min(2**15, max(RUN_NUMBERS // max(1, width), 4 * width)))) == 1:
            return lambda z: totals(z, rows)
        return lambda z: over_runs(z, runs)


def totals(z: Array, rows: Rows) -> tuple[Array, Array, Array]:
    return rows.totals(rows.derivatives(rows.predictors(z)), len(z))


def over_runs(z: np.ndarray, runs: Iterable[Rows]) -> list[np.ndarray]:
    sums: list[Any] = [0.0] * 3
    with one_blas_thread():
        for parts in in_threads(lambda run: totals(z, run), runs):
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
    return sums
