"""Data that differ are never taken for the same, and a reader may reuse its buffer."""

import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from likelihoods import close

import jaxmle
from jaxmle.numerics.hashing import checksum, content_hash


def squares(mu, d):
    return -((d["x"] - mu) ** 2)


def coins(heads, size=40_000):
    return {"x": (np.arange(size) == heads) * 1.0}


def test_a_hash_follows_the_values_and_not_the_layout():
    x = np.random.default_rng(0).integers(2, size=(50_000, 3))
    assert content_hash(x) == content_hash(np.asfortranarray(x)) != content_hash(x[::-1])
    assert content_hash(x, float) == content_hash(1.0 * x) != content_hash(1.0 * x.reshape(-1))
    for size in (3, 1500):
        assert len({checksum(coins(heads, size)["x"]) for heads in range(size)}) == size


def test_a_stream_that_exchanges_two_rows_has_changed():
    turns = itertools.count()
    with pytest.raises(ValueError, match="changed between passes"):
        jaxmle.fit(squares, 0.0, jaxmle.stream(lambda: [coins(1 + min(next(turns), 1))]))


def test_fits_notice_two_exchanged_rows():
    data = coins(1)
    first, second = jaxmle.fit(squares, 0.0, data), jaxmle.fit(squares, 0.0, coins(2))
    with pytest.raises(ValueError, match="other values"):
        jaxmle.compare(first, second)
    data["x"][1:3] = 0, 1
    with pytest.raises(ValueError, match="other values"):
        jaxmle.compare(first, second)
    with pytest.raises(ValueError, match="have changed"):
        first.robust()


@pytest.mark.parametrize("table", [pa.table, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_a_stream_may_reuse_its_buffer(table):
    rows = np.random.default_rng(0).normal(size=(12, 20_000)) + np.arange(12)[:, None]

    def batches():
        buffer = np.empty(rows.shape[1])
        for buffer[:] in rows:
            yield table({"x": buffer})

    close(jaxmle.fit(squares, 0.0, jaxmle.stream(batches)).params, rows.mean(), rtol=1e-9)


def test_a_reused_buffer_hides_no_change_in_what_has_no_rows():
    def batches():
        shift = np.zeros(())
        for shift[...] in range(2):
            yield {"x": np.arange(5.0), "shift": shift}

    with pytest.raises(ValueError, match="same in every batch"):
        jaxmle.fit(lambda mu, d: squares(mu + d["shift"], d), 0.0, jaxmle.stream(batches))


@pytest.mark.parametrize("sizes", [(100, 100), (100, 60), (None, 100), (100, None)])
def test_streams_are_tested_only_if_they_have_the_same_response(sizes):
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    frame = pd.DataFrame({"x": x, "y": y, "half": y / 2})

    def fit(response, intercept, size):
        data = jaxmle.stream(lambda: (frame[k : k + size] for k in range(0, 300, size))) if size else frame
        return jaxmle.fit(lambda p, d: -((d[response] - p[0] - p[1] * d["x"]) ** 2) / 2, [intercept, 0.0], data)

    null = fit("y", jaxmle.fixed(0.0), sizes[0])
    assert jaxmle.compare(null, fit("half", 0.0, sizes[1]))["pvalue"].isna().all()
    test = jaxmle.compare(null, fit("y", 0.0, sizes[1])).iloc[1]
    close(test["statistic"], np.linalg.lstsq(x[:, None], y)[1][0] - np.polyfit(x, y, 1, full=True)[1][0])
    assert 0 < test["pvalue"] < 1


def test_predictors_are_tested_only_on_the_same_form_of_the_response():
    x, y = np.exp(np.random.default_rng(0).normal(size=(2, 100)))

    def fit(formula, form):
        return jaxmle.fit(lambda mu, d: -((form(d["y"]) - mu) ** 2), jaxmle.predictor(formula, 0.0), {"x": x, "y": y})

    null = fit("~ 1", lambda y: y)
    for form in (jnp.log, lambda y: y / 2):
        assert "transform" in jaxmle.compare(null, fit("~ x", form))["note"][1]
    for form in (lambda y: y, lambda y: y - 3, jnp.negative):
        assert 0 < jaxmle.compare(null, fit("~ x", form))["pvalue"][1] < 1
