"""Find the independent units of a model with latents, and the unit that each term of its log-likelihood belongs to.

Latents that meet in a term form a block, and blocks that share a row form a unit. A row without latents is a unit by
itself. The terms are found by going back from the total through the operations that only add up, as far as arrays
whose elements each belong to one unit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxmle.linalg.ordering import incidence
from jaxmle.linalg.symbolic import TooLargeError
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.objective.units import Summation, Units
from jaxmle.structure.colouring import coloured_pattern
from jaxmle.structure.discovery import element_blocks, read_joint
from jaxmle.tracing.dependence import Dependence
from jaxmle.tracing.links import EntangledError, couplings
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program

_PRODUCTS = ("mul", "div", "dot_general")


class Division(NamedTuple):
    """A model, divided into its units."""

    structure: LatentStructure  # with `units`, each of weight 1
    of_rows: np.ndarray | None  # the unit of each row; None if the latents cannot be followed to the rows
    has_loose_terms: bool  # whether some term of the parameters alone had to be shared out

    @property
    def units(self) -> Units:
        assert self.structure.units is not None
        return self.structure.units

    def weighted(self, weights: np.ndarray) -> LatentStructure:
        """The structure with a weight for each unit, along the last axis."""
        return replace(self.structure, units=self.units.with_weights(weights))


def divide(
    model: TracedModel, arguments: Arguments, settings: int, rows: int | None, mapped: Arguments | None = None
) -> Division:
    """The units of a model on its data, or an `EntangledError` that says why it has none.

    Args:
        settings: How many of `arguments.inputs` come before the data.
        rows: The number of rows. If it is not known, the longest array of the data gives it.
        mapped: For a block of datasets, which of the arguments have a first axis of datasets.
    """
    if model.fixed_effects:
        raise EntangledError("the fixed effects that reml integrates out tie them together")
    if (penalty := model.penalty) and penalty.reads_from(model.outer):
        raise EntangledError("the penalty, which counts once, reads them. Their density belongs in loglik")
    program, constants, (reading, *others) = read_joint(model, arguments, mapped)
    if others:
        raise EntangledError("the datasets differ in which latents their rows use")
    graph = couplings(list(reading.pairs.values()), model.inner)
    count, blocks = csgraph.connected_components(graph, directed=False)
    if count == 1 < model.inner:
        raise EntangledError("they are all tied together, as those of a series, a field or crossed factors are")

    data = [k for k in range(2 + settings, 2 + len(arguments.inputs)) if program.slots[k].shape]
    rows = rows or max((program.slots[k].shape[0] for k in data), default=1)
    strides = _row_strides(program, data, rows)
    of_latents, of_rows = _joined_by_rows(reading, blocks, strides, rows)
    terms = _Terms(reading, of_latents, of_rows, {} if of_rows is None else strides, data)
    # The penalty is added last, and is no unit's.
    summation, of_terms = terms.find(program.outputs[0] if penalty is None else program.ops[-1].inputs[0])

    if (structure := arguments.structure) is None or structure.completion:
        try:
            structure = LatentStructure(
                program, None, constants, coloured_pattern(graph, np.arange(0), 0)[0], np.zeros((0, 0), int)
            )
        except TooLargeError as error:
            raise EntangledError(str(error)) from None
    units = Units(summation, of_latents, of_terms, np.ones(terms.count))
    return Division(replace(structure, units=units), of_rows, terms.has_loose_terms)


def _row_strides(program: Program, data: Iterable[int], rows: int) -> dict[int, int]:
    """The values that keep the rows of the data in order. Flattened, element i is of row `i // stride % rows`."""

    def along_axis(value: int) -> dict[int, int]:
        shape = program.slots[value].shape
        return {value: math.prod(shape[shape.index(rows) + 1 :])} if rows > 1 and rows in shape else {}

    strides = {k: stride for value in data for k, stride in along_axis(value).items()}
    for op in program.ops:
        if not (ordered := [k for k in op.inputs if k in strides]) or _reorders(op, program, strides, rows):
            continue
        for value in op.outputs:
            shape = program.slots[value].shape
            alike = [k for k in ordered if op.name == "reshape" or program.slots[k].shape == shape]
            strides |= {value: strides[alike[0]]} if alike and op.name != "transpose" else along_axis(value)
    return strides


def _reorders(op: Op, program: Program, strides: dict[int, int], rows: int) -> bool:
    """Whether an operation may put the rows in another order."""
    shape = program.slots[op.inputs[0]].shape
    if op.name == "gather":
        axes = op.params["dimension_numbers"].start_index_map
        return op.inputs[0] in strides and [shape[axis] for axis in axes] == [rows]
    if op.name in ("rev", "sort"):
        return any(shape[axis] == rows for axis in np.ravel(op.params[op.facts.axes or ""]))
    return op.facts.kind is OpKind.SCATTER and op.inputs[0] not in strides


def _rows_of(program: Program, value: int, stride: int, rows: int) -> np.ndarray:
    """The row of each element of a flattened value."""
    return np.arange(program.slots[value].size) // stride % rows


def _joined_by_rows(
    reading: Dependence, blocks: np.ndarray, strides: dict[int, int], rows: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The unit of each latent and of each row, given each latent's block."""
    count, seen = blocks.max() + 1, set()
    graph = sparse.csr_array((count + rows, count + rows), dtype=bool)
    for value, stride in strides.items():
        if (links := reading.links.get(value)) is None or (id(links), stride) in seen:
            continue
        seen.add((id(links), stride))
        if (of_linked := element_blocks(links, blocks)) is not None:
            is_linked = np.diff(links.indptr) > 0
            of_elements = _rows_of(reading.program, value, stride, rows)[is_linked]
            graph = graph + incidence(of_linked[is_linked], count + of_elements, graph.shape)
    joined, units = csgraph.connected_components(graph, directed=False)
    # Where every row meets every block, the first axis runs over something else, such as the items of a test.
    if not graph.nnz or joined == 1 < count:
        return blocks, None
    return units[blocks], units[count:]


