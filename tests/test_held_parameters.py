"""`fix=` on formulas and predictors, against offsets, smaller formulas and a dense likelihood."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from fit_kinds import SIZE, batches, table
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle
from jaxmle import glm, glmm, lmm, positive, predictor

FRAME = table().assign(u=lambda d: 50 + 3 * np.cos(np.arange(len(d))))
ROWS = len(FRAME)
BY_GROUP = {name: column.to_numpy().reshape(-1, SIZE) for name, column in FRAME.assign(Intercept=1.0).items()}


def same_fit(held, smaller, columns=("estimate", "stderr"), **options):
    names = [name for name in smaller.table().index if name in held.table().index]
    assert_allclose([held.loglik, held.aic], [smaller.loglik, smaller.aic], 1e-8)
    ours, theirs = (fit.table(**options).loc[names, list(columns)] for fit in (held, smaller))
    assert_allclose(ours, theirs, 2e-5, 1e-7)


@pytest.mark.parametrize(
    ("random", "options"),
    [("", {}), ("+ (x | g)", {}), ("+ (1 | g) + (1 | h)", {"var_weights": "w"}), ("", {"residual": "ar1(t | g)"})],
)
@pytest.mark.parametrize("reml", [True, False])
def test_a_held_coefficient_of_a_linear_model_is_an_offset(random, options, reml):
    held = lmm(f"y ~ u + x + arm {random}", FRAME, **options).fit(reml=reml, fix={"u": 0.1})
    offset = lmm(f"y ~ offset(0.1 * u) + x + arm {random}", FRAME, **options).fit(reml=reml)
    same_fit(held, offset, ("estimate", "stderr", "df"))
    if reml:
        same_fit(held, offset, ("stderr", "df"), ddf="kenward-roger")
    assert held.table().loc["u", ["estimate", "stderr", "lower", "upper"]].tolist() == [0.1, 0, 0.1, 0.1]
    assert not held.cov["u"].any()
    assert_allclose(*(fit.predict(FRAME[:3], interval="prediction") for fit in (held, offset)), 1e-4)
    assert_allclose(held.confint().drop("u"), offset.confint(), 1e-4, 1e-6)
    assert_allclose(held.anova().drop("u"), offset.anova(), 1e-4)
    assert np.isnan(held.anova().loc["u", "pvalue"])
    assert "Fixed: u." in str(held.summary())


@pytest.mark.parametrize(
    ("builder", "formula", "family", "options"),
    [
        (glm, "count ~ {} + arm", "quasi_poisson", {}),
        (glm, "grade ~ {} + arm", "ordinal", {}),
        (glm, "count ~ {} + arm", "negative_binomial", {"reml": True}),
        (glmm, "count ~ {} + arm + (1 | g)", "poisson", {}),
        (glmm, "count ~ {} + arm + (1 | g)", "poisson", {"reml": True}),
    ],
)
def test_a_held_coefficient_of_any_family_is_an_offset(builder, formula, family, options):
    held = builder(formula.format("x"), FRAME, family).fit(fix={"x": 0.3}, **options)
    offset = builder(formula.format("offset(0.3 * x)"), FRAME, family).fit(**options)
    same_fit(held, offset)
    if not options:
        same_fit(held.robust(), offset.robust())
    assert held.contrast("2 * x = 0")["stderr"].item() == 0


def test_a_held_intercept_and_every_coefficient():
    held = lmm("y ~ u + (1 | g)", FRAME).fit(fix={"Intercept": 2.0})
    same_fit(held, lmm("y ~ 0 + u + offset(2 + 0 * u) + (1 | g)", FRAME).fit())
    none = glm("count ~ x", FRAME, "poisson").fit(fix={"mean": [1.0, 0.5]})
    same_fit(none, glm("count ~ 0 + offset(1 + 0.5 * x)", FRAME, "poisson").fit())


def test_a_stream_holds_a_coefficient():
    held = glm("count ~ x + arm", batches(FRAME), "poisson").fit(fix={"x": 0.3})
    same_fit(held, glm("count ~ offset(0.3 * x) + arm", FRAME, "poisson").fit())


def test_a_held_threshold_lies_on_its_profile():
    fit = glm("grade ~ x + arm", FRAME, "ordinal").fit()
    for name in ("0|1", "1|2"):
        end = fit.confint(method="profile", names=name).loc[name, "upper"]
        assert_allclose(2 * (fit.loglik - fit.refit(fix={name: end}).loglik), 3.841459, 1e-4)
    assert fit.refit(fix={"0|1": 3.0}).coef["1|2"] > 3


@pytest.mark.parametrize(
    ("formula", "fix", "smaller"),
    [
        ("(x | g)", {"sd(x|g)": 0}, "(1 | g)"),
        ("(x | g)", {"sd(Intercept|g)": 0}, "(0 + x | g)"),
        ("(x | g) + (1 | h)", {"cor(Intercept,x|g)": 0}, "(x || g) + (1 | h)"),
        ("(t | h)", {"cor(Intercept,t|h)": 0}, "(t || h)"),
        ("(1 | g) + (1 | h)", {"sd(Intercept|h)": 0}, "(1 | g)"),
        ("(1 | h) + ar1(t | g)", {"sd(t|g)": 0}, "(1 | h)"),
    ],
)
def test_a_zero_gives_the_smaller_model(formula, fix, smaller):
    held = lmm(f"y ~ x + {formula}", FRAME).fit(fix=fix)
    other = lmm(f"y ~ x + {smaller}", FRAME).fit()
    same_fit(held, other, ("estimate", "stderr", "df"))
    assert held.status == other.status
    names = list(other.cov.index)
    assert_allclose(held.confint(names=names), other.confint(), 2e-3, 1e-5)
    counts = (glmm(f"count ~ x + {each}", FRAME, "poisson") for each in (formula, smaller))
    same_fit(next(counts).fit(fix=fix, quadrature=1), next(counts).fit(quadrature=1))


def dense_reml(values, effects):
    """Of `y ~ x + (effects | g)`, from the parameters by name."""
    sd = np.array([values[f"sd({name}|g)"] for name in effects])
    cor = np.array([[values.get(f"cor({a},{b}|g)", 0.5 * (a == b)) for b in effects] for a in effects])
    if np.linalg.eigvalsh(cor := cor + cor.T)[0] < -1e-9:
        return -1e6
    X, Z, y = (np.stack([BY_GROUP[name] for name in names], -1) for names in (["Intercept", "x"], effects, ["y"]))
    V = Z @ (cor * sd * sd[:, None]) @ Z.mT + values["sigma"] ** 2 * np.eye(SIZE)
    W = np.linalg.solve(V, X)
    r = y - X @ np.linalg.solve(information := (X.mT @ W).sum(0), (W.mT @ y).sum(0))
    dets = np.linalg.slogdet(V)[1].sum() + np.linalg.slogdet(information)[1]
    return -(dets + (r * np.linalg.solve(V, r)).sum() + (ROWS - 2) * np.log(2 * np.pi)) / 2


@pytest.mark.parametrize(
    ("effects", "fix"),
    [
        (["Intercept"], {"sigma": 0.8}),
        (["Intercept"], {"sd(Intercept|g)": 1.5}),
        (["Intercept", "x"], {"sd(x|g)": 0.3}),
        (["Intercept", "x"], {"cor(Intercept,x|g)": -0.6}),
        (["Intercept", "x"], {"cor(Intercept,x|g)": 1.0, "sigma": 1.0}),
        (["Intercept", "x"], {"sd(Intercept|g)": 0.7, "sd(x|g)": 0.5}),
        (["Intercept", "x", "t"], {"cor(Intercept,t|g)": 0.2, "cor(x,t|g)": -0.3}),
        (["Intercept", "x", "t"], {"cor(x,t|g)": 0.4, "sd(t|g)": 0.1}),
    ],
)
def test_held_variances_give_the_dense_maximum(effects, fix):
    fit = lmm(f"y ~ x + (1 + {' + '.join(effects[1:] or '1')} | g)", FRAME).fit(fix=fix)
    names = list(fit.cov.index[2:])
    values = fit.derive(lambda p: {name: p[name] for name in names})["estimate"].fillna(0).to_dict()
    assert_allclose(fit.loglik, dense_reml(values, effects), 1e-9)
    assert {name: values[name] for name in fix} == fix
    free = [name for name in names if name not in fix]
    at = lambda numbers: -dense_reml(values | dict(zip(free, numbers, strict=True)), effects)
    bounds = [(-1, 1) if name.startswith("cor") else (0.01 * (name == "sigma"), 5) for name in free]
    assert -optimize.minimize(at, np.full(len(free), 0.3), bounds=bounds).fun < fit.loglik + 1e-6
    if fit.status == "interior":
        best, steps = np.array([values[name] for name in free]), 1e-4 * np.eye(len(free))
        bend = lambda a, b: (at(best + a + b) - at(best + a - b) - at(best - a + b) + at(best - a - b)) / 4e-8
        assert_allclose(
            fit.cov.loc[free, free], np.linalg.inv([[bend(a, b) for a in steps] for b in steps]), 1e-2, 1e-5
        )


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lambda: lmm("y ~ x + (x | g)", FRAME), "sd(x|g)"),
        (lambda: lmm("y ~ x", FRAME, residual="ar1(t | g)"), "residual:rho"),
        (lambda: lmm("y ~ x", FRAME, residual="toep(t | g)"), "residual:rho(lag 1)"),
        (lambda: lmm("y ~ x + (1 | g)", FRAME, dispersion="~ arm"), "dispersion:arm[T.old]"),
        (lambda: glmm("count ~ x + ar1(t | g)", FRAME, "poisson"), "sd(t|g)"),
    ],
)
def test_holding_at_the_end_of_a_profile(model, name):
    fit = model().fit(reml=False)
    held = fit.refit(fix={name: fit.confint(method="profile", names=name).loc[name, "upper"]})
    assert_allclose(jaxmle.compare(held, fit).iloc[1][["pvalue", "df"]].astype(float), [0.05, 1], 1e-3)
    # What is held stays held in a profile, a refit and a pickle.
    end = held.confint(method="profile", names="x").loc["x", "lower"]
    assert_allclose(2 * (held.loglik - held.refit(fix={"x": end}).loglik), 3.841459, 1e-3)
    assert str(pickle.loads(pickle.dumps(held)).summary()) == str(held.summary())


def test_many_responses_and_replicates_stay_held():
    model, fix = lmm("y ~ x + arm + (x | g)", FRAME), {"x": 0.4, "sd(Intercept|g)": 0.6}
    Y = model.fit().simulate(14, 0)
    fits = model.fit_many(Y, fix=fix)
    for k in (0, 13):
        alone = lmm("y ~ x + arm + (x | g)", FRAME.assign(y=Y[k])).fit(fix=fix)
        same_fit(fits[k], alone, ("estimate", "stderr", "df"))
    for replicates in (alone.bootstrap(3, 0), alone.bootstrap(3, 0, cluster="g")):
        assert (replicates.coef["x"] == 0.4).all()
        assert (replicates.params["sd"]["g"][:, 0] == 0.6).all()


def curve(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * jnp.tanh(d["x"]), p["sigma"])


def test_a_predictor_holds_coefficients_variances_and_scalars():
    init = lambda formula: {"a": predictor(formula), "b": 0.0, "sigma": positive(1.0)}
    fix = {"a:t": 0.1, "b": 0.5, "sd(Intercept|a:h)": 0.0}
    held = jaxmle.fit(curve, init("~ t + arm + (1 | g) + (1 | h)"), FRAME, fix=fix, reml="a")
    offset = lmm("y ~ offset(0.1 * t + 0.5 * tanh) + arm + (1 | g)", FRAME.assign(tanh=np.tanh(FRAME["x"]))).fit()
    assert_allclose([held.loglik, held.aic], [offset.loglik, offset.aic], 1e-9)
    assert_allclose(held.refit(FRAME).loglik, held.loglik, 1e-9)
    # Each group lacks a level of arm, and so has a redundant column beside the held one.
    fits = jaxmle.fit_many(curve, init("~ t + arm"), FRAME, by="arm", fix={"a:t": 0.1}, starts=[{"b": 1.0}])
    alone = jaxmle.fit(curve, init("~ offset(0.1 * t)"), FRAME[FRAME["arm"] == "old"])
    assert_allclose([fits.loc["old"].loglik, fits.loc["old"].aic], [alone.loglik, alone.aic], 1e-9)


def test_a_held_sigma_gives_an_exact_response_a_maximum():
    fit = lmm("y ~ x + (1 | g)", FRAME.assign(y=2 * FRAME["x"])).fit(reml=False, fix={"sigma": 0.5})
    assert_allclose([*fit.coef, fit.loglik], [0, 2, -ROWS * np.log(np.pi / 2) / 2], atol=1e-9)


def test_a_held_coefficient_that_the_smaller_model_lacks_is_not_nested():
    null, model = glm("count ~ 1", FRAME, "poisson").fit(), glm("count ~ x + t", FRAME, "poisson")
    assert jaxmle.compare(null, model.fit(fix={"t": 0}))["pvalue"].iloc[1] < 0.05
    assert "not nested" in jaxmle.compare(null, model.fit(fix={"t": 0.01}))["note"].iloc[1]


@pytest.mark.parametrize(
    ("smaller", "larger", "fix", "is_nested"),
    [
        ("y ~ x", {"residual": "ar1(t | g)"}, {"residual:rho": 0.2}, False),
        ("y ~ x", {"residual": "ar1(t | g)"}, {"residual:rho": 0}, True),
        ("y ~ x", {"dispersion": "~ x"}, {"dispersion:Intercept": 0}, False),
        ("y ~ x", {"dispersion": "~ x"}, {"dispersion:x": 0}, True),
        ("y ~ offset(0.4 * x)", {}, {"x": 0.4}, True),
        ("y ~ I(2 * x)", {"dispersion": "~ x"}, {"x": 0}, False),
        ("y ~ x + (x || g)", {"random": "+ (x | g)"}, {"cor(Intercept,x|g)": 0.1}, False),
        ("y ~ x + (1 | g)", {"random": "+ (x | g)"}, {"cor(Intercept,x|g)": 0.1}, True),
    ],
)
def test_a_larger_model_is_tested_only_if_its_held_values_allow_the_smaller(smaller, larger, fix, is_nested):
    options = dict(larger)
    full = lmm("y ~ x + arm " + options.pop("random", ""), FRAME, **options).fit(reml=False, fix=fix)
    row = jaxmle.compare(lmm(smaller, FRAME).fit(reml=False), full).iloc[1]
    assert (np.isfinite(row["pvalue"]), row["note"].startswith("not nested:")) == (is_nested, not is_nested)


def test_held_values_decide_nesting_across_families_and_formulas():
    null = glm("count ~ x", FRAME, "poisson").fit()
    zeros = glm("count ~ x + arm", FRAME, "poisson", zero_inflation="~ 1").fit(fix={"zero_inflation:Intercept": 0})
    spread = glm("count ~ x + arm", FRAME, "negative_binomial").fit(fix={"x": 0.1})
    assert all(np.isnan(jaxmle.compare(null, full)["pvalue"].iloc[1]) for full in (zeros, spread))
    held = glm("count ~ x + t", FRAME, "poisson").fit(fix={"x": 0, "t": 0})
    alone = glm("count ~ 1", FRAME, "poisson").fit()
    assert_allclose(*(jaxmle.compare(fit, null)["pvalue"].iloc[1] for fit in (held, alone)), equal_nan=False)


@pytest.mark.parametrize(
    ("builder", "random", "options", "asked"),
    [(glm, "", {"hurdle": "~ t"}, {}), (glmm, "+ (1 | g)", {}, {"random": "average"})],
)
def test_means_that_are_not_linear_take_a_held_coefficient_as_an_offset(builder, random, options, asked):
    held = builder(f"count ~ arm + x {random}", FRAME, "poisson", **options).fit(fix={"x": 0.3})
    offset = builder(f"count ~ arm + offset(0.3 * x) {random}", FRAME, "poisson", **options).fit()
    assert_allclose(held.means("arm", **asked).table(), offset.means("arm", **asked).table(), 1e-4)


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        ({"z": 1}, "named 'z'"),
        ({"sigma": 0}, "sigma must lie strictly between 0 and inf"),
        ({"cor(Intercept,x|g)": 1.5}, "between -1 and 1"),
        ({"x": np.nan}, "x must lie"),
        ({"x": [1, 2]}, "one number"),
        ({"x": "a"}, "real number"),
        ({"u": 1}, "u is aliased"),
        (["x"], "takes a dict"),
    ],
)
def test_what_cannot_be_held(fix, message):
    with pytest.raises(ValueError, match=message):
        lmm("y ~ x + u + I(2 * u) + (x | g)", FRAME).fit(fix=fix)
