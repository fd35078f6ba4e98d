"""Keep BLAS to one thread for a while. Its setting is the whole process's, so callers on several threads share it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock, _limit, _users = threading.Lock(), ExitStack(), set[object]()
_controller = cache(ThreadpoolController)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    token = object()
    try:
        with _lock:
            if not _users:
                _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            _users.add(token)
        yield
    finally:
        with _lock:
            _users.discard(token)
            if not _users:
                _limit.close()
