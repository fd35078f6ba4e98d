"""Default intervals that allow for estimated variances: of coefficients, of their functions, and of random effects."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxmle import glm, glmm, lmm

ENDS = ["lower", "upper"]


def visits(subjects, seed=0):
    rng, (g, t) = np.random.default_rng(seed), np.divmod(np.arange(5 * subjects), 5)
    y = rng.normal(size=subjects)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "t": t, "visit": pd.Categorical(t), "arm": np.array([*"abc"])[g % 3], "y": y})


def test_a_growth_curve_has_the_larger_errors_that_theory_gives():
    """With 5 visits, 2 coefficients and ν = 11, the plain variance is too small by (ν - 1) ν / (ν - 4) / (ν - 3)."""
    fit = lmm("y ~ t", visits(12), residual="us(t | g)").fit()
    row, plain = (fit.table(ddf=ddf).loc["t"] for ddf in (None, "satterthwaite"))
    assert_allclose(row[["estimate", "stderr", "df"]], plain[["estimate", "stderr", "df"]])
    assert_allclose(plain["statistic"] / row["statistic"], np.sqrt(10 * 11 / 7 / 8), 0.05)
    assert_allclose(row["pvalue"], 2 * stats.t.sf(abs(row["statistic"]), row["df"]))
    assert "Kenward" in str(fit.summary()) and "Kenward" not in str(fit.summary(ddf="satterthwaite"))


@pytest.mark.parametrize(("formula", "subjects"), [("y ~ t", 150), ("y ~ visit", 12)])
def test_satterthwaites_tests_stand_where_they_are_adequate(formula, subjects):
    fit = lmm(formula, visits(subjects), residual="us(t | g)").fit()
    assert_allclose(fit.table(), fit.table(ddf="satterthwaite"))


def test_every_report_widens_alike():
    data = pd.concat([visits(15, k).assign(site=k).eval("g = g + 15 * site") for k in (0, 1)])
    model = lambda rows: lmm("y ~ t + arm", rows, residual="us(t | g)")
    fit = pickle.loads(pickle.dumps(model(data[:75]).fit()))
    table = fit.table()
    assert (abs(table["statistic"]) < abs(fit.table(ddf="satterthwaite")["statistic"]) / 1.1).all()
    predicted = fit.predict({"t": [0], "arm": ["a"]}, random=False, interval="confidence")
    assert_allclose(predicted[ENDS].iloc[0], table.loc["Intercept", ENDS], 1e-4)
    for report in (fit.confint(names="t"), fit.effects("t"), fit.slopes("t").table(), fit.contrast("t")):
        assert_allclose(report[ENDS].iloc[0], table.loc["t", ENDS], 1e-6)
    assert_allclose(fit.means("arm").versus("a", None)[ENDS], table[ENDS].filter(like="arm", axis=0), 1e-6)
    assert_allclose(fit.anova()["pvalue"]["t"], table["pvalue"]["t"], 1e-6)
    assert fit.anova()["pvalue"]["arm"] > fit.anova(ddf="kenward-roger")["pvalue"]["arm"]
    for fits in (model(data).fit_many(by="site"), model(data[:75]).fit_many(data.y.to_numpy().reshape(2, -1))):
        assert_allclose(fits.table().loc[0], table, 1e-4)


def test_a_function_of_a_linear_models_coefficients_has_their_t_interval():
    for formula in ("y ~ arm", "y ~ arm + (1 | g)"):
        fit = lmm(formula, visits(6)).fit()
        derived = fit.derive(lambda p: {"gap": p["arm[T.b]"] - p["arm[T.c]"], "sigma": p["sigma"]})
        assert_allclose(derived.loc["gap", ENDS], fit.contrast("arm[T.b] - arm[T.c]")[ENDS].iloc[0], 1e-6)
        assert derived["df"]["sigma"] == np.inf


def test_a_refit_keeps_the_sandwich():
    data = visits(12)
    model, other = glm("y ~ t + arm", data), data[:45]
    by_name, by_labels = (model.fit().robust(cluster, kind="HC1") for cluster in ("g", data.g))
    assert_allclose(by_name.refit(other).table(), glm("y ~ t + arm", other).fit().robust("g", kind="HC1").table(), 1e-5)
    assert_allclose(by_labels.refit(fix={"t": 0}).cov, model.fit(fix={"t": 0}).robust("g", kind="HC1").cov, 1e-5, 1e-12)
    with pytest.warns(UserWarning, match="call robust"):
        by_labels.refit(other)


def test_groups_with_no_estimated_variance_have_the_intervals_of_the_adjusted_likelihood():
    data = visits(8)
    data["y"] -= 0.8 * data.groupby("g").y.transform("mean")
    fit, means = lmm("y ~ 1 + (1 | g)", data).fit(), data.groupby("g").y.mean().to_numpy()
    assert fit.status == "boundary"
    between, within = 5 * 8 * means.var(), np.square(data.y - means[data.g]).sum()

    def deviance(logs):
        error, total = np.exp(logs[0]), np.exp(logs) @ [1, 5]
        return 32 * logs[0] + within / error + 7 * np.log(total) + between / total - logs[1]

    logs, steps = optimize.minimize(deviance, [0, -1], method="Nelder-Mead", tol=1e-10).x, 1e-3 * np.eye(2)
    curvature = [[deviance(logs + a + b) - deviance(logs + a - b) for b in steps] for a in (*steps, *-steps)]
    cov = np.linalg.inv(np.subtract(curvature[:2], curvature[2:]) / 8e-6)
    error, variance = np.exp(logs)
    share, gaps = variance / (variance + error / 5), means - means.mean()
    of_share = (share * (1 - share)) ** 2 * (cov @ [1, -1] @ [1, -1])
    centre = means.mean() + share * gaps
    stderr = np.sqrt(error / 5 * (share + (1 - share) / 8) + of_share * gaps**2)
    expected = np.transpose([np.full(8, means.mean()), *stats.t.interval(0.95, 39, centre, stderr)])
    for table in (fit.predict({"g": range(8)}, interval="confidence"), fit.group_coefficients()["g"]):
        assert_allclose(table[["estimate", *ENDS]], expected, 1e-4)
    population = fit.predict({"g": [0]}, random=False, interval="confidence")
    assert_allclose(population[ENDS], fit.table()[ENDS], 1e-4)


@pytest.mark.parametrize("family", ["poisson", "ordinal", "cox"])
def test_a_variance_of_zero_leaves_no_group_as_certain_as_the_population(family):
    data = visits(8).assign(y=np.tile([0, 2, 1, 3, 1], 8))
    fit = glmm("Surv(y + 1, y < 3) ~ t + (1 | g)" if family == "cox" else "y ~ t + (1 | g)", data, family).fit()
    assert fit.status == "boundary"
    ask = fit.survival if family == "cox" else lambda _, *rows: fit.predict(*rows, interval="confidence")
    group, population = (ask(2, data[2:3], random) for random in (True, False))
    assert_allclose(group["estimate"], population["estimate"])
    assert np.all(group["upper"] - group["lower"] > 1.02 * (population["upper"] - population["lower"]))
