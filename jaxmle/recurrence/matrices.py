"""Factorizations and linear systems of small matrices, written out element by element."""

from collections.abc import Callable

from jaxmle.recurrence.elements import Element, Place
from jaxmle.recurrence.graph import NoFormula, Scalar


def _whole(place: Place) -> int:
    """A row or a column, which must be written out."""
    if isinstance(place, Scalar):
        raise NoFormula("a matrix along a long axis")
    return place


def _cholesky(at: Element) -> Scalar:
    """L[i, j] = (A[i, j] - Σ L[i, k] L[j, k]) / L[j, j] for k < j, with a square root on the diagonal."""
    batch, (i, j), graph = at.index[:-2], map(_whole, at.index[-2:]), at.scope.graph
    if j > i:
        return graph.zero

    def lower(row: int, column: int) -> Scalar:
        return at.scope.element(at.op.outputs[0], (*batch, row, column))

    rest = at.operand(0, at.index) - graph.sum(lower(i, k) * lower(j, k) for k in range(j))
    return graph.apply("sqrt", rest) if i == j else rest / lower(j, j)


def _triangular_solve(at: Element) -> Scalar:
    """Substitution. A system on the right is the transposed one on the left."""
    batch, params = at.index[:-2], at.op.params
    order, is_transposed = (1 if params["left_side"] else -1), params["transpose_a"] == params["left_side"]
    i, j = _whole(at.index[-2:][::order][0]), at.index[-2:][::order][1]

    def entry(row: int, column: int) -> Scalar:
        return at.operand(0, (*batch, *(row, column)[:: -1 if is_transposed else 1]))

    others = range(i) if params["lower"] != is_transposed else range(i + 1, at.shape()[-1])
    known = (entry(i, k) * at.scope.element(at.op.outputs[0], (*batch, *(k, j)[::order])) for k in others)
    rest = at.operand(1, at.index) - at.scope.graph.sum(known)
    return rest if params["unit_diagonal"] else rest / entry(i, i)


def solved(rows: list[list[Scalar]]) -> list[Scalar]:
    """The x with A x = b, for the `rows` of [A, b], by Gaussian elimination with partial pivoting."""
    graph, size = rows[0][0].graph, len(rows)
    for k in range(size):
        below = [i for i in range(k + 1, size) if rows[i][k] is not graph.zero]
        for i in below:
            is_larger = graph.apply("gt", rows[i][k] * rows[i][k], rows[k][k] * rows[k][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k], rows[i] = ([graph.select(is_larger, pair[n], pair[1 - n]) for pair in pairs] for n in (1, 0))
        for i in below:
            factor = rows[i][k] / rows[k][k]
            rows[i] = [x - factor * pivot for x, pivot in zip(rows[i], rows[k], strict=True)]
    solution: dict[int, Scalar] = {}
    for k, row in reversed(list(enumerate(rows))):
        solution[k] = (row[size] - graph.sum(row[j] * x for j, x in solution.items())) / row[k]
    return [solution[k] for k in range(size)]


MATRIX_RULES: dict[str, Callable[[Element], Scalar]] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
