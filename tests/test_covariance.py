"""Covariance structures against n x n matrices."""

import pickle

import jax.numpy as jnp
import lmm_oracle as oracle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import jaxmle
from jaxmle import glmm, lmm

rng = np.random.default_rng(0)
VISITS = pd.DataFrame({"id": np.repeat(np.arange(60), 4), "t": np.tile([1, 2, 3, 5], 60)})
VISITS = VISITS.assign(
    x=rng.normal(size=240), arm=np.array(["a", "b"])[VISITS.id % 2], site=VISITS.id // 6, w=rng.uniform(0.5, 2, 240)
)
TRUTH = 0.7 ** abs(np.subtract.outer(*[[1, 2, 3, 5]] * 2)) * np.outer(*[[1, 1.2, 1.4, 1.7]] * 2)
VISITS["y"] = VISITS.x + rng.normal(size=10)[VISITS.site] + rng.multivariate_normal(np.zeros(4), TRUTH, 60).ravel()
SEEN = rng.random(240) > 0.15
DATA = VISITS[SEEN].sample(frac=1, random_state=0)
X, Y = np.column_stack([np.ones(len(DATA)), DATA.x]), DATA.y.to_numpy()
KINDS = ["us", "diag", "cs", "csh", "ar1", "ar1h", "toep", "toeph", "exp", "matern32", "matern52"]
LAGS = abs(np.subtract.outer(*[[1.0, 2, 3, 5]] * 2))


def spread(table, data=DATA):
    """The covariance of the rows, from that of the visits."""
    return table.loc[data.t, data.t].to_numpy() * np.equal.outer(*[data.id.to_numpy()] * 2)


def of_sites(fit, data=DATA):
    return fit.random_cov["site"].iloc[0, 0] * np.equal.outer(*[data.site.to_numpy()] * 2)


