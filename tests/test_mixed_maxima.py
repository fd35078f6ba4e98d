"""Mixed models reach their highest maximum, singular or not, and say so where there is none."""

import numpy as np
import pandas as pd
import pytest
from likelihoods import compilations
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxmle import FitError, glmm, lmm
from jaxmle.regression.linear import solver as linear

UNEVEN = np.repeat(np.arange(60), [40] * 30 + [1] * 30)


def uneven_effects(rng, count, alike, apart, groups=UNEVEN):
    """The large groups are alike, and the single rows far apart."""
    sizes = np.bincount(groups)
    return (rng.normal(size=(count, len(sizes))) * np.where(sizes > 1, alike, apart))[:, groups]


def one_way_profile(Y, groups, ratios):
    """The ML log-likelihood of `y ~ 1 + (1 | g)` at each ratio of the variances, in closed form."""
    sizes, n = np.bincount(groups), len(groups)
    means = np.array([np.bincount(groups, y) for y in Y]) / sizes
    within, values = ((Y - means[:, groups]) ** 2).sum(1), []
    for ratio in ratios:
        weights = sizes / (1 + ratio * sizes)
        squares = within + (means - (means @ weights / weights.sum())[:, None]) ** 2 @ weights
        values.append(-(n * (1 + np.log(2 * np.pi * squares / n)) + np.log1p(ratio * sizes).sum()) / 2)
    return np.array(values)


def test_singular_covariances_of_three_effects_are_answers():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"x": rng.normal(size=180), "z": rng.normal(size=180), "g": np.arange(180) % 20})
    Y = rng.normal(size=(100, 180)) + rng.normal(size=(100, 20))[:, frame["g"]]
    fits = lmm("~ x + (x + z | g)", frame).fit_many(Y)
    ranks = np.linalg.matrix_rank(fits.random_cov["g"], 1e-12)
    assert (fits.status == np.where(ranks < 3, "boundary", "interior")).all() and (ranks == 1).sum() > 5


@pytest.mark.parametrize(("copies", "count", "cheap"), [(1, 200, linear.CHEAP), (30, 3, 0)])
def test_the_higher_of_two_sharp_maxima_wins(copies, count, cheap, monkeypatch):
    monkeypatch.setattr(linear, "CHEAP", cheap)
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(60 * copies), np.tile([40] * 30 + [1] * 30, copies))
    Y = rng.normal(size=(count, len(groups))) + uneven_effects(rng, count, 0.15, 2.4, groups)
    grid = one_way_profile(Y, groups, [0, *np.geomspace(1e-3, 10, 60)])
    is_peak = (grid[1:-1] > grid[:-2]) & (grid[1:-1] > grid[2:])
    assert (is_peak.sum(0) == 2).mean() > 0.3
    assert (lmm("~ 1 + (1 | g)", {"g": groups}).fit_many(Y, reml=False).loglik > grid.max(0) - 1e-6).all()


def test_no_lmm_ends_below_one_without_a_term():
    rng = np.random.default_rng(2)
    data = {"g": UNEVEN, "c": rng.integers(5, size=len(UNEVEN))}
    Y = rng.normal(size=(40, len(UNEVEN))) + uneven_effects(rng, 40, 0.0, 2) + rng.normal(size=(40, 5))[:, data["c"]]
    both, *smaller = (lmm(f, data).fit_many(Y).loglik for f in ("~ (1|g) + (1|c)", "~ (1|g)", "~ (1|c)"))
    assert (both > np.max(smaller, axis=0) - 1e-6).all() and (abs(both - smaller[1]) < 1e-6).sum() > 3


