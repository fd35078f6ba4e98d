"""The quasi families take `var_weights`, as R's `glm` takes `weights`."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle

RATES = pd.DataFrame(
    {
        "rate": [0.12, 0.31, 0.08, 0.45, 0.27, 0.6, 0, 0.52],
        "years": [50, 12.5, 80, 7, 33, 4, 9, 21],
        "x": [0, 1, 0, 2, 1, 3, 1, 2],
    }
)
# glm(rate ~ x, family, weights = years): the coefficients, their errors, the dispersion, the errors of sandwich(), and
# the first row's leverage and its Pearson and deviance residuals.
FROM_R = {
    "quasi_poisson": [
        -2.260504,
        0.729968,
        0.199644,
        0.131758,
        0.695052,
        0.150613,
        0.092259,
        0.299048,
        0.343798,
        0.335672,
    ],
    "quasi_binomial": [
        -2.233603,
        1.064354,
        0.231907,
        0.186194,
        0.737792,
        0.153852,
        0.103611,
        0.318578,
        0.555516,
        0.537495,
    ],
}


@pytest.mark.parametrize("family", FROM_R)
def test_rates_weighted_by_their_exposure(family):
    fit = jaxmle.glm("rate ~ x", RATES, family, var_weights="years").fit()
    first = fit.influence()["leverage"].iloc[0], *fit.residual_table()[["pearson", "deviance"]].iloc[0]
    found = [*fit.coef, *fit.table()["stderr"], fit.sigma**2, *fit.robust().table()["stderr"], *first]
    assert_allclose(found, FROM_R[family], atol=2e-6)


def test_a_stream_and_many_responses_agree():
    parts = jaxmle.stream(lambda: (RATES[:3], RATES[3:]))
    streamed = jaxmle.glm("rate ~ x", parts, "quasi_poisson", var_weights="years").fit()
    many = jaxmle.glm("~ x", RATES, "quasi_poisson", var_weights="years").fit_many([RATES["rate"]] * 2)
    for fit in (streamed, many[1]):
        assert_allclose([*fit.coef, *fit.table()["stderr"]], FROM_R["quasi_poisson"][:4], atol=2e-6)
