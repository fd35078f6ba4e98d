"""Cut a program into the steps of a sweep, and run them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from jaxmle.sweep.compact import ONE, on_axes, total
from jaxmle.sweep.jacobians import HessianBlocks, Jacobian, SlopeDesign, merged
from jaxmle.sweep.nodes import Contraction, Copy, Elementwise, Saved, SweepStep
from jaxmle.tracing.host.translation import UnknownOperation
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.substitutes import has_substitute, is_shift_invariant
from jaxmle.tracing.xla import MOST_PROGRAMS

# A run of elementwise operations has a second derivative for each pair of its active operands.
MOST_OPERANDS = 4


class Sweep:
    """The derivatives of the sum of a program's output, whose first inputs hold the coordinates in `spans`."""

    def __init__(self, program: Program, spans: Sequence[range]) -> None:
        """Raise `UnknownOperation` if derivatives pass through anything that a sweep does not know."""
        self._spans, self._program = spans, program
        self._nodes = _nodes(*_opened(program), len(spans))
        self._result = self._nodes[-1]
        # The values whose Jacobians reach a second derivative.
        self._wanted: set[int] = set()
        self._last_read: dict[int, set[int]] = {}  # by each step's output, the operands that no later step reads
        read: set[int] = set()
        for node in reversed(self._nodes):
            self._last_read[node.output] = set(node.inputs) - read
            read.update(node.inputs)
            if node.is_curved or node.output in self._wanted:
                self._wanted.update(node.inputs[k] for k in node.active)

    def add(
        self, inputs: Sequence[np.ndarray], weights: np.ndarray | None, gradient: np.ndarray, half: np.ndarray | None
    ) -> float:
        """Return the weighted sum, and add its derivatives to `gradient` and to `half`, unless that is None.

        The Hessian is the sum of `half` and its transpose. `inputs` are all those of the program.
        """
        values = {k: np.asarray(x, self._program.slots[k].dtype)[..., None] for k, x in enumerate(inputs)}
        kept: list[Saved] = []
        for node in self._nodes:
            kept.append(node.evaluate([values[k] for k in node.inputs], 1 if half is None else 2))
            values[node.output] = kept[-1].pop(())
        shape, seed = self._result.shape, ONE
        if weights is not None:
            seed = on_axes(weights[:, None], [self._program.slots[self._program.outputs[0]].row_axis or 0], len(shape))
        value = total([values[self._result.output], seed], (*shape, 1), (1,)).item()
        del values
        adjoints = self._adjoints(kept, seed, half is not None)
        for k, span in enumerate(self._spans):
            if k in adjoints:
                gradient[span.start : span.stop] += np.broadcast_to(adjoints[k], self._piece(k)).ravel()
        if half is not None:
            self._blocks(kept, adjoints, len(gradient)).add_to(half)
        return value

    def _piece(self, k: int) -> tuple[int, ...]:
        return (*self._program.slots[k].shape, 1)

    def _adjoints(self, kept: list[Saved], seed: np.ndarray, is_curved: bool) -> dict[int, np.ndarray]:
        """The slopes of the total in the coordinates; and if `is_curved`, in each value with second derivatives."""
        adjoints = {self._result.output: seed}
        for node, its in zip(reversed(self._nodes), reversed(kept), strict=True):
            if (adjoint := (adjoints.get if is_curved and node.is_curved else adjoints.pop)(node.output, None)) is None:
                continue
            for k in node.active:
                if (slope := node.slope(its, adjoint, k)) is not None:
                    number = node.inputs[k]
                    adjoints[number] = adjoints[number] + slope if number in adjoints else slope
            if not is_curved:
                its.clear()
        return adjoints

    def _blocks(self, kept: list[Saved], adjoints: dict[int, np.ndarray], size: int) -> HessianBlocks:
        """Pass the Jacobians forward, and collect the weights that the second derivatives give to their designs."""
        jacobians: dict[int, Jacobian] = {
            k: {SlopeDesign(np.arange(span.start, span.stop).reshape(self._piece(k)), ONE, ONE): ONE}
            for k, span in enumerate(self._spans)
        }
        blocks = HessianBlocks()
        for node, its in zip(self._nodes, kept, strict=True):
            for number in (node.inputs[k] for k in node.active if node.is_curved or not isinstance(node, Elementwise)):
                jacobians[number] = merged(jacobians.get(number, {}))
            given = {k: jacobians.get(node.inputs[k], {}) for k in node.active}
            if node.is_curved and node.output in adjoints:
                node.curve(its, adjoints.pop(node.output), given, blocks)
            if node.output in self._wanted:
                jacobians[node.output] = node.jacobian(its, given, 2 * size)
            its.clear()
            for number in self._last_read[node.output]:
                jacobians.pop(number, None)
        return blocks


