"""What a Cholesky factor gives, by conjugate gradients and random probes, for a matrix whose factor would be dense.

The unknowns come in blocks, each with `width` unknowns at each of `count` levels. The levels of the largest block, the
head, do not touch, so it is eliminated exactly. With H = [A B; B' C] and K = [-A⁻¹B; I],

    S = C - B'A⁻¹B,    log det H = log det A + log det S,    H⁻¹ = [A⁻¹ 0; 0 0] + K S⁻¹ K'.

S is never formed. Its preconditioner M holds C's entries within levels, and W W' = M⁻¹. Given probes ξ with E Σ ξξ' =
I, let y = Wξ and x = S⁻¹My. Then Σ x y' estimates S⁻¹, and Σ ξ' log(W'SW) ξ estimates log det S - log det M. The errors
come only from the entries of W'SW off its diagonal, which are small where each level meets many others.

The exceptions are the directions in which one block's unknowns can trade with another's: any level of a small block,
and a shift of all the levels of a large one. Each of those has a probe to itself, and so no error. The other probes are
random signs. Where one block is nested in another, every outer level can trade with its inner ones. A change of the
tail's unknowns, with determinant 1, first removes the entries of C between the two.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from jaxmle.linalg.cholesky import inverse_root
from jaxmle.linalg.conjugate import Iterations, conjugate_gradients
from jaxmle.numerics.immutable import immutable

# A block of at most this many unknowns has a probe for each.
SMALL_BLOCK = 32
# Newton's method for a mode converges no slower if each step is solved to this tolerance.
STEP_TOLERANCE = 1e-4
# The numbers gathered at a time, which should stay in a core's cache.
GATHERED = 2**15
SEED = 0

Shape = tuple[int, int]  # a block's width and count


class _Pattern(NamedTuple):
    """Some of the given entries, arranged as a sparse matrix."""

    entries: np.ndarray  # their positions among all, row by row
    columns: np.ndarray
    starts: np.ndarray  # of each row
    shape: tuple[int, int]

    @classmethod
    def of(cls, entries: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "_Pattern":
        matrix = sparse.csr_array((entries, (rows.astype(np.int32), columns.astype(np.int32))), shape)
        assert matrix.nnz == len(entries), "Entries between two levels are listed once."
        return cls(matrix.data, matrix.indices, matrix.indptr, shape)

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        """The matrix of these entries, halved, since each stands for its mirror image too."""
        return sparse.csr_array((values.take(self.entries) / 2, self.columns, self.starts), self.shape)


@immutable(eq=False)
class IterativePlan:
    """How to treat any matrix with one pattern of entries. It stands in for a `Plan`, on the host only.

    Inside, the head's unknowns come first, and vectors are columns.
    """

    shapes: Sequence[Shape]  # the head's first
    slots: np.ndarray  # the position of each unknown inside
    left: np.ndarray  # the slot of each entry's row
    right: np.ndarray  # and of its column
    within: np.ndarray  # the entries within a level
    cells: np.ndarray  # and their places in the levels' matrices, flattened end to end
    across: _Pattern  # B
    among: _Pattern  # the entries of C between levels
    probes: int  # about how many are random
    tolerance: float = 1e-8  # of conjugate gradients

    batches = updates = rows = ()  # There are no fronts,
    widest = 0  # and no dense matrices.

    @classmethod
    def of(cls, left: np.ndarray, right: np.ndarray, shapes: Sequence[Shape], probes: int) -> "IterativePlan":
        """The plan for entries at (`left`, `right`), where each block's unknowns have the shape (width, count)."""
        sizes = np.array([width * count for width, count in shapes])
        order = np.argsort(-sizes, kind="stable")
        starts, shapes = np.cumsum(sizes) - sizes, [shapes[k] for k in order]
        slots = np.argsort(np.concatenate([starts[k] + np.arange(sizes[k]) for k in order])).astype(np.int32)
        left, right, head, tail = slots[left], slots[right], sizes.max(), sizes.sum() - sizes.max()
        # For each slot: where its level's matrix starts, that matrix's width, and the slot's place in it.
        corners, widths, places, end = [], [], [], 0
        for width, count in shapes:
            corners.append(np.tile(end + width**2 * np.arange(count), width))
            widths.append(np.full(width * count, width))
            places.append(np.repeat(np.arange(width), count))
            end += width**2 * count
        corner, stride, place = map(np.concatenate, (corners, widths, places))
        is_within, low, high = corner[left] == corner[right], np.minimum(left, right), np.maximum(left, right)
        within = np.flatnonzero(is_within)
        cells = corner[left[within]] + stride[left[within]] * place[left[within]] + place[right[within]]
        b, c = np.flatnonzero(~is_within & (low < head)), np.flatnonzero(~is_within & (low >= head))
        across = _Pattern.of(b, low[b], high[b] - head, (head, tail))
        among = _Pattern.of(c, left[c] - head, right[c] - head, (tail, tail))
        return cls(shapes, slots, left, right, within, cells, across, among, probes)

    @property
    def places(self) -> np.ndarray:
        """As long as the list of entries, like a `Plan`'s."""
        return self.left

    @property
    def storage(self) -> int:
        """The numbers in the probes and their solutions."""
        return 2 * len(self.slots) * self.probes

    @property
    def groups(self) -> tuple[int, int]:
        """How many independent groups the random probes form, and how many are in each."""
        members = sum(width for width, count in self.shapes[1:] if not _is_small(width, count))
        return self.probes // (1 + (members > 1)), members

    @cached_property
    def nests(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each block of the tail that is nested in later ones, marks of its unknowns and of theirs."""
        widths, counts = np.array(self.shapes[1:]).T
        blocks, pairs = np.repeat(np.arange(len(counts)), widths * counts), np.zeros((len(counts),) * 2)
        np.add.at(pairs, (np.repeat(blocks, np.diff(self.among.starts)), blocks[self.among.columns]), 1)
        is_nested = np.triu(pairs + pairs.T == np.outer(widths * counts, widths), 1) & (counts > 1)
        return [(blocks == k, outer[blocks]) for k, outer in enumerate(is_nested) if outer.any()]

    @cached_property
    def by_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries in an order that reads one side of each in sequence, with their lower and higher slots."""
        order = np.concatenate([self.within, self.across.entries, self.among.entries])
        left, right = self.left[order], self.right[order]
        return order, np.minimum(left, right), np.maximum(left, right)

    @property
    def length(self) -> int:
        return len(self.slots)

    @property
    def head(self) -> int:
        """How many unknowns are eliminated exactly."""
        return self.across.shape[0]

    def factor(self, values: np.ndarray) -> "Preconditioned":
        return Preconditioned(self, values)

    def split(self, values: np.ndarray) -> "_Parts":
        """The symmetric part of the matrix with these `values`."""
        ends = np.cumsum([width**2 * count for width, count in self.shapes])
        flat = np.split(np.bincount(self.cells, values.take(self.within), ends[-1]), ends[:-1])
        levels = [part.reshape(count, width, width) for part, (width, count) in zip(flat, self.shapes, strict=True)]
        return _Parts([(part + part.mT) / 2 for part in levels], self.across.matrix(values), self.among.matrix(values))


@immutable()
class _Parts:
    """A matrix H, taken apart."""

    levels: list[np.ndarray]  # for each block, its entries within levels: (count, width, width)
    across: sparse.csr_array  # B
    among: sparse.csr_array  # the rest of C is this plus its transpose

    @cached_property
    def preconditioner(self) -> sparse.csr_array:
        """M."""
        return _by_level(self.levels[1:])

    def tail_times(self, columns: np.ndarray) -> np.ndarray:
        """C times `columns`."""
        product = self.preconditioner @ columns
        return product + self.among @ columns + self.among.T @ columns if self.among.nnz else product

    def uncoupled(self, inner: np.ndarray, outer: np.ndarray) -> tuple["_Parts", sparse.csr_array]:
        """The parts of H in new unknowns of the tail, and the matrix T that takes those to the old.

        `inner` marks a block that is nested in those that `outer` marks. T'CT has no entries between them.
        """
        whole, marks = self.preconditioner + self.among + self.among.T, lambda mask: sparse.diags_array(1.0 * mask)
        inverse = _by_level([_squared(inverse_root(levels)) for levels in self.levels[1:]])
        change = (sparse.eye_array(len(inner)) - marks(inner) @ inverse @ whole @ marks(outer)).tocsr()
        whole, levels, start = (change.T @ whole @ change).tocsr(), self.levels[:1], 0
        for count, width, _ in (old.shape for old in self.levels[1:]):
            slots = start + np.arange(width * count).reshape(width, count).T
            rows, columns = np.broadcast_arrays(slots[:, :, None], slots[:, None])
            levels.append(whole[rows.ravel(), columns.ravel()].reshape(count, width, width))
            start += width * count
        among = sparse.triu(whole - _by_level(levels[1:]), 1, format="csr")
        return _Parts(levels, self.across @ change, among), change

    def times(self, columns: np.ndarray) -> np.ndarray:
        """H times `columns`."""
        head, tail = np.split(columns, [self.across.shape[0]])
        top = _by_level(self.levels[:1]) @ head + self.across @ tail
        return np.vstack([top, self.across.T @ head + self.tail_times(tail)])


class Preconditioned:
    """The matrix with these `values`, for the steps of a search. Its `logdet` is only that of its levels' matrices."""

    def __init__(self, plan: IterativePlan, values: np.ndarray) -> None:
        self.plan, self.numbers, self._parts = plan, values, plan.split(values)
        self._changes: list[sparse.csr_array] = []  # of the tail's unknowns
        with np.errstate(all="ignore"):
            for nest in plan.nests:
                self._parts, change = self._parts.uncoupled(*nest)
                self._changes.append(change)
            self._roots = [inverse_root(levels) for levels in self._parts.levels]
            self._level_logdet = -2 * np.sum([np.log(root.diagonal(0, 1, 2)).sum() for root in self._roots])
        self._inverses = list(map(_squared, self._roots))
        self._head_inverse, self._tail_inverse = _by_level(self._inverses[:1]), _by_level(self._inverses[1:])
        self._transposed = self._parts.across.T

    @property
    def logdet(self) -> np.ndarray:
        return self._level_logdet

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """The inverse times each vector along the last axis."""
        columns = np.empty((sides.shape[-1], sides.size // sides.shape[-1]))
        columns[self.plan.slots] = sides.reshape(-1, len(columns)).T
        return np.ascontiguousarray(self._solve(columns)[self.plan.slots].T).reshape(sides.shape)

    def _solve(self, columns: np.ndarray) -> np.ndarray:
        head = self._head_inverse @ columns[: self.plan.head]
        tail = reduce(lambda tail, change: change.T @ tail, self._changes, columns[self.plan.head :])
        solution = self._extended(self._iterate(tail - self._transposed @ head).solution)
        solution[: self.plan.head] += head
        return solution

    def _iterate(self, sides: np.ndarray) -> Iterations:
        """Solve with S."""
        return conjugate_gradients(self._schur_times, self._tail_inverse.__matmul__, sides, STEP_TOLERANCE)

    def _schur_times(self, columns: np.ndarray) -> np.ndarray:
        product = self._parts.tail_times(columns)
        product -= self._transposed @ (self._head_inverse @ (self._parts.across @ columns))
        return product

    def _extended(self, tail: np.ndarray) -> np.ndarray:
        """K times the columns `tail`, in the unknowns as they were given."""
        given = reduce(lambda tail, change: change @ tail, reversed(self._changes), tail)
        return np.vstack([self._head_inverse @ (self._parts.across @ -tail), given])


class Probed(Preconditioned):
    """Stands in for a `Factor`. Its solves are exact, or NaN; the rest is estimated, by the same probes every time."""

    @property
    def logdet(self) -> np.ndarray:
        return self._level_logdet + self._logdet_shares.sum() + self._trace

    def selected_inverse(self) -> np.ndarray:
        """The inverse at the planned entries."""
        return self._selected

    def inverse_change(self, changes: np.ndarray) -> np.ndarray:
        """The derivative of `selected_inverse` along each change of the values, with the probes held.

        With X = Kx and Y = Ky, dX = -H⁻¹ dH X, and dY is -A⁻¹ dH Y in the head and zero elsewhere.
        """
        (X, Y), inverse, result = self._pairs, self._inverses[0], np.empty(changes.shape)
        for k in np.ndindex(changes.shape[:-1]):
            change, dY = self.plan.split(changes[k]), np.zeros(Y.shape)
            dY[: self.plan.head] = self._head_inverse @ change.times(Y)[: self.plan.head]
            dX = self._solve(change.times(X))
            result[k] = -self._at_entries(inverse @ change.levels[0] @ inverse, [dX, X], [Y, dY])
        return result

    def inverse_products(self, changes: np.ndarray) -> np.ndarray:
        """tr(H⁻¹ dH_k H⁻¹ dH_l) for each pair of `changes`: minus `inverse_change` along one, summed with the other."""
        (X, Y), head, parts = self._pairs, self.plan.head, list(map(self.plan.split, changes))
        of_x, of_y = (np.stack([part.times(probes) for part in parts]) for probes in (X, Y))
        levels = np.stack([self._inverses[0] @ part.levels[0] for part in parts])
        total = levels.reshape(len(parts), -1) @ levels.mT.reshape(len(parts), -1).T
        for k in range(len(parts)):
            total[k] += of_y.reshape(len(parts), -1) @ self._solve(of_x[k]).ravel()
            total[k] += of_x[:, :head].reshape(len(parts), -1) @ (self._head_inverse @ of_y[k, :head]).ravel()
        return total

    def departures(self, changes: Iterable[np.ndarray]) -> np.ndarray:
        """A root D, in shape (1 + changes, groups), of the Monte Carlo covariance D D' of some estimates.

        They are `logdet`, and its slope along each row of `changes` in the values.
        """
        (X, Y), (count, members) = self._pairs, self.plan.groups
        slopes = [np.einsum("ij,ij->j", Y, self.plan.split(change).times(X)) for change in changes]
        shares = np.array([self._logdet_shares, *slopes])[:, X.shape[1] - count * members :]
        shares = shares.reshape(len(shares), members, count).sum(1)
        return (shares - shares.mean(1, keepdims=True)) * np.sqrt(count / (count - 1))

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Turn a vector of standard normals into one whose covariance is the inverse.

        The tail is W (W'SW)^(-1/2) times its noise, and the head is drawn given the tail.
        """
        head, tail = np.split(noise[:, None], [self.plan.head])
        side, basis = self._parts.preconditioner @ (_by_level(self._roots[1:]) @ tail), list[np.ndarray]()

        def precondition(residual: np.ndarray) -> np.ndarray:
            basis.append(self._tail_inverse @ residual)
            return basis[-1].copy()

        run = conjugate_gradients(self._schur_times, precondition, side, self.plan.tolerance)
        draw = self._extended(run.inverse_root_times(basis))
        draw[: self.plan.head] += _by_level(self._roots[:1]) @ head
        return draw[self.plan.slots, 0]

    def _iterate(self, sides: np.ndarray) -> Iterations:
        run = conjugate_gradients(self._schur_times, self._tail_inverse.__matmul__, sides, self.plan.tolerance)
        return run if run.is_solved else run._replace(solution=run.solution * np.nan)

    @cached_property
    def _probes(self) -> np.ndarray:
        """The y, as columns. The random ones are last, in independent groups.

        A probe reaches one unknown at each level of one block, and its group reaches all. So the entries within levels
        and between blocks add no error, and an unknown whose variance is zero adds none to the others.
        """
        rng, groups, exact, random = np.random.default_rng(SEED), self.plan.groups[0], [], []
        blocks = zip(self.plan.shapes, self._roots, self._parts.levels, strict=True)
        for (width, count), root, levels in list(blocks)[1:]:
            size = width * count
            if _is_small(width, count):
                exact.append(np.eye(size))
                random.append(np.zeros((size, 0)))
                continue
            # W⁻¹, which is W'M, takes the shifts of all levels to where the probes are.
            shifts = np.linalg.qr(np.nan_to_num(root.mT @ levels).transpose(1, 0, 2).reshape(size, width)).Q
            signs = linalg.block_diag(*rng.integers(0, 2, (width, count, groups), np.int8) * 2.0 - 1)
            signs -= shifts @ (shifts.T @ signs)
            # With their lengths exact, the probes make no error in the trace of a multiple of the identity.
            exact.append(shifts)
            random.append(signs * np.sqrt((count - 1) / groups) / np.linalg.norm(signs, axis=0).clip(1e-3))
        return _by_level(self._roots[1:]) @ np.hstack([linalg.block_diag(*exact), linalg.block_diag(*random)])

    @cached_property
    def _run(self) -> Iterations:
        return self._iterate(self._parts.preconditioner @ self._probes)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Kx and Ky for each probe."""
        return self._extended(self._run.solution), self._extended(self._probes)

    @property
    def _trace(self) -> int:
        """The trace of W'SW over its mean eigenvalue."""
        return self.plan.across.shape[1]

    @cached_property
    def _logdet_shares(self) -> np.ndarray:
        """Each probe's ξ' (log(W'SW) - W'SW / m) ξ, for the mean eigenvalue m.

        The second term has a known trace, and takes away the logarithm's linear part with most of its error.
        """
        run, across = self._run, self._parts.across
        if not run.is_solved:
            return np.full(len(run.squares), np.nan)
        if all(width == 1 for width, _ in self.plan.shapes):
            lost = self._head_inverse.data @ (across.power(2) @ self._tail_inverse.data)
        else:
            lost = np.square((_by_level(self._roots[:1]).T @ across @ _by_level(self._roots[1:])).data).sum()
        linear = np.divide(run.squares, run.lengths[0], out=np.zeros(len(run.squares)), where=run.squares > 0)
        return run.log_forms() - linear / (1 - lost / self._trace)

    @cached_property
    def _selected(self) -> np.ndarray:
        return self._at_entries(self._inverses[0], [self._pairs[0]], [self._pairs[1]])

    def _at_entries(self, head_levels: np.ndarray, X: list[np.ndarray], Y: list[np.ndarray]) -> np.ndarray:
        """The planned entries of (X Y' + Y X') / 2, plus the matrices `head_levels` within the head's levels.

        X and Y are given as lists of their columns' blocks.
        """
        plan, first, second = self.plan, np.hstack(X + Y), np.hstack(Y + X)
        (order, low, high), entries, step = plan.by_rows, np.empty(len(plan.left)), GATHERED // first.shape[1] + 1
        for start in range(0, len(entries), step):
            part = slice(start, start + step)
            entries[order[part]] = np.vecdot(first.take(low[part], 0), second.take(high[part], 0)) / 2
        in_head = plan.cells < head_levels.size
        entries[plan.within[in_head]] += head_levels.take(plan.cells[in_head])
        return entries


def _squared(roots: np.ndarray) -> np.ndarray:
    """W W' for each of the `roots`."""
    return roots @ roots.mT if roots.shape[1] > 1 else roots**2


def _is_small(width: int, count: int) -> bool:
    return count == 1 or width * count <= SMALL_BLOCK


def _by_level(blocks: Sequence[np.ndarray]) -> sparse.csr_array:
    """The matrix that has these `blocks` (count, width, width) within its levels, and is zero between them."""
    values, columns, widths, start = [], [], [np.zeros(1, np.int32)], 0
    for matrices in blocks:
        count, width, _ = matrices.shape
        slots = start + np.arange(width * count, dtype=np.int32).reshape(width, count)
        values.append(matrices.transpose(1, 0, 2).ravel())
        columns.append(np.tile(slots.T.ravel(), width))
        widths.append(np.full(width * count, width, np.int32))
        start += width * count
    starts = np.cumsum(np.concatenate(widths), dtype=np.int32)
    return sparse.csr_array((np.concatenate(values), np.concatenate(columns), starts), (start, start))
