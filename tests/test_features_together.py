"""A model that is written in two ways, or saved and loaded, gives the same answers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"firm": np.arange(60) // 5, "x": RNG.normal(size=60), "z": RNG.normal(size=60)})
ROWS["y"] = ROWS["x"] + ROWS["z"] + RNG.normal(size=60) + RNG.normal(size=12)[ROWS["firm"]]
ROWS = ROWS.assign(count=RNG.poisson(np.exp(2 + ROWS["y"] / 5)), age=10 * ROWS["firm"] + np.arange(60) % 5, known=0.3)
ROWS = ROWS.assign(school=ROWS["firm"] // 3, room=ROWS["firm"] % 3, died=1 * (ROWS["z"] < 1))


@pytest.mark.parametrize(
    "fitted",
    [
        lambda terms, **o: jaxmle.lmm(f"y ~ {terms} + (1 | firm)", ROWS, known_variance="known").fit(reml=False, **o),
        lambda terms, **o: jaxmle.lmm(f"y ~ {terms}", ROWS).fit(reml=False, **o).robust(kind="HC1"),
        lambda terms, **o: jaxmle.glm(f"count ~ {terms}", ROWS, "poisson").fit(**o).robust(kind="HC1"),
    ],
)
def test_equal_coefficients_count_as_one(fitted):
    tied, summed = fitted("x + z", equal=lambda p: p["x"] - p["z"]), fitted("I(x + z)")
    assert_allclose(tied.table().iloc[:2], summed.table().iloc[:2], 1e-4, 1e-8)


def test_an_equality_of_variances_frees_no_degree_of_freedom():
    fit = jaxmle.lmm("y ~ x", ROWS).fit(reml=False, equal=lambda p: p["sigma"] - 2)
    assert fit.robust().table()["df"]["x"] == 58


@pytest.mark.parametrize("factor", ["C(age %/% 10)", "C(school) * C(room)"])
def test_the_bootstrap_knows_clusters_under_another_name(factor):
    plain, computed = (
        jaxmle.glm(f"count ~ x + {term}", ROWS, "poisson").fit().bootstrap(4, seed=0, cluster="firm")
        for term in ("C(firm)", factor)
    )
    assert computed.converged.all()
    assert_allclose(computed.coef["x"], plain.coef["x"], 1e-4)


def test_a_loaded_cox_fit_has_its_concordance(tmp_path):
    fit = jaxmle.glm("Surv(count + 1, died) ~ x", ROWS, "cox").fit()
    fit.save(tmp_path / "cox.zip")
    assert_allclose(jaxmle.load(tmp_path / "cox.zip").concordance(), fit.concordance())
