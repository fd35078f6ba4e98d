"""The marginal objective of many latents, in time linear in their number.

With F the joint log-likelihood, N = -F_uu, and G = F - log det N / 2 (plus any quadrature), L(t) = G(t, u(t)) at the
mode u(t). With P the derivative of (t, u(t)) and v = N⁻¹ G_u, the implicit function theorem gives exactly

    L' = P' G'    and    L'' = P' (G + v' F_u)'' P.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.structured import Pattern, factor, solve
from jaxmle.objective.marginal import Mode, Total, map_sparing
from jaxmle.objective.mode import find_mode, scrambled
from jaxmle.objective.quadrature import Summands
from jaxmle.objective.terms import Part, map_within
from jaxmle.solver.newton import STEADY, Point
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


def integrate(
    total: Total,
    largest: int,
    pattern: Pattern,
    correction: Callable[[Array, Array], Array] | None,
    outer: Array,
    previous: Mode,
) -> Point:
    """The marginal objective, NaN where the mode is not found. `correction(z, products)` is the quadrature's."""
    size, count = len(outer), len(previous.z)

    def joint(t: Array, u: Array) -> Array:
        return total(Part.value, jnp.concatenate([t, u]))

    slope = jax.value_and_grad(joint, 1)

    def expand(t: Array, u: Array, directions: int = 1) -> tuple[Array, Array, Array]:
        def along(colour: Array) -> tuple[Array, Array, Array]:
            (value, gradient), (_, product) = jax.jvp(lambda u: slope(t, u), (u,), (-pattern.seed(colour),))
            return value, gradient, product

        values, gradients, products = map_sparing(along, np.arange(pattern.colours), largest * directions)
        return values[0], gradients[0], products

    def objective(t: Array, u: Array, ridge: Array) -> tuple[Array, tuple[Array, Array]]:
        value, _, products = expand(t, u, size)
        logdet, covariance, _ = factor(pattern, pattern.add_diagonal(products, ridge))
        extra = correction(jnp.concatenate([t, u]), products) if correction else 0
        return value - logdet / 2 + extra + count * np.log(2 * np.pi) / 2, (logdet, covariance)

    search = find_mode(lambda u: expand(outer, u), pattern, previous.z)
    u = search.u + jnp.where(search.outcome == INTERIOR, search.step.step, 0)
    products = expand(outer, u)[2]
    unit = jnp.sqrt(pattern.diagonal(products))
    # With no parameter to maximize over, one idle direction still yields the value.
    axes, probe = np.eye(max(size, 1), size), unit * scrambled(count)
    pulls = map_within(lambda dt: jax.jvp(lambda t: slope(t, u)[1], (outer,), (dt,))[1], axes, largest)
    solved = solve(pattern, products, jnp.concatenate([probe[None], pulls]))[0]
    path = solved[1:]

    def expand_along_path(function: Callable[[Array, Array], Any], work: int) -> tuple[Array, Any]:
        """Of a function that gives more results and then gradients in t and in u: P' Hessian P, and its results."""

        def along(direction: tuple[Array, Array]) -> tuple[Array, Any]:
            results, (_, changes) = jax.jvp(function, (outer, u), direction)
            return changes[0] + (path @ changes[1])[:size], results

        rows, results = map_within(along, (axes, path), work)
        return rows[:size], jax.tree.map(lambda leaf: leaf[0], results)

    differentiated = jax.value_and_grad(objective, (0, 1, 2), has_aux=True)
    work = max(largest, count) * pattern.colours
    hessian, ((value, (logdet, covariance)), (in_t, in_u, in_ridge)) = expand_along_path(
        lambda t, u: differentiated(t, u, jnp.zeros(count)), work
    )
    adjoint = solve(pattern, products, in_u[None])[0][0]
    bend = lambda t, u: jax.jvp(lambda u: jax.grad(joint, (0, 1))(t, u), (u,), (adjoint,))[1]
    hessian += expand_along_path(lambda t, u: ((), bend(t, u)), largest)[0]

    # The function's own Hessian must undo the structured solve, or the pattern has missed an entry.
    residual = (jax.jvp(lambda u: slope(outer, u)[1], (u,), (solved[0],))[1] + probe) / unit
    is_verified = abs(residual).max() < 1e-7 * abs(solved[0] * unit).max()
    # On a drift to infinity the decrement vanishes too, but the curvature does not settle.
    is_found = (search.outcome == INTERIOR) & (abs(logdet - search.step.logdet) < STEADY) & is_verified
    variance = jnp.where(is_found, -2 * in_ridge, jnp.where(search.outcome == INVALID, np.nan, np.inf))
    effects = len(previous.covariance)
    mode = Mode(u, variance, covariance[:effects, :effects])
    return Point(jnp.where(is_found, value, np.nan), in_t + (path @ in_u)[:size], (hessian + hessian.T) / 2, mode)
