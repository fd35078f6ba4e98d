"""Translate a program into a plan of NumPy calls, with an estimate of what each costs."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxmle.tracing.host.algebra import ALGEBRA, arithmetic
from jaxmle.tracing.host.elementwise import ELEMENTWISE, condense
from jaxmle.tracing.host.indexing import INDEXING
from jaxmle.tracing.host.loops import Scan, run_cond, run_while
from jaxmle.tracing.host.plan import HostPlan, HostStep
from jaxmle.tracing.host.shapes import SHAPES, stretch
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.program import Op, Program, body_of, flatten

FUNCTIONS = ELEMENTWISE | SHAPES | INDEXING | ALGEBRA
IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stage", "stop_gradient"})
# What these wrap is all that remains of them once no derivative is to be taken.
WRAPPERS = ("checkpoint", "custom_jvp_call", "custom_vjp_call", "remat2")
TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
_FORMULAS = "digamma", "lgamma", "polygamma", "special"
# Arrays of more numbers than this leave the cache between steps, which multiplies the work.
MOST_CACHED, OUT_OF_CACHE = 2**16, 4
# The work for each number, where it is not 1, and the calls from Python, where they are not 1.
_WORK = dict.fromkeys(["exp", "expm1", "log", "log1p", "logistic", "polynomial", "sqrt", "tanh"], 3)
_WORK |= (
    dict.fromkeys(["cos", "erf", "erfc", "sin", "sort"], 30)
    | dict.fromkeys(_FORMULAS, 30)
    | dict.fromkeys(["pow", "softplus", *INDEXING], 6)
)
_WORK |= dict.fromkeys(["reshape", "slice", "split", "squeeze", "transpose", "unstack"], 0)
_CALLS = dict.fromkeys([*INDEXING, *_FORMULAS], 25) | dict.fromkeys(
    [*ALGEBRA, "pad", "polynomial", "softplus", "stack"], 5
)
_CALLS_A_ROW = {"lu": 15, "triangular_solve": 1}
_LARGEST_FOLDED = 2**12


class UnknownOperation(Exception):
    """The program has something that NumPy cannot run here, so it must be compiled."""


def translate(closed: ClosedJaxpr | Jaxpr) -> HostPlan:
    """Return the plan of a jaxpr, or raise `UnknownOperation`."""
    program, captured = flatten(closed, WRAPPERS)
    if closed.effects:
        raise UnknownOperation
    return translate_program(program.without_repeats(), captured)


def translate_program(program: Program, captured: Sequence[Any] = ()) -> HostPlan:
    """Return the plan of a program whose last inputs are the constants `captured`, or raise `UnknownOperation`."""
    if any(slot.dtype not in TYPES for slot in program.slots):
        raise UnknownOperation
    return _Translation(program, range(program.arity - len(captured)), captured).plan()


class _Translation:
    """Builds the plan of one program, an operation at a time.

    A broadcast is put off until something other than arithmetic needs it, so a value may be smaller than its slot.
    """

    def __init__(self, program: Program, inputs: Sequence[int], captured: Sequence[Any]) -> None:
        self.program, self.inputs, self.steps = program, inputs, list[HostStep]()
        known = program.literals | dict(enumerate(captured, len(inputs)))
        self.constants = {k: np.asarray(x, program.slots[k].dtype)[..., None] for k, x in known.items()}
        self.same: dict[int, int] = {}  # for a value that is only a copy, its original
        self.small: dict[int, tuple[int, ...]] = {}  # the largest shape of each value whose broadcast is put off
        self.stretched: dict[int, int] = {}  # for a small value, its copy at the full shape
        self.condensed: dict[int, int] = {}  # for the condition of some choices, its result from `condense`
        self.spare = itertools.count(len(program.slots))  # numbers for the values that the plan adds

    def plan(self) -> HostPlan:
        for op in self.program.ops:
            is_plain = self.same.keys().isdisjoint(op.inputs)
            self._add(op if is_plain else op._replace(inputs=tuple(self.same.get(k, k) for k in op.inputs)))
        outputs = [self._full(self.same.get(k, k)) for k in self.program.outputs]
        return HostPlan(self.steps, self.inputs, outputs, self.constants).folded(_LARGEST_FOLDED)

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.small.get(value, self.program.slots[value].shape)

    def _full(self, value: int) -> int:
        """Return the number of a value at its slot's full shape, adding the broadcast if it was put off."""
        shape = self.program.slots[value].shape
        if value not in self.small or not shape:
            return value
        if value not in self.stretched:
            self.stretched[value] = next(self.spare)
            self.steps.append(HostStep(partial(stretch, shape=shape), (value,), (self.stretched[value],), calls=2))
        return self.stretched[value]

    def _condensed(self, value: int) -> int:
        """The number of a condition in the form that `choose` takes. All the derivatives of a choice share it."""
        if value not in self.condensed:
            self.condensed[value], size = next(self.spare), math.prod(self._shape(value))
            self.steps.append(HostStep(condense, (value,), (self.condensed[value],), size, calls=0, operations=0))
        return self.condensed[value]

    def _operands(self, op: Op) -> tuple[int, ...]:
        """The inputs at their full shapes. A product converts them in separate steps, so data are converted once."""
        slots, operands = self.program.slots, list(map(self._full, op.inputs))
        for position, value in enumerate(op.inputs):
            if op.name == "dot_general" and slots[value].dtype != (dtype := slots[op.outputs[0]].dtype):
                convert, size = partial(np.asarray, dtype=dtype), slots[value].size
                self.steps.append(HostStep(convert, (operands[position],), (next(self.spare),), size, size))
                operands[position] = self.steps[-1].outputs[0]
        return tuple(operands)

    def _add(self, op: Op) -> None:
        """Append the steps that run one operation."""
        slots, output = self.program.slots, op.outputs[0]
        if op.name in IDENTITIES or (op.name in _UNLESS_CHANGED and slots[op.inputs[0]][:2] == slots[output][:2]):
            self.same.update(zip(op.outputs, op.inputs, strict=True))
        elif not _is_usual(op, self.program):
            raise UnknownOperation(op.name)
        elif op.name == "broadcast_in_dim":
            self._broadcast(op)
        elif op.name == "platform_index":
            chosen = (k for k, names in enumerate(op.params["platforms"]) if names is None or "cpu" in names)
            self.constants[output] = np.array([next(chosen)], slots[output].dtype)
        elif op.name in ELEMENTWISE:
            shapes = [self._shape(k) for k in op.inputs]
            shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
            if shape != slots[output].shape or op.name == "select_n" or not self.small.keys().isdisjoint(op.inputs):
                self.small[output] = shape
            inputs = (self._condensed(op.inputs[0]), *op.inputs[1:]) if op.name == "select_n" else op.inputs
            self.steps.append(_step(op, inputs, math.prod(shape), math.prod(shape)))
        else:
            inputs, shapes = self._operands(op), [slots[k].shape for k in (*op.inputs, *op.outputs)]
            size = max(map(math.prod, shapes[len(inputs) :]))
            if op.name in _CONTROL:
                function, work, calls = _CONTROL[op.name](op, self.program)
                operations = sum(body.operations for body in op.bodies)
                operations += op.params["flow"].program.operations if op.name == "flow" else 0
                self.steps.append(HostStep(_unpacked(function, op), inputs, op.outputs, size, work, calls, operations))
                return
            work = size if op.name in ("dynamic_slice", "gather") else max(map(math.prod, shapes))
            work *= OUT_OF_CACHE if work > MOST_CACHED else 1
            work += arithmetic(op.name, [*shapes], op.params) if op.name in ALGEBRA else 0
            step = _step(op, inputs, size, work)
            if op.name == "dot_general":  # All that fusing saves of a product is some reading from memory.
                step = step._replace(in_blas=work - max(map(math.prod, shapes)) // 4)
            if op.name in _CALLS_A_ROW:
                step = step._replace(calls=_CALLS_A_ROW[op.name] * shapes[0][-1])
            self.steps.append(step)

    def _broadcast(self, op: Op) -> None:
        """Give a value the axes of a broadcast, with length 1, and put off the rest."""
        (value,), (output,), axes = op.inputs, op.outputs, op.params["broadcast_dimensions"]
        rank, shape = len(op.params["shape"]), self._shape(value)
        sizes = dict(zip(axes[::-1], shape[::-1], strict=False))
        self.small[output] = tuple(sizes.get(axis, 1) for axis in range(rank))
        # NumPy supplies leading axes itself, so a small value may lack some.
        index = tuple(slice(None) if axis in axes else None for axis in range(min(axes, default=rank), rank))
        if None not in index:
            self.steps.append(HostStep(_itself, (value,), (output,), calls=0))
        else:
            self.steps.append(HostStep(partial(_with_axes, index, len(axes)), (value,), (output,)))


_UNLESS_CHANGED = frozenset({"broadcast_in_dim", "convert_element_type", "squeeze"})


def _itself(x: np.ndarray) -> np.ndarray:
    return x


def _with_axes(index: tuple[Any, ...], rank: int, x: np.ndarray) -> np.ndarray:
    return (x if x.ndim > rank else x.reshape((1,) * (rank + 1 - x.ndim) + x.shape))[index]


def _is_usual(op: Op, program: Program) -> bool:
    """Whether the operation is known, with these parameters and types."""
    given, result = [program.slots[k] for k in op.inputs], program.slots[op.outputs[0]]
    if op.name == "dot_general" and result.dtype == np.float64:
        return True
    if op.name in ("dot_general", "mul"):
        return given[0].dtype == given[1].dtype == result.dtype
    if op.name == "bitcast_convert_type":
        return given[0].shape == result.shape
    if op.name == "pow":
        return result.dtype.kind == "f"
    if op.name == "broadcast_in_dim":
        return list(op.params["broadcast_dimensions"]) == sorted(op.params["broadcast_dimensions"])
    if op.name == "eigh":
        return op.params["subset_by_index"] is None
    if op.name == "scan":
        return op.params["length"] > 0
    if op.name == "scatter":  # `.at[...].apply` hides its function here.
        return op.params["update_jaxpr"] is None
    return op.name in FUNCTIONS or op.name in _CONTROL or op.name == "platform_index"


def bound_function(op: Op) -> Callable[..., Any]:
    """The function in `FUNCTIONS` for an operation, bound to those of its parameters that the function takes."""
    params = {name: op.params[name] for name in _parameters(op.name) if name in op.params}
    return partial(FUNCTIONS[op.name], **params) if params else FUNCTIONS[op.name]


def _step(op: Op, inputs: tuple[int, ...], size: int, work: int) -> HostStep:
    function, name = _unpacked(bound_function(op), op), op.name
    name = "softplus" if name == "special" and op.params["formula"].__name__ == "softplus" else name
    return HostStep(function, inputs, op.outputs, size, work * _WORK.get(name, 1), _CALLS.get(name, 1))


@cache
def _parameters(name: str) -> tuple[str, ...]:
    return () if isinstance(FUNCTIONS[name], np.ufunc) else tuple(inspect.signature(FUNCTIONS[name]).parameters)


def _unpacked(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """Adapt a function that returns a list of one array, since a step with one output returns the array itself."""
    if op.primitive.multiple_results and len(op.outputs) == 1:
        return lambda *values: function(*values)[0]
    return function


# Each function below translates an operation of `_CONTROL`. It returns the function to run, its work and its calls.


def _scan(op: Op, program: Program) -> tuple[Callable[..., Any], int, int]:
    _, _, shared, carried = LoopParts.of(op, program)
    scan = Scan(translate(op.params["jaxpr"]), shared, carried, op.params["length"], op.params["reverse"])
    return scan, scan.work, scan.calls


def _while(op: Op, program: Program) -> tuple[Callable[..., Any], int, int]:
    test, body = translate(op.params["cond_jaxpr"]), translate(op.params["body_jaxpr"])
    parts = LoopParts.of(op, program)
    # Its iterations are charged as they happen. One is foreseen, which also keeps it from being folded.
    function = partial(run_while, test, body, (parts.skipped, parts.shared))
    return function, body.work, max(100, body.calls)


def _cond(op: Op, _: Program) -> tuple[Callable[..., Any], int, int]:
    branches = list(map(translate, op.params["branches"]))
    return partial(run_cond, branches), max(b.work for b in branches), 10 + max(b.calls for b in branches)


def _linear_solve(op: Op, _: Program) -> tuple[Callable[..., Any], int, int]:
    lengths, solve = op.params["const_lengths"], translate(op.params["jaxprs"].solve)
    first = lengths.matvec + lengths.vecmat
    return lambda *given: solve(*given[first : first + lengths.solve], *given[sum(lengths) :]), solve.work, solve.calls


def _hosted(op: Op, program: Program) -> tuple[Callable[..., Any], int, int]:
    def by_lane(*leaves: np.ndarray) -> np.ndarray:
        lanes = ([x[..., k % x.shape[-1]] for x in leaves] for k in range(max(x.shape[-1] for x in leaves)))
        return np.stack([op.params["function"](*op.params["structure"].unflatten(lane)) for lane in lanes], -1)

    return by_lane, 0, 100  # Compiling would save none of it.


def _flow(op: Op, _: Program) -> tuple[Callable[..., Any], int, int]:
    return partial(op.params["flow"].on_host, op.params["order"]), 0, 100  # It is compiled by itself, if that pays.


def _call(op: Op, _: Program) -> tuple[Callable[..., Any], int, int]:
    body = translate(body_of(op.params))
    return body, body.work, body.calls


_CONTROL = {"on_host": _hosted, "cond": _cond, "custom_linear_solve": _linear_solve, "scan": _scan, "while": _while}
_CONTROL |= {"custom_jvp_call": _call, "flow": _flow}
