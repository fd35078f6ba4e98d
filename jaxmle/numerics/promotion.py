"""JAX's rules for mixing types and ranks: the standard ones in jaxmle's code, and the caller's in the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from jaxmle.numerics.context import assigned

_STANDARD = "standard", "allow"
# The rules that `standard_promotion` has set aside, while it is in force.
_callers: ContextVar[tuple[str, str] | None] = ContextVar("promotion", default=None)


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Mix types and broadcast as JAX does by default, even for a caller who has forbidden that."""
    with _promotion(_STANDARD, _callers.get() or _in_force()):
        yield


@contextmanager
def callers_promotion() -> Iterator[None]:
    """Undo `standard_promotion` around a user's function, so that strict rules still catch its mistakes."""
    with _promotion(_callers.get() or _in_force(), None):
        yield


def _in_force() -> tuple[str, str]:
    """The current rules for dtypes and for ranks."""
    return jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value


@contextmanager
def _promotion(rules: tuple[str, str], set_aside: tuple[str, str] | None) -> Iterator[None]:
    with assigned(_callers, set_aside), jax.numpy_dtype_promotion(rules[0]), jax.numpy_rank_promotion(rules[1]):
        yield
