"""A QR decomposition of a factor's design within each of its levels, for all levels at once."""

import numpy as np
from scipy import sparse

from jaxmle.models.lmm.factors import Factor

# Within a level, a column is aliased if the earlier ones leave this small a share of its squared length,
_ALIASED = 1e-24
# and what they leave is orthogonal to them only after a second pass if it is less than this share.
_CANCELLED = 1e-2


class ByLevel:
    """Some columns (k, rows), each split into a part for each level of a factor. The parts share their memory."""

    def __init__(self, factor: Factor, columns: np.ndarray) -> None:
        self.factor, self.columns = factor, columns
        self._starts = np.arange(columns.shape[1] + 1, dtype=factor.codes.dtype) if len(columns) else None

    def part(self, j: int) -> sparse.csc_array:
        return sparse.csc_array(
            (self.columns[j], self.factor.codes, self._starts), (self.factor.count, len(self.columns[j]))
        )

    def coordinates(self, others: np.ndarray) -> np.ndarray:
        """Their products with `others` (rows, m) within each level, in shape (k, levels, m)."""
        products = np.empty((len(self.columns), self.factor.count, others.shape[1]))
        for j, product in enumerate(products):
            product[:] = self.part(j) @ others
        return products


class LevelQR(ByLevel):
    """`columns` is Q and `triangle` (width, levels, width) is R. Both are zero where a level lacks rank."""

    def __init__(self, factor: Factor, row_scale: np.ndarray | None) -> None:
        super().__init__(factor, factor.columns(row_scale))
        self.triangle = np.zeros((factor.width, factor.count, factor.width))
        for j, column in enumerate(self.columns):
            for _ in range(2):
                for i in range(j):
                    overlap = self.part(i) @ column
                    column -= overlap @ self.part(i)
                    self.triangle[i, :, j] += overlap
                square, explained = self.part(j) @ column, np.square(self.triangle[:, :, j]).sum(axis=0)
                if (square >= _CANCELLED * explained).all():
                    break
            independent = square > _ALIASED * explained
            self.triangle[j, :, j] = length = np.sqrt(square) * independent
            column[:] = np.divide(1.0, length, out=np.zeros_like(length), where=independent) @ self.part(j)
        self.rank = np.count_nonzero(np.einsum("aja->aj", self.triangle))

    def split(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of `others` (rows, m), and what is left of them."""
        coordinates = self.coordinates(others)
        for j, own in enumerate(coordinates):
            explained = self.part(j).T @ own
            others = np.subtract(others, explained, out=explained)
        return coordinates, others
