"""Special functions against mpmath and against XLA's own primitives."""

import jax
import mpmath as mp
import numpy as np
import pytest
from jax import lax

from jaxmle.numerics import special


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(), mp.workdps(40):
        yield


@pytest.mark.parametrize("order", range(5))
def test_lgamma_and_its_derivatives(order):
    rng = np.random.default_rng(0)
    x = np.r_[np.exp(rng.uniform(-8, 8, 40)), -rng.uniform(0, 30, 15), 1e-40, -1e-40, 1, 2, 8 - 1e-9, 8, 1e40]
    function = special.lgamma
    for _ in range(order):
        function = jax.grad(function)
    exact = [float(mp.psi(order - 1, v) if order else mp.loggamma(v).real) for v in x]
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(x), exact, rtol=1e-12, atol=1e-14 * (order < 2))


def test_poles_and_extremes_match_the_primitives():
    x = np.array([-1.0, -2.0, -1e300, -0.5, 1e-150, -1e-150, 1e-300, 1e100, -np.inf, np.nan])
    np.testing.assert_allclose(special.trigamma(x), lax.polygamma(1.0, x), rtol=1e-13)
    x = np.r_[x, 1.0, 2.0, 1e300, 1e307, np.inf]
    np.testing.assert_allclose(special.lgamma(x), lax.lgamma(x), rtol=1e-13)
    np.testing.assert_allclose(special.digamma(x), lax.digamma(x), rtol=1e-13)
    assert [special.lgamma(0.0), special.digamma(0.0), special.trigamma(0.0)] == [np.inf, -np.inf, np.inf]


def test_precision_follows_the_argument():
    single = special.lgamma(np.float32([0.5, 30.0]))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, [0.5 * np.log(np.pi), 71.257038967168], rtol=1e-5)
    np.testing.assert_allclose(special.lgamma(np.array([4, 5])), np.log([6, 24]), rtol=1e-14)
