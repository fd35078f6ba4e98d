"""JAX's own functions inside a log-likelihood, against NumPy's and SciPy's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy import special
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import brentq, minimize_scalar

import jaxmle
from jaxmle.tracing.program import flatten
from jaxmle.tracing.substitutes import apply

RNG = np.random.default_rng(5)
X, EDGES = RNG.normal(size=16), np.array([-0.8, 0, 0.4, 0.9])
# Each scatters past the end of an array on purpose. JAX needs a size where NumPy's result is cut afterwards.
DROPPING = {
    "repeat": lambda xp, x: xp.repeat(x[:4], np.array([0, 3, 2, 0])),
    "histogram": lambda xp, x: xp.histogram(x, EDGES, weights=x)[0],
    "tril_indices": lambda xp, x: x.reshape(4, 4)[xp.tril_indices(4, -1)],
    "insert": lambda xp, x: xp.insert(x, np.array([16, 2]), 1.0),
    "nonzero": lambda xp, x: x[np.nonzero(x > 0)[0][:3] if xp is np else jnp.nonzero(x > 0, size=3)[0]],
    "unique": lambda xp, x: np.unique(x)[:3] if xp is np else jnp.unique(x, size=3),
}


@pytest.mark.parametrize("name", DROPPING)
def test_what_jax_drops_on_purpose_is_no_bad_index(name):
    x = DROPPING[name](np, X)
    y = 1.5 * x + np.cos(np.arange(len(x)))
    fit = jaxmle.fit(lambda b, x: norm.logpdf(y, b * DROPPING[name](jnp, x)), 0.0, X)
    assert_allclose(fit.params, x @ y / (x @ x))


def test_a_histogram_beside_a_singular_value():
    """The likelihood is traced a second time here, from its operations and without JAX's functions."""
    counts, dose = np.histogram(X, EDGES)[0], np.array([0, 1, 4.0])
    fit = jaxmle.fit(lambda b, x: norm.logpdf(jnp.histogram(x, EDGES)[0], jnp.sqrt(b * dose)), jaxmle.positive(1.0), X)
    assert_allclose(fit.params, (counts @ dose**0.5 / dose.sum()) ** 2, rtol=1e-6)


def test_a_label_past_the_length_of_bincount_is_still_refused():
    with pytest.raises(ValueError, match=r"Index 3 .* out of range"):
        jaxmle.fit(lambda b, k: norm.logpdf(jnp.bincount(k, length=3), b), 0.0, np.array([0, 1, 3, 2, 1]))


def test_a_choice_among_more_cases_than_numpy_takes():
    levels, k = RNG.normal(size=130), RNG.integers(130, size=60)
    y = levels[k] + RNG.normal(size=60)
    loglik = lambda b, d: norm.logpdf(d["y"], b + lax.select_n(d["k"], *(jnp.full(d["k"].shape, v) for v in levels)))
    assert_allclose(jaxmle.fit(loglik, 0.0, {"y": y, "k": k}).params, (y - levels[k]).mean())


@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc"])
def test_tails_at_the_edges_of_their_domains(name):
    values = [-1, 0, 0.3, 1, 2.5, np.inf, np.nan]
    grid = np.array(list(itertools.product(values, repeat=2 + (name == "betainc")))).T
    if name == "betainc":  # Older versions of SciPy have no limits in the shapes.
        a, b, x = grid = grid[:, (grid[2] == 0.3) & (grid[:2] >= 0).all(0)]
        is_limit = np.isin(grid[:2], [0, np.inf]).any(0)
        expected = np.where(is_limit, np.where(a == b, np.nan, a < b), scipy.special.betainc(a, b, x))
    else:
        expected = np.where((grid >= 0).all(0), getattr(scipy.special, name)(*grid), np.nan)
    with jax.enable_x64():
        program = flatten(jax.make_jaxpr(getattr(special, name))(*grid))[0]
        assert_allclose(jax.jit(lambda *grid: program.run(grid, apply)[0])(*grid), expected, rtol=1e-10)


def test_the_shape_of_a_tail_inside_a_loop():
    times = np.array([0.5, 1.2, 3.0, 2.2])
    loglik = lambda a, t: lax.map(lambda t: jnp.log(special.gammainc(a, t + 1) - special.gammainc(a, t)), t)
    best = minimize_scalar(lambda a: -np.log(stats.gamma.cdf(times + 1, a) - stats.gamma.cdf(times, a)).sum(), (1, 3))
    assert_allclose(jaxmle.fit(loglik, jaxmle.positive(1.0), times).params, best.x, rtol=1e-6)


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("is_loop", [False, True])
def test_whole_powers_of_a_start_at_zero(dtype, is_loop):
    lags, y = np.arange(5), np.array([1.1, -0.6, 0.3, -0.1, 0.1])

    def loglik(rho, lags):
        return norm.logpdf(y, lax.map(lambda lag: rho**lag, lags) if is_loop else rho**lags)

    root = brentq(lambda rho: (y - rho**lags) @ (lags * rho ** (lags - 1)), -0.9, -0.1)
    assert_allclose(jaxmle.fit(loglik, 0.0, lags.astype(dtype)).params, root, rtol=1e-6)


def test_a_power_whose_exponent_is_a_parameter_at_zero():
    function = lambda z: z[0] ** z[1]
    with jax.enable_x64():
        program = flatten(jax.make_jaxpr(function)(at := np.array([2.0, 0])))[0]
        hessian = jax.jit(jax.hessian(lambda z: program.run([z], apply)[0]))(at)
    assert_allclose(hessian, [[0, 0.5], [0.5, np.log(2) ** 2]])


@pytest.mark.parametrize("curve", [lambda b, dose: special.entr(b * dose), lambda b, dose: jnp.arctan2(b * dose, dose)])
def test_a_function_with_no_slope_at_a_dose_of_zero(curve):
    dose = np.arange(4.0)
    fit = jaxmle.fit(lambda b, y: norm.logpdf(y, curve(b, dose)), jaxmle.positive(1.0), np.asarray(curve(1.2, dose)))
    assert_allclose(fit.params, 1.2, rtol=1e-5)
