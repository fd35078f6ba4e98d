"""A user's derivative rules are taken as they are now, wherever they stand and however they are written."""

import contextlib

import jax
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle

Y = np.random.default_rng(3).normal(3, 1, 36)
UNIT_ERROR = len(Y) ** -0.5


def with_jvp(slope):
    triple = jax.custom_jvp(lambda b: 3 * b)
    triple.defjvp(lambda at, change: (3 * at[0], slope * change[0]))
    return triple


def with_jvps(slope):
    product = jax.custom_jvp(lax.mul)
    product.defjvps(lambda change, *_: slope * change, None)
    return lambda b: product(b, 3.0)


def with_vjp(slope):
    triple = jax.custom_vjp(lambda b: 3 * b)
    triple.defvjp(lambda b: (3 * b, None), lambda _, change: (slope * change,))
    return triple


def as_root(slope):
    return lambda b: lax.custom_root(lambda x: x / 3 - b, 0 * b, lambda *_: 3 * b, lambda _, change: slope * change)


def error_of_a_parameter(triple):
    return jaxmle.fit(lambda b, y: norm.logpdf(y, triple(b)), 0.0, Y).stderr


def error_of_a_predictor(triple):
    fit = jaxmle.fit(lambda p, d: norm.logpdf(d["y"], triple(p["b"])), {"b": jaxmle.predictor("~ 1")}, {"y": Y})
    return fit.table()["stderr"].iloc[0]


def error_of_a_derived_value(triple):
    fit = jaxmle.fit(lambda mean, y: norm.logpdf(y, mean), 0.0, Y)
    return pd.DataFrame(fit.derive(triple))["stderr"].iloc[0] / 9


@pytest.mark.parametrize("rule", [with_jvp, with_jvps, with_vjp, as_root])
@pytest.mark.parametrize("error_of", [error_of_a_parameter, error_of_a_predictor, error_of_a_derived_value])
def test_a_corrected_rule_replaces_a_wrong_one(rule, error_of):
    with contextlib.suppress(jaxmle.FitError):
        error_of(rule(2.5))
    assert_allclose(error_of(rule(3.0)), UNIT_ERROR / 3)


def test_a_reverse_rule_around_a_loop():
    def root_of(a):
        return lax.while_loop(lambda x: abs(x * x - a) > 1e-13, lambda x: (x + a / x) / 2, a + 1)

    root = jax.custom_vjp(root_of)
    root.defvjp(lambda a: (root_of(a),) * 2, lambda x, change: (change / (2 * x),))
    fit = jaxmle.fit(lambda a, y: norm.logpdf(y, root(a)), jaxmle.positive(4.0), Y)
    assert_allclose([fit.params, fit.stderr], [Y.mean() ** 2, 2 * Y.mean() * UNIT_ERROR], rtol=1e-6)
