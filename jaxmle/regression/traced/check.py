"""The check of Laplace's approximation for an expanded model. It is the one for latents that are written by hand.

That check moves one vector, so here a maximum's `z` is packed: the regression's coordinates, then the mode of the
inner ones, and then the entries of the axes, which differ from one climb to the next.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.objective.model import Arguments
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.penalty import Penalties
from jaxmle.regression.traced.expanded import ExpandedModel
from jaxmle.running.checked import Rule, checked, is_clearly_accurate, marginal_slope, may_be_checked
from jaxmle.solver.solution import Solution


class RuleSolver(Protocol):
    """A model under one rule of quadrature."""

    @property
    def expanded(self) -> ExpandedModel: ...

    @property
    def penalties(self) -> Penalties: ...


def checked_maximum(
    laplace: Solution, by_rule: Callable[[int], RuleSolver], solve: Callable[[int], Solution], weights: Array | None
) -> Solution:
    """One response's packed maximum by Laplace's method, or one by quadrature if the estimates depend on that.

    Args:
        by_rule: The model with some number of nodes, and `solve` its packed maximum.
        weights: Of the rows, in place of the model's.
    """
    expanded = by_rule(1).expanded
    model, parameters = expanded.model, Parameters(expanded.specification)
    size, end = model.outer, model.outer + model.inner

    def axes_in(z: Array) -> Array:
        return z[end:].reshape((expanded.specification.axis_count,) * 2)

    def arguments_at(nodes: int, z: Array) -> Arguments:
        return by_rule(nodes).expanded.arguments(axes_in(z), np.zeros(0), weights)

    def slope(nodes: int, z: Array, _: Array) -> tuple[Array, Numeric]:
        gradient, correction = marginal_slope(by_rule(nodes).expanded.model, z[:end], arguments_at(nodes, z))
        return gradient - np.ravel(by_rule(nodes).penalties.at(z[None, :size], axes_in(z)[None], 1)), correction

    def rule_with(nodes: int) -> Rule:
        """Its engine is whatever finds its maximum."""
        its_model = by_rule(nodes).expanded.model
        return Rule(its_model, arguments_at(nodes, laplace.z), partial(solve, nodes), partial(slope, nodes))

    def estimate(maximum: Solution) -> tuple[list[Array], list[Array]]:
        point, dense, transform = (
            ModelPoint.of(maximum._replace(z=maximum.z[:size])),
            parameters.dense,
            parameters.transform,
        )
        parts = parameters.components(point, transform @ point.z[:dense], (transform @ maximum.root[:dense]).T)
        return [part.values for part in parts], [np.linalg.norm(np.asarray(part.spread), axis=0) for part in parts]

    arguments, unpacked = arguments_at(1, laplace.z), laplace._replace(z=laplace.z[:end])
    if not may_be_checked(model, arguments, True) or is_clearly_accurate(model, arguments, unpacked):
        return laplace
    return checked(laplace, rule_with, lambda rule, _: rule.engine(), estimate)
