"""The sums of a block of datasets, for Newton's method on the host."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take
from jaxmle.objective.model import Arguments, Extras, Model
from jaxmle.objective.terms import Terms
from jaxmle.running.tiles import Tiles, by_tile
from jaxmle.running.whole import on_part
from jaxmle.solver.newton import Point
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled


@dataclass(frozen=True)
class BlockSums:
    """Arguments and results have a last axis that runs over `members`. A point that is NaN gives NaN, for free."""

    model: Model
    data: Arguments | Tiles
    mapped: Any
    device: Any
    members: Any = None
    _batches: dict[Hashable, Batch] = field(default_factory=dict)

    def evaluate(self, members: np.ndarray, z: Array, extras: Extras) -> Point:
        return self.model.evaluate(replace(self, members=members), z, extras)

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        model, data, mapped = self.model, self.data, self.mapped
        if isinstance(data, Tiles):
            batch = self._batch(model.terms, function, arguments, lambda: by_tile(model, data, mapped))
            return self._sum(batch, arguments, data.first[self.members], data.count[self.members])
        return self._sum(self._batch(model.terms, function, arguments, lambda: (data[:2], mapped[:2])), arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        pair = [
            ((each.arguments if isinstance(each, Tiles) else each).penalty_inputs, None)
            for each in (self.data, self.mapped)
        ]
        return self._sum(self._batch(self.model.penalty, function, arguments, lambda: pair), arguments)

    def _batch(self, terms: Terms | None, function: Callable[..., Any], arguments: Any, data: Any) -> Batch:
        if (key := (terms, function, *(x.shape[:-1] for x in arguments))) not in self._batches:
            arrays, mapped = data()
            self._batches[key] = Batch(compiled(on_part, terms, function), arrays, mapped, self.device)
        return self._batches[key]

    def _sum(self, batch: Batch, arguments: Any, first: Array = None, count: Array = 1) -> Any:
        count = count * ~np.isnan(arguments[0]).any(0)
        count[0] += not count.any()  # Even a result that is all NaN needs its shapes.
        if first is None and count.all():
            return batch(self.members, arguments)
        owner, starts, wanted = np.arange(len(count)).repeat(count), np.cumsum(count) - count, np.flatnonzero(count)
        lanes = ((self.members if first is None else first) - starts)[owner] + np.arange(len(owner))

        def added(by_lane: np.ndarray) -> np.ndarray:
            sums = np.full((*by_lane.shape[:-1], len(count)), np.nan)
            sums[..., wanted] = np.add.reduceat(by_lane, starts[wanted], -1)
            return sums

        return jax.tree.map(added, batch(lanes, take(arguments, owner)))
