"""Fit one block of many datasets: read it, stage it, solve it and report on it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxmle.numerics.arrays import Array, Numeric, take
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Repeat, Traced, build_model, conditions_at
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import widen
from jaxmle.problem.datasets import Datasets
from jaxmle.problem.weights import is_weight, replace_weightless
from jaxmle.running.blocks import BlockEngine, block_capacity, run_block
from jaxmle.running.checked import Rule, by_nodes, checked, marginal_slope, may_be_checked
from jaxmle.running.cohorts import Cohort
from jaxmle.running.loops import Ragged
from jaxmle.running.problem import (
    find_structure,
    placed_weights,
    read_starts,
    require_nodes,
    require_quadrature,
    seeks_structure,
    sparse_cost,
    with_unit_weights,
)
from jaxmle.running.scattered import best_start, in_turn
from jaxmle.running.slabs import padded
from jaxmle.running.solve import solve
from jaxmle.running.starts import starts_of
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.scattering import RandomStarts
from jaxmle.solver.solution import Solution
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled


def shaped_weights(weights: np.ndarray, datasets: Datasets, cohort: Cohort) -> np.ndarray:
    """Check frequency weights, and broadcast them to (datasets, rows), or to the rows of a long table."""
    shape = (len(cohort.members), cohort.traced.rows) if datasets.groups is None else datasets.groups.order.shape
    if weights.shape not in (shape, shape[-1:]):
        raise ValueError(f"freq_weights must have one value per row, in shape {shape}, but has shape {weights.shape}.")
    return np.broadcast_to(weights, shape)


class DatasetBlock(NamedTuple):
    """Some datasets, ready to be evaluated. If `init` is a function, `settings` have a row for each."""

    members: slice | np.ndarray
    engine: BlockEngine
    model: TracedModel
    settings: list[Setting]
    nobs: Numeric
    rule_with: Callable[[int], Rule] | None  # the model by quadrature, if Laplace's method is to be checked


@immutable()
class BlockFitter:
    """What all the blocks of one `fit_many` call have in common."""

    datasets: Datasets
    weights: np.ndarray | None
    penalty: Traced | None
    starts: Iterable[Any] | None
    optimizer: Optimizer | None
    max_steps: int
    quadrature: int | None  # None checks Laplace's approximation
    report: Callable[..., Any]  # `results.estimates.report`

    def jobs(
        self, cohort: Cohort, batch_size: int | None, work: Callable[[Cohort, DatasetBlock], Any] | None = None
    ) -> Iterator[tuple[slice | np.ndarray, Callable[[Any], Any]]]:
        """The cohort's jobs for `in_blocks`. Each stages a block on a device and fits it, or does other `work`."""
        arrays, mapped = self.datasets.data.arrays, self.datasets.mapped
        require_quadrature(self._nodes, cohort.start.layout)
        count, (bytes_each, work_each) = len(cohort.members), self._cost(cohort)
        capacity = block_capacity(count, bytes_each, work_each, batch_size)
        shared = {k: widen(arrays[k]) for k in cohort.data_used if not mapped[k]}
        for first in range(0, count, capacity):
            members = cohort.members[first : first + capacity]
            which = slice(members.start, members.stop) if isinstance(members, range) else members
            job = partial(self._on_block, work or self.fit, cohort, which, capacity, shared)
            yield which, partial(run_block, -(-count // capacity), count * work_each, job)

    @property
    def _nodes(self) -> int:
        return require_nodes(self.quadrature)

    def _cost(self, cohort: Cohort) -> tuple[int, float]:
        """The bytes of one dataset and the arithmetic of its step, allowing for any structure in the latents."""
        layout, traced, mapped = cohort.start.layout, cohort.traced, self.datasets.mapped
        if not seeks_structure(layout, self._nodes):
            return cohort.cost(mapped)
        state, work = sparse_cost(layout, traced.terms, self._nodes)
        return state + 8 * sum(traced.types[k].size for k in cohort.data_used if mapped[k]), work

    def _on_block(
        self,
        work: Callable[[Cohort, DatasetBlock], Any],
        cohort: Cohort,
        members: slice | np.ndarray,
        capacity: int,
        shared: dict[int, Array],
        device: Any,
    ) -> Any:
        """Stage the `members`, padded to `capacity` datasets, and return what `work` makes of that block.

        `shared` holds the arrays that are the same for all datasets, by their numbers.
        """
        start, traced, mapped = cohort.start, cohort.traced, self.datasets.mapped
        per_dataset, weights, nobs = self._read_block(cohort, members)
        count = len(next(iter(per_dataset.values())))

        def fill(array: np.ndarray, dtype: DTypeLike = np.float64) -> Array:
            return np.asarray(array, dtype) if count == capacity else padded(array, dtype, capacity, capacity)

        arrays = shared | {k: fill(array, traced.types[k].dtype) for k, array in per_dataset.items()}
        settings = start.for_block(arrays, self.datasets, members, capacity)
        ragged = None
        if cohort.loops is not None:  # `init` saw each series stretched evenly, but a loop needs its padding last.
            groups = self.datasets.groups
            assert groups is not None
            lengths = groups.sizes[members]
            within = np.minimum(np.arange(cohort.length or 0), lengths[:, None] - 1)
            in_order, ragged = groups.order[groups.firsts[members, None] + within], Ragged(cohort.loops, fill(lengths))
            arrays |= {k: fill(self.datasets.data.arrays[k][in_order], traced.types[k].dtype) for k in per_dataset}
            nobs = lengths + (traced.nobs - len(within.T))
        if weights is not None and self.weights is not None:
            rows = [k for k in traced.replaceable if mapped[k]]
            arrays |= {
                k: fill(a, traced.types[k].dtype)
                for k, a in zip(rows, replace_weightless([per_dataset[k] for k in rows], weights), strict=True)
            }

        layout, model = start.layout, build_model(start.layout, traced.terms, self.penalty)
        weights = None if weights is None else fill(weights)
        placed = placed_weights(traced, traced.inputs(settings, arrays), weights)
        arguments = Arguments(*placed, self._penalty_inputs(settings))
        flags = self._mapped(cohort, weights is not None)

        def rule_with(nodes: int) -> Rule:
            rule, structure = None, None
            if seeks_structure(layout, nodes):
                rule, structure = find_structure(model, arguments, nodes, flags)
            if weights is not None and traced.repeats is Repeat.UNIT:
                structure = with_unit_weights(model, arguments._replace(structure=structure), traced, weights, flags)
            ruled, staged = replace(model, quadrature=rule), arguments._replace(structure=structure)
            mapped = flags._replace(structure=structure and structure.mapped())

            def slope(z: np.ndarray, active: np.ndarray) -> tuple[Array, Numeric]:
                batch = Batch(compiled(marginal_slope, ruled), staged, mapped, device, 1)
                return take(batch(np.flatnonzero(active), z[:, active]), np.cumsum(active) - 1)

            return Rule(ruled, staged, BlockEngine(staged, mapped, device, cohort.tiles, ragged), slope)

        first = rule_with(self._nodes)
        is_checked = self.quadrature is None and not cohort.tiles
        is_checked = is_checked and may_be_checked(first.model, first.arguments, seeks_structure(layout, 1))
        if start.snapshot is not None:
            settings = [Setting(s.start[:count], s.lower[:count], s.upper[:count], s.fixed) for s in settings]
        block = DatasetBlock(members, first.engine, first.model, settings, nobs, rule_with if is_checked else None)
        return work(cohort, block)

    def fit(self, cohort: Cohort, block: DatasetBlock) -> Any:
        """Maximize every dataset of a block, check Laplace's method where that is due, and report."""
        members, engine, model, settings, nobs, rule_with = block
        layout = cohort.start.layout
        count = members.stop - members.start if isinstance(members, slice) else len(members)
        further = starts_of(self.starts, layout, members)
        points = read_starts(further, layout, settings, cohort.start.snapshot is None, count)
        *starts, edges = (np.broadcast_to(z, (count, layout.size)).T for z in [*points, layout.edges(settings)])
        starts = [np.where(np.isfinite(z) & cohort.is_usable, z, np.nan) for z in starts]
        conditions = conditions_at(self.penalty, layout, settings)
        solution = solve(engine, model, starts, edges, self.optimizer, self.max_steps, conditions)
        cohort.check_tiles(self.datasets, self.weights, members, settings, solution)
        counts = None
        if isinstance(self.starts, RandomStarts):
            from_starts = partial(
                solve,
                engine,
                model,
                edges=edges,
                optimizer=self.optimizer,
                max_steps=self.max_steps,
                conditions=conditions,
            )
            best, counts = best_start(self.starts, solution, starts[0], edges, nobs, partial(in_turn, from_starts))
            solution, starts = from_starts(starts=[best]), [best]
        solution = by_nodes(solution, self._nodes) if model.latents else solution

        def solve_by(rule: Rule, active: np.ndarray) -> Solution:
            of_active = [np.where(active, z, np.nan) for z in starts]  # A start that is NaN costs nothing.
            return solve(rule.engine, rule.model, of_active, edges, self.optimizer, self.max_steps, conditions)

        if rule_with:
            solution = checked(solution, rule_with, solve_by, lambda fit: self.report(layout, settings, fit, nobs)[1])
        return self.report(layout, settings, solution._replace(starts=counts), nobs)

    def _penalty_inputs(self, settings: list[Setting]) -> list[Array]:
        return self.penalty.inputs(settings, []) if self.penalty else []

    def _mapped(self, cohort: Cohort, is_weighted: bool) -> Arguments:
        """For each argument, whether it has a dataset axis."""

        def flags(traced: Traced) -> list[bool]:
            of_settings = [cohort.start.snapshot is not None] * len(traced.settings_used)
            return of_settings + [self.datasets.mapped[k] for k in traced.data_used] + [False] * len(traced.captured)

        placed = placed_weights(cohort.traced, flags(cohort.traced), is_weighted or None)
        return Arguments._make([*placed, flags(self.penalty) if self.penalty else [], None])

    def _read_block(
        self, cohort: Cohort, members: slice | np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray | None, Numeric]:
        """The members' arrays, the weights of their rows if any are needed, and their numbers of observations."""
        datasets, rows, counts = self.datasets, members, np.array(True)
        if datasets.groups is not None:
            assert isinstance(members, np.ndarray) and cohort.length is not None
            rows, counts = datasets.groups.rows(members, cohort.length)
        per_dataset = {k: datasets.data.arrays[k][rows] for k in cohort.data_used if datasets.mapped[k]}
        if self.weights is None and not cohort.is_padded:
            return per_dataset, None, cohort.traced.nobs if cohort.is_usable else np.nan
        weights = np.where(counts, 1.0 if self.weights is None else self.weights[rows].astype(float), 0)
        nobs = weights.sum(1)
        is_valid = is_weight(weights).all(1) & (nobs > 0)
        return per_dataset, np.where(is_valid[:, None], weights, np.nan), nobs
