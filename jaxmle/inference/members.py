"""The way back from many fits to the problem of one of their datasets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxmle.inference.record import (
    Identity,
    Kept,
    Record,
    fixed_effects_of,
    keep_inputs,
    mark,
    nodes_of,
    require_unchanged,
)
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.running.cohorts import Cohort
from jaxmle.running.many import BlockFitter


class Members:
    """Keeps what `fit_many` read. `refit(member, data, weights)` fits one dataset alone."""

    def __init__(self, fitter: BlockFitter, cohorts: Sequence[Cohort], refit: Callable[..., Source]) -> None:
        datasets, cohort, weights, quadrature = fitter.datasets, cohorts[0], fitter.weights, fitter.quadrature
        arrays, self._refit = datasets.data.arrays, refit
        self._read, captured = keep_inputs(cohort.traced, arrays)
        self._kept = {k: self._read.get(k) or Kept.of(arrays[k]) for k in cohort.data_used}
        self._weights = Kept.of(weights)
        self._fixed_effects = partial(fixed_effects_of, cohort.start.layout, cohort.traced._replace(captured=[]))
        self._captured, self._nodes = captured, nodes_of(cohort.start.layout, quadrature)
        # What is not read keeps its shape alone.
        blanks = [np.broadcast_to(0.0, array.shape) for array in arrays]
        own = [self._kept[k].array if k in self._kept else blank for k, blank in enumerate(blanks)]
        self._datasets = replace(datasets, data=replace(datasets.data, arrays=own))

    def record(self, count: int) -> Record:
        return Record(self._identify, self._recall, np.arange(count))

    def _identify(self, member: int | None) -> Identity:
        read, weights, groups = self._read, self._weights, self._datasets.groups
        if member is not None and not any(kept.has_changed for kept in self._everything()):
            arrays, own_weights = self._dataset(member)
            read = {k: Kept(arrays[k], None, kept.is_design) for k, kept in read.items()}
            weights, groups = Kept(own_weights, None, False), None
        marks = {self._datasets.data.names[k]: kept.mark for k, kept in read.items() if kept.array.ndim}
        rows = [*([] if weights.array is None else [weights.mark]), *(map(mark, _placing(groups)))]
        return Identity(marks, tuple(rows), self._fixed_effects(read, self._captured), nodes=self._nodes)

    def _recall(self, member: int) -> Source:
        require_unchanged(self._everything())
        arrays, weights = self._dataset(member)
        return self._refit(member, replace(self._datasets.data, arrays=arrays), weights)

    def _everything(self) -> Iterable[Kept]:
        return [*self._kept.values(), self._weights]

    def _dataset(self, member: int) -> tuple[list[Array], Array]:
        datasets, groups, weights = self._datasets, self._datasets.groups, self._weights.array
        rows = member if groups is None else groups.order[groups.firsts[member] :][: groups.sizes[member]]
        pairs = zip(datasets.data.arrays, datasets.mapped, strict=True)
        return [array[rows] if own else array for array, own in pairs], None if weights is None else weights[rows]


def _placing(groups: Any) -> Sequence[np.ndarray]:
    return () if groups is None else (groups.order, groups.sizes)
