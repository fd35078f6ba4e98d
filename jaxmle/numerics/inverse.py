"""The inverse and log-determinant of a positive definite matrix, at a third of the usual cost if large."""

import jax
import jax.numpy as jnp

from jaxmle.numerics.linalg import inverse_root

_LEAF = 320


def invert(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """NaN unless `matrix` is positive definite."""
    logdet, root = _inverse_root(matrix)
    return logdet, _square(root)


def _inverse_root(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse of the Cholesky factor. Halving turns the work into matrix products that skip most zeros."""
    if len(matrix) <= _LEAF:
        root = inverse_root(matrix).T
        return -2 * jnp.log(jnp.diag(root)).sum(), root
    h = len(matrix) // 2
    head_logdet, head = _inverse_root(matrix[:h, :h])
    below = matrix[h:, :h] @ head.T
    tail_logdet, tail = _inverse_root(matrix[h:, h:] - below @ below.T)
    return head_logdet + tail_logdet, jnp.block([[head, jnp.zeros_like(below.T)], [-tail @ (below @ head), tail]])


def _square(root: jax.Array) -> jax.Array:
    """root' root, for a lower triangle."""
    if len(root) <= _LEAF:
        return root.T @ root
    h = len(root) // 2
    head, below, tail = root[:h, :h], root[h:, :h], root[h:, h:]
    corner = tail.T @ below
    return jnp.block([[_square(head) + below.T @ below, corner.T], [corner, _square(tail)]])
