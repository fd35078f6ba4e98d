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
