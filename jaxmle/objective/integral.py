"""Laplace's approximation to an integral over u, as a plain function of the parameters t for JAX to differentiate.

With F the joint log-likelihood, û(t) its mode and H = -F_uu there (Tierney and Kadane, 1986),

    log ∫ exp F(t, u) du  ≈  F(t, û) - log det H / 2 + q log(2π) / 2.

The search for û is not differentiated. The implicit function theorem gives its slope, H⁻¹ F_ut, from F_u(t, û) = 0.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.differentiable import log_determinant, solve
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.solver.mode import find_mode
from jaxmle.solver.status import INTERIOR


class Integrand:
    """A joint log-likelihood F at some parameters, as a function of the vector u. A subclass is a pytree."""

    is_quadratic = False

    def slope(self, u: Array) -> tuple[Array, Array]:
        """The value F and the gradient F_u."""
        raise NotImplementedError

    def information(self, u: Array) -> Array:
        """The entries of H that `pattern` lists, which start with one on the diagonal for each unknown."""
        raise NotImplementedError

    def pattern(self) -> tuple[Plan, Array]:
        """The plan for factorizing H, and a kind for each unknown. Those of one kind have similar units."""
        raise NotImplementedError

    def diagonal(self, entries: Array) -> Array:
        """The diagonal of H, given its entries."""
        return entries[: len(self.pattern()[1])]

    def complete(self, u: Array) -> Array:
        """`u` with any further unknowns that follow from it, as the other methods take it."""
        return u

    def places(self) -> tuple[Array, Array]:
        """Pairs of unknowns that tie H's independent blocks together, such as its entries. By default it has one."""
        return np.zeros(size := len(self.pattern()[1]), int), np.arange(size)

    def repeats(self) -> Numeric:
        """How often each unknown counts, where independent blocks of them have weights."""
        return 1.0

    def refinement(self, mode: Array, entries: Array) -> Numeric:
        """What any rule of quadrature adds to Laplace's value, given the mode and the entries of H there."""
        return 0.0

    def expand(self, u: Array) -> tuple[Array, ...]:
        """F, F_u, the entries of H and its diagonal, as the search for the mode takes them."""
        entries = self.information(u := self.complete(u))
        return *self.slope(u), entries, self.diagonal(entries)


class MarginalLoglik(Protocol):
    """A fit's log-likelihood as a function of the leaves of `params`. It is a pytree."""

    @property
    def has_integral(self) -> bool:
        """Whether anything is integrated out."""

    def joint(self, values: list[Array]) -> tuple[Integrand, Array]:
        """What is integrated, and where to begin the search for its mode."""

    def __call__(self, values: list[Array]) -> Array: ...


class Integral(NamedTuple):
    """`value` is F - log det H / 2, without the constant; NaN if there is no mode. The rest are at the mode."""

    value: Array
    mode: Array
    entries: Array
    factor: Factor


def laplace_integral(integrand: Integrand, start: Array) -> Integral:
    """Laplace's approximation for this integrand, with the search for the mode begun at `start`."""
    # Under vmap the searches run one after another: their numbers of steps differ, and LAPACK gets no batch.
    mode, numbers, is_found = jax.custom_batching.sequential_vmap(_search)(*jax.lax.stop_gradient((integrand, start)))
    factor = Factor(integrand.pattern()[0], numbers)
    mode = jax.lax.custom_root(
        lambda u: -integrand.slope(u)[1], mode, lambda _, known: known, lambda times, side: solve(factor, times, side)
    )
    entries = integrand.information(mode)
    value = integrand.slope(mode)[0] - log_determinant(factor, entries) / 2
    return Integral(value * jnp.where(is_found, 1.0, np.nan), mode, entries, factor)


def _search(integrand: Integrand, start: Array) -> tuple[Array, Array, Array]:
    """The mode, the numbers in the factor of H there, and whether it is a mode."""
    plan, kinds = integrand.pattern()
    if integrand.is_quadratic:
        factor = factorize(plan, integrand.information(start))
        return start + factor.solve(integrand.slope(start)[1]), factor.numbers, jnp.isfinite(factor.logdet)
    search = find_mode(integrand.expand, plan, kinds, start, jnp)
    return integrand.complete(search.place.u), search.factor, search.outcome == INTERIOR
