"""A saved fit gives its results as they were, and all else once it has been made again."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fit_kinds import KINDS, line, line_start, table
from likelihoods import close
from pandas.testing import assert_frame_equal
from scipy import sparse

import jaxmle
from jaxmle import glm, lmm

DATA = table(0).assign(secret="confidential")
STORED = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.zip"


def reopened(fit, path, **options):
    fit.save(path, **options)
    return jaxmle.load(path)


def test_a_formula_fit_is_whole_whatever_its_columns_hold(path):
    data = DATA.assign(day=pd.Timestamp("2020-01-01", tz="Europe/Oslo") + pd.to_timedelta(DATA.t, "D"))
    data = data.assign(band=pd.cut(data.v, 2), flag=pd.array(data.x > 0, "boolean"), g=data.g.astype(str) + "é")
    data = data.assign(w=data.w.astype("Int64").where(data.index > 0)).set_axis([f"r{k}" for k in range(len(data))])
    fit = lmm("y ~ poly(x, 2) + band + flag + day + (1 | g)", data, var_weights="w").fit(fix={"flag": 0.1})
    loaded = reopened(fit, path)
    assert_frame_equal(loaded.table(), fit.table())
    assert str(loaded.summary()) == str(fit.summary()) and repr(loaded) == repr(fit) and loaded._made is None
    assert_frame_equal(loaded.predict(data[:3], interval="prediction"), fit.predict(data[:3], interval="prediction"))
    assert_frame_equal(loaded.random_effects["g"], fit.random_effects["g"])
    close(jaxmle.compare(loaded.refit(fix={"day": 0}), loaded)["df"].iloc[1], 1)
    assert b"confidential" not in path.read_bytes() and isinstance(loaded, jaxmle.Fit)
    assert_frame_equal(pickle.loads(pickle.dumps(reopened(loaded, path))).anova(), fit.anova())


def test_later_calls_are_made_again_too(path):
    fit = glm("count ~ x + arm", DATA, "poisson").fit().refit(fix={"x": 0.1}).robust(cluster="g")
    assert_frame_equal(reopened(fit, path).table(0.9), fit.table(0.9))
    fit = fit.refit(DATA[10:])
    close(reopened(fit, path).fitted, fit.fitted)
    known = sparse.eye_array(DATA.g.nunique(), format="csr"), sorted(set(DATA.g))
    fit = lmm("y ~ x + (1 | g)", DATA, known_precision={"g": known}).fit()
    close(reopened(fit, path).fitted, fit.fitted)
    fit = jaxmle.distribution("weibull", jaxmle.censored(DATA.amount, DATA.amount + 1)).fit()
    assert_frame_equal(reopened(fit, path).quantile(0.5), fit.quantile(0.5))


def test_without_the_data(path):
    fit = glm("count ~ x + arm", DATA, "poisson", freq_weights=DATA.w.tolist()).fit()
    loaded = reopened(fit, path, data=False)
    assert DATA.x.to_numpy().tobytes()[:16] not in path.read_bytes() and b", 1, " not in path.read_bytes()
    assert_frame_equal(loaded.derive(lambda p: p["x"] ** 2), fit.derive(lambda p: p["x"] ** 2))
    with pytest.raises(ValueError, match="lacks data and freq_weights"):
        loaded.predict()
    close(jaxmle.load(path, data=DATA, freq_weights=DATA.w).fitted, fit.fitted)


def test_a_hand_written_fit_needs_its_function_and_its_data(path):
    fit = jaxmle.fit(line, line_start(), DATA, penalty=(ridge := lambda p: p["x"] ** 2))
    loaded = reopened(fit, path)
    assert_frame_equal(loaded.cov, fit.cov, check_exact=True)
    assert_frame_equal(loaded.table(0.8), fit.table(0.8))
    assert list(loaded.params.items()) == list(fit.params.items()) and loaded.status == "interior"
    with pytest.raises(ValueError, match="lacks loglik, data and penalty"):
        loaded.robust()
    assert_frame_equal(jaxmle.load(path, loglik=line, data=DATA, penalty=ridge).robust().cov, fit.robust().cov)
    with pytest.raises(ValueError, match="do not give the saved fit"):
        jaxmle.load(path, loglik=line, data=DATA.assign(y=DATA.y + 1), penalty=ridge)


@pytest.mark.parametrize("kind", ["groups", "responses", "by hand", "replicates"])
def test_many_fits(kind, path):
    fits = {
        "groups": lambda: lmm("y ~ x", DATA).fit_many(by="arm"),
        "responses": lambda: KINDS["lmm"](DATA, np.array([DATA.y, DATA.y[::-1], np.nan * DATA.y])),
        "by hand": lambda: KINDS["likelihood"](DATA, by="arm"),
        "replicates": lambda: KINDS["likelihood"](DATA).bootstrap(9),
    }
    with jaxmle.problem.messages.quietly():
        loaded = reopened(fits := fits[kind](), path)
    assert_frame_equal(loaded.table(), fits.table())
    assert list(loaded.status) == list(fits.status) and loaded.labels.equals(fits.labels) and loaded._made is None
    assert_frame_equal(loaded.loc[fits.labels[1]].table(), fits[1].table(), check_names=False)
    assert_frame_equal(loaded.confint(), fits.confint())
    if kind in ("groups", "responses"):
        close(loaded[1:][0].fitted, fits[1].fitted)
        close(reopened(fits[1], path).fitted, fits[1].fitted)


def test_data_that_changed_are_not_saved_and_the_old_file_stays(path):
    data = {"x": DATA.x.to_numpy().copy(), "y": DATA.y.to_numpy().copy()}
    fit = lmm("y ~ x", data).fit()
    fit.save(path)
    before, data["x"][0] = path.read_bytes(), 9.0
    with pytest.raises(ValueError, match="changed"):
        fit.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def rewritten(path, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        members = {name: old.read(name) for name in old.namelist()}
        contents = json.loads(members["fit.json"])
        change(contents, members)
        for name, data in (members | {"fit.json": json.dumps(contents)}).items():
            new.writestr(name, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda contents, _: contents.update(format=2), "newer"),
        (lambda contents, _: contents["results"].pop("table"), "lacks table"),
        (lambda contents, _: contents["calls"].append(["save", {"path": "x"}]), "makes no fit"),
        (lambda contents, _: contents["results"].update(title={"eval": ["1"]}), "damaged"),
        (lambda _, members: members.update({"0.npy": bytes(10**6)}), "size that it declares"),
        (lambda _, members: members.update(more=bytes(2**27)), "would unpack"),
    ],
)
def test_a_file_that_was_altered(change, message, path):
    lmm("y ~ x", DATA).fit().save(path)
    rewritten(path, change)
    with pytest.raises(ValueError, match=message):
        jaxmle.load(path)


def test_damage_anywhere_is_noticed_or_harmless(path):
    (fit := lmm("y ~ x", DATA).fit()).save(path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 97):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert jaxmle.load(path).table().equals(fit.table())
            except ValueError as error:
                assert "damaged" in str(error)


def test_the_files_of_format_1_open_whole():
    """They were written when the format was new, and are never to be written again."""
    fit = jaxmle.load(STORED / "format_1_formula.zip")
    close(fit.coef, lmm("y ~ x + arm + (1 | g)", DATA).fit().coef, 1e-6)
    close(np.diff(fit.predict({"x": [0, 1], "arm": ["new"] * 2}, random=False)), fit.coef["x"], 1e-6)
    assert fit.confint(method="wald").shape == (len(fit.cov), 2) and fit.table(0.9)["df"].max() == DATA.g.nunique() - 1
    many = jaxmle.load(STORED / "format_1_by_hand.zip", loglik=line, data=DATA)
    close(many.params["x"], [np.polyfit(rows.x, rows.y, 1)[0] for _, rows in DATA.groupby("arm")])


def test_a_table_of_fits(path):
    fits = {"50% & <b>": lmm("y ~ x + (1 | g)", DATA).fit(), "a_b": reopened(lmm("y ~ x + arm", DATA).fit(), path)}
    shown, row = jaxmle.table(fits, digits=2), fits["a_b"].table().loc["x"]
    assert shown.loc["x", "a_b"] == f"{row.estimate:.2f} ({row.stderr:.2f})" and fits["a_b"]._made is None
    assert shown.loc["sd(Intercept|g)", "a_b"] == "" and list(shown.index).index("sigma") > 2
    assert r"50\% \& \textless{}b\textgreater{} & a\_b \\" in shown.to_latex() and "<b>" not in shown.to_html()
    ratios = jaxmle.table(list(fits.values()), names={"x": "dose"}, exponentiate=True)
    assert ratios.loc["dose", "(2)"].startswith(f"{np.exp(row.estimate):.3f}") and len(ratios) == 5
