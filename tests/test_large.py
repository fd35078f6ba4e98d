"""Chunks, streams, devices and processes change the answer by rounding at most."""

import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from likelihoods import AR1_INIT, NORMAL_INIT, ar1, close, logistic, logistic_by_irls, logistic_data, normal

import jaxmle
from jaxmle.numerics import logarithm

X = np.random.default_rng(0).normal(5, 2, 3001)


def in_batches(x, sizes=(0, 1, 7, 1000), table=lambda x: x):
    return jaxmle.stream(lambda: map(table, np.split(x, sizes)))


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda X: X.astype(np.float32)])
def test_sorted_rows_and_a_rare_category(arrange):
    data = logistic_data(100_003, 14)
    order = np.argsort(data["y"])
    data = {"X": arrange(data["X"][order]), "y": data["y"][order].astype(np.int8)}
    if arrange is np.asfortranarray:
        data["X"][:, 5] = np.isin(np.arange(100_003), [3, 100_002])
    fit = jaxmle.fit(logistic, np.zeros(14), data)
    close([fit.params, fit.stderr], logistic_by_irls(data["X"].astype(float), data["y"]), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("skipped", [0, 1, 5])
def test_long_slabs_count_each_row_once_wherever_the_array_starts(skipped, set_policy):
    set_policy(slab_bytes=2**15)
    x = np.random.default_rng(0).normal(5, 2, 2**19)[skipped:]
    close(jaxmle.fit(normal, NORMAL_INIT, x).table()["estimate"], [x.mean(), x.std()], rtol=1e-10)


def test_weights_and_a_bad_row_far_down():
    data, weights = logistic_data(100_003, 14), np.random.default_rng(0).integers(3, size=100_003)
    weights[:40_000], weights[90_001] = 0, 1
    expected = logistic_by_irls(**data, weights=weights)
    data["X"][weights == 0] = np.nan
    fit = jaxmle.fit(logistic, np.zeros(14), data, freq_weights=weights)
    close([fit.params, fit.stderr], expected, rtol=1e-6, atol=1e-9)
    data["X"][90_001, 2] = np.nan
    with pytest.raises(ValueError, match=r"'X' has a missing value .* row 90001, column 2"):
        jaxmle.fit(logistic, np.zeros(14), data, freq_weights=weights)


def test_separation_and_a_boundary_in_passes():
    data = logistic_data(100_003, 14)
    data["X"][:, 5] = data["y"] * (np.arange(100_003) % 1000 == 0)
    with pytest.raises(jaxmle.FitError, match=r"values of params\[5\]\."):
        jaxmle.fit(logistic, np.zeros(14), data)
    fit = jaxmle.fit(normal, NORMAL_INIT | {"mu": jaxmle.positive(1.0)}, -np.tile(X, 20))
    assert fit.status == "boundary"
    close(fit.params["sigma"] ** 2, np.mean(X**2))


def test_a_likelihood_that_uses_the_number_of_rows():
    x = np.tile(X, 20)
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu) - 1e4 * mu**2 / (2 * len(x)), 0.0, x)
    close(fit.params, x.sum() / (len(x) + 1e4))


def test_rows_that_interact_are_evaluated_whole():
    x = np.convolve(np.tile(X, 20), np.ones(3))
    close(jaxmle.fit(ar1, AR1_INIT, x).params["phi"], np.polyfit(x[:-1], x[1:], 1)[0])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.record_batch, dict])
@pytest.mark.parametrize(("reml", "ddof"), [(None, 0), ("mu", 1)])
def test_uneven_batches_of_any_table(table, reml, ddof):
    batches = in_batches(X, table=lambda x: table({"note": ["a"] * len(x), "x": x, "count": np.full(len(x), 2)}))
    fit = jaxmle.fit(lambda p, d: normal(p, d["x"]), NORMAL_INIT, batches, reml=reml, freq_weights="count")
    close([fit.params["mu"], fit.params["sigma"], fit.nobs], [X.mean(), np.tile(X, 2).std(ddof=ddof), 6002])


