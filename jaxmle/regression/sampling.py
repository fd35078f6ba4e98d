"""Samples of a large regression's rows, from which its fit starts.

A design is near orthonormal over all its rows. A sample that misses the few rows which carry some direction, as the
tail of a skewed column does for a polynomial, would extrapolate wildly to them.
"""

from collections.abc import Iterable

import numpy as np

# The least mean square that a sample may leave a direction whose mean square over all the rows is 1.
_LEAST_SEEN = 0.02


def is_representative(designs: Iterable[np.ndarray | None]) -> bool:
    """Whether these designs, cut down to a sample of rows, still determine every direction of the coefficients."""
    matrices = (X for X in designs if X is not None and X.ndim == 2 and X.size)
    return all(np.linalg.eigvalsh(X.T @ X / len(X))[0] > _LEAST_SEEN for X in matrices)


def weighted_sample(designs: list[np.ndarray], size: int) -> tuple[np.ndarray | slice, np.ndarray]:
    """Sample about `size` rows, and return them with the number of rows that each stands for.

    If a random sample is not representative, the `size` rows of highest leverage are added. Few rows are all kept.
    """
    count = len(designs[0])
    if count <= 2 * size:
        return slice(None), np.ones(count)
    rows = np.random.default_rng(0).integers(count, size=size)
    if is_representative(X[rows] for X in designs):
        return rows, np.full(size, count / size)
    heaviest = np.argpartition(sum(np.einsum("nk,nk->n", X, X) for X in designs), -size)[-size:]
    rows = np.setdiff1d(rows, heaviest)
    return np.r_[rows, heaviest], np.r_[np.full(len(rows), (count - size) / len(rows)), np.ones(size)]
