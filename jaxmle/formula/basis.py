"""An orthonormal basis for a design's columns, which makes a fit indifferent to their units and origins."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from jaxmle.formula.encoding import Fill, Rows

# A column is aliased if what the earlier ones leave of it is this small beside its own spread,
_DEPENDENT = 1e-10
# or beside the uncentred columns that cancel to give it, whose rounding errors it then is.
_ROUNDING = 3e-14
_BLOCK_ENTRIES = 200_000
_ALIGNMENT = 64  # JAX takes such a buffer without a copy.


@dataclass(frozen=True)
class Basis:
    """The basis is `(X - centre) @ rotation`. On the fitted rows, `|(X - centre) @ relations| <= slack`."""

    centre: np.ndarray
    spread: np.ndarray
    rotation: np.ndarray
    aliased: np.ndarray
    relations: np.ndarray
    slack: np.ndarray

    def apply(self, fill: Fill, nrows: int, check_relations: bool = False) -> tuple[np.ndarray, float]:
        """The rows in this basis, and their mean square. A row that breaks a checked relation is NaN."""
        matrix, squares = _aligned_empty(nrows, self.rotation.shape[1]), 0.0
        for rows, block in _centred_blocks(fill, nrows, self.centre):
            target = np.matmul(block.T, self.rotation, out=matrix[rows])
            squares += np.einsum("ij,ij->", target, target)
            if check_relations:
                target[(np.abs(block.T @ self.relations) > self.slack).any(axis=1)] = np.nan
        return matrix, squares / max(matrix.size, 1)


def orthonormalize(fill: Fill, nrows: int, width: int, has_intercept: bool) -> tuple[Basis, np.ndarray]:
    """The basis and the rows in it. A sample of the rows decides the basis wherever that serves them all."""
    size = max(4_000, 50 * width)
    while True:
        sample = np.sort(np.random.default_rng(0).integers(nrows, size=size)) if 5 * size < nrows else None
        basis = _basis_of(fill, nrows if sample is None else sample, width, has_intercept)
        if sample is None or not basis.aliased.any():
            matrix, mean_square = basis.apply(fill, nrows)
            if sample is None or mean_square < 10:
                return basis, matrix
        size *= 8


def _basis_of(fill: Fill, rows: int | np.ndarray, width: int, has_intercept: bool) -> Basis:
    count = rows if isinstance(rows, int) else len(rows)
    centre = np.zeros(width)
    if has_intercept:
        centre[1:] = np.sum([block[1:].sum(axis=1) for _, block in _centred_blocks(fill, rows, centre)], axis=0) / count
    triangle = np.zeros((0, width))
    for _, block in _centred_blocks(fill, rows, centre):
        triangle = np.linalg.qr(np.vstack([triangle, block.T]), mode="r")
    columns = np.ascontiguousarray(triangle.T) / np.sqrt(count)
    spread = np.array([linalg.norm(column, check_finite=False) for column in columns])
    magnitude = np.hypot(spread, centre)

    # Gram-Schmidt in the formula's order, so that of two aliased columns the later one goes.
    directions, recipes = np.zeros_like(columns), np.eye(width)
    aliased, tolerance = np.zeros(width, bool), np.zeros(width)
    for j, rest in enumerate(columns):
        for _ in range(2):
            overlap = directions[:j] @ rest
            rest = rest - overlap @ directions[:j]
            recipes[j, :j] -= overlap @ recipes[:j, :j]
        length = linalg.norm(rest, check_finite=False)
        tolerance[j] = max(_DEPENDENT * spread[j], _ROUNDING * (np.abs(recipes[j]) @ magnitude))
        aliased[j] = length <= tolerance[j]
        if not aliased[j]:
            directions[j], recipes[j] = rest / length, recipes[j] / length
    if has_intercept:
        recipes[0, 0] = 1.0
    return Basis(centre, spread, recipes[~aliased].T.copy(), aliased, recipes[aliased].T, 1e4 * tolerance[aliased])


def _centred_blocks(fill: Fill, rows: int | np.ndarray, centre: np.ndarray) -> Iterator[tuple[Rows, np.ndarray]]:
    """Blocks (columns, rows) small enough to stay in cache. Each overwrites the one before."""
    count = rows if isinstance(rows, int) else len(rows)
    step = max(_BLOCK_ENTRIES // max(len(centre), 4), 4 * len(centre), 4_000)
    scratch = np.empty((len(centre), min(step, count)))
    for start in range(0, count, step):
        span = slice(start, min(start + step, count))
        block = scratch[:, : span.stop - start]
        fill(span if isinstance(rows, int) else rows[span], block)
        block -= centre[:, None]
        yield span, block


def _aligned_empty(nrows: int, width: int) -> np.ndarray:
    buffer = np.empty(nrows * width + _ALIGNMENT // 8)
    start = -buffer.ctypes.data % _ALIGNMENT // 8
    return buffer[start : start + nrows * width].reshape(nrows, width)
