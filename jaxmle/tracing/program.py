"""Hold a traced function as a flat list of operations that compares by structure.

Equal programs compute the same function, so a program can key the compile cache, whatever Python function
it came from. Arrays and most numbers that the function captured are inputs, not structure.
"""

import hashlib
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import field, replace
from functools import cached_property, wraps
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.operations import Operation, OpKind, operation

Function = TypeVar("Function", bound=Callable[..., Any])

# Beyond this many captured numbers, passing them on every call costs more than it saves in compilations.
MOST_LIFTED_NUMBERS = 64
# These only run their body. JAX has renamed the second as the third.
PLAIN_CALLS = ("jit", "closed_call", "eval_jaxpr")
# JAX wraps even a constant index by the axis's length. Folding that keeps the number of rows out of a program.
_INDEX_ARITHMETIC: dict[str, Callable[..., int]] = {
    "lt": operator.lt,
    "add": operator.add,
    "select_n": lambda k, *cases: cases[k],
}

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_SMOOTH, _DROPS = "jaxmle.smooth", "jaxmle.drops"
# These functions of JAX leave values out by scattering them past the end of an array. Others call them.
_DROPPING = frozenset({"histogram", "insert", "nonzero", "place", "repeat", "_repeat", "_unique"})


def smooth(function: Function) -> Function:
    """Mark a function that chooses between formulas only where they join smoothly, so that it counts as no kink."""

    @wraps(function)
    def marked(*arguments: Any, **named: Any) -> Any:
        with jax.named_scope(_SMOOTH):
            return function(*arguments, **named)

    return cast(Function, marked)


class _After(Primitive):
    """An operation that returns its first input but depends on the others, so that a result keeps its effects."""

    def bind(self, value: Array, *_: Array) -> Array:  # type: ignore[override]
        return value


_AFTER = _After("after_effects")


class Slot(NamedTuple):
    """The type of a value, and which of its axes runs over the rows of the data, where that is known."""

    shape: tuple[int, ...]
    dtype: Any
    row_axis: int | None = None
    is_constant: bool = False  # whether it is an array that the function captured, rather than was given

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype in the form that JAX traces with."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Op(NamedTuple):
    """One operation of a program: a JAX primitive with its parameters, on numbered values."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple["Program", ...]  # the programs among its parameters, such as the body of a loop
    signature: dict[str, Hashable]  # its parameters, in a form that compares by value
    is_corner: bool  # whether it can put a kink or a jump into a function of its inputs
    drops: bool = False  # whether it is a scatter whose indices JAX itself puts out of range on purpose

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def facts(self) -> Operation:
        return operation(self.primitive.name)

    @property
    def is_effect(self) -> bool:
        """Whether it computes nothing: a print, or a loop or a branch that only prints."""
        return self.facts.kind is OpKind.EFFECT or any(not body.outputs for body in self.bodies)

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of its result depends only on the same element of each operand, or on a scalar."""
        if self.name == "custom_jvp_call":
            return all(op.is_elementwise for op in self.bodies[0].ops)
        is_filled = self.name == "broadcast_in_dim" and not self.params["broadcast_dimensions"]
        return is_filled or self.facts.kind is OpKind.ELEMENTWISE

    @property
    def rule(self) -> Hashable:
        """Where its custom derivative was written, if it has one. This tells one of JAX's functions from another."""
        return self.signature.get("jvp_jaxpr_fun")

    @property
    def jax_rule_name(self) -> str:
        """The name of that derivative if JAX itself supplies it, and otherwise an empty string."""
        source = self.params["jvp_jaxpr_fun"].debug_info if self.name == "custom_jvp_call" else None
        return source.func_name if source and (source.func_filename or "").startswith(JAX_FOLDER) else ""

    def bind(self, *values: Array) -> list[Array]:
        """Run the operation in JAX. One that has only an effect gives a placeholder, so that each has an output."""
        with jax.named_scope(_DROPS) if self.drops else nullcontext():  # A trace of this call keeps the mark.
            result = self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))
        return (result or [np.False_]) if self.primitive.multiple_results else [result]


