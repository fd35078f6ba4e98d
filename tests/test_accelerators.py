"""The schedules for accelerators, selected on the CPU, give the CPU's answers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.policy import Policy, using_policy
from jaxmle.running import passes, schedule

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(40_000), rng.normal(size=(40_000, 2))])
ROWS = {"X": X, "y": 1.0 * (rng.logistic(size=len(X)) < X @ [0.5, -1, 0.3])}
TABLE = pd.DataFrame({"y": ROWS["y"], "a": X[:, 1], "b": X[:, 2], "g": np.arange(len(X)) % 20})
BATCHES = [{name: values[k::4] for name, values in ROWS.items()} for k in range(4)]


def logistic(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def as_accelerator(patch):
    patch.setattr("jaxmle.tracing.backend.devices", lambda: [SimpleNamespace(platform="gpu")])
    patch.setattr("jaxmle.tracing.lapack.on_cpu", lambda: True)  # The CPU's own LAPACK still runs.


JOBS = {
    "rows": lambda: jaxmle.fit(lambda p, d: logistic(p, d), np.zeros(3), ROWS),
    "stream": lambda: jaxmle.fit(lambda p, d: logistic(p, d), np.zeros(3), jaxmle.stream(lambda: iter(BATCHES))),
    "many": lambda: jaxmle.fit_many(
        lambda p, d: logistic(p, d), np.zeros(3), {"X": X.reshape(200, -1, 3), "y": ROWS["y"].reshape(200, -1)}
    ),
    "glm": lambda: jaxmle.glm("y ~ a + b", TABLE, "binomial").fit(),
    "responses": lambda: jaxmle.lmm("y ~ a + (1 | g)", TABLE[:200]).fit_many(
        X[:, 2].reshape(200, -1) + np.arange(200) % 20
    ),
}


@pytest.mark.parametrize("tier", ["loop"], indirect=True)
@pytest.mark.parametrize("name", JOBS)
def test_answers_equal_the_cpus(name, monkeypatch):
    with monkeypatch.context() as patch, using_policy(fewest_to_send=1000, accelerator_numbers=2**18):
        as_accelerator(patch)
        found = JOBS[name]()
    with using_policy(**vars(Policy())):
        expected = JOBS[name]()
    assert np.all(found.converged)
    assert_allclose(found.loglik, expected.loglik, rtol=1e-9)
    for own, other in zip(*(jax.tree.leaves((fit.params, fit.stderr)) for fit in (found, expected)), strict=True):
        assert_allclose(own, other, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("tier", ["xla"], indirect=True)
def test_chunks_follow_the_rows_and_minibatches_stay_small(monkeypatch, set_policy):
    as_accelerator(monkeypatch)
    set_policy(minibatch_rows=512)
    chunks, minibatches, chunk_rows, step = [], set(), schedule.chunk_rows, passes.minibatch_step

    def counted_step(model, optimizer, types, *rest):
        minibatches.add(types[0].shape[0])
        return step(model, optimizer, types, *rest)

    monkeypatch.setattr(schedule, "chunk_rows", lambda *given: chunks.append(chunk_rows(*given)) or chunks[-1])
    monkeypatch.setattr(passes, "minibatch_step", counted_step)
    data = jaxmle.stream(lambda: iter(BATCHES))
    assert jaxmle.fit(lambda p, d: logistic(p, d), np.zeros(3), data, optimizer=optax.adam(0.1), max_steps=20).converged
    assert 1024 <= max(chunks) <= len(X) / 4 and minibatches == {512}


def test_a_small_fit_compiles_nothing_for_the_device(monkeypatch):
    as_accelerator(monkeypatch)
    monkeypatch.setattr("jaxmle.tracing.xla.Executable.__call__", lambda *_: pytest.fail("compiled"))
    fit = jaxmle.fit(lambda p, x: -0.5 * (x - p) ** 2, 0.0, [1.0, 2.0, 6.0])
    assert fit.params == pytest.approx(3)


def test_maximize_asks_for_full_precision_in_products():
    traced = jax.make_jaxpr(lambda d: jaxmle.maximize(logistic, jnp.zeros(3), d).params)(BATCHES[0])
    assert "HIGHEST" in str(traced) and "precision=None" not in str(traced)
