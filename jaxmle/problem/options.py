"""Checks of options that several calls share."""

from typing import Any, TypeGuard

import jax
import numpy as np


def require_flag(name: str, value: Any) -> bool:
    """The option as a bool. Text is refused, since Python takes "no" for true."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def is_count(value: Any, least: int, most: float = np.inf) -> TypeGuard[int]:
    """Whether an option is a whole number from `least` to `most`. True and False are not numbers here."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(least <= value <= most)


def generator(seed: Any) -> np.random.Generator:
    """NumPy's random generator for a seed, which is an integer, a JAX key or None."""
    is_key = isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(seed) if is_key else seed).tolist())
    except (TypeError, ValueError):
        raise ValueError(f"A seed is a whole number that is not negative, or a JAX key, not {seed!r}.") from None
