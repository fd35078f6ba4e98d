"""Tables as people keep them: each gives the clean table's result, or a message that names the cause."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import jaxmle
from jaxmle.formula.frame import model_frame
from jaxmle.formula.responses import read_responses
from jaxmle.inference.clusters import read_clusters
from jaxmle.problem.data import as_numbers
from jaxmle.problem.datasets import read_datasets

Y = pd.Series(np.sin(np.arange(12.0)))
LABELLED = Y.set_axis(list("abcdefghijkl"))


def names(formula, data):
    return model_frame(formula, data).mean.fixed.names[1:]


@pytest.mark.parametrize(
    ("y", "x"), [(Y, Y[::-1]), (Y[::-1], Y), (LABELLED[1:], LABELLED[:-1][::-1]), (Y[2:], Y[1:-1].sort_values())]
)
def test_series_in_different_orders_are_not_paired(y, x):
    with pytest.raises(ValueError, match="'x' has the index of 'y' in another order"):
        model_frame("y ~ x", {"y": y, "x": x})
    for data in ({"y": y, "x": x}, (y, x), {"y": y, "inner": {"table": x.to_frame("x")}}):
        with pytest.raises(ValueError, match="another order"):
            jaxmle.fit(lambda p, d: p, 0.0, data)
    with pytest.raises(ValueError, match=r"weights has the index .* another order"):
        model_frame("y ~ 1", {"y": y}, columns={"weights": x.abs()})


@pytest.mark.parametrize(("y", "x"), [(Y[1:], Y[:-1]), (LABELLED[1:], LABELLED[:-1]), (Y[:6], Y[::-2])])
def test_lagged_and_renumbered_series_go_by_position(y, x):
    frame = model_frame("y ~ offset(x)", {"y": y, "x": x})
    assert_array_equal([frame.response, frame.mean.offset], [y, x])


def dictionary(indices, values):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.uint8()), values, ordered=True)


DICTIONARIES = {
    "null index": lambda v: pa.chunked_array([dictionary([2, 0, None, 1], v)]),
    "null value": lambda v: dictionary([3, 0, 1, 2], [v[0], None, *v[1:]]),
    "two dictionaries": lambda v: pa.chunked_array([dictionary([2, 0], v), dictionary([None, 0], v[1:])]),
    "in pandas": lambda v: pd.Series(pd.arrays.ArrowExtensionArray(dictionary([2, 0, None, 1], v))),
}


@pytest.mark.parametrize("kind", DICTIONARIES)
def test_arrow_dictionaries_keep_their_nulls_and_their_order(kind):
    assert_array_equal(as_numbers("dose", DICTIONARIES[kind]([30, 10, 20])), [20, 30, np.nan, 10])
    column = DICTIONARIES[kind](["low", "mid", "high"])
    frame = model_frame("~ dose", {"dose": column})
    assert frame.mean.fixed.names[1:] == ("dose[T.mid]", "dose[T.high]")
    assert frame.kept.tolist() == [True, True, False, True]
    with pytest.raises(ValueError, match="missing label in row 2"):
        read_clusters(column, 4)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(["mid", "high", "low"], dtype=pl.Enum(["low", "mid", "high"])),
        pl.Series(["mid", "high", "low"], dtype=pl.Enum(["low", "mid", "high"])).to_arrow(),
        dictionary([1, 2, 0], ["low", "mid", "high"]),
    ],
)
def test_datasets_follow_the_declared_order(column):
    assert read_datasets(np.zeros(3), column, 0, None).groups.labels.tolist() == ["low", "mid", "high"]


LONG_IDENTIFIERS = {
    "polars": lambda ids: pl.Series(ids, dtype=pl.UInt64),
    "polars 128": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "arrow": lambda ids: pa.array(ids, pa.uint64()),
    "arrow dictionary": lambda ids: pa.array(ids, pa.uint64()).dictionary_encode(),
    "nullable": lambda ids: pd.array(ids, "UInt64"),
    "arrow-backed": lambda ids: pd.Series(ids, dtype="uint64[pyarrow]"),
    "list": list,
    "decimals": lambda ids: [k and decimal.Decimal(k) for k in ids],
    "masked": lambda ids: np.ma.masked_equal(np.array([k or 0 for k in ids], np.uint64), 0),
}


@pytest.mark.parametrize("first", [2**60, 2**63 + 5])
@pytest.mark.parametrize("kind", LONG_IDENTIFIERS)
def test_long_identifiers_stay_apart(kind, first):
    ids = [first + k % 3 for k in range(11)]
    whole, holed = LONG_IDENTIFIERS[kind](ids), LONG_IDENTIFIERS[kind]([*ids, None])
    frame = model_frame("y ~ C(id) + (1 | id)", {"y": Y, "id": holed})
    assert frame.mean.random[0].levels.tolist() == ids[:3] and frame.mean.fixed.rank == 3
    assert frame.at({"id": [first + 2, None, first]})[0]["mean"].random[0].codes.tolist() == [2, -1, 0]
    assert read_clusters(holed, 12, weights=np.arange(12) < 11)[:11].tolist() == [k % 3 for k in range(11)]
    assert read_datasets(np.zeros(11), whole, 0, None).groups.sizes.tolist() == [4, 4, 3]


def test_identifiers_that_floats_have_merged_are_refused():
    ids = 2.0**60 + 200 * np.arange(12)
    for read in (
        lambda: model_frame("y ~ (1 | id)", {"y": Y, "id": ids}),
        lambda: model_frame("y ~ C(id)", {"y": Y, "id": ids}),
        lambda: read_clusters(ids, 12),
        lambda: read_datasets(np.zeros(12), ids, 0, None),
    ):
        with pytest.raises(ValueError, match="lost their last digits"):
            read()


@pytest.mark.parametrize(
    ("fitted", "new", "codes"),
    [
        (["000", "007", "019"], [19, 0, 8], [2, 0, -1]),
        (["000", "007", "019"], [7.0, np.nan], [1, -1]),
        ([0, 7, 19], ["007", "19.0", "70"], [1, 2, -1]),
        (["1.10", "1.20", "2.00"], [2, 1.1], [2, 0]),
        (["FALSE", "TRUE"], [True], [1]),
        (["AB", "Ab", "c"], ["ab", "C"], [-1, -1]),
        (["S1", "S10", "S2"], ["S100", "T1"], [-1, -1]),
        (["000", "007", "019"], ["7"], None),
        (["S01", "S02"], ["s01"], None),
        (["S01", "S02"], ["S1"], None),
        (["New York", "Oslo"], ["new  york"], None),
        (pd.Categorical(["07", "007"]), [7], None),
    ],
)
def test_respelled_identifiers_are_not_new_groups(fitted, new, codes):
    column = pd.Categorical(fitted) if "Ab" in fitted else fitted
    for formula, data in (("~ (1 | id)", {}), ("~ (1 | id:one)", {"one": 1})):
        frame = model_frame(formula, {"id": column} | data)
        if codes is None:
            with pytest.raises(ValueError, match=r"'id' has the label .* where the fitted data had"):
                frame.at({"id": new} | data)
        else:
            assert frame.at({"id": new} | data)[0]["mean"].random[0].codes.tolist() == codes


def test_an_identifier_padded_in_some_rows_is_refused():
    with pytest.raises(ValueError, match="'007' and '7'"):
        model_frame("~ (1 | id)", {"id": ["007", "7", "008"]})


@pytest.mark.parametrize(
    "layout",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%a, %d %b %Y",
        "%b %Y",
        "%Y-%m",
        "%m/%Y",
        "%H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_dates_as_text_are_not_levels_unless_asked(layout):
    days = pd.to_datetime(["2024-01-15 08:30", "2024-02-03 09:45", "2024-05-27 17:00"] * 4).strftime(layout)
    with pytest.raises(ValueError, match="'day' holds numbers or dates stored as text"):
        model_frame("~ day", {"day": days})
    assert len(names("~ C(day) + (1 | day)", {"day": days})) == 2


@pytest.mark.parametrize("strays", [["<1"], ["<1"] * 9 + [">= 5"] * 9, ["3a"], ["five"], ["2-3", "refused"], ["score"]])
def test_a_score_with_stray_entries_is_refused(strays):
    for table in (dict, pl.DataFrame, pa.table):
        with pytest.raises(ValueError, match=f"'score' holds numbers .* such as '{strays[0]}'"):
            model_frame("~ score", table({"score": list("12345") * 5 + strays}))


@pytest.mark.parametrize(
    "levels", ["0,1,2,3+", "<18,18-65,>65", "1,2a,2b,3", "5 mg,10 mg", "May,June", "1-2-3,3-2-1", "2013-14,2014-15"]
)
def test_labels_with_digits_are_still_levels(levels):
    assert len(names("~ band", {"band": levels.split(",") * 6})) == levels.count(",")


def test_a_record_batch_is_a_table():
    batch = pa.record_batch({"y": Y, "a": list("uv") * 6})
    frame = model_frame("y ~ .", batch)
    assert_array_equal(
        frame.at(batch)[0]["mean"].fixed.matrix, model_frame("y ~ a", batch.to_pandas()).mean.fixed.matrix
    )
    responses = pa.record_batch({str(k): [y, 0.0] for k, y in Y.items()})
    assert_array_equal(read_responses(frame, responses, None).values, [Y, 0 * Y])


ROWS = "".join(f"{k % 3 + 1.5},{k % 4 + 20},{'North East' if k % 2 else 'South'}\n" for k in range(12))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y,x,site\n" + ROWS + "30.0,258,Total\n", "row of totals: in 'x'"),
        ("y,x,site\n" + ROWS + "y,x,site\n" + ROWS, "'y' holds numbers .* such as 'y'"),
        ("Report,,\n,,\ny,x,site\n" + ROWS, "rows above its header"),
        ("y,x,site\n" + ROWS + "1.5,20,North  East\n", "differ only in spaces"),
        ("y,x,site\n" + ROWS + "1.5,20,#REF!\n", "holds the text '#REF!'"),
    ],
    ids=["totals", "repeated header", "title", "double space", "spreadsheet error"],
)
def test_untidy_files(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        model_frame("y ~ x + site", read(io.StringIO(text)))
