"""Rewrite the batches of factorizations in a finished program, so that the CPU's LAPACK neither crawls nor hangs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jaxmle.numerics.linalg import LARGEST_UNROLLED
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.effects import CALLBACKS, in_double_precision
from jaxmle.tracing.equations import as_call, rewritten

FEWEST_TO_UNROLL = 32
# JAX 0.10 hands a batch of matrices with this much arithmetic to its thread pool, and waits for it on that same pool.
# Once every thread waits, the program hangs.
SERIAL_WORK = 200_000 if jax.__version_info__ < (0, 11, 2) else 2**62
# At least the arithmetic of each factorization, in units of rows times columns times the longer of the two.
_LAPACK_WORK = {"cholesky": 1, "lu": 1, "triangular_solve": 1, "qr": 4, "tridiagonal_solve": 8}
_LAPACK_WORK |= dict.fromkeys(["eig", "eigh", "svd"], 32)


def with_safe_batches(jaxpr: Jaxpr) -> Jaxpr:
    """On a CPU, unroll or cut the large batches of factorizations, and keep callbacks in double precision."""
    return rewritten(jaxpr, _in_safe_batches) if on_cpu() else jaxpr


def _in_safe_batches(equation: JaxprEqn) -> JaxprEqn | None:
    """Return the replacement for a callback or a factorization, and None for any other equation."""
    if (name := equation.primitive.name) in CALLBACKS:
        return in_double_precision(equation)
    if name not in _LAPACK_WORK:
        return None
    params = equation.params
    types = [atom.aval for atom in equation.invars]
    *batch, rows, columns = types[-1].shape
    is_real = types[0].dtype.kind == "f"
    size = max(types[0].shape[len(batch) :])
    largest_batch = max(
        1, (SERIAL_WORK - 1) // max(1, _LAPACK_WORK[name] * rows * columns * size * (1 if is_real else 4))
    )

    def in_pieces(*operands: jax.Array) -> Any:
        flat = [operand.reshape(-1, *operand.shape[len(batch) :]) for operand in operands]
        results = jax.lax.map(
            lambda matrices: equation.primitive.bind(*matrices, **params), flat, batch_size=largest_batch
        )
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    replacement: Callable[..., Any] = in_pieces
    if name == "triangular_solve" and is_real and 0 < size <= LARGEST_UNROLLED and math.prod(batch) >= FEWEST_TO_UNROLL:
        replacement = partial(_substitute, **params)
    elif math.prod(batch) <= largest_batch:
        return equation
    return as_call(equation, replacement)


def _substitute(
    a: jax.Array, b: jax.Array, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> jax.Array:
    """Solve a batch of small triangular systems a row at a time. The arguments are `triangular_solve`'s."""
    a, lower = (a.mT, not lower) if transpose_a == left_side else (a, lower)
    rows = b if left_side else b.mT
    solved: dict[int, jax.Array] = {}
    for k in range(a.shape[-1])[:: 1 if lower else -1]:
        rest = rows[..., k, :] - sum(a[..., k, j, None] * known for j, known in solved.items())
        solved[k] = rest if unit_diagonal else rest / a[..., k, k, None]
    return jnp.stack([solved[k] for k in sorted(solved)], -2 if left_side else -1)
