"""Responses that are one of several levels, in order or not. They are held as positions from 0."""

from dataclasses import dataclass, replace
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.links import Cloglog, Link, Logit, Probit
from jaxmle.families.regression import choose_link
from jaxmle.families.statistics import average
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import log1mexp
from jaxmle.regression.response import Named, Project, Response

MOST_ORDERED, MOST_UNORDERED = 200, 25


class Categorical(Response):
    count: int
    discrete = is_ready_made = is_categorical = True

    @classmethod
    def of(cls, frame: ModelFrame, link: str | None) -> tuple[ModelFrame, "Categorical"]:
        family = str(cls.name)
        levels, most = frame.response_levels or (0, 1), MOST_ORDERED if cls.has_thresholds else MOST_UNORDERED
        if "upper" in frame.columns or len(levels) > most:
            raise ValueError(
                f"The {family} family takes a response of at most {most} levels, which {frame.response_name!r} is not."
            )
        if cls.has_thresholds:
            if not frame.mean.fixed.encoding.has_intercept:
                raise ValueError(
                    "The thresholds of an ordinal model are its intercepts, so its formula cannot remove one."
                )
            return frame, Ordinal(len(levels), choose_link(family, link, (Logit(), Probit(), Cloglog())))
        choose_link(family, link, (Logit(),))
        predictors = {str(level): replace(frame.mean, prefix=f"{level}:") for level in levels[1:]}
        return replace(frame, predictors=predictors), Multinomial(tuple(predictors))

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y < self.count) & (y % 1 == 0)

    def probabilities(self, p: Named, d: Named) -> Array:
        """Of each level."""
        raise NotImplementedError

    def _shares(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        shares = np.stack([average(y == level, weights) for level in range(self.count)], -1) + 0.1 / y.shape[-1]
        return shares / shares.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Ordinal(Categorical):
    """P(y ≤ j) = F(threshold j - predictor). The predictor keeps its intercept, and the first threshold is 0."""

    count: int
    own_link: Link
    name, reads, has_thresholds = "ordinal", "ordered", True

    def __post_init__(self) -> None:
        vars(self).update(link=self.own_link, thresholds=self.count - 2)

    def logpdf(self, p: Named, d: Named) -> Array:
        is_first, is_last = d["y"] == 0, d["y"] == self.count - 1
        lower, upper = p.get("lower", 0.0) - p["mean"], p.get("upper", 0.0) - p["mean"]
        lower, upper = jnp.where(is_first, upper - 1, lower), jnp.where(is_last, lower + 1, upper)
        is_left = is_first | (~is_last & (lower + upper < 0))  # A difference is taken in the smaller tail.
        if self.link.symmetric:
            larger, smaller = (
                self.link.log_mean(jnp.where(is_left, a, -b)) for a, b in ((upper, lower), (lower, upper))
            )
        else:
            larger = jnp.where(is_left, self.link.log_mean(upper), self.link.log_complement(lower))
            smaller = jnp.where(is_left, self.link.log_mean(lower), self.link.log_complement(upper))
        return larger + jnp.where(is_first | is_last, 0.0, log1mexp(smaller - larger))

    def probabilities(self, p: Named, d: Named) -> Array:
        cuts = jnp.stack([0.0, *(p[f"threshold {k}"] for k in range(self.thresholds)), 0.0])
        level = lambda y, lower, upper: self.logpdf({"mean": p["mean"], "lower": lower, "upper": upper}, {"y": y})
        return jnp.exp(jax.vmap(level)(np.arange(self.count), jnp.roll(cuts, 1), cuts))

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        cuts = self.link.apply(np.cumsum(self._shares(d["y"], weights), -1)[..., :-1])
        project("mean", -cuts[..., :1])
        return {"thresholds": cuts[..., 1:] - cuts[..., :1]}


@dataclass(frozen=True)
class Multinomial(Categorical):
    """Each level but the first has a predictor: its log odds against the first."""

    predictors: tuple[str, ...]
    name, reads, has_predictor_per_level = "multinomial", "levels", True

    def __post_init__(self) -> None:
        vars(self).update(count=len(self.predictors) + 1)

    def logpdf(self, p: Named, d: Named) -> Array:
        """Against the level observed, so that a near certainty keeps its digits."""
        etas = [0.0, *(p[name] for name in self.predictors)]
        own = sum(jnp.where(d["y"] == k, eta, 0.0) for k, eta in enumerate(etas))
        top = jax.lax.stop_gradient(reduce(jnp.maximum, etas) - own)
        others = sum(jnp.exp(eta - own - top) * (d["y"] != k) for k, eta in enumerate(etas))
        return -top - jnp.log1p(others + jnp.expm1(-top))

    def probabilities(self, p: Named, d: Named) -> Array:
        return jax.nn.softmax(jnp.stack([0.0, *(p[name] for name in self.predictors)]))

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        shares = self._shares(d["y"], weights)
        odds = shares / shares[..., :1]
        log_odds = np.log(odds)
        for k, name in enumerate(self.predictors, 1):
            project(name, log_odds[..., k, None])
        return {}


CATEGORICAL: dict[str, type[Categorical]] = {"ordinal": Ordinal, "multinomial": Multinomial}
