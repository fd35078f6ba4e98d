"""A QR decomposition of a factor's design within each of its levels, for all levels at once."""

import numpy as np
from scipy import sparse

from jaxmle.models.mixed.factors import Factor

# Within a level, a column is aliased if the earlier ones leave this small a share of its squared length.
_ALIASED = 1e-24
# If they leave this share in every level, R is accurate from Z'Z, and Q need not be formed.
_INDEPENDENT = 5e-3


def by_level(spread: sparse.csc_array, count: int, others: np.ndarray) -> np.ndarray:
    """Each level's products of some spread columns with `others` (rows, m), in shape (columns, levels, m)."""
    return (spread @ others).reshape(spread.shape[0] // count, count, others.shape[1])


class LevelQR:
    """`triangle` (width, levels, width) is R, with a zero row where a level lacks rank.

    `columns` (width, rows) is Q if `explicit`. Otherwise it is the design itself, which saves most passes over it.
    """

    def __init__(self, factor: Factor, row_scale: np.ndarray | None, explicit: bool) -> None:
        self.factor, self.columns = factor, factor.columns(row_scale)
        self.explicit = explicit or not self._from_cross_products()
        if self.explicit:
            self._by_gram_schmidt()
        self.rank = np.count_nonzero(np.einsum("aja->aj", self.triangle))

    def coordinates(self, others: np.ndarray) -> np.ndarray:
        """Q' times `others` (rows, m), in shape (width, levels, m)."""
        products = by_level(self.spread, self.factor.count, others)
        for j in () if self.explicit else range(len(products)):
            for i in range(j):
                products[j] -= self.triangle[i, :, j, None] * products[i]
            products[j] /= self.triangle[j, :, j, None]
        return products

    def split(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their coordinates, and what is left of them."""
        coordinates = self.coordinates(others)
        slopes = coordinates.copy()
        for j in () if self.explicit else reversed(range(len(slopes))):
            slopes[j] /= self.triangle[j, :, j, None]
            slopes[:j] -= self.triangle[:j, :, j, None] * slopes[j]
        explained = self.spread.T @ slopes.reshape(self.factor.size, others.shape[1])
        return coordinates, np.subtract(others, explained, out=explained)

    def _from_cross_products(self) -> bool:
        self.spread = self.factor.spread(self.columns)
        self.triangle = rows = by_level(self.spread, self.factor.count, self.columns.T)
        for j, row in enumerate(rows):
            least = _INDEPENDENT * row[:, j]
            for earlier in rows[:j]:
                row -= earlier[:, j, None] * earlier
            if not (row[:, j] > least).all():
                return False
            row /= np.sqrt(row[:, j, None])
            row[:, :j] = 0.0
        return True

    def _by_gram_schmidt(self) -> None:
        factor, codes, self.columns = self.factor, self.factor.codes.astype(np.intp), self.columns.copy()
        self.triangle = np.zeros((factor.width, factor.count, factor.width))
        for j, column in enumerate(self.columns):
            for i in [*range(j)] * 2:  # What is left is orthogonal to rounding only the second time.
                overlap = np.bincount(codes, self.columns[i] * column)
                column -= overlap[codes] * self.columns[i]
                self.triangle[i, :, j] += overlap
            square = np.bincount(codes, column * column)
            independent = square > _ALIASED * np.square(self.triangle[:, :, j]).sum(axis=0)
            self.triangle[j, :, j] = length = np.sqrt(square) * independent
            column *= np.divide(1.0, length, out=np.zeros_like(length), where=independent)[codes]
        self.spread = factor.spread(self.columns)
