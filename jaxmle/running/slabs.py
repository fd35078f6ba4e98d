"""Cut rows into slabs of one shape, so that one small compiled program serves data of any length."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.problem.weights import replace_weightless
from jaxmle.running.compiled import compiled

ALIGNMENT = 64  # JAX takes a host array that starts on this boundary without copying it.


class Block(NamedTuple):
    """Consecutive rows as they are stored: all of an array, one shard of it, or one batch of a stream."""

    arrays: Sequence[Array]
    weights: Array | None
    first_row: int = 0
    batch: int | None = None
    device: Any = None  # where the arrays are, if not on the host

    def __len__(self) -> int:
        return len(self.arrays[0])

    def rows(self, which: slice | np.ndarray) -> "Block":
        """Some of the rows, on the host."""
        arrays, weights = jax.tree.map(lambda array: np.asarray(array[which]), (self.arrays, self.weights))
        return Block(
            arrays, weights, self.first_row + (which.start or 0 if isinstance(which, slice) else 0), self.batch
        )

    def place(self, row: int) -> str:
        return (
            f"row {self.first_row + row}" if self.batch is None else f"batch {self.batch}, row {self.first_row + row}"
        )


class Slab(NamedTuple):
    """Rows padded to the capacity. Those past `count` repeat a real row and carry no weight."""

    arrays: Sequence[Array]
    weights: Array | None
    count: Array


def spans(block: Block, capacity: int, workers: int) -> Iterator[tuple[Block, slice]]:
    """Even stretches of at most `capacity` rows, enough for every worker unless that would make them tiny."""
    count = -(-len(block) // capacity)
    if 4 * len(block) >= capacity * workers:
        count += -count % workers
    size = -(-len(block) // count)
    return ((block, slice(start, min(start + size, len(block)))) for start in range(0, len(block), size))


def stage(block: Block, rows: slice, types: Sequence[Any], capacity: int, chunk: int) -> Slab:
    """Copy a stretch of rows into a slab of the working types. A shard's rows stay on their device."""
    count = rows.stop - rows.start
    if block.device is not None:
        dtypes = tuple(kind.dtype for kind in types)
        return compiled(_stage_on_device, capacity, dtypes, len(block))(
            block.arrays, block.weights, np.int64(rows.start), np.int32(count)
        )
    arrays, weights = [array[rows] for array in block.arrays], None
    if block.weights is not None:
        arrays = replace_weightless(arrays, block.weights[rows])
        weights = padded(block.weights[rows], np.float64, capacity, chunk)
        count *= bool(weights[:count].any())
    return Slab(
        [padded(array, kind.dtype, capacity, chunk) for array, kind in zip(arrays, types, strict=True)],
        weights,
        np.int32(count),
    )


def padded(rows: np.ndarray, dtype: Any, capacity: int, chunk: int) -> np.ndarray:
    """An aligned copy with room for `capacity` rows. Only the chunks that hold rows are filled and may be read."""
    size = capacity * math.prod(rows.shape[1:]) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    slab = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(capacity, *rows.shape[1:])
    slab[: len(rows)] = rows
    slab[len(rows) : len(rows) + -len(rows) % chunk] = rows[0]
    return slab


def _stage_on_device(
    capacity: int,
    dtypes: tuple[Any, ...],
    _: int,
    arrays: Sequence[Array],
    weights: Array | None,
    start: Array,
    count: Array,
) -> Slab:
    source = start + jnp.minimum(jnp.arange(capacity), count - 1)
    arrays = [array[source].astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    if weights is None:
        return Slab(arrays, None, count)
    weights = weights[source].astype(float)
    return Slab(replace_weightless(arrays, weights), weights, count * weights.any())


def shards(arrays: Sequence[Array], weights: Array | None) -> list[Block]:
    """The blocks of this process: one for each device that holds a share of the rows, or one on the host."""
    everything = [*arrays, *([] if weights is None else [weights])]
    on_devices = [array for array in everything if isinstance(array, jax.Array) and not _is_on_host(array)]
    if not on_devices:
        return [Block([np.asarray(array) for array in arrays], None if weights is None else np.asarray(weights))]
    leader = max(on_devices, key=lambda array: len({shard.index[0].start for shard in array.global_shards}))
    homes = {
        shard.index[0].indices(len(leader))[:2]: shard.device
        for shard in leader.addressable_shards
        if _owns_rows(shard)
    }
    blocks = []
    for (start, stop), device in sorted(homes.items()):
        local = [_rows_on(device, array, start, stop) for array in everything]
        blocks.append(Block(local[: len(arrays)], None if weights is None else local[-1], start, None, device))
    return blocks


def _is_on_host(array: jax.Array) -> bool:
    return len(array.devices()) == 1 and array.is_fully_addressable and next(iter(array.devices())).platform == "cpu"


def _owns_rows(shard: Any) -> bool:
    """Whether this is the one shard that answers for its rows, among replicas and column blocks."""
    return shard.replica_id == 0 and not any(axis.start for axis in shard.index[1:])


def _rows_on(device: Any, array: Array, start: int, stop: int) -> Array:
    for shard in array.addressable_shards if isinstance(array, jax.Array) else ():
        first, last, _ = shard.index[0].indices(len(array))
        if shard.device == device and first <= start and stop <= last and shard.data.shape[1:] == array.shape[1:]:
            return shard.data if (first, last) == (start, stop) else shard.data[start - first : stop - first]
    return jax.device_put(np.asarray(array)[start:stop].view(), device)
