"""The marginal objective of many latents, in time linear in their number.

With F the joint log-likelihood, N = -F_uu, and G = F - log det N / 2 (plus any quadrature), L(t) = G(t, u(t)) at the
mode u(t). With P the derivative of (t, u(t)) and v = N⁻¹ G_u, the implicit function theorem gives exactly

    L' = P' G'    and    L'' = P' (G + v' F_u)'' P.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.structured import Pattern, factor, solve
from jaxmle.objective.marginal import Mode, Total, map_sparing
from jaxmle.objective.mode import find_mode, scrambled
from jaxmle.objective.quadrature import Summands
from jaxmle.objective.terms import WORKING_SIZE, Part
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR, INVALID


class Structure(NamedTuple):
    """The arrays that describe a model's latents."""

    pattern: Pattern
    summands: Summands | None

    def mapped(self) -> "Structure":
        """For each array, whether it has an axis of datasets."""
        flags = jax.tree.map(lambda _: False, self)
        owners = self.summands and [own.ndim > 1 for own in self.summands.owners]
        return flags._replace(summands=flags.summands and flags.summands._replace(owners=owners))


@dataclass(frozen=True)
class Split:
    """Stands for the vector of all coordinates. Joined, the outer ones would be differentiated with the inner."""

    outer: Array
    inner: Array

    def __getitem__(self, span: slice) -> Array:
        size = len(self.outer)
        return self.outer[span] if span.start < size else self.inner[span.start - size : span.stop - size]


def integrate(
    total: Total, largest: int, pattern: Pattern, correction: Callable[..., Array] | None, outer: Array, previous: Mode
) -> Point:
    """The marginal objective, NaN where the mode is not found. `correction(t, u, products)` is the quadrature's."""
    size, count = len(outer), len(previous.z)
    slope = jax.value_and_grad(lambda t, u: total(Part.value, Split(t, u)), 1)

    def expand(t: Array, u: Array) -> tuple[Array, Array, Array]:
        """F, F_u and the products of N."""

        def along(colour: Array) -> tuple[Array, Array, Array]:
            (value, gradient), (_, product) = jax.jvp(lambda u: slope(t, u), (u,), (-pattern.seed(colour),))
            return value, gradient, product

        values, gradients, products = map_sparing(along, np.arange(pattern.colours), largest)
        return values[0], gradients[0], products

    @jax.jit
    def lagrangian(t: Array, u: Array, adjoint: Array, ridge: Array) -> tuple[Array, Array]:
        """G + v' F_u. Its slope in a `ridge` on N's diagonal gives the variances."""
        value, gradient, products = expand(t, u)
        logdet, covariance, _ = factor(pattern, pattern.add_diagonal(products, ridge))
        extra = correction(t, u, products) if correction else 0
        return value - logdet / 2 + extra + adjoint @ gradient, covariance

    search = find_mode(lambda u: expand(outer, u), pattern, previous.z)
    u, products, zero = search.u, search.products, jnp.zeros(count)
    (value, covariance), (in_t, in_u, in_ridge) = jax.value_and_grad(lagrangian, (0, 1, 3), has_aux=True)(
        outer, u, zero, zero
    )
    unit = jnp.sqrt(pattern.diagonal(products))
    probe, axes = unit * scrambled(count), np.eye(size)
    pulls = jax.lax.map(jax.linearize(lambda t: slope(t, u)[1], outer)[1], axes)
    solved = solve(pattern, products, jnp.concatenate([probe[None], in_u[None], pulls]))[0]
    path = solved[2:]

    steepest = jax.grad(lambda t, u: lagrangian(t, u, solved[1], zero)[0], (0, 1))

    def afresh(dt: Array, du: Array) -> tuple[Array, Array]:
        """The terms' stored derivatives would take some thirty arrays. The zero keeps XLA from storing them anyway."""
        return jax.jvp(steepest, (outer + 0 * dt, u + 0 * du), (dt, du))[1]

    change = afresh if largest * min(pattern.colours, 4) > WORKING_SIZE // 2 else jax.linearize(steepest, outer, u)[1]

    def hessian_row(direction: tuple[Array, Array]) -> Array:
        of_t, of_u = change(*direction)
        return of_t + path @ of_u

    hessian = jax.lax.map(hessian_row, (axes, path))

    # The function's own Hessian must undo the structured solve, or the pattern has missed an entry.
    residual = (jax.jvp(lambda u: slope(outer, u)[1], (u,), (solved[0],))[1] + probe) / unit
    is_found = (search.outcome == INTERIOR) & (abs(residual).max() < 1e-7 * abs(solved[0] * unit).max())
    variance = jnp.where(is_found, -2 * in_ridge, jnp.where(search.outcome == INVALID, np.nan, np.inf))
    effects = len(previous.covariance)
    value = jnp.where(is_found, value + count * np.log(2 * np.pi) / 2, np.nan)
    return Point(
        value, in_t + path @ in_u, (hessian + hessian.T) / 2, Mode(u, variance, covariance[:effects, :effects])
    )
