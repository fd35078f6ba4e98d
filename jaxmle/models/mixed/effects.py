"""The random effects given the data: their conditional modes, and the variance of any combination of them.

This runs once per fit, on rows that may be new, so it uses SciPy's sparse matrices and compiles nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import linalg, sparse

from jaxmle.models.mixed.factors import Factor, arrange, spread_all

_CHUNK_ENTRIES = 4_000_000


class Conditional:
    """Effects b = root u, with u standard normal a priori, seen through rows with the given `precision`.

    It holds the block Cholesky factor L of u's precision. Combinations of effects are the columns of a sparse matrix,
    with rows laid out as `design` and `effects` lay them.
    """

    def __init__(self, factors: Sequence[Factor], roots: Mapping[str, np.ndarray], precision: np.ndarray) -> None:
        nested, crossed = arrange(factors)
        self.factors, self.precision = {factor.name: factor for factor in (*nested, *crossed)}, precision
        self.root = self.per_level(roots)
        self.rows = self.design(self.factors)
        scaled = self.root.T.tocsr() @ self.rows
        matrix = sparse.csr_array(scaled * precision) @ scaled.T + sparse.eye_array(scaled.shape[0])
        self.tiers = []
        for factor in nested:
            inverse = _inverse_root(matrix, factor)
            below = (inverse @ matrix[: factor.size, factor.size :]).T.tocsr()
            matrix = matrix[factor.size :, factor.size :] - below @ below.T
            self.tiers.append((inverse, below))
        self.dense = linalg.solve_triangular(linalg.cholesky(matrix.toarray()), np.eye(matrix.shape[0]))

    def per_level(self, matrices: Mapping[str, np.ndarray]) -> sparse.csr_array:
        """The map that multiplies the effects of every level by its factor's matrix."""
        blocks = [sparse.kron(matrices[name], sparse.eye_array(f.count), "csr") for name, f in self.factors.items()]
        return sparse.block_diag(blocks, "csr")

    def design(self, factors: Mapping[str, Factor]) -> sparse.csr_array:
        """Z' for the rows that `factors` describe."""
        ordered = [factors[name] for name in self.factors]
        return spread_all(ordered, len(ordered[0].codes))

    def effects(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """A value for each effect, as an array (levels, width) for each factor."""
        parts = np.split(values, np.cumsum([factor.size for factor in self.factors.values()])[:-1])
        return {f.name: part.reshape(f.width, f.count).T for f, part in zip(self.factors.values(), parts, strict=True)}

    def modes(self, residuals: np.ndarray) -> np.ndarray:
        """The effects (effects, k) that best explain each column of `residuals` (rows, k)."""
        *pieces, last = self._forward(self.rows @ (residuals * self.precision[:, None]))
        solution = self.dense @ last
        for (inverse, below), piece in zip(self.tiers[::-1], pieces[::-1], strict=True):
            solution = np.vstack([inverse.T @ (piece - below.T @ solution), solution])
        return self.root @ solution

    def variance(self, combinations: sparse.sparray) -> np.ndarray:
        combinations, step = combinations.tocsc(), _CHUNK_ENTRIES // (len(self.dense) + 10)
        total = np.zeros(combinations.shape[1])
        for start in range(0, len(total), step):
            for piece in self._forward(combinations[:, start : start + step].tocsr()):
                total[start : start + step] += (piece * piece).sum(axis=0)
        return total

    def _forward(self, combinations: Any) -> list[Any]:
        """L^-1 root' times them, tier by tier."""
        rest, pieces = self.root.T @ combinations, []
        for inverse, below in self.tiers:
            pieces.append(inverse @ rest[: inverse.shape[0]])
            rest = rest[inverse.shape[0] :] - below @ pieces[-1]
        return [*pieces, (rest.T @ self.dense).T]


def _inverse_root(matrix: sparse.csr_array, factor: Factor) -> sparse.csr_array:
    """The inverse Cholesky factor of the leading block of `matrix`, in which `factor`'s levels do not interact."""
    index = np.arange(factor.size).reshape(factor.width, factor.count).T
    rows, columns = (part.ravel() for part in np.broadcast_arrays(index[:, :, None], index[:, None, :]))
    blocks = matrix[rows, columns].reshape(factor.count, factor.width, factor.width)
    return sparse.csr_array((np.linalg.inv(np.linalg.cholesky(blocks)).ravel(), (rows, columns)))
