"""Features together: each pair here once failed, though each of the two worked alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"g": np.repeat(np.arange(100), 4), "t": np.tile(np.arange(4), 100), "x": rng.normal(size=400)})
DATA = DATA.assign(
    y=DATA.x + rng.normal(size=100)[DATA.g] + rng.normal(size=400),
    time=np.exp(DATA.x) * rng.weibull(2, 400),
    event=rng.random(400) < 0.7,
    w=rng.uniform(0.5, 2, 400),
)


def test_a_censored_fit_is_resampled():
    fit = jaxmle.glm("Surv(time, event) ~ x", DATA, "weibull").fit()
    assert_allclose(fit.bootstrap(300, seed=0).coef.std(), fit.robust().table()["stderr"], rtol=0.15)


def test_new_rows_bring_their_own_weights():
    fit = jaxmle.lmm("y ~ x", DATA[1:], residual="ar1(t | g)", var_weights="w").fit()
    bare = DATA[:1].drop(columns="w")
    assert_allclose(
        fit.predict(DATA[:1], interval="prediction"), fit.predict(bare, interval="prediction", var_weights=DATA.w[0])
    )
    with pytest.raises(ValueError, match="Pass var_weights="):
        fit.predict(bare)


def test_residuals_of_levels_are_plotted():
    pytest.importorskip("matplotlib").use("agg")
    fit = jaxmle.glm("level ~ x", DATA.assign(level=np.digitize(DATA.y, [-1, 1])), "ordinal").fit()
    places = jaxmle.plots.residuals(fit).lines[1].get_xdata()
    assert_allclose(places, fit.predict(DATA).to_numpy() @ [1, 2, 3])


@pytest.mark.parametrize("mean", [1e-4, 0.05, 3.0])
def test_a_hurdle_simulates_its_own_mean_however_rare_the_counts(mean):
    counts = np.r_[np.zeros(100), 1 + np.random.default_rng(1).poisson(mean, 300)]
    counts[-1] += 1
    fit = jaxmle.glm("counts ~ 1", {"counts": counts}, "poisson", hurdle="~ 1").fit()
    draws = fit.simulate(100, seed=0)
    assert_allclose([draws.mean(), (draws == 0).mean()], [counts.mean(), 0.25], rtol=0.03)
