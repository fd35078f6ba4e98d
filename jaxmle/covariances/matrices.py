"""Read a matrix that the user knows, such as a kinship or a map's precision."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

# Entries saved with few digits differ from their mirror images by up to this share of the diagonal.
ROUNDING = 1e-6


def read_symmetric(matrix: Any, name: str, labels: pd.Index | None = None) -> sparse.csr_array:
    """A checked float64 copy of a dense or sparse matrix. Errors call it `name`, and its rows by any `labels`."""
    try:
        matrix = sparse.csr_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, float), dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a square matrix of numbers, not this {type(matrix).__name__}.") from None
    return symmetrized(matrix, name, labels)


def symmetrized(matrix: Any, name: str, labels: pd.Index | None = None) -> Any:
    """The symmetric part of a dense or sparse array, or an error that says where it is not finite or symmetric."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")

    def place(i: int, j: int) -> str:
        return f"[{i}, {j}]" if labels is None else str(labels[[i, j]].tolist())

    if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
        entries = sparse.coo_array(matrix)
        first = np.isfinite(entries.data).argmin()
        raise ValueError(f"{name} is {entries.data[first]} at {place(entries.row[first], entries.col[first])}.")
    if (gap := abs(matrix - matrix.T)).max() > ROUNDING * abs(matrix).max():
        i, j = np.unravel_index(gap.argmax(), gap.shape)
        raise ValueError(
            f"{name} is not symmetric: it is {matrix[i, j]:g} at {place(i, j)} and {matrix[j, i]:g} at {place(j, i)}."
        )
    return (matrix + matrix.T) / 2
