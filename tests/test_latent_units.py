"""Sandwiches, frequency weights and resampling where hand-written latents fall into independent blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle
from jaxmle import glmm, latent, positive
from jaxmle.inference.bootstrap import Resampling
from jaxmle.problem.options import generator

GROUPS = 14


def unbalanced():
    rng = np.random.default_rng(3)
    g = rng.permutation(np.repeat(np.arange(GROUPS), rng.integers(2, 9, GROUPS)))
    x, u = rng.normal(size=len(g)), rng.normal(0, 0.7, GROUPS)
    return pd.DataFrame(
        {
            "g": g,
            "x": x,
            "y": rng.poisson(np.exp(1 + 0.4 * x + u[g])) * 1.0,
            "z": 1 + 0.4 * x + u[g] + rng.standard_t(4, len(g)) / 2,
            "w": rng.integers(0, 4, len(g)),
            "region": [f"region {k // 2}" for k in g],
        }
    )


DATA = unbalanced()
INIT = {"a": 0.0, "x": 0.0, "tau": positive(1.0), "u": latent(np.zeros(GROUPS))}


def eta(p, d):
    return p["a"] + p["x"] * d["x"] + p["u"][d["g"]]


def rows(p, d):
    return poisson.logpmf(d["y"], jnp.exp(eta(p, d)))


def prior(p):
    return norm.logpdf(p["u"], 0, p["tau"])


def joint(p, d):
    return rows(p, d).sum() + prior(p).sum()


def in_sufficient_statistics(p, d):
    linear = p["a"] * d["y"].sum() + p["x"] * (d["x"] @ d["y"]) + d["y"] @ p["u"][d["g"]]
    of_prior = -p["u"] @ p["u"] / (2 * p["tau"] ** 2) - GROUPS * jnp.log(p["tau"] * np.sqrt(2 * np.pi))
    return linear - jnp.exp(eta(p, d)).sum() - gammaln(d["y"] + 1).sum() + of_prior


SPELLINGS = {
    "total": joint,
    "by group": lambda p, d: jax.ops.segment_sum(rows(p, d), d["g"], GROUPS) + prior(p),
    "by row": lambda p, d: rows(p, d) + prior(p).sum() / len(d["y"]),
    "statistics": in_sufficient_statistics,
}


def errors(fit):
    return fit.table()["stderr"].to_numpy()


def formula_errors(fit):
    return np.sqrt(np.diag(fit.cov))[[0, 2, 1]]


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_sandwich_is_that_of_glmm_however_the_terms_are_added(name):
    fit = jaxmle.fit(SPELLINGS[name], INIT, DATA, quadrature=1)
    formula = glmm("y ~ x + (1 | g)", DATA, "poisson").fit(quadrature=1)
    for cluster, df in ((None, GROUPS - 1), ("region", GROUPS / 2 - 1)):
        robust = fit.robust(cluster)
        assert_allclose(robust.table().loc[["a", "tau", "x"], "stderr"], formula_errors(formula.robust(cluster)), 1e-5)
        assert robust.table()["df"]["tau"] == df
        assert_allclose(robust.table()["df"][["a", "x"]], formula.robust(cluster).table()["df"], 0.1)
    assert_allclose(robust.stderr["u"], fit.stderr["u"])


def test_the_sandwich_under_quadrature():
    fit = jaxmle.fit(joint, INIT, DATA, quadrature=5).robust()
    formula = glmm("y ~ x + (1 | g)", DATA, "poisson").fit(quadrature=5).robust()
    assert_allclose(fit.table().loc[["a", "tau", "x"], "stderr"], formula_errors(formula), 1e-5)


def test_wide_blocks_and_constants_outside_the_sums():
    """Each group has an effect and a series of its own, so that its likelihood is a multivariate normal."""
    rng, lengths = np.random.default_rng(0), [9, 4, 12, 7, 10, 5, 8, 11]
    g = np.repeat(np.arange(8), lengths)
    later = np.flatnonzero(np.diff(g, prepend=-1) == 0)
    first = np.setdiff1d(np.arange(len(g)), later)
    y = np.concatenate([rng.normal(size=n).cumsum() for n in lengths]) + rng.normal(size=len(g))

    def walks(p, y):
        squares = ((y - p["mu"] - p["u"]) ** 2).sum() / p["sigma"] ** 2
        steps = jnp.concatenate([p["u"][first], p["u"][later] - p["u"][later - 1]])
        return norm.logpdf(steps, 0, p["tau"]).sum() - squares / 2 - len(y) * jnp.log(p["sigma"] * np.sqrt(2 * np.pi))

    def by_group(mu, sigma, tau):
        covs = (tau**2 * (np.minimum.outer(*[np.arange(n)] * 2) + 1) + sigma**2 * np.eye(n) for n in lengths)
        return np.array([stats.multivariate_normal.logpdf(y[g == k] - mu, cov=cov) for k, cov in enumerate(covs)])

    fit = jaxmle.fit(walks, {"mu": 0.0, "sigma": positive(1.0), "tau": positive(1.0), "u": latent(0 * y)}, y)
    best, cov = fit.table()["estimate"].to_numpy(), fit.cov.to_numpy()
    scores = np.array([by_group(*best + step) - by_group(*best - step) for step in 1e-5 * np.eye(3)]) / 2e-5
    assert_allclose(fit.robust(g).cov, cov @ scores @ scores.T @ cov * 8 / 7, 1e-5)
    replicate = fit.bootstrap(2, 0)[1]
    counts = Resampling(int(generator(0).integers(2**62)), 8, None, None).counts(1)
    assert_allclose(replicate.loglik, counts @ by_group(*replicate.table()["estimate"]), 1e-9)


def test_blocks_that_share_rows_are_one_unit_and_rows_without_latents_are_their_own():
    Z = np.eye(GROUPS)[DATA["g"]] * (DATA["g"].to_numpy() > 1)[:, None]

    def two_outcomes(p, d):
        counts = poisson.logpmf(d["y"], jnp.exp(p["a"] + d["Z"] @ p["u"]))
        heights = norm.logpdf(d["z"], p["x"] + d["Z"] @ p["v"])
        return counts.sum() + heights.sum() + prior(p).sum() + norm.logpdf(p["v"]).sum()

    data = {"y": DATA["y"], "z": DATA["z"], "Z": Z}
    fit = jaxmle.fit(two_outcomes, INIT | {"v": latent(np.zeros(GROUPS))}, data, quadrature=1)
    labels = np.where(DATA["g"] > 1, DATA["g"], -1 - np.arange(len(DATA)))
    assert fit.robust().table()["df"].max() == len(set(labels)) - 1
    assert_allclose(errors(fit.robust()), errors(fit.robust(labels)))


@pytest.mark.parametrize(("quadrature", "cluster"), [(1, "region"), (3, None)])
def test_a_replicate_is_the_fit_to_the_clusters_that_were_drawn(quadrature, cluster):
    replicate = jaxmle.fit(joint, INIT, DATA, quadrature=quadrature).bootstrap(3, 1, cluster=cluster)[2]
    codes = pd.factorize(DATA[cluster])[0] if cluster else DATA["g"].to_numpy()
    counts = Resampling(int(generator(1).integers(2**62)), len(DATA), None, codes).counts(2)
    drawn = pd.concat([DATA[counts > k].assign(copy=k) for k in range(counts.max())])
    alone = glmm("y ~ x + (1 | g:copy)", drawn, "poisson").fit(quadrature=quadrature)
    assert_allclose([replicate.loglik, replicate.nobs], [alone.loglik, len(drawn)], 1e-8)
    assert_allclose(replicate.table().loc["x", "estimate"], alone.table().loc["x", "estimate"], 1e-5)


@pytest.mark.parametrize("name", ["total", "by group", "statistics"])
def test_a_repeated_row_stays_in_its_group(name):
    data = DATA.assign(x=DATA["x"].where(DATA["w"] > 0))
    fit = jaxmle.fit(SPELLINGS[name], INIT, data, freq_weights="w")
    formula = glmm("y ~ x + (1 | g)", DATA, "poisson", freq_weights="w").fit()
    assert_allclose([fit.loglik, fit.nobs], [formula.loglik, formula.nobs], 1e-9)
    assert_allclose(fit.robust().table().loc[["a", "tau", "x"], "stderr"], formula_errors(formula.robust()), 1e-5)


def patterns():
    answers = 1.0 * (np.arange(8)[:, None] >> np.arange(3) & 1)
    return answers, np.array([160, 35, 40, 45, 0, 40, 50, 150])


def items(p, answers):
    logit = p["ease"] + p["sd"] * p["u"][:, None]
    return (answers * logit - jnp.logaddexp(0, logit)).sum(1) + norm.logpdf(p["u"])


def item_init(people):
    return {"ease": np.zeros(3), "sd": positive(1.0), "u": latent(np.zeros(people))}


@pytest.mark.parametrize("quadrature", [1, None])
def test_a_pattern_is_repeated_with_its_latents(quadrature):
    answers, counts = patterns()
    fit = jaxmle.fit(items, item_init(8), answers, freq_weights=counts, quadrature=quadrature)
    whole = jaxmle.fit(items, item_init(counts.sum()), answers.repeat(counts, 0), quadrature=quadrature)
    assert ("quadrature" in str(fit.summary())) == (quadrature is None)
    assert_allclose([fit.loglik, fit.nobs], [whole.loglik, whole.nobs], 1e-9)
    assert_allclose(fit.table(), whole.table(), 1e-5)
    assert_allclose(fit.robust().table(), whole.robust().table(), 1e-5)
    assert_allclose(fit.stderr["u"].repeat(counts), whole.stderr["u"], 1e-5)


def test_a_bootstrap_of_patterns_draws_people():
    answers, counts = patterns()
    replicate = jaxmle.fit(items, item_init(8), answers, freq_weights=counts, quadrature=1).bootstrap(2, 0)[1]
    drawn = Resampling(int(generator(0).integers(2**62)), 7, counts[counts > 0] * 1.0, None).counts(1)
    alone = jaxmle.fit(items, item_init(8), answers, freq_weights=np.insert(drawn, 4, 0), quadrature=1)
    assert_allclose([replicate.loglik, replicate.nobs], [alone.loglik, counts.sum()], 1e-9)


def test_weights_in_fit_many():
    answers, counts = patterns()
    weights = np.array([counts, counts[::-1] // 20 + 1])
    fits = jaxmle.fit_many(items, item_init(8), np.array([answers] * 2), freq_weights=weights)
    for k in range(2):
        alone = jaxmle.fit(items, item_init(8), answers, freq_weights=weights[k])
        assert_allclose(fits[k].loglik, alone.loglik, 1e-9)
    assert_allclose(errors(fits.robust()[1]), errors(alone.robust()), 1e-5)


def test_weights_and_named_clusters_by_group():
    long = pd.concat([DATA.assign(site="a"), DATA[5:].assign(site="b", w=DATA["w"] + 1)], ignore_index=True)
    fits = jaxmle.fit_many(joint, INIT, long, by="site", freq_weights="w", quadrature=1)
    formula = glmm("y ~ x + (1 | g)", long[long["site"] == "b"], "poisson", freq_weights="w").fit(quadrature=1)
    assert_allclose(fits.loglik[1], formula.loglik, 1e-9)
    found = fits.robust("region")[1].table().loc[["a", "tau", "x"], "stderr"]
    assert_allclose(found, formula_errors(formula.robust("region")), 1e-5)


def test_what_has_no_independent_blocks_is_refused():
    def series(p, d):
        return rows(p, d).sum() + norm.logpdf(jnp.diff(p["u"], prepend=0.0), 0, p["tau"]).sum()

    tied = jaxmle.fit(series, INIT, DATA)
    for use in (tied.robust, lambda: tied.bootstrap(5)):
        with pytest.raises(ValueError, match="independent blocks, but they are all tied together"):
            use()
    with pytest.raises(ValueError, match="reml integrates out tie them together"):
        jaxmle.fit(joint, INIT, DATA, reml=["a", "x"]).robust()
    with pytest.raises(ValueError, match=r"rows \d+ and \d+ are tied by their latents"):
        jaxmle.fit(joint, INIT, DATA).robust("w")
    with pytest.raises(ValueError, match=r"its rows share latents.*without counting them"):
        jaxmle.fit(SPELLINGS["by row"], INIT, DATA, freq_weights="w")


def test_the_objective_has_the_weights():
    answers, counts = patterns()
    fit = jaxmle.fit(items, item_init(8), answers, freq_weights=counts, quadrature=1)
    names, best = list(fit.cov.index), fit.table()["estimate"].to_numpy()
    objective = lambda z: fit.objective(dict(zip(names, z, strict=True)))
    with jax.enable_x64():
        assert_allclose(objective(best), fit.loglik, 1e-10)
        assert_allclose(np.linalg.inv(-jax.jit(jax.hessian(objective))(best)), fit.cov, 1e-4)
