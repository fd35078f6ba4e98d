"""Average marginal effects and contrasts of means, against predictions for changed tables and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxmle import glm, glmm, lmm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trial(rows=240, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.gamma(3, size=rows),
            "z": rng.normal(size=rows),
            "arm": rng.choice(list("abcd"), rows),
            "smokes": rng.integers(2, size=rows),
            "g": rng.integers(12, size=rows),
            "w": rng.integers(1, 4, size=rows),
        }
    )
    eta = 0.3 * np.log(data.x) + 0.5 * (data.arm == "b") + 0.4 * data.smokes + 0.6 * rng.normal(size=12)[data.g]
    eta += 0.4 * rng.normal(size=12)[data.g] * data.z
    latent = eta + rng.logistic(size=rows)
    counts = rng.poisson(np.exp(eta)) * (rng.random(rows) > 0.3)
    return data.assign(y=latent, event=1 * (latent > 0.5), count=counts, grade=np.digitize(latent, [0, 1.5]))


DATA = trial()
FITS = {
    "logit": lambda: glm("event ~ log(x) * arm + x:smokes + I(x^2) + poly(z, 2)", DATA, "binomial"),
    "spline and offset": lambda: glm("count ~ ns(z, 3) * smokes + arm + offset(log(x))", DATA, "poisson"),
    "zeros": lambda: glm("count ~ x + z + arm + smokes", DATA, "poisson", zero_inflation="~ z"),
    "hurdle": lambda: glm("count ~ x + z + arm + smokes", DATA, "negative_binomial", hurdle="~ smokes"),
    "ordinal": lambda: glm("grade ~ x + z * arm + smokes", DATA, "ordinal"),
    "multinomial": lambda: glm("grade ~ x + z + arm + smokes", DATA, "multinomial"),
    "slopes": lambda: glmm("count ~ x + z + arm + smokes + (z | g)", DATA, "poisson"),
    "linear": lambda: lmm("y ~ x * arm + z + smokes + (z + smokes || g)", DATA),
}


def by_predictions(predict):
    """The effects in the order of `ORDER`, from a function that gives a table's mean prediction."""
    slopes = [
        (predict(DATA.assign(**{k: DATA[k] + 1e-5})) - predict(DATA.assign(**{k: DATA[k] - 1e-5}))) / 2e-5 for k in "xz"
    ]
    arms = [predict(DATA.assign(arm=arm)) - predict(DATA.assign(arm="a")) for arm in "bcd"]
    return np.ravel([*slopes, *arms, predict(DATA.assign(smokes=1)) - predict(DATA.assign(smokes=0))])


ORDER = ["x", "z", "arm", "smokes"]


@pytest.mark.parametrize("kind", FITS)
def test_effects_are_the_changes_of_the_mean_prediction(kind):
    fit = FITS[kind]().fit()
    for random in (True, False)[: 1 + (kind in ("slopes", "linear"))]:
        expected = by_predictions(lambda data, random=random: np.mean(np.asarray(fit.predict(data, random)), 0))
        table = fit.effects(ORDER, random=random)
        np.testing.assert_allclose(table["estimate"], expected, 1e-5, 1e-8)
        pd.testing.assert_frame_equal(fit.effects(ORDER, data=DATA[::-1], random=random), table, rtol=1e-7)


def test_errors_are_those_of_the_delta_method():
    fit = FITS["zeros"]().fit()

    def effects(p):
        def mean(z, smokes):
            X = jnp.column_stack([1 + 0 * z, DATA.x.values, z, *(1.0 * (DATA.arm == a).values for a in "bcd"), smokes])
            return (
                jnp.exp(X @ p["mean"]) * jax.nn.sigmoid(-p["zero_inflation"][0] - p["zero_inflation"][1] * z)
            ).mean()

        z, smokes = DATA.z.values, DATA.smokes.values
        return jnp.stack([jax.grad(lambda step: mean(z + step, smokes))(0.0), mean(z, 1 + 0 * z) - mean(z, 0 * z)])

    columns = ["estimate", "stderr"]
    np.testing.assert_allclose(fit.effects(["z", "smokes"])[columns], fit.derive(effects)[columns], 1e-7)


