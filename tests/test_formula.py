"""The formula layer, against formulaic's own matrices, hand-built columns and closed forms."""

import datetime
import decimal
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmle.formula.frame import model_frame
from jaxmle.formula.responses import read_responses

N = 60


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=N),
            "x": rng.uniform(1, 5, N),
            "z": rng.normal(size=N),
            "k": rng.integers(1, 6, N),
            "a": np.tile(["u", "v", "w"], N // 3),
            "b": np.repeat(["p", "q"], N // 2),
            "g": np.arange(N) // 5 + 300,
            "flag": rng.random(N) < 0.5,
        }
    )


def user_matrix(design):
    """The design in the user's own columns, less the aliased ones."""
    return design.matrix @ np.linalg.inv(design.transform[~design.aliased])


def fixed(formula, data):
    return model_frame(formula, data).mean.fixed


def least_squares(formula, data):
    frame = model_frame(formula, data)
    return frame.mean.fixed.transform @ np.linalg.lstsq(frame.mean.fixed.matrix, frame.response)[0]


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x + z + flag",
        "0 + a + x",
        "a * b * x",
        "a:b",
        "x:a - 1",
        "b / x",
        "(x + z + a)**2 - x:z",
        "log(x) + I(x**2) + np.sin(z) + {x*z}",
        "scale(x) + center(z) + poly(k, 3)",
        "bs(x, df=5) + b:poly(z, 2)",
        "C(k) + C(a, contr.sum) * b",
        "C(a, contr.treatment('w')) + C(k, contr.helmert) + C(b, levels=['q', 'p'])",
        "C(k, contr.poly)",
    ],
)
def test_columns_and_names_are_formulaics(data, terms):
    design, expected = fixed(f"y ~ {terms}", data), formulaic.model_matrix(terms, data)
    assert list(design.names) == list(expected.columns)
    assert_allclose(user_matrix(design), expected.to_numpy(float), atol=1e-10)
    assert_allclose(design.matrix.T @ design.matrix / N, np.eye(design.rank), atol=1e-10)
    assert_allclose(design.log_det, np.linalg.slogdet(design.transform)[1], atol=1e-10)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(k^2)", lambda d: d.k**2),
        ("I(-k^2 + 1)", lambda d: 1 - d.k**2),
        ("I(k^30 / 1e20)", lambda d: d.k**30.0 / 1e20),
        ("I(k %% 2)", lambda d: d.k % 2),
        ("I(x > 2 & z < 0 | !flag)", lambda d: (d.x > 2) & (d.z < 0) | ~d.flag),
        ("I((x > 2) + (z > 0))", lambda d: 1 * (d.x > 2) + (d.z > 0)),
        ("I(a %in% c('u', 'w'))", lambda d: d.a != "v"),
        ("ifelse(b == 'p', x, 0)", lambda d: d.x * (d.b == "p")),
        ("log(x, 2)", lambda d: np.log2(d.x)),
        ("scale(x, center=FALSE, scale=2)", lambda d: d.x / 2),
        ("log(yield)", lambda d: np.log(d.x)),
        ("log(Solar.R)", lambda d: np.log(d.x)),
        ("scale(scale)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("I(lambda * class + in)", lambda d: d.x**2 + d.x),
        ("sqrt(`dose (mg) | a~b`)", lambda d: np.sqrt(d.x)),
        ("`__import__('os').getcwd()`", lambda d: d.x),
        ("größe", lambda d: d.x),
        ("padded", lambda d: d.x),
    ],
)
def test_expressions_and_awkward_names(data, term, expected):
    names = ["yield", "Solar.R", "scale", "lambda", "class", "in", "dose (mg) | a~b", "größe", "\ufeff padded "]
    table = data.assign(**dict.fromkeys([*names, "__import__('os').getcwd()"], data.x))
    assert_allclose(user_matrix(fixed(f"y ~ 0 + {term}", table))[:, -1], expected(data).astype(float), atol=1e-12)


