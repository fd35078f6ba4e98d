"""Split many datasets into blocks of one shape, and run the blocks on all cores and devices."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.objective.model import Arguments, Model
from jaxmle.running import workers
from jaxmle.running.pool import run_pooled
from jaxmle.running.whole import optax_loop
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import Run, Task
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.compiled import compiled

# A block's data, and its arithmetic per Newton step. The second keeps a block short, so that Ctrl-C is prompt.
CPU_BLOCK_BYTES, CPU_BLOCK_WORK = 2**24, 2**29
# Numbers in the widest array of all lanes together: within a core's cache.
CPU_LANE_WORK, CPU_MOST_LANES = 2**14, 256
# An accelerator wants this many times more of each, in one wide step.
ACCELERATOR_FACTOR = 64


def block_capacity(count: int, bytes_each: int, work_each: float, batch_size: int | None = None) -> int:
    """Datasets per block: within the limits, even among the workers, and rounded so that few programs compile."""
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    factor = 1 if on_cpu() else ACCELERATOR_FACTOR
    most = batch_size or max(1, int(factor * min(CPU_BLOCK_BYTES / bytes_each, CPU_BLOCK_WORK / work_each)))
    blocks = -(-count // most)
    if count * work_each > CPU_BLOCK_WORK / 256:
        blocks += -blocks % workers.worker_count()
    size = -(-count // blocks)
    grain = max(min(most, 16), 2 ** (size.bit_length() - 4))
    return int(min(most, -(-size // grain) * grain))


def lane_count(size_each: int) -> int:
    """How many datasets to vectorize, given the size of the widest array in one dataset's evaluation."""
    factor = 1 if on_cpu() else 64 * ACCELERATOR_FACTOR
    lanes = 2 ** int(math.log2(max(1, factor * min(CPU_LANE_WORK / size_each, CPU_MOST_LANES))))
    return lanes if lanes >= 8 else 1


def in_blocks(jobs: Iterable[tuple[slice | np.ndarray, Callable[[Any], Tree]]], count: int) -> Tree:
    """Run each job as `job(device)` and gather the results, whose first axis runs over the job's members."""
    gathered = None
    with workers.progress(count, " fits") as advance_bar:
        for members, result in workers.in_threads(
            lambda job: (job[0][0], job[0][1](job[1])), workers.with_devices(jobs)
        ):
            leaves, structure = jax.tree.flatten(result)
            gathered = gathered or [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            for whole, leaf in zip(gathered, leaves, strict=True):
                whole[members] = leaf
            advance_bar(len(leaves[0]))
    return jax.tree.unflatten(structure, gathered or [])


class BlockEngine:
    """The engine for one block of datasets. `mapped` marks the arguments with a leading axis of `capacity`."""

    def __init__(self, arguments: Arguments, mapped: Arguments, capacity: int, device: Any) -> None:
        self._arguments, self._mapped, self._capacity, self._device = arguments, mapped, capacity, device

    def runner(self, model: Model) -> Run:
        # In lanes, an inner maximization would take its careful step for every dataset.
        has_costly_branch = model.inner and model.outer + model.inner > 4 and on_cpu()
        # A scan's steps are tiny whatever its length, and only lanes give each enough work.
        size = model.terms.largest // (64 if "scan" in model.terms.uses else 1)
        size *= 2 if "dot_general" in model.terms.uses else 1  # A design takes its share of the cache too.
        lanes = 1 if has_costly_branch else lane_count(max(size, model.outer**2, 1))
        return run_pooled(model, self._arguments, self._mapped, lanes, self._device)

    def head_start(self, model: Model, task: Task, optimizer: Optimizer | None) -> Array | None:
        if optimizer is None:
            return None
        count, (flags, structure) = len(task.budget), jax.tree.flatten(self._mapped)
        tasks = jax.tree.map(lambda leaf: leaf.take(np.arange(self._capacity), -1, mode="wrap"), task)
        arguments = jax.device_put(self._arguments, self._device)
        return np.asarray(compiled(_optax_for_each, model, optimizer, structure, tuple(flags))(tasks, arguments))[
            :, :count
        ]


def _optax_for_each(
    model: Model, optimizer: Optimizer, structure: Any, flags: Sequence[bool], tasks: Task, arguments: Arguments
) -> Array:
    axes = structure.unflatten([0 if flag else None for flag in flags])
    return jax.vmap(lambda task, own: optax_loop(model, optimizer, task, own), (-1, axes), -1)(tasks, arguments)
