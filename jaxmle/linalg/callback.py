"""Call NumPy from inside a traced program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: Any) -> Array:
    """The float64 array `function(*arguments)`. `function` keys the cache of programs, so it must be hashable.

    Numbers cross as pairs of integers: the thread that runs a callback may have float64 turned off.
    """
    leaves, structure = jax.tree.flatten(arguments)
    is_float = tuple(jnp.issubdtype(jnp.result_type(leaf), np.floating) for leaf in leaves)
    words = [
        jax.lax.bitcast_convert_type(jnp.asarray(leaf, np.float64), np.uint32) if flag else leaf
        for leaf, flag in zip(leaves, is_float, strict=True)
    ]
    result = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    found = jax.pure_callback(_InWords(function, structure, is_float), result, *words, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(found, np.float64)


@dataclass(frozen=True)
class _InWords:
    function: Callable[..., np.ndarray]
    structure: Any
    is_float: tuple[bool, ...]

    def __call__(self, *words: Array) -> np.ndarray:
        pairs = zip(map(np.asarray, words), self.is_float, strict=True)
        leaves = [leaf.view(np.float64)[..., 0] if flag else leaf for leaf, flag in pairs]
        with np.errstate(all="ignore"):
            return np.array(self.function(*self.structure.unflatten(leaves)), order="C")[..., None].view(np.uint32)
