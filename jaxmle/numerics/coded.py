"""A design matrix whose factors stay as codes, so that its products are look-ups and counts.

The matrix is [D  Z₁C₁  Z₂C₂ ...] R. D holds the columns of numbers. Row i of Z_k has one entry, in the column of that
row's level, and C_k codes the levels as columns of the design. R takes all those columns to the basis of the fit.

A product with a vector then costs one pass over the rows for each part. Z_j'WZ_k is the table of the rows' weights by
the levels of two parts, so X'WX costs one pass for each pair of parts, however many levels they have.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, aligned_empty, is_traced
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import gram_of
from jaxmle.policy import policy
from jaxmle.running.workers import in_threads

# Numbers in a block of rows that stays in the cache.
_BLOCK = 2**16
MOST_WRITTEN = 4e9  # bytes


class Part(NamedTuple):
    """Some columns of a `Coded` matrix. Row i of them is `coding[codes[factor][i]]`, times `values[scale][i]`."""

    factor: int
    scale: int | None
    coding: np.ndarray  # (levels, columns)


@immutable(eq=False)
class Coded:
    """A matrix (rows, columns) on the host. It has an array's `@`, `.T`, `shape` and indexing of rows.

    Products of two such matrices square the condition number of their columns before the `rotation`. They are taken by
    counting only if that is known to be small, which `can_count` says.
    """

    numbers: np.ndarray  # D', in shape (columns of numbers, rows)
    codes: tuple[np.ndarray, ...]  # each row's level of each factor, or of several small ones together
    values: tuple[np.ndarray, ...]  # the numbers that factors interact with
    parts: tuple[Part, ...]
    rotation: np.ndarray  # R, with a row for each of the `numbers` and then for each column of each part
    missing: np.ndarray | None = None  # a mask of the rows that are NaN
    can_count: bool = False

    ndim = 2
    __array_ufunc__ = None  # An array on the left of `@` then leaves the product to this class.

    def __len__(self) -> int:
        return self.numbers.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.rotation.shape[1]

    @property
    def size(self) -> int:
        return len(self) * self.rotation.shape[1]

    @property
    def T(self) -> "Transposed":
        return Transposed(self)

    def __getitem__(self, rows: slice | np.ndarray) -> "Coded":
        return replace(
            self,
            numbers=self.numbers[:, rows],
            codes=tuple(codes[rows] for codes in self.codes),
            values=tuple(values[rows] for values in self.values),
            missing=None if self.missing is None else self.missing[rows],
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __matmul__(self, coefficients: np.ndarray) -> np.ndarray:
        """The matrix times a vector (columns,) or a matrix (columns, k)."""
        product = aligned_empty((len(self), *coefficients.shape[1:]), np.float64)
        for rows, block in self.products(coefficients):
            product[rows] = block
        return product

    def __rmatmul__(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors (..., rows) times the matrix."""
        flat, codes = vectors.reshape(-1, len(self)), [codes.astype(np.intp, copy=False) for codes in self.codes]
        sums = [flat @ self.numbers.T]
        for part in self.parts:
            by_level = [np.bincount(codes[part.factor], self._scaled(part, row), len(part.coding)) for row in flat]
            sums.append(np.reshape(by_level, (len(flat), len(part.coding))) @ part.coding)
        return (np.hstack(sums) @ self.rotation).reshape(*vectors.shape[:-1], self.shape[1])

    @cached_property
    def dense(self) -> np.ndarray:
        """The matrix as an array, for the work that needs its rows written out."""
        require_room(len(self), len(self.rotation) - len(self.numbers))
        return self @ np.eye(self.shape[1])

    def products(self, coefficients: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The matrix times `coefficients`, a block of rows at a time. Each comes with its slice of the rows."""
        widths = [len(self.numbers), *(part.coding.shape[1] for part in self.parts)]
        of_numbers, *of_parts = np.split(self.rotation @ coefficients, np.cumsum(widths[:-1]))
        tables = [part.coding @ of_part for part, of_part in zip(self.parts, of_parts, strict=True)]
        step = max(64, _BLOCK // 2 // max(1, int(np.prod(coefficients.shape[1:]))))
        for first in range(0, len(self), step):
            rows = slice(first, first + step)
            block = self.numbers[:, rows].T @ of_numbers
            for part, table in zip(self.parts, tables, strict=True):
                picked = table.take(self.codes[part.factor][rows], 0, mode="clip")
                block += picked if part.scale is None else (picked.T * self.values[part.scale][rows]).T
            if self.missing is not None:
                block[self.missing[rows]] = np.nan
            yield rows, block

    def scaled_rows(self, factors: np.ndarray) -> "Coded":
        """The matrix with each row multiplied by its factor."""
        parts = tuple(
            part._replace(scale=len(self.values) if part.scale is None else part.scale) for part in self.parts
        )
        values = (*(values * factors for values in self.values), factors)
        return replace(self, numbers=self.numbers * factors, values=values, parts=parts)

    def sums_by(self, groups: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the rows in each of `count` groups, in shape (count, columns)."""
        groups = groups.astype(np.intp, copy=False)
        return np.hstack(self._sums_by(groups, count, weights, self.parts)) @ self.rotation

    def unrotated_gram(self) -> np.ndarray:
        """X'X for the columns before their rotation, summed over runs of rows in parallel threads."""
        length = policy().counted_rows(len(self.rotation))
        runs = (self[first : first + length] for first in range(0, len(self), length))
        with one_blas_thread():
            return sum(in_threads(lambda run: run.unrotated_cross(np.ones(len(run)), run), runs), np.zeros(()))

    def cross(self, weights: np.ndarray, other: "Coded") -> np.ndarray:
        """X'WY, for this matrix X, the diagonal W of the `weights`, and the `other` matrix Y."""
        return self.rotation.T @ self.unrotated_cross(weights, other) @ other.rotation

    def unrotated_cross(self, weights: np.ndarray, other: "Coded") -> np.ndarray:
        """The same as `cross`, for the columns before their rotations."""
        is_same, first = other is self, len(self.numbers)
        cross, column = np.zeros((len(self.rotation), len(other.rotation))), len(other.numbers)
        for start in range(0, len(self), step := max(256, _BLOCK // max(1, first))):
            rows = slice(start, start + step)
            cross[:first, :column] += self.numbers[:, rows] * weights[rows] @ other.numbers[:, rows].T
        for k, part in enumerate(other.parts):
            codes, scaled = other.codes[part.factor], other._scaled(part, weights)
            # Of a symmetric product, only the upper triangle of blocks is counted.
            sums = self._sums_by(codes, len(part.coding), scaled, self.parts[: k + 1] if is_same else self.parts)
            strip = np.hstack(sums).T @ part.coding
            cross[: len(strip), column : column + strip.shape[1]] = strip
            column += strip.shape[1]
        if is_same:
            return np.triu(cross) + np.triu(cross, 1).T
        for part in self.parts:
            sums = other._sums_by(self.codes[part.factor], len(part.coding), self._scaled(part, weights), ())
            cross[first : first + part.coding.shape[1], : len(other.numbers)] = part.coding.T @ sums[0]
            first += part.coding.shape[1]
        return cross

    def _sums_by(
        self, groups: np.ndarray, count: int, weights: np.ndarray, parts: tuple[Part, ...]
    ) -> list[np.ndarray]:
        """The weighted sums in each group of the `numbers`, and then of the columns of each of the `parts`."""
        index, cells, products = groups.astype(np.intp, copy=False), np.empty(len(self), np.intp), np.empty(len(self))
        by_column = [np.bincount(index, np.multiply(weights, column, products), count) for column in self.numbers]
        sums = [np.reshape(by_column, (len(self.numbers), count)).T]
        for part in parts:
            codes, levels, scaled = self.codes[part.factor], len(part.coding), self._scaled(part, weights)
            if codes is groups:
                sums.append(np.bincount(index, scaled, count)[:, None] * part.coding)
            else:
                np.add(np.multiply(index, levels, cells), codes, cells)
                sums.append(np.bincount(cells, scaled, count * levels).reshape(count, levels) @ part.coding)
        return sums

    def _scaled(self, part: Part, weights: np.ndarray) -> np.ndarray:
        return weights if part.scale is None else weights * self.values[part.scale]


@immutable()
class Transposed:
    """The transpose of a `Coded` matrix, for products with arrays."""

    T: Coded

    __array_ufunc__ = None

    def __matmul__(self, columns: np.ndarray) -> np.ndarray:
        return (columns.T @ self.T).T

    def __rmatmul__(self, vectors: np.ndarray) -> np.ndarray:
        products = np.empty((*vectors.shape[:-1], len(self.T)))
        for which in np.ndindex(vectors.shape[:-1]):
            for rows, block in self.T.products(vectors[which]):
                products[which][rows] = block
        return products


Matrix: TypeAlias = Array | Coded


def require_room(rows: int, columns: int) -> None:
    """Refuse to write out so many columns of categorical terms and curves."""
    if 8 * rows * columns > MOST_WRITTEN:
        raise ValueError(
            f"This needs the {columns:,} columns of the formula's categorical terms and curves written out, which "
            f"would take {8e-9 * rows * columns:,.1f} GB; the limit is {MOST_WRITTEN / 1e9:g} GB. Pool levels, lower "
            "a curve's df, or use fewer rows."
        )


def dense(matrix: Matrix) -> Array:
    """The matrix as an array."""
    return matrix.dense if isinstance(matrix, Coded) else matrix


def weighted_cross(left: Matrix, weights: Array, right: Matrix) -> Array:
    """X'WY, for two matrices X and Y with the same rows, and the diagonal W of the rows' `weights`."""
    if not isinstance(left, Coded):
        if left is right and left.shape[1] > 16 and not is_traced(left, weights) and (weights <= 0).all():
            scaled = left * np.sqrt(-weights)[:, None]  # A matrix times its own transpose takes BLAS less work.
            return -(scaled.T @ scaled)
        return (left.T * weights) @ right
    return left.cross(weights, right) if isinstance(right, Coded) else ((right.T * weights) @ left).T


def mean_square(matrix: Matrix) -> np.ndarray:
    """X'X over the number of rows, on the host."""
    if isinstance(matrix, Coded):
        return matrix.rotation.T @ matrix.unrotated_gram() @ matrix.rotation / len(matrix)
    return gram_of(matrix) / len(matrix)


def sums_by(matrix: Matrix, groups: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of the matrix's rows in each of `count` groups, on the host and in shape (count, columns)."""
    if isinstance(matrix, Coded):
        return matrix.sums_by(groups, count, weights)
    from scipy import sparse  # Slow to import, and a hand-written fit has no other need of it.

    return sparse.csc_array((weights, groups, np.arange(len(groups) + 1)), (count, len(groups))) @ matrix
