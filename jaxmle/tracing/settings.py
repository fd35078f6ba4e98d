"""The settings of JAX and NumPy under which jaxmle computes, on the caller's thread and on worker threads."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmle.numerics.promotion import standard_promotion
from jaxmle.numerics.workspace import workspace
from jaxmle.progress import counting_steps

Returned = TypeVar("Returned")

_first_process = cache(os.getpid)
_TRANSFER_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.transfer_guard_device_to_device,
)


@contextmanager
def standard_settings() -> Iterator[None]:
    """Set aside, on this thread, the caller's aids to debugging that would stop a correct fit.

    Trial points may give NaN, loops must be traced as loops, and the data have to reach the device.
    """
    with (
        standard_promotion(),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
        ExitStack() as guards,
    ):
        for guard in _TRANSFER_GUARDS:
            if str(guard.value).startswith("disallow"):  # One that only logs is left on.
                guards.enter_context(guard("allow"))
        yield


@contextmanager
def traced_settings() -> Iterator[None]:
    """The settings for a part of the caller's own program. An accelerator would multiply float32 with ten bits."""
    with standard_settings(), jax.default_matmul_precision("highest"):
        yield


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 on this thread, outside any mesh and under `standard_settings`."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had used jaxmle, and JAX's threads do not survive a fork. Start "
            "processes with multiprocessing.get_context('spawn'), or use fit_many, which runs on all cores."
        )
    with (
        nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
        jax.enable_x64(),
        jax.default_matmul_precision(None),
        standard_settings(),
        counting_steps(),
        workspace(),
    ):
        yield


def for_other_thread(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """Wrap `function` to run under this thread's settings, which JAX keeps apart for each thread."""
    context, device = copy_context(), jax.default_device.value

    def settled(*arguments: Any) -> Returned:
        with double_precision(), jax.default_device(device):
            return function(*arguments)

    return lambda *arguments: context.copy().run(settled, *arguments)
