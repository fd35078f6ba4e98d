"""Turn a user's functions into terms, at whatever number of rows a schedule needs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.promotion import callers_promotion
from jaxmle.objective.conditions import TracedConditions, trace_conditions
from jaxmle.objective.model import TracedModel
from jaxmle.objective.terms import Terms
from jaxmle.problem.constraints import Setting, Simplex
from jaxmle.problem.data import working_type
from jaxmle.problem.parameters import Layout, blaming_text, setting_arrays
from jaxmle.problem.restraints import Restraints
from jaxmle.solver.feasible import Conditions
from jaxmle.tracing.broadcasts import accidental_square
from jaxmle.tracing.lengths import may_read_lengths
from jaxmle.tracing.program import digest
from jaxmle.tracing.repeats import weighted_sums
from jaxmle.tracing.rows import InteractionError, mark_rows
from jaxmle.tracing.single_row import is_same_on_one_row
from jaxmle.tracing.snapshot import take_snapshot, trace_explaining

# Up to this many lengths are traced without asking whether the function reads any.
FEW_LENGTHS = 3


class Repeat(Enum):
    """What a frequency weight repeats, and so where it is applied."""

    ROW = auto()  # It multiplies the row's value.
    ROW_IN_GROUP = auto()  # The terms take the weights as their last input, in place of a captured array.
    UNIT = auto()  # It multiplies the marginal log-likelihood of a row that has latents of its own.


class Traced(NamedTuple):
    """A traced function's terms, and where their inputs come from."""

    terms: Terms
    settings_used: tuple[int, ...]  # positions among the start, lower bound and upper bound of every parameter
    data_used: tuple[int, ...]  # positions among the data's arrays
    captured: list[Array]  # the arrays that the function reads from outside its arguments
    types: Sequence[jax.ShapeDtypeStruct]  # of all the data's arrays
    rows: int | None  # None where the data have no one number of rows
    is_total: bool  # whether the function returned a scalar
    has_rows: tuple[bool, ...] = ()  # for each of the data's arrays
    repeats: Repeat = Repeat.ROW
    conditions: TracedConditions | None = None  # those that go with a penalty

    def inputs(self, settings: Sequence[Setting], data: Sequence[Any] | dict[int, Any]) -> list[Any]:
        """The inputs of the terms that follow the coordinates: the settings and data used, and what was captured."""
        arrays = setting_arrays(settings)
        return [*(arrays[k] for k in self.settings_used), *(data[k] for k in self.data_used), *self.captured]

    @property
    def row_arrays(self) -> list[int]:
        """The positions of the data's arrays that are used and have rows."""
        return [k for k in self.data_used if self.has_rows[k]]

    @property
    def replaceable(self) -> list[int]:
        """The arrays in which a row of no weight may be overwritten. A row that is a unit must keep its indices."""
        is_unit = self.repeats is Repeat.UNIT
        return [k for k in self.row_arrays if not is_unit or self.types[k].dtype.kind == "f"]

    @property
    def nobs(self) -> float:
        """The length of a vector of terms, or else the number of rows."""
        shape = self.terms.program.slots[self.terms.program.outputs[0]].shape
        return float(shape[0] if len(shape) == 1 and not self.is_total else self.rows or np.nan)

    @property
    def row_width(self) -> int:
        """How many numbers a row takes in the widest array, counted as four at least."""
        sizes = (slot.size for slot in self.terms.program.slots if self.rows in slot.shape)
        return max(4, max(sizes, default=0) // (self.rows or 1))

    @property
    def output_axis(self) -> int | None:
        """The axis of the terms that runs over rows, once that is proved."""
        return self.terms.program.slots[self.terms.program.outputs[0]].row_axis

    def position(self, array: int) -> int:
        """Where an array of the data stands among the inputs."""
        return len(self.settings_used) + self.data_used.index(array)


@immutable()
class Likelihood:
    """A user's log-likelihood, with the structure of its parameters and of its data."""

    loglik: Callable[[Any, Any], Array]
    layout: Layout
    build_data: Callable[[Sequence[Array]], Any]

    def trace(self, arrays: Sequence[Any]) -> Traced:
        """Trace at the shapes of `arrays`, and find the number of rows. Refuse empty data and accidental squares."""
        types = [jax.ShapeDtypeStruct(array.shape, working_type(array.dtype)) for array in arrays]
        if any(kind.shape for kind in types) and not any(kind.size for kind in types if kind.shape):
            raise ValueError("The data are empty: they have no rows.")
        traced = self._trace_at(types)
        program = traced.terms.program
        shape = () if traced.is_total else program.slots[program.outputs[0]].shape
        lengths = {types[k].shape[0] for k in traced.data_used if types[k].shape}
        count = next(iter(lengths if len(lengths) == 1 else lengths & set(shape[:1])), None)
        if count == 0:
            raise ValueError("The data are empty: they have no rows.")
        is_square = count is not None and count > 1 and shape.count(count) > 1
        square = shape if is_square else accidental_square(program, range(len(traced.terms.spans), program.arity))
        if square and square not in [kind.shape for kind in types]:
            raise ValueError(
                f"loglik sums an array of shape {square}, which pairs every row with every other. A column of shape "
                f"({square[0]}, 1) was probably broadcast against a vector: flatten it with .ravel()."
            )
        return traced._replace(rows=count, has_rows=tuple(kind.shape[:1] == (count,) for kind in types))

    def resize(self, traced: Traced, rows: int, any_length: bool = False) -> Traced:
        """The same terms for another number of rows, with row axes marked, or else `InteractionError`.

        A number such as `1 / len(x)` keeps its value in `traced`. With `any_length` there must be none.
        """
        if traced.rows is None:
            raise InteractionError("the data that it reads have no one number of rows")
        if traced.rows == 1:  # JAX drops some operations on a single row, so its trace pairs up with no other.
            several = self.resize(self._at(traced, 3), max(rows, 2), any_length=True)
            return several if rows > 1 else _with_output_axis(traced, several.output_axis)
        if rows == 1:
            return self._for_single_row(traced)
        if rows in (known := _known_resizings(traced)) and not any_length:
            return traced._replace(terms=known[rows], types=_with_rows(traced, rows), rows=rows)
        other = self._at(traced, rows + (rows == traced.rows))
        _remember(traced, other, any_length)
        return (traced if rows == traced.rows else other)._replace(terms=known[rows], captured=traced.captured)

    def with_latents_weighted(self, traced: Traced, penalty: Traced | None) -> Traced:
        """The terms of a model with latents, ready for frequency weights.

        A repeated row stays in its group if the function would take the repeated rows, and has the latents' density
        apart from them. Otherwise each row must have latents of its own, which only the data can show.
        """
        first_latent = self.layout.outer + self.layout.count(integrated=True)
        with suppress(InteractionError):
            weighted, with_prior = self.with_weighted_sums(traced)
            with_prior |= penalty.terms.reads_from(first_latent) if penalty else set()
            if traced.terms.reads_from(first_latent) <= with_prior:
                return weighted
        return traced._replace(repeats=Repeat.UNIT)

    def with_weighted_sums(self, traced: Traced) -> tuple[Traced, frozenset[int]]:
        """The terms with a weight for each row wherever the rows are summed, or else `InteractionError`.

        The second result holds the inputs that also reach the total apart from the rows.
        """
        rows = traced.rows or 0
        if rows < 2 or not _has_same_inputs(traced, other := self._at(traced, rows + 1), by_value=True):
            raise InteractionError("it uses the number or the positions of the rows")
        program, beside_rows = weighted_sums(traced.terms.program, other.terms.program, rows, rows + 1)
        terms, captured = replace(traced.terms, program=program), [*traced.captured, np.ones(rows)]
        return traced._replace(terms=terms, captured=captured, is_total=True, repeats=Repeat.ROW_IN_GROUP), beside_rows

    def require_same_at(self, traced: Traced, lengths: Iterable[int]) -> None:
        """Raise `InteractionError` unless `traced`, of several rows that do not interact, holds at these lengths too.

        A trace may take longer than a fit, so a function that reads no length is traced at the two extremes alone.
        """
        others = sorted({length for length in lengths if length > 1})
        if len(others) > FEW_LENGTHS and not may_read_lengths(lambda: self._at(traced, traced.rows or 2)):
            others = [others[0], others[-1]]
        for length in others:
            if length != traced.rows:
                _proved(self._at(traced, length), traced, any_length=True)

    def _for_single_row(self, traced: Traced) -> Traced:
        """The function's trace at one row if that is no special case, and otherwise its trace at a row and a copy."""
        rows = traced.rows or 2
        other = self._at(traced, other_rows := 2 + (rows == 2))
        _remember(traced, other, any_length=True)
        axis = self.resize(traced, rows).output_axis
        with suppress(InteractionError):
            single = self._at(traced, 1)
            programs = single.terms.program, traced.terms.program, other.terms.program
            is_same = _has_same_inputs(single, traced, True) and is_same_on_one_row(*programs, rows, other_rows)
            if is_same or not may_read_lengths(lambda: self._at(traced, 1)):
                return _with_output_axis(single, axis)

        def on_two_copies(params: Any, arrays: Sequence[Array]) -> Array:
            copies = [jnp.concatenate([x, x]) if flag else x for x, flag in zip(arrays, traced.has_rows, strict=True)]
            return (jnp.sum(self.loglik(params, self.build_data(copies))) / 2)[None]

        return _with_output_axis(Likelihood(on_two_copies, self.layout, tuple)._at(traced, 1), 0)

    def _at(self, traced: Traced, rows: int) -> Traced:
        """Trace the function again, with so many rows in each array that has rows."""
        try:
            return self._trace_at(_with_rows(traced, rows))._replace(rows=rows, has_rows=traced.has_rows)
        except Exception as error:  # The function worked on the real data, so any failure is about the new length.
            raise InteractionError(
                "it works for one number of rows only, as when it captures an array that belongs in the data"
            ) from error

    def _trace_at(self, types: Sequence[jax.ShapeDtypeStruct]) -> Traced:
        def rows(params: Any, _: Array, data: Sequence[Array]) -> Array:
            with callers_promotion():
                value = self.loglik(params, self.build_data(data))
            return _as_result(value, "loglik")

        traced = _trace(rows, self.layout, types, "loglik")
        program = traced.terms.program
        is_total, last = not program.slots[program.outputs[0]].shape, program.ops[-1] if program.ops else None
        if is_total and last and last.name == "reduce_sum" and last.outputs == program.outputs:
            program = program.part(range(program.arity), last.inputs)  # The sum is ours to take, by chunks if we can.
        return traced._replace(terms=replace(traced.terms, program=program), is_total=is_total)


def trace_penalty(penalty: Callable[[Any], Array] | None, layout: Layout) -> Traced | None:
    """The terms that count once: the user's penalty and the simplexes' gauges, negated."""
    if penalty is None and not any(isinstance(entry.constraint, Simplex) for entry in layout.entries):
        return None

    def negated(params: Any, gauge: Array, _: Sequence[Array]) -> Array:
        with callers_promotion():
            value = 0.0 if penalty is None else penalty(params)
        if (value := _as_result(value, "penalty")).size != 1:
            raise ValueError(f"penalty must return a scalar, but returned shape {value.shape}. Sum it.")
        return -value.sum() - gauge

    conditions = trace_conditions(penalty, layout) if isinstance(penalty, Restraints) else None
    return _trace(negated, layout, [], "penalty")._replace(conditions=conditions)


def conditions_at(penalty: Traced | None, layout: Layout, settings: Sequence[Setting]) -> Conditions | None:
    """Any conditions that were traced with the `penalty`, as the solver takes them."""
    return penalty.conditions.at_settings(layout, settings) if penalty and penalty.conditions else None


def build_model(layout: Layout, terms: Terms, penalty: Traced | None) -> TracedModel:
    """The model of these terms and this penalty, with the layout's numbers of outer and inner coordinates."""
    counts = layout.outer, layout.count(integrated=True), layout.count(integrated=True, latent=True)
    return TracedModel(terms, penalty and penalty.terms, *counts)


def trial_call(loglik: Callable[[Any, Any], Array], init: Callable[[Any], Any]) -> Callable[[Callable[[], Any]], Any]:
    """For `read_data`: a function that traces `loglik` once. `init` gives the parameters for the stand-in data."""

    def call(build: Callable[[], Any]) -> None:
        data = build()
        loglik(init(data), data)

    return lambda build: trace_explaining(lambda: call(build), [], "loglik")


def stand_in_params(layout: Layout) -> Any:
    """Zeros in the shape of the parameters."""
    return layout.structure.unflatten([jnp.zeros(entry.shape) for entry in layout.entries])


def _with_rows(traced: Traced, rows: int) -> list[jax.ShapeDtypeStruct]:
    """The types of the data's arrays at another number of rows."""
    return [
        t.update(shape=(rows, *t.shape[1:])) if flag else t
        for t, flag in zip(traced.types, traced.has_rows, strict=True)
    ]


def _known_resizings(traced: Traced) -> dict[int | None, Terms]:
    """The cached terms of this program by number of rows. Those need no second trace, whatever function gave them."""
    return _resizings(traced.terms, traced.rows, tuple(traced.row_arrays), traced.data_used)


@lru_cache(128)
def _resizings(*program: Hashable) -> dict[int | None, Terms]:
    return {}


def _remember(traced: Traced, other: Traced, any_length: bool) -> None:
    """Prove that two traces differ in their number of rows alone, and let each be found from the other."""
    both = {traced.rows: _proved(traced, other, any_length), other.rows: _proved(other, traced, False)}
    for trace in (traced, other._replace(terms=both[other.rows])):
        _known_resizings(trace).update(both)


def _proved(traced: Traced, other: Traced, any_length: bool) -> Terms:
    """The terms of `traced` with row axes marked, given the same function at another number of rows."""
    if (other.settings_used, other.data_used) != (traced.settings_used, traced.data_used):
        raise InteractionError("what it reads depends on the number of rows")
    terms = _marked(traced.terms, other.terms, traced.rows, other.rows)
    if not _has_same_inputs(traced, other, any_length):
        raise InteractionError("it uses the number or the positions of the rows")
    return terms


def _has_same_inputs(traced: Traced, other: Traced, by_value: bool) -> bool:
    """Whether two traces read the same arrays, and captured values of the same shapes, or even the same values."""

    def outline(trace: Traced) -> tuple[Any, ...]:
        return trace.settings_used, trace.data_used, [value.shape for value in trace.captured]

    pairs = zip(traced.captured, other.captured, strict=True) if by_value else ()
    return outline(traced) == outline(other) and all(
        a is b or is_traced(a, b) or digest(a) == digest(b) for a, b in pairs
    )


def _with_output_axis(traced: Traced, axis: int | None) -> Traced:
    """The same trace, with `axis` of its output marked as that of the rows."""
    program = traced.terms.program
    axes = [axis if k in program.outputs else None for k in range(len(program.slots))]
    return traced._replace(terms=replace(traced.terms, program=program.with_row_axes(axes)))


@lru_cache(64)
def _marked(terms: Terms, other: Terms, rows: int, other_rows: int) -> Terms:
    """`terms` with row axes marked, by comparison with the `other` trace. Raise `InteractionError` if rows mix."""
    program = mark_rows(terms.program, other.program, rows, other_rows)
    if program.slots[program.outputs[0]].row_axis is None:
        raise InteractionError("it does not return one value per row")
    return replace(terms, program=program)


def _as_result(value: Any, name: str) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int) or np.iscomplexobj(value):
        raise TypeError(f"{name} must return a real number or array, but returned {type(value).__name__}.")
    return jnp.asarray(value, float)


