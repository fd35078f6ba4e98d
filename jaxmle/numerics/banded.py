"""Block elimination of a symmetric block-tridiagonal matrix with a few shared columns.

A loop over single nodes would spend its time between steps, so the chain is cut into segments that are eliminated
side by side. The last node of each segment is spared, and joins the shared columns in a small dense matrix.
Arrays have the shape (rows, columns, steps, segments).
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.blocked import invert_blocks, product, summed_product
from jaxmle.numerics.linalg import transpose

MOST_SPARED = 96


def cut(nodes: int, width: int) -> tuple[int, int]:
    """The steps and the segments of a chain."""
    segments = max(1, min(MOST_SPARED // width, int(nodes**0.5) // 2))
    return max(2, -(-nodes // segments)), segments


def eliminate_chain(blocks: Array, onward: Array, side: Array, corner: Array) -> tuple[Array, Array]:
    """The log-determinant of what is eliminated, and the matrix on the spared nodes and then the shared columns.

    `blocks` is the diagonal, and `onward` couples each node to the next and `side` to the shared columns.
    """
    width, _, steps, segments = blocks.shape
    earlier = np.eye(segments, k=-1, dtype=blocks.dtype)

    def step(front: tuple[Array, ...], rows: tuple[Array, ...]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        (block, reach), (link, next_block, next_reach) = front, rows
        inverse = invert_blocks(block)[1]
        multiplier = product(transpose(link), inverse)
        return (next_block - product(multiplier, link), next_reach - product(multiplier, reach)), front

    # A node reaches back to the spared node before its segment, and out to the shared columns.
    back = transpose(onward[:, :, -1]) @ earlier.T
    reach = jnp.concatenate([jnp.pad(back[:, :, None], ((0, 0), (0, 0), (0, steps - 1), (0, 0))), side], axis=1)
    rows = [jnp.moveaxis(part, 2, 0) for part in (onward[:, :, :-1], blocks[:, :, 1:], reach[:, :, 1:])]
    (last, last_reach), fronts = jax.lax.scan(step, (blocks[:, :, 0], reach[:, :, 0]), tuple(rows))

    pivots, reach = (jnp.moveaxis(part, 0, 2).reshape(*part.shape[1:3], (steps - 1) * segments) for part in fronts)
    logdet, inverse = invert_blocks(pivots)
    weighted = product(inverse, reach)
    corner -= summed_product(reach[:, width:], weighted[:, width:])
    owed = product(transpose(reach[:, :width]), weighted).reshape(width, -1, steps - 1, segments).sum(2) @ earlier

    def spread(blocks: Array, places: Array) -> Array:
        return (blocks.transpose(2, 0, 1)[:, :, None] * places[:, None, :, None]).reshape(2 * (segments * width,))

    below = spread(last_reach[:, :width], earlier)
    spared = spread(last - owed[:, :width], np.eye(segments, dtype=blocks.dtype)) + below + below.T
    side = (last_reach[:, width:] - owed[:, width:]).transpose(2, 0, 1).reshape(len(spared), len(corner))
    return logdet, jnp.block([[spared, side], [side.T, corner]])