def test_no_glmm_ends_below_the_regression():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(24), [100] * 8 + [1] * 16)
    Y = rng.poisson(np.exp(1.5 + uneven_effects(rng, 24, 0.0, 0.6, groups)))
    fits = glmm("~ 1 + (1 | g)", {"g": groups}, "poisson").fit_many(Y)
    gain = fits.loglik - stats.poisson.logpmf(Y, Y.mean(1, keepdims=True)).sum(1)
    assert (gain > -1e-6).all() and (gain < 1e-6).any()
    for k in np.flatnonzero(gain < 1e-6)[:3]:
        alone = glmm("y ~ 1 + (1 | g)", {"y": Y[k], "g": groups}, "poisson").fit()
        assert alone.status == "boundary" and abs(alone.loglik - fits.loglik[k]) < 1e-6


@pytest.mark.parametrize(("trials", "quadrature"), [(None, 1), (3, 7)])
def test_groups_that_never_vary_have_no_maximum(trials, quadrature):
    groups = np.repeat(np.arange(20), 5)
    y = (groups < 10) * (trials or 1)
    model = glmm("y ~ 1 + (1 | g)", {"y": y, "g": groups}, "binomial", trials=trials)
    with pytest.raises(FitError, match=r"sd\(Intercept\|g\).*only successes or only failures") as caught:
        model.fit(quadrature=quadrature)
    assert caught.value.fit.status == "unbounded" and caught.value.fit.table()["stderr"].isna().all()
    if quadrature == 1:
        with pytest.warns(UserWarning, match="1 of 2"):
            fits = model.fit_many([y, y ^ (np.arange(100) % 4 == 0)])
        assert list(fits.status) == ["unbounded", "interior"] and np.isnan(fits.loglik[0])


def gamma_groups(seed, spread, shape):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(20), 6)
    return rng.gamma(shape, 3 * np.exp(spread * rng.normal(size=20))[groups] / shape), groups


@pytest.mark.parametrize(("seed", "spread", "shape"), [(4, 0.7, 1), (1, 2, 5)])
def test_gamma_with_the_identity_link_is_laplace_by_hand(seed, spread, shape):
    y, groups = gamma_groups(seed, spread, shape)
    fit = glmm("y ~ 1 + (1 | g)", {"y": y, "g": groups}, "gamma", link="identity").fit()
    mean, sd, shape, total = fit.coef.iloc[0], fit.params["sd"]["g"][0], fit.params["shape"], 0.0
    for own in y.reshape(20, 6):
        joint = lambda m, own=own: (
            stats.gamma.logpdf(own, shape, scale=m / shape).sum() + stats.norm.logpdf(m, mean, sd)
        )
        slope = lambda m, own=own: shape * (own.sum() / m**2 - 6 / m) - (m - mean) / sd**2
        mode = optimize.brentq(slope, *sorted([mean, own.mean()]))
        total += joint(mode) - np.log((shape * (2 * own.sum() / mode**3 - 6 / mode**2) + sd**-2) / 2 / np.pi) / 2
    assert_allclose(fit.loglik, total, rtol=1e-8)


def test_quadrature_nodes_may_leave_the_range_of_a_link():
    y, groups = gamma_groups(2, 0.3, 4)
    fit = glmm("y ~ 1 + (1 | g)", {"y": y, "g": groups}, "gamma", link="identity").fit(quadrature=25)
    means, shape = np.linspace(0.005, 15, 3000), fit.params["shape"]
    rows = stats.gamma.logpdf(y.reshape(20, 6, 1), shape, scale=means / shape).sum(1)
    prior = stats.norm.logpdf(means, fit.coef.iloc[0], fit.params["sd"]["g"][0])
    assert_allclose(fit.loglik, (special.logsumexp(rows + prior, axis=1) + np.log(0.005)).sum(), atol=1e-3)


@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_repeated_fit_is_compiled_and_ends_alike(family, set_policy):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=180), "y": rng.poisson(np.exp(rng.normal(1, 0.5, 30))[g])})
    model = glmm("y ~ x + (1 | g)", data, family) if family else lmm("y ~ x + (1 | g)", data)
    with compilations() as at_first:
        first = model.fit()
    set_policy(regression_cost=1)
    with compilations() as later:
        again = model.fit()
    assert later and not at_first
    np.testing.assert_allclose(again.table(), first.table(), rtol=1e-6)
