"""All the formulas of a log-likelihood with loops. They hold no data, and are kept for the next fit."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.objective.terms import Terms
from jaxmle.recurrence.calculus import Calculus
from jaxmle.recurrence.graph import COORDINATES, Graph, NoFormula, Scalar, ancestors
from jaxmle.recurrence.reading import KnownEntries, LoopReading, read
from jaxmle.recurrence.sums import StepSum
from jaxmle.recurrence.totals import Total
from jaxmle.tracing.host.translation import UnknownOperation, translate_program
from jaxmle.tracing.kernel import Account
from jaxmle.tracing.lookups import has_indices
from jaxmle.tracing.xla import MOST_PROGRAMS

# The formulas know where a small input is 0, 1 or infinite, as bounds and transition matrices mostly are. These are
# the most numbers in one that the function captured, and in any other.
LARGEST_CAPTURED, LARGEST_GIVEN = 2**10, 16
VAST = 1e70  # A number past this stands for infinity.

_building = threading.Lock()


class LoopProgram:
    """The formulas of some terms: a `StepSum` for each total, and the invariants between them with their partials."""

    def __init__(self, terms: Terms, reading: LoopReading) -> None:
        self.terms, self.result, self.account = terms, reading.result, Account()
        self.doubts = reading.doubts
        calculus, self.sums = Calculus(self.result.graph), dict[Scalar, StepSum]()
        self.partials: dict[Scalar, tuple[dict[int, Scalar], dict[tuple[int, int], Scalar]]] = {}
        moving, needed = [self.result], [self.result, reading.doubts]
        while new := [x for x in ancestors(needed) if x.name == "total" and x not in self.sums]:
            for node in new:
                assert isinstance(node.detail, Total)
                self.sums[node] = steps = StepSum(node.detail, calculus)
                moving, needed = moving + steps.variables, [*needed, *steps.inputs, node.detail.stop]
        for node in ancestors(moving):
            if node.depends == COORDINATES and node.operands:
                self.partials[node] = first, second = calculus.first(node), calculus.second(node)
                needed += [*first.values(), *second.values()]
        reached = ancestors(needed)
        self.invariants = [x for x in reached if x.is_invariant and x.name != "table"]
        self.tables = {x: reading.tables[x] for x in reached if x.name == "table"}
        program = terms.program
        self.derived = [k for k in self.tables.values() if isinstance(k, int) and k >= program.arity]
        beforehand = program.part(range(len(terms.spans), program.arity), self.derived)
        self.prepare, self.derives_by_index = translate_program(beforehand), has_indices(beforehand, 0)


def loop_program(terms: Terms, inputs: Sequence[Array], mapped: Sequence[bool]) -> LoopProgram | None:
    """The formulas of some terms, or None if they cannot be read.

    `inputs` follow the coordinates, and `mapped` marks those that differ between datasets.
    """
    with _building:
        return _program(terms, _pattern(terms, inputs, mapped), ())


def program_for_any_length(
    traces: Iterable[tuple[Terms, int]], inputs: Sequence[Array], mapped: Sequence[bool]
) -> LoopProgram | None:
    """As `loop_program`, if the `traces` at their numbers of rows all read as one formula of the length."""
    (terms, _), *_ = traces = tuple(traces)
    with _building:
        return _program(terms, _pattern(terms, inputs, mapped), traces)


def _pattern(terms: Terms, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[tuple[int, bytes], ...]:
    """The `KnownEntries`, in a form that can key a cache."""
    entries = []
    for k, (x, is_mapped) in enumerate(zip(inputs, mapped, strict=True), len(terms.spans)):
        if not is_mapped and np.size(x) <= (LARGEST_CAPTURED if terms.program.slots[k].is_constant else LARGEST_GIVEN):
            x = np.asarray(x, float)
            entries.append((k, np.where((x == 0) | (x == 1) | (abs(x) > VAST), x, np.nan).tobytes()))
    return tuple(entries)


@lru_cache(MOST_PROGRAMS)
def _program(
    terms: Terms, entries: tuple[tuple[int, bytes], ...], traces: tuple[tuple[Terms, int], ...]
) -> LoopProgram | None:
    """Read the terms, and any other `traces` of them, which must give the same formula. None if that fails."""
    pattern: KnownEntries = {k: np.frombuffer(raw).reshape(terms.program.slots[k].shape) for k, raw in entries}
    graph = Graph()
    if (reading := read(terms, pattern, graph, traces[0][1] if traces else None)) is None:
        return None
    for other, rows in traces[1:]:
        if (twin := read(other, pattern, graph, rows)) is None or twin.result is not reading.result:
            return None
    graph.rows = None
    with suppress(NoFormula, UnknownOperation):
        program = LoopProgram(terms, reading)
        return None if traces and program.derived else program
    return None
