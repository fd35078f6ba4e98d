"""Split many datasets into blocks of one shape, and run the blocks on all cores and devices."""

import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.placement import placed
from jaxmle.policy import policy
from jaxmle.problem.options import is_count
from jaxmle.progress import progress
from jaxmle.running import workers
from jaxmle.running.loops import LoopRoute, Ragged
from jaxmle.running.runner import Runner
from jaxmle.running.sums import BlockSums
from jaxmle.running.tiles import Tiled, Tiles, cut
from jaxmle.running.whole import optax_loop
from jaxmle.solver.climbing import climb_each
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import Task
from jaxmle.solver.objective import PureObjective
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.kernel import shared_among
from jaxmle.tracing.rows import InteractionError

# A Newton step does about so much arithmetic for each number that it goes through.
ARITHMETIC_PER_NUMBER = 32


def block_capacity(count: int, bytes_each: int, work_each: float, batch_size: int | None = None) -> int:
    """How many of `count` datasets go in one block, given the bytes of each and the arithmetic of its Newton step."""
    if batch_size is not None and not is_count(batch_size, 1):
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    return policy().block_size(count, bytes_each, work_each, workers.worker_count(), batch_size)


def in_blocks(jobs: Iterable[tuple[slice | np.ndarray, Callable[[Any], Tree]]], count: int) -> Tree:
    """Run jobs in threads, and gather their results into arrays with a row for each of `count` datasets.

    A job is a pair: the datasets that it covers, and a function of a device that returns arrays with a row for each.
    """
    gathered, jobs = None, list(jobs)
    with progress(count, " fits") as advance_bar, shared_among(len(jobs)), placed(np.inf):
        for members, result in workers.in_threads(
            lambda job: (job[0][0], job[0][1](job[1])), workers.with_devices(jobs), workers.worker_count()
        ):
            leaves, structure = jax.tree.flatten(result)
            gathered = gathered or [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            for whole, leaf in zip(gathered, leaves, strict=True):
                whole[members] = leaf
            advance_bar(len(leaves[0]))
    return jax.tree.unflatten(structure, gathered or [])


def in_slices(count: int, capacity: int, work_each: float, job: Callable[[slice, Any], Tree]) -> Tree:
    """As `in_blocks`, where `job(datasets, device)` fits a slice of at most `capacity` datasets."""
    blocks = [slice(first, min(first + capacity, count)) for first in range(0, count, capacity)]
    return in_blocks(((b, partial(run_block, len(blocks), count * work_each, partial(job, b))) for b in blocks), count)


def run_block(blocks: int, work: float, job: Callable[[Any], Tree], device: Any) -> Tree:
    """Run a job that is one of `blocks` with the same compiled programs.

    If the `work` of all of them together is too little to share among threads, they run one at a time. Unless it
    is enough for an accelerator, they run on the host.
    """
    turn = _light_work if work < policy().least_share else nullcontext()
    with shared_among(blocks), turn, placed(work / ARITHMETIC_PER_NUMBER):
        return job(device if device in policy().devices() else policy().devices()[0])


_light_work = threading.RLock()


class BlockEngine:
    """An `Engine` for one block of datasets. `mapped` marks the arguments that have a row per dataset.

    Padded groups may have more rows than the terms were traced at, and are then summed `tile` rows at a time. If a
    loop runs along their rows, they are `ragged`.
    """

    def __init__(
        self,
        arguments: Arguments,
        mapped: Arguments,
        device: Any,
        tile: int | None = None,
        ragged: Ragged | None = None,
    ) -> None:
        self._arguments, self._mapped, self._device, self._tile = arguments, mapped, device, tile
        self._ragged = ragged

    def runner(self, model: TracedModel) -> Runner:
        """A runner for all the datasets, with as many vectorized lanes as suit the model's size."""
        if loops := self._loops(model):
            return Runner(block=partial(climb_each, loops))
        # In lanes, an inner maximization would take its careful step for every dataset.
        has_costly_branch = model.inner and model.outer + model.inner > 4 and not policy().is_accelerated()
        # A scan's steps are tiny whatever its length, and only lanes give each enough work.
        size = model.terms.largest // (64 if "scan" in model.terms.uses else 1)
        size *= 2 if "dot_general" in model.terms.uses else 1  # A design takes its share of the cache too.
        size *= 8 if self._tile else 1  # Lanes wait for the one with most tiles.
        if policy().is_accelerated():  # Its lanes are limited by memory, which the derivatives in each direction take.
            size = model.terms.largest * (1 + model.outer + model.inner)
        lanes = 1 if has_costly_branch else policy().loop_lanes(max(size, model.outer**2, 1))
        objective, data, mapped = self._objective(model)
        on_host = None if self._arguments.structure else BlockSums(model, data, mapped, self._device).evaluate
        return Runner.of_block(objective, data, mapped, lanes, self._device, on_host)

    def score_products(self, model: TracedModel, meat: Callable[..., Array], z: np.ndarray, root: np.ndarray) -> Array:
        """For each dataset, what `meat` gives: the cross-product of its rows' scores along the columns of `root`."""
        if self._ragged is None or (loops := self._loops(model)) is None:
            return self.sums(model, z.shape[1]).rows(meat, z, root)
        scores = root.T @ loops.objective.scores(np.arange(z.shape[1]), z.T)
        return (scores @ scores.mT).T

    def _loops(self, model: TracedModel) -> LoopRoute | None:
        """The route of a model with loops, if it takes one. Ragged series have no other."""
        if self._ragged is None:
            general = BlockSums(model, self._arguments, self._mapped, self._device).evaluate
            return LoopRoute.of(model, self._arguments, self._mapped, general)
        if (loops := LoopRoute.of(model, self._arguments, self._mapped, None, self._ragged)) is None:
            raise InteractionError("it runs along the rows")
        return loops

    def sums(self, model: TracedModel, count: int) -> BlockSums:
        """The sums over the rows of each of the first `count` datasets."""
        return BlockSums(model, *self._objective(model)[1:], self._device, np.arange(count))

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        """Where a first-order `optimizer` ends on each dataset, or None without one."""
        if optimizer is None:
            return None
        if self._ragged:
            raise InteractionError("it runs along the rows")
        objective, data, mapped = self._objective(model)
        return Batch(compiled(optax_loop, objective, optimizer), data, mapped, self._device, 1)(task.dataset, task)

    def _objective(self, model: TracedModel) -> tuple[PureObjective, Arguments | Tiles, Arguments | Tiles]:
        """The function to maximize, its data, and which of those have a row per dataset."""
        data = self._arguments, self._mapped
        return (Tiled(model), *cut(model, *data, self._tile)) if self._tile else (model, *data)
