"""Derivatives of any order of a program in a few directions, in forward mode.

But for those of sums and products, every rule is JAX's own, traced once for each kind of operation and then reused.
Nesting `jax.jvp` would trace the whole program again for each pair of directions, which takes longer than a small model
takes to fit.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import field
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.host.translation import bound_function
from jaxmle.tracing.program import Op, Program, Slot, digest, flatten
from jaxmle.tracing.substitutes import apply

Index = tuple[int, ...]  # names a derivative by its directions: () is the value, and (0, 1) a mixed second derivative

# If all the elements of an array are equal, they still are after one of these operations.
_REARRANGES = frozenset({"broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose", "unstack"})
_ARITHMETIC = frozenset({"add", "add_any", "mul", "neg", "sub"})


def up_to_second(count: int) -> list[Index]:
    """List the indices of the value, and of the first and second derivatives in `count` directions."""
    return [(), *(index for b in range(count) for index in [(b,), *((a, b) for a in range(b + 1))])]


class TypedOp(NamedTuple):
    """An operation, with the types that it was traced at. An elementwise one runs at any shapes."""

    op: Op
    given: tuple[Slot, ...]
    results: tuple[Slot, ...]


class Partials:
    """The partial derivatives of a program with one output, as one growing list of operations on numbered values.

    A derivative's operations are added when it is first asked for, and are shared with the other derivatives. A value
    here may be a scalar that stands for an array of equal elements, as most seeds are.
    """

    def __init__(self, program: Program, seeds: Sequence[dict[int, np.ndarray]]) -> None:
        """`seeds` has a direction for each entry, which maps the numbers of some inputs to their tangents."""
        self._nodes: list[TypedOp] = []
        self._constants: dict[int, Array] = {}
        self._known: dict[Hashable, Any] = {}
        self._ones: dict[Any, int] = {}  # the constant 1 of each type
        self._support: dict[int, Array] = {}  # of a small tangent: where it may be other than zero
        self._factors: dict[int, tuple[int, int]] = {}  # of a tangent that is an array times a scalar
        self._count = program.arity  # the number of values so far
        self._scalars = {k for k in range(program.arity) if not program.slots[k].shape}

        (self._value,) = self._splice(program, range(program.arity))
        self._result = program.slots[program.outputs[0]]
        self._tangents = [{k: self._seed(array) for k, array in seed.items()} for seed in seeds]
        self._swept: list[set[int]] = [set() for _ in seeds]
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Array], wanted: Iterable[Index]) -> dict[Index, Array | None]:
        """The derivative along each tuple of directions; the empty one gives the value. None stands for zeros."""
        with self._lock:
            places = {index: self.place(index) for index in wanted}
            values = self._values(inputs, places.values())
        return {index: None if k is None else _stretch(values[k], self._result.shape) for index, k in places.items()}

    def run_factored(self, inputs: Sequence[Array], wanted: Iterable[Index]) -> dict[Index, tuple[Array, Any]]:
        """As `run`, but each derivative that is not zero comes as an array, and a scalar that multiplies it or None.

        Derivatives often share their array, so a caller that sums over it can do that once.
        """
        with self._lock:
            places = {index: k for index in wanted if (k := self.place(index)) is not None}
            pairs = {index: self._factors.get(k, (k, None)) for index, k in places.items()}
            values = self._values(inputs, [k for pair in pairs.values() for k in pair])
        arrays = {k: _stretch(values[k], self._result.shape) for k, _ in pairs.values()}
        return {index: (arrays[array], values.get(scalar)) for index, (array, scalar) in pairs.items()}

    def _values(self, inputs: Sequence[Array], wanted: Iterable[int | None]) -> dict[Any, Array]:
        """Run the operations that lead to the `wanted` values, and return all that are then known, by their numbers."""
        values, nodes = dict(enumerate(inputs)) | self._constants, self._needs(wanted)
        for op, given, _ in nodes:
            operands = [values[k] for k in op.inputs]
            if not op.facts.runs_at_any_shape:
                operands = [_stretch(x, slot.shape) for x, slot in zip(operands, given, strict=True)]
            elif op.name in ("clamp", "select_n"):
                shape = np.broadcast_shapes(*map(np.shape, operands))
                operands = [_stretch(x, shape) for x in operands]
            results = [lax.add(*operands)] if op.name == "add_any" else apply(op, *operands)  # `add` broadcasts.
            values.update(zip(op.outputs, results, strict=True))
        return values

    def scalar_program(self, inputs: Sequence[Slot], wanted: Iterable[Index]) -> Program | None:
        """What `run` would trace for derivatives that are not zero, if every value in it is a scalar."""
        outputs = [self.place(index) for index in wanted]
        nodes, slots = self._needs(outputs), [Slot((), np.dtype(bool))] * self._count
        slots[: len(inputs)] = inputs
        for k, value in self._constants.items():
            slots[k] = Slot(value.shape, value.dtype)
        for node in nodes:
            slots[node.op.outputs[0] : node.op.outputs[-1] + 1] = node.results
        if any(slot.shape for slot in slots):
            return None
        return Program(len(inputs), tuple(slots), tuple(node.op for node in nodes), tuple(outputs), self._constants)

    def place(self, index: Index) -> Any:
        """The number of a derivative's value, or None where it is zero."""
        if not index:
            return self._value
        lower, tangents, swept = self.place(index[:-1]), self._tangents[index[-1]], self._swept[index[-1]]
        if lower is not None and lower not in tangents:
            nodes = [node for node in self._needs([lower], _has_slope) if id(node) not in swept]
            swept.update(map(id, nodes))
            self._sweep(nodes, tangents)
        return None if lower is None else tangents.get(lower)

    def _needs(self, values: Iterable[int | None], among: Callable[[TypedOp], bool] = bool) -> list[TypedOp]:
        """List the operations that lead to some values, in running order, by way of those that pass `among`."""
        needed, nodes = set(values), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.op.outputs) and among(node):
                nodes.append(node)
                needed.update(node.op.inputs)
        return nodes[::-1]

    def _sweep(self, nodes: Sequence[TypedOp], tangents: dict[Any, int]) -> None:
        """Apply the chain rule to `nodes`. `tangents` maps each value to its tangent in one direction, and grows."""
        for node in nodes:
            op = node.op
            if not (changes := [tangents[k] for k in op.inputs if k in tangents]):
                continue
            supports = [self._support[k] for k in changes if k in self._support]
            if op.name in _REARRANGES:
                tangents.update(self._rearranged(node, changes[0]))
                continue
            if _is_arithmetic(node):
                results = {op.outputs[0]: self._arithmetic_tangent(node, [tangents.get(k) for k in op.inputs])}
            else:
                results = self._by_rule(node, tuple(k in tangents for k in op.inputs), changes)
            tangents.update(results)
            if results and len(supports) == len(changes) and op.facts.runs_at_any_shape:
                self._support.setdefault(next(iter(results.values())), reduce(np.logical_or, supports))

    def _by_rule(self, node: TypedOp, moving: tuple[bool, ...], changes: Sequence[int]) -> dict[int, int]:
        """The tangents of an operation's outputs by JAX's rule, from the `changes` of its `moving` inputs."""
        op, (rule, constants, which) = node.op, _rule(_Case.of(node, moving))
        results = self._splice(rule, [*op.inputs, *changes, *map(self._constant, constants)], len(op.inputs))
        return {op.outputs[k]: result for k, result in zip(which, results, strict=True)}

    def _arithmetic_tangent(self, node: TypedOp, changes: Sequence[int | None]) -> int:
        """The tangent of a sum or a product. Most operations are these, and their rules need no trace."""
        name, dtype = node.op.name, node.results[0].dtype
        if name == "mul":
            pairs = zip(changes, node.op.inputs[::-1], strict=True)
            name, changes = "add", [None if k is None else self._factored("mul", dtype, k, x) for k, x in pairs]
        terms = [k for k in changes if k is not None]
        if len(terms) == len(changes):
            return self._factored(name, dtype, *terms)
        return self._factored("neg", dtype, *terms) if name == "sub" and changes[0] is None else terms[0]

    def _rearranged(self, node: TypedOp, change: int) -> dict[int, int]:
        """The tangents of the outputs of an operation that only moves elements, without those that are all zeros.

        This is how `a, b = p` gives each of the two a tangent in its direction alone.
        """
        op, seed, support = node.op, self._constants.get(change), self._support.get(change)
        if seed is not None and not np.ndim(seed):
            return dict.fromkeys(op.outputs, change)
        if support is None or support.shape != node.given[0].shape or op.name == "broadcast_in_dim":
            return self._by_rule(node, (True,), [change])
        moved = bound_function(op)((support if seed is None else seed)[..., None])
        parts = zip(op.outputs, moved if op.primitive.multiple_results else [moved], strict=True)
        kept = {k: part[..., 0] for k, part in parts if part.any()}
        if seed is not None or not kept:
            return {k: self._seed(part) for k, part in kept.items()}
        results = self._by_rule(node, (True,), [change])
        self._support.update((results[k], part) for k, part in kept.items() if not part.all())
        return {k: results[k] for k in kept}

    def _splice(self, program: Program, inputs: Iterable[int], first_tangent: int | None = None) -> list[int]:
        """Add a program's operations on the values numbered `inputs`, and return the numbers of its outputs.

        The inputs from `first_tangent` on are tangents. Only the operations on those may be rearranged.
        """
        numbers, slots = dict(enumerate(inputs)), program.slots
        linear = program.downstream(() if first_tangent is None else range(first_tangent, program.arity))
        numbers |= {k: self._constant(np.asarray(x, program.slots[k].dtype)) for k, x in program.literals.items()}
        for op in program.ops:
            given, results = tuple([slots[k] for k in op.inputs]), tuple([slots[k] for k in op.outputs])
            node = TypedOp(op._replace(inputs=tuple([numbers[k] for k in op.inputs])), given, results)
            if op.name in ("broadcast_in_dim", "convert_element_type") and given[0][:2] == results[0][:2]:
                outputs: Sequence[int] = node.op.inputs
            elif op.name == "custom_jvp_call" and (substitute := _substitute(self._with_zeros(node))):
                outputs = self._splice(substitute, node.op.inputs)
            elif op.outputs[0] in linear and _is_arithmetic(node):
                outputs = [self._factored(op.name, results[0].dtype, *node.op.inputs)]
            else:
                outputs = self._add(node)
            numbers.update(zip(op.outputs, outputs, strict=True))
        return [numbers[k] for k in program.outputs]

    def _with_zeros(self, node: TypedOp) -> "_Case":
        """Describe an operation with all its inputs marked as moving, except those that are the constant zero."""
        pairs = zip(node.op.inputs, node.given, strict=True)
        return _Case.of(node, tuple(k != self._known.get(_key(np.zeros((), slot.dtype))) for k, slot in pairs))

    def _add(self, node: TypedOp) -> tuple[int, ...]:
        """The outputs of an operation, which is added unless it is here already."""
        op = node.op
        # One scalar may stand for arrays of several shapes, whose sums differ.
        shapes = () if op.facts.runs_at_any_shape else tuple(slot.shape for slot in node.given)
        if (key := (op.primitive, op.inputs, tuple(op.signature.items()), shapes)) not in self._known:
            outputs = self._known[key] = tuple(range(self._count, self._count + len(node.results)))
            self._count += len(outputs)
            self._nodes.append(node._replace(op=op._replace(outputs=outputs)))
            if op.facts.runs_at_any_shape:
                self._scalars.update(outputs * self._scalars.issuperset(op.inputs))
            else:
                self._scalars.update(k for k, slot in zip(outputs, node.results, strict=True) if not slot.shape)
        return self._known[key]

    def _factored(self, name: str, dtype: Any, *inputs: int) -> int:
        """Add an arithmetic operation on tangents, keeping its result as an array times a scalar where possible.

        The chain rule multiplies by many scalars, one after another. Gathering them takes one pass over the rows.
        """
        one = self._one(dtype)
        parts = [self._factors.get(k) or ((one, k) if k in self._scalars else (k, one)) for k in inputs]
        arrays, scalars = zip(*parts, strict=True)
        if name == "mul":
            array, scalar = self._arithmetic(name, dtype, *arrays), self._arithmetic(name, dtype, *scalars)
        elif arrays[0] == arrays[-1]:
            array, scalar = arrays[0], self._arithmetic(name, dtype, *scalars)
        else:
            return self._arithmetic(name, dtype, *inputs)
        result = self._arithmetic("mul", dtype, array, scalar)
        if one not in (array, scalar):
            self._factors[result] = array, scalar
        return result

    def _arithmetic(self, name: str, dtype: Any, *inputs: int) -> int:
        """The number of the result of an arithmetic operation, which is added if it is needed."""
        if name == "mul":
            if (one := self._one(dtype)) in inputs:
                return inputs[inputs[0] == one]
            inputs = min(inputs), max(inputs)
        if (name, inputs) not in self._known:
            op, given, results = _arithmetic_ops(dtype)[name]
            self._known[name, inputs] = self._add(TypedOp(op._replace(inputs=inputs), given, results))[0]
        return self._known[name, inputs]

    def _one(self, dtype: Any) -> int:
        if dtype not in self._ones:
            self._ones[dtype] = self._constant(np.ones((), dtype))
        return self._ones[dtype]

    def _constant(self, value: Array) -> int:
        """Return the number of a constant, which is added unless an equal one is here already."""
        if (key := _key(value)) not in self._known:
            self._known[key], self._constants[self._count] = self._count, value
            self._scalars.update([self._count] * (not value.shape))
            self._count += 1
        return self._known[key]

    def _seed(self, array: np.ndarray) -> int:
        """Return the number of a direction's tangent, which holds zeros and ones."""
        if array.all():
            return self._one(array.dtype)
        self._support[seed := self._constant(array)] = array != 0
        return seed


