"""A linear mixed model whose covariance V is dense within blocks, as under a field or several kinships.

The columns D = [X y] are split into their means in each cell, and what is left within cells. If a row's residual has
the variance σ²/w, and a cell's weights w add up to m, then with K the covariance of the cells' effects,

    C = K + diag(σ²/m),    log det V = log det C + Σ log m - Σ log w + (rows - cells) log σ²,
    G = D'V⁻¹D = means' C⁻¹ means + within' diag(w) within / σ².

So replicates cost nothing. Other residuals are a part of K, and each row is then a cell. The derivatives are those of
`objective.dense_normal`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxmle.numerics.arrays import pytree
from jaxmle.objective.dense_normal import DenseNormal, library_of, with_diagonal
from jaxmle.objective.rows import summed
from jaxmle.regression.effects.dense_covariance import DenseBlock
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.gaussian import GramExpansion


@pytree("has_sigma")
class DenseEquations:
    """A `GramSource` for one response. `columns` (p + 1, rows) is D'.

    `weights` has each row's w, or is None if the blocks include the residuals. If it `has_sigma`, log σ is the first
    coordinate. Otherwise σ is 1, and the columns and V are those of rows that were multiplied by the root of w.
    """

    columns: np.ndarray
    blocks: Sequence[DenseBlock]
    weights: np.ndarray | None
    has_sigma: bool

    def expand(self, z: np.ndarray, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates `z`."""
        of_sigma = 2.0 * (np.arange(len(z)) == 0) * self.has_sigma  # the gradient of log σ²
        (means, within, constant), log_variance = self._split, of_sigma @ z
        within, spare = within / np.exp(log_variance), self.columns.shape[1] - sum(b.size for b in self.blocks)
        parts = [
            self._between(block, *cells, z, prior.axes, np.exp(log_variance))
            for block, cells in zip(self.blocks, means, strict=True)
        ]
        logdet, gram, logdet_slopes, gram_slopes, curvatures, guesses, rounding = zip(*parts, strict=True)
        square = np.outer(of_sigma, of_sigma)
        return GramExpansion(
            sum(logdet) + constant + spare * log_variance,
            sum(gram) + within,
            sum(logdet_slopes) + spare * of_sigma,
            sum(gram_slopes) - of_sigma[:, None, None] * within,
            lambda weights: sum(curvature(weights) for curvature in curvatures) + square * np.vdot(weights, within),
            lambda contrast: sum(guess(contrast) for guess in guesses) + square * (contrast @ within @ contrast),
            sum(rounding),
        )

    def _between(
        self, block: DenseBlock, means: np.ndarray, noise: np.ndarray, z: np.ndarray, axes: np.ndarray, variance: float
    ) -> GramExpansion:
        """The expansion for one block's cell `means`, whose residuals have the variances `noise` times σ²."""
        matrix, slopes, bends = block.at(z, axes)
        matrix = with_diagonal(matrix, matrix.diagonal() + (noise := variance * noise))
        normal = DenseNormal(matrix, [2 * noise, *slopes[1:]] if self.has_sigma else slopes)
        scores = normal.solve(means)
        moved = normal.slopes_times(scores)

        def curvature(weights: np.ndarray) -> np.ndarray:
            of_entries = normal.precision - library_of(matrix).matmul(scores.T @ weights, scores)
            total = bends(of_entries) - normal.traces + 2 * normal.products(moved, weights)
            total[0, 0] += self.has_sigma * 4 * noise @ of_entries.diagonal()
            return (total + total.T) / 2

        gram, gram_slopes = scores @ means.T, -moved @ scores.T
        return GramExpansion(
            normal.logdet + normal.rounding,  # Rounded up, so that noise far toward an edge passes for no maximum.
            (gram + gram.T) / 2,
            normal.logdet_slopes,
            (gram_slopes + gram_slopes.mT) / 2,
            curvature,
            lambda contrast: normal.products(contrast @ moved),
            normal.rounding,
        )

    @cached_property
    def _split(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray, float]:
        """Each block's cell means with their 1/m; the products within cells; and the constant of log det V."""
        within = np.zeros(2 * [len(self.columns)])
        if self.weights is None:
            return [(self.columns[:, block.rows], np.zeros(block.size)) for block in self.blocks], within, 0.0
        columns = self.columns if self.has_sigma else self.columns / np.sqrt(self.weights)
        cells, constant = [], -np.log(self.weights).sum() * self.has_sigma
        for block in self.blocks:
            rows, weights = columns[:, block.rows], self.weights[block.rows]
            totals = np.bincount(block.cells, weights)
            means = summed(block.cells, rows * weights, block.size) / totals
            if block.size < len(weights):
                rows -= means[:, block.cells]
                within += rows * weights @ rows.T
            cells.append((means, 1 / totals))
            constant += np.log(totals).sum()
        return cells, within, constant
