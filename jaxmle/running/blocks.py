"""Split many datasets into blocks of one shape, and run the blocks on all cores and devices."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.objective.model import Arguments, Model
from jaxmle.progress import progress
from jaxmle.running import workers
from jaxmle.running.pool import run_pooled
from jaxmle.running.tiles import BlockSums
from jaxmle.running.whole import evaluation, optax_loop
from jaxmle.solver.climbing import climb_each
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import Climb, Objective, Run, Task
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import USUAL_EVALUATIONS, compiled
from jaxmle.tracing.host.plan import CALL
from jaxmle.tracing.kernel import Account, block_count, shared_among
from jaxmle.tracing.xla import MOST_PROGRAMS

# A block's data, and its arithmetic per Newton step. The second keeps a block short, so that Ctrl-C is prompt.
CPU_BLOCK_BYTES, CPU_BLOCK_WORK = 2**24, 2**29
# Numbers in the widest array of all lanes together: within a core's cache.
CPU_LANE_WORK, CPU_MOST_LANES = 2**14, 256
# An accelerator wants this many times more of each, in one wide step.
ACCELERATOR_FACTOR = 64
# What compiling Newton's loop costs, in the work of `tracing.host.plan`. A job that has been repeated is expected to
# come this many times as often again.
COMPILING_LOOP, REPEATS_FORESEEN = 6_000_000_000, 4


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
    gathered, jobs = None, list(jobs)
    with progress(count, " fits") as advance_bar, shared_among(len(jobs)):
        for members, result in workers.in_threads(
            lambda job: (job[0][0], job[0][1](job[1])), workers.with_devices(jobs)
        ):
            leaves, structure = jax.tree.flatten(result)
            gathered = gathered or [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            for whole, leaf in zip(gathered, leaves, strict=True):
                whole[members] = leaf
            advance_bar(len(leaves[0]))
    return jax.tree.unflatten(structure, gathered or [])


def run_block(
    objective: Objective, arguments: Any, mapped: Any, lanes: int, device: Any, sums: BlockSums | None = None
) -> Run:
    """Run tasks on a block of datasets, as in `run_pooled`; but with steps on the host until that loop would pay."""
    arrays, flags = jax.tree.leaves(arguments), jax.tree.leaves(mapped)
    account = _account(objective, *map(np.shape, arrays))
    numbers = sum(math.prod(array.shape[1:]) for array, flag in zip(arrays, flags, strict=True) if flag)
    chosen: list[Run] = []

    def choose(task: Task) -> Run:
        each = 1500 + 100 * len(task.z) ** 2 + 3 * numbers
        saving = USUAL_EVALUATIONS * (1000 * CALL + each * int((task.budget >= 0).sum()))
        foreseen = REPEATS_FORESEEN * account.settled + saving * block_count()
        if foreseen >= COMPILING_LOOP and (sums is None or sums.tiles == 1):
            account.spent += COMPILING_LOOP
            return run_pooled(objective, arguments, mapped, lanes, device)
        account.spent += saving
        if sums is not None:
            return partial(climb_each, lambda members, z, aux: sums.model.evaluate(sums.among(members), z, aux))
        return partial(climb_each, Batch(compiled(evaluation, objective), arguments, mapped, device))

    def run(task: Task) -> Climb:
        chosen[:] = chosen or [choose(task)]
        return chosen[0](task)

    return run


@lru_cache(MOST_PROGRAMS)
def _account(*program: Hashable) -> Account:
    return Account()


class BlockEngine:
    """The engine for one block of datasets. `mapped` marks the arguments that have a row per dataset."""

    def __init__(self, arguments: Arguments, mapped: Arguments, device: Any, tiles: int = 1) -> None:
        self._arguments, self._mapped, self._device, self._tiles = arguments, mapped, device, tiles

    def runner(self, model: Model) -> Run:
        # In lanes, an inner maximization would take its careful step for every dataset.
        has_costly_branch = model.inner and model.outer + model.inner > 4 and on_cpu()
        # A scan's steps are tiny whatever its length, and only lanes give each enough work.
        size = model.terms.largest // (64 if "scan" in model.terms.uses else 1)
        size *= 2 if "dot_general" in model.terms.uses else 1  # A design takes its share of the cache too.
        lanes = 1 if has_costly_branch else lane_count(max(size, model.outer**2, 1))
        data = self._arguments, self._mapped
        sums = None if self._arguments.structure else BlockSums.of(model, *data, self._tiles, self._device)
        return run_block(model, *data, lanes, self._device, sums)

    def head_start(self, model: Model, task: Task, optimizer: Optimizer | None) -> Array | None:
        if optimizer is None:
            return None
        loop = Batch(compiled(optax_loop, model, optimizer), self._arguments, self._mapped, self._device, calls=1)
        return loop(task.dataset, task)
