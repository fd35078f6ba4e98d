"""Hand-written normal densities with a dense covariance: the closed form beside JAX's derivatives of the program."""

import jax.numpy as jnp
import jax.scipy.linalg as jlinalg
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal

import jaxmle
from jaxmle.policy import using_policy
from jaxmle.running.problem import pose
from jaxmle.running.whole import WholeEngine
from jaxmle.tracing.settings import double_precision

N = 9
RNG = np.random.default_rng(3)
DATA = {"x": RNG.uniform(0, 5, N), "X": RNG.normal(size=(N, 2)), "y": RNG.normal(size=N)}
DATA |= {"Y": RNG.normal(size=(30, N)), "square": RNG.normal(size=(N, N)), "t": RNG.normal(size=30)}
INIT = {"v": jaxmle.positive([0.7, 1.3, 0.4]), "b": np.array([0.2, -0.1])}


def cov(p, d):
    return p["v"][0] * jnp.exp(-abs(d["x"][:, None] - d["x"]) / p["v"][1]) + p["v"][2] * jnp.eye(N)


def residual(p, d):
    return d["y"] - d["X"] @ p["b"]


def by_logpdf(p, d):
    return multivariate_normal.logpdf(d["y"], d["X"] @ p["b"], cov(p, d))


def by_root(p, d):
    root = jnp.linalg.cholesky(cov(p, d))
    return -jnp.log(jnp.diag(root)) - jlinalg.solve_triangular(root, residual(p, d), lower=True) ** 2 / 2


def by_cho_solve(p, d):
    factor, r = jlinalg.cho_factor(cov(p, d)), d["y"] - jnp.exp(d["X"] @ p["b"])
    return -jnp.log(factor[0].diagonal()).sum() + -r / 2 @ jlinalg.cho_solve(factor, r)


def by_slogdet(p, d):
    r = residual(p, d)
    return -(jnp.linalg.slogdet(cov(p, d))[1] + r @ jnp.linalg.solve(cov(p, d), r)) / 2


def by_inverse(p, d):
    r = residual(p, d)
    return -(jnp.log(jnp.linalg.det(cov(p, d))) + r @ jnp.linalg.inv(cov(p, d)) @ r) / 2


def by_columns(p, d):
    root, r = jnp.linalg.cholesky(cov(p, d)), residual(p, d)[:, None]
    return (-0.5 * r.T @ jnp.linalg.solve(root.T, jnp.linalg.solve(root, r))).sum() - jnp.log(root.diagonal()).sum()


def heavy_tailed(p, d):
    r, C = residual(p, d), cov(p, d)
    return -jnp.linalg.slogdet(C)[1] / 2 - (N + p["v"][0]) * jnp.log1p(r @ jnp.linalg.solve(C, r) / p["v"][0]) / 2


def scale_apart(p, d):
    r, C = residual(p, d), cov(p, d)
    return -(jnp.linalg.slogdet(C)[1] + N * jnp.log(p["v"][0]) + r @ jnp.linalg.solve(C, r) / p["v"][0]) / 2


def shared_mean(p, d):
    return multivariate_normal.logpdf(d["Y"], d["X"] @ p["b"], cov(p, d))


def mean_by_row(p, d):
    return multivariate_normal.logpdf(d["Y"], d["t"][:, None] * (d["X"] @ p["b"]), cov(p, d))


def square_rows(p, d):
    R, C = d["square"] - p["b"][0], cov(p, d)
    return -((R * jnp.linalg.solve(C, R.T).T).sum(1) + jnp.linalg.slogdet(C)[1]) / 2


def two_groups(p, d):
    others = multivariate_normal.logpdf(d["Y"], jnp.zeros(N), cov(p, d) + p["b"][0] ** 2)
    return by_logpdf(p, d) + others.sum() - (p["b"] ** 2).sum()


def lopsided(p, d):
    r, C = residual(p, d), cov(p, d) + 0.01 * p["v"][0] * d["square"]
    return -(jnp.linalg.slogdet(C)[1] + r @ jnp.linalg.solve(C, r)) / 2


