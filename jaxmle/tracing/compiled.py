"""Run a JAX function the cheapest way: traced once for each shape, and compiled only when that pays."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import is_traced
from jaxmle.policy import policy
from jaxmle.tracing.backend import host_devices, on_cpu, program_size
from jaxmle.tracing.kernel import Allowance, Kernel
from jaxmle.tracing.xla import MOST_PROGRAMS, MOST_SHAPES

# How many evaluations a maximization usually takes.
USUAL_EVALUATIONS = 8


@lru_cache(MOST_PROGRAMS)
def compiled(function: Callable[..., Any], *static: Hashable) -> "Compiled":
    """Bind the first arguments of `function`, which key the cache. The others are pytrees of arrays."""
    return Compiled(partial(function, *static), function.__name__)


class Compiled:
    """A function of pytrees of arrays, with a `Kernel` for each set of shapes and types that it has met."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self._lock = function, threading.RLock()

        @lru_cache(MOST_SHAPES)
        def for_types(structure: Any, types: tuple[Any, ...], is_double: bool) -> Kernel:
            return Kernel(function, name, structure.unflatten(jax.ShapeDtypeStruct(*kind) for kind in types))

        self._for_types = for_types

    def __call__(self, *arguments: Any) -> Any:
        """Evaluate the function once. Outside a trace, the results are NumPy arrays that must not be written to."""
        return self.function(*arguments) if is_traced(arguments) else Evaluator(self, (), 1)(*arguments)

    def given(self, *last: Any, calls: int = USUAL_EVALUATIONS) -> "Evaluator":
        """Fix the last arguments. The result is to be called about `calls` times, with arrays of the same shapes."""
        return Evaluator(self, last, calls)

    def kernel(self, *arguments: Any) -> Kernel:
        """Return the kernel for arguments of the same types as these, which may be `ShapeDtypeStruct`s."""
        leaves, structure = jax.tree.flatten(arguments)
        leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
        with self._lock:
            return self._for_types(structure, tuple((x.shape, x.dtype) for x in leaves), jax.enable_x64.value)


class Evaluator:
    """A `Compiled` function with its last arguments fixed. In NumPy, what depends on them alone is computed once."""

    def __init__(self, function: Compiled, last: Sequence[Any], calls: int) -> None:
        self._function, self._last, self._calls = function, last, calls
        self._kernel: Kernel | None = None
        self._prepared: list[np.ndarray] | None = None
        self._on_device: list[jax.Array] | None = None
        self._accelerator: Any = None

    def __call__(self, *first: Any) -> Any:
        moving = jax.tree.leaves(first)
        if self._kernel is None:
            self._kernel = self._function.kernel(*first, *self._last)
            self._allowance = Allowance(self._kernel)
            if self._allowance.is_left:
                self._allowance.covers(self._kernel.split(range(len(moving)))[1], calls=self._calls)
        kernel, results = self._kernel, None
        if self._allowance.is_left:
            plan = kernel.split(range(len(moving)))[1]
            results = self._allowance.run(plan, 1, partial(self._in_numpy, kernel, moving))
        return kernel.structure.unflatten(self._in_xla(kernel, moving) if results is None else results)

    def _in_numpy(self, kernel: Kernel, moving: list[Any]) -> list[np.ndarray]:
        prepare, evaluate = kernel.split(range(len(moving)))
        if self._prepared is None:
            self._prepared = prepare(*kernel.on_host(jax.tree.leaves(self._last), len(moving)))
        return [result[..., 0] for result in evaluate(*kernel.on_host(moving), *self._prepared)]

    def _in_xla(self, kernel: Kernel, moving: list[Any]) -> list[np.ndarray]:
        if self._on_device is None:
            last = _as_typed(jax.tree.leaves(self._last), kernel.inputs[len(moving) :])
            self._accelerator = _accelerator_for(kernel, len(moving))
            device = self._accelerator or (None if on_cpu() else host_devices()[0])
            self._on_device, self._prepared = jax.device_put(last, device), None
        moving = _as_typed(moving, kernel.inputs)
        moving = jax.device_put(moving, self._accelerator) if self._accelerator else moving
        return list(map(np.asarray, kernel.executable(*moving, *self._on_device)))


def _accelerator_for(kernel: Kernel, moving: int) -> Any:
    """The accelerator for a kernel whose first `moving` inputs change with each call, or None to run on the host."""
    if not policy().is_accelerated():
        return None
    travelling = sum(kind.size for kind in [*kernel.inputs[:moving], *kernel.outputs])
    return policy().devices()[0] if policy().sends_program(*program_size(kernel.closed.jaxpr)[1:], travelling) else None


def _as_typed(values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """Convert values to arrays of the traced types. A Python number has a weak type, and would compile anew."""
    pairs = zip(values, types, strict=False)
    return [x if isinstance(x, jax.Array) else np.asarray(x, kind.dtype) for x, kind in pairs]
