"""A call that takes the caller's `vmap`s as one batch, and is traced only once its platform is known.

JAX would otherwise push each `vmap` through every loop and branch inside the call, which is slow to trace and turns a
branch that is rarely taken into one that always is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.settings import traced_settings
from jaxmle.tracing.xla import with_safe_lapack

# Turns `function(member, data)` into `function(members)`, for the whole batch with its axis last.
OverBatch = Callable[[Callable[[Any, Any], Any]], Callable[[Any], Any]]
# `function(members, over_batch, may_call_host)`, whose members and results have the batch on their last axis.
BatchFunction = Callable[[Any, OverBatch, bool], Any]

_call = Primitive("whole_batch")
_call.multiple_results = True


def call_on_whole_batch(function: BatchFunction, member: Any, data: Any, like: Tree) -> Tree:
    """The result for one `member`, shaped `like`. Under `vmap`, `function` is given all the members at once.

    Each member is copied into the batch, so it should be small. The `data` are not: arrays that a `vmap` does not map
    stay shared. It must be called under `jit`, and has no derivative.
    """
    leaves, structure = jax.tree.flatten((member, data))
    results, result_structure = jax.tree.flatten(like)
    types = tuple(jax.core.ShapedArray(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in results)
    call = _BatchedCall(function, structure, types, jax.enable_x64.value)
    return result_structure.unflatten(_call.bind(*map(jnp.asarray, leaves), call=call))


@immutable()
class _BatchedCall:
    """The function, and the `vmap`s around it from the outermost in. An operand's mapped axes are its first."""

    function: BatchFunction
    structure: Any  # of the member and the data
    types: tuple[Any, ...]  # of one member's results
    is_double: bool
    sizes: tuple[int, ...] = ()
    mapped: tuple[tuple[bool, ...], ...] = ()  # for each `vmap`, which operands it maps

    def __call__(self, may_call_host: bool, *operands: Array) -> list[Array]:
        member, data = self.structure.unflatten(operands)
        axes = [self.structure.unflatten(0 if flag else None for flag in flags) for flags in self.mapped]

        def over_batch(function: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
            for (_, data_axes), size in reversed(list(zip(axes, self.sizes, strict=True))):
                function = jax.vmap(function, (0, data_axes), axis_size=size)
            return lambda members: self._as_last_axis(function(self._as_first_axes(members), data))

        copy: Callable[[Any], Any] = lambda member: member
        for (member_axes, _), size in reversed(list(zip(axes, self.sizes, strict=True))):
            copy = jax.vmap(copy, (member_axes,), axis_size=size)
        results = self.function(self._as_last_axis(copy(member)), over_batch, may_call_host)
        leaves = jax.tree.leaves(self._as_first_axes(results))
        return [leaf.astype(kind.dtype) for leaf, kind in zip(leaves, self.types, strict=True)]

    def _as_last_axis(self, tree: Tree) -> Tree:
        count, depth = math.prod(self.sizes), len(self.sizes)
        return jax.tree.map(lambda x: jnp.moveaxis(jnp.reshape(x, (count, *x.shape[depth:])), 0, -1), tree)

    def _as_first_axes(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0).reshape((*self.sizes, *x.shape[:-1])), tree)


def _add_vmap(operands: Sequence[Array], axes: Sequence[int | None], call: _BatchedCall) -> tuple[Any, list[int]]:
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    flags = tuple(axis is not None for axis in axes)
    call = replace(call, sizes=(len(operands[flags.index(True)]), *call.sizes), mapped=(flags, *call.mapped))
    return _call.bind(*operands, call=call), [0] * len(call.types)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: _BatchedCall) -> Any:
    """Trace the function. It may call the host on a CPU, unless the program is exported or split among devices."""
    module = context.module_context
    is_local = not module.lowering_parameters.for_export and getattr(module.axis_context, "num_devices", 1) == 1
    may_call_host = is_local and tuple(module.platforms) == ("cpu",)

    def trace(*operands: Array) -> list[Array]:
        with jax.enable_x64(call.is_double), traced_settings():
            return with_safe_lapack(partial(call, may_call_host), "whole_batch")(*operands)

    return mlir.lower_fun(trace, multiple_results=True)(context, *operands)


_call.def_abstract_eval(lambda *_, call: [kind.update(shape=(*call.sizes, *kind.shape)) for kind in call.types])
batching.primitive_batchers[_call] = _add_vmap
mlir.register_lowering(_call, _lower, cacheable=False)
