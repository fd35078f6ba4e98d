"""Precision, and the bounded cache of compiled programs."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np

MOST_PROGRAMS = 64


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 on this thread. Trial points may give NaN, so JAX must not stop at one."""
    with jax.enable_x64(), jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        yield


@lru_cache(MOST_PROGRAMS)
def compiled(function: Callable[..., Any], *static: Hashable, is_hot: bool = False) -> Callable[..., Any]:
    """`function` under `jit` with its first arguments bound. Dropping it from the cache frees its executables.

    A program that `is_hot` uses the CPU's widest vectors, and cannot be called under another `jit`.
    """

    def bound(*arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*static, *arguments)

    bound.__name__ = function.__name__.lstrip("_")
    program = jax.jit(bound, compiler_options={"xla_cpu_prefer_vector_width": 512} if is_hot else None)
    first_call, is_ready = threading.Lock(), threading.Event()

    def call(*arguments: Any) -> Any:
        if is_ready.is_set():
            return program(*arguments)
        with first_call:  # Or every worker thread would compile its own copy.
            result = program(*arguments)
        is_ready.set()
        return result

    return call
