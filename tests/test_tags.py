"""Effects that a tag correlates across predictors, as in (1 | a | g), and what a fit says of each group."""

import pickle
from functools import cache

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm

import jaxmle
from jaxmle import glmm, lmm, positive, predictor

GROUPS, SIZE = 30, 8


def close(actual, expected, rtol=1e-6, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol, atol)


@cache
def table():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(GROUPS), SIZE)
    u, x = rng.multivariate_normal([1, -0.5], [[0.5, 0.25], [0.25, 0.3]], GROUPS)[g], rng.normal(size=len(g))
    frame = pd.DataFrame({"g": g, "x": x, "y": u[:, 0] + u[:, 1] * x + rng.normal(0, 0.4, len(g))})
    return frame.assign(spread=u[:, 0] + np.exp(u[:, 1]) * rng.normal(size=len(g)))


def line(p, d):
    return p["a"] + p["b"] * d["x"]


@cache
def split_line(unit=1.0, **options):
    """The model y ~ x + (1 + x | g), with its intercept and its slope as two predictors."""
    init = {"a": predictor("~ (1 | p | g)"), "b": predictor("~ (1 | p | g)"), "sigma": positive(1.0)}
    data = table().assign(x=table()["x"] * unit)
    return jaxmle.fit(lambda p, d: norm.logpdf(d["y"], line(p, d), p["sigma"]), init, data, **options)


@cache
def whole_line():
    return lmm("y ~ x + (1 + x | g)", table()).fit(reml=False)


@pytest.mark.parametrize("unit", [1.0, 1e5])
def test_two_predictors_are_a_random_slope_in_any_units(unit):
    fit, whole, scale = split_line(unit), whole_line(), np.array([1, unit])
    close(fit.loglik, whole.loglik, 1e-9)
    assert list(fit.random_cov["g"]) == ["a:Intercept", "b:Intercept"]
    close(fit.random_cov["g"] * scale * scale[:, None], whole.random_cov["g"], 1e-4)
    close(fit.random_effects["g"] * scale, whole.random_effects["g"], atol=1e-5)
    close(fit.random_stderr["g"] * scale, whole.random_stderr["g"], 1e-4)


def test_reml_and_held_values():
    close(split_line(reml=("a", "b")).loglik, lmm("y ~ x + (1 + x | g)", table()).fit().loglik, 1e-9)
    apart = split_line().refit(fix={"cor(a:Intercept,b:Intercept|g)": 0})
    close(apart.loglik, lmm("y ~ x + (1 + x || g)", table()).fit(reml=False).loglik, 1e-9)


def test_a_tag_joins_brackets_of_one_formula():
    fit = lmm("y ~ x + (1 | p | g) + (0 + x | p | g)", table()).fit(reml=False)
    close(fit.random_cov["g"], whole_line().random_cov["g"], 1e-4)


def test_each_groups_coefficients():
    ours, whole = split_line().group_coefficients()["g"], whole_line()
    close(ours["estimate"].unstack(), whole.random_effects["g"] + whole.coef, atol=1e-5)
    one_each = table().drop_duplicates("g")
    slopes = split_line().predict_function(lambda p, d: p["b"], one_each)
    close(slopes, ours.xs("b:Intercept", level="name"), 1e-5)
    # A linear model's errors take the variances as known, and those of predictors do not.
    close(ours["stderr"] / whole.group_coefficients()["g"]["stderr"].to_numpy(), 1.1, 0.091)


def test_a_function_of_a_new_group_has_the_covariance_of_its_effects():
    fit, new = split_line(), pd.DataFrame({"g": [-1, -1], "x": [-1.0, 2.0]})
    Z = np.column_stack([np.ones(2), new["x"]])
    between = np.diag(Z @ fit.random_cov["g"].to_numpy() @ Z.T)
    of_mean = np.diag(Z @ fit.cov.loc[fit.coef.index, fit.coef.index].to_numpy() @ Z.T)
    close(fit.predict_function(line, new)["stderr"] ** 2, between + of_mean)
    close(fit.predict_function(line, new, False)["stderr"] ** 2, of_mean)
    lognormal = fit.predict_function(lambda p, d: jnp.exp(line(p, d)), new, "average")
    close(lognormal["estimate"], np.exp(Z @ fit.coef + between / 2))
    close(fit.predict_function(lambda p, d: p["sigma"], new)["stderr"], [fit.stderr["sigma"]] * 2)


def test_a_mean_and_its_dispersion():
    model = glmm("spread ~ (1 | p | g)", table(), dispersion="~ (1 | p | g)")
    fit = model.fit(quadrature=9)
    nodes = np.linspace(-5, 5, 201)
    weights = 0.05 * np.exp(-(nodes**2) / 2)
    grid = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2) @ np.linalg.cholesky(fit.random_cov["g"]).T
    mean, log_sd = (grid + fit.coef.to_numpy()).T
    y = table()["spread"].to_numpy().reshape(GROUPS, SIZE, 1)
    densities = np.exp((-(((y - mean) / np.exp(log_sd)) ** 2) / 2 - log_sd - np.log(2 * np.pi) / 2).sum(1))
    close(fit.loglik, np.log(densities @ np.outer(weights, weights).ravel() / (2 * np.pi)).sum(), 1e-4)

    draws = fit.simulate(400, seed=0).reshape(-1, SIZE)
    covariance = np.cov(draws.mean(1), np.log(draws.std(1)))[0, 1]
    close(covariance, fit.random_cov["g"].iloc[0, 1], atol=0.03)
    close(pickle.loads(pickle.dumps(fit)).random_cov["g"], fit.random_cov["g"])


def test_a_tag_is_tested_against_its_absence_and_not_the_reverse():
    fits = [
        glmm(f"spread ~ {fixed} + (1 {tag} g)", table(), dispersion=f"~ (1 {tag} g)").fit(quadrature=1)
        for fixed, tag in (("1", "|"), ("1", "| p |"), ("x + I(x**2)", "|"))
    ]
    assert jaxmle.compare(*fits[:2])["pvalue"].iloc[1] < 0.05
    assert np.isnan(jaxmle.compare(*fits[1:])["pvalue"].iloc[1])


@pytest.mark.parametrize("term", ["(1 | p || g)", "(1 || p | g)", "(1 | p + q | g)", "(1 | p | q | g)"])
def test_a_malformed_tag_is_refused(term):
    with pytest.raises(ValueError, match=r"tag is one name|Misplaced"):
        lmm(f"y ~ {term}", table())
