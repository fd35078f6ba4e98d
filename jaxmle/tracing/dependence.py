"""Follow the latents through a program, element by element, to find which pairs its Hessian couples.

Two latents are coupled only if they meet in one element of an operation that is not linear. The analysis is
conservative, and holds for all values of the parameters: what it cannot follow, it takes to couple everything. Its
records are the *links* of `links.py`, which say for each element of an array which latents it depends on.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from scipy import sparse

from jaxmle.numerics.arrays import Array
from jaxmle.tracing import links as sets
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.links import EntangledError, Links
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.products import PRODUCTS
from jaxmle.tracing.program import Op, Program, body_of, flatten

# How many steps back a loop's carry may remember.
LONGEST_MEMORY = 16


class Dependence:
    """The links of every value of a program, and the pairs of links that meet in operations that are not linear.

    The argument `links` has those of the first inputs, or None for an input without latents. `values` has the inputs
    that are known, by position: the data, but no parameter. A value that cannot be followed has an `EntangledError` for
    its links, which is raised only if an operation that is not linear uses that value.
    """

    def __init__(self, program: Program, links: Sequence[Links | None], values: dict[int, Array]) -> None:
        self.program, self.values = program, values
        self.links = {k: linked for k, linked in enumerate(links) if linked is not None}
        self.pairs: dict[Any, tuple[Links, Links]] = {}  # in each element, the first's latents meet the second's
        self.curved: set[int] = set()  # the first outputs of the operations that are not linear in the latents
        self.consulted: set[int] = set()  # the inputs whose values the analysis rests on
        self._unknown = program.downstream(k for k in range(program.arity) if k not in values)
        for op in program.ops:
            if not self.links.keys().isdisjoint(op.inputs):
                results = zip(op.outputs, self._read(op, [self.links.get(k) for k in op.inputs]), strict=True)
                self.links |= {k: linked for k, linked in results if _size(linked)}

    @property
    def outputs(self) -> list[Links | None]:
        return [self.links.get(k) for k in self.program.outputs]

    def known(self, value: int) -> np.ndarray | None:
        """Compute the value with this number from the data, or return None if it depends on an unknown input."""
        if value in self._unknown:
            return None
        inputs = sorted(self.program.needs([value])[1] & self.values.keys())
        self.consulted.update(inputs)
        if value in self.values or value in self.program.literals:
            return np.asarray((self.values | self.program.literals)[value])
        (result,) = compiled(Program.run, self.program.part(inputs, [value]))([self.values[k] for k in inputs])
        return np.asarray(result)

    def _read(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """Return the links of an operation's outputs from those of its inputs, and record which latents meet in it."""
        if op.is_effect or op.name == "after_effects":
            return [None if op.is_effect else links[0]]
        if op.name == "flow":
            return [self._flow(op, links)]
        if op.name == "scan":
            return self._scan(op, links)
        if op.facts.kind is OpKind.CALL:
            return self._call(op, links)
        if op.name in _CALLS:
            return _CALLS[op.name](self, op, links)
        linear = op.facts.is_linear([k for k, linked in enumerate(links) if linked is not None])
        try:
            if errors := [linked for linked in links if isinstance(linked, EntangledError)]:
                raise errors[0]
            results = self._follow(op, links)
        except EntangledError as error:
            if not linear:
                raise
            return [error] * len(op.outputs)
        if not linear and op.name != "mul" and op.name not in PRODUCTS:
            self._curve(op, [(linked, linked) for linked in results])
        return results

    def _curve(self, op: Op, pairs: Sequence[tuple[Links, Links]]) -> None:
        """Record that an operation is not linear, and which pairs of links meet in it."""
        if pairs:
            self.curved.add(op.outputs[0])
            self.pairs |= {(id(left), id(right)): (left, right) for left, right in pairs}

    def _follow(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """The links of the outputs of an operation that has no body."""
        shapes, result = [self.program.slots[k].shape for k in op.inputs], self.program.slots[op.outputs[0]].shape
        if op.facts.kind is OpKind.ELEMENTWISE:
            pairs = zip(links, shapes, strict=True)
            parts = [sets.stretch(linked, shape, result) for linked, shape in pairs if linked is not None]
            return [self._multiply(op, parts) if op.name == "mul" else sets.union(parts)]
        if op.facts.kind is OpKind.MOVE:
            return self._move(op, links, shapes)
        if op.facts.kind is OpKind.REDUCTION:
            return [sets.collapse(links[0], shapes[0], op.params["axes"])[0]]
        if op.facts.kind is OpKind.ALONG_AXIS:
            return [sets.mix(links[0], shapes[0], [op.params["axis"]])]
        if op.name in PRODUCTS:
            return [self._sum_products(op, links, *PRODUCTS[op.name](op, shapes, result))]
        if op.facts.kind is OpKind.SCATTER and (index := self.known(op.inputs[1])) is not None:
            return [sets.union([links[0], _scattered(op, links[2], index, shapes)])]
        if op.name in ("triangular_solve", "cholesky"):
            batch = (*result[:-2], 1, 1)
            parts = [] if links[0] is None else [sets.collapse(links[0], shapes[0], [len(batch) - 2, len(batch) - 1])]
            if len(links) > 1 and links[1] is not None:
                parts.append(sets.collapse(links[1], result, [len(result) - 1 - op.params["left_side"]]))
            return [sets.union([sets.stretch(linked, shape, result) for linked, shape in parts])]
        raise EntangledError(f"it passes them through `{op.name}`, which may couple any of them")

    def _move(self, op: Op, links: list[Links | None], shapes: list[sets.Shape]) -> list[Links | None]:
        """Follow an operation that copies elements, by running it on the elements' numbers."""
        if op.name in ("reshape", "squeeze") and not (op.name == "reshape" and op.params["dimensions"]):
            return links
        count = op.facts.operands or len(links)
        indices = [self.known(k) for k in op.inputs[count:]]
        if any(index is None for index in indices):
            if op.name != "gather" or links[1] is not None:
                raise EntangledError("it indexes them by a value that depends on the parameters")
            links = [sets.mix(links[0], shapes[0], op.params["dimension_numbers"].start_index_map)]
            indices = [np.zeros(shapes[1], np.int32)]
        numbers, first = [], 1.0
        for linked, shape in zip(links[:count], shapes, strict=False):
            numbers.append(np.zeros(shape) if linked is None else sets.positions(shape) + first)
            first += 0 if linked is None else math.prod(shape)
        moved = compiled(Program.run, _alone(op))([*numbers, *indices])
        present = [linked for linked in links if linked is not None]
        stacked = sparse.vstack(present, "csr") if len(present) > 1 else present[0]
        rows = [np.where((x >= 1) & (x < first), x, 0).astype(np.int32) - 1 for x in moved]
        return [sets.pick(stacked, sources) for sources in rows]

    def _multiply(self, op: Op, factors: list[Links]) -> Links:
        """The links of a product. The latents of one factor meet those of the other, but not one another."""
        self._curve(op, [(factors[0], factors[1])] if len(factors) > 1 else [])
        return sets.union(factors)

    def _sum_products(self, op: Op, links: list[Links | None], *numbers: np.ndarray) -> Links:
        """The links of a sum of the products that `products.py` lists, leaving out those with a zero of the data."""
        *sides, destinations = numbers
        is_kept = (sides[0] >= 0) & (sides[1] >= 0)
        for k, side in zip(op.inputs, sides, strict=True):
            if (value := self.known(k)) is not None:
                is_kept &= (value != 0).ravel()[side]
        factors = [
            sets.pick(linked, side[is_kept]) for linked, side in zip(links, sides, strict=True) if linked is not None
        ]
        size = self.program.slots[op.outputs[0]].size
        return sets.merge(self._multiply(op, factors), destinations[is_kept], size)

    def _enter(
        self, op: Op, body: ClosedJaxpr, links: Sequence[Links | None], values: Sequence[Array | None]
    ) -> "Dependence":
        """Analyse the body of an operation, and count the pairs that meet there as the operation's."""
        program, captured = flatten(body)
        inner = Dependence(program, links, {k: v for k, v in enumerate([*values, *captured]) if v is not None})
        self._curve(op, list(inner.pairs.values()))
        return inner

    def _arguments(self, body: Program, inputs: Sequence[int]) -> list[Array | None]:
        """The values of a body's inputs, where it may index with them."""
        is_indexing = any(op.facts.operands or op.facts.kind is OpKind.SCATTER for op in body.walk())
        is_whole = [not jnp.issubdtype(self.program.slots[k].dtype, np.floating) for k in inputs]
        return [self.known(k) if is_indexing and whole else None for k, whole in zip(inputs, is_whole, strict=True)]

    def _call(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        return self._enter(op, body_of(op.params), links, self._arguments(op.bodies[0], op.inputs)).outputs

    def _flow(self, op: Op, links: list[Links | None]) -> Links | None:
        """Each element of a `Flow` rests on its own sources, which the first input lists."""
        others = links[1 + len(op.params["flow"].variables) :]
        if isinstance(links[0], EntangledError) or any(linked is not None for linked in others):
            raise EntangledError("it passes them into a loop in a way that may couple any of them")
        if links[0] is None:
            return None
        shape, result = (self.program.slots[k].shape for k in (op.inputs[0], op.outputs[0]))
        linked = sets.stretch(*sets.collapse(links[0], shape, [len(shape) - 2]), result)
        self._curve(op, [(linked, linked)])
        return linked

    def _linear_solve(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        lengths = op.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        of_solve = [*links[first : first + lengths.solve], *links[sum(lengths) :]]
        return self._enter(op, op.params["jaxprs"].solve, of_solve, [None] * len(of_solve)).outputs

    def _cond(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        pairs = zip(op.params["branches"], op.bodies, strict=True)
        cases = [self._enter(op, case, links[1:], self._arguments(body, op.inputs[1:])).outputs for case, body in pairs]
        if links[0] is not None:
            cases.append([_guarded(sets.stretch, links[0], (), self.program.slots[k].shape) for k in op.outputs])
        return [either(*results) for results in zip(*cases, strict=True)]

    def _while(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """The links of a while loop's carry after any number of iterations."""
        _, skipped, _, carried = LoopParts.of(op, self.program)
        constants, carry = links[skipped:-carried], links[-carried:]

        def advance(carry: list[Links | None]) -> list[Links | None]:
            inputs = [*constants, *carry]
            outputs = self._enter(op, op.params["body_jaxpr"], inputs, [None] * len(inputs)).outputs
            return list(map(either, carry, outputs))

        return _settle(advance, carry)

    def _scan(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """Follow all the steps of a scan at once, and repeat until the links of the carry settle.

        On each pass, a step receives the carry that the step before it gave on the previous pass.
        """
        original, steps, slots = op.params["jaxpr"], op.params["length"], self.program.slots
        body, captured = flatten(original)
        order = np.arange(steps)[:: -1 if op.params["reverse"] else 1]
        parts = LoopParts.of(op, self.program)
        first, end, count = parts.carry.start, parts.carry.stop, parts.carried
        values = self._arguments(body, op.inputs)
        values[first:end] = _counters(op, parts, [*values, *captured])
        types = [slots[k] if n < first else body.slots[n] for n, k in enumerate(op.inputs)]
        stacked = [jax.ShapeDtypeStruct((steps,) * (n >= first) + t.shape, t.dtype) for n, t in enumerate(types)]
        axes = [None if n < first else 0 for n in range(len(types))]
        at_once = jax.make_jaxpr(jax.vmap(lambda *row: body.run([*row, *captured]), axes, axis_size=steps))(*stacked)
        outputs: list[Links | None] = []

        def advance(given: list[Links | None]) -> list[Links | None]:
            carry = [_delayed(start, previous, order) for start, previous in zip(links[first:end], given, strict=True)]
            outputs[:] = self._enter(op, at_once, [*links[:first], *carry, *links[end:]], values).outputs
            return outputs[:count]

        at_end = lambda linked: sets.pick(linked, sets.positions((steps, linked.shape[0] // steps))[order[-1]])
        return [*(_guarded(at_end, linked) for linked in _settle(advance, [None] * count)), *outputs[count:]]


_CALLS = {"cond": Dependence._cond, "custom_linear_solve": Dependence._linear_solve, "while": Dependence._while}


def _alone(op: Op) -> Program:
    """The program of one operation, for inputs of any type."""
    arity, end = len(op.inputs), len(op.inputs) + len(op.outputs)
    outputs = tuple(range(arity, end))
    return Program(arity, (), (op._replace(inputs=tuple(range(arity)), outputs=outputs),), outputs)


def _scattered(op: Op, updates: Links | None, index: np.ndarray, shapes: list[sets.Shape]) -> Links | None:
    """The links that a scatter's updates bring to its result."""
    if updates is None:
        return None
    numbers = compiled(_destinations, op.params["dimension_numbers"], op.params["mode"], shapes[0], shapes[2])(index)
    return sets.merge(updates, numbers.astype(np.int32) - 1, math.prod(shapes[0]))


def _destinations(layout: Any, mode: Any, target: sets.Shape, updates: sets.Shape, index: Array) -> Array:
    """Where a scatter puts each update, counted from 1."""
    add = lambda values: jax.lax.scatter_add(jnp.zeros(target), index, values, layout, mode=mode)
    return jax.vjp(add, jnp.zeros(updates))[1](jnp.arange(1.0, math.prod(target) + 1).reshape(target))[0]


def _size(links: Links | None) -> int:
    """Count the links, with -1 for an `EntangledError`."""
    if links is None:
        return 0
    return -1 if isinstance(links, EntangledError) else links.nnz


def _guarded(function: Callable[..., Links], links: Links | None, *arguments: Any) -> Links | None:
    """Apply a function to links, and pass None or an `EntangledError` through."""
    return function(links, *arguments) if sparse.issparse(links) else links


def either(*cases: Links | None) -> Links | None:
    """The links of a value that may be any of the cases. It is entangled if one of them is."""
    return next((case for case in cases if isinstance(case, EntangledError)), None) or sets.union(cases)


def _settle(advance: Callable[[list[Any]], list[Any]], carry: list[Links | None]) -> list[Links | None]:
    """Advance a loop's carry until its links stop growing. One that keeps growing, like a total, is entangled."""
    entangled = EntangledError("a loop carries earlier latents into all its later steps")
    passes = 0
    while True:
        pairs = [
            (old if isinstance(old, EntangledError) else new, old)
            for new, old in zip(advance(carry), carry, strict=True)
        ]
        grew = [_size(new) != _size(old) for new, old in pairs]
        if not any(grew):
            return carry
        passes += 1
        is_late = passes > LONGEST_MEMORY
        carry = [entangled if flag and is_late else new for (new, _), flag in zip(pairs, grew, strict=True)]


def _delayed(start: Links | None, given: Links | None, order: np.ndarray) -> Links | None:
    """The carry that each step receives: `start`, or what the step before it gave."""

    def shifted(links: Links, sources: np.ndarray) -> Links:
        per_step = links.shape[0] // (sources.max() + 1 if links is start else len(order))
        return sets.pick(links, np.where(sources[:, None] < 0, -1, sources[:, None] * per_step + np.arange(per_step)))

    before = np.full(len(order), -1)
    before[order[1:]] = order[:-1]
    return either(_guarded(shifted, start, np.where(before < 0, 0, -1)), _guarded(shifted, given, before))


def _counters(scan: Op, parts: LoopParts, values: list[Array | None]) -> list[Array | None]:
    """Compute the history of each carried value that follows from known ones alone, such as a counter.

    `values` has the known inputs of the scan's body. Each result has a first axis of steps, or is None if unknown.
    """
    body, carry = parts.body, parts.carry
    unknown = parts.reached_from(k for k, value in enumerate(values) if value is None)
    given, kept = ([k for k in span if k not in unknown] for span in (range(len(values)), carry))
    if not kept:
        return [None] * len(carry)
    part = body.part(given, [body.outputs[k - carry.start] for k in kept])

    def step(now: list[Array], row: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        at_hand = {k: values[k] for k in given} | row | dict(zip(kept, now, strict=True))
        return part.run([jnp.asarray(at_hand[k]) for k in given]), now

    rows = {k: values[k] for k in given if carry.stop <= k < len(scan.inputs)}
    history = jax.lax.scan(step, [values[k] for k in kept], rows, scan.params["length"], scan.params["reverse"])[1]
    return [history[kept.index(k)] if k in kept else None for k in carry]