def agrees(fit, V, X=X, y=Y):
    coef, cov = oracle.generalized_least_squares(X, y, V)
    assert_allclose(fit.loglik, oracle.loglik(X, y, V, fit.reml), rtol=1e-9)
    assert_allclose(fit.table()[["estimate", "stderr"]].T, [coef, np.diag(cov) ** 0.5], rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_with_a_random_term_and_weights(kind):
    fit = lmm("y ~ x + (1 | site)", DATA, residual=f"{kind}(t | id)", var_weights="w").fit()
    agrees(fit, of_sites(fit) + spread(fit.residual_cov) / np.sqrt(np.outer(DATA.w, DATA.w)))
    assert np.isfinite(fit.confint()).all(axis=None) and np.isfinite(fit.anova(ddf="kenward-roger")).all(axis=None)
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


@pytest.mark.parametrize(
    ("kind", "correlation"),
    [
        ("ar1", lambda p: p["rho"] ** LAGS),
        ("cs", lambda p: p["rho"] ** (LAGS > 0)),
        ("exp", lambda p: np.exp(-LAGS / p["range"])),
        ("matern32", lambda p: (1 + LAGS / p["range"]) * np.exp(-LAGS / p["range"])),
    ],
)
def test_each_kind_is_its_formula_at_a_maximum(kind, correlation):
    fit = lmm("y ~ x", DATA, residual=f"{kind}(t | id)").fit(reml=False)
    table = lambda p: pd.DataFrame(fit.sigma**2 * correlation(p), *[[1, 2, 3, 5]] * 2)
    assert_allclose(fit.residual_cov, table(fit.params["residual"]))
    ((name, value),) = fit.params["residual"].items()
    for end in fit.confint(method="profile").loc[f"residual:{name}"]:
        drop = fit.loglik - oracle.profiled_loglik(X, Y, spread(table({name: end})), False)
        assert end != value and drop == pytest.approx(stats.chi2.ppf(0.95, 1) / 2, rel=1e-3)


@pytest.mark.parametrize("kind", ["ar1", "exp", "matern52", "ar1h"])
def test_a_structured_random_term(kind):
    noisy = DATA.assign(y=Y + np.random.default_rng(1).normal(size=len(Y)))
    fit = lmm(f"y ~ x + {kind}(t | id)", noisy).fit()
    G = spread(fit.random_cov["id"])
    agrees(fit, V := G + fit.sigma**2 * np.eye(len(Y)), y=noisy.y.to_numpy())
    assert_allclose(fit.fitted, X @ fit.coef + G @ np.linalg.solve(V, noisy.y - X @ fit.coef), atol=1e-7)
    assert_allclose(glmm(f"y ~ x + {kind}(t | id)", noisy).fit(reml=True).loglik, fit.loglik, rtol=1e-7)


@pytest.mark.parametrize("kind", ["us", "ar1", "exp"])
def test_a_missed_visit_is_kriged(kind):
    fit, missed = lmm("y ~ x + (1 | site)", DATA, residual=f"{kind}(t | id)").fit(), VISITS[~SEEN]
    both, n = pd.concat([DATA, missed]), len(DATA)
    V = of_sites(fit, both) + spread(fit.residual_cov, both)
    weights, new = np.linalg.solve(V[:n, :n], V[:n, n:]).T, np.column_stack([np.ones(len(missed)), missed.x])
    found = fit.predict(missed, interval="prediction", level=0.5)
    assert_allclose(found["estimate"], new @ fit.coef + weights @ (Y - X @ fit.coef), rtol=1e-6)
    rest = new - weights @ X
    variance = np.diag(
        V[n:, n:] - weights @ V[:n, n:] + rest @ oracle.generalized_least_squares(X, Y, V[:n, :n])[1] @ rest.T
    )
    assert_allclose(found["upper"] - found["estimate"], stats.norm.ppf(0.75) * variance**0.5, rtol=0.015)


def test_a_long_series_is_a_chain():
    t = np.sort(rng.choice(400, 300, replace=False))
    y = np.linalg.cholesky(0.8 ** abs(t - t[:, None])) @ rng.normal(size=300)
    fit = lmm("y ~ 1", {"y": y, "t": t}, residual="ar1(t | 1)").fit()
    rho = fit.params["residual"]["rho"]
    agrees(fit, fit.sigma**2 * rho ** abs(t - t[:, None]), np.ones((300, 1)), y)
    assert_allclose(fit.predict({"t": [t[-1] + 2]}), fit.coef.iloc[0] + rho**2 * (y[-1] - fit.coef.iloc[0]))
    fit = lmm("y ~ ar1(t | 1)", {"y": (y := y + rng.normal(0, 0.7, 300)), "t": t}).fit()
    G = fit.params["sd"]["1"] ** 2 * fit.params["rho"]["1"] ** abs(t - t[:, None])
    agrees(fit, G + fit.sigma**2 * np.eye(300), np.ones((300, 1)), y)


def test_simulation_the_sandwich_and_the_bootstrap():
    fit = lmm("y ~ x", DATA, residual="us(t | id)", dispersion="~ arm").fit()
    draws = fit.simulate(20_000, 0) - X @ fit.coef.to_numpy()[:2]
    V, cov = draws.T @ draws / 20_000 * np.equal.outer(*[DATA.id.to_numpy()] * 2), fit.cov.iloc[:2, :2].to_numpy()
    assert_allclose(np.diag(oracle.generalized_least_squares(X, Y, V)[1]), np.diag(cov), rtol=0.03)
    fit = lmm("y ~ x", DATA, residual="ar1(t | id)").fit()
    cov, V = fit.cov.iloc[:2, :2].to_numpy(), spread(fit.residual_cov)
    scores = (
        pd.DataFrame(X * np.linalg.solve(V, Y - X @ fit.coef)[:, None]).groupby(DATA.id.to_numpy()).sum().to_numpy()
    )
    assert_allclose(
        fit.robust().cov.iloc[:2, :2], cov @ scores.T @ scores @ cov * len(scores) / (len(scores) - 1), rtol=1e-6
    )
    for method in ("parametric", "resample"):
        assert_allclose(fit.bootstrap(100, 0, method=method).coef.std(), np.diag(cov) ** 0.5, rtol=0.25)


@pytest.mark.parametrize("options", [{"residual": "us(t | id)"}, {"residual": "exp(t | id)", "dispersion": "~ arm"}])
def test_many_responses_equal_one_at_a_time(options):
    responses = Y + rng.normal(size=(13, len(Y)))
    fits = lmm("y ~ x + (1 | site)", DATA, **options).fit_many(responses)
    alone = lmm("y ~ x + (1 | site)", DATA.assign(y=responses[5]), **options).fit()
    assert_allclose(fits.table().loc[5], alone.table(), rtol=1e-4)
    assert_allclose(fits.residual_cov[5], alone.residual_cov, rtol=1e-4)


@pytest.mark.parametrize("form", ["cov", "singular", "precision"])
@pytest.mark.parametrize("others", ["", " + (1 | site)"])
def test_a_known_matrix_predicts_levels_without_rows(form, others):
    markers = np.random.default_rng(2).normal(size=(70, 30 if form == "singular" else 90))
    K, labels = markers @ markers.T / 50, np.arange(70)[::-1]
    given = {"known_cov": {"id": pd.DataFrame(K, labels, labels)}}
    given = {"known_precision": {"id": (sparse.csr_array(np.linalg.inv(K)), labels)}} if form == "precision" else given
    data = DATA.assign(y=Y + markers[69 - DATA.id].sum(1) / 7)
    fit = lmm(f"y ~ x + (1 | id){others}", data, **given).fit()
    G = fit.params["sd"]["id"] ** 2 * K[::-1, ::-1]
    V = G[np.ix_(DATA.id, DATA.id)] + fit.sigma**2 * np.eye(len(Y)) + (of_sites(fit) if others else 0)
    agrees(fit, V, y=data.y.to_numpy())
    effects = G[:, DATA.id] @ np.linalg.solve(V, data.y - X @ fit.coef)
    assert_allclose(fit.random_effects["id"].sort_index().iloc[:, 0], effects, atol=1e-7)
    assert_allclose(fit.predict({"x": [0.0], "id": [65], "site": [99]}), fit.coef.iloc[0] + effects[65])
    assert_allclose(np.cov(fit.simulate(20_000, 0)[:, :9].T), V[:9, :9], atol=0.05 * V.max())
    assert np.isfinite([fit.confint(method="profile").iloc[2, 1], fit.table(ddf="kenward-roger")["df"].sum()]).all()


def test_a_kind_of_your_own():
    own = jaxmle.kind(lambda p, s, t: jnp.exp(-abs(s - t) / p["length"]), {"length": jaxmle.positive(1.0)})
    ours, built_in = (
        lmm("y ~ x", DATA, residual=f"{name}(t | id)", kinds={"own": own}).fit() for name in ("own", "exp")
    )
    assert_allclose(ours.confint(), built_in.confint(), rtol=1e-5)


def test_limits_are_boundaries():
    alternating = DATA.assign(y=rng.normal(size=len(Y)) + (-1.0) ** DATA.t * rng.normal(size=60)[DATA.id])
    fit = lmm("y ~ x", alternating.query("t < 5"), residual="exp(t | id)").fit()
    assert fit.status == "boundary" and fit.params["residual"]["range"] == 0
    assert_allclose(fit.loglik, lmm("y ~ x", alternating.query("t < 5")).fit().loglik)


def test_refusals():
    with pytest.raises(ValueError, match="rows 0 and 1 both have"):
        lmm("y ~ x", pd.concat([DATA[:1], DATA]), residual="us(t | id)").fit()
    with pytest.raises(ValueError, match="sorted text"):
        lmm("y ~ x", DATA.assign(t="week " + DATA.t.astype(str)), residual="ar1(t | id)")
    with pytest.raises(ValueError, match=r"exp\(t \| id\)"):
        lmm("y ~ x", DATA.assign(t=DATA.t / 2), residual="ar1(t | id)")
    with pytest.raises(jaxmle.FitError, match=r"cor\(1,5\)"):
        lmm("y ~ x", DATA[DATA.t != np.where(DATA.id % 2, 1, 5)], residual="us(t | id)").fit()
    with pytest.raises(ValueError, match="limit is 3,000"):
        lmm("y ~ 1", {name: rng.normal(size=5000) for name in "yab"}, residual="exp(a + b | 1)")


@pytest.mark.parametrize("kind", ["exp", "ar1"])
def test_a_random_walk_is_a_boundary_that_equals_the_fit_of_the_differences(kind):
    rng = np.random.default_rng(1)
    x = rng.normal(size=80)
    walk = pd.DataFrame({"t": np.arange(80), "x": x, "y": x + np.cumsum(0.5 + rng.normal(size=80))})
    fit = jaxmle.lmm("y ~ x", walk, residual=f"{kind}(t | 1)").fit()
    steps = jaxmle.lmm("y ~ 0 + x", walk.diff().dropna()).fit()
    assert fit.status == "boundary" and fit.params["sigma"] == np.inf
    assert_allclose(fit.loglik, steps.loglik, atol=1e-4)
    assert_allclose(fit.table().loc["x"][:3], steps.table().loc["x"][:3], rtol=1e-3)
    last, ahead = walk.iloc[-1], pd.DataFrame({"t": [80], "x": [0.0]})
    assert_allclose(fit.predict(ahead), last.y - last.x * steps.params["mean"], rtol=1e-3)
