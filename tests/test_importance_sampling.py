"""`check_laplace` against quadrature, a grid over a short series, and Gaussian models."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fit_kinds import KINDS, table
from jax.scipy.stats import norm, poisson
from scipy import stats

import jaxmle
from jaxmle import latent, positive


def series(p, y):
    u = p["u"]
    prior = norm.logpdf(u[0], 0, p["sd"]) + norm.logpdf(u[1:], 0.6 * u[:-1], 0.8 * p["sd"]).sum()
    return prior + poisson.logpmf(y, jnp.exp(p["mu"] + u)).sum()


def series_fit(length, sd):
    rng = np.random.default_rng(1)
    y = rng.poisson(np.exp(np.convolve(rng.normal(0, 0.8 * sd, length), 0.6 ** np.arange(20))[:length] - 0.5))
    return jaxmle.fit(series, {"mu": 0.0, "sd": positive(1.0), "u": latent(np.zeros(length))}, y), y


def on_a_grid(mu, sd, y):
    """The series' exact log-likelihood, by the forward recursion."""
    u = np.linspace(-8, 8, 300)
    mass, total = stats.norm.pdf(u, 0, sd), 0.0
    moves = stats.norm.pdf(u, 0.6 * u[:, None], 0.8 * sd)
    for count in y:
        mass = mass * stats.poisson.pmf(count, np.exp(mu + u)) * (u[1] - u[0])
        mass, total = mass @ moves / mass.sum(), total + np.log(mass.sum())
    return total


def test_a_series_against_its_exact_likelihood():
    fit, y = series_fit(30, 1.2)
    check, at = fit.check_laplace(20_000, 0), np.array([fit.params["mu"], fit.params["sd"]])
    assert check.reliable and abs(check.loglik - on_a_grid(*at, y)) < 4 * check.stderr < abs(check.loglik - fit.loglik)
    gradient = [(on_a_grid(*at + step, y) - on_a_grid(*at - step, y)) / 2e-4 for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(check.shift, fit.cov @ gradient / np.sqrt(np.diag(fit.cov)), atol=0.015)


def test_many_groups_against_quadrature():
    """Taken together, their weights would be useless."""
    rng, g = np.random.default_rng(0), np.arange(1200) // 4
    data = pd.DataFrame({"g": g, "y": rng.random(1200) < 1 / (1 + np.exp(rng.normal(0.5, 1.3, 300)[g]))})
    model = jaxmle.glmm("y ~ 1 + (1 | g)", data, "binomial")
    fit, exact = model.fit(quadrature=1), model.fit(quadrature=25)
    check = fit.check_laplace(seed=0)
    assert check.reliable and abs(check.loglik - exact.objective(fit.params)) < 4 * check.stderr < 1
    moved = (exact.params["sd"]["g"] - fit.params["sd"]["g"]) / fit.stderr["sd"]["g"]
    assert moved > 0.5 and abs(check.shift["sd(Intercept|g)"] / moved - 1) < 0.2
    again = exact.check_laplace(seed=0)
    assert abs(again.loglik - exact.loglik) < 4 * again.stderr and abs(again.shift).max() < 0.1


def test_weighted_units_count_as_repeats():
    joint = lambda p, y: poisson.logpmf(y, jnp.exp(p["mu"] + p["u"])) + norm.logpdf(p["u"], 0, p["sd"])
    y, counts = np.arange(7), np.array([30, 14, 8, 5, 3, 2, 2])
    init = {"mu": 0.0, "sd": positive(1.0), "u": latent(np.zeros(7))}
    fit, exact = (jaxmle.fit(joint, init, y, freq_weights=counts, quadrature=nodes) for nodes in (1, 25))
    check = fit.check_laplace(100_000, 0)
    assert abs(check.loglik - exact.objective(fit.params)) < 4 * check.stderr
    assert abs(check.shift["sd"] - (exact.params["sd"] - fit.params["sd"]) / fit.stderr["sd"]) < 0.05


@pytest.mark.parametrize("kind", ["predictor", "lmm"])
def test_a_gaussian_model_is_exact(kind):
    check = (fit := KINDS[kind](table(0))).check_laplace(seed=0)
    np.testing.assert_allclose([check.loglik - fit.loglik, check.stderr, *check.shift], 0, atol=1e-7)


def test_uneven_weights_are_reported():
    with pytest.warns(UserWarning, match="too uneven to trust"):
        check = series_fit(1500, 1.5)[0].check_laplace(400, 0)
    assert not check.reliable and "too uneven" in repr(check)


def test_a_batch_equals_its_members():
    data = table(0)
    fits = jaxmle.glmm("count ~ x + (1 | g)", data, "poisson").fit_many([data["count"], data["hits"]])
    check, alone = fits.check_laplace(200, 3), fits[1].check_laplace(200, 3)
    np.testing.assert_allclose([check.loglik[1], *check.shift.loc[1]], [alone.loglik, *alone.shift])
    assert "reliable" in repr(check)
    for fit, draws, why in [
        (fits[0], 3, "at least"),
        (fits[0].robust(), 50, "robust"),
        (KINDS["glm"](data), 50, "no lat"),
    ]:
        with pytest.raises(ValueError, match=why):
            fit.check_laplace(draws)
