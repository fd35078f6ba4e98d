"""A function of a few linear predictors in each row: its derivatives by JAX, and the chain rule through the designs."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter

import jax
import numpy as np

from jaxmle.linalg.indexing import SHORT, add_at
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree
from jaxmle.numerics.coded import Coded, Matrix, dense, weighted_cross
from jaxmle.objective.derivatives import Derivatives, MissingDerivativeError
from jaxmle.policy import policy
from jaxmle.tracing.compiled import USUAL_EVALUATIONS
from jaxmle.tracing.densities import derivatives_of
from jaxmle.tracing.partials import Index
from jaxmle.tracing.program import Program
from jaxmle.tracing.rowwise import Rowwise


@pytree("program", "spans", "count", "higher")
class Rows:
    """A function of a few predictors in each of `count` rows, together with the designs of those predictors.

    Each predictor, or direction, is its design (rows, len(span)) times the coordinates in its span, plus its offset.
    With no design, it is one coordinate. `program` takes a number for each direction, one row of the `columns`, and the
    `shared` arrays. Beside the first two derivatives, the `higher` ones can be had.
    """

    program: Program
    spans: tuple[range, ...]
    count: int
    designs: Sequence[Matrix | None]
    offsets: Sequence[Array | None]
    columns: Sequence[Array]
    shared: Sequence[Array] = ()
    higher: tuple[Index, ...] = ()

    def predictors(self, z: Array) -> list[Array]:
        """The value of each direction at the coordinates `z`, in shape (rows,), or (1,) if all rows share it."""
        pairs = zip(self.changes(z), self.offsets, strict=True)
        return [eta if offset is None else eta + offset for eta, offset in pairs]

    def changes(self, dz: Array) -> list[Array]:
        """The changes of the predictors, for changes `dz` of the coordinates along the last axis."""
        if (X := self._common_design) is not None and dz.ndim == 1 and not is_traced(dz):
            return list(np.array([dz[span.start : span.stop] for span in self.spans]) @ X.T)
        parts = (dz[..., span.start : span.stop] for span in self.spans)
        return [part if X is None else part @ X.T for part, X in zip(parts, self.designs, strict=True)]

    def derivatives(self, etas: Sequence[Array], wanted: Iterable[Index] | None = None) -> Derivatives:
        """The `wanted` derivatives in each row at the predictors `etas`, or all that can be had.

        Asking for one that cannot be had raises `MissingDerivativeError`.
        """
        evaluate, places, zeros = self._kernel
        wanted = [index for index in (places if wanted is None else wanted) if index not in zeros]
        if lacking := [index for index in wanted if index not in places]:
            raise MissingDerivativeError(lacking[0])
        computed = evaluate(etas, [places[index] for index in wanted])
        return Derivatives(dict(zip(wanted, computed, strict=True)), zeros)

    def first_derivatives(self, etas: Sequence[Array]) -> Derivatives:
        """The value and the first derivatives in each row, for a climb that at other points takes all of them."""
        evaluate, places, zeros = self._kernel
        wanted = [index for index in places if len(index) < 2]
        computed = evaluate(etas, [places[index] for index in wanted], list(places.values()))
        return Derivatives(dict(zip(wanted, computed, strict=True)), zeros)

    def scores(self, z: np.ndarray) -> dict[int, np.ndarray]:
        """Each row's slope in each direction at the coordinates `z`. It is taken once, so compiling seldom pays."""
        kernel = derivatives_of(self.program, len(self.spans), self.higher)
        places = {index[0]: place for index, place in kernel.places.items() if len(index) == 1}
        evaluate = Rowwise(kernel, len(self.spans), self.columns, self.shared, self.count)
        return dict(zip(places, evaluate(self.predictors(z), list(places.values())), strict=True))

    @property
    def indices(self) -> list[Index]:
        """The indices of the derivatives that can be had and are not zero."""
        return list(self._kernel[1])

    @property
    def zeros(self) -> frozenset[Index]:
        """The indices of the derivatives that can be had and vanish by the function's form."""
        return self._kernel[2]

    @property
    def width(self) -> int:
        """The number of columns in all the designs together."""
        return sum(map(len, self.spans))

    @property
    def run_length(self) -> int:
        """The number of rows whose designs stay in the cache."""
        return (policy().counted_rows if self.is_coded else policy().run_rows)(self.stored_width)

    @property
    def stored_width(self) -> int:
        """The same as `width`, but a design that several predictors share counts once."""
        return sum({k if X is None else id(X): len(self.spans[k]) for k, X in enumerate(self.designs)}.values())

    @property
    def is_coded(self) -> bool:
        """Whether a design keeps its factors as codes. Such rows are evaluated on the host, and cannot be traced."""
        return any(isinstance(X, Coded) for X in self.designs)

    def to_gradient(self, direction: int, rows: Array, size: int) -> Array:
        """The transpose of `changes`: from slopes in one predictor (..., rows) to those in z (..., size)."""
        span, X = self.spans[direction], self.designs[direction]
        return placed(rows.sum(-1, keepdims=True) if X is None else rows @ X, span, size)

    def slopes(self, by_row: Derivatives, size: int) -> Array:
        """The gradient of each row, in shape (coordinates, rows)."""
        xp = namespace(*by_row.values())
        total = xp.zeros((size, self.count))
        for k, (span, X) in enumerate(zip(self.spans, self.designs, strict=True)):
            if (first := by_row.get((k,))) is not None:
                scores = first[None] if X is None else first * dense(X).T
                if xp is np:
                    total[span.start : span.stop] += scores
                else:
                    total = total.at[span.start : span.stop].add(scores)
        return total

    def totals(self, by_row: Derivatives, size: int) -> tuple[Array, Array, Array]:
        """The sum over the rows, its gradient and its Hessian."""
        return by_row[()].sum(), self.gradient(by_row, size), self.curvature(by_row, size)

    def gradient(self, by_row: Derivatives, size: int) -> Array:
        """The gradient of the sum over the rows, in all `size` coordinates."""

        def part(k: int) -> Array:
            if (first := by_row.get((k,))) is None:
                return np.zeros(len(self.spans[k]))
            return first.sum()[None] if (X := self.designs[k]) is None else first @ X

        parts = [part(k) for k in range(len(self.spans))]
        gradient, adds = namespace(parts).concatenate(parts), self._to_coordinates(size)
        return gradient if adds is None else adds @ gradient

    def curvature(self, by_row: Derivatives, size: int) -> Array:
        """The Hessian of the sum over the rows."""

        def block(a: int, b: int) -> Array:
            left, right = self.designs[a], self.designs[b]
            if (weights := by_row.get((a, b))) is None:
                return np.zeros((len(self.spans[a]), len(self.spans[b])))
            if left is None:
                return weights.sum().reshape(1, 1) if right is None else (weights @ right)[None]
            return (weights @ left)[:, None] if right is None else weighted_cross(left, weights, right)

        directions = range(len(self.spans))
        pairs = [(a, b) for b in directions for a in range(b + 1)]
        upper = self._shared_blocks(by_row, pairs)
        upper |= {pair: block(*pair) for pair in pairs if pair not in upper}
        xp = namespace(*upper.values())
        rows = [xp.concatenate([upper[a, b] if a <= b else upper[b, a].T for b in directions], 1) for a in directions]
        hessian, adds = xp.concatenate(rows), self._to_coordinates(size)
        return hessian if adds is None else adds @ hessian @ adds.T

    def hessian(self, by_row: Derivatives, size: int) -> Array:
        """The same Hessian as `curvature`, on the host, summed over runs of rows that stay in the cache."""
        length = self.run_length
        runs = (by_row.map(itemgetter(slice(k, k + length))) for k in range(0, self.count, length))
        return np.asarray(sum(rows.curvature(run, size) for rows, run in zip(self.split(length), runs, strict=True)))

    def split(self, length: int) -> list["Rows"]:
        """The rows in consecutive runs of at most `length`."""
        ends = [*range(0, self.count, length), self.count]
        return [self.take(slice(*pair), pair[1] - pair[0]) for pair in pairwise(ends)]

    def sample(self, count: int) -> "Rows":
        """So many rows, drawn with replacement from a fixed seed."""
        return self.take(np.sort(np.random.default_rng(0).integers(self.count, size=count)), count)

    def take(self, rows: slice | np.ndarray, count: int) -> "Rows":
        """The chosen `rows`, of which there are `count`."""
        offsets, columns = jax.tree.map(lambda array: array[rows], (self.offsets, self.columns))
        # Predictors that share a design go on sharing it.
        taken = {key: X[rows] for key, X in {id(X): X for X in self.designs if X is not None}.items()}
        designs = [taken.get(id(X)) for X in self.designs]
        return Rows(self.program, self.spans, count, designs, offsets, columns, self.shared, self.higher)

    @property
    def _common_design(self) -> np.ndarray | None:
        """The design on the host that all of several predictors share, so that one product serves them all."""
        first, *others = self.designs or [None]
        return first if others and isinstance(first, np.ndarray) and all(X is first for X in others) else None

    def _shared_blocks(self, by_row: Derivatives, pairs: list[tuple[int, int]]) -> dict[tuple[int, int], Array]:
        """The blocks X'WX among the predictors that share the first one's design, as a multinomial's do.

        If the blocks outnumber the pairs in a column of X'X, it is quicker to multiply X's columns by one another once,
        and then all the weights by those products. Otherwise, or off the host, the result is empty.
        """
        X = self.designs[0]
        shared = [
            (a, b) for a, b in pairs if self.designs[a] is X is self.designs[b] and by_row.get((a, b)) is not None
        ]
        if not isinstance(X, np.ndarray) or not 0 < X.shape[1] < 2 * len(shared) - 2 or is_traced(*by_row.values()):
            return {}
        (i, j), step = np.triu_indices(width := X.shape[1]), max(256, 2**18 // X.shape[1] ** 2)
        sums, products = np.zeros((len(shared), len(i))), np.empty((len(i), step))
        for rows in (slice(first, first + step) for first in range(0, len(X), step)):
            columns = np.ascontiguousarray(X[rows].T)
            for k, place in enumerate(consecutive(range(width, 0, -1))):
                np.multiply(columns[k:], columns[k], products[place.start : place.stop, : columns.shape[1]])
            sums += np.stack([by_row[pair][rows] for pair in shared]) @ products[:, : columns.shape[1]].T
        blocks = np.empty((len(shared), width, width))
        blocks[:, i, j] = blocks[:, j, i] = sums
        return dict(zip(shared, blocks, strict=True))

    def _to_coordinates(self, size: int) -> np.ndarray | None:
        """The matrix that adds up the spans, laid end to end, unless they read each coordinate once and in order."""
        order = [k for span in self.spans for k in span]
        return None if order == list(range(size)) else 1.0 * (np.arange(size)[:, None] == order)

    @cached_property
    def _kernel(self) -> tuple[Rowwise, dict[Index, int], frozenset[Index]]:
        """The evaluator of the derivatives, the place of each among its outputs, and those that vanish."""
        kernel, calls = derivatives_of(self.program, len(self.spans), self.higher), 4 * USUAL_EVALUATIONS
        evaluate = Rowwise(kernel, len(self.spans), self.columns, self.shared, self.count, calls)
        return evaluate, kernel.places, kernel.zeros


def placed(values: Array, span: range, size: int) -> Array:
    """Vectors of `size` zeros, with `values` in a span."""
    if len(span) == size:
        return values
    xp, batch = namespace(values), values.shape[:-1]
    return xp.concatenate([xp.zeros((*batch, span.start)), values, xp.zeros((*batch, size - span.stop))], -1)


def consecutive(sizes: Iterable[int], first: int = 0) -> tuple[range, ...]:
    """Ranges of these sizes, laid end to end from `first` on."""
    return tuple(range(*pair) for pair in pairwise(accumulate(sizes, initial=first)))


def summed(index: Array, values: Array, size: int) -> Array:
    """The sums of `values`, along the last axis, that `index` sends to each of `size` places."""
    if namespace(index, values) is not np:
        return add_at(jax.numpy.zeros((*values.shape[:-1], size)), index, values)
    if values.ndim == 1:
        return np.bincount(index, values, size)
    if len(index) < SHORT:
        return add_at(np.zeros((*values.shape[:-1], size)), index, values)
    totals = np.empty((*values.shape[:-1], size))
    for row in np.ndindex(values.shape[:-1]):
        totals[row] = np.bincount(index, values[row], size)
    return totals
