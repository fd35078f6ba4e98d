"""The objectives of batches: their derivatives against other routes, on the host and under a trace."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmle import glmm
from jaxmle.batched.laplace import ScalarLevels, evaluate_laplace
from jaxmle.batched.members import BatchMembers, MemberDesign
from jaxmle.batched.pooled import PooledGaussian, PooledLevels, level_classes
from jaxmle.batched.rows import RowBatch
from jaxmle.covariances.unstructured import Triangles
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.integrals.laplace import aux_at_zero
from jaxmle.regression.maximum import Method, observed_response
from jaxmle.tracing.settings import double_precision


@pytest.mark.parametrize("span", [0.5, 5, 25])
def test_a_few_nodes_stand_for_all_the_eigenvalues(span):
    roots = np.exp(np.random.default_rng(0).uniform(-span, 0, 2000) / 2)
    nodes, shares = level_classes(roots[None, :, None])
    assert len(shares) < 10 + 7 * span
    for variance in (1e-3, 1.0, 1e5):
        assert_allclose(1 / (1 + variance * nodes[0, 0] ** 2) @ shares, 1 / (1 + variance * roots**2), 1e-8, 1e-13)


@pytest.mark.parametrize("reml, dropped", [(True, 0), (False, 2)])
def test_a_pooled_hessian_is_that_of_its_value_and_can_be_traced(reml, dropped):
    rng = np.random.default_rng(0)
    C, left = rng.normal(size=(3, 2, 6, 5)), rng.normal(size=(3, 20, 5))
    products = (C[:, :, None, :, :, None] * C[:, None, :, :, None]).reshape(3, -1, 25)
    levels = PooledLevels(rng.normal(size=(2, 2, 1, 6)), np.ones((1, 6)), products, left.mT @ left, None, dropped)
    objective, z = (
        PooledGaussian(levels, Triangles(((2,),)), np.ones(3), np.full(3, 28.0), reml),
        rng.normal(size=(3, 3)),
    )
    aux, direction = objective.first_aux(z, np.tile(np.eye(2)[..., None], 3)), rng.normal(size=(3, 3))
    with double_precision():
        evaluate = lambda z: objective.evaluate(np.arange(3), z, aux)
        point, up, down = (evaluate(z + step * direction) for step in (0, 1e-5, -1e-5))
        assert jax.eval_shape(evaluate, z).hessian.shape == (3, 3, 3)
    assert_allclose((point.gradient * direction).sum(0), (up.value - down.value) / 2e-5, 1e-6)
    assert_allclose((point.hessian * direction).sum(1), (up.gradient - down.gradient) / 2e-5, 1e-6)


def test_batched_laplace_is_the_single_one_and_can_be_traced():
    rng, g = np.random.default_rng(0), np.arange(60) % 8
    data = pd.DataFrame({"y": rng.poisson(2, 60), "x": rng.normal(size=60), "s": rng.uniform(1, 2, 60), "g": g})
    model = glmm("y ~ x + (0 + s | g)", data, "negative_binomial")
    z, axes, members = rng.normal(0.5, 0.3, (4, 2)), np.full((1, 1, 2), 0.7), np.arange(2)
    with double_precision():
        solver = GeneralSolver(model, Method())
        single = solver.surface(observed_response(model))[0].member(0)
        expected = single.evaluate(z[:, 1], single.first_aux(z[:, 1], axes[..., 1]))
        batch = RowBatch.of(
            solver.observed_rows, BatchMembers({"mean": MemberDesign.same(model.frame.mean.fixed.matrix, 2)})
        )
        levels = ScalarLevels(0, g[None], 8, model.effects[0].columns)
        evaluate = lambda z: evaluate_laplace(levels, batch, members, z, aux_at_zero(z, axes, 8))
        assert jax.eval_shape(evaluate, z).hessian.shape == (4, 4, 2)
        for found, wanted in zip(evaluate(z)[:3], expected[:3], strict=True):
            assert_allclose(found[..., 1], wanted, 1e-7)
