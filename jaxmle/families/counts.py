"""Families of counts that have no upper limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.families.base import Family, Positive
from jaxmle.families.form import Predicted
from jaxmle.families.links import Identity, Link, Log, Sqrt
from jaxmle.families.statistics import (
    average,
    negative_binomial_size,
    positive_or,
)
from jaxmle.families.support import COUNTS, NONNEGATIVE
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import (
    log1p_ratio,
)
from jaxmle.numerics.incomplete import (
    capped,
    log_beta_tails,
    log_gamma_tails,
    log_negative_binomial,
    log_poisson,
)

# For counts this small the Poisson's short formula cancels too little to matter, and it is five times as quick.
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(1024)])


class _Count(Family):
    """Counts with mean `mu`, which in a regression the predictor gives."""

    mu: Array

    support = COUNTS
    links = Log(), Identity(), Sqrt()
    predictor_signs: ClassVar[Mapping[str, int]] = {"identity": 1, "sqrt": 1}

    def _centre(self) -> Array:
        return jnp.zeros_like(self.mu)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return row.mean * cls._overdispersion(row)

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """The default, in a form that never squares the mean."""
        return row.log_slope**2 * (row.mean / cls._overdispersion(row))

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        """Zeros are raised by a half, or by the average count if that is less."""
        return link.apply(y + np.minimum(positive_or(average(y, weights), 1.0), 0.5)[..., None])

    @classmethod
    def _overdispersion(cls, row: Predicted) -> Array | float:
        """The variance over the mean."""
        return 1.0


@dataclass(eq=False)
class Poisson(_Count):
    """Poisson's distribution of counts, whose mean and variance are both `mu`."""

    mu: Positive

    names = ("poisson",)
    takes_firth = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        return cls(given.get("mu", positive_or(average(x, weights), 1.0)))

    def _logpdf(self, x: Array) -> Array:
        return _from_log_mean(x, self.mu, -self.mu, log_poisson)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        above, below = log_gamma_tails(x + 1, log_or_zero(self.mu))
        return tails_unless_zero(x, self.mu, -self.mu, below, above)

    def _sample(self, draw: Variates) -> Array:
        return draw.poisson(self.mu)

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        if row.constant is None:
            return log_poisson(y, row.log_mean)
        return y * row.eta - jnp.exp(row.eta) - row.constant

    @classmethod
    def constant_term(cls, link: Link, y: np.ndarray) -> np.ndarray | None:
        """log(y!), for small counts under the log link."""
        if cls.is_quasi or link != Log() or (y >= len(_LOG_FACTORIALS)).any():
            return None
        return _LOG_FACTORIALS.take(y.astype(np.intp), mode="clip")


@dataclass(eq=False)
class NegativeBinomial(_Count):
    """The negative binomial distribution of counts, with mean `mu` and variance `mu + mu**2 / size`.

    An infinite `size` gives Poisson's distribution.
    """

    mu: Positive
    size: Positive

    names = ("negative_binomial",)
    holds = Poisson.names
    extra = vanishing = ("size",)

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = Poisson.start(x, weights, **Poisson._among(given)).mu
        return cls(mean, given.get("size", negative_binomial_size(x, mean, weights)))

    def _logpdf(self, x: Array) -> Array:
        return _from_log_mean(x, self.mu, self._log_zero(), lambda x, eta: log_negative_binomial(x, eta, self.size))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        size = capped(self.size)
        above, below = log_beta_tails(x + 1, size, log_or_zero(self.mu) - jnp.log(size))
        return tails_unless_zero(x, self.mu, -self.mu, below, above)

    def _sample(self, draw: Variates) -> Array:
        return _gamma_poisson(draw, self.mu, self.size)

    def _log_zero(self) -> Array:
        """log P(X = 0), in a form that holds at an infinite `size`."""
        return -self.mu * log1p_ratio(self.mu / capped(self.size))

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return log_negative_binomial(y, row.log_mean, row.extra[0])

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (negative_binomial_size(y, mean, weights),)

    @classmethod
    def _overdispersion(cls, row: Predicted) -> Array:
        return 1 + row.mean / row.extra[0]


@dataclass(eq=False)
class NegativeBinomial1(_Count):
    """The negative binomial distribution of counts with mean `mu` and a variance proportional to it.

    The variance is `mu * (1 + phi)`, so a `phi` of zero gives Poisson's distribution.
    """

    mu: Positive
    phi: Positive

    names = ("negative_binomial_1",)
    holds = Poisson.names
    extra = vanishing = ("phi",)
    dispersion_power = 2.0
    peaks_at_response = False

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = Poisson.start(x, weights, **Poisson._among(given)).mu
        return cls(mean, given.get("phi", mean / negative_binomial_size(x, mean, weights)))

    def _logpdf(self, x: Array) -> Array:
        return self._by_size()._logpdf(x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self._by_size()._log_tails(x)

    def _sample(self, draw: Variates) -> Array:
        return _gamma_poisson(draw, self.mu, (self.mu + (self.mu == 0)) / self.phi)

    def _by_size(self) -> NegativeBinomial:
        """The same distribution, by its size."""
        return NegativeBinomial(self.mu, jnp.where(self.mu == 0, 1.0, self.mu) / self.phi)

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return log_negative_binomial(y, row.log_mean, row.mean / row.extra[0])

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (np.maximum(average((y - mean) ** 2, weights) / average(mean, weights) - 1, 0.05),)

    @classmethod
    def _overdispersion(cls, row: Predicted) -> Array:
        return 1 + row.extra[0]


class QuasiPoisson(Poisson):
    """Any amount from zero, with a variance proportional to its mean (Wedderburn 1974)."""

    names = ("quasi_poisson",)
    support = NONNEGATIVE
    is_quasi = takes_var_weights = True
    takes_firth = False


def _gamma_poisson(draw: Variates, mean: Array, size: Array) -> Array:
    """Negative binomial draws: Poisson counts whose means are gamma."""
    size = size.clip(max=1e15)
    return draw.poisson(mean * draw.gamma(size) / size)


def log_or_zero(mean: Array) -> Array:
    """A stand-in for the log of a mean of zero, whose results the caller replaces."""
    return jnp.log(jnp.where(mean == 0, 1.0, mean))


def _from_log_mean(x: Array, mean: Array, log_zero: Array, log_probability: Callable[[Array, Array], Array]) -> Array:
    """A log-probability written in the log of the mean, extended to a mean of zero."""
    return jnp.where(x == 0, log_zero, jnp.where(mean == 0, -jnp.inf, log_probability(x, log_or_zero(mean))))


def tails_unless_zero(x: Array, mean: Array, log_zero: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """The tails, extended to a mean of zero; `log_zero` is log P(X = 0) to first order there."""
    return jnp.where(mean == 0, jnp.where(x == 0, log_zero, 0.0), below), jnp.where(mean == 0, -jnp.inf, above)
