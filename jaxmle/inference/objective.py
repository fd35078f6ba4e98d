"""The log-likelihood of a hand-written fit, with its latents and REML's effects integrated out, in plain JAX."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.inference.source import Source
from jaxmle.linalg.differentiable import weighted_log_determinant
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, Numeric, pytree
from jaxmle.objective.integral import Integrand, laplace_integral
from jaxmle.objective.joint import Joint
from jaxmle.objective.laplace import CorrectionInputs, LatentStructure, corrections
from jaxmle.objective.model import Arguments, TracedModel, Whole
from jaxmle.objective.public import INTEGRATED, Edge, FitObjective
from jaxmle.objective.quadrature import BlockQuadrature
from jaxmle.objective.terms import SumPart
from jaxmle.objective.units import log_pivots
from jaxmle.problem.constraints import Setting
from jaxmle.problem.natural import coordinates_of, inside_constraint, interior_values
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.problem.parameters import Layout
from jaxmle.tracing.settings import double_precision

# Each leaf gives a traced program its start and its two bounds, in that order.
_SETTING_ARRAYS = 3


@double_precision()
def likelihood_objective(source: Source, estimates: Sequence[np.ndarray]) -> FitObjective:
    """The log-likelihood without any penalty, as a JAX function of named values. `estimates` are `params`' leaves."""
    if source.stream:
        raise ValueError("objective needs all the rows at once, which a stream does not hold. Fit the data in memory.")
    problem, z = source.problem, source.solution.z
    layout, model, arguments = problem.layout, problem.model, problem.arguments()
    loglik = HandwrittenLoglik(
        layout,
        model,
        problem.traced.settings_used,
        problem.penalty.settings_used if problem.penalty else (),
        arguments if model.inner else arguments._replace(structure=None),
        problem.settings,
        list(estimates),
        interior_values(layout, problem.settings, z),
        z[model.outer :],
        dense_plan(model, arguments),
    )
    unread = {k: [INTEGRATED] * entry.fixed.size for k, entry in enumerate(layout.entries) if entry.is_integrated}
    on_edge = np.pad(source.solution.side != 0, (0, model.inner))
    entries = [entry.scatter(on_edge[span], False) for entry, span in zip(layout.entries, layout.spans, strict=True)]
    edge = Edge(entries, float(source.solution.loglik)) if on_edge.any() else None
    return FitObjective(loglik, ParameterMap.of(layout), estimates, unread, edge)


@pytree("layout", "model", "settings_used", "penalty_settings_used")
class HandwrittenLoglik:
    """A traced model on its data. The lists have an array for each leaf of `params`, and so has the argument."""

    layout: Layout
    model: TracedModel
    settings_used: tuple[int, ...]  # which of the settings' arrays lead the inputs of the log-likelihood
    penalty_settings_used: tuple[int, ...]
    arguments: Arguments
    settings: list[Setting]
    estimates: list[Array]
    interior: list[Array]
    mode: Array  # of the inner coordinates, at the estimates
    dense_plan: Plan | None

    @property
    def has_integral(self) -> bool:
        return bool(self.model.inner)

    def joint(self, values: list[Array]) -> tuple[Integrand, Array]:
        return integrand_of(self.model, *self._at(values), self.dense_plan), self.mode

    def __call__(self, values: list[Array]) -> Array:
        return marginal_loglik(self.model, *self._at(values), self.mode, self.dense_plan)

    def _at(self, values: list[Array]) -> tuple[Arguments, Array]:
        """The model's arguments, and its outer coordinates."""
        entries = self.layout.entries
        values = list(map(inside_constraint, entries, values, self.estimates, self.interior))
        outer = [k for k in self.layout.order if not entries[k].is_integrated]
        pieces = (coordinates_of(entries[k], self.settings[k], values[k]) for k in outer)
        return self._with_fixed(values), jnp.concatenate([jnp.zeros(0), *pieces])

    def _with_fixed(self, values: list[Array]) -> Arguments:
        """A program reads a fixed entry from its start, so that is where a value for one goes."""

        def replaced(inputs: Sequence[Array], used: tuple[int, ...]) -> list[Array]:
            inputs = list(inputs)
            for position, number in enumerate(used):
                k, array = divmod(number, _SETTING_ARRAYS)
                if not array and not self.layout.entries[k].is_integrated:
                    inputs[position] = values[k]
            return inputs

        return self.arguments._replace(
            inputs=replaced(self.arguments.inputs, self.settings_used),
            penalty_inputs=replaced(self.arguments.penalty_inputs, self.penalty_settings_used),
        )


