"""Spread work over cores and devices with threads, which need no change to JAX's configuration."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from jaxmle.tracing.backend import devices, on_cpu
from jaxmle.tracing.compiled import double_precision

Item = TypeVar("Item")
Result = TypeVar("Result")

QUIET_SECONDS = 1.0


def worker_count() -> int:
    """One per core; or two per accelerator, so that one prepares a block while the other's runs."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(cores, len(devices())) if on_cpu() else 2 * len(devices())


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in float64 and in order. Items are drawn only a little ahead, and an interrupt waits for no queued one."""

    def work(item: Item) -> Result:
        with double_precision():
            return function(item)

    items, count = iter(items), worker_count()
    first = deque(itertools.islice(items, count + 1))
    pending: deque[Future[Result]] = deque()
    try:
        if 0 < len(first) <= count:  # This thread takes a share, which saves waking another.
            last = first.pop()
            pending.extend(_threads(count).submit(work, item) for item in first)
            own = work(last)
            yield from [*(future.result() for future in pending), own]
            return
        for item in itertools.chain((first.popleft() for _ in range(len(first))), items):
            pending.append(_threads(count).submit(work, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "jaxmle")


def with_devices(items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
    return zip(items, itertools.cycle(devices()))


@contextmanager
def progress(total: int | None, unit: str, description: str | None = None) -> Iterator[Callable[[int], Any]]:
    """A function that advances a bar, which shows only after a while, and only in a terminal or a notebook."""
    from tqdm.auto import tqdm

    disable = False if "ipykernel" in sys.modules else None
    with tqdm(
        total=total, desc=description, unit=unit, unit_scale=True, delay=QUIET_SECONDS, leave=False, disable=disable
    ) as bar:
        yield bar.update
