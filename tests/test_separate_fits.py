"""Fits by group and for each version of a column: each equals the fit made alone, by whichever route it is made."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import glm, glmm, lmm, positive, predictor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def study(n=180, seed=0):
    rng = np.random.default_rng(seed)
    g, x, arm = rng.integers(20, size=n), rng.normal(50, 10, n), rng.choice(list("abc"), n)
    eta = 0.03 * (x - 50) + rng.normal(0, 0.6, 20)[g] + rng.normal(0, 0.03, 20)[g] * (x - 50)
    y = eta + rng.normal(size=n)
    frame = pd.DataFrame({"y": y, "x": x, "arm": arm, "g": g, "id": np.arange(n), "w": rng.integers(1, 4, n)})
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta)))
    return frame.assign(snp=0.0, count=counts, case=y > 0, grade=np.digitize(y, [-0.5, 0.6]), h=rng.integers(5, size=n))


DATA, SITES = study(), study(1400, 1).assign(site=np.random.default_rng(2).choice(12, 1400, p=np.arange(6, 18) / 138))
MARKERS = np.random.default_rng(3).binomial(2, 0.35, (14, len(DATA))) * 1.0
MARKERS[1, :5], MARKERS[2], MARKERS[3, DATA["g"] == 4], MARKERS[4, DATA["arm"] == "a"] = np.nan, 1.0, np.nan, np.nan
_LOADINGS = (
    np.random.default_rng(4).normal(size=(len(DATA), 250)) + np.random.default_rng(5).normal(size=(20, 250))[DATA["g"]]
)
KINSHIP = {"id": pd.DataFrame(_LOADINGS @ _LOADINGS.T / 400)}


def batched(fits):
    """The positions of the fits that were made in a batch."""
    return {k for portion in fits._estimator.kept if portion.is_batch for k in portion.members.tolist()}


def assert_alone(fits, k, alone):
    table = fits.table().loc[fits.labels[k]]
    assert_allclose(table.loc[alone.table().index], alone.table(), rtol=2e-4, atol=2e-6)
    assert table.drop(alone.table().index).isna().all().all()
    assert_allclose([fits.loglik[k], fits.nobs[k], fits.aic[k]], [alone.loglik, alone.nobs, alone.aic], rtol=1e-8)
    places = [fits._parameters.names.index(name) for name in alone.cov]
    assert_allclose(fits.cov[k][np.ix_(places, places)], alone.cov, rtol=2e-3, atol=1e-6)
    assert fits.status[k] == alone.status


SCANS = {
    "least squares": (lambda d: lmm("y ~ snp * arm + x", d, var_weights="w"), {}),
    "intercepts": (lambda d: lmm("y ~ snp + x + arm + (1 | g)", d), {}),
    "slopes": (lambda d: lmm("y ~ snp * x + offset(w) + (x | g)", d, var_weights="w"), {"reml": False}),
    "kinship": (lambda d: lmm("y ~ snp + x + (1 | id)", d, known_cov=KINSHIP), {}),
    "kinship, ml": (lambda d: lmm("y ~ snp:x + x + (1 | id)", d, known_cov=KINSHIP, var_weights="w"), {"reml": False}),
    "held": (
        lambda d: lmm("y ~ snp + (1 | id)", d, known_cov=KINSHIP),
        {"fix": {"sd(Intercept|id)": 0.6, "sigma": 0.9}},
    ),
    "held sd": (lambda d: lmm("y ~ snp + x + (1 | g)", d), {"fix": {"sd(Intercept|g)": 0.5}}),
    "transforms": (lambda d: lmm("y ~ scale(snp) + I(snp > 1):x + (1 | g)", d), {}),
    "genotypes": (lambda d: glm("case ~ C(snp) + x", d, "binomial"), {}),
    "logistic": (lambda d: glm("case ~ snp + x + arm", d, "binomial", freq_weights="w"), {}),
    "held size": (lambda d: glm("count ~ snp + x", d, "negative_binomial"), {"fix": {"size": 2.0}}),
    "dispersion": (lambda d: glm("y ~ x", d, dispersion="~ snp"), {}),
    "ordinal": (lambda d: glm("grade ~ snp + x", d, "ordinal"), {}),
    "glmm": (lambda d: glmm("count ~ snp + x + (1 | g)", d, "negative_binomial"), {}),
    "glmm, held": (lambda d: glmm("case ~ snp + (0 + w | g)", d, "binomial"), {"fix": {"sd(w|g)": 0.3}}),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_a_batch_and_equals_the_fits_made_alone(name):
    build, options = SCANS[name]
    fits = build(DATA.assign(snp=MARKERS[-1] * (name != "intercepts"))).fit_many(columns={"snp": MARKERS}, **options)
    assert batched(fits) >= {0, 1, 3, *range(5, 14)} and 2 not in batched(fits)
    for k in (0, 1, 3, 4):
        assert_alone(fits, k, build(DATA.assign(snp=MARKERS[k])).fit(**options))


@pytest.mark.parametrize(
    "build, options",
    [
        (lambda d: lmm("y ~ snp + x + (1 | g) + (1 | h)", d, var_weights="w"), {}),
        (lambda d: lmm("y ~ snp + (1 | g) + (1 | h)", d), {"fix": {"sd(Intercept|h)": 0.2}}),
        (lambda d: lmm("y ~ snp * x", d, residual="ar1(id | 1)", dispersion="~ x"), {}),
    ],
)
def test_a_scan_of_any_covariance_shares_its_equations(build, options):
    fits = build(DATA.assign(snp=MARKERS[-1])).fit_many(columns={"snp": MARKERS}, **options)
    assert batched(fits) == {0, *range(5, 14)}
    assert_alone(fits, 0, build(DATA.assign(snp=MARKERS[0])).fit(**options))


GROUPS = {
    "least squares": lambda d: lmm("y ~ x + arm", d),
    "lmm": lambda d: lmm("y ~ x + arm + (1 | g)", d, var_weights="w"),
    "slopes": lambda d: lmm("y ~ x + (x | g)", d),
    "glm": lambda d: glm("count ~ x + arm + offset(log(w))", d, "negative_binomial"),
    "ordinal": lambda d: glm("grade ~ x", d, "ordinal"),
    "glmm": lambda d: glmm("count ~ x + (1 | g)", d, "poisson"),
}


@pytest.mark.parametrize("name", GROUPS)
def test_groups_are_a_batch_and_equal_the_fits_made_alone(name):
    data = SITES.query("site != 3 or arm != 'a'").assign(x=lambda d: d["x"].where(d["id"] % 50 > 0))
    fits = GROUPS[name](data).fit_many(by="site")
    assert len(batched(fits)) >= 10
    for site in (0, 3, 11):
        assert_alone(fits, site, GROUPS[name](data[data["site"] == site]).fit())


def test_models_that_have_no_batch():
    for build, options in [
        (lambda d: glmm("case ~ snp + (1 | g) + (1 | h)", d, "binomial"), {}),
        (lambda d: glm("case ~ snp + x", d, "binomial"), {"firth": True}),
        (lambda d: glm("count ~ snp", d, "quasi_poisson"), {}),
    ]:
        fits = build(DATA).fit_many(columns={"snp": MARKERS[:3]}, **options)
        assert_allclose(fits.table().loc[1], build(DATA.assign(snp=MARKERS[1])).fit(**options).table(), rtol=1e-8)
        assert np.isnan(fits.coef["snp"][2]) and fits.converged.all()


@pytest.mark.parametrize("formula", ["~ x + arm", "~ bs(x, df=4)"])
def test_a_predictor_has_the_knots_and_scales_of_its_group(formula):
    loglik = lambda p, d: norm.logpdf(d["y"], p["mu"], p["sigma"] * jnp.exp(p["slope"] * d["w"]))
    init = {"mu": predictor(formula), "sigma": positive(1.0), "slope": 0.0}
    fits = jaxmle.fit_many(loglik, init, SITES, by="site")
    assert len(batched(fits)) == (0 if "bs" in formula else 12)
    assert_alone(fits, 5, jaxmle.fit(loglik, init, SITES[SITES["site"] == 5]))


@pytest.mark.parametrize("kept_bytes", [0, 2**25])
def test_the_methods_of_many_fits(kept_bytes, set_policy):
    set_policy(kept_bytes=kept_bytes)
    build = lambda d, terms="snp * x": lmm(f"y ~ {terms} + (1 | g)", d)
    markers = pd.DataFrame(MARKERS, [f"rs{k}" for k in range(14)])
    fits, alone = build(DATA).fit_many(columns={"snp": markers}), build(DATA.assign(snp=MARKERS[1])).fit()
    for ask in [
        lambda fit: fit.contrast(["snp = 0", "snp:x = 0"], joint=True),
        lambda fit: fit.anova(),
        lambda fit: fit.table(ddf="z"),
        lambda fit: fit.confint(method="wald"),
        lambda fit: fit.derive(lambda p: p["sigma"] ** 2),
    ]:
        assert_allclose(ask(fits).loc["rs1"], ask(alone), rtol=1e-4)
    few = pickle.loads(pickle.dumps(fits))[1:3]
    for ask in [lambda fit: fit.robust().table(), lambda fit: fit.slopes("x").table(), lambda fit: fit.confint()]:
        assert_allclose(ask(few).loc["rs1"], ask(alone), rtol=1e-4)
    assert_allclose(fits.random_cov["g"][1], alone.random_cov["g"], rtol=1e-4)
    assert_allclose(fits.loc["rs1"].predict(), alone.predict())
    test = jaxmle.compare(build(DATA, "snp + x").fit_many(columns={"snp": markers}), fits).loc["rs1", "statistic"]
    assert_allclose(
        test, jaxmle.compare(build(DATA.assign(snp=MARKERS[1]), "snp + x").fit(), alone)["statistic"][1], 1e-5
    )
    assert "snp:x" in str(fits.summary()) and fits.contrast("snp = 0").loc["rs2"].isna().all().all()


def test_a_factor_that_does_not_vary_in_a_fit_has_no_coefficient():
    fits, alone = (
        lmm("y ~ x * arm + (1 | g)", DATA).fit_many(by="arm"),
        lmm("y ~ x + (1 | g)", DATA.query("arm == 'b'")).fit(),
    )
    assert_alone(fits, 1, alone)
    assert_allclose(fits[1].predict(DATA.query("arm == 'b'")), alone.predict())
    assert_allclose(fits.anova().loc["b", "x"], alone.anova().loc["x"])
    assert "Intercept" in str(fits[1].summary())
    fits = glm("case ~ C(snp) + x", DATA.assign(snp=MARKERS[0]), "binomial").fit_many(columns={"snp": MARKERS[2:3]})
    assert_alone(fits, 0, glm("case ~ x", DATA, "binomial").fit())


def test_a_bad_marker_or_group_fails_alone():
    markers = MARKERS.copy()
    markers[5, 0], markers[6], markers[7] = np.inf, np.nan, DATA["case"]
    with pytest.warns(UserWarning, match="cannot be built for the dataset 5: Column 'snp' is infinite"):
        fits = glm("case ~ snp + x", DATA, "binomial").fit_many(columns={"snp": markers})
    assert list(fits.status[4:9]) == ["interior", "invalid", "invalid", "unbounded", "interior"]
    assert fits.coef.iloc[5:8].isna().all().all() and fits[5].status == "invalid" and fits[7].coef.isna().all()
    fits = lmm("y ~ x + (1 | g)", SITES.query("site > 0 or g == 1")).fit_many(by="site")
    assert list(fits.converged) == [False] + [True] * 11


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"columns": {"snp": MARKERS[:, 1:]}}, "a column for each of the data's 180 rows"),
        ({"columns": {"snp": MARKERS[0]}}, "a row for each fit"),
        ({"columns": {"snip": MARKERS}}, "Did you mean 'snp'"),
        ({"columns": {"h": MARKERS}}, "no column in the model named 'h'"),
        ({"columns": {"snp": MARKERS, "x": MARKERS[:2]}}, "differ in their number of rows"),
        ({"columns": {"snp": MARKERS.astype(str)}}, "must hold numbers"),
        ({"by": "sight"}, "no column 'sight'"),
        ({"by": np.arange(5)}, "5 labels"),
        ({"by": "h", "columns": {"snp": MARKERS}}, "takes one of these"),
        ({}, "takes one of these"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        lmm("y ~ snp + x", DATA).fit_many(**arguments)


def test_markers_that_have_changed_are_noticed():
    markers = MARKERS.copy()
    fits = lmm("y ~ snp + x", DATA).fit_many(columns={"snp": markers})
    markers[0] = DATA["y"].round()
    with pytest.raises(ValueError, match="changed since"):
        fits[0]


def test_a_mapped_file_is_read_a_block_at_a_time(tmp_path, set_policy):
    set_policy(kept_bytes=0)
    np.save(tmp_path / "markers.npy", np.random.default_rng(0).integers(3, size=(1500, len(SITES)), dtype=np.int8))
    markers, model = np.load(tmp_path / "markers.npy", mmap_mode="r"), lmm("y ~ snp + x + (1 | g)", SITES)
    tracemalloc.start()
    fits = model.fit_many(columns={"snp": markers}, batch_size=60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * markers.size / 1.5
    assert_allclose(fits.coef.iloc[-1], lmm("y ~ snp + x + (1 | g)", SITES.assign(snp=markers[-1])).fit().coef, 1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda: lmm("y ~ x + (x | g)", DATA, var_weights="w"),
        lambda: lmm("y ~ x + arm", DATA),
        lambda: glm("case ~ x", DATA, "binomial", freq_weights="w"),
        lambda: glmm("count ~ x + (1 | g)", DATA, "negative_binomial", freq_weights="w"),
    ],
)
def test_a_batch_of_drawn_clusters_equals_their_single_fits(build):
    fit = build().fit()
    together, singly = (fit.bootstrap(count, 0, cluster="g") for count in (12, 3))
    assert_allclose(together.loglik[:3], singly.loglik, rtol=1e-8)
    assert_allclose(together[:3].table(), singly.table(), rtol=1e-3, atol=1e-6)


def test_many_responses_stay_a_batch_past_the_size_that_is_traced(set_policy, monkeypatch):
    set_policy(most_traced_laplace=0)
    monkeypatch.delattr("jaxmle.running.runner.Runner.in_sequence")
    Y = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(1, 0.5, (12, 20)))[:, DATA["g"]])
    fits = glmm("~ x + (1 | g)", DATA, "poisson").fit_many(Y)
    monkeypatch.undo()
    assert_allclose(fits[7].table(), glmm("y ~ x + (1 | g)", DATA.assign(y=Y[7]), "poisson").fit().table(), 1e-4)
