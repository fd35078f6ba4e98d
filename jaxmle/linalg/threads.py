"""Keep BLAS to one thread for a while, and then leave it as it was."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

# Narrower products gain little from BLAS's threads, and on a busy machine take many times longer with them.
WIDEST_ON_ONE_THREAD = 1500
# Importing threadpoolctl sets this, for programs that load two OpenMP libraries.
_SET_BY_THREADPOOLCTL = "KMP_DUPLICATE_LIB_OK"

_limiting = threading.Lock()


def blas_threads(width: float, is_small: bool | None = None) -> AbstractContextManager[None]:
    """A context that limits BLAS to one thread, if that suits work on matrices of up to `width` columns.

    Work that `is_small` needs no limit, since BLAS keeps it on one thread by itself.
    """
    is_small = width <= 64 if is_small is None else is_small
    return nullcontext() if is_small or width > WIDEST_ON_ONE_THREAD else one_blas_thread()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Only the thread that set a limit can lift it, so the first to ask does both, and the others share its limit."""
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


@cache
def _controller(has_scipy: bool) -> Any:
    """SciPy brings a second BLAS, which only a controller made after its import finds."""
    was_set = _SET_BY_THREADPOOLCTL in os.environ
    from threadpoolctl import ThreadpoolController

    if not was_set:
        os.environ.pop(_SET_BY_THREADPOOLCTL, None)
    return ThreadpoolController().select(user_api="blas")