def test_a_csv_whose_first_batch_looks_like_integers():
    batches = jaxmle.stream(lambda: pd.read_csv(io.StringIO("x\n1\n2\n3.5\n4.5"), chunksize=2))
    close(jaxmle.fit(lambda p, d: normal(p, d["x"]), NORMAL_INIT, batches).params["mu"], 2.75)


def test_a_reader_that_reuses_its_buffer_in_few_passes():
    x, buffer, passes = np.sort(np.tile(X, 100)).reshape(100, -1), np.empty(3001), []

    def batches():
        passes.append(1)
        for batch in x:
            buffer[:] = batch
            yield buffer

    close(jaxmle.fit(normal, NORMAL_INIT, jaxmle.stream(batches)).params["sigma"], X.std())
    assert len(passes) <= 5


def test_streams_that_are_refused():
    rng, once, holed = np.random.default_rng(0), iter([X]), np.where(np.arange(3001) == 1005, np.nan, X)
    for loglik, init, batches, cause in [
        (normal, NORMAL_INIT, jaxmle.stream(lambda: [X, rng.normal(size=9)]), "changed between passes, at batch 1"),
        (normal, NORMAL_INIT, jaxmle.stream(lambda: once), "ran dry"),
        (normal, NORMAL_INIT, jaxmle.stream(list), "empty"),
        (normal, NORMAL_INIT, in_batches(holed), "missing value .* batch 4, row 5,"),
        (normal, NORMAL_INIT, jaxmle.stream(lambda: [X, ["1", "oops"]]), "batch 1 .* 'oops' in row 1"),
        (ar1, AR1_INIT, in_batches(X, [9]), "do not interact"),
        (lambda p, x: normal(p, x - x.mean()), NORMAL_INIT, in_batches(X), "do not interact"),
        (normal, NORMAL_INIT | {"mu": jaxmle.latent(0.0)}, in_batches(X), "latent"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxmle.fit(loglik, init, batches)


def softmax(W, d):
    return jnp.take_along_axis(jax.nn.log_softmax(d["X"] @ W), d["y"][:, None], 1)[:, 0]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_model_too_wide_for_a_hessian(is_streamed):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 110)), rng.integers(20, size=400)
    data = jaxmle.stream(lambda: ({"X": X[k::2], "y": y[k::2]} for k in (0, 1))) if is_streamed else {"X": X, "y": y}
    options = {"penalty": lambda W: 10 * (W**2).sum(), "optimizer": optax.adam(0.01), "max_steps": 40}
    fit = jaxmle.fit(softmax, np.zeros((110, 20)), data, **options)
    share = np.exp(X @ fit.params)
    close(X.T @ (np.eye(20)[y] - share / share.sum(1, keepdims=True)), 20 * fit.params, atol=1e-5)
    assert fit.status == "interior" and np.isnan(fit.stderr).all() and "2,140 more" in fit.summary()
    with pytest.raises(ValueError, match=r"2,200 parameters.*at most 2,000"):
        _ = fit.cov


def test_wide_verdicts():
    rng = np.random.default_rng(0)
    y, unit = rng.normal(size=(2, 2100)), 10 ** rng.uniform(-6, 6, 2100)
    close(jaxmle.fit(lambda mu, y: norm.logpdf(y, mu * unit), np.zeros(2100), y).params * unit, y.mean(0), atol=1e-6)
    fit = jaxmle.fit(lambda mu, y: norm.logpdf(y, mu), jaxmle.positive(np.ones(2100)), y)
    assert fit.status == "boundary"
    close(fit.params, np.maximum(y.mean(0), 0), atol=1e-5)
    with pytest.raises(jaxmle.FitError, match="do not identify"):
        jaxmle.fit(lambda mu, y: norm.logpdf(y, mu - mu.mean()), np.zeros(2100), y)
    outcomes = np.where(np.arange(2100) == 7, 1, [[0], [1], [1]])
    with pytest.raises(jaxmle.FitError, match=r"values of params\[7\]\."):
        jaxmle.fit(lambda eta, y: y * eta - jnp.logaddexp(0, eta), np.zeros(2100), outcomes)


