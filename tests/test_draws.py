"""`sample`: the draws' moments against `cov`, `derive` and dense algebra, and the constraints that they must meet."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fit_kinds import KINDS, table
from jax.scipy.stats import multivariate_normal, norm

import jaxmle
from jaxmle import latent, positive

DATA, N = table(0), 8000


def close(actual, expected, rtol=0.04, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol, atol)


def means(p, x):
    return norm.logpdf(x, p["mu"], 1.0)


@pytest.mark.parametrize("is_robust", [False, True])
def test_latents_move_with_the_parameters(is_robust):
    fit, total = KINDS["latent"](DATA), lambda p: p["a"] + p["u"][..., 3]
    fit = fit.robust() if is_robust else fit
    draws = fit.sample(N, 0)
    close(np.log(draws["tau"]).std(), fit.stderr["tau"] / fit.params["tau"])
    close([draws["x"].std(), total(draws).std()], [fit.stderr["x"], fit.derive(total)["stderr"].iloc[0]])
    close(fit.derive(lambda p: p["x"] + 0 * p["u"][0])["stderr"], fit.stderr["x"], 1e-8)
    close(pickle.loads(pickle.dumps(fit)).sample(5, 1)["u"], fit.sample(5, 1)["u"], 1e-10)


def test_a_walk_that_is_held_by_its_sum():
    """The sum makes the sparse system indefinite. With no free parameter, the covariance is the inverse Hessian."""
    y = np.random.default_rng(0).normal(size=120)

    def joint(p, y):
        u = p["u"]
        return norm.logpdf(jnp.diff(u), 0, 0.3).sum() - u.sum() ** 2 / 2 + norm.logpdf(y[::9], p["mu"] + u[::9]).sum()

    fit = jaxmle.fit(joint, {"mu": jaxmle.fixed(0.0), "s": 0.0, "u": latent(0 * y)}, y, penalty=lambda p: p["s"] ** 2)
    assert pickle.loads(pickle.dumps(fit))._estimator.latents.covariance.factor.plan.negative == 1
    steps = np.diff(np.eye(120), axis=0)
    information = steps.T @ steps / 0.09 + 1 + np.diag(np.arange(120) % 9 == 0)
    draws = fit.sample(N, 0)["u"] - fit.params["u"]
    close(np.cov(draws @ np.linalg.cholesky(information), rowvar=False), np.eye(120), 0, 0.06)
    close(draws.sum(1).var(), np.linalg.inv(information).sum())


def test_matrices_and_shares_keep_their_form():
    rng = np.random.default_rng(0)
    data = {"x": rng.multivariate_normal([0, 0], [[1e6, 0.5], [0.5, 1e-6]], 900), "k": rng.choice([0, 1, 3], 900)}
    loglik = lambda p, d: multivariate_normal.logpdf(d["x"], np.zeros(2), p["S"]) + jnp.log(p["w"][d["k"]])
    init = {"S": jaxmle.covariance(np.diag([1e6, 1e-6])), "w": jaxmle.simplex(np.full(4, 0.25))}
    draws = (fit := jaxmle.fit(loglik, init, data)).sample(N, 0)
    assert (draws["w"][:, 2] == 0).all() and (np.linalg.det(draws["S"]) > 0).all()
    close(draws["w"].sum(1), 1, 1e-12)
    close(draws["S"].std(0), fit.stderr["S"])
    close(draws["w"].std(0), np.nan_to_num(fit.stderr["w"]))


def test_conditions_hold_in_every_draw():
    x = np.random.default_rng(0).normal([2, 1.5, 1.5], size=(50, 3))
    fit = jaxmle.fit(means, {"mu": np.ones(3)}, x, equal=lambda p: (p["mu"] ** 2).sum() - 9)
    draws = fit.sample(1000, 0)["mu"]
    close((draws**2).sum(1), 9, 1e-9)
    close(draws.std(0), fit.stderr["mu"], 0.08)
    gaps = np.diff(
        jaxmle.fit(means, {"mu": np.arange(3.0)}, x, nonnegative=lambda p: jnp.diff(p["mu"])).sample(500, 0)["mu"]
    )
    assert abs(gaps[:, 0]).max() < 1e-9 and gaps.min() >= 0 and 0.05 < (gaps[:, 1] < 1e-9).mean() < 0.6
    draws = KINDS["glm"](DATA, equal=lambda p: p["x"] * p["size"] - 1).sample(200, 0)
    close(draws["mean"][:, 1] * draws["size"], 1, 1e-8)


def test_a_mean_on_the_bound_of_its_link():
    data = pd.DataFrame({"x": [0, 0, 1, 1, 2, 2, 3, 3], "y": [0, 0, 0, 1, 3, 4, 6, 5]})
    draws = (fit := jaxmle.glm("y ~ x", data, "poisson", link="identity").fit()).sample(1000, 0)["mean"]
    close(draws.std(0), [0, fit.stderr["mean"][1]], 0.08, 1e-9)


def test_a_formula_with_held_aliased_and_zero_estimates():
    data = DATA.assign(twice=2 * DATA["x"], noise=DATA["y"] - DATA.groupby("g")["y"].transform("mean"))
    fit = jaxmle.lmm("noise ~ x + twice + arm + (1 | g)", data).fit(fix={"Intercept": 0.25})
    draws = fit.sample(N, 0)
    assert (draws["mean"][:, 0] == 0.25).all() and np.isnan(draws["mean"][:, 2]).all() and not draws["sd"]["g"].any()
    close(np.cov(draws["mean"][:, [1, 3]].T).diagonal(), np.diag(fit.cov)[[1, 3]], 0.06)


@pytest.mark.parametrize("is_robust", [False, True])
def test_a_factor_of_many_levels(is_robust, set_policy):
    set_policy(dense_design_work=0)
    rng, g = np.random.default_rng(0), np.arange(450) % 150
    data = pd.DataFrame({"g": pd.Categorical(g), "x": rng.normal(size=450) + g % 3, "y": rng.normal(size=450) * 3})
    fit = jaxmle.lmm("y ~ x + g", data).fit()
    fit = fit.robust() if is_robust else fit
    assert fit.model.wide_blocks
    close(fit.sample(2000, 0)["mean"].std(0), fit.stderr["mean"], 0.08)


def test_batches():
    x = np.random.default_rng(0).normal(size=(3, 200)) * [[1], [0], [5]]
    with pytest.warns(UserWarning, match="1 of 3"):
        fits = jaxmle.fit_many(lambda p, x: norm.logpdf(x, **p), {"loc": 1.0, "scale": positive(1.0)}, x)
    close(fits.sample(N, 0)["scale"].std(0), fits.stderr["scale"])
    fits = jaxmle.glm("count ~ x", DATA, "poisson").fit_many([DATA["count"], DATA["hits"]])
    close(fits.sample(N, 0)["mean"].std(0), fits.stderr["mean"])
    fits = jaxmle.lmm("y ~ x + factor(h)", DATA.query("h > 0 or arm == 'new'")).fit_many(by="arm")
    close(fits.sample(N, 0)["mean"].std(0), fits.stderr["mean"])


def test_refusals():
    for n in (0, 2.5, True):
        with pytest.raises(ValueError, match="number of draws"):
            KINDS["likelihood"](DATA).sample(n)
    with pytest.raises(ValueError, match="kink"):
        KINDS["likelihood, kink"](DATA).sample(5)
