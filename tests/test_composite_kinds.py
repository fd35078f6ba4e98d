"""Factor-analytic, ARMA and ante-dependent covariances, `by=`, products and known matrices, against n x n matrices."""

import pickle

import lmm_oracle as oracle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal, sparse

import jaxmle
from jaxmle import glmm, lmm
from jaxmle.models.comparison.nesting import why_not_nested
from jaxmle.policy import using_policy
from jaxmle.tracing.settings import double_precision

rng = np.random.default_rng(5)
FULL = pd.MultiIndex.from_product([range(40), range(5), range(2)], names=["g", "t", "rep"]).to_frame(index=False)
FULL = FULL.assign(x=rng.normal(size=400), arm=np.array(["a", "b"])[FULL.g % 2], w=rng.uniform(0.5, 2, 400))
EFFECTS = rng.normal(size=(40, 1)) * [1, 0.8, -1.2, 0.7, 0.9] + signal.lfilter([1], [1, -0.3], rng.normal(size=(40, 5)))
FULL["y"] = FULL.x + EFFECTS[FULL.g, FULL.t] * (1 + FULL.g % 2 / 2) + rng.normal(0, 0.6, 400)
PLOTS = FULL.sample(frac=0.85, random_state=0)
VISITS = PLOTS[PLOTS.rep == 0]


def same(values):
    return np.equal.outer(*[np.asarray(values)] * 2)


def lags(values):
    return abs(np.subtract.outer(*[np.asarray(values)] * 2))


def spread(matrix, data):
    return np.asarray(matrix)[np.ix_(data.t, data.t)] * same(data.g)


def factors(p):
    loadings = np.zeros((1 + (len(p["loadings"]) > 5), 5))
    loadings[np.triu_indices(len(loadings), 0, 5)] = p["loadings"]
    return loadings.T @ loadings + np.diag(np.square(p.get("specific_sd", np.zeros(5))))


def arma(ar, ma, lag):
    """The autocorrelations, from the weights of the infinite moving average."""
    psi = signal.lfilter(np.r_[1, ma], np.r_[1, -np.asarray(ar)], np.eye(1, 3000)[0])
    return np.correlate(psi, psi, "full")[2999:][lag] / (psi @ psi)


def ante(rho):
    return np.array([[np.prod(rho[min(s, t) : max(s, t)]) for s in range(5)] for t in range(5)])


def agrees(fit, V, data):
    X = np.column_stack([np.ones(len(data)), data.x])
    coef, cov = oracle.generalized_least_squares(X, data.y.to_numpy(), V)
    assert_allclose(fit.loglik, oracle.loglik(X, data.y.to_numpy(), V, fit.reml), atol=1e-6)
    assert_allclose(fit.table(ddf="z")[["estimate", "stderr"]].T, [coef, np.diag(cov) ** 0.5], rtol=1e-4, atol=1e-6)


RESIDUALS = {
    "fa(t | g)": lambda p, d: spread(factors(p["residual"]), d),
    "ante(t | g)": lambda p, d: spread(ante(p["residual"]["rho"]) * np.outer(*[p["sigma"]] * 2), d),
    "arma(t | g, p=2, q=1)": lambda p, d: (
        p["sigma"] ** 2 * arma(p["residual"]["ar"], p["residual"]["ma"], lags(d.t)) * same(d.g)
    ),
    "arma(t | g, q=2)": lambda p, d: p["sigma"] ** 2 * arma([], p["residual"]["ma"], lags(d.t)) * same(d.g),
    "ar1(t | g, by=arm)": lambda p, d: (
        np.square(p["sigma"])[d.g % 2] * p["residual"]["rho"][d.g % 2] ** lags(d.t) * same(d.g)
    ),
    "ar1(g | 1) * ar1h(t | 1)": lambda p, d: (
        np.outer(*[p["sigma"][d.t]] * 2) * p["residual"]["rho"][0] ** lags(d.g) * p["residual"]["rho"][1] ** lags(d.t)
    ),
}


