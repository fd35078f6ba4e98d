"""Derivative rules for factorizations, so that JAX need not differentiate their steps.

The gradient of log det A in the entries of A is the inverse at those entries, and the Hessian is that inverse's change.
Both cost about one factorization (Takahashi, Fagan and Chen, 1973), however many entries there are.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.linalg import LARGEST_UNROLLED, inverse_root


def log_determinant(factor: Factor, entries: Array) -> Array:
    """`factor.logdet`, with two derivatives in the `entries` that were factorized. The factor itself is a constant."""
    return _log_determinant(factor.plan, factor.numbers, entries)


def weighted_log_determinant(factor: Factor, entries: Array, value: Array, weights: Array) -> Array:
    """`value`, a weighted sum of the log det of independent blocks, with two derivatives in the `entries`.

    `weights` has the weight of each entry's block.
    """
    return _weighted_log_determinant(factor.plan, factor.numbers, entries, value, weights)


def solve(factor: Factor, times: Callable[[Array], Array], side: Array) -> Array:
    """A⁻¹ `side`, with derivatives of every order. `times` multiplies by A, of which `factor` is a constant factor."""
    return jax.lax.custom_linear_solve(times, side, lambda _, vector: factor.solve(vector), symmetric=True)


@jax.custom_jvp
def cholesky_and_inverse(matrices: Array) -> tuple[Array, Array]:
    """The lower Cholesky factor of each dense matrix along the first axis, and the factor's inverse.

    The derivatives are products alone, and LAPACK gets one matrix at a time, since JAX 0.10 can deadlock on a batch.
    """
    if matrices.shape[-1] <= LARGEST_UNROLLED:
        root = jnp.moveaxis(inverse_root(jnp.moveaxis(matrices, 0, -1)), -1, 0)
        return jnp.tril(matrices @ root), root.mT

    @jax.custom_batching.sequential_vmap
    def of_one(matrix: Array) -> tuple[Array, Array]:
        lower = jnp.linalg.cholesky(matrix)
        return lower, jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(lower)), lower=True)

    return jax.vmap(of_one)(matrices)


@cholesky_and_inverse.defjvp
def _cholesky_change(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """dL = L Φ, where Φ is the lower triangle of L⁻¹ dA L⁻ᵀ with its diagonal halved."""
    lower, inverse = cholesky_and_inverse(*primals)
    size = lower.shape[-1]
    triangle = inverse @ tangents[0] @ inverse.mT * (np.tri(size) - np.eye(size) / 2)[None]
    return (lower, inverse), (lower @ triangle, -triangle @ inverse)


@jax.custom_jvp
def _log_determinant(plan: Plan, numbers: Array, entries: Array) -> Array:
    return Factor(plan, numbers).logdet


@_log_determinant.defjvp
def _log_determinant_change(primals: tuple[Plan, Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _log_determinant(*primals), (_selected_inverse(*primals) * tangents[2]).sum()


@jax.custom_jvp
def _weighted_log_determinant(plan: Plan, numbers: Array, entries: Array, value: Array, weights: Array) -> Array:
    return value


@_weighted_log_determinant.defjvp
def _weighted_change(
    primals: tuple[Plan, Array, Array, Array, Array], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    plan, numbers, entries, _, weights = primals
    value = _weighted_log_determinant(*primals)
    return value, (weights * _selected_inverse(plan, numbers, entries) * tangents[2]).sum()


@jax.custom_jvp
def _selected_inverse(plan: Plan, numbers: Array, entries: Array) -> Array:
    return Factor(plan, numbers).selected_inverse()


@_selected_inverse.defjvp
def _selected_inverse_change(primals: tuple[Plan, Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """A Hessian is symmetric. Posed as a symmetric solve, this one can be transposed even where NumPy computes it."""
    plan, numbers, entries = primals
    factor, entries = Factor(plan, numbers), _without_derivative(entries)
    factor.selected_inverse()  # The factor keeps it, so it must not first be computed in the solve's own trace.
    change = jax.lax.custom_linear_solve(
        lambda vector: entries * vector, tangents[2], lambda _, vector: factor.inverse_change(vector), symmetric=True
    )
    return _selected_inverse(*primals), change


@jax.custom_jvp
def _without_derivative(entries: Array) -> Array:
    """The `entries`, which raise if they are differentiated, so that no third derivative is silently wrong."""
    return entries


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError("A likelihood with effects integrated out has two derivatives here, and a third was asked for.")
