"""Cut a hand-written log-likelihood that has a dense normal density in it into pieces for JAX to differentiate.

Such a log-likelihood is g(z, t), where each *statistic* t is the log-determinant of a matrix C(z), or a weighted sum of
forms r(z)' C(z)⁻¹ r(z). JAX differentiates C, r and g, none of which has that factorization in it. The statistics'
derivatives are then known in closed form.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.model import TracedModel
from jaxmle.objective.rows import consecutive
from jaxmle.objective.terms import SumPart, Terms, map_within, with_hessian
from jaxmle.policy import policy
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.tracing.degree import degree
from jaxmle.tracing.normal_forms import (
    Role,
    Stage,
    find_normal_forms,
    is_additive,
    source_of_rows,
    with_scalars_outside,
)
from jaxmle.tracing.program import Program
from jaxmle.tracing.substitutes import apply
from jaxmle.tracing.xla import MOST_PROGRAMS


@immutable()
class Subprogram:
    """One value of a program, as `terms` of only those `coordinates` that it reads."""

    terms: Terms
    coordinates: tuple[int, ...]

    @classmethod
    def of(cls, program: Program, spans: Sequence[range], output: int, given: Sequence[int] = ()) -> "Subprogram":
        """The values `given` become further inputs, ahead of the program's data."""
        needed = program.needs([output], given)[1]
        read = [k for k in range(len(spans)) if k in needed and k not in given]
        part = program.part([*read, *given, *range(len(spans), program.arity)], [output])
        return cls(Terms(part, consecutive(len(spans[k]) for k in read)), tuple(c for k in read for c in spans[k]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.program.slots[self.terms.program.outputs[0]].shape

    @cached_property
    def is_linear(self) -> bool:
        return degree(self.terms.program, *range(len(self.terms.spans))) <= 1

    @cached_property
    def without_constants(self) -> tuple[Program, "Subprogram"]:
        """The work that the data alone determine, and the piece that takes its results in place of the data."""
        program, moving, count = self.terms.program, self.terms.moving, len(self.terms.spans)
        of_data = program.downstream(range(count, program.arity)) - moving
        constants = sorted({k for op in program.ops if op.outputs[0] in moving for k in op.inputs if k in of_data})
        rest = Terms(program.part([*range(count), *constants], program.outputs), self.terms.spans)
        return program.part(range(count, program.arity), constants), Subprogram(rest, self.coordinates)

    def jet(self, z: Array, inputs: Sequence[Array]) -> tuple[Array, Sequence[Array | None] | Array]:
        """The value at its own coordinates `z`, and its slope in each. None stands for zeros."""
        terms, directions = self.terms, self.terms.directions
        if directions and not directions.predictors:
            pairs = zip(directions.windows, directions.rows.slots, strict=False)
            windows = [jax.lax.reshape(jax.lax.slice(z, (w.start,), (w.stop,)), slot.shape) for w, slot in pairs]
            places = {coordinate: (k,) for k, coordinate in enumerate(directions.scalars)}
            partials = directions.partials.run([*windows, *inputs], [(), *places.values()])
            at = partials[()]
            assert at is not None
            return at, [partials[places[k]] if k in places else None for k in range(len(z))]

        if not len(z):
            return terms.output(z, inputs), []
        at, change = jax.linearize(lambda z: terms.output(z, inputs), z)
        return at, map_within(change, jnp.eye(len(z)), terms.largest)

    def curvature(self, z: Array, weights: Array, inputs: Sequence[Array]) -> Array:
        """The Hessian of the sum of the value's entries times `weights`."""
        return SumPart(self.terms, inputs, weights).derivatives(z)[2]


def run_constants(program: Program, inputs: Sequence[Array]) -> list[Array]:
    return program.run(inputs, apply)


class Statistic(NamedTuple):
    """What g reads of one matrix: an array of this `shape`, in the `role` that the search gave it.

    A form has its `residuals`. If they are constants plus copies of a vector that is no longer than one of them,
    `mean` is that vector, and `spread` gives the residuals from it and the data.
    """

    role: Role
    shape: tuple[int, ...]
    residuals: Subprogram | None = None
    mean: Subprogram | None = None
    spread: Subprogram | None = None


@immutable(eq=False)
class NormalModel:
    """The pieces of one log-likelihood. `rest` is g, and takes an array for each statistic ahead of the data.

    `restricted` is the number of the form that reads REML's `fixed_effects`, if there are any.
    """

    matrices: dict[int, Subprogram]
    statistics: Sequence[Statistic]
    rest: Subprogram
    is_by_cholesky: bool  # alone, so that it is NaN wherever a matrix is not definite
    fixed_effects: int
    restricted: int | None

    @property
    def side(self) -> int:
        """That of the largest matrix."""
        return max(piece.shape[0] for piece in self.matrices.values())

    @property
    def is_linear(self) -> bool:
        """Whether g is linear, as it is for the density alone."""
        return degree(self.rest.terms.program, *range(len(self.rest.terms.spans) + len(self.statistics))) <= 1

    def of_arrays(self, z: Array, arrays: Sequence[Array], inputs: Sequence[Array], weights: Array | None) -> Array:
        """g, from the coordinates that it reads and an array for each statistic."""
        return SumPart(self.rest.terms, [*arrays, *inputs], weights).value(z)


def rest_derivatives(model: NormalModel, x: Array, inputs: Sequence[Array], weights: Array | None) -> tuple[Array, ...]:
    """g with its gradient and Hessian in x, which holds the coordinates that g reads and then a number for each array.

    Under REML, g is a + bQ for a form Q with the Hessian 2F in p coefficients. Their integral adds p log(-π / b) / 2
    here, and -log det F / 2 elsewhere.
    """
    count = len(model.rest.coordinates)

    def joint(x: Array) -> Array:
        arrays = [jax.lax.broadcast(x[count + k], statistic.shape) for k, statistic in enumerate(model.statistics)]
        return model.of_arrays(x[:count], arrays, inputs, weights)

    def value(x: Array) -> Array:
        if model.restricted is None:
            return joint(x)
        at, slope = jax.jvp(joint, (x,), (np.eye(len(x))[count + model.restricted],))
        return at + model.fixed_effects * jax.lax.log(-np.pi / slope) / 2

    if model.is_linear:
        return *jax.value_and_grad(value)(x), np.zeros((len(x), len(x)))
    return with_hessian(jax.value_and_grad(value), x)


def entry_slopes(model: NormalModel, z: Array, inputs: Sequence[Array], weights: Array | None) -> list[Array]:
    """The slope of g in each entry of the statistics' arrays. It is constant in those that have several entries."""
    arrays = [jnp.ones(statistic.shape) for statistic in model.statistics]
    return jax.grad(model.of_arrays, 1)(z, arrays, inputs, weights)


def normal_pieces(model: TracedModel) -> NormalModel | None:
    """The pieces of a model, if it is of this form and they are the quicker way to its derivatives."""
    if model.latents or not 0 < model.outer <= MOST_DENSE or model.terms.uses.isdisjoint(("cholesky", "lu")):
        return None
    if model.penalty and model.penalty.reads_from(model.outer):
        return None
    pieces = _cut(model.terms, model.outer, model.fixed_effects)
    is_quicker = pieces and pieces.side >= policy().fewest_normal_entries
    return pieces if pieces and is_quicker and not policy().sends_covariance(pieces.side, model.outer) else None


@lru_cache(MOST_PROGRAMS)
def _cut(terms: Terms, outer: int, fixed_effects: int) -> NormalModel | None:
    """The pieces of some terms, or None if they are not of this form.

    The `fixed_effects` follow the `outer` coordinates. They may enter only one form's residuals, and linearly.
    """
    if terms.is_rounded or terms.program.has_effects or not terms.uses.isdisjoint(("while", "custom_vjp_call")):
        return None
    program = terms.program.without_repeats()
    pieces = _pieces(program, terms.spans, outer, fixed_effects)
    return pieces or _pieces(with_scalars_outside(program), terms.spans, outer, fixed_effects)


def _pieces(program: Program, spans: Sequence[range], outer: int, fixed_effects: int) -> NormalModel | None:
    """Cut one form of the program into its matrices, its statistics and the rest, or give None."""
    moving = program.downstream(range(len(spans)))
    if (found := find_normal_forms(program, moving)) is None:
        return None
    roles, unsolved = found.roles, found.unsolved.with_row_axes([None] * len(program.slots))
    rest = Subprogram.of(program, spans, program.outputs[0], list(roles))
    matrices = {role.matrix: Subprogram.of(unsolved, spans, role.matrix) for role in roles.values()}
    statistics, first = [], len(rest.terms.spans)
    in_rest = rest.terms.program.downstream(range(first + len(roles)))
    for k, (value, role) in enumerate(roles.items()):
        statistic = Statistic(role, program.slots[value].shape)
        if math.prod(statistic.shape) > 1 and not is_additive(rest.terms.program, first + k, in_rest):
            return None
        if role.stage is Stage.FORM:
            statistic = statistic._replace(residuals=(residuals := Subprogram.of(unsolved, spans, role.residuals)))
            mean, side = source_of_rows(unsolved, role.residuals, moving), residuals.shape[role.axis]
            if residuals.coordinates and program.slots[mean].size <= side < math.prod(residuals.shape):
                spread = Subprogram.of(unsolved, spans, role.residuals, [mean])
                statistic = statistic._replace(mean=Subprogram.of(unsolved, spans, mean), spread=spread)
        statistics.append(statistic)

    def is_restricted(piece: Subprogram | None) -> bool:
        return piece is not None and max(piece.coordinates, default=-1) >= outer

    restricted = [k for k, statistic in enumerate(statistics) if is_restricted(statistic.residuals)]
    if fixed_effects:
        if len(restricted) != 1 or any(map(is_restricted, (rest, *matrices.values()))):
            return None
        linear = statistics[restricted[0]].residuals
        if not (linear and linear.is_linear) or degree(rest.terms.program, first + restricted[0]) != 1:
            return None
    is_by_cholesky = all(op.name != "lu" for op in program.walk())
    return NormalModel(matrices, statistics, rest, is_by_cholesky, fixed_effects, next(iter(restricted), None))
