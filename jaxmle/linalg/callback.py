"""Call NumPy from inside a traced program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable

_hosted = Primitive("on_host")


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: object) -> Array:
    """The float64 array `function(*arguments)`. `function` keys the cache of programs, so it must be hashable."""
    leaves, structure = jax.tree.flatten(arguments)
    return _hosted.bind(*map(jnp.asarray, leaves), function=function, shape=shape, structure=structure)


def _call_back(
    *leaves: Array, function: Callable[..., np.ndarray], shape: tuple[int, ...], structure: jax.tree_util.PyTreeDef
) -> Array:
    """Make the call. Floats cross as pairs of integers, since the thread of a callback may have float64 turned off."""
    is_float = tuple(jnp.issubdtype(jnp.result_type(leaf), np.floating) for leaf in leaves)
    words = [
        jax.lax.bitcast_convert_type(jnp.asarray(leaf, np.float64), np.uint32) if flag else leaf
        for leaf, flag in zip(leaves, is_float, strict=True)
    ]
    result = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    answer = jax.pure_callback(_InWords(function, structure, is_float), result, *words)
    return jax.lax.bitcast_convert_type(answer, np.float64)


def _one_by_one(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    """The rule for `vmap`: call the host once for each member of the batch."""
    batched = {k: jnp.moveaxis(leaves[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}

    def call(member: dict[int, Array]) -> Array:
        return _hosted.bind(*(member.get(k, leaf) for k, leaf in enumerate(leaves)), **params)

    return jax.lax.map(call, batched), 0


_hosted.def_impl(_call_back)
_hosted.def_abstract_eval(lambda *_, shape, **__: jax.core.ShapedArray(shape, np.float64))
batching.primitive_batchers[_hosted] = _one_by_one
mlir.register_lowering(_hosted, mlir.lower_fun(_call_back, multiple_results=False), cacheable=False)


@immutable()
class _InWords:
    """`function`, taking and giving each float64 as two 32-bit words."""

    function: Callable[..., np.ndarray]
    structure: jax.tree_util.PyTreeDef
    is_float: tuple[bool, ...]

    def __call__(self, *words: Array) -> np.ndarray:
        pairs = zip(map(np.asarray, words), self.is_float, strict=True)
        leaves = [leaf.view(np.float64)[..., 0] if flag else leaf for leaf, flag in pairs]
        with np.errstate(all="ignore"):
            return np.array(self.function(*self.structure.unflatten(leaves)), order="C")[..., None].view(np.uint32)
