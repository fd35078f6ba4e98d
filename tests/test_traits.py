"""Any kind of covariance times a known matrix among the groups, against the dense normal density of all the rows."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jaxmle import glmm, lmm
from jaxmle.regression.linear.kronecker import TraitTable

ANIMALS, TRAITS = 60, 3
RESIDUAL = "us(trait | animal)"


def close(actual, expected, rtol=1e-6, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol, atol)


@cache
def herd(share=0.85):
    """Records of all but the first five animals, and the kinship of families of five."""
    rng, family = np.random.default_rng(3), np.arange(ANIMALS) // 5
    K = 0.7 * (family[:, None] == family) + np.diag(rng.uniform(0.3, 0.5, ANIMALS))
    mixing = np.eye(TRAITS) + 0.3
    Y = np.linalg.cholesky(K) @ rng.normal(size=(ANIMALS, TRAITS)) @ mixing + rng.normal(size=(ANIMALS, TRAITS))
    animal, trait = np.divmod(np.arange(Y.size), TRAITS)
    frame = pd.DataFrame({"animal": animal, "trait": trait, "x": rng.normal(size=Y.size), "y": Y.ravel()})
    return frame[animal >= 5].sample(frac=share, random_state=0), K


def known(is_sparse):
    K = herd()[1]
    if is_sparse:
        return {"known_precision": {"animal": (sparse.csr_array(np.linalg.inv(K)), np.arange(ANIMALS))}}
    return {"known_cov": {"animal": pd.DataFrame(K)}}


@cache
def fitted(term="us(trait | animal)", is_sparse=False, share=0.85):
    return lmm(f"y ~ x + {term}", herd(share)[0], residual=RESIDUAL, **known(is_sparse)).fit()


def dense(fit, frame):
    """The restricted log-likelihood, and the effects' modes and errors, at the fit's covariances."""
    (animal, trait), K = (frame[name].to_numpy() for name in ("animal", "trait")), herd()[1]
    prior, at = np.kron(K, fit.random_cov["animal"]), animal * TRAITS + trait
    V = (prior + np.kron(np.eye(ANIMALS), fit.residual_cov))[np.ix_(at, at)]
    X, P = np.column_stack([np.ones(len(at)), frame["x"]]), np.linalg.inv(V)
    r = frame["y"].to_numpy() - X @ np.linalg.solve(X.T @ P @ X, X.T @ P @ frame["y"])
    deviance = np.linalg.slogdet(V)[1] + np.linalg.slogdet(X.T @ P @ X)[1] + r @ P @ r
    variances = np.diag(prior - prior[:, at] @ P @ prior[at])
    return -(deviance + (len(r) - 2) * np.log(2 * np.pi)) / 2, prior[:, at] @ P @ r, np.sqrt(variances)


@pytest.mark.parametrize(
    ("kind", "is_sparse", "share"),
    [("us", False, 1.0), ("us", False, 0.85), ("us", True, 0.85), ("ar1", False, 0.85), ("csh", True, 0.85)],
)
def test_a_kind_times_a_kinship(kind, is_sparse, share):
    fit = fitted(f"{kind}(trait | animal)", is_sparse, share)
    loglik, modes, stderr = dense(fit, herd(share)[0])
    close(fit.loglik, loglik, 1e-9)
    close(fit.random_effects["animal"].to_numpy().ravel(), modes)
    close(fit.random_stderr["animal"].to_numpy().ravel(), stderr)


@pytest.mark.parametrize("kind", ["us", "ar1"])
def test_every_route_gives_one_fit(kind, monkeypatch):
    """The rotation, the sparse precision, and the dense matrices that serve other models."""
    fit, pedigree = (fitted(f"{kind}(trait | animal)", is_sparse) for is_sparse in (False, True))
    assert TraitTable.of(fit.model)
    new = pd.DataFrame({"animal": [0, 7, 999], "trait": [0, 1, 2], "x": 0.5})
    predicted = fit.predict(new, interval="prediction")
    monkeypatch.setattr(TraitTable, "of", lambda model: None)
    for other in (pedigree, fit.model.fit()):
        close(other.loglik, fit.loglik, 1e-9)
        close(other.cov, fit.cov, 1e-3, 1e-6)
        close(other.table(), fit.table(), 1e-3)
        close(other.predict(new, interval="prediction"), predicted, 1e-4)


def test_traits_in_very_different_units():
    units, frame = np.array([1e4, 1.0, 1e-3]), herd()[0]
    plain, scaled = (
        lmm("y ~ 0 + C(trait) + us(trait | animal)", data, residual=RESIDUAL, **known(False)).fit()
        for data in (frame, frame.assign(y=frame["y"] * units[frame["trait"]]))
    )
    close(scaled.random_cov["animal"] / units / units[:, None], plain.random_cov["animal"], 1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_simulated_traits_have_the_fitted_covariance(is_sparse):
    fit, frame = fitted("us(trait | animal)", is_sparse), herd()[0]
    at = (frame["animal"] * TRAITS + frame["trait"]).to_numpy()
    V = np.kron(herd()[1], fit.random_cov["animal"]) + np.kron(np.eye(ANIMALS), fit.residual_cov)
    close(np.cov(fit.simulate(8000, seed=0).T), V[np.ix_(at, at)], atol=0.08 * V.max())


def test_a_singular_residual_covariance_is_a_boundary():
    """The sum of the traits is all but constant within families, which leaves it no residual variance."""
    frame = herd(1.0)[0]
    sums = frame.groupby("animal")["y"].transform("sum")
    frame = frame.assign(y=frame["y"] - 0.3 * (sums - sums.groupby(frame["animal"] // 5).transform("mean")))
    fit = lmm("y ~ x + us(trait | animal)", frame, residual=RESIDUAL, **known(False)).fit()
    assert fit.status == "boundary" and np.linalg.eigvalsh(fit.residual_cov)[0] < 1e-6
    assert abs(fit.params["residual"]["cor"]).max() < 0.99
    close(fit.loglik, dense(fit, frame)[0], 1e-9)


def test_too_many_dense_effects_are_refused(monkeypatch):
    monkeypatch.setattr("jaxmle.regression.effects.system.MOST_MIXED", 100)
    with pytest.raises(ValueError, match="all 180 effects under known_cov"):
        glmm("y ~ us(trait | animal)", herd()[0], **known(False)).fit(reml=True)


def test_many_responses_are_fitted_as_each_alone():
    fit = fitted()
    close(fit.model.fit_many(herd()[0]["y"].to_numpy() * [[1.0], [2.0]]).coef, [fit.coef, 2 * fit.coef], 1e-5)


def test_counts_with_a_kinship_and_a_tag():
    frame = herd()[0].assign(y=lambda d: np.random.default_rng(0).poisson(np.exp(d["y"] / 2)))
    fits = [glmm("y ~ x + cs(trait | animal)", frame, "poisson", **known(way)).fit() for way in (False, True)]
    close(fits[0].loglik, fits[1].loglik, 1e-8)
    close(fits[0].cov, fits[1].cov, 1e-3, 1e-6)
    with jax.enable_x64():
        close(fits[0].objective(fits[0].params), fits[0].loglik, 1e-9)

    frame = herd()[0].assign(y=lambda d: d["y"] + 2 * np.sin(d["animal"] // 5) * np.cos(3 * d.index))
    options = {"dispersion": "~ (1 | p | animal)"}
    fits = [glmm("y ~ (1 | p | animal)", frame, **options, **known(way)).fit(reml=True) for way in (False, True)]
    close(fits[0].loglik, fits[1].loglik, 1e-8)
    close(fits[0].random_effects["animal"], fits[1].random_effects["animal"], atol=1e-4)
