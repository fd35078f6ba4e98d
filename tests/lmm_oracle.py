"""Mixed models the slow way, with n x n matrices in the user's own coordinates, and data to try them on."""

import numpy as np
import pandas as pd


def messy_data(seed=0, n=150):
    """Uneven classes (some of one row) in schools in districts, crossed with raters and items."""
    rng = np.random.default_rng(seed)
    cls = np.concatenate([np.arange(30), rng.choice(30, n - 30, p=rng.dirichlet(np.full(30, 0.5)))])
    frame = pd.DataFrame({"cls": cls, "school": cls // 3, "district": cls // 9})
    frame = frame.assign(rater=rng.integers(7, size=n), item=rng.integers(5, size=n), w=rng.uniform(0.3, 4, n))
    frame = frame.assign(x=rng.normal(2, 1, n), z=rng.normal(size=n), arm=rng.choice(list("abc"), 30)[cls])
    y = 1 + frame["x"] + rng.normal(size=n) / np.sqrt(frame["w"])
    for name in ("cls", "school", "district", "rater", "item"):
        y += rng.normal(size=30)[frame[name]] + 0.6 * rng.normal(size=30)[frame[name]] * frame["z"]
    return frame.assign(y=y)


def covariance(terms, covs, residual):
    """V, for terms given as (codes, design) and a covariance for each."""
    parts = [(codes[:, None] == codes) * (Z @ cov @ Z.T) for (codes, Z), cov in zip(terms, covs, strict=True)]
    return sum(parts) + residual


def generalized_least_squares(X, y, V):
    cov = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    return cov @ X.T @ np.linalg.solve(V, y), cov


def loglik(X, y, V, reml):
    coef, cov = generalized_least_squares(X, y, V)
    r = y - X @ coef
    restricted = np.linalg.slogdet(2 * np.pi * cov)[1] if reml else 0
    return -(np.linalg.slogdet(2 * np.pi * V)[1] + r @ np.linalg.solve(V, r) - restricted) / 2


def profiled_loglik(X, y, V, reml):
    """Maximized over a common factor of V."""
    r = y - X @ generalized_least_squares(X, y, V)[0]
    return loglik(X, y, V * (r @ np.linalg.solve(V, r)) / (len(y) - reml * X.shape[1]), reml)


def components(terms, weights):
    """The derivatives of V in every variance and covariance."""
    result = [np.diag(1 / weights)]
    for term in terms:
        eye = np.eye(term[1].shape[1])
        for i, j in zip(*np.tril_indices(len(eye)), strict=True):
            result.append(covariance([term], [np.outer(eye[i], eye[j]) + np.outer(eye[j], eye[i])], 0))
    return np.array(result)


def small_sample(X, y, V, parts):
    """Kenward and Roger's covariance, and each coefficient's df from the expected and the observed information."""
    cov, inverse = generalized_least_squares(X, y, V)[1], np.linalg.inv(V)
    T = inverse @ X
    projection = inverse - T @ cov @ T.T
    moved, pulled = projection @ parts, parts @ projection @ y
    expected = np.einsum("iab,jba->ij", moved, moved) / 2
    observed = pulled @ projection @ pulled.T - expected
    P, Q = T.T @ parts @ T, (T.T @ parts @ inverse)[:, None] @ (parts @ T)
    adjusted = cov + 2 * cov @ np.tensordot(np.linalg.inv(expected), Q - P[:, None] @ cov @ P) @ cov
    slopes = np.diagonal(cov @ P @ cov, axis1=1, axis2=2)
    df = [2 * np.diag(cov) ** 2 / (slopes * np.linalg.solve(info, slopes)).sum(axis=0) for info in (expected, observed)]
    return adjusted, *df
