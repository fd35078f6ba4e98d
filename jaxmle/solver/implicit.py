"""Differentiate through a maximum by the implicit function theorem, not through the loop that found it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmle.numerics.arrays import Array


def follow_maximum(gradient: Callable[[Array], Array], z: Array) -> Array:
    """Return `z` (p,), where `gradient` is zero, with derivatives of every order in whatever that closes over."""

    def solve(hessian_times: Callable[[Array], Array], vector: Array) -> Array:
        hessian = jax.jacfwd(hessian_times)(jnp.zeros_like(vector))
        scale = abs(jnp.diagonal(hessian)) ** -0.5
        return scale * jnp.linalg.solve(hessian * scale * scale[:, None], scale * vector)

    return jax.lax.custom_root(gradient, z, lambda _, root: root, solve) if len(z) else z
