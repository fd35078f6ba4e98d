"""Sum over one slab of rows, a chunk at a time.

A chunk has the number of rows at which the terms were traced. Throughout, `types` are the shapes and dtypes of one
chunk's arrays, and `inputs` are those of the terms, with None in place of each array that has rows.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.objective.terms import Terms
from jaxmle.objective.work import design_width
from jaxmle.policy import policy
from jaxmle.running.slabs import Slab
from jaxmle.running.whole import on_part
from jaxmle.solver.first_order import Optimizer
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.kernel import Kernel
from jaxmle.tracing.tuning import run_tuned, without_wrappers

Types = Sequence[jax.ShapeDtypeStruct]
Inputs = Sequence[Array | None]

WIDE_ROW = 128  # numbers


def chunk_rows(traced: Traced, count: int | None = None) -> int:
    """The rows in a chunk, for data of `count` rows. By default that is the number in the trace."""
    return policy().chunk_rows(traced.row_width, count or traced.rows or 1)


def swept_rows(traced: Traced) -> int:
    """The rows in a chunk of a sweep. It reads the data and its designs only once or twice, so they count for less."""
    rows = traced.rows or 1
    width = max(4, traced.terms.largest // rows, traced.row_width // 4, design_width(traced.terms) // 8)
    # Wide rows have more axes, and so costlier calls, which twice the numbers in a chunk make up for.
    return policy().swept_rows(min(width, max(WIDE_ROW, width // 2)), rows)


def _filled(inputs: Inputs, rows: Sequence[Array]) -> list[Array]:
    """The inputs with the rows in place of the Nones."""
    remaining = iter(rows)
    return [next(remaining) if value is None else value for value in inputs]


def chunk_kernel(
    terms: Terms, types: Types, function: Callable[..., Any], inputs: Inputs, arguments: Sequence[Array]
) -> Kernel:
    """The kernel of `function` on one chunk. It takes the arguments, the terms' inputs and the weights."""
    weights = jax.ShapeDtypeStruct(types[0].shape[:1], np.float64)
    return compiled(on_part, terms, function).kernel(arguments, (_filled(inputs, types), weights))


def sum_over_chunks(
    kernel: Kernel, types: Types, inputs: Inputs, slab: Slab, arguments: Sequence[Array]
) -> list[Array]:
    """The sums of the kernel's flat outputs over a slab, as a loop to be compiled."""
    size, (program, constants) = types[0].shape[0], without_wrappers(kernel.closed)

    def add_chunk(k: Array, total: list[Array]) -> list[Array]:
        rows, weights = slab.chunk(k * size, types)
        values = [*arguments, *_filled(inputs, rows), weights, *constants]
        return list(map(operator.add, total, run_tuned(program, values, slab.n_rows > 0)))

    zeros = list(map(jnp.zeros_like, kernel.outputs))
    return jax.lax.fori_loop(np.int32(0), -(-slab.n_rows // size), add_chunk, zeros)


def sum_in_numpy(kernel: Kernel, types: Types, inputs: Inputs, slab: Slab, arguments: Sequence[Array]) -> list[Array]:
    """The same sums as `sum_over_chunks`, in NumPy, with several chunks side by side in each call."""
    first_input, size = len(arguments), types[0].shape[0]
    has_rows = [first_input + k for k, value in enumerate(inputs) if value is None]
    prepare, evaluate = kernel.split((*has_rows, first_input + len(inputs)))
    shared = [(k, x) for k, x in enumerate([*arguments, *inputs]) if x is not None]
    prepared = prepare(*(np.asarray(x, kernel.inputs[k].dtype)[..., None] for k, x in shared))
    total = [np.zeros(kind.shape, kind.dtype) for kind in kernel.outputs]
    for start in range(0, slab.n_rows, evaluate.lanes * size):
        lanes = min(evaluate.lanes, -(-(slab.n_rows - start) // size))
        results = evaluate(*slab.chunks(start, lanes, types), *prepared)
        total = [
            x + (new.sum(-1) if new.shape[-1] > 1 else lanes * new[..., 0])
            for x, new in zip(total, results, strict=True)
        ]
    return total


def host_chunks(types: Types, inputs: Inputs, slab: Slab) -> Iterator[tuple[list[Array], Array]]:
    """The terms' inputs and the weights for each chunk of a slab on the host."""
    for start in range(0, slab.n_rows, types[0].shape[0]):
        *rows, weights = (x[..., 0] for x in slab.chunks(start, 1, types))
        yield _filled(inputs, rows), weights


def minibatch_step(
    model: TracedModel,
    optimizer: Optimizer,
    types: Types,
    current: Any,
    aux: Any,
    inputs: Any,
    slab: Slab,
    scale: Array,
) -> Any:
    """One step of a first-order optimizer on a slab of one chunk, whose rows each stand for `scale` rows.

    `current` and the result are the coordinates and the optimizer's state. `inputs` are those of the terms and those of
    the penalty. A step to a point that is not finite is dropped.
    """
    rows, weights = slab.chunk(np.int32(0), types)
    arguments = Arguments(_filled(inputs[0], rows), scale * weights, inputs[1])
    _, z, state = optimizer.step(lambda at: model.slope(at, aux, arguments), *current)
    return select(jnp.isfinite(z).all(), (z, state), current)
