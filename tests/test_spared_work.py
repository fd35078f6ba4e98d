"""Awkward fits that could waste steps, checked by counting the work and not by timing it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid
from jax.scipy.stats import norm

import jaxmle
from jaxmle.covariances import precision
from jaxmle.objective.joint import Joint
from jaxmle.policy import using_policy
from jaxmle.running import runner


def test_datasets_without_a_maximum_move_to_a_compiled_loop(monkeypatch):
    def logistic(p, d):
        eta = p["a"] + p["b"] * d["x"]
        return d["y"] * eta - jnp.logaddexp(0, eta)

    def fits():
        with pytest.warns(UserWarning, match="1 of 4 datasets"):
            return jaxmle.fit_many(logistic, {"a": 0.0, "b": 0.0}, {"x": x, "y": y})

    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 30))
    y = 1.0 * (x + rng.logistic(size=x.shape) * [[1], [1], [0], [1]] > 0)  # The third is separated.
    climbs, climb_each = [], runner.climb_each
    monkeypatch.setattr(runner, "climb_each", lambda *arguments: climbs.append(1) or climb_each(*arguments))
    with using_policy(loop_cost=20 * runner.ROUND_COST, straggling_rounds=20):
        switched = fits()
    assert len(climbs) == 1
    with using_policy(loop_cost=10**18):
        on_host = fits()
    assert len(climbs) > 2
    assert list(switched.status) == list(on_host.status) == ["interior", "interior", "unbounded", "interior"]
    np.testing.assert_allclose(switched.params["b"], on_host.params["b"])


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
