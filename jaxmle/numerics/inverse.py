"""The inverse and log-determinant of a positive definite matrix, at a third of the usual cost if large."""

import jax
import jax.numpy as jnp

from jaxmle.numerics.linalg import inverse_root

_LEAF = 320
# Past this size LAPACK starts threads of its own, which then spin and take the cores from XLA's.
_PANEL = 31


def invert(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """NaN unless `matrix` is positive definite."""
    logdet, root = _inverse_root(matrix)
    return logdet, _square(root)


def _inverse_root(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse of the Cholesky factor. Halving turns the work into matrix products that skip most zeros."""
    if len(matrix) <= _LEAF:
        root = _by_panels(matrix)
        return -2 * jnp.log(jnp.diag(root)).sum(), root
    h = len(matrix) // 2
    head_logdet, head = _inverse_root(matrix[:h, :h])
    below = matrix[h:, :h] @ head.T
    tail_logdet, tail = _inverse_root(matrix[h:, h:] - below @ below.T)
    return head_logdet + tail_logdet, jnp.block([[head, jnp.zeros_like(below.T)], [-tail @ (below @ head), tail]])


def _by_panels(matrix: jax.Array) -> jax.Array:
    """Forward elimination in place: the columns that are done hold the inverse factor's."""
    if len(matrix) <= _PANEL:
        return inverse_root(matrix).T
    panels = -(-len(matrix) // _PANEL)
    width = -(-len(matrix) // panels)
    index = jnp.arange(panels * width)

    def eliminate(k: jax.Array, work: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(work, k * width, width)
        pivot = inverse_root(jax.lax.dynamic_slice_in_dim(rows, k * width, width, axis=1)).T
        rows = jax.lax.dynamic_update_slice_in_dim(pivot @ rows, pivot, k * width, axis=1)
        later = index // width > k
        work = jnp.where(later[:, None] & (index // width == k), 0, work) - jnp.where(later, rows, 0).T @ rows
        return jax.lax.dynamic_update_slice_in_dim(work, jnp.where(later, 0, rows), k * width, axis=0)

    size = len(matrix)
    return jax.lax.fori_loop(0, panels, eliminate, jnp.eye(len(index)).at[:size, :size].set(matrix))[:size, :size]


def _square(root: jax.Array) -> jax.Array:
    """root' root, for a lower triangle."""
    if len(root) <= _LEAF:
        return root.T @ root
    h = len(root) // 2
    head, below, tail = root[:h, :h], root[h:, :h], root[h:, h:]
    corner = tail.T @ below
    return jnp.block([[_square(head) + below.T @ below, corner.T], [corner, _square(tail)]])
