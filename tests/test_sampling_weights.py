"""Sampling weights, against R's svyglm(count ~ x + treated, design, quasipoisson) on the same rows."""

import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from test_sandwiches import DATA, INIT, NAMES, POISSON, column, counts

import jaxmle
from jaxmle import glm, glmm, lmm

# svydesign(~1, weights = ~w); with strata = ~stratum; with ~psu and nest = TRUE too; svydesign(~firm, weights = ~w).
DESIGNS = [{}, {"strata": "stratum"}, {"strata": "stratum", "cluster": "psu"}, {"cluster": "firm"}]
WHOLE = [
    [0.13683581, 0.20569752, 0.29413698],
    [0.13693423, 0.20588796, 0.29129670],
    [0.11773774, 0.17931680, 0.26069891],
    [0.13992178, 0.25823313, 0.29823066],
]
LEFT_OUT = (DATA.psu == 0) & (DATA.stratum == "n") | (DATA.index < 5)
PART = [
    [0.13595233, 0.21198265, 0.31774433],
    [0.13643563, 0.21214073, 0.31563910],
    [0.12080766, 0.17454155, 0.29636486],
    [0.13804585, 0.27591160, 0.32959484],
]


@pytest.mark.parametrize("name", POISSON)
def test_the_errors_are_the_designs_at_any_scale(name):
    fit = POISSON[name](DATA.assign(w=1e6 * DATA.w), sampling_weights="w")
    assert_allclose(column(fit, "estimate"), [1.511258494, 0.731127901, -0.011251203], 1e-6)
    assert_allclose([column(fit), column(fit, "df")], [WHOLE[0], [119] * 3], 1e-6)
    assert_allclose([column(fit.robust(**design)) for design in DESIGNS], WHOLE, 1e-6)
    assert column(fit.robust(**DESIGNS[2]), "df").tolist() == [9] * 3
    assert fit.nobs == 120 and np.isnan([fit.aic, fit.bic]).all() and "sampling weights" in fit.summary()
    assert_allclose(column(fit.refit(DATA[::-1])), WHOLE[0], 1e-6)
    with pytest.raises(ValueError, match="pseudo-likelihood"):
        jaxmle.compare(fit.refit(fix={fit.table().index[1]: 0.0}), fit)


def test_rows_that_are_left_out_stay_in_the_design():
    fits = [POISSON["formula"](DATA.assign(x=DATA.x.mask(LEFT_OUT)), sampling_weights="w")]
    fits += [POISSON[name](sampling_weights=DATA.w * ~LEFT_OUT) for name in ("formula", "by hand")]
    for fit in fits:
        assert_allclose([column(fit.robust(**design)) for design in DESIGNS], PART, 1e-6)
        assert [column(fit.robust(**design), "df")[0] for design in DESIGNS[:3]] == [105, 103, 8]


def test_a_weighted_mean():
    mean = np.average(DATA.y, weights=DATA.w)
    expected = [mean, np.linalg.norm(DATA.w * (DATA.y - mean)) / DATA.w.sum() * np.sqrt(120 / 119)]
    both = np.array([DATA.y[::-1], DATA.y])
    fits = [
        lmm("y ~ 1", DATA, sampling_weights="w").fit(),
        lmm("~ 1", DATA, sampling_weights=DATA.w).fit_many(both)[1],
        jaxmle.distribution("normal", DATA.y, sampling_weights=DATA.w).fit(),
        jaxmle.distribution("normal", both, sampling_weights=DATA.w.to_numpy()).fit_many()[1],
    ]
    for fit in fits:
        assert_allclose(fit.table().iloc[0][["estimate", "stderr"]], expected, 1e-6)
    for fit in fits[::2]:
        assert_allclose(fit.bootstrap(300, 0).table()["estimate"][:: 2 - (fit is fits[0])].std(), expected[1], 0.15)
    assert fits[0].simulate(2, 0).shape == (2, 120)


def test_groups_are_fitted_as_if_alone():
    data = DATA.assign(w=DATA.w * (1 + 50 * (DATA.stratum == "n")))
    alone = POISSON["formula"](data[data.stratum == "s"], sampling_weights="w")
    by_formula = glm("count ~ x + treated", data, "poisson", sampling_weights=data.w).fit_many(by="stratum")
    for fits in (by_formula, jaxmle.fit_many(counts, INIT, data, by="stratum", sampling_weights="w")):
        assert_allclose(fits.table().loc["s"].loc[NAMES], alone.table(), 1e-5)
        assert_allclose([fits.loglik[1], fits.nobs[1]], [alone.loglik, 40], 1e-8)
        assert_allclose(fits.robust("psu").table().loc["s"].loc[NAMES], alone.robust("psu").table(), 1e-5)


def test_rows_with_latents_of_their_own():
    def joint(p, y):
        return norm.logpdf(y, p["u"], 0.5) + norm.logpdf(p["u"], p["mu"], p["tau"])

    init = {"mu": 0.0, "tau": jaxmle.positive(1.0), "u": jaxmle.latent(np.zeros(120))}
    fit = jaxmle.fit(joint, init, DATA.y, sampling_weights=DATA.w)
    plain = lmm("y ~ 1", DATA, sampling_weights="w").fit()
    for design in ({}, {"strata": DATA.stratum, "cluster": DATA.psu}):
        assert_allclose(fit.robust(**design).table().loc["mu"], plain.robust(**design).table().iloc[0], 1e-5)


@pytest.mark.parametrize("has_data", [True, False])
def test_a_saved_survey_comes_back(tmp_path, has_data):
    fit, path = POISSON["formula"](sampling_weights="w"), tmp_path / "fit.zip"
    for saved in (
        fit,
        fit.robust("psu", strata="stratum"),
        fit.robust(lags=2),
        fit.robust("firm", kind="CR2"),
    ):
        saved.save(path, data=has_data)
        loaded = jaxmle.load(path) if has_data else jaxmle.load(path, data=DATA)
        assert_frame_equal(loaded.anova(), saved.anova())
    by_hand = POISSON["by hand"](sampling_weights="w").robust("firm")
    by_hand.save(path)
    assert_frame_equal(jaxmle.load(path).confint(0.9), by_hand.confint(0.9))
    assert_frame_equal(jaxmle.load(path, loglik=counts, data=DATA).robust().table(), by_hand.robust().table())


@pytest.mark.parametrize("name", POISSON)
def test_bad_weights_are_located(name):
    for value, text in [(np.nan, "missing"), (-1.0, "-1.0"), (np.inf, "inf")]:
        with pytest.raises(ValueError, match=f"sampling_weights .* 'w' is {text} in row 7"):
            POISSON[name](DATA.assign(w=DATA.w.mask(DATA.index == 7, value)), sampling_weights="w")
    with pytest.raises(ValueError, match=r"sampling_weights .*120"):
        POISSON[name](sampling_weights=[1.0, 2.0])
    with pytest.raises(ValueError, match="not both"):
        POISSON[name](sampling_weights="w", freq_weights="w")


def test_models_that_take_no_sampling_weights():
    for builder in (lmm, glmm):
        with pytest.raises(ValueError, match="each stage of sampling"):
            builder("y ~ x + (1 | firm)", DATA, sampling_weights="w")
    with pytest.raises(ValueError, match="every row at once"):
        glm("y ~ x", jaxmle.stream(lambda: iter([DATA])), sampling_weights="w")
