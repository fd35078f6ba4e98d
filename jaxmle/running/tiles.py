"""Groups of any sizes as runs of tiles, each of as many rows as the terms were traced at. One program serves all."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.objective.model import Arguments, Extras, Model, Whole
from jaxmle.objective.terms import Part
from jaxmle.solver.newton import Point


class Tiles(NamedTuple):
    """The weights and the inputs with rows have a row per tile. A dataset has `count` tiles from its `first` on."""

    arguments: Arguments
    first: Array
    count: Array


def cut(model: Model, arguments: Arguments, mapped: Arguments, size: int) -> tuple[Tiles, Tiles]:
    """The tiles of padded groups, without their rows of weight zero; and which arrays have a row per dataset."""
    weights, has_rows = np.asarray(arguments.weights), _has_rows(model)
    rows, lengths = np.flatnonzero(weights), np.count_nonzero(weights, axis=1)
    starts, count = np.cumsum(lengths) - lengths, -(-lengths // size)
    first, owner = np.cumsum(count) - count, np.arange(len(count)).repeat(count)
    within = (np.arange(len(owner)) - first[owner])[:, None] * size + np.arange(size)
    source = rows[starts[owner, None] + np.minimum(within, lengths[owner, None] - 1)]
    # The number of tiles is part of a compiled loop, so it is rounded up.
    spare = (0, -len(owner) % 2 ** max(0, len(owner).bit_length() - 2)), (0, 0)
    source, is_real = np.pad(source, spare, "edge"), np.pad(within < lengths[owner, None], spare)

    pairs = zip(arguments.inputs, has_rows, strict=True)
    inputs = [x.reshape(-1, *x.shape[2:])[source] if flag else x for x, flag in pairs]
    flags = [flag and not own for flag, own in zip(mapped.inputs, has_rows, strict=True)]
    tiled = arguments._replace(inputs=inputs, weights=np.where(is_real, weights.ravel()[source], 0))
    return Tiles(tiled, first, count), Tiles(mapped._replace(inputs=flags, weights=False), True, True)


def by_tile(model: Model, tiles: Tiles, mapped: Tiles) -> tuple[Any, Any]:
    """The inputs and weights with a row per tile in all that differ, and which those are."""
    total, has_rows = tiles.count.sum(), _has_rows(model)
    triples = list(zip(tiles.arguments.inputs, has_rows, mapped.arguments.inputs, strict=True))
    inputs = [x[:total] if own else x.repeat(tiles.count, 0) if flag else x for x, own, flag in triples]
    return (inputs, np.asarray(tiles.arguments.weights)[:total]), ([own or flag for _, own, flag in triples], True)


@dataclass(frozen=True)
class Tiled:
    """A model that takes one dataset's `Tiles` as its arguments, under a trace."""

    model: Model

    def __call__(self, z: Array, extras: Extras, tiles: Tiles) -> Point:
        return self.model.evaluate(_Loop(self.model, tiles), z, extras)

    def slope(self, z: Array, extras: Extras, tiles: Tiles) -> tuple[Array, Array]:
        model = self.model
        return self(z, extras, tiles)[:2] if model.inner else model.total(_Loop(model, tiles), Part.slope, z)


class _Loop(NamedTuple):
    model: Model
    tiles: Tiles

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        (inputs, weights, *_), first, count = self.tiles

        @jax.jit
        def of_tile(k: Array) -> Any:
            def pick(array: Array) -> Array:
                return jax.lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)

            own = [pick(x) if flag else x for x, flag in zip(inputs, _has_rows(self.model), strict=True)]
            return function(Part(self.model.terms, own, pick(weights)), *arguments)

        zeros = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), of_tile.eval_shape(first))
        return jax.lax.fori_loop(
            first, first + count, lambda k, total: jax.tree.map(operator.add, total, of_tile(k)), zeros
        )

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return Whole(self.model, self.tiles.arguments).penalty(function, *arguments)


def _has_rows(model: Model) -> list[bool]:
    program = model.terms.program
    return [slot.row_axis is not None for slot in program.slots[len(model.terms.spans) : program.arity]]
