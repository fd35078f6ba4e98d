"""Tell whether a function looks at the lengths of its arrays. One that does not needs no trace at each length."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# The names by which Python code can learn a length, or act on one: `squeeze` drops the axis of a single row.
_NAMES = frozenset({"__len__", "aval", "len", "length_hint", "nbytes", "shape", "size", "squeeze"})
# What these do with a length shows in any two traces.
_TRUSTED = sys.stdlib_module_names | {"jax", "jaxlib", "jaxmle", "ml_dtypes", "numpy", "opt_einsum", "scipy"}


def may_read_lengths(trace: Callable[[], Any]) -> bool:
    """Run `trace`, and say whether any of the user's code that it ran mentions `len`, `shape` or the like."""
    if sys.getprofile() is not None:  # A profiler is at work, and must stay.
        return True
    reads_length = False

    def watch(frame: FrameType, event: str, called: Any) -> None:
        nonlocal reads_length
        if event == "call" and _is_users(frame):
            texts = [value for value in frame.f_code.co_consts if isinstance(value, str)]
            reads_length |= not _NAMES.isdisjoint([*frame.f_code.co_names, *texts])
        elif event == "call":  # The user may know a library's function by another name.
            reads_length |= frame.f_code.co_name in _NAMES and frame.f_back is not None and _is_users(frame.f_back)
        elif called is len:
            reads_length |= _is_users(frame)

    sys.setprofile(watch)
    try:
        trace()
    finally:
        sys.setprofile(None)
    return reads_length


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _TRUSTED
