"""Likelihoods and helpers that several test files share."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle

SIX = np.array([4.4, 5.3, 5.2, 5.7, 4.7, 4.1])
NORMAL_INIT = {"mu": 0.0, "sigma": jaxmle.positive(1.0)}
AR1_INIT = {"mu": 0.0, "phi": jaxmle.bounded(0.0, -1, 1), "sigma": jaxmle.positive(1.0)}


def close(actual, expected, rtol=1e-7, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rtol, atol=atol, equal_nan=False)


def normal(p, x):
    return norm.logpdf(x, p["mu"], p["sigma"])


def logistic(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def meta_analysis(p, d):
    return norm.logpdf(d["y"], p["mu"], jnp.sqrt(d["v"] + p["tau2"]))


def ar1(p, x):
    """Conditional on the first value."""
    return norm.logpdf(x[1:], p["mu"] + p["phi"] * (x[:-1] - p["mu"]), p["sigma"])


def logistic_data(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
    return {"X": X, "y": (rng.logistic(size=rows) < X @ rng.normal(size=columns) / columns**0.5).astype(float)}


def logistic_by_irls(X, y, weights=1.0):
    """Estimates and standard errors in plain NumPy."""
    beta = np.zeros(X.shape[1])
    for _ in range(12):
        mean = 1 / (1 + np.exp(-X @ beta))
        information = X.T @ (X * (weights * mean * (1 - mean))[:, None])
        beta += np.linalg.solve(information, X.T @ (weights * (y - mean)))
    return beta, np.sqrt(np.diag(np.linalg.inv(information)))


@contextmanager
def compilations():
    """A list that gains an entry for each program compiled inside the block."""
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
