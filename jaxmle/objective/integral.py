"""Laplace's approximation to an integral over u, as a plain function of the parameters t for JAX to differentiate.

With F the joint log-likelihood, û(t) its mode and H = -F_uu there (Tierney and Kadane, 1986),

    log ∫ exp F(t, u) du  ≈  F(t, û) - log det H / 2 + q log(2π) / 2.

The search for û is not differentiated. The implicit function theorem gives its slope, H⁻¹ F_ut, from F_u(t, û) = 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.differentiable import log_determinant, solve
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array
from jaxmle.solver.mode import find_mode
from jaxmle.solver.status import INTERIOR


class Integrand(NamedTuple):
    """A joint log-likelihood F. Each function takes the parameters, which are any pytree, and the vector u.

    `information` gives the entries of H that `plan` lists, starting with one on the diagonal for each unknown.
    Unknowns of one of the `kinds` have similar units. If some unknowns follow from the others, `complete` appends them.
    """

    slope: Callable[[Any, Array], tuple[Array, Array]]  # F and F_u
    information: Callable[[Any, Array], Array]
    diagonal: Callable[[Array], Array]  # of H, from its entries
    plan: Plan
    kinds: Array
    is_quadratic: bool = False
    complete: Callable[[Any, Array], Array] = lambda parameters, u: u


class Integral(NamedTuple):
    """`value` is F - log det H / 2, without the constant; NaN if there is no mode. The rest are at the mode."""

    value: Array
    mode: Array
    entries: Array


def laplace_integral(integrand: Integrand, parameters: Any, start: Array) -> Integral:
    """The approximation at some parameters, with the search for the mode begun at `start`."""
    # Under vmap the searches go in turn: each takes its own number of steps, and LAPACK gets no batch.
    search = jax.custom_batching.sequential_vmap(partial(_search, integrand))
    mode, numbers, is_found = search(jax.lax.stop_gradient(parameters), start)
    factor = Factor(integrand.plan, numbers)
    mode = jax.lax.custom_root(
        lambda u: -integrand.slope(parameters, u)[1],
        mode,
        lambda _, found: found,
        lambda times, side: solve(factor, times, side),
    )
    entries = integrand.information(parameters, mode)
    value = integrand.slope(parameters, mode)[0] - log_determinant(factor, entries) / 2
    return Integral(value * jnp.where(is_found, 1.0, np.nan), mode, entries)


def _search(integrand: Integrand, parameters: Any, start: Array) -> tuple[Array, Array, Array]:
    """The mode, the numbers in the factor of H there, and whether it is a mode."""
    if integrand.is_quadratic:
        factor = factorize(integrand.plan, integrand.information(parameters, start))
        mode = start + factor.solve(integrand.slope(parameters, start)[1])
        return mode, factor.numbers, jnp.isfinite(factor.logdet)

    def expand(u: Array) -> tuple[Array, ...]:
        u = integrand.complete(parameters, u)
        entries = integrand.information(parameters, u)
        return *integrand.slope(parameters, u), entries, integrand.diagonal(entries)

    search = find_mode(expand, integrand.plan, integrand.kinds, start, jnp)
    mode = integrand.complete(parameters, search.place.u)
    return mode, search.factor, search.outcome == INTERIOR
