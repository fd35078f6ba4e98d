"""For each of JAX's operations, the formula for one element of its result.

An element is named by an index, whose entries are whole numbers or nodes, such as the step. A rule asks for just those
elements of the operands that it needs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, product
from typing import Protocol

import numpy as np

from jaxmle.recurrence.graph import NAMED, Graph, JaxOperation, NoFormula, Scalar
from jaxmle.tracing.host.elementwise import ELEMENTWISE
from jaxmle.tracing.host.translation import IDENTITIES, UnknownOperation, translate
from jaxmle.tracing.partials import TypedOp
from jaxmle.tracing.program import Op, Program, body_of

Place = int | Scalar
Index = tuple[Place, ...]

# An axis of up to this length may be written out.
SHORT = 64
_PARAMETERS = (
    "formula",
    "new_dtype",
    "order",
    "rounding_method",
    "y",
)  # those of the elementwise operations that NumPy needs


class Scope(Protocol):
    """A program that is being read."""

    program: Program
    graph: Graph
    series_count: int  # how many series the loop runs side by side, or 0

    def element(self, value: int, index: Index) -> Scalar:
        """The formula for one element of a value."""

    def start(self, value: int, index: Index, most: int) -> Scalar:
        """As `element`, for the start of a slice, which should lie between 0 and `most`."""

    def sum_over(self, sizes: Sequence[int], term: Callable[[Index], Scalar], beside: Index) -> Scalar:
        """The sum of a term over axes of these sizes, for the element at the index `beside`."""


@dataclass
class Element:
    """The element at `index` of an operation's output number `output`."""

    scope: Scope
    op: Op
    output: int
    index: Index

    def operand(self, position: int, index: Sequence[Place] = ()) -> Scalar:
        return self.scope.element(self.op.inputs[position], tuple(index))

    def start(self, position: int, index: Sequence[Place], most: int) -> Scalar:
        return self.scope.start(self.op.inputs[position], tuple(index), most)

    def shape(self, position: int = 0) -> tuple[int, ...]:
        return self.scope.program.slots[self.op.inputs[position]].shape

    def moved(self, axis: int, place: Place) -> Index:
        """The index with another place along one axis."""
        return (*self.index[:axis], place, *self.index[axis + 1 :])


def elementwise(op: Op, program: Program, operands: Sequence[Scalar]) -> Scalar:
    """An elementwise operation of `program` on these nodes."""
    graph, name = operands[0].graph, "add" if op.name == "add_any" else op.name
    given, result = [program.slots[k] for k in op.inputs], program.slots[op.outputs[0]]
    kind, first_kind = result.dtype.kind, given[0].dtype.kind
    if name in IDENTITIES - {"stop_gradient"} or name == "broadcast_in_dim":
        return operands[0]
    if name == "custom_jvp_call":
        return _by_custom_rule(TypedOp(op, (*given,), (result,)), operands)
    if name == "bitcast_convert_type" or any(x.is_bits for x in operands):
        if any(slot.dtype not in (bool, np.int64, np.float64) for slot in (*given, result)):
            raise NoFormula("the bits of a narrow type")
        return _as_in_jax(TypedOp(op, (*given,), (result,)), operands, kind == "i")
    if name == "select_n":
        return graph.apply("select", *operands) if first_kind == "b" else one_of(operands[0], operands[1:])
    if kind != "b" and result.dtype not in (np.float64, np.int32, np.int64):  # Reals would not round or wrap alike.
        raise NoFormula(f"{name} in {result.dtype}")
    if name == "convert_element_type":
        if kind == "b":
            return graph.apply("ne", operands[0], 0)
        change = "real" if first_kind == "b" else "trunc" if first_kind == "f" != kind else None
        return graph.apply(change, *operands) if change else operands[0]
    if name == "integer_pow" and op.params["y"] == 2:
        return graph.apply("square", *operands)
    if name == "div" and kind != "f":
        return graph.apply("trunc", operands[0] / operands[1])
    is_logical = name in ("and", "not", "or", "xor")
    if name in NAMED or name == "stop_gradient" or (is_logical and kind == "b"):
        return graph.apply(name, *operands)
    return _as_in_jax(
        TypedOp(op, (*given,), (result,)), operands, result.dtype == np.int64 and (is_logical or "shift" in name)
    )


