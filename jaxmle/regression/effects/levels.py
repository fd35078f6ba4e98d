"""A QR decomposition of a factor's design within each of its levels, for all levels at once.

Each row belongs to one level, so the decompositions are independent, and each step is a sum by level. R is the Cholesky
factor of a level's Z'Z where that is well conditioned in every level. Otherwise Q and R come from Gram-Schmidt
orthogonalization, done twice.
"""

from functools import cached_property

import jax
import numpy as np
from scipy import sparse

from jaxmle.numerics.coded import Coded, Matrix
from jaxmle.policy import policy

# Within a level, a column is aliased if the earlier ones leave this small a share of its squared length.
_ALIASED = 1e-24
# If they leave this share in every level, R is accurate from Z'Z, and Q need not be formed.
_INDEPENDENT = 5e-3


def by_level(spread: sparse.csc_array, count: int, others: np.ndarray) -> np.ndarray:
    """Each level's products of some spread columns with `others` (rows, m), in shape (columns, levels, m)."""
    return (spread @ others).reshape(spread.shape[0] // count, count, others.shape[1])


class LevelQR:
    """Z = QR in each of `count` levels, for a design `columns` (width, rows) whose rows belong to the levels `codes`.

    `triangle` (width, levels, width) is R, with a zero row where a level lacks rank, and `rank` is that of all levels
    together. If `explicit`, `columns` becomes Q. Otherwise it stays Z, and Q is applied as ZR⁻¹, which saves most
    passes over the rows.
    """

    def __init__(self, codes: np.ndarray, count: int, columns: np.ndarray) -> None:
        self.codes, self.count, self.columns = codes, count, columns
        self.explicit = not self._from_cross_products()
        if self.explicit:
            self._by_gram_schmidt()
        self.rank = np.count_nonzero(np.einsum("aja->aj", self.triangle))

    def coordinates(self, others: Matrix) -> np.ndarray:
        """Q' times `others` (rows, m), in shape (width, levels, m)."""
        if isinstance(others, Coded):
            sums = [others.sums_by(self.codes, self.count, column) for column in self.columns]
            products = np.reshape(sums, (len(self.columns), self.count, others.shape[1]))
        else:
            products = by_level(self.spread, self.count, others)
        for j in () if self.explicit else range(len(products)):
            for i in range(j):
                products[j] -= self.triangle[i, :, j, None] * products[i]
            products[j] /= self.triangle[j, :, j, None]
        return products

    def split(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `coordinates` of `others` (rows, m), and their residuals from the regression within each level."""
        explained = self.explained(coordinates := self.coordinates(others))
        return coordinates, np.subtract(others, explained, out=explained)

    def explained(self, coordinates: np.ndarray) -> np.ndarray:
        """Q times `coordinates` (width, levels, m), in shape (rows, m)."""
        slopes = coordinates.copy()
        for j in () if self.explicit else reversed(range(len(slopes))):
            slopes[j] /= self.triangle[j, :, j, None]
            slopes[:j] -= self.triangle[:j, :, j, None] * slopes[j]
        return self.spread.T @ slopes.reshape(self.spread.shape[0], slopes.shape[-1])

    def _spread(self) -> sparse.csc_array:
        """The sparse transpose of `columns`, in which each column is split into a row for each level."""
        width, nrows = self.columns.shape
        rows = np.empty((nrows, width), np.int32)
        for j in range(width):
            np.add(self.codes, j * self.count, out=rows[:, j])
        starts = np.arange(0, rows.size + 1, width, dtype=np.int32) if width else np.zeros(nrows + 1, np.int32)
        return sparse.csc_array((self.columns.T.ravel(), rows.ravel(), starts), shape=(width * self.count, nrows))

    def _from_cross_products(self) -> bool:
        """Find R as the Cholesky factor of Z'Z in each level, and return whether that is accurate."""
        self.spread = self._spread()
        self.triangle = rows = by_level(self.spread, self.count, self.columns.T)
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
        """Find R, and replace `columns` by Q."""
        width, codes, self.columns = len(self.columns), self.codes.astype(np.intp), self.columns.copy()
        self.triangle = np.zeros((width, self.count, width))
        for j, column in enumerate(self.columns):
            for i in [*range(j)] * 2:  # What is left is orthogonal to rounding only the second time.
                overlap = np.bincount(codes, self.columns[i] * column, self.count)
                column -= overlap[codes] * self.columns[i]
                self.triangle[i, :, j] += overlap
            square = np.bincount(codes, column * column, self.count)
            independent = square > _ALIASED * np.square(self.triangle[:, :, j]).sum(axis=0)
            self.triangle[j, :, j] = length = np.sqrt(square) * independent
            column *= np.divide(1.0, length, out=np.zeros_like(length), where=independent)[codes]
        self.spread = self._spread()


class Rotation:
    """A stand-in for `LevelQR` where each level has one effect, and the effects have a `known` covariance K.

    The coordinates Q'y then have effects of covariance RKR'. Rotated to its eigenvectors, they are independent, so each
    eigenvector counts as a level, and the root of its eigenvalue as that level's R.
    """

    def __init__(self, levels: LevelQR, known: np.ndarray) -> None:
        lengths = levels.triangle[0, :, 0]
        seen = np.flatnonzero(lengths)
        values, vectors = np.linalg.eigh(known[np.ix_(seen, seen)] * lengths[seen] * lengths[seen, None])
        is_kept = values > 1e-13 * values[-1]
        self._levels, self._seen, self._vectors = levels, seen, vectors[:, is_kept]
        self.count = self.rank = int(is_kept.sum())
        self.triangle = np.sqrt(values[is_kept])[None, :, None]

    def coordinates(self, others: Matrix) -> np.ndarray:
        unrotated = self._levels.coordinates(others)[0, self._seen]
        is_sent = policy().sends_to_accelerator(unrotated.size)
        return np.asarray((self._sent if is_sent else self._vectors.T) @ unrotated)[None]

    @cached_property
    def _sent(self) -> jax.Array:
        """The eigenvectors on an accelerator, where they stay to rotate the blocks of a scan."""
        return jax.device_put(self._vectors.T, policy().devices()[0])

    def split(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coordinates, kept = self.coordinates(others), np.zeros((1, self._levels.count, others.shape[1]))
        kept[0, self._seen] = self._vectors @ coordinates[0]
        return coordinates, others - self._levels.explained(kept)
