"""Features that meet must agree with what each of them means alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle


@pytest.fixture(scope="module")
def data():
    rng, g = np.random.default_rng(0), np.arange(120) // 5
    table = pd.DataFrame({"g": g, "arm": np.where(g % 2, "p", "q"), "u": rng.uniform(0, 3, 120)})
    table["x"], table["z"] = rng.normal(size=(2, 120))
    mean = 0.4 * table.x + np.sin(2.5 * table.u) * (1 + g % 2) + 0.6 * rng.normal(size=24)[g]
    return table.assign(y=mean + 0.4 * rng.normal(size=120), count=rng.poisson(np.exp(1 + mean / 2)))


@pytest.mark.parametrize(
    ("terms", "random"),
    [
        ("s(u, k=6) + x", True),
        ("arm + s(u, k=6, by=arm) + s(x, k=4, bs='cc') + (1 | g)", False),
        ("s(u, k=6, by=x) + arm + (0 + u | g)", True),
    ],
)
def test_effects_follow_the_whole_curve_of_a_smooth(data, terms, random):
    fit = jaxmle.glmm(f"count ~ {terms}", data, "poisson").fit()
    mean = lambda **columns: fit.predict(data.assign(**columns), random).mean()
    for name in ("u", "x"):
        slope = (mean(**{name: data[name] + 1e-5}) - mean(**{name: data[name] - 1e-5})) / 2e-5
        assert_allclose(fit.effects(name, random=random)["estimate"], slope, rtol=1e-5)
    if "arm" in terms:
        assert_allclose(fit.effects("arm", random=random)["estimate"], mean(arm="q") - mean(arm="p"), rtol=1e-8)


def test_the_effect_of_a_smooth_at_one_row_has_the_error_of_its_slope(data):
    fit = jaxmle.lmm("y ~ s(u, k=6) + x", data).fit()
    effect, slope = fit.effects("u", data={"u": [1.0], "x": [0.0]}), fit.slopes("u", at={"u": 1.0}).table()
    assert_allclose(effect[["estimate", "stderr"]], slope[["estimate", "stderr"]], rtol=1e-6)


def test_a_scan_beside_a_smooth_gives_the_single_fits(data):
    markers, formula = np.random.default_rng(1).normal(size=(12, len(data))), "y ~ s(u, k=5) + z"
    fits = jaxmle.lmm(formula, data).fit_many(columns={"z": markers})
    assert_allclose(fits.table().loc[7], jaxmle.lmm(formula, data.assign(z=markers[7])).fit().table(), rtol=1e-5)


def test_a_small_structured_scan_has_the_tests_of_the_single_fits(data):
    data, markers = data[:48].assign(t=np.arange(48) % 4), np.random.default_rng(1).normal(size=(12, 48))
    model = lambda table: jaxmle.lmm("y ~ x + z", table.assign(id=np.arange(48) // 4), residual="us(t | id)")
    fits, single = model(data).fit_many(columns={"z": markers}), model(data.assign(z=markers[7])).fit()
    assert single.table().loc["z", "pvalue"] > single.table(ddf="satterthwaite").loc["z", "pvalue"]
    assert_allclose(fits.table().loc[7], single.table(), rtol=1e-4)


def test_a_constraint_keeps_its_precision_under_a_covariance_structure(data):
    data, residual = data.assign(t=np.arange(120) % 5), "ar1(t | g)"
    equal = jaxmle.lmm("y ~ x + z", data, residual=residual).fit(reml=False, equal=lambda p: p["x"] - p["z"])
    merged = jaxmle.lmm("y ~ I(x + z)", data, residual=residual).fit(reml=False)
    assert_allclose(equal.table().loc["x"], merged.table().iloc[1], rtol=1e-4)


def test_a_constraint_counts_in_a_quasi_dispersion(data):
    equal = jaxmle.glm("count ~ u + x + z", data, "quasi_poisson").fit(equal=lambda p: p["x"] - p["z"], fix={"u": 0})
    merged = jaxmle.glm("count ~ I(x + z)", data, "quasi_poisson").fit()
    assert_allclose(equal.table().loc["x"], merged.table().iloc[1], rtol=1e-5)


def test_a_constraint_leaves_the_levels_of_a_wide_factor_their_errors(data, set_policy):
    def reports():
        model = jaxmle.glm("count ~ 0 + C(g) + x", data, "poisson")
        pinned, bound = model.fit(equal=lambda p: p["x"] - 0.2), model.fit(nonnegative=lambda p: -p["x"])
        many = model.fit_many([data["count"], data["count"] + 1], equal=lambda p: p["x"] - 0.2)
        return [pinned.stderr["mean"], pinned.table(), bound.table()["stderr"], many.stderr["mean"]]

    dense = reports()
    set_policy(wide_columns=10, dense_design_work=0)
    for found, expected in zip(reports(), dense, strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-9)


def test_a_cox_replicate_is_the_fit_to_the_rows_that_were_drawn(data):
    data = data.assign(time=np.ceil(np.exp(data.y / 2)), event=1, once=1)
    plain, weighted = (jaxmle.glm("Surv(time, event) ~ x", data, "cox", freq_weights=w).fit() for w in (None, "once"))
    assert_allclose(*(fit.bootstrap(2, 0, cluster="g").coef for fit in (plain, weighted)), rtol=1e-6)


def test_means_over_new_groups_average_the_variance_over_the_other_factors(data):
    fit = jaxmle.glmm("count ~ side + (side | g)", data.assign(side=np.where(data.u > 1.5, "a", "b")), "poisson").fit()
    by_side = fit.predict({"side": ["a", "b"]}, random="average")
    assert_allclose(fit.means("side", random="average").table()["estimate"], by_side, rtol=1e-6)
    assert_allclose(fit.means(random="average").table()["estimate"], np.sqrt(by_side.prod()), rtol=1e-6)


@pytest.mark.parametrize("hurdle", [None, "~ 1"])
def test_means_over_new_groups_need_no_time_for_a_series(data, hurdle):
    data = data.assign(t=np.arange(120) % 5, half=np.where(np.arange(120) % 5 > 2, "a", "b"))
    fit = jaxmle.glmm("count ~ arm + ar1(t | g)", data, "poisson", hurdle=hurdle).fit()
    expected = fit.predict({"arm": ["p", "q"], "t": [3, 3]}, random="average")
    assert_allclose(fit.means("arm", random="average").table()["estimate"], expected, rtol=1e-6)
    with pytest.raises(ValueError, match="depends on 'half'"):
        jaxmle.glmm("count ~ arm + rr(half | g, rank=1)", data, "poisson").fit().means("arm", random="average")
