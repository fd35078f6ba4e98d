"""The log-likelihood of a regression, its start and Firth's penalty, in the designs' orthonormal bases.

`data` holds `y`, any side columns, and `X`, `offset` and `barrier` weights by predictor. The parameters are a vector
per predictor, and the family's scalars.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmle.families.statistics import average
from jaxmle.models.glm.limits import barrier
from jaxmle.models.glm.response import Named, Response
from jaxmle.numerics.arrays import namespace
from jaxmle.problem.constraints import positive
from jaxmle.tracing.program import smooth


@dataclass(frozen=True)
class Likelihood:
    """`constants` are the predictors, the mean aside, that are an intercept alone.

    Such an intercept is fitted as the logarithm of a positive parameter. No extra zeros, or no overdispersion, is
    then an edge of a constraint and an answer, rather than a coefficient that runs away.
    """

    response: Response
    constants: frozenset[str]

    @smooth
    def __call__(self, params: Named, data: Named) -> Array:
        etas = self.etas(params, data)
        rows = self.logpdf(etas, params, data)
        for name, weights in data["barrier"].items():
            rows -= weights * barrier(self.depth(name, etas[name], params)[0])
        return rows

    def logpdf(self, etas: Named, params: Named, data: Named) -> Array:
        return self.response.logpdf(data["y"], etas, params, data)

    def has_limit(self, name: str) -> bool:
        """Whether the likelihood can stay finite while this predictor runs to infinity in some rows."""
        return name == "zero_inflation" or (name == "dispersion" and self.response.family.discrete)

    def depth(self, name: str, eta: Any, params: Named) -> tuple[Any, Any]:
        """How far each row is on the way to that limit, and the slope of this in the predictor."""
        return abs(eta), namespace(eta).sign(eta)

    def etas(self, params: Named, data: Named) -> dict[str, Array]:
        etas = {name: jnp.log(params[name]) for name in sorted(self.constants)}
        etas |= {name: X @ params[name] for name, X in data["X"].items()}
        return {name: eta + data["offset"][name] if name in data["offset"] else eta for name, eta in etas.items()}

    @smooth
    def firth_penalty(self, data: Named, weights: Any, params: Named) -> Array:
        """Minus the logarithm of Jeffreys' prior."""
        X, eta = data["X"]["mean"], self.etas(params, data)["mean"]
        information = weights * self.response.family.information(eta, trials=data.get("trials"))
        return -jnp.log(jnp.diagonal(jnp.linalg.cholesky(X.T @ (information[:, None] * X)))).sum()

    def init(self, start: Named) -> dict[str, Any]:
        """In sorted order, so that one fit and many lay their parameters out alike."""
        is_positive = self.constants.union(self.response.scalars)
        return {name: positive(start[name]) if name in is_positive else start[name] for name in sorted(start)}

    def start(self, data: Named) -> dict[str, Array]:
        """Least squares on the link's scale under `data["start_weights"]`, and moments of what is left."""
        response, family = self.response, self.response.family
        y, weights = response.without_extra_zeros(data["y"]), data["start_weights"]
        is_zero = data["y"] == 0
        if response.inflates_zeros:
            weights = weights * jnp.where(is_zero, 0.5 * family.discrete + 1e-12, 1.0)

        def closest_to(name: str, target: Array) -> Array:
            target = jnp.broadcast_to(target - data["offset"].get(name, 0.0), y.shape)
            if name in self.constants:
                return jnp.exp(average(target, weights))
            return _least_squares(data["X"][name], data["start_weights"], target)

        target = family.start_eta(y, weights, data.get("trials"))
        typical = family.link.apply(average(family.link.mean(target), weights))
        if response.restricts_predictor:  # Least squares could start outside its range.
            target = typical
        elif response.inflates_zeros:
            target = jnp.where(is_zero, typical, target)
        start = {"mean": closest_to("mean", target)}
        eta = data["X"]["mean"] @ start["mean"] + data["offset"].get("mean", 0.0)
        start |= dict(zip(family.extra, family.start_extra(y, eta, weights), strict=True))
        if response.models_dispersion:
            start["dispersion"] = closest_to("dispersion", jnp.log(start.pop(family.extra[0])))
        if response.inflates_zeros:
            share = jnp.clip(average(is_zero, data["start_weights"]) / (1 + family.discrete), 0.02, 0.9)
            start["zero_inflation"] = closest_to("zero_inflation", jnp.log(share / (1 - share)))
        return start


def _least_squares(X: Array, weights: Array, target: Array) -> Array:
    """By the normal equations, since `X` is near orthonormal. A column that these rows lack gets zero."""
    weighted = X.T * (weights / weights.sum())
    return jnp.linalg.inv(weighted @ X + 1e-13 * jnp.eye(X.shape[1])) @ (weighted @ target)