def test_dot_means_the_other_columns(data):
    assert fixed("log(x) ~ . - g - a - b", data).names == ("Intercept", "y", "z", "k", "flag")


def test_levels_are_never_code(data):
    levels = ["{name}", "1/0", "<b>`)"]
    design = fixed("y ~ a", data.assign(a=levels * 20))
    assert design.names == ("Intercept", "a[T.<b>`)]", "a[T.{name}]")


def test_random_terms(data):
    mean = model_frame("y ~ (x || g) + z + offset(log(x)) + (1 + z | a/b) - 1 + offset(k)", data).mean
    assert mean.fixed.names == ("z",)
    assert_allclose(mean.offset, np.log(data.x) + data.k)
    found = [(term.group, term.design.names) for term in mean.random]
    assert found == [("g", ("Intercept",)), ("g", ("x",)), ("a", ("Intercept", "z")), ("a:b", ("Intercept", "z"))]
    assert_array_equal(mean.random[0].levels[mean.random[0].codes], data.g)
    assert_array_equal(mean.random[3].levels[mean.random[3].codes], data.a + ":" + data.b)
    assert_allclose(user_matrix(mean.random[1].design)[:, 0], data.x)


def test_long_identifiers_stay_apart(data):
    ids = [None, *(2**60 + k % 2 for k in range(N - 1))]
    for table in (data.assign(g=pd.array(ids, "Int64")), pl.from_pandas(data).with_columns(g=pl.Series(ids))):
        assert len(model_frame("y ~ (1 | g)", table).mean.random[0].levels) == 2


def test_splitter_recovers_generated_formulas(data):
    rng = np.random.default_rng(1)
    table = data.assign(**{"p|q": data.x**2, "(1|g)": data.z**2, "offset": data.z**3})
    plain = {"x": "x", "`p|q`": "p|q", "`(1|g)`": "(1|g)", "offset": "offset", "I(x > 2 | z > 0)": "I(x > 2 | z > 0)"}
    plain |= {"I(a == ')|(' | k > 2)": "I(a == ')|(' | k > 2)"}
    random = {"(1|g)": ["g"], "(0 + z | g)": ["g"], "((x || b))": ["b", "b"], "(`p|q` | a/k)": ["a", "a:k"]}
    for _ in range(60):
        chosen = [term for term in rng.permutation([*plain, *random, "offset(z)"]).tolist() if rng.random() < 0.5]
        intercept = rng.random() < 0.5
        chosen.insert(rng.integers(len(chosen) + 1), "1" if intercept else "0")
        mean = model_frame("y ~" + rng.choice(["+", " + ", "\n\t+"]).join(chosen), table).mean
        assert list(mean.fixed.terms) == ["Intercept"] * intercept + [plain[t] for t in chosen if t in plain]
        assert [term.group for term in mean.random] == [g for t in chosen for g in random.get(t, [])]
        assert (mean.offset is not None) == ("offset(z)" in chosen)


