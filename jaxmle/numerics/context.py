"""Give a context variable a value for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextmanager
def assigned(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    """Set `variable` to `value` for the work inside. Other threads do not see the change."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