def _as_in_jax(typed: TypedOp, operands: Sequence[Scalar], gives_bits: bool) -> Scalar:
    """An operation by the NumPy function that stands for it, on operands of JAX's types."""
    op, dtypes = typed.op, tuple(slot.dtype for slot in typed.given)
    if op.name not in ELEMENTWISE:
        raise NoFormula(op.name)
    function = plain = partial(ELEMENTWISE[op.name], **{key: op.params[key] for key in _PARAMETERS if key in op.params})
    if any(dtype != np.float64 for dtype in dtypes) or gives_bits:
        as_held = np.asarray if gives_bits or typed.results[0].dtype == bool else partial(np.asarray, dtype=float)
        function = partial(lambda *values: as_held(plain(*map(np.asarray, values, dtypes))))
    detail = JaxOperation(typed, function, (op.primitive, tuple(op.signature.items()), dtypes), gives_bits)
    return operands[0].graph.apply(op.name if dtypes[0].kind == "f" else "typed", *operands, detail=detail)


def _by_custom_rule(typed: TypedOp, operands: Sequence[Scalar]) -> Scalar:
    """A function of single numbers that has its own derivative. Its body runs with the elements as lanes."""
    if len(typed.op.outputs) > 1 or any(slot.shape for slot in (*typed.given, *typed.results)):
        raise NoFormula("a custom derivative of arrays")
    try:
        body = translate(body_of(typed.op.params))
    except UnknownOperation as error:
        raise NoFormula("a function that NumPy cannot run") from error

    def function(*values: np.ndarray) -> np.ndarray:
        arrays = np.broadcast_arrays(*values)
        (result,) = body(*(np.asarray(x, slot.dtype).ravel() for x, slot in zip(arrays, typed.given, strict=True)))
        return np.broadcast_to(result, arrays[0].size).reshape(arrays[0].shape)

    detail = JaxOperation(typed, function, (*typed.op.signature.items(), typed.op.params["jvp_jaxpr_fun"]))
    return operands[0].graph.apply("custom", *operands, detail=detail)


def one_of(which: Scalar, cases: Sequence[Scalar]) -> Scalar:
    """The case that `which` names, or the nearest."""
    graph = which.graph
    return reduce(
        lambda rest, k: graph.select(graph.apply("ge", which, k), cases[k], rest), range(1, len(cases)), cases[0]
    )


def offset_of(place: Place) -> int | None:
    """The number k for which a place is the step plus k, if there is one."""
    if isinstance(place, int):
        return None
    if place.name == "add" and place.operands[0].name == "step" and (shift := place.operands[1].value) is not None:
        return int(shift)
    return 0 if place.name == "step" else None


def shifted(place: Place, shift: int) -> Place:
    if isinstance(place, int) or (offset := offset_of(place)) is None:
        return place + shift
    return place.graph.step + (offset + shift)


def every_index(sizes: Sequence[int]) -> list[Index]:
    if math.prod(sizes) > SHORT**2:
        raise NoFormula("it works along a long axis")
    return list(product(*map(range, sizes)))


def _merged(rank: int, axes: Sequence[int], along: Sequence[Place], others: Sequence[Place]) -> list[Place]:
    """The index that has the places `along` at some axes, and the `others` in order at the rest."""
    chosen, rest = dict(zip(axes, along, strict=True)), iter(others)
    return [chosen[axis] if axis in chosen else next(rest) for axis in range(rank)]


def _broadcast(at: Element) -> Scalar:
    return at.operand(0, [at.index[axis] for axis in at.op.params["broadcast_dimensions"]])


def _transpose(at: Element) -> Scalar:
    return at.operand(0, _merged(len(at.index), at.op.params["permutation"], at.index, ()))


