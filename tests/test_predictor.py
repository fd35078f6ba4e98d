"""Formulas for the parameters of a hand-written likelihood, against the ready-made models and plain latents."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import latent, positive, predictor

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"g": np.repeat(np.arange(20), 12), "x": rng.uniform(0, 3, 240), "a": rng.choice(list("pqr"), 240)})
DATA = DATA.assign(
    y=(5 + rng.normal(size=20)[DATA.g]) * np.exp(-0.6 * DATA.x) + rng.normal(0, 0.3, 240), half=DATA.g % 2
)
DATA["count"] = rng.poisson(np.exp(0.4 * DATA.x + rng.normal(0, 0.5, 20)[DATA.g]))
COUNTS = lambda p, d: poisson.logpmf(d["count"], jnp.exp(p["eta"]))
DECAY = lambda p, d: norm.logpdf(d["y"], p["top"] * jnp.exp(-p["rate"] * d["x"]), p["sigma"])
INIT = {"top": predictor("~ a + (1 | g)", 4.0), "rate": 0.5, "sigma": positive(1.0)}


@pytest.mark.parametrize("options", [{}, {"quadrature": 7}, {"reml": True}])
def test_equals_glmm(options):
    own = jaxmle.fit(
        COUNTS,
        {"eta": predictor("~ x + a + (1 | g)")},
        DATA,
        **options | {"reml": "eta"} if "reml" in options else options,
    )
    ready = jaxmle.glmm("count ~ x + a + (1 | g)", DATA, "poisson").fit(**options)
    assert_allclose(own.loglik, ready.loglik)
    assert_allclose(own.confint(), ready.confint(), rtol=1e-4, atol=1e-6)
    assert_allclose(own.anova(), ready.anova(), rtol=1e-5)
    assert_allclose(own.means("a").table(), ready.means("a", scale="link").table(), rtol=1e-5)
    assert_allclose(
        own.predict(DATA[:4], interval="confidence"),
        ready.predict(DATA[:4], interval="confidence", scale="link"),
        rtol=1e-5,
    )


def test_a_nonlinear_model_equals_its_latents():
    def by_hand(p, d):
        top = p["b"][d["a"]] + p["sd"] * p["u"][d["g"]]
        return DECAY(p | {"top": top}, d).sum() + norm.logpdf(p["u"]).sum()

    init = {"b": np.full(3, 4.0), "sd": positive(1.0), "u": latent(np.zeros(20)), "rate": 0.5, "sigma": positive(1.0)}
    ours, theirs = jaxmle.fit(DECAY, INIT, DATA), jaxmle.fit(by_hand, init, DATA.astype({"a": "category"}))
    assert_allclose(ours.loglik, theirs.loglik)
    assert_allclose(
        ours.table().loc[["rate", "sigma", "sd(Intercept|top:g)"]],
        theirs.table().loc[["rate", "sigma", "sd"]],
        rtol=1e-4,
    )
    assert_allclose(ours.random_effects["top:g"].iloc[:, 0], theirs.params["sd"] * theirs.params["u"], atol=1e-6)
    assert_allclose(*(fit.derive(lambda p: jnp.log(2) / p["rate"]) for fit in (ours, theirs)), rtol=1e-4)
    assert_allclose(*(fit.confint(method="profile", names="rate") for fit in (ours, theirs)), rtol=1e-4)
    assert_allclose(ours.refit(fix={"rate": 0.55}).loglik, theirs.refit(fix={"rate": 0.55}).loglik)
    assert pickle.loads(pickle.dumps(ours)).summary() == ours.summary()


def test_location_and_scale_with_incomplete_rows():
    data = DATA.assign(x=DATA.x.mask(DATA.index < 5), w=DATA.g % 3)
    loglik = lambda p, d: norm.logpdf(d["y"], p["mu"], jnp.exp(p["s"]))
    ours = jaxmle.fit(loglik, {"mu": predictor("~ x"), "s": predictor("~ a")}, data, freq_weights="w")
    theirs = jaxmle.glm("y ~ x", data, dispersion="~ a", freq_weights="w").fit()
    assert ours.nobs == theirs.nobs
    assert_allclose(ours.robust(DATA.g).table(), theirs.robust(DATA.g).table(), rtol=1e-5)
    assert_allclose(ours.bootstrap(20, 0).coef, theirs.bootstrap(20, 0).coef, atol=1e-5)


def test_groups_starts_and_a_penalty():
    fits = jaxmle.fit_many(DECAY, INIT, DATA, by="half")
    assert_allclose(fits.table().loc[1], jaxmle.fit(DECAY, INIT, DATA[DATA.half == 1]).table(), rtol=1e-4)
    assert_allclose(
        fits[1].refit(DATA).loglik, jaxmle.fit(DECAY, INIT, DATA, starts=[{"top": 9.0, "rate": 1.0}]).loglik
    )
    loglik, X = lambda p, d: norm.logpdf(d["y"], p["mu"]), np.column_stack([np.ones(240), DATA.x])
    ridge = jaxmle.fit(loglik, {"mu": predictor("~ x")}, DATA, penalty=lambda p: 5 * (p["mu"] ** 2).sum())
    assert_allclose(ridge.coef, np.linalg.solve(X.T @ X + 10 * np.eye(2), X.T @ DATA.y))


def test_rows_must_not_interact():
    with pytest.raises(ValueError, match="do not interact"):
        jaxmle.fit(lambda p, d: norm.logpdf(d["y"], jnp.cumsum(p["mu"])), {"mu": predictor("~ x")}, DATA)
