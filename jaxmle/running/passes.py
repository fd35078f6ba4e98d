"""The engine for large data: each evaluation is a pass that adds up sums over slabs of rows, on all cores."""

import copy
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import jax
import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, to_host
from jaxmle.objective.model import TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.running import workers
from jaxmle.running.chunks import chunk_kernel, host_chunks, minibatch_step, sum_in_numpy, sum_over_chunks
from jaxmle.running.crosscheck import Unsplit, spread_rows, unsplit_length
from jaxmle.running.objective import ModelObjective, SampledHessian, hessian_price
from jaxmle.running.peers import Peers
from jaxmle.running.problem import Problem
from jaxmle.running.runner import Runner
from jaxmle.running.slabs import RowBlock, Slab, stage, stretches_of
from jaxmle.running.swept import sweeps, swept
from jaxmle.running.whole import apply_to
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import MOST_DENSE, Task
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INTERIOR
from jaxmle.solver.verdict import judge
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.kernel import Allowance, Kernel
from jaxmle.tracing.rows import InteractionError
from jaxmle.tracing.xla import jitted

# How many passes a fit usually takes, after its head start.
USUAL_PASSES = 3
# Rows in a chunk, when that is checked against the rows in one piece.
LONGEST_CHECKED = 2**13
# BLAS keeps the products of a chunk on one thread by itself, if its rows have no more numbers than this.
WIDEST_UNTHREADED = 24
# The most steps toward the maximum of a sample.
SUBSAMPLE_STEPS = 100


class RowSource(Protocol):
    """Rows that can be read again and again."""

    count: int
    longest: int  # the most rows in one block
    is_stable: bool  # whether slabs made from one reading serve the next

    def blocks(self) -> Iterable[RowBlock]: ...

    def sample(self, parameters: int) -> RowBlock | None:
        """Rows from all over the data, if fitting that many parameters to them first would pay."""


class InMemory:
    """A `RowSource` of arrays that are all at hand, on the host or in shards on devices."""

    is_stable = True

    def __init__(self, shards: Sequence[RowBlock]) -> None:
        self.shards, self.count = shards, sum(block.size for block in shards)
        self.longest = max(block.size for block in shards)

    def blocks(self) -> Iterable[RowBlock]:
        return self.shards

    @property
    def is_on_host(self) -> bool:
        return len(self.shards) == 1 and self.shards[0].device is None

    def sample(self, parameters: int) -> RowBlock | None:
        size = policy().sample_rows(self.count, self.shards[0].row_bytes, parameters) if self.is_on_host else None
        return None if size is None else self.spread(size)

    def spread(self, size: int) -> RowBlock:
        """So many rows from all over data that are on the host."""
        block = self.shards[0]
        # One row at random from each stretch, so that neither sorted nor periodic data mislead.
        stride = block.size // size
        return block.rows(np.arange(size) * stride + np.random.default_rng(0).integers(stride, size=size))


