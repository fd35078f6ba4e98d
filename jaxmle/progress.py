"""Show that long work is going on, and let Ctrl-C end it on every thread."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from jaxmle.numerics.context import assigned

Returned = TypeVar("Returned")

QUIET_SECONDS = 1.0  # before a bar appears
POLL_SECONDS = 0.2  # between checkpoints, while waiting for another thread
_STEPS = " steps"


class _Progress:
    """A count of work done. Any thread may add to it, but only the one that began it draws the bar."""

    def __init__(self, total: int | None, unit: str, description: str | None) -> None:
        self.options = {"total": total, "unit": unit, "desc": description, "unit_scale": unit != _STEPS}
        self.owner, self.began = threading.get_ident(), time.monotonic()
        self.count, self.is_over = 0, False
        self.bar: Any = None

    def advance(self, count: int) -> None:
        self.count += count
        if threading.get_ident() != self.owner or time.monotonic() - self.began < QUIET_SECONDS:
            return
        if self.bar is None:
            disable = False if "ipykernel" in sys.modules else None
            self.bar = _bar_class()(**self.options, initial=self.count, miniters=0, leave=False, disable=disable)
        self.bar.update(self.count - self.bar.n)


def _bar_class() -> type:
    """A plain tqdm would leave a thread running, and its lock would fix how `multiprocessing` starts processes."""
    from tqdm.auto import tqdm  # The import takes as long as a small fit.

    class Bar(tqdm):
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar


_current: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextmanager
def progress(total: int | None, unit: str, description: str | None = None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar, which shows only after a while, and only in a terminal or a notebook."""
    work = _Progress(total, unit, description)
    try:
        with assigned(_current, work):
            yield work.advance
    finally:
        work.is_over = True
        if work.bar is not None:
            work.bar.close()


def counting_steps() -> AbstractContextManager[object]:
    """A bar of Newton steps, unless the work is part of something that has a bar."""
    return nullcontext() if _current.get() else progress(None, _STEPS, "Fitting")


def checkpoint(steps: int = 0) -> None:
    """Call this between pieces of work. It ends a thread whose caller has gone."""
    if work := _current.get():
        if work.is_over:
            raise CancelledError
        work.advance(steps * (work.options["unit"] == _STEPS))


def result_of(future: Future[Returned]) -> Returned:
    """Wait for another thread's result, while the bar keeps moving and Ctrl-C can still end the wait."""
    while not wait([future], POLL_SECONDS).done:
        checkpoint()
    return future.result()
