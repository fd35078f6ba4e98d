"""The joint log-likelihood of a regression and its random effects.

A term's effects are L u, with u standard normal and L lower triangular. L is unconstrained, so that a singular
covariance is an ordinary point. Beside a regression's, `data` holds each term's `Z` and `codes`, and the parameters
`root`, the entries of every L, and `effects`, each term's u with a column per level.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.families.statistics import average, positive_or
from jaxmle.models.glm.likelihood import Likelihood
from jaxmle.models.glm.response import Named
from jaxmle.numerics.arrays import namespace
from jaxmle.problem.constraints import latent

# Where a wall keeps the predictor from zero: a share of the one that fits the response.
_WALL = 1e-4


@dataclass(frozen=True)
class MixedLikelihood(Likelihood):
    """`shapes` has the width and the levels of each term, and `intercepts` whether its first column is 1."""

    shapes: tuple[tuple[int, int], ...]
    intercepts: tuple[bool, ...]

    @property
    def spans(self) -> list[slice]:
        """Where each term's entries stand in `root`."""
        ends = accumulate((width * (width + 1) // 2 for width, _ in self.shapes), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def is_diagonal(self) -> np.ndarray:
        return np.array([j == k for width, _ in self.shapes for j in range(width) for k in range(j + 1)], bool)

    def __call__(self, params: Named, data: Named) -> Array:
        rows = super().__call__(params, data) * data.get("freq_weights", 1.0)
        return rows.sum() - sum((u**2).sum() + u.size * np.log(2 * np.pi) for u in params["effects"]) / 2

    def logpdf(self, etas: Named, params: Named, data: Named) -> Array:
        """Effects can push a predictor past a link's range, at a node of quadrature or on the way to their mode.

        A positive response has next to no density well before that. From there on a steep wall takes its place.
        """
        family, y = self.response.family, data["y"]
        if not self.response.restricts_predictor or family.in_support(-np.ones(1)).all():
            return super().logpdf(etas, params, data)
        wall = _WALL * family.link.apply(y.max() if family.link.name == "inverse" else jnp.minimum(y, y.mean()))
        is_past = (y > 0) & (etas["mean"] < wall)
        excess = jnp.where(is_past, 1 - etas["mean"] / jnp.where(y > 0, wall, 1.0), 0.0)
        inside = {**etas, "mean": jnp.where(is_past, wall, etas["mean"])}
        return super().logpdf(inside, params, data) - excess * (1 + excess)

    def has_limit(self, name: str) -> bool:
        """The effects can take the place of any family's noise, in rows that have effects of their own."""
        return name != "mean"

    def depth(self, name: str, eta: Any, params: Named) -> tuple[Any, Any]:
        if name != "dispersion" or self.response.family.extra[0] != "sigma":
            return super().depth(name, eta, params)
        xp = namespace(eta, params["root"])  # sigma has units, so it is measured against the effects.
        return xp.log1p((params["root"] ** 2).sum(-1, keepdims=True) * xp.exp(-2 * eta)), xp.full_like(eta, -2.0)

    def etas(self, params: Named, data: Named) -> dict[str, Array]:
        etas = super().etas(params, data)
        for span, u, columns, codes in zip(
            self.spans, params["effects"], self.columns(data), data["codes"], strict=True
        ):
            for j, column in enumerate(columns):
                effect: Any = sum(params["root"][span.start + j * (j + 1) // 2 + k] * u[k] for k in range(j + 1))
                etas["mean"] += column * effect.at[codes].get(mode="clip", wrap_negative_indices=False)
        return etas

    def columns(self, data: Named) -> list[list[Any]]:
        pairs = zip(self.intercepts, data["Z"], strict=True)
        return [[1.0] * first + [Z[:, j] for j in range(first, Z.shape[1])] for first, Z in pairs]

    def init(self, start: Named) -> dict[str, Any]:
        effects = [latent(np.zeros(shape)) for shape in self.shapes]
        return super().init(start) | {"effects": effects}

    def start(self, data: Named) -> dict[str, Any]:
        """The regression's start, with half the working residuals' variance shared out among the effects.

        Any `data["root_factors"]` then scale the entries of the roots.
        """
        start, weights = super().start(data), data["start_weights"]
        target = self.response.family.start_eta(
            self.response.without_extra_zeros(data["y"]), weights, data.get("trials")
        )
        eta = Likelihood.etas(self, start, data)["mean"]
        variance = positive_or(average((target - eta) ** 2, weights), 1.0)
        root = self.is_diagonal * jnp.sqrt(variance / 2 / self.is_diagonal.sum())
        return start | {"root": root * data.get("root_factors", 1.0)}


def lower_triangle(entries: Any, width: int) -> Any:
    """The matrices whose lower triangles stand along the last axis."""
    places = np.eye(width**2)[np.ravel_multi_index(np.tril_indices(width), (width, width))]
    return (entries @ places).reshape(*entries.shape[:-1], width, width)