@lru_cache(MOST_PROGRAMS)
@double_precision()
def sweep_of(program: Program, spans: tuple[range, ...]) -> Sweep | None:
    """The sweep of a program, or None if it has an operation that a sweep does not know."""
    try:
        return Sweep(program, spans)
    except UnknownOperation:
        return None


@lru_cache(MOST_PROGRAMS)
def may_sweep(program: Program, pieces: int) -> bool:
    """A quick test, which traces nothing, of the operations that derivatives pass through."""
    program, held = _opened(program)
    active = _active(program, held, pieces)
    ops = [op for op in program.ops if not active.isdisjoint(op.outputs)]
    is_double = all(program.slots[k].dtype == np.float64 for k in active)
    has_loop = any(op.facts.kind is OpKind.CONTROL for op in program.ops)
    return bool(ops) and is_double and not has_loop and not program.has_effects and all(map(_is_known, ops))


def _is_known(op: Op) -> bool:
    if op.name == "gather" and op.params["fill_value"] is not None:  # It could be taken for a position.
        return not op.params["fill_value"] > 0
    return _is_elementwise(op) or op.facts.kind is OpKind.MOVE or op.name in ("dot_general", "reduce_sum", "scatter")


def _opened(program: Program) -> tuple[Program, set[int]]:
    """The program with JAX's `logsumexp` and `softmax` spelled out, and the values that derivatives do not pass.

    Those functions subtract a maximum, which changes nothing and so is held constant.
    """
    slots, literals, ops, same = list(program.slots), dict(program.literals), list[Op](), dict[int, int]()
    held = set[int]()
    for op in program.ops:
        op = op._replace(inputs=tuple(same.get(k, k) for k in op.inputs))
        if not is_shift_invariant(op):
            ops.append(op)
            continue
        body = op.bodies[0]
        numbers = [*op.inputs, *range(len(slots), len(slots) + len(body.slots) - body.arity)]
        slots += body.slots[body.arity :]
        literals |= {numbers[k]: x for k, x in body.literals.items()}
        for inner in body.ops:
            given, results = (tuple(numbers[k] for k in some) for some in (inner.inputs, inner.outputs))
            ops.append(inner._replace(inputs=given, outputs=results))
            held.update(results if inner.name == "reduce_max" else ())
        same.update(zip(op.outputs, (numbers[k] for k in body.outputs), strict=True))
    held.update(op.outputs[0] for op in ops if op.name == "stop_gradient")
    outputs = tuple(same.get(k, k) for k in program.outputs)
    return replace(program, slots=tuple(slots), ops=tuple(ops), outputs=outputs, literals=literals), held


def _active(program: Program, held: set[int], pieces: int) -> set[int]:
    """The values through which derivatives pass from the first so many inputs to the output."""
    moving = set(range(pieces))
    for op in program.ops:
        if not moving.isdisjoint(op.inputs):
            moving.update(k for k in op.outputs if k not in held and program.slots[k].dtype.kind not in "biu")
    return moving & program.needs(program.outputs, set(range(len(program.slots))) - moving)[1]


