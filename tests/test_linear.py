"""Wald inference on least-squares fits, where every test has a closed form in sums of squares."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxmle import glm, lmm

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"a": rng.choice(["u", "v-1", "w"], 80), "b": rng.choice(["p", "q"], 80), "x": rng.normal(size=80)})
DATA["y"] = DATA.x + (DATA.a == "w") + rng.normal(size=80)


def least_squares(terms, data=DATA):
    """A fit with a unit variance, so that a chi-square is a drop in the residual sum of squares."""
    fit = glm(f"y ~ {terms}", data.assign(zero=0.0), dispersion="~ 0 + offset(zero)").fit()
    return fit, np.square(fit.residuals).sum()


def drop(smaller, larger):
    return least_squares(smaller)[1] - least_squares(larger)[1]


@pytest.mark.parametrize("origin", [0.0, 1.7e9])
def test_type_two_tests_respect_marginality(origin):
    table = least_squares("a * b + a * x", DATA.assign(x=DATA.x + origin))[0].anova()
    expected = [drop("b + x", "a + b + x"), drop("a * x", "a * x + b"), drop("a * b", "a * b + x")]
    assert_allclose(table.loc[["a", "b", "x"], "statistic"], expected, rtol=1e-4 if origin else 1e-10)
    assert table["df"].to_dict() == {"a": 2, "b": 1, "x": 1, "a:b": 2, "a:x": 2}
    assert_allclose(table["pvalue"], stats.chi2.sf(table["statistic"], table["df"]))


def test_denominator_df_give_t_and_f():
    coefficients = lmm("y ~ a * b", DATA).fit()
    row, table = coefficients.anova().loc["a"], coefficients.table(0.9)
    assert_allclose(row, [drop("b", "a + b") / 2 / coefficients.sigma**2, 2, 74, stats.f.sf(row["statistic"], 2, 74)])
    assert_allclose(table["upper"] - table["estimate"], stats.t.ppf(0.95, 74) * table["stderr"])


def test_every_spelling_of_a_contrast_agrees():
    coefficients = least_squares("a + x + I(x^2)")[0]
    expected = least_squares("C(a, Treatment('w')) + x + I(x^2)")[0].table().iloc[2]
    for spelling in [
        "a[T.v-1] - a[T.w]",
        "`a[T.v-1]` = a[T.w] + 0 * I(x^2)",
        "(2*a[T.v-1]-a[T.w]*2e0)/2 == 0",
        {"a[T.v-1]": 1, "a[T.w]": -1},
        {"v against w": "a[T.v-1] - a[T.w]"},
        [0, 1, -1, 0, 0],
        np.array([[0, 1, -1, 0, 0]]),
        pd.DataFrame({"a[T.w]": [-1], "a[T.v-1]": [1]}),
    ]:
        assert_allclose(coefficients.contrast(spelling).iloc[0], expected)
    shifted = coefficients.contrast("x = 1").iloc[0]
    assert_allclose(shifted["statistic"], (coefficients.coef["x"] - 1) / shifted["stderr"])


def test_joint_contrast_counts_independent_hypotheses():
    row = least_squares("a + x")[0].contrast(["a[T.w]", "a[T.v-1]", "a[T.w] = a[T.v-1]"], joint=True).iloc[0]
    assert_allclose(row[["statistic", "df"]], [drop("x", "a + x"), 2])


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        ("a[T.W]", r"mean 'a\[T.w\]'"),
        ("x * x", "linear"),
        ("x = 1 = 2", "linear"),
        ("x - x", "some coefficients"),
        ([1, 0], "each of the 5"),
        ("I(2*x)", "aliased"),
        (["x = 0", "x = 1"], "contradict"),
    ],
)
def test_bad_hypotheses(hypotheses, message):
    with pytest.raises(ValueError, match=message):
        least_squares("a + x + I(2 * x)")[0].contrast(hypotheses, joint=True)


def test_many_responses_equal_one_at_a_time():
    model = glm("y ~ a * b + x + I(2 * x)", DATA)
    with pytest.warns(UserWarning, match="1 of 2"):
        many = model.fit_many(pd.DataFrame([DATA.y * np.nan, DATA.y], ["failed", "fine"]))
    one = model.fit()
    for method in (lambda c: c.table(), lambda c: c.anova(), lambda c: c.contrast(["x", "b[T.q]"], joint=True)):
        assert_allclose(method(many).loc["fine"], method(one))
        assert method(many).loc["failed", "pvalue"].isna().all()
    assert np.isnan(one.coef["I(2 * x)"]) and one.anova().loc["I(2 * x)", "df"] == 0


def test_an_interaction_may_be_spelled_in_either_order():
    fit = least_squares("a * b")[0]
    assert_allclose(fit.contrast("b[T.q]:a[T.v-1] - b[T.q]"), fit.contrast("a[T.v-1]:b[T.q] - b[T.q]"))
