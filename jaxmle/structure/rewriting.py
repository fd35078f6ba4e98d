"""Rewrite a joint log-likelihood into the same function in a form whose structure can be read."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.program import Op, Program, flatten

_SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general", "coo_matmat", "coo_matvec", "csr_matmat", "csr_matvec")


def simplified(program: Program) -> Program:
    """Rewrite sparse products as indexing, compute each value once, and cancel the squares of square roots."""
    if any(op.name in _SPARSE_PRODUCTS for op in program.ops):
        program = retraced(lambda *inputs: program.run(inputs, _by_indexing)[0], *program.input_types)
    return _without_roots(program.without_repeats())


def retraced(function: Callable[..., Array], *types: jax.ShapeDtypeStruct) -> Program:
    """Trace a function to a program. Any constants that a derivative rule captured stay inside it."""
    program, constants = flatten(jax.make_jaxpr(function)(*types))
    literals = program.literals | dict(enumerate(constants, len(types)))
    return replace(program, arity=len(types), literals=literals)


def _without_roots(program: Program) -> Program:
    """Replace the square of each square root by its argument, so that a squared norm has derivatives at zero."""
    roots = {op.outputs[0]: op.inputs[0] for op in program.ops if op.name == "sqrt"}
    same: dict[int, int] = {}
    ops = []
    for op in program.ops:
        power = program.literals.get(op.inputs[1]) if op.name == "pow" else op.params.get("y")
        is_square = (
            op.name == "square"
            or (op.name == "mul" and len(set(op.inputs)) == 1)
            or (power is not None and np.array_equal(power, 2))
        )
        if is_square and op.inputs[0] in roots:
            same[op.outputs[0]] = same.get(roots[op.inputs[0]], roots[op.inputs[0]])
        ops.append(op._replace(inputs=tuple(same.get(k, k) for k in op.inputs)))
    return replace(program, ops=tuple(ops)).part(range(program.arity), [same.get(k, k) for k in program.outputs])


def _by_indexing(op: Op, *values: Array) -> list[Array]:
    """Run an operation, with a product of a `jax.experimental.sparse` matrix spelled as a gather and a scatter."""
    if op.name == "bcoo_transpose" and values[0].ndim == 1:
        return [values[0], values[1][:, list(op.params["permutation"])]]
    if op.name not in _SPARSE_PRODUCTS:
        return op.bind(*values)
    (data, *index, dense), params = values, op.params
    shape = params.get("shape") or (params.get("spinfo") or params["lhs_spinfo"]).shape
    (sparse_axes, dense_axes), batch = params.get("dimension_numbers") or (([1 - params["transpose"]], [0]), ((), ()))
    if data.ndim > 1 or len(shape) > 2 or len(sparse_axes) != 1 or len(batch[0]):
        return op.bind(*values)
    if "csr" in op.name:
        index = [jnp.cumsum(jnp.zeros_like(index[0]).at[index[1]].add(1, mode="drop")) - 1, index[0]]
    elif op.name == "bcoo_dot_general":
        index = list(index[0].T)
    gathered = jnp.moveaxis(dense, dense_axes[0], 0).at[index[sparse_axes[0]]].get(mode="fill", fill_value=0)
    terms = data.reshape(-1, *[1] * (gathered.ndim - 1)) * gathered
    return [
        terms.sum(0)
        if len(shape) == 1
        else jax.ops.segment_sum(terms, index[1 - sparse_axes[0]], shape[1 - sparse_axes[0]])
    ]
