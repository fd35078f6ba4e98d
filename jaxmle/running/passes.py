"""The engine for large data: each evaluation is a pass that adds up sums over slabs of rows, on all cores."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select, to_host
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.model import Arguments, Model
from jaxmle.objective.terms import Part, Terms
from jaxmle.running import workers
from jaxmle.running.compiled import compiled
from jaxmle.running.peers import Peers
from jaxmle.running.problem import Problem
from jaxmle.running.slabs import Block, Slab, spans, stage
from jaxmle.running.tuning import final_program, run_tuned
from jaxmle.running.whole import apply_to
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import MOST_DENSE, Climb, Run, Task, climb
from jaxmle.solver.status import INTERIOR

# Numbers in a chunk's widest array: on a CPU it should stay in the cache, on an accelerator fill the device.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**15, 2**24
SLAB_BYTES = 2**22
# Slabs are kept between passes up to this many bytes on the host, or this share of an accelerator's memory.
KEPT_BYTES, KEPT_SHARE = 2**25, 0.5
SUBSAMPLE_SHARE, SUBSAMPLE_BYTES, SUBSAMPLE_STEPS = 1 / 16, 2**25, 100
FEWEST_FOR_CHEAP_STEPS, MOST_CHEAP_STEPS = 12, 6


class Source(Protocol):
    """Rows that can be read again and again."""

    count: int
    is_stable: bool  # whether slabs made from one reading serve the next

    def blocks(self) -> Iterable[Block]: ...

    def sample(self, size: int) -> Block | None:
        """About `size` rows from all over the data."""


class InMemory:
    is_stable = True

    def __init__(self, shards: Sequence[Block]) -> None:
        self.shards, self.count = shards, sum(block.size for block in shards)

    def blocks(self) -> Iterable[Block]:
        return self.shards

    def sample(self, size: int) -> Block | None:
        if any(block.device is not None for block in self.shards):
            return None
        (block,) = self.shards
        stride = block.size // size
        # One row at random from each stretch, so that neither sorted nor periodic data mislead.
        return block.rows(np.arange(size) * stride + np.random.default_rng(0).integers(stride, size=size))


def chunk_rows(traced: Traced) -> int:
    sizes = (math.prod(slot.shape) for slot in traced.terms.program.slots if traced.rows in slot.shape)
    width = max(4, max(sizes, default=0) // (traced.rows or 1))
    return 2 ** int(np.log2(max(256, (CPU_CHUNK if workers.on_cpu() else ACCELERATOR_CHUNK) // width)))


class PassEngine:
    """`problem` is traced at one chunk of rows. With a `scale`, the rows stand for that many times as many."""

    def __init__(
        self, problem: Problem, source: Source, peers: Peers, advance_bar: Callable[[int], Any], scale: float = 1.0
    ) -> None:
        self._problem, self._source, self._peers, self._advance_bar, self._scale = (
            problem,
            source,
            peers,
            advance_bar,
            scale,
        )
        traced = problem.traced
        assert traced.rows is not None
        self._chunk, self._types = traced.rows, tuple(traced.types[k] for k in traced.row_arrays)
        self._row_bytes = sum(kind.size * kind.dtype.itemsize for kind in self._types) // self._chunk
        self._capacity = self._chunk * max(1, SLAB_BYTES // (self._row_bytes * self._chunk))
        self._inputs = problem.shared_inputs()
        self._shared: dict[Any, list[Array]] = {}
        memory = (
            KEPT_BYTES
            if workers.on_cpu()
            else KEPT_SHARE * sum(d.memory_stats()["bytes_limit"] for d in workers.devices())
        )
        self._kept: dict[int, Slab] | None = (
            {} if source.is_stable and source.count * self._row_bytes <= memory else None
        )

    def runner(self, model: Model) -> Run:
        return lambda task: climb(lambda z, extras: model.evaluate(self, z, extras), task)

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        total = None
        for _, _, result in self.each_slab(function, *arguments):
            total = result if total is None else jax.tree.map(operator.add, total, result)
        return self._peers.add(jax.tree.map(lambda leaf: self._scale * leaf, total))

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return apply_to(self._problem.model.penalty, self._problem.penalty_inputs, None, function, *arguments)

    def each_slab(self, function: Callable[..., Any], *arguments: Array) -> Iterator[tuple[Block, slice, Any]]:
        kernel = compiled(_sum_over_chunks, self._problem.traced.terms, self._types, function, is_hot=True)

        def compute(job: tuple[int, tuple[tuple[Block, slice], Any]]) -> tuple[Block, slice, Any]:
            number, ((block, rows), device) = job
            device = block.device or device
            if (slab := (self._kept or {}).get(number)) is None:
                slab = jax.device_put(stage(block, rows, self._types, self._capacity), device)
                if self._kept is not None:
                    self._kept[number] = slab
            if device not in self._shared:
                self._shared[device] = jax.device_put(self._inputs, device)
            return block, rows, to_host(kernel(self._shared[device], slab, arguments))

        count = workers.worker_count()
        stretches = (
            span for block in self._source.blocks() for span in spans(block, self._capacity, self._chunk, count)
        )
        for block, rows, result in workers.in_threads(compute, enumerate(workers.with_devices(stretches))):
            self._advance_bar(rows.stop - rows.start)
            yield block, rows, result

    def head_start(self, model: Model, task: Task, optimizer: Optimizer | None) -> Array | None:
        if optimizer is not None:
            z = self._peers.average(self._by_minibatches(model, task, optimizer))
            before, after = (
                model.evaluate(self, at, task.aux).value if model.inner else model.total(self, Part.value, at)
                for at in (task.z, z)
            )
            return z if after > before else None
        size = int(min(SUBSAMPLE_SHARE * self._source.count, SUBSAMPLE_BYTES / self._row_bytes))
        is_enough = size >= max(1000, 20 * (model.outer + model.inner)) and model.outer <= MOST_DENSE
        sample = self._source.sample(size) if is_enough else None
        if not self._peers.all(sample is not None):
            return None
        assert sample is not None
        engine = PassEngine(
            self._problem, InMemory([sample]), self._peers, lambda _: None, self._source.count / sample.size
        )
        fit = engine.runner(model)(task._replace(budget=np.minimum(task.budget, SUBSAMPLE_STEPS)))
        if fit.outcome != INTERIOR:
            return None
        is_hessian_costly = not model.inner and model.outer >= FEWEST_FOR_CHEAP_STEPS
        return (
            self._by_gradients(model, fit) if is_hessian_costly and self._peers.all(self._source.is_stable) else fit.z
        )

    def _by_gradients(self, model: Model, fit: Climb) -> Array:
        """Step on all the rows with the subsample's Hessian, until two exact Newton steps can finish."""
        z, best, previous = fit.z, (-np.inf, fit.z), np.inf
        for _ in range(MOST_CHEAP_STEPS):
            value, gradient = model.total(self, Part.slope, z)
            whitened = gradient @ fit.root
            if not (value > best[0] and (decrement := whitened @ whitened) < previous / 4):
                break
            best, z = (value, z), z + fit.root @ whitened
            if previous < np.inf and decrement**2 / previous < 3e-3:
                return z
            previous = decrement
        return best[1]

    def _by_minibatches(self, model: Model, task: Task, optimizer: Optimizer) -> Array:
        size, rng = min(self._chunk, self._source.count), np.random.default_rng(0)
        scale = self._peers.add(np.float64(self._source.count)) / size

        def minibatches() -> Iterator[Slab]:
            while True:
                for block in self._source.blocks():
                    for _ in range(-(-block.size // size)):
                        drawn = block.rows(rng.integers(block.size, size=size))
                        yield stage(drawn, slice(0, size), self._types, self._chunk)

        step = compiled(_minibatch_step, model, optimizer, self._types)
        inputs = jax.device_put((self._inputs, self._problem.penalty_inputs))
        z, state = task.z, compiled(Optimizer.init, optimizer)(task.z)
        for slab in itertools.islice(minibatches(), int(task.budget)):
            z, state = jax.block_until_ready(step((z, state), task.aux, inputs, slab, scale))
        return np.asarray(z)


def _filled(inputs: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
    """The inputs with the rows in place of the Nones."""
    remaining = iter(rows)
    return [next(remaining) if value is None else value for value in inputs]


def _sum_over_chunks(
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


def _minibatch_step(
    model: Model, optimizer: Optimizer, types: Sequence[Any], now: Any, aux: Any, inputs: Any, slab: Slab, scale: Array
) -> Any:
    rows, weights = slab.chunk(np.int32(0), types)
    arguments = Arguments(_filled(inputs[0], rows), scale * weights, inputs[1])
    _, z, state = optimizer.step(lambda at: model.slope(at, aux, arguments), *now)
    return select(jnp.isfinite(z).all(), (z, state), now)
