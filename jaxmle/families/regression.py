"""The families in regression form: a linear predictor for the mean, and further positive parameters."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families import statistics
from jaxmle.families.base import Family
from jaxmle.families.counts import (
    BetaBinomial,
    Binomial,
    NegativeBinomial,
    NegativeBinomial1,
    Poisson,
    log_beta_binomial,
)
from jaxmle.families.links import Cloglog, Identity, Inverse, Link, Log, Logit, Probit, Sqrt
from jaxmle.families.names import KNOWN_AS
from jaxmle.families.positive import Beta, Exponential, Gamma, LogLogistic, LogNormal, Weibull
from jaxmle.families.support import FRACTIONS, NONNEGATIVE, Support
from jaxmle.families.symmetric import Normal, StudentT
from jaxmle.families.tweedie import Tweedie, log_tweedie
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.incomplete import log_gamma_kernel, log_negative_binomial, log_poisson
from jaxmle.numerics.special import lgamma, trigamma
from jaxmle.problem.constraints import Parameter, positive, within
from jaxmle.problem.messages import choose


@dataclass(frozen=True)
class Regression:
    """A family with a link. Methods are elementwise, and take the `extra` parameters after the linear predictor.

    Only the binomials read `trials`, where None means one trial a row. The starts are NumPy's, with the rows last.
    """

    link: Link
    name: ClassVar[str]
    family: ClassVar[type[Family]]
    links: ClassVar[tuple[Link, ...]]  # the default comes first
    extra: ClassVar[tuple[str, ...]] = ()  # a dispersion formula models the first
    power: ClassVar[float] = -2.0  # The first goes as this power of the standard deviation that it causes.
    vanishing: ClassVar[tuple[str, ...]] = ()  # those that give a simpler family at their limit
    takes_trials: ClassVar[bool] = False
    is_quasi: ClassVar[bool] = False  # It states a mean and a variance up to a factor, and no distribution.

    @property
    def support(self) -> Support:
        return self.family.support

    @property
    def discrete(self) -> bool:
        return self.support.discrete

    def parameters(self) -> dict[str, Parameter]:
        return dict.fromkeys(self.extra, positive(1.0))

    def expected(self, eta: Array, *extra: Any) -> Array:
        """The mean of the response, per trial."""
        return self.link.mean(eta)

    def variance(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        """Of the response. In an exponential family it follows from the information."""
        slope = jax.jvp(self.link.mean, (eta,), (jnp.ones_like(eta),))[1] * (
            self._cap(trials) if self.takes_trials else 1
        )
        return slope**2 / self.information(eta, *extra, trials=trials)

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

    def start_eta(self, y: Array, weights: Any, trials: Any) -> Array:
        """A finite linear predictor near each response."""
        return self.link.apply(y)

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        """Estimates of the extra parameters from the residuals."""
        return ()

    def in_support(self, y: Any, trials: Any = None) -> Any:
        return self.support.contains(y, self._cap(trials))

    def check(self, y: np.ndarray, name: str, trials: Any = None, rows: Any = None) -> None:
        """Raise a `ValueError` that names the first response outside the support."""
        self.support.check(y, f"The response {name!r}", self.name, self._cap(trials), rows)

    def _cap(self, trials: Any) -> Any:
        return (1.0 if trials is None else trials) if self.takes_trials else None

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        raise NotImplementedError


class GaussianRegression(Regression):
    name = "gaussian"
    family: ClassVar[type[Family]] = Normal
    extra: ClassVar[tuple[str, ...]] = ("sigma",)
    links, power = (Identity(), Log(), Inverse()), 1.0

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return (jax.jvp(self.link.mean, (eta,), (jnp.ones_like(eta),))[1] / extra[0]) ** 2

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        return extra[0] * var_weights**-0.5, *extra[1:]

    def start_eta(self, y: Array, weights: Any, trials: Any) -> Array:
        if self.link == Identity():
            return y
        typical = statistics.positive_or(statistics.average(abs(y), weights), 1.0)[..., None]
        sign = np.where((self.link == Inverse()) & (statistics.average(y, weights)[..., None] < 0), -1.0, 1.0)
        return self.link.apply(sign * np.maximum(sign * y, 0.1 * typical))

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (statistics.spread(y - mean, weights),)


class StudentTRegression(GaussianRegression):
    name, family, extra = "student_t", StudentT, ("sigma", "df")
    vanishing = ("df",)

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return super().information(eta, *extra) * (1 - 2 / (extra[1] + 3))

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        # Residuals that a few outliers have shifted must not look like outliers themselves.
        sigma = statistics.positive_or(np.median(abs(y - mean), -1) / 0.73, statistics.spread(y - mean, weights))
        return sigma, np.full_like(sigma, 5.0)

    def variance(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return extra[0] ** 2 / jnp.maximum(1 - 2 / extra[1], 0)


class GammaRegression(Regression):
    name, family, extra = "gamma", Gamma, ("shape",)
    links = (Log(), Inverse(), Identity())

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return Gamma(extra[0], self.link.mean(eta) / extra[0])

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_gamma_kernel(extra[0], jnp.log(y) - self.link.log_mean(eta)) - jnp.log(y)

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        return (extra[0] * var_weights,)

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (statistics.gamma_shape(np.log(y / mean), weights),)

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

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (statistics.beta_precision(y, mean, weights),)

    def variance(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return self.link.mean(eta) * (1 - self.link.mean(eta)) / (1 + extra[0])


class PoissonRegression(Regression):
    name = "poisson"
    family: ClassVar[type[Family]] = Poisson
    links = (Log(), Identity(), Sqrt())

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_poisson(y, self.link.log_mean(eta))

    def start_eta(self, y: Array, weights: Any, trials: Any) -> Array:
        return self.link.apply(
            y + np.minimum(statistics.positive_or(statistics.average(y, weights), 1.0), 0.5)[..., None]
        )

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean


class NegativeBinomialRegression(PoissonRegression):
    name, family, extra = "negative_binomial", NegativeBinomial, ("size",)
    vanishing = ("size",)

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_negative_binomial(y, self.link.log_mean(eta), extra[0])

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (statistics.negative_binomial_size(y, mean, weights),)

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean / (1 + mean / extra[0])


class BinomialRegression(Regression):
    name, takes_trials = "binomial", True
    family: ClassVar[type[Family]] = Binomial
    links = (Logit(), Probit(), Cloglog(), Log())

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

    def start_eta(self, y: Array, weights: Any, trials: Any) -> Array:
        return self.link.apply((y + 0.5) / (self._cap(trials) + 1))


class NegativeBinomial1Regression(PoissonRegression):
    name, family, extra = "negative_binomial_1", NegativeBinomial1, ("phi",)
    vanishing, power = ("phi",), 2.0

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_negative_binomial(y, self.link.log_mean(eta), self.link.mean(eta) / extra[0])

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (np.maximum(statistics.average((y - mean) ** 2, weights) / statistics.average(mean, weights) - 1, 0.05),)

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean / (1 + extra[0])


class BetaBinomialRegression(BinomialRegression):
    name, family, extra = "beta_binomial", BetaBinomial, ("precision",)
    vanishing = ("precision",)

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return BetaBinomial(self.link.mean(eta), extra[0], self._cap(trials))

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_beta_binomial(y, self._cap(trials), self.link.log_mean(eta), self.link.log_complement(eta), extra[0])

    def information(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return super().information(eta, trials=trials) / (1 + (self._cap(trials) - 1) / (1 + extra[0]))

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return (statistics.beta_binomial_precision(y, mean, self._cap(trials), weights),)


class TweedieRegression(Regression):
    name, family, extra = "tweedie", Tweedie, ("phi", "power")
    links, power = (Log(),), 2.0

    def parameters(self) -> dict[str, Parameter]:
        return {"phi": positive(1.0), "power": within(1.5, 1.0, 2.0)}

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return log_tweedie(y, eta, *extra)

    def weighted(self, var_weights: Array, *extra: Any) -> tuple[Any, ...]:
        return extra[0] / var_weights, extra[1]

    def start_eta(self, y: Array, weights: Any, trials: Any) -> Array:
        return np.log((y + statistics.positive_or(statistics.average(y, weights), 1.0)[..., None]) / 2)

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        phi = statistics.spread((y - mean) / mean**0.75, weights) ** 2
        return phi, np.full_like(phi, 1.5)

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return mean ** (2 - extra[1]) / extra[0]


class LifetimeRegression(Regression):
    """As in survreg, the predictor is the logarithm of the scale. `spread` is the sd of log(y) at a shape of 1."""

    links, power = (Log(),), -1.0
    spread: ClassVar[float] = 1.0

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return self.family(*extra, jnp.exp(eta))  # type: ignore[call-arg]

    def moment(self, order: int, *extra: Any) -> Array:
        """At a scale of 1."""
        raise NotImplementedError

    def expected(self, eta: Array, *extra: Any) -> Array:
        return jnp.exp(eta) * self.moment(1, *extra)

    def variance(self, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return jnp.exp(2 * eta) * (self.moment(2, *extra) - self.moment(1, *extra) ** 2)

    def start_extra(self, y: Array, mean: Array, weights: Any, trials: Any) -> tuple[Array, ...]:
        return ((statistics.spread(np.log(y / mean), weights) / self.spread) ** self.power,)[: len(self.extra)]

    def _information_in_log_mean(self, mean: Array, *extra: Any) -> Array:
        return (extra[0] if extra else 1.0) ** (-2 * self.power) / max(1, self.spread**2 / 1.1) + 0 * mean


class WeibullRegression(LifetimeRegression):
    name, family, extra = "weibull", Weibull, ("shape",)

    def moment(self, order: int, *extra: Any) -> Array:
        return jnp.exp(lgamma(1 + order / extra[0]))


class ExponentialRegression(LifetimeRegression):
    name, family = "exponential", Exponential

    def moment(self, order: int, *extra: Any) -> Array:
        return order


class LogLogisticRegression(LifetimeRegression):
    name, family, extra, spread = "loglogistic", LogLogistic, ("shape",), np.pi / 3**0.5

    def moment(self, order: int, *extra: Any) -> Array:
        return jnp.where(extra[0] > order, 1 / jnp.sinc(order / extra[0]), jnp.inf)


class LogNormalRegression(LifetimeRegression):
    name, family, extra, power = "lognormal", LogNormal, ("sigma",), 1.0

    def at(self, eta: Array, *extra: Any, trials: Any = None) -> Family:
        return LogNormal(eta, extra[0])

    def moment(self, order: int, *extra: Any) -> Array:
        return jnp.exp((order * extra[0]) ** 2 / 2)


class QuasiPoissonRegression(PoissonRegression):
    name, is_quasi, support = "quasi_poisson", True, NONNEGATIVE


class QuasiBinomialRegression(BinomialRegression):
    name, is_quasi, support = "quasi_binomial", True, FRACTIONS

    def logpdf(self, y: Array, eta: Array, *extra: Any, trials: Any = None) -> Array:
        return y * self.link.log_mean(eta) + (self._cap(trials) - y) * self.link.log_complement(eta)

    def in_support(self, y: Any, trials: Any = None) -> Any:
        return (y >= 0) & (y <= self._cap(trials))

    def check(self, y: np.ndarray, name: str, trials: Any = None, rows: Any = None) -> None:
        self.support.check(
            y / self._cap(trials), f"The response {name!r}{' per trial' * (trials is not None)}", self.name, None, rows
        )


def _forms(base: type[Regression]) -> dict[str, type[Regression]]:
    found = {own.name: own for own in base.__subclasses__() if "name" in vars(own)}
    return found | {name: form for own in base.__subclasses__() for name, form in _forms(own).items()}


FORMS = {"normal": GaussianRegression} | _forms(Regression)


def regression(family: str, link: str | None = None) -> Regression:
    """The regression form of a family, with its default link unless another is named."""
    form = choose("regression family", family, FORMS, KNOWN_AS)
    return form(choose_link(family, link, form.links))


def choose_link(family: str, link: str | None, links: tuple[Link, ...]) -> Link:
    return links[0] if link is None else choose(f"link of the {family} family", link, {own.name: own for own in links})
