"""The objective of a regression without effects: a sum over its rows, taken in runs that stay in the cache."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, is_traced, pytree
from jaxmle.numerics.coded import Coded, dense
from jaxmle.objective.rows import Rows
from jaxmle.policy import policy
from jaxmle.running.workers import in_threads, with_devices
from jaxmle.solver.newton import Point
from jaxmle.tracing.xla import jitted

# Over a move shorter than this, in the predictors' root mean square, the Hessian changes less than a sample's errs.
_STALE = 0.03


@pytree()
class Independent:
    """The log-likelihood of independent `rows`, as an objective for Newton's method. It carries no `aux`."""

    rows: Rows

    def first_aux(self, z: Array, axes: Array) -> tuple[()]:
        return ()

    def evaluate(self, z: Array, aux: object) -> Point:
        if is_traced(z, self.rows):
            return Point(*totals(z, self.rows))
        if self._on_accelerator:
            return Point(*map(sum, zip(*in_threads(partial(_sent_totals, z), self._on_accelerator), strict=True)))
        return Point(*(over_runs(z, self._runs) if len(self._runs) > 1 else totals(z, self.rows)))

    def approximate(self, z: Array, aux: object, is_rough: bool) -> Point:
        """Evaluate with the Hessian of a sample of the rows, scaled up. An accelerator is as quick with all of them."""
        if self._on_accelerator:
            return self.evaluate(z, aux)
        value, gradient = over_runs(z, self._runs, False)
        last = self._last_sampled
        if not last or np.linalg.norm(z - last[0]) > _STALE:
            last[:] = z, self.sample.evaluate(z, aux).hessian * self.rows.count / self.sample.rows.count
        return Point(value, gradient, last[1])

    @cached_property
    def _last_sampled(self) -> list[Array]:
        """The point at which the sample's Hessian was last taken, and that Hessian."""
        return []

    @cached_property
    def sample(self) -> "Independent":
        """The objective on a sample of the rows, or this one if they are too few for sampling to pay."""
        count = policy().regression_sample_rows(self.rows.count, self.rows.width)
        return self if count is None else Independent(self.rows.sample(count))

    @cached_property
    def _runs(self) -> list[Rows]:
        return self.rows.split(self.rows.run_length)

    @cached_property
    def _on_accelerator(self) -> Callable[[np.ndarray], Sequence[Array]] | None:
        """`totals` as a compiled function of z, or None if the rows are better summed on the host."""
        is_worth_it = not self.rows.is_coded and policy().sends_to_accelerator(self.rows.count * self.rows.stored_width)
        return compiled(totals).given(self.rows, calls=1000) if is_worth_it else None


def totals(z: Array, rows: Rows, has_hessian: bool = True) -> tuple[Array, ...]:
    """The sum over the rows, its gradient, and its Hessian if that is asked for."""
    if has_hessian:
        return rows.totals(rows.derivatives(rows.predictors(z)), len(z))
    derivatives = rows.first_derivatives(rows.predictors(z))
    return derivatives[()].sum(), rows.gradient(derivatives, len(z))


def over_runs(z: np.ndarray, runs: Iterable[Rows], has_hessian: bool = True) -> list[np.ndarray]:
    """The sums of `totals` over several runs of rows, which are computed in parallel threads."""
    sums: list[Any] = [0.0] * (2 + has_hessian)
    with one_blas_thread():
        for parts in in_threads(lambda run: totals(z, run, has_hessian), runs):
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
    return sums
