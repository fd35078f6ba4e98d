"""Read a program with loops as one formula, by asking for the elements of its result and following them back.

The long axis is never written out: an element at "the step" stands for all of them. So does one at "the series", where
`vmap` has made a loop run many series side by side.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.scipy import special

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import log_ndtr
from jaxmle.objective.terms import Terms
from jaxmle.recurrence.elements import RULES, SHORT, Element, Index, elementwise, every_index, offset_of, one_of
from jaxmle.recurrence.graph import COORDINATES, NEAR_LENGTH, SERIES, STEP, Graph, NoFormula, Scalar, ancestors
from jaxmle.recurrence.matrices import MATRIX_RULES, solved
from jaxmle.recurrence.totals import Totals, increment
from jaxmle.tracing.forgetting import is_users
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.partials import TypedOp, substitute_for
from jaxmle.tracing.program import PACKAGE_FOLDER, Op, Program, body_of, digest, flatten
from jaxmle.tracing.substitutes import has_substitute, is_shift_invariant

Elements = Callable[[Index], Scalar]  # gives the elements of one input
# The entries of captured arrays that are known to be 0 or 1, by the input's number. The others are NaN.
KnownEntries = Mapping[int, np.ndarray]

# A carry with an axis of at least this length may hold separate series.
FEWEST_SERIES = 8
_BY_WHOLE_NUMBERS = frozenset({"cumprod", "cumsum", "custom_linear_solve", "tile", *MATRIX_RULES})


class LoopReading(NamedTuple):
    """The sum of a program's output, and the tables that it reads: values of the program by number, or constants.

    `doubts` is 0 for a dataset if all its indices are plainly in range.
    """

    result: Scalar
    doubts: Scalar
    tables: dict[Scalar, int | np.ndarray]


def read(terms: Terms, pattern: KnownEntries, graph: Graph, rows: int | None) -> LoopReading | None:
    """Read the sum of some terms, or give None if that cannot be done. `rows` is as in `Graph`."""
    program, graph.rows = terms.program, rows
    loops = [op for op in program.ops if op.name == "scan"]
    widths = {
        size for op in loops for k in op.outputs[: LoopParts.of(op, program).carried] for size in program.slots[k].shape
    }
    for count in [*sorted((size for size in widths if size >= FEWEST_SERIES), reverse=True), 0]:
        with suppress(NoFormula, RecursionError):
            frame = _Outermost(terms, pattern, Totals(graph, count))
            (output,) = program.outputs
            total = frame.sum_over(program.slots[output].shape, partial(frame.element, output), ())
            return LoopReading(frame.totals.total(total), frame.totals.count_of_doubts(), frame.tables)
    return None


class _Frame:
    """One run of a program, whose inputs come from `sources`: a `Scope`. `path` tells it from all other runs."""

    def __init__(self, program: Program, sources: Sequence[Elements], outer: "_Frame", path: Hashable) -> None:
        self.program, self._sources, self._path = program, sources, path
        self.totals: Totals = outer.totals
        self.tables: dict[Scalar, int | np.ndarray] = outer.tables
        self.lengths: set[int] = outer.lengths  # of the loops
        self.is_in_loop: bool = outer.is_in_loop
        self.graph, self.series_count = self.totals.graph, self.totals.series_count
        self._known: dict[tuple[int, Index], Scalar] = {}
        self._inner: dict[Hashable, _Frame] = {}

    def element(self, value: int, index: Index) -> Scalar:
        shape = self.program.slots[value].shape
        index = tuple([0 if size == 1 else place for place, size in zip(index, shape, strict=False)])
        if (node := self._known.get((value, index))) is None:
            node = self._known[value, index] = self._element(value, index)
        return node

    def sum_over(self, sizes: Sequence[int], term: Callable[[Index], Scalar], beside: Index) -> Scalar:
        """One axis of a sum may run over the series and one over the steps. The others are written out."""
        bound = [STEP * self.is_in_loop, *(place.depends for place in beside if isinstance(place, Scalar))]
        places: dict[int, Scalar] = {}
        if self.series_count and self.series_count in sizes and not any(flags & SERIES for flags in bound):
            places[sizes.index(self.series_count)] = self.graph.series
        long = [
            k
            for k, size in enumerate(sizes)
            if k not in places and ((size > 1 and size in self.lengths) or size > SHORT)
        ]
        steps = None if any(flags & STEP for flags in bound) else max(long, key=sizes.__getitem__, default=None)
        if steps is not None:
            places[steps] = self.graph.step
        indices = every_index([1 if axis in places else size for axis, size in enumerate(sizes)])
        total = self.graph.sum(term(tuple(places.get(*pair) for pair in enumerate(index))) for index in indices)
        total = total if steps is None else self.totals.over_steps(total, sizes[steps])
        return self.totals.over_series(total) if self.graph.series in places.values() else total

    def start(self, value: int, index: Index, most: int) -> Scalar:
        start, graph = self.element(value, index), self.graph
        wraps = [x for x in ancestors([start]) if x.name == "lt" and x.operands[1] is graph.zero]
        self.totals.doubts.update(dict.fromkeys([graph.apply("lt", start, 0), graph.apply("gt", start, most), *wraps]))
        return start

    def _element(self, value: int, index: Index) -> Scalar:
        program = self.program
        if value in program.literals:
            return self._of_constant(program.literals[value], index)
        if value < program.arity:
            return self._sources[value](index)
        op = self.program.makers[value]
        output = op.outputs.index(value)
        if op.facts.kind is OpKind.ELEMENTWISE:
            return elementwise(op, program, [self.element(k, index) for k in op.inputs])
        shape = program.slots[value].shape
        if op.name in _BY_WHOLE_NUMBERS and any(map(_is_looked_up, index, shape)):
            return _written_out(self._source(value), index, shape, only_lookups=True)
        if rule := RULES.get(op.name) or MATRIX_RULES.get(op.name):
            return rule(Element(self, op, output, index))
        if op.name == "custom_linear_solve" and len(op.outputs) == 1:
            return self._of_system(op, index)
        if op.name == "scan":
            return self._of_loop(op, output, index)
        if op.name == "platform_index":
            platforms = enumerate(op.params["platforms"])
            return self.graph.constant(next(k for k, names in platforms if names is None or "cpu" in names))
        if op.name == "cond":
            which, count = self.element(op.inputs[0], ()), len(op.params["branches"])
            branches = range(count) if which.value is None else [int(np.clip(which.value, 0, count - 1))]
            return one_of(which, [self._called(op, k).output(output, index) for k in branches])
        if op.name == "custom_jvp_call" and not has_substitute(op) and not is_shift_invariant(op):
            twin, within = _on_numbers(op, program)
            if twin is op and any(program.slots[k].shape for k in (*op.inputs, *op.outputs)):
                raise NoFormula("a custom derivative of arrays")
            return elementwise(twin, within, [self.element(k, index) for k in op.inputs])
        if op.name in ("checkpoint", "custom_jvp_call", "remat2"):
            return self._called(op).output(output, index)
        raise NoFormula(op.name)

    def output(self, number: int, index: Index) -> Scalar:
        return self.element(self.program.outputs[number], index)

    def _source(self, value: int) -> Elements:
        return partial(self.element, value)

    def _of_constant(self, array: Array, index: Index) -> Scalar:
        array = np.asarray(array)
        if array.dtype.kind in "iu" and any(int(x) != int(float(x)) for x in array[abs(array) > 2**53]):
            raise NoFormula("a whole number that a real would round")
        if all(isinstance(place, int) for place in index):
            return self.graph.number(float(array[index]))  # type: ignore[index]
        self.tables[table := self.graph.node("table", (), (array.shape, digest(array)))] = array
        return self.graph.apply("read", table, *index)

    def _frame(self, closed: ClosedJaxpr, sources: Sequence[Elements], key: Hashable) -> "_Frame":
        program, captured = flatten(closed)
        return _Frame(program, [*sources, *(partial(self._of_constant, x) for x in captured)], self, (self._path, key))

    def _called(self, op: Op, branch: int | None = None) -> "_Frame":
        """The frame of a branch, of a checkpoint, or of what stands in for a function with a custom derivative."""
        if (key := (op.outputs, branch)) not in self._inner:
            sources = list(map(self._source, op.inputs))
            if branch is not None:
                self._inner[key] = self._frame(op.params["branches"][branch], sources[1:], key)
            elif op.name != "custom_jvp_call" or is_shift_invariant(op):
                self._inner[key] = self._frame(body_of(op.params), sources, key)
            else:
                given, results = (tuple(self.program.slots[k] for k in values) for values in (op.inputs, op.outputs))
                if (substitute := substitute_for(TypedOp(op, given, results))) is None:
                    raise NoFormula("a custom derivative")
                self._inner[key] = _Frame(substitute, sources, self, (self._path, key))
        return self._inner[key]

    def _of_system(self, op: Op, index: Index) -> Scalar:
        """An element of the solution of a linear system, whose matrix is read from its products with unit vectors."""
        shape, right = self.program.slots[op.outputs[0]].shape, op.inputs[sum(op.params["const_lengths"])]
        shared = {axis: place for axis, place in enumerate(index) if isinstance(place, Scalar)}
        sizes = [1 if axis in shared else size for axis, size in enumerate(shape)]
        unknowns = [tuple(shared.get(*pair) for pair in enumerate(other)) for other in every_index(sizes)]
        if len(unknowns) > SHORT:
            raise NoFormula("a large linear system")

        def unit(unknown: Index, other: Index) -> Scalar:
            if other not in unknowns:
                raise NoFormula("a linear system along a long axis")
            return self.graph.constant(other == unknown)

        sources, matvec = (
            list(map(self._source, op.inputs[: op.params["const_lengths"].matvec])),
            op.params["jaxprs"].matvec,
        )
        columns = [self._frame(matvec, [*sources, partial(unit, unknown)], None) for unknown in unknowns]
        rows = [[*(column.output(0, row) for column in columns), self.element(right, row)] for row in unknowns]
        self._known.update(((op.outputs[0], unknown), x) for unknown, x in zip(unknowns, solved(rows), strict=True))
        return self._known[op.outputs[0], index]

    def _of_loop(self, op: Op, output: int, index: Index) -> Scalar:
        """An element of a final carry, or of what a loop puts out at each step."""
        if self.is_in_loop or op.params["reverse"] or op.params["length"] < 2:
            raise NoFormula("a loop that is nested, reversed or of one step")
        if output < LoopParts.of(op, self.program).carried:
            return _written_out(
                partial(self._final_carry, op, output), index, self.program.slots[op.outputs[output]].shape
            )
        if isinstance(step := index[0], int):
            shape = self.program.slots[op.outputs[output]].shape  # Within the loop, the step means its own.
            return _written_out(partial(self._at_step, op, output, step), index[1:], shape[1:])
        if (offset := offset_of(step)) is None:
            raise NoFormula("it reorders the steps of a loop")
        return self._body(op, offset).output(output, index[1:])

    def _at_step(self, op: Op, output: int, step: int, index: Index) -> Scalar:
        result, graph = self._body(op, 0).output(output, index), self.graph
        if step == op.params["length"] - 1:
            return self.totals.at_last(result, step + 1)
        return self.totals.over_steps(graph.select(graph.apply("eq", graph.step, step), result, 0), step + 1)

    def _final_carry(self, op: Op, number: int, index: Index) -> Scalar:
        """A carry that only adds up is a sum, and needs no state."""
        body, length = self._body(op, 0), op.params["length"]
        position = LoopParts.of(op, self.program).carry[number]
        carry, update = body.element(position, index), body.output(number, index)
        if (added := increment(update, carry)) is None:
            return self.totals.at_last(update, length)
        return self.element(op.inputs[position], index) + self.totals.over_steps(added, length)

    def _body(self, op: Op, offset: int) -> "_Frame":
        """The frame of a loop's body, in which the loop has taken `offset` more steps than the graph's step says."""
        if (key := (op.outputs, offset)) in self._inner:
            return self._inner[key]
        (_, _, shared, carried), graph = LoopParts.of(op, self.program), self.graph

        def carry(number: int, index: Index) -> Scalar:
            update = partial(body.output, number, index)
            state = self.totals.state((self._path, key, number, index), -offset, update, graph.series in index)
            start = self.element(op.inputs[shared + number], index)
            return graph.select(graph.apply("le", graph.step, -offset), start, state)

        def row(value: int, index: Index) -> Scalar:
            return self.element(value, (graph.step + offset, *index))

        sources = list(map(self._source, op.inputs[:shared]))
        for number, value in enumerate(op.inputs[shared : shared + carried]):
            sources.append(partial(_written_out, partial(carry, number), shape=self.program.slots[value].shape))
        sources += [partial(row, value) for value in op.inputs[shared + carried :]]
        body = self._inner[key] = self._frame(body_of(op.params), sources, key)
        body.is_in_loop = True
        return body


class _Outermost(_Frame):
    """The frame of the whole program. What cannot be read, and needs no derivative, is computed beforehand."""

    def __init__(self, terms: Terms, pattern: KnownEntries, totals: Totals) -> None:
        program = terms.program
        self.totals, self.tables, self.is_in_loop = totals, {}, False
        self.lengths = {op.params["length"] for op in program.ops if op.name == "scan"}
        self.lengths |= {rows - k for k in range(-1, NEAR_LENGTH)} if (rows := totals.graph.rows) else set()
        super().__init__(program, (), self, ())
        self._terms, self._pattern = terms, pattern

    def _element(self, value: int, index: Index) -> Scalar:
        shape = self.program.slots[value].shape
        if value < len(self._terms.spans):
            return _written_out(partial(self._coordinate, value), index, shape, True)
        if value in self._terms.moving:  # A lookup among numbers that stay the same at all steps is a choice.
            return _written_out(partial(super()._element, value), index, shape, only_lookups=True)
        if value in self._pattern:
            entries = self._pattern[value][tuple(k if isinstance(k, int) else slice(None) for k in index)]
            if (entries == entries.max()).all():
                return self.graph.constant(entries.max())
        elif value >= self.program.arity and getattr(self.program.makers.get(value), "name", "") != "scan":
            with suppress(NoFormula):
                node = super()._element(value, index)
                return node if node.depends & STEP else self.totals.total(node) if node.depends & ~SERIES else node
        self.tables[table := self.graph.node("table", (), value)] = value
        return self.graph.apply("read", table, *index)

    def _coordinate(self, piece: int, index: Index) -> Scalar:
        place = np.ravel_multi_index(index, self.program.slots[piece].shape) if index else 0  # type: ignore[arg-type]
        return self.graph.node("coordinate", (), self._terms.spans[piece][int(place)], COORDINATES)


def _is_looked_up(place: int | Scalar, size: int) -> bool:
    return isinstance(place, Scalar) and size <= SHORT and place.name != "series" and offset_of(place) is None


def _written_out(
    source: Elements, index: Index, shape: Sequence[int], with_series: bool = False, only_lookups: bool = False
) -> Scalar:
    """An element of a source that needs whole numbers, as a choice among them. It may take the series as it is."""
    for axis, (place, size) in enumerate(zip(index, shape, strict=True)):
        if isinstance(place, int) or (place.name == "series" and not with_series):
            continue
        if only_lookups and not _is_looked_up(place, size):
            continue
        if size > SHORT:
            raise NoFormula("a lookup along a long axis")
        indices = ((*index[:axis], k, *index[axis + 1 :]) for k in range(size))
        return one_of(place, [_written_out(source, other, shape, with_series, only_lookups) for other in indices])
    return source(index)


def _on_numbers(op: Op, program: Program) -> tuple[Op, Program]:
    """A function with a custom derivative as an operation on single numbers, if it is known to be elementwise."""
    rule, (body, *_) = op.params["jvp_jaxpr_fun"].debug_info, op.bodies
    if (rule.func_filename or "").startswith(PACKAGE_FOLDER) and [inner.name for inner in body.ops] == ["pow"]:
        return body.ops[0], body  # The rule for a plain power is the same.
    if len(op.inputs) == 1 and program.slots[op.outputs[0]].dtype == np.float64 and not is_users(rule.func_filename):
        for function, stand_in in ((jax.nn.relu, None), (special.ndtr, None), (special.log_ndtr, log_ndtr)):
            if _origin(_on_one_number(function).ops[-1]) == _origin(op):
                twin = _on_one_number(stand_in or function)
                return twin.ops[-1], twin
    return op, program


def _origin(op: Op) -> tuple[Hashable, str] | None:
    """Where a custom rule and its function were written. The rules that `defjvps` makes all share one place."""
    if op.name != "custom_jvp_call":
        return None
    return op.rule, body_of(op.params).jaxpr.debug_info.func_src_info


@cache
def _on_one_number(function: Callable[[Array], Array]) -> Program:
    return flatten(jax.make_jaxpr(function)(np.float64(0)))[0]
