"""Choose how one dataset is evaluated: whole in a compiled loop, or in passes over slabs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.hashing import content_hash
from jaxmle.objective.likelihood import Likelihood, Traced
from jaxmle.objective.normal_model import normal_pieces
from jaxmle.objective.terms import SumPart
from jaxmle.objective.work import design_width, is_swept
from jaxmle.placement import placed
from jaxmle.policy import policy
from jaxmle.problem.table_reference import TableReference
from jaxmle.progress import progress
from jaxmle.running.chunks import chunk_rows, swept_rows
from jaxmle.running.invalid import explain_invalid, explain_penalty
from jaxmle.running.loops import has_loops, is_run_on_host
from jaxmle.running.passes import InMemory, PassEngine
from jaxmle.running.peers import Peers
from jaxmle.running.problem import Problem, with_separate_rows
from jaxmle.running.slabs import RowBlock, shards
from jaxmle.running.stream_source import StreamSource
from jaxmle.running.streams import Stream, batch_place, first_pass, naming
from jaxmle.running.whole import WholeEngine
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.solution import Solution
from jaxmle.tracing.rows import InteractionError

# For many more rows than this, JAX writes its indices in a wider type.
LONGEST_TRACE = 2**30


class Schedule(NamedTuple):
    """A problem, the engine chosen to evaluate it, and its number of observations in all processes together."""

    problem: Problem
    engine: WholeEngine | PassEngine
    nobs: Numeric
    first_batch: Problem | None = None  # of a stream, traced at that batch's length

    def explain_invalid(self) -> str | None:
        """Why the start is invalid on this process's rows, if it is."""
        if isinstance(self.engine, WholeEngine):
            return explain_invalid(self.problem)
        for block, rows, result in self.engine.each_slab(SumPart.slope, self.problem.starts[0]):
            if not all(np.isfinite(leaf).all() for leaf in result):
                bad = block.rows(rows)
                return explain_invalid(self.problem.on_rows(bad.arrays, bad.weights), bad.place)
        return explain_penalty(self.problem)

    def agrees_unsplit(self, solution: Solution) -> bool:
        """Whether splitting the rows left the log-likelihood as it is, at a maximum. All processes answer alike."""
        return isinstance(self.engine, WholeEngine) or not solution.converged or self.engine.agrees_unsplit(solution)


def schedule_arrays(problem: Problem, peers: Peers, uses_optimizer: bool) -> Schedule:
    """Schedule data in memory. They take passes if they are large or spread out, and their rows can be split."""
    problem, is_global = _without_replicas(problem, peers)
    traced = problem.traced
    arrays = [problem.data.arrays[k] for k in traced.row_arrays]
    is_sharded = any(isinstance(array, jax.Array) and len(array.devices()) > 1 for array in arrays)
    if peers.count == 1 and not (is_sharded or uses_optimizer) and normal_pieces(problem.model):
        engine = WholeEngine(problem.model, problem.arguments())
        if engine.dense_normal:  # It reduces the rows itself, however many they are.
            return Schedule(problem, engine, problem.nobs)
    if peers.count > 1 and not is_global:
        peers = peers.unless_replicated(
            content_hash(([problem.data.arrays[k] for k in traced.data_used], problem.weights))
        )
    if peers.count > 1 and not is_global:
        if problem.structure and problem.model.inner:
            raise ValueError("A fit across processes takes no latent(): their density belongs to no row.")
        chunked = with_separate_rows(problem.likelihood, traced, chunk_rows(traced), "A fit across processes needs")
        total = int(peers.add(np.int64(traced.rows or 0)))
        _require_same_at(problem.likelihood, chunked, [total], "A fit across processes needs")
    elif (problem.structure is None and _is_large(problem, uses_optimizer)) or (
        (is_global or is_sharded) and not (problem.structure and problem.model.inner)
    ):
        try:
            length = swept_rows(traced) if _is_for_sweep(problem, uses_optimizer) else chunk_rows(traced)
            chunked = problem.likelihood.resize(traced, length)
        except InteractionError as error:
            if is_global:
                raise ValueError(
                    f"A fit across processes needs rows that do not interact, but in loglik {error}."
                ) from None
            return Schedule(problem, WholeEngine(problem.model, problem.arguments()), problem.nobs)
    else:
        return Schedule(problem, WholeEngine(problem.model, problem.arguments()), problem.nobs)
    # A process whose shards are all replicas of another's still takes part in every sum, with a row of no weight.
    nothing = RowBlock([np.zeros((1, *array.shape[1:]), array.dtype) for array in arrays], np.zeros(1))
    source = InMemory(shards(arrays, problem.weights) or [nothing])
    nobs = sum(block.nobs for block in source.shards)
    problem = _agreed(replace(problem, traced=chunked), peers)
    return Schedule(problem, PassEngine(problem, source, peers), peers.add(np.float64(nobs)))


