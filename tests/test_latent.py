"""Hand-written latent models, against closed forms, grids and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import linalg, optimize, stats

import jaxmle
from jaxmle import FitError, latent, positive
from jaxmle.running.engine import first_task
from jaxmle.running.problem import pose
from jaxmle.running.whole import WholeEngine
from jaxmle.structure import discovery

close = np.testing.assert_allclose


def differences(function, at):
    """The gradient and the Hessian."""
    slope = lambda at, a: (function(at + a) - function(at - a)) / 2e-4
    moves = 1e-4 * np.eye(len(at))
    hessian = [[(slope(at + b, a) - slope(at - b, a)) / 2e-4 for a in moves] for b in moves]
    return np.array([slope(at, a) for a in moves]), np.array(hessian)


def local_level(p, y):
    return norm.logpdf(y, p["level"], p["noise"]).sum() + norm.logpdf(jnp.diff(p["level"]), 0, p["step"]).sum()


def fit_level(y):
    return jaxmle.fit(local_level, {"level": latent(y), "noise": positive(1.0), "step": positive(1.0)}, y)


def test_a_series_matches_the_likelihood_of_its_differences():
    rng, n = np.random.default_rng(0), 101
    y = rng.normal(0, 0.5, n).cumsum() + rng.normal(size=n)
    fit, change = fit_level(y), np.diff(np.eye(n), axis=0)

    def exact(noise, step):
        return stats.multivariate_normal.logpdf(np.diff(y), cov=noise**2 * change @ change.T + step**2 * np.eye(n - 1))

    at = fit.table()["estimate"].to_numpy()
    gradient, hessian = differences(lambda at: exact(*at), at)
    close([fit.loglik, *gradient], [exact(*at), 0, 0], atol=1e-5)
    close(fit.cov, -linalg.inv(hessian), rtol=1e-4)
    smoother = linalg.inv(np.eye(n) / at[0] ** 2 + change.T @ change / at[1] ** 2)
    close([fit.params["level"], fit.stderr["level"] ** 2], [smoother @ y / at[0] ** 2, np.diag(smoother)], atol=1e-7)


def test_either_variance_of_a_series_may_vanish():
    noise = np.random.default_rng(0).normal(size=101)
    white, walk = fit_level(noise + 5), fit_level(noise.cumsum() + np.cumsum(np.roll(noise, 1)) / 2)
    assert (white.status, white.params["step"], walk.status, walk.params["noise"]) == ("boundary", 0, "boundary", 0)
    close(white.params["noise"], noise.std(ddof=1), rtol=1e-5)


@pytest.mark.parametrize(("is_traced", "turn"), [(False, 2**18), (False, 300), (True, 300)])
def test_nested_crossed_and_reml_match_a_dense_oracle_away_from_the_maximum(is_traced, turn, set_policy):
    """The terms are not concave at the start, and every derivative of the mode matters."""
    set_policy(side_by_side=turn)
    rng = np.random.default_rng(1)
    g, h, y = rng.permutation(96) // 4, rng.integers(3, size=96), rng.normal(0, 2, 96)
    Z = np.column_stack([np.ones(96), np.eye(24)[g], np.eye(6)[g // 4], np.eye(3)[h]])

    def joint(p, _):
        residual = y - p["mu"] - p["u"][g] - p["v"][g // 4] - p["w"][h]
        return -jnp.log1p(p["a"] * residual**2).sum() - p["b"] * sum(p[k] @ p[k] for k in "uvw") / 2

    def laplace(at):
        a, prior, u = at[0], at[1] * np.diag(np.arange(34) > 0), np.zeros(34)
        for _ in range(200):
            weight = 2 * a / (1 + a * (y - Z @ u) ** 2)
            u = np.linalg.solve(Z.T * weight @ Z + prior, Z.T @ (weight * y))
        square = a * (y - Z @ u) ** 2
        information = (Z.T * (2 * a * (1 - square) / (1 + square) ** 2) @ Z + prior) / (2 * np.pi)
        value = -np.log1p(square).sum() - u @ prior @ u / 2 - np.linalg.slogdet(information)[1] / 2
        return value, u, np.diag(linalg.inv(information)) / (2 * np.pi)

    init = {"mu": 9.0, "a": 0.2, "b": 3.0} | {k: latent(np.zeros(n)) for k, n in zip("uvw", (24, 6, 3), strict=True)}
    with jax.enable_x64():
        problem = pose(joint, init, None, "mu", 1, None, None, None)
        task = first_task(problem.model, problem.starts[0], np.zeros(36), 0)
        if is_traced:
            point = jax.device_get(jax.jit(problem.model)(task.z, task.aux, problem.arguments()))
        else:
            point = WholeEngine(problem.model, problem.arguments()).runner(problem.model)(task).point
    value, mode, variance = laplace(task.z)
    gradient, hessian = differences(lambda at: laplace(at)[0], task.z)
    close([point.value, *point.gradient, *point.hessian.flat], [value, *gradient, *hessian.flat], rtol=2e-5)
    close([point.aux.mode.z, point.aux.mode.variance], [mode, variance], atol=1e-9)
    close(point.aux.mode.covariance, [variance[:1]])


def pairs(p, d):
    """Blocks of two, in two leaves, but for a last one of one. A quadratic form holds part of their density."""
    eta = p["mu"] + p["u"][d["g"]] + d["x"] * jnp.append(p["v"], 0.0)[d["g"]]
    prior = norm.logpdf(p["u"], 0, 0.8).sum() - p["v"] @ p["v"] / 2 - 2 * np.log(2 * np.pi)
    return (d["y"] * eta - jnp.exp(eta)).sum() + prior


def test_quadrature_of_vector_blocks_in_datasets_with_their_own_groups():
    rng = np.random.default_rng(2)
    data = {"g": rng.integers(5, size=(2, 20)), "x": rng.uniform(-1, 1, (2, 20)), "y": rng.poisson(1.0, (2, 20))}
    init = {"mu": 0.0, "u": latent(np.zeros(5)), "v": latent(np.zeros(4))}
    fits = jaxmle.fit_many(pairs, init, data, quadrature=20)
    grid = np.linspace(-8, 8, 161)
    u, v = np.meshgrid(grid, grid)

    def exact(mu, k):
        total = 0
        for group in range(5):
            x, y = (data[name][k][data["g"][k] == group, None, None] for name in "xy")
            eta = mu + 0.8 * u + x * v * (group < 4)
            total += np.log((np.exp((y * eta - np.exp(eta)).sum(0) - (u**2 + v**2) / 2)).sum() * 0.01 / (2 * np.pi))
        return total

    for k, fit in enumerate(fits):
        mu = optimize.minimize_scalar(lambda mu, k=k: -exact(mu, k), tol=1e-10).x
        curvature = (2 * exact(mu, k) - exact(mu + 1e-3, k) - exact(mu - 1e-3, k)) / 1e-6
        close([fit.params["mu"], fit.loglik, fit.stderr["mu"]], [mu, exact(mu, k), curvature**-0.5], atol=2e-6)


def successes(p, y):
    return -jnp.logaddexp(0, (1 - 2 * y) * p["u"][:, None]).sum() - p["a"] ** 2


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_latents_without_a_mode_give_no_result(value):
    y = np.tile([0.0, 1.0], (500, 1))
    y[7, 0] = value
    with pytest.raises(*[(ValueError,), (FitError,)][value == 1], match="no clear maximum" if value == 1 else "row 7"):
        jaxmle.fit(successes, {"a": 0.0, "u": latent(np.zeros(500))}, y)


def test_a_wrong_structure_is_caught(monkeypatch):
    monkeypatch.setattr(discovery, "couplings", lambda _, size, real=discovery.couplings: real([], size))
    joint = lambda u, _: -(u**2).sum() - 1e-3 * u[0] * u[-1]
    with jax.enable_x64():
        problem = pose(joint, latent(np.ones(20)), None, None, 1, None, None, None)
        task = first_task(problem.model, problem.starts[0], np.zeros(20), 0)
        assert np.isnan(WholeEngine(problem.model, problem.arguments()).runner(problem.model)(task).point.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quadrature": 0}, "whole number"),
        ({"quadrature": 2.5}, "whole number"),
        ({"quadrature": 5}, "independent blocks.*101 of them"),
        ({"quadrature": 5, "reml": "noise"}, "reml"),
        ({"quadrature": 5, "init": {"level": np.zeros(101), "noise": 1.0, "step": 1.0}}, "has none"),
    ],
)
def test_quadrature_is_refused_where_it_has_no_meaning(options, message):
    options = {"init": {"level": latent(np.zeros(101)), "noise": 1.0, "step": 1.0}} | options
    with pytest.raises(ValueError, match=message):
        jaxmle.fit(local_level, data=np.zeros(101), **options)


@pytest.mark.parametrize(("size", "nodes"), [(3000, 1), (5, 3)])
def test_maximize_integrates_densely(size, nodes):
    with pytest.raises(ValueError, match="integrates densely"):
        jaxmle.maximize(lambda u, _: -(u**2), latent(np.zeros(size)), quadrature=nodes)


def test_quadrature_where_the_latents_are_summed_as_they_are():
    """A Poisson count with a gamma frailty is negative binomial."""
    y = np.random.default_rng(0).negative_binomial(4, 0.3, 30)

    def joint(p, y):
        u, size = p["u"], p["size"]
        frailty = size * u.sum() - size * jnp.exp(u).sum() + len(u) * (size * jnp.log(size) - jax.lax.lgamma(size))
        return jax.scipy.stats.poisson.logpmf(y, p["mu"] * jnp.exp(u)).sum() + frailty

    fit = jaxmle.fit(joint, {"mu": positive(5.0), "size": positive(1.0), "u": latent(np.zeros(30))}, y, quadrature=25)
    size = fit.params["size"]
    close(
        [fit.params["mu"], fit.loglik], [y.mean(), stats.nbinom.logpmf(y, size, size / (size + y.mean())).sum()], 1e-6
    )
