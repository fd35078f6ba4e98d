"""Subtract a penalty from a regression's objective: Firth's, or one that the user wrote."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, Numeric, pytree
from jaxmle.problem.restraints import Restraints
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.maximum import VANISHED, Method
from jaxmle.regression.response import Response
from jaxmle.regression.running import Objectives
from jaxmle.regression.specification import Specification
from jaxmle.solver import newton
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot


@pytree("function", "static")
class Penalty:
    """A penalty `function(static, z, axes, *arrays)`, where z has all of a model's coordinates."""

    function: Callable[..., Array]
    static: Any
    arrays: list[Any]

    def expand(self, z: Array, axes: Array) -> tuple[Array, Array, Array]:
        """The value, and the gradient and Hessian in z."""
        return compiled(_expand, self.function, self.static)(z, axes, self.arrays)


@pytree()
class Penalized:
    """An objective less a penalty.

    `places` (model's coordinates, objective's) puts the objective's coordinates among the model's. The penalty must
    read no others.
    """

    objective: Any
    penalty: Penalty
    places: Array

    def first_aux(self, z: Array, axes: Array) -> Any:
        return self.objective.first_aux(z, axes)

    def evaluate(self, z: Array, aux: Any) -> newton.Point:
        point, places = self.objective.evaluate(z, aux), self.places
        value, gradient, hessian = self.penalty.expand(places @ z, aux.axes if aux else np.zeros((0, 0)))
        return newton.Point(
            point.value - value,
            point.gradient - gradient @ places,
            point.hessian - places.T @ hessian @ places,
            point.aux,
        )


class Penalties(NamedTuple):
    """The penalties of one fit: none, Firth's, the user's, or both."""

    terms: list[Penalty]
    program: Program | None  # the user's penalty, traced
    read: frozenset[str]  # the predictors whose coefficients the user's penalty reads

    @classmethod
    def of(cls, model: Specification, method: Method) -> "Penalties":
        """Trace and check the method's penalties. The user's takes the parameters as `derive` gives them."""
        frame, function, terms = model.frame, method.penalty, []
        if method.firth:
            arrays = [frame.mean.fixed.matrix, frame.mean.offset, *map(frame.columns.get, ("trials", "freq_weights"))]
            terms.append(Penalty(_jeffreys, model.response, arrays))
        if function is None:
            return cls(terms, None, frozenset())
        if isinstance(function, Penalty):
            return cls([*terms, function], None, frozenset())
        if not callable(function):
            raise TypeError(f"penalty must be a function of the parameters, not {function!r}.")
        parameters, count = Parameters(model), model.axis_count
        transform = parameters.dense_transform

        def of_coordinates(z: Array, axes: Array, shifts: Array, latents: Array) -> list[Array]:
            """The penalty and any conditions. `shifts` and `latents` show whether they read those values."""
            params = named_parameters(model, z, axes, shifts, latents)
            if (value := jnp.asarray(function(params), float)).size != 1:
                raise ValueError(f"penalty must return a scalar, but returned shape {value.shape}. Sum it.")
            return [value.sum(), *([function.conditions(params, [])] if isinstance(function, Restraints) else [])]

        point = [np.cos(np.arange(model.spans.size)) / 2, np.eye(count), shifts := np.zeros(len(transform))]
        latents = np.zeros(model.response.latents[0].size)
        program, used, captured = take_snapshot(of_coordinates, [*point, latents], len(point), "penalty")
        is_plain = not isinstance(function, Restraints)
        who, verb = ("The penalty", "penalize") if is_plain else ("equal, nonnegative or the penalty", "constrain")
        if len(used) > len(point):
            raise ValueError(
                f"{who} reads latent() values, which are integrated out and so have no estimate to {verb}. "
                "Put that term in loglik, as a part of their density."
            )

        def reads(is_chosen: Flag) -> bool:
            """Whether NaN in some coefficients, or a change of them, reaches the value."""
            values = [
                np.hstack(compiled(_run_all, program)(*point[:2], np.where(is_chosen, change, 0.0), *captured))
                for change in (0.0, np.nan, 1e3, -1e3)
            ]
            return not np.array_equal(values, values[:1] * 4, equal_nan=True)

        if model.wide_blocks and reads(abs(parameters.transform[:, parameters.dense :]).sum(1) > 0):
            raise ValueError(
                f"{who} reads the coefficients of a factor of very many levels, which are solved for together. "
                f"{verb.capitalize()} the others by name, and shrink these with a random term such as (1 | g)."
            )
        spans = model.spans.coefficients
        read = frozenset(name for name, span in spans.items() if reads(transform[:, span].any(1)))
        if read.intersection(method.reml):
            raise ValueError(
                f"{who} reads coefficients that reml integrates out under a flat prior, which leaves no estimate "
                f"to {verb}. Fit with reml=False, or {verb} only the other parameters."
            )
        program = program.part(range(program.arity), program.outputs[:1])
        return cls([*terms, Penalty(_run, program, [shifts, *captured])], program, read)

    def subtracted_from(self, objectives: Objectives, size: int, free: np.ndarray) -> Objectives:
        """Penalize objectives whose coordinates are `free` among the model's `size`."""
        for term in self.terms:
            objectives = objectives._replace(objective=Penalized(objectives.objective, term, np.eye(size)[:, free]))
        return objectives

    def at(self, z: np.ndarray, axes: np.ndarray, order: int = 0) -> Any:
        """The total penalty at each response's z (responses, size) and axes, or with `order=1` its gradient."""
        points = list(zip(z, axes, strict=True)) if self.terms else []
        return sum(np.array([term.expand(*point)[order] for point in points]) for term in self.terms)


def named_parameters(model: Specification, z: Array, axes: Array, shifts: Numeric = 0.0, latents: Any = None) -> Any:
    """The parameters as a user's function reads them, from all the coordinates. `shifts` add to the coefficients."""
    for term, placement in model.switched:
        is_scale = np.isin(np.arange(len(z)), placement.span[: term.scale_count])
        switch = axes[placement.axes.start, placement.axes.start]
        z = z + is_scale * VANISHED * (1 - switch)
    parameters = Parameters(model)
    coefficients = parameters.dense_transform @ z[: parameters.dense] + shifts
    return parameters.named(parameters.components(ModelPoint(z, axes, latents=latents), coefficients, None))


def _run(program: Program, *arguments: Array) -> Array:
    return program.run(list(arguments))[0]


def _run_all(program: Program, *arguments: Array) -> list[Array]:
    return program.run(list(arguments))


def _jeffreys(
    response: Response,
    z: Array,
    axes: Array,
    X: Array,
    offset: Array | None,
    trials: Array | None,
    counts: Array | None,
) -> Array:
    """Firth's (1993) penalty: minus the logarithm of Jeffreys' prior, or -log det(X'WX) / 2."""
    eta = X @ z + (0.0 if offset is None else offset)
    weights = response.information({"mean": eta}, {"trials": trials}) * (1.0 if counts is None else counts)
    return -jnp.log(jnp.diagonal(jnp.linalg.cholesky(X.T * weights @ X))).sum()


def _expand(function: Callable[..., Array], static: Any, z: Array, axes: Array, arrays: list[Any]) -> tuple[Array, ...]:
    def slope(z: Array) -> tuple[Array, Any]:
        both = jax.value_and_grad(lambda z: function(static, z, axes, *arrays))(z)
        return both[1], both

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(z)
    return value, gradient, hessian
