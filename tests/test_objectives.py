"""The regression's gradients and Hessians, which are written by hand, against differences away from the maximum."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from lmm_oracle import messy_data
from numpy.testing import assert_allclose
from scipy import sparse

import jaxmle
from jaxmle import glmm, lmm, positive, predictor
from jaxmle.regression.solve import own_response
from jaxmle.tracing.settings import double_precision

DATA = messy_data()
DATA = DATA.assign(count=np.random.default_rng(0).poisson(np.exp(DATA.y / 4)), t=DATA.groupby("cls").cumcount())
CHAIN = sparse.diags_array([-0.4, 1, -0.4], offsets=[-1, 0, 1], shape=(30, 30))
KNOWN = pd.DataFrame(np.linalg.inv(CHAIN.toarray()))


def nonlinear():
    loglik = lambda p, d: norm.logpdf(d["y"], p["a"] + p["rate"] * jnp.exp(p["b"] / 4) * d["x"], p["s"])
    init = {
        "a": predictor("~ (1 | cls)", 3.0),
        "b": predictor("~ 0 + (1 | item)"),
        "rate": jaxmle.bounded(1.0, 0, 3),
        "s": positive(1.0),
    }
    return jaxmle.fit(loglik, init, DATA)


FITS = {
    "one factor": lambda: lmm("y ~ x + (1 + z | cls)", DATA, var_weights="w").fit(),
    "crossed": lambda: lmm("y ~ x + (1 + z | cls) + (1 + z || rater) + (1 | school)", DATA).fit(reml=False),
    "residuals": lambda: lmm("y ~ x + (1 | rater)", DATA, residual="ar1(t | cls)", dispersion="~ z").fit(),
    "field": lambda: lmm("y ~ x + exp(t | 1) + (1 | cls)", DATA, known_precision={"cls": (CHAIN, range(30))}).fit(
        reml=False
    ),
    "size": lambda: glmm("count ~ x + (1 + z | cls)", DATA, "negative_binomial", zero_inflation="~ 1").fit(),
    "two predictors": lambda: glmm("y ~ x + (1 | cls)", DATA, "student_t", dispersion="~ z + (1 | item)").fit(
        reml=True
    ),
    "structured": lambda: glmm("count ~ x + ar1(t | cls) + (1 | cls)", DATA, "poisson", known_cov={"cls": KNOWN}).fit(),
    "nodes": lambda: glmm("count ~ x + (1 | cls)", DATA, "negative_binomial_1").fit(quadrature=3),
    "nonlinear": nonlinear,
}


@pytest.mark.parametrize("name", FITS)
def test_derivatives_are_exact(name):
    fit = FITS[name]()
    with double_precision():
        objectives, start = fit._estimator.surface(own_response(fit.model))
        z = np.where(fit._maximum.side == 0, fit._maximum.z, start[0]).clip(-3, None)[
            getattr(fit._estimator, "free", slice(None))
        ]
        objective, z = objectives.member(0), z + 0.05 * np.cos(np.arange(len(z)))
        point = objective.evaluate(z, objective.first_aux(z, fit._maximum.axes))
        above, below = (
            [objective.evaluate(z + step, point.aux) for step in sign * 1e-5 * np.eye(len(z))] for sign in (1, -1)
        )
    for k, exact in enumerate((point.gradient, point.hessian)):
        differences = [(high[k] - low[k]) / 2e-5 for high, low in zip(above, below, strict=True)]
        assert_allclose(exact, differences, rtol=1e-5, atol=1e-6 * abs(exact).max())
