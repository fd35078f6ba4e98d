"""The engine for large data: each evaluation is a pass that adds up sums over slabs of rows, on all cores."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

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
from jaxmle.running.whole import apply_to
from jaxmle.solver.first_order import Optimizer
from jaxmle.solver.newton import MOST_DENSE, Run, Task, climb
from jaxmle.solver.status import INTERIOR

# Numbers in a chunk's widest array: on a CPU it should stay in the cache, on an accelerator fill the device.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**15, 2**24
SLAB_BYTES = 2**22
# Slabs are kept between passes up to this many bytes on the host, or this share of an accelerator's memory.
KEPT_BYTES, KEPT_SHARE = 2**25, 0.5
SUBSAMPLE_SHARE, SUBSAMPLE_BYTES, SUBSAMPLE_STEPS = 1 / 16, 2**25, 100


class Source(Protocol):
    """Rows that can be read again and again."""

    count: int
    is_stable: bool  # whether slabs made from one reading serve the next

    def blocks(self) -> Iterable[Block]: ...

    def sample(self, size: int) -> Block | None:
        """About `size` rows from all over the data."""


class InMemory(NamedTuple):
    shards: Sequence[Block]
    is_stable: bool = True

    @property
    def count(self) -> int:  # type: ignore[override]
        return sum(map(len, self.shards))

    def blocks(self) -> Iterable[Block]:
        return self.shards

    def sample(self, size: int) -> Block | None:
        if any(block.device is not None for block in self.shards):
            return None
        (block,) = self.shards
        stride = len(block) // size
        # One row at random from each stretch, so that neither sorted nor periodic data mislead.
        return block.rows(np.arange(size) * stride + np.random.default_rng(0).integers(stride, size=size))


def chunk_rows(traced: Traced) -> int:
    assert traced.rows is not None
    sizes = (math.prod(slot.shape) for slot in traced.terms.program.slots if traced.rows in slot.shape)
    width = max(4, max(sizes) // traced.rows)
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
        self._chunk, self._types = traced.rows, [traced.types[k] for k in traced.row_arrays]
        self._positions = tuple(map(traced.position, traced.row_arrays))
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
        kernel = compiled(_sum_over_chunks, self._problem.traced.terms, self._positions, self._chunk, function)

        def compute(job: tuple[int, tuple[tuple[Block, slice], Any]]) -> tuple[Block, slice, Any]:
            number, ((block, rows), device) = job
            device = block.device or device
            if (slab := (self._kept or {}).get(number)) is None:
                slab = jax.device_put(stage(block, rows, self._types, self._capacity, self._chunk), device)
                if self._kept is not None:
                    self._kept[number] = slab
            if device not in self._shared:
                self._shared[device] = jax.device_put(self._inputs, device)
            return block, rows, to_host(kernel(self._shared[device], slab, arguments))

        count = workers.worker_count()
        stretches = (span for block in self._source.blocks() for span in spans(block, self._capacity, count))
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
            self._problem, InMemory([sample]), self._peers, lambda _: None, self._source.count / len(sample)
        )
        fit = engine.runner(model)(task._replace(budget=np.minimum(task.budget, SUBSAMPLE_STEPS)))
        return fit.z if fit.outcome == INTERIOR else None

    def _by_minibatches(self, model: Model, task: Task, optimizer: Optimizer) -> Array:
        size, rng = min(self._chunk, self._source.count), np.random.default_rng(0)
        scale = self._peers.add(np.float64(self._source.count)) / size

        def minibatches() -> Iterator[Slab]:
            while True:
                for block in self._source.blocks():
                    for _ in range(-(-len(block) // size)):
                        drawn = block.rows(rng.integers(len(block), size=size))
                        yield stage(drawn, slice(0, size), self._types, self._chunk, self._chunk)

        step = compiled(_minibatch_step, model, optimizer, self._positions)
        inputs = jax.device_put((self._inputs, self._problem.penalty_inputs))
        z, state = task.z, compiled(Optimizer.init, optimizer)(task.z)
        for slab in itertools.islice(minibatches(), int(task.budget)):
            z, state = jax.block_until_ready(step(z, state, task.aux, inputs, slab, scale))
        return np.asarray(z)


def _weights(slab: Slab, start: Array, size: int) -> Array:
    counts = start + jnp.arange(size, dtype=jnp.int32) < slab.count
    return jnp.where(
        counts, 1.0 if slab.weights is None else jax.lax.dynamic_slice_in_dim(slab.weights, start, size), 0
    )


def _filled(inputs: Sequence[Array], positions: Sequence[int], rows: Sequence[Array]) -> list[Array]:
    by_position = dict(zip(positions, rows, strict=True))
    return [by_position.get(k, value) for k, value in enumerate(inputs)]


def _sum_over_chunks(
    terms: Terms,
    positions: tuple[int, ...],
    chunk: int,
    function: Callable[..., Any],
    inputs: Sequence[Array],
    slab: Slab,
    arguments: Sequence[Array],
) -> Any:
    @jax.jit
    def of_chunk(start: Array) -> Any:
        rows = [
            jax.lax.dynamic_slice_in_dim(array, start, chunk, allow_negative_indices=False) for array in slab.arrays
        ]
        return function(Part(terms, _filled(inputs, positions, rows), _weights(slab, start, chunk)), *arguments)

    zeros = jax.tree.map(jnp.zeros_like, of_chunk.eval_shape(np.int32(0)))
    return jax.lax.fori_loop(
        np.int32(0),
        -(-slab.count // chunk),
        lambda k, total: jax.tree.map(operator.add, total, of_chunk(k * chunk)),
        zeros,
    )


def _minibatch_step(
    model: Model,
    optimizer: Optimizer,
    positions: tuple[int, ...],
    z: Array,
    state: Any,
    aux: Any,
    inputs: Any,
    slab: Slab,
    scale: Array,
) -> Any:
    arguments = Arguments(
        _filled(inputs[0], positions, slab.arrays), scale * _weights(slab, 0, len(slab.arrays[0])), inputs[1]
    )
    _, moved, new_state = optimizer.step(lambda at: model.slope(at, aux, arguments), z, state)
    return select(jnp.isfinite(moved).all(), (moved, new_state), (z, state))
