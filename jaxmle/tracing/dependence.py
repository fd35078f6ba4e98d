"""Follow the latents through a program, element by element.

Two latents are coupled only if they meet in one element of an operation that is not linear. The reading is
conservative, and holds for all values of the parameters: what it cannot follow, it takes to couple everything.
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
from jaxmle.tracing.operations import Kind
from jaxmle.tracing.products import PRODUCTS
from jaxmle.tracing.program import Op, Program, flatten

# How many steps back a loop's carry may remember.
LONGEST_MEMORY = 16


class Reading:
    """The links of every value of a program. An `EntangledError` in their place matters only if a curve uses it.

    `values` has the inputs that are known, by position: the data, but no parameter.
    """

    def __init__(self, program: Program, links: Sequence[Links | None], values: dict[int, Array]) -> None:
        self.program, self.values = program, values
        self.links = {k: own for k, own in enumerate(links) if own is not None}
        self.pairs: dict[Any, tuple[Links, Links]] = {}  # in each element, the first's latents meet the second's
        self.curved: set[int] = set()  # the first outputs of the operations that are not linear in the latents
        self.consulted: set[int] = set()  # the inputs whose values the reading rests on
        self._unknown = program.downstream(k for k in range(program.arity) if k not in values)
        for op in program.ops:
            if not self.links.keys().isdisjoint(op.inputs):
                results = zip(op.outputs, self._read(op, [self.links.get(k) for k in op.inputs]), strict=True)
                self.links |= {k: own for k, own in results if _size(own)}

    @property
    def outputs(self) -> list[Links | None]:
        return [self.links.get(k) for k in self.program.outputs]

    def known(self, value: int) -> np.ndarray | None:
        if value in self._unknown:
            return None
        inputs = sorted(self.program.needs([value])[1] & self.values.keys())
        self.consulted.update(inputs)
        if value in self.values or value in self.program.literals:
            return np.asarray((self.values | self.program.literals)[value])
        return np.asarray(
            compiled(Program.run, self.program.part(inputs, [value]))([self.values[k] for k in inputs])[0]
        )

    def _read(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        if op.is_effect or op.name == "after_effects":
            return [None if op.is_effect else links[0]]
        if op.name == "scan":
            return self._scan(op, links)
        if op.facts.kind is Kind.CALL:
            return self._call(op, links)
        if op.name in _CALLS:
            return _CALLS[op.name](self, op, links)
        linear = op.facts.is_linear([k for k, own in enumerate(links) if own is not None])
        try:
            if errors := [own for own in links if isinstance(own, EntangledError)]:
                raise errors[0]
            results = self._follow(op, links)
        except EntangledError as error:
            if not linear:
                raise
            return [error] * len(op.outputs)
        if not linear and op.name != "mul" and op.name not in PRODUCTS:
            self._curve(op, [(own, own) for own in results])
        return results

    def _curve(self, op: Op, pairs: Sequence[tuple[Links, Links]]) -> None:
        if pairs:
            self.curved.add(op.outputs[0])
            self.pairs |= {(id(left), id(right)): (left, right) for left, right in pairs}

    def _follow(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        shapes, result = [self.program.slots[k].shape for k in op.inputs], self.program.slots[op.outputs[0]].shape
        if op.facts.kind is Kind.ELEMENTWISE:
            pairs = zip(links, shapes, strict=True)
            parts = [sets.stretch(own, shape, result) for own, shape in pairs if own is not None]
            return [self._multiply(op, parts) if op.name == "mul" else sets.union(parts)]
        if op.facts.kind is Kind.MOVE:
            return self._move(op, links, shapes)
        if op.facts.kind is Kind.REDUCTION:
            return [sets.collapse(links[0], shapes[0], op.params["axes"])[0]]
        if op.facts.kind is Kind.ALONG_AXIS:
            return [sets.mix(links[0], shapes[0], [op.params["axis"]])]
        if op.name in PRODUCTS:
            return [self._sum_products(op, links, *PRODUCTS[op.name](op, shapes, result))]
        if op.facts.kind is Kind.SCATTER and (index := self.known(op.inputs[1])) is not None:
            return [sets.union([links[0], _scattered(op, links[2], index, shapes)])]
        if op.name in ("triangular_solve", "cholesky"):
            batch = (*result[:-2], 1, 1)
            parts = [] if links[0] is None else [sets.collapse(links[0], shapes[0], [len(batch) - 2, len(batch) - 1])]
            if len(links) > 1 and links[1] is not None:
                parts.append(sets.collapse(links[1], result, [len(result) - 1 - op.params["left_side"]]))
            return [sets.union([sets.stretch(own, shape, result) for own, shape in parts])]
        raise EntangledError(f"it passes them through `{op.name}`, which may couple any of them")

    def _move(self, op: Op, links: list[Links | None], shapes: list[sets.Shape]) -> list[Links | None]:
        """Run the operation on the elements' numbers."""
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
        for own, shape in zip(links[:count], shapes, strict=False):
            numbers.append(np.zeros(shape) if own is None else sets.positions(shape) + first)
            first += 0 if own is None else math.prod(shape)
        moved = compiled(Program.run, _alone(op))([*numbers, *indices])
        present = [own for own in links if own is not None]
        stacked = sparse.vstack(present, "csr") if len(present) > 1 else present[0]
        rows = [np.where((x >= 1) & (x < first), x, 0).astype(np.int32) - 1 for x in moved]
        return [sets.pick(stacked, own) for own in rows]

    def _multiply(self, op: Op, factors: list[Links]) -> Links:
        """The latents of one factor meet those of the other, but not one another."""
        self._curve(op, [(factors[0], factors[1])] if len(factors) > 1 else [])
        return sets.union(factors)

    def _sum_products(self, op: Op, links: list[Links | None], *numbers: np.ndarray) -> Links:
        """Product by product, less those with a zero of the data."""
        *sides, destinations = numbers
        is_kept = (sides[0] >= 0) & (sides[1] >= 0)
        for k, side in zip(op.inputs, sides, strict=True):
            if (value := self.known(k)) is not None:
                is_kept &= (value != 0).ravel()[side]
        factors = [sets.pick(own, side[is_kept]) for own, side in zip(links, sides, strict=True) if own is not None]
        size = math.prod(self.program.slots[op.outputs[0]].shape)
        return sets.merge(self._multiply(op, factors), destinations[is_kept], size)

    def _enter(self, op: Op, body: ClosedJaxpr, links: Sequence[Links | None], values: Sequence[Array]) -> "Reading":
        program, captured = flatten(body)
        inner = Reading(program, links, {k: v for k, v in enumerate([*values, *captured]) if v is not None})
        self._curve(op, list(inner.pairs.values()))
        return inner

    def _arguments(self, body: Program, inputs: Sequence[int]) -> list[Array]:
        """The values of a body's inputs, where it may index with them."""
        is_indexing = any(op.facts.operands or op.facts.kind is Kind.SCATTER for op in body.walk())
        is_whole = [not jnp.issubdtype(self.program.slots[k].dtype, np.floating) for k in inputs]
        return [self.known(k) if is_indexing and whole else None for k, whole in zip(inputs, is_whole, strict=True)]

    def _call(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        body = op.params.get("call_jaxpr") or op.params["jaxpr"]
        body = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
        return self._enter(op, body, links, self._arguments(op.bodies[0], op.inputs)).outputs

    def _linear_solve(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        lengths = op.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        own = [*links[first : first + lengths.solve], *links[sum(lengths) :]]
        return self._enter(op, op.params["jaxprs"].solve, own, [None] * len(own)).outputs

    def _cond(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        pairs = zip(op.params["branches"], op.bodies, strict=True)
        cases = [self._enter(op, case, links[1:], self._arguments(body, op.inputs[1:])).outputs for case, body in pairs]
        if links[0] is not None:
            cases.append([_guarded(sets.stretch, links[0], (), self.program.slots[k].shape) for k in op.outputs])
        return [_either(*results) for results in zip(*cases, strict=True)]

    def _while(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        constants, carry = links[op.params["cond_nconsts"] : -len(op.outputs)], links[-len(op.outputs) :]

        def advance(carry: list[Links | None]) -> list[Links | None]:
            inputs = [*constants, *carry]
            return list(
                map(_either, carry, self._enter(op, op.params["body_jaxpr"], inputs, [None] * len(inputs)).outputs)
            )

        return _settle(advance, carry)

    def _scan(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """Read all the steps at once, each with the carry that the step before it gave on the last reading."""
        original, steps, slots = op.params["jaxpr"], op.params["length"], self.program.slots
        (body, captured), turns = flatten(original), np.arange(steps)[:: -1 if op.params["reverse"] else 1]
        end = sum(slots[k].shape == own.shape for k, own in zip(op.inputs, body.slots, strict=False))
        count = sum(slots[k].shape == body.slots[own].shape for k, own in zip(op.outputs, body.outputs, strict=True))
        first, values = end - count, self._arguments(body, op.inputs)
        values[first:end] = _counters(op, body, [*values, *captured], range(first, end))
        types = [slots[k] if n < first else body.slots[n] for n, k in enumerate(op.inputs)]
        stacked = [jax.ShapeDtypeStruct((steps,) * (n >= first) + t.shape, t.dtype) for n, t in enumerate(types)]
        axes = [None if n < first else 0 for n in range(len(types))]
        at_once = jax.make_jaxpr(jax.vmap(lambda *each: body.run([*each, *captured]), axes, axis_size=steps))(*stacked)
        outputs: list[Links | None] = []

        def advance(given: list[Links | None]) -> list[Links | None]:
            carry = [_delayed(start, own, turns) for start, own in zip(links[first:end], given, strict=True)]
            outputs[:] = self._enter(op, at_once, [*links[:first], *carry, *links[end:]], values).outputs
            return outputs[:count]

        at_end = lambda own: sets.pick(own, sets.positions((steps, own.shape[0] // steps))[turns[-1]])
        return [*(_guarded(at_end, own) for own in _settle(advance, [None] * count)), *outputs[count:]]


_CALLS = {"cond": Reading._cond, "custom_linear_solve": Reading._linear_solve, "while": Reading._while}


def _alone(op: Op) -> Program:
    """The program of one operation, for inputs of any type."""
    arity, end = len(op.inputs), len(op.inputs) + len(op.outputs)
    outputs = tuple(range(arity, end))
    return Program(arity, (), (op._replace(inputs=tuple(range(arity)), outputs=outputs),), outputs)


def _scattered(op: Op, updates: Links | None, index: np.ndarray, shapes: list[sets.Shape]) -> Links | None:
    if updates is None:
        return None
    numbers = compiled(_destinations, op.params["dimension_numbers"], op.params["mode"], shapes[0], shapes[2])(index)
    return sets.merge(updates, numbers.astype(np.int32) - 1, math.prod(shapes[0]))


def _destinations(layout: Any, mode: Any, target: sets.Shape, updates: sets.Shape, index: Array) -> Array:
    """Where a scatter puts each update, counted from 1."""
    add = lambda values: jax.lax.scatter_add(jnp.zeros(target), index, values, layout, mode=mode)
    return jax.vjp(add, jnp.zeros(updates))[1](jnp.arange(1.0, math.prod(target) + 1).reshape(target))[0]


def _size(links: Links | None) -> int:
    return 0 if links is None else -1 if isinstance(links, EntangledError) else links.nnz


def _guarded(function: Callable[..., Links], links: Links | None, *arguments: Any) -> Links | None:
    return function(links, *arguments) if sparse.issparse(links) else links


def _either(*cases: Links | None) -> Links | None:
    return next((own for own in cases if isinstance(own, EntangledError)), None) or sets.union(cases)


def _settle(advance: Callable[[list[Any]], list[Any]], carry: list[Links | None]) -> list[Links | None]:
    """Advance a loop's carry until its links stop growing. One that keeps growing, like a total, is entangled."""
    endless, turn = EntangledError("a loop carries earlier latents into all its later steps"), 0
    while True:
        pairs = [
            (old if isinstance(old, EntangledError) else new, old)
            for new, old in zip(advance(carry), carry, strict=True)
        ]
        grew = [_size(new) != _size(old) for new, old in pairs]
        if not any(grew):
            return carry
        turn += 1
        carry = [endless if flag and turn > LONGEST_MEMORY else new for (new, _), flag in zip(pairs, grew, strict=True)]


def _delayed(start: Links | None, given: Links | None, turns: np.ndarray) -> Links | None:
    """The carry that each step receives: `start`, or what the step before it gave."""

    def shifted(links: Links, sources: np.ndarray) -> Links:
        each = links.shape[0] // (sources.max() + 1 if links is start else len(turns))
        return sets.pick(links, np.where(sources[:, None] < 0, -1, sources[:, None] * each + np.arange(each)))

    before = np.full(len(turns), -1)
    before[turns[1:]] = turns[:-1]
    return _either(_guarded(shifted, start, np.where(before < 0, 0, -1)), _guarded(shifted, given, before))


def _counters(scan: Op, body: Program, values: list[Array], carry: range) -> list[Array]:
    """At each step, the carried values that follow from known ones alone."""
    unknown = {k for k, value in enumerate(values) if value is None}
    while (
        lost := {k for k, result in zip(carry, body.outputs, strict=False) if result in body.downstream(unknown)}
        - unknown
    ):
        unknown |= lost
    given, kept = ([k for k in span if k not in unknown] for span in (range(len(values)), carry))
    if not kept:
        return [None] * len(carry)
    part = body.part(given, [body.outputs[k - carry.start] for k in kept])

    def step(now: list[Array], own: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        at_hand = {k: values[k] for k in given} | own | dict(zip(kept, now, strict=True))
        return part.run([jnp.asarray(at_hand[k]) for k in given]), now

    rows = {k: values[k] for k in given if carry.stop <= k < len(scan.inputs)}
    history = jax.lax.scan(step, [values[k] for k in kept], rows, scan.params["length"], scan.params["reverse"])[1]
    return [history[kept.index(k)] if k in kept else None for k in carry]
