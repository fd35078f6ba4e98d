"""The default degrees of freedom of clustered errors, in every design, against matrices over all the rows."""

import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle
from jaxmle import glm, lmm


def clustered(sizes):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"g": g, "stratum": g % 2, "treated": 1.0 * (g % 5 == 1), "x": rng.normal(size=len(g))})
    return data.assign(y=rng.normal(size=len(sizes))[g] + rng.normal(size=len(g)), period=np.arange(len(g)) % 30)


def critical_value(data, strata):
    """For the treatment, from the mean and the variance of the sandwich, which is a quadratic form in the rows."""
    X, members = np.column_stack([np.ones(len(data)), data.x, data.treated]), np.eye(len(strata))[data.g]
    weights, sizes = np.linalg.pinv(X)[2], members.sum(0)
    variances = members @ (1 + sizes / sizes.mean())
    totals = members.T * weights @ (np.eye(len(X)) - X @ np.linalg.pinv(X))
    same = np.equal.outer(strata, strata)
    totals = (np.eye(len(strata)) - same / same.sum(0)) @ totals * np.sqrt(same.sum(0) / (same.sum(0) - 1))[:, None]
    omega = totals * variances @ totals.T
    bias = np.trace(omega) / (weights**2 @ variances)
    return stats.t.ppf(0.975, np.trace(omega) ** 2 / np.square(omega).sum()) / np.sqrt(bias)


@pytest.mark.parametrize("count", [7, 12])
@pytest.mark.parametrize("strata", [None, "stratum"])
def test_large_clusters_weigh_more_and_strata_centre_them(count, strata):
    data = clustered(3 + 2 * np.arange(count))
    expected = critical_value(data, np.arange(count) % 2 * bool(strata))
    by_hand = lambda b, d: -((d["y"] - b[0] - b[1] * d["x"] - b[2] * d["treated"]) ** 2)
    for fit in (lmm("y ~ x + treated", data).fit(), jaxmle.fit(by_hand, np.zeros(3), data)):
        row = fit.robust("g", strata=strata).table().iloc[2]
        assert_allclose((row["upper"] - row["estimate"]) / row["stderr"], expected, 1e-3)


def test_a_subpopulation_keeps_the_clusters_that_it_lacks():
    data = clustered(np.full(12, 6))
    fit = lambda small: glm("y ~ x + treated", data, sampling_weights=np.where(data.g < 9, 1, small)).fit()
    without, faint = (fit(small).robust("g", strata="stratum").table()["df"]["treated"] for small in (0, 1e-9))
    assert without < 3
    assert_allclose(without, faint, 1e-3)


def test_two_ways_take_the_fewer_degrees_of_freedom():
    fit = lmm("y ~ x + treated", clustered(np.full(12, 30))).fit()
    both, *each = (fit.robust(ways).table()["df"] for ways in (["g", "period"], "g", "period"))
    assert both["treated"] < 4
    assert_allclose(both, np.minimum(*each))


def test_a_cox_model_has_about_the_leverage_of_an_exponential_one():
    data = clustered(10 + 6 * np.arange(10))
    data["time"] = np.random.default_rng(1).exponential(size=len(data))
    fits = (glm("Surv(time, time < 2) ~ x + treated", data, family).fit() for family in ("cox", "exponential"))
    cox, exponential = (fit.robust("g").table()["df"]["treated"] for fit in fits)
    assert cox < 3
    assert_allclose(cox, exponential, 0.05)


def test_latents_have_the_leverage_of_random_terms():
    data = clustered(np.full(12, 5))
    rows = lambda mean, p, d: norm.logpdf(d["y"], mean + p["u"][d["g"]]).sum() + norm.logpdf(p["u"]).sum()
    effects = {"u": jaxmle.latent(np.zeros(12))}
    fits = [
        jaxmle.fit(lambda p, d: rows(p["b"][0] + p["b"][1] * d["treated"], p, d), {"b": np.zeros(2)} | effects, data),
        jaxmle.fit(lambda p, d: rows(p["mean"], p, d), {"mean": jaxmle.predictor("~ treated")} | effects, data),
    ]
    expected = lmm("y ~ treated + (1 | g)", data).fit().robust().table()["df"]["treated"]
    assert expected < 4
    assert np.isfinite(fits[0].robust().derive(lambda p: p["b"][0] + p["u"][0])["upper"]).all()
    assert_allclose([fit.robust().table()["df"].iloc[1] for fit in fits], expected, 1e-3)
