"""Which variants of a table can be fitted together."""

from typing import Any


def batched_jobs(*_: Any) -> None:
    """None can yet."""
