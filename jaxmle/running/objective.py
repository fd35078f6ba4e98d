"""A hand-written model on one dataset, as the solver's `Objective`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import cholesky_on_host
from jaxmle.objective.laplace import SparseLaplace
from jaxmle.objective.model import Extras, Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.objective.work import derivative_work
from jaxmle.policy import policy
from jaxmle.solver.newton import Evaluate, Point


@immutable()
class ModelObjective:
    """A model together with the sums over its data, whole or in passes. Its coordinates are the outer ones."""

    model: TracedModel
    sums: Sums
    laplace: SparseLaplace | None = None  # integrates the inner coordinates by their structure, and not densely
    as_one_program: Evaluate | None = None  # the whole evaluation, where no part of it steps on the host
    hessian_price: float = 0.0  # as in `Sloped`
    sample: "SampledHessian | None" = None

    def evaluate(self, z: Array, aux: Extras) -> Point:
        if self.as_one_program:
            return self.as_one_program(z, aux)
        return self.model.evaluate(self.sums, z, aux, laplace=self.laplace)

    @property
    def approximate(self) -> Callable[[Array, Extras, bool], Point] | None:
        """As in `CheaplyCurved`, where the latents are so many that rough modes and fewer Hessians pay."""
        laplace, model = self.laplace, self.model
        if laplace is None or model.terms.largest * (1 + model.outer) <= policy().laplace_head_start:
            return None
        return lambda z, aux, is_rough: model.evaluate(
            self.sums, z, aux, laplace=partial(laplace.approximate, is_rough=is_rough)
        )

    def slope(self, z: Array, aux: Extras) -> Point:
        """The value and the gradient of a model that has no inner coordinates."""
        value, gradient = self.sums.rows(SumPart.slope, z)
        if self.model.penalty is None:
            return Point(value, gradient, np.zeros(0), aux)
        negated, its_gradient = self.sums.penalty(SumPart.slope, z)
        return Point(value + negated, gradient + its_gradient, np.zeros(0), aux._replace(penalty=-negated))

    @property
    def rough_price(self) -> float:
        return self.hessian_price * (self.sample.share if self.sample else 1)

    def rough_hessian(self, z: Array, aux: Extras) -> Array:
        """The Hessian of a sample of the rows if that is negative definite, and otherwise the exact one.

        Where the curvature has both signs it decides which maximum is reached, and a sample must not decide that.
        """
        if self.sample and np.isfinite(cholesky_on_host(-(hessian := self.sample.hessian(z)))).all():
            return hessian
        return self.evaluate(z, aux).hessian


class SampledHessian(NamedTuple):
    """The Hessian that a `share` of the rows give, scaled up to stand for all."""

    hessian: Callable[[Array], Array]
    share: float


def hessian_price(model: TracedModel, scale: float = 1.0, has_sample: bool = False) -> float:
    """The `hessian_price` of a model on `scale` times the rows that it was traced at.

    Gradients do not lead across a kink. With inner coordinates or a loop, they are not much cheaper than Hessians.
    """
    if model.inner or model.is_kinked or model.terms.is_rounded or model.terms.uses & {"scan", "while"}:
        return 0.0
    return policy().hessian_price(*derivative_work(model.terms, scale), has_sample)
