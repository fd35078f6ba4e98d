"""Families of counts."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive, Probability
from jaxmle.families.statistics import average, beta_binomial_precision, negative_binomial_size, positive_or
from jaxmle.families.support import COUNTS, SUCCESSES
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import both_tails, log1p_ratio
from jaxmle.numerics.incomplete import capped, log_beta_tails, log_gamma_tails, log_negative_binomial, log_poisson


@dataclass(eq=False)
class Poisson(Family):
    """Mean `mu`."""

    mu: Positive
    support = COUNTS

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        return cls(given.get("mu", positive_or(average(x, weights), 1.0)))

    def _centre(self) -> Array:
        return jnp.zeros_like(self.mu)

    def _logpdf(self, x: Array) -> Array:
        return _from_log_mean(x, self.mu, -self.mu, log_poisson)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        above, below = log_gamma_tails(x + 1, _log_or_zero(self.mu))
        return _tails_unless_zero(x, self.mu, -self.mu, below, above)

    def _sample(self, draw: Variates) -> Array:
        return draw.poisson(self.mu)


@dataclass(eq=False)
class NegativeBinomial(Family):
    """Mean `mu` and variance `mu + mu**2 / size`. Infinite `size` gives the Poisson."""

    mu: Positive
    size: Positive
    vanishing = ("size",)
    support = COUNTS

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = Poisson.start(x, weights, **Poisson._among(given)).mu
        return cls(mean, given.get("size", negative_binomial_size(x, mean, weights)))

    def _centre(self) -> Array:
        return jnp.zeros_like(self.mu)

    def _logpdf(self, x: Array) -> Array:
        return _from_log_mean(x, self.mu, self._log_zero(), lambda x, eta: log_negative_binomial(x, eta, self.size))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        size = capped(self.size)
        above, below = log_beta_tails(x + 1, size, _log_or_zero(self.mu) - jnp.log(size))
        return _tails_unless_zero(x, self.mu, -self.mu, below, above)

    def _sample(self, draw: Variates) -> Array:
        return _gamma_poisson(draw, self.mu, self.size)

    def _log_zero(self) -> Array:
        return -self.mu * log1p_ratio(self.mu / capped(self.size))


@dataclass(eq=False)
class NegativeBinomial1(Family):
    """Mean `mu` and variance `mu * (1 + phi)`. A `phi` of zero gives the Poisson."""

    mu: Positive
    phi: Positive
    vanishing = ("phi",)
    support = COUNTS

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = Poisson.start(x, weights, **Poisson._among(given)).mu
        return cls(mean, given.get("phi", mean / negative_binomial_size(x, mean, weights)))

    def _centre(self) -> Array:
        return jnp.zeros_like(self.mu)

    def _logpdf(self, x: Array) -> Array:
        return self._by_size()._logpdf(x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self._by_size()._log_tails(x)

    def _sample(self, draw: Variates) -> Array:
        return _gamma_poisson(draw, self.mu, (self.mu + (self.mu == 0)) / self.phi)

    def _by_size(self) -> NegativeBinomial:
        return NegativeBinomial(self.mu, jnp.where(self.mu == 0, 1.0, self.mu) / self.phi)


class _Successes:
    """What families share that count successes in `trials`."""

    p: Any
    trials: Any
    support = SUCCESSES

    def _centre(self) -> Array:
        return jnp.zeros_like(self.p)

    def _ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.trials

    def _inside(self, x: Array) -> Array:
        return self.support.contains(x, self.trials)

    def _splits(self, x: Array) -> Array:
        return self._inside(x) & (x < self.trials)


@dataclass(eq=False)
class Binomial(_Successes, Family):
    """The number of successes in a known number of `trials`, each with probability `p`."""

    p: Probability
    trials: Any = 1.0

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, trials: Any = 1.0, **given: Any) -> Self:
        share = average(x, weights) / average(jnp.broadcast_to(trials, x.shape), weights)
        return cls(given.get("p", jnp.where((share > 0) & (share < 1), share, 0.5)), trials)

    def _logpdf(self, x: Array) -> Array:
        n = self.trials
        return Poisson(n * self.p)._logpdf(x) + Poisson(n * (1 - self.p))._logpdf(n - x) - Poisson(n)._logpdf(n)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        certain = self.p == 1
        log_odds = _log_or_zero(self.p) - jnp.log1p(-jnp.where(certain, 0.0, self.p))
        above, below = log_beta_tails(x + 1, jnp.maximum(self.trials - x, 1), log_odds)
        below, above = jnp.where(certain, -jnp.inf, below), jnp.where(certain, 0.0, above)
        return _tails_unless_zero(x, self.p, -self.trials * self.p, below, above)

    def _sample(self, draw: Variates) -> Array:
        return draw.binomial(self.trials, self.p)


@dataclass(eq=False)
class BetaBinomial(_Successes, Family):
    """Successes whose chance is beta, with mean `p` and alpha + beta = `precision`. At infinity it is the binomial."""

    p: Probability
    precision: Positive
    vanishing = ("precision",)
    trials: Any = 1.0

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, trials: Any = 1.0, **given: Any) -> Self:
        p = Binomial.start(x, weights, trials, **Binomial._among(given)).p
        return cls(p, given.get("precision", beta_binomial_precision(x, p, trials, weights)), trials)

    def _logpdf(self, x: Array) -> Array:
        return log_beta_binomial(x, self.trials, jnp.log(self.p), jnp.log1p(-self.p), self.precision)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """The sum over all counts, a few at a time."""
        x, *parameters = (own[..., None] for own in jnp.broadcast_arrays(x, self.p, self.precision, self.trials))

        def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            counts, member = state[0] + jnp.arange(32), BetaBinomial(*parameters)
            terms = jnp.exp(member._logpdf(jnp.minimum(counts, member.trials))) * (counts <= member.trials)
            return state[0] + 32, state[1] + (terms * (counts <= x)).sum(-1), state[2] + (terms * (counts > x)).sum(-1)

        first = jnp.zeros((), x.dtype), 0 * x[..., 0], 0 * x[..., 0]
        _, below, above = jax.lax.while_loop(lambda state: state[0] <= self.trials.max(), add, first)
        return both_tails(above < below, jnp.log(jnp.minimum(below, above)))

    def _sample(self, draw: Variates) -> Array:
        precision = self.precision.clip(max=1e15)
        return draw.binomial(self.trials, draw.beta(self.p * precision, (1 - self.p) * precision))


def log_beta_binomial(x: Array, trials: Array, log_p: Array, log_q: Array, precision: Array) -> Array:
    """Two negative binomial counts, given their sum."""
    log_trials, precision = jnp.log(jnp.maximum(trials, 1)), capped(precision)
    successes = log_negative_binomial(x, log_trials + log_p, precision * jnp.exp(log_p))
    failures = log_negative_binomial(trials - x, log_trials + log_q, precision * jnp.exp(log_q))
    return successes + failures - log_negative_binomial(trials, log_trials, precision)


def _gamma_poisson(draw: Variates, mean: Array, size: Array) -> Array:
    size = size.clip(max=1e15)
    return draw.poisson(mean * draw.gamma(size) / size)


def _log_or_zero(mean: Array) -> Array:
    """A stand-in for the log of a mean of zero, whose results the caller replaces."""
    return jnp.log(jnp.where(mean == 0, 1.0, mean))


def _from_log_mean(x: Array, mean: Array, log_zero: Array, log_probability: Any) -> Array:
    """A log-probability written in the log of the mean, extended to a mean of zero."""
    return jnp.where(x == 0, log_zero, jnp.where(mean == 0, -jnp.inf, log_probability(x, _log_or_zero(mean))))


def _tails_unless_zero(x: Array, mean: Array, log_zero: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """The tails, extended to a mean of zero; `log_zero` is log P(X = 0) to first order there."""
    return jnp.where(mean == 0, jnp.where(x == 0, log_zero, 0.0), below), jnp.where(mean == 0, -jnp.inf, above)
