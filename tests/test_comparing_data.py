"""`compare` tests only fits of the same response, offsets and known variances, however a likelihood reads them."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import nbinom, norm, poisson

import jaxmle
from jaxmle import positive, predictor

RNG = np.random.default_rng(5)
X, Z, NOISE = RNG.normal(size=(3, 150))
Y, SD, COUNT = 6 + 0.5 * X + NOISE, RNG.uniform(0.7, 1.4, 150), RNG.negative_binomial(3, 0.4, 150)
DATA = {"x": X, "z": Z, "y": Y, "cm": 100 * Y, "sd": SD, "wide": 2 * SD, "tenth": X / 10, "count": COUNT}
DATA |= {"double": 2 * COUNT, "log_sd": np.log(SD)}


def fitted(loglik, names):
    starts = {"a": 1.0, "b": 0.1, "c": 0.1, "s": positive(2.0)}
    return jaxmle.fit(lambda p, d: loglik(d, *(p[k] for k in names)), {k: starts[k] for k in names}, DATA)


def line(d, a, b, s):
    return norm.logpdf(d["y"], a + b * d["x"], s)


def counts(d, a):
    return poisson.logpmf(d["count"], jnp.exp(a))


def known(d, a):
    return norm.logpdf(d["y"], a, d["sd"])


def plane(d, a, b, c):
    return a + b * d["x"] + c * d["z"]


# The smaller model and its parameters, the larger and its parameters, and whether they are nested.
PAIRS = {
    "units": (line, "abs", lambda d, a, b, c, s: norm.logpdf(d["cm"], plane(d, a, b, c), s), "abcs", False),
    "halved": (line, "abs", lambda d, a, b, c, s: norm.logpdf(d["y"] / 2, plane(d, a, b, c), s), "abcs", False),
    "log": (line, "abs", lambda d, a, b, c, s: norm.logpdf(jnp.log(d["y"]), plane(d, a, b, c), s), "abcs", False),
    "captured": (line, "abs", lambda d, a, b, c, s: norm.logpdf(Y / 3, plane(d, a, b, c), s), "abcs", False),
    "offset": (line, "abs", lambda d, a, b, c, s: norm.logpdf(d["y"], plane(d, a, b, c) + d["sd"], s), "abcs", False),
    "variances": (known, "a", lambda d, a, b: norm.logpdf(d["y"], a + b * d["x"], d["wide"]), "ab", False),
    "scaled variances": (known, "a", lambda d, a, b: norm.logpdf(d["y"], a + b * d["x"], 2 * d["sd"]), "ab", False),
    "exposure": (
        counts,
        "a",
        lambda d, a, b: poisson.logpmf(d["count"], d["sd"] * jnp.exp(a + b * d["x"])),
        "ab",
        False,
    ),
    "weights": (line, "abs", lambda d, a, b, c, s: norm.logpdf(d["y"], plane(d, a, b, c), s * d["sd"]), "abcs", False),
    "weights' units": (
        lambda d, a, s: line(d, a, 0.0, s * d["wide"]),
        "as",
        lambda d, a, b, s: line(d, a, b, s * d["sd"]),
        "abs",
        True,
    ),
    "doubled": (counts, "a", lambda d, a, b: poisson.logpmf(d["double"], jnp.exp(a + b * d["x"])), "ab", False),
    "covariate": (line, "abs", lambda d, a, b, c, s: norm.logpdf(d["y"], plane(d, a, b, c), s), "abcs", True),
    "covariate's units": (
        line,
        "abs",
        lambda d, a, b, c, s: norm.logpdf(d["y"], a + b * d["tenth"] + c * d["z"], s),
        "abcs",
        True,
    ),
    "spanned offset": (
        lambda d, a, s: norm.logpdf(d["y"], a + d["tenth"], s),
        "as",
        line,
        "abs",
        True,
    ),
    "variance function": (line, "abs", lambda d, a, b, c, s: line(d, a, b, s * d["sd"] ** c), "abcs", True),
    "free scale": (known, "a", lambda d, a, s: norm.logpdf(d["y"], a, s * d["sd"]), "as", True),
    "added variance": (known, "a", lambda d, a, s: norm.logpdf(d["y"], a, jnp.sqrt(s + d["sd"] ** 2)), "as", True),
    "wider family": (counts, "a", lambda d, a, s: nbinom.logpmf(d["count"], s, s / (s + jnp.exp(a))), "as", True),
    "offset computed": (
        lambda d, a: counts(d, a + d["log_sd"]),
        "a",
        lambda d, a, b: counts(d, a + b * d["x"] + jnp.log(d["sd"])),
        "ab",
        True,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_hand_written_models_are_tested_only_on_the_same_data(name):
    null, null_names, full, full_names, is_nested = PAIRS[name]
    fits = fitted(null, null_names), fitted(full, full_names)
    try:
        row = jaxmle.compare(*fits).iloc[1]
    except ValueError as error:
        assert not is_nested and "different data" in str(error)
    else:
        assert ("not nested:" not in row["note"]) == is_nested == np.isfinite(row["pvalue"])


def test_a_pickle_with_a_design_does_not_hide_another_response():
    def fit(response, columns):
        data = {response: DATA[response], "sd": SD, "X": np.column_stack([np.ones(150), *columns])}
        loglik = lambda p, d: norm.logpdf(d[response], d["X"] @ p["b"], p["s"] * d["sd"])
        return pickle.loads(
            pickle.dumps(jaxmle.fit(loglik, {"b": np.zeros(1 + len(columns)), "s": positive(1.0)}, data))
        )

    assert jaxmle.compare(fit("cm", [X]), fit("y", [X, Z]))["pvalue"].isna().all()
    assert jaxmle.compare(fit("y", [X]), fit("y", [X, Z]))["pvalue"].notna().any()


def test_predictors_of_other_responses_are_not_tested():
    def fit(response, formula):
        loglik = lambda p, d: norm.logpdf(d[response], p["mu"], p["s"] * d["sd"])
        return jaxmle.fit(loglik, {"mu": predictor(formula), "s": positive(1.0)}, DATA)

    assert jaxmle.compare(fit("cm", "~ x"), fit("y", "~ x + z"))["pvalue"].isna().all()
    assert jaxmle.compare(fit("y", "~ x"), fit("y", "~ x + z"))["pvalue"].notna().any()


def test_many_fits_of_a_transformed_response_are_not_tested():
    data = {"y": Y.reshape(3, 50), "x": X.reshape(3, 50)}
    null = jaxmle.fit_many(lambda p, d: line(d, p["a"], 0.0, p["s"]), {"a": 0.0, "s": positive(1.0)}, data)
    logged = lambda p, d: line({"x": d["x"], "y": jnp.log(d["y"])}, **p)
    full = jaxmle.fit_many(logged, {"a": 0.0, "b": 0.0, "s": positive(1.0)}, data)
    assert jaxmle.compare(null, full)["pvalue"].isna().all()
