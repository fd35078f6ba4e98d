"""The algebra of a normal density with a dense covariance C. Formulas and hand-written models share it.

Write P for the inverse of C, a subscript for a derivative in a coordinate, and <A, B> for the sum of A * B. The density
depends on C through its log-determinant and through forms r'Pr. With s = Pr, their derivatives at a fixed r are

    (log det C)_k = <P, C_k>,    (log det C)_kl = <P, C_kl> - tr(P C_k P C_l),
    (r'Pr)_k = -s'C_k s,         (r'Pr)_kl = -<ss', C_kl> + 2 (C_k s)' P (C_l s).

Only the trace takes a product of matrices for each coordinate. If r has the covariance C, the trace is the mean of
(C_k s)' P (C_l s), and the terms in C_kl cancel on average. What remains is the average information (Gilmour, Thompson
and Cullis, 1995), which leads a climb to the maximum at little more than the price of the gradient.

Vectors run along the last axis, and are on the host. Matrices may be on an accelerator, and then stay there.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from scipy.linalg import lapack

from jaxmle.linalg.cholesky import indefinite_inverse
from jaxmle.numerics.workspace import reserve

# A symmetric matrix (n, n), a diagonal one by its diagonal (n,), or None for zeros.
Symmetric = np.ndarray | None
# Up to so many numbers, a copy of all the P C_k costs less than a call for each pair.
_STACKED = 2**20


def library_of(matrix: np.ndarray) -> Any:
    """`jax.numpy` for a matrix that is on a device or traced, and otherwise NumPy."""
    return np if isinstance(matrix, np.ndarray) else jnp


def with_diagonal(matrix: Any, values: np.ndarray) -> np.ndarray:
    """The matrix with `values` on its diagonal. One on the host is overwritten."""
    if isinstance(matrix, jax.Array):
        matrix = jnp.fill_diagonal(matrix, values, inplace=False)
    else:
        np.fill_diagonal(matrix, values)
    return matrix


class DenseNormal:
    """A symmetric matrix C, factorized, with its `slopes` in each coordinate.

    C must be positive definite, or else have exactly so many `negative` eigenvalues. If it is not so, everything is
    NaN. The array that is passed is overwritten, unless it is `kept`.
    """

    def __init__(self, matrix: np.ndarray, slopes: Sequence[Symmetric], negative: int = 0, kept: bool = False) -> None:
        self.slopes, self._variances, self._root = slopes, np.array(matrix.diagonal()), None
        if not negative and library_of(matrix) is jnp:
            root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
            self._root, self.logdet = root, 2 * np.log(np.asarray(root.diagonal())).sum()
            return
        reserve(matrix.size)
        if negative:  # JAX has no symmetric indefinite factorization.
            self.logdet, self.precision = indefinite_inverse(np.array(matrix), negative)
            return
        if _compact(matrix).ndim == 1:  # As it is when a search has switched the field off.
            self.logdet, self.precision = np.log(self._variances).sum(), np.diag(1 / self._variances)
            return
        root, failure = lapack.dpotrf(matrix.T, lower=True, overwrite_a=not kept)
        self._root = np.full_like(root, np.nan) if failure else root
        self.logdet = 2 * np.log(self._root.diagonal()).sum()

    @cached_property
    def precision(self) -> np.ndarray:
        """P, the inverse of C."""
        if isinstance(self._root, jax.Array):
            return cho_solve((self._root, True), jnp.eye(len(self._root)))
        lower = lapack.dpotri(self._root, lower=True)[0]
        np.fill_diagonal(lower, lower.diagonal() / 2)
        return np.add(lower, lower.T, order="C")

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """P times each of the `vectors`."""
        if self._root is None or not vectors.size:
            return np.asarray(vectors @ self.precision)
        columns = vectors.reshape(-1, len(self._root)).T
        if isinstance(self._root, jax.Array):
            return np.asarray(cho_solve((self._root, True), columns)).T.reshape(vectors.shape)
        return lapack.dpotrs(self._root, columns, lower=True)[0].T.reshape(vectors.shape)

    @cached_property
    def rounding(self) -> float:
        """The likely error of `logdet`: that of each pivot, relative to what the other variables leave of it."""
        return float(np.finfo(float).eps * abs(self._variances * self.precision.diagonal()).sum())

    @cached_property
    def logdet_slopes(self) -> np.ndarray:
        """The gradient of log det C."""
        of_rank = {1: self.precision.diagonal(), 2: self.precision}
        vdot = library_of(self.precision).vdot
        return np.array([0.0 if slope is None else vdot(of_rank[slope.ndim], slope) for slope in self.slopes])

    def slopes_times(self, vectors: np.ndarray) -> np.ndarray:
        """C_k times each of the `vectors`, with a first axis of coordinates."""
        products = np.zeros((len(self.slopes), *vectors.shape))
        for product, slope in zip(products, self.slopes, strict=True):
            if slope is not None:
                product[...] = vectors * slope if slope.ndim == 1 else vectors @ slope
        return products

    def products(self, vectors: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The inner products under P of sets of `vectors` (sets, count, n), summed over the count.

        With `weights` (count, count), the product of vector a of one set and b of another counts `weights[a, b]` times.
        """
        solved = self.solve(vectors if weights is None else weights @ vectors)
        return vectors.reshape(len(vectors), -1) @ solved.reshape(len(vectors), -1).T

    @cached_property
    def relative_slopes(self) -> dict[int, np.ndarray]:
        """P C_k, for each coordinate on which C depends."""
        slopes = {k: _compact(slope) for k, slope in enumerate(self.slopes) if slope is not None}
        return {k: self.precision * slope if slope.ndim == 1 else self.precision @ slope for k, slope in slopes.items()}

    @property
    def traces(self) -> np.ndarray:
        """The matrix of tr(P C_k P C_l)."""
        traces, relative = np.zeros(2 * [len(self.slopes)]), self.relative_slopes
        xp = library_of(self.precision)
        if len(relative) < 3 or self.precision.size * len(relative) > _STACKED:
            for k, left in relative.items():
                transposed = left.T.copy()
                traces[k, list(relative)] = [xp.vdot(transposed, right) for right in relative.values()]
        else:
            stack = xp.stack(list(relative.values()))
            traces[np.ix_(list(relative), list(relative))] = xp.tensordot(stack, stack, ((1, 2), (2, 1)))
        return traces


