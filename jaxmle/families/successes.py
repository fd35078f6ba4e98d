"""Families that count the successes in a known number of trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive, Probability
from jaxmle.families.counts import Poisson, log_or_zero, tails_unless_zero
from jaxmle.families.form import Predicted
from jaxmle.families.links import Cloglog, Link, Log, Logit, Probit
from jaxmle.families.statistics import average, beta_binomial_precision
from jaxmle.families.support import FRACTIONS, SUCCESSES
from jaxmle.families.variates import Variates
from jaxmle.numerics.elementary import both_tails
from jaxmle.numerics.incomplete import capped, log_beta_tails, log_negative_binomial, log_poisson


class _Successes(Family):
    """Counts from 0 to `trials`, with mean `trials * p`. In a regression, the predictor gives `p`."""

    p: Array
    trials: Array

    support = SUCCESSES
    links = Logit(), Probit(), Cloglog(), Log()
    predictor_signs: ClassVar[Mapping[str, int]] = {"log": -1}
    takes_trials = True

    def _centre(self) -> Array:
        return jnp.zeros_like(self.p)

    def _ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.trials

    def _inside(self, x: Array) -> Array:
        return self.support.contains(x, self.trials)

    def _splits(self, x: Array) -> Array:
        return self._inside(x) & (x < self.trials)

    @classmethod
    def at(cls, row: Predicted) -> Self:
        return cls(*(row.mean, *row.extra, row.trial_count))

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return row.trial_count * jnp.exp(row.log_mean + row.log_complement) * cls._overdispersion(row)

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """The default, from the slopes of log(p) and log(1 - p), which stay finite where p rounds to 0 or 1."""
        success, failure = row.slope(lambda row: (row.log_mean, row.log_complement))
        return -row.trial_count * success * failure / cls._overdispersion(row)

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        return link.apply((y + 0.5) / (cls._most_successes(trials) + 1))

    @classmethod
    def _overdispersion(cls, row: Predicted) -> Array | float:
        """The variance over that of the binomial."""
        return 1.0


@dataclass(eq=False)
class Binomial(_Successes):
    """The distribution of the number of successes in a known number of `trials`, each with the chance `p`."""

    p: Probability
    trials: Any = 1.0

    names = ("binomial",)
    takes_firth = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, trials: Any = 1.0, **given: Any) -> Self:
        share = average(x, weights) / average(jnp.broadcast_to(trials, x.shape), weights)
        return cls(given.get("p", jnp.where((share > 0) & (share < 1), share, 0.5)), trials)

    def _logpdf(self, x: Array) -> Array:
        """Two Poisson counts, given their sum. No large factorials cancel in this form (Loader 2000)."""
        n = self.trials
        return Poisson(n * self.p)._logpdf(x) + Poisson(n * (1 - self.p))._logpdf(n - x) - Poisson(n)._logpdf(n)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        certain = self.p == 1
        log_odds = log_or_zero(self.p) - jnp.log1p(-jnp.where(certain, 0.0, self.p))
        above, below = log_beta_tails(x + 1, jnp.maximum(self.trials - x, 1), log_odds)
        below, above = jnp.where(certain, -jnp.inf, below), jnp.where(certain, 0.0, above)
        return tails_unless_zero(x, self.p, -self.trials * self.p, below, above)

    def _sample(self, draw: Variates) -> Array:
        return draw.binomial(self.trials, self.p)

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        if row.trials is None and row.link.symmetric:
            return row.link.log_mean((2 * y - 1) * row.eta)
        success, failure = row.log_mean, row.log_complement
        if row.trials is None:
            return jnp.where(y == 1, success, failure)
        log_trials = jnp.log(jnp.maximum(row.trials, 1))
        both = log_poisson(y, log_trials + success) + log_poisson(row.trials - y, log_trials + failure)
        return both - log_poisson(row.trials, log_trials)


@dataclass(eq=False)
class BetaBinomial(_Successes):
    """The distribution of the number of successes in `trials` whose shared chance is drawn from a beta distribution.

    That distribution has the mean `p`, and its two shapes add up to `precision`. An infinite precision gives the
    binomial distribution.
    """

    p: Probability
    precision: Positive
    trials: Any = 1.0

    names = ("beta_binomial",)
    holds = Binomial.names
    extra = vanishing = ("precision",)
    peaks_at_response = False

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, trials: Any = 1.0, **given: Any) -> Self:
        p = Binomial.start(x, weights, trials, **Binomial._among(given)).p
        return cls(p, given.get("precision", beta_binomial_precision(x, p, trials, weights)), trials)

    def _logpdf(self, x: Array) -> Array:
        return _log_beta_binomial(x, self.trials, jnp.log(self.p), jnp.log1p(-self.p), self.precision)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """The sum over all counts, a few at a time."""
        x, *parameters = (values[..., None] for values in jnp.broadcast_arrays(x, self.p, self.precision, self.trials))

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

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return _log_beta_binomial(y, row.trial_count, row.log_mean, row.log_complement, row.extra[0])

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (beta_binomial_precision(y, mean, cls._most_successes(trials), weights),)

    @classmethod
    def _overdispersion(cls, row: Predicted) -> Array:
        return 1 + (row.trial_count - 1) / (1 + row.extra[0])


class QuasiBinomial(Binomial):
    """Any fraction of the trials, with the binomial's variance times a factor (Wedderburn 1974)."""

    names = ("quasi_binomial",)
    support = FRACTIONS
    is_quasi = takes_var_weights = True
    takes_firth = False

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        """The quasi-likelihood."""
        return y * row.log_mean + (row.trial_count - y) * row.log_complement

    @classmethod
    def in_support(cls, y: np.ndarray, trials: ArrayLike | None = None) -> np.ndarray:
        return (y >= 0) & (y <= cls._most_successes(trials))

    @classmethod
    def require_support(cls, y: np.ndarray, column: str, family: str, trials: Any = None, rows: Any = None) -> None:
        name = f"The response {column!r}{' per trial' * (trials is not None)}"
        cls.support.check(y / cls._most_successes(trials), name, family, None, rows)


def _log_beta_binomial(x: Array, trials: Array, log_p: Array, log_q: Array, precision: Array) -> Array:
    """The log-probability of `x`, from log(p) and log(1 - p): that of two negative binomial counts, given their sum."""
    log_trials, precision = jnp.log(jnp.maximum(trials, 1)), capped(precision)
    successes = log_negative_binomial(x, log_trials + log_p, precision * jnp.exp(log_p))
    failures = log_negative_binomial(trials - x, log_trials + log_q, precision * jnp.exp(log_q))
    return successes + failures - log_negative_binomial(trials, log_trials, precision)
