"""`gmrf` against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from likelihoods import close
from scipy import sparse, stats
from scipy.optimize import minimize

import jaxmle

STEPS = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(6, 7))
LATTICE, EYE = sparse.kronsum(STEPS.T @ STEPS, STEPS.T @ STEPS), sparse.eye_array(49)
U = np.random.default_rng(0).normal(size=49)


def test_the_density_and_its_derivatives():
    field, weights = jaxmle.gmrf([LATTICE, EYE]), np.array([2.0, 0.3])
    dense = np.array([LATTICE.toarray(), np.eye(49)])
    cov = np.linalg.inv(np.tensordot(weights, dense, 1))
    close(field.logpdf(U, weights), stats.multivariate_normal(cov=cov).logpdf(U))
    with jax.enable_x64():
        hessian = jax.jit(jax.hessian(lambda w: field.logpdf(U, w)))(weights)
        batch = jax.jit(jax.vmap(lambda w: field.logpdf(U, w)))(np.array([weights, [1.0, -1.0]]))
    close(hessian, -np.einsum("iab,jba->ij", cov @ dense, cov @ dense) / 2)
    assert np.isclose(batch[0], field.logpdf(U, weights)) and np.isnan(batch[1])


def test_an_intrinsic_field_has_the_density_of_its_differences():
    parts = sparse.block_diag([LATTICE, STEPS.T @ STEPS])
    u, values = np.r_[U, U[:7]], np.linalg.eigvalsh(3 * parts.toarray())[2:]
    close(jaxmle.gmrf(parts).logpdf(u, 3.0), (np.log(values / 2 / np.pi).sum() - 3 * u @ parts @ u) / 2)


def test_a_fit_equals_the_dense_one():
    field = jaxmle.gmrf([LATTICE, EYE])
    y = np.linalg.cholesky(np.linalg.inv((LATTICE + 0.1 * EYE).toarray()) + 0.04 * np.eye(49)) @ U
    loglik = lambda p, y: norm.logpdf(y, p["u"], 0.2).sum() + field.logpdf(p["u"], jnp.asarray(p["w"]))
    fit = jaxmle.fit(loglik, {"w": jaxmle.positive([1.0, 1.0]), "u": jaxmle.latent(np.zeros(49))}, y)
    cov = lambda z: np.linalg.inv((np.exp(z[0]) * LATTICE + np.exp(z[1]) * EYE).toarray()) + 0.04 * np.eye(49)
    close(fit.loglik, -minimize(lambda z: -stats.multivariate_normal(cov=cov(z)).logpdf(y), [0, -1]).fun)


@pytest.mark.parametrize(
    ("matrices", "cause"),
    [
        ([sparse.tril(LATTICE)], r"not symmetric.*\[0, 1\]"),
        ([LATTICE, STEPS.T @ STEPS], "one size"),
        ([STEPS], "square"),
    ],
)
def test_refusals(matrices, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmle.gmrf(matrices)
