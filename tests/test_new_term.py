"""Random terms and a kind of covariance written outside the package, by the steps in docs/architecture.md."""

import pickle
from functools import cached_property
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

from jaxmle import bounded, compare, fixed, glmm, lmm, positive
from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.problem.constraints import Parameter
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.terms.base import RandomTerm


class Ridge(RandomTerm):
    """ridge(a + b + c | 1): the columns' coefficients are independent, with one variance."""

    @cached_property
    def block(self):
        columns = self.parsed.places.points[self.parsed.slots]
        return DesignBlock(self.direction, count=columns.shape[1], width=1, codes=None, values=columns.T)

    def loadings(self, predictor, point, placement):
        new = predictor.structured[self.number]
        return sparse.csr_array(new.places.points[new.slots]), np.zeros(len(new.slots))


class RankOne(RandomTerm):
    """rank_one(t | g): a group's effects at all times are multiples of one number."""

    @cached_property
    def block(self):
        parsed = self.parsed
        count, width = len(parsed.grouping.members), len(parsed.places.points)
        return DesignBlock(self.direction, count, width, parsed.codes, slots=parsed.slots)

    def loadings(self, predictor, point, placement):
        new, block = predictor.structured[self.number], self.block
        entries = 1.0 * (new.codes >= 0), (np.arange(len(new.codes)), new.slots * block.count + new.codes.clip(0))
        unseen = self.covariance_matrix(point, placement).diagonal()[new.slots] * (new.codes < 0)
        return sparse.csr_array(entries, (len(new.codes), block.width * block.count)), unseen

    @property
    def parameters(self):
        return {"loading": Parameter(np.ones(self.block.width - 1))}

    def root(self, params):
        return jnp.append(1.0, params["loading"])[:, None] * np.eye(1, self.block.width)


TERMS = {"ridge": Ridge, "rank_one": RankOne}
COLUMNS = [f"z{k}" for k in range(6)]
RIDGE = f"ridge({' + '.join(COLUMNS)} | 1)"


