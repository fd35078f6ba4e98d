"""Kinds of sandwich: against dense formulas on the rows, and figures of R's sandwich and survey."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle
from jaxmle import glm, glmm, lmm


def table(rows=120):
    """Eight uneven firms, of which three are treated, over five years; and clusters numbered within three strata."""
    rng, k = np.random.default_rng(0), np.arange(rows)
    firm = np.sqrt(k * 64 / rows).astype(int)
    data = pd.DataFrame({"firm": firm, "year": k % 5, "stratum": np.array(["n", "s", "w"])[k % 3], "psu": k // 3 % 4})
    data = data.assign(x=rng.normal(size=rows), treated=1.0 * (firm % 3 == 1), w=rng.uniform(1, 9, rows), f=k % 12)
    noise = rng.normal(size=8)[firm] + rng.normal(size=5)[k % 5] * (1 + data.x) + rng.normal(size=rows)
    return data.assign(y=data.x + noise, count=rng.poisson(np.exp(1 + 0.3 * (data.x + noise))))


DATA = table()
X = np.column_stack([np.ones(len(DATA)), DATA.x, DATA.treated])
NAMES = ["Intercept", "x", "treated"]
INIT = dict.fromkeys(NAMES, 0.0)


def eta(p, d):
    return p["Intercept"] + p["x"] * d["x"] + p["treated"] * d["treated"]


def counts(p, d):
    return poisson.logpmf(d["count"], jnp.exp(eta(p, d)))


def normal(p, d):
    return norm.logpdf(d["y"], eta(p, d), p["sigma"])


def by_predictor(p, d):
    return poisson.logpmf(d["count"], jnp.exp(p["eta"]))


POISSON = {
    "formula": lambda data=DATA, **options: glm("count ~ x + treated", data, "poisson", **options).fit(),
    "by hand": lambda data=DATA, **options: jaxmle.fit(counts, INIT, data, **options),
    "predictor": lambda data=DATA, **options: jaxmle.fit(
        by_predictor, {"eta": jaxmle.predictor("~ x + treated")}, data, **options
    ),
}


def column(fit, name="stderr"):
    """A column of the table, for the three coefficients."""
    return fit.table()[name].rename(lambda label: label.removeprefix("eta:"))[NAMES].to_numpy()


# R: vcovHC(m, type), vcovCL(m, ~firm, type), NeweyWest(m, 3, prewhite = FALSE), for m = glm(count ~ x + treated,
# poisson); and svyglm on svydesign(~psu, strata = ~stratum, weights = ~1, nest = TRUE).
FROM_R = [
    ({"kind": "HC1"}, [0.13477546, 0.19761222, 0.26667820]),
    ({"kind": "HC3"}, [0.13966519, 0.20936346, 0.27879073]),
    ({"kind": "CR2"}, [0.13630979, 0.20209711, 0.27090918]),
    ({"cluster": ["firm"]}, [0.18045906, 0.26092833, 0.33144978]),
    ({"cluster": "firm", "kind": "HC1"}, [0.18199491, 0.26314904, 0.33427068]),
    ({"lags": 3}, [0.11534938, 0.17406652, 0.24528592]),
    ({"strata": "stratum"}, [0.13329256, 0.19649201, 0.26404085]),
    ({"strata": "stratum", "cluster": "psu"}, [0.10321340, 0.16667535, 0.21046886]),
]


@pytest.mark.parametrize("name", POISSON)
def test_each_kind_in_each_model(name):
    fit = POISSON[name]()
    for options, expected in FROM_R:
        assert_allclose(column(fit.robust(**options)), expected, 1e-6)


def test_least_squares_however_it_is_written():
    """R: vcovCL of lm(y ~ x + treated), by ~firm with type HC3 and HC2, and by ~firm + year with HC0."""
    by_hand = jaxmle.fit(normal, INIT | {"sigma": jaxmle.positive(1.0)}, DATA)
    for fit in (lmm("y ~ x + treated", DATA).fit(), glm("y ~ x + treated", DATA).fit(), by_hand):
        assert_allclose(column(fit.robust("firm", kind="HC3")), [0.81956926, 0.57745276, 2.07247409], 1e-6)
        assert_allclose(column(cr2 := fit.robust("firm", kind="CR2")), [0.67298270, 0.47126341, 1.48302831], 1e-6)
        assert_allclose(column(cr2, "df"), dense_cr2(X, np.eye(len(X)), DATA.y, np.eye(3))[1], 1e-5)
        both = fit.robust(DATA[["firm", "year"]])
        assert_allclose(column(both), [0.77553737, 0.83863181, 0.79582878], 1e-6)
        assert_allclose(column(both, "df"), np.min([column(fit.robust(way), "df") for way in ("firm", "year")], 0))


def dense_cr2(X, cov, y, contrasts):
    """Bell and McCaffrey's errors and degrees of freedom, from matrices over all the rows once they are whitened."""
    whitener = np.linalg.inv(np.linalg.cholesky(cov))
    X, y = whitener @ X, whitener @ y
    residual, vectors = np.eye(len(X)) - X @ np.linalg.pinv(X), []
    for rows in DATA.groupby("firm").indices.values():
        values, basis = np.linalg.eigh(residual[np.ix_(rows, rows)])
        adjustment = basis * np.where(values > 1e-9, abs(values) + 1e-300, np.inf) ** -0.5 @ basis.T
        vectors.append(contrasts @ np.linalg.pinv(X)[:, rows] @ adjustment @ residual[rows])
    grams = [V @ V.T for V in np.swapaxes(vectors, 0, 1)]
    return np.linalg.norm(vectors @ y, axis=0), [np.trace(gram) ** 2 / np.square(gram).sum() for gram in grams]


