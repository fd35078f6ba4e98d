"""`cluster=` may name any column of a fit's table."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.normal(size=120), "firm": rng.choice(list("abcdefgh"), 120), "site": np.arange(120) % 2})
TABLE = TABLE.assign(y=TABLE["x"] + rng.normal(size=120), year=rng.integers(2000, 2006, 120))
INIT = {"a": 0.0, "x": 0.0}


def line(p, d):
    return norm.logpdf(d["y"], p["a"] + p["x"] * d["x"])


FITS = {
    "hand-written": lambda data: jaxmle.fit(line, INIT, data),
    "refitted": lambda data: jaxmle.fit(line, INIT, data).refit(),
    "predictor": lambda data: jaxmle.fit(line, {"a": jaxmle.predictor("~ 1"), "x": 0.0}, data),
    "glm": lambda data: jaxmle.glm("y ~ x", data).fit(),
    "lmm": lambda data: jaxmle.lmm("y ~ x", data).fit(),
}


def slope_error(table):
    X = np.c_[np.ones(len(table)), table["x"]]
    influence = np.linalg.pinv(X)[1] * (table["y"] - X @ np.linalg.pinv(X) @ table["y"])
    totals = influence.groupby(table["firm"]).sum()
    return np.sqrt((totals**2).sum() * len(totals) / (len(totals) - 1))


@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, dict])
def test_a_column_that_the_model_does_not_read(make, convert):
    assert_allclose(make(convert(TABLE)).robust("firm").table().loc["x", "stderr"], slope_error(TABLE), 1e-6)


@pytest.mark.parametrize("kind", ["hand-written", "glm"])
def test_later_changes_and_unknown_names(kind):
    fit = FITS[kind](table := TABLE.copy())
    table["firm"] = table["firm"].to_numpy()[::-1]
    assert_allclose(fit.robust("firm").table().loc["x", "stderr"], slope_error(TABLE), 1e-6)
    assert_allclose(fit.bootstrap(3, 0, cluster="firm").loglik, fit.bootstrap(3, 0, cluster=TABLE["firm"]).loglik)
    with pytest.raises(ValueError, match=r"no column 'frim'.*firm"):
        fit.robust("frim")


def test_dropped_rows_and_groups():
    gaps = TABLE.assign(x=TABLE["x"].where(TABLE.index > 9), firm=TABLE["firm"].where(TABLE.index > 4))
    assert_allclose(FITS["glm"](gaps).robust("firm").table().loc["x", "stderr"], slope_error(TABLE[10:]), 1e-6)
    expected = [slope_error(rows) for _, rows in TABLE.groupby("site")]
    assert_allclose(jaxmle.fit_many(line, INIT, TABLE, by="site").robust("firm").stderr["x"], expected, 1e-6)
    stacked = {name: TABLE[name].to_numpy().reshape(60, 2) for name in ("x", "y", "firm")}
    assert_allclose(jaxmle.fit_many(line, INIT, stacked, in_axes=1).robust("firm").stderr["x"], expected, 1e-6)


def test_a_pickle_keeps_only_the_columns_in_use():
    fit = jaxmle.glm("y ~ x + year", TABLE.assign(secret="confidential")).fit()
    stored = pickle.dumps(fit)
    assert b"confidential" not in stored
    assert_allclose(pickle.loads(stored).robust("year").cov, fit.robust("year").cov)
    with pytest.raises(ValueError, match="a pickle keeps only the columns in use"):
        pickle.loads(stored).robust("firm")
