"""Maxima on kinks, against linear programs, soft thresholds and a search over every knot."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import laplace, norm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmle
from jaxmle import positive, predictor

CHECKS = {
    "where": lambda r, tau: jnp.where(r < 0, (tau - 1) * r, tau * r),
    "indicator": lambda r, tau: r * (tau - (r < 0)),
    "maximum": lambda r, tau: jnp.maximum(tau * r, (tau - 1) * r),
    "relu": lambda r, tau: jax.nn.relu(r) - (1 - tau) * r,
    "abs": lambda r, tau: abs(r) / 2 + (tau - 0.5) * r,
}
LAPLACE = lambda p, x: laplace.logpdf(x, p["m"], p["b"])
START = {"m": 0.0, "b": positive(1.0)}


def regression(n=101, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=n), rng.normal(50, 10, n)])
    return {"X": X, "y": X @ [1, 2, -0.1] + rng.standard_t(3, n)}


def by_linear_program(d, tau):
    found = optimize.linprog(-d["y"], A_eq=d["X"].T, b_eq=(1 - tau) * d["X"].sum(0), bounds=(0, 1))
    return -found.eqlin.marginals


@pytest.mark.parametrize("spelling", CHECKS)
def test_quantile_regression(spelling):
    d = regression()
    fit = jaxmle.fit(lambda b, d: -CHECKS[spelling](d["y"] - d["X"] @ b, 0.3), np.zeros(3), d)
    assert fit.status == "kink" and fit.converged and np.isnan(fit.stderr).all()
    assert_allclose(fit.params, by_linear_program(d, 0.3), rtol=1e-7)


def test_quantile_regression_in_passes_and_by_formula():
    d = regression(20_000)
    expected = by_linear_program(d, 0.8)
    fit = jaxmle.fit(lambda b, d: -CHECKS["abs"](d["y"] - d["X"] @ b, 0.8), np.zeros(3), d)
    assert_allclose(fit.params, expected, rtol=1e-5)
    d = regression()
    table = pd.DataFrame({"y": d["y"], "a": d["X"][:, 1], "b": d["X"][:, 2]})
    fit = jaxmle.fit(lambda p, d: laplace.logpdf(d["y"], p["m"], p["b"]), START | {"m": predictor("~ a + b")}, table)
    assert fit.status == "kink"
    assert_allclose(fit.coef, by_linear_program(d, 0.5), rtol=1e-7)
    assert_allclose(fit.stderr["b"], fit.params["b"] / 101**0.5, rtol=1e-4)


@pytest.mark.parametrize("n", [6, 7, 200])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e4, 1e-2), (0, 1e5)])
def test_medians(n, origin, unit):
    x = origin + unit * np.random.default_rng(n).laplace(size=(20, n))
    fits = jaxmle.fit_many(LAPLACE, START, x)
    assert (fits.status == "kink").all() and np.isnan(fits.stderr["m"]).all()
    scale = abs(x - np.median(x, 1, keepdims=True)).mean(1)
    assert_allclose([fits.params["b"], fits.stderr["b"]], [scale, scale / n**0.5], rtol=1e-4)
    assert_allclose(fits.loglik, -n * np.log(2 * np.e * scale), atol=1e-6)


def test_a_lasso_on_an_orthogonal_design_is_a_soft_threshold():
    y = np.array([3.0, -0.4, 0.9, -2.5])
    fit = jaxmle.fit(lambda b, y: norm.logpdf(y, b), np.zeros(4), y, penalty=lambda b: abs(b).sum())
    assert_allclose(fit.params, [2, 0, 0, -1.5], atol=1e-9)
    assert_allclose(fit.stderr, [1, np.nan, np.nan, 1], rtol=1e-6)
    assert fit.derive(lambda b: {"mixed": b[0] + b[1], "free": b[0] + b[3]})["stderr"].isna().tolist().count(True) == 1


def test_a_broken_stick_counts_the_error_of_its_knot():
    x = np.linspace(0, 10, 60)
    Y = 1 + 0.5 * x - np.maximum(x - 6, 0) + np.random.default_rng(0).normal(0, 0.5, (300, 60))
    loglik = lambda p, y: norm.logpdf(y, p["a"] + p["b"] * x + p["d"] * jnp.maximum(x - p["c"], 0), p["s"])
    fits = jaxmle.fit_many(loglik, {"a": 0.0, "b": 0.0, "d": -0.1, "c": 5.0, "s": positive(1.0)}, Y)
    on_kink = fits.status == "kink"
    assert fits.converged.all() and 30 < on_kink.sum() < 150
    assert (abs(fits.params["c"][on_kink, None] - x).min(1) < 1e-8).mean() > 0.9
    assert_allclose(np.nanmedian(fits.stderr["d"][on_kink]), np.median(fits.stderr["d"][~on_kink]), rtol=0.1)
    for k in np.flatnonzero(on_kink)[:5]:
        squares = lambda c, y=Y[k]: np.linalg.lstsq(np.column_stack([x**0, x, np.maximum(x - c, 0)]), y)[1][0]
        knot = fits.params["c"][k]
        assert squares(knot) < min(squares(knot - 1e-3), squares(knot + 1e-3))
        assert_allclose(fits.params["s"][k] ** 2, squares(knot) / 60, rtol=1e-7)


def test_profiles_and_the_bootstrap():
    x = np.random.default_rng(1).laplace(size=41)
    fit, cut = jaxmle.fit(LAPLACE, START, x), stats.chi2.ppf(0.95, 1) / 2
    ends = fit.confint(method="profile")
    drops = 41 * np.log(abs(x - ends.loc["m"].to_numpy()[:, None]).mean(1) / fit.params["b"])
    ratio = ends.loc["b"].to_numpy() / fit.params["b"]
    assert_allclose([drops, 41 * (np.log(ratio) + 1 / ratio - 1)], cut, rtol=1e-3)
    replicates = fit.bootstrap(50, 0)
    assert replicates.converged.all() and abs(replicates.params["m"][:, None] - x).min(1).max() < 1e-7
    assert "kink" in fit.summary()
    with pytest.raises(ValueError, match="bootstrap"):
        fit.robust()


def test_a_jump_is_no_kink():
    x = np.linspace(0, 10, 50)
    y = (x > 6) + np.random.default_rng(0).normal(0, 0.2, 50)
    with pytest.raises(jaxmle.FitError, match="not smooth"):
        jaxmle.fit(lambda p, y: norm.logpdf(y, jnp.where(x > p[0], p[1], 0.0), 0.2), np.array([5.0, 0.5]), y)
