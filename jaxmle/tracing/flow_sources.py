"""Find the loops of a program that depend on few numbers, and put a `Flow` in the place of each."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxmle.numerics.arrays import Array
from jaxmle.policy import policy
from jaxmle.tracing.flows import Flow
from jaxmle.tracing.loop_parts import LoopParts, has_while
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program, digest, flatten
from jaxmle.tracing.substitutes import apply
from jaxmle.tracing.taylor import CHECKPOINTS, passes
from jaxmle.tracing.xla import MOST_PROGRAMS

# So few numbers get a variable each, with no search for those that could share one.
FEW_SOURCES = 3
_LOOPS = ("scan", "while", *CHECKPOINTS)


def with_flows(program: Program, count: int, through: Iterable[int]) -> Program:
    """The same function, with flows for the loops that depend on few numbers. Its values keep their numbers.

    Derivatives are taken in the first `count` inputs. A scan is replaced only if the inputs `through` reach it, in
    which more than two derivatives are taken, or if it holds a loop of unknown length.
    """
    if not any(op.name in _LOOPS for op in program.ops):
        return program
    limits = policy().most_flow_variables, policy().most_flow_numbers
    return _with_flows(program, tuple(range(count)), tuple(through), *limits)


@lru_cache(MOST_PROGRAMS)
def _with_flows(program: Program, inputs: tuple[int, ...], through: tuple[int, ...], most: int, room: int) -> Program:
    """As `with_flows`, for derivatives in these `inputs`, and with the policy's limits as part of the cache's key."""
    moving, reached = set(inputs), program.downstream(through)
    ops, needed = list[Op](), program.needs(program.outputs)[1]
    for op in program.ops:
        bits = sum(1 << n for n, k in enumerate(op.inputs) if k in moving)
        moving.update(k for k, mask in zip(op.outputs, passes(op, program), strict=True) if mask & bits)
        outputs, new = [k for k in op.outputs if k in needed], None
        if op.name in _LOOPS and not moving.isdisjoint(outputs):
            so_far = replace(program, ops=(*ops, op))
            if op.name == "scan" and not LoopParts.of(op, program).carried:
                new = _as_map(op, program, moving, most, room) if has_while(op) else None
            elif has_while(op):
                new = _as_flow(so_far, inputs, moving, outputs, most)
            elif op.name == "scan" and op.outputs[0] in reached:
                new = _as_flow(so_far, inputs, moving, outputs, _most_for_scan(op, program, moving, most, room))
        ops.append(new or op)
    return replace(program, ops=tuple(replace(program, ops=tuple(ops)).needs(program.outputs)[0]))


class _FlowCall(Primitive):
    """Stands in a program for the call of a `function`, which takes the inputs as a sequence."""

    multiple_results = True

    def bind(self, *inputs: Array, function: Callable[..., list[Array]]) -> list[Array]:  # type: ignore[override]
        return function(inputs)


_CALL = _FlowCall("call_flow")


def _most_for_scan(scan: Op, program: Program, moving: set[int], most: int, room: int) -> int:
    """The most variables for which a flow beats JAX's own derivatives of a scan, whose work grows more slowly.

    There are none if each step brings sources of its own, as in a latent series.
    """
    body, _, shared, carried = LoopParts.of(scan, program)
    if not moving.isdisjoint(scan.inputs[shared + carried :]):
        return 0
    numbers = scan.params["length"] * max(body.slots[k].size for k in body.outputs)
    return sum(math.comb(count + 4, 4) * numbers <= room for count in range(1, most + 1))


def _as_map(scan: Op, program: Program, moving: set[int], most: int, room: int) -> Op | None:
    """Run the steps of `lax.map` side by side, with flows in its body. None if that has a loop that is no flow."""
    body, captured = flatten(scan.params["jaxpr"])
    body = _with_flows(body, tuple(n for n, k in enumerate(scan.inputs) if k in moving), (), most, room)
    if any(has_while(op) or op.is_effect for op in body.ops):
        return None
    shared = LoopParts.of(scan, program).shared
    axes = [None if n < shared else 0 for n in range(len(scan.inputs))]
    function = jax.vmap(lambda inputs: body.run([*inputs, *captured], apply), (tuple(axes),))
    return scan._replace(primitive=_CALL, params={"function": function}, bodies=())


def _as_flow(program: Program, moved: Sequence[int], moving: set[int], outputs: list[int], most: int) -> Op | None:
    """An operation that gives these outputs of the program's last, a loop; None if it needs over `most` variables.

    Its sources are the values nearest to the loop, or else the program's inputs `moved`, if those are fewer.
    """
    loop, slots = program.ops[-1], program.slots
    kinds = lambda values: {getattr(slots[k].dtype, "kind", None) for k in values}
    if not most or "c" in kinds(moving) or not kinds(outputs) <= set("biuf"):
        return None
    if any(op.is_effect for body in loop.bodies for op in body.walk()):
        return None
    size = lambda values: sum(slots[k].size for k in values)
    needed = program.needs(outputs)[1]
    first, sources = [k for k in moved if k in needed], _nearest_sources(program, moving)

    def apart(values: list[int]) -> tuple[np.ndarray, np.ndarray] | None:
        variables = np.arange(size(values), dtype=np.int32)
        return (variables, variables[:, None].repeat(size(outputs), 1)) if 0 < len(variables) <= most else None

    choices = [(first, apart(first)), (sources, apart(sources))]
    if min(size(first), size(sources)) > FEW_SOURCES:
        from jaxmle.tracing.flow_links import share_variables  # SciPy's sparse matrices are slow to import.

        choices.insert(0, (sources, share_variables(_region(program, sources, outputs)[0], len(sources), most)))
    coloured = [(values, *found) for values, found in choices if found]
    if not coloured:
        return None
    sources, colours, picks = min(coloured, key=lambda choice: len(choice[2]))
    region, inputs = _region(program, sources, outputs)
    parts = np.split(colours, np.cumsum([size([k]) for k in sources])[:-1])
    variables = [part.reshape(slots[k].shape) for part, k in zip(parts, sources, strict=True)]
    flow = Flow(region, len(picks), tuple(map(digest, variables)), variables)
    signature: dict[str, Any] = {"flow": flow, "picks": digest(picks)}
    return Op(_CALL, {"function": partial(flow.run, picks)}, tuple(inputs), tuple(outputs), (), signature, False)


def _nearest_sources(program: Program, moving: set[int]) -> list[int]:
    """The moving values that the program's last operation rests on, none of which follows from the others.

    A solver passes its loop the first slope and the like, which follow from the rates. And a first state may be made
    of fewer numbers than it has, so each input is traced back while it comes from a single value that is no larger.
    """
    size, origins = lambda k: program.slots[k].size, {k: k for k in moving}
    for op in program.ops:
        found = {origins[k] for k in op.inputs if k in moving}
        if len(found) == 1 and op.facts.kind in (OpKind.ELEMENTWISE, OpKind.MOVE) and not op.facts.operands:
            origins |= {k: first for first in found for k in op.outputs if size(first) <= size(k)}
    candidates = {origins[k] for k in program.ops[-1].inputs if k in moving}
    sources = sorted(k for k in candidates if k < program.arity)
    known = set(sources)
    for op in program.ops[:-1]:
        if known.issuperset(moving.intersection(op.inputs)):
            known.update(op.outputs)
        else:
            sources += (new := [k for k in op.outputs if k in candidates])
            known.update(new)
    return sources


def _region(program: Program, sources: Sequence[int], outputs: Sequence[int]) -> tuple[Program, list[int]]:
    """The part of the program from the sources to the outputs, and its inputs: the sources, and all else it reads."""
    reached = program.downstream(sources)
    outside = {k for op in program.ops[:-1] for k in op.outputs if k not in reached} | set(range(program.arity))
    needed = program.needs(outputs, [*sources, *outside])[1]
    inputs = [*sources, *sorted(needed & outside - set(sources))]
    return program.part(inputs, outputs), inputs
