"""Import hundreds of modules without setting off Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the collector, and then count what was made meanwhile as long-lived, which classes and functions are.

    Defining so many would set off a collection through all of JAX and pandas, which takes as long as the import itself.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            if not gc.get_freeze_count():  # What the program has frozen must stay so.
                gc.freeze()
                gc.unfreeze()  # This leaves every object in the oldest generation, without a visit to any.
            gc.enable()
