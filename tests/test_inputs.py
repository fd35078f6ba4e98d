"""Data in every accepted form, and the message for each mistake."""

import io
import math
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from likelihoods import AR1_INIT, NORMAL_INIT, SIX, ar1, close, normal

import jaxmle
from jaxmle import fixed, latent, positive

CLUTTER = {"note": list("abcdef"), "unused": [np.nan] * 6, "when": list(pd.date_range("2020", periods=6))}
WITH_HOLE = [4.4, 5.3, 5.2, None, 4.7, 4.1]


def of_height(p, d):
    return normal(p, d["height"])


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_tables(table):
    close(jaxmle.fit(of_height, NORMAL_INIT, table(CLUTTER | {"height": list(SIX)})).params["mu"], 4.9)
    with pytest.raises(ValueError, match=r"'height' has a missing value .* in row 3"):
        jaxmle.fit(of_height, NORMAL_INIT, table(CLUTTER | {"height": WITH_HOLE}))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(SIX, index=[9] * 6),
        pd.array(SIX, "Float64"),
        pd.Series(SIX, dtype=object),
        pd.Series(SIX, dtype="double[pyarrow]"),
        [Decimal(str(value)) for value in SIX],
        np.ma.array(SIX),
        SIX.astype(">f8"),
    ],
)
def test_kinds_of_column(column):
    close(jaxmle.fit(of_height, NORMAL_INIT, {"height": column}).params["mu"], 4.9)


def test_small_integers_do_not_wrap_and_a_lone_integer_sizes_arrays():
    def loglik(mu, d):
        return norm.logpdf(jax.ops.segment_sum(d["k"] * 2, d["g"], d["groups"]), mu)

    fit = jaxmle.fit(loglik, 0.0, {"k": np.uint8([200, 100, 250]), "g": [0, 0, 1], "groups": 2})
    close(fit.params, 550)


