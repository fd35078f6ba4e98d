"""A maximum on a kink, among the points that meet `equal` or `nonnegative`, against linear and quadratic programs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize

import jaxmle

RNG = np.random.default_rng(1)
X = np.c_[np.ones(31), RNG.normal(size=(31, 2))]
RESPONSES = X @ [1.0, -0.7, 0.8] + RNG.standard_t(3, (2, 31))


def absolute(b, y):
    return -abs(y - X @ b)


def least_absolute(y):
    """Slopes that are not negative, with each residual split into two parts that are not."""
    rows = np.c_[X, np.eye(31), -np.eye(31)]
    return linprog(np.r_[np.zeros(3), np.ones(62)], A_eq=rows, b_eq=y, bounds=[(None, None)] + [(0, None)] * 64)


def test_median_regression_with_slopes_that_are_not_negative():
    fits = jaxmle.fit_many(absolute, np.full(3, 0.1), RESPONSES, nonnegative=lambda b: b[1:])
    alone = jaxmle.fit(absolute, np.full(3, 0.1), RESPONSES[0], nonnegative=lambda b: b[1:])
    programs = list(map(least_absolute, RESPONSES))
    assert [alone.status, *fits.status] == ["kink"] * 3 and np.isnan(alone.stderr).all()
    assert_allclose([alone.loglik, *fits.loglik], [-programs[k].fun for k in (0, 0, 1)], rtol=1e-8)
    assert_allclose(fits.params, [program.x[:3] for program in programs], atol=1e-6)
    assert "no standard error" in alone.summary()


@pytest.mark.parametrize("weight", [8.0, 25.0])
def test_a_lasso_whose_coefficients_sum_to_zero(weight):
    design = np.random.default_rng(2).normal(size=(40, 4))
    y = design @ [1, -1, 0, 0] + np.random.default_rng(3).normal(size=40)
    squares = lambda b, y: -((y - design @ b) ** 2) / 2
    fit = jaxmle.fit(squares, np.full(4, 0.1), y, penalty=lambda b: weight * abs(b).sum(), equal=lambda b: b.sum())
    parts = minimize(
        lambda u: weight * u.sum() - squares(u[:4] - u[4:], y).sum(),
        np.zeros(8),
        method="SLSQP",
        bounds=[(0, None)] * 8,
        constraints={"type": "eq", "fun": lambda u: u[:4].sum() - u[4:].sum()},
        tol=1e-13,
    ).x
    assert fit.status == "kink"
    assert_allclose(fit.params, parts[:4] - parts[4:], atol=1e-5)
