"""First and second derivatives of a program in a few directions, in forward mode.

Every rule is JAX's own, traced once for each kind of operation and then reused. Nesting `jax.jvp` would trace the whole
program again for each pair of directions, which takes longer than a small model takes to fit.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.operations import Kind
from jaxmle.tracing.program import Op, Program, Slot, digest, flatten
from jaxmle.tracing.substitutes import apply

# These leave an array whose elements are all equal just that.
_REARRANGES = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"})


class Node(NamedTuple):
    """An operation, with the types that it was traced at. An elementwise one runs at any shapes."""

    op: Op
    given: tuple[Slot, ...]
    results: tuple[Slot, ...]


class Partials:
    """A value here may be a scalar that stands for an array of equal elements, as most seeds are."""

    def __init__(self, program: Program, seeds: Sequence[dict[int, np.ndarray]]) -> None:
        """Each direction has a seed for some inputs. The program has one output."""
        self._nodes: list[Node] = []
        self._constants: dict[int, Array] = {}
        self._known: dict[Hashable, Any] = {}
        self._support: dict[int, np.ndarray] = {}  # of a small tangent: where it may be other than zero
        self._count, self._arity = program.arity, program.arity

        (self._value,) = self._splice(program, range(program.arity))
        self._result, self._first, self._second = program.slots[program.outputs[0]], [], {}
        for b, seed in enumerate(seeds):
            tangents = {k: self._seed(array) for k, array in seed.items()}
            done = self._needs([self._value])
            self._sweep(done, tangents)
            self._first.append(tangents.get(self._value))
            seen = set(map(id, done))
            self._sweep([node for node in self._needs(self._first) if id(node) not in seen], tangents)
            self._second |= {(a, b): tangents.get(first) for a, first in enumerate(self._first)}

    def run(self, inputs: Sequence[Array]) -> tuple[Array, list[Array], dict[tuple[int, int], Array]]:
        """The value, the first derivatives, and the second for each ordered pair. None stands for zeros."""
        values = dict(enumerate(inputs)) | self._constants
        for op, given, _ in self._needs([self._value, *self._first, *self._second.values()]):
            operands = [values[k] for k in op.inputs]
            if op.facts.kind is not Kind.ELEMENTWISE:
                operands = [_stretch(x, slot.shape) for x, slot in zip(operands, given, strict=True)]
            elif op.name in ("clamp", "select_n"):
                shape = np.broadcast_shapes(*map(np.shape, operands))
                operands = [_stretch(x, shape) for x in operands]
            values.update(zip(op.outputs, apply(op, *operands), strict=True))

        def read(value: int | None) -> Array:
            return None if value is None else _stretch(values[value], self._result.shape)

        return read(self._value), list(map(read, self._first)), {pair: read(k) for pair, k in self._second.items()}

    def _needs(self, values: Iterable[int | None]) -> list[Node]:
        needed, nodes = set(values), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.op.outputs):
                nodes.append(node)
                needed.update(node.op.inputs)
        return nodes[::-1]

    def _sweep(self, nodes: Sequence[Node], tangents: dict[Any, int]) -> None:
        for node in nodes:
            op, moving = node.op, tuple(k in tangents for k in node.op.inputs)
            if not any(moving):
                continue
            changes = [tangents[k] for k in op.inputs if k in tangents]
            supports = [self._support.get(k) for k in changes]
            if op.name in _REARRANGES and changes[0] in self._constants and not np.ndim(self._constants[changes[0]]):
                tangents[op.outputs[0]] = changes[0]
                continue
            if op.name == "slice" and supports[0] is not None and supports[0].shape == node.given[0].shape:
                ends = op.params["start_indices"], op.params["limit_indices"]
                if not supports[0][tuple(map(slice, *ends))].any():
                    continue
            rule, constants, which = _rule(_Case.of(node, moving))
            results = self._splice(rule, [*op.inputs, *changes, *map(self._constant, constants)])
            tangents.update((op.outputs[k], result) for k, result in zip(which, results, strict=True))
            if results and op.facts.kind is Kind.ELEMENTWISE and all(each is not None for each in supports):
                self._support.setdefault(results[0], np.any(np.broadcast_arrays(*supports), 0))

    def _splice(self, program: Program, inputs: Iterable[int]) -> list[int]:
        """Add a program's operations, but for those that are here already."""
        numbers = dict(enumerate(inputs))
        numbers |= {k: self._constant(np.asarray(x, program.slots[k].dtype)) for k, x in program.literals.items()}
        for op in program.ops:
            own = tuple(numbers[k] for k in op.inputs)
            given, results = (tuple(program.slots[k] for k in each) for each in (op.inputs, op.outputs))
            if op.name == "mul" and (one := self._known.get(_key(np.ones((), results[0].dtype)))) in own:
                numbers[op.outputs[0]] = own[own[0] == one]
            elif op.name in ("broadcast_in_dim", "convert_element_type") and given[0][:2] == results[0][:2]:
                numbers[op.outputs[0]] = own[0]
            else:
                if (key := (op.primitive, own, tuple(op.signature.items()))) not in self._known:
                    self._known[key] = tuple(range(self._count, self._count + len(results)))
                    self._count += len(results)
                    self._nodes.append(Node(op._replace(inputs=own, outputs=self._known[key]), given, results))
                numbers.update(zip(op.outputs, self._known[key], strict=True))
        return [numbers[k] for k in program.outputs]

    def _constant(self, value: Array) -> int:
        if (key := _key(value)) not in self._known:
            self._known[key], self._constants[self._count] = self._count, value
            self._count += 1
        return self._known[key]

    def _seed(self, array: np.ndarray) -> int:
        if array.all():
            return self._constant(np.ones((), array.dtype))
        self._support[seed := self._constant(array)] = array != 0
        return seed


