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


def walk(size, order, weights=1.0):
    differences = sparse.eye_array(size, format="csr")
    for _ in range(order):
        differences = differences[1:] - differences[:-1]
    return differences.T @ sparse.diags_array(weights * np.ones(size - order)) @ differences


def uneven_walk(size):
    """Second differences at uneven times, which say nothing of a line in those."""
    times = np.cumsum(np.random.default_rng(0).uniform(0.2, 1, size))
    bends = np.diff(np.diff(np.eye(size), axis=0) / np.diff(times)[:, None], axis=0)
    return sparse.csr_array(bends.T @ bends)


SEASONS = sparse.diags_array([1.0] * 4, offsets=range(4), shape=(17, 20))
PLATE = sparse.kronsum(walk(7, 2), walk(6, 2)) + 2 * sparse.kron(walk(6, 1), walk(7, 1))
DEGREES = sparse.diags_array(LATTICE.diagonal())
INTRINSIC = {
    "second order": ([walk(30, 2)], 2),
    "third order, weighted": ([walk(30, 3, np.linspace(1, 4, 27))], 3),
    "uneven times": ([uneven_walk(30)], 2),
    "seasons": ([SEASONS.T @ SEASONS], 3),
    "thin plate": ([PLATE], 3),
    "each axis": ([sparse.kron(walk(6, 2), sparse.eye_array(7)), sparse.kron(sparse.eye_array(6), walk(7, 2))], 4),
    "space by time": ([sparse.kron(walk(5, 2), LATTICE)], 2 * 49 + 3),
    "islands": ([sparse.block_diag([walk(9, 2), [[0.0]], LATTICE, PLATE, [[2.0]], LATTICE @ LATTICE])], 8),
    "two orders": ([walk(30, 2), walk(30, 1)], 1),
    "one node tied": ([walk(30, 2), sparse.diags_array(1.0 * (np.arange(30) == 4))], 1),
    "an indefinite term": ([walk(30, 2), -0.2 * walk(30, 2, np.cos(np.arange(28)))], 2),
    "a proper autoregression": ([DEGREES, 0.3 * (LATTICE - DEGREES)], 0),
    "nearly intrinsic": ([walk(30, 2) + 1e-7 * sparse.eye_array(30)], 0),
}


@pytest.mark.parametrize(("matrices", "nullity"), INTRINSIC.values(), ids=INTRINSIC)
def test_a_null_space_of_any_dimension(matrices, nullity):
    weights = np.array([3.0, 0.7])[: len(matrices)]
    dense = sum(weight * matrix.toarray() for weight, matrix in zip(weights, matrices, strict=True))
    u, values = np.random.default_rng(1).normal(size=len(dense)), np.linalg.eigvalsh(dense)
    assert (values < 1e-11).sum() == nullity
    expected = (np.log(values[nullity:] / 2 / np.pi).sum() - u @ dense @ u) / 2
    close(jaxmle.gmrf(matrices).logpdf(u, weights), expected, 1e-8)


@pytest.mark.parametrize(("size", "is_shuffled"), [(100_000, False), (2500, True)])
def test_a_long_walk_has_the_density_of_its_second_differences(size, is_shuffled):
    rng = np.random.default_rng(0)
    order = rng.permutation(size) if is_shuffled else np.arange(size)
    u, field = np.sin(np.arange(size) / 50) + 100, jaxmle.gmrf(walk(size, 2).tocsr()[order][:, order])
    volume = np.log(size**2 * (size**2 - 1) / 12) / 2
    expected = stats.norm.logpdf(np.diff(u, 2), 0, 1e-3).sum() + volume
    np.testing.assert_allclose(field.logpdf(u[order], 1e6), expected, rtol=0, atol=1e-3)


def test_a_rank_that_rounding_hides_is_refused():
    with pytest.raises(ValueError, match="rank is unknown"):
        jaxmle.gmrf(sparse.block_diag([walk(2000, 3), walk(5, 3)]))
