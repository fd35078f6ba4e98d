"""The objective of a fit: the log-likelihood less the penalty, with the inner coordinates integrated out."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import LatentStructure, SparseLaplace
from jaxmle.objective.marginal import Mode, marginalize
from jaxmle.objective.quadrature import BlockQuadrature
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.solver.newton import Point


class Arguments(NamedTuple):
    """The arrays that a model runs on. The same record, with booleans for arrays, says which of them are mapped."""

    inputs: Sequence[Array]
    weights: Array | None
    penalty_inputs: Sequence[Array]
    structure: LatentStructure | None = None  # of the latents; without one their Hessian is dense


class Extras(NamedTuple):
    """What a model computes beside its objective; None where it has no such thing."""

    penalty: Array | None
    mode: Mode | None


class Sums(Protocol):
    """Applies `function(part, *arguments)` to the parts of an objective, wherever its data are."""

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        """The sum over the parts that hold rows."""

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        """The result for the part that holds the negated penalty."""


@immutable()
class TracedModel:
    """A traced log-likelihood and penalty, without their data.

    The coordinates come in three runs: so many `outer` ones that are maximized, the `fixed_effects` that REML
    integrates out, and the `latents`. The last two are the inner coordinates. A model is hashable, and `model(z, aux,
    arguments)` is the solver's `PureObjective`.
    """

    terms: Terms
    penalty: Terms | None
    outer: int
    fixed_effects: int
    latents: int
    quadrature: BlockQuadrature | None = None

    @property
    def inner(self) -> int:
        return self.fixed_effects + self.latents

    @property
    def joint(self) -> "TracedModel":
        """The same model with nothing integrated out."""
        return replace(self, outer=self.outer + self.inner, fixed_effects=0, latents=0, quadrature=None)

    @property
    def all_inner(self) -> "TracedModel":
        """The same sum with every coordinate taken for a latent, so that its sparse Hessian can be found."""
        return replace(self, outer=0, fixed_effects=0, latents=self.outer + self.inner)

    @property
    def is_kinked(self) -> bool:
        return self.terms.is_kinked or (self.penalty is not None and self.penalty.is_kinked)

    @property
    def rounded(self) -> "TracedModel":
        """The same model with its corners rounded, as `solver.kinks` takes it."""
        terms, penalty = replace(self.terms, is_rounded=True), self.penalty and replace(self.penalty, is_rounded=True)
        return replace(self, terms=terms, penalty=penalty, outer=2 * self.outer + 1)

    def first_extras(self, inner: Array) -> Extras:
        """The `aux` to start from, given the inner coordinates' start with any batch axes last."""
        xp, batch = namespace(inner), inner.shape[1:]
        covariance = xp.zeros((self.fixed_effects, self.fixed_effects, *batch), inner.dtype)
        mode = Mode(inner, xp.zeros_like(inner), covariance) if self.inner else None
        return Extras(None if self.penalty is None else np.zeros(batch, inner.dtype), mode)

    def total(self, sums: Sums, function: Callable[..., Any], *arguments: Array) -> Any:
        """The sum of `function(part, *arguments)` over the rows and the negated penalty."""
        result = sums.rows(function, *arguments)
        if self.penalty is None:
            return result
        return jax.tree.map(operator.add, result, sums.penalty(function, *arguments))

    def evaluate(
        self,
        sums: Sums,
        z: Array,
        extras: Extras,
        differentiable: bool = False,
        laplace: Callable[[Array, Mode], Point] | None = None,
    ) -> Point:
        """The objective at the outer coordinates `z`, with its gradient and Hessian, and new `Extras` as `aux`.

        The inner coordinates are integrated out by `laplace`, or densely without one.
        """
        if extras.mode is None:
            point = Point(*self.total(sums, SumPart.derivatives, z))._replace(aux=None)
        else:
            dense = partial(marginalize, partial(self.total, sums), differentiable=differentiable)
            point = (laplace or dense)(z, extras.mode)
            z = namespace(z, point).concatenate([z, point.aux.z])
        return point._replace(aux=Extras(None if self.penalty is None else -sums.penalty(SumPart.value, z), point.aux))

    def laplace(self, arguments: Arguments, traced: bool = False) -> SparseLaplace | None:
        """The marginal objective on these data, if the inner coordinates have a structure."""
        if arguments.structure is None or not self.inner:
            return None
        arrays = jax.tree.leaves(arguments._replace(structure=None))
        return SparseLaplace(arguments.structure, arrays, self.terms.largest, self.quadrature, traced)

    def __call__(self, z: Array, extras: Extras, arguments: Arguments) -> Point:
        return self.evaluate(Whole(self, arguments), z, extras, laplace=self.laplace(arguments, traced=True))

    def slope(self, z: Array, extras: Extras, arguments: Arguments) -> tuple[Array, Array]:
        """The value and the gradient, without a Hessian where none is needed on the way."""
        return self(z, extras, arguments)[:2] if self.inner else self.total(Whole(self, arguments), SumPart.slope, z)


class Whole(NamedTuple):
    """The sums of a model whose data are all at hand, under a trace."""

    model: TracedModel
    arguments: Arguments

    def rows(self, function: Callable[..., Any], *arguments: Array) -> Any:
        return function(SumPart(self.model.terms, self.arguments.inputs, self.arguments.weights), *arguments)

    def penalty(self, function: Callable[..., Any], *arguments: Array) -> Any:
        assert self.model.penalty is not None
        return function(SumPart(self.model.penalty, self.arguments.penalty_inputs), *arguments)
