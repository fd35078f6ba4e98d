"""Spread work over cores and devices with threads, which need no change to JAX's configuration."""

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from jaxmle.policy import policy
from jaxmle.progress import result_of
from jaxmle.tracing.settings import for_other_thread

Item = TypeVar("Item")
Returned = TypeVar("Returned")

_thread = threading.local()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def worker_count() -> int:
    """One worker per core; or two per accelerator, so that one prepares a block while the other's runs."""
    count = len(_devices())
    return 2 * count if policy().is_accelerated() else max(core_count(), count)


def in_threads(function: Callable[[Item], Returned], items: Iterable[Item], count: int = 0) -> Iterator[Returned]:
    """Map `function` over `items` in `count` threads, or one for each core, and yield the results in order.

    The threads compute in float64. Items are drawn only a little ahead, and an interrupt waits for no queued one.
    """
    if getattr(_thread, "is_worker", False):  # The cores are taken, and workers that waited for workers would hang.
        yield from map(function, items)
        return
    work, items, count = for_other_thread(function), iter(items), count or core_count()
    first = deque(itertools.islice(items, count + 1))
    pending: deque[Future[Returned]] = deque()
    try:
        if 0 < len(first) <= count:  # This thread takes a share, which saves waking another.
            last = first.pop()
            pending.extend(_threads(count).submit(work, item) for item in first)
            last_result = function(last)
            yield from [*map(result_of, pending), last_result]
            return
        for item in itertools.chain((first.popleft() for _ in range(len(first))), items):
            pending.append(_threads(count).submit(work, item))
            if len(pending) > 2 * count:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "jaxmle", setattr, (_thread, "is_worker", True))


def with_devices(items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
    """Pair each item with a device, cycling through the devices. None stands for the first of `policy().devices()`."""
    return zip(items, itertools.cycle(_devices()))


def _devices() -> list[Any]:
    """A job that is kept on the host may compile nothing, and then need not wait for JAX to look for its devices."""
    return [None] if policy().accelerated is False else policy().devices()
