"""Rewrite a program whose derivatives are all taken, so that it runs faster on a CPU.

XLA copies an exponential into every sum that uses it, and calls the C library for each logarithm.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxmle.numerics import logarithm
from jaxmle.numerics.arrays import Array, Flag, Tree
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.program import Op, Program, flatten

_VECTORIZED = {"log": logarithm.log, "log1p": logarithm.log1p}
FEWEST_TO_KEEP_APART = 8
# A product of matrices with up to this many long rows is quicker a row at a time.
NARROW = 8


def final_program(function: Callable[..., Any], *types: Any) -> tuple[Program, list[Array], Any]:
    """The program of a function that will not be differentiated, its constants, and the types of its results."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
    return *without_wrappers(closed), results


def without_wrappers(closed: ClosedJaxpr) -> tuple[Program, list[Array]]:
    """Return a jaxpr's program and constants, with custom derivatives and special functions spelled out."""
    program, constants = flatten(closed, inline=("custom_jvp_call",))
    if not any(op.name == "special" for op in program.ops):
        return program.without_repeats(), constants

    def spelled_out(op: Op, *values: Array) -> list[Array]:
        return [op.params["formula"](op.params["order"], *values)] if op.name == "special" else op.bind(*values)

    return without_wrappers(
        jax.make_jaxpr(lambda *given: program.run([*given, *constants], spelled_out))(*closed.in_avals)
    )


def run_tuned(program: Program, inputs: Sequence[Array], opaque_true: Flag) -> list[Array]:
    """Run a program inside a trace, with sums, narrow products and costly functions in forms that suit a CPU.

    `opaque_true` is a traced flag that is always true; see `apart`.
    """

    def apply(op: Op, *values: Array) -> list[Array]:
        if op.name == "reduce_sum" and len(op.params["axes"]) == np.ndim(values[0]) > 0 and values[0].dtype == float:
            return [values[0].ravel() @ jnp.ones(values[0].size)]  # XLA vectorizes a product, but not a reduction.
        if op.name == "dot_general" and _is_narrow_product(op, *values):  # XLA's product takes four times as long.
            return [jnp.stack([values[1] @ row for row in values[0]])]
        if (
            not op.facts.is_costly
            or jnp.result_type(values[0]) != np.float64
            or np.size(values[0]) < FEWEST_TO_KEEP_APART
        ):
            return op.bind(*values)
        function = _VECTORIZED.get(op.name) or (lambda *values: op.bind(*values)[0])
        return [apart(opaque_true, lambda: function(*values), jnp.broadcast_arrays(*values)[0])]

    return program.run(inputs, apply if on_cpu() else Op.bind)


def _is_narrow_product(op: Op, left: Array, right: Array) -> bool:
    """Whether this is `left @ right.T` for two float64 matrices with a few long rows."""
    is_by_rows = op.params["dimension_numbers"] == (((1,), (1,)), ((), ())) and left.ndim == right.ndim == 2
    return (
        is_by_rows and left.dtype == right.dtype == np.float64 and max(len(left), len(right)) <= NARROW < left.shape[1]
    )


def apart(opaque_true: Flag, compute: Callable[[], Tree], like: Tree) -> Tree:
    """`compute()`, once, as a unit that XLA fuses with nothing. The compiler must not know that the flag is true."""
    return jax.lax.cond(opaque_true, compute, lambda: like) if on_cpu() else compute()
