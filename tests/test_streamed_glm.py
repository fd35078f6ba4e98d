"""A formula over a stream too long to keep gives the fit of one table."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.formula import batches, statistics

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
    with pytest.raises(ValueError, match="row of totals: in 'y'"):
        jaxmle.glm("y ~ b", streamed(TABLE.assign(y=[*TABLE.y[:-1], TABLE.y[:-1].sum()])), "poisson")
    changing = jaxmle.stream(lambda: (TABLE.assign(x=rng.normal(size=N)) for _ in range(2)))
    with pytest.raises(ValueError, match="changed between passes"):
        jaxmle.glm("y ~ x", changing, "poisson").fit()


def assert_same_design(formula, stream, table, family="gaussian", **options):
    """The user's columns, the offset and the response agree on some rows."""
    ours, whole = (jaxmle.glm(formula, data, family, **options).frame for data in (stream, table))
    assert ours.mean.fixed.names == whole.mean.fixed.names and ours.nobs == whole.nobs
    assert ours.response_levels == whole.response_levels
    rows = table[whole.kept][::50]
    columns = []
    for predictor in (frame.at(rows)[0]["mean"] for frame in (ours, whole)):
        columns.append(predictor.fixed.matrix @ np.linalg.pinv(predictor.fixed.transform))
    assert_allclose(*columns, rtol=1e-7, atol=1e-9)
    return ours


@pytest.mark.parametrize(
    "terms",
    [
        "I(x / sum(x)) + I((t - median(t)) / sd(t)) + pmin(x, np.quantile(x, 0.9)) + I(t^2 / max(x, t, 7))",
        "I(x / np.std(x, ddof=1)) + I(t / np.ptp(t) - np.nanpercentile(x, q=12.5)) + I(x^2 - np.var(x) * min(t))",
        "poly(x, 5) + poly(t, 2)",
        "poly(scale(log(t), center=1), 2) + standardize(x) + I(b * mean(abs(x - median(x))))",
        "bs(x, df=6) + ns(t, 3)",
        "bs(x, knots=np.quantile(x, c(0.2, 0.7))) + ns(t, 4, Boundary.knots=c(1, 9))",
        "cr(x, df=4, constraints='center') + cc(t, knots=c(2, 5), constraints='center')",
        "cut(x, 12) + ifelse(is.na(x), 0, t - mean(t))",
        "ifelse(is.na(x), median(x), x) + ifelse(b == 1, a, 'none')",
    ],
)
def test_summaries_and_knots_come_from_every_usable_row(terms):
    table = TABLE.sort_values("t")
    assert assert_same_design(f"y ~ {terms}", streamed(table), table, freq_weights="w").batches


def test_quantiles_are_exact_whatever_the_sample():
    values = np.r_[rng.lognormal(0, 3, 500), np.zeros(300), np.nan, np.inf]
    p = np.r_[0, rng.uniform(0, 0.99, 20)]
    for sample in (values[:0], values[:3], values[400:600], values):
        column = statistics.StreamStatistics(sample, {})
        for _ in range(2):
            with pytest.raises(statistics.PassNeededError):
                column.quantiles(p)
            *_, reduction = column.reductions.values()
            for part in np.array_split(values, 7):
                reduction.add(part)
            reduction.is_finished = True
        assert_allclose(column.quantiles(p), np.nanquantile(values, p), rtol=1e-14)


def test_terms_share_their_passes():
    def passes(terms):
        calls = []
        jaxmle.glm(f"y ~ {terms}", jaxmle.stream(lambda: calls.append(1) or streamed().make_batches()))
        return len(calls)

    assert [passes(terms) for terms in ("x", "scale(x) + poly(t, 3)", "ns(x, 3) + bs(t, df=5)")] == [2, 2, 4]


