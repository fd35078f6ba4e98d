"""A hand-written model on one dataset, as the solver's `Objective`."""

from dataclasses import dataclass

from jaxmle.numerics.arrays import Array
from jaxmle.objective.laplace import SparseLaplace
from jaxmle.objective.model import Extras, Sums, TracedModel
from jaxmle.solver.newton import Evaluate, Point


@dataclass(frozen=True)
class ModelObjective:
    """A model together with the sums over its data, whole or in passes. Its coordinates are the outer ones."""

    model: TracedModel
    sums: Sums
    laplace: SparseLaplace | None = None  # integrates the inner coordinates by their structure, and not densely
    as_one_program: Evaluate | None = None  # the whole evaluation, where no part of it steps on the host

    def evaluate(self, z: Array, aux: Extras) -> Point:
        if self.as_one_program:
            return self.as_one_program(z, aux)
        return self.model.evaluate(self.sums, z, aux, laplace=self.laplace)