def _key(value: Array) -> Hashable:
    return value.dtype, value.shape, digest(value)


def _stretch(x: Array, shape: tuple[int, ...]) -> Array:
    return x if np.shape(x) == shape else lax.broadcast_in_dim(x, shape, range(len(shape))[: np.ndim(x)])


@immutable()
class _Case:
    """An operation to differentiate in its `moving` inputs. Elementwise ones share a rule at all shapes."""

    op: Op = field(compare=False)
    key: Hashable
    types: tuple[tuple[tuple[int, ...], Any], ...]
    moving: tuple[bool, ...]

    @classmethod
    def of(cls, node: TypedOp, moving: tuple[bool, ...]) -> "_Case":
        op, is_scalar = node.op, node.op.facts.runs_at_any_shape
        types = tuple((() if is_scalar else slot.shape, slot.dtype) for slot in node.given)
        # A rule of the user's may read globals, so its trace serves only as long as that of the user's function.
        rules = tuple(value for value in op.params.values() if hasattr(value, "call_wrapped"))
        return cls(op, (op.primitive, tuple(op.signature.items()), rules, jax.enable_x64.value), types, moving)


def forward_rule(node: TypedOp, position: int) -> tuple[Program, list[Array], list[int]]:
    """The forward derivative of an operation in one of its inputs, as `_rule` gives it."""
    return _rule(_Case.of(node, tuple(k == position for k in range(len(node.given)))))


