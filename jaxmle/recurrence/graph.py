"""Formulas in single numbers, in which each value is made once. In NumPy, a number stands for all steps at once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import field
from functools import partial
from operator import attrgetter

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.host.elementwise import ELEMENTWISE, choose
from jaxmle.tracing.host.plan import HostPlan, HostStep
from jaxmle.tracing.partials import TypedOp

# What a node depends on: the coordinates, a loop's state, the step, which of a loop's side-by-side series it is in,
# the end of a loop or of a sum over steps, or a sum across the series within one step.
COORDINATES, STATE, STEP, SERIES, END, ACROSS = 1, 2, 4, 8, 16, 32
MOVING = COORDINATES | STATE
# A program that needs more nodes than this is left to JAX, whose arrays then serve it better.
MOST_NODES = 60_000
NEAR_LENGTH = 4


class NoFormula(Exception):
    """The program cannot be written as a formula for one step, or not as a short one."""


@immutable()
class JaxOperation:
    """An elementwise operation of JAX that has no name of its own here."""

    typed: TypedOp = field(compare=False)
    function: Callable[..., np.ndarray] = field(compare=False)
    key: Hashable
    gives_bits: bool = False  # whether its result is the bit pattern of a real, and so is held as an integer


class Scalar:
    """A node of a formula, which is one number: the operation `name` on `operands`, with any `detail` it needs.

    Whole numbers and truth values are held as reals. `depends` is a sum of the flags above.
    """

    __slots__ = "depends", "detail", "graph", "name", "number", "operands"

    def __init__(
        self, graph: "Graph", name: str, operands: tuple["Scalar", ...], detail: Hashable, depends: int
    ) -> None:
        self.graph, self.name, self.operands, self.depends = graph, name, operands, depends
        self.detail, self.number = detail, len(graph.nodes)

    @property
    def value(self) -> float | None:
        """The number itself, if it is a constant."""
        return self.detail if self.name == "constant" else None  # type: ignore[return-value]

    @property
    def is_bits(self) -> bool:
        return isinstance(self.detail, JaxOperation) and self.detail.gives_bits

    @property
    def is_invariant(self) -> bool:
        """Whether it is the same at all steps and in all series."""
        return self.depends <= COORDINATES

    def __add__(self, other: "Scalar | float") -> "Scalar":
        return self.graph.apply("add", self, other)

    __radd__ = __add__

    def __sub__(self, other: "Scalar | float") -> "Scalar":
        return self.graph.apply("sub", self, other)

    def __mul__(self, other: "Scalar | float") -> "Scalar":
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: "Scalar | float") -> "Scalar":
        return self.graph.apply("div", self, other)

    def __neg__(self) -> "Scalar":
        return self.graph.apply("neg", self)


class Graph:
    """The nodes of some formulas. A node's number is higher than those of its operands."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Scalar] = {}
        self.step, self.series = self.node("step", depends=STEP), self.node("series", depends=SERIES)
        self.zero, self.one = self.constant(0), self.constant(1)  # A sum has its older operand first: step + 1.
        self.length = self.node("length")  # the number of rows in the dataset
        self.rows: int | None = None  # its value in the trace that is being read, if that is to serve at any length

    def node(self, name: str, operands: tuple[Scalar, ...] = (), detail: Hashable = None, depends: int = 0) -> Scalar:
        """The node with these parts, as they are."""
        if (node := self.nodes.get(key := (name, operands, detail))) is None:
            if len(self.nodes) > MOST_NODES:
                raise NoFormula("it is too large")
            node = self.nodes[key] = Scalar(self, name, operands, detail, depends)
        return node

    def constant(self, value: float) -> Scalar:
        return self.node("constant", (), float(value) if value == value else np.nan)

    def number(self, value: float) -> Scalar:
        """A number of a trace. One that is about the trace's length is taken to follow it, until traces disagree."""
        if self.rows is not None and abs(value - self.rows) <= NEAR_LENGTH and value % 1 == 0:
            return self.count(int(value))
        return self.constant(value)

    def count(self, steps: int) -> Scalar:
        """A number of steps, which is taken to follow the length if it is most of it."""
        if self.rows is None or 2 * steps <= self.rows:
            return self.constant(steps)
        return self.length + self.constant(steps - self.rows)

    def apply(self, name: str, *given: Scalar | float, detail: Hashable = None) -> Scalar:
        """An elementwise operation, simplified where some operands are constants."""
        operands = tuple([x if isinstance(x, Scalar) else self.number(x) for x in given])
        values, depends = [x.value for x in operands], 0
        if None not in values and not (isinstance(detail, JaxOperation) and detail.gives_bits):
            with np.errstate(all="ignore"):
                return self.constant(function_of(name, detail)(*(np.array([x]) for x in values))[0])
        if simpler := self._simplified(name, operands, values):
            return simpler
        if name in ("add", "mul", "chain") and operands[0].number > operands[1].number:
            operands = operands[::-1]
        for x in operands:
            depends |= x.depends
        return self.node(name, operands, detail, depends & ~SERIES | ACROSS if name == "across" else depends)

    def select(self, is_true: Scalar, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        return self.apply("select", is_true, if_false, if_true)

    def sum(self, terms: Iterable[Scalar]) -> Scalar:
        return sum(terms, self.zero)

    def _simplified(self, name: str, operands: tuple[Scalar, ...], values: list[float | None]) -> Scalar | None:
        """A simpler node for an operation, such as x for x * 1, or None. `values` holds its constant operands."""
        if name in ("mul", "chain"):
            for value, other in zip(values, operands[::-1], strict=True):
                if value == 1 or value == -1:
                    return other if value == 1 else -other
                if value == 0 and (name == "chain" or other.depends & MOVING):  # Missing data must stay NaN.
                    return self.zero
            if name == "mul" and operands[0] is operands[1]:
                return self.apply("square", operands[0])
        elif name in ("add", "sub"):
            first, second = operands
            if values[1] == 0:
                return first
            if values[0] == 0:
                return second if name == "add" else -second
            if second.name == "neg":
                return self.apply("sub" if name == "add" else "add", first, second.operands[0])
            if name == "add" and first.name == "neg":
                return second - first.operands[0]
        elif name == "div" and values[1] == 1:
            return operands[0]
        elif name == "stop_gradient" and operands[0].name == "shadow":
            return operands[0].operands[0]
        elif name == "lt" and operands[0] is self.series and values[1] == 0:
            return self.zero
        elif name == "neg" and operands[0].name == "neg":
            return operands[0].operands[0]
        elif name == "select" and (values[0] is not None or operands[1] is operands[2]):
            return operands[2 if values[0] else 1]
        return None


def ancestors(outputs: Iterable[Scalar], is_given: Callable[[Scalar], object] = lambda _: False) -> list[Scalar]:
    """The nodes that lead to the `outputs`, operands first. The search includes a given node, and goes no further."""
    found = set(outputs)
    queue = list(found)
    for node in queue:
        if not is_given(node):
            for operand in node.operands:
                if operand not in found:
                    found.add(operand)
                    queue.append(operand)
    return sorted(queue, key=attrgetter("number"))


def substituted(outputs: Sequence[Scalar], changes: dict[Scalar, Scalar]) -> list[Scalar]:
    """The `outputs` with some of the nodes that lead to them replaced."""
    new = dict(changes)
    for node in ancestors(outputs, changes.__contains__):
        if node not in new and any(x in new for x in node.operands):
            new[node] = node.graph.apply(node.name, *(new.get(x, x) for x in node.operands), detail=node.detail)
    return [new.get(node, node) for node in outputs]


def is_given(node: Scalar) -> bool:
    """Whether a node is at hand before a step is computed: it is a state or an invariant, or follows from the data."""
    return node.depends <= COORDINATES or not node.depends & MOVING or node.name == "state"


class Formula:
    """Computes `outputs` in NumPy from its `inputs`, which are the nearest nodes that are given or have no operands."""

    def __init__(self, outputs: Sequence[Scalar], is_given: Callable[[Scalar], object] = is_given) -> None:
        self.outputs, self.inputs, self.inner = outputs, list[Scalar](), list[Scalar]()
        constants = {}
        for node in ancestors(outputs, is_given):
            if node.value is not None:
                constants[node.number] = np.array(node.value)
            else:
                (self.inputs if is_given(node) or not node.operands else self.inner).append(node)
        self._constants = constants
        self._plans: dict[bool, HostPlan] = {}

    def __call__(self, given: Callable[[Scalar], np.ndarray], is_guarded: bool = False) -> list[np.ndarray]:
        """The outputs, from the values that are `given`. If it `is_guarded`, 0 times NaN is 0 in the chain rule."""
        if is_guarded not in self._plans:
            steps = [
                HostStep(
                    function_of("guarded" if is_guarded and node.name == "chain" else node.name, node.detail),
                    tuple([x.number for x in node.operands]),
                    (node.number,),
                )
                for node in self.inner
            ]
            inputs, outputs = ([node.number for node in nodes] for nodes in (self.inputs, self.outputs))
            self._plans[is_guarded] = HostPlan(steps, inputs, outputs, self._constants)
        return self._plans[is_guarded](*map(given, self.inputs))


def function_of(name: str, detail: Hashable) -> Callable[..., np.ndarray]:
    """The NumPy function of an elementwise operation."""
    return detail.function if isinstance(detail, JaxOperation) else _FUNCTIONS[name]


def _select(is_true: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return choose(is_true if is_true.dtype == bool else is_true != 0, if_false, if_true)


def _guarded_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A product in which zero wins, so that a branch that `where` did not take adds nothing, even if it is NaN."""
    product = a * b
    is_nan = np.isnan(product)
    return np.where(is_nan & ((a == 0) | (b == 0)), 0.0, product) if is_nan.any() else product


def _whole_square(x: np.ndarray) -> np.ndarray:
    """A square that is NaN where it underflows, since a large factor may follow and the term must not be lost."""
    square = x * x
    return square if square.min() > 1e-300 else np.where((square < 1e-300) & (x != 0), np.nan, square)


def _read(table: np.ndarray, *index: np.ndarray) -> np.ndarray:
    """The entries of each dataset's array, whose first axis runs over the datasets. An index is kept within range."""
    places = (np.asarray(k).astype(np.intp).clip(0, size - 1) for k, size in zip(index, table.shape[1:], strict=True))
    return np.asarray(table[(np.arange(len(table)).reshape(-1, 1, 1), *places)], float)


NAMED = frozenset("add sub mul div neg square sqrt exp log log1p eq ne lt le gt ge".split())  # noqa: SIM905
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {name: ELEMENTWISE[name] for name in NAMED} | {
    "and": np.logical_and,
    "chain": np.multiply,  # a product of the chain rule
    "div": np.divide,
    "guarded": _guarded_product,
    "not": np.logical_not,
    "or": np.logical_or,
    "read": _read,
    "real": partial(np.asarray, dtype=float),
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "select": _select,
    "shadow": lambda value, _: value,  # has the value of its first operand, and the derivatives of its second
    "stop_gradient": np.asarray,
    "trunc": np.trunc,
    "whole_square": _whole_square,
    "xor": np.logical_xor,
}
