"""A linear mixed model of one grouping factor, reduced to cross-products, so that a step never sees the rows.

Each level has q effects with covariance Ψ = ΛΛ', over sigma², so its block of V is I + ZΨZ'. Decompose the level's
design as Z = QR, and let C = Q'[X y] and M = I + RΨR', which is q x q. Summing over the levels,

    log det V = Σ log det M    and    [X y]'V⁻¹[X y] = (the cross-product of what Q leaves of [X y]) + Σ C'M⁻¹C.

The terms only add, so nothing cancels when the levels differ by far more than the rows within them.

In a level, let T = Z'V⁻¹Z = R'M⁻¹R and U = Z'V⁻¹[X y] = R'M⁻¹C. To second order, a change D in Ψ adds

    tr(TD) - tr(TDTD) / 2  to the log-determinant,    and    U'DTDU - U'DU  to the Gram matrix.

So the derivatives in Ψ take one pass over the levels, however many parameters there are.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.coded import Coded, Matrix
from jaxmle.numerics.linalg import diagonal, gram_of, identity, inverse_root, matmul, transpose
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.effects.penalized_effects import DenseQR
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.gaussian import GramExpansion

# Below this share of its sum of squares, what a column varies within levels is rounding error.
_CONSTANT = 1e-12
# Below this share of the response's size, so is a residual.
_EXACT = 2e-15


@pytree()
class Reduced:
    """A `GramSource` for one response.

    `fronts` (q, q + p + 1, levels) holds R and C side by side. `corner` (p + 1, p + 1) is the cross-product of what Q
    leaves of [X y].
    """

    fronts: Array
    corner: Array

    def expand(self, z: Array, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates `z`."""
        xp, q, width = namespace(z, self), len(self.fronts), len(self.corner)
        if not q:
            return GramExpansion(0.0, self.corner, np.zeros(0), np.zeros((0, width, width)), lambda _: np.zeros((0, 0)))
        jet = prior.roots[0].jet
        root, root_slopes = jet.value.reshape(q, q), jet.slopes.reshape(-1, q, q)
        scaled = matmul(self.fronts[:, :q], root[..., None])
        whitener = inverse_root(identity(scaled) + matmul(scaled, transpose(scaled)))
        whitened = matmul(transpose(whitener), self.fronts)
        gram = self.corner + sum(row[q:] @ row[q:].T for row in whitened)
        T = matmul(transpose(whitened[:, :q]), whitened[:, :q])
        U = matmul(transpose(whitened[:, :q]), whitened[:, q:])
        T, flat = T.reshape(q * q, -1), U.reshape(q * width, -1)
        T_total, outer = T.sum(-1), flat @ flat.T
        outer = outer.reshape(q, width, q, width).swapaxes(1, 2).reshape(q * q, width * width)
        half = root_slopes @ root.T
        changes = (half + half.mT).reshape(-1, q * q)  # of Ψ = ΛΛ', along each coordinate

        def curvature(weights: Array) -> Array:
            spread = matmul(weights @ U, transpose(U)).reshape(q * q, -1)
            hessian = ((2 * spread - T) @ T.T).reshape(q, q, q, q).transpose(0, 2, 1, 3).reshape(q * q, q * q)
            slope = (T_total - outer @ weights.ravel()).reshape(q, q)
            # Ψ is quadratic in Λ, and Λ may be curved in the coordinates. Each adds a term in the slope.
            total = (
                changes @ hessian @ changes.T
                + 2 * (slope @ root_slopes).reshape(-1, q * q) @ root_slopes.reshape(-1, q * q).T
            )
            return total + jet.curvature((2 * slope @ root).ravel()) if jet.curvature else total

        logdet = -2 * xp.log(diagonal(whitener)).sum()
        return GramExpansion(logdet, gram, changes @ T_total, -(changes @ outer).reshape(-1, width, width), curvature)


class ReducedResponses(NamedTuple):
    """What the reduction needs of some responses. Each is first replaced by its residuals from a rough fit."""

    shift: np.ndarray  # coefficients near the estimates, in shape (responses, p)
    residuals: np.ndarray  # y - X @ shift, in shape (rows, responses)
    coordinates: np.ndarray  # Q' times the residuals, in shape (q, levels, responses)
    cross: np.ndarray  # X' times what Q leaves of the residuals, in shape (p, responses)
    squares: np.ndarray  # the sum of squares of what Q leaves, in shape (responses,)
    is_exact: np.ndarray  # whether the model leaves no residual, so that the likelihood is unbounded


