"""A log-likelihood with a `scan` is differentiated on the host. JAX's own derivatives are the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.scipy.stats import norm
from loop_models import MODELS, returns, volatility_init
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.objective.terms import SumPart
from jaxmle.recurrence import stepping
from jaxmle.recurrence.objective import LoopObjective
from jaxmle.recurrence.program import loop_program
from jaxmle.running.cohorts import form_cohorts
from jaxmle.running.problem import pose
from jaxmle.running.whole import apply_to
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import Executable

ONLY = np.zeros(1, int)


def posed(loglik, init, data):
    """The terms, their inputs, a point near the start, and the loops' objective if they can be read."""
    problem = pose(loglik, init, data, None, 1, None, None, None)
    terms, inputs = problem.traced.terms, problem.arguments().inputs
    z, mapped = problem.starts[0] + np.random.default_rng(1).normal(0, 0.03, problem.layout.size), [False] * len(inputs)
    program = loop_program(terms, inputs, mapped)
    return terms, inputs, z, program and LoopObjective(program, inputs, mapped)


@double_precision()
def assert_as_jax(loglik, init, data):
    terms, inputs, z, objective = posed(loglik, init, data)
    expected = apply_to(terms, inputs, None, SumPart.derivatives, z)
    for ours, theirs in zip(objective.derivatives(ONLY, z[None]), expected, strict=True):
        assert_allclose(ours[0], theirs, rtol=1e-9, atol=1e-11 * abs(theirs).max(), equal_nan=False)


@pytest.fixture
def no_compiling(monkeypatch, tier):
    if tier is None:
        monkeypatch.setattr(Executable, "__call__", lambda *_: pytest.fail("a program was compiled"))


@pytest.mark.parametrize("name", MODELS)
def test_derivatives_are_those_of_jax(name):
    assert_as_jax(*MODELS[name](np.random.default_rng(0), 70))


def smoothed(p, y):
    return lax.scan(lambda s, y: (p[0] * jnp.tanh(s) + p[1] * y, s), p[2], y)


blunt = jax.custom_jvp(jnp.tanh)
blunt.defjvps(lambda change, result, x: change * result * x / 2)  # Not the true slope, so it shows which is used.


def rows_by_position(p, y):
    rows = y.reshape(10, 7)

    def step(q, row):
        which = (row > 0).astype(int)
        return q.at[jnp.arange(10), which].add(p[0] * (row - q[jnp.arange(10), which])), jnp.cos(q[:, 0] * p[1] + p[2])

    return lax.scan(step, jnp.zeros((10, 2)), rows.T)[1]


def mixed_series(p, y):
    sums = jax.vmap(lambda y: smoothed(p, y)[1].sum())(y.reshape(10, 7))
    return jnp.logaddexp(sums, p[0] * sums**2)


def small_matrices(p, y):
    def step(state, y):
        A = jnp.array([[0.1 * y, 2 + p[0]], [3 + state[0], p[1]]])
        root = jnp.linalg.cholesky(A @ A.T + jnp.eye(2))
        state = jnp.linalg.solve(A, state + p[2]) + jax.scipy.linalg.solve_triangular(root.T, jnp.cumsum(state)) / 9
        return jnp.tanh(state), jnp.diag(root).prod() + jnp.pad(state, 1)[::-1].max() + jax.nn.relu(state[1])

    return lax.scan(step, jnp.ones(2), y)[1]


