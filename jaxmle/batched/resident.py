"""A batch whose rows are sent to an accelerator once, and evaluated there by the arithmetic that NumPy runs too."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take, to_host
from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.tracing.xla import jitted

# Every core prepares blocks, but the device has room for the temporaries of two.
_running = threading.Semaphore(2)


class ResidentBatch:
    """The data of `count` members, each of which has so many `numbers` in the widest array of its evaluation.

    The arrays in `mapped` have a first axis of members, or of length 1 where all are alike. `build(mapped, shared)`
    makes the batch that an evaluation takes.
    """

    def __init__(self, build: Callable[..., Any], mapped: Any, shared: Any, count: int, numbers: int) -> None:
        self._build, self._device = build, policy().devices()[0]
        self._sent: dict[int, tuple[np.ndarray, jax.Array]] = {}
        self._mapped, self._shared = jax.device_put(mapped, self._device), shared
        self._lanes = min(policy().call_lanes(numbers), 2 ** (count - 1).bit_length())

    def __call__(self, evaluate: Callable[..., Any], members: np.ndarray, *arguments: Any) -> Any:
        """`evaluate(batch, *arguments)` for the `members`. The arguments and the results have them on a last axis.

        Arrays that are bound to `evaluate` are sent once, too. All else that is bound becomes part of the program.
        """
        bound = partial(evaluate)
        leaves, structure = jax.tree.flatten((self._shared, bound.args, bound.keywords))
        constants = tuple(None if isinstance(leaf, np.ndarray) else leaf for leaf in leaves)
        arrays = [self._once(leaf) for leaf in leaves if isinstance(leaf, np.ndarray)]
        program, results = jitted(_evaluate, self._build, bound.func, structure, constants, is_hot=True), []
        for first in range(0, len(members), self._lanes):
            checkpoint()
            places = np.minimum(np.arange(first, first + self._lanes), len(members) - 1)
            with _running:  # Members are picked by a program of its own, so that blocks of any size share the other.
                picked = jitted(_pick, is_hot=True)(self._mapped, members[places])
                result = to_host(program(picked, arrays, take(arguments, places)))
            results.append(take(result, slice(len(members) - first)))
        return jax.tree.map(lambda *parts: np.concatenate(parts, -1), *results)

    def _once(self, array: np.ndarray) -> jax.Array:
        if id(array) not in self._sent:
            self._sent[id(array)] = array, jax.device_put(array, self._device)
        return self._sent[id(array)][1]


def _pick(mapped: Any, members: Array) -> Any:
    return jax.tree.map(lambda array: array if len(array) == 1 else array[members], mapped)


def _evaluate(
    build: Callable[..., Any],
    function: Callable[..., Any],
    structure: Any,
    constants: tuple[Any, ...],
    picked: Any,
    arrays: list[Array],
    arguments: tuple[Any, ...],
) -> Any:
    rest = iter(arrays)
    shared, bound, keywords = structure.unflatten(next(rest) if leaf is None else leaf for leaf in constants)
    return function(*bound, build(picked, shared), *arguments, **keywords)