class Reduction:
    """The part of the reduction that all responses share, from the design `fixed` (rows, p) and the factor's `levels`.

    Both have their rows weighted already. `within_values` and `within_vectors` are the eigenvalues and eigenvectors of
    the cross-product of what Q leaves of X, without the directions in which X does not vary within levels.
    """

    def __init__(self, fixed: Matrix, levels: LevelQR | Rotation | DenseQR) -> None:
        self.fixed, self.levels = fixed, levels
        if isinstance(fixed, Coded):  # Counting rounds in proportion to the columns' sizes before they are rotated.
            unrotated, rotation = fixed.unrotated_gram(), fixed.rotation
            self.gram = rotation.T @ unrotated @ rotation
            sizes = self.gram + rotation.T * (unrotated.diagonal() / 100) @ rotation
        else:
            self.gram = sizes = gram_of(fixed)
        explained = levels.coordinates(fixed)
        self.fronts = np.concatenate([levels.triangle.mT, explained.mT], 1)
        explained = explained.reshape(len(explained) * levels.count, fixed.shape[1])
        values, vectors = np.linalg.eigh(self.gram - explained.T @ explained)
        varies = values > _CONSTANT * (sizes @ vectors * vectors).sum(0)
        self.within_values, self.within_vectors = values[varies], vectors[:, varies]

    def responses(self, y: np.ndarray) -> ReducedResponses:
        """Reduce each column of `y` (rows, responses), which must be finite."""
        size, shift = _squares(y), np.linalg.solve(self.gram, self.fixed.T @ y)
        y = np.subtract(y, fitted := self.fixed @ shift, out=fitted)
        coordinates, cross, squares = self._within(y)

        # Where the levels differ far more than the rows within them, least squares misses the slopes by enough to
        # swamp the residual. The regression within levels does not.
        step = self.within_vectors @ (self.within_vectors.T @ cross / self.within_values[:, None])
        dof_within = len(y) - self.levels.rank - len(self.within_values)
        if dof_within > 0 and (is_poor := (step * cross).sum(axis=0) > 0.9 * squares).any():
            shift, y = shift + step * is_poor, y - self.fixed @ (step * is_poor)
            coordinates, cross, squares = self._within(y)
        is_exact = is_rounding(squares if dof_within > 0 else _squares(y), size, len(y))
        return ReducedResponses(shift.T, y, coordinates, cross, squares, is_exact)

    def reduced(self, responses: ReducedResponses, scale: np.ndarray, within: np.ndarray | None = None) -> Reduced:
        """The source for the responses, each divided by its `scale`. Its arrays have a first axis of responses.

        `within` replaces the cross-product of what Q leaves of X.
        """
        within = (self.within_vectors * self.within_values) @ self.within_vectors.T if within is None else within
        last = np.vstack([responses.cross / scale, responses.squares / scale**2])
        corner = np.concatenate([_append(within, last[:-1], -1), last.T[:, None]], axis=1)
        return Reduced(_append(self.fronts, responses.coordinates / scale, -2), corner)

    def _within(self, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """Q'y, and the products of what Q leaves of y with X and with itself."""
        coordinates, residual = self.levels.split(y)
        return (
            coordinates,
            self.within_vectors @ (self.within_vectors.T @ (self.fixed.T @ residual)),
            _squares(residual),
        )


def is_rounding(squares: np.ndarray, size: np.ndarray, rows: int) -> np.ndarray:
    """Whether residual sums of `squares` are only the rounding errors of responses whose sums of squares are `size`."""
    return squares <= _EXACT**2 * size * max(1, np.log(rows)) ** 2


def _squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("nm,nm->m", columns, columns)


def _append(design: np.ndarray, column: np.ndarray, axis: int) -> np.ndarray:
    """A copy of `design` for each response, with that response's `column` last along `axis`."""
    column = np.expand_dims(np.moveaxis(column, -1, 0), axis)
    shape = np.add((len(column), *design.shape), np.eye(column.ndim, dtype=int)[axis])
    return np.concatenate([np.broadcast_to(design, (len(column), *design.shape)), column], axis, np.empty(shape))
