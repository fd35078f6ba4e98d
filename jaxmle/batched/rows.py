"""The rows of many members side by side: their predictors, their density's derivatives, and sums through the designs.

Arrays have the shape (members, rows), with an axis of length 1 where all members are alike. The arithmetic is written
for NumPy and JAX alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmle.batched.members import BatchMembers
from jaxmle.batched.resident import ResidentBatch
from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.numerics.coded import dense
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.workspace import reserve
from jaxmle.objective.rows import Rows, placed
from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.solver.newton import Point
from jaxmle.tracing.densities import derivatives_of
from jaxmle.tracing.partials import Index, up_to_second

ByRow = dict[Index, Array]  # derivatives in each member's rows; one that is always zero is left out


class Direction(NamedTuple):
    """One argument of the density: `varying` (members, k, rows) and `shared` (rows, p - k) columns, and an offset."""

    span: range
    varying: Array
    shared: Array
    offset: Array | None


@immutable(eq=False)
class RowBatch:
    """The log-density of `rows`, with the `directions` and `columns` of each member. `weights` multiply the rows."""

    rows: Rows
    directions: list[Direction]
    columns: list[Array]
    weights: Array | None
    prepared: list[Array] | None = None  # what NumPy's plan computes from the columns alone, if it can run the density
    _shared_work: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows, members: BatchMembers) -> Self:
        """From the template's `rows`, whose first directions are its predictors."""
        designs, directions = list(members.designs.values()), []
        for k, (span, X, offset) in enumerate(zip(rows.spans, rows.designs, rows.offsets, strict=True)):
            if k < len(designs):
                varying, shared = designs[k][:2]
            elif X is None or members.rows is None:
                varying = designs[0].varying[:, :0]
                shared = np.ones((varying.shape[2], 1)) if X is None else dense(X)
            else:
                varying, shared = dense(X)[members.rows].mT, np.zeros((members.rows.shape[1], 0))
            directions.append(Direction(span, varying, shared, None if offset is None else members.of_rows(offset)))
        weights = members.present if members.repeats is None else members.repeats
        columns = [members.of_rows(column) for column in rows.columns]
        return cls(rows, directions, columns, None if weights is None else 1.0 * weights).with_prepared()

    def with_prepared(self) -> Self:
        """The batch with the work done that no parameter changes. A density of arrays is left to `Rows`."""
        rows, nrows = self.rows, self.shape[1]
        kernel = derivatives_of(rows.program, len(rows.spans), rows.higher)
        if kernel.plan is None or any(column.ndim > 2 for column in self.columns):
            return self
        count = max(map(len, self.columns), default=1)
        flat = [np.broadcast_to(column, (count, nrows)).ravel() for column in self.columns]
        found = kernel.split(range(len(rows.spans)))[0](*flat, *(np.asarray(x)[..., None] for x in rows.shared))
        if any(x.ndim > 1 for x in found):
            return self
        return replace(self, prepared=[x.reshape(-1, nrows if x.size > 1 else 1) for x in found])

    @property
    def shape(self) -> tuple[int, int]:
        return self.directions[0].varying.shape[::2]

    def in_parts(self, evaluate: Callable[..., Any], members: np.ndarray, *arguments: Any) -> Any:
        """Call `evaluate(batch, *arguments)` for a few of the `members` at a time, which stay in the cache.

        As in the solver, the arguments and the results have a last axis of members.
        """
        if self._resident:
            return self._resident(evaluate, members, *arguments)
        step, results = policy().host_lanes(self.shape[1]), []
        reserve(step * self.shape[1])
        for first in range(0, len(members), step):
            checkpoint()
            some = members[part := slice(first, first + step)]
            which = slice(some[0], some[-1] + 1) if (np.diff(some) == 1).all() else some
            results.append(evaluate(self.take(which), *jax.tree.map(lambda leaf: leaf[..., part], arguments)))
        return results[0] if len(results) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts, -1), *results)

    @cached_property
    def _resident(self) -> ResidentBatch | None:
        """The batch on an accelerator, if it is large enough for one."""
        (count, nrows), (spans, varying, shared, offsets) = self.shape, zip(*self.directions, strict=True)
        if count < 2 or not policy().sends_to_accelerator(count * nrows):
            return None
        density = replace(self.rows, designs=[], offsets=[], columns=[])
        mapped, width = (varying, offsets, self.columns, self.weights), sum(x.shape[1] for x in varying)
        return ResidentBatch(_assembled, mapped, (density, spans, shared), count, nrows * max(1, width))

    def take(self, which: np.ndarray | slice) -> Self:
        some = lambda array: array if array is None or len(array) == 1 else array[which]
        directions = [Direction(d.span, d.varying[which], d.shared, some(d.offset)) for d in self.directions]
        columns, prepared = list(map(some, self.columns)), self.prepared and list(map(some, self.prepared))
        return replace(self, directions=directions, columns=columns, weights=some(self.weights), prepared=prepared)

    def predictors(self, z: Array) -> list[Array]:
        """The value of each direction at the coordinates `z` (members, size)."""
        etas = []
        for span, varying, shared, offset in self.directions:
            k, eta = varying.shape[1], z[:, span.start + varying.shape[1] : span.stop] @ shared.T
            if k:
                of_varying = z[:, None, span.start : span.start + k]
                eta += (of_varying * varying if k == 1 else of_varying @ varying)[:, 0]
            etas.append(eta if offset is None else eta + offset)
        return etas

    def is_alike_at(self, z: np.ndarray) -> bool:
        """Whether all members have the same density in each row at `z` (size, members), but for their weights."""
        arrays = [*self.columns, *(d.offset for d in self.directions if d.offset is not None)]
        of_varying = [k for d in self.directions for k in d.span[: d.varying.shape[1]]]
        return all(len(array) == 1 for array in arrays) and not z[of_varying].any() and bool((z == z[:, :1]).all())

    def derivatives(self, etas: Sequence[Array], wanted: Sequence[Index]) -> ByRow:
        """The `wanted` derivatives of the log-density in each row, times its weight."""
        rows, shape, xp = self.rows, self.shape, namespace(etas)
        kernel = derivatives_of(rows.program, len(rows.spans), rows.higher)
        wanted, etas = tuple(index for index in wanted if index not in kernel.zeros), [eta.ravel() for eta in etas]
        if is_traced(etas) or self.prepared is None:
            columns = [xp.asarray(self._laid_out(column)) for column in self.columns]
            found = replace(rows, count=shape[0] * shape[1], columns=columns).derivatives(etas, wanted)
            flat = [found[index] for index in wanted]
        else:
            if wanted not in self._shared_work:
                plan = kernel.split(range(len(etas)))[1]
                outputs = [plan.outputs[kernel.places[index]] for index in wanted]
                self._shared_work[wanted] = plan.part(plan.inputs, outputs)
            flat = self._shared_work[wanted](*etas, *map(self._laid_out, self.prepared))
        shaped = {id(x): x.reshape(shape) if x.size > 1 else xp.broadcast_to(x, shape) for x in flat}
        return self.weighted({index: shaped[id(values)] for index, values in zip(wanted, flat, strict=True)})

    def weighted(self, by_row: ByRow) -> ByRow:
        """Derivatives times the weights. Those that are one array stay so."""
        if self.weights is None:
            return by_row
        products = {key: values * self.weights for key, values in {id(x): x for x in by_row.values()}.items()}
        return {index: products[id(values)] for index, values in by_row.items()}

    def gradient(self, by_row: ByRow, size: int) -> Array:
        """From the first derivatives in the rows to the gradient (members, size) of their sum."""
        xp, total = namespace(*by_row.values()), np.zeros((self.shape[0], size))
        for k, (span, varying, shared, _) in enumerate(self.directions):
            if (slopes := by_row.get((k,))) is not None:
                parts = [
                    (varying @ slopes[..., None])[..., 0],
                    xp.broadcast_to(slopes @ shared, (len(total), shared.shape[1])),
                ]
                total = total + placed(xp.concatenate(parts, 1), span, size)
        return total

    def hessian(self, by_row: ByRow, size: int) -> Array:
        """From the second derivatives in the rows to the Hessian (members, size, size) of their sum."""
        total = np.zeros((self.shape[0], size, size))
        for (a, b), weights in ((index, values) for index, values in by_row.items() if len(index) == 2):
            block = placed(self._cross(weights, a, b), self.directions[b].span, size)
            block = placed(block.mT, self.directions[a].span, size)
            total = total + (block if a == b else block + block.mT)
        return total

    def _cross(self, weights: Array, a: int, b: int) -> Array:
        """X_a' W X_b for each member."""
        (_, left, left_shared, _), (_, right, right_shared, _) = self.directions[a], self.directions[b]
        xp, (count, nrows) = namespace(weights), self.shape
        widths = left_shared.shape[1], right_shared.shape[1]
        if nrows * widths[0] * widths[1] > policy().working_numbers:
            of_row = lambda row: (left_shared.T * row) @ right_shared
            corner = np.stack(list(map(of_row, weights))) if xp is np else jax.lax.map(of_row, weights)
        else:
            if (a, b, "pairs") not in self._shared_work:
                # Of a symmetric block, only one triangle is summed.
                i, j = np.sort(np.indices(widths), 0) if a == b else np.indices(widths)
                _, firsts, places = np.unique(i * widths[1] + j, return_index=True, return_inverse=True)
                pairs = left_shared[:, i.ravel()[firsts]] * right_shared[:, j.ravel()[firsts]]
                self._shared_work[a, b, "pairs"] = pairs, places.reshape(widths)
            pairs, places = self._shared_work[a, b, "pairs"]
            corner = (weights @ pairs)[:, places]
        corner = xp.broadcast_to(corner, (count, *widths))
        weighted = left * weights[:, None]
        times = lambda varying, shared: (varying.reshape(-1, nrows) @ shared).reshape(
            *varying.shape[:2], shared.shape[1]
        )
        beside = times(weighted, right_shared)
        below = beside if a == b else times(right * weights[:, None], left_shared)
        return xp.concatenate(
            [xp.concatenate([weighted @ right.mT, beside], 2), xp.concatenate([below.mT, corner], 2)], 1
        )

    def _laid_out(self, column: Array) -> Array:
        """A column for all members end to end, or else one number. The copies of one that they share are kept."""
        count, nrows = self.shape
        if column.size == 1 or len(column) == count:
            return column.reshape(-1, *column.shape[2:])
        copies = count, *[1] * (column.ndim - 2)
        if is_traced(column):
            return namespace(column).tile(column[0], copies)
        if len(self._shared_work.get(id(column), ())) < count * nrows:
            self._shared_work[id(column)] = np.tile(column[0], copies)
        return self._shared_work[id(column)][: count * nrows]


