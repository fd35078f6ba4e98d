"""Maxima on kinks among more parameters than a dense Hessian takes, against their conditions for optimality."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import laplace, norm
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import positive

Y = np.random.default_rng(5).normal(0, 2, 2400)
NORMAL = lambda means, y: norm.logpdf(y, means)


def test_a_lasso_is_a_soft_threshold():
    fit = jaxmle.fit(NORMAL, np.zeros(len(Y)), Y, penalty=lambda means: abs(means).sum())
    assert fit.status == "kink"
    assert_allclose(fit.params, np.sign(Y) * (abs(Y) - 1).clip(0), atol=1e-5)
    assert np.isnan(fit.stderr[abs(Y) < 1]).all()
    assert_allclose(fit.stderr[abs(Y) > 2], 1, rtol=1e-5)


def test_a_fused_lasso_is_a_taut_string():
    fit = jaxmle.fit(NORMAL, np.zeros(len(Y)), Y, penalty=lambda means: 4 * abs(jnp.diff(means)).sum())
    sums, steps = np.cumsum(fit.params - Y), np.diff(fit.params)
    moves = abs(steps) > 1e-4
    assert abs(sums).max() < 4 + 1e-5 and abs(sums[-1]) < 1e-5 and moves.sum() > 50
    assert_allclose(sums[:-1][moves], 4 * np.sign(steps[moves]), atol=1e-4)


def test_many_medians_and_their_common_scale():
    y = np.random.default_rng(0).laplace(size=(3, 2100))
    init = {"m": np.zeros(2100), "b": positive(1.0)}
    fit = jaxmle.fit(lambda p, y: laplace.logpdf(y, p["m"], p["b"]).sum(), init, y)
    scale = abs(y - np.median(y, 0)).mean()
    assert_allclose(fit.params["m"], np.median(y, 0), atol=1e-7)
    assert_allclose([fit.params["b"], fit.stderr["b"]], [scale, scale / y.size**0.5], rtol=1e-5)


def test_jumps_are_no_kinks():
    with pytest.raises(jaxmle.FitError, match="smooth"):
        jaxmle.fit(NORMAL, np.full(len(Y), -9.0), Y, penalty=lambda means: (50.0 * (means > 0) + abs(means)).sum())


def test_a_lasso_with_more_columns_than_rows():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(80, 2050))
    d = {"X": X, "y": 3 * X[:, :3].sum(1) + rng.normal(size=80)}
    fit = jaxmle.fit(
        lambda b, d: norm.logpdf(d["y"], d["X"] @ b), np.zeros(2050), d, penalty=lambda b: 25 * abs(b).sum()
    )
    scores, is_chosen = X.T @ (d["y"] - X @ fit.params), abs(fit.params) > 1e-5
    assert is_chosen[:3].all() and abs(scores).max() < 25 + 1e-4
    assert_allclose(scores[is_chosen], 25 * np.sign(fit.params[is_chosen]), rtol=1e-5)
