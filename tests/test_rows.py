"""The proof that rows do not interact. Whatever it accepts must give each row the value that it has alone."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from likelihoods import close
from row_steps import REFUSED, ROW_BY_ROW, covariate, random_steps

import jaxmle
from jaxmle.objective.likelihood import Likelihood
from jaxmle.problem.parameters import read_init
from jaxmle.tracing.lengths import may_read_lengths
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


def is_proved(names):
    """For 300 rows, chunks of 256, and groups of a few sizes."""
    layout, _ = read_init(0.0, None, np.float64)
    likelihood = Likelihood(lambda b, d: b * covariate(names, d), layout, lambda d: dict(zip("xg", d, strict=True)))
    with jax.enable_x64():
        traced = likelihood.trace([np.zeros(300), np.zeros(300, int)])
        try:
            likelihood.require_same_at(likelihood.resize(traced, 256, any_length=True), [2, 33, 69, 160])
        except InteractionError:
            return False
    return True


@pytest.mark.parametrize("name", [name for name in REFUSED if name != "single"])
def test_a_step_that_reads_other_rows_or_positions_or_the_length(name):
    assert not is_proved([name])


def test_steps_that_keep_rows_apart():
    assert is_proved(ROW_BY_ROW)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_the_proof_of_a_random_formula(seed):
    names = random_steps(seed, 3)
    assert is_proved(names) == ({*ROW_BY_ROW, "single"} >= set(names))


def test_what_counts_as_reading_a_length():
    count, size, x = len, np.size, jax.ShapeDtypeStruct((5, 2), np.float32)
    for function, reads in [
        (lambda x: stats.norm.logpdf(jnp.ones_like(x) * x).sum(1), False),
        (lambda x: x / count(x), True),
        (lambda x: x / size(x), True),
        (lambda x: jax.lax.fori_loop(0, 2, lambda _, v: v / v.shape[0], x), True),
    ]:
        assert may_read_lengths(lambda function=function: jax.make_jaxpr(function)(x)) == reads
    assert sys.getprofile() is None


def test_groups_of_many_sizes_take_few_traces():
    sizes, seen = np.arange(2, 60), set()
    y = RNG.normal(size=sizes.sum())
    fits = jaxmle.fit_many(lambda m, y: seen.add(str(y)) or -((y - m) ** 2), 0.0, y, by=sizes.repeat(sizes))
    close(fits.params, [group.mean() for group in np.split(y, sizes.cumsum()[:-1])])
    assert len(seen) <= 5


@pytest.mark.parametrize("unit", [lambda y: 2.0 if len(y) == 1 else 1.0, lambda y: jnp.squeeze(y)[:, None][:, 0] ** 0])
def test_a_predictor_where_one_row_is_a_special_case(unit):
    loglik = lambda p, d: stats.norm.logpdf(d["y"], p["m"] * unit(d["y"]))
    fit = jaxmle.fit(loglik, {"m": jaxmle.predictor("~ 1", 0.0)}, {"y": X[:, 0]})
    close(fit.table()[["estimate", "stderr"]].iloc[0], [X[:, 0].mean(), 6**-0.5])


def test_a_stream_is_refused_if_its_whole_length_would_matter():
    loglik = lambda m, y: stats.norm.logpdf(y, m, 1.0 if len(y) < 5000 else 2.0)
    with pytest.raises(ValueError, match="same at any number of rows"):
        jaxmle.fit(loglik, 0.0, jaxmle.stream(lambda: [X[:, 0]] * 1000))


@pytest.mark.parametrize("dtype", [np.int8, bool, np.float32])
def test_a_design_of_any_type(dtype):
    design = np.eye(3, dtype=dtype)[np.arange(6) % 3]
    fit = jaxmle.fit(lambda b, y: stats.norm.logpdf(y, design @ b), np.zeros(3), X[:, 0])
    close(fit.params, X[:, 0].reshape(2, 3).mean(0))
