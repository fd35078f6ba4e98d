"""Compile a function with XLA, once for each shape of its arguments."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.promotion import standard_promotion
from jaxmle.progress import result_of
from jaxmle.tracing.backend import cpu_options, host_devices, on_cpu
from jaxmle.tracing.lapack import with_safe_batches
from jaxmle.tracing.settings import for_other_thread

MOST_PROGRAMS, MOST_SHAPES = 64, 16


@lru_cache(MOST_PROGRAMS)
def jitted(function: Callable[..., Any], *static: Hashable, is_hot: bool = False) -> Callable[..., Any]:
    """`function` under `jit` with its first arguments bound. Dropping it from the cache frees its executables."""
    lock = threading.Lock()

    @lru_cache(MOST_SHAPES)
    def for_shapes(*_: Hashable) -> Executable:
        return Executable(partial(function, *static), function.__name__, is_hot)

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        with lock:
            executable = for_shapes(structure, *map(np.shape, leaves))
        return executable(*arguments)

    return call


@lru_cache(MOST_PROGRAMS)
def nested(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """As `jitted`, for a call that may be part of a program that the user traces. It keeps the user's settings."""
    return jax.jit(with_safe_lapack(partial(function, *static), function.__name__))


def with_safe_lapack(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The same function for use under a trace, with its batches of factorizations made safe."""
    return _rewritten(tracer(function), name)


class Executable:
    """A function of arrays of fixed shapes, which is compiled on its first call.

    It runs on the device that its arguments were sent to, or on the host if none was. It `is_hot` if it loops over much
    data, and is then optimized in full.
    """

    def __init__(self, function: Callable[..., Any], name: str, is_hot: bool = False) -> None:
        self._function, self._name, self._is_hot = function, name, is_hot
        self._first_call = threading.Lock()
        self._jitted: dict[bool, Callable[..., Any]] = {}  # for a CPU and for an accelerator, whose programs differ

    def __call__(self, *arguments: Any) -> Any:
        sent = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array) and x.committed)
        device = next((device for x in sent for device in x.devices()), None) or host_devices()[0]
        if (is_cpu := on_cpu(device)) != on_cpu():
            with jax.default_device(device):
                return self._run(is_cpu, arguments)
        return self._run(is_cpu, arguments)

    def _run(self, is_cpu: bool, arguments: tuple[Any, ...]) -> Any:
        if is_cpu in self._jitted:
            return jax.block_until_ready(self._jitted[is_cpu](*arguments))
        # The compiler does not hear Ctrl-C, so another thread waits for it.
        future: Future[Any] = Future()
        threading.Thread(target=for_other_thread(self._compile), args=(future, arguments), daemon=True).start()
        return result_of(future)

    def _compile(self, future: Future[Any], arguments: tuple[Any, ...]) -> None:
        try:
            with self._first_call:  # Or every worker thread would compile its own copy.
                if (function := self._jitted.get(is_cpu := on_cpu())) is None:
                    trace = tracer(self._function)
                    options = cpu_options(trace(*arguments)[0].jaxpr, self._is_hot) if is_cpu else None
                    function = jax.jit(_rewritten(trace, self._name), compiler_options=options)
                results, self._jitted[is_cpu] = function(*arguments), function
            future.set_result(jax.block_until_ready(results))
        except Exception as error:
            future.set_exception(error)


def tracer(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives the jaxpr and the types of the results. JAX remembers them, so a second use is free."""
    return jax.make_jaxpr(standard_promotion()(lambda *arguments: function(*arguments)), return_shape=True)


def _rewritten(trace: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a function that runs what `trace` records, with its batches of factorizations made safe."""

    def run(*arguments: Any) -> Any:
        closed, results = trace(*arguments)
        values = jax.core.eval_jaxpr(with_safe_batches(closed.jaxpr), closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    run.__name__ = name.lstrip("_")
    return run