@pytest.mark.parametrize("residual", RESIDUALS)
def test_residuals_with_weights(residual):
    fit = lmm("y ~ x", VISITS, residual=residual, var_weights="w").fit()
    V = RESIDUALS[residual](fit.params, VISITS) / np.sqrt(np.outer(VISITS.w, VISITS.w))
    agrees(fit, V, VISITS)
    assert np.isfinite(fit.anova(ddf="kenward-roger")).all(axis=None)
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


@pytest.mark.parametrize("residual", RESIDUALS)
def test_a_missed_visit_is_predicted_by_its_conditional_mean(residual):
    fit, every = lmm("y ~ x", VISITS, residual=residual).fit(), FULL[(FULL.rep == 0) & FULL.g.isin(VISITS.g)]
    V, is_seen = RESIDUALS[residual](fit.params, every), every.index.isin(VISITS.index)
    mean = fit.coef.iloc[0] + fit.coef.iloc[1] * every.x.to_numpy()
    gain = V[~is_seen][:, is_seen] @ np.linalg.solve(V[is_seen][:, is_seen], (every.y - mean)[is_seen])
    assert_allclose(fit.predict(every[~is_seen]), mean[~is_seen] + gain, atol=1e-7)


@pytest.mark.parametrize("residual", [*RESIDUALS, "arma(t | g, p=2, q=2, by=arm)", "ante(t | 1) * cs(g | 1)"])
def test_the_derivatives_of_a_precision_are_its_differences(residual):
    structure = lmm("y ~ x", VISITS, residual=residual, var_weights="w").residual
    z, step = np.random.default_rng(0).uniform(0.2, 1, structure.size), 1e-6 * np.eye(structure.size)
    with double_precision():
        jet = structure.precision.expand(z)
        pairs = [(structure.precision.expand(z + h), structure.precision.expand(z - h)) for h in step]
        weights = np.random.default_rng(1).normal(size=len(jet.value))
        assert_allclose(jet.slopes, [(a.value - b.value) / 2e-6 for a, b in pairs], 1e-5, 1e-5)
        assert_allclose(jet.curvature(weights), [(a.slopes - b.slopes) @ weights / 2e-6 for a, b in pairs], 1e-5, 1e-4)


def test_the_objective_is_the_likelihood():
    fit = lmm("y ~ x + rr(t | g, rank=1)", VISITS, residual="arma(t | g, q=1, by=arm)").fit()
    assert_allclose(fit.objective({}), fit.loglik, rtol=1e-6)


def of_arms(fit, data):
    return sum(spread(fit.random_cov[f"g:{arm}"], data) * (data.arm == arm).to_numpy() for arm in "ab")


TERMS = {
    "fa(t | g)": lambda fit, d: spread(factors({k: fit.params[k]["g"] for k in ("loadings", "specific_sd")}), d),
    "rr(t | g, rank=2)": lambda fit, d: spread(factors({"loadings": fit.params["loadings"]["g"]}), d),
    "arma(t | g)": lambda fit, d: spread(fit.random_cov["g"], d),
    "cs(t | g, by=arm)": of_arms,
    "rr(t | g, rank=1, by=arm)": of_arms,
    "us(t | g, by=arm)": lambda fit, d: fit.random_cov["g"].to_numpy()[np.ix_(*[d.t + d.g % 2 * 5] * 2)] * same(d.g),
    "ar1(g | 1) * ar1(t | 1)": lambda fit, d: (
        fit.params["sd"]["1"] ** 2 * fit.params["rho"]["1"][0] ** lags(d.g) * fit.params["rho"]["1"][1] ** lags(d.t)
    ),
}


