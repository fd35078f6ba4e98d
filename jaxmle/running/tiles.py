"""Lay out groups of any sizes as runs of tiles, so that one program serves them all.

A tile has as many rows as the terms were traced at. A group's last tile is filled up with rows of weight zero.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.model import Arguments, Extras, TracedModel, Whole
from jaxmle.objective.terms import SumPart
from jaxmle.solver.newton import Point


class Tiles(NamedTuple):
    """Arguments whose weights, and inputs with rows, have a first axis that runs over tiles.

    A dataset has `n_tiles` of them, from its `first` on.
    """

    arguments: Arguments
    first: Array
    n_tiles: Array


def cut(model: TracedModel, arguments: Arguments, mapped: Arguments, size: int) -> tuple[Tiles, Tiles]:
    """Cut padded groups into tiles of `size` rows, and leave out their rows of weight zero.

    The second result is shaped like the first, and says which arrays have a row per dataset.
    """
    weights, has_rows = np.asarray(arguments.weights), _has_rows(model)
    rows, lengths = np.flatnonzero(weights), np.count_nonzero(weights, axis=1)
    starts, count = np.cumsum(lengths) - lengths, -(-lengths // size)
    first, dataset_of = np.cumsum(count) - count, np.arange(len(count)).repeat(count)
    within = (np.arange(len(dataset_of)) - first[dataset_of])[:, None] * size + np.arange(size)
    source = rows[starts[dataset_of, None] + np.minimum(within, lengths[dataset_of, None] - 1)]
    # The number of tiles is part of a compiled loop, so it is rounded up.
    spare = (0, -len(dataset_of) % 2 ** max(0, len(dataset_of).bit_length() - 2)), (0, 0)
    source, is_real = np.pad(source, spare, "edge"), np.pad(within < lengths[dataset_of, None], spare)

    pairs = zip(arguments.inputs, has_rows, strict=True)
    inputs = [x.reshape(-1, *x.shape[2:])[source] if flag else x for x, flag in pairs]
    flags = [flag and not is_by_row for flag, is_by_row in zip(mapped.inputs, has_rows, strict=True)]
    tiled = arguments._replace(inputs=inputs, weights=np.where(is_real, weights.ravel()[source], 0))
    tiled_flags = Arguments._make([flags, False, mapped.penalty_inputs, mapped.structure])
    return Tiles(tiled, first, count), Tiles._make([tiled_flags, True, True])


def by_tile(model: TracedModel, tiles: Tiles, mapped: Tiles) -> tuple[Any, Any]:
    """The inputs and weights for evaluating each tile as if it were a dataset, and which of them are mapped."""
    total, has_rows = tiles.n_tiles.sum(), _has_rows(model)
    inputs, flags = [], []
    for x, is_by_row, is_mapped in zip(tiles.arguments.inputs, has_rows, mapped.arguments.inputs, strict=True):
        if is_by_row:
            x = x[:total]
        elif is_mapped:
            x = x.repeat(tiles.n_tiles, 0)
        inputs.append(x)
        flags.append(is_by_row or is_mapped)
    return (inputs, np.asarray(tiles.arguments.weights)[:total]), (flags, True)


@immutable()
class Tiled:
    """A model that takes one dataset's `Tiles` as its arguments, under a trace."""

    model: TracedModel

    def __call__(self, z: Array, extras: Extras, tiles: Tiles) -> Point:
        return self.model.evaluate(_Loop(self.model, tiles), z, extras)

    def slope(self, z: Array, extras: Extras, tiles: Tiles) -> tuple[Array, Array]:
        model = self.model
        return self(z, extras, tiles)[:2] if model.inner else model.total(_Loop(model, tiles), SumPart.slope, z)


class _Loop(NamedTuple):
    """The `Sums` of one dataset, by a compiled loop over its tiles."""

    model: TracedModel
    tiles: Tiles

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        (inputs, weights, *_), first, count = self.tiles
        assert weights is not None

        @jax.jit
        def of_tile(k: Array) -> Any:
            def pick(array: Array) -> Array:
                return jax.lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)

            of_rows = [pick(x) if flag else x for x, flag in zip(inputs, _has_rows(self.model), strict=True)]
            return function(SumPart(self.model.terms, of_rows, pick(weights)), *arguments)

        zeros = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), of_tile.eval_shape(first))
        return jax.lax.fori_loop(
            first, first + count, lambda k, total: jax.tree.map(operator.add, total, of_tile(k)), zeros
        )

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return Whole(self.model, self.tiles.arguments).penalty(function, *arguments)


def _has_rows(model: TracedModel) -> list[bool]:
    """For each input of the terms, whether it has an axis of rows."""
    program = model.terms.program
    return [slot.row_axis is not None for slot in program.slots[len(model.terms.spans) : program.arity]]
