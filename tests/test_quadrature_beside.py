"""Quadrature under REML, beside a fixed factor of very many levels, and on groups of unequal size."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxmle
from jaxmle.policy import using_policy


def binary(groups: int, size: int, seed: int = 0) -> pd.DataFrame:
    """Binary responses in small groups that differ much, so that Laplace's approximation is poor."""
    rng, g = np.random.default_rng(seed), np.repeat(range(groups), size)
    x, item = rng.normal(size=len(g)), rng.integers(12, size=len(g))
    y = rng.logistic(size=len(g)) < x + 2.5 * rng.normal(size=groups)[g] + np.linspace(-1, 1, 12)[item]
    return pd.DataFrame({"y": 1.0 * y, "x": x, "item": item, "g": g})


def test_reml_is_near_the_maximum_of_the_likelihood_integrated_on_a_grid():
    data = binary(200, 2)
    model = jaxmle.glmm("y ~ 0 + x + (1 | g)", data, "binomial")
    x, sign, slopes = data["x"].to_numpy(), 2 * data["y"].to_numpy() - 1, np.linspace(0, 3, 31)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def restricted(sd):
        rows = special.expit(sign[:, None] * (slopes[:, None, None] * x[:, None] + sd * nodes))
        groups = (rows[:, ::2] * rows[:, 1::2]) @ weights / weights.sum()
        return special.logsumexp(np.log(groups).sum(1)) + np.log(0.1)

    exact = optimize.minimize_scalar(lambda sd: -restricted(sd), bounds=(1, 5))
    fit, laplace = model.fit(reml=True), model.fit(reml=True, quadrature=1)
    sd, stderr = fit.params["sd"]["g"], fit.stderr["sd"]["g"]
    assert abs(laplace.params["sd"]["g"] - exact.x) > stderr
    assert abs(sd - exact.x) < 0.15 * stderr
    assert abs(fit.loglik + exact.fun) < 0.6 < abs(laplace.loglik + exact.fun) / 10
    assert "quadrature" in str(fit.summary())


@pytest.mark.parametrize("fix", [None, {"x": 0.3}])
def test_reml_by_quadrature_is_exact_for_a_normal_response(fix):
    data = binary(30, 4).assign(y=lambda d: d["y"] + d["x"] * np.cos(d["g"]) / 2)
    formula = "y ~ x + (x | g)"
    fit, exact = (
        jaxmle.glmm(formula, data).fit(reml=True, quadrature=3, fix=fix),
        jaxmle.lmm(formula, data).fit(fix=fix),
    )
    assert_allclose(fit.loglik, exact.loglik, atol=1e-7)
    assert_allclose(fit.coef, exact.coef, atol=1e-5)
    for found, expected in (fit.params, exact.params), (fit.stderr, exact.stderr):
        assert_allclose(found["sd"]["g"], expected["sd"]["g"], rtol=1e-4)


def test_the_objective_of_reml_by_quadrature_is_what_was_maximized():
    fit = jaxmle.glmm("y ~ x + (1 | g)", binary(40, 3), "binomial").fit(reml=True, quadrature=5)
    with jax.enable_x64():
        value, slopes = jax.jit(jax.value_and_grad(fit.objective))(fit.params)
    assert_allclose(value, fit.loglik, atol=1e-7)
    assert_allclose(np.hstack(jax.tree.leaves(slopes)), 0, atol=1e-4)


@pytest.mark.parametrize("reml", [False, True])
def test_a_wide_factor_gives_the_fit_of_a_dense_one(reml):
    data, formula = binary(250, 3), "y ~ x + C(item) + (1 | g)"
    dense = jaxmle.glmm(formula, data, "binomial").fit(reml=reml)
    with using_policy(dense_design_work=0, wide_columns=5):
        model = jaxmle.glmm(formula, data, "binomial")
        wide = model.fit(reml=reml)
    assert model.wide_blocks
    assert "quadrature" in str(wide.summary())
    assert_allclose(wide.loglik, dense.loglik, atol=1e-6)
    assert_allclose(wide.coef, dense.coef, atol=1e-5)
    assert_allclose(wide.stderr["sd"]["g"], dense.stderr["sd"]["g"], rtol=1e-3)
    assert_allclose(wide.table()["stderr"], dense.table()["stderr"], rtol=0.04)  # A level has Laplace's variance.
    assert_allclose(wide.random_effects["g"], dense.random_effects["g"], atol=1e-4)


def test_groups_of_unequal_size_are_checked_as_a_single_fit_is():
    def rows(p, d):
        return jax.nn.log_sigmoid((2 * d["y"] - 1) * (p["slope"] * d["x"] + p["sd"] * p["u"][d["g"]]))

    sites = [binary(200, 2, site).iloc[site:].assign(site=site) for site in range(2)]
    init = {"slope": 1.0, "sd": jaxmle.positive(1.0), "u": jaxmle.latent(np.zeros(200))}
    options = {"penalty": lambda p: -norm.logpdf(p["u"]).sum()}
    fits, alone = (
        jaxmle.fit_many(rows, init, pd.concat(sites), by="site", **options),
        jaxmle.fit(rows, init, sites[1], **options),
    )
    assert "quadrature" in str(alone.summary())
    assert_allclose(fits.params["sd"][1], alone.params["sd"], rtol=1e-6)
