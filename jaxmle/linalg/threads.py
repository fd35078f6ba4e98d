"""Keep BLAS to one thread for a while. Its setting is the whole process's, so callers on several threads share it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

# Narrower products gain little from BLAS's threads, and on a busy machine take many times longer with them.
WIDEST_ON_ONE_THREAD = 1500

_lock, _limit, _users = threading.Lock(), ExitStack(), set[object]()
# SciPy brings a second BLAS, which only a controller made after its import finds.
_controller = cache(lambda has_scipy: ThreadpoolController())


def blas_threads(width: float, is_small: bool | None = None) -> AbstractContextManager[None]:
    """For work on matrices of up to `width`. BLAS keeps what `is_small` on one thread by itself."""
    is_small = width <= 64 if is_small is None else is_small
    return nullcontext() if is_small or width > WIDEST_ON_ONE_THREAD else one_blas_thread()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    token = object()
    try:
        with _lock:
            if not _users:
                _limit.enter_context(_controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"))
            _users.add(token)
        yield
    finally:
        with _lock:
            _users.discard(token)
            if not _users:
                _limit.close()
