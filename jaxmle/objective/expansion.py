"""The term that follows Laplace's in the expansion of a marginal log-likelihood, for latents in small blocks.

Let x be coordinates in which a block's information at the mode is the identity, and f the derivatives of the joint
log-likelihood in x. The term is f_iijj / 8 + f_iik f_jjk / 8 + f_ijk f_ijk / 12, summed over the indices (Shun and
McCullagh, 1995). Those come from differences of the information, so nothing new is traced.
"""

import numpy as np

from jaxmle.linalg.blocks import Partition
from jaxmle.numerics.linalg import identity, inverse_root, matmul, transpose
from jaxmle.objective.hessian import Pattern
from jaxmle.objective.laplace import SparseLaplace

# The step of the differences in t, in standard errors. That in x is 1, so that they see what the integral sees.
_STEP = 0.01


def next_term(laplace: SparseLaplace, pattern: Pattern, blocks: Partition, t: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The term for each block, in shape (blocks,), at the parameters `t` and the mode `u`."""
    rows, columns, members = pattern.sources % pattern.size, pattern.columns, blocks.members
    width, count = members.shape

    def information(u: np.ndarray) -> np.ndarray:
        half = np.eye(width)[..., None] * (members == len(u)) / 2  # Padding is standard normal.
        half[blocks.place[rows], blocks.place[columns], blocks.block[rows]] = laplace.expand(t, u)[2] / 2
        return half + transpose(half)

    root, total = inverse_root(information(u)), np.zeros(count)
    for axis in root[blocks.place, :, blocks.block].T:
        up, down = (matmul(transpose(root), matmul(information(u + sign * axis), root)) for sign in (1, -1))
        third, fourth = (down - up) / 2, 2 * identity(up) - up - down
        total += (np.trace(fourth) + np.trace(third) ** 2) / 8 + (third**2).sum((0, 1)) / 12
    return total


def next_term_slopes(
    laplace: SparseLaplace, pattern: Pattern, blocks: Partition, t: np.ndarray, u: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`next_term`, and its slopes along the columns of `root`, in shape (columns, blocks), with the mode following."""
    here, path = next_term(laplace, pattern, blocks, t, u), laplace.conditional(t, u)[1]
    moved = [next_term(laplace, pattern, blocks, t + step, u + step @ path) for step in _STEP * root.T]
    return here, (np.array(moved) - here) / _STEP
