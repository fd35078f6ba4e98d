"""The settings under which jaxmle computes, on the caller's thread and on its own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmle.progress import counting_steps

Result = TypeVar("Result")

_first_process = cache(os.getpid)


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 on this thread, outside any mesh. Trial points may give NaN, so JAX must not stop at one."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had used jaxmle, and JAX's threads do not survive a fork. Start "
            "processes with multiprocessing.get_context('spawn'), or use fit_many, which runs on all cores."
        )
    with (
        nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
        jax.enable_x64(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
        counting_steps(),
    ):
        yield


def for_other_thread(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` under the settings of this thread, which JAX keeps for each thread apart."""
    context, device = copy_context(), jax.default_device.value

    def settled(*arguments: Any) -> Result:
        with double_precision(), jax.default_device(device):
            return function(*arguments)

    return lambda *arguments: context.copy().run(settled, *arguments)
