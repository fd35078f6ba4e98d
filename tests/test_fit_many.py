"""Each of many datasets gets what `fit` gives it alone."""

import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm
from likelihoods import (
    AR1_INIT,
    NORMAL_INIT,
    SIX,
    ar1,
    close,
    compilations,
    logistic,
    logistic_data,
    meta_analysis,
    normal,
)

import jaxmle
from jaxmle import positive


def alone(*arguments, **options):
    try:
        return jaxmle.fit(*arguments, **options)
    except jaxmle.FitError as error:
        return error.fit


def assert_same(one_of_many, single):
    assert one_of_many.status == single.status
    if single.converged:
        np.testing.assert_allclose(one_of_many.table().iloc[:, :2], single.table().iloc[:, :2], rtol=1e-6, atol=1e-9)
        close([one_of_many.loglik, one_of_many.nobs], [single.loglik, single.nobs])


def long_normal(sizes, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return pd.DataFrame({"label": labels, "x": rng.normal(labels, 2), "count": rng.integers(1, 4, len(labels))})


@pytest.mark.parametrize("reml", [None, "mu"])
def test_boundaries_and_failures_in_one_batch(reml):
    rng = np.random.default_rng(0)
    unit = 10 ** rng.uniform(-6, 6, (700, 1))
    y, v = rng.normal(size=(700, 6)) * unit, np.tile(unit**2 * 0.8, 6)
    y[1], v[1], y[2, 3] = 2.0, 0.0, np.nan
    init = {"mu": 0.0, "tau2": positive(1.0)}
    with pytest.warns(UserWarning, match=r"2 of 700 .*\(1 unbounded, 1 invalid\)") as caught:
        fits = jaxmle.fit_many(meta_analysis, init, {"y": y, "v": v}, reml=reml)
    assert len(caught) == 1 and caught[0].filename == __file__
    expected = np.maximum(y.var(1, ddof=bool(reml)) / unit[:, 0] ** 2 - 0.8, 0)
    close((fits.params["tau2"] / unit[:, 0] ** 2)[3:], expected[3:], atol=1e-6)
    assert ((fits.status == "boundary") == (expected == 0))[3:].all()
    assert np.isnan([fits.params["mu"][1:3], fits.stderr["mu"][1:3], fits.aic[1:3]]).all()
    close(fits.last.params["mu"][1], 2)
    for k in (0, 1, *range(3, 12)):
        assert_same(fits[k], alone(meta_analysis, init, {"y": y[k], "v": v[k]}, reml=reml))


@pytest.mark.filterwarnings("ignore:.*no verified maximum")
def test_separation_on_a_shared_design_at_any_batch_size():
    X = logistic_data(12, 3)["X"]
    y = (np.random.default_rng(1).logistic(size=(60, 12)) < X @ [0, 2, 1]) * 1.0
    call = lambda **options: jaxmle.fit_many(logistic, np.zeros(3), {"X": X, "y": y}, in_axes={"X": None}, **options)
    fits = call()
    assert 10 < (fits.status == "unbounded").sum() < 50
    for k in range(60):
        assert_same(fits[k], alone(logistic, np.zeros(3), {"X": X, "y": y[k]}))
    small = call(batch_size=7)
    assert (small.status == fits.status).all()
    close(small.last.loglik, fits.last.loglik, atol=1e-9)


def test_every_option_of_fit():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_cauchy((9, 5)) * 5, rng.integers(0, 3, (9, 5)) + (np.arange(5) < 2)
    x[weights == 0] = np.nan
    loglik = lambda mu, x: -jnp.log1p((x - mu) ** 2)
    options = {"penalty": lambda mu: 0.01 * mu**2, "starts": [-8.0, 8.0], "optimizer": optax.adam(0.3)}
    fits = jaxmle.fit_many(loglik, 0.0, x.T, in_axes=1, freq_weights=weights, **options)
    for k in range(9):
        assert_same(fits[k], alone(loglik, 0.0, x[k], freq_weights=weights[k], **options))


def test_bad_weights_and_indices_fail_alone():
    g, weights = np.tile([0, 0, 0, 1, 1, 1], (4, 1)), np.ones((4, 6))
    g[1, 5], weights[2, 0], weights[3] = 2, -1, 0
    loglik = lambda u, d: norm.logpdf(d["y"], u[d["g"]])
    with pytest.warns(UserWarning, match="3 invalid"):
        fits = jaxmle.fit_many(loglik, np.zeros(2), {"y": SIX, "g": g}, in_axes={"y": None}, freq_weights=weights)
    close(fits.params[0], SIX.reshape(2, 3).mean(1))


def test_latents():
    y = np.random.default_rng(0).normal(size=(5, 4, 3)) + 3 * np.arange(4)[:, None]
    joint = lambda p, y: norm.logpdf(y, p["u"][:, None]).sum() + norm.logpdf(p["u"], 0, p["tau"]).sum()
    fits = jaxmle.fit_many(joint, {"tau": positive(1.0), "u": jaxmle.latent(np.zeros(4))}, y)
    variance = (y.mean(2) ** 2).mean(1)
    close(fits.params["tau"] ** 2, variance - 1 / 3)
    close(fits.params["u"], y.mean(2) * (1 - 1 / (3 * variance))[:, None])


@pytest.mark.filterwarnings("ignore:.*no verified maximum")
def test_many_group_sizes_share_a_few_programs():
    frame = long_normal([1, *range(2, 33), 16])
    init = lambda d: {"mu": jnp.median(d["x"]), "sigma": positive(1.0)}
    with compilations() as compiled:
        fits = jaxmle.fit_many(
            lambda p, d: normal(p, d["x"]), init, pl.from_pandas(frame), by="label", freq_weights="count"
        )
    groups = frame.loc[frame.index.repeat(frame["count"])].groupby("label")["x"]
    assert len(compiled) <= 12 and fits.status[0] == "unbounded"
    close([fits.params["sigma"][1:], fits.nobs[1:]], [groups.std(ddof=0)[1:], groups.size()[1:]])


@pytest.mark.parametrize(
    ("loglik", "init"),
    [
        (ar1, AR1_INIT),
        (lambda p, x: normal(p, x) - p["mu"] ** 2 / len(x), NORMAL_INIT),
        (normal, lambda x: {"mu": jaxmle.fixed(x.mean()), "sigma": positive(x.std())}),
    ],
)
def test_padding_never_leaks(loglik, init):
    frame = long_normal([11, 14])
    fits = jaxmle.fit_many(loglik, init, frame["x"], by=frame["label"])
    for label, x in frame.groupby("label")["x"]:
        assert_same(fits.loc[label], alone(loglik, init(x.to_numpy()) if callable(init) else init, x))


def test_tables_labels_and_pickle():
    frame = pd.DataFrame({"a": np.repeat(["y", "x"], 12), "b": np.tile(np.repeat([2, 1], 6), 2), "x": np.arange(24.0)})
    fits = pickle.loads(pickle.dumps(jaxmle.fit_many(lambda p, d: normal(p, d.x), NORMAL_INIT, frame, by=["a", "b"])))
    assert list(fits.labels) == [("x", 1), ("x", 2), ("y", 1), ("y", 2)]
    close([fits.table().loc[("y", 1, "mu"), "estimate"], fits.loc["x", 2].params["mu"]], [8.5, 14.5])
    close(fits[fits.params["mu"] > 10].cov[:, 0, 0], [35 / 72] * 2)
    assert "4 fits" in fits.summary() and [fit.nobs for fit in fits] == [6] * 4


def test_a_memory_map_is_read_in_blocks(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    with warnings.catch_warnings(action="error"):
        fits = jaxmle.fit_many(normal, NORMAL_INIT, x, batch_size=64)
    close(fits.params["sigma"], x.astype(float).std(1))


def test_an_interrupt_stops_the_queue(monkeypatch):
    blocks = []

    def interrupted(*_):
        blocks.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxmle.running.many.solve", interrupted)
    monkeypatch.setattr("jaxmle.running.workers.worker_count", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        jaxmle.fit_many(normal, NORMAL_INIT, np.ones((10_000, 6)), batch_size=10)
    assert 0 < len(blocks) <= 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": {"x": np.ones((3, 6)), "y": np.ones((4, 6))}}, "'x' has 3, 'y' has 4"),
        ({"data": {"x": np.ones((0, 6)), "y": np.ones((0, 6))}}, "empty"),
        ({"by": "lable"}, "Did you mean 'label'"),
        ({"by": ["a", None, "a", "b"]}, "missing label in row 1"),
        ({"by": ["a", "a ", "b", "b"]}, "differ only in spaces"),
        ({"by": [0, 1]}, "2 labels"),
        ({"by": "label", "freq_weights": [1, 2]}, "one value per row"),
        ({"by": "label", "batch_size": 0}, "batch_size"),
    ],
)
def test_bad_arguments(options, cause):
    data = {"x": np.arange(4.0), "y": np.ones(4), "label": np.array(list("aabb"))}
    with pytest.raises(ValueError, match=cause):
        jaxmle.fit_many(lambda p, d: normal(p, d["x"] + d["y"]), NORMAL_INIT, **{"data": data} | options)


def test_a_group_too_short_to_trace_fails_alone():
    frame = long_normal([1, 6, 6])
    with pytest.warns(UserWarning, match="1 of 3 .*1 invalid"):
        fits = jaxmle.fit_many(lambda mu, x: norm.logpdf(jnp.diff(x).max(), mu), 0.0, frame["x"], by=frame["label"])
    close(fits.params[1:], frame.groupby("label")["x"].apply(lambda x: x.diff().max())[1:])


def test_named_weights_follow_in_axes_whose_keys_must_exist():
    rng = np.random.default_rng(0)
    data, loglik = (
        {"x": rng.normal(size=(5, 5)), "w": rng.integers(1, 9, (5, 5))},
        lambda mu, d: norm.logpdf(d["x"], mu),
    )
    fits = jaxmle.fit_many(loglik, 0.0, data, in_axes=1, freq_weights="w")
    close(fits.params, np.average(data["x"], 0, data["w"]))
    with pytest.raises(ValueError, match="in_axes names 'X'"):
        jaxmle.fit_many(loglik, 0.0, data, in_axes={"X": None})
