"""Leverage and influence, against generalized least squares without each row or group."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_sandwiches import DATA, NAMES, X

from jaxmle import glm, glmm, lmm


def deleted(cov, groups):
    """For each group of rows, Cook's distance and the estimates less those without it."""

    def solved(rows):
        weighted = np.linalg.solve(cov[np.ix_(rows, rows)], X[rows]).T
        return np.linalg.solve(weighted @ X[rows], weighted @ DATA.y.to_numpy()[rows]), weighted @ X[rows]

    estimate, information = solved(everything := np.arange(len(X)))
    changes = np.array([estimate - solved(np.setdiff1d(everything, rows))[0] for rows in groups])
    return np.column_stack([(changes @ information * changes).sum(1) / 3, changes])


def same(name):
    return np.equal.outer(*[DATA[name].to_numpy()] * 2)


@pytest.mark.parametrize("factors", [(), ("firm",), ("firm", "year")])
def test_linear_models(factors):
    fit = lmm("y ~ x + treated" + "".join(f" + (1 | {name})" for name in factors), DATA, var_weights="w").fit()
    residual = np.diag(fit.sigma**2 / DATA.w)
    cov = residual + sum(fit.params["sd"][name] ** 2 * same(name) for name in factors)
    precision = np.linalg.inv(cov)
    projection = X @ np.linalg.solve(X.T @ precision @ X, X.T @ precision)
    table = fit.influence()
    assert_allclose(table["leverage"], 1 - np.diag(residual @ precision @ (np.eye(120) - projection)), 1e-7)
    assert_allclose(table.iloc[::17, 1:], deleted(cov, np.arange(120)[::17]), 1e-6, 1e-12)
    if len(factors) == 2:
        with pytest.raises(ValueError, match="'year' span"):
            fit.influence("firm")
        return
    table = fit.robust().influence("firm")
    assert table.index.tolist() == list(range(8)) and table.index.name == "firm"
    assert_allclose(table["leverage"], np.bincount(DATA.firm, np.diag(projection)), 1e-7)
    assert_allclose(table.iloc[:, 1:], deleted(cov, DATA.groupby("firm").indices.values()), 1e-6)


def test_one_step_is_near_a_refit():
    data = DATA.assign(x=DATA.x.mask(DATA.index == 3))
    for family, options in [("quasi_poisson", {}), ("negative_binomial", {"dispersion": "~ treated"})]:
        fit = glm("count ~ x + treated", data, family, **options).fit()
        table = fit.influence()
        assert 3 not in table.index
        assert_allclose(table["leverage"].sum(), len(fit.coef), 1e-6)
        assert_allclose(table.loc[10, fit.coef.index], fit.coef - fit.refit(data.drop(10)).coef, 0.05, 1e-4)


def test_a_glmm_agrees_with_lmm():
    linear, general = (model("y ~ x + treated + (1 | firm)", DATA).fit(reml=False) for model in (lmm, glmm))
    for by in (None, "firm"):
        assert_allclose(general.influence(by)["leverage"], linear.influence(by)["leverage"], 1e-5)
        assert_allclose(general.influence(by)[NAMES], linear.influence(by)[NAMES], 1e-4, 1e-6)


def test_a_smooth():
    data = DATA.assign(y=DATA.y + 3 * np.sin(2 * DATA.x))
    for model in (lmm, glm):
        fit = model("y ~ treated + s(x)", data).fit(reml=True)
        table = fit.influence()
        assert_allclose(table["leverage"].sum(), 2 + fit.smooths()["edf"].iloc[0], 1e-3)
        assert fit.robust("firm").table().loc["treated", "df"] < 4
    fit = lmm("y ~ treated + s(x)", data).fit()
    assert_allclose(fit.robust(kind="HC3").table()["stderr"]["treated"], np.linalg.norm(table["treated"]), 1e-3)


def test_a_sparse_factor(set_policy):
    report = lambda: lmm("y ~ x + factor(f)", DATA).fit().influence()[["leverage", "x"]]
    dense = report()
    set_policy(wide_columns=10, dense_design_work=10)
    assert_allclose(report(), dense, 1e-6)
