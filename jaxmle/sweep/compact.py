"""Arrays that keep length 1 along every axis on which they do not vary, and sums of their products.

As in `tracing.host`, an array has one more axis than its value in the program, at the end. NumPy is quick only if the
axis that runs along memory is long, so results are laid out with their longest axis there, wherever that stands.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Shape = tuple[int, ...]

ONE = np.ones(1)
# Arrays of fewer numbers are left in whatever order they have.
FEWEST_ARRANGED = 512
# A product of fewer multiplications does not repay a call of BLAS.
FEWEST_MULTIPLIED = 256


def compact(x: np.ndarray) -> np.ndarray:
    """The array without the repeats that broadcasting made."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides)] if 0 in x.strides else x


def lifted(x: np.ndarray, ndim: int) -> np.ndarray:
    """The array with as many leading axes added as broadcasting would add."""
    return x if x.ndim == ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def joint_shape(*shapes: Shape) -> Shape:
    """The shape to which arrays of these shapes broadcast."""
    ndim = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True)))


def on_axes(x: np.ndarray, axes: Sequence[int | None], rank: int) -> np.ndarray:
    """Move each axis of a value to its place in `axes`, among `rank` axes. One of length 1 may have the place None."""
    x, shape = lifted(x, len(axes) + 1), [1] * rank
    for place, length in zip(axes, x.shape, strict=False):
        if place is not None:
            shape[place] = length
    order = sorted(range(len(axes)), key=lambda axis: axes[axis] or 0)
    return x.transpose(*order, -1).reshape(*shape, x.shape[-1])


@lru_cache(1024)
def memory_order(shape: Shape) -> tuple[Shape, Shape]:
    """The axes from the slowest in memory to the quickest, and the inverse of that permutation."""
    longest = max(reversed(range(len(shape))), key=shape.__getitem__)
    order = (*(axis for axis in (len(shape) - 1, *range(len(shape) - 1)) if axis != longest), longest)
    return order, tuple(np.argsort(order).tolist())


def laid_out(flat: np.ndarray, shape: Shape) -> np.ndarray:
    """View a vector as an array of this shape, in the order of `memory_order`."""
    order, inverse = memory_order(shape)
    return flat.reshape([shape[axis] for axis in order]).transpose(inverse)


def arranged(x: np.ndarray) -> np.ndarray:
    """The array, copied if need be so that its longest axis runs along memory."""
    if x.size < FEWEST_ARRANGED:
        return x
    order, inverse = memory_order(x.shape)
    return x if x.strides[order[-1]] == x.itemsize else np.ascontiguousarray(x.transpose(order)).transpose(inverse)


def times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a is ONE or b is ONE:
        return b if a is ONE else a
    if a.size * b.size < FEWEST_ARRANGED or a.shape == b.shape or a.size == 1 or b.size == 1:
        return a * b
    shape = joint_shape(a.shape, b.shape)
    return np.multiply(a, b, out=laid_out(np.empty(math.prod(shape)), shape))


def total(factors: Sequence[np.ndarray], full: Shape, kept: Shape) -> np.ndarray:
    """Sum the product of the factors, which stands for an array of shape `full`, over the axes where `kept` has 1."""
    kept = (1,) * (len(full) - len(kept)) + kept
    axes = [axis for axis, (length, left) in enumerate(zip(full, kept, strict=True)) if length > left == 1]
    arrays = [lifted(x, len(full)) for x in factors if x is not ONE]
    if (repeats := math.prod(full[axis] for axis in axes if all(x.shape[axis] == 1 for x in arrays))) > 1:
        arrays.append(np.full((1,) * len(full), float(repeats)))
    while arrays:
        for k, x in enumerate(arrays):
            if alone := [axis for axis in axes if x.shape[axis] > 1 == sum(y.shape[axis] > 1 for y in arrays)]:
                arrays[k] = x.sum(tuple(alone), keepdims=True)
        if len(arrays) == 1:
            return arrays[0]
        if len(arrays) == 2:
            shared = tuple(axis for axis in axes if arrays[0].shape[axis] > 1)
            return _contracted(arrays[0], arrays[1], shared) if shared else times(*arrays)
        pairs = ((i, j) for j in range(len(arrays)) for i in range(j))
        i, j = min(pairs, key=lambda pair: math.prod(joint_shape(*(arrays[k].shape for k in pair))))
        arrays[i] = times(arrays[i], arrays.pop(j))
    return ONE


def _contracted(a: np.ndarray, b: np.ndarray, axes: Shape) -> np.ndarray:
    """The sum of a b over some axes along which both vary, as a batch of matrix products where that is quicker."""
    if a.size < b.size:
        a, b = b, a
    # In the larger operand's own order, its axes merge without a copy.
    order = sorted(range(a.ndim), key=lambda axis: -abs((a if a.shape[axis] > 1 else b).strides[axis]))
    summed = [axis for axis in order if axis in axes]
    batch = [axis for axis in order if axis not in axes and a.shape[axis] == b.shape[axis]]
    left, right = ([axis for axis in order if x.shape[axis] > y.shape[axis]] for x, y in ((a, b), (b, a)))
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(joint_shape(a.shape, b.shape)))
    outer, length = [shape[axis] for axis in batch], math.prod(a.shape[axis] for axis in axes)
    if math.prod(outer) > 1 and math.prod(shape) * length < FEWEST_MULTIPLIED * math.prod(outer):
        result, labels = laid_out(np.empty(math.prod(shape)), shape), list(range(a.ndim))
        np.einsum(a, labels, b, labels, [k for k in labels if k not in axes], out=result.squeeze(axes))
        return result
    if memory_order(shape)[0][-1] in left:  # The longest axis of the result comes last.
        a, b, left, right = b, a, right, left
    rows = a.transpose(*batch, *left, *summed, *right).reshape(*outer, -1, length)
    columns = b.transpose(*batch, *right, *summed, *left).reshape(*outer, -1, length)
    order = [*batch, *left, *right, *summed]
    product = (rows @ columns.mT).reshape([shape[axis] for axis in order])
    return product.transpose([order.index(axis) for axis in range(a.ndim)])
