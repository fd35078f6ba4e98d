"""The sums of a block of datasets, for Newton's method on the host."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take
from jaxmle.objective.model import Arguments, Model
from jaxmle.objective.terms import Terms
from jaxmle.running.whole import on_part
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled


@dataclass(frozen=True)
class BlockSums:
    """Arguments and results have a last axis that runs over `members`. A point that is NaN gives NaN, for free.

    Each dataset is a number of `tiles`: stretches of as many rows as the terms were traced at. So groups of all
    sizes share one program.
    """

    model: Model
    arguments: Arguments  # the mapped inputs and weights have a row per tile
    mapped: Arguments
    tiles: int
    device: Any
    members: Any = None
    _batches: dict[Hashable, Batch] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, arguments: Arguments, mapped: Arguments, tiles: int, device: Any) -> "BlockSums":
        def by_tile(array: np.ndarray, has_rows: bool) -> np.ndarray:
            return array.reshape(len(array) * tiles, -1, *array.shape[2:]) if has_rows else array.repeat(tiles, 0)

        if tiles > 1:
            slots = model.terms.program.slots[len(model.terms.spans) :]
            triples = zip(arguments.inputs, mapped.inputs, slots, strict=False)
            inputs = [by_tile(x, slot.row_axis is not None) if flag else x for x, flag, slot in triples]
            arguments = arguments._replace(inputs=inputs, weights=by_tile(arguments.weights, True))
        return cls(model, arguments, mapped, tiles, device)

    def among(self, members: np.ndarray) -> "BlockSums":
        return replace(self, members=members)

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return self._sum(self.model.terms, self.arguments[:2], self.mapped[:2], self.tiles, function, arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        data, mapped = ((each.penalty_inputs, None) for each in (self.arguments, self.mapped))
        return self._sum(self.model.penalty, data, mapped, 1, function, arguments)

    def _sum(
        self, terms: Terms | None, data: Any, mapped: Any, tiles: int, function: Callable[..., Any], arguments: Any
    ) -> Any:
        if (key := (id(data[0]), function, *(x.shape[:-1] for x in arguments))) not in self._batches:
            self._batches[key] = Batch(compiled(on_part, terms, function), data, mapped, self.device)
        wanted = np.flatnonzero(~np.isnan(arguments[0]).any(0))
        if tiles == 1 and len(wanted) == len(self.members):
            return self._batches[key](self.members, arguments)

        def added(by_tile: np.ndarray) -> np.ndarray:
            sums = np.full((*by_tile.shape[:-1], len(self.members)), np.nan)
            sums[..., wanted] = np.einsum("...k->...", by_tile.reshape(*by_tile.shape[:-1], len(wanted), tiles))
            return sums

        lanes = (self.members[wanted, None] * tiles + np.arange(tiles)).ravel()
        return jax.tree.map(added, self._batches[key](lanes, take(arguments, wanted.repeat(tiles))))
