"""The density of a Gaussian Markov random field, for hand-written likelihoods."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxmle.covariances.matrices import read_symmetric
from jaxmle.linalg.callback import on_host
from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.arrays import Array, is_traced


def gmrf(matrices: Sequence[Any]) -> "Gmrf":
    """A normal distribution of mean zero whose precision is a weighted sum of symmetric SciPy sparse `matrices`.

    Make it outside the log-likelihood, since it orders the matrices for factorization. Where the rows of every matrix
    sum to zero, the field is intrinsic: its density is that of its differences, and says nothing of its level.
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
    """See `gmrf`."""

    def __init__(self, matrices: list[Any]) -> None:
        self.size, pattern = matrices[0].shape[0], sum(map(abs, matrices))
        lower = sparse.tril(pattern).tocoo()
        self._rows, self._columns = lower.row, lower.col
        doubled = np.where(lower.row == lower.col, 1, 2)
        self._values = np.array([doubled * matrix[lower.row, lower.col] for matrix in matrices])

        # An intrinsic part has the determinant of what is left without one node, times its number of nodes.
        count, part = csgraph.connected_components(pattern, directed=False)
        has_level = np.any([abs(m.sum(1)) > 1e-12 * abs(m).sum(1) for m in matrices], axis=0)
        free = np.flatnonzero(np.bincount(part, has_level, count) == 0)
        is_kept = np.ones(self.size, bool)
        is_kept[np.unique(part, return_index=True)[1][free]] = False
        if not is_kept.any():
            raise ValueError("The matrices of gmrf are zero.")
        number, self._kept = np.cumsum(is_kept) - 1, is_kept[lower.row] & is_kept[lower.col]
        self._plan = analyse(number[lower.row[self._kept]], number[lower.col[self._kept]], int(is_kept.sum()))
        self._constant = np.log(np.bincount(part)[free]).sum() - is_kept.sum() * np.log(2 * np.pi)
        # The search for the latents' mode asks again and again at the same weights.
        self._factor, self._derivative = lru_cache(1)(self._factorized), lru_cache(6)(self._differentiated)

    def logpdf(self, u: Array, weights: Array) -> Array:
        """The log-density of the vector `u`, or of each along its last axis. NaN if the precision is not definite."""
        xp = jnp if is_traced(u, weights) else np
        u, weights = xp.asarray(u), xp.atleast_1d(xp.asarray(weights, float))
        if u.shape[-1:] != (self.size,) or weights.shape != (len(self._values),):
            raise ValueError(
                f"This field takes {self.size:,} values and {len(self._values)} weights, but was given shapes "
                f"{u.shape} and {weights.shape}. For a lattice, pass u.ravel()."
            )
        quadratic = (weights @ self._values * u[..., self._rows] * u[..., self._columns]).sum(-1)
        logdet = _logdet(self, 0, weights) if xp is jnp else self._at(0, weights)
        return (logdet + self._constant - quadratic) / 2

    def __repr__(self) -> str:
        return f"<gmrf of {self.size:,} values and {len(self._values)} weights>"

    def _at(self, order: int, weights: np.ndarray) -> np.ndarray:
        return self._derivative(int(order), tuple(weights.tolist()))

    def _factorized(self, weights: tuple[float, ...]) -> Factor:
        return factorize(self._plan, (weights @ self._values)[self._kept])

    def _differentiated(self, order: int, weights: tuple[float, ...]) -> np.ndarray:
        factor = self._factor(weights)
        if not order:
            return np.asarray(factor.logdet)
        values = self._values[:, self._kept]
        return (factor.selected_inverse() if order == 1 else factor.inverse_change(values)) @ values.T


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _logdet(field: Gmrf, order: int, weights: Array) -> Array:
    """A derivative of the log-determinant in the weights."""
    return on_host(field._at, weights.shape * order, order, weights)


@_logdet.defjvp
def _(field: Gmrf, order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if order > 1:
        raise TypeError("The log-determinant of a gmrf has two derivatives, and so its weights cannot be latent.")
    return _logdet(field, order, *primals), _logdet(field, order + 1, *primals) @ tangents[0]
