"""Dense cross-products give the likelihood of crossed and nested terms that the sparse equations give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmle import lmm
from jaxmle.linalg.symbolic import analyse
from jaxmle.policy import using_policy
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.maximum import observed_response

RNG, ROWS = np.random.default_rng(0), 500
DATA = pd.DataFrame({name: RNG.normal(size=ROWS) for name in ("y", "x", "z")})
DATA = DATA.assign(**{name: RNG.integers(size, size=ROWS) for name, size in {"g": 12, "h": 9, "k": 3, "m": 70}.items()})
DATA = DATA.assign(y=DATA.y + RNG.normal(size=12)[DATA.g] + RNG.normal(size=3)[DATA.k], w=RNG.uniform(1, 3, ROWS))


def equations(terms, scale=1.0):
    """A model's equations, with coordinates away from the maximum and the prior there."""
    fit = lmm(f"y ~ x + {terms}", DATA, **{"known_variance" if "csh" in terms else "var_weights": "w"}).fit()
    model, maximum = fit.model, fit._solution
    source = LinearSolver(model, fit._estimator.options).surface(observed_response(model))[0].member(0).source
    z = scale * (0.5 + 0.3 * np.cos(np.arange(len(maximum.z) - 2 - model.is_relative)))
    return source, z, Prior.at(model.covariances, z, maximum.axes)


@pytest.mark.parametrize(
    "terms",
    [
        "(1 | g) + (1 | h)",
        "(1 + x | g) + (1 + x + z || h) + (1 | k)",
        "(1 | k) + (1 + z | m)",  # The first block has too many levels to be formed.
        "(1 | k / m)",
        "csh(k | g) + (1 | h)",  # Its root is curved in the coordinates.
        "(1 + x | m) + csh(k | h)",
    ],
)
def test_the_derivatives_are_those_of_the_sparse_equations(terms):
    source, z, prior = equations(terms)
    dense, plain = source._dense.expand(prior), source.solve(z, prior).expansion()
    weights = np.cov(DATA[["y", "x", "w"]].T) + 0.2
    for found, expected in [
        *zip(dense[:4], plain[:4], strict=True),
        (dense.curvature(weights), plain.curvature(weights)),
    ]:
        assert_allclose(found, expected, atol=1e-10 * abs(expected).max())


def test_effects_that_dwarf_the_residuals_are_left_to_the_sparse_equations():
    source, z, prior = equations("(1 | g) + (1 | h)", 1e5)
    assert source._dense.expand(prior) is None
    assert_allclose(source.expand(z, prior).gram, source.solve(z, prior).expansion().gram, rtol=0)


@pytest.mark.parametrize("spread", [30, 300, 1e4])
def test_fits_agree_on_both_sides_of_that_limit(spread):
    model = lmm("y ~ x + (1 | g) + (1 + x | h)", DATA.assign(y=DATA.y + spread * np.sin(DATA.g) + np.cos(DATA.h)))
    with using_policy(cross_products=0):
        expected = model.fit()
    fit = model.fit()
    assert fit.status == expected.status
    assert_allclose(fit.loglik, expected.loglik, atol=1e-7)
    assert_allclose(fit.table()["stderr"][:2], expected.table()["stderr"][:2], rtol=1e-6)


@pytest.mark.parametrize(("hubs", "first"), [(0, range(0)), (3, range(0)), (90, range(120))])
def test_large_independent_blocks_stay_out_of_the_border(hubs, first):
    width = 4 if first else 40
    group = np.r_[np.arange(120) // width, np.full(hubs, -1)]
    plan = analyse(*np.nonzero((group[:, None] == group) | (group < 0)), len(group), first=first)
    assert plan.border == hubs
    assert plan.batches[0].width == width
