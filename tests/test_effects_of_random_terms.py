"""Average marginal effects of a column that a random term reads too."""

import pytest
from fit_kinds import table

from jaxmle import lmm

DATA = table().assign(side=lambda d: (d["x"] > 0).map({True: "right", False: "left"}))


@pytest.mark.parametrize("term", ["(0 + side | g)", "us(side | g)", "rr(side | g, rank=1)", "cs(t | h, by=side)"])
def test_each_row_takes_its_groups_effect_at_the_other_level(term):
    fit = lmm(f"y ~ side + {term}", DATA).fit()
    for rows, options in ((DATA, {}), (DATA[:30], {"data": DATA[:30]})):
        left, right = (fit.predict(rows.assign(side=side)).mean() for side in ("left", "right"))
        assert fit.effects("side", **options)["estimate"].item() == pytest.approx(right - left)
