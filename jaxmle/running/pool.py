"""Run Newton's method on a block of datasets in one compiled loop.

A fixed number of lanes advance together, and lanes whose datasets are done take the next ones, so that no
dataset waits for a straggler. Whatever does not depend on the parameters is computed once per block.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, pack, select, take, to_host
from jaxmle.policy import policy
from jaxmle.solver.climbing import climb
from jaxmle.solver.newton import Climb, Point, Run, State, Task, advance, begin, finish
from jaxmle.solver.objective import PureObjective
from jaxmle.solver.status import INVALID, RUNNING
from jaxmle.tracing.program import Program
from jaxmle.tracing.tuning import apart, final_program, run_tuned
from jaxmle.tracing.xla import MOST_PROGRAMS, jitted


class Staged(NamedTuple):
    """An objective split into what is computed once for each dataset, and what is computed at each step.

    The `_mapped` fields say which values have a leading axis of datasets.
    """

    prepare: Program  # from the arguments and the constants to the prepared values
    lay_out: Program  # from one dataset's prepared values to its inputs, in the order in which they are read
    evaluate: Program  # from z, aux and those inputs to the point
    arguments_mapped: tuple[bool, ...]
    prepared_mapped: tuple[bool, ...]
    inputs_mapped: tuple[bool, ...]
    point_structure: Any


def run_pooled(objective: PureObjective, arguments: Any, mapped: Any, lanes: int, device: Any = None) -> Run:
    """Run tasks on a block of datasets; `task.dataset` says which.

    `mapped` is a pytree like `arguments`, true where an array has a leading dataset axis. The length of that axis
    is part of the compiled program. `lanes` datasets are vectorized; 1 suits those with much work or inner loops.
    """
    arrays, structure = jax.tree.flatten(arguments)
    flags = tuple(jax.tree.leaves(mapped))
    capacity = next(len(array) for array, flag in zip(arrays, flags, strict=True) if flag)
    types = tuple(jax.ShapeDtypeStruct(a.shape[flag:], a.dtype) for a, flag in zip(arrays, flags, strict=True))
    prepared: list[Array] = []

    def run(task: Task) -> Climb:
        point, point_structure = jax.tree.flatten((task.z, task.aux))
        point_types = tuple(jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype) for leaf in point)
        staged, constants = _stage(objective, point_structure, point_types, structure, types, flags)
        if not prepared:
            prepared.extend(_prepare(staged, jax.device_put([*arrays, *constants], device or policy().devices()[0])))
        which = np.flatnonzero(task.budget >= 0)
        queue = np.zeros(capacity, np.intp)
        queue[: len(which)] = which
        schedule = _one_by_one if lanes == 1 else _in_lanes
        loop = jitted(schedule, staged, min(lanes, capacity), capacity, is_hot=True)
        results = to_host(loop(jax.tree.map(lambda leaf: leaf.take(queue, -1), task), np.int32(len(which)), prepared))
        if len(which) == len(task.budget):
            return take(results, slice(len(which)))
        results = take(results, np.maximum(np.cumsum(task.budget >= 0) - 1, 0))
        return results._replace(outcome=np.where(task.budget >= 0, results.outcome, INVALID))

    return run


@lru_cache(MOST_PROGRAMS)
def _stage(
    objective: PureObjective,
    point_structure: Any,
    point_types: tuple[Any, ...],
    structure: Any,
    types: tuple[Any, ...],
    flags: tuple[bool, ...],
) -> tuple[Staged, list[Array]]:
    """Trace the objective for one dataset and split it. Also return the constants that it captures.

    `point_structure` and `point_types` describe z and aux. `structure`, `types` and `flags` describe the arguments.
    """

    def flat_objective(point: Sequence[Array], arrays: Sequence[Array]) -> Point:
        z, aux = point_structure.unflatten(point)
        return objective(z, aux, structure.unflatten(arrays))

    program, constants, shapes = final_program(flat_objective, point_types, types)
    count = len(point_types)
    # Left to each step: what depends on the point, and any view that is read by such an operation.
    late = program.downstream(range(count))
    needed = set(program.outputs)
    for op in reversed(program.ops):
        if op.outputs[0] in late or (op.facts.is_view and op.outputs[0] in needed):
            late.update(op.outputs)
            needed.update(op.inputs)
    prepared = sorted(needed - late - program.literals.keys())
    transposed = [op.outputs[0] for op in program.ops if op.name == "transpose" and op.inputs[0] in prepared]
    inputs = sorted(program.needs(program.outputs, [*prepared, *transposed])[1] & {*prepared, *transposed})
    varies = program.downstream(count + k for k, flag in enumerate(flags) if flag)
    staged = Staged(
        prepare=program.part(range(count, program.arity), prepared),
        lay_out=program.part(prepared, inputs),
        evaluate=program.part([*range(count), *inputs], program.outputs),
        arguments_mapped=flags + (False,) * len(constants),
        prepared_mapped=tuple(value in varies for value in prepared),
        inputs_mapped=tuple(value in varies for value in inputs),
        point_structure=jax.tree.structure(shapes),
    )
    return staged, constants


def _axes(flags: Sequence[bool]) -> list[int | None]:
    return [0 if flag else None for flag in flags]


def _prepare(staged: Staged, arrays: list[Array]) -> list[Array]:
    """The prepared values. Those that are arguments as they stand bypass the program, which would copy them."""
    program = staged.prepare
    computed = [k for k in program.outputs if k >= program.arity]
    results = jitted(_compute, staged, is_hot=True)(arrays, np.True_) if computed else []
    values = dict(enumerate(arrays)) | dict(zip(computed, results, strict=True))
    return [values[k] for k in program.outputs]


def _compute(staged: Staged, arrays: list[Array], opaque_true: Array) -> list[Array]:
    """The prepared values that need computing, for all datasets. `opaque_true` is as `run_tuned` takes it."""
    program = staged.prepare
    is_computed = [k >= program.arity for k in program.outputs]

    def run(arrays: list[Array]) -> list[Array]:
        return list(compress(run_tuned(program, arrays, opaque_true), is_computed))

    out_axes = list(compress(_axes(staged.prepared_mapped), is_computed))
    return jax.vmap(run, (_axes(staged.arguments_mapped),), out_axes)(arrays)


def _evaluate(staged: Staged, opaque_true: Array, z: Array, aux: Any, prepared: Sequence[Array]) -> Point:
    return staged.point_structure.unflatten(
        run_tuned(staged.evaluate, [z, *jax.tree.leaves(aux), *prepared], opaque_true)
    )


def _of_dataset(staged: Staged, prepared: Sequence[jax.Array], dataset: Array) -> list[Array]:
    """The inputs of `staged.evaluate` for one dataset, or for a vector of them."""
    pairs = zip(prepared, staged.prepared_mapped, strict=True)
    selected = [
        array.at[dataset].get(mode="promise_in_bounds", wrap_negative_indices=False) if flag else array
        for array, flag in pairs
    ]
    if not dataset.ndim:
        return staged.lay_out.run(selected)
    in_axes, out_axes = (_axes(staged.prepared_mapped),), _axes(staged.inputs_mapped)
    return jax.vmap(staged.lay_out.run, in_axes, out_axes, axis_size=len(dataset))(selected)


def _one_by_one(
    staged: Staged, lanes: int, capacity: int, tasks: Task, count: Array, prepared: Sequence[Array]
) -> Climb:
    """Climb the first `count` tasks one after another. The signature is that of `_in_lanes`."""

    def solve(k: Array, results: Climb) -> Climb:
        task = take(tasks, k)
        inputs = _of_dataset(staged, prepared, task.dataset)
        fit = climb(lambda z, aux: _evaluate(staged, count > 0, z, aux, inputs), task)
        return jax.tree.map(lambda whole, part: whole.at[..., k].set(part), results, fit)

    return jax.lax.fori_loop(0, count, solve, finish(begin(tasks)))


def _in_lanes(staged: Staged, lanes: int, capacity: int, tasks: Task, count: Array, prepared: Sequence[Array]) -> Climb:
    """Climb the first `count` of `capacity` tasks, `lanes` at a time.

    The loop carries each lane's state, the place of its task in the queue, the number of tasks drawn so far, and the
    results.
    """
    evaluate = jax.vmap(
        lambda *values: _evaluate(staged, count > 0, *values), (-1, -1, _axes(staged.inputs_mapped)), -1
    )
    queue, unpack_tasks = pack(tasks)
    results, unpack_results = pack(finish(begin(tasks)))

    def fresh(places: Array) -> State:
        return begin(unpack_tasks(queue.at[jnp.minimum(places, count - 1)].get(mode="clip")))

    def iterate(carry: tuple[State, Array, Array, jax.Array]) -> tuple[State, Array, Array, jax.Array]:
        state, places, drawn, results = carry
        inputs, is_real = _of_dataset(staged, prepared, state.task.dataset), places < count

        def step(state: State) -> State:
            point = evaluate(state.trial, state.point.aux, inputs)
            return apart(count > 0, lambda: select(state.outcome == RUNNING, advance(state, point), state), state)

        # Refilling costs about as much as a step, so it waits until most lanes are done.
        few = jnp.where(drawn < count, lanes // 4, 0)
        state = jax.lax.while_loop(lambda state: (is_real & (state.outcome == RUNNING)).sum() > few, step, state)
        done = state.outcome != RUNNING
        results = results.at[jnp.where(done & is_real, places, capacity)].set(pack(finish(state))[0], mode="drop")
        places = jnp.where(done, drawn - 1 + jnp.cumsum(done, dtype=jnp.int32), places)
        return select(done, fresh(places), state), places, drawn + done.sum(dtype=jnp.int32), results

    places = jnp.arange(lanes, dtype=jnp.int32)
    first = fresh(places), places, jnp.int32(lanes), results
    return unpack_results(jax.lax.while_loop(lambda carry: (carry[1] < count).any(), iterate, first)[-1])
