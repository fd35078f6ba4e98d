"""`fit_many(by=)` where the groups differ in their numbers of latents. Each must equal its fit alone."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fit_kinds import counts, walk
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import latent, positive


def test_series_with_a_state_for_each_row():
    rng, sizes = np.random.default_rng(0), [30, 45, 30, 4, 45] * 3
    data = pd.DataFrame({"k": np.repeat(range(15), sizes), "x": rng.normal(size=sum(sizes))})
    data = data.assign(y=rng.normal(size=len(data)).cumsum() + rng.normal(size=len(data))).query("k % 5 != 3")
    init = lambda d: {"x": 0.0, "sigma": positive(1.0), "step": positive(1.0), "level": latent(jnp.asarray(d["y"]))}
    fits, first = jaxmle.fit_many(walk, init, data, by="k"), data.query("k == 0")
    alone = jaxmle.fit(walk, init(first), first)
    assert fits.params["level"].shape == (12, 45) and np.isnan(fits.params["level"][0, 30:]).all()
    for member in (fits[0], fits[:3][0], pickle.loads(pickle.dumps(fits))[0]):
        assert_allclose(
            [member.params["level"], member.stderr["level"]], [alone.params["level"], alone.stderr["level"]], 1e-4
        )
    last = lambda p: {"last": p["level"][-1], "all": p["level"]}
    assert_allclose(fits[:2].derive(last).loc[0].dropna(), alone.derive(last), 1e-3, 1e-8)
    assert_allclose(fits.confint(method="profile", names="x").loc[0], alone.confint(method="profile", names="x"), 1e-3)
    assert (np.isnan(fits[:2].sample(3, 0)["level"]) == np.isnan(fits.params["level"][:2])).all()


def test_sites_whose_subjects_are_counted_from_the_data():
    rng, subjects = np.random.default_rng(0), [12, 20, 15]
    g = np.concatenate([np.arange(60) % count for count in subjects])
    data = pd.DataFrame({"site": np.repeat(list("abc"), 60), "g": g, "x": rng.normal(size=180)})
    data["count"] = rng.poisson(np.exp(1 + rng.normal(size=20)[g]))
    init = lambda d: {"a": 0.0, "x": 0.0, "tau": positive(1.0), "u": latent(np.zeros(d["g"].max() + 1))}
    fits, last = jaxmle.fit_many(counts, init, data, by="site"), data[120:]
    alone = jaxmle.fit(counts, init(last), last)
    assert [len(fit.params["u"]) for fit in fits] == subjects
    assert_allclose([fits.loglik[2], *fits.loc["c"].params["u"]], [alone.loglik, *alone.params["u"]], 1e-5, 1e-7)
    assert_allclose(fits.robust().cov[2], alone.robust().cov, 1e-4)
    with pytest.raises(ValueError, match="Only latent"):
        jaxmle.fit_many(counts, lambda d: init(d) | {"b": np.zeros(d["g"].max())}, data, by="site")