def test_scrambled_formulas_build_or_raise_value_error(data):
    rng = np.random.default_rng(2)
    words = "x a g 1 0 2 . + + + - * : / ^ | || ( ) ( ) ~ ` ' , [ ] { } log( offset( C( I( (1|g) (x|a) %in%"
    built = 0
    for _ in range(1500):
        try:
            frame = model_frame("y ~ " + " ".join(rng.choice(words.split(), rng.integers(1, 8))), data)
        except ValueError:
            continue
        built += 1
        assert np.isfinite(frame.mean.fixed.matrix).all()
    assert built > 30


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ X", "no column 'X'.*mean 'x'"),
        ("y ~ log(flg)", "no column 'flg'.*mean 'flag'"),
        ("y ~ lgo(x)", "unknown function 'lgo'.*'log'"),
        ("y ~ log(z)", r"log\(z\) is infinite or undefined.*where z = -"),
        ("y ~ log(a)", r"Cannot compute log\(a\)"),
        ("a ~ x", "'a' must hold numbers"),
        ("y + x", "exactly one '~'"),
        ("y ~", "lacks a term"),
        ("y ~ x z", "lacks an operator"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ 2 * x", "Unexpected '2'"),
        ("y ~ x + 1 | g", "Misplaced"),
        ("y ~ x (1 | g)", "random term"),
        ("y ~ (1 | g", r"unclosed bracket at '\(1 \| g'"),
        ("y ~ (1 | )", r"random term .*\(1 \| \)"),
        ("y ~ ( | g)", "random term"),
        ("y ~ (0 | g)", "no effects"),
        ("y ~ (C(x) | b)", "60 effects, and the limit is 20"),
        ("y ~ (1 | 1)", "grouping columns"),
        ("y ~ (1 | g | a | g)", "one bar"),
        ("y ~ ((1 | a) | g)", r"\(1 \| a\) must be added"),
        ("y ~ x * (1 | g)", "added to the other terms"),
        ("y ~ x - offset(z)", "added to the other terms"),
        ("y ~ (1 | G)", "no column 'G'"),
        ("y ~ (1 | g) + (x | g)", "repeats the effect 'Intercept'"),
        ("y ~ (x + I(2*x) | g)", "aliased"),
        ("y ~ (1 | one)", "'one' has only one level"),
        ("y ~ one", "'one' has only the level"),
        ("y ~ C(a, Treatment('t'))", "Cannot code"),
    ],
)
def test_bad_formulas_name_the_cause(data, formula, message):
    with pytest.raises(ValueError, match=message):
        model_frame(formula, data.assign(one="same"))


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda v: f"{v:.2f}".replace(".", ","),
        lambda v: f"{1e4 * v:,.2f}",
        lambda v: f" {1e4 * v:,.0f} ".replace(",", "\u00a0"),
        lambda v: f"${v:.2f}",
        lambda v: f"{v:.0f}%",
        lambda v: f"{v:.2f} kg",
        lambda v: "n/a" if v > 4 else f"{v:.0f}",
        lambda v: "." if v > 4 else v,
        lambda v: "<LOD" if v < 2 else v,
        lambda v: f"2024-{int(v):02}-{int(v * 100) % 28 + 1:02}",
    ],
)
@pytest.mark.parametrize("formula", ["y ~ dose", "dose ~ x", "y ~ log(dose)"])
def test_numbers_stored_as_text_are_refused(data, spell, formula):
    with pytest.raises(ValueError, match=r"'dose' holds numbers or dates stored as text"):
        model_frame(formula, data.assign(dose=[spell(value) for value in data.x]))


def test_digits_may_be_levels(data):
    table = data.assign(k=data.k.astype(str), band=np.tile(["0", "1-2", "3+"], 20))
    assert len(fixed("y ~ C(k) + band + (1 | k)", table).names) == 7
    assert len(fixed("y ~ k", table.astype({"k": "category"})).names) == 5


def test_text_is_tidied_and_markers_are_not_guessed(data):
    messy = data.assign(a=[" u", "v\u00a0", "w", "u ", "v", "w"] * 9 + ["u", "v", "w", "", " ", None])
    frame = model_frame("y ~ a", messy)
    assert_allclose(frame.mean.fixed.matrix, fixed("y ~ a", data[:-3]).matrix)
    marked = data.assign(a=data.a.replace("w", "NA"))
    for formula in ("y ~ a", "y ~ C(a)", "y ~ (1 | a)"):
        with pytest.raises(ValueError, match="'a' holds the text 'NA'"):
            model_frame(formula, marked)
    assert len(fixed("y ~ a", marked.astype({"a": "category"})).names) == 3


@pytest.mark.parametrize("slip", ["MALE", "male", "Male.", "Ｍａｌｅ"])
def test_a_level_typed_two_ways_is_refused_unless_declared(data, slip):
    data["sex"] = [slip, *np.resize(["Male", "Female"], N - 1)]
    for formula in ("y ~ sex", "y ~ (1 | sex)"):
        with pytest.raises(ValueError, match=rf"'sex' has the labels .*{slip}"):
            model_frame(formula, data)
    assert fixed("y ~ sex", data.astype({"sex": "category"})).rank == 3


