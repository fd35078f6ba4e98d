"""A fixed factor that stays sparse gives the influence, sandwich and effects that its dense design gives."""

import numpy as np
import pytest
from fit_kinds import table
from numpy.testing import assert_allclose

from jaxmle import glm, lmm
from jaxmle.policy import using_policy

DATA = table(3)


def dense_and_sparse(build, report):
    dense = report(build().fit())
    with using_policy(wide_columns=3, dense_design_work=0):
        model = build()
        assert model.wide_blocks
        return dense, report(model.fit())


@pytest.mark.parametrize(
    "build",
    [
        lambda: lmm("y ~ x + C(h)", DATA, var_weights="w"),
        lambda: lmm("y ~ x + C(h) + (1 | g)", DATA),
        lambda: glm("count ~ x + C(h)", DATA, "quasi_poisson"),
        lambda: glm("w ~ x + C(t)", DATA, "multinomial"),
    ],
)
def test_influence_counts_the_change_in_a_rows_own_level(build):
    assert_allclose(*dense_and_sparse(build, lambda fit: fit.influence()[["leverage", "cooks_distance"]]), 1e-4)


def test_clustered_errors_of_an_ordinal_response():
    report = lambda fit: fit.robust(cluster="g").table()[["stderr", "df"]]
    assert_allclose(*dense_and_sparse(lambda: glm("grade ~ x + C(h)", DATA, "ordinal"), report), 1e-4)


@pytest.mark.parametrize("terms", ["x + (x | g)", "(0 + x | g)"])
def test_an_effect_that_reads_random_slopes_has_their_degrees_of_freedom(terms):
    report = lambda fit: fit.effects("x")[["estimate", "stderr", "df"]]
    dense, sparse = dense_and_sparse(lambda: lmm(f"y ~ C(h) + {terms}", DATA), report)
    assert np.isfinite(dense["df"]).all()
    assert_allclose(dense, sparse, 1e-3)
