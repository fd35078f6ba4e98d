"""Every route's value, gradient and Hessian, written by hand, against JAX's derivatives of `fit.objective`."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from lmm_oracle import messy_data
from numpy.testing import assert_allclose
from scipy import sparse

import jaxmle
from jaxmle import glm, glmm, lmm, positive, predictor
from jaxmle.objective.derivatives import MissingDerivativeError
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.effects.design_blocks import Indexed
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.linear.crossed import Crossing
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.maximum import Method, observed_response
from jaxmle.regression.specification import Specification
from jaxmle.tracing.settings import double_precision

DATA = messy_data()
DATA = DATA.assign(count=np.random.default_rng(0).poisson(np.exp(DATA.y / 4)), t=DATA.groupby("cls").cumcount())
CHAIN = sparse.diags_array([-0.4, 1, -0.4], offsets=[-1, 0, 1], shape=(30, 30))
KNOWN = pd.DataFrame(np.linalg.inv(CHAIN.toarray()))
QUICK = {"xla_backend_optimization_level": 0}  # Each program runs once.


def nonlinear():
    loglik = lambda p, d: norm.logpdf(d["y"], p["a"] + p["rate"] * jnp.exp(p["b"] / 4) * d["x"], p["s"])
    init = {
        "a": predictor("~ (1 | cls)", 3.0),
        "b": predictor("~ 0 + (1 | item)"),
        "rate": jaxmle.bounded(1.0, 0, 3),
        "s": positive(1.0),
    }
    return jaxmle.fit(loglik, init, DATA, reml="a")


# Each model, with the routes that can fit it. A linear route goes by the class of its source.
MODELS = {
    "one factor": (
        lambda: lmm("y ~ x + (1 + z | cls)", DATA, var_weights="w").fit(),
        "Reduced Equations RegressionLaplace",
    ),
    "crossed": (
        lambda: lmm("y ~ x + (1 | cls) + (1 | rater)", DATA).fit(reml=False),
        "CrossedEquations Equations RegressionLaplace",
    ),
    "residuals": (
        lambda: lmm("y ~ x + (1 + z || rater)", DATA, residual="ar1(t | cls)", dispersion="~ z").fit(),
        "Equations",
    ),
    "field": (
        lambda: lmm("y ~ x + exp(t | 1) + (1 | cls)", DATA, known_precision={"cls": (CHAIN, range(30))}).fit(
            reml=False
        ),
        "Equations RegressionLaplace",
    ),
    "rows": (lambda: glm("count ~ x", DATA, "negative_binomial", zero_inflation="~ 1").fit(), "IndependentLoglik"),
    "structured": (
        lambda: glmm("count ~ x + ar1(t | cls) + (1 | cls)", DATA, "poisson", known_cov={"cls": KNOWN}).fit(),
        "RegressionLaplace",
    ),
    "nodes": (lambda: glmm("count ~ x + (1 + z | cls)", DATA, "poisson").fit(quadrature=2), "RegressionQuadrature"),
    "nodes in two predictors": (
        lambda: glmm("y ~ x + (1 | cls)", DATA, "gaussian", dispersion="~ z + (1 | cls)").fit(quadrature=3),
        "RegressionQuadrature",
    ),
    "nonlinear": (nonlinear, "RegressionLaplace"),
}


def linear_route(model, method, name):
    """The objective of an `lmm` in all its coordinates, by a route that may not be the usual one."""
    solver = LinearSolver(model, method)
    vars(solver.design)["crossing"] = Crossing(solver.design.blocks) if name == "CrossedEquations" else None
    with mock.patch.object(Specification, "is_reducible", name == "Reduced"):
        objective = solver.surface(observed_response(model))[0].member(0)
    assert type(objective.source).__name__ == name
    return objective, solver._constant


def general_route(model, method, name):
    solver = GeneralSolver(model, method)
    objective = solver.surface(observed_response(model))[0].member(0)
    assert type(objective).__name__ == name
    return objective, solver.reml_constant


@pytest.mark.parametrize("name", MODELS)
def test_each_route_has_the_derivatives_of_the_objective(name):
    make, routes = MODELS[name]
    fit = make()
    model, maximum = fit.model, fit._solution
    method = fit._estimator.options.by_rule(1 if maximum.nodes is None else int(maximum.nodes))
    free = np.setdiff1d(np.arange(len(maximum.z)), [k for each in method.reml for k in model.spans.coefficients[each]])
    z = np.where(maximum.side == 0, maximum.z, 0).clip(-3, 3) + 0.05 * np.cos(np.arange(len(maximum.z)))

    def by_autodiff(coordinates):
        values = Parameters(model).tabled(jnp.asarray(z).at[free].set(coordinates), maximum.axes)
        return fit.objective(dict(zip(fit.cov.index, values, strict=True)))

    def slope(coordinates):
        value, gradient = jax.value_and_grad(by_autodiff)(coordinates)
        return gradient, (value, gradient)

    with double_precision():
        hessian, (value, gradient) = jax.jit(jax.jacfwd(slope, has_aux=True), compiler_options=QUICK)(z[free])
        assert abs(gradient).max() > 0.1
        for route in routes.split():
            if route in ("Reduced", "CrossedEquations", "Equations"):
                point, constant = _linear_point(model, method, route, z, free, maximum.axes)
            else:
                point, constant = _general_point(model, method, route, z, free, maximum.axes)
            assert_allclose(point[0] + constant, value, rtol=1e-10, err_msg=route)
            assert_allclose(point[1], gradient, atol=1e-8 * abs(gradient).max(), err_msg=route)
            assert_allclose(point[2], hessian, atol=1e-8 * abs(hessian).max(), err_msg=route)


def _linear_point(model, method, route, z, free, axes):
    """REML does not depend on the coefficients once they are at their best, where they are profiled out."""
    objective, constant = linear_route(model, method, route)
    point = objective.evaluate(z, objective.first_aux(z, axes))
    if not method.reml:
        return point, constant
    fixed = np.setdiff1d(np.arange(len(z)), free)
    z = z.copy()
    z[fixed] -= np.linalg.solve(point.hessian[np.ix_(fixed, fixed)], point.gradient[fixed])
    value, gradient, hessian, _ = objective.evaluate(z, point.aux)
    return (value, gradient[free], np.linalg.inv(np.linalg.inv(hessian)[np.ix_(free, free)])), constant


def _general_point(model, method, route, z, free, axes):
    """Laplace's method is exact for an `lmm`. Its roots are not relative to sigma, so those take the chain rule."""
    objective, constant = general_route(replace(model, is_linear=False), method, route)
    is_relative = np.isin(free, model.spans.theta) & model.is_relative
    sigma = np.searchsorted(free, model.spans.scalars.start)
    absolute = lambda z: jnp.where(is_relative, z * jnp.exp(z[sigma]), z) if is_relative.any() else z
    at = np.asarray(absolute(z[free]))
    value, gradient, hessian, _ = objective.evaluate(at, objective.first_aux(at, axes))
    if not is_relative.any():
        return (value, gradient, hessian), constant
    first, second = jax.jit(lambda z: (jax.jacfwd(absolute)(z), jax.hessian(absolute)(z)))(z[free])
    return (value, gradient @ first, first.T @ hessian @ first + np.tensordot(gradient, second, 1)), constant