def _assembled(mapped: tuple[Any, ...], shared: tuple[Any, ...]) -> RowBatch:
    """A batch from the two parts in which it was sent to an accelerator."""
    (varying, offsets, columns, weights), (density, spans, designs) = mapped, shared
    return RowBatch(density, list(map(Direction, spans, varying, designs, offsets)), columns, weights)


def evaluate_independent(batch: RowBatch, z: Array, aux: Any, is_alike: bool = False) -> Point:
    """The log-likelihood of independent rows at `z` (size, members), with its gradient and exact Hessian.

    `is_alike` says that all members have the same predictors and columns, so that one's derivatives serve all.
    """
    wanted = up_to_second(len(batch.directions))
    if is_alike:
        one = replace(batch.take(slice(1)), weights=None)
        by_row = batch.weighted(one.derivatives(one.predictors(z.T[:1]), wanted))
    else:
        by_row = batch.derivatives(batch.predictors(z.T), wanted)
    value = by_row[()].sum(1) + np.zeros(z.shape[1])
    return Point(value, batch.gradient(by_row, len(z)).T, batch.hessian(by_row, len(z)).T, aux)


def gradient_independent(batch: RowBatch, z: Array) -> Array:
    """The gradient alone, in the shape of `z`."""
    wanted = [(k,) for k in range(len(batch.directions))]
    return batch.gradient(batch.derivatives(batch.predictors(z.T), wanted), len(z)).T