def _trace(function: Callable[..., Array], layout: Layout, types: Sequence[jax.ShapeDtypeStruct], name: str) -> Traced:
    """Trace `function(params, gauge, data)` from the coordinates, so that the constraints are part of the program."""
    dtype, entries = jnp.result_type(float), layout.entries
    free = [k for k, entry in enumerate(entries) if len(entry.free)]
    pieces = [jax.ShapeDtypeStruct(entries[k].piece_shape, dtype) for k in free]
    settings = [jax.ShapeDtypeStruct(entry.shape, dtype) for entry in entries for _ in range(3)]
    first_data = len(pieces) + len(settings)

    def from_coordinates(*arrays: Array) -> Array:
        coordinates, values, gauge = dict(zip(free, arrays, strict=False)), [], 0.0
        for k, (entry, setting) in enumerate(zip(entries, layout.settings_from(arrays[len(pieces) :]), strict=True)):
            if k not in coordinates:
                values.append(setting.start)
                continue
            z = coordinates[k] if len(entry.free) == entry.fixed.size else entry.coordinates(coordinates[k], setting)
            values.append(entry.constrain(z, setting))
            if isinstance(entry.constraint, Simplex):
                gauge += entry.constraint.gauge(z, setting)
        return function(layout.structure.unflatten(values), gauge, arrays[first_data:])

    with blaming_text(layout):
        program, used, captured = take_snapshot(from_coordinates, [*pieces, *settings, *types], len(pieces), name)
    terms = Terms(program, tuple(range(layout.spans[k].start, layout.spans[k].stop) for k in free))
    settings_used = tuple(k - len(pieces) for k in used if len(pieces) <= k < first_data)
    data_used = tuple(k - first_data for k in used if k >= first_data)
    return Traced(terms, settings_used, data_used, captured, types, rows=None, is_total=True)
