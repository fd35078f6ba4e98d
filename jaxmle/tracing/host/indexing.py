"""Gathers and scatters in NumPy: JAX's general forms of `x[index]` and `x.at[index]`.

Each index vector names the start of a *window*, a block of the operand. Every operation reduces to one index into the
operand's indexed axes, laid end to end. Arrays have a last axis of lanes; see `tracing.host`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from jaxmle.tracing.host.shapes import Shape, in_step, stretch


class Windows(NamedTuple):
    """Where windows lie in an operand that has been transposed to `indexed + others`."""

    indexed: list[int]  # the operand's axes that the index runs over; the lanes are the last, if the indices have any
    others: list[int]
    wide: list[int]  # the indexed axes along which a window has several elements, or none
    index: np.ndarray  # type: ignore[assignment]  # (*batch, lanes, *wide)
    is_inside: np.ndarray  # (*batch, lanes), or True


def _windows(
    shape: Shape, indices: np.ndarray, sizes: Shape, axes: Shape, batched: Shape, index_batched: Shape
) -> Windows:
    """Locate the windows of these `sizes` in an operand of this `shape`, which includes the lanes.

    The columns of `indices` address the operand's `axes`. Its axes `batched` pair with the axes `index_batched` of the
    indices. A window that sticks out is moved back inside.
    """
    batch = (*indices.shape[:-2], indices.shape[-1])
    starts, is_inside = {}, np.array(True)
    for column, axis in enumerate(axes):
        start, last = indices[..., column, :], shape[axis] - sizes[axis]
        if start.size and (start.min() < 0 or start.max() > last):
            is_inside = is_inside & (start >= 0) & (start <= last)
            start = np.clip(start, 0, min(last, np.iinfo(start.dtype).max))
        starts[axis] = start.astype(np.intp, copy=False)
    pairs = [*zip(batched, index_batched, strict=True), *[(len(sizes), len(batch) - 1)] * (batch[-1] > 1)]
    for axis, index_axis in pairs:
        starts[axis] = np.arange(shape[axis]).reshape(-1, *[1] * (len(batch) - 1 - index_axis))
    indexed = sorted(starts)
    wide = [axis for axis in indexed if axis < len(sizes) and sizes[axis] != 1]
    index = None
    for axis in indexed:
        place = starts[axis].reshape(*starts[axis].shape, *[1] * len(wide))
        if axis in wide:
            place = place + np.arange(sizes[axis]).reshape(-1, *[1] * (len(wide) - 1 - wide.index(axis)))
        index = place if index is None else index * shape[axis] + place
    full = (*batch, *(sizes[axis] for axis in wide))
    index = stretch(np.zeros(1, np.intp) if index is None else index, full[:-1], full[-1])
    return Windows(indexed, [axis for axis in range(len(shape)) if axis not in starts], wide, index, is_inside)


def _order(windows: Windows, window_axes: Shape, dropped: Shape, rank: int) -> tuple[list[int], list[int]]:
    """The axes of a gather's result in the order in which the index yields them, and the operand's axes there."""
    lane = len(windows.indexed) + len(windows.others) - 1
    of_operand = dict(zip((axis for axis in range(lane) if axis not in dropped), window_axes, strict=True))
    of_operand[lane] = rank
    narrow = [axis for axis in windows.indexed if axis not in windows.wide and axis != lane]
    axes = [lane] * (lane in windows.indexed) + windows.wide + windows.others + narrow
    batch = [axis for axis in range(rank) if axis not in window_axes]
    return batch + [of_operand[axis] for axis in axes if axis in of_operand], [a for a in axes if a in of_operand]


def _gather(
    x: np.ndarray,
    indices: np.ndarray,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: GatherScatterMode,
    fill_value: Any,
) -> np.ndarray:
    offsets, collapsed, axes, batched, index_batched = dimension_numbers
    windows = _windows(x.shape, indices, slice_sizes, axes, batched, index_batched)
    x = x[tuple(slice(None if axis in windows.indexed else size) for axis, size in enumerate(slice_sizes))]
    table = x.transpose(windows.indexed + windows.others)
    count = len(windows.indexed)
    gathered = table.reshape(math.prod(table.shape[:count]), *table.shape[count:]).take(windows.index, 0)
    if mode == GatherScatterMode.FILL_OR_DROP and not windows.is_inside.all():
        gathered[~windows.is_inside] = fill_value

    sizes = (*slice_sizes, max(x.shape[-1], indices.shape[-1]))
    order, operand_axes = _order(windows, offsets, (*collapsed, *batched), indices.ndim - 2 + len(offsets))
    return gathered.reshape(*indices.shape[:-2], *(sizes[axis] for axis in operand_axes)).transpose(np.argsort(order))


def _scatter(
    combine: np.ufunc | None,
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
) -> np.ndarray:
    """Write `updates` into a copy of `x`, or merge them with its elements by `combine` if that is given."""
    window_axes, inserted, axes, batched, index_batched = dimension_numbers
    lanes = max(x.shape[-1], indices.shape[-1], updates.shape[-1])
    x, updates = stretch(x, x.shape[:-1], lanes), stretch(updates, updates.shape[:-1], lanes)
    lengths = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in inserted or axis in batched else next(lengths) for axis in range(x.ndim - 1)]
    windows = _windows(x.shape, indices, sizes, axes, batched, index_batched)

    # `ufunc.at` is quick only on a vector.
    arranged = windows.indexed + windows.others
    result, places = np.array(x.transpose(arranged), order="C"), windows.index
    for axis in windows.others:
        if x.shape[axis] != 1:
            places = places[..., None] * x.shape[axis] + np.arange((*sizes, lanes)[axis])
    updates = updates.transpose(_order(windows, window_axes, (*inserted, *batched), updates.ndim - 1)[0])
    updates = updates.reshape(places.shape)
    if mode != GatherScatterMode.CLIP and not windows.is_inside.all():
        places, updates = places[windows.is_inside], updates[windows.is_inside]
    if combine is None:
        result.reshape(-1)[places.ravel()] = updates.ravel()
    else:
        combine.at(result.reshape(-1), places.ravel(), updates.ravel())
    return result.transpose(np.argsort(arranged).tolist())


def _shared_window(x: np.ndarray, starts: Sequence[np.ndarray], sizes: Shape) -> tuple[slice, ...] | None:
    """The slices of a window that starts at the same place in all lanes, or None if it may not."""
    if any(len(start) > 1 for start in starts):
        return None
    firsts = (max(0, min(start.item(), n - size)) for start, n, size in zip(starts, x.shape, sizes, strict=False))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(x: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
    if (window := _shared_window(x, starts, slice_sizes)) is not None:
        return x[window]
    every = tuple(range(len(starts)))
    numbers = GatherDimensionNumbers(every, (), every)
    return _gather(x, np.stack(in_step(starts)), numbers, slice_sizes, GatherScatterMode.CLIP, None)


def _dynamic_update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    if (window := _shared_window(x, starts, update.shape[:-1])) is not None:
        result = np.array(in_step([x, update])[0])
        result[window] = update
        return result
    every = tuple(range(len(starts)))
    numbers = ScatterDimensionNumbers(every, (), every)
    return _scatter(None, x, np.stack(in_step(starts)), update, numbers, GatherScatterMode.CLIP)


INDEXING: dict[str, Callable[..., np.ndarray]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, np.add),
    "scatter-max": partial(_scatter, np.maximum),
    "scatter-min": partial(_scatter, np.minimum),
    "scatter-mul": partial(_scatter, np.multiply),
    "scatter-sub": partial(_scatter, np.subtract),
}