def substitute_for(node: TypedOp) -> Program | None:
    """The program that is run in place of one of JAX's functions with a custom derivative, if it has one."""
    return _substitute(_Case.of(node, (True,) * len(node.given)))


def _has_slope(node: TypedOp) -> bool:
    """Whether a tangent can pass through an operation, as it cannot through a comparison."""
    return node.op.name != "stop_gradient" and any(slot.dtype != bool for slot in node.results)


def _is_arithmetic(node: TypedOp) -> bool:
    """Whether an operation is a sum, a difference or a product of numbers of one type."""
    if node.op.name == "mul" and node.op.primitive is not lax.mul_p:  # A product with a sign, from `ties.py`.
        return False
    return node.op.name in _ARITHMETIC and node.given[0].dtype == node.given[-1].dtype == node.results[0].dtype


@cache
def _arithmetic_ops(dtype: Any) -> dict[str, TypedOp]:
    """Each arithmetic operation on scalars of one type, by its name. `add` serves for `add_any`, and broadcasts."""
    trace = jax.make_jaxpr(lambda x: [lax.add(x, x), lax.mul(x, x), lax.neg(x), lax.sub(x, x)])
    program = flatten(trace(jax.ShapeDtypeStruct((), dtype)))[0]
    ops = {op.name: TypedOp(op, program.slots[:1] * len(op.inputs), program.slots[:1]) for op in program.ops}
    return ops | {"add_any": ops["add"]}


