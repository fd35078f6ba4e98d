"""Operations that move elements, or combine them along an axis, in NumPy. Arrays have a last axis of lanes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Shape = Sequence[int]


def stretch(x: np.ndarray, shape: Shape, lanes: int = 0) -> np.ndarray:
    """Broadcast `x` to `(*shape, lanes)`. By default it keeps its number of lanes."""
    full = (*shape, lanes or x.shape[-1])
    return x if x.shape == full else x.reshape(full) if x.size == math.prod(full) else np.broadcast_to(x, full)


def in_step(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Broadcast the values to a common number of lanes."""
    lanes = max(x.shape[-1] for x in values)
    return [stretch(x, x.shape[:-1], lanes) for x in values]


def _reshape(x: np.ndarray, new_sizes: Shape, dimensions: Shape | None) -> np.ndarray:
    return (x if dimensions is None else x.transpose(*dimensions, -1)).reshape(*new_sizes, x.shape[-1])


def _slice(x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _split(x: np.ndarray, sizes: Shape, axis: int) -> list[np.ndarray]:
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Sequence[Shape]) -> np.ndarray:
    """Pad each axis before, after and between its elements. Negative padding cuts."""
    shape, places, kept = [], [], []
    for length, (low, high, interior) in zip(x.shape, padding_config, strict=False):
        span = length + interior * max(0, length - 1)
        shape.append(max(low, 0) + span + max(high, 0))
        places.append(slice(max(low, 0), max(low, 0) + span, interior + 1))
        kept.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    padded = np.full((*shape, max(x.shape[-1], value.shape[-1])), value, x.dtype)
    padded[tuple(places)] = x
    return padded[tuple(kept)]


def _iota(dtype: np.dtype, shape: Shape, dimension: int) -> np.ndarray:
    return stretch(np.arange(shape[dimension], dtype=dtype).reshape(-1, *[1] * (len(shape) - dimension)), shape)


def _extreme(ufunc: np.ufunc) -> Callable[..., np.ndarray]:
    def reduce(x: np.ndarray, axes: Shape) -> np.ndarray:
        return ufunc.reduce(x, axes, initial=_range(x.dtype)[ufunc is np.minimum])

    return reduce


def _range(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _sum(x: np.ndarray, axes: Shape) -> np.ndarray:
    """Sum over axes. `einsum` is quicker along a short last axis, such as the components of a mixture."""
    if x.shape[-1] == 1 and x.ndim > 2 and 1 < x.shape[-2] < 16 and x.size > 256:
        return np.einsum(x, list(range(x.ndim)), [k for k in range(x.ndim) if k not in axes])
    return np.add.reduce(x, tuple(axes), x.dtype)


def _running(ufunc: np.ufunc) -> Callable[..., np.ndarray]:
    def accumulate(x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
        order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
        return ufunc.accumulate(x[order], axis, x.dtype)[order]

    return accumulate


def _sort(*values: np.ndarray, dimension: int, num_keys: int) -> list[np.ndarray]:
    arrays = in_step(values)
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in arrays]


SHAPES: dict[str, Callable[..., Any]] = {
    "argmax": lambda x, axes, index_dtype: x.argmax(axes[0]).astype(index_dtype),
    "argmin": lambda x, axes, index_dtype: x.argmin(axes[0]).astype(index_dtype),
    "concatenate": lambda *values, dimension: np.concatenate(in_step(values), dimension),
    "cumlogsumexp": _running(np.logaddexp),
    "cummax": _running(np.maximum),
    "cummin": _running(np.minimum),
    "cumprod": _running(np.multiply),
    "cumsum": _running(np.add),
    "empty": lambda dtype, shape: np.zeros((*shape, 1), dtype),
    "empty2": lambda dtype: np.zeros(1, dtype),
    "iota": _iota,
    "pad": _pad,
    "reduce_and": lambda x, axes: np.bitwise_and.reduce(x, axes, x.dtype),
    "reduce_max": _extreme(np.maximum),
    "reduce_min": _extreme(np.minimum),
    "reduce_or": lambda x, axes: np.bitwise_or.reduce(x, axes, x.dtype),
    "reduce_prod": lambda x, axes: np.multiply.reduce(x, axes, x.dtype),
    "reduce_sum": _sum,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "sort": _sort,
    "split": _split,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *values, axis: np.stack(in_step(values), axis),
    "tile": lambda x, reps: np.tile(x, (*reps, 1)),
    "transpose": lambda x, permutation: x.transpose(*permutation, -1),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
