"""A log-likelihood with loops on some datasets: its value, gradient and Hessian, from those of its totals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.workspace import reserve
from jaxmle.policy import policy
from jaxmle.recurrence.graph import COORDINATES, Formula, Scalar, function_of
from jaxmle.recurrence.panels import Panel
from jaxmle.recurrence.program import LoopProgram
from jaxmle.recurrence.sums import StepSum, Summed, Wanted
from jaxmle.tracing.host.plan import CALL

# The steps of all the datasets whose states are held at once, unless one has more.
PANEL_ROWS = 2**19
# The fewest steps in a rough Hessian, for each coordinate.
ROUGH_STEPS = 200
# BLAS keeps a product of up to so many multiplications on one thread.
SMALL_PRODUCT = 2**18


class LoopJet(NamedTuple):
    """For each dataset, a value with its gradient (datasets, p) and Hessian (datasets, p, p)."""

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray


class LoopObjective:
    """A `LoopProgram` on a block of datasets. `mapped` marks the `inputs` that have a first axis of datasets.

    `lengths` are the datasets' numbers of rows, if they differ. `work` counts what the evaluations have cost.
    """

    def __init__(
        self, program: LoopProgram, inputs: Sequence[Array], mapped: Sequence[bool], lengths: np.ndarray | None = None
    ) -> None:
        self._program, self._is_guarded, self.work = program, False, 0
        graph, first = program.result.graph, len(program.terms.spans)
        arrays = {
            k: np.asarray(x) if flag else np.asarray(x)[None]
            for k, (x, flag) in enumerate(zip(inputs, mapped, strict=True), first)
        }
        with np.errstate(all="ignore"):
            typed = (np.asarray(np.moveaxis(x, 0, -1), program.terms.program.slots[k].dtype) for k, x in arrays.items())
            derived = program.prepare(*typed) if program.derived else []
        arrays.update((k, np.moveaxis(x, -1, 0)) for k, x in zip(program.derived, derived, strict=True))
        self._static = {x: arrays[k] if isinstance(k, int) else k[None] for x, k in program.tables.items()}
        self._static[graph.length] = np.reshape(0.0 if lengths is None else lengths * 1.0, (-1, 1, 1))
        self._count = max(map(len, self._static.values()))
        self._by_step: dict[Scalar, dict[Scalar, np.ndarray]] = {}
        with np.errstate(all="ignore"):
            for node in program.invariants:
                if not node.depends and node not in self._static:
                    self._static[node] = self._static_value(node)

    def rows(self, members: np.ndarray) -> list[tuple[StepSum, int]]:
        """Each total that moves, with the number of steps in all the series of these datasets."""
        sums = (part for node, part in self._program.sums.items() if node.depends)
        return [(part, int(self._steps(part, members).sum()) * part.total.series) for part in sums]

    @property
    def doubts(self) -> np.ndarray:
        """For each dataset, or for all, whether an index may be out of range."""
        return self._static[self._program.doubts][:, 0, 0] != 0

    def least_work(self, members: np.ndarray, size: int, wanted: Wanted) -> int:
        """The work of one evaluation in `size` coordinates, if the states are quickly found."""
        taken = ((part, _taken(part, np.array(rows), size, wanted)) for part, rows in self.rows(members))
        return sum(part.work(int(rows), size, wanted) + 2 * int(rows) * part.operations for part, rows in taken)

    @np.errstate(all="ignore")
    def derivatives(self, members: np.ndarray, z: np.ndarray, wanted: Wanted = Wanted.HESSIAN) -> LoopJet:
        """The log-likelihood of each of the `members` at its row of `z`, (members, p)."""
        return self._jets(members, z, wanted)[0]

    @np.errstate(all="ignore")
    def scores(self, members: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The gradient of each step's term, (members, p, steps), for a result that is one total over one series."""
        scores = self._jets(members, z, Wanted.SCORES)[1]
        assert scores is not None
        return scores

    def _jets(self, members: np.ndarray, z: np.ndarray, wanted: Wanted) -> tuple[LoopJet, np.ndarray | None]:
        """Go through the invariants in forward mode, and return the result with any scores."""
        program, (count, size) = self._program, z.shape
        values: dict[Scalar, np.ndarray] = {}
        jets: dict[Scalar, tuple[np.ndarray, np.ndarray | None]] = {}
        units, scores = np.eye(size).reshape(size, 1, size, 1), None

        def value_of(node: Scalar) -> np.ndarray:
            """In the shape (members, 1, 1)."""
            if node not in values:
                if not node.depends:
                    values[node] = _of_members(self._static[node], members)
                elif node.name == "coordinate":
                    values[node] = z[:, cast(int, node.detail), None, None]
                else:
                    values[node] = function_of(node.name, node.detail)(*map(value_of, node.operands))
            return values[node]

        def times(partial: Scalar, change: np.ndarray) -> np.ndarray:
            if partial.value is not None:
                return change if partial.value == 1 else change * partial.value
            return function_of("guarded" if self._is_guarded else "chain", None)(value_of(partial), change)

        def stacked(nodes: Sequence[Scalar]) -> LoopJet:
            jet = LoopJet(z, np.zeros((count, len(nodes), size)), np.zeros((count, len(nodes), size, size)))
            for k, node in enumerate(nodes):
                if node in jets:
                    gradient, hessian = jets[node]
                    jet.gradient[:, k], jet.hessian[:, k] = gradient[..., 0], 0 if hessian is None else hessian
            return jet

        for node in program.invariants:
            if node.name == "coordinate":
                jets[node] = units[cast(int, node.detail)], None
            elif node.name == "total" and node.depends:
                inputs = {x: value_of(x) for x in program.sums[node].inputs if x.depends == COORDINATES}
                _, jacobian, curvature = stacked(program.sums[node].variables)
                found = self._expand(node, members, inputs, jacobian, wanted)
                values[node], scores = found.value[:, None, None], found.scores
                hessian = found.hessian + np.einsum("lk,lkij->lij", found.gradient, curvature)
                jets[node] = jacobian.mT @ found.gradient[..., None], hessian
            elif node in program.partials:
                value_of(node)
                (first, second), given = program.partials[node], [jets.get(x) for x in node.operands]
                slopes, bends = [], []
                for k, partial in first.items():
                    if operand := given[k]:
                        slopes.append(times(partial, operand[0]))
                        bends += [] if operand[1] is None else [times(partial, operand[1])]
                for (i, j), partial in second.items():
                    if (a := given[i]) and (b := given[j]):
                        outer = times(partial, a[0] * b[0].mT)
                        bends.append(outer if i == j else outer + outer.mT)
                if slopes:
                    jets[node] = sum(slopes[1:], slopes[0]), sum(bends[1:], bends[0]) if bends else None
        self.work += 3 * CALL * len(jets)
        value, (_, gradient, hessian) = (
            np.broadcast_to(value_of(program.result)[:, 0, 0], count),
            stacked([program.result]),
        )
        jet = LoopJet(value.copy(), gradient[:, 0], hessian[:, 0])
        if not self._is_guarded and lacks_derivatives(jet).any():
            self._is_guarded = True
            return self._jets(members, z, wanted)
        return jet, scores

    def _static_value(self, node: Scalar) -> np.ndarray:
        """An invariant that does not depend on the coordinates, (datasets, 1, 1)."""
        if node.name == "total":
            members = np.arange(self._count)
            return self._expand(node, members, {}, np.zeros((self._count, 0, 0)), Wanted.GRADIENT).value[:, None, None]
        if node.value is not None:
            return np.full((1, 1, 1), node.value)
        return function_of(node.name, node.detail)(*(self._static[x] for x in node.operands))

    def _steps(self, part: StepSum, members: np.ndarray) -> np.ndarray:
        stop = _of_members(self._static[part.total.stop], members)[:, 0, 0]
        return np.broadcast_to(stop.astype(int) - part.total.first, members.shape)

    def _data_of(self, node: Scalar) -> dict[Scalar, np.ndarray]:
        """The inputs of a total that follow from the data alone. They are computed once."""
        if node not in self._by_step:
            part, graph = self._program.sums[node], node.graph
            given = self._static | {
                graph.step: np.arange(part.total.first, self._static[part.total.stop].max())[None, None],
                graph.series: np.arange(1.0 * part.total.series)[None, :, None],
            }
            nodes = [x for x in part.inputs if not x.depends & COORDINATES]
            self._by_step[node] = dict(zip(nodes, Formula(nodes, given.__contains__)(given.__getitem__), strict=True))
        return self._by_step[node]

    def _expand(
        self, node: Scalar, members: np.ndarray, inputs: dict[Scalar, np.ndarray], jacobian: np.ndarray, wanted: Wanted
    ) -> Summed:
        """A total of some datasets, a panel at a time."""
        part, (count, variables, size) = self._program.sums[node], jacobian.shape
        all_steps, data, piece_rows = self._steps(part, members), self._data_of(node), part.piece_rows(size)
        steps = _taken(part, all_steps, size, wanted)
        scores = np.zeros((count, size, steps.max())) if wanted is Wanted.SCORES else None
        result = Summed(np.empty(count), np.empty((count, variables)), np.empty((count, size, size)), scores)
        reserve(min(piece_rows, int(steps.sum()) * part.total.series) * 8)

        def fill(which: np.ndarray) -> None:
            values = {x: _of_members(array, members[which]) for x, array in data.items()}
            values |= {x: _of_members(array, which) for x, array in inputs.items()}
            panel = Panel(values, steps[which], part.total.series, piece_rows)
            rows = int(panel.steps.sum()) * panel.series
            self.work += part.find_states(panel) + part.work(rows, size, wanted)
            with blas_threads(size, is_small=size * max(size, variables) * min(piece_rows, rows) <= SMALL_PRODUCT):
                found = part.expand(panel, jacobian[which], self._is_guarded, wanted)
            result.value[which], result.gradient[which], result.hessian[which] = found[:3]
            if scores is not None:
                scores[which, :, : panel.shape[2]] = found.scores

        for which in _panels(steps * part.total.series):
            fill(which)
        if self._is_guarded and steps.min() < steps.max():  # The steps past a short series' end may have overflowed.
            for k in np.flatnonzero(lacks_derivatives(LoopJet(*result[:3]))):
                fill(np.array([k]))
        if wanted is Wanted.ROUGH_HESSIAN:
            return Summed(*((x.T * (all_steps / steps)).T for x in result[:3]))
        return result


def _taken(part: StepSum, steps: np.ndarray, size: int, wanted: Wanted) -> np.ndarray:
    """How many of its steps an evaluation of a total goes through."""
    if wanted is not Wanted.ROUGH_HESSIAN or not part.total.is_even or part.total.series > 1:
        return steps
    return np.minimum(steps, np.maximum(steps // policy().sample_divisor, ROUGH_STEPS * size))


def lacks_derivatives(jet: LoopJet) -> np.ndarray:
    """The datasets whose value is finite, and whose derivatives are not."""
    return np.isfinite(jet.value) & ~np.isfinite(jet.gradient.sum(1) + jet.hessian.sum((1, 2)))


def _panels(rows: np.ndarray) -> Iterator[np.ndarray]:
    """The datasets with so many rows, longest first, in groups that are small enough and need little padding."""
    order = np.argsort(-rows, kind="stable")
    while len(order):
        count = min(max(1, PANEL_ROWS // rows[order[0]]), np.count_nonzero(4 * rows[order] >= rows[order[0]]))
        yield order[:count]
        order = order[count:]


def _of_members(x: np.ndarray, members: np.ndarray) -> np.ndarray:
    return x if len(x) == 1 else x[members[0], None] if len(members) == 1 else x[members]
