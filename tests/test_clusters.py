"""Clusters of rows that interact: right where they stay within a cluster, refused where they do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from likelihoods import close

import jaxmle

rng = np.random.default_rng(0)
SERIES = np.repeat(np.arange(20), 6)
PANEL = {"y": rng.normal(size=120) + rng.normal(size=20)[SERIES], "id": SERIES, "last": np.arange(120) % 6 == 5.0}
PANEL |= {"last": 1.0 * PANEL["last"], "x": rng.integers(2, size=120)}
LAGGED = np.where(np.arange(120) % 6, np.roll(PANEL["y"], 1), 0.0)


def by_recursion(phi, d):
    def step(mean, row):
        return phi * row[0] * (1 - row[1]), -((row[0] - mean) ** 2) / 2

    return jax.lax.scan(step, 0.0, (d["y"], d["last"]))[1]


def by_slices(phi, d):
    return -((d["y"][1:] - (phi * d["y"])[:-1] * (d["id"][1:] == d["id"][:-1])) ** 2) / 2


@pytest.mark.parametrize(("loglik", "labels"), [(by_recursion, SERIES), (by_slices, SERIES[1:])])
def test_series_that_interact_only_within_clusters(loglik, labels):
    fit = jaxmle.fit(loglik, 0.0, PANEL)
    scores = np.bincount(SERIES, LAGGED * (PANEL["y"] - fit.params * LAGGED))
    close(fit.robust(labels).stderr, np.sqrt(scores @ scores * 20 / 19) / (LAGGED @ LAGGED), 1e-6)
    plain = jaxmle.fit(lambda phi, d: -((d[0] - phi * d[1]) ** 2) / 2, 0.0, (PANEL["y"], LAGGED))
    close(fit.bootstrap(5, 1, cluster=labels).params, plain.bootstrap(5, 1, cluster=SERIES).params, 1e-6)


def test_a_recursion_cannot_cross_clusters():
    fit = jaxmle.fit(by_recursion, 0.0, PANEL)
    close(fit.robust().stderr, np.linalg.norm(LAGGED * (PANEL["y"] - fit.params * LAGGED)) / (LAGGED @ LAGGED), 1e-6)
    with pytest.raises(ValueError, match="rows of other clusters"):
        fit.robust(np.arange(120) // 4)


def test_risk_sets_must_lie_within_clusters():
    cox = jaxmle.fit(lambda b, d: b * d["x"] - jax.lax.cumlogsumexp(b * d["x"]), 0.0, PANEL)
    for call in (lambda: cox.robust(SERIES), lambda: cox.bootstrap(5, cluster=SERIES)):
        with pytest.raises(ValueError, match="rows of other clusters"):
            call()

    def conditional_logit(b, d):
        totals = jax.ops.segment_sum(jnp.exp(b * d["y"]), d["id"], len(d["id"]))
        return d["last"] * (b * d["y"] - jnp.log(totals[d["id"]]))

    fit, y = jaxmle.fit(conditional_logit, 0.0, PANEL), PANEL["y"].reshape(20, 6)
    scores = y[:, -1] - np.average(y, 1, np.exp(fit.params * y))
    close(fit.robust(SERIES).stderr, fit.stderr**2 * np.sqrt(scores @ scores * 20 / 19), 1e-6)


def test_a_series_of_labels_in_another_order_is_refused():
    frame = pd.DataFrame(PANEL)
    shuffled = frame.sample(frac=1, random_state=0)
    for data in (shuffled, dict(shuffled)):
        fit = jaxmle.fit(lambda mu, d: -((d["y"] - mu) ** 2), 0.0, data)
        close(fit.robust(shuffled["id"]).stderr, fit.robust(shuffled["id"].to_numpy()).stderr)
        for call in (fit.robust, lambda labels, fit=fit: fit.bootstrap(5, cluster=labels)):
            with pytest.raises(ValueError, match="in another order"):
                call(frame["id"])