def marginal_loglik(model: TracedModel, arguments: Arguments, t: Array, mode: Array, plan: Plan | None) -> Array:
    """At the outer coordinates `t`. The search for the inner ones starts from `mode`, and `plan` is `dense_plan`'s."""
    if not model.inner:
        return Whole(model, arguments).rows(SumPart.value, t)

    integrand, structure = integrand_of(model, arguments, t, plan), arguments.structure
    integral = laplace_integral(integrand, mode)
    value = integral.value + model.inner * np.log(2 * np.pi) / 2 + integrand.refinement(integral.mode, integral.entries)
    if structure and structure.units:  # Each repeat of a unit has a Gaussian integral of its own.
        value += structure.units.excess([t, integral.mode, *cast(SparseJoint, integrand).inputs])
        repeats = structure.units.latent_weights - 1
        logdet, of_entries = repeats @ log_pivots(integral.factor), repeats[structure.pattern.columns]
        logdet = weighted_log_determinant(integral.factor, integral.entries, logdet, of_entries)
        value += (repeats.sum() * np.log(2 * np.pi) - logdet) / 2
    if model.penalty:  # The integrand holds the negated penalty, as it did in the fit.
        value -= Whole(model, arguments).penalty(SumPart.value, jnp.concatenate([t, integral.mode[: model.inner]]))
    return value


def integrand_of(model: TracedModel, arguments: Arguments, t: Array, plan: Plan | None) -> Integrand:
    """The joint log-likelihood at the outer coordinates `t`, with the negated penalty. `plan` is `dense_plan`'s."""
    if structure := arguments.structure:
        inputs = [*jax.tree.leaves(arguments._replace(structure=None)), *structure.constants]
        return SparseJoint(t, inputs, structure, model.terms.largest, model.quadrature)
    assert plan is not None
    return DenseJoint(t, model, arguments, plan)


@pytree("largest", "rule")
class SparseJoint(Integrand):
    """At the outer coordinates `t`. H comes from a few products with the Hessian, whose pattern the fit has found."""

    t: Array
    inputs: list[Array]
    structure: LatentStructure
    largest: int  # the size of the program's largest array
    rule: BlockQuadrature | None

    def slope(self, u: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda u: self.structure.joint.run([self.t, u, *self.inputs])[0])(u)

    def information(self, u: Array) -> Array:
        return Joint(self.structure.joint, self.inputs, self.structure.pattern, self.largest, True).expand(self.t, u)[2]

    def pattern(self) -> tuple[Plan, Array]:
        return self.structure.pattern.plan, self.structure.pattern.colour

    def complete(self, u: Array) -> Array:
        program = self.structure.completion
        return program.run([self.t, u, *self.inputs])[0] if program else u

    def places(self) -> tuple[Array, Array]:
        pattern = self.structure.pattern
        return pattern.sources % pattern.size, pattern.columns

    def repeats(self) -> Numeric:
        return 1.0 if self.structure.units is None else self.structure.units.latent_weights

    def refinement(self, mode: Array, entries: Array) -> Numeric:
        given = CorrectionInputs(self.structure.blocks, self.structure.units, self.inputs)
        return corrections(self.rule, given, self.t, mode, entries)[0]


@pytree("model")
class DenseJoint(Integrand):
    """At the outer coordinates `t`, where the inner ones are few or have no structure."""

    t: Array
    model: TracedModel
    arguments: Arguments
    plan: Plan

    def slope(self, u: Array) -> tuple[Array, Array]:
        return self.model.total(Whole(self.model, self.arguments), lambda part: part.given(self.t).slope(u))

    def information(self, u: Array) -> Array:
        hessian = jax.jacfwd(self.slope)(u)[1]
        return -jnp.concatenate([hessian.diagonal(), 2 * hessian[np.tril_indices(len(u), -1)]])

    def pattern(self) -> tuple[Plan, Array]:
        return self.plan, jnp.arange(self.model.inner)


def dense_plan(model: TracedModel, arguments: Arguments) -> Plan | None:
    """Where inner coordinates have no structure: for the diagonal of a full matrix, and then its lower triangle."""
    if not (size := model.inner) or arguments.structure is not None:
        return None
    from jaxmle.linalg.symbolic import analyse  # SciPy's sparse matrices are slow to import.

    rows, columns = np.hstack([np.diag_indices(size), np.tril_indices(size, -1)])
    return analyse(rows, columns, size, np.arange(size))