def test_case_tells_genotypes_apart(data):
    assert fixed("y ~ gene", data.assign(gene=np.resize(["AA", "Aa", "aa"], N))).rank == 3


def test_accents_match_however_encoded(data):
    assert fixed("y ~ a", data.assign(a=["b", "\u00e9", "e\u0301"] * 20)).names == ("Intercept", "a[T.\u00e9]")


@pytest.mark.parametrize("empty", [pl.Series([None] * N, dtype=pl.String), [None] * N, [""] * N, np.full(N, np.nan)])
def test_an_empty_column_is_named(data, empty):
    with pytest.raises(ValueError, match=r"no rows to fit.*blank: 60"):
        model_frame("y ~ blank", {"y": data.y, "blank": empty})


def test_infinite_values_name_column_and_row(data):
    data.loc[[2, 7], "x"], data.loc[2, "y"] = np.inf, np.nan
    with pytest.raises(ValueError, match=r"'x' is infinite.*row 7"):
        model_frame("y ~ scale(x)", data)


def test_too_many_levels_are_refused_before_any_matrix_is_built():
    table = {"y": np.zeros(200_000), "id": np.char.add("s", np.arange(200_000).astype(str))}
    with pytest.raises(ValueError, match=r"limit is 2,000.*has 200,000 levels"):
        model_frame("y ~ C(id, Sum)", table)


