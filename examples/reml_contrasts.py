"""REML two ways: integrating out the fixed effects equals ML on the contrasts that they cannot affect."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal, norm

import jaxmle

# A straight line whose scatter grows with x.
x = np.linspace(1, 10, 30)
X = np.column_stack([np.ones_like(x), x])
y = 2 + 3 * x + np.random.default_rng(1).normal(0, 0.5 * x**0.8)


def spread(params):
    return params["sigma"] * x ** params["power"]


def full(params, y):
    return norm.logpdf(y, X @ params["beta"], spread(params))


# The columns of K span what is orthogonal to X, so K'y has mean zero whatever beta is.
K = np.linalg.qr(X, mode="complete")[0][:, 2:]


def of_contrasts(params, contrasts):
    return multivariate_normal.logpdf(contrasts, jnp.zeros_like(contrasts), (K.T * spread(params) ** 2) @ K)


init = {"sigma": jaxmle.positive(1.0), "power": 0.0}
integrated = jaxmle.fit(full, init | {"beta": np.zeros(2)}, y, reml="beta")
contrasted = jaxmle.fit(of_contrasts, init, K.T @ y)

print(integrated.summary(), contrasted.summary(), sep="\n\n")
np.testing.assert_allclose(integrated.table().loc[list(init)], contrasted.table(), rtol=1e-5)

constant = np.linalg.slogdet(X.T @ X)[1] / 2
print(
    f"\nThe log-likelihoods differ by {contrasted.loglik - integrated.loglik:.6f} = log det(X'X) / 2 = {constant:.6f}"
)
