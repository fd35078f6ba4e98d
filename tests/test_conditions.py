"""Equalities and inequalities among the parameters. The oracles are closed forms, reparametrized fits and SciPy."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from likelihoods import close
from scipy import optimize, stats

import jaxmle
from jaxmle import glm, glmm, latent, lmm, positive

RNG = np.random.default_rng(0)
X = RNG.normal([2, 1, 4], size=(50, 3))
DATA = pd.DataFrame({"a": RNG.normal(size=120), "b": RNG.normal(size=120), "g": np.arange(120) // 8})
DATA = DATA.assign(h=np.arange(120) % 8, total=DATA.a + DATA.b)
MEAN = 0.5 + 0.4 * DATA.a - 0.3 * DATA.b + 0.7 * RNG.normal(size=15)[DATA.g] + 0.5 * RNG.normal(size=8)[DATA.h]
DATA = DATA.assign(y=MEAN + RNG.normal(size=120), count=RNG.poisson(np.exp(MEAN)))


def means(mu, x):
    return norm.logpdf(x, mu, 1.0).sum(1)


def same_slopes(p):
    return p["a"] - p["b"]


@pytest.mark.parametrize(("unit", "weight"), [(1.0, 1.0), (1e-6, 1e9), (1e6, 1e-9)])
def test_a_sphere_in_any_units_from_a_start_with_no_slope(unit, weight):
    fit = jaxmle.fit(lambda mu, x: means(mu / unit, x), np.zeros(3), X, equal=lambda mu: weight * (mu @ mu - unit**2))
    length = np.linalg.norm(X.mean(0))
    direction = X.mean(0) / length
    close(fit.params / unit, direction, 1e-8)
    close(fit.cov / unit**2, (np.eye(3) - np.outer(direction, direction)) / 50 / length, atol=1e-10)
    assert fit.status == "interior"
    close(fit.aic, 4 - 2 * fit.loglik)


def test_an_equality_identifies_a_model():
    loglik = lambda p, x: means(p["level"] + p["effect"], x)
    fit = jaxmle.fit(loglik, {"level": 0.0, "effect": np.ones(3)}, X, equal=lambda p: p["effect"].sum())
    close([fit.params["level"], fit.stderr["level"]], [X.mean(), 150**-0.5])
    close(fit.stderr["effect"], np.full(3, np.sqrt(2 / 150)))
    close(fit.robust().stderr["level"], X.mean(1).std() / np.sqrt(50))
    reach = stats.norm.ppf(0.975) * np.sqrt(2 / 150)
    close(fit.confint(method="profile").loc["effect[0]"], fit.params["effect"][0] + np.array([-reach, reach]))
    replicates = fit.bootstrap(20, seed=0)
    close(replicates.params["effect"].sum(1), 0, atol=1e-9)
    close(pickle.loads(pickle.dumps(fit)).aic, fit.aic)


def test_many_isotonic_fits_pool_adjacent_violators():
    x = np.random.default_rng(1).normal(np.linspace(0, 1, 6), size=(40, 4, 6))
    fits = jaxmle.fit_many(means, np.zeros(6), x, nonnegative=jnp.diff)
    pooled = np.array([optimize.isotonic_regression(row).x for row in x.mean(1)])
    close(fits.params, pooled, atol=1e-8)
    sizes = (abs(pooled[:, None] - pooled[..., None]) < 1e-12).sum(2)
    close(fits.stderr, (4 * sizes) ** -0.5)
    assert list(fits.status) == ["boundary" if row.max() > 1 else "interior" for row in sizes]


def test_an_inequality_that_settles_a_parameter_is_an_edge():
    fit = jaxmle.fit(means, np.full(3, 5.0), X, nonnegative=lambda mu: mu[1] - 1.2, equal=lambda mu: mu[0] - 2)
    assert fit.status == "boundary" and np.isnan(fit.stderr[1]) and "Inequalities that bind: 1" in str(fit.summary())
    mean = X[:, 1].mean()
    upper = mean + np.sqrt((1.2 - mean) ** 2 + stats.chi2.ppf(0.95, 1) / 50)
    close(fit.confint(method="profile", names="params[1]").iloc[0], [1.2, upper], 1e-5)


def test_an_equality_beside_the_edge_of_a_positive_parameter():
    fit = jaxmle.fit(means, positive(np.ones(3)), X, equal=lambda mu: mu.sum() - 3)
    gap = X[:, 2].mean() - X[:, 0].mean()
    assert fit.status == "boundary"
    close(fit.params, [(3 - gap) / 2, 0, (3 + gap) / 2], atol=1e-7)


def test_latents_keep_their_integral():
    def joint(p, d):
        rows = poisson.logpmf(d["count"], jnp.exp(p["c"] + p["a"] * d["a"] + p["b"] * d["b"] + p["u"][d["g"]]))
        return rows.sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()

    init = {"c": 0.0, "a": 0.0, "b": 1.0, "sd": positive(1.0), "u": latent(np.zeros(15))}
    fit, pooled = (
        jaxmle.fit(joint, init, DATA, equal=same_slopes),
        glmm("count ~ total + (1 | g)", DATA, "poisson").fit(),
    )
    close([fit.loglik, fit.aic, fit.stderr["a"]], [pooled.loglik, pooled.aic, pooled.table().stderr["total"]], 1e-5)
    with pytest.raises(ValueError, match="cannot read latent"):
        jaxmle.fit(joint, init, DATA, equal=lambda p: p["u"].sum())


@pytest.mark.parametrize(
    "model",
    [
        lambda terms: glm(f"count ~ {terms}", DATA, "poisson"),
        lambda terms: lmm(f"y ~ {terms} + (1 | g)", DATA),
        lambda terms: glmm(f"count ~ {terms} + (1 | g)", DATA, "poisson"),
    ],
    ids=["glm", "lmm", "glmm"],
)
def test_a_formula_with_equal_slopes_is_that_of_their_sum(model):
    free, tied = (model("a + b").fit(reml=False, equal=equal) for equal in (None, same_slopes))
    pooled = model("total").fit(reml=False)
    close([tied.loglik, tied.aic], [pooled.loglik, pooled.aic], 1e-9)
    close(tied.table().loc["b"], pooled.table().loc["total"], 1e-4)
    close(tied.robust().table().stderr["b"], pooled.robust().table().stderr["total"], 1e-4)
    close(tied.confint(method="profile", names="a"), pooled.confint(method="profile", names="total"), 1e-4)
    close(jaxmle.compare(tied, free).iloc[1][["statistic", "df"]], [2 * (free.loglik - pooled.loglik), 1])
    close(tied.refit().loglik, tied.loglik)
    close(pickle.loads(pickle.dumps(tied)).aic, tied.aic)


def test_a_coefficient_on_its_bound_has_no_test():
    model = glm("count ~ a + b", DATA, "poisson")
    fit, without = model.fit(nonnegative=lambda p: p["b"]), glm("count ~ a", DATA, "poisson").fit()
    assert fit.status == "boundary" and fit.table().loc["b"].drop("estimate").isna().all()
    close(fit.table().loc[["Intercept", "a"]], without.table(), 1e-6, 1e-30)
    assert np.isnan(fit.stderr["mean"][2])
    fits = model.fit_many(np.array([DATA["count"], DATA["count"][::-1]] * 7), nonnegative=lambda p: p["b"])
    close(fits.loglik[0], fit.loglik)
    assert model.fit_many(by=DATA.g < 8, nonnegative=lambda p: p["b"]).status.tolist() == ["boundary"] * 2


def test_equal_variances_under_reml():
    model, names = lmm("y ~ a + (1 | g) + (1 | h)", DATA), ["sd(Intercept|g)", "sd(Intercept|h)"]
    fit = model.fit(equal=lambda p: p[names[0]] - p[names[1]])
    best = optimize.minimize_scalar(lambda sd: -model.fit(fix=dict.fromkeys(names, sd)).loglik, bounds=(0.1, 2))
    close([fit.loglik, fit.params["sd"]["g"][0], fit.params["sd"]["h"][0]], [-best.fun, best.x, best.x], 1e-4)
    with pytest.raises(ValueError, match="reml=False"):
        model.fit(equal=lambda p: p["a"])


def test_a_link_that_bounds_the_mean():
    data = pd.DataFrame({"x": np.repeat(np.arange(5.0), 2), "y": [0, 0, 0, 0, 1, 2, 4, 3, 7, 6]})
    fit, slope = glm("y ~ x", data, "poisson", link="identity").fit(), data.y.sum() / data.x.sum()
    assert fit.status == "boundary" and "at its bound: 2" in str(fit.summary())
    close(fit.params["mean"], [0, slope], atol=1e-9)
    close(fit.stderr["mean"][1], slope / np.sqrt(data.y.sum()))
    data = data.assign(y=[0, 0, 1, 0, 0, 1, 1, 1, 1, 1])
    fit = glm("y ~ x", data, "binomial", link="log").fit()
    best = optimize.minimize_scalar(
        lambda b: -stats.bernoulli.logpmf(data.y, np.exp(b * (data.x - 4))).sum(), bounds=(0.01, 2)
    )
    assert fit.status == "boundary"
    close(fit.loglik, -best.fun)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equal": lambda mu: [mu[0] - 1, mu[1], mu[0] - 2]}, r"contradict each other: equal\[0\] and equal\[2\]\."),
        ({"equal": lambda mu: mu[0], "nonnegative": lambda mu: mu[0] - 1}, "contradict.*equal and nonnegative"),
        ({"equal": lambda mu: {"a": mu[0], "b": mu[1], "c": 2 * mu[0]}}, "equal.a and equal.c repeat each other"),
        ({"equal": lambda mu: mu @ mu + 1}, "cannot be met: equal"),
        ({"nonnegative": lambda mu: mu > 0}, "return a - b"),
    ],
)
def test_faulty_constraints_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmle.fit(means, np.ones(3), X, **options)