def test_data_without_one_number_of_rows():
    loglik = lambda p, d: normal(p, d[0]).sum() + normal(p, d[1]).sum()
    fit = jaxmle.fit(loglik, NORMAL_INIT, (SIX[:2], SIX[2:]))
    close(fit.params["mu"], 4.9)
    assert np.isnan([fit.nobs, fit.bic]).all() and np.isfinite(fit.aic)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("height\n4.4\nn.a.\n5", "'height' holds 'n.a.' in row 1"),
        ('height\n"4,4"\n"5,3"', "decimal commas"),
        ("id, Height\n1,4.4\n2,5.3", "Did you mean ' Height'"),
        ("id;height\n1;4.4\n2;5.3", "no column 'height'"),
        ("id,height\n1,4.4\n2,5.3\n,", "missing value .* row 2"),
        ("id,height\n", "empty"),
    ],
)
def test_untidy_files(text, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmle.fit(of_height, NORMAL_INIT, pd.read_csv(io.StringIO(text)))


def test_only_the_missing_value_that_matters_is_blamed():
    def loglik(p, d):
        return jnp.where(d["seen"], normal(p, jnp.where(d["seen"], d["x"][:, 1], 0)), 0)

    x = np.c_[np.full(6, np.nan), SIX]
    x[[1, 4], 1] = np.nan
    with pytest.raises(ValueError, match="row 4, column 1"):
        jaxmle.fit(loglik, NORMAL_INIT, {"x": x, "seen": np.arange(6) != 1})
    close(jaxmle.fit(loglik, NORMAL_INIT, {"x": x, "seen": ~np.isnan(x[:, 1])}).params["mu"], SIX[[0, 2, 3, 5]].mean())


def in_scan(u, d):
    return jax.lax.scan(lambda _, row: (None, norm.logpdf(row[0], u[row[1]])), None, (d["y"], d["g"]))[1]


@pytest.mark.parametrize(
    ("loglik", "cause"),
    [
        (lambda u, d: norm.logpdf(d["y"], u[d["g"]]), "Index 3 from 'g', row 4, is out of range"),
        (lambda u, d: norm.logpdf(d["y"], jnp.take(u, d["g"])), "Index 3 from 'g'"),
        (lambda u, d: norm.logpdf(jax.ops.segment_sum(d["y"], d["g"], 3), u), "Index 3 from 'g'"),
        (lambda u, d: norm.logpdf(d["y"], u[d["g"] - 5]), "Index -4 "),
        (lambda u, d: norm.logpdf(d["y"], u[0] + u[1] + u[3]), "Index 3 is out of range"),
        (lambda u, d: norm.logpdf(d["y"], u[d["code"].astype(int)]), "index from 'code', row 2, is missing"),
        (in_scan, "index inside a scan"),
        (jax.checkpoint(lambda u, d: norm.logpdf(d["y"], u[d["g"]])), "Index 3 from 'g'"),
        (lambda u, d: jax.lax.cond(d["y"][0] > 0, lambda: -((d["y"] - u[d["g"]]) ** 2), lambda: d["y"]), "or cond"),
        (lambda u, d: norm.logpdf(d["y"], u[d["code"]]), "'code' has a missing value .* row 2"),
    ],
)
def test_an_index_out_of_range(loglik, cause):
    with pytest.raises(ValueError, match=f"{cause}|'code' has a missing value"):
        jaxmle.fit(loglik, np.zeros(3), {"y": SIX, "g": [1, 1, 2, 2, 3, 3], "code": [0, 1, np.nan, 2, 1, 0]})


def test_a_deliberate_mode_and_valid_indices_pass():
    data = {"y": SIX, "g": np.array([0, 0, 1, 1, 2, 7])}
    means = SIX.reshape(3, 2).mean(1)
    close(jaxmle.fit(lambda u, d: norm.logpdf(d["y"], u.at[d["g"]].get(mode="clip")), np.zeros(3), data).params, means)
    filled = lambda u, d: norm.logpdf(d["y"], u.at[d["g"]].get(mode="fill", fill_value=0.0))
    close(jaxmle.fit(filled, np.zeros(3), data).params, [*means[:2], SIX[4]])
    close(jaxmle.fit(in_scan, np.zeros(3), {"y": SIX, "g": [0, 0, 1, 1, 2, 2]}).params, means)


@pytest.mark.parametrize("total", [lambda rows: rows, jnp.sum, lambda rows: -jnp.sum(-rows) + 1])
def test_a_column_against_a_vector(total):
    data = {"X": np.c_[np.ones(6), np.arange(6.0)], "y": SIX}
    with pytest.raises(ValueError, match=r"\(6, 6\)"):
        jaxmle.fit(lambda b, d: total(norm.logpdf(d["y"], d["X"] @ b)), np.zeros((2, 1)), data)
    with pytest.raises(ValueError, match=r"\(6, 6\)"):
        jaxmle.fit(lambda b, d: total(norm.logpdf(d["y"], d["X"] @ b)), np.zeros(2), data | {"y": SIX[:, None]})


def test_deliberate_pairs_pass():
    loglik = lambda sd, x: norm.logpdf(x[:, None] - x, 0, sd).sum()
    close(jaxmle.fit(loglik, positive(1.0), SIX).params ** 2, 2 * SIX.var())


@pytest.mark.parametrize(
    ("loglik", "cause"),
    [
        (lambda p, x: -np.exp(p) * x, r"jax\.numpy"),
        (lambda p, x: -math.exp(p) * x, r"jax\.numpy"),
        (lambda p, x: x * p if p > 0 else x, r"jax\.numpy\.where"),
        (lambda p, x: x[x > 5] * p, "mask"),
        (lambda p, x: None, "must return"),
    ],
)
def test_python_and_numpy_inside_the_likelihood(loglik, cause):
    with pytest.raises(TypeError, match=cause):
        jaxmle.fit(loglik, 1.0, SIX)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": []}, "empty"),
        ({"data": ["4.4", "5.3"]}, "numbers stored as text"),
        ({"data": [4.4, np.inf]}, "infinite in row 1"),
        ({"init": {"mu": np.nan, "sigma": 1.0}}, "start of mu must be finite"),
        ({"init": {"mu": 0.0, "sigma": positive(0.0)}}, "start of sigma must be positive"),
        ({"init": {"mu": 0.0, "sigma": 0.0}}, "at the start, in row 0"),
        ({"init": {"mu": "zero", "sigma": 1.0}}, "mu must be a real number"),
        ({"init": {"mu": jaxmle.bounded(2.0, 0, 1), "sigma": 1.0}}, "between its bounds"),
        ({"init": {"w": jaxmle.simplex([0.5, 0.7])}}, "sum to 1"),
        ({"init": {"c": jaxmle.ordered([1.0, 1.0])}}, "increase"),
        ({"init": {"c": fixed(jaxmle.ordered([1.0, 2.0]), [False, True])}}, "leading entries"),
        ({"init": {"S": jaxmle.covariance([[1.0, 2], [2, 1]])}}, "positive definite"),
        ({"init": fixed(jaxmle.covariance([[1, 0.5], [0.5, 1]]), [[False, True], [True, False]])}, "zeros between"),
        ({"loglik": lambda p, d: normal(p, d[["x"]] - d["x"]).sum(), "data": pd.DataFrame({"x": SIX})}, r"\(6, 6\)"),
        ({"init": {"u": latent(positive([1.0]))}}, "unconstrained"),
        ({"reml": "mean"}, "'mean'.* mu, sigma"),
        ({"reml": "sigma"}, "unconstrained"),
        ({"reml": True}, "not a switch"),
        ({"starts": [{"sigma": -1.0}]}, r"starts\[0\]"),
        ({"starts": [{"sd": 1.0}]}, "no sd"),
        ({"freq_weights": [1, 1, 1, 1, 1, -1]}, "-1 in row 5"),
        ({"freq_weights": [1, 1]}, "6 rows"),
        ({"freq_weights": np.zeros(6)}, "all freq_weights are zero"),
        ({"freq_weights": np.ones(6), "loglik": ar1, "init": AR1_INIT}, "do not interact"),
        ({"freq_weights": np.ones(6), "loglik": lambda p, x: normal(p, x).sum()}, "returns a total"),
        ({"penalty": lambda p: jnp.ones(2) * p["mu"]}, "scalar"),
        ({"penalty": lambda p: -jnp.log(p["mu"])}, "penalty is inf"),
        ({"loglik": lambda p, x: normal(p, x) - jnp.sqrt(p["mu"])}, "derivatives in mu"),
        ({"max_steps": -1}, "max_steps"),
    ],
)
def test_bad_arguments(changes, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmle.fit(**{"loglik": normal, "init": NORMAL_INIT, "data": SIX} | changes)


def test_fit_under_jit_points_to_maximize():
    with pytest.raises(TypeError, match="maximize"):
        jax.jit(lambda x: jaxmle.fit(normal, NORMAL_INIT, x))(SIX)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, lambda f: jax.vmap(f, (None, 0))])
def test_a_table_passes_through_a_transformation(transform):
    table = pd.DataFrame({"height": SIX, **CLUTTER})
    close(jaxmle.fit(transform(of_height), NORMAL_INIT, table).params["mu"], np.mean(SIX))
    with pytest.raises(ValueError, match="'note' holds 'a' in row 0"):
        jaxmle.fit(transform(lambda p, d: normal(p, d["note"])), NORMAL_INIT, table)


def test_a_function_as_the_init_of_one_fit_is_named():
    with pytest.raises(ValueError, match="Only fit_many takes a function"):
        jaxmle.fit(lambda p, x: -((x - p) ** 2), lambda x: x.mean(), np.arange(3.0))
