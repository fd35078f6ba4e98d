"""The one record of where a fit ended: the point, the curvature there, and the verdict."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.arrays import Array, Integer, Tree, namespace
from jaxmle.solver.status import BOUNDARY, KINK


class Solution(NamedTuple):
    """Where a fit ended, in the model's p unconstrained coordinates.

    A covariance is stored as a root: a matrix with a column for each independent standard normal error. Shapes are
    those of one dataset. An axis of datasets comes last while the solver runs, and first in whatever a result holds. A
    field that a kind of model has no use for is None.
    """

    z: Array  # the coordinates. A hand-written model's end with those that are integrated out, at their mode
    side: Array  # -1 or 1 for a coordinate that belongs at that infinite end, and NaN for one that means nothing
    root: Array  # W with W W' the covariance of the coordinates that are maximized; None where they are too many
    loglik: Array
    objective: Array  # what was maximized: the log-likelihood less any penalty, and without some constants
    status: Array  # how the fit ended, as a code of `solver.status`
    cause: Array  # what lies behind a failure, as a code of `solver.status`
    steps: Array  # Newton steps taken
    blamed: Array  # the coordinates at fault in a failure; or, where there is no `root`, those that a kink pins
    direction: Array  # in which the likelihood rises or is flat, after a failure
    nodes: Array | None = (
        None  # of the rule of quadrature, where latents are integrated out approximately. 1 is Laplace
    )

    redundant: Array | None = None  # how many coordinates are settled by equalities, or in a regression held or idle
    binding: Array | None = None  # how many inequalities are zero, where the fit has any conditions

    starts: Array | None = None  # after random starts: the climbs, their distinct maxima, and those at the highest

    # Only a hand-written model has these.
    inner_variance: Array | None = None  # of each integrated coordinate, given the others
    fixed_effects_covariance: Array | None = None  # of those that REML integrates out
    factor: Factor | None = None  # of a sparse information, in place of `root`

    # Only a regression has these.
    axes: Any = None  # an array, along which the roots of the random terms' covariances are laid out
    latents: Array | None = None  # the modes of any latent() values beside predictors, which have an `inner_variance`
    limits: Any = None  # the directions in which coefficients are infinite or undetermined
    dispersion: Array | None = None  # Pearson's, by which a quasi-likelihood's covariance has been multiplied
    # The coefficients of wide columns. Beside their share of the errors of z, they have a variance given z, which is
    # kept for each of the reported coefficients.
    wide: Array | None = None
    wide_root: Array | None = None
    wide_variance: Array | None = None

    # Only a linear model has these, for its t tests.
    moves: Array | None = None  # what each independent error of the variances does to z
    cov_spread: Array | None = None  # and to the coefficients' covariance
    residual_squares: Array | None = None  # r'V⁻¹r, for Knapp and Hartung's factor

    @property
    def converged(self) -> Array:
        return self.status <= BOUNDARY

    @property
    def is_on_kink(self) -> Array:
        return (self.status == BOUNDARY) & (self.cause == KINK)

    @property
    def at_edges(self) -> Array:
        """`z`, with ±inf for each coordinate that lies on an edge of its constraint. Any axis of datasets is first."""
        xp, count = namespace(self.z, self.side), self.side.shape[-1]
        with np.errstate(invalid="ignore"):
            outer = xp.where(self.side == 0, self.z[..., :count], xp.where(self.side == 0, 1, self.side) * np.inf)
        return xp.concatenate([outer, self.z[..., count:]], -1)


def rows_of(tree: Tree, which: Integer | slice | tuple[()] | None) -> Tree:
    """Select some datasets from arrays whose axis of datasets is first. `which=None` adds that axis instead."""
    return jax.tree.map(lambda leaf: leaf[which], tree)


def stacked(members: list[Tree]) -> Tree:
    """Join batches of datasets along their first axis."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *members)


def unless_failed(tree: Tree, converged: np.ndarray) -> Tree:
    """Put NaN in place of the datasets that have no verified maximum. The axis of datasets is first."""
    if converged.all():
        return tree
    return jax.tree.map(
        lambda leaf: np.where(converged.reshape(converged.shape + (1,) * (leaf.ndim - converged.ndim)), leaf, np.nan),
        tree,
    )
