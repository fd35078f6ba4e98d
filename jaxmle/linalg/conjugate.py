"""Preconditioned conjugate gradients for several right-hand sides at once, on the host.

The method's step lengths α and ratios β also give the Lanczos matrix T of the preconditioned operator, which has
1/α_k + β_(k-1)/α_(k-1) on its diagonal and √β_k / α_k beside it. So one run both solves S x = b and, with the
preconditioner M = W⁻ᵀW⁻¹ and ξ = W'b, gives ξ' log(W'SW) ξ = |ξ|² log(T)₁₁ by Gauss quadrature.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmle.progress import checkpoint

MOST_ITERATIONS = 2000

Operator = Callable[[np.ndarray], np.ndarray]  # multiplies columns (size, columns), and returns a new array


class Iterations(NamedTuple):
    """The result of `conjugate_gradients`."""

    solution: np.ndarray  # (size, columns)
    is_solved: bool  # False if the matrix proved indefinite, or the iterations ran out
    squares: np.ndarray  # b'M⁻¹b for each column
    lengths: np.ndarray  # in shape (iterations, columns), and zero once a column is solved
    ratios: np.ndarray  # likewise

    def log_forms(self) -> np.ndarray:
        """ξ' log(W'SW) ξ for each column."""
        forms = np.zeros(len(self.squares))
        for column in np.flatnonzero(self.squares).tolist():
            values, vectors = self._spectrum(column)
            forms[column] = self.squares[column] * vectors[0] ** 2 @ np.log(values)
        return forms

    def inverse_root_times(self, basis: list[np.ndarray]) -> np.ndarray:
        """W (W'SW)^(-1/2) ξ for a single column, given the `basis` of all that `precondition` returned."""
        values, vectors = self._spectrum(0)
        # The Lanczos vectors are the preconditioned residuals, normalized, with signs that alternate.
        scales = np.cumprod(np.r_[1, -(self.ratios[: len(values) - 1, 0] ** -0.5)])
        return np.tensordot(scales * (vectors @ (vectors[0] / np.sqrt(values))), basis[: len(values)], 1)

    def _spectrum(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues and eigenvectors of one column's T."""
        count = np.count_nonzero(self.lengths[:, column])
        lengths, ratios = self.lengths[:count, column], self.ratios[: count - 1, column]
        diagonal = 1 / lengths + np.r_[0, ratios / lengths[:-1]]
        return np.linalg.eigh(np.diag(diagonal) + np.diag(np.sqrt(ratios) / lengths[:-1], -1))


def conjugate_gradients(times: Operator, precondition: Operator, sides: np.ndarray, tolerance: float) -> Iterations:
    """Solve S x = b for each column b of `sides`, where `times` applies S and `precondition` applies M⁻¹.

    A column is solved once its residual, in the norm of M⁻¹, is `tolerance` times its side. If S proves indefinite,
    the last iterate is returned, which still points uphill.
    """
    solution, residual = np.zeros(sides.shape), np.array(sides, float, order="C")
    direction = precondition(residual)
    squares = first = _column_products(residual, direction)
    lengths, ratios, is_open = list[np.ndarray](), list[np.ndarray](), first > 0
    while is_open.any() and len(lengths) < MOST_ITERATIONS:
        checkpoint()
        product = times(direction)
        curvature = _column_products(direction, product)
        if not (curvature[is_open] > 0).all():
            solution = solution if lengths else direction
            break
        lengths.append(np.divide(squares, curvature, out=np.zeros(len(first)), where=is_open))
        residual -= np.multiply(product, lengths[-1], out=product)
        solution += np.multiply(direction, lengths[-1], out=product)
        preconditioned = precondition(residual)
        last, squares = squares, _column_products(residual, preconditioned)
        is_open &= squares > tolerance**2 * first
        ratios.append(np.divide(squares, last, out=np.zeros(len(first)), where=is_open))
        direction *= ratios[-1]
        direction += preconditioned
    shape = len(lengths), len(first)
    is_solved = not is_open.any() and bool(np.isfinite(squares).all())
    return Iterations(solution, is_solved, first, np.reshape(lengths, shape), np.reshape(ratios, shape))


def _column_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", left, right)