def _reshape(at: Element) -> Scalar:
    """The axes fall into runs with equal products before and after. Within a run, the place is counted through."""
    if at.op.params.get("dimensions") is not None and at.op.name == "reshape":
        raise NoFormula("reshape with a transposition")
    new = list(zip(at.index, at.scope.program.slots[at.op.outputs[0]].shape, strict=True))
    old, index = list(at.shape()), list[Place]()
    new = [pair for pair in new if pair[1] > 1]
    while old:
        flat: Place = 0
        sizes, count = [old.pop()], 1
        while count != math.prod(sizes):
            if count < math.prod(sizes):
                place, size = new.pop()
                flat, count = place * count + flat, count * size
            else:
                sizes.append(old.pop())
        for size in sizes[:-1]:
            quotient = flat // size if isinstance(flat, int) else flat.graph.apply("trunc", flat / size)
            index.append(quotient * -size + flat)
            flat = quotient
        index.append(flat)
    return at.operand(0, index[::-1])


def _slice(at: Element) -> Scalar:
    starts, strides = at.op.params["start_indices"], at.op.params["strides"] or [1] * len(at.index)
    places = zip(at.index, starts, strides, strict=True)
    return at.operand(0, [shifted(place * int(stride), int(start)) for place, start, stride in places])


def _split(at: Element) -> Scalar:
    axis = at.op.params["axis"]
    return at.operand(0, at.moved(axis, shifted(at.index[axis], int(sum(at.op.params["sizes"][: at.output])))))


def _concatenate(at: Element) -> Scalar:
    graph, axis = at.scope.graph, at.op.params["dimension"]
    sizes, place = [at.shape(k)[axis] for k in range(len(at.op.inputs))], at.index[axis]
    result = None
    for k, (start, size) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
        if size and (isinstance(place, Scalar) or start <= place < start + size):
            part = at.operand(k, at.moved(axis, shifted(place, -start)))
            result = part if result is None else graph.select(graph.apply("ge", place, start), part, result)
    assert result is not None
    return result


def _stack(at: Element) -> Scalar:
    axis = at.op.params["axis"]
    place, index = at.index[axis], (*at.index[:axis], *at.index[axis + 1 :])
    if isinstance(place, int):
        return at.operand(place, index)
    return one_of(place, [at.operand(k, index) for k in range(len(at.op.inputs))])


def _unstack(at: Element) -> Scalar:
    return at.operand(0, _merged(len(at.index) + 1, [at.op.params["axis"]], [at.output], at.index))


def _reverse(at: Element) -> Scalar:
    places = enumerate(zip(at.index, at.shape(), strict=True))
    return at.operand(
        0, [-place + (size - 1) if k in at.op.params["dimensions"] else place for k, (place, size) in places]
    )


def _tile(at: Element) -> Scalar:
    if not all(
        isinstance(place, int) or count == 1 for place, count in zip(at.index, at.op.params["reps"], strict=True)
    ):
        raise NoFormula("tile along a long axis")
    return at.operand(0, [k % size if isinstance(k, int) else k for k, size in zip(at.index, at.shape(), strict=True)])


def _inside(at: Element, position: int, index: Sequence[Place], outside: Callable[[], Scalar]) -> Scalar:
    """The element of an operand, or `outside` where the index is out of its range."""
    graph = at.scope.graph
    is_inside = graph.one
    for axis, (place, size) in enumerate(zip(index, at.shape(position), strict=True)):
        if place != at.index[axis] or size < at.scope.program.slots[at.op.outputs[0]].shape[axis]:
            is_inside = _both(is_inside, _both(graph.apply("ge", place, 0), graph.apply("lt", place, size)))
    if is_inside.value is not None:
        return at.operand(position, index) if is_inside.value else outside()
    return graph.select(is_inside, at.operand(position, index), outside())


def _both(a: Scalar, b: Scalar) -> Scalar:
    if a.value is not None or b.value is not None:
        constant, other = (a, b) if a.value is not None else (b, a)
        return other if constant.value else constant
    return a.graph.apply("and", a, b)


def _pad(at: Element) -> Scalar:
    config = at.op.params["padding_config"]
    if any(interior for _, _, interior in config):
        raise NoFormula("interior padding")
    index = [shifted(place, -int(low)) for place, (low, _, _) in zip(at.index, config, strict=True)]
    return _inside(at, 0, index, lambda: at.operand(1))