def _runs(program: Program, active: set[int]) -> dict[int, list[Op]]:
    """The operations that give each active value, by its number. Elementwise ones join their only reader's."""
    readers: dict[int, set[int]] = {k: {-1} for k in program.outputs}  # the runs that read each value
    runs: dict[int, list[Op]] = {}
    for op in reversed(program.ops):
        for output in [k for k in op.outputs if k in active] or [-1]:
            (run, *others), last = readers.get(output, {-1}), output
            if output >= 0 and run >= 0 and not others and _has_scalar_rule(op) and _has_scalar_rule(runs[run][-1]):
                joined = [op, *runs[run]]
                operands = {k for member in joined for k in member.inputs} - {member.outputs[0] for member in joined}
                if program.slots[run].shape == program.slots[output].shape and len(operands & active) <= MOST_OPERANDS:
                    last = run
            runs[last] = [op, *runs.get(last, [])]
            for k in op.inputs:
                readers.setdefault(k, set()).add(last)
    runs.pop(-1, None)
    return dict(reversed(runs.items()))


def _is_elementwise(op: Op) -> bool:
    return op.is_elementwise and op.name != "broadcast_in_dim"


def _has_scalar_rule(op: Op) -> bool:
    return op.facts.runs_at_any_shape or has_substitute(op)


def _nodes(program: Program, held: set[int], pieces: int) -> list[SweepStep]:
    """The steps in order. Each operand that is not active gets a plain step, just before it is first read."""
    active, known, nodes = _active(program, held, pieces), list(range(program.arity)), list[SweepStep]()
    for output, ops in _runs(program, active).items():
        made = {k for op in ops for k in op.outputs}
        operands = list(dict.fromkeys(k for op in ops for k in op.inputs if k not in made))
        if _is_elementwise(ops[-1]):  # Its literals stay, so that the rules can make use of them.
            operands = sorted(
                (k for k in operands if np.ndim(program.literals.get(k, []))), key=lambda k: k not in active
            )
        for k in operands:
            if k not in known:
                read = sorted(program.needs([k], known)[1].intersection(known))
                nodes.append(SweepStep(program.part(read, [k]), read, k))
                nodes[-1].plan  # noqa: B018 (it raises if NumPy cannot run the step)
                known.append(k)
        if _is_elementwise(ops[-1]):
            count, is_scalar = len(active.intersection(operands)), _has_scalar_rule(ops[-1])
            nodes.append(Elementwise(program.part(operands, [output]), operands, output, count, is_scalar))
        else:
            nodes.append(_linear(program, ops[0], output, active))
        known.append(output)
    return nodes


def _linear(program: Program, op: Op, output: int, active: set[int]) -> SweepStep:
    """The step for a product, a sum or a copy. A value that it reads twice is two operands."""
    count, params = len(op.inputs), op.params
    slots = tuple(program.slots[k] for k in (*op.inputs, *op.outputs))
    alone = op._replace(inputs=tuple(range(count)), outputs=tuple(range(count, len(slots))))
    single = Program(count, slots, (alone,), (count + op.outputs.index(output),))
    node = SweepStep(single, op.inputs, output, [k for k, number in enumerate(op.inputs) if number in active])
    shape, rank = node.shapes[0], len(node.shape)
    if op.name == "dot_general":
        axes, free = [], len(params["dimension_numbers"][1][0])
        for its_shape, summed, batch in zip(node.shapes, *params["dimension_numbers"], strict=True):
            others = [axis for axis in range(len(its_shape)) if axis not in (*summed, *batch)]
            places = {
                axis: k
                for first, some in ((0, batch), (free, others), (rank, summed))
                for k, axis in enumerate(some, first)
            }
            axes.append([places[axis] for axis in range(len(its_shape))])
            free += len(others)
        return Contraction(node, axes, tuple(shape[axis] for axis in params["dimension_numbers"][0][0]))
    if op.name in ("reduce_sum", "squeeze"):
        summed = params["axes" if op.name == "reduce_sum" else "dimensions"]
        order = [*(axis for axis in range(len(shape)) if axis not in summed), *summed]
        return Contraction(node, [np.argsort(order).tolist()], tuple(shape[axis] for axis in summed))
    if op.name == "broadcast_in_dim":
        return Contraction(node, [params["broadcast_dimensions"]], ())
    if op.name == "transpose":
        return Contraction(node, [np.argsort(params["permutation"]).tolist()], ())
    node.plan  # noqa: B018 (it raises if NumPy cannot run the step)
    return Copy(node)