class _Terms:
    """The search for the terms of a joint log-likelihood, whose first inputs are the parameters and the latents."""

    def __init__(
        self,
        reading: Dependence,
        of_latents: np.ndarray,
        of_rows: np.ndarray | None,
        strides: dict[int, int],
        data: Iterable[int],
    ) -> None:
        self._program = program = reading.program
        self._links, self._of_latents, self._of_rows, self._strides = reading.links, of_latents, of_rows, strides
        self._on_parameters, self._on_data = program.downstream([0]), program.downstream(data)
        self.count = 1 + max(of_latents.max(), 0 if of_rows is None else of_rows.max())
        self.has_loose_terms = False

    def find(self, total: int) -> tuple[Summation, list[np.ndarray]]:
        """How `total` is added up, and the units of each of its terms."""
        program = self._program
        steps: dict[int, tuple[int, ...]] = {}  # for each operation that only adds up, the positions of what it adds
        placed: dict[int, np.ndarray] = {}  # for each term that belongs to units, the unit of each element
        loose: list[int] = []  # the terms that belong to no unit
        numbers = {k: number for number, op in enumerate(program.ops) for k in op.outputs}
        # For each value that goes into the total, the coefficients that it meets on its way there.
        coefficients: dict[int, set[int]] = defaultdict(set, {total: set()})
        for value in [*(k for op in reversed(program.ops) for k in op.outputs), *range(len(program.slots))]:
            if value not in coefficients or value in placed or value in loose or numbers.get(value) in steps:
                continue
            op, units = self._program.makers.get(value), self._units(value)
            added = self._added(op) if op else ()
            # A single number may be a running total that has taken in more than its one unit.
            if op and added and (units is None or units.size == 1):
                steps[numbers[value]] = added
                met = coefficients[value] | {k for n, k in enumerate(op.inputs) if n not in added}
                for position in added:
                    coefficients[op.inputs[position]] |= met
            elif units is not None:
                placed[value] = units.reshape(program.slots[value].shape)
            elif value in self._links:
                raise EntangledError(
                    f"their terms are added up inside `{op and op.name}`, rather than returned from it"
                )
            else:
                loose.append(value)
        sources = {k: program.needs([k, *coefficients[k]])[1] for k in placed} if loose else {}
        shares = [self._shares(k, coefficients[k], placed, sources) for k in loose]
        is_spread = (False,) * len(placed) + (True,) * len(loose)
        summation = Summation(program, total, (*placed, *loose), is_spread, tuple(sorted(steps.items())))
        return summation, [units.astype(np.int32) for units in (*placed.values(), *shares)]

    def _units(self, value: int) -> np.ndarray | None:
        """The unit of each element, if each has one."""
        of_rows = None
        if self._of_rows is not None and value in self._strides:
            of_rows = self._of_rows[_rows_of(self._program, value, self._strides[value], len(self._of_rows))]
        if (links := self._links.get(value)) is None:
            return self._aligned(value) if of_rows is None else of_rows
        if (units := element_blocks(links, self._of_latents)) is None:
            return None
        is_linked = np.diff(links.indptr) > 0
        if is_linked.all():
            return units
        return None if of_rows is None else np.where(is_linked, units, of_rows)

    def _aligned(self, value: int) -> np.ndarray | None:
        """For data without latents, such as a scale for each group: the units that they meet element by element."""
        slots, shape = self._program.slots, self._program.slots[value].shape
        if value not in self._on_data or math.prod(shape) == 1:
            return None
        ops = [op for op in self._program.ops if op.facts.kind in (OpKind.ELEMENTWISE, OpKind.CALL)]
        ops = [op for op in ops if slots[op.outputs[0]].shape == shape]
        alike = {value}
        for op in reversed(ops):
            if op.outputs[0] in alike:
                alike.update(k for k in op.inputs if k in self._on_data and slots[k].shape == shape)
        for op in ops:
            if not alike.isdisjoint(op.inputs):
                if op.outputs[0] in self._links:
                    return self._units(op.outputs[0])
                alike.add(op.outputs[0])
        return None

    def _added(self, op: Op) -> tuple[int, ...]:
        """The positions of the inputs that an operation adds up, or of the factor of a product that holds the terms."""
        body = op.bodies[0].ops if op.name == "custom_jvp_call" else ()
        if [(inner.name, inner.inputs) for inner in body] == [("div", (0, 1))]:
            op = op._replace(primitive=body[0].primitive)  # Division runs under a rule from `substitutes.py`.
        if op.name != "reduce_sum" and self._program.slots[op.outputs[0]].dtype.kind != "f":
            return ()
        with_latents = [n for n, k in enumerate(op.inputs) if k in self._links]
        if op.name in _PRODUCTS:
            with_rows, with_data, moving = (
                [n for n, k in enumerate(op.inputs) if k in marked]
                for marked in (self._strides, self._on_data, self._on_parameters)
            )
            factors = with_latents or with_rows[:1] or with_data or moving
            # In `r @ r`, the two factors of each product are of one unit.
            factors = factors[:1] if with_latents and op.name == "dot_general" else factors
            return tuple(factors) if len(factors) == 1 and op.facts.is_linear(factors) else ()
        if op.facts.kind is OpKind.SCATTER:
            added: Iterable[int] = (0, 2)
        else:
            operands = 1 if op.name == "after_effects" else op.facts.operands or len(op.inputs)
            added = range(op.name == "select_n", operands)
        return tuple(added) if op.facts.is_linear([*added, *with_latents]) else ()

    def _shares(
        self, value: int, coefficients: set[int], placed: dict[int, np.ndarray], sources: dict[int, set[int]]
    ) -> np.ndarray:
        """The units among which to share out a term that is of none.

        A term of the parameters alone, as in `-n * log(sigma) - (r**2).sum() / (2 * sigma**2)`, is taken to normalize
        the `placed` terms that rest on the same parameters. `sources` has the values that each of those rests on.
        """
        if self._on_parameters.isdisjoint([value, *coefficients]):
            return np.arange(self.count)
        if value in self._on_data:
            raise EntangledError(
                "a term without latents combines the data of several blocks, or cannot be matched to the rows. "
                "Add it to each row's value before summing"
            )
        self.has_loose_terms = True
        nearest, waiting, seen = set(), [value, *coefficients], set()
        while waiting:
            if (k := waiting.pop()) in self._on_parameters and k not in seen:
                seen.add(k)
                if any(k in upstream for upstream in sources.values()):
                    nearest.add(k)
                elif k in self._program.makers:
                    waiting += self._program.makers[k].inputs
        options = [units.ravel() for k, units in placed.items() if not nearest.isdisjoint(sources[k])]
        if options and all(np.ptp(units) == 0 for units in options):  # A loop over the groups makes a term for each.
            options = [np.concatenate(options)]
        options = options or [np.arange(self.count)]
        first, *others = (np.bincount(units, minlength=self.count) / len(units) for units in options)
        if not all(np.allclose(first, other, rtol=1e-9, atol=0) for other in others):
            raise EntangledError(
                "a term of the parameters alone could belong to the rows or to the latents. Write each density whole "
                "before summing it, as norm.logpdf does, and pass a prior on the parameters as penalty="
            )
        return options[0]
