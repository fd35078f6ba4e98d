"""Make JAX forget its traces of a user's function, and keep whatever it has compiled.

JAX caches a trace by the identity of the function, so it would miss a change to a global that the function reads.
"""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxmle.tracing.program import JAX_FOLDER, PACKAGE_FOLDER

MOST_OBJECTS = 2000
_JITTED = type(jax.jit(lambda: None))
_LIBRARIES = JAX_FOLDER, os.path.dirname(np.__file__) + os.sep, PACKAGE_FOLDER
_lock = threading.Lock()


def is_users(filename: str | None) -> bool:
    """Whether code from this file is the user's, rather than JAX's, NumPy's or jaxmle's."""
    return not (filename or "").startswith(_LIBRARIES)


def forget_traces(function: Callable[..., Any]) -> None:
    """Clear the traces that `jax.jit` has cached for a function."""
    with suppress(TypeError):  # What JAX cannot hash, it has not cached.
        # Traces are shared by all the jits of a function, and compiled code only by those with like options.
        jax.jit(function, out_shardings=None).clear_cache()  # type: ignore[attr-defined]


def forget_as_if_freed(value: Any) -> None:
    """Drop an object from the caches that JAX gives no way to clear, as if it had been freed.

    Those caches hold a weak reference to it, whose callback removes the entry.
    """
    with _lock:
        for reference in weakref.getweakrefs(value):
            if type(reference) is weakref.ref and type(reference.__callback__).__module__ == "nanobind":
                reference.__callback__(reference)


def functions_used_by(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The user's functions that this one refers to, as far as a short search finds them."""
    queue, seen = [function], {id(function)}
    for value in queue:
        if isinstance(value, partial | MethodType) or (isinstance(value, FunctionType) and _wraps_users(value)):
            yield value
        for other in _referents(value):
            if len(queue) < MOST_OBJECTS and gc.is_tracked(other) and id(other) not in seen:
                seen.add(id(other))
                queue.append(other)


def _wraps_users(function: FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return is_users(function.__code__.co_filename) or (isinstance(inner, FunctionType) and _wraps_users(inner))


def _referents(value: Any) -> list[Any]:
    """List the objects that `value` refers to. For a user's function, these include the globals that it names."""
    if isinstance(value, type | ModuleType):
        return []
    if not isinstance(value, FunctionType):
        return [getattr(value, "__wrapped__", None)] if isinstance(value, _JITTED) else _parts(value)
    held = [value.__closure__, value.__defaults__, value.__dict__]
    if not is_users(value.__code__.co_filename):
        return held
    names = set(_names(value.__code__))
    named = [value.__globals__.get(name) for name in names]
    return (
        held + named + [vars(module).get(name) for module in named if isinstance(module, ModuleType) for name in names]
    )


def _parts(value: Any) -> list[Any]:
    """List what an object holds, and its methods if it can be called."""
    methods = vars(type(value)).values() if callable(value) else ()
    return [
        *gc.get_referents(value)[:MOST_OBJECTS],
        *(method for method in methods if isinstance(method, FunctionType)),
    ]


def _names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in some code, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
