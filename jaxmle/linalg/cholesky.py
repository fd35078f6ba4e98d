"""The numeric factorization of a sparse symmetric matrix, its solves and its selected inverse.

It runs in NumPy or under a trace. The pivots are eliminated a *front* at a time, as `linalg.plan` lays them out. With A
a front's square block and B the rows below it, the factor holds A⁻¹ and the multipliers U = B A⁻¹, and the later rows
lose U B'. A matrix being eliminated is stored as T, where it equals T + T', so that a term may be added on either side
of the diagonal.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import jax
import numpy as np

from jaxmle.linalg.callback import on_host
from jaxmle.linalg.indexing import add_at, gather, set_from
from jaxmle.linalg.plan import NARROW, FrontBatch, Plan
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics import linalg
from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.workspace import reserve
from jaxmle.policy import policy

# Above this size a triangle is inverted by halves, as matrix products.
LARGEST_INVERTED = 32
# BLAS keeps the products of so small a factor on one thread by itself.
NEVER_THREADED = 2**13


@immutable()
class Factor:
    """A factorized matrix.

    `logdet` is NaN, and the rest of no use, unless the matrix is definite in the way that was planned.
    """

    plan: Plan
    numbers: Array  # the factor, and then the log-determinant

    @property
    def logdet(self) -> Array:
        """The logarithm of the determinant's absolute value."""
        return self.numbers[-1]

    def solve(self, sides: Array) -> Array:
        """The inverse times each vector along the last axis."""
        return _sweep(_solve, sides.shape, self.plan, self.numbers, sides)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Turn each vector of standard normals, of the plan's `length`, into one whose covariance is the inverse.

        Where the last unknowns are multipliers of constraints, that holds for the others.
        """
        return _in_numpy(_correlate, self.plan, self.numbers, noise)

    def selected_inverse(self) -> Array:
        """The inverse at the planned entries, which is the gradient of `logdet` in their values."""
        return gather(self._inverse, self.plan.places)

    def inverse_change(self, changes: Array) -> Array:
        """The derivative of `selected_inverse` along each change of the values, which run along the last axis."""
        return _sweep(_inverse_change, changes.shape, self.plan, self.numbers, self._inverse, changes)

    def inverse_products(self, changes: np.ndarray) -> np.ndarray:
        """tr(H⁻¹ dH_k H⁻¹ dH_l) for each pair of `changes` (directions, entries). It runs on the host."""
        return _in_numpy(_inverse_products, self.plan, self.numbers, self._inverse, changes)

    @cached_property
    def _inverse(self) -> Array:
        return _sweep(_invert, (self.plan.storage,), self.plan, self.numbers)


def factorize(plan: Plan, values: Array) -> Factor:
    """Factorize the symmetric part of the matrix with `values` at the planned entries; repeated entries add up.

    So give both triangles, or one with the entries off the diagonal doubled.
    """
    return Factor(plan, _sweep(_factorize, (plan.storage + 1,), plan, values))


def _sweep(function: Callable[..., Array], shape: tuple[int, ...], plan: Plan, *arrays: Array) -> Array:
    """Run a pass over the factor, whose result has `shape`.

    Under a trace, a plan of many batches would be slow to compile, so its pass is handed back to NumPy.
    """
    if not is_traced(plan.places, *arrays):
        return _in_numpy(function, plan, *map(np.asarray, arrays))
    if len(plan.batches) <= policy().most_compiled_batches:
        return function(plan, *arrays)
    return on_host(_in_numpy, shape, jax.tree_util.Partial(function), plan, *arrays)


def _in_numpy(function: Callable[..., Array], plan: Plan, *arrays: Array) -> Array:
    reserve(plan.storage)
    with np.errstate(all="ignore"), blas_threads(plan.widest, plan.storage <= NEVER_THREADED):
        return function(plan, *arrays)


def _factorize(plan: Plan, values: Array) -> Array:
    """Eliminate the batches in order. Gives `Factor.numbers`."""
    xp, logdet = namespace(plan.places, values), 0.0
    work = add_at(add_at(xp.zeros(plan.storage + 1), plan.places, values / 2), plan.padding, xp.array(0.5))
    for batch in plan.batches:
        square, below = batch.blocks(work)
        if plan.negative and batch is plan.batches[-1]:
            block_logdet, inverse = indefinite_inverse((square + square.mT)[0], plan.negative)
            work = _write(batch, work, batch.first_entry, inverse[None])
        else:
            root = inverse_root(square + square.mT)
            block_logdet = -2 * xp.log(root.diagonal(0, -2, -1)).sum()
            whitened = _product(batch, below, root)
            blocks = _product(batch, root, root.mT), _product(batch, whitened, root.mT)
            work = _write(batch, work, batch.first_entry, *blocks)
            work = _subtract(plan, batch, work, whitened, whitened)
        logdet += block_logdet
        if xp is np and np.isnan(logdet):
            return np.full_like(work, np.nan)
    return set_from(work, plan.storage, xp.reshape(logdet, 1))


def _solve(plan: Plan, factor: Array, sides: Array) -> Array:
    """Substitute forward through the batches, and then backward."""
    x = add_at(namespace(plan.places, factor, sides).zeros((*sides.shape[:-1], plan.length)), plan.slots, sides)

    def parts(batch: FrontBatch) -> tuple[Array, ...]:
        """The batch's part of x, the slots that it reaches, A⁻¹, and the rows of U for those slots and the border."""
        rows = batch.flat(batch.view(plan.rows, batch.first_row, batch.reach + batch.border, 1)[:, : batch.reach])
        inverse, multipliers = batch.blocks(factor)
        at_pivots = batch.view(x, batch.first_pivot, batch.width, 1)
        return at_pivots, rows, inverse, multipliers[:, : batch.reach], _side_by_side(multipliers[:, batch.reach :])

    # Every front reaches all of the border, so that part of a batch is one matrix product.
    border = slice(plan.length - 1 - plan.border, plan.length - 1)
    for batch in plan.batches:
        at_pivots, rows, _, multipliers, to_border = parts(batch)
        if batch.border:
            x = set_from(x, border.start, x[..., border] - _side_by_side(at_pivots.mT)[..., 0, :] @ to_border.T)
        if batch.reach:
            x = add_at(x, rows, batch.flat(_product(batch, multipliers, -at_pivots)))
    for batch in reversed(plan.batches):
        at_pivots, rows, inverse, multipliers, to_border = parts(batch)
        at_pivots = _product(batch, inverse, at_pivots)
        if batch.border:
            at_pivots -= (x[..., border] @ to_border).reshape(*x.shape[:-1], batch.width, batch.fronts).mT[..., None]
        if batch.reach:
            at_pivots -= _product(batch, multipliers.mT, batch.view(gather(x, rows), 0, batch.reach, 1))
        x = _write(batch, x, batch.first_pivot, at_pivots)
    return gather(x, plan.slots)


