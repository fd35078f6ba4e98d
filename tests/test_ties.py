"""Smooth functions that are spelled in pieces, with a maximum or a mode exactly where the pieces meet."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle
from jaxmle import latent, positive, predictor
from jaxmle.tracing.program import flatten
from jaxmle.tracing.ties import with_consistent_ties

tail = lambda size: jnp.log1p(jnp.exp(-size))
SOFTPLUS = {
    "maximum": lambda u: jnp.maximum(u, 0) + tail(abs(u)),
    "minimum": lambda u: u - jnp.minimum(0, u) + tail(abs(-u)),
    "clip": lambda u: u + jnp.clip(-2 * u, 0) / 2 + tail(jnp.maximum(u, -u)),
    "one maximum": lambda u: (u + (size := jnp.maximum(u, -u))) / 2 + tail(size),
    "where": lambda u: jnp.where(u > 0, u, 0) + tail(abs(u)),
    "indicator": lambda u: u * (u >= 0) - jnp.log(jax.nn.sigmoid(abs(u))),
    "relu": lambda u: jax.nn.relu(u) + tail(jax.nn.relu(u) + jax.nn.relu(-u)),
    "sign": lambda u: jnp.maximum(u, 0) + jnp.log1p(jnp.exp(-jnp.sign(u) * u)),
}
COUNTS = pd.DataFrame({"plate": np.arange(12), "k": [3.0, 0, 6, 3, 1, 5, 3, 2, 6, 0, 3, 4]})


@pytest.mark.parametrize("spelling", SOFTPLUS)
def test_values_stay_and_derivatives_are_true(spelling):
    with jax.enable_x64():
        program = with_consistent_ties(flatten(jax.make_jaxpr(SOFTPLUS[spelling])(np.float64(0)))[0], [0])
        function, points = lambda u: program.run([u])[0], np.array([0, -0.0, -2, 3, np.nan])
        assert_array_equal(jax.vmap(function)(points), SOFTPLUS[spelling](points))
        derivatives = jax.jit(lambda u: [jax.grad(function)(u), jax.grad(jax.grad(function))(u)])(0.0)
    assert_allclose(derivatives, [0.5, 0.25], rtol=1e-12)


@pytest.mark.parametrize("spelling", ["maximum", "relu", "sign"])
def test_modes_at_the_tie(spelling):
    softplus, init = SOFTPLUS[spelling], {"sd": positive(1.0), "u": latent(np.zeros(12))}
    expected = jaxmle.glmm("cbind(k, 6 - k) ~ 0 + (1 | plate)", COUNTS, "binomial").fit(quadrature=1)
    binomial = lambda p, d: d["k"] * p["u"] - 6 * softplus(p["u"])
    joint = lambda p, d: binomial(p, d).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()
    by_hand = jaxmle.fit(joint, init, COUNTS, quadrature=1)
    by_formula = jaxmle.fit(binomial, {"u": predictor("~ 0 + (1 | plate)", 0.0)}, COUNTS, quadrature=1)
    assert_allclose(by_hand.params["sd"] ** 2, np.squeeze(expected.random_cov["plate"]), rtol=1e-5)
    assert_allclose(by_formula.loglik, by_hand.loglik, rtol=1e-9)


def test_a_maximum_at_a_tie_of_two_parameters():
    def loglik(p, wins):
        return wins * p[0] + (1 - wins) * p[1] - jnp.maximum(p[0], p[1]) - tail(abs(p[1] - p[0]))

    fit = jaxmle.fit(loglik, np.zeros(2), np.array([0.0, 1, 1, 0]), penalty=lambda p: p @ p / 2)
    assert fit.status == "interior"
    assert_allclose(fit.cov, np.linalg.inv([[2, -1], [-1, 2]]), rtol=1e-9)


def test_a_maximum_where_only_the_curvature_jumps():
    """Each side of zero has its own scale, and the data sit exactly there."""
    loglik = lambda shift, y: norm.logpdf(y, shift * jnp.where(shift > 0, 2.0, 1.0))
    fit = jaxmle.fit(loglik, 0.0, np.array([-1.0, 1.0]))
    assert abs(fit.params) < 1e-7
    assert_allclose(fit.loglik, -1 - np.log(2 * np.pi), rtol=1e-12)
