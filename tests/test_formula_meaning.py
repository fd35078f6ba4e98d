"""Whatever a formula accepts means what it means in R. The figures are those of R 4.5's lm on `table`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmle.formula.frame import model_frame


def table(rows=range(90), reach=1.0):
    wave = lambda rate: np.sin(rate * np.square(np.array(rows) + 1.0))
    pick = lambda rate, levels: np.array(levels, object)[(1000 * np.abs(wave(rate))).astype(int) % len(levels)]
    numbers = {"y": wave(1), "x": 2.2 + 1.8 * reach * wave(2), "z": 2 * reach * wave(3), "w": wave(4)}
    return pd.DataFrame(
        {name: values.round(2) for name, values in numbers.items()}
        | {"k": pick(5, [1, 2, 3, 4]).astype(int), "t": pick(6, [0, 0, 0, 0, 1, 2, 3, 5, 8]).astype(int)}
        | {"a": pick(7, ["u", "v", "w"]), "b": pick(8, ["p", "q"]), "p": wave(9) > 0, "q": wave(10) > 0.3}
        | {"f": pd.Categorical(pick(11, ["lo", "mid", "hi"]), ["lo", "mid", "hi"])}
        | {"m": np.where(wave(12) > 0.8, np.nan, wave(13).round(2)), "s": pick(14, ["c", "d", "e", "c", "d", None])}
        | {"l": pd.array(pick(15, [True, False, True, False, None]), "boolean")}
    )


def least_squares(formula):
    frame = model_frame(formula, table())
    response = frame.response - (0 if frame.mean.offset is None else frame.mean.offset)
    coefficients = np.linalg.lstsq(frame.mean.fixed.matrix, response)[0]
    return frame, coefficients, np.square(response - frame.mean.fixed.matrix @ coefficients).sum()


# Rows, rank and residual sum of squares
FITS = {
    "(x - 1)": (90, 1, 45.68516914),
    "x * (z - 1)": (90, 3, 45.50837317),
    "x:(1 + z)": (90, 2, 45.94600007),
    "x - (z - 1) - 1": (90, 1, 45.68516914),
    "0 + x - 0": (90, 2, 45.32927178),
    "x:z %in% factor(k)": (90, 5, 44.03687142),
    "(a + b) %in% (x + p)": (90, 9, 41.61541266),
    "(a + x) / (b + z)": (90, 12, 42.12940232),
    "(x + z + a)^2 - z:x": (90, 9, 43.00386844),
    "x + z + -z": (90, 3, 45.13240012),
    "I(p):z": (90, 3, 45.57092418),
    "0 + ifelse(z > 0, p, q):x": (90, 2, 45.679362),
    "I((!p) + (!q))": (90, 2, 45.91263221),
    "I(!p + q)": (90, 2, 45.84986759),
    "I(x + !p & q)": (90, 2, 45.95831136),
    "I((x > 2 & z > 0) + (w > 0 & z > 0))": (90, 2, 45.93546937),
    "I(x * k %in% c(1, 2))": (90, 2, 45.30582294),
    "I(2 * k %% 3)": (90, 2, 45.87481076),
    "I(-k %/% 3)": (90, 2, 45.38646351),
    "I(-x^2^-w)": (90, 2, 45.7404614),
    "I(k %in% 2:3 - 1)": (90, 2, 45.54633603),
    "I(p | q & z > 0)": (90, 2, 45.8579586),
    "pmax(x, z, w) + w": (90, 3, 44.73116223),
    "I(x - max(z, w) * z)": (90, 2, 45.55296351),
    "round(x, 1)": (90, 2, 45.28298698),
    "floor(log(10^k, 10))": (90, 2, 43.8696071),
    "factor(k * 0.1 + z - z)": (90, 5, 42.92716464),
    "factor(k, 4:1)": (90, 4, 43.45259732),
    "I(factor(k) == '2')": (90, 2, 45.9506381),
    "I(a != b)": (90, 1, 45.95881),
    "ifelse(p, a, 'z')": (90, 4, 43.60144647),
    "I(m > 0)": (66, 2, 30.85886667),
    "I(l | p)": (77, 2, 37.90870492),
    "I(l & m > 0)": (69, 2, 31.23222281),
    "ifelse(p, m, 0)": (82, 2, 40.29155209),
    "ifelse(l, x, z)": (70, 2, 34.30188526),
    "ifelse(is.na(m), mean(m, na.rm=TRUE), m)": (90, 2, 45.93696363),
    "I(s %in% c('c', 'e'))": (90, 2, 45.87648125),
    "I(s != 'c')": (64, 2, 33.71402818),
    "I(m^p)": (82, 2, 40.57788924),
    "bs(x, knots=c(3, 1.5))": (90, 6, 43.67669912),
    "bs(t, df=6)": (90, 6, 42.85699922),
    "bs(z, 5, intercept=TRUE)": (90, 5, 45.25266712),
    "(poly(k, degree=2) + poly(log(x), degree=2))": (90, 5, 40.612955),
    "(w + w + I(ifelse(a %in% c('u','w'), k %in% 2:3, z > 0) & z < 1))^3": (90, 4, 43.85445738),
    "(a * a / x) %in% b + x + (z + z)": (90, 13, 40.653346),
    "b : a - factor(k) / (x / z) : b - x": (90, 6, 43.20079042),
    "I(log2((a == 'u')) %in% c(1, 2, 0)) * x": (90, 4, 44.76762836),
    "factor(k * 0.1 + z - z) : I(sin(m))": (66, 6, 28.32805118),
    "(x %in% a + (p + w)^3)^2 * z : f / p": (90, 63, 7.46296391),
    "factor(k) - factor(k) : (bs(t, df=3, degree=2) %in% I(-3 - x))": (90, 4, 43.45259732),
    "bs(x, df=5, Boundary.knots=c(1, 3))": (90, 6, 43.60837871),
    "(factor(k) + I((k == 2 & k %in% 2:3 * -t)))^2": (90, 5, 43.26999565),
    "(p + b / z * z + (z / b) + w) + 0": (90, 6, 45.21134347),
    "I(exp((a == 'u'))) + I(tanh((q))) + a %in% scale(x, scale=FALSE)": (90, 6, 44.07088597),
    "((factor(k) / factor(k)) : x %in% z + ((b * a) + p * p))": (90, 11, 39.40958331),
    "factor(a, levels=c('w','u','v')) : I(q)": (90, 6, 44.50908319),
    "w %in% s + offset(k + (is.na(m)))": (64, 4, 76.87983761),
    "((z - a + (x + b))^3 * (factor(k) + p)^2 %in% (w))": (90, 68, 4.892707646),
    "b + f + (b + factor(a, levels=c('w','u','v')))^2": (90, 8, 42.50896063),
    "factor(round(z / 2)) * scale(t, 1, 2)": (90, 6, 45.47815309),
    "ifelse(z >= 1, 'h', 'j') : bs(k, df=4) * bs(x, knots=median(x))": (90, 34, 22.2095716),
    "I(a %in% c('u','w')) + I(ifelse(is.na(s), m, (a == 'u'))) + 1": (81, 3, 40.89806529),
    "bs(k, df=8) : scale(t) : I(pmin(3, (p))) + cbind(p, k)": (90, 6, 43.70637562),
    "I(f == 'mid') : x * (as.factor(k %% 2) : C(f, contr.SAS))": (90, 12, 36.69496329),
    "(w + p / x %in% z - f : x : w / x)": (90, 5, 45.50870098),
    "((a + p %in% z - x + (((z / b)) + b * b)^2)^2) + 0": (90, 16, 39.86204804),
    "(a %in% factor(k) + b + f * (x + a) + a / a)": (90, 22, 34.89822666),
    "I(k %in% c(1, 3)) / bs(z, df=5, intercept=TRUE)": (90, 10, 38.73598092),
    "I(!x + k) * factor(k * 0.1 + z - z)": (90, 5, 42.92716464),
    "(a + factor(k))^3 / x : factor(k)": (90, 23, 34.21854274),
    "x : factor(a, levels=c('w','u','v'))": (90, 4, 44.69814813),
    "relevel(factor(k), 3) : I(ifelse(p, k %in% c(1, 3), z))": (90, 5, 42.78108533),
}
# At two rows beyond the range of x and z
PREDICTIONS = {
    "bs(x, df=5)": (-4.864532851, 5.46040633),
    "bs(z, df=4, degree=1)": (0.0216917902, -0.5181410367),
    "bs(x, df=5, Boundary.knots=c(1, 3))": (-2.545171821, -1.380587455),
    "poly(x, 3) + scale(z, center=FALSE)": (-2.008754303, 2.090769328),
    "relevel(factor(a), 'w') * x": (-0.4082745735, -0.08361564593),
    "ifelse(p, m, 0)": (0.02779307307, 0.1676294357),
}
NEW = {"x": [-0.5, 5.5], "z": [3.0, -2.5], "t": [9, -1], "a": ["v", "w"], "m": [np.nan, 0.5], "p": [False, True]}


@pytest.mark.parametrize("terms", FITS)
def test_fits_are_rs(terms):
    frame, _, squares = least_squares(f"y ~ {terms}")
    assert_allclose([frame.nrows, frame.mean.fixed.rank, squares], FITS[terms], rtol=1e-8)


@pytest.mark.parametrize("terms", PREDICTIONS)
def test_predictions_are_rs(terms):
    frame, coefficients, _ = least_squares(f"y ~ {terms}")
    assert_allclose(frame.at(NEW)[0]["mean"].fixed.matrix @ coefficients, PREDICTIONS[terms], rtol=1e-7)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ("I(log(z) > 0)", "undefined"),
        ("ifelse(sqrt(z) > 1, 1, 0)", "undefined"),
        ("I(k == '1')", "numbers with the text '1'"),
        ("I(k %in% c('1', '2'))", "numbers with the text '1'"),
        ("I(k == c(1, 2))", "a list"),
        ("I(k %in% t)", "list of constants"),
        ("I(a > 'u')", "must hold numbers"),
        ("I(f + 1)", "must hold numbers"),
        ("as.numeric(f)", "must hold numbers"),
        ("ifelse(p, f, a)", "codes"),
        ("ifelse(TRUE, x, z)", "each row"),
        ("I(x - mean(x[z > 0]))", "cannot pick rows"),
        ("I(x - mean(x, z))", "one column"),
        ("I(0 < z < 1)", "chained"),
        ("I(z<-1)", "assigns"),
        ("I(p && q)", "Write '&'"),
        ("pmax(m, z, na.rm=TRUE)", "na_rm"),
        ("sqrt(x, z)", "sqrt cannot take"),
        ("np.maximum(x, z, w)", "takes 2"),
        ("np.cumsum(x)", "np.cumsum is not among"),
        ("np.load('f')", "np.load is not among"),
        ("x.mean()", "unknown function 'x.mean'"),
        ("relevel(f, 2)", "position"),
        ("poly(x, z, degree=2)", "poly cannot take"),
        ("poly(k, 4)", "distinct values, which is 4"),
        ("bs(x, knots=c(2, 9))", "strictly between"),
        ("1 * x", "no variable"),
        ("x:z + x:a", r"Add \+ x\."),
        ("x + y", "also among the terms"),
        ("bs(x, df=20000)", "limit of 2,000"),
        ("bs(x, knots=1:50000)", "limits are 2,000 columns"),
        ("bs(x, degree=1e9)", "limit of 50"),
        ("poly(x, 1e9, raw=TRUE)", "limit of 50"),
        ("cr(x, df=1e9)", "limit of 2,000"),
        ("cc(x, 20000)", "limit of 2,000"),
        ("bs(x, df=90):bs(z, df=90)", "columns, and the limit is 2,000"),
        ("I(k %in% 1:1e12)", "less than 100,000 apart"),
        pytest.param("*".join(f"I(x^{k})" for k in range(40)), "limit is 2,000", id="40 crossed"),
        pytest.param(":".join(f"I(z > {k})" for k in range(40)), "the limit is 2,000", id="40 factors"),
        pytest.param("(" * 5000 + "x" + ")" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_the_rest_is_refused_by_name(terms, cause):
    with pytest.raises(ValueError, match=cause):
        model_frame(f"y ~ {terms}", table())


@pytest.mark.parametrize(
    ("python", "r"),
    [
        ("I(2 * k % 3 + t // 2)", "I((2 * k) %% 3 + t %/% 2)"),
        ("I(not p and a in ['u'] or q)", "I(!p & a == 'u' | q)"),
        ("np.where(np.greater(z, 0), np.clip(x, 1, 3), np.pi)", "ifelse(z > 0, pmin(pmax(x, 1), 3), pi)"),
        ("I(x - np.quantile(x, 0.5) + np.std(z, ddof=1))", "I(x - median(x) + sd(z))"),
        ("bs(x, knots=np.quantile(x, [0.5]), lower_bound=0)", "bs(x, knots=median(x), Boundary.knots=c(0, max(x)))"),
        ("standardize(x, ddof=1)", "scale(x)"),
        ("C(a, {'v': [0, 1, 0], 'w': [0, 0, 1]}) + C(f, [[1, 0], [0, 1], [-1, -1]])", "a + C(f, contr.sum)"),
    ],
)
def test_pythons_spellings(python, r):
    ours, expected = (model_frame(f"y ~ {terms}", table()).mean.fixed for terms in (python, r))
    assert_allclose(ours.matrix, expected.matrix, atol=1e-10)
    assert_allclose(ours.transform, expected.transform, atol=1e-10)


def test_names_keep_the_brackets_that_matter():
    names = model_frame('y ~ I(x^(2*z)) + I(x^2*z) + I((x)^2) + relevel(a, "w")', table()).mean.fixed.names
    assert names[1:] == ("I(x^(2*z))", "I(x ^ 2 * z)", "I(x ^ 2)", "relevel(a, 'w')[T.u]", "relevel(a, 'w')[T.v]")


def test_relevel_turns_a_binary_response():
    assert model_frame("relevel(b, 'q') ~ x", table(), response="binary").response_levels == ("q", "p")


def test_every_predictor_remembers_the_fitted_rows():
    frame = model_frame("y ~ scale(x) + I(z - mean(z))", table(), predictors={"other": "~ scale(x) + I(z - mean(z))"})
    new = frame.at(table()[:3], only=("other",))[0]["other"]
    assert_allclose(new.fixed.matrix, frame.predictors["other"].fixed.matrix[:3], atol=1e-12)


def test_a_natural_spline_goes_on_straight_and_a_cyclic_one_repeats():
    natural = model_frame("y ~ cr(x, df=4, constraints='center')", table()).at({"x": [5, 6, 7]})[0]["mean"].fixed.matrix
    assert_allclose(np.diff(natural, 2, axis=0), 0, atol=1e-9)
    cyclic = model_frame("y ~ 0 + cc(x, df=4, lower_bound=0, upper_bound=5)", table()).at({"x": [1, 6]})[0]["mean"]
    assert_allclose(*cyclic.fixed.matrix, atol=1e-9)


def test_a_sum_may_have_many_terms():
    columns = {f"v{k}": np.arange(4.0) for k in range(1200)}
    assert model_frame("~ " + " + ".join(columns) + " - (. - v7)", columns).mean.fixed.names == ("Intercept", "v7")


def test_a_dot_in_another_predictor_is_the_means_terms_as_in_glmmtmb():
    frame = model_frame("y ~ 0 + x * b + offset(z) + (1 | a)", table(), predictors={"zero_inflation": "~ . + w"})
    other = frame.predictors["zero_inflation"]
    assert list(other.fixed.terms) == ["x", "b", "w", "x:b"] and other.offset is None
    assert [term.group for term in other.random] == ["a"]


def test_a_factor_takes_levels_or_contrasts():
    names = model_frame("y ~ as.factor(b,['q','p']) + factor(a, contr.sum)", table()).mean.fixed.names
    assert names[1:] == ("as.factor(b, ['q', 'p'])[T.p]", "factor(a, contr.sum)[S.u]", "factor(a, contr.sum)[S.v]")
