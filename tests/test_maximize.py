"""The pure kernel under the caller's own jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from likelihoods import NORMAL_INIT, SIX, close, meta_analysis, normal

import jaxmle


def test_in_float32_each_dataset_gets_its_verdict():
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
