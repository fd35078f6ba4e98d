"""Slopes are the derivatives of the predictions, for every function that a formula may hold."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.formula import covariates
from jaxmle.formula.expression import read_expression
from jaxmle.formula.functions import FUNCTIONS, SUMMARIES
from jaxmle.formula.grammar import parse
from jaxmle.formula.slopes import slopes_of
from jaxmle.formula.table import InputTable

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.uniform(0.1, 0.9, 80), "z": rng.uniform(1.1, 2, 80), "g": rng.choice(["a", "b"], 80)})
DATA["y"] = DATA["x"] + rng.normal(size=80)
UFUNCS = [name for name in FUNCTIONS if name.startswith("np.") and isinstance(getattr(np, name[3:]), np.ufunc)]
UNARY = "I as.numeric abs sqrt exp expm1 log log1p log2 log10 logit sin cos tan tanh floor ceiling sign round np.sinc"
OTHERS = """I(-x^3 / z + z^x - x %% 0.3 + (3 * x) %/% z); I(x * (x > 0.5)); log(z, 1 + x); log(base=z, x=x)
    pmin(x, 0.5, z - 1); pmax(2 * x, z); ifelse(g == 'a', x^2, no=log(x)); np.where(x > 0.5, z, x); np.round(x, 1)
    np.clip(x, 0.3, 0.7); np.clip(z, a_min=None, a_max=3 * x); np.interp(x, c(0.2, 0.5, 0.8), c(1, 3, 2))
    np.interp(5 * x, c(0.2, 1.5, 0.8), c(1, 3, 2), period=2); I((x - mean(x))^2 / sd(x)); scale(log(x)); center(x)
    standardize(x); poly(x, 4); poly(x * z, 3, raw=TRUE); bs(x, df=6); bs(x, knots=c(0.5), degree=1, intercept=TRUE)
    bs(x, df=3, degree=0); bs(x, df=4, extrapolation='clip'); ns(x, 3); ns(x^2, 1); cr(x, df=4, constraints='center')
    cr(x, df=3, extrapolation='zero'); cc(x, df=4); cbind(x, z, x^2); I(poly(x=x, degree=2))"""


def assert_differentiated(text):
    variable, step = read_expression(parse(text), InputTable(DATA)), 1e-6
    read = lambda table: InputTable(table).read(DATA.columns)[0]
    with variable.naming_errors():
        variable.value(variable.tree, read(DATA))
    new = DATA.assign(x=np.linspace(0.0213, 0.9767, 80))  # partly beyond the fitted range
    above, below = (variable.evaluate(read(new.assign(x=new["x"] + h)), new.index, False) for h in (step, -step))
    expected = (np.array([*above.values()]) - [*below.values()]) / (2 * step)
    slopes = slopes_of(variable, read(new), "x")
    assert_allclose(0 * expected if slopes is None else [*slopes.values()], expected, 1e-5, 1e-7, err_msg=text)


def test_every_ufunc_of_real_numbers():
    for name in UFUNCS:
        ufunc = getattr(np, name[3:])
        if "d" * ufunc.nin + "->d" in ufunc.types and name not in SUMMARIES:
            unary = "x + 1" if ufunc is np.arccosh else "x"
            for arguments in [unary] if ufunc.nin == 1 else ["3 * x, z", "z, 3 * x"]:
                assert_differentiated(f"{name}({arguments})")


def test_every_other_function():
    for text in [f"{name}(x)" for name in UNARY.split()] + OTHERS.replace("\n", ";").split(";"):
        assert_differentiated(text.strip())


def test_the_product_rule_with_factors_and_an_offset():
    fit = jaxmle.lmm("y ~ g * log(x) + x:poly(x, 2) + z:x + offset(x^3)", DATA).fit()
    new = pd.DataFrame({"g": ["a", "b"], "z": DATA["z"].mean()})
    expected = (fit.predict(new.assign(x=0.4 + 1e-6)) - fit.predict(new.assign(x=0.4 - 1e-6))) / 2e-6
    assert_allclose(fit.slopes("x", "g", at={"x": 0.4}).table()["estimate"], expected, 1e-6)


def test_a_kink_has_the_slope_to_its_right_and_a_cusp_has_none():
    fit = jaxmle.lmm("y ~ pmax(x - 0.5, 0) + abs(x - 0.3) + sqrt(x)", DATA).fit()
    slope = lambda x: fit.slopes("x", at={"x": x}).table()["estimate"]
    assert_allclose([slope(0.3), slope(0.5)], [slope(0.3 + 1e-12), slope(0.5 + 1e-12)])
    with pytest.raises(ValueError, match=r"sqrt\(x\) has no finite slope where x = 0"):
        slope(0.0)


def test_a_slope_in_time_is_per_day():
    data = DATA.assign(when=pd.Timestamp("2030-05-01") + pd.to_timedelta(DATA["x"], "h"))
    by_time, by_hours = (jaxmle.lmm(f"y ~ ns({name}, 3)", data).fit() for name in ("when", "x"))
    expected = 24 * by_hours.slopes("x", at={"x": 0.5}).table()[["estimate", "stderr"]]
    for moment in (pd.Timestamp("2030-05-01 00:30"), "2030-05-01 00:30"):
        assert_allclose(by_time.slopes("when", at={"when": moment}).table()[["estimate", "stderr"]], expected, 1e-6)


def test_columns_that_are_not_copied_come_back_from_the_design(monkeypatch):
    monkeypatch.setattr(covariates, "MOST_COPIED", 10)
    data = DATA.assign(twice=2 * DATA["x"], dose=1.0 * (DATA["g"] == "a"))
    frame = jaxmle.lmm("y ~ dose + x + twice + z", data).frame
    assert [name for name, each in frame.covariates.items() if each.source is frame.mean.fixed] == ["x", "z"]
    for name, each in frame.covariates.items():
        assert_allclose(each.column.values, data[name], 1e-13)