@immutable(eq=False)
class Program:
    """A function as a list of operations on numbered values, of which the first `arity` are its inputs.

    `slots` has the type of every value, `outputs` the numbers of the results, and `literals` the values that are
    written into the program. `rules` keys the derivative rules that a user wrote, which the operations know only by
    their place in the source.
    """

    arity: int
    slots: tuple[Slot, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    literals: dict[int, Array] = field(default_factory=dict)
    rules: Hashable = None

    @cached_property
    def key(self) -> Hashable:
        """Everything by which two programs are compared."""
        ops = tuple(
            (op.primitive, op.inputs, op.outputs, op.is_corner, op.drops, tuple(op.signature.items()))
            for op in self.ops
        )
        literals = tuple((k, digest(value)) for k, value in self.literals.items())
        return self.arity, self.slots, ops, self.outputs, literals, self.rules

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)

    def run(self, inputs: Sequence[Array], apply: Callable[..., list[Array]] = Op.bind) -> list[Array]:
        """Compute the outputs from the inputs. `apply(op, *values)` runs each operation, and may replace it."""
        values = dict(enumerate(inputs)) | self.literals
        for op in self.ops:
            values.update(zip(op.outputs, apply(op, *(values[k] for k in op.inputs)), strict=True))
        return [values[k] for k in self.outputs]

    @property
    def has_effects(self) -> bool:
        return any(op.primitive is _AFTER for op in self.ops)

    @property
    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        return [slot.abstract for slot in self.slots[: self.arity]]

    @cached_property
    def makers(self) -> dict[int, Op]:
        """For each value that is neither an input nor a literal, the operation that gives it."""
        return {k: op for op in self.ops for k in op.outputs}

    @cached_property
    def operations(self) -> int:
        """The number of operations, with those inside loops and custom derivatives."""
        return sum(1 for _ in self.walk())

    def walk(self) -> Iterator[Op]:
        """Every operation, those inside loops and custom derivatives too."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    def downstream(self, sources: Iterable[int], blocked_by: Sequence[str] = ()) -> set[int]:
        """The values that depend on `sources`, these included, other than through the operations in `blocked_by`."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs) and op.name not in blocked_by:
                reached.update(op.outputs)
        return reached

    def needs(self, outputs: Iterable[int], given: Iterable[int] = ()) -> tuple[list[Op], set[int]]:
        """The operations and values that lead from `given`, or else from the inputs, to `outputs`."""
        needed, known, ops = set(outputs), set(given), []
        for op in reversed(self.ops):
            if any(k in needed and k not in known for k in op.outputs):
                ops.append(op)
                needed.update(op.inputs)
        return ops[::-1], needed

    def part(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Program":
        """The program that computes `outputs` from `inputs`, which may be any of the values."""
        numbers = {old: new for new, old in enumerate(inputs)}
        assert len(numbers) == len(inputs)

        def renumber(values: Iterable[int]) -> tuple[int, ...]:
            return tuple(numbers.setdefault(k, len(numbers)) for k in values)

        ops = [
            op._replace(inputs=renumber(op.inputs), outputs=renumber(op.outputs))
            for op in self.needs(outputs, inputs)[0]
        ]
        results = renumber(outputs)
        literals = {
            new: self.literals[old] for old, new in numbers.items() if old in self.literals and new >= len(inputs)
        }
        return Program(len(inputs), tuple(self.slots[k] for k in numbers), tuple(ops), results, literals, self.rules)

    def without_repeats(self) -> "Program":
        """The same function with each value computed once."""
        seen: dict[Hashable, Any] = {}
        same = {k: seen.setdefault((self.slots[k], digest(value)), k) for k, value in self.literals.items()}
        ops = []
        for op in self.ops:
            op = op._replace(inputs=tuple(same.get(k, k) for k in op.inputs))
            key = op.primitive, op.inputs, tuple(op.signature.items())
            first = op if op.is_effect else seen.setdefault(key, op)
            same.update(zip(op.outputs, first.outputs, strict=True))
            ops.append(op)
        outputs = [same.get(k, k) for k in self.outputs]
        return replace(self, ops=tuple(ops)).part(range(self.arity), outputs)

    def with_row_axes(self, axes: Sequence[int | None]) -> "Program":
        return replace(self, slots=tuple(slot._replace(row_axis=a) for slot, a in zip(self.slots, axes, strict=True)))


def flatten(
    closed: Jaxpr | ClosedJaxpr, inline: Sequence[str] = (), lift: bool = False, is_smooth: bool = False
) -> tuple[Program, list[Array]]:
    """Return the program of a jaxpr, and the captured values that follow its arguments as further inputs.

    Plain calls, and the operations named in `inline`, are replaced by their bodies. With `lift`, most real numbers in
    the code become inputs too, so that changing one needs no new compilation. With `is_smooth`, no operation counts as
    a corner.
    """
    slots: list[Slot] = []
    ops: list[Op] = []
    literals: dict[int, Array] = {}
    captured: dict[int, Array] = {}
    numbers: list[int] = []
    effects: list[int] = []

    def declare(aval: Any, is_constant: bool = False) -> int:
        slots.append(Slot(getattr(aval, "shape", ()), getattr(aval, "dtype", None), None, is_constant))
        return len(slots) - 1

    def is_whole_number(value: int) -> bool:
        return value in literals and not slots[value].shape and slots[value].dtype in (bool, np.int32, np.int64)

    def visit(closed: ClosedJaxpr, arguments: Sequence[int], is_outermost: bool, is_smooth: bool) -> list[int]:
        """Append the operations of a jaxpr on the values numbered `arguments`, and return those of its results."""
        known = dict(zip(closed.jaxpr.invars, arguments, strict=True))
        for variable, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            known[variable] = declare(variable.aval, not isinstance(value, jax.core.Tracer))
            captured[known[variable]] = value

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return known[atom]
            literals[number := declare(atom.aval)] = atom.val
            if lift and is_outermost and _is_worth_lifting(atom):
                numbers.append(number)
            return number

        for equation in closed.jaxpr.eqns:
            inputs, name = tuple(map(read, equation.invars)), equation.primitive.name
            if name in inline or name in PLAIN_CALLS or (lift and _checkpoints_labels(equation)):
                outputs = visit(body_of(equation.params), inputs, False, is_smooth or _is_marked(equation))
            elif (fold := _INDEX_ARITHMETIC.get(name)) and all(map(is_whole_number, inputs)):
                outputs = [declare(equation.outvars[0].aval)]
                literals[outputs[0]] = np.array(fold(*(int(literals[k]) for k in inputs)), slots[outputs[0]].dtype)
            else:
                outputs = [declare(variable.aval) for variable in equation.outvars] or [declare(np.False_)]
                facts, bodies = operation(name), list[Program]()
                may_kink = facts.is_corner or facts.kind in (OpKind.CALL, OpKind.CONTROL)
                is_vouched = may_kink and (is_smooth or _is_marked(equation))
                signature = {key: _signature(value, bodies, is_vouched) for key, value in equation.params.items()}
                is_corner = facts.is_corner and not is_vouched
                drops = facts.kind is OpKind.SCATTER and _drops_on_purpose(equation)
                parts = inputs, tuple(outputs), tuple(bodies), signature, is_corner, drops
                ops.append(Op(equation.primitive, equation.params, *parts))
                if equation.effects:
                    effects.append(outputs[0])
            known.update(zip(equation.outvars, outputs, strict=False))
        return [read(atom) for atom in closed.jaxpr.outvars]

    closed = _closed(closed)
    arguments = [declare(variable.aval) for variable in closed.jaxpr.invars]
    outputs = visit(closed, arguments, True, is_smooth)
    count = len(outputs)
    if effects:
        first, *others = outputs or effects[:1]
        outputs = [declare(slots[first]), *others]
        ops.append(Op(_AFTER, {}, (first, *effects), (outputs[0],), (), {}, False))
    if len(numbers) <= MOST_LIFTED_NUMBERS:
        captured |= {k: np.asarray(literals[k], slots[k].dtype) for k in numbers}
    whole = Program(len(arguments), tuple(slots), tuple(ops), tuple(outputs), literals)
    program = whole.part([*arguments, *captured], outputs)
    return (program if count else replace(program, outputs=())), list(captured.values())


def body_of(params: dict[str, Any]) -> ClosedJaxpr:
    """The jaxpr that a call or a scan runs."""
    return _closed(params["jaxpr" if "jaxpr" in params else "call_jaxpr"])


def fingerprint(closed: ClosedJaxpr) -> Hashable:
    """A key for a jaxpr together with the values it captured."""
    return _signature(closed, [])


def digest(value: Numeric) -> bytes:
    """A short key for the bits of an array."""
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    raw = np.asarray(value).tobytes()
    return raw if len(raw) <= 32 else hashlib.sha256(raw).digest()


def _is_marked(equation: JaxprEqn) -> bool:
    """Whether an equation was traced inside a function marked `smooth`."""
    return _SMOOTH in str(equation.source_info.name_stack)


def _drops_on_purpose(equation: JaxprEqn) -> bool:
    """Whether JAX made this scatter to leave values out. Only its callers tell it from a user's `.at[].add`."""
    source = equation.source_info
    frames = source.traceback.frames if source.traceback else []
    within_jax = takewhile(lambda frame: frame.file_name.startswith(JAX_FOLDER), frames)
    return _DROPS in str(source.name_stack) or any(frame.function_name in _DROPPING for frame in within_jax)


def _closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def _checkpoints_labels(equation: JaxprEqn) -> bool:
    """Whether this is a checkpoint with integer inputs, which is better inlined.

    A checkpoint only saves memory, and would hide from an error message which label is out of range.
    """
    is_checkpoint = equation.primitive.name in ("checkpoint", "remat2")
    return is_checkpoint and any(jax.dtypes.issubdtype(atom.aval.dtype, np.integer) for atom in equation.invars)


def _is_worth_lifting(literal: Literal) -> bool:
    """Whether a number should become an input. Small round ones stay, for the compiler to simplify."""
    if literal.aval.shape or not jax.dtypes.issubdtype(literal.aval.dtype, np.floating):
        return False
    value = float(literal.val)
    return bool(np.isfinite(value)) and (abs(value) > 4 or 2 * value % 1 != 0)


def _signature(value: Any, bodies: list[Program], is_smooth: bool = False) -> Hashable:
    """A hashable stand-in for an operation's parameter. Nested programs are added to `bodies`."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        body, captured = flatten(value, is_smooth=is_smooth)
        bodies.append(body)
        return body, tuple(map(digest, captured))
    if isinstance(value, tuple | list):
        return tuple(_signature(item, bodies, is_smooth) for item in value)
    if hasattr(value, "call_wrapped"):  # A derivative rule, which JAX wraps anew at every trace.
        return value.debug_info.func_src_info
    if isinstance(value, np.ndarray | np.floating | float):  # By its bits, since NaN does not equal itself.
        return digest(value)
    return value if isinstance(value, Hashable) else object()
