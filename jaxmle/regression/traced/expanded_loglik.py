"""`fit.objective` for predictors that are expanded in the user's function: its marginal, as a function of `params`."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.inference.objective import dense_plan, integrand_of, marginal_loglik
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.objective.integral import Integrand
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.regression.textbook.coefficient_map import CoefficientMap
from jaxmle.regression.textbook.natural import ConstrainedMap
from jaxmle.regression.textbook.plain_priors import PlainPrior, ScaledPrior
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.solver.solution import Solution


@pytree("coefficient_leaves", "model")
class ExpandedLoglik:
    """The first four fields take the leaves of `params` to the coordinates, as those of `RegressionLoglik` do.

    Each unstructured term's root is passed as its axes, so theta is that of the identity.
    """

    coefficient_leaves: tuple[int, ...]
    coefficients: CoefficientMap
    scalars: ConstrainedMap
    priors: list[PlainPrior]
    theta: Array
    free: Array  # the coordinates that are the model's outer ones
    lead: Array  # and those that REML integrates out
    model: TracedModel
    arguments: Arguments
    mode: Array  # of the inner coordinates, at the estimates
    plan: Plan | None
    constant: Array  # of REML's flat prior

    @classmethod
    def of(cls, solver: TracedSolver, maximum: Solution, *maps: Any) -> Self:
        """For the `maximum` of one response, given the first four fields."""
        model, (arguments, z) = solver.expanded.model, solver.at_maximum(maximum)
        theta, lead = 1.0 * np.equal(*solver.model.triangles.entries), np.setdiff1d(range(len(maximum.z)), solver.free)
        ends = z[model.outer :], dense_plan(model, arguments), np.float64(solver.reml_constant)
        return cls(*maps, theta, solver.free, lead.astype(int), model, arguments, *ends)  # type: ignore[call-arg]

    @property
    def has_integral(self) -> bool:
        return bool(self.model.inner)

    def joint(self, values: list[Array]) -> tuple[Integrand, Array]:
        return integrand_of(self.model, *self._at(values), self.plan), self.mode

    def __call__(self, values: list[Array]) -> Array:
        return marginal_loglik(self.model, *self._at(values), self.mode, self.plan) + self.constant

    def _at(self, values: list[Array]) -> tuple[Arguments, Array]:
        """The model's arguments, and its outer coordinates."""
        coefficients = self.coefficients(jnp.concatenate([values[k] for k in self.coefficient_leaves]))[0]
        terms = [_coordinates_and_axes(prior, values) for prior in self.priors]
        z = jnp.concatenate([coefficients, self.scalars(values), *(part for part, _ in terms), self.theta])
        axes = jax.scipy.linalg.block_diag(*(part for _, part in terms)) if terms else jnp.zeros((0, 0))
        return self.arguments._replace(inputs=[axes, z[self.lead], *self.arguments.inputs[2:]]), z[self.free]


def _coordinates_and_axes(prior: PlainPrior, values: Sequence[Array]) -> tuple[Array, Array]:
    """Of one random term. A single standard deviation goes into the axis, where zero is an ordinary value."""
    if not isinstance(prior, ScaledPrior):
        return jnp.zeros(0), prior.at(values)[0]
    if len(sd := prior.sd(values)) > 1:
        return prior.coordinates(values), jnp.ones((1, 1))
    return prior.at_unit_sd(values), sd[:, None]
