"""Fit many datasets in one call."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.objective.likelihood import Traced, build_model, stand_in_params, trace_penalty, trial_call
from jaxmle.objective.model import Arguments
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import widen
from jaxmle.problem.datasets import Datasets, read_datasets
from jaxmle.problem.parameters import read_init
from jaxmle.problem.weights import is_weight, read_weights, replace_weightless
from jaxmle.results.estimates import Estimates, estimate
from jaxmle.results.fits import Fits, warn_of_failures
from jaxmle.running.blocks import BlockEngine, block_capacity, in_blocks
from jaxmle.running.cohorts import Cohort, form_cohorts
from jaxmle.running.compiled import double_precision
from jaxmle.running.problem import read_starts, require_function, require_small_enough, require_steps
from jaxmle.running.slabs import padded
from jaxmle.running.solution import solve
from jaxmle.solver.first_order import Optimizer, read_optimizer


def fit_many(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any,
    *,
    by: Any = None,
    in_axes: Any = 0,
    batch_size: int | None = None,
    reml: str | Iterable[str] | None = None,
    freq_weights: Any = None,
    penalty: Callable[[Any], Array] | None = None,
    starts: Iterable[Any] | None = None,
    optimizer: Any = None,
    max_steps: int = 1000,
) -> Fits:
    """Give each of many datasets the answer and the verdict that `fit` gives it alone.

    A dataset without a verified maximum gets its status and NaN estimates, and one warning counts such datasets.

    Args:
        loglik: The log-likelihood of one dataset.
        init: As in `fit`, or a JAX function that computes it from one dataset.
        data: Datasets stacked along axis 0, or long data with `by`.
        by: A column's name, a list of them, or one label per row. Each label's rows are a dataset.
        in_axes: As in `jax.vmap`: `None` marks the arrays that all datasets share.
        batch_size: The most datasets in one block of work. It changes memory and speed, not results.
        freq_weights: One weight per row of long data; for stacked data, of each dataset or common to all.

    The other options are those of `fit`.
    """
    with double_precision():
        require_function(loglik)

        def params_for(dataset: Any) -> Any:
            return stand_in_params(read_init(init(dataset) if callable(init) else init, reml, np.float64)[0])

        datasets = read_datasets(data, by, in_axes, trial_call(loglik, params_for))
        cohorts = form_cohorts(loglik, init, reml, datasets, freq_weights is not None)
        layout, count = cohorts[0].start.layout, sum(len(cohort.members) for cohort in cohorts)
        require_small_enough(layout, "fit_many")
        weights = (
            None
            if freq_weights is None
            else _shaped_weights(np.asarray(read_weights(freq_weights, data)), datasets, cohorts[0])
        )
        further = list(starts) if isinstance(starts, Iterator) else starts
        fitter = _Fitter(
            datasets,
            weights,
            trace_penalty(penalty, layout),
            further,
            read_optimizer(optimizer, layout.outer),
            require_steps(max_steps),
        )
        found = in_blocks((job for cohort in cohorts for job in fitter.jobs(cohort, batch_size)), count)
    warn_of_failures(found.status, 2)
    return Fits.of(layout, found, penalty is not None, datasets.groups and datasets.groups.labels)


def _shaped_weights(weights: np.ndarray, datasets: Datasets, cohort: Cohort) -> np.ndarray:
    shape = (len(cohort.members), cohort.traced.rows) if datasets.groups is None else datasets.groups.order.shape
    if weights.shape not in (shape, shape[-1:]):
        raise ValueError(f"freq_weights must have one value per row, in shape {shape}, but has shape {weights.shape}.")
    return np.broadcast_to(weights, shape)


@dataclass(frozen=True)
class _Fitter:
    datasets: Datasets
    weights: np.ndarray | None
    penalty: Traced | None
    starts: Iterable[Any] | None
    optimizer: Optimizer | None
    max_steps: int

    def jobs(
        self, cohort: Cohort, batch_size: int | None
    ) -> Iterator[tuple[slice | np.ndarray, Callable[[Any], Estimates]]]:
        arrays, mapped = self.datasets.data.arrays, self.datasets.mapped
        capacity = block_capacity(len(cohort.members), *cohort.cost(mapped), batch_size)
        shared = cache(
            lambda device: {k: jax.device_put(widen(arrays[k]), device) for k in cohort.data_used if not mapped[k]}
        )
        for first in range(0, len(cohort.members), capacity):
            members = cohort.members[first : first + capacity]
            which = slice(members.start, members.stop) if isinstance(members, range) else members
            yield which, partial(self._fit_block, cohort, which, capacity, shared)

    def _fit_block(
        self,
        cohort: Cohort,
        members: slice | np.ndarray,
        capacity: int,
        shared: Callable[[Any], dict[int, Array]],
        device: Any,
    ) -> Estimates:
        start, traced, mapped = cohort.start, cohort.traced, self.datasets.mapped
        own, weights, nobs = self._read_block(cohort, members)
        count = len(next(iter(own.values())))

        def fill(array: np.ndarray, dtype: Any = np.float64) -> Array:
            return jax.device_put(padded(array, dtype, capacity, capacity), device)

        arrays = shared(device) | {k: fill(array, traced.types[k].dtype) for k, array in own.items()}
        settings = start.for_block(arrays, mapped, capacity)
        if weights is not None and self.weights is not None:
            rows = [k for k in traced.row_arrays if mapped[k]]
            arrays |= {
                k: fill(a, traced.types[k].dtype)
                for k, a in zip(rows, replace_weightless([own[k] for k in rows], weights), strict=True)
            }

        def arguments(
            settings: list[Setting], arrays: Any, weights: Any, captured: Callable[[Array], Any]
        ) -> Arguments:
            rows, penalty = (t and t._replace(captured=list(map(captured, t.captured))) for t in (traced, self.penalty))
            return Arguments(rows.inputs(settings, arrays), weights, penalty.inputs(settings, []) if penalty else [])

        is_computed = start.snapshot is not None
        flags = arguments(
            [Setting(*[is_computed] * 4)] * len(settings), mapped, None if weights is None else True, lambda _: False
        )
        engine = BlockEngine(
            arguments(settings, arrays, None if weights is None else fill(weights), lambda x: x),
            flags,
            capacity,
            device,
        )
        if is_computed:
            settings = [Setting(*(array[:count] for array in setting[:3]), setting.fixed) for setting in settings]
        layout = start.layout
        *starts, edges = (
            np.broadcast_to(z, (count, layout.size)).T
            for z in [*read_starts(self.starts, layout, settings, not is_computed), layout.edges(settings)]
        )
        starts = [np.where(np.isfinite(z), z, np.nan) for z in starts]
        solution = solve(
            engine, build_model(layout, traced.terms, self.penalty), starts, edges, self.optimizer, self.max_steps
        )
        return estimate(layout, settings, solution, nobs)

    def _read_block(
        self, cohort: Cohort, members: slice | np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray | None, Array]:
        """The members' arrays, the weights of their rows if any are needed, and their numbers of observations."""
        datasets, rows, counts = self.datasets, members, True
        if datasets.groups is not None:
            assert isinstance(members, np.ndarray) and cohort.length is not None
            rows, counts = datasets.groups.rows(members, cohort.length)
        own = {k: datasets.data.arrays[k][rows] for k in cohort.data_used if datasets.mapped[k]}
        if self.weights is None and not cohort.is_padded:
            return own, None, float(cohort.traced.rows or np.nan)
        weights = np.where(counts, 1.0 if self.weights is None else self.weights[rows].astype(float), 0)
        nobs = weights.sum(1)
        is_valid = is_weight(weights).all(1) & (nobs > 0)
        return own, np.where(is_valid[:, None], weights, np.nan), nobs
