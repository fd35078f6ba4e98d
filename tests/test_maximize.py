"""The pure kernel under the caller's own jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from likelihoods import NORMAL_INIT, SIX, close, meta_analysis, normal

import jaxmle
from jaxmle.tracing import steering
from jaxmle.tracing.xla import nested


@pytest.fixture(params=["compiled climb", "steps on the host"])
def route(request, set_policy):
    set_policy(fewest_for_host_steps=10**15 if request.param == "compiled climb" else -(10**15))
    nested.cache_clear()
    yield
    nested.cache_clear()
    assert not steering._paused


def test_in_float32_each_dataset_gets_its_verdict(route):
    init = {"mu": jaxmle.positive(1.0), "sigma": jaxmle.positive(1.0)}
    x = np.array([SIX, SIX - 5.2, np.full(6, 2.0), SIX * np.nan, SIX * 1000])
    found = jax.jit(jax.vmap(lambda x: jaxmle.maximize(normal, init, x)))(x)
    assert found.loglik.dtype == np.float32
    assert [list(jaxmle.Status)[code] for code in found.status] == [
        "interior",
        "boundary",
        "unbounded",
        "invalid",
        "interior",
    ]
    close(found.params["sigma"][np.array([0, 1, 4])], [SIX.std(), np.sqrt(np.mean(x[1] ** 2)), 1000 * SIX.std()], 1e-4)
    assert np.isnan(found.params["sigma"][2:4]).all()


def test_derivatives_of_estimates_errors_and_loglik():
    def results(x, weight):
        found = jaxmle.maximize(lambda mu, x: norm.logpdf(x, mu), 0.0, x, penalty=lambda mu: weight * mu**2 / 2)
        return jnp.stack([found.params, found.stderr, found.loglik])

    def closed_form(x, weight):
        mu = x.sum() / (6 + weight)
        return jnp.stack([mu, (6 + weight) ** -0.5, norm.logpdf(x, mu).sum()])

    with jax.enable_x64():
        for transform in (lambda f: jax.jacrev(f, 0), lambda f: jax.jacfwd(jax.jacrev(f, 1), 1)):
            close(jax.jit(transform(results))(SIX, 2.0), jax.jit(transform(closed_form))(SIX, 2.0), atol=1e-10)


def test_derivatives_through_reml_and_nan_after_a_failure():
    with jax.enable_x64():
        slope = jax.jit(jax.grad(lambda x: jaxmle.maximize(normal, NORMAL_INIT, x, reml="mu").params["sigma"] ** 2))
        close(slope(SIX), 2 * (SIX - 4.9) / 5, rtol=1e-6)
        assert np.isnan(slope(np.full(6, 2.0))).all()


def test_derivatives_on_a_boundary():
    def mean(y):
        init = {"mu": 0.0, "tau2": jaxmle.positive(1.0)}
        return jaxmle.maximize(meta_analysis, init, {"y": y, "v": 1 + np.arange(6.0)}).params["mu"]

    weights = 1 / (1 + np.arange(6.0))
    close(jax.jit(jax.grad(mean))(SIX), weights / weights.sum(), rtol=1e-3)


@pytest.mark.filterwarnings("ignore:6 of 12 datasets")
def test_nested_batches_and_starts_have_the_verdicts_of_fit_many(route):
    """Small logistic fits, of which some are separated and some lack a second dose."""
    rng = np.random.default_rng(3)
    dose = rng.normal(size=(12, 6)) * (np.arange(12) % 6 > 0)[:, None]
    data = {"dose": dose, "y": 1.0 * (rng.logistic(size=dose.shape) < 2 * dose)}
    loglik = lambda b, d: d["y"] * (b[0] + b[1] * d["dose"]) - jnp.logaddexp(0, b[0] + b[1] * d["dose"])
    penalty, starts = lambda weight: lambda b: weight * b @ b, [np.array([1.0, -1])]
    one = lambda weight, d: jaxmle.maximize(loglik, np.zeros(2), d, penalty=penalty(weight), starts=starts)
    with jax.enable_x64():
        found = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(np.array([0.0, 0.5]), data)
    for k, weight in enumerate([0.0, 0.5]):
        fits = jaxmle.fit_many(loglik, np.zeros(2), data, penalty=penalty(weight), starts=starts)
        assert [list(jaxmle.Status)[code] for code in found.status[k]] == list(fits.status)
        assert set(fits.status) == ({"interior"} if weight else {"interior", "unbounded", "unidentified"})
        close(np.asarray(found.stderr[k])[fits.converged], fits.stderr[fits.converged], rtol=1e-4)


def test_an_exported_program_holds_its_whole_verdict():
    mean = jax.jit(jax.vmap(lambda x: jaxmle.maximize(lambda mu, x: norm.logpdf(x, mu), jaxmle.positive(1.0), x)[::3]))
    x = np.float32([SIX, -SIX])
    params, status = jax.export.export(mean)(x).call(x)
    close(params, [SIX.mean(), 0], rtol=1e-5)
    assert list(status) == [0, 1]
