"""What a model's options mean on other rows, on a part of its rows, and under names that clash."""

import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxmle
from jaxmle import glm, glmm, lmm, positive, predictor

close = np.testing.assert_allclose
RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=120), "dose": np.arange(120) // 30, "g": np.arange(120) % 12})
DATA = DATA.assign(y=RNG.poisson(np.exp(0.5 + 0.3 * DATA["x"])), w=RNG.integers(1, 4, 120), n=20)


def normal(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


@pytest.mark.parametrize(
    ("option", "make"),
    [
        ("trials", lambda **given: glm("y ~ x", DATA.assign(w=DATA["w"] + 20), "binomial", **given).fit()),
        ("freq_weights", lambda **given: glm("y ~ x", DATA, "poisson", **given).fit()),
        ("var_weights", lambda **given: lmm("y ~ x", DATA, **given).fit()),
        ("known_variance", lambda **given: lmm("y ~ x", DATA, **given).fit()),
        (
            "freq_weights",
            lambda **given: jaxmle.fit(normal, {"mu": predictor("~ x", 0.0), "sigma": 1.0}, DATA, **given),
        ),
    ],
)
def test_other_rows_bring_their_own_columns_and_get_no_old_arrays(option, make):
    extra = 20 * (option == "trials")
    named, given = make(**{option: "w"}), make(**{option: DATA["w"].to_numpy() + extra})
    close(named.refit(DATA.assign(w=DATA["w"] + extra)[::-1]).coef, given.refit().coef, rtol=1e-6)
    with pytest.raises(ValueError, match=f"{option} was an array"):
        given.refit(DATA[::-1])


def test_an_empty_hurdle_truncates_at_zero():
    frame = DATA.query("y > 0")
    fit, y = glm("y ~ 1", frame, "poisson", hurdle="~ 0").fit(), frame["y"]
    rate = optimize.brentq(lambda rate: rate / -np.expm1(-rate) - y.mean(), 0.1, 10)
    close(np.exp(fit.coef), rate, rtol=1e-6)
    close(fit.loglik, (stats.poisson.logpmf(y, rate) - np.log(-np.expm1(-rate))).sum())
    close([*fit.fitted[:1], *fit.means().table()["estimate"]], y.mean(), rtol=1e-6)
    draws = fit.simulate(200, 0)
    assert draws.min() == 1 and abs(draws.mean() - y.mean()) < 0.05
    assert np.isfinite(fit.residual_table()["quantile"]).all()
    assert (
        jaxmle.compare(glm("y ~ 1", frame, "poisson").fit(), glm("y ~ x", frame, "poisson", hurdle="~ 0").fit())[
            "pvalue"
        ]
        .isna()
        .all()
    )
    with pytest.raises(ValueError, match="without zeros"):
        glm("y ~ 1", DATA, "poisson", hurdle="~ 0")
    close(*(glm("y ~ x", frame, "gamma", hurdle=text).fit().loglik for text in ("~ 0", None)))


@pytest.mark.parametrize("levels", [("y", "unit"), ("sd", "cor"), ("dispersion", "hurdle"), ("lower", "residual")])
def test_a_level_may_have_any_name(levels):
    codes = np.random.default_rng(1).integers(3, size=120)
    fits = [
        glmm("answer ~ x + (1 | g)", DATA.assign(answer=pd.Categorical.from_codes(codes, names)), "multinomial").fit()
        for names in (["a", *levels], ["a", "b", "c"])
    ]
    close(*(fit.table() for fit in fits))
    close(*(fit.predict(DATA) for fit in fits))
    assert len(fits[0].confint(method="wald")) == 6


@pytest.mark.parametrize(
    ("formula", "reml"), [("~ x + C(dose)", None), ("~ C(dose) + x", "mu"), ("~ C(dose) * x + (1 | g)", "mu")]
)
@pytest.mark.parametrize("lacking", [0, 2])
def test_a_group_that_lacks_a_level(formula, reml, lacking):
    frame = DATA.assign(site=np.arange(120) // 12 % 2).query(f"site == 0 or dose != {lacking}")
    init = {"mu": predictor(formula, 0.0), "sigma": positive(1.0)}
    fits = jaxmle.fit_many(normal, init, frame, by="site", reml=reml)
    alone = [jaxmle.fit(normal, init, group, reml=reml) for _, group in frame.groupby("site")]
    close(fits.loglik, [fit.loglik for fit in alone], rtol=1e-8)
    close(fits.aic, [fit.aic for fit in alone], rtol=1e-8)
    for site, fit in enumerate(alone):
        close(fits[site].table(), fit.table(), rtol=1e-3, atol=1e-6)
        close(fits.table().loc[site].loc[fit.table().index], fit.table(), rtol=1e-3, atol=1e-6)
    assert np.isnan(fits.coef.loc[1, f"mu:C(dose)[T.{max(lacking, 1)}]"])


@pytest.mark.parametrize("random", ["", "+ (1 | g)"])
def test_a_start_from_a_sample_does_not_extrapolate(random):
    """A few rows in the tail of x carry the polynomial's high powers. The score equations say where the maximum is."""
    rng, n = np.random.default_rng(4), 40_000
    data = {"x": rng.lognormal(0, 1.5, n), "y": rng.poisson(2, n), "g": np.arange(n) % 5}
    fit = (glmm if random else glm)(f"y ~ poly(x, 6) {random}", data, "poisson").fit()
    assert fit.steps < 30
    close(fit.residuals @ fit.model.frame.mean.fixed.matrix, 0, atol=0.05)
