"""The objective of a regression without effects: a sum over its rows, taken in runs that stay in the cache."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, is_traced, pytree, to_host
from jaxmle.numerics.coded import dense
from jaxmle.objective.rows import Rows
from jaxmle.policy import policy
from jaxmle.running.workers import in_threads, with_devices, worker_count
from jaxmle.solver.newton import Point
from jaxmle.tracing.xla import jitted

# Over a move shorter than this, in the predictors' root mean square, the Hessian changes less than a sample's errs.
_STALE = 0.03


@pytree()
class IndependentLoglik:
    """The log-likelihood of independent `rows`, as an objective for Newton's method. It carries no `aux`."""

    rows: Rows

    def first_aux(self, z: Array, axes: Array) -> tuple[()]:
        return ()

    def evaluate(self, z: Array, aux: object) -> Point:
        if is_traced(z, self.rows):
            return Point(*totals(z, self.rows))
        if self._on_accelerator:
            return Point(*over_runs(z, self._on_accelerator, is_sent=True))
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
    def sample(self) -> "IndependentLoglik":
        """The objective on a sample of the rows, or this one if they are too few for sampling to pay."""
        count = policy().regression_sample_rows(self.rows.count, self.rows.width)
        return self if count is None else IndependentLoglik(self.rows.sample(count))

    @cached_property
    def _runs(self) -> list[Rows]:
        return self.rows.split(self.rows.run_length)

    @cached_property
    def _on_accelerator(self) -> list[Rows]:
        """The rows in runs that stay on accelerators, or none if they are better summed on the host."""
        length = policy().sent_rows(self.rows.count, self.rows.stored_width + len(self.rows.columns))
        return list(in_threads(lambda job: _sent(*job), with_devices(self.rows.split(length)))) if length else []


def _sent(rows: Rows, device: Any) -> Rows:
    """The rows on a device, with any factors written out. A design that predictors share is sent once."""
    distinct = {id(X): X for X in rows.designs if X is not None}
    sent = {key: jax.device_put(dense(X), device) for key, X in distinct.items()}
    return jax.device_put(replace(rows, designs=[sent.get(id(X)) for X in rows.designs]), device)


def totals(z: Array, rows: Rows, has_hessian: bool = True) -> tuple[Array, ...]:
    """The sum over the rows, its gradient, and its Hessian if that is asked for."""
    if has_hessian:
        return rows.totals(rows.derivatives(rows.predictors(z)), len(z))
    derivatives = rows.first_derivatives(rows.predictors(z))
    return derivatives[()].sum(), rows.gradient(derivatives, len(z))


def over_runs(z: np.ndarray, runs: Iterable[Rows], has_hessian: bool = True, is_sent: bool = False) -> list[np.ndarray]:
    """The sums of `totals` over several runs of rows, in parallel threads. Runs that were sent are summed there."""
    of_run = lambda run: to_host(jitted(totals, is_hot=True)(z, run)) if is_sent else totals(z, run, has_hessian)
    sums: list[Any] = [0.0] * (2 + has_hessian)
    with one_blas_thread():
        for parts in in_threads(of_run, runs, worker_count() if is_sent else 0):
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
    return sums