WAYS = {
    "two offsets": lambda p, y: smoothed(p, y)[1][1:] * smoothed(p, y)[1][:-1],
    "two loops": lambda p, y: smoothed(p**2, smoothed(p, y)[1])[1] ** 2,
    "end feeds a loop": lambda p, y: smoothed(p * smoothed(p, y)[0], y)[1] ** 2,
    "single steps": lambda p, y: smoothed(p, y)[1][3] * smoothed(p, y)[1][-1] + smoothed(p, y)[0] ** 2,
    "centred": lambda p, y: (smoothed(p, y)[1] - smoothed(p, y)[1].mean()) ** 4,
    "data prepared": lambda p, y: jnp.sin(smoothed(p, jnp.sort(y) + jnp.cumsum(y)[::-1])[1]),
    "columns": lambda p, y: jnp.exp(smoothed(p, y)[1][:, None] * p),
    "padded": lambda p, y: (jnp.pad(smoothed(p, y[:-2])[1], (2, 0), constant_values=p[1]) - y) ** 2,
    "square": lambda p, y: lax.scan(lambda s, y: (p[0] * s + y, s * p**2), 1.0, y[:3])[1][-1].sum() ** 2,
    "picked after": lambda p, y: jnp.log(norm.cdf(smoothed(p, y)[1][:, None] * p))[jnp.arange(70), (y > 0) * 1],
    "custom rules": lambda p, y: norm.logcdf(lax.scan(lambda s, y: (blunt(s ** p[0]) + y**2, s), p[1], y)[1]),
    "bits of a real": lambda p, y: jnp.where(jnp.signbit(smoothed(p, y)[1]), p[0] ** 2, jax.nn.relu(p[1] * y) ** 3),
    "reshaped": lambda p, y: (smoothed(p, y)[1][:, None, None] * jnp.outer(p, p)).reshape(70, 9)[:, 5] + p[:0].sum(),
    "rows by position": rows_by_position,
    "mixed series": mixed_series,
    "small matrices": small_matrices,
}
Y = np.random.default_rng(2).normal(size=70)


@pytest.mark.parametrize("name", WAYS)
def test_ways_to_use_a_loop(name):
    assert_as_jax(WAYS[name], np.array([0.5, 0.4, 0.3]), Y)


@double_precision()
def test_series_that_interact_are_not_taken_apart():
    def loglik(p, y):
        step = lambda s, row: (p[0] * jnp.tanh(s.sum()) + p[1] * jnp.roll(s, 1) + row, (s**2).sum())
        return lax.scan(step, jnp.zeros(10), y.reshape(7, 10))[1]

    assert_as_jax(loglik, np.array([0.3, 0.2]), Y)


def test_a_loop_that_cannot_be_read_is_fitted_as_any_program_is():
    backward = lambda p, y: -((y - lax.scan(lambda s, y: (p * y, s), 0.0, y, reverse=True)[1]) ** 2)
    assert_allclose(jaxmle.fit(backward, 0.0, Y).params, Y[1:] @ Y[:-1] / (Y[1:] @ Y[1:]))


@pytest.mark.parametrize(
    "update",
    [
        lambda p, s, y: p * jnp.tanh(s) + y,  # forgets at once
        lambda p, s, y: 0.85 * s + p * jnp.sin(s) / 9 + y,  # needs more than one segment to forget
        lambda p, s, y: s + p * jnp.sin(y * s) / 1e4 + y,  # never forgets
        lambda p, s, y: 3 * jnp.tanh(s) - p * (jnp.abs(y) > 3.3) * s * 3,  # keeps its sign, but for rare events
    ],
)
@double_precision()
def test_segments_give_the_path_of_the_whole_series(update, monkeypatch):
    loglik = lambda p, y: jnp.cos(lax.scan(lambda s, y: (update(p, s, y), s), 0.3, y)[1] - y)
    _, _, z, objective = posed(loglik, 0.9, np.random.default_rng(3).normal(size=20_000))
    tried, in_segments = [], stepping.SteppedBlock._in_segments
    monkeypatch.setattr(stepping.SteppedBlock, "_in_segments", lambda *a: tried.append(in_segments(*a)) or tried[-1])
    cut = objective.derivatives(ONLY, z[None])
    monkeypatch.setattr(stepping.SteppedBlock, "_in_segments", lambda *_: (False, 0))
    for ours, whole in zip(cut, objective.derivatives(ONLY, z[None]), strict=True):
        assert_allclose(ours, whole, rtol=1e-9)
    assert tried[0][1] > 0


def test_a_long_series_in_pieces_has_the_maximum_of_least_squares(no_compiling):
    y = np.random.default_rng(4).normal(size=30_000).cumsum()
    lagged = lambda p, y: lax.scan(lambda last, y: (jnp.roll(last, 1).at[0].set(y), p @ last), jnp.zeros(6), y)[1]
    fit = jaxmle.fit(lambda p, y: norm.logpdf(y, lagged(p, y)), np.zeros(6), y)
    X = np.column_stack([np.r_[np.zeros(k), y[:-k]] for k in range(1, 7)])
    assert_allclose(fit.params, np.linalg.lstsq(X, y)[0], atol=1e-7)
    assert_allclose(fit.stderr, np.linalg.inv(X.T @ X).diagonal() ** 0.5, rtol=1e-6)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_bad_label_in_a_loop_is_refused(label):
    loglik, init, symbols = MODELS["stationary_start"](np.random.default_rng(0), 100)
    symbols[57] = label
    with pytest.raises(ValueError, match=r"index|label"):
        jaxmle.fit(loglik, init, symbols)


