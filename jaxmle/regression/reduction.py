"""A linear mixed model of one grouping factor, reduced to cross-products, so that a step never sees the rows."""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.linalg import diagonal, gram_of, identity, inverse_root, matmul, transpose
from jaxmle.regression.gaussian import Expansion
from jaxmle.regression.levels import LevelQR, Rotation
from jaxmle.regression.prior import Prior

# Below this share of its sum of squares, what a column varies within levels is rounding error.
_CONSTANT = 1e-12
# Below this share of the response's size, so is a residual.
_EXACT = 2e-15


@pytree()
class Reduced:
    """Within each level the design is QR. `fronts` (width, width + p + 1, levels) holds R and Q' [X y].

    `corner` is the cross-product of what Q leaves. So the effects only add to it, and nothing cancels when the levels
    differ by far more than the rows within them.
    """

    fronts: Array
    corner: Array

    def expand(self, z: Array, prior: Prior) -> Expansion:
        """With T = Z'V⁻¹Z and U = Z'V⁻¹[X y] in a level, a change D in the covariance adds tr(TD) - tr(TDTD) / 2 to the
        log det, and U'DTDU - U'DU to the Gram matrix. So the levels are visited once, however many the parameters.
        """
        xp, q, width = namespace(z, self), len(self.fronts), len(self.corner)
        if not q:
            return Expansion(0.0, self.corner, np.zeros(0), np.zeros((0, width, width)), lambda _: np.zeros((0, 0)))
        jet = prior.roots[0].jet
        root, moves = jet.value.reshape(q, q), jet.slopes.reshape(-1, q, q)
        scaled = matmul(self.fronts[:, :q], root[..., None])
        whitener = inverse_root(identity(scaled) + matmul(scaled, transpose(scaled)))
        whitened = matmul(transpose(whitener), self.fronts)
        gram = self.corner + sum(own[q:] @ own[q:].T for own in whitened)
        T, U = (matmul(transpose(whitened[:, :q]), own) for own in (whitened[:, :q], whitened[:, q:]))
        T, flat = T.reshape(q * q, -1), U.reshape(q * width, -1)
        trace, outer = T.sum(-1), flat @ flat.T
        outer = outer.reshape(q, width, q, width).swapaxes(1, 2).reshape(q * q, width * width)
        half = moves @ root.T
        changes = (half + half.mT).reshape(-1, q * q)

        def curvature(weights: Array) -> Array:
            spread = matmul(weights @ U, transpose(U)).reshape(q * q, -1)
            bend = ((2 * spread - T) @ T.T).reshape(q, q, q, q).transpose(0, 2, 1, 3).reshape(q * q, q * q)
            slope = (trace - outer @ weights.ravel()).reshape(q, q)
            total = changes @ bend @ changes.T + 2 * (slope @ moves).reshape(-1, q * q) @ moves.reshape(-1, q * q).T
            return total + jet.curvature((2 * slope @ root).ravel()) if jet.curvature else total

        logdet = -2 * xp.log(diagonal(whitener)).sum()
        return Expansion(logdet, gram, changes @ trace, -(changes @ outer).reshape(-1, width, width), curvature)


class Responses(NamedTuple):
    """With a leading axis of responses, but for `residuals`. Each is reduced as `(y - X @ shift) / scale`."""

    shift: np.ndarray
    residuals: np.ndarray  # of that shift, with the rows first
    coordinates: np.ndarray  # of those in the factor, in shape (width, levels, responses)
    cross: np.ndarray
    squares: np.ndarray  # of what the factor leaves
    is_exact: np.ndarray  # The model leaves it no residual, so its likelihood is unbounded.


class Reduction:
    """The design's part. The rows are weighted already."""

    def __init__(self, fixed: np.ndarray, levels: LevelQR | Rotation) -> None:
        self.fixed, self.levels, self.gram = fixed, levels, gram_of(fixed)
        explained = levels.coordinates(fixed)
        self.fronts = np.concatenate([levels.triangle.mT, explained.mT], 1)
        explained = explained.reshape(len(explained) * levels.count, fixed.shape[1])
        values, vectors = np.linalg.eigh(self.gram - explained.T @ explained)
        varies = values > _CONSTANT * np.einsum("ak,ab,bk->k", vectors, self.gram, vectors)
        self.within_values, self.within_vectors = values[varies], vectors[:, varies]

    def responses(self, y: np.ndarray) -> Responses:
        """For each column of `y`, which must be finite."""
        size, shift = _squares(y), np.linalg.solve(self.gram, self.fixed.T @ y)
        y = np.subtract(y, fitted := self.fixed @ shift, out=fitted)
        own, cross, squares = self._within(y)

        # Where the levels differ far more than the rows within them, least squares misses the slopes by enough to
        # swamp the residual. The regression within levels does not.
        step = self.within_vectors @ (self.within_vectors.T @ cross / self.within_values[:, None])
        free = len(y) - self.levels.rank - len(self.within_values)
        if free > 0 and (poor := (step * cross).sum(axis=0) > 0.9 * squares).any():
            shift, y = shift + step * poor, y - self.fixed @ (step * poor)
            own, cross, squares = self._within(y)
        is_exact = (squares if free > 0 else _squares(y)) <= _EXACT**2 * size * max(1, np.log(len(y))) ** 2
        return Responses(shift.T, y, own, cross, squares, is_exact)

    def reduced(self, responses: Responses, scale: np.ndarray) -> Reduced:
        """With a leading axis of responses."""
        within = (self.within_vectors * self.within_values) @ self.within_vectors.T
        last = np.vstack([responses.cross / scale, responses.squares / scale**2])
        corner = np.concatenate([_append(within, last[:-1], -1), last.T[:, None]], axis=1)
        return Reduced(_append(self.fronts, responses.coordinates / scale, -2), corner)

    def _within(self, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """y's coordinates in the factor, and the products of what they leave with X and with itself."""
        own, residual = self.levels.split(y)
        return own, self.within_vectors @ (self.within_vectors.T @ (self.fixed.T @ residual)), _squares(residual)


def _squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("nm,nm->m", columns, columns)


def _append(design: np.ndarray, column: np.ndarray, axis: int) -> np.ndarray:
    """A copy of `design` for each response, with that response's `column` last along `axis`."""
    column = np.expand_dims(np.moveaxis(column, -1, 0), axis)
    shape = np.add((len(column), *design.shape), np.eye(column.ndim, dtype=int)[axis])
    return np.concatenate([np.broadcast_to(design, (len(column), *design.shape)), column], axis, np.empty(shape))
