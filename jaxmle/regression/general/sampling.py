"""Samples of a large regression's rows, from which its fit starts.

A design is near orthonormal over all its rows. A sample that misses the few rows which carry some direction, as the
tail of a skewed column does for a polynomial, would extrapolate wildly to them.
"""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import lapack

from jaxmle.numerics.coded import Coded, Matrix, dense, mean_square

# The least mean square that a sample may leave a direction whose mean square over all the rows is 1.
_LEAST_SEEN = 0.02


def is_representative(designs: Iterable[Matrix | None]) -> bool:
    """Whether these designs, cut down to a sample of rows, still determine every direction of the coefficients."""
    matrices = {id(X): X for X in designs if X is not None and X.ndim == 2 and X.size}.values()
    return not any(lapack.dpotrf(mean_square(X) - _LEAST_SEEN * np.eye(X.shape[1]))[1] for X in matrices)


def weighted_sample(designs: list[Matrix], size: int) -> tuple[np.ndarray | slice, np.ndarray]:
    """Sample about `size` rows, and return them with the number of rows that each stands for.

    Few rows are all kept. If a random sample is not representative, the `size` rows of highest leverage are added; or
    all are kept if a design is coded, since counting them costs less than finding their leverages.
    """
    count = len(designs[0])
    if count <= 2 * size:
        return slice(None), np.ones(count)
    rows = np.random.default_rng(0).integers(count, size=size)
    if is_representative(X[rows] for X in designs):
        return rows, np.full(size, count / size)
    if any(isinstance(X, Coded) for X in designs):
        return slice(None), np.ones(count)
    heaviest = np.argpartition(sum(np.einsum("nk,nk->n", X, X) for X in map(dense, designs)), -size)[-size:]
    rows = np.setdiff1d(rows, heaviest)
    return np.r_[rows, heaviest], np.r_[np.full(len(rows), (count - size) / len(rows)), np.ones(size)]
