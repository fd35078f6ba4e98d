"""Every report of a fit takes the same covariance and degrees of freedom, on every route and after a pickle."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxmle
from jaxmle import glm, glmm, latent, lmm, positive, predictor

RNG = np.random.default_rng(8)
ROWS = np.arange(240)
DATA = pd.DataFrame({"x": RNG.normal(size=240), "g": ROWS // 20, "f": pd.Categorical(ROWS // 4), "h": ROWS % 7})
EFFECTS = 0.6 * RNG.normal(size=12)[DATA["g"]]
DATA["y"], DATA["v"] = DATA["x"] + EFFECTS + RNG.normal(size=240) * (1 + ROWS % 3), RNG.uniform(0.5, 1, 240)
DATA["count"], DATA["time"] = RNG.poisson(np.exp(1 + EFFECTS)), np.exp(EFFECTS) * RNG.weibull(1.5, 240)
DATA["pair"] = DATA["g"] * 5 + ROWS % 5


def copied(fit):
    return pickle.loads(pickle.dumps(fit))


def rate(p, d):
    return poisson.logpmf(d["count"], jnp.exp(p["Intercept"] + p["x"] * d["x"]))


def test_clustered_tests_are_t_in_every_model():
    by_hand = jaxmle.fit(rate, {"Intercept": 0.0, "x": 0.0}, DATA).robust(DATA["g"])
    formula = glm("count ~ x", DATA, "poisson").fit().robust(DATA["g"])
    estimate, stderr = formula.coef.to_numpy(), formula.stderr["mean"]
    ends = np.transpose(stats.t.interval(0.95, 11, estimate, stderr))
    expected = np.column_stack([[11, 11], 2 * stats.t.sf(abs(estimate / stderr), 11), ends])
    loglik = lambda p, d: poisson.logpmf(d["count"], jnp.exp(p["eta"]))
    mixed = jaxmle.fit(loglik, {"eta": predictor("~ x")}, DATA).robust(DATA["g"])
    many = glm("~ x", DATA, "poisson").fit_many(DATA[["count"]].T).robust(DATA["g"])
    quasi = glm("count ~ x", DATA, "quasi_poisson").fit().robust(DATA["g"])
    for fit in (by_hand, copied(by_hand), formula, mixed, many, many[0], quasi):
        assert_allclose(fit.table()[["df", "pvalue", "lower", "upper"]], expected, rtol=1e-5)
        assert_allclose(fit.confint(method="wald"), ends, rtol=1e-5)
    for fit in (by_hand, formula, many):
        assert_allclose(fit.derive(lambda p: p["x"])[["lower", "upper"]], ends[1:], rtol=1e-5)
    assert_allclose(formula.anova().iloc[0][["den_df", "pvalue"]], expected[1, :2], rtol=1e-6)
    assert_allclose(formula.predict({"x": [0.0]}, interval="confidence").iloc[0, 1:], np.exp(ends[0]), rtol=1e-6)
    assert_allclose(formula.confint(ddf="z"), np.transpose(stats.norm.interval(0.95, estimate, stderr)), rtol=1e-6)
    assert "df" not in by_hand.robust().table() and "df" not in formula.robust().table()


def test_each_dataset_counts_its_own_clusters():
    fits = jaxmle.fit_many(rate, {"Intercept": 0.0, "x": 0.0}, DATA, by=DATA["g"] < 5).robust(DATA["g"])
    assert fits.table()["df"].tolist() == [6, 6, 4, 4] and fits[1].table()["df"].tolist() == [4, 4]


WIDE = {
    "rows": lambda: glm("count ~ x + f", DATA.assign(count=DATA["count"] + 1), "quasi_poisson").fit().robust(),
    "clusters": lambda: lmm("y ~ x + f", DATA).fit().robust(DATA["h"]),
    "random": lambda: (
        lmm("y ~ x + f + (1 | pair)", DATA.assign(y=DATA["y"] + 3 * np.sin(DATA["pair"]))).fit().robust(DATA["g"])
    ),
    "meta": lambda: lmm("y ~ x + f + (1 | h)", DATA, known_variance="v").fit(),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_sparse_factor_has_the_errors_of_a_dense_one(name, set_policy):
    dense = WIDE[name]()
    set_policy(wide_columns=10, dense_design_work=10)
    wide = WIDE[name]()
    assert wide.model.wide_blocks and not dense.model.wide_blocks
    reports = [lambda fit: fit.table(), lambda fit: fit.cov, lambda fit: fit.contrast("f[T.3] - f[T.9] + x")]
    reports += [lambda fit: copied(fit).predict(DATA[::9], name != "meta", interval="confidence")]
    if name == "random":  # Beside a random term the levels of a sparse factor have no leverage, and keep G - 1.
        assert wide.table()["df"].iloc[2:].nunique() == 1
        wide, dense = (fit._tested_by("z") for fit in (wide, dense))
    reports += [lambda fit: fit.heterogeneity()] * (name == "meta")
    for report in reports:
        assert_allclose(report(wide), report(dense), rtol=2e-5, atol=1e-8)


def test_survival_over_new_groups():
    fit, row = glmm("time ~ x + (1 | g)", DATA, "weibull").fit(), {"x": [0.5]}
    names = ["Intercept", "x", "shape", "sd(Intercept|g)"]

    def survival(time, a, b, shape, sd):
        given = lambda u: np.exp(-((time / np.exp(a + b / 2 + sd * u)) ** shape) - u * u / 2) / np.sqrt(2 * np.pi)
        return integrate.quad(given, -9, 9, epsabs=1e-13)[0]

    quantile = lambda *values: optimize.brentq(lambda time: survival(time, *values) - 0.25, 1e-3, 1e3, xtol=1e-13)
    values = np.r_[fit.coef, fit.params["shape"], fit.params["sd"]["g"]]
    for table, function in [
        (fit.survival(1.5, row, "average"), lambda values: survival(1.5, *values)),
        (fit.quantile(0.75, row, "average"), lambda values: quantile(*values)),
    ]:
        slopes = optimize.approx_fprime(values, function, 1e-6)
        expected = function(values), np.sqrt(slopes @ fit.cov.loc[names, names] @ slopes)
        assert_allclose(table.iloc[0, :2], expected, rtol=1e-4)


def test_quantiles_of_counts_have_intervals():
    fit, row = glmm("count ~ 1 + (1 | g)", DATA, "poisson").fit(), DATA[:1]
    rates = np.exp(fit.coef.iloc[0] + fit.params["sd"]["g"] * stats.norm.ppf(np.arange(0.5, 2000) / 2000))
    below = stats.poisson.cdf(np.arange(40)[:, None], rates).mean(1)
    table = fit.quantile([0.01, 0.5, 0.9], row, "average")
    assert table["estimate"].tolist() == np.searchsorted(below, [0.01, 0.5, 0.9]).tolist()
    assert (table["lower"] <= table["estimate"]).all() and table["upper"].iloc[-1] > table["estimate"].iloc[-1]
    ends = fit.predict(row, False, interval="confidence").iloc[0, 1:]
    assert_allclose(fit.quantile(0.5, row, False).iloc[0, 2:], stats.poisson.median(ends), atol=1)


@pytest.mark.parametrize("count", [3, 60])
def test_a_pickle_derives_from_latents(count):
    def loglik(p, d):
        return norm.logpdf(d["y"], p["mu"] + p["u"][d["g"]], p["sigma"]).sum() + norm.logpdf(p["u"], 0, 1.0).sum()

    init = {"mu": 0.0, "sigma": positive(1.0), "u": latent(np.zeros(count))}
    fit = jaxmle.fit(loglik, init, {"y": DATA["y"].to_numpy(), "g": ROWS % count})
    function = lambda p: p["mu"] + p["u"][:3]
    assert_allclose(copied(copied(fit)).derive(function), fit.derive(function), rtol=1e-12)


def test_a_pickle_reports_without_the_functions_that_it_cannot_hold():
    kind = jaxmle.kind(lambda p, s, t: p["rho"] ** abs(s - t), {"rho": jaxmle.bounded(0.5, 0, 1)})
    frame = DATA.assign(t=ROWS % 20)
    structured = lmm("y ~ x + decay(t | g)", frame, kinds={"decay": kind}).fit()
    loglik = lambda p, d: norm.logpdf(d["y"], p["mu"], p["sigma"])
    init = {"mu": predictor("~ x + (1 | g)"), "sigma": positive(1.0)}
    penalized = jaxmle.fit(loglik, init, frame, penalty=lambda p: p["sigma"] / 10)
    for fit in (structured, penalized):
        assert copied(fit).summary() == fit.summary()
        assert_allclose(copied(fit).confint(), fit.confint())
    assert_allclose(copied(structured.random_cov)["g"], structured.random_cov.get("g"))
    for name in ("random_cov", "random_effects"):
        assert_allclose(getattr(copied(copied(structured)), name)["g"], getattr(structured, name)["g"])
    with pytest.raises(ValueError, match="top of a module"):
        copied(structured).predict()
