"""Checks and residuals of a mixed model allow for its effects' uncertainty."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxmle import glm, glmm, lmm
from jaxmle.models.checks.draws import _Chain
from jaxmle.tracing.settings import double_precision


def counts(seed, groups, size=3, spread=1.0):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    x = rng.normal(size=len(g))
    return {"y": rng.poisson(spread * np.exp(0.3 * x + rng.normal(size=groups)[g])), "x": x, "g": g}


def test_the_draws_have_the_exact_conditional_distribution():
    """Groups with no counts have a skewed one, whose mean lies well below its mode."""
    data = counts(0, 1500, 2)
    fit = glmm("y ~ 1 + (1 | g)", data, "poisson").fit()
    with double_precision():
        chain, posterior = _Chain(fit._estimator.solver, fit._errors.fitted()), fit._errors.fitted().posterior
        departures = np.array(list(islice(chain.departures(np.random.default_rng(0)), 30)))
    is_empty, sd = np.bincount(data["g"], data["y"]) == 0, fit.params["sd"]["g"][0]
    draws = (posterior.modes + posterior.roots[0].value.item() * departures)[:, is_empty]
    grid = np.linspace(-8, 4, 2001)
    weights = stats.norm.pdf(grid, 0, sd) * np.exp(-2 * np.exp(fit.coef.iloc[0] + grid))
    mean, variance = np.average(grid, weights=weights), np.cov(grid, aweights=weights, ddof=0)
    assert abs(posterior.modes[is_empty] - mean).min() > 0.1
    assert_allclose([draws.mean(), draws.var()], [mean, variance], atol=0.035)


def test_check_is_calibrated_and_has_power():
    fits = (glmm("y ~ x + (1 | g)", counts(seed, 60), "poisson").fit(quadrature=1) for seed in range(30))
    for pvalues in np.transpose([fit.check(200)["pvalue"] for fit in fits]):
        assert (pvalues < 0.05).sum() <= 4 and stats.kstest(pvalues, "uniform").pvalue > 0.01
    rng = np.random.default_rng(0)
    for row, spread in [("dispersion", rng.gamma(2, 0.5, 450)), ("zeros", 3 * (rng.random(450) > 0.15))]:
        found = glmm("y ~ x + (1 | g)", counts(1, 150, spread=spread), "poisson").fit().check(200).loc[row]
        assert found["pvalue"] < 0.02 and found["ratio"] > 1


@pytest.mark.parametrize("family", ["poisson", "ordinal", "lmm"])
def test_quantile_residuals_are_standard(family):
    data, rng = counts(2, 700, 2), np.random.default_rng(3)
    if family != "poisson":
        y = data["x"] + 2 * rng.normal(size=700)[data["g"]] + rng.logistic(size=1400)
        data["y"] = y if family == "lmm" else np.digitize(y, [-3, -1, 1, 3])
    model = lmm("y ~ x + (1 | g)", data) if family == "lmm" else glmm("y ~ x + (1 | g)", data, family)
    residuals = model.fit().residual_table()["quantile"]
    assert_allclose([residuals.mean(), residuals.std()], [0, 1], atol=0.06)


@pytest.mark.parametrize(("family", "variance"), [("weibull", np.pi**2 / 6), ("loglogistic", np.pi**2 / 3)])
def test_r2_of_lifetimes_is_on_the_log_scale(family, variance):
    x, noise = np.random.default_rng(4).logistic(size=(2, 200))
    fit = glm("time ~ x", {"time": np.exp(x + noise), "x": x}, family).fit()
    explained = np.var(fit.coef["x"] * x, ddof=1)
    assert_allclose(fit.r2()["marginal"], explained / (explained + variance / fit.params["shape"] ** 2))


def test_measures_that_need_a_variance_say_so():
    fit = glm("y ~ 1", {"y": np.random.default_rng(5).standard_cauchy(200)}, "student_t").fit()
    for measure, reason in [(fit.r2, "heavy a tail"), (fit.check, "infinite")]:
        with pytest.raises(ValueError, match=reason):
            measure()


def test_r2_of_a_response_censored_on_the_left():
    x, noise = np.random.default_rng(6).normal(size=(2, 200))
    data = {"x": x, "low": np.where(x + noise > 0, x + noise, -np.inf), "high": np.maximum(x + noise, 0)}
    fit = glm("censored(low, high) ~ x", data).fit()
    explained = np.var(fit.coef["x"] * x, ddof=1)
    assert_allclose(fit.r2()["marginal"], explained / (explained + fit.sigma**2))


def test_diagnostics_of_truncated_multinomial_and_bounded_predictors():
    data, rng = pd.DataFrame(counts(7, 60, 5)), np.random.default_rng(7)
    data["level"], data["size"] = data["y"].clip(0, 2), rng.gamma(3, (3 + rng.normal(size=60)[data["g"]]) / 3)
    truncated = glmm("y ~ x + (1 | g)", data[data["y"] > 0], "poisson", hurdle="~ 0").fit()
    assert truncated.check(100).loc["zeros"].tolist() == [0, 0, 1, 1]
    bounded = glmm("size ~ 1 + (1 | g)", data, "gamma", link="identity").fit()
    for fit in (truncated, bounded, glmm("level ~ x + (1 | g)", data, "multinomial").fit()):
        assert stats.kstest(fit.residual_table()["quantile"], "norm").pvalue > 0.01
    wide = glmm("size ~ 1 + (1 | g)", data.eval("size = size * (1 + g % 7) ** 2"), "gamma", link="identity").fit()
    with pytest.raises(ValueError, match="range of the identity link"):
        wide.survival(1.0, data[:1], "average")


def test_r2_of_a_gaussian_glm_is_the_squared_correlation():
    x, noise = np.random.default_rng(7).normal(size=(2, 30))
    data, counts = {"x": x, "y": x + noise}, 1 + np.arange(30) % 3
    assert_allclose(glm("y ~ x", data).fit().r2()["marginal"], np.corrcoef(x, x + noise)[0, 1] ** 2)
    repeated = np.corrcoef(np.repeat([x, x + noise], counts, 1))[0, 1] ** 2
    for option in ("freq_weights", "var_weights"):
        assert_allclose(glm("y ~ x", data, **{option: counts}).fit().r2()["marginal"], repeated)
