"""Cut rows into slabs of one shape, so that one small compiled program serves data of any length.

Rows are stored in blocks of any length. A slab is a stretch of one block that a worker takes at once, and a chunk is
the part of a slab that one call of the traced terms evaluates.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxmle.numerics.arrays import ALIGNMENT, Array, Integer, aligned_empty
from jaxmle.policy import policy
from jaxmle.problem.weights import replace_weightless
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.xla import jitted

FEWEST_CHUNKS_TO_SHARE = 2


class RowBlock(NamedTuple):
    """Consecutive rows as they are stored: all of an array, one shard of it, or one batch of a stream."""

    arrays: Sequence[Array]
    weights: Array | None
    first_row: int = 0
    batch: int | None = None
    device: Any = None  # where the arrays are, if not on the host

    @property
    def size(self) -> int:
        return len(self.arrays[0])

    @property
    def nobs(self) -> float:
        """The number of rows, each counted as often as its weight says."""
        return self.size if self.weights is None else float(self.weights.sum(dtype=float))

    @property
    def row_bytes(self) -> int:
        return 8 * sum(math.prod(array.shape[1:]) for array in self.arrays)

    def rows(self, which: slice | np.ndarray) -> "RowBlock":
        """Some of the rows, on the host."""

        def pick(array: Array) -> np.ndarray:
            if isinstance(which, np.ndarray) and isinstance(array, np.ndarray) and array.flags.c_contiguous:
                return np.asarray(array.take(which, 0))
            return np.asarray(array[which])

        arrays, weights = jax.tree.map(pick, (self.arrays, self.weights))
        skipped = (which.start or 0) if isinstance(which, slice) else 0
        return RowBlock(arrays, weights, self.first_row + skipped, self.batch)

    def place(self, row: int) -> str:
        """Where a row of this block is in the whole data, for an error message."""
        where = f"row {self.first_row + row}"
        return where if self.batch is None else f"batch {self.batch}, {where}"


class Slab(NamedTuple):
    """Flat arrays that hold `n_rows` rows from their `offsets` on, and enough real rows after those to fill a chunk."""

    arrays: Sequence[Array]
    weights: Array | None
    offsets: Array
    n_rows: Integer

    def chunk(self, start: Integer, types: Sequence[jax.ShapeDtypeStruct]) -> tuple[list[Array], Array]:
        """The rows from `start` on in the shapes of `types`, and their weights, which are 0 past `n_rows`."""
        size = types[0].shape[0]
        window = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        rows = [
            window(array, self.offsets[k] + start * (kind.size // size), kind.size).reshape(kind.shape)
            for k, (array, kind) in enumerate(zip(self.arrays, types, strict=True))
        ]
        weights = 1.0 if self.weights is None else window(self.weights, start, size)
        return rows, jnp.where(start + jnp.arange(size, dtype=np.int32) < self.n_rows, weights, 0)

    def chunks(self, start: int, lanes: int, types: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
        """On the host: the rows and then the weights of several chunks, which lie along a last axis."""
        size = types[0].shape[0]
        rows = [
            np.asarray(array)[offset + start * (kind.size // size) :][: lanes * kind.size].reshape(lanes, *kind.shape)
            for array, offset, kind in zip(self.arrays, self.offsets, types, strict=True)
        ]
        weights = np.ones(size) if self.weights is None else np.asarray(self.weights)[start : start + lanes * size]
        if start + lanes * size > self.n_rows:
            weights = np.resize(weights, lanes * size)
            weights[self.n_rows - start :] = 0
        return [x.transpose(*range(1, x.ndim), 0) for x in (*rows, weights.reshape(-1, size))]


def stretches_of(block: RowBlock, capacity: int, chunk: int, workers: int) -> Iterator[tuple[RowBlock, slice]]:
    """Cut a block into even stretches of whole chunks, enough for every worker unless that would make them tiny.

    A stretch has at most `capacity` rows. The two ends of an array cannot be read in place, so those of a long one are
    short stretches apart.
    """
    first, last = (chunk, (block.size // chunk - 1) * chunk) if block.size > 2 * (capacity + chunk) else (0, block.size)
    count = -(-(last - first) // capacity)
    if block.size >= FEWEST_CHUNKS_TO_SHARE * chunk * workers:
        count += -count % workers
    size = -(-(last - first) // (count * chunk)) * chunk
    cuts = sorted({0, *range(first, last, size), last, min(last + chunk, block.size), block.size})
    return ((block, slice(*pair)) for pair in pairwise(cuts))


def stage(block: RowBlock, rows: slice, types: Sequence[jax.ShapeDtypeStruct], capacity: int) -> Slab:
    """A stretch of rows as a slab; `types` are those of one chunk. A shard's rows stay on their device."""
    count, chunk = np.int32(rows.stop - rows.start), types[0].shape[0]
    if block.device is not None:
        on_device = jitted(_stage_on_device, capacity, tuple(kind.dtype for kind in types), is_hot=True)
        return on_device(block.arrays, block.weights, jax.device_put(np.int64(rows.start), block.device), count)
    arrays, weights = [array[rows] for array in block.arrays], None
    if block.weights is not None:
        arrays = replace_weightless(arrays, block.weights[rows])
        weights = padded(block.weights[rows], np.float64, capacity, chunk)
        count *= weights[:count].any()
    flat, offsets = [], []
    for whole, array, kind in zip(block.arrays, arrays, types, strict=True):
        width = kind.size // chunk
        length = (capacity + ALIGNMENT) * width
        # Rows are read in place if an aligned window of the full length, within the array, covers them.
        first = min(rows.start * width, whole.size - length)
        first -= (whole.ctypes.data + first * whole.itemsize) % ALIGNMENT // whole.itemsize
        offset = rows.start * width - first
        is_stored_right = whole.flags.c_contiguous and whole.dtype == kind.dtype and np.may_share_memory(whole, array)
        if is_stored_right and count % chunk == 0 and first >= 0 and offset + count * width <= length:
            flat.append(whole.reshape(-1)[first : first + length])
        else:
            flat.append(padded(array, kind.dtype, capacity + ALIGNMENT, chunk).reshape(-1))
            offset = 0
        offsets.append(offset)
    return Slab(flat, weights, np.array(offsets, np.int32), count)


