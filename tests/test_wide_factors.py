"""A fixed factor kept sparse gives what its dense columns give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"f": rng.integers(25, size=600), "h": rng.integers(14, size=600), "g": rng.integers(30, size=600)})
DATA = DATA.assign(x=rng.normal(size=600), of_f=rng.normal(size=25)[DATA.f], a=rng.choice(list("pq"), 600))
ETA = 1 + 0.3 * DATA.x + rng.normal(0, 0.3, 25)[DATA.f] + rng.normal(0, 0.4, 30)[DATA.g]
DATA = DATA.assign(y=ETA + rng.normal(size=600), count=rng.negative_binomial(4, 4 / (4 + np.exp(ETA))))
MODELS = {
    "lm": (lambda d: jaxmle.lmm("y ~ x + a + C(f) + C(h)", d), {}),
    "lmm": (lambda d: jaxmle.lmm("y ~ x + a + C(f) + (1 | g)", d), {}),
    "lmm by ML": (lambda d: jaxmle.lmm("y ~ a + x * C(f) + (1 | g)", d), {"reml": False}),
    "aliased": (lambda d: jaxmle.glm("count ~ x + a + C(f) + of_f", d, "poisson"), {}),
    "size": (lambda d: jaxmle.glm("count ~ x + a + C(f) + C(h)", d, "negative_binomial"), {}),
    "quasi": (lambda d: jaxmle.glm("count ~ x + a + C(f)", d, "quasi_poisson"), {}),
    "glmm": (lambda d: jaxmle.glmm("count ~ x + a + C(f) + (1 | g)", d, "poisson"), {}),
    "glmm by REML": (lambda d: jaxmle.glmm("count ~ x + a + C(f) + (1 | g)", d, "poisson"), {"reml": True}),
}


@pytest.fixture
def go_sparse(set_policy):
    return lambda: set_policy(wide_columns=10, dense_design_work=10)


@pytest.mark.parametrize("name", MODELS)
def test_equals_the_dense_fit(name, go_sparse):
    build, options = MODELS[name]
    dense = build(DATA).fit(**options)
    go_sparse()
    wide = build(DATA).fit(**options)
    assert wide.model.wide_blocks and not dense.model.wide_blocks
    assert_allclose([wide.loglik, wide.aic], [dense.loglik, dense.aic], rtol=1e-8)
    assert_allclose(wide.coef, dense.coef, atol=1e-5)
    reports = [
        lambda fit: fit.table()["stderr"],
        lambda fit: fit.anova()[["statistic", "df"]],
        lambda fit: fit.means("a").table()[["estimate", "stderr"]],
        lambda fit: fit.predict(DATA[:5], interval="confidence"),
        lambda fit: fit.confint(names="x"),
    ]
    reports += [] if "glmm" in name else [lambda fit: fit.robust(DATA.g).table()["stderr"]]
    for report in reports:  # Laplace's determinant is curved in the levels, which the sparse errors leave out.
        assert_allclose(report(wide), report(dense), rtol=0.01 if "glmm" in name else 1e-4)
    assert wide.summary()


def test_a_level_without_events_is_named(go_sparse):
    go_sparse()
    with pytest.raises(jaxmle.FitError, match=r"C\(f\)\[T.7\]"):
        jaxmle.glm("count ~ x + C(f)", DATA.assign(count=DATA["count"] * (DATA.f != 7)), "poisson").fit()


def test_many_responses(go_sparse):
    Y = rng.poisson(np.exp(ETA), (3, 600))
    dense = jaxmle.glm("count ~ x + C(f)", DATA, "poisson").fit_many(Y)
    go_sparse()
    assert_allclose(jaxmle.glm("count ~ x + C(f)", DATA, "poisson").fit_many(Y).table(), dense.table(), atol=1e-5)


def test_firth_names_a_factor_that_is_too_wide(set_policy):
    set_policy(dense_design_work=0)
    data = {"y": np.arange(600) % 2, "store": [f"s{k // 4:03}" for k in range(600)]}
    with pytest.raises(ValueError, match=r"factor of store\S* has too many levels"):
        jaxmle.glm("y ~ store", data, "binomial").fit(firth=True)


@pytest.mark.parametrize("terms", ["C(f) * stamp", "C(f) + C(f):stamp + (1 | g)", "0 + C(f) + C(f):stamp + C(h)"])
def test_slopes_by_level_in_a_time_stamp_equal_the_dense_ones(terms, go_sparse):
    data = DATA.assign(stamp=1.7e9 + 1e7 * DATA.of_f + 1e3 * DATA.x)
    dense = jaxmle.lmm(f"y ~ {terms} + a", data).fit()
    go_sparse()
    wide = jaxmle.lmm(f"y ~ {terms} + a", data).fit()
    assert wide.model.frame.mean.fixed.origins
    assert_allclose(wide.loglik, dense.loglik, rtol=1e-8)
    for report in (
        lambda fit: fit.table()[["estimate", "stderr"]],
        lambda fit: fit.anova()[["statistic", "df"]],
        lambda fit: fit.predict(data[:5], interval="confidence"),
        lambda fit: fit.means("a").table()[["estimate", "stderr"]],
        lambda fit: fit.robust(DATA.g).table()["stderr"],
    ):
        assert_allclose(report(wide), report(dense), rtol=1e-4)


def test_thousands_of_intercepts_are_tested_alike_from_any_origin():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(8000) % 1500, "stamp": 1.7e9 + rng.random(8000), "y": rng.normal(size=8000)})
    far, near = (jaxmle.lmm(f"y ~ factor(g) * {time}", data).fit().anova() for time in ("stamp", "I(stamp - 1.7e9)"))
    assert_allclose(far["statistic"], near["statistic"], rtol=1e-5)


def test_a_time_stamp_whose_origin_matters_to_other_terms_asks_for_a_nearer_one(go_sparse):
    go_sparse()
    with pytest.raises(ValueError, match=r"stamp has a slope for each of very many levels.*origin"):
        jaxmle.lmm("y ~ (a + C(f)) * stamp", DATA.assign(stamp=1.7e9 + DATA.x))
