"""A formula over a stream too long to keep gives the fit of one table."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.formula import batches

rng, N = np.random.default_rng(0), 6000
TABLE = pd.DataFrame({"x": rng.normal(5, 2, N), "a": np.sort(rng.choice(list("pqr"), N)), "b": rng.integers(0, 2, N)})
TABLE.loc[N - 8 :, ["a", "b"]] = "rare", 0
TABLE.loc[N - 2 :, "b"] = 1
TABLE["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(0.3 * TABLE.x + 0.2 * TABLE.b))) * (rng.random(N) > 0.1)
TABLE = TABLE.assign(w=rng.integers(0, 3, N) + (TABLE.a == "rare"), grade=np.minimum(TABLE.y // 3, 3), t=TABLE.y + 0.5)
TABLE.loc[100:150, "x"] = np.nan


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(batches, "MOST_SAMPLED", 2000)
    monkeypatch.setattr(batches, "MOST_LEVELS", 50)


def streamed(table=TABLE, convert=pd.DataFrame):
    return jaxmle.stream(lambda: (convert(table[k : k + 1500]) for k in range(0, N, 1500)))


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ scale(x) + a * C(b)", "poisson", {"freq_weights": "w"}),
        ("y ~ center(x) + b", "negative_binomial", {"zero_inflation": "~ b"}),
        ("y ~ x + a", "quasi_poisson", {}),
        ("grade ~ x + b", "ordinal", {}),
        ("Surv(t, b) ~ x", "weibull", {}),
    ],
)
def test_equals_the_fit_in_memory(formula, family, options):
    ours, whole = (
        jaxmle.glm(formula, data, family, **options).fit() for data in (streamed(convert=pl.from_pandas), TABLE)
    )
    assert ours.model.frame.batches and ours.nobs == whole.nobs
    assert_allclose(ours.loglik, whole.loglik, rtol=1e-9)
    for table in (lambda f: f.table(), lambda f: f.robust().table(), lambda f: f.anova()):
        assert_allclose(table(ours).iloc[:, :2], table(whole).iloc[:, :2], rtol=1e-5, atol=1e-8)
    assert_allclose(ours.predict(TABLE[:5]), whole.predict(TABLE[:5]), rtol=1e-6)


def test_what_follows_the_fit():
    null, full = (jaxmle.glm(f"y ~ {terms}", streamed(), "poisson").fit() for terms in ("x", "x + a"))
    whole = jaxmle.glm("y ~ x + a", TABLE, "poisson").fit()
    assert_allclose(pickle.loads(pickle.dumps(full)).means("a").table(), whole.means("a").table(), rtol=1e-6)
    assert_allclose(*(fit.confint(method="profile", names="x") for fit in (full, whole)), rtol=1e-5)
    assert 0 < jaxmle.compare(null, full)["pvalue"].iloc[1] < 1 and "Dropped 51 of 6,000" in full.summary()
    for needs_rows in (full.predict, full.residual_table, full.simulate, lambda: full.bootstrap(2)):
        with pytest.raises(ValueError, match="every row at once"):
            needs_rows()


def test_bad_batches_are_named():
    with pytest.raises(ValueError, match=r"batch 2 of the stream.*row 7"):
        jaxmle.glm("y ~ x", streamed(TABLE.assign(y=TABLE.y.mask(TABLE.index == 3007, -1))), "poisson")
    changing = jaxmle.stream(lambda: (TABLE.assign(x=rng.normal(size=N)) for _ in range(2)))
    with pytest.raises(ValueError, match="changed between passes"):
        jaxmle.glm("y ~ x", changing, "poisson").fit()