def _clamped(start: Scalar, most: int) -> Place:
    """The start of a slice, moved so that the slice lies within its array."""
    graph = start.graph
    if most == 0 or start.value is not None:
        return int(np.clip(start.value or 0, 0, most))
    return graph.select(graph.apply("lt", start, 0), 0, graph.select(graph.apply("gt", start, most), most, start))


def _plus(start: Place, place: Place) -> Place:
    return shifted(place, start) if isinstance(start, int) else start + place


def _dynamic_slice(at: Element) -> Scalar:
    room = [size - part for size, part in zip(at.shape(), at.op.params["slice_sizes"], strict=True)]
    return at.operand(
        0, [_plus(_clamped(at.start(1 + k, (), room[k]), room[k]), place) for k, place in enumerate(at.index)]
    )


def _dynamic_update_slice(at: Element) -> Scalar:
    room = [size - part for size, part in zip(at.shape(), at.shape(1), strict=True)]
    index = [_plus(-_clamped(at.start(2 + k, (), room[k]), room[k]), place) for k, place in enumerate(at.index)]
    return _inside(at, 1, index, lambda: at.operand(0, at.index))


def _is_within(start: Scalar, most: int) -> Scalar:
    return _both(start.graph.apply("ge", start, 0), start.graph.apply("le", start, most))


def _wraps(index: Scalar) -> bool:
    """Whether a node is its second operand, unless that is negative."""
    test = index.operands[0] if index.name == "select" else index
    return test is not index and test.name == "lt" and test.operands == (index.operands[1], index.graph.zero)


def _gather(at: Element) -> Scalar:
    """An element of a lookup is the operand's element at the place that the indices name."""
    graph, numbers, shape = at.scope.graph, at.op.params["dimension_numbers"], at.shape()
    batch = [place for axis, place in enumerate(at.index) if axis not in numbers.offset_dims]
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    along = [0] * len(numbers.collapsed_slice_dims) + [batch[axis] for axis in numbers.start_indices_batching_dims]
    index, is_inside = _merged(len(shape), dropped, along, [at.index[axis] for axis in numbers.offset_dims]), graph.one
    for k, axis in enumerate(numbers.start_index_map):
        start, most = at.operand(1, [*batch, k]), shape[axis] - at.op.params["slice_sizes"][axis]
        # In `x[arange(len(x)), ...]` the start is the element's own place, which is in range.
        place = start.operands[1] if _wraps(start) else start
        if place in batch and at.shape(1)[batch.index(place)] <= most + 1:
            index[axis] = shifted(place, within) if isinstance(within := index[axis], int) else place + within
            continue
        index[axis] = _plus(_clamped(at.start(1, [*batch, k], most), most), index[axis])
        is_inside = _both(is_inside, _is_within(start, most))
    if at.op.params["mode"].name != "FILL_OR_DROP":
        return at.operand(0, index)
    return graph.select(is_inside, at.operand(0, index), float(at.op.params["fill_value"]))


