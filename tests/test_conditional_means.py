"""`derive(bias_correct=True)` against closed forms, the formula in dense algebra, and TMB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fit_kinds import KINDS, counts, counts_start, table
from jax.scipy.stats import norm, poisson

import jaxmle
from jaxmle import latent, positive

SIDE = 12


def lattice(p, y):
    u = p["u"]
    steps = jnp.square(jnp.diff(u, axis=0)).sum() + jnp.square(jnp.diff(u, axis=1)).sum() + 0.3 * jnp.square(u).sum()
    return -steps / (2 * p["sd"] ** 2) - u.size * jnp.log(p["sd"]) + poisson.logpmf(y, jnp.exp(p["mu"] + u)).sum()


def lattice_counts():
    i, j = np.indices((SIDE, SIDE))
    return np.floor(np.exp(0.4 + np.sin(i / 2) + np.cos(j / 3)) * ((7 * i + 3 * j * j) % 5) / 2)


@pytest.fixture(scope="module")
def fit():
    return jaxmle.fit(lattice, {"mu": 0.0, "sd": positive(1.0), "u": latent(np.zeros((SIDE, SIDE)))}, lattice_counts())


def total(p):
    return jnp.exp(p["mu"] + p["u"]).sum()


def test_a_spatial_model_against_tmb(fit):
    """TMB's sdreport(obj, bias.correct = TRUE), with ADREPORT of the total, its logarithm and the first cell's rate."""
    found = fit.derive(lambda p: [total(p), jnp.log(total(p)), jnp.exp(p["mu"] + p["u"][0, 0])], bias_correct=True)
    np.testing.assert_allclose(found["estimate"], [272.0, 5.6040649125, 0.9524396103], 1e-5)
    np.testing.assert_allclose(found["stderr"], [16.41020497, 0.06094994911, 0.7279807474], 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: p["u"][0] * p["u"][-1],  # pairs that the model does not tie
        lambda p: jnp.exp(p["u"][:6]).sum() / jnp.exp(p["u"]).sum(),
        lambda p: jnp.tanh(jnp.cumsum(p["u"].ravel()) / 9).mean(),  # no structure at all
    ],
)
def test_the_formula_in_dense_algebra(fit, function):
    at = lambda u: fit.params | {"u": u.reshape(SIDE, SIDE)}
    f, information = lambda u: function(at(u)), jax.hessian(lambda u: -lattice(at(u), lattice_counts()))

    @jax.jit
    def mean(u):
        cov = jnp.linalg.inv(information(u))
        shift = -cov @ (cov.diagonal() * jnp.exp(fit.params["mu"] + u)) / 2
        return f(u) + (jax.hessian(f)(u) * cov).sum((-2, -1)) / 2 + jax.jvp(f, (u,), (shift,))[1]

    with jax.enable_x64():
        expected = np.ravel(mean(fit.params["u"].ravel()))
    np.testing.assert_allclose(fit.derive(function, bias_correct=True)["estimate"], expected, 1e-7)


def test_a_square_is_exact_in_each_of_many_gaussian_fits():
    joint = lambda p, y: norm.logpdf(y, p["u"], 1.0).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()
    y = np.random.default_rng(0).normal(0, 2, (2, 3))
    fits = jaxmle.fit_many(joint, {"sd": positive(1.0), "u": latent(np.zeros(3))}, y + 2)
    found = fits.derive(lambda p: p["u"] ** 2, bias_correct=True)["estimate"]
    np.testing.assert_allclose(found, np.ravel(fits.params["u"] ** 2 + fits.stderr["u"] ** 2), 1e-8)


def test_latents_beside_a_formula():
    data, rates = table(0), lambda p: jnp.exp(p["u"])
    plain, beside = KINDS["latent"](data), jaxmle.fit(counts, counts_start() | {"a": jaxmle.predictor("~ 1")}, data)
    np.testing.assert_allclose(*(fit.derive(rates, bias_correct=True) for fit in (plain, beside)), 1e-5)
    assert plain.derive(lambda p: p["tau"] ** 2, bias_correct=True).equals(plain.derive(lambda p: p["tau"] ** 2))
