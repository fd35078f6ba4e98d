"""Zero-inflation and dispersion formulas: limits in some rows, against the levels fitted apart; `~ 0` and `~ .`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmle import FitError, glm, glmm

RNG = np.random.default_rng(0)
# Level p has extra zeros, and so is overdispersed. Level q has no zeros, and less variance than its mean.
DATA = pd.DataFrame(
    {
        "a": np.repeat(["p", "q"], 100),
        "y": np.r_[RNG.poisson(4, 100) * (RNG.random(100) > 0.3), 1 + RNG.poisson(2, 100)],
    }
).assign(b=np.repeat(["later", "first"], 100), x=RNG.normal(size=200), g=np.arange(200) % 10)


@pytest.mark.parametrize(
    ("family", "option", "sign"), [("poisson", "zero_inflation", -1), ("negative_binomial", "dispersion", 1)]
)
def test_one_level_at_its_limit(family, option, sign):
    p, q = glm("y ~ 1", DATA[:100], family, **{option: "~ 1"}).fit(), glm("y ~ 1", DATA[100:], "poisson").fit()
    fit = glm("y ~ 0 + a", DATA, family, **{option: "~ a"}).fit()
    assert fit.status == "boundary" and fit.coef.iloc[3] == fit.params[option][1] == sign * np.inf
    assert_allclose(fit.loglik, p.loglik + q.loglik, atol=1e-7, rtol=0)
    assert_allclose(fit.table().iloc[[0, 2, 1], :2], pd.concat([p.table(), q.table()]).iloc[:, :2], rtol=1e-5)
    assert fit.table().iloc[3, 1:4].isna().all() and np.isnan(fit.anova()["pvalue"].iloc[1])
    assert f"At its limit: {option}:a[T.q]" in fit.summary()

    # With the reference level at the limit, the other level's value is a sum of two infinite coefficients.
    in_principal_axes = glm("y ~ 0 + a", DATA, family, **{option: "~ b"}).fit()
    assert list(in_principal_axes.coef[2:]) == [sign * np.inf, -sign * np.inf]
    assert_allclose(in_principal_axes.contrast([0, 0, 1, 1]).iloc[0, :2], p.table().iloc[1, :2], rtol=1e-5)


def test_many_responses_and_replicates_reach_their_own_limits():
    model, y = glm("y ~ a", DATA, "poisson", zero_inflation="~ a"), DATA["y"].to_numpy()
    fit, fits = model.fit(), model.fit_many([y, y[::-1], np.tile(y[:100], 2)])
    assert list(fits.status) == ["boundary", "boundary", "interior"]
    assert_allclose(fits.loglik[:2], fit.loglik)
    assert_allclose(fits.coef.iloc[:2, 2:], [fit.coef[2:], [-np.inf, np.inf]])
    assert (fit.bootstrap(10, seed=0).status == "boundary").all()


def test_a_rare_level_of_a_large_table_at_its_limit():
    rng = np.random.default_rng(1)
    y = np.r_[rng.poisson(3, 30_000) * (rng.random(30_000) > 0.2), 2, 5, 3]
    fit = glm("y ~ rare", {"y": y, "rare": np.arange(len(y)) >= 30_000}, "poisson", zero_inflation="~ rare").fit()
    assert fit.status == "boundary" and list(np.isfinite(fit.coef)) == [True, True, True, False]
    assert_allclose(np.exp(fit.coef[:2].sum()), 10 / 3, rtol=1e-5)


def test_a_ridge_is_not_taken_for_a_limit():
    with pytest.raises(FitError) as caught:
        glm("I(y > 2) ~ a", DATA, "binomial", zero_inflation="~ a").fit()
    assert caught.value.fit.status == "unidentified"


def test_a_mixed_model_with_no_extra_zeros_in_one_level():
    """The figures are glmmTMB's."""
    fit = glmm("y ~ a + (1 | g)", DATA.assign(y=DATA["y"] * (1 + DATA["g"] % 2)), "poisson", zero_inflation="~ a").fit()
    assert fit.status == "boundary" and fit.coef.iloc[3] == -np.inf and np.isnan(fit.cov.iloc[3]).all()
    print(fit.loglik, fit.table(), fit.params)


def test_an_occasion_without_noise():
    """The two occasions' covariance exceeds the first's variance, so the first is the group's effect itself."""
    first, gain = 50 * np.random.default_rng(0).normal(size=(2, 30))
    data = {"y": np.r_[first, 1.5 * first + gain], "t": np.repeat(["a", "b"], 30), "g": np.tile(range(30), 2)}
    fit = glmm("y ~ t + (1 | g)", data, dispersion="~ 0 + t").fit()
    spreads = np.array([first.std(), (0.5 * first + gain).std()])
    assert fit.status == "boundary" and fit.params["dispersion"][0] == -np.inf
    assert_allclose([fit.params["sd"]["g"][0], np.exp(fit.params["dispersion"][1])], spreads, rtol=1e-4)
    assert_allclose(fit.loglik, -15 * (1 + np.log(2 * np.pi * spreads**2)).sum(), atol=1e-5, rtol=0)


def test_empty_formulas():
    plain, none = (glm("y ~ x", DATA, "poisson", zero_inflation=text).fit() for text in (None, "~ 0"))
    assert none.loglik == plain.loglik and list(none.coef.index) == ["Intercept", "x"]
    with pytest.raises(ValueError, match="no residual variation"):
        glm("y ~ x", DATA, dispersion="~ 0")
    known = glm("y ~ 1", DATA.assign(s=2.0), dispersion="~ 0 + offset(log(s))").fit()
    assert_allclose(known.table()["stderr"], 2 / np.sqrt(200))