def mismatched_rows(p, d):
    R, C = d["square"] - p["b"][0], cov(p, d)
    return -((R * jnp.linalg.solve(C, R.T)).sum() + jnp.linalg.slogdet(C)[1]) / 2


def other_vector(p, d):
    return -(jnp.linalg.slogdet(cov(p, d))[1] + d["y"] @ jnp.linalg.solve(cov(p, d), residual(p, d))) / 2


def wrong_triangle(p, d):
    root = jnp.linalg.cholesky(cov(p, d))
    return -jnp.log(jnp.diag(root)).sum() - (jlinalg.solve_triangular(root.T, residual(p, d)) ** 2).sum() / 2


def weighted_entries(p, d):
    return by_root(p, d) * d["x"]


def rows_with_heavy_tails(p, d):
    return -jnp.log1p(-shared_mean(p, d))


RECOGNIZED = [by_logpdf, by_root, by_cho_solve, by_slogdet, by_inverse, heavy_tailed, scale_apart, shared_mean]
RECOGNIZED += [by_columns, mean_by_row, square_rows, two_groups, lopsided]
CASES = [(loglik, {}) for loglik in RECOGNIZED] + [(f, {"reml": "b"}) for f in (by_logpdf, scale_apart, shared_mean)]
CASES += [(by_logpdf, {"penalty": lambda p: (p["v"] ** 2).sum(), "reml": "b"})]


def engine_of(loglik, init=INIT, data=DATA, reml=None, penalty=None, weights=None):
    problem = pose(loglik, init, data, reml, 1, weights, penalty, None)
    return problem, WholeEngine(problem.model, problem.arguments())


def assert_same_derivatives(problem, engine):
    model, start = problem.model, problem.starts[0]
    z, aux = start[: model.outer], model.first_extras(start[model.outer :])
    ours, general = engine.dense_normal.evaluate(z, aux), model.evaluate(engine, z, aux)
    for found, expected in zip(
        (*ours[:3], *(ours.aux.mode or ())), (*general[:3], *(general.aux.mode or ())), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("loglik", "options"), CASES, ids=[" ".join([f.__name__, *options]) for f, options in CASES])
@double_precision()
def test_the_closed_form_has_the_derivatives_of_the_program(loglik, options):
    assert_same_derivatives(*engine_of(loglik, **options))


@double_precision()
def test_weighted_rows_of_a_factor_model():
    def loglik(p, Y):
        return multivariate_normal.logpdf(Y, p["mean"], jnp.outer(p["loading"], p["loading"]) + jnp.diag(p["unique"]))

    init = {"mean": DATA["y"], "loading": DATA["x"], "unique": jaxmle.positive(np.ones(N))}
    assert_same_derivatives(*engine_of(loglik, init, DATA["Y"], weights=np.arange(30) % 4))


@pytest.mark.parametrize(
    "loglik", [mismatched_rows, other_vector, wrong_triangle, weighted_entries, rows_with_heavy_tails]
)
@double_precision()
def test_a_program_that_only_resembles_the_density_is_left_alone(loglik):
    assert engine_of(loglik)[1].dense_normal is None


def test_the_average_information_leads_to_the_same_fit():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 30, 60))
    data = {"x": x, "y": 1 + np.sin(x) + rng.normal(size=60) / 3}

    def loglik(p, d):
        C = p["v"][0] * jnp.exp(-(((d["x"][:, None] - d["x"]) / p["v"][1]) ** 2)) + p["v"][2] * jnp.eye(60)
        return multivariate_normal.logpdf(d["y"], jnp.full(60, p["mean"]), C)

    fits = []
    for changes in ({"fewest_for_average_information": 0}, {"fewest_normal_entries": 100}):
        with using_policy(**changes):
            fits.append(jaxmle.fit(loglik, {"v": jaxmle.positive([1.0, 1.0, 1.0]), "mean": 0.0}, data, reml="mean"))
    np.testing.assert_allclose(fits[0].loglik, fits[1].loglik, rtol=1e-10)
    np.testing.assert_allclose(fits[0].cov, fits[1].cov, rtol=1e-4, atol=1e-9)
