"""A start, a bound or an origin that hinders the search changes neither the estimate nor the status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from likelihoods import SIX, close, normal
from scipy import optimize, stats

import jaxmle
from jaxmle import bounded, positive

INF = np.inf


@pytest.mark.parametrize("unit", [1.0, 1e-14])
def test_distant_bounds_cost_no_digits(unit):
    lower = np.array([-1e15, -1e15, -INF, -1e15, -100, 0, -1e40, -1e300, 0])
    upper = np.array([1e15, INF, 1e15, 100, 1e15, 1e15, 1e30, 1e300, 1e300])
    init = {"mu": bounded(np.full(9, unit), lower, upper), "sigma": positive(np.ones(9))}
    fit = jaxmle.fit(normal, init, np.tile(unit * SIX[:, None], 9))
    assert fit.status == "interior"
    close(fit.params["mu"] / unit, np.full(9, SIX.mean()), rtol=1e-9)
    close(fit.stderr["mu"] / unit, np.full(9, SIX.std() / 6**0.5))


def test_bounds_around_zero_are_reached_exactly():
    lower, upper = np.array([-0.3, -0.7, -INF, -0.1, -1e15, -3, -INF]), np.array([0.7, 0.3, 0.1, INF, 0.9, INF, 2])
    x = np.array([1, -1, 1, -1, 1, 5, -5.0])
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), bounded(np.zeros(7), lower, upper), x[None])
    assert fit.status == "boundary" and (fit.params[:5] == [0.7, -0.7, 0.1, -0.1, 0.9]).all()
    close([fit.params[5:], fit.stderr[5:]], [[5, -5], [1, 1]])


def skew_normal(p, x):
    return norm.logpdf(x, p["m"], p["s"]) + norm.logcdf(p["a"] * (x - p["m"]) / p["s"]) + jnp.log(2)


def test_an_inflection_is_passed():
    x = stats.skewnorm(-4, 3, 2).rvs((4, 200), random_state=3)
    best = [stats.skewnorm(*stats.skewnorm.fit(row, -4, loc=3, scale=2)).logpdf(row).sum() for row in x]
    init = {"m": 0.0, "s": positive(1.0), "a": 0.0}
    close(jaxmle.fit_many(skew_normal, init, x).loglik, best, rtol=1e-7)
    close(jaxmle.fit(skew_normal, init | {"a": 3.0}, x[0]).loglik, best[0], rtol=1e-7)


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_start_with_no_slope_and_no_curvature(sign):
    close(jaxmle.fit(lambda a, x: norm.logpdf(x, a**3), 0.0, sign * SIX).params, sign * SIX.mean() ** (1 / 3))


def test_a_top_without_curvature_is_not_called_unidentified():
    with pytest.raises(jaxmle.FitError, match="no curvature") as caught:
        jaxmle.fit(lambda a, x: norm.logpdf(x, a**4), 1.0, -SIX)
    assert caught.value.fit.status == "stalled"


TIMES = np.linspace(0, 10, 25)
SQUARES = (TIMES[:, None] - TIMES) ** 2


def gaussian_process(p, y):
    cov = p["signal"] * jnp.exp(-SQUARES / p["range"] ** 2) + p["noise"] * jnp.eye(25)
    return multivariate_normal.logpdf(y, jnp.zeros(25), cov)


@pytest.mark.parametrize("start", [1e-8, 1e-4, 1e4, 1e8])
def test_a_range_started_on_a_plateau(start):
    y = np.random.default_rng(0).multivariate_normal(np.zeros(25), np.exp(-SQUARES / 2.25) + 0.1 * np.eye(25))
    fit = jaxmle.fit(gaussian_process, {"signal": positive(1.0), "range": positive(start), "noise": positive(1.0)}, y)
    covariance = lambda v: np.exp(v[0] - SQUARES / np.exp(2 * v[1])) + np.exp(v[2]) * np.eye(25)
    best = optimize.minimize(lambda v: -stats.multivariate_normal(cov=covariance(v)).logpdf(y), [0, 0.4, -2])
    close(fit.loglik, -best.fun, rtol=1e-7)


@pytest.mark.parametrize("start", [[1, 3, 100], [1, 3, 1e4], [0, 0, 0]])
def test_a_rate_started_where_it_has_no_effect(start):
    curve = lambda t, floor, height, rate, exp=np.exp: floor + height * exp(-rate * (t + 0.5))
    y = curve(TIMES, 1, 3, 0.5) + np.random.default_rng(0).normal(0, 0.2, 25)
    fit = jaxmle.fit(lambda b, y: norm.logpdf(y, curve(TIMES, *b, jnp.exp), 0.2), np.array(start, float), y)
    close(fit.params, optimize.curve_fit(curve, TIMES, y, [1, 3, 0.5])[0], rtol=1e-4)


def test_a_saddle_does_not_leave_a_weight_pinned():
    x = np.r_[SIX, SIX + 5, SIX + 5.1]
    parts = lambda p, x: jnp.log(p["w"] * norm.pdf(x, p["a"], 0.5) + (1 - p["w"]) * norm.pdf(x, p["b"], 0.5))
    fit = jaxmle.fit(parts, {"w": bounded(0.5, 0, 1), "a": 8.0, "b": 8.0}, x)
    close(sorted([fit.params["a"], fit.params["b"]]), [4.9, 9.95])


def regression(p, d):
    return norm.logpdf(d["y"], d["X"] @ p["beta"], p["sigma"])


def shifted(shifts, count=()):
    """Data whose covariates lie far from zero, and least squares on the same covariates moved back."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(80), rng.normal(size=(80, 2)) + shifts]
    centred, back = X - [0, *shifts], np.eye(3) - np.outer([1, 0, 0], [0, *shifts])
    y = centred @ [1, 2, -1] + rng.normal(size=(*count, 80))
    root = back @ np.linalg.inv(np.linalg.qr(centred, mode="r"))
    beta = y @ np.linalg.pinv(centred).T
    sigma = (y - beta @ centred.T).std(-1, keepdims=True)
    return {"X": np.broadcast_to(X, (*count, 80, 3)), "y": y}, beta @ back.T, sigma * np.linalg.norm(root, axis=1)


START = {"beta": np.zeros(3), "sigma": positive(1.0)}


@pytest.mark.parametrize("shifts", [(1e7, 0), (1e9, 0), (1.7e9, -3e10)])
def test_covariates_far_from_zero(shifts):
    data, beta, stderr = shifted(shifts)
    fit = jaxmle.fit(regression, START, data)
    close([fit.params["beta"], fit.stderr["beta"]], [beta, stderr], rtol=1e-3)


def test_covariates_far_from_zero_in_many_fits_and_under_jit():
    data, beta, stderr = shifted((1e9, 0), (5,))
    fits = jaxmle.fit_many(regression, START, data)
    close([fits.params["beta"], fits.stderr["beta"]], [beta, stderr], rtol=1e-4)
    with jax.enable_x64():
        found = jaxmle.maximize(regression, START, {name: array[0] for name, array in data.items()})
    close([found.params["beta"], found.stderr["beta"]], [beta[0], stderr[0]], rtol=1e-4)


def test_a_redundant_column_beside_a_distant_one_has_no_maximum():
    data = shifted((1e9, 0))[0]
    with pytest.raises(jaxmle.FitError, match="redundant"):
        jaxmle.fit(regression, START, data | {"X": data["X"][:, [0, 1, 1]] * [1, 1, 0.3]})
