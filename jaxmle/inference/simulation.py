"""Datasets that a user's function draws, for a parametric bootstrap. They are made a block at a time, and not kept."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.promotion import callers_promotion
from jaxmle.problem import trees
from jaxmle.problem.messages import listing
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.snapshot import take_snapshot

# The most numbers that are drawn at once.
BLOCK_NUMBERS = 2**21
_LIKE = "simulate(key, params, data) must return data like those that it is given, as `data | {'y': new}` does."


@immutable()
class SimulatedArray:
    """Stands in for one array of all the datasets, with a row for each. Rows are drawn when they are read."""

    block: Callable[[int], Mapping[str, np.ndarray]]  # from a block's number to its arrays, by name
    name: str
    block_size: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, which: Any) -> np.ndarray:
        blocks, rows = np.divmod(np.arange(self.shape[0])[which], self.block_size)
        drawn = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for number in np.unique(blocks).tolist():
            values = self.block(number)[self.name][rows[blocks == number]]
            drawn[blocks == number] = values
            if self.dtype.kind != "f" and (drawn[blocks == number] != values).any():
                raise ValueError(f"simulate gave {self.name} values that are not of its type, {self.dtype}.")
        return drawn


def simulated_arrays(
    simulate: Callable[[Array, Any, Any], Any],
    params: Any,
    data: Any,
    count: int,
    entropy: int,
    are_floats: bool = False,
) -> dict[str, SimulatedArray]:
    """The arrays of `data` that `simulate` replaces, by their names, for `count` datasets.

    Dataset k depends on nothing but the `entropy` and k. The arrays that come back as they were stay shared.
    The others keep their types, unless they `are_floats`.
    """
    if not callable(simulate):
        raise TypeError(f"simulate must be a function of (key, params, data), not {simulate!r}.")
    names, leaves, structure = trees.flatten(data, "data", lambda _: False)
    _, values, of_params = trees.flatten_params(params, lambda _: False)
    # A whole number or a text among the data reaches the function as it is, as it reaches a log-likelihood.
    kinds = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, np.ndarray | jax.Array)}
    replaced: list[str] = []

    def changed(number: Array, entropy: Array, *arrays: Array) -> list[Array]:
        key = jax.random.fold_in(jax.random.key(entropy), number)
        given = dict(zip(names, leaves, strict=True)) | dict(zip(kinds, arrays[len(values) :], strict=True))
        with callers_promotion():
            new = simulate(key, of_params.unflatten(arrays[: len(values)]), structure.unflatten(given.values()))
        drawn = dict[str, Array]()
        for name, array in zip(*trees.flatten(new, "data", lambda _: False)[:2], strict=True):
            if name in given and array is given[name]:
                continue
            if name not in kinds:
                raise ValueError(f"{_LIKE} It returned {name}, and the model reads only {listing(list(kinds))}.")
            if jnp.shape(array) != given[name].shape:
                raise ValueError(f"{_LIKE} Its {name} has shape {jnp.shape(array)}, not {given[name].shape}.")
            drawn[name] = array
        if not drawn:
            raise ValueError("simulate returned the data unchanged.")
        replaced[:] = drawn
        return list(drawn.values())

    shared = [np.int64(entropy), *values, *kinds.values()]
    program, used, captured = take_snapshot(changed, [np.int64(0), *shared], 0, "simulate")
    size = int(np.clip(BLOCK_NUMBERS // sum(map(np.size, shared[1:])), 1, count))
    draw = compiled(_draw, program, used)

    @lru_cache(4)
    def block(number: int) -> dict[str, np.ndarray]:
        with double_precision():
            return dict(zip(replaced, draw(number * size + np.arange(size), shared, captured), strict=True))

    return {
        name: SimulatedArray(
            block, name, size, (count, *kinds[name].shape), np.dtype(float if are_floats else kinds[name].dtype)
        )
        for name in replaced
    }


def _draw(program: Program, used: tuple[int, ...], numbers: Array, shared: list[Array], captured: list[Array]) -> Any:
    """The arrays of the datasets with these `numbers`. The program takes those arguments that are `used`."""
    return jax.vmap(lambda number: program.run([*([number, *shared][k] for k in used), *captured]))(numbers)