@pytest.mark.parametrize("term", TERMS)
def test_terms_and_their_predictions(term):
    fit = lmm(f"y ~ x + {term}", PLOTS).fit()
    G = TERMS[term](fit, PLOTS)
    agrees(fit, V := G + fit.sigma**2 * np.eye(len(PLOTS)), PLOTS)
    mean = fit.predict(PLOTS, random=False)
    assert_allclose(fit.predict(PLOTS), mean + G @ np.linalg.solve(V, PLOTS.y - mean), atol=1e-6)
    draws = np.asarray(fit.simulate(400, seed=0)) - np.asarray(mean)
    assert_allclose(np.mean(draws**2), V.diagonal().mean(), rtol=0.05)
    assert "Covariance parameters" in str(fit.summary()) or term.startswith("us")


def test_cross_products_beside_a_free_sigma_equal_the_sparse_equations():
    for others in "", "+ (1 | h) + cs(rep | t)":
        model = lmm(f"y ~ x + fa(t | g, rank=2) {others}", PLOTS.assign(h=PLOTS.index % 7), var_weights="w")
        fit = model.fit()
        with using_policy(cross_products=0):
            plain = model.fit()
        assert_allclose(fit.loglik, plain.loglik, rtol=1e-9)
        assert_allclose(fit.cov, plain.cov, rtol=1e-3, atol=1e-5)


def test_a_normal_glmm_equals_lmm():
    for term in "fa(t | g)", "ar1(t | g, by=arm)":
        fits = glmm(f"y ~ x + {term}", PLOTS).fit(), lmm(f"y ~ x + {term}", PLOTS).fit(reml=False)
        assert_allclose(fits[0].loglik, fits[1].loglik, rtol=1e-8)


def test_each_arm_is_the_fit_to_that_arm():
    fit = lmm("y ~ 0 + arm + arm:x", VISITS, residual="us(t | g, by=arm)").fit()
    alone = {arm: lmm("y ~ x", rows, residual="us(t | g)").fit() for arm, rows in VISITS.groupby("arm")}
    assert_allclose(fit.loglik, sum(each.loglik for each in alone.values()), rtol=1e-9)
    assert_allclose(fit.residual_cov.loc["b", "b"], alone["b"].residual_cov, rtol=1e-4, atol=1e-6)
    assert not fit.residual_cov.loc["a", "b"].any(axis=None)


def test_loadings_have_their_stated_rotation_in_a_batch_too():
    model = lmm("y ~ x + rr(t | g, rank=2)", PLOTS)
    Y = np.array([PLOTS.y, PLOTS.y * np.where(PLOTS.t == 0, -1, 1), PLOTS.y + rng.normal(size=len(PLOTS))])
    fits = model.fit_many(Y)
    assert (fits.params["loadings"]["g"][:, [0, 5]] > 0).all()
    alone = lmm("y ~ x + rr(t | g, rank=2)", PLOTS.assign(y=Y[2])).fit()
    assert_allclose(fits.params["loadings"]["g"][2], alone.params["loadings"]["g"], atol=1e-5)


def test_a_specific_variance_of_zero_is_a_boundary():
    common = rng.normal(size=40)
    effects = common[:, None] + rng.normal(size=(40, 5)) * [0, 1, 1, 1, 1]
    noise = rng.normal(0, 0.5, 400) * np.where(FULL.t == 0, 0.1, 1)
    model = lmm("y ~ fa(t | g)", FULL.assign(y=effects[FULL.g, FULL.t] + noise))
    fit = model.fit()
    assert fit.status == jaxmle.Status.BOUNDARY and fit.params["specific_sd"]["g"][0] == 0
    assert "At its limit: specific_sd(0|g)" in str(fit.summary())
    assert_allclose(model.fit(fix={"specific_sd(0|g)": 0}).loglik, fit.loglik, atol=1e-7)


