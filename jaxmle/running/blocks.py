"""Split many datasets into blocks of one shape, and run the blocks on all cores and devices."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.objective.model import Arguments, Model
from jaxmle.progress import progress
from jaxmle.running import workers
from jaxmle.running.pool import run_pooled
from jaxmle.running.sums import BlockSums
from jaxmle.running.tiles import Tiled, Tiles, cut
from jaxmle.running.whole import evaluation, optax_loop
from jaxmle.solver.climbing import EvaluateEach, climb_each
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
# A worker with less than this would spend its time waiting for Python's lock.
LEAST_SHARE = 2**25
# Numbers in the widest array of all lanes together: within a core's cache.
CPU_LANE_WORK, CPU_MOST_LANES = 2**14, 256
# An accelerator wants this many times more of each, in one wide step.
ACCELERATOR_FACTOR = 64
# What compiling Newton's loop costs, in the work of `tracing.host.plan`. A job that has been repeated is expected to
# come this many times as often again: a large one is more likely to be part of a simulation.
COMPILING_LOOP, REPEATS_OF_SMALL, REPEATS_OF_LARGE = 6_000_000_000, 3, 12


def block_capacity(count: int, bytes_each: int, work_each: float, batch_size: int | None = None) -> int:
    """Datasets per block: within the limits, even among the workers, and rounded so that few programs compile."""
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    factor = 1 if on_cpu() else ACCELERATOR_FACTOR
    most = batch_size or max(1, int(factor * min(CPU_BLOCK_BYTES / bytes_each, CPU_BLOCK_WORK / work_each)))
    blocks = -(-count // most)
    blocks += -blocks % int(np.clip(count * work_each // LEAST_SHARE, 1, workers.worker_count()))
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
            lambda job: (job[0][0], job[0][1](job[1])), workers.with_devices(jobs), workers.worker_count()
        ):
            leaves, structure = jax.tree.flatten(result)
            gathered = gathered or [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            for whole, leaf in zip(gathered, leaves, strict=True):
                whole[members] = leaf
            advance_bar(len(leaves[0]))
    return jax.tree.unflatten(structure, gathered or [])


def one_of(blocks: int, work: float, job: Callable[[Any], Tree], device: Any) -> Tree:
    """Run a job that shares its programs with so many blocks. Those with little `work` take turns."""
    with shared_among(blocks), _light_work if work < LEAST_SHARE else nullcontext():
        return job(device)


_light_work = threading.RLock()


def run_block(
    objective: Objective, arguments: Any, mapped: Any, lanes: int, device: Any, on_host: EvaluateEach | None = None
) -> Run:
    """Run tasks on a block of datasets, as in `run_pooled`; but with steps on the host until that loop would pay."""
    arrays, flags = jax.tree.leaves(arguments), jax.tree.leaves(mapped)
    account = account_of(objective, *map(np.shape, arrays))
    numbers = sum(math.prod(array.shape[1:]) for array, flag in zip(arrays, flags, strict=True) if flag)
    batch = Batch(compiled(evaluation, objective), arguments, mapped, device)
    pooled, is_pooled = run_pooled(objective, arguments, mapped, lanes, device), list[bool]()

    def run(task: Task) -> Climb:
        def saving(steps: np.ndarray, repeats: int) -> int:
            """Each round of steps takes many calls, and each step some arithmetic and a copy of its data."""
            arithmetic = (1000 + 250 * len(task.z) ** 2 + 3 * numbers) * steps.sum()
            return int(min(repeats, REPEATS_OF_SMALL) * 1000 * CALL * steps.max(initial=0) + repeats * arithmetic)

        if not is_pooled:
            foreseen = saving(USUAL_EVALUATIONS * (task.budget > 0), 1) * block_count()
            is_pooled.append(account.settled + foreseen >= COMPILING_LOOP)
        fit = pooled(task) if is_pooled[0] else climb_each(on_host or batch, task)
        account.spent += saving((fit.steps + 1) * (task.budget >= 0), REPEATS_OF_LARGE)
        # The loop spares compiling the evaluations on their own.
        account.spent, batch.work_in_numpy = account.spent + REPEATS_OF_SMALL * batch.work_in_numpy, 0
        return fit

    return run


def account_of(*program: Hashable) -> Account:
    with _opening:
        return _accounts(program)


_opening, _accounts = threading.Lock(), lru_cache(MOST_PROGRAMS)(lambda _: Account())


class BlockEngine:
    """The engine for one block of datasets. `mapped` marks the arguments that have a row per dataset.

    Padded groups may be longer than the terms, which then take a `tile` of that many rows at a time.
    """

    def __init__(self, arguments: Arguments, mapped: Arguments, device: Any, tile: int | None = None) -> None:
        self._arguments, self._mapped, self._device, self._tile = arguments, mapped, device, tile

    def runner(self, model: Model) -> Run:
        # In lanes, an inner maximization would take its careful step for every dataset.
        has_costly_branch = model.inner and model.outer + model.inner > 4 and on_cpu()
        # A scan's steps are tiny whatever its length, and only lanes give each enough work.
        size = model.terms.largest // (64 if "scan" in model.terms.uses else 1)
        size *= 2 if "dot_general" in model.terms.uses else 1  # A design takes its share of the cache too.
        size *= 8 if self._tile else 1  # Lanes wait for the one with most tiles.
        lanes = 1 if has_costly_branch else lane_count(max(size, model.outer**2, 1))
        objective, data, mapped = self._objective(model)
        on_host = None if self._arguments.structure else BlockSums(model, data, mapped, self._device).evaluate
        return run_block(objective, data, mapped, lanes, self._device, on_host)

    def sums(self, model: Model, count: int) -> BlockSums:
        """Over the rows of each of the first `count` datasets."""
        return BlockSums(model, *self._objective(model)[1:], self._device, np.arange(count))

    def head_start(self, model: Model, task: Task, optimizer: Optimizer | None) -> Array | None:
        if optimizer is None:
            return None
        objective, data, mapped = self._objective(model)
        return Batch(compiled(optax_loop, objective, optimizer), data, mapped, self._device, 1)(task.dataset, task)

    def _objective(self, model: Model) -> tuple[Objective, Arguments | Tiles, Arguments | Tiles]:
        data = self._arguments, self._mapped
        return (Tiled(model), *cut(model, *data, self._tile)) if self._tile else (model, *data)
