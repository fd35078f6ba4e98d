"""`fit_many(by=)` on a long table in which every outcome has the same subjects and visits."""

import numpy as np
import pandas as pd
import pytest
from fit_kinds import table

from jaxmle import lmm

LONG = pd.concat([table(seed).assign(outcome=seed) for seed in range(3)], ignore_index=True)


@pytest.mark.parametrize("residual", ["us(t | g)", "exp(t | g)", "arma(t | g, p=2, by=arm)", "ar1(t | 1) * ar1(g | 1)"])
def test_each_outcome_gets_its_own_fit(residual):
    model = lmm("y ~ x + arm", LONG, residual=residual)
    fits, alone = model.fit_many(by="outcome"), lmm("y ~ x + arm", table(1), residual=residual).fit()
    assert fits.converged.all() and "arm" in str(fits.summary())
    pd.testing.assert_frame_equal(fits.table().loc[1], alone.table(), check_names=False)
    np.testing.assert_allclose(fits[1].residual_cov, alone.residual_cov)
    for call in (model.fit, lambda: model.fit_many(np.ones((2, len(LONG))))):
        with pytest.raises(ValueError, match="rows 0 and 100 both have"):
            call()


@pytest.mark.parametrize("residual", ["us(t | g)", "ar1(g | t)"])
def test_an_outcome_with_a_repeated_visit_fails_alone(residual):
    with pytest.warns(UserWarning) as caught:
        fits = lmm("y ~ x", pd.concat([LONG, LONG[:1]]), residual=residual).fit_many(by="outcome")
    assert any("both have" in str(warning.message) for warning in caught)
    assert fits.converged.tolist() == [False, True, True] and fits[0].status == "invalid"