def test_what_a_long_stream_cannot_summarize_names_its_replacement(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_DISTINCT", 100)
    for term, instead in [("I(x - np.average(x, weights=t))", r"sum\(w \* x\)"), ("cr(x, df=4)", "knots=")]:
        with pytest.raises(ValueError, match=instead):
            jaxmle.glm(f"y ~ {term}", streamed())


def test_levels_that_the_sample_missed():
    assert_same_design("y ~ C(floor(1 / (abs(x - 5) + 0.001)) > 500) + cut(x, c(-9, 5, 5.002, 19))", streamed(), TABLE)
    assert_same_design("cut(x, c(-9, 5, 5.002, 19)) ~ b", streamed(), TABLE, "ordinal")


@pytest.mark.parametrize("most", [2000, 10**6], ids=["sampled", "gathered"])
def test_columns_keep_their_types(most, monkeypatch):
    monkeypatch.setattr(batches, "MOST_SAMPLED", most)
    types = {"w": "int32", "b": bool, "grade": "Int8", "x": "float32"}
    table = TABLE.assign(when=pd.Timestamp("2030-01-01") + pd.to_timedelta(TABLE.t, "D"), dose=TABLE.index // 1000)
    table = table.astype(types).assign(a=table.a.mask(table.index < 1500))
    assert_same_design("y ~ x + b + w + grade + center(when) + a", streamed(table), table)
    declare = lambda part: part.astype({"dose": "category"})
    assert_same_design("y ~ dose", streamed(table, declare), declare(table))
    table["dose"] = pd.Categorical.from_codes(table["dose"], list("uzavbw"), ordered=True)
    in_use = lambda part: part.assign(dose=part["dose"].cat.remove_unused_categories())
    with pytest.raises(ValueError, match="order of the levels of 'dose'"):
        jaxmle.glm("dose ~ x", streamed(table, in_use), "ordinal")
    table["dose"] = table["dose"].shift(100).fillna("u")  # Neighbouring batches now share a level.
    assert_same_design("dose ~ x", streamed(table, in_use), table, "ordinal")
    with pytest.raises(ValueError, match="'w' is categorical in some batches, but not in batch 1"):
        jaxmle.glm("y ~ w", streamed(table, lambda part: part if part.index[0] else part.astype({"w": "category"})))


@pytest.mark.parametrize("rows", [300, N])
def test_a_reader_that_cannot_restart_is_refused(rows):
    by_hand = lambda data: jaxmle.fit(lambda p, d: norm.logpdf(d["t"], p), 0.0, data)
    for fit in (lambda data: jaxmle.glm("t ~ b", data).fit(), by_hand):
        reader = pd.read_csv(io.StringIO(TABLE[["t", "b"]][:rows].to_csv()), chunksize=100)
        with pytest.raises(ValueError, match="must start afresh"):
            fit(jaxmle.stream(lambda reader=reader: (batch for batch in reader)))


def test_means_of_two_values_and_by_shares():
    ours, whole = (jaxmle.glm("y ~ x + a * b", data, "poisson", freq_weights="w").fit() for data in (streamed(), TABLE))
    assert_allclose(*(fit.means("b", weights="proportional").table() for fit in (ours, whole)), rtol=1e-6)


def test_streams_are_compared_as_tables_are():
    table = TABLE.dropna().assign(moved=lambda d: d.y.to_numpy()[::-1])
    other_batches = jaxmle.stream(lambda: (table[k : k + 700] for k in range(0, N, 700)))
    fit = lambda formula, data: jaxmle.glm(formula, data, "poisson").fit()
    full, whole = fit("y ~ poly(x, 2) + b", streamed(table)), fit("y ~ poly(x, 2) + b", table)
    null = "y ~ x + offset(b / 10)"
    expected = jaxmle.compare(fit(null, table), whole)["statistic"]
    for data in (other_batches, table):
        assert_allclose(jaxmle.compare(fit(null, data), full)["statistic"], expected, rtol=1e-6)
    for formula in ("y ~ x + offset(w / 10)", "y ~ w"):
        assert jaxmle.compare(fit(formula, other_batches), full)["pvalue"].isna().all()
    with pytest.raises(ValueError, match="other values"):
        jaxmle.compare(fit("moved ~ x", other_batches), full)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("t ~ x + a", "gaussian", {"dispersion": "~ b", "freq_weights": "w"}),
        ("y ~ x + a", "negative_binomial", {"zero_inflation": "~ b"}),
        ("y ~ x", "poisson", {}),
        ("grade ~ x + b", "ordinal", {}),
        ("grade ~ b", "multinomial", {}),
    ],
)
def test_reml_equals_that_in_memory(formula, family, options):
    ours, whole = (jaxmle.glm(formula, data, family, **options).fit(reml=True) for data in (streamed(), TABLE))
    assert ours.model.frame.batches
    assert_allclose(ours.loglik, whole.loglik, rtol=1e-11)
    assert_allclose(ours.table()[["estimate", "stderr"]], whole.table()[["estimate", "stderr"]], rtol=1e-6)


@pytest.mark.parametrize("fix", [{"x": 0.5}, {"x": 0.5, "Intercept": 1.0}, {"sigma": 7.0}])
def test_reml_with_held_parameters(fix):
    ours, whole = (jaxmle.glm("t ~ x", data).fit(reml=True, fix=fix) for data in (streamed(), TABLE))
    assert_allclose(ours.loglik, whole.loglik, rtol=1e-11)
    assert_allclose(ours.cov, whole.cov, rtol=1e-6, atol=1e-12)
