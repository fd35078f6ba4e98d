"""Leverage in linear models whose residual variance is a coordinate of the fit, against the dense hat matrix."""

import numpy as np
import pytest
from fit_kinds import table
from numpy.testing import assert_allclose

from jaxmle import lmm

DATA = table().eval("y = y * (1 + 4 * (arm == 'new'))").assign(k=lambda d: (d["t"] % 2).astype(str))
X = np.column_stack([np.ones(len(DATA)), DATA["x"], DATA["arm"] == "old"])


def test_a_model_of_the_dispersion_is_weighted_least_squares():
    fit = lmm("y ~ x + arm", DATA, dispersion="~ arm", var_weights="w").fit()
    weights = DATA["w"] * np.exp(-2 * X[:, [0, 2]] @ fit.params["dispersion"])
    weighted = lmm("y ~ x + arm", DATA, var_weights=weights).fit()
    columns = ["leverage", "cooks_distance", *weighted.coef.index]
    assert_allclose(fit.influence()[columns], weighted.influence()[columns], 1e-5)
    for options in ({"kind": "HC3"}, {"cluster": "g", "kind": "CR2"}):
        assert_allclose(*(each.robust(**options).table()["stderr"][:3] for each in (fit, weighted)), 1e-5)


def test_a_structured_term():
    fit = lmm("y ~ x + arm + cs(k | g)", DATA).fit()
    slots, sigma2 = DATA["t"].to_numpy() % 2, fit.sigma**2
    V = np.equal.outer(*[DATA["g"].to_numpy()] * 2) * fit.random_cov["g"].to_numpy()[np.ix_(slots, slots)]
    inverse = np.linalg.inv(V + sigma2 * np.eye(len(DATA)))
    projection = inverse - inverse @ X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse)
    assert fit.influence()["leverage"].to_numpy() == pytest.approx(1 - sigma2 * projection.diagonal(), 1e-5)
