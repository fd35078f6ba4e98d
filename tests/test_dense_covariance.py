"""Fields and kinships by their dense covariance, beside the sparse equations, which share none of that algebra."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxmle
from jaxmle.policy import using_policy
from jaxmle.regression.effects import dense_covariance
from jaxmle.regression.linear.dense import DenseEquations

RNG = np.random.default_rng(5)
PLACES = RNG.uniform(0, 1, (24, 2))
DISTANCES = np.linalg.norm(PLACES[:, None] - PLACES, axis=2)
MARKERS = RNG.normal(size=(2, 24, 30))
KINSHIPS = {name: pd.DataFrame(m @ m.T / 30) for name, m in zip(("site", "twin"), MARKERS, strict=True)}


def table():
    site, g = RNG.integers(24, size=90), RNG.integers(3, size=90)
    field = 1.3 * np.linalg.cholesky(np.exp(-DISTANCES / 0.3)) @ RNG.normal(size=24)
    frame = pd.DataFrame({"a": PLACES[site, 0], "b": PLACES[site, 1], "site": site, "twin": site, "g": g})
    frame["x"], frame["w"], frame["h"] = RNG.normal(size=90), RNG.uniform(0.5, 2, 90), np.arange(90) % 6
    eta = field[site] + frame["x"] / 2 + (frame["h"] - 2.5) / 3
    frame["y"], frame["count"] = RNG.normal(eta, 0.6), RNG.poisson(np.exp(1 + eta) * RNG.gamma(5, 0.2, 90))
    frame["zeros"], frame["u"] = frame["count"] * (RNG.random(90) > 0.25), frame["a"] + RNG.normal(size=90) / 20
    return frame


FRAME = table()
SPARSE = {"fewest_dense_cells": 10**4}
DENSE = {"fewest_dense_cells": 0, "dense_products": 1e9, "fewest_for_average_information": 0, "laplace_head_start": 0}
MODELS = {
    "replicates": lambda: jaxmle.lmm("y ~ x + exp(a + b | 1)", FRAME, var_weights="w"),
    "groups": lambda: jaxmle.lmm("y ~ x + matern32(a + b | g) + (1 | g)", FRAME),
    "slopes": lambda: jaxmle.lmm("y ~ x + exp(a + b | g) + (1 + x | h)", FRAME),
    "known variances": lambda: jaxmle.lmm("y ~ x + exp(a + b | 1)", FRAME, known_variance="w"),
    "dispersion": lambda: jaxmle.lmm("y ~ x + exp(a + b | 1)", FRAME, dispersion="~ x"),
    "residual": lambda: jaxmle.lmm("y ~ x + (1 | h)", FRAME, residual="exp(u + b | 1)"),
    "kinships": lambda: jaxmle.lmm("y ~ x + (1 | site) + (1 | twin)", FRAME, known_cov=KINSHIPS, var_weights="w"),
    "counts": lambda: jaxmle.glmm("count ~ x + exp(a + b | g)", FRAME, "negative_binomial"),
    "kinship of counts": lambda: jaxmle.glmm(
        "count ~ x + (1 | site)", FRAME, "poisson", known_cov={"site": KINSHIPS["site"]}
    ),
    "extra zeros": lambda: jaxmle.glmm("zeros ~ x + exp(a + b | 1) + (1 | h)", FRAME, "poisson", zero_inflation="~ 1"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_dense_covariance_gives_the_fit_of_the_sparse_equations(name, monkeypatch):
    with using_policy(**SPARSE):
        expected = MODELS[name]().fit()
    built, block = [], dense_covariance._block
    monkeypatch.setattr(dense_covariance, "_block", lambda *arguments: built.append(name) or block(*arguments))
    with using_policy(**DENSE):
        fit = MODELS[name]().fit()
    assert built and fit.status == expected.status
    np.testing.assert_allclose(fit.loglik, expected.loglik, rtol=0, atol=1e-6)
    np.testing.assert_allclose(fit.cov, expected.cov, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("name", ["replicates", "kinships", "counts"])
def test_held_values_profiles_and_pickles_agree_with_the_sparse_equations(name):
    reports = []
    for changes in (SPARSE, DENSE):
        with using_policy(**changes):
            fit = pickle.loads(pickle.dumps(MODELS[name]().fit(fix={"x": 0.4})))
            interval = fit.confint(method="profile", names=[fit.cov.index[-1]])
            reports.append(np.r_[fit.loglik, interval.to_numpy().ravel(), fit.predict(FRAME[:3])])
    np.testing.assert_allclose(*reports, rtol=1e-3)


def test_a_field_with_a_trend_is_a_random_walk_within_few_evaluations(monkeypatch):
    rng, calls, expand = np.random.default_rng(0), [], DenseEquations.expand
    a, b = rng.random((2, 60))
    monkeypatch.setattr(DenseEquations, "expand", lambda *arguments: calls.append(1) or expand(*arguments))
    fit = jaxmle.lmm("y ~ exp(a + b | 1)", {"y": 3 * a + rng.normal(size=60) / 3, "a": a, "b": b}).fit()
    assert fit.status == "boundary" and 0 < len(calls) < 800  # The count moves by a third with rounding.
