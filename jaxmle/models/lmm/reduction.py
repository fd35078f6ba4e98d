"""The pass over the rows: cross-products of the designs, then of any number of responses."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmle.models.lmm.expansion import Reduced
from jaxmle.models.lmm.factors import Factor, arrange, parents, spread_all
from jaxmle.models.lmm.layout import Layout
from jaxmle.models.lmm.levels import LevelQR
from jaxmle.models.lmm.start import moment_start
from jaxmle.numerics.blocked import BlockMatrix, Remainder, analyse

# Below this share of its sum of squares, what a column varies within levels is rounding error.
_CONSTANT = 1e-12
# Below this share of the response's size, so is a residual.
_EXACT = 2e-15


class Response(NamedTuple):
    """A response's column of the reduced data."""

    fronts: Any
    side: Any
    corner: Any


class Responses(NamedTuple):
    """With a leading axis of responses. Each is reduced as `(y - X @ shift) / scale`, and has a start."""

    columns: Response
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
        self.gram = self.fixed.T @ self.fixed
        self.levels = [LevelQR(factor, self.row_scale) for factor in self.factors]
        self.first = first = self.levels[0] if nested else LevelQR(Factor("", np.zeros(nrows, np.int32), 1, ()), None)

        # A column for each ancestor's effect, split into what the first factor explains and what it leaves.
        ancestors = np.vstack([np.empty((0, nrows)), *(factor.columns(self.row_scale) for factor in nested[1:])]).T
        explained, left = first.split(ancestors) if nested[1:] else (first.triangle[..., :0], ancestors)
        self.left = first.factor.spread(left.T)
        fixed_part = first.coordinates(self.fixed)
        upper = np.concatenate([first.triangle, explained, fixed_part], axis=-1)
        lower = np.zeros((left.shape[1], *upper.shape[1:]))
        if nested[1:]:
            lower[..., first.factor.width :] = self._by_level(np.hstack([left, self.fixed]))
        fronts = np.ascontiguousarray(np.concatenate([upper, lower]).mT)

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
        for target, column in zip(links, (*first.basis, *left.T), strict=True):
            target += np.bincount(link, column[entries.col] * entries.data, len(keys))
        chain = [parents(inner, outer) for inner, outer in pairwise(nested)]
        self.tiers = analyse(chain, [f.count for f in nested], [f.width for f in nested], keys, size)

        border, side = np.zeros((0, 0)), np.zeros((0, p))
        if crossed:
            projected = first.transposed.tocsr() @ self.crossed.T
            border = (self.crossed @ self.crossed.T).toarray() - (projected.T @ projected).toarray()
            side = self.crossed @ self.fixed - projected.T @ fixed_part
        self.matrix = BlockMatrix(fronts, links, Remainder(border, side, corner))

    def design(self, reml: bool) -> Reduced:
        """The reduced data without a response. The method is a number, so that REML and ML share a program."""
        numbers = np.float64(len(self.fixed)), np.float64(reml)
        return Reduced(self.layout, self.tiers, self.matrix, np.eye(self.layout.size), *numbers)

    def responses(self, values: np.ndarray) -> Responses:
        """Reduces each row of `values`, which must be finite."""
        y = self._weighted(values.T)
        size = _squares(y)
        shift = np.linalg.solve(self.gram, self.fixed.T @ y)
        y = y - self.fixed @ shift
        own, residual = self.first.split(y)
        cross, squares = self.fixed.T @ residual, _squares(residual)

        # Where the levels differ far more than the rows within them, least squares misses the slopes by enough to
        # swamp the residual. The regression within levels does not.
        step = self.within_vectors @ (self.within_vectors.T @ cross / self.within_values[:, None])
        free = len(y) - self.first.rank - len(self.within_values)
        if free > 0 and (poor := (step * cross).sum(axis=0) > 0.9 * squares).any():
            shift, y = shift + step * poor, y - self.fixed @ (step * poor)
            own, residual = self.first.split(y)
            cross, squares = self.fixed.T @ residual, _squares(residual)

        exact = (squares if free > 0 else _squares(y)) <= _EXACT**2 * size * max(1, np.log(len(y))) ** 2
        variance, axes, theta = moment_start(self.layout, self.levels, y, (own, squares), len(self.within_values))
        scale = np.sqrt(variance)
        parts = (
            np.concatenate([own, self._by_level(residual)]),
            self.crossed @ residual,
            np.vstack([cross, squares / scale]),
        )
        return Responses(
            Response(*(np.moveaxis(part / scale, -1, 0) for part in parts)), shift.T, scale, axes, theta, exact
        )

    def _weighted(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.row_scale is None else columns * self.row_scale[:, None]

    def _by_level(self, columns: np.ndarray) -> np.ndarray:
        return (self.left @ columns).reshape(-1, self.first.factor.count, columns.shape[1])


def _squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("nm,nm->m", columns, columns)


def join(design: BlockMatrix, response: Response) -> BlockMatrix:
    """The design's matrix with the response as its last shared column."""
    border, side, corner = design.remainder
    corner = jnp.column_stack([jnp.vstack([corner, response.corner[:-1]]), response.corner])
    fronts = jnp.concatenate([design.fronts, response.fronts[:, None]], axis=1)
    return BlockMatrix(fronts, design.links, Remainder(border, jnp.column_stack([side, response.side]), corner))
