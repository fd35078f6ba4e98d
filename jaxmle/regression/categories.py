"""Responses that take one of several levels, ordered or not. A level is coded by its position, from 0."""

from dataclasses import replace
from functools import reduce
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.links import Cloglog, Link, Logit, Probit, choose_link
from jaxmle.families.statistics import average
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import log1mexp, softplus
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.response import Named, Project, Response


class Categorical(Response):
    """A response that is one of `count` levels, of which there may be `most_levels`."""

    count: int
    most_levels: ClassVar[int]
    discrete = is_ready_made = is_categorical = True

    @classmethod
    def of(cls, frame: ModelFrame, link: str | None) -> tuple[ModelFrame, Self]:
        """Return the frame with the predictors that its levels need, and the response with the link of this name."""
        raise NotImplementedError

    @classmethod
    def _levels(cls, frame: ModelFrame) -> tuple[object, ...]:
        """The levels of the response. A formula without one has two, until `fit_many` brings the real ones."""
        levels = tuple(frame.response_levels or (0, 1))
        if "upper" in frame.columns or len(levels) > cls.most_levels:
            raise ValueError(
                f"The {cls.name} family takes a response of at most {cls.most_levels} levels, "
                f"which {frame.response_name!r} is not."
            )
        return levels

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y < self.count) & (y % 1 == 0)

    def probabilities(self, p: Named, d: Named) -> Array:
        """The probability of each level in one row, in shape (count,)."""
        raise NotImplementedError

    def _shares(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each level's share of each response, in shape (responses, count), kept above zero."""
        shares = np.stack([average(y == level, weights) for level in range(self.count)], -1) + 0.1 / y.shape[-1]
        return shares / shares.sum(-1, keepdims=True)


@immutable()
class Ordinal(Categorical):
    """The cumulative link model (McCullagh 1980): P(y ≤ j) = F(threshold j - predictor), for the inverse link F.

    While fitting, the predictor keeps its intercept and the first threshold is 0, which leaves `count` - 2 free.
    A row reads only the thresholds on each side of its level, as `p["lower"]` and `p["upper"]`.
    """

    count: int
    link: Link

    name = "ordinal"
    reads = "ordered"
    most_levels = 200
    has_thresholds = True

    @classmethod
    def of(cls, frame: ModelFrame, link: str | None) -> tuple[ModelFrame, Self]:
        count = len(cls._levels(frame))
        if not frame.mean.fixed.encoding.has_intercept:
            raise ValueError("The thresholds of an ordinal model are its intercepts, so its formula cannot remove one.")
        return frame, cls(count, choose_link("ordinal", link, (Logit(), Probit(), Cloglog())))

    def __post_init__(self) -> None:
        vars(self).update(thresholds=self.count - 2)

    def logpdf(self, p: Named, d: Named) -> Array:
        """log(F(upper) - F(lower)). The first and last levels have one threshold, so the other is a placeholder."""
        is_first, is_last = d["y"] == 0, d["y"] == self.count - 1
        lower, upper = p.get("lower", 0.0) - p["mean"], p.get("upper", 0.0) - p["mean"]
        lower, upper = jnp.where(is_first, upper - 1, lower), jnp.where(is_last, lower + 1, upper)
        is_left = is_first | (~is_last & (lower + upper < 0))  # A difference is taken in the smaller tail.
        if self.link.symmetric:
            larger = self.link.log_mean(jnp.where(is_left, upper, -lower))
            smaller = self.link.log_mean(jnp.where(is_left, lower, -upper))
        else:
            larger = jnp.where(is_left, self.link.log_mean(upper), self.link.log_complement(lower))
            smaller = jnp.where(is_left, self.link.log_mean(lower), self.link.log_complement(upper))
        return larger + jnp.where(is_first | is_last, 0.0, log1mexp(smaller - larger))

    def probabilities(self, p: Named, d: Named) -> Array:
        cuts = jnp.stack([0.0, *(p[f"threshold {k}"] for k in range(self.thresholds)), 0.0])
        level = lambda y, lower, upper: self.logpdf({"mean": p["mean"], "lower": lower, "upper": upper}, {"y": y})
        return jnp.exp(jax.vmap(level)(np.arange(self.count), jnp.roll(cuts, 1), cuts))

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """Start from the thresholds that reproduce the levels' shares, with no covariates."""
        cuts = self.link.apply(np.cumsum(self._shares(d["y"], weights), -1)[..., :-1])
        project("mean", -cuts[..., :1])
        return {"thresholds": cuts[..., 1:] - cuts[..., :1]}


@immutable()
class Multinomial(Categorical):
    """The multinomial logit model. Each level but the first has a predictor: its log odds against the first."""

    predictors: tuple[str, ...]

    name = "multinomial"
    reads = "levels"
    most_levels = 25
    has_predictor_per_level = True

    @classmethod
    def of(cls, frame: ModelFrame, link: str | None) -> tuple[ModelFrame, Self]:
        levels = cls._levels(frame)
        choose_link("multinomial", link, (Logit(),))
        predictors = {str(level): replace(frame.mean, prefix=f"{level}:") for level in levels[1:]}
        return replace(frame, predictors=predictors), cls(tuple(predictors))

    def __post_init__(self) -> None:
        vars(self).update(count=len(self.predictors) + 1)

    def logpdf(self, p: Named, d: Named) -> Array:
        """-log(1 + the other levels' odds against the observed one), in which a near certainty keeps its digits."""
        etas = [0.0, *(p[name] for name in self.predictors)]
        # The choices read only the data, so they are made once and not at every step.
        observed = sum(eta * jnp.where(d["y"] == k, 1.0, 0.0) for k, eta in enumerate(etas))
        others = [eta + jnp.where(d["y"] == k, -jnp.inf, 0.0) for k, eta in enumerate(etas)]
        top = jax.lax.stop_gradient(reduce(jnp.maximum, others))
        # Each exponential reads one predictor, which keeps the second derivatives short.
        return -softplus(top + jnp.log(sum(jnp.exp(eta - top) for eta in others)) - observed)

    def probabilities(self, p: Named, d: Named) -> Array:
        return jax.nn.softmax(jnp.stack([0.0, *(p[name] for name in self.predictors)]))

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        shares = self._shares(d["y"], weights)
        log_odds = np.log(shares / shares[..., :1])
        for k, name in enumerate(self.predictors, 1):
            project(name, log_odds[..., k, None])
        return {}


CATEGORICAL: dict[str, type[Categorical]] = {"ordinal": Ordinal, "multinomial": Multinomial}
