"""Kinks that cannot be rounded: beside latents, inside loops and look-ups. The oracles hold the kink fixed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import laplace, norm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmle
from jaxmle import latent, positive, predictor

START = {"slope": 1.0, "knot": 2.4, "sigma": positive(1.0)}


def visits(spread=1.0):
    """Twelve subjects at eight times. The dip at time 3 puts the best knot exactly there."""
    rng, subject, time = np.random.default_rng(3), np.repeat(np.arange(12), 8), np.tile(np.arange(8.0), 12)
    errors = rng.normal(0, 0.4, (12, 8))
    errors += spread * rng.normal(size=(12, 1)) - errors.mean(1, keepdims=True)
    y = 0.8 * np.maximum(time - 3, 0) - 0.4 * (time == 3) + errors.ravel()
    return pd.DataFrame({"subject": subject, "time": time, "y": y})


def bent(p, d):
    return norm.logpdf(d["y"], p["level"] + p["slope"] * jnp.maximum(d["time"] - p["knot"], 0), p["sigma"])


def by_formula(d, **options):
    return jaxmle.fit(bent, START | {"level": predictor("~ (1 | subject)", 0.0)}, d, **options)


def by_hand(d, **options):
    def joint(p, d):
        return bent(p | {"level": p["level"] + p["u"][d["subject"]]}, d).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()

    return jaxmle.fit(joint, START | {"level": 0.0, "sd": positive(1.0), "u": latent(np.zeros(12))}, d, **options)


def with_knot_at(d, knot):
    return jaxmle.lmm("y ~ after + (1 | subject)", d.assign(after=np.maximum(d.time - knot, 0))).fit(reml=False)


@pytest.mark.parametrize("spread", [1.0, 0.0], ids=["inside", "on an edge"])
@pytest.mark.parametrize("route", [by_formula, by_hand])
def test_a_knot_beside_random_intercepts(route, spread):
    fit, held = route(d := visits(spread)), with_knot_at(d, 3.0)
    assert held.loglik > max(with_knot_at(d, knot).loglik for knot in (2.999, 3.001))
    assert fit.status == "kink" and np.isnan(fit.stderr["knot"])
    assert_allclose([fit.params["knot"], fit.params["slope"], fit.loglik], [3, held.coef["after"], held.loglik], 1e-6)
    assert fit.stderr["slope"] > 1.2 * held.table()["stderr"]["after"]  # It counts the knot's uncertainty.


def test_a_knot_under_reml_and_the_profile_of_the_scale():
    d = visits()
    fit = jaxmle.fit(bent, START | {"level": 0.0}, d, reml="level")
    squares = np.linalg.lstsq(np.column_stack([d.time**0, np.maximum(d.time - 3, 0)]), d.y)[1][0]
    assert fit.status == "kink"
    assert_allclose([fit.params["knot"], fit.params["sigma"] ** 2], [3, squares / 95], rtol=1e-6)
    with pytest.warns(UserWarning, match="REML integrates"):
        ratio = fit.confint(method="profile").loc["sigma"].to_numpy() / fit.params["sigma"]
    assert_allclose(95 * (2 * np.log(ratio) + ratio**-2 - 1), stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_a_lasso_on_a_predictor_with_random_terms():
    """The columns are orthonormal and sum to zero in each group, so the estimates are soft thresholds."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(10), 6)
    X = np.linalg.qr(np.column_stack([np.eye(10)[group], rng.normal(size=(60, 4))]))[0][:, 10:]
    y = X @ [6, 0, -5, 0] + rng.normal(size=10)[group] + rng.normal(size=60)
    fit = jaxmle.fit(
        lambda p, d: norm.logpdf(d["y"], p["mean"]),
        {"mean": predictor("~ 0 + a + b + c + d + (1 | group)", 0.0)},
        pd.DataFrame(X, columns=list("abcd")).assign(y=y, group=group),
        penalty=lambda p: 2.5 * abs(p["mean"]).sum(),
    )
    assert fit.status == "kink"
    assert_allclose(fit.coef, np.sign(y @ X) * (abs(y @ X) - 2.5).clip(0), atol=1e-6)


def test_a_jump_beside_random_terms_is_no_kink():
    def stepped(p, d):
        return norm.logpdf(d["y"], p["level"] + p["slope"] * (d["time"] > p["knot"]), p["sigma"])

    with pytest.raises(jaxmle.FitError, match="not smooth"):
        jaxmle.fit(stepped, START | {"level": predictor("~ (1 | subject)", 0.0)}, visits())


@pytest.mark.parametrize("formula", ["~ (1 | subject)", "~ 1"])
def test_a_kink_that_integrated_effects_reach_is_named(formula):
    init, reml = {"level": predictor(formula, 0.0), "b": positive(1.0)}, None if "|" in formula else "level"
    with pytest.raises(jaxmle.FitError, match="not smooth in level"):
        jaxmle.fit(lambda p, d: laplace.logpdf(d["y"], p["level"], p["b"]), init, visits(), reml=reml)


@pytest.mark.parametrize("count", [20, 450])
def test_latents_on_kinks_are_named(count):
    y = np.random.default_rng(0).normal(size=count)
    joint = lambda p, y: norm.logpdf(y, p["u"]).sum() + laplace.logpdf(p["u"], 0, p["b"]).sum()
    with pytest.raises(jaxmle.FitError, match=r"not smooth in u\["):
        jaxmle.fit(joint, {"b": positive(1.0), "u": latent(np.zeros(count))}, y)


def test_a_maximum_over_rows_gives_chebyshevs_fit():
    rng = np.random.default_rng(0)
    X, y, ones = np.column_stack([np.ones(25), rng.normal(size=(25, 2))]), rng.normal(size=25), np.ones((25, 1))
    best = optimize.linprog([0, 0, 0, 1], np.block([[X, -ones], [-X, -ones]]), np.r_[y, -y], bounds=(None, None))
    fit = jaxmle.fit(lambda b, y: -abs(y - X @ b).max(), np.zeros(3), y)
    assert fit.status == "kink"
    assert_allclose(fit.params, best.x[:3], atol=1e-8)


def test_a_median_inside_a_loop():
    def loglik(p, x):
        return jax.lax.scan(lambda total, one: (total + laplace.logpdf(one, p["m"], p["b"]), None), 0.0, x)[0]

    x = np.random.default_rng(0).normal(size=15)
    fit, scale = jaxmle.fit(loglik, {"m": 1.0, "b": positive(1.0)}, x), abs(x - np.median(x)).mean()
    assert_allclose([fit.params["m"], fit.params["b"]], [np.median(x), scale], rtol=1e-6)
    assert_allclose(fit.stderr["b"], scale / 15**0.5, rtol=1e-3)


def test_the_peak_of_an_interpolated_curve():
    x, heights = np.linspace(0, 3, 13), np.array([1.0, 2.0, 0.0])
    y = np.interp(x, [0, 1.25, 3], heights) + 0.5 * (x == 1.25)
    fit = jaxmle.fit(lambda knot, y: norm.logpdf(y, jnp.interp(x, jnp.array([0, knot, 3]), heights)), 2.1, y)
    assert fit.status == "kink"
    assert_allclose(fit.params, 1.25, rtol=1e-8)