@lru_cache(256)
def _substitute(case: _Case) -> Program | None:
    """What is run in place of one of JAX's functions, if anything. Its rules then serve at all shapes."""

    def run(*values: Array) -> list[Array]:
        pairs = zip(values, case.moving, strict=True)
        return apply(case.op, *(x if is_variable else np.zeros((), x.dtype) for x, is_variable in pairs))

    closed = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(*kind) for kind in case.types))
    program, constants = flatten(closed, ("custom_jvp_call",))
    is_same = [equation.primitive for equation in closed.eqns] == [case.op.primitive]
    return None if is_same or constants else program


@lru_cache(1024)
def _rule(case: _Case) -> tuple[Program, list[Array], list[int]]:
    """Trace an operation's forward derivative.

    Returns a program, the constants that it captured, and the positions of the outputs that have a tangent. The program
    takes the operation's inputs, the tangents of the moving ones and the constants, and gives those tangents.
    """
    op, count = case.op, len(case.types)

    def tangents(*values: Array) -> list[Numeric]:
        def at(*moved: Array) -> list[Array]:
            remaining = iter(moved)
            return apply(op, *(next(remaining) if flag else x for x, flag in zip(values, case.moving, strict=False)))

        point = tuple(x for x, flag in zip(values, case.moving, strict=False) if flag)
        return [0.0 if x.dtype == jax.dtypes.float0 else x for x in jax.jvp(at, point, values[count:])[1]]

    types = [jax.ShapeDtypeStruct(*kind) for kind in case.types]
    closed = jax.make_jaxpr(tangents)(*types, *(kind for kind, flag in zip(types, case.moving, strict=True) if flag))
    # What a substitute wraps is substituted again when it is itself differentiated.
    rule, constants = flatten(closed, ("custom_jvp_call",) if op.facts.runs_at_any_shape else ())
    moved = rule.downstream(range(count, len(closed.in_avals)), blocked_by=["stop_gradient"])
    which = [k for k, output in enumerate(rule.outputs) if output in moved]
    return rule.part(range(rule.arity), [rule.outputs[k] for k in which]), constants, which