class RestrictedNormal(DenseNormal):
    """The same after the coefficients of a design X are integrated out, as REML does. `design` is X'.

    With F = X'C⁻¹X, every formula above holds for log det C + log det F, and for the least r'C⁻¹r over the
    coefficients, once P stands for C⁻¹ - C⁻¹X F⁻¹ X'C⁻¹ (Harville, 1977).
    """

    def __init__(self, whole: DenseNormal, design: np.ndarray) -> None:
        self._whole, self._solved = whole, whole.solve(design)
        self.slopes, self._variances = whole.slopes, whole._variances
        self.information = DenseNormal(self._solved @ design.T, ())  # F
        self.logdet = whole.logdet + self.information.logdet

    def coefficients(self, vectors: np.ndarray) -> np.ndarray:
        """The generalized least squares estimates for each of the `vectors`."""
        return self.information.solve(vectors @ self._solved.T)

    @cached_property
    def precision(self) -> np.ndarray:
        return self._whole.precision - self._solved.T @ self.information.solve(self._solved.T).T

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        return self._whole.solve(vectors) - self.coefficients(vectors) @ self._solved


def _compact(slope: np.ndarray) -> np.ndarray:
    """A matrix by its diagonal, if it has nothing else."""
    is_diagonal = slope.ndim == 2 and isinstance(slope, np.ndarray) and not slope[0, 1:].any()
    return slope.diagonal() if is_diagonal and np.count_nonzero(slope) == np.count_nonzero(slope.diagonal()) else slope
