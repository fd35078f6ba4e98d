"""Factors that stay as codes give the results of the dense design, which is the oracle here."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

from jaxmle import FitError, compare, glm, glmm, lmm
from jaxmle.linalg.schur import SchurFactor, SchurPlan
from jaxmle.numerics.coded import Coded
from jaxmle.policy import using_policy

CODED = {"coded_design_work": 0, "counting_cost": 0, "run_numbers": 1024, "most_traced_laplace": 0}
WIDE = {"wide_columns": 10, "dense_design_work": 0}
ELIMINATED = WIDE | {"most_traced_linear": 0}


def table(n=900, seed=0):
    rng = np.random.default_rng(seed)
    a, b, c, g = (rng.integers(0, count, n) for count in (30, 12, 3, 20))
    x, w = rng.normal(size=(2, n))
    eta = 0.5 + 0.3 * x + rng.normal(0, 0.3, 30)[a] + 0.1 * c + rng.normal(0, 0.4, 20)[g]
    columns = {"a": pd.Categorical(a), "b": [f"b{k}" for k in b], "c": pd.Categorical(c), "g": g, "x": x, "w": w}
    responses = {
        "y": rng.poisson(np.exp(eta + 1)),
        "z": rng.normal(eta),
        "level": np.digitize(rng.logistic(eta), [0, 1]),
    }
    return pd.DataFrame(columns | responses | {"flag": w > 0, "year": 2000 + 5 * w, "coarse": pd.Categorical(a // 5)})


def assert_same(fit, oracle, new):
    pd.testing.assert_frame_equal(fit.table(), oracle.table(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    ours, theirs = (each.predict(new, interval="confidence") for each in (fit, oracle))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-5, atol=1e-6)


MODELS = {
    "additive": lambda d: glm("y ~ x + a + b + c + flag", d, "poisson"),
    "no intercept": lambda d: glm("y ~ 0 + a + b + x", d, "negative_binomial"),
    "crossed": lambda d: glm("y ~ b * c + a", d, "quasi_poisson"),
    "slopes": lambda d: glm("y ~ a + b * year + poly(x, 2):b + flag:b", d, "poisson"),
    "contrasts": lambda d: glm("y ~ C(b, contr.sum) * x + C(c, contr.poly)", d, "poisson"),
    "aliased": lambda d: glm("y ~ a + coarse + x + I(2 * x) + b", d, "poisson"),
    "dispersion": lambda d: glm("z ~ x + a", d, dispersion="~ b + w"),
    "ordinal": lambda d: glm("level ~ x + b + c", d, "ordinal"),
    "multinomial": lambda d: glm("level ~ x + b + c", d, "multinomial"),
    "lmm": lambda d: lmm("z ~ x + a + b + (1 | g)", d),
    "weighted lmm": lambda d: lmm("z ~ x * b + C(g % 4) + (1 + x | g)", d, var_weights=1 + d["w"] ** 2),
    "glmm": lambda d: glmm("y ~ x + b + c + (1 | g)", d, "poisson"),
}


@pytest.mark.parametrize("name", MODELS)
def test_codes_give_the_dense_results(name):
    data, new = table(), table(60, 1)
    new.loc[3, "x"] = np.nan
    oracle = MODELS[name](data).fit()
    with using_policy(**CODED):
        model = MODELS[name](data)
        assert isinstance(model.frame.mean.fixed.columns, Coded)
        fit = model.fit()
        assert_same(pickle.loads(pickle.dumps(fit)), oracle, new)
        ours, theirs = (each.robust(cluster=data["g"]).table() for each in (fit, oracle))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("build", [lambda f, d: glm("y" + f, d, "poisson"), lambda f, d: lmm("y" + f, d)])
def test_a_fit_and_what_follows_it_never_write_the_design_out(build, monkeypatch):
    data = table()
    monkeypatch.setattr("jaxmle.numerics.coded.MOST_WRITTEN", 0)
    with using_policy(**CODED):
        fit, smaller, other = (build(f"~ x + a + {term}", data).fit() for term in ("b + c", "b", "C(g)"))
        fit.summary(), fit.anova(), fit.robust(), fit.robust(cluster=data["g"])
        assert fit.predict(data, interval="confidence")["estimate"].sum() == pytest.approx(data["y"].sum())
        assert compare(smaller, fit)["pvalue"].notna().any()
        with warnings.catch_warnings(action="ignore"):
            assert "pvalue" not in (unnested := compare(other, fit)) or unnested["pvalue"].isna().all()
    with pytest.raises(ValueError, match=r"29 columns .* written out"):
        build("~ x + a", data)


def test_narrow_factors_that_a_wide_one_determines_are_aliased():
    data, formula = table(), "y ~ x + a + coarse + c"
    oracle = glm(formula, data, "poisson").fit()
    with using_policy(**CODED | WIDE):
        assert_same(fit := glm(formula, data, "poisson").fit(), oracle, table(60, 1))
    assert isinstance(fit.model.frame.mean.fixed.columns, Coded)


@pytest.mark.parametrize("column", [lambda d: 1e-200 * d["x"], lambda d: d["a"].cat.codes + 1e-7 * d["x"]])
def test_columns_that_counting_cannot_resolve_are_not_taken_for_aliased(column):
    data = table().assign(v=column)
    with using_policy(**CODED):
        fit = glm("y ~ a + v", data, "poisson").fit()
    assert fit.loglik == pytest.approx(glm("y ~ a + x", data, "poisson").fit().loglik, abs=1e-4)


def test_a_row_in_an_empty_cell_is_not_predicted():
    data = table()
    is_held_out = (data["b"] == "b3") & (data["c"] == 1)
    with using_policy(**CODED), pytest.warns(match="rows are NaN"):
        predicted = glm("y ~ b * c + x", data[~is_held_out], "poisson").fit().predict(data)
    np.testing.assert_array_equal(np.isnan(predicted), is_held_out)


@pytest.mark.parametrize("route", [CODED, WIDE, CODED | ELIMINATED])
def test_a_level_of_zero_counts_is_named_on_every_route(route):
    data = table()
    data.loc[data["a"] == 7, "y"] = 0
    with using_policy(**route), pytest.raises(FitError, match=r"a\[T\.7\]"):
        glm("y ~ x + a + b + c", data, "poisson").fit()


def islands(count, seed=0):
    """Workers who move among the three firms of their island, and some with one row. Labels are in no order."""
    rng = np.random.default_rng(seed)
    worker = np.r_[np.repeat(np.arange(4 * count), 6), 4 * count + np.arange(5)]
    firm = 3 * (worker // 4 % count) + rng.integers(0, 3, len(worker))
    labels = {"worker": rng.permutation(4 * count + 5)[worker], "firm": rng.permutation(3 * count)[firm]}
    x = rng.normal(size=len(worker))
    return pd.DataFrame(labels | {"x": x, "z": rng.normal(x), "y": 1 + rng.poisson(np.exp(1 + x / 3))})


BUILDERS = [lambda formula, d: lmm("z" + formula, d), lambda formula, d: glm("y" + formula, d, "poisson")]


@pytest.mark.parametrize("build", BUILDERS)
def test_three_wide_factors_give_the_dense_results(build):
    data, formula = table(), "~ x + a + b + C(g) + c"
    oracle = build(formula, data).fit()
    with using_policy(**ELIMINATED):
        assert_same(fit := build(formula, data).fit(), oracle, table(60, 1))
        solver = fit._estimator.solver
        assert isinstance((solver.design if fit.model.is_linear else solver).system.plan, SchurPlan)
        pd.testing.assert_frame_equal(fit.robust().anova(), oracle.robust().anova(), rtol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"z": lambda d: d["z"] + 1e7 * d["a"].cat.codes},
        {"x": lambda d: 1e-4 * d["x"] + d["a"].cat.codes},  # The cross-products would cancel.
    ],
)
@pytest.mark.parametrize("reml", [True, False])
def test_absorbed_factors_give_the_dense_results(changes, reml):
    data = table().assign(**changes)
    build = lambda: lmm("z ~ x + a + C(g) + c * w", data, var_weights=1 + data["w"] ** 2)
    oracle, Y = build().fit(reml=reml), np.array([data["z"], data["y"]])
    many = build().fit_many(Y, reml=reml).loglik
    with using_policy(**CODED | ELIMINATED):
        fit = build().fit(reml=reml)
        np.testing.assert_allclose(build().fit_many(Y, reml=reml).loglik, many, rtol=1e-7)
    assert (fit._estimator.solver.design.absorption is None) == ("x" in changes)
    pd.testing.assert_frame_equal(fit.table(), oracle.table(), rtol=1e-4, atol=1e-5)
    assert fit.loglik == pytest.approx(oracle.loglik, rel=1e-7)


@pytest.mark.parametrize("share", [0.03, 0.5])
def test_the_schur_factor_agrees_with_the_inverse(share):
    rng, size, head = np.random.default_rng(0), 340, range(20, 320)
    half = np.triu(rng.normal(size=(size, size)) * (rng.random((size, size)) < share), 1)
    half[20:320, 20:320] = 0
    matrix = half + half.T + np.diag(1 + abs(half + half.T).sum(0))
    left, right = np.nonzero(np.triu(matrix))
    with using_policy(**ELIMINATED):
        plan = SchurPlan.of(left, right, size, head)
    values, inverse = matrix[left, right] * (1 + (left != right)), np.linalg.inv(matrix)
    factor = SchurFactor(plan, values)
    assert plan.is_dense == (share > 0.1)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.solve(np.eye(size)), inverse, atol=1e-14)
    np.testing.assert_allclose(factor.selected_inverse(), inverse[left, right], atol=1e-14)
    np.testing.assert_allclose((draws := factor.correlate(np.eye(size))).T @ draws, inverse, atol=1e-14)
    assert np.isnan(SchurFactor(plan, np.where(left + right, values, -1.0)).logdet)


@pytest.mark.parametrize("route", [WIDE, ELIMINATED])
@pytest.mark.parametrize("build", BUILDERS)
def test_disconnected_factors_give_the_dense_results(build, route):
    data, formula = islands(8), "~ x + C(worker) + C(firm)"
    new = data.assign(firm=np.roll(data["firm"], 12))
    oracle = build(formula, data).fit()
    with using_policy(**route), pytest.warns(match="rows are NaN"):
        assert_same(build(formula, data).fit(), oracle, new)


def test_any_number_of_islands():
    data = islands(700)
    fit = lmm("z ~ x + C(worker) + C(firm)", data).fit()
    assert fit.coef.isna().sum() >= 699
    within = data[["x", "z"]]
    for _ in range(100):  # Alternating projections.
        for factor in ("worker", "firm"):
            within = within - within.groupby(data[factor]).transform("mean")
    assert fit.coef["x"] == pytest.approx(within["x"] @ within["z"] / (within["x"] @ within["x"]), rel=1e-6)
