"""Average marginal effects in the population, with each row averaged over new groups."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.nn import sigmoid
from numpy.testing import assert_allclose

import jaxmle

rng, g = np.random.default_rng(0), np.arange(300) // 10
DATA = pd.DataFrame({"g": g, "x": rng.normal(size=300), "treated": rng.integers(2, size=300)})
LATENT = DATA.x + DATA.treated + 1.5 * rng.normal(size=30)[g] + rng.logistic(size=300)
DATA = DATA.assign(y=1 * (LATENT > 0), grade=np.digitize(LATENT, [-1, 1]))


def test_they_are_the_delta_method_on_the_integral():
    fit = jaxmle.glmm("y ~ x + treated + (1 | g)", DATA, "binomial").fit()
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)

    def effects(p):
        effect = p["sd"]["g"] * nodes[:, None]
        chance = lambda treated: sigmoid(p["Intercept"] + p["x"] * DATA.x.values + p["treated"] * treated + effect)
        fitted = chance(DATA.treated.values)
        return jnp.stack([p["x"] * fitted * (1 - fitted), chance(1) - chance(0)]).mean(-1) @ weights / weights.sum()

    expected = fit.derive(effects)[["estimate", "stderr"]]
    for data in None, DATA.drop(columns="g"):
        assert_allclose(fit.effects(data=data, random="average")[["estimate", "stderr"]], expected, rtol=1e-5)


def test_an_ordinal_response_has_the_changes_of_its_predictions():
    fit = jaxmle.glmm("grade ~ treated + (x | g)", DATA, "ordinal").fit()
    low, high = (fit.predict(DATA.assign(treated=level), random="average").mean() for level in (0, 1))
    assert_allclose(fit.effects("treated", random="average")["estimate"], high - low, atol=1e-9)
    with pytest.raises(ValueError, match="A random term reads 'x'"):
        fit.effects("x", random="average")


def test_averaging_changes_nothing_in_a_linear_model():
    fit = jaxmle.lmm("grade ~ x * treated + (1 | g)", DATA).fit()
    assert_allclose(fit.effects(random="average"), fit.effects(random=False), rtol=1e-5, atol=1e-12)
