"""A correlation that reaches 1 takes its variance to infinity only where the likelihood asks for that."""

import numpy as np
import pandas as pd
import pytest

from jaxmle import lmm


@pytest.mark.parametrize("options", [{}, {"max_steps": 8}])
def test_a_series_that_is_constant_in_time_has_the_variance_of_a_random_intercept(options):
    frame = pd.DataFrame({"t": np.tile(np.arange(4), 18), "h": np.repeat(np.arange(3), 24)})
    noise = pd.Series(np.random.default_rng(0).normal(size=len(frame)))
    frame["y"] = (
        np.array([1.0, -0.5, 0.2])[frame["h"]] + noise - noise.groupby([frame["t"], frame["h"]]).transform("mean")
    )
    series, plain = lmm("y ~ ar1(t | h)", frame).fit(**options), lmm("y ~ (1 | h)", frame).fit()
    assert series.params["rho"]["h"] == 1 and series.loglik == pytest.approx(plain.loglik, abs=1e-6)
    assert series.params["sd"]["h"] == pytest.approx(plain.params["sd"]["h"], rel=1e-3)
