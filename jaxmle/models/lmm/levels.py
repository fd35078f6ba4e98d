"""A QR decomposition of a factor's design within each of its levels, for all levels at once."""

import numpy as np

from jaxmle.models.lmm.factors import Factor

# Within a level, a column is aliased if the earlier ones leave this small a share of its squared length.
_ALIASED = 1e-24


class LevelQR:
    """`basis` (width, rows) is Q and `triangle` (width, levels, width) is R. Both are zero where a level lacks rank."""

    def __init__(self, factor: Factor, row_scale: np.ndarray | None) -> None:
        self.factor, self.basis = factor, factor.columns(row_scale)
        self.triangle = np.zeros((factor.width, factor.count, factor.width))
        codes = factor.codes.astype(np.intp)
        for j, column in enumerate(self.basis):
            for i in [*range(j)] * 2:  # Gram-Schmidt is orthogonal to rounding only the second time.
                overlap = np.bincount(codes, self.basis[i] * column)
                column -= overlap[codes] * self.basis[i]
                self.triangle[i, :, j] += overlap
            square = np.bincount(codes, column * column)
            independent = square > _ALIASED * np.square(self.triangle[:, :, j]).sum(axis=0)
            self.triangle[j, :, j] = length = np.sqrt(square) * independent
            column *= np.divide(1.0, length, out=np.zeros_like(length), where=independent)[codes]
        self.rank = np.count_nonzero(np.einsum("aja->aj", self.triangle))
        self.transposed = factor.spread(self.basis)

    def coordinates(self, columns: np.ndarray) -> np.ndarray:
        """Q' times `columns` (rows, k), with shape (width, levels, k)."""
        return (self.transposed @ columns).reshape(self.factor.width, self.factor.count, columns.shape[1])

    def split(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their coordinates, and what is left of them."""
        coordinates = self.coordinates(columns)
        return coordinates, columns - self.transposed.T @ coordinates.reshape(self.factor.size, columns.shape[1])
