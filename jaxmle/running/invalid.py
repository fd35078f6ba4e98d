"""Find why a log-likelihood cannot be evaluated at its start."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, to_host
from jaxmle.numerics.linalg import uneven
from jaxmle.objective.model import Arguments
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.running.problem import Problem
from jaxmle.running.whole import apply_to
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.indexing import in_range
from jaxmle.tracing.lookups import IndexCheck, indices
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op
from jaxmle.tracing.substitutes import apply

_KEEPING_ORDER = frozenset({"broadcast_in_dim", "concatenate", "iota", "reshape", "squeeze"})
_LABELS = (
    "A label of -1, which pandas.factorize gives to a missing value, is refused: drop such rows, or mask their terms "
    "with jax.numpy.where."
)


def explain_invalid(problem: Problem, place: Callable[[int], str] = "row {}".format) -> str | None:
    """The message for a fit that is invalid at its start, or None if these data are fine.

    Missing values are looked for first, then bad indices, and then a value or derivative that is not finite. `place`
    says where the row with a given number is.
    """
    z, terms, arguments = problem.starts[0], problem.traced.terms, problem.arguments()

    def is_finite(inputs: Sequence[Array]) -> bool:
        return all(np.isfinite(x).all() for x in apply_to(terms, inputs, arguments.weights, SumPart.slope, z))

    names = {problem.traced.position(k): repr(problem.data.names[k]) for k in problem.traced.data_used}
    captured = range(len(arguments.inputs) - len(problem.traced.captured), len(arguments.inputs))
    names |= {k: "An array that loglik captures" for k in captured if np.ndim(arguments.inputs[k])}
    return (
        _bad_value(arguments.inputs, names, is_finite, place)
        or _bad_index(terms, z, arguments, names, place)
        or _bad_start(problem, z, arguments, place)
        or explain_penalty(problem)
    )


def _bad_value(
    inputs: Sequence[Array],
    names: dict[int, str],
    is_finite: Callable[[Sequence[Array]], bool],
    place: Callable[[int], str],
) -> str | None:
    """Describe the first missing or infinite value that reaches the objective, if any does.

    All such values are patched with finite ones, and bisection finds how many must be put back before it fails.
    """
    arrays = {k: np.asarray(inputs[k]) for k in names if jax.dtypes.issubdtype(inputs[k].dtype, np.floating)}
    holes = [(k, np.flatnonzero(test(array))) for test in (np.isnan, np.isinf) for k, array in arrays.items()]
    holes = [(k, positions) for k, positions in holes if len(positions)]
    ends = np.cumsum([len(positions) for _, positions in holes])
    if not holes or is_finite(inputs):
        return None

    def fails_with(count: int) -> bool:
        patched = {k: arrays[k].copy() for k, _ in holes}
        for (k, positions), end in zip(holes, ends, strict=True):
            finite = arrays[k][np.isfinite(arrays[k])]
            patched[k].flat[positions[max(0, count - end + len(positions)) :]] = finite[0] if len(finite) else 1
        return not is_finite([patched.get(k, value) for k, value in enumerate(inputs)])

    count = bisect_left(range(ends[-1]), True, key=fails_with)
    if count == 0 and not np.isnan(arrays[holes[0][0]]).any():
        return None
    hole = bisect_left(ends, count)  # If the start fails even without them, report the first missing value.
    k, positions = holes[hole]
    index = np.unravel_index(positions[max(count, 1) - 1 - ends[hole]], arrays[k].shape)
    where = (f" in {place(int(index[0]))}" if index else "") + (f", column {index[1]}" if len(index) == 2 else "")
    if np.isnan(arrays[k][index]):
        return (
            f"{names[k]} has a missing value (NaN){where}, which reaches the log-likelihood or its derivatives. Drop "
            "such rows; or, to mask one, replace it before any arithmetic as well as in the result."
        )
    return f"{names[k]} is infinite{where}, which makes the log-likelihood or its derivatives not finite."


def _bad_index(
    terms: Terms, z: Array, arguments: Arguments, names: dict[int, str], place: Callable[[int], str]
) -> str | None:
    """Describe the first index that is out of range and reaches the objective, if any does."""
    program, offset, inputs = terms.program, len(terms.spans), arguments.inputs
    if compiled(_in_range, terms, None)(inputs, 0):
        return None
    for number, check in enumerate(indices(program, offset)):
        index = to_host(compiled(Terms.output, terms.up_to(check.value))(z, inputs))
        bad = np.flatnonzero(check.is_bad(index))
        if (culprit := bisect_left(bad, True, key=partial(_reaches, terms, number, inputs))) < len(bad):
            first = np.unravel_index(bad[culprit], index.shape)
            ops, needed = program.needs([check.value])
            sources = " and ".join(names[k - offset] for k in sorted(needed) if k - offset in names)
            has_rows = first and all(op.facts.kind is OpKind.ELEMENTWISE or op.name in _KEEPING_ORDER for op in ops)
            origin = sources and f" from {sources.replace('An array', 'an array')}" + (
                f", {place(int(first[0]))}," if has_rows else ""
            )
            return _index_message(check, index, first, origin, any(op.name == "select_n" for op in ops[-4:]))
    return f"An index inside a scan, while_loop or cond is out of range. Indices run from 0. {_LABELS}"


def _reaches(terms: Terms, number: int, inputs: Sequence[Array], entry: int) -> bool:
    """Whether an entry of an index, or an earlier one, is bad and reaches the objective."""
    return not compiled(_in_range, terms, number)(inputs, entry + 1)


def _in_range(terms: Terms, number: int | None, inputs: Sequence[Array], count: Array) -> Flag:
    """Whether the indices are in range: all of them, or the first `count` entries of the one with this `number`."""
    return in_range(terms.program, inputs, None if number is None else (number, count))


def _index_message(
    check: IndexCheck, index: np.ndarray, first: tuple[np.intp, ...], origin: str, is_wrapped: bool
) -> str:
    """Describe the bad entry at `first`. If the index `is_wrapped`, the size was added to a negative one."""
    if np.isnan(value := index[first]):
        return f"An index{origin} is missing (NaN)."
    if check.largest is None:
        return f"Index {value}{origin} is negative. {_LABELS} To count from the end, index with `labels % size`."
    size = np.broadcast_to(check.largest, index.shape)[first] + 1
    return (
        f"Index {value - size * (is_wrapped and value < 0)}{origin} is out of range for an axis of size {size}. "
        f"Indices run from 0 to {size - 1}: turn labels into codes with pandas.factorize (and drop missing ones, "
        "which it codes as -1), or index with .at[...].get(mode='clip') if this is meant."
    )


def _bad_start(problem: Problem, z: Array, arguments: Arguments, place: Callable[[int], str]) -> str | None:
    """Describe a log-likelihood or derivative that is not finite at `z`, if there is one."""
    terms = problem.traced.terms
    advice = "Choose another start in init, constrain it with positive() or bounded()"
    output = to_host(compiled(Terms.output, terms)(z, arguments.inputs))
    if not np.isfinite(output).all():
        first = np.unravel_index(np.argmin(np.isfinite(output)), output.shape)
        has_rows = output.shape[:1] == (problem.traced.rows,)
        where = f", in {place(int(first[0]))}" if has_rows else ""
        return f"The log-likelihood is {output[first]} at the start{where}. {advice}, or check the data's range."
    return _bad_derivative(problem, "log-likelihood", terms, arguments.inputs, arguments.weights, place)


def explain_penalty(problem: Problem) -> str | None:
    """The message for a penalty whose value or derivatives are not finite at the start, or else None."""
    if problem.penalty is None:
        return None
    terms, inputs = problem.penalty.terms, problem.penalty_inputs
    if not np.isfinite(value := apply_to(terms, inputs, None, SumPart.slope, problem.starts[0])[0]):
        return f"The penalty is {-value} at the start. Choose another start in init."
    return _bad_derivative(problem, "penalty", terms, inputs, None)


def _bad_derivative(
    problem: Problem,
    name: str,
    terms: Terms,
    inputs: Sequence[Array],
    weights: Array | None,
    place: Callable[[int], str] = str,
) -> str | None:
    """Name the parameters whose derivatives are not finite at the start, and the first operation at fault."""
    z = problem.starts[0]
    is_bad = ~np.isfinite(apply_to(terms, inputs, weights, SumPart.slope, z)[1])
    if not is_bad.any():
        is_bad = ~np.isfinite(apply_to(terms, inputs, weights, SumPart.curvature, z, np.ones_like(z)))
    if not (bad := problem.layout.labels(is_bad)):
        return None
    source = ""
    for op, (value, change) in zip(_steps(terms), compiled(_with_changes, terms)(z, inputs), strict=True):
        if len(spoiled := np.argwhere(np.atleast_1d(~np.isfinite(change)))):
            has_rows = value.shape[:1] == (problem.traced.rows,)
            where = f" in {place(int(spoiled[0, 0]))}" if has_rows else ""
            entry = np.atleast_1d(value)[tuple(spoiled[0])]
            source = f" The first is that of `{op.name}`{where}, whose value is {entry:g}."
            break
    return (
        f"The {name} is finite at the start, but its derivatives in {', '.join(bad[:8])} are not.{source} If where() "
        "hides a branch that is not finite, guard that branch's input too. Or choose another start in init."
    )


def _steps(terms: Terms) -> list[Op]:
    """The operations that compute numbers from the parameters."""
    program = terms.program
    is_real = lambda value: jax.dtypes.issubdtype(program.slots[value].dtype, np.floating)
    return [
        op
        for op in program.ops
        if op.outputs[0] in terms.moving and is_real(op.outputs[0]) and "custom_vjp_call" not in terms.uses
    ]


def _with_changes(terms: Terms, z: Array, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Each step's value, and the sum of its first two derivatives in one direction."""
    program = terms.program.part(range(terms.program.arity), [op.outputs[0] for op in _steps(terms)])
    along = lambda function, z: jax.jvp(function, (z,), (uneven(np.ones(len(z))),))
    (values, first), (_, second) = along(partial(along, lambda z: program.run([*terms.pieces(z), *inputs], apply)), z)
    return [(value, a + b) for value, a, b in zip(values, first, second, strict=True)]
