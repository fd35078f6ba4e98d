"""A table of responses or markers is matched to the column of the data that names its samples."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxmle

RNG = np.random.default_rng(8)
SHEET = pd.DataFrame({"sample": [f"s{k}" for k in range(20)], "x": RNG.normal(size=20), "y": RNG.normal(size=20)})
VALUES = pd.DataFrame(RNG.normal(size=(3, 20)), columns=list(SHEET["sample"]))
SHUFFLED = VALUES.sample(frac=1, axis=1, random_state=1)


def slopes(xs, ys):
    return [np.polyfit(x, y, 1)[0] for x, y in zip(*np.broadcast_arrays(xs, ys), strict=True)]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, dict])
def test_responses_in_another_order(kind):
    fits = jaxmle.lmm("~ x", kind(SHEET.to_dict("list"))).fit_many(SHUFFLED)
    assert_allclose(fits.coef["x"], slopes(SHEET.x, VALUES))


@pytest.mark.parametrize("rows", [range(20), range(5, 15), [*range(12), *range(12)]])
def test_markers_of_lines_with_any_number_of_plots(rows):
    plots = SHEET.iloc[list(rows)].reset_index(drop=True)
    fits = jaxmle.lmm("y ~ x", plots).fit_many(columns={"x": SHUFFLED})
    assert_allclose(fits.coef["x"], slopes(VALUES[plots["sample"]], plots.y))


def test_a_column_of_relatives_does_not_name_the_rows():
    sheet = SHEET.assign(sample=np.repeat(["s3", "s11"], 10))
    assert_allclose(jaxmle.lmm("~ x", sheet).fit_many(VALUES).coef["x"], slopes(SHEET.x, VALUES))


def test_names_that_leave_doubt_are_refused():
    with pytest.raises(ValueError, match="'sample' and 'partner', which differ"):
        jaxmle.lmm("~ x", SHEET.assign(partner=SHUFFLED.columns)).fit_many(VALUES)
    with pytest.raises(ValueError, match="column 'sample' in another order, but lack 's4'"):
        jaxmle.lmm("~ x", SHEET).fit_many(SHUFFLED.rename(columns={"s4": "S4"}))


@pytest.mark.parametrize("spelling", [int, str])
@pytest.mark.parametrize("is_index", [False, True])
def test_samples_with_numbers_for_names(spelling, is_index):
    sheet = SHEET.assign(sample=np.arange(101, 121))
    Y = SHUFFLED.rename(columns=lambda name: spelling(101 + int(name[1:])))
    fits = jaxmle.lmm("~ x", sheet.set_index("sample") if is_index else sheet).fit_many(Y)
    assert_allclose(fits.coef["x"], slopes(SHEET.x, VALUES))


@pytest.mark.parametrize("first", [0, 1])
def test_headers_that_only_count_go_by_position(first):
    sheet = SHEET.assign(rank=SHEET.x.argsort() + first).set_index("sample")
    fits = jaxmle.lmm("~ x", sheet).fit_many(VALUES.set_axis(np.arange(20) + first, axis=1))
    assert_allclose(fits.coef["x"], slopes(SHEET.x, VALUES))


def test_weights_for_new_rows_in_another_order_are_refused():
    fit, weights = jaxmle.lmm("y ~ x", SHEET).fit(), pd.Series(np.arange(1.0, 21))
    with pytest.raises(ValueError, match="var_weights has the index of the data in another order"):
        fit.predict(SHEET, interval="prediction", var_weights=weights[::-1])
