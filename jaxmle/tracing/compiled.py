"""Precision, and the bounded cache of compiled programs."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.tracing.backend import cpu_options, on_cpu
from jaxmle.tracing.lapack import with_safe_batches

MOST_PROGRAMS, MOST_SHAPES = 64, 16


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 on this thread. Trial points may give NaN, so JAX must not stop at one."""
    with jax.enable_x64(), jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        yield


@lru_cache(MOST_PROGRAMS)
def compiled(
    function: Callable[..., Any], *static: Hashable, is_hot: bool = False, is_nested: bool = False
) -> Callable[..., Any]:
    """`function` under `jit` with its first arguments bound. Dropping it from the cache frees its executables.

    A program `is_hot` if it loops over much data, and `is_nested` if it may be called under another `jit`.
    """
    lock = threading.Lock()

    @lru_cache(MOST_SHAPES)
    def for_shapes(*_: Hashable) -> _Program:
        return _Program(partial(function, *static), function.__name__.lstrip("_"), is_hot, is_nested)

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        with lock:
            program = for_shapes(structure, *map(np.shape, leaves))
        return program(*arguments)

    return call


class _Program:
    """A function of arrays of one shape, whose first call chooses how hard the compiler works."""

    def __init__(self, function: Callable[..., Any], name: str, is_hot: bool, is_nested: bool) -> None:
        self._function, self._name, self._is_hot, self._is_nested = function, name, is_hot, is_nested
        self._first_call = threading.Lock()
        self._jitted: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._jitted is None:
            with self._first_call:  # Or every worker thread would compile its own copy.
                if self._jitted is None:
                    jitted = self._jit(arguments)
                    result, self._jitted = jitted(*arguments), jitted
                    return result
        return self._jitted(*arguments)

    def _jit(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        function = self._function

        def bound(*arguments: Any) -> Any:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return function(*arguments)

        trace = jax.make_jaxpr(bound, return_shape=True)  # JAX remembers it, so the second use is free.

        def run(*arguments: Any) -> Any:
            closed, results = trace(*arguments)
            values = jax.core.eval_jaxpr(with_safe_batches(closed.jaxpr), closed.consts, *jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(results), values)

        run.__name__ = self._name
        if self._is_nested or not on_cpu():
            return jax.jit(run)
        return jax.jit(run, compiler_options=cpu_options(trace(*arguments)[0].jaxpr, self._is_hot))
