"""The sums of a block of datasets, for Newton's method on the host."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field, replace
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Integer, take
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.model import Arguments, Extras, TracedModel
from jaxmle.objective.terms import Terms
from jaxmle.running.tiles import Tiles, by_tile
from jaxmle.running.whole import on_part
from jaxmle.solver.newton import Point
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled


@immutable()
class BlockSums:
    """The `Sums` of some datasets in a block. Arguments and results have a last axis that runs over `members`.

    A dataset whose point is NaN is not evaluated, and its results are NaN.
    """

    model: TracedModel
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
            return self._sum(batch, arguments, data.first[self.members], data.n_tiles[self.members])
        return self._sum(self._batch(model.terms, function, arguments, lambda: (data[:2], mapped[:2])), arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        pair = [
            ((tree.arguments if isinstance(tree, Tiles) else tree).penalty_inputs, None)
            for tree in (self.data, self.mapped)
        ]
        return self._sum(self._batch(self.model.penalty, function, arguments, lambda: pair), arguments)

    def _batch(
        self, terms: Terms | None, function: Callable[..., Any], arguments: Sequence[Array], data: Callable[[], Any]
    ) -> Batch:
        """The cached evaluator of `function` on `terms`. `data()` gives its arrays, and which of them are mapped."""
        if (key := (terms, function, *(x.shape[:-1] for x in arguments))) not in self._batches:
            arrays, mapped = data()
            self._batches[key] = Batch(compiled(on_part, terms, function), arrays, mapped, self.device)
        return self._batches[key]

    def _sum(self, batch: Batch, arguments: Sequence[Array], first: Array | None = None, n_tiles: Integer = 1) -> Any:
        """Evaluate each member, or add up its `n_tiles` tiles from its `first` on."""
        count = n_tiles * ~np.isnan(arguments[0]).any(0)
        count[0] += not count.any()  # Even a result that is all NaN needs its shapes.
        if first is None and count.all():
            return batch(self.members, arguments)
        member_of, starts, wanted = np.arange(len(count)).repeat(count), np.cumsum(count) - count, np.flatnonzero(count)
        lanes = ((self.members if first is None else first) - starts)[member_of] + np.arange(len(member_of))

        def added(by_lane: np.ndarray) -> np.ndarray:
            sums = np.full((*by_lane.shape[:-1], len(count)), np.nan)
            sums[..., wanted] = np.add.reduceat(by_lane, starts[wanted], -1)
            return sums

        return jax.tree.map(added, batch(lanes, take(arguments, member_of)))
