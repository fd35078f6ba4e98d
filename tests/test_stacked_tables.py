"""Tables of many fits that are made one fit at a time, and the labels of marginal means."""

import numpy as np
import pandas as pd
import pytest
from fit_kinds import table

from jaxmle import glm, lmm


@pytest.mark.filterwarnings("ignore:.*fits? ")
def test_a_failed_fit_has_blank_effects():
    frame = table()
    model = glm("count ~ x + arm", frame, "poisson")
    counts = frame["count"].to_numpy(float)
    fits = model.fit_many(np.array([counts, -counts, counts[::-1]]))
    effects = fits.effects()
    assert list(fits.converged) == [True, False, True] and len(effects) == 3 * 2
    assert effects.loc[1].isna().all(axis=None)
    pd.testing.assert_frame_equal(pd.DataFrame(effects.loc[0]), pd.DataFrame(model.fit().effects()), rtol=1e-4)


def test_means_are_labelled_by_the_values_as_given():
    fit = lmm("y ~ t + arm", table()).fit()
    whole, fractional = (fit.means("t", at={"t": values}) for values in ([1, 6], [1.0, 6.5]))
    assert list(whole.pairs().index) == ["1 - 6"] and list(fractional.pairs().index) == ["1.0 - 6.5"]
    assert whole.pairs()["estimate"].item() == pytest.approx(-5 * fit.coef["t"])
