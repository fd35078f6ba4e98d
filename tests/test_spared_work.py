"""Awkward fits that could waste steps, checked by counting the work and not by timing it."""

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jax.scipy.stats import norm

import jaxmle
from jaxmle.covariances import precision
from jaxmle.objective.joint import Joint


def test_a_head_start_by_quadrature_takes_few_hessians(monkeypatch):
    def graded(p, y):
        above = sigmoid(p["a"][:, None] * (p["theta"][:, None, None] - p["b"]))
        above = jnp.pad(above, [(0, 0), (0, 0), (1, 1)], constant_values=[(0, 0), (0, 0), (1, 0)])
        chances = jnp.take_along_axis(-jnp.diff(above), y[..., None], 2)
        return jnp.log(chances).sum((1, 2)) + norm.logpdf(p["theta"])

    rng, cuts = np.random.default_rng(0), np.linspace(-1, 1.5, 3)
    scores = rng.normal(size=(300, 1)) + rng.logistic(size=(300, 4)) / [3.5, 3, 1.5, 1]
    start = {"a": jaxmle.positive(np.ones(4)), "b": jaxmle.ordered(np.tile([-2.0, 0, 2], (4, 1)))}
    calls, bend = [], Joint.bend
    monkeypatch.setattr(Joint, "bend", lambda *arguments: calls.append(1) or bend(*arguments))
    fit = jaxmle.fit(graded, start | {"theta": jaxmle.latent(np.zeros(300))}, np.digitize(scores, cuts), quadrature=7)
    assert fit.status == "interior" and len(calls) <= 12


def test_a_precision_computes_its_curvature_once_for_the_same_weights():
    calls = []
    curvature = precision._remembering(lambda weights: calls.append(1) or np.outer(weights, weights))
    for weights in [1.0, 2.0], [1.0, 2.0], [1.0, 3.0]:
        np.testing.assert_array_equal(curvature(np.array(weights)), np.outer(weights, weights))
    assert len(calls) == 2
