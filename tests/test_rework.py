"""What follows a hand-written fit: refits, functions of latents, labels, and the same for many datasets."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import fixed, latent, positive

rng = np.random.default_rng(0)
LONG = pd.DataFrame({"g": np.repeat(np.arange(12), rng.integers(5, 15, 12))})
LONG["y"] = rng.normal(size=12)[LONG.g] + rng.standard_t(5, len(LONG))
START = {"mu": 0.0, "sigma": positive(1.0)}


def normal(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


def test_refit_keeps_options_and_its_own_rows():
    table = LONG.assign(w=LONG.g % 3)
    fit, other = jaxmle.fit(normal, START, table, reml="mu", freq_weights="w"), table[:50].copy()
    expected = jaxmle.fit(normal, START | {"mu": fixed(1.0)}, table, freq_weights="w")
    table["y"] = 0.0
    assert_allclose(fit.refit(other).loglik, jaxmle.fit(normal, START, other, reml="mu", freq_weights="w").loglik)
    held = fit.refit(fix={"mu": 1.0})
    assert_allclose(held.table().iloc[:, :2], expected.table().iloc[:, :2])
    assert held.refit(other).params["mu"] == 1
    with pytest.raises(ValueError, match="mean 'sigma'"):
        fit.refit(fix={"sigam": 1.0})


def test_refit_of_a_distribution_and_of_one_among_many():
    x = rng.gamma(3, 2, 80)
    fit = jaxmle.distribution("gamma", x, truncate=(0, 40)).fit()
    expected = jaxmle.distribution("gamma", x[:40], truncate=(0, 40)).fit(init={"shape": fixed(3.0)})
    assert_allclose(fit.refit(x[:40], {"shape": 3.0}).quantile(0.5), expected.quantile(0.5), rtol=1e-6)
    member = jaxmle.fit_many(normal, START, LONG, by="g")[3]
    assert_allclose(member.refit(LONG).params["mu"], LONG.y.mean())
    assert jaxmle.compare(member.refit(fix={"mu": 0.0}), member)["df"].iloc[1] == 1


@pytest.mark.parametrize("groups", [5, 12])
def test_latents_err_as_best_linear_predictors_do(groups):
    table = LONG[LONG.g < groups]
    loglik = lambda p, d: norm.logpdf(d["y"], p["mu"] + p["u"][d["g"]]).sum() + norm.logpdf(p["u"]).sum()
    fit = jaxmle.fit(loglik, {"mu": 0.0, "u": latent(np.zeros(groups))}, table)
    design = np.column_stack([np.ones(len(table)), np.eye(groups)[table.g]])
    cov = np.linalg.inv(design.T @ design + np.diag([0] + [1] * groups))
    rows = np.column_stack([np.ones(groups), np.eye(groups)])
    found = fit.derive(lambda p: p["mu"] + p["u"])
    assert_allclose(found["estimate"], rows @ cov @ design.T @ table.y, rtol=1e-7)
    assert_allclose(found["stderr"], np.diag(rows @ cov @ rows.T) ** 0.5, rtol=1e-7)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, dict])
def test_categories_are_codes(container):
    table = LONG.assign(
        arm=pd.Categorical.from_codes(LONG.g % 3, ["high", "low", "none"]), dose=pd.Categorical(10 * LONG.g)
    )
    fit = jaxmle.fit(lambda m, d: norm.logpdf(d["y"] + d["dose"], m[d["arm"]]), np.zeros(3), container(table))
    assert fit.by_level("params", "arm")["estimate"].to_dict() == pytest.approx(
        (table.y + 10 * table.g).groupby(table.arm, observed=True).mean().to_dict()
    )


def test_a_stream_must_keep_its_categories():
    batches = lambda: (pd.DataFrame({"y": [1.0, 2], "arm": pd.Categorical(own)}) for own in (["a", "b"], ["b", "c"]))
    with pytest.raises(ValueError, match=r"batch 1.*same categories"):
        jaxmle.fit(lambda m, d: norm.logpdf(d["y"], m[d["arm"]]), np.zeros(3), jaxmle.stream(batches))


def test_starts_by_dataset():
    centres = 20.0 * np.arange(30)
    x = centres[:, None] + rng.normal(0, 0.1, (30, 10))
    fits = jaxmle.fit_many(
        lambda m, x: jnp.cos(x - m) - (x - m) ** 2 / 1e4, 0.0, x, starts=[centres + 0.5], batch_size=16
    )
    assert_allclose(
        [fits.params, [fit.refit().params for fit in fits[-1:]] * 30], [centres, centres[[-1] * 30]], atol=0.15
    )
    with pytest.raises(ValueError, match="29 rows, but there are 30"):
        jaxmle.fit_many(lambda m, x: -((x - m) ** 2), 0.0, x, starts=[centres[1:]])


def test_sandwiches_and_profiles_of_many_equal_single_ones():
    fits, cluster = jaxmle.fit_many(normal, START, LONG, by="g"), np.arange(len(LONG)) // 2
    for k in (0, 7):
        alone, own = jaxmle.fit(normal, START, LONG[LONG.g == k]), cluster[LONG.g == k]
        assert_allclose(fits.robust().cov[k], alone.robust().cov, rtol=1e-6)
        assert_allclose(fits.robust(cluster)[k].cov, alone.robust(own).cov, rtol=1e-6)
        assert_allclose(fits.confint(method="profile").loc[k], alone.confint(method="profile"), rtol=1e-4)
    Y = LONG.y.to_numpy() + rng.normal(size=(13, len(LONG)))
    for build in (jaxmle.glm, jaxmle.lmm):
        formula = "y ~ g" + " + (1 | g)" * (build is jaxmle.lmm)
        fits, alone = build(formula, LONG).fit_many(Y), build(formula, LONG.assign(y=Y[2])).fit()
        assert_allclose(fits.robust().table().loc[2], alone.robust().table(), rtol=1e-5)
        assert_allclose(fits.confint(method="profile").loc[2], alone.confint(method="profile"), rtol=1e-3)


def test_clusters_of_rows_for_terms_that_are_groups():
    def by_group(mu, d):
        return norm.logpdf(jax.ops.segment_sum(d["y"] - mu, d["g"], 12) / np.bincount(LONG.g))

    fit, means = jaxmle.fit(by_group, 0.0, LONG), LONG.groupby("g").y.mean()
    assert fit.nobs == 12
    assert_allclose(fit.robust(LONG.g).stderr, means.sem())
    assert_allclose(fit.bootstrap(400, 0, cluster=LONG.g).params.std(), means.std(ddof=0) / 12**0.5, rtol=0.1)
    with pytest.raises(ValueError, match="several clusters"):
        fit.robust(np.arange(len(LONG)) % 4)