def _correlate(plan: Plan, factor: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Draw each front given the later ones, x: it has mean -U'x and covariance A⁻¹."""
    x, batches = np.zeros_like(noise), plan.batches[: -1 if plan.negative else None]
    squares = (batch.blocks(factor)[0] for batch in batches)
    roots = [np.sqrt(square) if square.shape[-1] == 1 else np.linalg.cholesky(square) for square in squares]
    if plan.negative:
        x[..., plan.batches[-1].first_pivot : -1] = _constrained_border(plan, factor, roots, noise)
    for batch, root in zip(batches[::-1], roots[::-1], strict=True):
        multipliers = batch.blocks(factor)[1]
        at_pivots = _product(batch, root, batch.view(noise, batch.first_pivot, batch.width, 1))
        rows = plan.rows[batch.first_row : batch.first_row + batch.fronts * multipliers.shape[-2]]
        at_pivots -= _product(batch, multipliers.mT, batch.view(gather(x, rows), 0, multipliers.shape[-2], 1))
        x = _write(batch, x, batch.first_pivot, at_pivots)
    return gather(x, plan.slots)


def _constrained_border(plan: Plan, factor: np.ndarray, roots: list[np.ndarray], noise: np.ndarray) -> np.ndarray:
    """The border's draw where the last unknowns are multipliers λ, so that its covariance R J R' is indefinite.

    J holds signs. The whole matrix M has the inverse S J S', and a draw S n meets the constraints if the rows of M S n
    for λ are zero: (S⁻¹ e_λ)' J n = 0. That settles the noise in R's negative directions, given all the rest.
    """
    last, count = plan.batches[-1], plan.negative
    scale = _equilibration(inverse := last.blocks(factor)[0][0])
    values, vectors = np.linalg.eigh(inverse * scale * scale[:, None])
    root, places = vectors * np.sqrt(abs(values)) / scale[:, None], plan.slots[-count:] - last.first_pivot
    normals, border = (vectors / np.sqrt(abs(values)) * scale[:, None])[places].T, noise[..., last.first_pivot : -1]
    misfit = border[..., count:] @ normals[count:]
    for batch, of_pivots in zip(plan.batches, roots, strict=False):
        to_multipliers = batch.blocks(factor)[1][:, batch.reach + places].mT
        at_pivots = batch.view(noise, batch.first_pivot, batch.width, 1)[..., 0]
        misfit += np.tensordot(at_pivots, np.linalg.solve(of_pivots, to_multipliers), 2)
    return np.concatenate([misfit @ np.linalg.inv(normals[:count]), border[..., count:]], -1) @ root.T


def _invert(plan: Plan, factor: Array) -> Array:
    """The inverse wherever the factor has an entry, by the recursion of Takahashi, Fagan and Chen (1973).

    With Z the inverse on a front's later rows, its block below the pivots is -Z U, and its square block A⁻¹ + U'Z U.
    """
    inverse = factor[:-1].copy()
    for batch in reversed(plan.batches):
        if batch.reach + batch.border:
            square, multipliers = batch.blocks(factor)
            below = _times_later(plan, batch, inverse, -multipliers)
            inverse = _write(batch, inverse, batch.first_entry, square - _product(batch, multipliers.mT, below), below)
    return inverse


def _factor_change(plan: Plan, factor: Array, changes: Array, zeros: Array) -> Array:
    """The derivative of the factor along `changes`: each front's d(A⁻¹) and dU. On the host it overwrites `zeros`."""
    work = add_at(zeros, plan.places, changes / 2)
    for batch in plan.batches:
        (pivot, multipliers), (square, below) = batch.blocks(factor), batch.blocks(work)
        square = square + square.mT
        excess = below - _product(batch, multipliers, square)
        below += excess  # in place on the host, where it is overwritten next
        work = _subtract(plan, batch, work, below, multipliers)
        square, excess = -_product(batch, _product(batch, pivot, square), pivot), _product(batch, excess, pivot)
        work = _write(batch, work, batch.first_entry, square, excess)
    return work


def _inverse_products(plan: Plan, factor: np.ndarray, inverse: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """tr(H⁻¹ dH_k H⁻¹ dH_l), which spares most of the backward pass of `_inverse_change`.

    Each front adds tr(A d(A⁻¹)_k A d(A⁻¹)_l) + 2 tr(A dU_k' Z dU_l), where Z is the inverse on its later rows.
    """
    work, total = np.zeros((len(changes), plan.storage)), np.zeros((len(changes),) * 2)
    for change, zeros in zip(changes, work, strict=True):
        _factor_change(plan, factor, change, zeros)
    inner = lambda left, right: left.reshape(len(work), -1) @ right.reshape(len(work), -1).T
    for batch in plan.batches:
        root, (square, moved) = inverse_root(batch.blocks(factor)[0]), batch.blocks(work)
        square = _product(batch, root.mT, _product(batch, square, root))
        total += inner(square, square)
        moved = _product(batch, moved, root)
        if batch.is_panel:  # Z is symmetric, so one triangle gives the other's share as a transpose.
            for panel, pivots, after in _later_panels(plan, batch):
                (among, below), top = panel.blocks(inverse), moved[..., pivots, :]
                total += 2 * inner(top, among @ top + 2 * (below.mT @ moved[..., after, :]))
        elif batch.reach + batch.border:
            total += 2 * inner(moved, _times_later(plan, batch, inverse, moved))
    return (total + total.T) / 2


def _inverse_change(plan: Plan, factor: Array, inverse: Array, changes: Array) -> Array:
    """The derivative of the selected inverse along `changes`: `_factorize` and then `_invert`, differentiated."""
    zeros = namespace(plan.places, factor, changes).zeros((*changes.shape[:-1], plan.storage))
    work = _factor_change(plan, factor, changes, zeros)
    for batch in reversed(plan.batches):
        multipliers, (square, moved) = batch.blocks(factor)[1], batch.blocks(work)
        below = moved
        if batch.reach + batch.border:
            below = -_times_later(plan, batch, work, multipliers) - _times_later(plan, batch, inverse, moved)
            square = square - _product(batch, moved.mT, batch.blocks(inverse)[1])
            square = square - _product(batch, multipliers.mT, below)
        # Read from one triangle alone, the rounding errors would grow as the condition number squared.
        work = _write(batch, work, batch.first_entry, (square + square.mT) / 2, below)
    return gather(work, plan.places)


def _subtract(plan: Plan, batch: FrontBatch, work: Array, left: Array, right: Array) -> Array:
    """Take the symmetric part of left right' from the later rows."""
    if batch.is_panel:
        for panel, pivots, after in _later_panels(plan, batch):
            (square, below), rows = panel.blocks(work), right[..., pivots, :].mT
            lost = left[..., pivots.start :, :] @ rows
            square, lost = square - lost[..., : panel.width, :] / 2, lost[..., panel.width :, :]
            if left is not right:
                lost += right[..., after, :] @ left[..., pivots, :].mT
                lost /= 2
            below -= lost  # in place on the host
            work = _write(panel, work, panel.first_entry, square, below)
            del lost
        return work
    r = batch.reach
    if batch.border:
        last, in_border = plan.batches[-1], _side_by_side(left[..., r:, :])
        # A matrix times its own transpose takes BLAS half the work.
        corner = in_border @ (in_border if left is right else _side_by_side(right[..., r:, :])).mT
        work = _write(last, work, last.first_entry, last.blocks(work)[0] + corner[..., None, :, :] * -0.5)
    among, across = _updates(plan, batch)
    if r:
        left = left * -0.5
        work = add_at(work, among, batch.flat(_product(batch, left[..., :r, :], right[..., :r, :].mT)))
    if r and batch.border:
        both = _product(batch, left[..., r:, :], right[..., :r, :].mT)
        work = add_at(work, across, batch.flat(both + _product(batch, right[..., r:, :], left[..., :r, :].mT)))
    return work


def _times_later(plan: Plan, batch: FrontBatch, inverse: Array, columns: Array) -> Array:
    """The block of `inverse` on each front's later rows, times `columns`."""
    r, b, xp = batch.reach, batch.border, namespace(plan.places, inverse, columns)
    if batch.is_panel:
        parts, carried = list[Array](), xp.zeros(())
        for panel, pivots, after in _later_panels(plan, batch):
            square, below = panel.blocks(inverse)
            top = square @ columns[..., pivots, :] + below.mT @ columns[..., after, :]
            carried = xp.concatenate([top, below @ columns[..., pivots, :]], -2) + carried
            parts.append(carried[..., : panel.width, :].copy())
            carried = carried[..., panel.width :, :]
        return xp.concatenate(parts, -2)
    among, across = _updates(plan, batch)
    if r:
        top = _product(batch, batch.view(gather(inverse, among), 0, r, r), columns[..., :r, :])
        if not b:
            return top
    bottom = plan.batches[-1].blocks(inverse)[0][..., 0, :, :] @ _side_by_side(columns[..., r:, :])
    bottom = bottom.reshape(*bottom.shape[:-1], batch.width, batch.fronts).swapaxes(-1, -2).swapaxes(-2, -3)
    if not r:
        return bottom
    side = batch.view(gather(inverse, across), 0, b, r)
    top = top + _product(batch, side.mT, columns[..., r:, :])
    return xp.concatenate([top, bottom + _product(batch, side, columns[..., :r, :])], -2)


def _later_panels(plan: Plan, batch: FrontBatch) -> Iterator[tuple[FrontBatch, slice, slice]]:
    """Each panel after `batch`, with where its pivots and its later rows lie among the rows below `batch`."""
    for panel in plan.batches:
        if (start := panel.first_pivot - batch.first_pivot - batch.width) >= 0:
            yield panel, slice(start, start + panel.width), slice(start + panel.width, None)


def _updates(plan: Plan, batch: FrontBatch) -> tuple[Array, Array]:
    """The places of the pairs among the rows that the fronts reach, and between those and the border."""
    middle = batch.first_update + batch.fronts * batch.reach**2
    end = middle + batch.fronts * batch.reach * batch.border
    return plan.updates[batch.first_update : middle], plan.updates[middle:end]


def _side_by_side(matrices: Array) -> Array:
    """Join the fronts' matrices, from (..., fronts, rows, k) to (..., rows, k * fronts)."""
    size = matrices.shape[-3] * matrices.shape[-1]
    return matrices.swapaxes(-3, -2).swapaxes(-2, -1).reshape(*matrices.shape[:-3], matrices.shape[-2], size)


def _product(batch: FrontBatch, left: Array, right: Array) -> Array:
    """The matrix product for each front. Narrow fronts are quicker without BLAS."""
    if not batch.is_narrow:
        return left @ right
    if left.shape[-1] == 1:
        return left * right
    if is_traced(left, right):
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return np.einsum("...ij,...jk->...ik", left, right)


def inverse_root(matrices: Array) -> Array:
    """The upper triangular W with W W' the inverse of each of `matrices` (n, k, k), or NaN."""
    xp, size = namespace(matrices), matrices.shape[-1]
    if size == 1:
        return 1 / xp.sqrt(xp.where(matrices > 0, matrices, np.nan))
    if size <= NARROW or xp is not np:
        return linalg.inverse_root(matrices.transpose(1, 2, 0)).transpose(2, 0, 1)
    if size <= LARGEST_INVERTED:
        try:
            return np.linalg.inv(np.linalg.cholesky(matrices).mT)
        except np.linalg.LinAlgError:
            return np.full_like(matrices, np.nan)
    half, root = size // 2, np.zeros_like(matrices)
    root[:, :half, :half] = head = inverse_root(matrices[:, :half, :half])
    whitened = matrices[:, half:, :half] @ head
    root[:, half:, half:] = tail = inverse_root(matrices[:, half:, half:] - whitened @ whitened.mT)
    root[:, :half, half:] = -head @ (whitened.mT @ tail)
    return root


def root_and_inverse(matrix: Array) -> tuple[Array, Array]:
    """The Cholesky factor L of one matrix and the inverse of L', or NaN.

    `inverse_root` eliminates with explicit inverses, which fails on a matrix as near singular as a smooth field's.
    """
    if (xp := namespace(matrix)) is not np:
        return xp.linalg.cholesky(matrix), inverse_root(matrix[None])[0]
    try:
        root = np.linalg.cholesky(matrix)
        return root, _inverse_of_upper(root.T)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan), np.full_like(matrix, np.nan)


def _inverse_of_upper(upper: np.ndarray) -> np.ndarray:
    if len(upper) <= LARGEST_INVERTED:
        return np.linalg.inv(upper)
    half, inverse = len(upper) // 2, np.zeros(upper.shape)
    inverse[:half, :half] = head = _inverse_of_upper(upper[:half, :half])
    inverse[half:, half:] = tail = _inverse_of_upper(upper[half:, half:])
    inverse[:half, half:] = -(head @ upper[:half, half:]) @ tail
    return inverse


def indefinite_inverse(matrix: Array, negative: int) -> tuple[Array, Array]:
    """The log-determinant and the inverse. The first is NaN unless exactly `negative` eigenvalues are negative.

    Equilibration keeps the eigenvalues' signs, whatever the units.
    """
    xp, scale = namespace(matrix), _equilibration(matrix)
    scaled = matrix * scale * scale[:, None]
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(scaled), scaled, 0))
    is_right = (xp.sign(values) == np.where(np.arange(len(matrix)) < negative, -1, 1)).all()
    logdet, vectors = xp.log(abs(values)).sum() - 2 * xp.log(scale).sum(), scale[:, None] * vectors
    return xp.where(is_right, logdet, np.nan), vectors / values @ vectors.T


def _equilibration(matrix: Array) -> Array:
    """The factors for a symmetric matrix's rows and columns that bring the largest entry of each near 1."""
    scale = np.ones(len(matrix))
    for _ in range(10):
        scale = scale / namespace(matrix).sqrt(abs(matrix * scale * scale[:, None]).max(0))
    return scale


def _write(batch: FrontBatch, flat: Array, start: int, *blocks: Array) -> Array:
    """Store `blocks`, each with a matrix for every front, one after another in `flat` from `start` on."""
    for block in blocks:
        if block.size and is_traced(flat, block):
            flat = set_from(flat, start, batch.flat(block))
        elif block.size:
            batch.view(flat, start, *block.shape[-2:])[:] = block
        start += batch.fronts * block.shape[-2] * block.shape[-1]
    return flat
