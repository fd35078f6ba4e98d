"""A field that fades away on the first climb is switched off without a long search along its flat range."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmle import glm, glmm
from jaxmle.regression.integrals.laplace import RegressionLaplace


@pytest.mark.parametrize("kind", ["ar1", "cs", "exp"])
def test_counts_that_vary_too_little_have_no_field(kind, monkeypatch):
    g, t = np.indices((12, 6)).reshape(2, -1)
    data, calls = pd.DataFrame({"g": g, "t": t, "y": 3 + (g + t) % 2}), []
    evaluate = RegressionLaplace.evaluate
    monkeypatch.setattr(
        RegressionLaplace, "evaluate", lambda *given, **named: calls.append(0) or evaluate(*given, **named)
    )
    fit = glmm(f"y ~ {kind}(t | g)", data, "poisson").fit()
    assert fit.status == "boundary"
    assert_allclose(fit.loglik, glm("y ~ 1", data, "poisson").fit().loglik, atol=1e-8)
    assert len(calls) < 90
