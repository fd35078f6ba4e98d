"""`compare` tests a pair only if it may be nested."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm

import jaxmle
from jaxmle import distribution, fixed, glm, glmm, lmm, positive

rng = np.random.default_rng(0)
DATA = pd.DataFrame(rng.normal(size=(120, 3)), columns=list("xzw"))
DATA = DATA.assign(g=np.arange(120) // 10, h=np.arange(120) % 7, a=np.tile(["p", "q"], 60), v=rng.uniform(1, 2, 120))
DATA["y"] = DATA.x + DATA.w + rng.normal(size=12)[DATA.g] * (1 + DATA.x) + rng.normal(size=120)
DATA["k"] = rng.negative_binomial(3, 3 / (3 + np.exp(1 + DATA.x / 2 + rng.normal(size=12)[DATA.g] / 2)))


def is_tested(null, full):
    table = jaxmle.compare(null, full)
    last = table.iloc[-1]
    assert table["aic"].notna().all() and last["df"] > 0
    assert np.isnan(last["pvalue"]) == last["note"].removeprefix("refitted by ML; ").startswith("not nested")
    return not np.isnan(last["pvalue"])


@pytest.mark.parametrize(
    ("null", "full", "nested"),
    [
        ("z", "x + w", False),
        ("I(x + w + 1e6)", "x + w", True),
        ("offset(x)", "x + w", True),
        ("offset(z)", "x + w", False),
        ("x", "0 + x + z + w", False),
        ("(1 | g)", "C(g)", False),
        ("x + (1 | h)", "x + (x | g)", False),
        ("x + (0 + z | g)", "x + (x | g)", False),
        ("x + (x || g)", "x + (x | g)", True),
        ("x + (x | g)", "x + z + w + (x || g)", False),
        ("(1 | g / a)", "(0 + a | g)", True),
    ],
)
def test_terms(null, full, nested):
    assert is_tested(*(lmm(f"y ~ {terms}", DATA).fit(reml=False) for terms in (null, full))) == nested


def test_families_links_and_other_predictors():
    poisson = lambda terms, **options: glm(f"k ~ {terms}", DATA, "poisson", **options).fit()
    plain = poisson("x")
    assert is_tested(plain, sized := glm("k ~ x", DATA, "negative_binomial").fit())
    assert is_tested(plain, glmm("k ~ x + (1 | g)", DATA, "poisson").fit())
    assert not is_tested(sized, poisson("x + z + w"))
    assert not is_tested(plain, rooted := poisson("x + a", link="sqrt"))
    assert is_tested(poisson("a"), rooted)
    assert not is_tested(poisson("1", zero_inflation="~ 1"), poisson("x + z"))
    weighted = glm("y ~ x", DATA, var_weights="v").fit()
    assert not is_tested(weighted, glm("y ~ x + w", DATA).fit())
    assert is_tested(weighted, glm("y ~ x", DATA, dispersion="~ log(v)").fit())


def test_distributions():
    null, weibull, lognormal = (distribution(name, DATA.v).fit() for name in ("exponential", "weibull", "lognormal"))
    assert is_tested(null, weibull) and not is_tested(null, lognormal)


def regression(*columns):
    loglik = lambda p, d: norm.logpdf(d["y"], sum(p[k] * d[name] for k, name in enumerate(columns)), 2.0)
    return loglik, np.zeros(len(columns))


def test_a_hand_written_model_must_read_what_the_smaller_does():
    x, z, both = (jaxmle.fit(*regression(*columns), DATA) for columns in ("x", "z", "xw"))
    assert is_tested(x, both) and not is_tested(z, both)
    assert not is_tested(*pickle.loads(pickle.dumps((z, both))))
    stacked = {name: DATA[name].to_numpy().reshape(4, 30) for name in "xzwy"}
    x, z, both = (jaxmle.fit_many(*regression(*columns), stacked) for columns in ("x", "z", "xw"))
    assert is_tested(x, both) and not is_tested(z, both)


def test_hand_written_designs_and_fixed_entries():
    loglik = lambda p, d: norm.logpdf(d["y"], d["X"] @ p, 2.0)
    fit = lambda names, init: jaxmle.fit(loglik, init, {"y": DATA.y, "X": DATA[list(names)].to_numpy()})
    full = fit("xw", np.zeros(2))
    assert is_tested(fit("w", np.zeros(1)), full) and not is_tested(fit("z", np.zeros(1)), full)
    x, z, both = (fit("xzw", fixed(np.zeros(3), np.array(held, bool))) for held in ([0, 1, 1], [1, 0, 1], [0, 1, 0]))
    assert is_tested(x, both) and not is_tested(z, both)


def test_reml_designs_that_differ_inside_the_function():
    def fit(column, slope):
        def loglik(p, d):
            sd = p["sigma"] * jnp.exp(p["slope"] * d["z"])
            return -(((d["y"] - p["b"][0] - p["b"][1] * column(d["x"])) / sd) ** 2) / 2 - jnp.log(sd)

        return jaxmle.fit(loglik, {"b": np.zeros(2), "sigma": positive(1.0), "slope": slope}, DATA, reml="b")

    null = fit(jnp.tanh, fixed(0.0))
    assert is_tested(null, fit(jnp.tanh, 0.0))
    with pytest.raises(ValueError, match="same fixed effects"):
        jaxmle.compare(null, fit(jnp.square, 0.0))


def test_a_nugget_is_tested_against_correlated_residuals():
    data = DATA.assign(t=np.arange(120) % 10)
    nugget = lmm("y ~ x + (1 | h) + ar1(t | g)", data).fit()
    assert is_tested(lmm("y ~ x + (1 | h)", data, residual="ar1(t | g)").fit(), nugget)
    assert not is_tested(lmm("y ~ x", data, residual="cs(t | g)").fit(), nugget)
    assert not is_tested(lmm("y ~ x + (1 | g)", data, residual="ar1(t | g)").fit(), nugget)
