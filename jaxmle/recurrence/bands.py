"""Linear recurrences x[t + 1] = A[t] x[t] + b[t], as banded triangular systems for LAPACK.

With d states, the unknowns x[0], x[1], ... form one vector, and the recurrence is a unit lower triangle with 2d - 1
bands below its diagonal. Substitution in it takes the same steps as the loop would, so nothing has to be forgotten.
"""

from collections.abc import Iterable

import numpy as np


class Band:
    """The matrices A for a piece of `shape` (datasets, series, steps), from their `entries` ((i, j), A[i, j])."""

    def __init__(
        self, entries: Iterable[tuple[tuple[int, int], np.ndarray]], shape: tuple[int, ...], size: int
    ) -> None:
        # Each series has one more x than steps. The column of that one is empty, which parts it from the next series.
        self._columns = np.zeros((*shape[:2], shape[2] + 1, size, 2 * size))
        self._is_empty = True
        for (i, j), entry in entries:
            np.negative(entry, out=self._columns[:, :, :-1, j, size + i - j])
            self._is_empty = False

    def solve(self, right: np.ndarray, is_backward: bool = False) -> np.ndarray:
        """The x, in the shape of `right`: (systems, datasets, series, steps + 1, d), which holds x[0] and then b.

        If it `is_backward`, the recurrence is x[t] = A[t]' x[t + 1] + b[t], and `right` holds b and then the last x.
        """
        if self._is_empty:
            return right
        is_alone = len(self._columns) == 1
        x = _substituted(self._columns, right, is_backward, is_alone)
        # Zero times an infinity in one dataset is NaN in the next, and so on to the end.
        if not is_alone and not np.isfinite(x[:, 0 if is_backward else -1]).all():
            for k, columns in enumerate(self._columns):
                x[:, k] = _substituted(columns, right[:, k], is_backward, False)
        return x


def _substituted(columns: np.ndarray, right: np.ndarray, is_backward: bool, in_place: bool) -> np.ndarray:
    from scipy.linalg import lapack  # It is slow to import, and a model without a loop should not wait for it.

    band, vectors = columns.reshape(-1, columns.shape[-1]).T, right.reshape(len(right), -1).T
    x, _ = lapack.dtbtrs(band, vectors, "L", "T" if is_backward else "N", "U", overwrite_b=in_place)
    return x.T.reshape(right.shape)
