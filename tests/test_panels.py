"""Panels with fixed effects: the bootstrap of their clusters, and levels whose response never varies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.inference.bootstrap import Resampling

RNG = np.random.default_rng(0)
FIRM = np.repeat(np.arange(15), RNG.integers(4, 9, 15))
PANEL = pd.DataFrame({"firm": FIRM, "x": RNG.normal(size=len(FIRM)) + FIRM / 10, "region": FIRM % 4})
PANEL["y"] = RNG.poisson(np.exp(1.5 + 0.3 * PANEL["x"] + RNG.normal(0, 0.3, 15)[FIRM]))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("family", [None, "poisson"])
def test_replicates_are_fits_to_the_drawn_clusters(family, is_sparse, set_policy, monkeypatch):
    if is_sparse:
        set_policy(wide_columns=5, dense_design_work=0)
    build = lambda d: jaxmle.glm("y ~ x + C(firm)", d, family) if family else jaxmle.lmm("y ~ x + C(firm)", d)
    drawn, counts = {}, Resampling.counts
    monkeypatch.setattr(Resampling, "counts", lambda self, k: drawn.setdefault(k, counts(self, k)))
    replicates = build(PANEL).fit().bootstrap(14, seed=0, cluster="firm")
    assert replicates.converged.all() and np.isfinite(replicates.confint()).all(axis=None)
    for k in range(3):
        rows = PANEL.loc[PANEL.index.repeat(drawn[k])]
        alone = build(rows.assign(firm=rows["firm"] + 100 * rows.groupby(level=0).cumcount())).fit()
        assert_allclose(replicates.coef["x"][k], alone.coef["x"], atol=1e-3 * alone.table()["stderr"]["x"])
        assert_allclose(replicates.sigma[k], alone.sigma, 0.03)


def test_beside_random_terms_it_is_refused_with_the_reason():
    fit = jaxmle.lmm("y ~ x + C(region) + (1 | firm)", PANEL).fit()
    with pytest.raises(ValueError, match="Each level of 'region' lies within one cluster"):
        fit.bootstrap(5, seed=0, method="resample", cluster="region")


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_separated_levels_are_reported_after_one_climb(family, monkeypatch):
    panel = PANEL.assign(y=1 * (PANEL["y"] % 2 & (FIRM % 3 > 0)))
    monkeypatch.setattr("jaxmle.solver.verdict.plan_restart", None)
    with pytest.raises(jaxmle.FitError, match="where 'firm' is 0, ") as raised:
        jaxmle.glm("y ~ x + C(firm)", panel, family).fit()
    # The likelihood's limit is its maximum without those levels.
    share = panel.groupby("firm")["y"].transform("mean")
    rest = jaxmle.glm("y ~ x + C(firm)", panel[(share > 0) & (share < 1 + (family != "binomial"))], family).fit()
    assert raised.value.fit.status == "unbounded"
    assert_allclose(raised.value.fit.loglik, rest.loglik, atol=1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_summary_names_a_number_that_is_constant_within_the_levels(is_sparse, set_policy):
    if is_sparse:
        set_policy(wide_columns=5, dense_design_work=0)
    before, after = (jaxmle.lmm(f"y ~ x + {terms}", PANEL).fit() for terms in ("region + C(firm)", "C(firm) + region"))
    assert "cannot tell the effect of region from" in " ".join(str(before.summary()).split())
    assert np.isnan(after.coef["region"]) and "cannot tell" not in str(after.summary())