def table(seed=0, count=90):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(count, 7)), columns=["x", *COLUMNS])
    data["g"], data["t"] = np.arange(count) // 6, np.arange(count) % 3
    level = rng.normal(size=count // 6)[data.g]
    eta = 1 + 0.3 * data.x + data[COLUMNS] @ np.array([0.4, -0.3, 0.2, 0.0, -0.2, 0.3]) + 0.5 * level
    data["y"], data["count"] = eta + 0.5 * rng.normal(size=count), rng.poisson(np.exp(eta))
    data["fan"] = 0.3 * data.x + level * np.array([1.0, 2.0, -1.0])[data.t] + 0.5 * rng.normal(size=count)
    return data


def designs(data, levels=15):
    return (
        np.c_[np.ones(len(data)), data.x],
        data[COLUMNS].to_numpy(),
        1.0 * (data.g.to_numpy()[:, None] == np.arange(levels)),
    )


def restricted(y, X, V):
    """The restricted log-likelihood, and the coefficients."""
    inverse = np.linalg.inv(V)
    coef = np.linalg.solve(information := X.T @ inverse @ X, X.T @ inverse @ y)
    logdets, r = np.linalg.slogdet(V)[1] + np.linalg.slogdet(information)[1], y - X @ coef
    return -(logdets + r @ inverse @ r + (len(y) - len(coef)) * np.log(2 * np.pi)) / 2, coef


def highest(function, start):
    found = optimize.minimize(lambda p: -function(p), start, method="BFGS", jac="3-point")
    return -found.fun, found.x


@pytest.fixture(scope="module")
def linear():
    return lmm(f"y ~ x + {RIDGE} + (1 | g)", table(), kinds=TERMS).fit()


def covariance_of(sds):
    _, Z, G = designs(table())
    return sds[0] ** 2 * Z @ Z.T + sds[1] ** 2 * G @ G.T + sds[2] ** 2 * np.eye(len(Z))


def sds_of(fit):
    return np.r_[fit.params["sd"]["1"], fit.params["sd"]["g"], fit.sigma]


def test_a_ridge_in_lmm_has_the_dense_maximum(linear):
    y, X = table().y.to_numpy(), designs(table())[0]
    height, logs = highest(lambda logs: restricted(y, X, covariance_of(np.exp(logs)))[0], np.full(3, -1.0))
    assert_allclose(linear.loglik, height, atol=1e-7)
    assert_allclose(sds_of(linear), np.exp(logs), rtol=1e-4)
    assert_allclose(linear.params["mean"], restricted(y, X, covariance_of(np.exp(logs)))[1], rtol=1e-4)
    assert_allclose(linear.random_cov["1"], np.exp(2 * logs[0]), rtol=1e-3)
    assert "sd(effect|1)" in str(linear.summary())


def test_a_ridge_predicts_new_rows_by_hendersons_equations(linear):
    data, new, (ridge, group, sigma) = table(), table(1, 12), sds_of(linear)
    W, rows = np.hstack(designs(data)), np.hstack(designs(new))
    cov = np.linalg.inv(W.T @ W / sigma**2 + np.diag(np.repeat([0, ridge**-2, group**-2], [2, 6, 15])))
    effects = cov @ W.T @ data.y / sigma**2
    assert_allclose(linear.random_effects["1"]["effect"], effects[2:8])
    for fit in (linear, pickle.loads(pickle.dumps(linear))):
        assert_allclose(fit.predict(new), rows @ effects)
    ends = linear.predict(new, interval="confidence")
    assert_allclose((ends.upper - ends.lower) / 2, 2 * np.sqrt((rows @ cov * rows).sum(1)), rtol=0.05)


def test_a_ridge_is_simulated_with_its_covariance(linear):
    drawn = linear.simulate(4000, 0) - designs(table())[0] @ linear.params["mean"]
    white = np.linalg.solve(np.linalg.cholesky(covariance_of(sds_of(linear))), drawn.T)
    assert_allclose(white @ white.T / 4000, np.eye(90), atol=0.09)


def test_a_ridge_gets_the_options_of_any_term(linear):
    data, formula = table(), f"y ~ x + {RIDGE} + (1 | g)"
    model, without = lmm(formula, data, kinds=TERMS), lmm("y ~ x + (1 | g)", data).fit()
    assert_allclose(model.fit(fix={"sd(effect|1)": 0.0}).loglik, without.loglik)
    assert compare(without, linear)["pvalue"].iloc[-1] < 1e-6
    assert_allclose(
        model.fit_many(np.array([data.y, 2 * data.y])).params["sd"]["1"][:, 0],
        sds_of(linear)[0] * np.array([1, 2]),
        rtol=1e-5,
    )
    vast = lmm(formula, data.assign(**{name: 1e5 * data[name] for name in COLUMNS}), kinds=TERMS).fit()
    assert_allclose(sds_of(vast), sds_of(linear) * [1e-5, 1, 1], rtol=1e-5)
    with pytest.raises(ValueError, match="ties all the rows together"):
        linear.robust()
    with pytest.raises(ValueError, match="is a random term"):
        lmm("y ~ x", data, residual="ridge(x | g)", kinds=TERMS)


def test_a_ridge_that_explains_nothing_is_exactly_zero():
    data = table()
    X, Z, _ = designs(data)
    data["y"] -= np.c_[X, Z] @ np.linalg.lstsq(np.c_[X, Z], data.y)[0]
    fit = lmm(f"y ~ x + {RIDGE}", data, kinds=TERMS).fit()
    assert fit.converged and fit.params["sd"]["1"] == 0 and fit.random_cov["1"].iloc[0, 0] == 0
    assert_allclose(fit.loglik, lmm("y ~ x", data).fit().loglik)


def test_a_ridge_in_glmm_has_laplaces_maximum():
    data, new = table(), table(1, 12)
    y, (X, Z, _) = data["count"].to_numpy(), designs(data)

    def laplace(p):
        u, loadings = np.zeros(6), np.exp(p[2]) * Z
        for _ in range(15):
            mu = np.exp(X @ p[:2] + loadings @ u)
            information = loadings.T * mu @ loadings + np.eye(6)
            u += np.linalg.solve(information, loadings.T @ (y - mu) - u)
        joint = y @ np.log(mu) - mu.sum() - special.gammaln(y + 1).sum() - u @ u / 2
        return joint - np.linalg.slogdet(information)[1] / 2, np.exp(p[2]) * u

    fit = glmm(f"count ~ x + {RIDGE}", data, "poisson", kinds=TERMS).fit()
    height, p = highest(lambda p: laplace(p)[0], np.array([1.0, 0.3, -1.0]))
    assert_allclose(fit.loglik, height, atol=1e-7)
    assert_allclose(np.r_[fit.params["mean"], np.log(fit.params["sd"]["1"])], p, atol=1e-4)
    assert_allclose(fit.predict(new), np.exp(np.hstack(designs(new)[:2]) @ np.r_[p[:2], laplace(p)[1]]), rtol=1e-4)
    means = np.exp(X @ p[:2] + np.exp(2 * p[2]) * (Z**2).sum(1) / 2)
    assert_allclose(fit.simulate(4000, 0).mean(0), means, rtol=0.15)


def test_a_term_with_a_root_of_its_own_parameters():
    data = table()
    y, (X, _, G) = data.fan.to_numpy(), designs(data)

    def dense(p):
        loadings = p[:3][data.t, None] * G
        return restricted(y, X, loadings @ loadings.T + p[3] ** 2 * np.eye(90))[0]

    fit = lmm("fan ~ x + rank_one(t | g)", data, kinds=TERMS).fit()
    height, p = highest(dense, np.array([1.0, 2.0, -1.0, 0.5]))
    assert_allclose(fit.loglik, height, atol=1e-7)
    assert_allclose(fit.params["loading"]["g"], p[1:3] / p[0], rtol=1e-4)
    assert_allclose(fit.random_cov["g"], np.outer(p[:3], p[:3]), rtol=1e-4)
    assert_allclose(fit.random_effects["g"].to_numpy()[data.g, data.t], fit.fitted - X @ fit.params["mean"])
    with jax.enable_x64():
        assert_allclose(
            fit.objective(fit.params | {"loading": {"g": np.array([1.5, -2.0])}}),
            dense(p[[0, 0, 0, 3]] * [1, 1.5, -2, 1]),
            rtol=1e-5,
        )


def powered(params, s, t):
    return jnp.exp(-((jnp.where(s == t, 1.0, abs(s - t)) / params["range"]) ** params["power"]))


@pytest.mark.parametrize("power", [bounded(1.0, 0.2, 2.0), fixed(1.5)])
def test_a_kind_added_to_the_list_keeps_its_limits_and_held_values(power):
    rng = np.random.default_rng(3)
    times = np.array([0, 0.5, 1.5, 2, 4, 7])
    lags = abs(times - times[:, None])
    data = {"t": np.tile(times, 30), "g": np.arange(30).repeat(6)}
    data["y"] = rng.multivariate_normal(np.zeros(6), np.exp(-((lags / 2) ** 1.3)), 30).ravel()
    kind = Kind(powered, lambda extent: {"range": positive(extent.spacing), "power": power}, "distances")
    with mock.patch.dict(KINDS, powered=kind):
        fit = lmm("y ~ 1", data, residual="powered(t | g)").fit()

    def dense(p):
        among = np.exp(2 * p[0] - (lags / np.exp(p[1])) ** (p[2] if len(p) > 2 else 1.5))
        return restricted(data["y"], np.ones((180, 1)), np.kron(np.eye(30), among))[0]

    height, p = highest(dense, np.array([0.0, 0.7, 1.3])[: 2 if power.value == 1.5 else 3])
    assert_allclose(fit.loglik, height, atol=1e-6)
    assert_allclose(fit.params["residual"]["range"], np.exp(p[1]), rtol=1e-3)