def _key(value: Array) -> Hashable:
    return value.dtype, value.shape, digest(value)


def _stretch(x: Array, shape: tuple[int, ...]) -> Array:
    return x if np.shape(x) == shape else jax.lax.broadcast_in_dim(x, shape, range(len(shape))[: np.ndim(x)])


@dataclass(frozen=True)
class _Case:
    """An operation to differentiate in its `moving` inputs. Elementwise ones share a rule at all shapes."""

    op: Op = field(compare=False)
    key: Hashable
    types: tuple[tuple[tuple[int, ...], Any], ...]
    moving: tuple[bool, ...]

    @classmethod
    def of(cls, node: Node, moving: tuple[bool, ...]) -> "_Case":
        op, is_scalar = node.op, node.op.facts.kind is Kind.ELEMENTWISE
        types = tuple((() if is_scalar else slot.shape, slot.dtype) for slot in node.given)
        # A rule of the user's may read globals, so its trace serves only as long as the function's own.
        rules = tuple(value for value in op.params.values() if hasattr(value, "call_wrapped"))
        return cls(op, (op.primitive, tuple(op.signature.items()), rules, jax.enable_x64.value), types, moving)


@lru_cache(1024)
def _rule(case: _Case) -> tuple[Program, list[Array], list[int]]:
    """From the inputs, the tangents and some constants to the tangents of those outputs that have any."""
    op, count = case.op, len(case.types)

    def tangents(*values: Array) -> list[Array]:
        def at(*moved: Array) -> list[Array]:
            remaining = iter(moved)
            return apply(op, *(next(remaining) if flag else x for x, flag in zip(values, case.moving, strict=False)))

        point = tuple(x for x, flag in zip(values, case.moving, strict=False) if flag)
        return [0.0 if x.dtype == jax.dtypes.float0 else x for x in jax.jvp(at, point, values[count:])[1]]

    types = [jax.ShapeDtypeStruct(*kind) for kind in case.types]
    closed = jax.make_jaxpr(tangents)(*types, *(kind for kind, flag in zip(types, case.moving, strict=True) if flag))
    # What a substitute wraps is substituted again when it is differentiated in turn.
    rule, constants = flatten(closed, ("jit", "custom_jvp_call") if op.facts.kind is Kind.ELEMENTWISE else ("jit",))
    moved = rule.downstream(range(count, len(closed.in_avals)), blocked_by=["stop_gradient"])
    which = [k for k, output in enumerate(rule.outputs) if output in moved]
    return rule.part(range(rule.arity), [rule.outputs[k] for k in which]), constants, which
