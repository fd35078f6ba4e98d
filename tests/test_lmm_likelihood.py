"""The profiled likelihood and its derivatives against dense matrices, for every way that factors combine."""

import jax
import lmm_oracle as oracle
import numpy as np
import pytest
from jaxmle.models.lmm.likelihood import profiled_loglik
from jaxmle.numerics.inverse import invert

import jaxmle
from jaxmle.numerics import blocked
from jaxmle.tracing.settings import double_precision

DATA = oracle.messy_data()


@pytest.mark.parametrize(
    ("formula", "by_pairs"),
    [
        ("y ~ x + arm + (x + z | cls)", False),
        ("y ~ x + (1 | cls) + (z | school) + (1 | district)", False),
        ("y ~ x + (z | cls) + (1 | school) + (z | rater) + (1 | item)", True),
        ("y ~ 0 + (1 | rater) + (1 | item)", False),
    ],
)
def test_value_and_derivatives(formula, by_pairs, monkeypatch):
    if by_pairs:
        monkeypatch.setattr(blocked, "_PAIR_COST", 1e-3)
    model = jaxmle.lmm(formula, DATA, var_weights="w")
    reduction, layout = model.reduction, model.reduction.layout
    assert all((tier.pairs is not None) == by_pairs for tier in reduction.tiers)
    responses = reduction.responses(model.frame.response[None])
    terms = [(term.codes, term.design.matrix) for factor in reduction.factors for term in factor.terms]

    def dense(theta, reml):
        root = layout.root(theta, np.eye(layout.size))
        V = oracle.covariance(terms, [(root @ root.T)[s, s] for s in layout.term_spans], np.diag(1 / model.weights))
        y = model.frame.response / responses.scale[0]
        return oracle.profiled_loglik(model.frame.mean.fixed.matrix, y, V, reml) - np.log(model.weights).sum() / 2

    rng, count = np.random.default_rng(0), len(layout.entries[0])
    singular = np.isin(layout.entries[1], [span.start for span in layout.term_spans if span.stop - span.start > 1])
    evaluate, steps = jax.jit(profiled_loglik), 1e-5 * np.eye(count)
    for scale, reml in [(1.0, True), (1.0, False), (singular, True), (0.0, True), (1e-7, False)]:
        theta = scale * rng.normal(size=count)
        data = reduction.reduced(responses.fronts[0], responses.side[0], responses.corner[0], reml)
        with double_precision():
            value, gradient, hessian, _ = jax.device_get(evaluate(theta, data))
            bends = [np.subtract(evaluate(theta + h, data)[1], evaluate(theta - h, data)[1]) / 2e-5 for h in steps]
        slopes = [(dense(theta + h, reml) - dense(theta - h, reml)) / 2e-5 for h in steps]
        np.testing.assert_allclose(value, dense(theta, reml), rtol=1e-12)
        np.testing.assert_allclose(gradient, slopes, atol=1e-6)
        np.testing.assert_allclose(hessian, bends, rtol=1e-6, atol=1e-5)


def test_nested_factors_stay_sparse_in_any_order():
    reduction = jaxmle.lmm("y ~ (1 | district) + (1 | rater) + (1 | cls) + (z | school)", DATA).reduction
    assert [factor.name for factor in reduction.factors] == ["cls", "school", "district", "rater"]
    assert reduction.matrix.remainder.border.shape == (7, 7)


def test_too_many_crossed_effects_are_refused():
    rows = np.arange(30_000)
    frame = {"y": np.sin(rows), "user": rows % 9_001, "film": rows % 7_001}
    with pytest.raises(ValueError, match=r"'film'.*7,001.*6,000"):
        jaxmle.lmm("y ~ 1 + (1 | user) + (1 | film)", frame)


def test_too_dense_a_crossing_is_refused(monkeypatch):
    monkeypatch.setattr(blocked, "MAX_ENTRIES", 50)
    with pytest.raises(ValueError, match="too dense"):
        jaxmle.lmm("y ~ 1 + (1 | cls) + (1 | rater)", DATA)


def test_large_inverse():
    columns = np.random.default_rng(0).normal(size=(345, 400))
    matrix = columns @ columns.T
    with double_precision():
        (logdet, inverse), (indefinite, _) = jax.device_get([jax.jit(invert)(m) for m in (matrix, matrix - 50)])
    np.testing.assert_allclose(logdet, np.linalg.slogdet(matrix)[1], rtol=1e-12)
    np.testing.assert_allclose(inverse @ matrix, np.eye(345), atol=1e-11)
    assert np.isnan(indefinite)