def test_cr2_of_mixed_models_and_of_a_coefficient_for_each_cluster():
    fit = lmm("y ~ x + treated + (1 | firm)", DATA, var_weights="w").fit()
    same_firm = np.equal.outer(*[DATA.firm.to_numpy()] * 2)
    cov = np.diag(fit.sigma**2 / DATA.w) + fit.params["sd"]["firm"] ** 2 * same_firm
    robust = fit.robust(kind="CR2")
    assert_allclose([column(robust), column(robust, "df")], dense_cr2(X, cov, DATA.y, np.eye(3)), 1e-6)
    by_ml = [model("y ~ x + treated + (1 | firm)", DATA).fit(reml=False).robust(kind="CR2") for model in (lmm, glmm)]
    assert_allclose(*(column(each, "df") for each in by_ml), 0.02)

    row = lmm("y ~ x + factor(firm)", DATA).fit().robust("firm", kind="CR2").table().loc[["x"], ["stderr", "df"]]
    design = np.column_stack([DATA.x, pd.get_dummies(DATA.firm)])
    assert_allclose(row.T, dense_cr2(design, np.eye(len(X)), DATA.y, np.eye(9)[:1]), 1e-6)


@pytest.mark.parametrize("kind", ["HC0", "CR2"])
def test_every_report_has_the_contrasts_degrees_of_freedom(kind):
    for fit in (glm("count ~ x + treated", DATA, "poisson").fit(), lmm("y ~ x + treated", DATA).fit()):
        fit = pickle.loads(pickle.dumps(fit.robust("firm", kind=kind)))
        row, ends = fit.contrast("Intercept + treated").iloc[0], ["lower", "upper"]
        assert row["df"] < 4
        assert_allclose(fit.derive(lambda p: p["Intercept"] + p["treated"]).iloc[0][ends], row[ends], 1e-6)
        predicted = fit.predict({"x": [0.0], "treated": [1.0]}, interval="confidence")[ends].iloc[0]
        assert_allclose(predicted if fit.model.is_linear else np.log(predicted), row[ends], 1e-6)
        assert_allclose(fit.means(at={"x": 0, "treated": 1}).table()["df"], row["df"], 1e-6)
        assert_allclose(fit.anova()["pvalue"], fit.table()["pvalue"].iloc[1:], 1e-6)
        assert_allclose(fit.confint(names="treated"), fit.table().loc[["treated"], ends], 1e-6)
        assert "df" not in fit.table(ddf="z")
        assert_allclose(fit.effects("treated")["df"], fit.table()["df"]["treated"], 0.2)
    lifetimes = glm("w ~ treated", DATA, "weibull").fit().robust("firm", kind=kind)
    median, df = lifetimes.quantile(0.5, {"treated": [0.0]}).iloc[0], lifetimes.table()["df"]["Intercept"]
    assert_allclose(
        np.log(median["upper"] / median["estimate"]), stats.t.ppf(0.975, df) * median["stderr"] / median["estimate"]
    )
    assert lifetimes.survival([2, 4, 6], DATA[:2]).shape == (6, 4)
    by_hand, formula = (POISSON[name]().robust("firm", kind=kind) for name in ("by hand", "formula"))
    assert_allclose(*(each.derive(lambda p: p["x"] - p["treated"]) for each in (by_hand, formula)), 1e-5)
    assert_allclose(by_hand.confint(method="wald", names="x"), formula.confint(names="x"), 1e-5)


