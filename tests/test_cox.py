"""Cox regression, against the partial likelihood written out event by event, R's figures, and JAX's derivatives."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import jaxmle
from jaxmle import FitError, glm, glmm
from jaxmle.cox.partial import PartialLikelihood
from jaxmle.cox.risk_sets import EfronTerms, RiskSets

LATE = "Surv(entry, time, event) ~ x + arm + strata(site)"


def close(actual, expected, rtol=1e-7, atol=1e-10):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol, atol)


def cohort(seed=0, n=120):
    """Heavy ties, late entry for most rows, frailties by `g`, and a site without events."""
    rng = np.random.default_rng(seed)
    x, arm, site, g = rng.normal(size=n), rng.choice(list("abc"), n), rng.integers(3, size=n), np.arange(n) % 10
    time = np.ceil(8 * rng.exponential(np.exp(-0.6 * x - 0.4 * (arm == "b") - rng.normal(0, 0.7, 10)[g])))
    frame = pd.DataFrame({"x": x, "arm": arm, "site": site, "g": g, "time": time, "w": rng.integers(1, 4, n)})
    return frame.assign(entry=np.floor(time * rng.random(n) ** 2), event=(rng.random(n) < 0.75) & (site < 2))


def by_events(frame, eta, X, weights):
    """The log partial likelihood, its information and the rows' scores, one of Efron's terms at a time."""
    entry, time, event, site = (frame[name].to_numpy() for name in ("entry", "time", "event", "site"))
    value, information, scores = (weights * eta)[event].sum(), 0.0, np.zeros_like(X)
    for when, where in set(zip(time[event], site[event], strict=True)):
        at_risk = (site == where) & (entry < when) & (when <= time)
        fails = at_risk & event & (time == when)
        for k in range(count := fails.sum()):
            logs = np.where(at_risk, eta + np.log(weights * (1 - fails * k / count)), -np.inf)
            chances, weight = special.softmax(logs), weights[fails].mean()
            gaps = X - chances @ X
            value, information = (
                value - weight * special.logsumexp(logs),
                information + weight * gaps.T * chances @ gaps,
            )
            scores += (weights * fails / count - weight * chances)[:, None] * gaps
    return value, information, scores


@pytest.mark.parametrize("spread", [1.0, 3.0, 12.0, 40.0, 3000.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_risk_sets_keep_their_digits_however_far_apart_the_predictors(seed, spread):
    rng, frame = np.random.default_rng(seed), cohort(seed)
    frame = frame.assign(time=frame["time"] + rng.random(120)) if seed else frame
    eta, X, weights = spread * rng.normal(size=120), rng.normal(size=(120, 3)), rng.uniform(0.5, 2, 120)
    columns = (frame[name].to_numpy() for name in ("time", "event", "entry", "site"))
    at, expected = PartialLikelihood(RiskSets.of(*columns, weights, False), eta), by_events(frame, eta, X, weights)
    for actual, oracle in zip((at.value, at.information(X), at.score_residuals(X)), expected, strict=True):
        close(actual, oracle, 1e-10)


def test_a_long_tie_is_summed_to_rounding():
    counts = np.array([999, 1001, 2345, 300_000])
    terms = EfronTerms.of(counts, 1.0 * counts)
    expected = special.gammaln(counts + 1) - counts * np.log(counts)
    close(np.bincount(terms.times, terms.weights * np.log(terms.shares)), expected, 1e-12)


def test_beside_r():
    """m = coxph(Surv(entry, time, event) ~ x + arm + strata(site), d), with cox.zph(m), residuals(m, "deviance"),
    update(m, cluster = g), and survfit(m, data.frame(x = 0.5, arm = "b", site = 1)) at time 4 and at its median."""
    fit, new = glm(LATE, cohort(), "cox").fit(), {"x": [0.5], "arm": ["b"], "site": [1]}
    close([fit.loglik, fit.aic], [-125.1488734, 256.2977467])
    close(fit.coef, [0.2203213667, -0.1099315153, -0.7542260916])
    close(fit.table()["stderr"], [0.1563965769, 0.3579751189, 0.3703207774])
    close(fit.robust(cluster="g").table()["stderr"] * 0.9**0.5, [0.1456236139, 0.2988919542, 0.3133860022])
    close(fit.check()["statistic"], [1.419260195, 3.492264356, 5.034048251])
    close(fit.residual_table()["deviance"][:3], [-1.674712509, 0.5302908512, 0.3708968442])
    close(fit.survival(4, new).iloc[0], [0.2524307282, 0.1256342707, 0.09517018363, 0.6695507997])
    close(fit.quantile(0.5, new).iloc[0][["estimate", "lower", "upper"]], [2, 1, 11])


def test_frailties_beside_coxme():
    """coxme(Surv(entry, time, event) ~ x + strata(site) + (1 | g), d), whose slope leaves the determinant out."""
    model = glmm("Surv(entry, time, event) ~ x + strata(site) + (1 | g)", cohort(), "cox")
    loglik, slope, sd = -126.5478405, 0.2073921609, 0.5575908123
    close(model.fit(fix={"x": slope, "sd(Intercept|g)": sd}).loglik, loglik)
    fit = model.fit()
    assert 0 < fit.loglik - loglik < 0.01
    close([fit.coef["x"], fit.params["sd"]["g"][0]], [slope, sd], 0.03)
    close(model.fit(fix={"sd(Intercept|g)": 0}).loglik, glm(model.frame.formula[:-10], cohort(), "cox").fit().loglik)


def test_the_objective_has_the_fits_derivatives():
    fit = glm(LATE + " + offset(g / 10)", cohort(), "cox", freq_weights="w").fit()
    with jax.enable_x64():
        values, shaped = ravel_pytree(fit.params)
        close(fit.objective({}), fit.loglik)
        close(np.linalg.inv(-jax.jit(jax.hessian(lambda v: fit.objective(shaped(v))))(values)), fit.cov)


@pytest.mark.parametrize("terms", ["(x | g)", "(1 | g) + (1 | arm)", "ar1(g | 1)"])
def test_the_derivatives_with_frailties_are_those_of_the_value(terms):
    fit = glmm(f"Surv(entry, time, event) ~ x + strata(site) + {terms}", cohort(), "cox").fit(fix={})
    laplace = fit._estimator.solver.surface(fit._estimator._all_responses)[0].member(0)
    z = np.linspace(0.3, 0.6, len(fit._solution.z))
    with jax.enable_x64():
        at = lambda z: laplace.evaluate(z, laplace.first_aux(z, np.eye(len(fit._solution.axes))))
        point, pairs = at(z), [(at(z + step), at(z - step)) for step in 1e-5 * np.eye(len(z))]
    close(point.gradient, [(up.value - down.value) / 2e-5 for up, down in pairs], 1e-6, 1e-6)
    close(point.hessian, [(up.gradient - down.gradient) / 2e-5 for up, down in pairs], 1e-6, 1e-6)


def test_units_order_and_rounding_are_immaterial():
    frame, rng = cohort(), np.random.default_rng(1)
    rounded = lambda t: np.where(rng.random(120) < 0.5, t * 0.1, (t / 10 + 2020) - 2020)
    other = frame.assign(x=2e9 + 1e6 * frame["x"], time=rounded(frame["time"]), entry=rounded(frame["entry"]))
    one, two = glm(LATE, frame, "cox").fit(), glm(LATE, other[::-1], "cox").fit()
    close([two.loglik, *two.table()["statistic"]], [one.loglik, *one.table()["statistic"]])
    close(two.survival([0.3, 0.7], other[:5]), one.survival([3, 7], frame[:5]))
    seconds = frame.assign(time=frame["time"] + 1.7e12, entry=frame["entry"] + 1.7e12)
    close(glm(LATE, seconds, "cox").fit().loglik, one.loglik)


def test_weights_repeat_rows_and_split_rows_add_up():
    frame = cohort()
    weighted, repeated = glm(LATE, frame, "cox", freq_weights="w").fit(), frame.loc[frame.index.repeat(frame["w"])]
    repeated = glm(LATE, repeated, "cox").fit()
    for report in (lambda f: f.robust().table(), lambda f: f.check(), lambda f: f.survival(3, frame[:4])):
        close(report(weighted), report(repeated))
    middle = (frame["entry"] + frame["time"]) / 2
    split = pd.concat([frame.assign(time=middle, event=False), frame.assign(entry=middle)])
    close(*(glm(LATE, rows, "cox").fit().robust(cluster="g").table() for rows in (split, frame)))


def test_sampling_weights_have_the_sandwich_of_their_scores():
    frame = cohort()
    fit, X = glm("Surv(entry, time, event) ~ x + strata(site)", frame, "cox", sampling_weights="w").fit(), frame[["x"]]
    _, information, scores = by_events(
        frame, frame["x"].to_numpy() * fit.coef["x"], X.to_numpy(), frame["w"].to_numpy()
    )
    close(
        [scores.sum(), fit.stderr["mean"][0]],
        [0, np.sqrt(120 / 119 * (scores**2).sum()) / information[0, 0]],
        1e-6,
        1e-7,
    )


def test_a_sample_of_the_rows_changes_only_the_route(set_policy):
    frame = cohort(2, 3000).assign(pair=np.arange(3000) // 2)
    formulas = LATE, "Surv(time, event) ~ x + arm + strata(pair)"
    expected = [glm(formula, frame, "cox").fit().table() for formula in formulas]
    set_policy(fewest_sampled=100, start_rows=10, fewest_for_cheap_curvature=1)
    for formula, table in zip(formulas, expected, strict=True):
        close(glm(formula, frame, "cox").fit().table(), table, 1e-5)


def test_strata_absorb_columns_and_can_have_their_own_slopes():
    frame = cohort().query("site < 2")
    plain, absorbed = glm(LATE, frame, "cox").fit(), glm(LATE.replace("x +", "x + site +"), frame, "cox").fit()
    assert np.isnan(absorbed.coef["site"]) and "every risk set" in str(absorbed.summary())
    close(absorbed.table().drop("site"), plain.table())
    close(
        [absorbed.aic, *absorbed.survival(3, frame[:2])["stderr"]], [plain.aic, *plain.survival(3, frame[:2])["stderr"]]
    )
    model = glm("Surv(time, event) ~ x", frame, "cox")
    close(glm("Surv(time, event) ~ x:strata(site)", frame, "cox").fit().coef, model.fit_many(by="site").coef["x"])


def test_predictions_and_means_are_hazard_ratios():
    fit, new = glm(LATE, cohort(), "cox").fit(), {"x": [0, 0, 1], "arm": list("aba"), "site": [0] * 3}
    ends = np.exp(fit.table().loc[["arm[T.b]", "x"], ["estimate", "lower", "upper"]])
    close(fit.predict(new, interval="confidence"), [[1, 1, 1], *ends.to_numpy()])
    close(fit.means("arm").versus("a", None).iloc[0][["estimate", "lower", "upper"]], ends.iloc[0])
    close(fit.survival([-1, 1e9], {"x": [0], "arm": ["a"], "site": [2]}), [[1, 0, 1, 1]] * 2)


def test_comparisons():
    frame = cohort()
    null, full = (glm(formula, frame, "cox").fit() for formula in (LATE.replace("x + arm + ", ""), LATE))
    close(jaxmle.compare(null, full)["pvalue"].iloc[1], stats.chi2.sf(2 * (full.loglik - null.loglik), 3))
    unstratified = "Surv(entry, time, event) ~ x"
    for family in ("cox", "weibull"):
        with pytest.raises(ValueError, match="same strata"):
            jaxmle.compare(glm(unstratified, frame, family).fit(), full)


@pytest.mark.parametrize("count", [1, 3, 10, 40])
@pytest.mark.parametrize("n", [120, 600])
def test_a_level_without_events_is_unbounded(n, count):
    frame = cohort(1, n).query("site < 2").assign(spared=lambda d: ~d["event"] & ((~d["event"]).cumsum() <= count))
    for failing in (
        frame,
        frame.assign(time=frame["time"].where(~frame["spared"], 0.5), event=lambda d: d["event"] | d["spared"]),
    ):
        with pytest.raises(FitError, match="extreme values of spared\\.") as error:
            glm("Surv(time, event) ~ x + spared", failing, "cox").fit()
        assert error.value.fit.status == "unbounded"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: glm("time ~ x", d, "cox"), "Surv"),
        (lambda d: glm("Surv(time, event) ~ 0 + x", d, "cox"), "baseline hazard"),
        (lambda d: glm("Surv(time, event) ~ x", d.assign(event=0), "cox"), "no event"),
        (lambda d: glm(LATE, d, "weibull"), "cox family"),
        (lambda d: glm(LATE, d, "cox", dispersion="~ x"), "no dispersion"),
        (lambda d: glm(LATE, jaxmle.stream(lambda: [d]), "cox"), "stream"),
        (lambda d: glm(LATE, d, "cox").fit(reml=True), "no reml"),
        (lambda d: glm(LATE, d, "cox").fit().survival(1, d.assign(site=7)), "not among those fitted"),
        (lambda d: glmm(LATE + " + (1 | g)", d, "cox").fit(quadrature=5), "no quadrature"),
        (lambda d: glmm(LATE + " + (1 | g)", cohort(0, 3001).assign(g=np.arange(3001)), "cox"), "3,000 frailties"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(cohort())


@pytest.mark.filterwarnings("ignore:.*replicates have no verified maximum")
def test_a_replicate_that_loses_a_level_is_unidentified():
    rng, levels = np.random.default_rng(0), np.repeat([*"abcd"], [2, 28, 28, 2])
    rows = {"t": rng.exponential(size=60), "e": rng.random(60) < 0.8, "x": rng.normal(size=60), "k": levels}
    replicates = glm("Surv(t, e) ~ x + k", rows, "cox").fit().bootstrap(60, seed=1, cluster=np.arange(60) // 2)
    assert set(replicates.status) == {"interior", "unidentified"}
