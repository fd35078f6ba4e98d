"""Checks of options that several calls share."""

from typing import Any

import numpy as np


def require_flag(name: str, value: Any) -> bool:
    """The option as a bool. Text is refused, since Python takes "no" for true."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
