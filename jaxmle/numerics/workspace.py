"""Keep the memory of NumPy's temporaries from one evaluation to the next, and give it back when the work ends.

glibc returns the free end of its heap to the system at once, so every evaluation would page its arrays in again, which
can take as long as the arithmetic. Free space that lies below a live block is kept, and that changes no setting.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from jaxmle.numerics.context import assigned

# Room for so many arrays at once. It is address space, of which only what is used takes memory.
ARRAYS, MOST_BYTES = 48, 2**25
# A larger block would be mapped apart from the heap.
BLOCK_BYTES = 120_000
# Arrays of fewer numbers than this fit in the margin that glibc keeps anyway.
FEWEST_NUMBERS = 2**12

# For each thread, since each has a separate heap, the workspace's size in blocks and the live one at its top.
_tops: ContextVar[dict[int, tuple[int, np.ndarray]] | None] = ContextVar("workspace", default=None)


@contextmanager
def workspace() -> Iterator[None]:
    """A context in which `reserve` keeps memory. That is freed when the outermost such context ends."""
    if _tops.get() is not None:
        yield
        return
    tops: dict[int, tuple[int, np.ndarray]] = {}
    try:
        with assigned(_tops, tops):
            yield
    finally:
        tops.clear()


def reserve(numbers: int) -> None:
    """Announce repeated work on this thread, with arrays of about so many numbers."""
    if numbers < FEWEST_NUMBERS or (tops := _tops.get()) is None:
        return
    count, thread = min(MOST_BYTES, ARRAYS * 8 * numbers) // BLOCK_BYTES, threading.get_ident()
    if thread not in tops or count > 2 * tops[thread][0]:
        blocks = [np.empty(BLOCK_BYTES, np.uint8) for _ in range(count)]
        tops[thread] = count, blocks[-1]  # The others are freed, and leave their space below this one.
