"""The proof that rows do not interact. Whatever it accepts must give each row the value that it has alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from likelihoods import close

from jaxmle.objective.likelihood import Likelihood
from jaxmle.problem.parameters import read_init
from jaxmle.tracing.rows import InteractionError

RNG = np.random.default_rng(0)
X, LABELS, BETA = RNG.normal(size=(6, 3)), RNG.integers(3, size=6), RNG.normal(size=3)

APART = [
    lambda b, X, g: jnp.logaddexp(0, X @ b) + b @ X.T,
    lambda b, X, g: jax.nn.log_softmax(X * b)[jnp.arange(len(X)), g],
    lambda b, X, g: jnp.take_along_axis(jnp.cumsum(X * b, 1), g[:, None], 1)[:, 0] + b[g],
    lambda b, X, g: stats.multivariate_normal.logpdf(X, b, jnp.eye(3) + jnp.outer(b, b)),
    lambda b, X, g: jax.nn.logsumexp(jnp.stack([X[:, 0] * b[0], X[:, -1]]), 0) + stats.norm.logcdf(X[:, 1]),
    lambda b, X, g: jax.vmap(lambda x: jax.lax.scan(lambda c, v: (c * b[0] + v, None), 0.0, x)[0])(X),
    lambda b, X, g: (jax.nn.one_hot(g, 3) * jnp.sort(X, 1) * b).at[:, 0].set(1.0),
    lambda b, X, g: jax.vmap(lambda x: jnp.linalg.solve(jnp.eye(3) + jnp.outer(x, x), b) @ b)(X),
    lambda b, X, g: stats.nbinom.logpmf(g, 2 + b[0] ** 2, jax.nn.sigmoid(X @ b)) + stats.t.logpdf(X[:, 0], 4.0),
]
INTERACTING = [
    lambda b, X, g: (X - X.mean(0)) @ b,
    lambda b, X, g: jnp.roll(X, 1, 0) @ b,
    lambda b, X, g: (X @ b)[::-1] * g,
    lambda b, X, g: jnp.cumsum(X @ b),
    lambda b, X, g: jnp.sort(X @ b),
    lambda b, X, g: jnp.pad(X @ b, (1, 0))[:-1],
    lambda b, X, g: jnp.arange(len(X)) * b[0] + g,
    lambda b, X, g: X[g] @ b,
    lambda b, X, g: X[jnp.arange(len(X)) - 1, g] * b[0],
    lambda b, X, g: X[np.arange(len(X))[::-1]] @ b,
    lambda b, X, g: (X @ b).at[0].set(0.0),
    lambda b, X, g: jax.lax.dynamic_update_slice(X @ b, b[:1], (0,)),
    lambda b, X, g: X.reshape(3, -1).T @ b,
    lambda b, X, g: X @ b / len(X),
    lambda b, X, g: X @ b + np.linspace(0, 1, 6),
    lambda b, X, g: X @ b * (X[0, 0] if len(X) > 4 else 1),
    lambda b, X, g: jax.lax.scan(lambda c, v: (c + v, c), 0.0, X @ b)[1],
    lambda b, X, g: jax.ops.segment_sum(X @ b, g, 3)[g],
    lambda b, X, g: X @ b + jax.random.normal(jax.random.key(0), g.shape),
    lambda b, X, g: (X @ b).sum() + b @ b,
]


def resized(function, rows):
    layout, settings = read_init(BETA, None, np.float64)
    likelihood = Likelihood(lambda b, data: function(b, *data), layout, tuple)
    return likelihood.resize(likelihood.trace([X, LABELS]), rows, any_length=True), settings


@pytest.mark.parametrize("function", APART)
def test_rows_that_stay_apart(function):
    with jax.enable_x64():
        traced, settings = resized(function, 2)
        run = jax.jit(lambda *data: traced.terms.program.run([BETA, *traced.inputs(settings, data)])[0])
        close(run(X[[4, 1]], LABELS[[4, 1]]), jax.jit(function)(BETA, X.view(), LABELS.view())[np.array([4, 1])])


@pytest.mark.parametrize("function", INTERACTING)
def test_rows_that_interact(function):
    with jax.enable_x64(), pytest.raises(InteractionError):
        resized(function, 4)