def test_the_errors_of_an_ordinal_fit_count_its_thresholds():
    fit = glm("grade ~ smokes", DATA, "ordinal").fit()
    whole = fit.effects("smokes")
    chances = lambda cuts: np.diff(1 / (1 + np.exp(-np.r_[-np.inf, cuts, np.inf])))
    cuts = [name for name in fit.coef.index if name != "smokes"]
    effect = lambda coef: chances(coef[cuts].values - coef["smokes"]) - chances(coef[cuts].values)
    slopes = np.array([(effect(fit.coef + step) - effect(fit.coef - step)) / 2e-6 for step in 1e-6 * np.eye(3)])
    np.testing.assert_allclose(whole["stderr"], np.sqrt(np.diag(slopes.T @ np.asarray(fit.cov) @ slopes)), 1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda: lmm("y ~ x + smokes + (1 | g)", DATA).fit(),
        lambda: lmm("y ~ x + smokes", DATA).fit().robust("g"),
        lambda: lmm("y ~ x + smokes + (1 | g)", DATA, known_variance="w").fit(),
        lambda: lmm("y ~ x + smokes + factor(g)", trial(3000).assign(g=np.arange(3000) % 600)).fit(),
    ],
)
def test_in_a_linear_model_an_effect_is_its_coefficient(model):
    fit = model()
    np.testing.assert_allclose(fit.effects(["x", "smokes"]), fit.table().loc[["x", "smokes"]], 1e-4)


def test_groups_and_weights():
    formula = "event ~ x * arm + smokes"
    fit = glm(formula, DATA, "binomial", freq_weights="w").fit()
    whole = glm(formula, DATA.loc[DATA.index.repeat(DATA.w)], "binomial").fit()
    pd.testing.assert_frame_equal(fit.effects(by="g"), whole.effects(by="g"), rtol=1e-6)
    some = whole.effects("x", data=DATA.loc[DATA.index.repeat(DATA.w)].query("arm == 'c' and smokes == 1"))
    np.testing.assert_allclose(fit.effects("x", ["arm", "smokes"]).loc["x", "c", 1], some.iloc[0], 1e-6)


def test_the_first_level_is_the_fits_and_an_empty_cell_is_blank():
    assert list(glm("y ~ relevel(arm, 'c')", DATA).fit().effects().index) == [f"arm: {a} - c" for a in "abd"]
    fit = glm("y ~ arm * factor(smokes)", DATA.query("arm != 'd' or smokes == 0")).fit()
    assert list(fit.effects("arm")["estimate"].isna()) == [False, False, True]
    assert list(fit.effects("arm", "smokes")["estimate"].isna()) == [False] * 5 + [True]


def test_units_and_origins_do_not_matter():
    plain = glm("event ~ x * z", DATA, "binomial").fit().effects("x")
    moved = glm("event ~ x * z", DATA.assign(x=1e9 + 1e4 * DATA.x), "binomial").fit().effects("x")
    np.testing.assert_allclose(moved[["estimate", "stderr"]] * 1e4, plain[["estimate", "stderr"]], 1e-6)


def test_contrasts_of_means_agree_with_pairs_and_with_their_covariance():
    means = glm("event ~ arm * factor(smokes) + x", DATA, "binomial").fit().means("arm", "smokes")
    first = means.pairs(None).xs("a / b", level="contrast")
    np.testing.assert_allclose(means.contrast({"a": 1, "b": -1}), first)
    weights = np.kron(np.eye(2), [[3, -1, -1, -1], [0, 1, 1, -2]])
    table = means.contrast({"a": weights[0, :4], "d": {"b": 1, "c": 1, "d": -2}}, difference=True)
    np.testing.assert_allclose(table["estimate"], weights @ means.table()["estimate"])
    np.testing.assert_allclose(table["stderr"] ** 2, np.diag(weights @ means.cov.to_numpy() @ weights.T))
    np.testing.assert_allclose(np.diag(means.cov), means.table()["stderr"] ** 2)


def test_a_risk_difference_has_the_binomial_error():
    share, count = (DATA.groupby("smokes").event.agg(how).to_numpy() for how in ("mean", "size"))
    table = glm("event ~ factor(smokes)", DATA, "binomial").fit().means("smokes").versus(0, difference=True)
    expected = [share[1] - share[0], np.sqrt((share * (1 - share) / count).sum())]
    np.testing.assert_allclose(table[["estimate", "stderr"]].iloc[0], expected, 1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "needs a number for each"), ({"e": 1}, "no level 'e'"), ([0, 0, 0, 0], "all zero")],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        glm("y ~ arm", DATA).fit().means("arm").contrast(weights)
