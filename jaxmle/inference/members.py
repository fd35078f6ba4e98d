"""The way back from many fits to the problem of one of their datasets."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.inference.ends import Surfaces, Work
from jaxmle.inference.meat import score_rows
from jaxmle.inference.record import (
    DataIdentity,
    Kept,
    Record,
    fixed_effects_of,
    keep_inputs,
    mark,
    require_unchanged,
)
from jaxmle.inference.sandwich import meat, require_row_values
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import matmul
from jaxmle.objective.likelihood import Traced
from jaxmle.running.blocks import in_blocks
from jaxmle.running.cohorts import Cohort
from jaxmle.running.engine import as_solution, first_task
from jaxmle.running.many import BlockFitter, DatasetBlock
from jaxmle.solver.failures import failure
from jaxmle.solver.status import INTERIOR, UNKNOWN
from jaxmle.solver.verdict import Verdict

# A coordinate that stands for an edge.
FAR = 25.0


class Members:
    """Keeps what `fit_many` read, for later inference on its datasets, one at a time or in blocks.

    `refit(member, data, weights)` fits one dataset alone.
    """

    def __init__(
        self, fitter: BlockFitter, cohorts: Sequence[Cohort], refit: Callable[..., Source], nodes: np.ndarray | None
    ) -> None:
        """`nodes` are those of each dataset's rule of quadrature, if there are latents."""
        datasets, cohort, weights = fitter.datasets, cohorts[0], fitter.weights
        arrays, self._refit = datasets.data.arrays, refit
        self._read, captured = keep_inputs(cohort.traced, arrays)
        self._kept = {k: self._read.get(k) or Kept.of(arrays[k]) for k in cohort.data_used}
        self._weights = Kept.of(weights)
        self._fixed_effects = partial(fixed_effects_of, cohort.start.layout, cohort.traced._replace(captured=[]))
        self._captured, self._nodes = captured, nodes
        # What is not read keeps its shape alone.
        blanks = [np.broadcast_to(0.0, array.shape) for array in arrays]
        read_arrays = [self._kept[k].array if k in self._kept else blank for k, blank in enumerate(blanks)]
        self._datasets = replace(datasets, data=replace(datasets.data, arrays=read_arrays))
        self._closures: list[Kept] = []
        self._cohorts = [replace(other, traced=self._keep_closure(other.traced)) for other in cohorts]
        penalty = fitter.penalty and self._keep_closure(fitter.penalty)
        self._fitter = replace(fitter, datasets=self._datasets, weights=self._weights.array, penalty=penalty)

    def record(self, count: int) -> Record:
        return RecordOfMany(self._identify, self._recall, np.arange(count), keeper=self)

    def on_surfaces(
        self, members: np.ndarray, z: np.ndarray, top: np.ndarray, quantities: Callable[..., Array], work: Work
    ) -> np.ndarray:
        """What `work` gives for some datasets, whose maxima are `top` at `z`. `quantities` takes the parameters."""
        require_unchanged(self._everything())
        distinct, firsts, places = np.unique(members, return_index=True, return_inverse=True)

        def on_block(cohort: Cohort, block: DatasetBlock) -> np.ndarray:
            layout, model, settings = cohort.start.layout, block.model, block.settings
            asked = firsts[np.searchsorted(distinct, np.r_[block.members])]
            start = z[asked, : layout.size]
            start = np.where(np.isfinite(start), start, layout.start(settings))
            task = first_task(model, start.T, np.broadcast_to(layout.edges(settings), start.shape).T, 0)
            pairs = zip(layout.entries, settings, strict=True)
            arrays = [np.broadcast_to(a, (len(asked), *entry.shape)) for entry, setting in pairs for a in setting[:3]]

            def of_one(outer: Array, inner: Array, *arrays: Array) -> Array:
                return quantities(layout.values(jnp.concatenate([outer, inner]), layout.settings_from(arrays)))

            run, inner = block.engine.runner(model), start[:, layout.outer :]
            return work(Surfaces(asked, lambda task: run(task).point, task, top[asked], of_one, [inner, *arrays]))

        return self._on_blocks(distinct, places, on_block)

    def sandwiches(self, members: np.ndarray, z: np.ndarray, report: Callable[..., Any], is_sampled: bool) -> Any:
        """What `report(layout, settings, solution, nobs)` gives with HC0 errors at `z`, infinite on an edge."""
        require_unchanged(self._everything())
        distinct, firsts, places = np.unique(members, return_index=True, return_inverse=True)

        def on_block(cohort: Cohort, block: DatasetBlock) -> Any:
            layout, model = cohort.start.layout, block.model
            maxima = z[firsts[np.searchsorted(distinct, np.r_[block.members])]].T
            program, side = model.terms.program, np.where(np.isinf(maxima), np.sign(maxima), 0)
            require_row_values(cohort.traced)
            shape, at = program.slots[program.outputs[0]].shape, np.where(side == 0, maxima, FAR * side)
            task = first_task(model, at, np.broadcast_to(layout.edges(block.settings), at.T.shape).T, 0)
            fit = block.engine.runner(model)(task._replace(held=side != 0))
            products = block.engine.score_products(
                model, meat(-(shape[0] != cohort.traced.rows == shape[-1]), is_sampled), at, fit.root
            )
            if is_sampled:  # The factor of `SamplingDesign`, which counts the rows of no weight too.
                groups = self._datasets.groups
                rows: Any = groups.sizes[np.r_[block.members]] if groups else cohort.traced.rows
                products = products * rows / np.maximum(rows - 1, 1)
            root = matmul(fit.root, score_rows(np.nan_to_num(products).T).T)
            verdict = Verdict(fit._replace(root=root), side, *failure(INTERIOR, UNKNOWN, side != side, side))
            return report(layout, block.settings, as_solution(verdict), block.nobs)

        return self._on_blocks(distinct, places, on_block)

    def rows_of(self, member: int) -> np.ndarray | None:
        """Where a group's rows stand in long data."""
        groups = self._datasets.groups
        return groups.rows_of(member) if groups else None

    def _on_blocks(
        self, distinct: np.ndarray, places: np.ndarray, on_block: Callable[[Cohort, DatasetBlock], Any]
    ) -> Any:
        """Run `on_block` on the `distinct` datasets, each by its rule of quadrature. Order the rows by `places`."""
        nodes = np.ones(len(distinct), int) if self._nodes is None else self._nodes[distinct]
        jobs = (
            job
            for rule, cohort in itertools.product(np.unique(nodes).tolist(), self._cohorts)
            if len(members := np.intersect1d(cohort.members, distinct[nodes == rule]))
            for job in replace(self._fitter, quadrature=rule).jobs(replace(cohort, members=members), None, on_block)
        )
        answers = in_blocks(
            ((np.asarray(np.searchsorted(distinct, np.r_[block_members])), job) for block_members, job in jobs),
            len(distinct),
        )
        return jax.tree.map(lambda leaf: leaf[places], answers)

    def column(self, name: str, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array of some datasets, a row for each, and its weights. Short groups are padded without weight."""
        data, groups, weights = self._datasets.data, self._datasets.groups, self._weights.array
        rows, counts = (members, True) if groups is None else groups.rows(members, groups.sizes[members].max())
        values = data.arrays[data.names.index(name)][rows]
        return values, np.broadcast_to(counts * (1.0 if weights is None else weights[rows]), values.shape)

    def _keep_closure(self, traced: Traced) -> Traced:
        self._closures += (kept := [Kept.of(array) for array in traced.captured])
        return traced._replace(captured=[closure.array for closure in kept])

    def _identify(self, member: int | None) -> DataIdentity:
        read, weights, groups = self._read, self._weights, self._datasets.groups
        if member is not None and not any(kept.has_changed for kept in self._everything()):
            arrays, its_weights = self._dataset(member)
            read = {k: Kept(arrays[k], None, kept.is_design) for k, kept in read.items()}
            weights, groups = Kept(its_weights, None, False), None
        marks = {self._datasets.data.names[k]: kept.mark for k, kept in read.items() if kept.array.ndim}
        rows = [*([] if weights.array is None else [weights.mark]), *(map(mark, _placing(groups)))]
        return DataIdentity(marks, tuple(rows), self._fixed_effects(read, self._captured))

    def _recall(self, member: int) -> Source:
        require_unchanged(self._everything())
        arrays, weights = self._dataset(member)
        data, rows = self._datasets.data, self.rows_of(member)
        table = data.table.of_dataset(member) if rows is None else data.table.of_rows(rows)
        return self._refit(member, replace(data, arrays=arrays, table=table), weights)

    def _everything(self) -> Iterable[Kept]:
        return [*self._kept.values(), *self._closures, self._weights]

    def _dataset(self, member: int) -> tuple[list[Array], Array | None]:
        """One dataset's arrays, and its weights."""
        datasets, groups, weights = self._datasets, self._datasets.groups, self._weights.array
        rows = member if groups is None else self.rows_of(member)
        pairs = zip(datasets.data.arrays, datasets.mapped, strict=True)
        arrays = [array[rows] if is_mapped else array for array, is_mapped in pairs]
        return arrays, None if weights is None else weights[rows]


@immutable()
class RecordOfMany(Record):
    """The record of many fits, whose `keeper` can work on all the datasets at once."""

    keeper: Members = field(kw_only=True)


def _placing(groups: Any) -> Sequence[np.ndarray]:
    """The arrays that say which rows of long data belong to which dataset."""
    return () if groups is None else (groups.order, groups.sizes)
