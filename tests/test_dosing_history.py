"""`predict_function` reads whatever the log-likelihood read, such as a matrix of each row's earlier doses."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle


def level(p, d):
    return (d["dose"] * jnp.exp(-p["rate"][:, None] * d["since"])).sum(1)


def test_a_matrix_and_a_shared_vector_reach_the_function():
    rng = np.random.default_rng(0)
    since, weight, dose = rng.uniform(0, 3, (30, 3)), rng.uniform(1, 2, 30), np.array([4.0, 1, 1])
    curve = lambda a, b: (dose * np.exp(-(a + b * weight)[:, None] * since)).sum(1)
    data = {"y": rng.normal(curve(0.2, 0.3), 0.1), "since": since, "dose": dose, "weight": weight}
    weight[4] = np.nan
    init = {"rate": jaxmle.predictor("~ weight", 0.5)}
    fit = jaxmle.fit(lambda p, d: norm.logpdf(d["y"], level(p, d), 0.1), init, data)
    assert_allclose(fit.predict_function(level)["estimate"], np.delete(curve(*fit.coef), 4))
    new = {"since": since[:2], "dose": 2 * dose, "weight": weight[:2]}
    assert_allclose(fit.predict_function(level, new)["estimate"], 2 * curve(*fit.coef)[:2])
