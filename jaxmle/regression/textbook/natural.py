"""From the variances and other parameters that a regression reports, back to what its likelihood reads.

Each map is measured from the estimates, so that those are reproduced to rounding however the columns are scaled.
"""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.linalg import inverse_root
from jaxmle.problem.constraints import Setting
from jaxmle.problem.natural import coordinates_of, inside_constraint, interior_values
from jaxmle.problem.parameters import Layout

# The least squared pivot of a covariance's root, as shares of its variance, the fitted variances, and one row's error.
_LEAST_PIVOT = 1e-13, 1e-16, 1e-18
# How far below zero rounding may take an eigenvalue of a matrix of correlations.
_ROUNDING = 1e-9


@pytree("layout", "leaves")
class ConstrainedMap:
    """From the `leaves` of `params` that hold a family's or a structure's parameters to their coordinates."""

    layout: Layout
    leaves: tuple[int, ...]
    settings: list[Setting]
    estimates: list[Array]  # of each of the leaves
    interior: list[Array]  # the same at the fitted coordinates, which are finite even for an estimate on a limit

    @classmethod
    def of(
        cls, read: tuple[Layout, list[Setting]], leaves: Sequence[int], estimates: Sequence[Array], z: np.ndarray
    ) -> Self:
        """Build the map for a layout and its settings, given all the fitted leaves and the layout's fitted `z`."""
        layout, settings = read
        chosen = [np.reshape(estimates[k], entry.shape) for k, entry in zip(leaves, layout.entries, strict=True)]
        return cls(layout, tuple(leaves), settings, chosen, interior_values(layout, settings, z))

    def __call__(self, values: Sequence[Array]) -> Array:
        pieces = [jnp.zeros(0)]
        for k, (leaf, entry) in enumerate(zip(self.leaves, self.layout.entries, strict=True)):
            value = inside_constraint(entry, values[leaf].reshape(entry.shape), self.estimates[k], self.interior[k])
            pieces.append(coordinates_of(entry, self.settings[k], value))
        return jnp.concatenate(pieces)


@pytree()
class RootMap:
    """From the standard deviations and correlations of a term such as (1 + x | g) to a root of its covariance.

    The root is `axes` times a lower triangle, as in the fit, since a rule of quadrature depends on that choice.
    """

    axes: Array
    whitening: Array  # from the user's effects to those along the axes
    fitted: Array  # the fitted covariance along the axes
    reported: Array  # the same among the user's effects, from the estimates
    correlations: Array  # their estimates, NaN beside a standard deviation of zero

    @classmethod
    def of(cls, transform: np.ndarray, axes: np.ndarray, root: np.ndarray, sd: np.ndarray, cor: np.ndarray) -> Self:
        """Build the map from the fitted `root` in the term's basis, which `transform` takes to the user's effects."""
        triangle, reported = np.linalg.solve(axes, root), _correlation_matrix(np.nan_to_num(cor), len(sd))
        return cls(
            axes,
            np.linalg.solve(axes, _left_inverse(transform)),
            triangle @ triangle.T,
            sd * reported * sd[:, None],
            cor,
        )

    def __call__(self, sd: Array, cor: Array) -> Array:
        """The root (k, k), for `sd` (k,) and the correlations below the diagonal. NaN if no covariance has them."""
        matrix = _correlation_matrix(jnp.where(jnp.isnan(cor) & jnp.isnan(self.correlations), 0.0, cor), len(sd))
        cov = self.fitted + self.whitening @ (sd * matrix * sd[:, None] - self.reported) @ self.whitening.T
        least = _LEAST_PIVOT[0] * abs(cov.diagonal()) + _LEAST_PIVOT[1] * self.fitted.trace() + _LEAST_PIVOT[2]
        among_varying = matrix * ((sd > 0) & (sd[:, None] > 0)) + _ROUNDING * np.eye(len(sd))
        is_valid = (sd >= 0).all() & jnp.isfinite(inverse_root(among_varying[..., None])).all()
        return self.axes @ _cholesky(cov, least) * jnp.where(is_valid, 1.0, np.nan)


def _left_inverse(transform: np.ndarray) -> np.ndarray:
    """Invert the map from a term's basis to its effects. An aliased effect has a row of zeros, and is left out."""
    inverse, is_kept = np.zeros(transform.T.shape), transform.any(1)
    inverse[:, is_kept] = np.linalg.inv(transform[is_kept])
    return inverse


def _correlation_matrix(cor: Array, size: int) -> Array:
    """The correlation matrix whose entries below the diagonal, row by row, are `cor`."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size, -1)] = 1 + np.arange(len(cor))
    return namespace(cor).concatenate([np.ones(1), cor])[places + places.T]


def _cholesky(matrix: Array, least: Array) -> Array:
    """The lower root of a semidefinite matrix, with the squared pivots raised to `least`.

    The likelihood is smooth in a singular covariance, though its root is not. A tiny pivot keeps the chain rule finite.
    """
    columns = []
    for k in range(len(matrix)):
        pivot = matrix[k, k] - jax.lax.stop_gradient(matrix[k, k])
        pivot += jax.lax.stop_gradient(jnp.maximum(matrix[k, k], least[k]))
        columns.append(matrix[k].at[k].set(pivot) * (np.arange(len(matrix)) >= k) / jnp.sqrt(pivot))
        matrix = matrix - columns[-1] * columns[-1][:, None]
    return jnp.stack(columns, 1)