def test_the_default_keeps_g_less_one_only_where_it_covers():
    """With equal clusters, an error's bias and distribution are those of a t test of their means."""
    g, rng = np.repeat(np.arange(6), 5), np.random.default_rng(0)
    data = pd.DataFrame({"g": g, "treated": g % 2, "arm": (g % 3).astype(str), "y": rng.normal(size=30)})
    assert lmm("y ~ 1", data).fit().robust("g").table()["df"].tolist() == [5]
    means = data.groupby("g").y.mean()
    row = lmm("y ~ treated", data).fit().robust("g").table().loc["treated"]
    assert_allclose(row[["lower", "upper"]], stats.ttest_ind(means[1::2], means[::2]).confidence_interval(), 1e-4)

    # Among many clusters, only four are treated.
    many = pd.DataFrame({"g": (g := np.arange(1200) // 3), "treated": 1.0 * (g < 4), "y": rng.normal(size=1200)})
    df = lmm("y ~ treated", many).fit().robust("g").table()["df"]
    assert df["Intercept"] == 399 and 2 < df["treated"] < 3.1


def test_a_joint_test_under_cr2_is_hotellings():
    """Where each cluster holds the same design, the test is that of the mean of the clusters' own estimates."""
    data = pd.DataFrame({"g": np.arange(21) // 3, "arm": [*"abc"] * 7, "y": np.random.default_rng(0).normal(size=21)})
    gaps = np.diff(data.y.to_numpy().reshape(7, 3))
    statistic = 7 * gaps.mean(0) @ np.linalg.solve(np.cov(gaps.T), gaps.mean(0)) * 5 / 12
    row = lmm("y ~ arm", data).fit().robust("g", kind="CR2").anova().iloc[0]
    assert_allclose(row[["statistic", "den_df", "pvalue"]], [statistic, 5, stats.f.sf(statistic, 2, 5)], 1e-8)


OPTIONS = [{"cluster": "firm"}, {"cluster": "firm", "kind": "CR2"}, {"strata": DATA.stratum}, {"lags": 2}]


@pytest.mark.parametrize("options", OPTIONS)
def test_many_fits_equal_single_ones(options):
    data, model = DATA.assign(half=np.arange(120) % 2), glm("count ~ x + treated", DATA, "poisson")
    responses = model.fit_many(np.array([DATA["count"][::-1], DATA["count"]])).robust(**options)
    alone = model.fit().robust(**options)
    for report in (lambda fit: fit.table(), lambda fit: fit.contrast(["x", "treated"], joint=True)):
        assert_allclose(report(responses).loc[1], report(alone), 1e-5)
        assert_allclose(report(responses[1:][0]), report(alone), 1e-5)
    half = {name: value[1::2] if np.ndim(value) else value for name, value in options.items()}
    expected = POISSON["formula"](data[1::2]).robust(**half).table()
    groups = [glm("count ~ x + treated", data, "poisson").fit_many(by="half")]
    for fits in (*groups, jaxmle.fit_many(counts, INIT, data, by="half")):
        assert_allclose(fits.robust(**options).table().loc[1].loc[NAMES], expected, 1e-5)


@pytest.mark.filterwarnings("ignore:Clustering both ways")
@pytest.mark.parametrize("options", [{"cluster": ["psu", "firm"]}, {"strata": "stratum"}, {"lags": 2}, {"kind": "HC1"}])
def test_other_routes_give_the_same_errors(options, set_policy):
    fit = lambda: glm("count ~ x + factor(f)", DATA, "poisson").fit()
    dense = fit().robust(**options).cov
    set_policy(run_numbers=64)
    assert_allclose(fit().robust(**options).cov, dense, 1e-5, 1e-9)
    set_policy(wide_columns=10, dense_design_work=10)
    wide = fit()
    assert wide.model.wide_blocks
    if "cluster" in options:  # Which variances are negative depends on the coefficients that are seen together.
        plain = [wide.robust(way).stderr["mean"][1] ** 2 for way in ("psu", "firm", DATA.psu + 4 * DATA.firm)]
        assert_allclose(wide.robust(**options).stderr["mean"][1] ** 2, plain[0] + plain[1] - plain[2], 0.05)
    else:
        assert_allclose(wide.robust(**options).cov, dense, 1e-5, 1e-9)


@pytest.mark.parametrize("options", [{"kind": "HC0"}, {"kind": "CR2"}])
def test_long_clusters_of_a_hand_written_fit(options, set_policy):
    fit = POISSON["by hand"](sampling_weights=DATA.w * (DATA.index % 7 > 0))
    short = fit.robust("firm", **options).table()
    set_policy(run_numbers=64)
    assert_allclose(fit.robust("firm", **options).table(), short, 1e-8)


def test_a_sparse_factor_across_the_clusters_has_the_leverage_of_a_dense_one(set_policy):
    def reports():
        fit = glm("count ~ x + f", DATA.astype({"f": "category"}), "quasi_poisson").fit().robust("firm")
        tables = fit.table(), fit.predict(DATA[:3], interval="confidence"), fit.effects("x"), fit.confint()
        return np.concatenate([np.ravel(each) for each in (*tables, fit.contrast(["x", "f[T.3]"], joint=True))])

    dense = reports()
    set_policy(wide_columns=10, dense_design_work=10)
    assert_allclose(reports(), dense, 1e-5)


def test_leverage_beside_a_sparse_factor_within_the_clusters(set_policy):
    data = DATA.assign(store=(DATA.firm * 2 + DATA.index % 2).astype("category"))
    report = lambda: lmm("y ~ x + store", data).fit().robust("firm").table().loc["x"]
    dense = report()
    set_policy(wide_columns=10, dense_design_work=10)
    assert dense["df"] < 7
    assert_allclose(report(), dense, 1e-6)


@pytest.mark.parametrize("options", [{"kind": "HC1"}, {"kind": "HC3"}, {"strata": "stratum"}, OPTIONS[1]])
def test_frequencies_are_repeated_rows(options):
    data = DATA.assign(n=np.arange(120) % 4)
    expected = POISSON["formula"](data.loc[data.index.repeat(data.n)]).robust(**options)
    for name in ("formula", "by hand"):
        robust = POISSON[name](data, freq_weights="n").robust(**options)
        assert_allclose(column(robust, "upper"), column(expected, "upper"), 1e-5)


def test_a_negative_variance_from_two_ways_is_reported():
    with pytest.warns(UserWarning, match="negative variance"):
        assert np.linalg.eigvalsh(POISSON["formula"]().robust(["firm", "year"]).cov).min() > -1e-12


REFUSED = {
    "kind must be": {"kind": "HC9"},
    "lags must be a whole": {"lags": 1.5},
    "fewer than the 120 rows": {"lags": 120},
    "one series": {"lags": 2, "cluster": "firm"},
    "or two to cluster both ways": {"cluster": ["firm", "year", "psu"]},
    "two ways": {"cluster": ["firm", "year"], "strata": "stratum"},
    "CR2 is for independent": {"strata": "stratum", "kind": "CR2"},
    "stratum 'n' has only one cluster": {"strata": "stratum", "cluster": DATA.psu * (DATA.stratum != "n")},
    "stratum 7 has only one row": {"strata": 7 * (DATA.index == 5)},
    "strata has a missing label in row 4": {"strata": DATA.stratum.where(DATA.index != 4)},
    "strata must have one label for each": {"strata": [1, 2, 3]},
    "at least two clusters": {"cluster": ["firm", np.ones(120)]},
}


@pytest.mark.parametrize("name", ["formula", "by hand"])
def test_refusals(name):
    fit = POISSON[name]()
    for message, options in REFUSED.items():
        with pytest.raises(ValueError, match=message):
            fit.robust(**options)


def test_refusals_of_models(monkeypatch):
    with pytest.raises(ValueError, match="'firm' ties rows together"):
        lmm("y ~ x + (1 | firm)", DATA).fit().robust(lags=2)
    monkeypatch.setattr("jaxmle.formula.batches.MOST_SAMPLED", 200)
    streamed = glm("count ~ x + treated", jaxmle.stream(lambda: iter([DATA[:50], DATA[50:]])), "poisson").fit()
    assert_allclose(column(streamed.robust(kind="HC1")), FROM_R[0][1], 1e-6)
    with pytest.raises(ValueError, match="every row at once"):
        streamed.robust(lags=2)
