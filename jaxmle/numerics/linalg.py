"""Dense linear algebra with batch axes last, so that many tiny problems vectorize.

Vectors have shape (p, *batch) and matrices (p, p, *batch). The batch may be empty.
"""

from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace

# LAPACK's cost per call outweighs the arithmetic of a batch of matrices up to this size.
LARGEST_UNROLLED = 8
# A larger triangle is inverted in halves, by products, since NumPy would treat it as a full matrix.
LARGEST_INVERTED = 64


def identity(like: Array) -> Array:
    """The identity matrix that matches a matrix, ready to broadcast over its batch."""
    size = like.shape[0]
    xp = np if _is_tiny(like) else namespace(like)
    return xp.eye(size, dtype=like.dtype).reshape(size, size, *[1] * (like.ndim - 2))


def uneven(like: Array) -> Array:
    """A vector of entries from 0.4 to 1 that follow no pattern, so that no symmetry makes them cancel."""
    entries = 1 - 0.6 * (np.arange(len(like)) * (np.sqrt(3) - 0.8) % 1)
    return entries.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def diagonal(matrix: Array) -> Array:
    xp = namespace(matrix)
    if xp is np or not _is_tiny(matrix):
        return matrix.diagonal().transpose(-1, *range(matrix.ndim - 2))
    return xp.stack([matrix[k, k] for k in range(len(matrix))])


def transpose(matrix: Array) -> Array:
    return matrix.swapaxes(0, 1)


def matvec(matrix: Array, vector: Array) -> Array:
    xp = namespace(matrix, vector)
    if xp is not np and _is_tiny(matrix):
        return _total(matrix[:, k] * vector[k] for k in range(matrix.shape[1]))
    return xp.einsum("ik...,k...->i...", matrix, vector)


def matmul(left: Array, right: Array) -> Array:
    if _is_tiny(left) and namespace(left, right) is not np:
        return _total(left[:, k, None] * right[k] for k in range(left.shape[1]))
    if _is_tiny(left) and left.ndim > 2:
        return np.einsum("ik...,kj...->ij...", left, right)
    return _batch_last(_batch_first(left) @ _batch_first(right))


def inverse_root(matrix: Array) -> Array:
    """The upper triangular W with W W' the inverse of `matrix`; NaN unless that is positive definite."""
    xp, size = namespace(matrix), len(matrix)
    if xp is np and size == 2:  # Pairs are so common that the loop below is written out.
        first = 1 / np.sqrt(np.where(matrix[0, 0] > 0, matrix[0, 0], np.nan))
        across = matrix[0, 1] * first
        rest = matrix[1, 1] - across * across
        second = 1 / np.sqrt(np.where(rest > 0, rest, np.nan))
        return np.array([[first, -across * first * second], [0 * first, second]])
    if xp is np and not _is_tiny(matrix):
        return _batch_last(_inverse_root_on_host(_batch_first(matrix)))
    if not _is_tiny(matrix):
        lower = jax.lax.linalg.cholesky(_batch_first(matrix), symmetrize_input=False)
        eye = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), lower.shape)
        return _batch_last(jax.lax.linalg.triangular_solve(lower, eye, lower=True, transpose_a=True))
    # Cholesky's elimination on [matrix, I] leaves L⁻¹ in place of I, and W is its transpose.
    rest = xp.concatenate([matrix, xp.broadcast_to(identity(matrix), matrix.shape)], axis=1)
    columns = []
    for k in range(size):
        row = rest[0] / xp.sqrt(xp.where(rest[0, k] > 0, rest[0, k], np.nan))
        columns.append(row[size:])
        rest = rest[1:] - row[k + 1 : size, None] * row
    return xp.stack(columns, axis=1)


def _inverse_root_on_host(matrices: np.ndarray) -> np.ndarray:
    upper = cholesky_on_host(matrices).mT
    is_definite = np.isfinite(upper).all((-2, -1), keepdims=True)
    if is_definite.all():
        return _inverse_of_upper(upper)
    return np.where(is_definite, _inverse_of_upper(np.where(is_definite, upper, np.eye(upper.shape[-1]))), np.nan)


def _inverse_of_upper(upper: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Invert upper triangles, with any batch axes first. That of [A B; 0 D] is [A⁻¹ -A⁻¹BD⁻¹; 0 D⁻¹]."""
    out, half = np.zeros(upper.shape, upper.dtype) if out is None else out, upper.shape[-1] // 2
    if upper.shape[-1] <= LARGEST_INVERTED:
        out[...] = np.linalg.inv(upper)  # An upper triangle needs no pivoting, so this only substitutes.
        return out
    first, second = (_inverse_of_upper(upper[..., k, k], out[..., k, k]) for k in (slice(half), slice(half, None)))
    if (between := upper[..., :half, half:]).any():
        out[..., :half, half:] = -first @ between @ second
    return out


def cholesky_on_host(matrices: np.ndarray) -> np.ndarray:
    """Lower Cholesky factors, with any batch axes first. One that fails is NaN, where NumPy would raise for all."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([cholesky_on_host(matrix) for matrix in matrices])


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, in no particular order, and eigenvectors in columns."""
    xp = namespace(matrix)
    if len(matrix) == 1:
        return matrix[0], xp.ones_like(matrix)
    if len(matrix) == 2:
        # One Jacobi rotation is exact, and accurate however unequal the diagonal is.
        a, b, c = matrix[0, 0], matrix[1, 0], matrix[1, 1]
        half = (c - a) / xp.where(b == 0, 1, 2 * b)
        tangent = xp.where(b == 0, 0, xp.where(half < 0, -1, 1) / (abs(half) + xp.sqrt(1 + half * half)))
        rotation = xp.stack([xp.stack([xp.ones_like(a), tangent]), xp.stack([-tangent, xp.ones_like(a)])])
        return xp.stack([a - tangent * b, c + tangent * b]), rotation / xp.sqrt(1 + tangent * tangent)
    values, vectors = xp.linalg.eigh(_batch_first(xp.where(xp.isfinite(matrix), matrix, 0)))
    return xp.moveaxis(values, -1, 0), _batch_last(vectors)


def gram_of(columns: np.ndarray) -> np.ndarray:
    """X'X on the host, for the (rows, k) matrix X of `columns`.

    BLAS is slow at the symmetric product of a few long columns, and quick at a general one that fits in the cache.
    """
    if columns.shape[1] > 32:
        return columns.T @ columns
    blocks = np.array_split(columns, 1 + len(columns) // 4096)
    return sum((block.T @ block.copy() for block in blocks), np.zeros(()))


def qr_triangle(matrix: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition, on the host and with any batch axes first."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _total(terms: Iterator[Array]) -> Array:
    """The sum of at least one array."""
    return cast(Array, sum(terms))


def _is_tiny(matrix: Array) -> bool:
    """Whether to spell out the arithmetic on this matrix, entry by entry."""
    return 0 < matrix.shape[1] <= (LARGEST_UNROLLED if matrix.ndim > 2 else 2)


def _batch_first(matrix: Array) -> Array:
    return matrix.transpose(*range(2, matrix.ndim), 0, 1)


def _batch_last(matrix: Array) -> Array:
    return matrix.transpose(matrix.ndim - 2, matrix.ndim - 1, *range(matrix.ndim - 2))