class PassEngine:
    """An `Engine` that reads all the rows of a `source` for each evaluation, and adds its sums to its `peers`'.

    `problem` is traced at one chunk of rows. The engine is also the `Sums` of that problem's model.
    """

    def __init__(
        self, problem: Problem, source: RowSource, peers: Peers, advance_bar: Callable[[int], Any] | None = None
    ) -> None:
        self._problem, self._source, self._peers, self._advance_bar = problem, source, peers, advance_bar
        self._types = tuple(problem.traced.types[k] for k in problem.traced.row_arrays)
        self._chunk = self._types[0].shape[0]
        chunk_bytes = sum(kind.size * kind.dtype.itemsize for kind in self._types)
        total_bytes = source.count / self._chunk * chunk_bytes
        chunks = policy().slab_chunks(chunk_bytes, source.is_stable * total_bytes, workers.worker_count())
        # A slab of an array on the host is read in place, so one length serves all data. Any other is a padded copy.
        if not (isinstance(source, InMemory) and source.is_on_host):
            chunks = min(chunks, 2 ** ((source.longest - 1) // self._chunk).bit_length())
        self._capacity = self._chunk * chunks
        self._inputs = problem.shared_inputs()
        self._inputs_on: dict[Any, list[Array]] = {}
        self._keeps = source.is_stable and policy().keeps_slabs(total_bytes)
        self._kept: dict[int, Slab] = {}
        self._scale = 1.0  # how many rows each row stands for
        self._allowances: dict[Kernel, Allowance] = {}
        self._sample_hessians: dict[bytes, Array] = {}  # by the bytes of the maximum on a sample
        self._chunks_foreseen = -(-source.count // self._chunk)

    def runner(self, model: TracedModel) -> Runner:
        objective, sample = ModelObjective(model, self.sums(model)), self._sample_for(model)
        # A pass over a stream is mostly spent on reading it, and processes must all take the same steps.
        price = self._source.is_stable * hessian_price(model, self._source.count / self._chunk, sample is not None)
        if self._peers.count > 1:
            price = float(self._peers.gather(np.float64(price)).min())
        return Runner.of(replace(objective, hessian_price=price, sample=sample))

    def sums(self, model: TracedModel) -> "PassEngine":
        """The sums of `model`, which is the problem's model or the same with its corners rounded."""
        engine = self
        if model.terms.is_rounded:
            engine, problem = copy.copy(self), self._problem
            penalty = problem.penalty and problem.penalty._replace(terms=model.penalty or problem.penalty.terms)
            engine._problem = replace(problem, traced=problem.traced._replace(terms=model.terms), penalty=penalty)
        return engine

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        total = None
        for _, _, result in self.each_slab(function, *arguments):
            total = result if total is None else jax.tree.map(operator.add, total, result)
        return self._peers.add(jax.tree.map(lambda leaf: self._scale * leaf, total))

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return apply_to(self._problem.model.penalty, self._problem.penalty_inputs, None, function, *arguments)

    def each_slab(self, function: Callable[..., Any], *arguments: Array) -> Iterator[tuple[RowBlock, slice, Any]]:
        """Make one pass, and yield each slab's block, its rows in that block, and the sum of `function` over them."""
        terms, lock = self._problem.traced.terms, threading.Lock()
        is_swept = sweeps(terms, function)

        @cache
        def by_autodiff() -> tuple[Kernel, bool]:
            kernel = chunk_kernel(terms, self._types, function, self._inputs, arguments)
            return kernel, self._is_for_numpy(kernel)

        if not is_swept:
            by_autodiff()

        def compute(job: tuple[int, tuple[tuple[RowBlock, slice], Any]]) -> tuple[RowBlock, slice, Any]:
            number, ((block, rows), device) = job
            slab = self._kept.get(number) or stage(block, rows, self._types, self._capacity)
            if is_swept and block.device is None:
                if self._keeps:
                    self._kept[number] = slab
                chunks = host_chunks(self._types, self._inputs, to_host(slab))
                if (sums := swept(terms, function, arguments[0], chunks)) is not None:
                    return block, rows, sums
            with lock:
                kernel, is_small = by_autodiff()
            if is_small and block.device is None:
                results = sum_in_numpy(kernel, self._types, self._inputs, to_host(slab), arguments)
            else:
                if (device := block.device or device or policy().devices()[0]) not in self._inputs_on:
                    self._inputs_on[device] = jax.device_put(self._inputs, device)
                slab, loop = jax.device_put(slab, device), jitted(sum_over_chunks, kernel, self._types, is_hot=True)
                results = to_host(loop(self._inputs_on[device], slab, arguments))
            if self._keeps:
                self._kept[number] = slab
            return block, rows, kernel.structure.unflatten(results)

        sizes = self._capacity, self._chunk, workers.worker_count()
        stretches = (span for block in self._source.blocks() for span in stretches_of(block, *sizes))
        jobs = enumerate(workers.with_devices(stretches))
        is_wide = is_swept or self._problem.traced.row_width > WIDEST_UNTHREADED
        with one_blas_thread() if is_wide else nullcontext():  # The workers have the cores.
            for block, rows, result in workers.in_threads(compute, jobs, sizes[-1]):
                if self._advance_bar:
                    self._advance_bar(rows.stop - rows.start)
                checkpoint()
                yield block, rows, result

    def agrees_unsplit(self, solution: Solution) -> bool:
        """Whether chunks give each row the value that it has in one piece, and add up to the same total."""
        problem, count = self._problem, self._source.count
        traced, resize = problem.traced, problem.likelihood.resize
        length = unsplit_length(traced, count)
        block = self._rows_at_hand(wants_all=length == count)
        is_everything = block.size == length == count and self._peers.count == 1
        block = block.rows(spread_rows(block.size, length))
        arrays = dict(enumerate(problem.data.arrays)) | dict(zip(traced.row_arrays, block.arrays, strict=True))
        try:
            chunk = traced if self._chunk <= LONGEST_CHECKED else resize(traced, LONGEST_CHECKED)
            unsplit = Unsplit(resize(traced, length), problem.settings, arrays, solution.z)
        except InteractionError:
            return self._peers.all(False)
        if not self._peers.all(unsplit.agrees_with(chunk)):
            return False
        # With REML, the solution's log-likelihood is more than the sum over the rows.
        return (
            not is_everything
            or unsplit.adds_up_to(solution.loglik, block.weights)
            or unsplit.adds_up_to(self.rows(SumPart.value, solution.z), block.weights)
        )

    def _rows_at_hand(self, wants_all: bool) -> RowBlock:
        """Some rows that can be had without a pass: the first block, or if `wants_all` a short stream's sample."""
        if self._source.is_stable:
            return next(iter(self._source.blocks()))
        first_batch = RowBlock([self._problem.data.arrays[k] for k in self._problem.traced.row_arrays], None)
        return (self._source.sample(0) if wants_all else None) or first_batch

    def _is_for_numpy(self, kernel: Kernel) -> bool:
        """Whether this pass should run in NumPy, and if so charge it to what the kernel may cost before compiling.

        A loop of unknown length is always compiled, since its work cannot be foreseen.
        """
        if kernel.plan is None or "while" in self._problem.traced.terms.uses:
            return False
        if kernel not in self._allowances:
            in_blas = 0 if policy().is_accelerated() else sum(step.in_blas for step in kernel.plan.steps)
            self._allowances[kernel] = Allowance(kernel, unsaved=in_blas)
            self._allowances[kernel].covers(kernel.plan, self._chunks_foreseen, USUAL_PASSES)
        allowance, chunks = self._allowances[kernel], -(-self._source.count // self._chunk)
        if is_covered := allowance.covers(kernel.plan, chunks):
            allowance.charge(kernel.plan, chunks)
        return is_covered

    def head_start(self, model: TracedModel, task: Task, optimizer: Optimizer | None) -> Array | None:
        """A point nearer the maximum, from minibatches if there is an `optimizer` and else from a sample; or None."""
        if optimizer is not None:
            return self._by_minibatches(model, task, optimizer)
        return self._by_subsample(model, task) if model.outer <= MOST_DENSE else None

    def _by_subsample(self, model: TracedModel, task: Task) -> Array | None:
        """The maximum on a sample of the rows, or None if there is no sample or its fit fails."""
        sample = self._source.sample(model.outer + model.inner)
        if not self._peers.all(sample is not None) or sample is None:
            return None
        task = task._replace(budget=np.minimum(task.budget, SUBSAMPLE_STEPS))
        run = self._on_sample(sample).runner(model)
        ahead = run.head_start(task, is_probed=True)
        verdict = judge(run, task, head_start=None if ahead is None else ahead.z)
        if verdict.status == INTERIOR:
            self._sample_hessians[verdict.fit.z.tobytes()] = verdict.fit.point.hessian
        return verdict.fit.z if verdict.converged else None

    def _on_sample(self, sample: RowBlock) -> "PassEngine":
        """The engine for a sample of the rows, whose sums are scaled up to stand for these."""
        engine = PassEngine(self._problem, InMemory([sample]), self._peers)
        engine._scale = self._scale * self._source.count / sample.size
        engine._capacity, engine._allowances = self._capacity, self._allowances  # One program serves both.
        engine._chunks_foreseen = self._chunks_foreseen
        return engine

    def _sample_for(self, model: TracedModel) -> SampledHessian | None:
        """Enough rows to give the Hessian roughly, unless that takes most of them."""
        size = policy().curvature_rows(self._source.count, model.outer, self._chunk)
        if size is None or self._peers.count > 1 or not isinstance(source := self._source, InMemory):
            return None
        if not source.is_on_host:
            return None
        engine = cache(lambda: self._on_sample(source.spread(size)))

        def hessian(z: Array) -> Array:
            known = self._sample_hessians.get(z.tobytes())
            return model.total(engine(), SumPart.derivatives, z)[2] if known is None else known

        return SampledHessian(hessian, size / source.count)

    def _by_minibatches(self, model: TracedModel, task: Task, optimizer: Optimizer) -> Array | None:
        """Where the optimizer ends after steps on random minibatches, if that is better than the start."""
        size, rng = min(self._chunk, self._source.count, policy().minibatch_rows), np.random.default_rng(0)
        scale = self._peers.add(np.float64(self._source.count)) / size

        if (length := min(self._chunk, policy().minibatch_rows)) < self._chunk:
            try:
                model = replace(model, terms=self._problem.likelihood.resize(self._problem.traced, length).terms)
            except InteractionError:  # It is another function at that length. Newton's method needs no head start.
                return None
        types = tuple(kind.update(shape=(length, *kind.shape[1:])) for kind in self._types)

        def minibatches() -> Iterator[Slab]:
            while True:
                for block in self._source.blocks():
                    for _ in range(-(-block.size // size)):
                        drawn = block.rows(rng.integers(block.size, size=size))
                        yield stage(drawn, slice(0, size), types, length)

        step = compiled(minibatch_step, model, optimizer, types)
        inputs = jax.device_put((self._inputs, self._problem.penalty_inputs))
        z, state = task.z, compiled(Optimizer.init, optimizer)(task.z)
        for slab in itertools.islice(minibatches(), int(task.budget)):
            z, state = jax.block_until_ready(step((z, state), task.aux, inputs, slab, scale))
        z = self._peers.average(np.asarray(z))
        before, after = (
            model.evaluate(self, at, task.aux).value if model.inner else model.total(self, SumPart.slope, at)[0]
            for at in (task.z, z)
        )
        return z if after > before else None
