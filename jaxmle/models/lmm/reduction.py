"""The pass over the rows: cross-products of the designs, then of any number of responses."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.layout import Layout
from jaxmle.models.lmm.levels import LevelQR, by_level
from jaxmle.models.lmm.start import moment_start
from jaxmle.models.mixed.factors import Factor, arrange, parents, spread_all
from jaxmle.numerics.blocked import BlockMatrix, Remainder, analyse

# Below this share of its sum of squares, what a column varies within levels is rounding error.
_CONSTANT = 1e-12
# Below this share of the response's size, so is a residual.
_EXACT = 2e-15


class Responses(NamedTuple):
    """With a leading axis of responses. Each is reduced as `(y - X @ shift) / scale`, and has a start."""

    fronts: np.ndarray
    side: np.ndarray
    corner: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    theta: np.ndarray
    exact: np.ndarray  # The model leaves it no residual, so its likelihood is unbounded.


class Reduction:
    """The designs' part of the reduced data. `weights` should have a mean of 1, so that theta has no units."""

    def __init__(self, fixed: np.ndarray, factors: Sequence[Factor], weights: np.ndarray | None) -> None:
        nrows, p = fixed.shape
        nested, crossed = arrange(factors)
        self.factors = [*nested, *crossed]
        self.layout = Layout(tuple(f.widths for f in self.factors), tuple(f.count for f in self.factors))
        self.row_scale = None if weights is None else np.sqrt(weights)
        self.fixed = self._weighted(fixed)
        self.gram = _gram(self.fixed)
        self.levels = [LevelQR(factor, self.row_scale, explicit=len(factors) > 1) for factor in self.factors]
        nothing = Factor("", np.zeros(nrows, np.int32), 1, ())
        self.first = first = self.levels[0] if nested else LevelQR(nothing, None, explicit=True)

        # A column for each ancestor's effect, split into what the first factor explains and what it leaves.
        ancestors = np.vstack([np.empty((0, nrows)), *(factor.columns(self.row_scale) for factor in nested[1:])]).T
        explained, left = first.split(ancestors) if nested[1:] else (first.triangle[..., :0], ancestors)
        left = left * (_squares(left) > _CONSTANT**2 * _squares(ancestors))
        self.left = first.factor.spread(left.T)
        fixed_part = first.coordinates(self.fixed)
        q, path = first.factor.width, first.factor.width + left.shape[1]
        fronts = np.zeros((path, path + p, first.factor.count))
        fronts[:q, :q], fronts[:q, q:path], fronts[:q, path:] = first.triangle.mT, explained.mT, fixed_part.mT
        if nested[1:]:
            fronts[q:, q:] = by_level(self.left, first.factor.count, np.hstack([left, self.fixed])).mT

        fixed_part = fixed_part.reshape(first.factor.size, p)
        values, vectors = np.linalg.eigh(self.gram - fixed_part.T @ fixed_part)
        varies = values > _CONSTANT * np.einsum("ak,ab,bk->k", vectors, self.gram, vectors)
        self.within_values, self.within_vectors = values[varies], vectors[:, varies]
        corner = (self.within_vectors * self.within_values) @ self.within_vectors.T

        self.crossed = spread_all(crossed, nrows, self.row_scale)
        size, entries = self.crossed.shape[0], self.crossed.tocoo()
        keys = first.factor.codes[entries.col].astype(np.int64) * size + entries.row
        keys, link = np.unique(keys, return_inverse=True)
        links = np.zeros((len(fronts), len(keys)))
        for target, column in zip(links, (*first.columns, *left.T), strict=True):
            target += np.bincount(link, column[entries.col] * entries.data, len(keys))
        chain = [parents(inner, outer) for inner, outer in pairwise(nested)]
        self.tiers = analyse(chain, [f.count for f in nested], [f.width for f in nested], keys, size)

        border, side = np.zeros((0, 0)), np.zeros((0, p))
        if crossed:
            projected = first.spread.tocsr() @ self.crossed.T
            border = (self.crossed @ self.crossed.T).toarray() - (projected.T @ projected).toarray()
            side = self.crossed @ self.fixed - projected.T @ fixed_part
        self.matrix = BlockMatrix(fronts, links, Remainder(border, side, corner))

    @property
    def sampling(self) -> np.ndarray:
        """For each effect, the variance with which an average level measures it, over sigma^2."""
        return np.repeat(
            [f.count / len(self.fixed) for f in self.factors], np.array([f.width for f in self.factors], int)
        )

    @cached_property
    def is_even(self) -> bool:
        """Whether all the levels of each factor measure every combination of its effects about equally well."""
        triangles = (np.moveaxis(level.triangle, 1, 0) for level in self.levels)
        return all(each.max() < 3 * each.min() for each in (np.linalg.eigvalsh(R.mT @ R) for R in triangles))

    def reduced(self, fronts: Any, side: Any, corner: Any, reml: bool) -> Reduced:
        """The likelihood's data. The method is a number, so that REML and ML share a program."""
        matrix = BlockMatrix(fronts, self.matrix.links, Remainder(self.matrix.remainder.border, side, corner))
        numbers = np.float64(len(self.fixed)), np.float64(reml)
        return Reduced(self.layout, self.tiers, matrix, np.eye(self.layout.size), *numbers)

    def responses(self, values: np.ndarray) -> Responses:
        """Reduces each row of `values`, which must be finite."""
        y = self._weighted(values.T)
        size = _squares(y)
        shift = np.linalg.solve(self.gram, self.fixed.T @ y)
        y = np.subtract(y, fitted := self.fixed @ shift, out=fitted)
        own, residual, cross, squares = self._within(y)

        # Where the levels differ far more than the rows within them, least squares misses the slopes by enough to
        # swamp the residual. The regression within levels does not.
        step = self.within_vectors @ (self.within_vectors.T @ cross / self.within_values[:, None])
        free = len(y) - self.first.rank - len(self.within_values)
        if free > 0 and (poor := (step * cross).sum(axis=0) > 0.9 * squares).any():
            shift, y = shift + step * poor, y - self.fixed @ (step * poor)
            own, residual, cross, squares = self._within(y)

        exact = (squares if free > 0 else _squares(y)) <= _EXACT**2 * size * max(1, np.log(len(y))) ** 2
        variance, axes, theta = moment_start(self.layout, self.levels, y, (own, squares), len(self.within_values))
        scale = np.sqrt(variance)
        fronts, _, (_, side, within) = self.matrix
        fronts = _append(
            fronts, np.concatenate([own, by_level(self.left, self.first.factor.count, residual)]) / scale, -2
        )
        side = _append(side, self.crossed @ residual / scale, -1)
        last = np.vstack([cross / scale, squares / variance])
        corner = np.concatenate([_append(within, last[:-1], -1), last.T[:, None]], axis=1)
        return Responses(fronts, side, corner, shift.T, scale, axes, theta, exact)

    def _within(self, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """y's coordinates in the first factor, its residual, and the residual's products with X and with itself."""
        own, residual = self.first.split(y)
        cross = self.within_vectors @ (self.within_vectors.T @ (self.fixed.T @ residual))
        return own, residual, cross, _squares(residual)

    def _weighted(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.row_scale is None else columns * self.row_scale[:, None]


def _gram(columns: np.ndarray) -> np.ndarray:
    """BLAS is slow at the symmetric product of a few long columns, and quick at a general one in cache."""
    blocks = np.array_split(columns, 1 + len(columns) // 4096)
    return sum((block.T @ block.copy() for block in blocks), np.zeros(()))


def _squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("nm,nm->m", columns, columns)


def _append(design: np.ndarray, column: np.ndarray, axis: int) -> np.ndarray:
    """A copy of `design` for each response, with that response's `column` last along `axis`."""
    column = np.expand_dims(np.moveaxis(column, -1, 0), axis)
    return np.concatenate([np.broadcast_to(design, (len(column), *design.shape)), column], axis)
