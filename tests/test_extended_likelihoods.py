"""Totals in which some terms count once, as in a search for a signal over a background."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle

RNG = np.random.default_rng(0)
SIZES = [1, 9, *range(40, 52)]
TOYS = pd.DataFrame({"toy": np.repeat(range(len(SIZES)), SIZES), "x": RNG.exponential(2.0, sum(SIZES))})
INIT = {"count": jaxmle.positive(10.0), "scale": jaxmle.positive(1.0)}


def extended(p, d):
    return (jnp.log(p["count"] / p["scale"]) - d["x"] / p["scale"]).sum() - p["count"]


def test_groups_of_many_sizes_share_a_program():
    traces = []
    fits = jaxmle.fit_many(lambda p, d: traces.append(0) or extended(p, d), INIT, TOYS, by="toy")
    n, mean = np.array(SIZES), TOYS.groupby("toy")["x"].mean()
    assert len(traces) < len(SIZES) and (fits.nobs == n).all()
    assert_allclose([fits.params["count"], fits.params["scale"]], [n, mean], 1e-6)
    assert_allclose([fits.stderr["count"], fits.stderr["scale"]], [n**0.5, mean / n**0.5], 1e-5)
    assert_allclose(fits.loglik, n * np.log(n / mean) - 2 * n, atol=1e-8)
    alone = jaxmle.fit(extended, INIT, TOYS[TOYS["toy"] == 4]).confint(method="profile")
    assert_allclose(fits.confint(method="profile").loc[4], alone, 1e-4)
    assert_allclose(fits[4].confint(method="profile"), alone, 1e-4)


@pytest.mark.parametrize(
    "centre",
    [jnp.mean, jnp.max, lambda x: x[0], lambda x: x.sum() / (2 if len(x) == 45 else 3), lambda x: jnp.log(x.sum())],
)
def test_padding_changes_no_other_summary_of_the_rows(centre):
    toys = TOYS[TOYS["toy"].between(5, 9)]
    fits = jaxmle.fit_many(lambda mu, d: -((mu - centre(d["x"])) ** 2), 0.0, toys, by="toy")
    assert_allclose(fits.params, [centre(x.to_numpy()) for _, x in toys.groupby("toy")["x"]], 1e-5)


def test_density_is_drawn_over_the_sample():
    plots = pytest.importorskip("jaxmle.plots")
    fit = jaxmle.fit(extended, INIT, TOYS)
    grid, heights = plots.density(fit).lines[0].get_data()
    tail = lambda x: np.exp(-x / fit.params["scale"])
    assert_allclose(heights, tail(grid) / fit.params["scale"] / (tail(TOYS["x"].min()) - tail(TOYS["x"].max())), 1e-5)


def test_a_search_over_places_is_not_called_conservative():
    def bump(p, x):
        return jnp.log(p["signal"] * norm.pdf(x, p["place"], 0.03) + p["rest"]).sum() - p["signal"] - p["rest"]

    x = np.r_[RNG.normal(0.5, 0.03, 20), RNG.random(100)]
    init = {"signal": jaxmle.positive(10.0), "rest": jaxmle.positive(90.0), "place": 0.5}
    search = jaxmle.fit(bump, init, x)
    null, known = search.refit(fix={"signal": 0, "place": 0.5}), search.refit(fix={"place": 0.5})
    assert "can be too small" in jaxmle.compare(null, search)["note"][1]
    assert "conservative" in jaxmle.compare(null, known)["note"][1]
