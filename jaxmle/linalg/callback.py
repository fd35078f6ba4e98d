"""Call NumPy from inside a traced program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxmle.numerics.arrays import Array

_hosted = Primitive("on_host")


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: Any) -> Array:
    """The float64 array `function(*arguments)`. `function` keys the cache of programs, so it must be hashable."""
    leaves, structure = jax.tree.flatten(arguments)
    return _hosted.bind(*map(jnp.asarray, leaves), function=function, shape=shape, structure=structure)


def _call_back(*leaves: Array, function: Callable[..., np.ndarray], shape: tuple[int, ...], structure: Any) -> Array:
    """Numbers cross as pairs of integers: the thread that runs a callback may have float64 turned off."""
    is_float = tuple(jnp.issubdtype(jnp.result_type(leaf), np.floating) for leaf in leaves)
    words = [
        jax.lax.bitcast_convert_type(jnp.asarray(leaf, np.float64), np.uint32) if flag else leaf
        for leaf, flag in zip(leaves, is_float, strict=True)
    ]
    result = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    found = jax.pure_callback(_InWords(function, structure, is_float), result, *words)
    return jax.lax.bitcast_convert_type(found, np.float64)


def _one_by_one(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    own = {k: jnp.moveaxis(leaves[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}
    return jax.lax.map(lambda own: _hosted.bind(*(own.get(k, x) for k, x in enumerate(leaves)), **params), own), 0


_hosted.def_impl(_call_back)
_hosted.def_abstract_eval(lambda *_, shape, **__: jax.core.ShapedArray(shape, np.float64))
batching.primitive_batchers[_hosted] = _one_by_one
mlir.register_lowering(_hosted, mlir.lower_fun(_call_back, multiple_results=False), cacheable=False)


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
