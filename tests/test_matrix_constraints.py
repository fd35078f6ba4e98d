"""Correlation matrices and bounded increasing values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import binom, multivariate_normal, norm
from likelihoods import close
from scipy import optimize

import jaxmle
from jaxmle import correlation, fixed, ordered, positive
from jaxmle.problem.parameters import read_init

R = np.array([[1, 0.6, -0.3, 0.2], [0.6, 1, 0.1, 0], [-0.3, 0.1, 1, 0.4], [0.2, 0, 0.4, 1]])
X = np.random.default_rng(0).multivariate_normal(np.zeros(4), R, 200)
RISING = np.array([[0.1, 0.4, 0.5], [0.2, 0.3, 0.9]])


def scaled(p, x):
    return multivariate_normal.logpdf(x, np.zeros(4), p["R"] * jnp.outer(p["sd"], p["sd"]))


@pytest.mark.parametrize(
    "parameter",
    [
        correlation(np.stack([R, np.eye(4)])),
        ordered(RISING, 0),
        ordered(RISING, upper=1),
        ordered(RISING, [[0], [-2]], 1),
    ],
)
def test_the_maps_invert_each_other_and_have_their_slopes(parameter):
    layout, settings = read_init(parameter, None, np.float64)
    (entry,), (setting,), z = layout.entries, settings, layout.start(settings)
    close(layout.values(z, settings)[0], parameter.value, atol=1e-14)
    change = np.random.default_rng(1).normal(size=len(z))
    with jax.enable_x64():
        slope = jax.jit(lambda z: jax.jvp(lambda z: layout.values(z, settings)[0], (z,), (change,))[1])(z)
    close(entry.constraint.push(entry.coordinates(z, setting), entry.scatter(change, 0.0), setting), slope, atol=1e-14)


def test_correlations_have_their_textbook_errors_and_fishers_intervals():
    fit, products = jaxmle.fit(scaled, {"R": correlation(np.eye(4)), "sd": positive(np.ones(4))}, X), X.T @ X
    sample = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    close(fit.params["R"], sample)
    close(fit.stderr["R"], (1 - sample**2) / np.sqrt(200), atol=1e-8)
    ends = np.tanh(np.arctanh(sample[2, 1]) + np.array([-1, 1]) * 1.959964 / np.sqrt(200))
    close(fit.confint(method="wald").loc["R[2,1]"], ends, 1e-5)
    close(fit.derive(lambda p: jnp.linalg.det(p["R"])).estimate, np.linalg.det(sample))
    close([fit.aic, fit.objective({"R[2,1]": sample[2, 1]})], [20 - 2 * fit.loglik, fit.loglik])


def test_held_correlations():
    between = np.arange(4)[:, None] // 2 != np.arange(4) // 2
    fit = jaxmle.fit(scaled, {"R": fixed(correlation(np.eye(4)), between), "sd": positive(np.ones(4))}, X)
    close(fit.params["R"][3, 2], X[:, 2] @ X[:, 3] / np.linalg.norm(X[:, 2]) / np.linalg.norm(X[:, 3]))
    assert not fit.params["R"][between].any()
    with pytest.raises(ValueError, match="ones on its diagonal"):
        jaxmle.fit(scaled, {"R": correlation(2 * np.eye(4)), "sd": np.ones(4)}, X)


def test_a_correlation_of_one_is_a_boundary():
    x = np.random.default_rng(0).normal(size=(100, 1)) * 2 + np.random.default_rng(1).normal(size=(100, 2))
    fit = jaxmle.fit(lambda R, x: multivariate_normal.logpdf(x, np.zeros(2), R + np.eye(2)), correlation(np.eye(2)), x)
    assert fit.status == "boundary" and fit.params[1, 0] == 1 and np.isnan(fit.stderr[1, 0])


def test_ordered_probabilities_pool_their_violators_up_to_both_bounds():
    counts = np.random.default_rng(0).binomial(5, [0.05, 0.3, 0.5, 0.85, 0.95], (100, 5))
    fits = jaxmle.fit_many(lambda p, k: binom.logpmf(k, 5, p), ordered(np.linspace(0.1, 0.9, 5), 0, 1), counts)
    close(fits.params, [optimize.isotonic_regression(row / 5).x for row in counts], atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_one_bound(sign):
    init = ordered([1.0, 2, 3], lower=0) if sign > 0 else ordered([-3.0, -2, -1], upper=0)
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), init, sign * np.array([[-1.0, 1, 2]])[:, ::sign])
    assert fit.status == "boundary"
    close(sign * fit.params[::sign], [0, 1, 2], atol=1e-8)
    close(fit.stderr[::sign][1:], [1, 1])
