"""Tell whether arrays hold the same values, without holding both."""

import hashlib

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxmle.numerics.arrays import Array

BLOCK_VALUES = 2**16  # hashed at a time, so that no large array is copied whole
STRETCHES = 512  # into which a checksum cuts the rows


def content_hash(tree: object, dtype: DTypeLike | None = None) -> bytes:
    """SHA-256 of the arrays' shapes and values, whatever their layout in memory. `dtype` converts them first."""
    state = hashlib.sha256()
    for array in map(_on_host, jax.tree.leaves(tree)):
        state.update(_header(array.shape, dtype or array.dtype))
        rows = max(1, BLOCK_VALUES * len(array) // max(1, array.size))
        for start in range(0, len(array), rows):
            state.update(np.ascontiguousarray(array[start : start + rows], dtype).view(np.uint8).data)
    return state.digest()


def running_hash(shape: tuple[int, ...], dtype: DTypeLike) -> "hashlib._Hash":
    """Start a hash whose digest, once it has been given an array's rows in order, is that array's `content_hash`."""
    return hashlib.sha256(_header(shape, dtype))


def checksum(array: Array) -> bytes:
    """Sums of the bits along and across stretches of rows: several times quicker than a hash.

    Any changed value alters it, and so does any exchange of two rows. Equal sums do not prove equal arrays.
    """
    values = _on_host(array).real
    bits = values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values.astype(float).view(np.uint64)
    length = len(bits) // STRETCHES
    whole = STRETCHES * length
    table = bits[:whole].reshape(STRETCHES, length, *bits.shape[1:])
    along = table.sum(tuple(range(1, table.ndim)), np.uint64)
    return content_hash([along, table.sum(0, np.uint64), bits[whole:]])


def _header(shape: tuple[int, ...], dtype: DTypeLike) -> bytes:
    return f"{shape}{np.dtype(dtype)}".encode()


def _on_host(array: Array) -> np.ndarray:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.atleast_1d(np.asarray(jax.random.key_data(array) if is_key else array))
