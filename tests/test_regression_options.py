"""`penalty=`, `starts=` and `optimizer=` on formulas and predictors."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from fit_kinds import batches, table
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize
from test_held_parameters import FRAME, dense_reml

import jaxmle
from jaxmle import glm, glmm, lmm, positive, predictor

X, Y = np.column_stack([np.ones(len(FRAME)), FRAME["x"], FRAME["t"]]), FRAME["y"].to_numpy()


@pytest.mark.parametrize(
    "model",
    [lambda: lmm("y ~ x + t", FRAME), lambda: glm("y ~ x + t", FRAME), lambda: glm("y ~ x + t", batches(FRAME))],
)
def test_ridge_has_its_closed_form(model):
    fit = model().fit(reml=False, fix={"sigma": 2.0}, penalty=lambda p: 15 * (p["mean"][1:] ** 2).sum())
    cov = np.linalg.inv(X.T @ X / 4 + np.diag([0, 30, 30]))
    assert_allclose(fit.coef, coef := cov @ X.T @ Y / 4, 1e-7)
    assert_allclose(fit.cov.iloc[:3, :3], cov, 1e-6)
    assert_allclose(fit.loglik, -((Y - X @ coef) ** 2).sum() / 8 - len(Y) * np.log(8 * np.pi) / 2, 1e-9)
    assert np.isnan(fit.aic)


@pytest.mark.parametrize("builder", [glm, lmm])
def test_the_lasso_reaches_zero(builder):
    fit = builder("y ~ x + t", FRAME).fit(
        reml=False, fix={"sigma": 1.0}, penalty=lambda p: 10 * abs(p["x"]) + 90 * abs(p["t"])
    )
    x = X[:, 1] - X[:, 1].mean()
    assert_allclose(fit.coef[["x", "t"]], [(x @ Y - 10) / (x @ x), 0], atol=1e-4)
    assert fit.status == "kink"


def test_a_lasso_predicts_without_intervals():
    fit = lmm("y ~ x + t + (1 | g)", FRAME).fit(reml=False, penalty=lambda p: 200 * abs(p["t"]))
    predicted = fit.predict(FRAME[:3], interval="confidence")
    assert_allclose(predicted["estimate"], fit.fitted[:3])
    assert predicted[["lower", "upper"]].isna().all(axis=None)


def test_a_penalty_of_nothing_changes_nothing():
    model = lmm("y ~ x + arm + (x | g)", FRAME)
    for reml, penalty in ((False, lambda p: 0 * p["x"]), (True, lambda p: 0 * p["sigma"])):
        assert_allclose(model.fit(reml=reml, penalty=penalty).table(), model.fit(reml=reml).table(), 1e-5)


def test_a_penalty_keeps_a_variance_from_zero():
    frame, prior = FRAME.assign(y=Y - FRAME.groupby("g")["y"].transform("mean")), lambda sd: -1.5 * jnp.log(sd)
    assert lmm("y ~ 1 + (1 | g)", frame).fit().params["sd"]["g"] == 0
    assert lmm("y ~ 1 + (1 | g)", frame).fit(penalty=lambda p: prior(p["sd"]["g"]).sum()).params["sd"]["g"] > 0.05
    fit = lmm("y ~ x + (1 | g)", FRAME).fit(penalty=lambda p: prior(p["sd(Intercept|g)"]))
    loss = lambda v: -1.5 * np.log(v[0]) - dense_reml({"sd(Intercept|g)": v[0], "sigma": v[1]}, ["Intercept"])
    best = optimize.minimize(loss, [1.0, 1.0], bounds=[(0.1, 5)] * 2).x
    assert_allclose([fit.params["sd"]["g"][0], fit.sigma], best, 1e-4)


def test_many_penalized_responses_equal_each_alone():
    model, penalty = (
        glmm("count ~ x + (1 | g)", FRAME, "poisson"),
        lambda p: 20 * p["x"] ** 2 + p["sd(Intercept|g)"] ** 2,
    )
    responses = np.array([table(seed)["count"] for seed in range(3)])
    alone = glmm("count ~ x + (1 | g)", FRAME.assign(count=responses[2]), "poisson").fit(penalty=penalty)
    assert_allclose(model.fit_many(responses, penalty=penalty)[2].table(), alone.table(), 1e-6)


@pytest.mark.parametrize("fix", [None, {"t": 0.1}])
def test_a_pickle_predicts_without_its_penalty(fix):
    fit = lmm("y ~ x + t + (1 | g)", FRAME).fit(reml=False, fix=fix, penalty=lambda p: 20 * p["x"] ** 2)
    assert_allclose(*(each.predict(interval="confidence") for each in (fit, pickle.loads(pickle.dumps(fit)))), 1e-9)


def test_reml_leaves_no_coefficient_to_penalize():
    with pytest.raises(ValueError, match="reml=False"):
        lmm("y ~ x + (1 | g)", FRAME).fit(penalty=lambda p: p["x"] ** 2)


def test_reml_beside_a_predictor_says_how_to_name_a_number():
    loglik = lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"] * d["x"], p["sigma"])
    with pytest.raises(ValueError, match="Write 'b' as predictor"):
        jaxmle.fit(loglik, {"a": predictor("~ 1"), "b": 0.0, "sigma": positive(1.0)}, FRAME, reml="b")


def test_a_start_by_name_finds_the_higher_maximum():
    two_wells = lambda p: 500 * ((p["x"] - 0.5) * (p["x"] - 2)) ** 2 - 150 * p["x"]
    for model in (lmm("y ~ x + (1 | g)", FRAME), glm("y ~ x", FRAME)):
        assert model.fit(reml=False, penalty=two_wells).coef["x"] < 1
        assert model.fit(reml=False, penalty=two_wells, starts=[{"x": -1}, {"x": 3.0}]).coef["x"] > 1.9
    wells = lambda p: 500 * ((p["sd(x|g)"] - 0.5) * (p["sd(x|g)"] - 5)) ** 2 - 30 * p["sd(x|g)"]
    fit = lmm("y ~ x + (x | g)", FRAME).fit(penalty=wells, starts=[{"sd(x|g)": 6, "cor(Intercept,x|g)": 0.2}])
    assert fit.params["sd"]["g"][1] > 4.9


def test_estimates_are_a_start():
    model = lmm("y ~ x + (x | g)", FRAME, residual="ar1(t | g)")
    fit = model.fit()
    assert_allclose(model.fit(starts=[fit.params, fit.coef]).loglik, fit.loglik, 1e-9)
    with pytest.raises(ValueError, match="sigma must lie between"):
        model.fit(starts=[{"sigma": -1}])


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs(), optax.sgd(1e6)], ids=["adam", "lbfgs", "wild"])
def test_newton_finishes_after_optax(optimizer):
    model = glm("count ~ x + arm", FRAME, "negative_binomial")
    assert_allclose(model.fit(optimizer=optimizer).table(), model.fit().table(), 1e-6)
    mixed, responses = lmm("y ~ x + (x | g)", FRAME), np.array([Y, Y[::-1]])
    assert_allclose(mixed.fit_many(responses, optimizer=optimizer).loglik, mixed.fit_many(responses).loglik, 1e-9)


def test_optax_can_leave_the_nearest_maximum():
    rows = pd.DataFrame({"t": np.linspace(0, 6, 60)}).assign(y=lambda d: np.sin(3 * d["t"]) + np.cos(50 * d["t"]) / 10)
    loglik = lambda p, d: norm.logpdf(d["y"], jnp.sin(p["rate"] * d["t"]), p["sigma"])
    init = {"rate": predictor("~ 1", 1.0), "sigma": positive(1.0)}
    stride = optax.stateless(lambda gradient, params: jnp.array([0.25, 0.0]))
    assert jaxmle.fit(loglik, init, rows).coef.item() < 2
    assert_allclose(jaxmle.fit(loglik, init, rows, optimizer=stride, max_steps=20).coef, 3, 1e-2)
