"""Products and factorizations of matrices in NumPy. Every array has a last axis of lanes; see `tracing.host`."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from jaxmle.numerics.linalg import LARGEST_UNROLLED, cholesky_on_host
from jaxmle.tracing.host.shapes import Shape

# Past this size, a triangular system is solved in halves, so that most of the work is a product.
LARGEST_SOLVED = 48
# Up to this many long sums, each is quicker alone than as part of a product of matrices.
FEW_SUMS = 36


@lru_cache(1024)
def _axes(ranks: tuple[int, int], dimension_numbers: Any) -> tuple[list[int], ...]:
    """Describe a `dot_general` of operands with these ranks.

    Returns each operand's axes in the order batch, free, summed; and then the `einsum` subscripts of the two operands
    and of the result, in which 16 stands for the lanes.
    """
    groups, labels = [], []
    for side, (rank, summed, batch) in enumerate(zip(ranks, *dimension_numbers, strict=True)):
        groups.append([*batch, *(axis for axis in range(rank) if axis not in (*summed, *batch)), *summed])
        paired = {axis: k for k, axis in enumerate((*batch, *summed))}
        labels.append([paired.get(axis, 1 + (side + 1) * 16 + axis) for axis in range(rank)] + [16])
    result = [*range(len(batch)), *(label for subscripts in labels for label in subscripts if label > 16), 16]
    return *groups, *labels, result


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: Any) -> np.ndarray:
    """JAX's `dot_general`, by whichever of NumPy's products suits the layout of the operands in memory."""
    left, right, a_labels, b_labels, labels = _axes((a.ndim - 1, b.ndim - 1), dimension_numbers)
    summed, batch = (len(axes[0]) for axes in dimension_numbers)
    lanes = max(a.shape[-1], b.shape[-1])
    is_across = all(x.shape[-1] > 1 and x.strides[-1] == x.itemsize for x in (a, b))
    if is_across or not summed or a.dtype.kind != "f":  # BLAS needs each lane's matrix in one piece.
        return np.einsum(a, a_labels, b, b_labels, labels)

    a, b = a.transpose(-1, *left), b.transpose(-1, *right)
    shared, rows, columns = a.shape[1 : 1 + batch], a.shape[1 + batch : -summed], b.shape[1 + batch : -summed]
    length = math.prod(a.shape[-summed:])
    a, b = (x.reshape(len(x), *shared, math.prod(free), length) for x, free in ((a, rows), (b, columns)))
    if lanes > 1 and len(b) == 1 and a.strides[0] == a.itemsize:
        return (b[0, ..., None, :, :] @ np.moveaxis(a, 0, -1)).reshape(*shared, *rows, *columns, lanes)
    if lanes > 1 and len(a) == 1 and b.strides[0] == b.itemsize:
        product = a[0, ..., None, :, :] @ np.moveaxis(b, 0, -1)
        return product.swapaxes(-3, -2).reshape(*shared, *rows, *columns, lanes)
    is_few = min(a.shape[-2], b.shape[-2]) > 1 and a.shape[-2] * b.shape[-2] <= FEW_SUMS < length
    if is_few and a.strides[-1] == b.strides[-1] == a.itemsize:
        product = np.vecdot(a[..., None, :], b[..., None, :, :])
    else:
        product = a @ b.mT
    return _lanes_last(product.reshape(lanes, *shared, *rows, *columns))


def _lanes_first(x: np.ndarray) -> np.ndarray:
    return x.transpose(-1, *range(x.ndim - 1))


def _lanes_last(x: np.ndarray) -> np.ndarray:
    return x.transpose(*range(1, x.ndim), 0)


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> np.ndarray:
    a, b = _lanes_first(a), _lanes_first(b) if left_side else _lanes_first(b).mT
    a, lower = (a.mT, not lower) if transpose_a == left_side else (a, lower)
    solved = np.array(np.broadcast_to(b, (max(len(a), len(b)), *b.shape[1:])), order="C")
    _substitute(a, solved, lower, unit_diagonal)
    return _lanes_last(solved if left_side else solved.mT)


def _substitute(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> None:
    """Overwrite `b`, of shape (..., n, m), with the solution of the triangular systems `a`, of shape (..., n, n)."""
    size = a.shape[-1]
    if size > LARGEST_SOLVED:
        first, second = (slice(size // 2), slice(size // 2, size))[:: 1 if lower else -1]
        _substitute(a[..., first, first], b[..., first, :], lower, unit_diagonal)
        b[..., second, :] -= a[..., second, first] @ b[..., first, :]
        _substitute(a[..., second, second], b[..., second, :], lower, unit_diagonal)
        return
    if size > LARGEST_UNROLLED and not unit_diagonal and a.diagonal(0, -2, -1).all() and np.isfinite(a).all():
        # An upper triangle needs no pivoting, so `solve` only substitutes.
        order = slice(None, None, -1 if lower else 1)
        upper, right = np.triu(a[..., order, order]), b[..., order, :]
        solution = np.linalg.solve(upper, right)
        right[...] = solution
        return
    for k in range(size)[:: 1 if lower else -1]:
        row, rest = b[..., k : k + 1, :], slice(k + 1, size) if lower else slice(k)
        if not unit_diagonal:
            row /= a[..., k : k + 1, k : k + 1]
        b[..., rest, :] -= a[..., rest, k : k + 1] * row


def _lu(x: np.ndarray) -> list[np.ndarray]:
    """Factorize with partial pivoting, and return L and U in one matrix, the row swaps and the permutation."""
    *batch, rows, columns, lanes = x.shape
    work = np.array(_lanes_first(x), order="C").reshape(math.prod(batch) * lanes, rows, columns)
    matrices, order = np.arange(len(work)), np.tile(np.arange(rows, dtype=np.int32), (len(work), 1))
    swaps = np.empty((len(work), min(rows, columns)), np.int32)
    for k in range(swaps.shape[1]):
        swaps[:, k] = pivot = k + abs(work[:, k:, k]).argmax(1)
        for array in (work, order):
            array[matrices, k], array[matrices, pivot] = array[matrices, pivot], array[matrices, k]
        divisor, below, beside = work[:, k, k, None], work[:, k + 1 :, k], work[:, None, k, k + 1 :]
        below /= np.where(divisor == 0, 1, divisor)
        work[:, k + 1 :, k + 1 :] -= below[..., None] * beside
    return [_lanes_last(array.reshape(lanes, *batch, *array.shape[1:])) for array in (work, swaps, order)]


def _eigh(x: np.ndarray, lower: bool) -> list[np.ndarray]:
    """Return the eigenvectors and the eigenvalues, which are NaN for a matrix that is not finite."""
    x = _lanes_first(x)
    is_finite = np.isfinite(np.tril(x) if lower else np.triu(x)).all((-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, x, 0), "L" if lower else "U")
    return [_lanes_last(np.where(is_finite, vectors, np.nan)), _lanes_last(np.where(is_finite[..., 0], values, np.nan))]


def arithmetic(name: str, shapes: list[Shape], params: dict[str, Any]) -> int:
    """About how many multiplications an operation takes, counting those that BLAS makes as a tenth each."""
    if name == "dot_general":
        summed = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        return summed * math.prod(shapes[-1]) // 10
    return math.prod(shapes[-1 if name == "triangular_solve" else 0]) * shapes[0][-1] // (1 if name == "lu" else 10)


ALGEBRA: dict[str, Callable[..., Any]] = {
    "cholesky": lambda x: _lanes_last(cholesky_on_host(_lanes_first(x))),
    "dot_general": _dot,
    "eigh": _eigh,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}