CONTAINERS = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "dict": lambda d: {name: d[name].tolist() for name in d},
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=[None if np.isnan(v) else decimal.Decimal(v) for v in d.x]),
    "dates": lambda d: d.assign(day=d.day.dt.date),
    "polars dates": lambda d: pl.from_pandas(d).with_columns(pl.col("day").dt.date(), pl.col("a").cast(pl.Categorical)),
    "zoned": lambda d: d.assign(day=d.day.dt.tz_localize("UTC").dt.tz_convert(datetime.timezone.max)),
    "duplicate index": lambda d: d.set_axis([7] * N),
    "unused category": lambda d: d.astype({"a": pd.CategoricalDtype(["t", "u", "v", "w"])}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_incomplete_rows_leave_together_in_every_container(data, container):
    days = 19_000 + np.arange(N) ** 2 % 97
    table = data.assign(day=pd.to_datetime(days, unit="D"), w=np.arange(N) + 1.0, unread=np.nan)
    for row, name in enumerate(["y", "x", "a", "b", "z", "w", "day"]):
        table.loc[row, name] = None
    options = {"predictors": {"dispersion": "~ z"}, "columns": {"weights": "w"}}
    formula = "y ~ scale(x) + a + flag + day + (1 | b)"
    frame = model_frame(formula, CONTAINERS[container](table), **options)
    clean = model_frame(formula, data.assign(day=days, w=np.arange(N) + 1.0)[7:], **options)
    assert frame.mean.fixed.names == clean.mean.fixed.names and "Dropped 7 of 60 rows" in frame.notes[0]
    for part in (
        lambda f: f.response,
        lambda f: f.mean.fixed.transform,
        lambda f: f.predictors["dispersion"].fixed.matrix,
        lambda f: f.mean.random[0].codes,
        lambda f: f.columns["weights"],
    ):
        assert_allclose(part(frame), part(clean), atol=1e-10)


def test_declared_order_of_levels_is_kept(data):
    ordered = data.astype({"a": pd.CategoricalDtype(["w", "u", "v"])})
    enum = pl.from_pandas(data).with_columns(pl.col("a").cast(pl.Enum(["w", "u", "v"])))
    for table in (ordered, enum, pa.Table.from_pandas(ordered)):
        assert fixed("y ~ a", table).names == ("Intercept", "a[T.u]", "a[T.v]")


def test_side_columns(data):
    weights = np.r_[0, np.nan, np.ones(N - 2)]
    assert model_frame("y ~ x", data, columns={"weights": weights}).nrows == N - 2
    for bad, message in [(-weights, "negative"), (weights[1:], "59 values"), (data.x[::-1], "another order")]:
        with pytest.raises(ValueError, match=message):
            model_frame("y ~ x", data, columns={"weights": bad})


def test_binary_responses(data):
    frame = model_frame("b ~ x", data, response="binary")
    assert frame.response_levels == ("p", "q")
    assert_array_equal(frame.response, data.b == "q")
    counts = model_frame("cbind(k, 9 - k) ~ x", data, response="binary")
    assert_array_equal([counts.response, counts.columns["trials"]], [data.k, np.full(N, 9)])
    with pytest.raises(ValueError, match="'a' needs two levels"):
        model_frame("a ~ x", data, response="binary")


def test_frame_shares_no_memory_with_the_data():
    table = {name: np.arange(1.0, 9.0) for name in "yxow"}
    frame = model_frame("y ~ x + offset(o)", table, columns={"weights": "w"})
    arrays = [frame.response, frame.mean.offset, frame.columns["weights"]]
    assert not any(np.shares_memory(ours, theirs) for ours in arrays for theirs in table.values())


def test_the_later_aliased_column_goes(data):
    table = data.assign(t=data.x + 1.7e9, constant=0.1, zero=0.0)
    design = fixed("y ~ t + constant + z + I(t / 86400) + zero + x + I(z / 3) + k", table)
    assert design.aliased.tolist() == [False, False, True, False, True, True, True, True, False]
    assert_allclose(user_matrix(design)[:, -1], data.k)


@pytest.mark.parametrize("terms", ["t + z", "t * b", "0 + b + t"])
def test_units_and_origins_do_not_matter(data, terms):
    plain = fixed(f"y ~ {terms}", data.assign(t=data.k))
    shifted = fixed(f"y ~ {terms}", data.assign(t=data.k + 1.7e9, z=data.z * 1e-150))
    assert_allclose(shifted.matrix, plain.matrix, atol=2e-6)


def test_ill_conditioned_polynomial_keeps_its_digits():
    x = np.arange(21.0)
    y = sum(x**k for k in range(6))
    assert_allclose(least_squares("y ~ poly(x, 5, raw=True)", {"x": x, "y": y}), np.ones(6), rtol=1e-7)


@pytest.mark.parametrize("oddity", ["none", "rare level", "outlier", "aliased"])
def test_a_sampled_basis_serves_every_row(oddity):
    rng = np.random.default_rng(3)
    x, z, y = rng.normal(size=(3, 50_000))
    rare = np.arange(50_000) == 12_345
    w = {"none": x * z, "rare level": rare * 1.0, "outlier": x * z + 1e9 * rare, "aliased": x - z}[oddity]
    design = fixed("y ~ x + w + z", {"x": x, "z": z, "w": w, "y": y})
    assert design.aliased.tolist() == [False, False, False, oddity == "aliased"]
    assert np.linalg.cond(design.matrix) < 1.5 and (design.matrix[:, 0] == 1).all()
    assert_allclose(design.matrix, np.c_[np.ones_like(x), x, w, z] @ design.transform, atol=1e-9)


def test_new_data_use_what_the_fit_learned(data):
    formula = "y ~ scale(x) + poly(z, 2) + I(k - mean(k)) + bs(x, df=4):b + C(a) + offset(z) + (z | a:g)"
    frame = pickle.loads(pickle.dumps(model_frame(formula, data)))
    rows = [41, 3]
    new = frame.at(pl.from_pandas(data.iloc[rows].drop(columns="y").astype({"g": str})))[0]["mean"]
    assert_allclose(new.fixed.matrix, frame.mean.fixed.matrix[rows], atol=1e-10)
    assert_allclose(new.offset, frame.mean.offset[rows])
    assert_array_equal(new.random[0].codes, frame.mean.random[0].codes[rows])


def test_unseen_and_missing_values_in_new_data(data):
    frame = model_frame("y ~ x + a + (1 | g)", data)
    new = frame.at({"x": [1.0, np.nan, 2.0], "a": "u", "g": [301.0, 301.0, 999.0]})[0]["mean"]
    assert new.random[0].codes.tolist() == [1, -1, -1]
    assert np.isnan(new.fixed.matrix).any(axis=1).tolist() == [False, True, False]
    assert frame.at({"x": 1, "a": "u"}, random=False)[0]["mean"].random == ()
    with pytest.raises(ValueError, match=r"'a' has the levels \['Other'\]"):
        frame.at({"x": 1, "a": "Other", "g": 301})
    with pytest.raises(ValueError, match="'x' was fitted as numbers"):
        frame.at({"x": "1,5", "a": "u", "g": 301})


def test_an_empty_cell_is_not_predicted(data):
    frame = model_frame("y ~ a * b", data[(data.a != "w") | (data.b != "q")])
    with pytest.warns(UserWarning, match="aliased"):
        matrix = frame.at({"a": ["w", "w"], "b": ["p", "q"]})[0]["mean"].fixed.matrix
    assert np.isnan(matrix).any(axis=1).tolist() == [False, True]


def test_many_responses_follow_the_rows(data):
    data = data.set_axis([f"sample{k}" for k in range(N)])
    data.loc["sample4", "x"] = np.nan
    frame = model_frame("~ x", data)
    Y = pd.DataFrame(np.arange(2.0 * N).reshape(2, N), index=["first", "second"], columns=data.index)
    expected = np.delete(Y.to_numpy(), 4, axis=1)
    for given in (Y, Y.to_numpy(), expected, Y.iloc[:, ::-1], pl.from_pandas(Y)):
        assert_array_equal(read_responses(frame, given, None).values, expected)
    assert read_responses(frame, Y, None).labels.tolist() == ["first", "second"]
    with pytest.raises(ValueError, match="shape"):
        read_responses(frame, Y.T, None)


@pytest.mark.parametrize("names", [list("abcd"), [104, 101, 103, 102]])
def test_responses_and_offsets_are_matched_by_name_or_refused(names):
    frame = model_frame("~ x", pd.DataFrame({"x": [1.0, 2, 4, 8]}, names))
    Y = pd.DataFrame(np.arange(8.0).reshape(2, 4), ["first", "second"], names)
    reordered = Y.iloc[:, ::-1]
    read = read_responses(frame, reordered, reordered.sum())
    assert_array_equal(read.values, Y)
    assert_array_equal(read.frame.mean.offset, Y.sum())
    assert_array_equal(read_responses(frame, Y, reordered[::-1]).offsets, Y)
    assert_array_equal(read_responses(frame, reordered, 2.0).frame.mean.offset, 2.0)
    for offset in (reordered.sum().to_numpy(), reordered.to_numpy()):
        with pytest.raises(ValueError, match="unclear which order offset follows"):
            read_responses(frame, reordered, offset)


def test_a_misspelt_sample_does_not_fall_back_on_positions():
    frame = model_frame("~ x", pd.DataFrame({"x": [1.0, 2, 4]}, list("abc")))
    with pytest.raises(ValueError, match="another order, but lack 'a'"):
        read_responses(frame, pd.DataFrame([[3, 2, 1]], columns=list("cbA")), None)


@pytest.mark.parametrize("terms", ["0 + {}", "{} / x", "{}:x", "a * {}"])
@pytest.mark.parametrize("test", ["flag", "I(z > 0)"])
def test_truth_values_are_two_levels_as_in_r(data, terms, test):
    ours, factor = (fixed("y ~ " + terms.format(term), data) for term in (test, f"C({test})"))
    assert_allclose(user_matrix(ours), user_matrix(factor), atol=1e-12)


def test_default_column_numbers_beside_shuffled_rows_are_ambiguous():
    frame = model_frame("~ x", pd.DataFrame({"x": [1.0, 2, 4]}, [2, 0, 1]))
    with pytest.raises(ValueError, match="numbered in order"):
        read_responses(frame, pd.DataFrame([[3, 2, 1]]), None)
    assert read_responses(frame, [[3, 2, 1]], [0, 1, 2]).values.tolist() == [[3, 2, 1]]
