"""Special functions against mpmath and against XLA's own primitives."""

import jax
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from scipy.special import gammaincc

from jaxmle.numerics import elementary, special
from jaxmle.numerics.incomplete import log_beta_tails, log_gamma_tails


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


@pytest.mark.parametrize(
    ("function", "exact", "points"),
    [
        (elementary.softplus, lambda x: mp.log1p(mp.exp(x)), [-60, -1, 1e-3, 2, 45]),
        (elementary.exp_remainder, lambda x: mp.expm1(x) - x, [-60, -0.126, -1e-20, 0.124, 30]),
        (elementary.log1p_ratio, lambda x: mp.log1p(x) / x, [-0.999, -0.124, 1e-20, 0.126, 1e6]),
        (elementary.expm1_ratio, lambda x: mp.expm1(x) / x, [-30, -0.99, 1e-20, 1.01, 30]),
        (elementary.log1mexp, lambda x: mp.log(-mp.expm1(x)), [-60, -0.7, -0.6, -1e-3, -1e-20]),
        (elementary.log_cloglog, lambda x: mp.log(-mp.expm1(-mp.exp(x))), [-60, -3.01, -2.98, 0.5, 4]),
        (elementary.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [-1e6, -12.1, -5, 0.1, 9]),
        (
            special.stirling_error,
            lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
            [1e-20, 0.5, 7.9, 8.1, 1e20],
        ),
    ],
)
def test_derivatives_keep_their_relative_accuracy(function, exact, points):
    def orders(x):
        derivative, values = function, []
        for _ in range(4):
            values.append(derivative(x))
            derivative = jax.grad(derivative)
        return values

    with mp.workdps(100):
        expected = [[float(mp.diff(exact, x, order)) for x in points] for order in range(4)]
    actual = jax.jit(jax.vmap(orders))(np.array(points, float))
    np.testing.assert_allclose(actual[:3], expected[:3], rtol=1e-11)
    np.testing.assert_allclose(actual[3], expected[3], rtol=1e-9, atol=1e-15)


def test_tails_at_large_shapes():
    shape, z = np.meshgrid([1e3, 1e5, 1e9], [-4, -1, 0, 0.01, 1, 6])
    x = shape + z * np.sqrt(shape)
    np.testing.assert_allclose(np.exp(log_gamma_tails(shape, np.log(x))[1]), gammaincc(shape, x), rtol=1e-8)
    x = 0.25 + z * np.sqrt(3 / 64 / shape)
    below = log_beta_tails(shape, 3 * shape, np.log(x / (1 - x)))[0]

    @np.vectorize
    def by_quadrature(a, x):  # At the largest shape, some versions of SciPy's `betainc` keep only seven digits.
        a, sd = mp.mpf(a), np.sqrt(3 / 64 / a)
        log_beta = mp.loggamma(a) + mp.loggamma(3 * a) - mp.loggamma(4 * a)
        density = lambda t: mp.exp((a - 1) * mp.log(t) + (3 * a - 1) * mp.log1p(-t) - log_beta)
        return float(mp.quad(density, np.linspace(0.25 - 12 * sd, x, 5), method="gauss-legendre"))

    np.testing.assert_allclose(np.exp(below), by_quadrature(shape, x), rtol=1e-8)
