"""Predictors beside simplexes, many parameters and latents, against the other route and models written by hand."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import bernoulli, multivariate_normal, norm, poisson
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import latent, positive, predictor, simplex
from jaxmle.policy import using_policy

RNG, ROWS = np.random.default_rng(4), 240
DATA = pd.DataFrame({"x": RNG.normal(size=ROWS), "g": np.arange(ROWS) // 6, "t": np.arange(ROWS) % 6})
DATA = DATA.assign(site=DATA.g // 4, h=RNG.integers(8, size=ROWS), w=RNG.integers(1, 3, ROWS))
MEAN = 1 + 0.4 * DATA.x + 0.5 * RNG.normal(size=40)[DATA.g] + 0.6 * RNG.normal(size=10)[DATA.site]
DATA = DATA.assign(count=RNG.poisson(np.exp(MEAN)), y=MEAN + 0.5 * RNG.normal(size=40)[DATA.g] * DATA.x)
DATA = DATA.assign(y=DATA.y + 0.4 * RNG.normal(size=ROWS), side=np.where(DATA.site < 5, "east", "west"))
DATA = DATA.assign(mixed=np.where(RNG.random(ROWS) < 0.3, 4 - DATA.x, DATA.x) + 0.5 * RNG.normal(size=ROWS))


def close(ours, theirs, rtol=1e-5):
    assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), rtol=rtol, atol=rtol / 10)


def whole():
    return using_policy(most_density_directions=0)


def normal(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


def counts(p, d):
    return (
        poisson.logpmf(d["count"], jnp.exp(p["mu"] + p["u"][d["site"]])).sum() + norm.logpdf(p["u"], 0, p["tau"]).sum()
    )


def counts_by_hand(p, d):
    mu = p["b"][0] + p["b"][1] * d["x"] + p["v"][d["g"]]
    return counts(p | {"mu": mu}, d) + norm.logpdf(p["v"], 0, p["sd"]).sum()


SITES = {"tau": positive(1.0), "u": latent(np.zeros(10))}
BY_HAND = {"b": np.zeros(2), **SITES, "sd": positive(1.0), "v": latent(np.zeros(40))}


def nested(data=DATA, **options):
    return jaxmle.fit(counts, {"mu": predictor("~ x + (1 | g)"), **SITES}, data, **options)


@cache
def both():
    return nested(), jaxmle.fit(counts_by_hand, BY_HAND, DATA)


def assert_same_fit(ours, theirs):
    order = [name for name in ("b[0]", "b[1]", "tau", "sd") if name in theirs.cov]
    close(ours.loglik, theirs.loglik, 1e-8)
    close(ours.cov, theirs.cov.loc[order, order], 1e-4)
    close(ours.coef, theirs.params["b"])
    close(ours.params["u"], theirs.params["u"])
    close(ours.stderr["u"], theirs.stderr["u"])
    close(ours.aic, theirs.aic)


@pytest.mark.parametrize("directions", [0, 30])
def test_a_mixture_has_simplex_weights_and_a_formula_for_each_mean(directions):
    def mixture(p, d):
        means = jnp.stack([p["low"], p["high"]], 1)
        return logsumexp(jnp.log(p["share"]) + norm.logpdf(d["mixed"][:, None], means, p["sigma"]), 1)

    def by_hand(p, d):
        return mixture(p | {name: p[name][0] + p[name][1] * d["x"] for name in ("low", "high")}, d)

    rest = {"share": simplex([0.5, 0.5]), "sigma": positive(1.0)}
    theirs = jaxmle.fit(by_hand, {"low": np.zeros(2), "high": np.array([4.0, 0.0]), **rest}, DATA)
    with using_policy(most_density_directions=directions):
        ours = jaxmle.fit(mixture, {"low": predictor("~ x"), "high": predictor("~ x", 4.0), **rest}, DATA)
    close([ours.loglik, ours.aic], [theirs.loglik, theirs.aic], 1e-9)
    close(ours.table(), theirs.table(), 1e-4)
    close(ours.robust().cov, theirs.robust().cov)
    close(*(fit.confint(method="profile", names="share[0]") for fit in (ours, theirs)), 1e-4)
    close(*(fit.objective({"share[0]": 0.5}) for fit in (ours, theirs)))
    close(*(fit.refit(fix={"share[0]": 0.5}).loglik for fit in (ours, theirs)))
    close(*(fit.bootstrap(3, 0).params["share"] for fit in (ours, theirs)))


def test_a_large_covariance_has_its_closed_form():
    Y = RNG.normal(size=(ROWS, 8)) @ RNG.normal(size=(8, 8)) + DATA.x.to_numpy()[:, None]
    loglik = lambda p, d: multivariate_normal.logpdf(d["Y"], p["mu"][:, None] + jnp.zeros(8), p["cov"])
    fit = jaxmle.fit(loglik, {"mu": predictor("~ x"), "cov": jaxmle.covariance(8 * np.eye(8))}, {"Y": Y, "x": DATA.x})
    residuals = Y - np.asarray(fit.predict())[:, None]
    close(fit.params["cov"], residuals.T @ residuals / ROWS)
    weights = np.linalg.solve(fit.params["cov"], np.ones(8))
    close(fit.coef, np.polyfit(DATA.x, Y @ weights / weights.sum(), 1)[::-1])


def test_many_parameters_indexed_by_a_column_equal_a_factor():
    loglik = lambda p, d: normal(p | {"mu": p["mu"] + p["a"][d["g"]]}, d)
    init = {"mu": predictor("~ 0 + x"), "a": np.zeros(40), "sigma": positive(1.0)}
    fit = jaxmle.fit(loglik, init, DATA.assign(g=pd.Categorical(DATA.g.map("g{:02}".format))))
    ready = jaxmle.lmm("y ~ 0 + x + factor(g)", DATA).fit(reml=False)
    close(fit.loglik, ready.loglik, 1e-9)
    close([*fit.coef, *fit.by_level("a", "g")["estimate"]], ready.coef)


KNOWN = pd.DataFrame(0.5 ** abs(np.subtract.outer(range(10), range(10))))
ROUTES = {
    "slopes": ("~ x + side + (x | g) + (1 | site)", {}),
    "reml": ("~ x + (1 | g)", {"reml": "mu", "fix": {"mu:x": 0.3}}),
    "only reml": ("~ x", {"reml": "mu", "freq_weights": "w"}),
    "held": ("~ x + (x | g)", {"fix": {"sd(x|mu:g)": 0.3}, "penalty": lambda p: p["mu"][1] ** 2}),
    "zero": ("~ x + (1 | g) + (1 | t)", {"freq_weights": "w"}),
    "field": ("~ x + ar1(t | g) + (0 + x | g)", {}),
    "series": ("~ x + ar1(row | side) + (0 + x | g)", {}),
    "known": ("~ x + offset(t / 9) + (1 | site)", {}),
}


@pytest.mark.parametrize("name", ROUTES)
def test_the_route_does_not_change_the_answer(name):
    (formula, options), data = ROUTES[name], DATA.assign(row=np.arange(ROWS))
    known = {"known_cov": {"site": KNOWN}} if name == "known" else {}
    init = {"mu": predictor(formula, **known), "sigma": positive(1.0)}
    theirs = jaxmle.fit(normal, init, data, **options)
    with whole():
        ours = jaxmle.fit(normal, init, data, **options)
    assert ours.status == theirs.status
    close(ours.loglik, theirs.loglik, 1e-8)
    close(ours.cov, theirs.cov, 1e-4)
    close(*(fit.predict(data[:9], interval="confidence") for fit in (ours, theirs)), 1e-4)
    for group in theirs.random_effects:
        close(ours.random_effects[group], theirs.random_effects[group], 1e-4)
        close(ours.random_stderr[group], theirs.random_stderr[group], 1e-4)
    if name in ("reml", "field"):
        close(ours.objective(), ours.loglik, 1e-9)
    if name in ("slopes", "only reml", "field"):
        close(ours.robust().cov, theirs.robust().cov, 1e-4)
    if name == "slopes":
        close(ours.anova(), theirs.anova(), 1e-4)
        close(ours.means("side").table(), theirs.means("side").table(), 1e-4)


def test_both_routes_find_a_median_on_its_kink():
    median = lambda: jaxmle.fit(lambda p, d: -abs(d["y"] - p["mu"]), {"mu": predictor("~ x + side")}, DATA)
    with whole():
        ours = median()
    assert ours.status == "kink"
    close(ours.coef, median().coef)


def test_a_factor_of_many_levels_goes_with_latents():
    init = {"mu": predictor("~ x + factor(h)"), **SITES}
    with using_policy(wide_columns=2, dense_design_work=0):
        fit = jaxmle.fit(counts, init, DATA)
    close(fit.coef, jaxmle.glmm("count ~ x + factor(h) + (1 | site)", DATA, "poisson").fit().coef)


def test_latents_and_random_terms_are_integrated_together():
    ours, theirs = both()
    assert_same_fit(ours, theirs)
    assert list(ours.params)[:3] == ["mu", "tau", "u"] and "Laplace" in str(ours.summary())
    close(ours.random_effects["mu:g"]["Intercept"], theirs.params["v"])
    close(ours.random_stderr["mu:g"]["Intercept"], theirs.stderr["v"])
    first = theirs.derive(lambda p: p["b"][0] + p["b"][1] * DATA.x[0] + p["v"][0])
    close(ours.predict(interval="confidence").iloc[0], first[["estimate", "lower", "upper"]].iloc[0])
    close(*(fit.confint(method="profile", names="tau") for fit in both()), 1e-4)
    close(ours.robust().stderr["mu"], theirs.robust().stderr["b"])
    close(*(fit.bootstrap(3, 1).params["tau"] for fit in both()))
    close(*(fit.refit(fix={"tau": 0.4}).loglik for fit in both()))


def test_the_objective_integrates_the_latents():
    held = both()[1].refit(fix={"tau": 0.4})
    values = {"mu": held.params["b"], "tau": 0.4, "sd(Intercept|mu:g)": held.params["sd"]}
    close(both()[0].objective(values), held.loglik, 1e-9)
    with pytest.raises(ValueError, match="integrated out"):
        both()[0].objective({"u": np.zeros(10)})


def test_functions_of_latents_have_errors_in_a_pickle_too():
    ours, theirs = both()
    expected = theirs.derive(lambda p: p["b"][0] + p["u"][:2] / p["tau"])
    for fit in (ours, pickle.loads(pickle.dumps(ours))):
        close(fit.derive(lambda p: p["mu:Intercept"] + p["u"][:2] / p["tau"]), expected, 1e-4)
        close(fit.stderr["u"], theirs.stderr["u"])
    with pytest.raises(ValueError, match="pickle"):
        fit.refit()


def test_held_latents_are_an_offset():
    u = np.linspace(-1, 1, 10)
    fit = nested(fix={"u": u})
    ready = jaxmle.glmm("count ~ x + offset(u) + (1 | g)", DATA.assign(u=u[DATA.site]), "poisson").fit()
    close(fit.coef, ready.coef)
    close(fit.params["tau"], u.std())


def test_reml_and_weights_go_with_latents():
    assert_same_fit(nested(reml="mu"), jaxmle.fit(counts_by_hand, BY_HAND, DATA, reml="b"))
    close(nested(freq_weights="w").cov, nested(DATA.loc[DATA.index.repeat(DATA.w)]).cov, 1e-4)


def test_each_group_of_a_table_has_its_latents():
    init = {"mu": predictor("~ x"), **SITES}
    fits = jaxmle.fit_many(counts, init, DATA, by="side")
    alone = jaxmle.fit(counts, init, DATA[DATA.side == "west"])
    close(fits.params["u"][1], alone.params["u"])
    close(fits.stderr["u"][1], alone.stderr["u"])
    close(fits[1].refit().loglik, alone.loglik)
    close(fits[1].refit(fix={"mu:x": 0.2}).refit().loglik, alone.refit(fix={"mu:x": 0.2}).loglik)
    close(fits.derive(lambda p: p["u"][7]).iloc[1], alone.derive(lambda p: p["u"][7]).iloc[0], 1e-4)


def test_quadrature_takes_over_where_laplace_is_poor():
    rng, g = np.random.default_rng(1), np.arange(900) // 3
    data = {"g": g, "x": rng.normal(size=900), "scale": np.ones(300)}
    data["y"] = 1.0 * (data["x"] + 2.5 * rng.normal(size=300)[g] + rng.logistic(size=900) > 0)

    def loglik(p, d):
        rows = bernoulli.logpmf(d["y"], jax.nn.sigmoid(p["mu"] + p["u"][d["g"]]))
        return jnp.concatenate([rows, norm.logpdf(p["u"], 0, p["tau"] * d["scale"])])

    init = {"mu": predictor("~ x"), "tau": positive(1.0), "u": latent(np.zeros(300))}
    ready = jaxmle.glmm("y ~ x + (1 | g)", {name: data[name] for name in "gxy"}, "binomial")
    fit = jaxmle.fit(loglik, init, data)
    assert "quadrature" in repr(fit)
    close(fit.loglik, ready.fit().loglik, 1e-7)
    close(jaxmle.fit(loglik, init, data, quadrature=1).loglik, ready.fit(quadrature=1).loglik, 1e-7)


def test_what_has_no_meaning_is_refused():
    with pytest.raises(ValueError, match="penalty reads latent"):
        nested(penalty=lambda p: p["u"] @ p["u"])
    with pytest.raises(ValueError, match="tie them together"):
        nested(reml="mu", quadrature=5)
    with pytest.raises(ValueError, match="at most 2,000"):
        loglik = lambda p, d: norm.logpdf(d["y"], p["mu"] + p["a"][d["g"]])
        jaxmle.fit(loglik, {"mu": predictor("~ x"), "a": np.zeros(3000)}, DATA)
    crossed = jaxmle.fit(counts, {"mu": predictor("~ x + (1 | t)"), **SITES}, DATA)
    with pytest.raises(ValueError, match="independent blocks"):
        crossed.robust()
    with pytest.raises(jaxmle.FitError):
        jaxmle.fit(
            lambda p, d: normal(p, d).sum() + p["u"].sum(), {"mu": predictor("~ x"), "sigma": 1.0, **SITES}, DATA
        )