def test_a_derivative_that_was_not_computed_is_no_zero():
    model = glmm("y ~ x + (1 | cls)", DATA, "normal")
    with double_precision():
        rows = GeneralSolver(model, Method()).observed_rows
        etas = rows.predictors(np.ones(model.spans.size))
        found = rows.derivatives(etas, [(0,), (0, 0, 0)])
        assert found.get((0, 0, 0), "zero") == "zero"  # The normal density is quadratic in its mean.
        assert found.get((0,)).shape == (len(DATA),)
        for ask in (lambda: found.get((0, 0), 0.0), lambda: found[1,], lambda: rows.totals(found, model.spans.size)):
            with pytest.raises(MissingDerivativeError):
                ask()
        with pytest.raises(MissingDerivativeError, match=r"\(1, 1, 1\)"):
            rows.derivatives(etas, [(1, 1, 1)])


def test_laplace_refuses_rows_without_their_higher_derivatives():
    model = glmm("count ~ x + (1 | cls)", DATA, "poisson")
    with double_precision():
        objective, _ = general_route(model, Method(), "RegressionLaplace")
        objective, z = replace(objective, rows=replace(objective.rows, higher=())), np.ones(3)
        with pytest.raises(MissingDerivativeError):
            objective.evaluate(z, objective.first_aux(z, np.eye(1)))


def test_a_large_design_of_several_effects_multiplies_as_its_dense_form():
    rng = np.random.default_rng(0)
    index, values = rng.integers(7, size=(3, 4000)), rng.normal(size=(3, 4000))
    dense = sum(value[:, None] * np.eye(7)[column] for column, value in zip(index, values, strict=True))
    entries, rows, matrix = rng.normal(size=(2, 7)), rng.normal(size=(2, 4000)), Indexed(index, values, 7)
    np.testing.assert_allclose(matrix.gather(entries), entries @ dense.T, atol=1e-12)
    np.testing.assert_allclose(matrix.scatter(rows), rows @ dense)
