"""Profile intervals of functions of the parameters, and bootstraps that the user simulates."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from likelihoods import NORMAL_INIT, close, compilations, normal
from scipy import stats

import jaxmle
from jaxmle import glm, latent, lmm, positive

RNG = np.random.default_rng(0)
SAMPLES = RNG.normal(1, 0.7, (9, 15))
DATA = pd.DataFrame({"x": RNG.normal(size=60), "g": np.arange(60) // 4, "arm": ["a", "b"] * 30})
DATA = DATA.assign(y=1 + 0.5 * DATA.x + RNG.normal(size=15)[DATA.g] + RNG.normal(size=60))
ENDS = ["lower", "upper"]


def one_way(p, d):
    return norm.logpdf(d["y"], p["mu"] + p["u"][d["g"]], p["sigma"]).sum() + norm.logpdf(p["u"], 0, p["tau"]).sum()


ONE_WAY = {"mu": 0.0, "sigma": positive(1.0), "tau": positive(1.0), "u": latent(np.zeros(15))}


def test_a_lognormal_mean_alone_and_in_a_batch():
    mean = lambda p: jnp.exp(p["mu"] + p["sigma"] ** 2 / 2)
    direct = lambda p, x: norm.logpdf(x, jnp.log(p["m"]) - p["s"] ** 2 / 2, p["s"])
    expected = jaxmle.fit_many(direct, {"m": positive(3.0), "s": positive(1.0)}, SAMPLES).confint(
        0.9, "profile", names="m"
    )
    close(jaxmle.fit_many(normal, NORMAL_INIT, SAMPLES).derive(mean, 0.9, method="profile")[ENDS], expected, 1e-4)
    close(jaxmle.fit(normal, NORMAL_INIT, SAMPLES[0]).derive(mean, 0.9, method="profile")[ENDS], expected[:1], 1e-4)


def test_a_ratio_of_coefficients_has_fiellers_interval():
    fit = glm("y ~ x", DATA).fit(fix={"sigma": 0.5})
    (a, b), cov, cut = fit.coef, fit.cov.to_numpy(), stats.chi2.ppf(0.95, 1)
    roots = np.roots([b**2 - cut * cov[1, 1], -2 * (a * b - cut * cov[0, 1]), a**2 - cut * cov[0, 0]])
    close(fit.derive(lambda p: p["Intercept"] / p["x"], method="profile")[ENDS].iloc[0], np.sort(roots), 1e-5)


def test_an_intraclass_correlation_reaches_zero():
    data = DATA.assign(y=RNG.normal(size=60))
    fit = lmm("y ~ (1 | g)", data).fit(reml=False)
    share = lambda p: p["sd(Intercept|g)"] ** 2 / (p["sd(Intercept|g)"] ** 2 + p["sigma"] ** 2)
    lower, upper = fit.derive(share, method="profile")[ENDS].iloc[0]
    at_upper = fit.model.fit(reml=False, equal=lambda p: share(p) - upper)
    close([lower, 2 * (fit.loglik - at_upper.loglik)], [0, stats.chi2.ppf(0.95, 1)], 1e-4, 1e-4)


def test_what_has_no_profile_is_refused():
    with pytest.raises(ValueError, match="no profile"):
        jaxmle.fit(one_way, ONE_WAY, DATA).derive(lambda p: p["mu"] + p["u"][0], method="profile")
    with pytest.raises(ValueError, match="no profile"):
        jaxmle.fit(normal, NORMAL_INIT, SAMPLES[0], reml="mu").derive(lambda p: p["mu"], method="profile")


def noise(key, d):
    between, within = jax.random.split(key)
    return jax.random.normal(between, (15,))[d["g"]] + jax.random.normal(within, (60,))


def test_every_kind_of_model_fits_the_same_simulations():
    simulate = lambda key, p, d: d | {"y": noise(key, d)}
    by_hand = jaxmle.fit(one_way, ONE_WAY, DATA).bootstrap(14, 1, simulate=simulate)
    by_formula = lmm("y ~ (1 | g)", DATA).fit(reml=False).bootstrap(14, 1, simulate=simulate)
    init = {"mu": jaxmle.predictor("~ (1 | g)"), "sigma": positive(1.0)}
    by_predictor = jaxmle.fit(lambda p, d: normal(p, d["y"]), init, DATA).bootstrap(14, 1, simulate=simulate)
    close([by_formula.loglik, by_predictor.loglik], [by_hand.loglik] * 2, 1e-7)
    assert by_hand.loglik.std() > 1 and by_predictor.confint().shape == (3, 2)


def test_the_spread_of_a_mean_and_simulated_covariates():
    fit = jaxmle.fit(normal, NORMAL_INIT, SAMPLES[0])
    draw = lambda key, p, x: p["mu"] + p["sigma"] * jax.random.normal(key, x.shape)
    many, few = (fit.bootstrap(count, 0, simulate=draw) for count in (2000, 5))
    close(many.params["mu"].std(), fit.stderr["mu"], 0.05)
    close(few.loglik, many.loglik[:5])
    flipped = lmm("y ~ x + arm", DATA).fit().bootstrap(2, simulate=lambda key, p, d: d | {"x": -d["x"]})
    close(flipped.coef["x"], [-lmm("y ~ x + arm", DATA).fit().coef["x"]] * 2)


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda key, p, d: d, "unchanged"),
        (lambda key, p, d: d | {"y": d["y"][1:]}, "shape"),
        (lambda key, p, d: d | {"z": d["y"]}, "reads only"),
        (lambda key, p, d: d | {"g": d["g"] / 2}, "not of its type"),
    ],
)
def test_a_faulty_simulation(simulate, message):
    fit = jaxmle.fit(lambda p, d: normal(p, d["y"] - d["g"]), NORMAL_INIT, DATA)
    with pytest.raises(ValueError, match=message):
        fit.bootstrap(3, simulate=simulate)


def test_a_simulation_compiles_once_reads_current_globals_and_takes_plain_entries():
    data, shift = {"y": np.arange(6.0), "rows": 6, "kind": "normal"}, [0.0]
    fit = jaxmle.fit(lambda m, d: -((d["y"] - m) ** 2) / 2, 0.0, data)

    def simulate(key, m, d):
        return d | {"y": m + shift[0] + getattr(jax.random, d["kind"])(key, (d["rows"],))}

    shift[0] = 10.25
    first = fit.bootstrap(4, 1, simulate=simulate)
    shift[0] = 20.25
    with compilations() as later:
        second, other = (fit.bootstrap(4, seed, simulate=simulate) for seed in (1, 2))
    assert not later
    np.testing.assert_allclose(second.params - first.params, 10)
    assert (other.params != second.params).all()