def padded(rows: np.ndarray, dtype: DTypeLike, capacity: int, chunk: int) -> np.ndarray:
    """An aligned copy with room for `capacity` rows. Only the chunks that hold rows are filled and may be read."""
    slab = aligned_empty((capacity, *rows.shape[1:]), dtype)
    slab[: len(rows)] = rows
    slab[len(rows) : len(rows) + -len(rows) % chunk] = rows[0]
    return slab


def _stage_on_device(
    capacity: int,
    dtypes: Sequence[np.dtype],
    arrays: Sequence[Array],
    weights: Array | None,
    start: Array,
    count: Array,
) -> Slab:
    """The slab of `count` rows from `start` on, filled up to `capacity` with copies of the last."""
    source = start + jnp.minimum(jnp.arange(capacity), count - 1)
    arrays = [array[source].astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    if weights is not None:
        weights = weights[source].astype(float)
        arrays, count = replace_weightless(arrays, weights), count * weights.any()
    return Slab([array.ravel() for array in arrays], weights, jnp.zeros(len(arrays), np.int32), count)


def shards(arrays: Sequence[Array], weights: Array | None) -> list[RowBlock]:
    """The blocks of this process: one for each device that holds a share of the rows, or one on the host."""
    everything = [*arrays, *([] if weights is None else [weights])]
    on_devices = [array for array in everything if isinstance(array, jax.Array) and not _is_on_host(array)]
    if not on_devices:
        return [RowBlock([np.asarray(array) for array in arrays], None if weights is None else np.asarray(weights))]
    leader = max(on_devices, key=lambda array: len({shard.index[0].start for shard in array.global_shards}))
    homes = {
        shard.index[0].indices(len(leader))[:2]: shard.device
        for shard in leader.addressable_shards
        if _answers_for_rows(shard)
    }
    blocks = []
    for (start, stop), device in sorted(homes.items()):
        local = [_rows_on(device, array, start, stop) for array in everything]
        blocks.append(RowBlock(local[: len(arrays)], None if weights is None else local[-1], start, None, device))
    return blocks


def _is_on_host(array: jax.Array) -> bool:
    """Whether an array is read on the host: it is there, or on one accelerator in a fit that is too small for it."""
    is_whole = len(array.devices()) == 1 and array.is_fully_addressable
    return is_whole and (on_cpu(*array.devices()) or not policy().is_accelerated())


def _answers_for_rows(shard: Any) -> bool:
    """Whether this is the one shard that answers for its rows, among replicas and column blocks."""
    return shard.replica_id == 0 and not any(axis.start for axis in shard.index[1:])


def _rows_on(device: Any, array: Array, start: int, stop: int) -> Array:
    """Rows `start` to `stop` on a device: from a shard that is already there, or else copied."""
    for shard in array.addressable_shards if isinstance(array, jax.Array) else ():
        first, last, _ = shard.index[0].indices(len(array))
        if shard.device == device and first <= start and stop <= last and shard.data.shape[1:] == array.shape[1:]:
            return shard.data if (first, last) == (start, stop) else shard.data[start - first : stop - first]
    return jax.device_put(np.asarray(array)[start:stop].view(), device)
