"""Compute in float64 inside a caller's trace that has float64 turned off.

JAX reads that setting whenever it batches, differentiates or compiles, long after a function was traced. So the
function becomes one operation, whose every rule turns float64 on. Only its argument and result are float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxmle.numerics.arrays import Array

Function = Callable[[Array], Array]

_operation = Primitive("in_float64")


class InFloat64:
    """Wraps a function of a float64 vector, so that it takes a float32 vector under any JAX transformation."""

    def __init__(self, function: Function) -> None:
        self._function = jax.jit(function)
        self._jacobian: InFloat64 | None = None

    def __call__(self, vector: Array) -> Array:
        return _differentiable(self, jnp.asarray(vector, np.float32))

    def value(self, vector: Array) -> Array:
        """Evaluate the function as a single operation, which has no derivative."""
        return _operation.bind(vector, function=self._function)

    def jacobian(self, is_scalar: bool) -> "InFloat64":
        """The derivative, with the vector's axis last. It is kept, so that it is compiled once."""
        if self._jacobian is None:
            self._jacobian = InFloat64((jax.grad if is_scalar else jax.jacfwd)(self._function))
        return self._jacobian


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(function: InFloat64, vector: Array) -> Array:
    return function.value(vector)


@_differentiable.defjvp
def _directional_derivative(function: InFloat64, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = function(*primals)
    return value, jnp.matmul(function.jacobian(not value.ndim)(*primals), tangents[0], precision="highest")


def _run(vector: Array, *, function: Function) -> Array:
    with jax.enable_x64():
        return function(jnp.asarray(vector, np.float64)).astype(np.float32)


def _result_type(vector: Any, *, function: Function) -> Any:
    with jax.enable_x64():
        shape = jax.eval_shape(function, jax.ShapeDtypeStruct(vector.shape, np.float64)).shape
    return jax.core.ShapedArray(shape, np.float32)


def _batched(vectors: Sequence[Array], axes: Sequence[int], *, function: Function) -> tuple[Array, int]:
    return _operation.bind(jnp.moveaxis(vectors[0], axes[0], 0), function=jax.vmap(function)), 0


def _lowered(context: Any, vector: Any, *, function: Function) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_run, multiple_results=False)(context, vector, function=function)


_operation.def_impl(_run)
_operation.def_abstract_eval(_result_type)
batching.primitive_batchers[_operation] = _batched
mlir.register_lowering(_operation, _lowered, cacheable=False)