def _scatter(at: Element) -> Scalar:
    """Each update that may land on the element changes it in turn, if its index says so."""
    graph, numbers, shape = at.scope.graph, at.op.params["dimension_numbers"], at.shape()
    if at.op.name == "scatter" and at.op.params["update_jaxpr"] is not None:
        raise NoFormula("apply")
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    window = [axis for axis in range(len(shape)) if axis not in dropped]
    widths = dict(zip(window, (at.shape(2)[axis] for axis in numbers.update_window_dims), strict=True))
    tied = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    free = [size for axis, size in enumerate(at.shape(1)[:-1]) if axis not in tied]
    result = at.operand(0, at.index)
    # In `x.at[arange(len(x)), ...]`, only a series' own update can land on it.
    is_by_series = not tied and free == [at.scope.series_count] == [*shape[:1]] and at.index[0] is graph.series
    is_by_series &= 0 in dropped and numbers.scatter_dims_to_operand_dims[:1] == (0,)
    is_by_series = is_by_series and at.operand(1, [graph.series, 0]) is graph.series
    for others in [(graph.series,)] if is_by_series else every_index(free):
        batch = _merged(len(at.shape(1)) - 1, list(tied), [at.index[axis] for axis in tied.values()], others)
        within, lands = list(at.index), graph.one
        for k, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            start = at.start(1, [*batch, k], most := shape[axis] - widths.get(axis, 1))
            within[axis] = _plus(-_clamped(start, most), within[axis])
            if at.op.params["mode"].name != "CLIP":
                lands = _both(lands, _is_within(start, most))
        for axis, size in enumerate(shape):
            if axis not in numbers.operand_batching_dims and widths.get(axis, 1) < size:
                lands = _both(lands, _is_within(graph.zero + within[axis], widths.get(axis, 1) - 1))
        if lands.value != 0:
            update = at.operand(
                2, _merged(len(at.shape(2)), numbers.update_window_dims, [within[k] for k in window], batch)
            )
            changed = update if at.op.name == "scatter" else graph.apply(at.op.name[len("scatter-") :], result, update)
            result = graph.select(lands, changed, result)
    return result


def _reduction(at: Element) -> Scalar:
    """An element of a sum, or of another reduction over short axes."""
    axes, shape, graph = at.op.params["axes"], at.shape(), at.scope.graph
    sizes = [shape[axis] for axis in axes]

    def term(along: Index) -> Scalar:
        return at.operand(0, _merged(len(shape), axes, along, at.index))

    if at.op.name == "reduce_sum":
        return at.scope.sum_over(sizes, term, at.index)
    if not (terms := list(map(term, every_index(sizes)))):
        raise NoFormula("an empty reduction")
    if at.op.name in ("reduce_max", "reduce_min"):  # As in JAX, equal extremes share the derivative evenly.
        extreme = graph.apply("stop_gradient", reduce(lambda a, b: graph.apply(at.op.name, a, b), terms))
        hits = [graph.apply("eq", x, extreme) for x in terms]
        count = graph.sum(graph.apply("real", hit) for hit in hits)
        return graph.apply("shadow", extreme, graph.sum(map(graph.select, hits, terms, [0] * len(hits))) / count)
    name = {"reduce_and": "and", "reduce_or": "or", "reduce_prod": "mul"}[at.op.name]
    return reduce(lambda a, b: graph.apply(name, a, b), terms)


def _running(at: Element) -> Scalar:
    axis = at.op.params["axis"]
    if not isinstance(place := at.index[axis], int):
        raise NoFormula(f"{at.op.name} along a long axis")
    places = range(place, at.shape()[axis]) if at.op.params["reverse"] else range(place + 1)
    terms = (at.operand(0, at.moved(axis, k)) for k in places)
    return reduce(Scalar.__add__ if at.op.name == "cumsum" else Scalar.__mul__, terms)


def _product(at: Element) -> Scalar:
    """An element of a matrix product is a sum of products."""
    summed, batch = at.op.params["dimension_numbers"]
    shared, rest = at.index[: len(batch[0])], at.index[len(batch[0]) :]
    count = len(at.shape()) - len(summed[0]) - len(shared)
    if at.scope.program.slots[at.op.outputs[0]].dtype != np.float64:
        raise NoFormula("a product of whole numbers")

    def term(along: Index) -> Scalar:
        a, b = (
            at.operand(k, _merged(len(at.shape(k)), [*batch[k], *summed[k]], [*shared, *along], free))
            for k, free in enumerate((rest[:count], rest[count:]))
        )
        return a * b

    return at.scope.sum_over([at.shape()[axis] for axis in summed[0]], term, at.index)


RULES: dict[str, Callable[[Element], Scalar]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": lambda at: at.scope.graph.zero + at.index[at.op.params["dimension"]],
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
RULES |= dict.fromkeys(["cumprod", "cumsum"], _running)
RULES |= dict.fromkeys(["scatter", "scatter-add", "scatter-mul", "scatter-sub"], _scatter)
RULES |= dict.fromkeys([f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum")], _reduction)
