"""The compiled programs that work through one slab, a chunk of rows at a time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.model import Arguments, Model, Whole
from jaxmle.objective.terms import Part, Terms
from jaxmle.running.slabs import Slab
from jaxmle.solver.climbing import climb
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import Climb, Task
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.tuning import final_program, run_tuned

# Numbers in a chunk's widest array: on a CPU it should stay in the cache, on an accelerator fill the device.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**13, 2**24


def chunk_rows(traced: Traced) -> int:
    sizes = (math.prod(slot.shape) for slot in traced.terms.program.slots if traced.rows in slot.shape)
    width = max(4, max(sizes, default=0) // (traced.rows or 1))
    return 2 ** int(np.log2(max(256, (CPU_CHUNK if on_cpu() else ACCELERATOR_CHUNK) // width)))


class SlabSums(NamedTuple):
    """The sums of a model whose rows fit in one slab, under a trace."""

    model: Model
    types: Sequence[Any]
    inputs: Sequence[Array]
    penalty_inputs: Sequence[Array]
    slab: Slab
    scale: Array

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        total = sum_over_chunks(self.model.terms, self.types, function, self.inputs, self.slab, arguments)
        return jax.tree.map(lambda leaf: self.scale * leaf, total)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return Whole(self.model, Arguments((), None, self.penalty_inputs)).penalty(function, *arguments)


def climb_on_slab(model: Model, types: Sequence[Any], task: Task, *arguments: Any) -> Climb:
    sums = SlabSums(model, types, *arguments)
    return climb(lambda z, extras: model.evaluate(sums, z, extras), task)


def _filled(inputs: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
    """The inputs with the rows in place of the Nones."""
    remaining = iter(rows)
    return [next(remaining) if value is None else value for value in inputs]


def sum_over_chunks(
    terms: Terms,
    types: Sequence[Any],
    function: Callable[..., Any],
    inputs: Sequence[Array],
    slab: Slab,
    arguments: Any,
) -> Any:
    def of_chunk(inputs: Sequence[Array], chunk: tuple[list[Array], Array], arguments: Sequence[Array]) -> Any:
        return function(Part(terms, _filled(inputs, chunk[0]), chunk[1]), *arguments)

    size = types[0].shape[0]
    program, constants, results = final_program(of_chunk, inputs, slab.chunk(np.int32(0), types), arguments)

    def add_chunk(k: Array, total: list[Array]) -> list[Array]:
        values = jax.tree.leaves((inputs, slab.chunk(k * size, types), arguments))
        return list(map(operator.add, total, run_tuned(program, [*values, *constants], slab.count > 0)))

    zeros, structure = jax.tree.flatten(jax.tree.map(jnp.zeros_like, results))
    return jax.tree.unflatten(structure, jax.lax.fori_loop(np.int32(0), -(-slab.count // size), add_chunk, zeros))


def minibatch_step(
    model: Model, optimizer: Optimizer, types: Sequence[Any], now: Any, aux: Any, inputs: Any, slab: Slab, scale: Array
) -> Any:
    rows, weights = slab.chunk(np.int32(0), types)
    arguments = Arguments(_filled(inputs[0], rows), scale * weights, inputs[1])
    _, z, state = optimizer.step(lambda at: model.slope(at, aux, arguments), *now)
    return select(jnp.isfinite(z).all(), (z, state), now)
