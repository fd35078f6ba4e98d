"""A total over the steps of a loop, with its first and second derivatives.

The total is F = Σ l(x[t], u) with x[t + 1] = f(x[t], u), for invariants u whose Jacobian in the coordinates is J. With
A and B the derivatives of f in x and in u, two linear recurrences give the adjoints λ and the tangents S:

    λ[t] = ∂l/∂x + A' λ[t + 1],        S[t + 1] = A S[t] + B J.

Let W be the Hessian of l + λ[t + 1]' f in (x, u). Then ∂F/∂u = Σ (∂l/∂u + B' λ[t + 1]), and the Hessian in the
coordinates is Σ [S; J]' W [S; J], apart from the curvature of u itself. No second derivative of a state is formed.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from jaxmle.recurrence.bands import Band
from jaxmle.recurrence.calculus import Calculus
from jaxmle.recurrence.graph import COORDINATES, Formula, NoFormula, Scalar, ancestors, is_given
from jaxmle.recurrence.panels import Panel, Piece, shape_of
from jaxmle.recurrence.states import blocks_of, reads
from jaxmle.recurrence.totals import Total
from jaxmle.tracing.host.plan import CALL

Entries = dict[tuple[int, int], np.ndarray]  # of a sparse matrix, by row and column


class Wanted(Enum):
    """What an evaluation is to give, beside the value and the gradient."""

    GRADIENT = auto()  # nothing more
    ROUGH_HESSIAN = auto()  # all three from the first steps alone, scaled up
    HESSIAN = auto()
    SCORES = auto()  # the Hessian, and the gradient of each step's term


class Summed(NamedTuple):
    """For each dataset: F, ∂F/∂u, Σ [S; J]' W [S; J], and perhaps each step's score (coordinates, steps)."""

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    scores: np.ndarray | None = None


class StepSum:
    """The formulas of one `Total`. `variables` are its invariants u, and `inputs` all that it must be given."""

    def __init__(self, total: Total, calculus: Calculus) -> None:
        self.total, updates, graph = total, dict(total.updates), total.term.graph
        reached = ancestors([total.term, *updates.values()], is_given)
        self.variables, self.operations = [x for x in reached if x.depends == COORDINATES], len(reached)
        self._blocks = blocks_of(updates, calculus)
        if not all(getattr(block, "is_steppable", True) for block in self._blocks):
            raise NoFormula("a state picks its own data")
        moved = {state for state, update in updates.items() if update.depends & COORDINATES}
        self._states = states = [x for x, others in reads(updates).items() if x in moved or others & moved]
        self._adjoints = [graph.node("adjoint", (), state, state.depends) for state in states]

        variables = {x: k for k, x in enumerate([*states, *self.variables])}
        weights = [(total.term, graph.one), *zip(map(updates.get, states), self._adjoints, strict=True)]
        *slopes, of_term = calculus.slopes([*(updates[x] for x in states), total.term], variables)
        gradient, hessian = calculus.expansion(weights, variables)  # type: ignore[arg-type]
        # Each is a sparse matrix, whose rows and columns count the states and then the invariants.
        transition = {(i, variables[x]): slope for i, row in enumerate(slopes) for x, slope in row.items()}
        term = {(0, variables[x]): slope for x, slope in of_term.items()}
        gradient_of = {(0, variables[x]): gradient[x] for x in self.variables if x in gradient}
        lower = {(variables[a], variables[b]): x for a, row in hessian.items() for b, x in row.items()}
        upper = {(i, j): x for (i, j), x in lower.items() if i <= j}
        in_states = [{(i, j): x for (i, j), x in part.items() if j < len(states)} for part in (transition, term)]
        self._backward = _Matrices([{(0, 0): total.term}, *in_states])
        self._gradient = _Matrices([gradient_of])
        self._forward, self._term = _Matrices([transition, gradient_of, upper]), _Matrices([term])

        formulas = [x.formula for x in self._blocks] + [x.formula for x in (self._backward, self._forward, self._term)]
        needed = {x for formula in formulas for x in formula.inputs if x.name not in ("adjoint", "state")}
        self.inputs = sorted(needed, key=lambda node: node.number)

    def work(self, rows: int, size: int, wanted: Wanted) -> int:
        """The work of the derivatives in `size` coordinates, for so many steps in all, once the states are found."""
        states, forward = len(self._states), self._gradient if wanted is Wanted.GRADIENT else self._forward
        calls = 100 + sum(len(x.formula.inner) + len(x.formula.outputs) for x in (self._backward, forward))
        systems = 1 if wanted is Wanted.GRADIENT else size + 1
        each_row = calls + states * systems * (30 + 3 * states + size // 2)
        return rows * each_row + CALL * calls * -(-rows // self.piece_rows(size))

    def piece_rows(self, size: int) -> int:
        """How many steps to take at once: enough to hide NumPy's calls, and few enough for the cache."""
        return int(np.clip(2**19 // (1 + len(self._states) * (size + 2 * len(self._states))), 1024, 8192))

    def find_states(self, panel: Panel) -> int:
        """Add the states to the panel's values, and return the work that it took."""
        return sum(block.find(panel) for block in self._blocks)

    def expand(self, panel: Panel, jacobian: np.ndarray, is_guarded: bool, wanted: Wanted) -> Summed:
        """The total at the panel's states. `jacobian` has the shape (datasets, invariants, coordinates)."""
        (count, variables, size), states = jacobian.shape, len(self._states)
        scores = np.zeros((count, size, panel.shape[2])) if wanted is Wanted.SCORES else None
        result = Summed(np.zeros(count), np.zeros((count, variables)), np.zeros((count, size, size)), scores)
        for pieces in panel.runs():
            adjoints, last = [], np.zeros(())
            for piece in reversed(pieces):
                shape = shape_of(piece)
                value, transition, slopes = self._backward(panel.reader(piece), is_guarded)
                result.value[piece[0]] += _sum(value[0, 0], shape)
                right = np.zeros((1, *shape[:2], shape[2] + 1, states))
                right[0, :, :, -1] = last
                for (_, j), slope in slopes.items():
                    right[0, :, :, :-1, j] = slope
                (x,) = Band(transition.items(), shape, states).solve(right, is_backward=True)
                adjoints.append(np.moveaxis(x[:, :, 1:], -1, 0).copy())
                last = x[:, :, 0]
            last = np.zeros(())
            for piece in pieces if variables and np.isfinite(result.value[pieces[0][0]]).any() else ():
                reader = panel.reader(piece, dict(zip(self._adjoints, adjoints.pop(), strict=True)))
                if wanted is Wanted.GRADIENT:
                    (gradient,) = self._gradient(reader, is_guarded)
                else:
                    gradient, last = self._add_piece(result, piece, reader, last, jacobian[piece[0]], is_guarded)
                for (_, j), entry in gradient.items():
                    result.gradient[piece[0], j - states] += _sum(entry, shape_of(piece))
        return result._replace(hessian=result.hessian + result.hessian.mT)

    def _add_piece(
        self,
        result: Summed,
        piece: Piece,
        reader: Callable[[Scalar], np.ndarray],
        first: np.ndarray,
        jacobian: np.ndarray,
        is_guarded: bool,
    ) -> tuple[Entries, np.ndarray]:
        """Add a piece's part of a matrix whose sum with its transpose is the Hessian, given the `first` tangents S.

        Returns the terms of the gradient, and the tangents that the next piece starts from.
        """
        shape, states, (count, variables, size) = shape_of(piece), len(self._states), jacobian.shape
        transition, gradient, hessian = self._forward(reader, is_guarded)

        def through_jacobian(entries: Entries, row: int) -> np.ndarray:
            """One row of a matrix's columns for the invariants, times J: (datasets, coordinates, series, steps)."""
            columns = [j for i, j in entries if i == row and j >= states]
            stacked = np.empty((count, len(columns), *shape[1:]))
            for k, j in enumerate(columns):
                stacked[:, k] = entries[row, j]
            chosen = jacobian[:, [j - states for j in columns]]
            if len(columns) == 1:  # NumPy's product of matrices is slow at this.
                return chosen.mT[..., None] * stacked
            return (chosen.mT @ stacked.reshape(count, len(columns), shape[1] * shape[2])).reshape(
                count, size, *shape[1:]
            )

        right = np.empty((size, *shape[:2], shape[2] + 1, states))
        right[:, :, :, 0] = first
        for i in range(states):
            right[:, :, :, 1:, i] = through_jacobian(transition, i).swapaxes(0, 1)
        solved = Band((pair for pair in transition.items() if pair[0][1] < states), shape, states).solve(right)
        tangents = np.ascontiguousarray(solved[:, :, :, :-1].transpose(4, 1, 0, 2, 3))

        def add_states(total: np.ndarray, entries: Entries, row: int, halved: int | None) -> np.ndarray:
            for j in range(states):
                if (entry := entries.get((row, j))) is not None:
                    entry = entry / 2 if j == halved else entry
                    total += tangents[j] * (entry[:, None] if np.ndim(entry) else entry)
            return total.reshape(count, size, -1)

        for i in {i for i, _ in hessian if i < states}:
            weighted = add_states(through_jacobian(hessian, i), hessian, i, i)
            result.hessian[piece[0]] += tangents[i].reshape(count, size, -1) @ weighted.mT
        among = np.zeros((count, variables, variables))
        for (i, j), entry in hessian.items():
            if i >= states:
                among[:, i - states, j - states] = _sum(entry, shape)
        among[:, range(variables), range(variables)] /= 2
        result.hessian[piece[0]] += jacobian.mT @ among @ jacobian
        if result.scores is not None:
            (term,) = self._term(reader, is_guarded)
            result.scores[piece[0], :, piece[2]] = add_states(through_jacobian(term, 0), term, 0, None)
        return gradient, solved[:, :, :, -1]


class _Matrices:
    """Computes the entries of some sparse matrices in one formula."""

    def __init__(self, matrices: Sequence[dict[tuple[int, int], Scalar]]) -> None:
        self._places = [list(matrix) for matrix in matrices]
        self.formula = Formula([x for matrix in matrices for x in matrix.values()])

    def __call__(self, reader: Callable[[Scalar], np.ndarray], is_guarded: bool) -> list[Entries]:
        values = iter(self.formula(reader, is_guarded))
        return [dict(zip(places, values, strict=False)) for places in self._places]


def _sum(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each dataset's sum of an array that broadcasts to `shape`."""
    if x.shape == shape:
        return np.add.reduce(x, (1, 2))
    return x.sum((1, 2)) * (shape[1] * shape[2] / x[0].size) if x.ndim else x * (shape[1] * shape[2])
