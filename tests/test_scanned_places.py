"""A scan of a column that a covariance structure reads too must give each member its own structure."""

import numpy as np
import pytest
from fit_kinds import table

from jaxmle import lmm


@pytest.mark.parametrize(("formula", "residual"), [("y ~ t", "ar1(t | g)"), ("y ~ t + exp(t | g)", None)])
def test_each_member_has_its_own_times(formula, residual, set_policy):
    set_policy(fewest_traced=2)
    frame = table()
    times = np.array([frame["t"], np.array([3, 0, 9, 1, 5])[frame["t"]]])
    fits = lmm(formula, frame, residual=residual).fit_many(columns={"t": times})
    alone = lmm(formula, frame.assign(t=times[1]), residual=residual).fit()
    assert fits.loglik[1] == pytest.approx(alone.loglik, abs=1e-6)
