"""The families in regression form: a linear predictor for the mean, and further positive parameters."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.families import statistics
from jaxmle.families.base import Family
from jaxmle.families.counts import Binomial, NegativeBinomial, Poisson
from jaxmle.families.links import Cloglog, Identity, Inverse, Link, Log, Logit, Probit, Sqrt
from jaxmle.families.names import KNOWN_AS
from jaxmle.families.positive import Beta, Gamma
from jaxmle.families.symmetric import Normal, StudentT
from jaxmle.numerics.incomplete import log_gamma_kernel, log_negative_binomial, log_poisson
from jaxmle.numerics.special import trigamma
from jaxmle.problem.messages import choose


@dataclass(frozen=True)
class Regression:
    """A family with a link. Methods are elementwise, and take the `extra` parameters after the linear predictor.

    Only the binomial reads `trials`, for which None means one trial per row.
    """

    link: Link
    name: ClassVar[str]
    family: ClassVar[type[Family]]
    links: ClassVar[tuple[Link, ...]]  # the default comes first
    extra: ClassVar[tuple[str, ...]] = ()  # a dispersion formula models the first
    takes_trials: ClassVar[bool] = False

    @property
    def discrete(self) -> bool:
        return self.family.support.discrete

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        """The distribution of the response."""
        return self.family(*(self.link.mean(eta), *extra))

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        """The log-density of a response inside the support, with every constant."""
        return self.at(eta, *extra)._logpdf(y)

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        """The expected information about the linear predictor."""
        log_mean, slope = jax.jvp(self.link.log_mean, (eta,), (jnp.ones_like(eta),))
        return slope**2 * self._information_in_log_mean(jnp.exp(log_mean), *extra)

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        """The extra parameters at which the variance is divided by `var_weights`."""
        raise ValueError(
            f"var_weights divide a free residual variance, which the {self.name} family lacks. "
            "Use freq_weights for repeated rows, an offset for exposure, or trials for binomial counts."
        )

    def start_eta(self, y: Array, weights: Any = 1.0, trials: Any = None) -> Array:
        """A finite linear predictor near each response."""
        return self.link.apply(y)

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        """Estimates of the extra parameters from the residuals."""
        return ()

    def in_support(self, y: Any, trials: Any = None) -> Any:
        return self.family.support.contains(y, self._cap(trials))

    def check(self, y: np.ndarray, name: str, trials: Any = None, rows: Any = None) -> None:
        """Raise a `ValueError` that names the first response outside the support."""
        self.family.support.check(y, f"The response {name!r}", self.name, self._cap(trials), rows)

    def _cap(self, trials: Any) -> Any:
        return (1.0 if trials is None else trials) if self.takes_trials else None

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        raise NotImplementedError


class GaussianRegression(Regression):
    name = "gaussian"
    family: ClassVar[type[Family]] = Normal
    extra: ClassVar[tuple[str, ...]] = ("sigma",)
    links = (Identity(), Log(), Inverse())

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return (jax.jvp(self.link.mean, (eta,), (jnp.ones_like(eta),))[1] / extra[0]) ** 2

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        return extra[0] / jnp.sqrt(var_weights), *extra[1:]

    def start_eta(self, y: Array, weights: Any = 1.0, trials: Any = None) -> Array:
        if self.link == Identity():
            return y
        typical = statistics.positive_or(statistics.average(jnp.abs(y), weights), 1.0)[..., None]
        sign = jnp.where((self.link == Inverse()) & (statistics.average(y, weights)[..., None] < 0), -1.0, 1.0)
        return self.link.apply(sign * jnp.maximum(sign * y, 0.1 * typical))

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        return (statistics.spread(y - self.link.mean(eta), weights),)


class StudentTRegression(GaussianRegression):
    name, family, extra = "student_t", StudentT, ("sigma", "df")

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return super().information(eta, *extra) * (1 - 2 / (extra[1] + 3))

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        start = StudentT.start(y - self.link.mean(eta), weights)
        # Residuals that a few outliers have shifted must not look like outliers themselves.
        return jnp.hypot(start.sigma, start.mu), jnp.full_like(start.sigma, start.df)


class GammaRegression(Regression):
    name, family, extra = "gamma", Gamma, ("shape",)
    links = (Log(), Inverse(), Identity())

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return Gamma(extra[0], self.link.mean(eta) / extra[0])

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_gamma_kernel(extra[0], jnp.log(y) - self.link.log_mean(eta)) - jnp.log(y)

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        return (extra[0] * var_weights,)

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        return (statistics.gamma_shape(jnp.log(y) - self.link.log_mean(eta), weights),)

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return extra[0]


class BetaRegression(Regression):
    name, family, extra = "beta", Beta, ("precision",)
    links = (Logit(), Probit(), Cloglog())

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Beta:
        return Beta(extra[0] * self.link.mean(eta), extra[0] * jnp.exp(self.link.log_complement(eta)))

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        beta, slope = jax.jvp(lambda eta: self.at(eta, *extra), (eta,), (jnp.ones_like(eta),))
        return slope.alpha**2 * (trigamma(beta.alpha) + trigamma(beta.beta))

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        return (statistics.beta_precision(y, self.link.mean(eta), weights),)


class PoissonRegression(Regression):
    name = "poisson"
    family: ClassVar[type[Family]] = Poisson
    links = (Log(), Identity(), Sqrt())

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_poisson(y, self.link.log_mean(eta))

    def start_eta(self, y: Array, weights: Any = 1.0, trials: Any = None) -> Array:
        return self.link.apply(y + jnp.minimum(Poisson.start(y, weights).mu, 0.5)[..., None])

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean


class NegativeBinomialRegression(PoissonRegression):
    name, family, extra = "negative_binomial", NegativeBinomial, ("size",)

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_negative_binomial(y, self.link.log_mean(eta), extra[0])

    def start_extra(self, y: Array, eta: Array, weights: Any = 1.0) -> tuple[Array, ...]:
        return (statistics.negative_binomial_size(y, self.link.mean(eta), weights),)

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean / (1 + mean / extra[0])


class BinomialRegression(Regression):
    name, family, takes_trials = "binomial", Binomial, True
    links = (Logit(), Probit(), Cloglog())

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return Binomial(self.link.mean(eta), self._cap(trials))

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        if trials is None and self.link.symmetric:
            return self.link.log_mean((2 * y - 1) * eta)
        success, failure = self.link.log_mean(eta), self.link.log_complement(eta)
        if trials is None:
            return jnp.where(y == 1, success, failure)
        # Two Poisson counts, given their sum.
        log_trials = jnp.log(jnp.maximum(trials, 1))
        both = log_poisson(y, log_trials + success) + log_poisson(trials - y, log_trials + failure)
        return both - log_poisson(trials, log_trials)

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        logs = lambda eta: (self.link.log_mean(eta), self.link.log_complement(eta))
        success, failure = jax.jvp(logs, (eta,), (jnp.ones_like(eta),))[1]
        return -self._cap(trials) * success * failure

    def start_eta(self, y: Array, weights: Any = 1.0, trials: Any = None) -> Array:
        return self.link.apply((y + 0.5) / (self._cap(trials) + 1))


_FORMS = (
    GaussianRegression,
    BinomialRegression,
    PoissonRegression,
    NegativeBinomialRegression,
    GammaRegression,
    BetaRegression,
    StudentTRegression,
)
_BY_NAME = {"normal": GaussianRegression} | {form.name: form for form in _FORMS}


def regression(family: str, link: str | None = None) -> Regression:
    """The regression form of a family, with its default link unless another is named."""
    form = choose("regression family", family, _BY_NAME, KNOWN_AS)
    links = {option.name: option for option in form.links}
    return form(form.links[0] if link is None else choose(f"link of the {family} family", link, links))
