"""The density of a Gaussian Markov random field, for hand-written likelihoods."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxmle.covariances.intrinsic import null_space, random_walk
from jaxmle.covariances.matrices import read_symmetric
from jaxmle.linalg.callback import on_host
from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.arrays import Array, is_traced


def gmrf(matrices: Sequence[Any]) -> "Gmrf":
    """Make the normal distribution of mean zero whose precision is a weighted sum of some sparse matrices.

    Make it outside the log-likelihood, since it orders the matrices for factorization. Where all the matrices send some
    vectors to zero, such as a level or a slope, the field is intrinsic: its density says nothing of those directions,
    and is the normal one in the others.

    Args:
        matrices: A list of symmetric SciPy sparse matrices of one size.

    Returns:
        A `Gmrf`, whose `logpdf` takes the weights.
    """
    given = [matrices] if sparse.issparse(matrices) or getattr(matrices, "ndim", 0) == 2 else list(matrices)
    read = [read_symmetric(matrix, f"matrices[{k}]") for k, matrix in enumerate(given)]
    if len({matrix.shape for matrix in read}) != 1:
        raise ValueError(f"gmrf takes one or more matrices of one size, not of shapes {[m.shape for m in read]}.")
    try:
        return Gmrf(read)
    except TooLargeError as error:
        raise ValueError(f"The field's precision is too dense: {error}.") from None


class Gmrf:
    """A Gaussian Markov random field whose precision is a weighted sum of sparse matrices, as `gmrf` makes it."""

    def __init__(self, matrices: list[sparse.csr_array]) -> None:
        self.size, lower = matrices[0].shape[0], sparse.tril(sum(map(abs, matrices))).tocoo()
        if not lower.count_nonzero():
            raise ValueError("The matrices of gmrf are zero.")
        values, is_link = np.array([matrix[lower.row, lower.col] for matrix in matrices]), lower.row != lower.col
        self._rows, self._columns, self._links = lower.row[is_link], lower.col[is_link], values[:, is_link]
        sums = np.array([matrix.sum(1) for matrix in matrices])
        sizes = np.array([abs(matrix).sum(1) for matrix in matrices])
        self._row_sums = np.where(abs(sums) > 1e-14 * sizes, sums, 0.0)

        # One matrix has its determinant once and for all, at a weight of this sign.
        self._sign = np.sign(matrices[0].trace())
        if len(matrices) == 1 and (walk := random_walk(matrices[0])):
            self._rank, logdet = walk
        else:
            held, logdet = null_space(matrices)
            is_free = np.isin(np.arange(self.size), held, invert=True)
            number, kept = np.cumsum(is_free) - 1, is_free[lower.row] & is_free[lower.col]
            self._rank, self._values = self.size - len(held), (values * (1 + is_link))[:, kept]
            self._plan = analyse(number[lower.row[kept]], number[lower.col[kept]], self._rank)
            logdet += self._factorized((self._sign,)).logdet if len(matrices) == 1 else 0.0
        self._constant = logdet - self._rank * np.log(2 * np.pi)
        # The search for the latents' mode asks again and again at the same weights.
        self._factor, self._derivative = lru_cache(1)(self._factorized), lru_cache(6)(self._differentiated)

    def logpdf(self, u: Array, weights: Array) -> Array:
        """Return the log-density of the field, which is NaN if the precision is not positive definite.

        Args:
            u: The field's values, as a vector. An array with further leading axes gives a result for each vector.
            weights: The weight of each matrix in the precision.
        """
        xp = jnp if is_traced(u, weights) else np
        u, weights = xp.asarray(u), xp.atleast_1d(xp.asarray(weights, float))
        if u.shape[-1:] != (self.size,) or weights.shape != (len(self._links),):
            raise ValueError(
                f"This field takes {self.size:,} values and {len(self._links)} weights, but was given shapes "
                f"{u.shape} and {weights.shape}. For a lattice, pass u.ravel()."
            )
        # Written in differences, the sum does not cancel where the field is smooth or far from zero.
        steps = u[..., self._rows] - u[..., self._columns]
        quadratic = (weights @ self._row_sums * u**2).sum(-1) - (weights @ self._links * steps**2).sum(-1)
        if len(weights) == 1:
            logdet = self._rank * xp.log(xp.where(self._sign * weights[0] > 0, self._sign * weights[0], np.nan))
        else:
            logdet = _logdet(self, 0, weights) if xp is jnp else self._at(0, weights)
        return (logdet + self._constant - quadratic) / 2

    def __repr__(self) -> str:
        return f"<gmrf of {self.size:,} values and {len(self._links)} weights>"

    def _at(self, order: int, weights: np.ndarray) -> np.ndarray:
        return self._derivative(int(order), tuple(weights.tolist()))

    def _factorized(self, weights: tuple[float, ...]) -> Factor:
        return factorize(self._plan, weights @ self._values)

    def _differentiated(self, order: int, weights: tuple[float, ...]) -> np.ndarray:
        """The log-determinant of the precision, its gradient or its Hessian in the weights, for order 0, 1 or 2."""
        factor = self._factor(weights)
        if not order:
            return np.asarray(factor.logdet)
        return (factor.selected_inverse() if order == 1 else factor.inverse_change(self._values)) @ self._values.T


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _logdet(field: Gmrf, order: int, weights: Array) -> Array:
    """A derivative of the log-determinant in the weights."""
    return on_host(field._at, weights.shape * order, order, weights)


@_logdet.defjvp
def _(field: Gmrf, order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if order > 1:
        raise TypeError("The log-determinant of a gmrf has two derivatives, and so its weights cannot be latent.")
    return _logdet(field, order, *primals), _logdet(field, order + 1, *primals) @ tangents[0]
