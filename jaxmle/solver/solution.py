"""The one record of where a fit ended: the point, the curvature there, and the verdict."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.arrays import Array, Tree, namespace
from jaxmle.solver.status import BOUNDARY, KINK


class Solution(NamedTuple):
    """In the model's unconstrained coordinates. Errors are roots, with a column for each independent standard normal.

    An axis of datasets comes last while the solver runs, and first in whatever a result holds. A field that a kind of
    model has no use for is None.
    """

    z: Array  # the coordinates. A hand-written model's end with those that are integrated out, at their mode
    side: Array  # -1 or 1 for a coordinate that belongs at that infinite end, and NaN for one that means nothing
    root: Array  # W with W W' the covariance of the coordinates that are maximized; None where they are too many
    loglik: Array
    objective: Array  # what was maximized: the log-likelihood less any penalty, and without some constants
    status: Array
    cause: Array
    steps: Array
    blamed: Array  # for a failure; or, where there is no `root`, the coordinates that a kink pins
    direction: Array  # in which the likelihood rises or is flat, after a failure
    nodes: Array = None  # of the rule of quadrature, where latents are integrated out approximately. 1 is Laplace

    # Of a hand-written model.
    inner_variance: Array = None  # of each integrated coordinate, given the others
    fixed_effects_covariance: Array = None  # of those that REML integrates out
    factor: Factor | None = None  # of a sparse information, in place of `root`

    # Of a regression.
    axes: Array = None  # along which the roots of the random terms' covariances are laid out
    limits: Any = None  # the directions in which coefficients are infinite or undetermined
    redundant: Array = None  # how many coefficients one group of a table leaves undetermined
    dispersion: Array = None  # Pearson's, by which a quasi-likelihood's covariance has been multiplied
    # The coefficients of wide columns. Beside their share of the errors of z, they have a variance given z.
    wide: Array = None
    wide_root: Array = None
    wide_variance: Array = None

    # Of a linear model, for t tests.
    moves: Array = None  # what each independent error of the variances does to z
    cov_spread: Array = None  # and to the coefficients' covariance
    residual_squares: Array = None  # r'V⁻¹r, for Knapp and Hartung's factor

    @property
    def converged(self) -> Array:
        return self.status <= BOUNDARY

    @property
    def is_on_kink(self) -> Array:
        return (self.status == BOUNDARY) & (self.cause == KINK)

    @property
    def at_edges(self) -> Array:
        """`z`, infinite on an edge. Any axis of datasets is first."""
        xp, count = namespace(self.z, self.side), self.side.shape[-1]
        with np.errstate(invalid="ignore"):
            outer = xp.where(self.side == 0, self.z[..., :count], xp.where(self.side == 0, 1, self.side) * np.inf)
        return xp.concatenate([outer, self.z[..., count:]], -1)


def rows_of(tree: Tree, which: Any) -> Tree:
    """Some datasets of arrays whose axis of datasets is first. None adds that axis to one dataset's."""
    return jax.tree.map(lambda leaf: leaf[which], tree)


def stacked(members: list[Tree]) -> Tree:
    """Batches of datasets, one after another."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *members)


def unless_failed(tree: Tree, converged: np.ndarray) -> Tree:
    """NaN for the datasets that have no verified maximum."""
    if converged.all():
        return tree
    return jax.tree.map(
        lambda leaf: np.where(converged.reshape(converged.shape + (1,) * (leaf.ndim - converged.ndim)), leaf, np.nan),
        tree,
    )
