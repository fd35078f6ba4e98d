"""List the single multiplications in a matrix product or a convolution.

Each function takes an operation, the shapes of its two operands and the shape of its result. It returns three integer
arrays of one shape, with an entry for each multiplication: the position of its left factor, that of its right factor,
and that of the sum it goes into. Positions count the elements of an array in C order.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxmle.tracing.links import Shape, positions, require_few
from jaxmle.tracing.program import Op


def of_dot(op: Op, shapes: Sequence[Shape], _: Shape) -> Sequence[np.ndarray]:
    sides = []
    for shape, summed, batch in zip(shapes, *op.params["dimension_numbers"], strict=True):
        groups = batch, [axis for axis in range(len(shape)) if axis not in (*summed, *batch)], summed
        ordered = positions(shape).transpose([axis for group in groups for axis in group])
        sides.append(ordered.reshape([math.prod(shape[axis] for axis in group) for group in groups]))
    sums = positions((*sides[0].shape[:2], sides[1].shape[1], 1))
    require_few(sums.size * sides[0].shape[2] / 4, sums.size + sides[0].size + sides[1].size)
    return np.broadcast_arrays(sides[0][:, :, None], sides[1][:, None], sums)


def of_convolution(op: Op, shapes: Sequence[Shape], result: Shape) -> Sequence[np.ndarray]:
    """Convolve the numbers of the larger side's elements with each single element of the smaller. Padding is -1."""
    order = 1 if math.prod(shapes[0]) <= math.prod(shapes[1]) else -1
    (small, large), size = shapes[::order], math.prod(result)
    count = math.prod(small)
    require_few(count * max(size, count) / 4, size + math.prod(large))
    plain = op._replace(params=op.params | {"preferred_element_type": None})
    singles = np.eye(count).reshape(count, *small)
    met = jax.jit(jax.vmap(lambda one, numbers: plain.bind(*(one, numbers)[::order])[0], (0, None)))(
        singles, positions(large) + 1.0
    )
    sides = positions((count, 1)), np.rint(np.asarray(met)).astype(np.int32).reshape(count, size) - 1
    return np.broadcast_arrays(*sides[::order], positions((size,)))


PRODUCTS = {"dot_general": of_dot, "conv_general_dilated": of_convolution}
