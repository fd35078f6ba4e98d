"""Regressions for maxima and for excesses over a threshold, against SciPy's distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxmle

X, SITE = np.random.default_rng(4).normal(size=120), np.arange(120) // 15
# From the predictor and the family's parameters, in the order of `cov`, to the distribution.
LAWS = {
    "gumbel": lambda eta, scale: stats.gumbel_r(eta, scale),
    "gev": lambda eta, scale, shape: stats.genextreme(-shape, eta, scale),
    "gpd": lambda eta, shape: stats.genpareto(shape, 0, np.exp(eta)),
}
CASES = [("gumbel", [2.0]), ("gev", [2.0, 0.2]), ("gev", [2.0, -0.3]), ("gpd", [0.2]), ("gpd", [-0.3])]


def table(family, extra, effects=0.0):
    y = LAWS[family](3 + 0.5 * X + effects, *extra).rvs(random_state=np.random.default_rng(1))
    return pd.DataFrame({"x": X, "site": SITE, "y": y})


@pytest.mark.parametrize(("family", "extra"), CASES)
def test_the_fit_and_what_it_predicts(family, extra):
    data = table(family, extra)
    fit = jaxmle.glm("y ~ x", data, family).fit()
    law, z = (
        lambda z: LAWS[family](z[0] + z[1] * X, *z[2:]),
        np.r_[fit.coef, [fit.params[name] for name in fit.cov.index[2:]]],
    )
    best = optimize.minimize(lambda z: -law(z).logpdf(data.y).sum(), 1.01 * z, method="Nelder-Mead", tol=1e-5)
    assert_allclose([*z, fit.loglik], [*best.x, -best.fun], atol=1e-4)
    assert_allclose(fit.fitted, law(z).mean(), rtol=1e-9)
    assert_allclose(fit.quantile(0.99)["estimate"], law(z).ppf(0.99), rtol=1e-9)
    residuals = fit.residual_table()
    assert_allclose(residuals["pearson"], (data.y - law(z).mean()) / law(z).std(), atol=1e-8)
    moved = np.linspace(-6, 6, 601)[:, None] + (np.log(data.y) if family == "gpd" else data.y).to_numpy()
    saturated = LAWS[family](moved, *z[2:]).logpdf(data.y).max(0)
    assert_allclose(residuals["deviance"] ** 2, 2 * (saturated - law(z).logpdf(data.y)), atol=2e-3)
    assert_allclose(residuals["quantile"], special.ndtri(law(z).cdf(data.y)), atol=1e-8)


@pytest.mark.parametrize("shape", [0.0, 1e-9, 0.015, 0.7, 1.2])
def test_the_mean_near_the_gumbel_and_under_heavy_tails(shape):
    fit = jaxmle.glm("y ~ 1", table("gev", [2.0, shape]), "gev").fit(fix={"shape": shape})
    standard = np.inf if shape > 1 else (special.gamma(1 - shape) - 1) / shape if shape > 1e-3 else np.euler_gamma
    assert_allclose(fit.fitted, fit.coef["Intercept"] + fit.sigma * standard, rtol=1e-8)


def test_a_trend_is_tested_against_the_plain_distribution():
    data = table("gev", [2.0, 0.2])
    fits = [jaxmle.glm(formula, data, family).fit() for formula, family in [("y ~ 1", "gumbel"), ("y ~ 1", "gev")]]
    assert_allclose(fits[1].loglik, jaxmle.distribution("gev", data.y).fit().loglik, rtol=1e-10)
    fits.append(jaxmle.glm("y ~ x", data, "gev", dispersion="~ x").fit())
    gains = 2 * np.diff([fit.loglik for fit in fits])
    assert_allclose(jaxmle.compare(*fits)["pvalue"].iloc[1:], stats.chi2([1, 2]).sf(gains))


def test_sites_with_random_locations():
    data = table("gev", [1.0, 0.1], np.random.default_rng(2).normal(size=8)[SITE])
    fit = jaxmle.glmm("y ~ x + (1 | site)", data, "gev").fit(quadrature=25)
    (a, b), scale, shape, sd = fit.coef, fit.sigma, fit.params["shape"], fit.params["sd"]["site"]
    u = np.linspace(-7, 7, 1401)[:, None]
    sites = LAWS["gev"](a + b * X + sd * u, scale, shape).logpdf(data.y).reshape(len(u), 8, 15).sum(-1)
    assert_allclose(fit.loglik, special.logsumexp(sites + stats.norm.logpdf(u), axis=0, b=0.01).sum(), atol=1e-4)


def test_a_short_tail_has_its_caveat():
    assert "distrust the errors" in jaxmle.glm("y ~ x", table("gev", [2.0, -0.65]), "gev").fit().summary()


def test_what_has_no_fit_says_why():
    with pytest.raises(ValueError, match="generalized_pareto family has no dispersion"):
        jaxmle.glm("y ~ x", table("gpd", [0.2]), "gpd", dispersion="~ x")
    with pytest.raises(jaxmle.FitError, match="shape of -1"):
        jaxmle.glm("y ~ x", table("gpd", [-1.5]), "gpd").fit()
    with pytest.raises(ValueError, match="Did you mean 'binomial'"):
        jaxmle.glm("y ~ x", table("gpd", [0.2]), "logistic")
