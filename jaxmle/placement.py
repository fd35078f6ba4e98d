"""Keep a small job on the host, and a large one within an accelerator's memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

from jaxmle.policy import policy, using_policy

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# A job that runs out of memory is planned again for this many times less, up to so many times.
SHRINKAGE, MOST_SHRINKS = 8, 3


def placed(numbers: float) -> AbstractContextManager[object]:
    """Plan the work inside for the host, unless its steps go through enough `numbers` to pay for an accelerator.

    A small job thus never starts an accelerator. For a large one the free memory is read once, here, so that all its
    blocks have one shape, whatever the others hold at the time.
    """
    if numbers <= policy().fewest_to_send:
        return using_policy(accelerated=False)
    return using_policy(device_bytes=policy().device_room()) if policy().is_accelerated() else nullcontext()


def within_memory(job: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Wrap a job, so that it starts again in smaller blocks if an accelerator runs out of memory, and last on the host.

    Blocks are all alike, so it is the first that fails. Processes must take the same steps, so they do not try again.
    """

    def attempt(shrinks: int, /, *arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        try:
            return job(*arguments, **options)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or not policy().is_accelerated():
                raise
            if jax.distributed.is_initialized():
                raise
        # Outside the handler, the error no longer holds the failed attempt's arrays.
        room, is_last = max(1, policy().device_room() // SHRINKAGE), shrinks == MOST_SHRINKS
        with using_policy(accelerated=False) if is_last else using_policy(device_bytes=room):
            return attempt(shrinks + 1, *arguments, **options)

    @wraps(job)
    def guarded(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        return attempt(0, *arguments, **options)

    return guarded
