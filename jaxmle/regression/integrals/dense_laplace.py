"""Laplace's approximation for a regression whose effects add up to a dense normal vector, as a field's do.

Let f be that vector, with an entry for each cell and the covariance K. Let ψ(f, z) be the rows' log-density, and W =
-ψ_ff, which is diagonal. At the mode, f = Ka with a = ψ_f, and the approximation is

    ψ - a'f / 2 - D / 2,    where D = log det(I + KW) = log det C + Σ log W,    and C = K + W⁻¹.

So C plays the part of a normal response's covariance, and K is never inverted. With P = C⁻¹, let M = W⁻¹P = (I + KW)⁻¹.
Then S = MK is the covariance of f given the data, and s is its diagonal. Write a subscript k for a derivative in a
coordinate. The mode moves along f_k = M (K_k a + K ψ_fk), and with it a_k = ψ_fk - W f_k, and W_k. The gradient is

    ψ_k + a'K_k a / 2 - D_k / 2,    where D_k = <P, K_k> + s'W_k.

The Hessian is ψ_kl + ψ_kf f_l + a_l'K_k a + a'K_kl a / 2 - D_kl / 2. With d_k the diagonal of M K_k M',

    D_kl = <P, K_kl> - tr(P K_k P K_l) + d_k'W_l + d_l'W_k - W_k'(S * S) W_l + s'W_kl.

W_kl needs the second derivative of the mode, f_kl = M (K_kl a + K_k a_l + K_l a_k + K ψ_f''), where two primes stand
for the second derivative along the straight paths k and l. It enters only through v = M' (s ψ_fff / 2), so one solve
serves every pair.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import pytree
from jaxmle.objective.dense_normal import DenseNormal, library_of, with_diagonal
from jaxmle.objective.rows import Rows, consecutive, summed
from jaxmle.regression.effects.dense_covariance import DenseBlock, MatrixJet
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.integrals.laplace import Modes, aux_at_zero
from jaxmle.solver.mode import CONVERGED, UNREADABLE
from jaxmle.solver.newton import Point

_MOST_TRIALS = 400
# On the way to the maximum, a mode within this decrement will do.
_ROUGH = 1e-9
# A cell with no information gets this much, so that W has an inverse. Its size affects no digit.
_LEAST_WEIGHT = 1e-100


@pytree("direction")
class DenseLaplace:
    """The approximate log-likelihood of one response, as an objective for Newton's method.

    The effects add to the predictor numbered `direction` of the `rows`. The modes in `aux` are those of f.
    """

    rows: Rows
    blocks: Sequence[DenseBlock]
    direction: int

    def first_aux(self, z: np.ndarray, axes: np.ndarray) -> Aux:
        return aux_at_zero(z, axes, sum(block.size for block in self.blocks))._replace(rounding=np.zeros(z.shape[1:]))

    def evaluate(self, z: np.ndarray, aux: Aux) -> Point:
        """The value, gradient and Hessian at `z`. They are NaN if no mode is found."""
        return self._evaluate(z, aux, True, CONVERGED)

    def approximate(self, z: np.ndarray, aux: Aux, is_rough: bool) -> Point:
        """The same with the average information in place of the Hessian."""
        return self._evaluate(z, aux, False, _ROUGH if is_rough else CONVERGED)

    def _evaluate(self, z: np.ndarray, aux: Aux, is_exact: bool, tolerance: float) -> Point:
        last, parts = aux.inner, []
        start = last.u + np.clip((z - last.z) @ last.path, -2, 2)
        spans = consecutive(block.size for block in self.blocks)
        with blas_threads(max(map(len, spans))):
            for block, rows, span in zip(self.blocks, self._rows_by_block, spans, strict=True):
                field = _Field(rows, block.cells, self.direction, z, block.at(z, aux.axes))
                if (mode := field.mode(start[span], tolerance)) is None:
                    return Point.undefined(len(z), aux)
                parts.append(field.expansion(mode, is_exact))
        value, gradient, hessian, fit_gradient, rounding, modes, paths = zip(*parts, strict=True)
        modes = Modes(np.concatenate(modes), z, np.hstack(paths), last.covariance)
        new = Aux(aux.axes, np.sum(fit_gradient, 0), modes, np.sum(rounding))
        return Point(np.sum(value), np.sum(gradient, 0), np.sum(hessian, 0), new)

    @cached_property
    def _rows_by_block(self) -> list[Rows]:
        return [self.rows.take(block.rows, len(block.rows)) for block in self.blocks]


class _Trial(NamedTuple):
    """A point in the search for the mode, with f = Ka. `normal` is C there, once it is known."""

    a: np.ndarray
    f: np.ndarray
    value: float  # of ψ - a'f / 2
    slope: np.ndarray  # ψ_f
    weights: np.ndarray  # the diagonal of W
    normal: DenseNormal | None = None


class _Field:
    """One block at the coordinates `z`, where its cells have the `covariance` K."""

    def __init__(self, rows: Rows, cells: np.ndarray, direction: int, z: np.ndarray, covariance: MatrixJet) -> None:
        self.rows, self.cells, self.direction, self.size, self.covariance = rows, cells, direction, len(z), covariance
        self._etas = rows.predictors(z)

    def mode(self, guess: np.ndarray, tolerance: float) -> _Trial | None:
        """Newton's method with a line search, until the decrement is below `tolerance`. None if it finds no mode."""
        K, zeros = self.covariance.value, 0 * guess
        if not np.isfinite(K.diagonal()).all():
            return None
        # No a is known for the guess. So the first step is taken from there, and kept if it does better than zero.
        here = self._trial(zeros, zeros)
        if guess.any() and np.isfinite((near := self._trial(zeros, guess)).value):
            a = self._normal(near.weights)[0].solve(guess + near.slope / near.weights)
            here = (
                ahead if (ahead := self._trial(a, self._times(a))).value > here.value or np.isnan(here.value) else here
            )
        last, fraction = np.inf, 1.0
        for _ in range(_MOST_TRIALS):
            if here.normal is None:
                (normal, weights), gradient = self._normal(here.weights), here.slope - here.a
                here, step = here._replace(normal=normal), normal.solve(gradient / weights)
                change = self._times(step)
                if not np.isfinite((decrement := gradient @ change) + here.value):
                    return None
                if decrement < tolerance or UNREADABLE > decrement > last / 2:  # The second is rounding noise.
                    return here if weights is here.weights else None
                last = decrement
            trial = self._trial(here.a + fraction * step, here.f + fraction * change)
            noise = UNREADABLE + 1e-13 * abs(here.value)
            if trial.value - here.value > 0.1 * fraction * decrement - noise:
                here, fraction = trial, min(1.0, 4 * fraction)
            else:
                fraction /= 4
        return None

    def expansion(self, mode: _Trial, is_exact: bool) -> tuple[np.ndarray | float, ...]:
        """The value, gradient and Hessian; a'K_k a / 2; the value's likely rounding error; and f with its slopes."""
        (a, f, value, _, weights, normal), K, rows, size = mode, self.covariance.value, self.rows, self.size
        assert normal is not None
        xp, by_row, zeros = library_of(K), rows.derivatives(self._predictors(f)), np.zeros(rows.count)
        changes, directions = rows.changes(np.eye(size)), range(len(rows.spans))

        def derivative(order: int, *others: int) -> np.ndarray:
            """Each row's derivative of that order in f, and further in some directions."""
            return by_row.get(tuple(sorted((self.direction,) * order + others)), zeros)

        def along(order: int) -> np.ndarray:
            """The change of ψ's derivative of that order in f, along each coordinate."""
            return summed(self.cells, sum((derivative(order, d) * changes[d] for d in directions), zeros), len(f))

        mixed, moved = along(1), normal.slopes_times(a)  # ψ_fk and K_k a
        of_mixed = normal.solve(self._times(mixed)) / weights
        path = of_mixed + normal.solve(moved) / weights
        changes[self.direction] = changes[self.direction] + path[:, self.cells]
        weight_slopes, variances = -along(2), np.asarray(xp.vecdot(normal.precision, K)) / weights
        value -= (normal.logdet + np.log(abs(weights)).sum()) / 2
        fit_gradient = moved @ a / 2
        gradient = rows.gradient(by_row, size) + fit_gradient - (normal.logdet_slopes + weight_slopes @ variances) / 2
        hessian = rows.curvature(by_row, size)
        if is_exact:
            adjoint = normal.solve(variances * summed(self.cells, derivative(3), len(f)) / weights / 2)  # v
            a_slopes, shrinking = mixed - weights * path, normal.precision / weights[:, None]  # a_k and M
            diagonals = np.zeros_like(path)
            for k, relative in normal.relative_slopes.items():
                diagonals[k] = xp.vecdot(relative, shrinking) / weights
            crossed = 2 * normal.slopes_times(adjoint) @ a_slopes.T - diagonals @ weight_slopes.T
            hessian += mixed @ path.T + moved @ a_slopes.T + crossed
            hessian += (normal.traces + np.asarray(weight_slopes @ xp.square(shrinking @ K)) @ weight_slopes.T) / 2
            hessian += self.covariance.curvature(xp.outer(a / 2 + adjoint, a) - normal.precision / 2)
            halves, shifts = variances[self.cells] / 2, self._times(adjoint)[self.cells]
            for d, e in product(directions, directions):
                bends = halves * derivative(2, d, e) + shifts * derivative(1, d, e)
                hessian += changes[d] * bends @ np.broadcast_to(changes[e], (size, rows.count)).T
        else:
            hessian += mixed @ of_mixed.T - normal.products(moved) / 2
        return value, gradient, (hessian + hessian.T) / 2, fit_gradient, normal.rounding, f, path

    def _times(self, vectors: np.ndarray) -> np.ndarray:
        """K times each of the `vectors`, on the host."""
        return np.asarray(vectors @ self.covariance.value)

    def _predictors(self, f: np.ndarray) -> list[np.ndarray]:
        return [eta + f[self.cells] if d == self.direction else eta for d, eta in enumerate(self._etas)]

    def _trial(self, a: np.ndarray, f: np.ndarray) -> _Trial:
        wanted, zeros = [(self.direction,) * order for order in range(3)], np.zeros(self.rows.count)
        by_row = self.rows.derivatives(self._predictors(f), wanted)
        slope, second = (np.bincount(self.cells, by_row.get(index, zeros)) for index in wanted[1:])
        value = by_row[()].sum() - a @ f / 2 + 0 * (slope.sum() + second.sum())
        return _Trial(a, f, value, slope, np.where(abs(second) < _LEAST_WEIGHT, _LEAST_WEIGHT, -second))

    def _normal(self, weights: np.ndarray) -> tuple[DenseNormal, np.ndarray]:
        """C for these weights, if K⁻¹ + W is definite; or else for their sizes, which still give a step uphill.

        That is so if C has as many negative eigenvalues as W. The weights that were used come second.
        """
        matrix = with_diagonal(self.covariance.value.copy(), self.covariance.value.diagonal() + 1 / weights)
        normal = DenseNormal(matrix, self.covariance.slopes, negative := int((weights < 0).sum()))
        return self._normal(abs(weights)) if negative and np.isnan(normal.logdet) else (normal, weights)
