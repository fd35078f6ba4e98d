"""The distribution of one row's response, given its linear predictors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.families.base import Family
from jaxmle.families.regression import Regression
from jaxmle.numerics.elementary import log_sigmoid, softplus

Named = Mapping[str, Any]


@dataclass(frozen=True)
class Response:
    """A family, perhaps with a predictor for its dispersion and with extra zeros. Methods are elementwise.

    They take the linear predictors `etas` by name, the `scalars` of the family, and `data` that may hold `trials` and
    `var_weights`.
    """

    family: Regression
    models_dispersion: bool
    inflates_zeros: bool

    def __post_init__(self) -> None:
        name = self.family.name
        if self.models_dispersion and not self.family.extra:
            other = " The negative_binomial family has one." if name == "poisson" else ""
            raise ValueError(f"The {name} family has no dispersion to model.{other}")
        if self.inflates_zeros and not self.family.discrete and self.family.in_support(np.zeros(1)).all():
            raise ValueError(f"zero_inflation needs a family of counts or of positive values, not {name}.")

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the family's positive parameters that no predictor models."""
        return self.family.extra[self.models_dispersion :]

    @property
    def restricts_predictor(self) -> bool:
        """Whether the mean's predictor cannot cross zero."""
        link = self.family.link.name
        return link in ("inverse", "sqrt") or (link == "identity" and not self.family.in_support(-np.ones(1)).all())

    @property
    def takes_firth(self) -> bool:
        return not self.family.extra and not self.inflates_zeros

    def without_extra_zeros(self, y: Any) -> Any:
        """`y`, with a harmless value for each zero that only the inflation can explain."""
        return y + 0.5 * (y == 0) if self.inflates_zeros and not self.family.discrete else y

    def logpdf(self, y: Array, etas: Named, scalars: Named, data: Named) -> Array:
        extra, trials = self._extra(etas, scalars, data), data.get("trials")
        plain = self.family.logpdf(self.without_extra_zeros(y), etas["mean"], *extra, trials=trials)
        if not self.inflates_zeros:
            return plain
        at_zero = log_odds = etas["zero_inflation"]
        if self.family.discrete:  # Factoring out the larger source of zeros keeps the other's derivatives exact.
            gap = log_odds - plain
            at_zero = jnp.where(gap < 0, plain, log_odds) + softplus(jnp.where(gap < 0, gap, -gap))
        return log_sigmoid(-log_odds) + jnp.where(y == 0, at_zero, plain)

    def mean(self, etas: Named) -> Array:
        """The expected response, per trial."""
        mean = self.family.link.mean(etas["mean"])
        return mean * softplus(-etas["zero_inflation"], 1) if self.inflates_zeros else mean

    def information(self, etas: Named, scalars: Named, data: Named) -> Array:
        """What a response that is no extra zero says about the mean's predictor."""
        return self.family.information(etas["mean"], *self._extra(etas, scalars, data), trials=data.get("trials"))

    def quantile(self, p: Array, etas: Named, scalars: Named, data: Named) -> Array:
        if not self.inflates_zeros:
            return self._plain(etas, scalars, data).quantile(p)
        p = 1 - (1 - p) / softplus(-etas["zero_inflation"], 1)
        return jnp.where(p > 0, self._plain(etas, scalars, data).quantile(jnp.where(p > 0, p, 0.5)), 0.0)

    def sample(self, count: int, key: Array, etas: Named, scalars: Named, data: Named) -> Array:
        """`count` draws for each row, along a new first axis."""
        (own, inflating), shape = jax.random.split(key), (count, etas["mean"].shape[-1])
        draws = self._plain(etas, scalars, data).sample(own, shape)
        if not self.inflates_zeros:
            return draws
        return jnp.where(jax.random.logistic(inflating, shape) < etas["zero_inflation"], 0.0, draws)

    def _plain(self, etas: Named, scalars: Named, data: Named) -> Family:
        return self.family.at(etas["mean"], *self._extra(etas, scalars, data), trials=data.get("trials"))

    def _extra(self, etas: Named, scalars: Named, data: Named) -> tuple[Any, ...]:
        modelled = [jnp.exp(etas["dispersion"])] if self.models_dispersion else []
        extra = (*modelled, *(scalars[name] for name in self.scalars))
        return self.family.weighted(data["var_weights"], *extra) if "var_weights" in data else extra
