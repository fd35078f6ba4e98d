"""A start, a bound or an origin that hinders the search changes neither the estimate nor the status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from likelihoods import SIX, close, normal
from scipy import optimize, stats

import jaxmle
from jaxmle import bounded, positive

INF = np.inf


@pytest.mark.parametrize("unit", [1.0, 1e-14])
def test_distant_bounds_cost_no_digits(unit):
    lower = np.array([-1e15, -1e15, -INF, -1e15, -100, 0, -1e40, -1e300, 0])
    upper = np.array([1e15, INF, 1e15, 100, 1e15, 1e15, 1e30, 1e300, 1e300])
    init = {"mu": bounded(np.full(9, unit), lower, upper), "sigma": positive(np.ones(9))}
    fit = jaxmle.fit(normal, init, np.tile(unit * SIX[:, None], 9))
    assert fit.status == "interior"
    close(fit.params["mu"] / unit, np.full(9, SIX.mean()), rtol=1e-9)
    close(fit.stderr["mu"] / unit, np.full(9, SIX.std() / 6**0.5))


def test_bounds_around_zero_are_reached_exactly():
    lower, upper = np.array([-0.3, -0.7, -INF, -0.1, -1e15, -3, -INF]), np.array([0.7, 0.3, 0.1, INF, 0.9, INF, 2])
    x = np.array([1, -1, 1, -1, 1, 5, -5.0])
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), bounded(np.zeros(7), lower, upper), x[None])
    assert fit.status == "boundary" and (fit.params[:5] == [0.7, -0.7, 0.1, -0.1, 0.9]).all()
    close([fit.params[5:], fit.stderr[5:]], [[5, -5], [1, 1]])
