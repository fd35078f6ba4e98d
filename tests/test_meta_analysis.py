"""Meta-analysis against metafor, and least squares against R's lm."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import lmm

STUDIES = pd.DataFrame(
    {
        "y": [0.82, -0.15, 0.41, 1.35, -0.62, 0.09, 0.95, 0.3, -0.4, 0.55, 0.18, 1.1],
        "v": [0.30, 0.003, 0.21, 0.33, 0.12, 0.02, 0.25, 0.4, 0.09, 0.15, 0.05, 0.28],
        "x": [3.0, 1, 2, 5, 2, 4, 1, 3, 5, 2, 4, 3],
        "study": np.arange(12),
    }
)
COLUMNS = ["stderr", "pvalue", "lower", "upper"]


def test_knapp_and_hartung_is_the_default_everywhere():
    """rma(y, v, mods = ~ x, test = "adhoc"), and its predict(newmods = 2)."""
    fit = lmm("y ~ x + (1 | study)", STUDIES, known_variance="v").fit()
    slope = [0.126470360, 0.912310851, -0.267509572, 0.296077473]
    for table in (fit.table(), fit.contrast("x"), fit.derive(lambda p: {"x": p["x"]}), fit.slopes("x").table()):
        assert_allclose(table[["stderr", "lower", "upper", "df"]].iloc[-1], [slope[0], *slope[2:], 10], rtol=1e-5)
    assert_allclose(
        [fit.stderr["mean"][1], fit.cov.loc["x", "x"] ** 0.5, fit.anova()["pvalue"].iloc[0]],
        [slope[0], *slope[:2]],
        rtol=1e-5,
    )
    assert_allclose(fit.confint().loc["x"], slope[2:], rtol=1e-5)
    predicted = fit.predict({"x": [2.0]}, False, interval="confidence")
    assert_allclose(predicted.iloc[0], [0.23789684, -0.22507150, 0.70086518], rtol=1e-5)
    assert_allclose(fit.heterogeneity()[["tau2", "Q", "I2"]], [0.207106805, 25.292865802, 0.67565754447], rtol=1e-5)
    assert "Knapp and Hartung" in fit.summary()

    normal = [0.124120449, 0.908380631, -0.228987659, 0.257555560]  # rma(y, v, mods = ~ x)
    assert_allclose(fit.table(ddf="z").loc["x", COLUMNS], normal, rtol=1e-5)
    assert_allclose(fit.confint(ddf="z").loc["x"], normal[2:], rtol=1e-5)
    assert_allclose(fit.table(ddf="satterthwaite").loc["x", "stderr"], normal[0], rtol=1e-5)


def test_many_meta_analyses_have_each_their_own_factor():
    model, Y = lmm("~ x + (1 | study)", STUDIES, known_variance="v"), np.array([STUDIES["y"], STUDIES["y"] / 9])
    fits = model.fit_many(Y)
    for k, y in enumerate(Y):
        alone = lmm("y ~ x + (1 | study)", STUDIES.assign(y=y), known_variance="v").fit()
        for many, one in [(fits.table().loc[k], alone.table()), (fits[k].cov, alone.cov)]:
            assert_allclose(many, one, rtol=1e-5)
        assert_allclose(fits.robust().table().loc[k], alone.robust().table(), rtol=1e-5)
    assert_allclose(fits[1].table()["stderr"], fits[1].table(ddf="z")["stderr"])  # never narrower than z


def test_a_common_effect_has_z_tests():
    """rma(y, v, mods = ~ x, method = "EE")."""
    fit = lmm("y ~ x", STUDIES, known_variance="v").fit()
    assert_allclose(fit.table().loc["x", COLUMNS], [0.0376080731, 0.02681786404, 0.00955977332, 0.1569807111], 1e-7)
    assert_allclose(fit.heterogeneity()[["Q", "I2", "tau"]], [25.2928658, 0.604631595, 0], rtol=1e-7)
    with pytest.raises(ValueError, match="random term"):
        fit.table(ddf="knapp-hartung")


@pytest.mark.parametrize(
    ("formula", "weights", "expected"),
    [  # AIC, BIC and summary()$r.squared of lm
        ("y ~ x", None, [26.89958273073, 28.35430268010, 0.00444136004]),
        ("y ~ x", 1 / STUDIES["v"], [22.410852117, 23.865572066, 0.162359316]),
        ("y ~ 0 + x", None, [25.424404611, 26.394217911, 0.274729713]),
        ("y ~ x + offset(v)", None, [23.55073349237, 25.00545344174, 0.00398921205]),
    ],
)
def test_least_squares_has_its_own_measures(formula, weights, expected):
    model = lmm(formula, STUDIES, var_weights=weights)
    for fit in (model.fit(), model.fit(reml=False), model.fit_many(STUDIES[["y"]].T)[0]):
        assert_allclose([fit.aic, fit.bic, fit.r2()["marginal"]], expected, rtol=1e-7)
    assert_allclose(model.fit_many(STUDIES[["y"]].T).aic, expected[0], rtol=1e-7)


def test_compare_has_one_criterion_for_all_its_rows():
    frame = STUDIES.assign(lab=np.arange(12) // 2)
    plain, weighted, mixed = (
        lmm(formula, frame, var_weights=weights).fit()
        for formula, weights in [("y ~ x", None), ("y ~ x", "v"), ("y ~ x + (1 | lab)", None)]
    )
    assert_allclose(jaxmle.compare(plain, weighted)["aic"], [plain.aic, weighted.aic])
    assert_allclose(jaxmle.compare(plain, mixed)["aic"], [6 - 2 * plain.loglik, mixed.aic])


def test_kenward_roger_has_nothing_to_adjust_in_a_common_effect():
    frame = {"y": [0.1, 0.5, -0.2, 0.9], "v": [0.1, 0.2, 0.3, 0.4]}
    fit, columns = lmm("y ~ 1", frame, known_variance="v").fit(), ["stderr", "pvalue", "lower"]
    assert_allclose(fit.table(ddf="kenward-roger")[columns], fit.table()[columns])