def schedule_stream(
    stream: Stream, pose: Callable[[Any], Problem], weights: Any, peers: Peers, stack: ExitStack
) -> Schedule:
    """Survey a stream and schedule passes over it.

    `pose` makes the problem from the first batch, `weights` names a column or is None, and `stack` keeps the progress
    bar open and the choice of device in force.
    """
    (number, first), batches = first_pass(stream.batches(), {"freq_weights": weights})
    with naming(batch_place(number)):
        problem = pose(first)
    # The first batch stands for all that has no rows, and must outlive a buffer that the reader reuses.
    copies = [np.array(a) if k in problem.traced.data_used else a for k, a in enumerate(problem.data.arrays)]
    problem = replace(problem, data=replace(problem.data, arrays=copies, table=TableReference()))
    if any(entry.is_latent for entry in problem.layout.entries):
        raise ValueError("A stream takes reml=, but no latent(): the density of the latents belongs to no row.")
    with_separate_rows(problem.likelihood, problem.traced, problem.traced.rows, "A stream needs")
    advance_bar = stack.enter_context(progress(None, " rows", "Reading the stream"))
    source = StreamSource(batches, stream, problem, weights, advance_bar)
    stack.enter_context(placed(problem.step_numbers * source.count / (problem.traced.rows or 1)))
    peers = peers.unless_replicated(source.checksum)
    dtypes = dict(zip(problem.traced.row_arrays, source.dtypes, strict=True))
    try:
        traced = problem.likelihood.trace(
            [jax.ShapeDtypeStruct(a.shape, dtypes.get(k, a.dtype)) for k, a in enumerate(problem.data.arrays)]
        )
    except TypeError as error:
        raise ValueError(f"{source.first_floats}, where loglik needs integers. Is a value missing there?") from error
    chunked = with_separate_rows(
        problem.likelihood, traced, chunk_rows(traced, 4 * (traced.rows or 1)), "A stream needs"
    )
    total = int(peers.add(np.int64(source.count)))
    _require_same_at(problem.likelihood, chunked, {*source.lengths, source.count, total}, "A stream needs")
    first_batch, problem = problem, _agreed(replace(problem, traced=chunked), peers)
    engine = PassEngine(problem, source, peers, advance_bar)
    return Schedule(problem, engine, peers.add(np.float64(source.nobs)), first_batch)


def _require_same_at(likelihood: Likelihood, traced: Traced, lengths: Iterable[int], who_needs: str) -> None:
    try:
        likelihood.require_same_at(traced, (min(length, LONGEST_TRACE) for length in lengths))
    except InteractionError as error:
        raise ValueError(f"{who_needs} a log-likelihood that is the same at any number of rows, but {error}.") from None


def _is_large(problem: Problem, uses_optimizer: bool) -> bool:
    """Whether the rows' intermediate arrays, or those of the Hessian, are large enough to call for passes."""
    if has_loops(problem.model) and not uses_optimizer and is_run_on_host(problem.model, problem.arguments()):
        return False  # That route cuts its own pieces.
    rows, size = problem.traced.rows or 0, problem.layout.size
    largest = max(slot.size for slot in problem.traced.terms.program.slots)
    if _is_for_sweep(problem, uses_optimizer):
        return rows > 2 and max(largest, rows * design_width(problem.traced.terms) // 16) > policy().whole_for_newton
    hessian = None if uses_optimizer or size > MOST_DENSE else size * problem.traced.terms.largest
    return policy().takes_passes(rows, largest, hessian)


def _is_for_sweep(problem: Problem, uses_optimizer: bool) -> bool:
    """Whether most evaluations will be sweeps, which want longer chunks than compiled code does."""
    return not (uses_optimizer or problem.model.inner) and bool(problem.traced.rows) and is_swept(problem.traced.terms)


def _without_replicas(problem: Problem, peers: Peers) -> tuple[Problem, bool]:
    """Bring to the host each global array that every process holds in full. Also, whether any rows stay global."""
    if not jax.distributed.is_initialized():
        return problem, False
    arrays: list[Any] = [*problem.data.arrays, problem.weights]
    used = [*problem.traced.data_used, -1]
    everywhere = np.asarray(peers.gather(np.array([_is_whole(arrays[k]) for k in used])).all(0))
    is_whole = dict(zip(used, everywhere, strict=True))
    for k in used:
        if is_whole[k] and isinstance(spread := arrays[k], jax.Array) and not spread.is_fully_addressable:
            arrays[k] = np.empty(spread.shape, spread.dtype)
            for shard in spread.addressable_shards:
                arrays[k][shard.index] = shard.data
    problem = replace(problem, data=replace(problem.data, arrays=arrays[:-1]), weights=arrays[-1])
    return problem, not all(is_whole[k] for k in [*problem.traced.row_arrays, -1])


def _is_whole(array: Array) -> bool:
    """Whether this process holds every element of the array."""
    if not isinstance(array, jax.Array):
        return True
    return sum({str(shard.index): shard.data.size for shard in array.addressable_shards}.values()) == array.size


def _agreed(problem: Problem, peers: Peers) -> Problem:
    """The problem with the first process's starts and bounds, since each may have computed them from its rows."""
    if peers.count == 1:
        return problem
    counts = peers.gather(np.array([problem.layout.outer, problem.layout.size, len(problem.starts)]))
    if (counts != counts[0]).any():
        raise ValueError("The processes of one fit must pass the same parameters in init, and as many starts.")
    settings, starts = jax.tree.map(lambda leaf: leaf[0], peers.gather((problem.settings, problem.starts)))
    return replace(problem, settings=settings, starts=starts)