def test_a_long_series_with_gaps_widens_its_window():
    t = np.sort(rng.choice(420, 380, replace=False))
    series = pd.DataFrame({"t": t, "x": rng.normal(size=380)})
    series["y"] = signal.lfilter([1, -0.8], [1, -0.97], rng.normal(size=420))[t]
    fit = lmm("y ~ x", series, residual="arma(t | 1)").fit()
    assert fit.model.residual.kind.window > 16
    agrees(fit, fit.sigma**2 * arma(fit.params["residual"]["ar"], fit.params["residual"]["ma"], lags(t)), series)


def test_a_known_matrix_over_the_rows():
    data = VISITS.assign(x=VISITS.x.where(VISITS.g != 3))
    V = (0.6 * same(data.g) + 0.4 * np.eye(len(data))) * np.outer(data.w, data.w)
    kept, among = data[data.g != 3], np.ix_(*[data.g != 3] * 2)
    fit = lmm("y ~ x + (1 | g)", data, known_variance=sparse.csr_array(V)).fit()
    agrees(fit, V[among] + fit.random_cov["g"].iloc[0, 0] * same(kept.g), kept)
    agrees(common := lmm("y ~ x", data, known_variance=V).fit(), V[among], kept)
    assert_allclose(fit.predict(kept), fit.fitted)
    assert np.isfinite(fit.robust().table()["stderr"]).all() and "known_variance" in str(common.summary())
    rows = (data.arm == "a").to_numpy()
    alone = lmm("y ~ x + (1 | g)", data[rows], known_variance=V[rows][:, rows]).fit()
    assert_allclose(fit.model.fit_many(by="arm").loglik[0], alone.loglik)
    assert why_not_nested(common.model, fit.model, np.zeros((0, len(kept)))) is None
    assert "differ" in why_not_nested(
        lmm("y ~ x", data, known_variance=V.diagonal()), fit.model, np.zeros((0, len(kept)))
    )
    with pytest.raises(ValueError, match="not positive definite among the rows 0 and 1"):
        lmm("y ~ x", data[:4], known_variance=linalg.block_diag([[1, 2], [2, 1]], np.eye(2)))


@pytest.mark.parametrize(
    ("smaller", "larger", "is_nested"),
    [
        ("ar1(t | g)", "arma(t | g)", True),
        ("ar1(t | g)", "arma(t | g, q=2)", False),
        ("ar1h(t | g)", "ante(t | g)", True),
        ("cs(t | g)", "cs(t | g, by=arm)", True),
        ("cs(t | g, by=arm)", "us(t | g)", False),
        ("fa(t | g)", "us(t | g)", True),
        ("ar1(t | g)", "ar1(g | 1) * ar1(t | 1)", True),
    ],
)
def test_which_kinds_are_nested(smaller, larger, is_nested):
    models = (lmm("y ~ x", VISITS, residual=residual) for residual in (smaller, larger))
    assert (why_not_nested(*models, np.zeros((0, len(VISITS)))) is None) == is_nested


@pytest.mark.parametrize(
    ("term", "residual", "message"),
    [
        ("fa(t | g, rank=3)", None, "rank must be from 1 to 2"),
        ("fa(t | g)", None, "Pass residual="),
        ("rr(t | g, rank=1.5)", None, "whole number"),
        ("ar1(t | g, rank=2)", None, "no option rank="),
        ("1", "rr(t | g)", "is singular"),
        ("1", "arma(t | g, p=0, q=0)", "p \\+ q must be"),
        ("1", "ar1(t | g) * ar1(rep | arm)", "same group"),
        ("1", "fa(t | 1) * ar1(g | 1)", "cannot have fa"),
        ("1", "us(t | g, by=arm + rep)", "one factor"),
    ],
)
def test_refusals(term, residual, message):
    with pytest.raises(ValueError, match=message):
        lmm(f"y ~ {term}", VISITS, residual=residual)


def test_factor_analytic_residuals_have_no_one_sigma():
    assert np.isnan(lmm("y ~ x", VISITS, residual="fa(t | g)").fit().sigma)
