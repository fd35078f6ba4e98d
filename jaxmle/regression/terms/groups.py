"""Relations between two groupings of the rows."""

import numpy as np


def nests(inner: np.ndarray, outer: np.ndarray) -> np.ndarray | None:
    """The outer code of each inner one, unless some has several."""
    parent = np.zeros(inner.max() + 1, outer.dtype)
    parent[inner] = outer
    return parent if np.array_equal(parent[inner], outer) else None
