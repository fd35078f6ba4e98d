"""A family written outside the package, by the steps in docs/architecture.md, works in every kind of model."""

from dataclasses import dataclass
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxmle import censored, compare, distribution, glm, glmm
from jaxmle.families import names
from jaxmle.families.base import Family, Positive
from jaxmle.families.links import Log
from jaxmle.families.statistics import average
from jaxmle.families.support import POSITIVE
from jaxmle.numerics.elementary import log1mexp, log_ndtr


@dataclass(eq=False)
class InverseGaussian(Family):
    """Mean `mu` and variance `mu**3 / shape`."""

    mu: Positive
    shape: Positive

    names = ("inverse_gaussian",)
    support = POSITIVE
    links = (Log(),)
    extra = ("shape",)
    takes_var_weights = True

    @classmethod
    def start(cls, x, weights=1.0, **given):
        return cls(given.get("mu", average(x, weights)), given.get("shape", average(x, weights)))

    def _centre(self):
        return self.mu

    def _logpdf(self, x):
        return jnp.log(self.shape / (2 * np.pi * x**3)) / 2 - self.shape * (x / self.mu - 1) ** 2 / (2 * x)

    def _log_tails(self, x):
        root = jnp.sqrt(self.shape / x)
        near, far = root * (x / self.mu - 1), 2 * self.shape / self.mu + log_ndtr(-root * (x / self.mu + 1))
        above = log_ndtr(-near) + log1mexp(jnp.minimum(far - log_ndtr(-near), 0))
        return jnp.logaddexp(log_ndtr(near), far), above

    @classmethod
    def variance_at(cls, row):
        return row.mean**3 / row.extra[0]


@pytest.fixture(autouse=True)
def registered():
    with mock.patch.dict(names.FAMILIES), mock.patch.dict(names.REGRESSION_FAMILIES):
        names.register(InverseGaussian)
        yield


def law(mu, shape):
    return stats.invgauss(mu / shape, scale=shape)


def maximum(loglik, start):
    found = optimize.minimize(lambda z: -loglik(*z), start, method="BFGS", jac="3-point")
    return found.x, -found.fun


RNG = np.random.default_rng(5)
X, G = RNG.normal(size=120), np.repeat(np.arange(12), 10)
Y = RNG.wald(np.exp(0.3 + 0.4 * X + RNG.normal(0, 0.4, 12)[G]), 8.0)
DATA = pd.DataFrame({"x": X, "g": G, "y": Y, "w": RNG.uniform(0.5, 2, 120), "kept": RNG.random(120) < 0.8})


def test_as_a_distribution():
    fit = distribution("inverse_gaussian", Y).fit()
    mu, shape = Y.mean(), 1 / np.mean(1 / Y - 1 / Y.mean())
    assert_allclose([fit.params["mu"], fit.params["shape"]], [mu, shape], rtol=1e-6)
    assert_allclose(fit.quantile([0.1, 0.9], method="wald")["estimate"], law(mu, shape).ppf([0.1, 0.9]), rtol=1e-6)

    fit = distribution("inverse_gaussian", censored(Y, np.where(DATA.kept, Y, np.inf)), truncate=(0.1, np.inf)).fit()
    rows = lambda each: np.where(DATA.kept, each.logpdf(Y), each.logsf(Y)) - each.logsf(0.1)
    assert_allclose(fit.loglik, maximum(lambda *z: rows(law(*np.exp(z))).sum(), [0, 0])[1], rtol=1e-9)


def test_in_a_regression():
    fit = glm("y ~ x", DATA, "inverse_gaussian", var_weights="w").fit()
    at = lambda a, b, log_shape: law(np.exp(a + b * X), np.exp(log_shape) * DATA.w.to_numpy())
    z, loglik = maximum(lambda *z: at(*z).logpdf(Y).sum(), [0, 0, 0])
    assert_allclose([*fit.coef, np.log(fit.params["shape"]), fit.loglik], [*z, loglik], rtol=1e-5)
    residuals = fit.residual_table()
    assert_allclose(residuals["pearson"], (Y - at(*z).mean()) / at(*z).std(), atol=1e-4)
    assert_allclose(residuals["quantile"], stats.norm.ppf(at(*z).cdf(Y)), atol=1e-4)
    assert stats.kstest(at(*z).cdf(np.asarray(fit.simulate(5, 0))).ravel(), "uniform").pvalue > 0.01

    wider = glm("y ~ x", DATA, "inverse_gaussian", var_weights="w", dispersion="~ x").fit()
    _, best = maximum(lambda a, b, c, d: at(a, b, c + d * X).logpdf(Y).sum(), [*z, 0])
    assert_allclose(compare(fit, wider)["pvalue"].iloc[-1], stats.chi2(1).sf(2 * (best - loglik)), rtol=1e-5)


def test_under_a_hurdle():
    fit = glm("y ~ 1", DATA.assign(y=Y * DATA.kept), "inverse_gaussian", hurdle="~ 1").fit()
    y, share = Y[DATA.kept], DATA.kept.mean()
    positive = law(y.mean(), 1 / np.mean(1 / y - 1 / y.mean())).logpdf(y).sum()
    assert_allclose(fit.loglik, positive + stats.bernoulli(share).logpmf(DATA.kept).sum(), rtol=1e-9)
    assert_allclose(fit.fitted, share * y.mean(), rtol=1e-6)


def test_with_random_effects():
    fit = glmm("y ~ x + (1 | g)", DATA, "inverse_gaussian").fit(quadrature=25)
    u = np.linspace(-7, 7, 281)[:, None]

    def loglik(a, b, log_shape, sd):
        groups = law(np.exp(a + b * X + sd * u), np.exp(log_shape)).logpdf(Y).reshape(len(u), 12, 10).sum(-1)
        return special.logsumexp(groups + stats.norm.logpdf(u), axis=0, b=0.05).sum()

    z, best = maximum(loglik, [0.3, 0.4, 2, 0.4])
    assert_allclose([*fit.coef, fit.loglik], [*z[:2], best], rtol=1e-4)


def test_a_family_without_its_decorator_is_refused():
    class Forgetful(Family):
        mu: Positive
        names = ("forgetful",)

    with pytest.raises(TypeError, match="must be a dataclass"):
        names.register(Forgetful)


@pytest.mark.parametrize(
    ("null", "full"),
    [("gaussian", "student_t"), ("normal", "gaussian"), ("exponential", "gpd"), ("binomial", "ordinal")],
)
def test_families_say_which_they_hold(null, full):
    assert names.family_nests(null, full)
    assert names.family_nests(full, null) == (null == "normal")