def test_the_vectorized_logarithms():
    x = np.r_[
        10 ** np.random.default_rng(0).uniform(-300, 300, 5000), np.linspace(-1.5, 2, 5001), 0, -1, np.inf, np.nan
    ]
    with jax.enable_x64(), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(logarithm.log)(x), np.log(x), rtol=5e-16)
        np.testing.assert_allclose(jax.jit(logarithm.log1p)(x), np.log1p(x), rtol=5e-16)


def test_two_processes_of_two_devices(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, str(Path(__file__).with_name("two_processes.py")), str(port)]
    reports = [tmp_path / f"{k}.json" for k in (0, 1)]
    processes = [subprocess.Popen([*command, str(k), reports[k]]) for k in (0, 1)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads(report.read_text(encoding="utf-8")) for report in reports)
    assert first["fits"] == second["fits"]
    for found in first["fits"].values():
        close(found, [X[:3000].mean(), X[:3000].std(), 3000])
    for errors in (first["errors"], second["errors"]):
        assert "missing value (NaN) in row 17" in errors[0] and "empty" in errors[1] and "do not interact" in errors[2]
    assert first["errors"][0].startswith("Process 1") and first["coins"] == 6000


def test_a_shared_table_as_long_as_a_chunk():
    rng = np.random.default_rng(0)
    data = {"y": np.tile(X, 30), "g": rng.integers(2048, size=90_030), "table": rng.normal(size=2048)}
    fit = jaxmle.fit(lambda mu, d: norm.logpdf(d["y"], mu + d["table"][d["g"]]), 0.0, data)
    close(fit.params, (data["y"] - data["table"][data["g"]]).mean())


def test_a_missing_label_in_a_later_batch():
    batches = jaxmle.stream(lambda: pd.read_csv(io.StringIO("y,g\n1,0\n2,1\n3,1\n4,"), chunksize=2))
    with pytest.raises(ValueError, match="'g' holds floats from batch 1, row 1"):
        jaxmle.fit(lambda u, d: norm.logpdf(d["y"], u[d["g"]]), np.zeros(2), batches)


def test_text_in_a_batch_is_ignored_or_refused_but_never_frozen():
    batches = jaxmle.stream(lambda: ({"x": X, "unit": unit} for unit in ("m", "km")))
    close(jaxmle.fit(lambda p, d: normal(p, d["x"]), NORMAL_INIT, batches).params["mu"], X.mean())
    with pytest.raises(ValueError, match="'unit'"):
        jaxmle.fit(lambda p, d: normal(p, d["x"] * (1000 if d["unit"] == "km" else 1)), NORMAL_INIT, batches)


def test_many_parameters_with_a_sparse_hessian_keep_their_errors():
    """Group means with one sigma, a mean at its bound, and shares: each has a closed form."""
    rng, groups = np.random.default_rng(0), 2500
    y = rng.normal(size=(groups, 4)) + rng.normal(size=(groups, 1))
    counts = np.array([10.0, 30, 60])

    def loglik(p, d):
        shares = counts @ jnp.log(p["w"])
        return norm.logpdf(d["y"], p["m"][:, None], p["s"]).sum() + shares - (p["edge"] + 1) ** 2

    init = {
        "m": np.zeros(groups),
        "s": jaxmle.positive(1.0),
        "w": jaxmle.simplex(np.ones(3) / 3),
        "edge": jaxmle.positive(1.0),
    }
    fit, sigma = jaxmle.fit(loglik, init, {"y": y}), np.sqrt(y.var(1).mean())
    assert fit.status == "boundary" and fit.params["edge"] == 0 and np.isnan(fit.stderr["edge"])
    close(fit.params["m"], y.mean(1), atol=1e-8)
    close(fit.stderr["m"], sigma / 2)
    close(fit.stderr["s"], sigma / np.sqrt(2 * y.size))
    close(fit.stderr["w"], np.sqrt(counts * (100 - counts)) / 1000)
    close(fit.cov.loc["w[0]", "w[1]"], -0.1 * 0.3 / 100)