def test_curvature_is_right_where_a_square_underflows():
    def loglik(p, y):
        return -((p - y) ** 2) - jnp.log(1 + jnp.exp(400 + lax.scan(lambda s, y: (p, s), p, y)[1]))

    assert_allclose(jaxmle.fit(loglik, 0.0, Y).stderr, (2 * len(Y)) ** -0.5)


def long_table(sizes):
    rng = np.random.default_rng(5)
    table = pd.DataFrame(
        {"g": np.arange(len(sizes)).repeat(sizes), "y": np.concatenate([returns(rng, n) for n in sizes])}
    )
    return table.iloc[np.argsort(table.groupby("g").cumcount(), kind="stable")]  # The series are interleaved.


@pytest.mark.parametrize("name", ["garch", "egarch", "log_forward"])
def test_series_of_unequal_length_share_one_program(name, no_compiling, monkeypatch):
    loglik, init, _ = MODELS[name](np.random.default_rng(0), 10)
    table, cohorts = long_table([900, 500, 700, 501]), []
    monkeypatch.setattr("jaxmle.fitting.fit_many.form_cohorts", lambda *a: cohorts.extend(form_cohorts(*a)) or cohorts)
    fits = jaxmle.fit_many(lambda p, d: loglik(p, d["y"]), init, table, by="g")
    assert len(cohorts) == 1 and fits.converged.sum() >= 3
    for k in np.flatnonzero(fits.converged):
        alone = jaxmle.fit(loglik, init, table.y[table.g == k].to_numpy())
        assert_allclose([fits.loglik[k], fits.nobs[k]], [alone.loglik, alone.nobs], rtol=1e-9)


def test_sandwiches_and_computed_starts_of_unequal_series():
    garch, table = MODELS["garch"](np.random.default_rng(0), 10)[0], long_table([600, 450, 530])
    loglik, init = lambda p, d: garch(p, d["y"])[10:], lambda d: volatility_init() | {"mu": d["y"].mean()}
    fits = jaxmle.fit_many(loglik, init, table, by="g")
    alone = jaxmle.fit(loglik, volatility_init(), table[table.g == 1])
    assert fits.nobs[1] == 440
    assert_allclose(fits.robust().stderr["b"][1], alone.robust().stderr["b"], rtol=1e-4)


def test_a_function_that_acts_on_one_length_is_not_shared():
    def loglik(p, d):
        return norm.logpdf(d["y"] + (len(d["y"]) == 50), lax.scan(lambda s, _: (p, p), p, d["y"])[1])

    table = long_table([40, 50, 60])
    assert_allclose(
        jaxmle.fit_many(loglik, 0.0, table, by="g").params, table.groupby("g").y.mean() + np.array([0, 1, 0])
    )


def test_one_bad_series_spoils_no_other():
    loglik, init, _ = MODELS["garch"](np.random.default_rng(0), 10)
    stacked = np.array([returns(np.random.default_rng(k), 400) for k in range(3)])
    alone = jaxmle.fit(loglik, init, stacked[2])
    stacked[1, 100] = np.inf
    with pytest.warns(Warning):
        fits = jaxmle.fit_many(loglik, init, stacked)
    assert list(fits.converged) == [True, False, True]
    assert_allclose(fits.loglik[2], alone.loglik, rtol=1e-10)


def test_unequal_series_fall_back_to_their_own_programs_for_a_maximum_on_a_kink():
    loglik = lambda p, d: -abs(d["y"] - lax.scan(lambda s, _: (p, s), p, d["y"])[1])
    table = long_table([21, 31])
    assert_allclose(jaxmle.fit_many(loglik, 0.0, table, by="g").params, table.groupby("g").y.median(), atol=1e-7)
