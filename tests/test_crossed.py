"""Crossed factors, reduced to a dense matrix or solved sparsely, against n x n matrices and closed forms."""

import lmm_oracle as oracle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle

MESSY = oracle.messy_data()


@pytest.fixture(params=["dense", "sparse"])
def route(request, set_policy):
    set_policy(crossed_effects=(1, 6000 if request.param == "dense" else 0))


@pytest.mark.parametrize("reml", [True, False])
def test_weighted_terms_against_dense_matrices(route, reml):
    fit = jaxmle.lmm("y ~ x + (1 | rater) + (0 + z | cls) + (1 | item)", MESSY, var_weights="w").fit(reml=reml)
    one, y, w = np.ones((len(MESSY), 1)), MESSY["y"].to_numpy(), MESSY["w"].to_numpy()
    designs = {"rater": one, "cls": MESSY[["z"]].to_numpy(), "item": one}
    terms, X = [(MESSY[name].to_numpy(), designs[name]) for name in fit.random_cov], np.c_[one, MESSY["x"]]
    variances, parts = (
        [fit.sigma**2, *(cov.iloc[0, 0] / 2 for cov in fit.random_cov.values())],
        oracle.components(terms, w),
    )
    V = np.tensordot(variances, parts, 1)
    assert_allclose(fit.loglik, oracle.loglik(X, y, V, reml), rtol=1e-10)
    assert all(oracle.loglik(X, y, V + step * part, reml) < fit.loglik for part in parts for step in (-1e-3, 1e-3))
    if reml:
        assert_allclose(fit.table()["df"], oracle.small_sample(X, y, V, parts)[2], rtol=1e-6)


@pytest.mark.parametrize("spreads", [(1, 0.5, 0.3), (1e4, 1e4, 0.5), (1e4, 1, 1e3), (0, 1e4, 1e4), (3, 0, 0)])
def test_a_balanced_layout_has_the_estimates_of_anova(route, spreads):
    """However far the factors' variances lie from the residuals'. One with no spread at all is left out."""
    rng, shape = np.random.default_rng(0), (12, 9, 5)
    y = rng.normal(size=shape)
    for axis, (size, spread) in enumerate(zip(shape, spreads, strict=True)):
        others = tuple({0, 1, 2} - {axis})
        y = y - y.mean(others, keepdims=True) + np.expand_dims(spread * rng.normal(size=size), others)
    means = [y.mean(tuple({0, 1, 2} - {axis})) for axis in range(3)]
    squares = np.array([y.size / len(own) * np.square(own - y.mean()).sum() for own in means])
    free = (np.array(shape) - 1) * (np.array(spreads) > 0)
    left = y - means[0][:, None, None] - means[1][:, None] - means[2] + 2 * y.mean()
    noise = np.square(left).sum() / (y.size - 1 - free.sum())
    expected = np.where(free, (squares / (np.array(shape) - 1) - noise) * shape / y.size, 0)

    frame = pd.DataFrame(np.indices(shape).reshape(3, -1).T, columns=list("abc")).assign(y=y.ravel())
    fit = jaxmle.lmm("y ~ 1 + (1 | a) + (1 | b) + (1 | c)", frame).fit()
    assert fit.status == ("interior" if all(spreads) else "boundary")
    assert_allclose([fit.sigma**2, *(fit.random_cov[name].iloc[0, 0] for name in "abc")], [noise, *expected], rtol=1e-5)


def test_only_a_well_filled_crossing_is_dense():
    rng, rows = np.random.default_rng(0), 8000
    frame = pd.DataFrame({"a": rng.integers(900, size=rows), "b": rng.integers(300, size=rows)})
    frame = frame.assign(parent=frame["a"] // 3, y=rng.normal(size=rows) + np.sin(frame["a"]) + np.cos(frame["b"]))
    is_dense = lambda terms: jaxmle.lmm(f"y ~ {terms}", frame).fit()._estimator.solver.design.crossing is not None
    assert is_dense("(1 | a) + (1 | b)") and not is_dense("(1 | a) + (1 | parent)")


def test_many_responses_and_profiles_agree_between_the_routes(set_policy):
    model, found = jaxmle.lmm("y ~ x + (1 | cls) + (1 | rater)", MESSY), []
    for fewest in (1, 10**9):
        set_policy(crossed_effects=(fewest, 6000))
        fit = jaxmle.lmm("y ~ x + (1 | cls) + (1 | rater)", MESSY).fit()
        fits = model.fit_many(MESSY["y"].to_numpy() + np.random.default_rng(0).normal(size=(14, len(MESSY))))
        found.append(np.r_[fits.loglik, fits.table().to_numpy().ravel(), np.ravel(fit.confint(method="profile"))])
    assert_allclose(*found, rtol=1e-5, atol=1e-8)
