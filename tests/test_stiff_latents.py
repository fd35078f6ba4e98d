"""Smooth trends whose information is so ill-conditioned that the marginal likelihood has few digits."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle
from jaxmle import latent, positive


def fit_trend(y, order):
    def joint(p, y):
        return norm.logpdf(y, p["u"], p["noise"]).sum() + norm.logpdf(jnp.diff(p["u"], order), 0, p["step"]).sum()

    return jaxmle.fit(joint, {"noise": positive(1.0), "step": positive(1.0), "u": latent(np.zeros(len(y)))}, y)


def marginal(y, order):
    """The log-likelihood of the logs of both scales. Singular vectors of the differences lose half as many digits."""
    _, lengths, axes = np.linalg.svd(np.diff(np.eye(len(y)), order, axis=0), full_matrices=False)
    rotated = lengths * (axes @ y)

    def loglik(z):
        variances = np.exp(2 * z[0]) * lengths**2 + np.exp(2 * z[1])
        return -(np.log(2 * np.pi * variances) + rotated**2 / variances).sum() / 2

    return loglik


def wave(size):
    return np.cos(np.linspace(0, 7, size)) + np.random.default_rng(size).normal(size=size)


@pytest.mark.parametrize(("size", "order"), [(500, 3), (640, 3)])
def test_a_maximum_under_rounding_errors(size, order):
    fit, loglik = fit_trend(y := wave(size), order), marginal(y, order)
    best = optimize.minimize(lambda z: -loglik(z), [0, -12], method="Nelder-Mead", tol=1e-7)
    bend = sum(weight * loglik(best.x + np.array([0, 0.01 * k])) for k, weight in ((-1, -1), (0, 2), (1, -1))) / 1e-4
    assert fit.status == "interior"
    assert_allclose(np.log([fit.params["noise"], fit.params["step"]]), best.x, atol=5e-3)
    assert_allclose(fit.loglik, -best.fun, atol=5e-3)
    assert_allclose(fit.stderr["step"] / fit.params["step"], bend**-0.5, rtol=0.05)


def test_a_prior_too_stiff_for_double_precision_is_named():
    with pytest.raises(jaxmle.FitError, match="rounding hides"):
        fit_trend(wave(600), 4)


@pytest.mark.parametrize(("size", "seed"), [(2500, 3), (300, 0)])
def test_a_straight_line_is_on_the_edge(size, seed):
    """There the second differences are those of the noise alone, whose determinant is known.

    The first line's climb ends where rounding blurs its height, and the second's where rounding fakes a rise.
    """
    x = np.linspace(0, 1, size)
    fit = fit_trend(y := x + np.random.default_rng(seed).normal(size=size), 2)
    variance = np.polyfit(x, y, 1, full=True)[1][0] / (size - 2)
    limit = -((size - 2) * (np.log(2 * np.pi * variance) + 1) + np.log(size**2 * (size**2 - 1) / 12)) / 2
    assert fit.status == "boundary" and fit.params["step"] == 0
    assert_allclose(fit.params["noise"] ** 2, variance, rtol=1e-3)
    assert_allclose(fit.loglik, limit, atol=0.01)  # The condition number near the edge is 1e13.
