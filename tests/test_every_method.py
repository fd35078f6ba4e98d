"""Every public member of every kind of fit, single and batched, fresh and pickled.

Each gives an answer that is checked against the fit's other members, or a `ValueError` that is expected for that kind.
A pickle and a member of a batch must give what the fresh single fit gives.
"""

import inspect
import pickle
import re
import tempfile
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from fit_kinds import KINDS, SLOPES, batches, table

import jaxmle
from jaxmle.problem.history import history_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA, CHECKS = table(0), {}
BATCHED = [kind for kind in KINDS if not re.search("stream|lifetimes|cox|distribution", kind)]


def close(actual, expected, rtol=1e-5, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol, atol)


def checks(names, refused="$^"):
    """Register the check of some members. It returns numbers, and may be `refused` by the kinds that match."""

    def register(function):
        CHECKS[function.__name__] = function, names.split(), refused
        return function

    return register


def estimate(fit, name):
    return fit.derive(lambda p: p[name])["estimate"].to_numpy()


def inside(frame):
    """The intervals hold their estimates."""
    frame = frame.dropna(subset=["lower", "upper"])
    assert (
        len(frame)
        and ((frame["lower"] <= frame["estimate"] + 1e-9) & (frame["estimate"] <= frame["upper"] + 1e-9)).all()
    )
    return frame[["estimate", "lower", "upper"]]


@checks("params stderr cov derive table confint")
def errors(fit, x):
    row, derived = fit.table().loc[x], fit.derive(lambda p: 2 * p[x]).iloc[0]
    close(derived[["estimate", "stderr"]], 2 * row[["estimate", "stderr"]])
    close(np.sqrt(fit.cov.loc[x, x]), row["stderr"])
    close(fit.confint(names=[x]).iloc[0], row[["lower", "upper"]])
    assert type(fit.params) is type(fit.stderr) and list(fit.params) == list(fit.stderr)
    return fit.table()[["estimate", "stderr", "lower", "upper"]]


@checks("status converged loglik aic aicc bic nobs steps summary")
def verdict(fit, x):
    assert fit.converged and fit.status in ("interior", "boundary", "kink") and fit.steps >= 0
    assert x in str(fit.summary()) and str(fit.status) in repr(fit)
    if np.isfinite(fit.aic):
        close((fit.bic - fit.aic) / (np.log(fit.nobs) - 2), count := len(fit.cov))
        close(fit.aicc - fit.aic, 2 * count * (count + 1) / (fit.nobs - count - 1))
    return [fit.loglik, fit.aic, fit.bic, fit.nobs]


@checks("confint", "survey")
def profile(fit, x):
    return inside(fit.confint(method="profile", names=[x]).assign(estimate=estimate(fit._by_ml(), x)))


@checks("save")
def saved(fit, x):
    """What needs the fit to be made again is tried in `test_a_saved_fit`."""
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := f"{folder}/fit.zip")
        loaded = jaxmle.load(path)
    assert loaded.status == fit.status and loaded.cov.equals(fit.cov) and loaded.table().equals(fit.table())
    return loaded.loglik


@checks("refit")
def held(fit, x):
    value = estimate(fit, x)[0]
    again, moved = fit.refit(), fit.refit(fix={x: 1.2 * value})
    close([*estimate(again, x), *estimate(moved, x)], [value, 1.2 * value], 1e-4)
    assert moved.cov.loc[x, x] == 0 and "Fixed: " + x in str(moved.summary())
    return [again.loglik, moved.loglik]


@checks("objective", "stream|quasi")
def objective(fit, x):
    with jax.enable_x64():
        close(top := fit.objective({}), fit.loglik, 1e-7)
    return top


@checks("robust", "kink|latent, series|crossed|product|lmm, dispersion|glmm, cox")
def sandwich(fit, x):
    robust = fit.robust()
    close(estimate(robust, x), estimate(fit, x))
    assert 0.3 < robust.table().loc[x, "stderr"] / fit.table().loc[x, "stderr"] < 3.5
    close(robust.robust().cov, robust.cov)
    return robust.table().loc[x, ["stderr", "lower", "upper"]]


@checks("robust", "kink|latent, series|crossed|product|lmm, dispersion|glmm, cox|stream")
def clusters(fit, x):
    row = fit.robust(cluster=DATA["g"]).table().loc[x]
    assert 5 < row["df"] <= 19 and 0.3 < row["stderr"] / fit.table().loc[x, "stderr"] < 3.5
    return row[["stderr", "lower", "upper"]]


@checks("influence", "stream|lmm, series|latent|glmm, cox")
def influence(fit, x):
    table = fit.influence()
    assert len(table) == fit.kept.sum() and (table["cooks_distance"] >= 0).all()
    return table["cooks_distance"]


@checks("bootstrap", "stream|latent, series|firth")
def bootstrap(fit, x):
    replicates = fit.bootstrap(2, 0)
    values = estimate(replicates, x)[replicates.converged]
    assert len(values) and (abs(values - estimate(fit, x)) < 1.5).all() and (values != estimate(fit, x)).all()
    return values


@checks("sample", "kink")
def draws(fit, x):
    sample = fit.sample(400, 0)
    assert jax.tree.map(lambda leaf: leaf.shape[1:], sample) == jax.tree.map(np.shape, fit.params)
    spread = jax.tree.leaves(jax.tree.map(lambda leaf, stderr: np.ravel(leaf.std(0) / stderr), sample, fit.stderr))
    assert 0.8 < np.nanmedian(np.concatenate(spread)) < 1.3
    return np.concatenate(spread)


@checks("check_laplace", "^(?!.*(latent|glmm|^lmm|meta|reml|predictor$))|weights")
def laplace(fit, x):
    found = fit.check_laplace(100, 0)
    assert abs(found.loglik - fit.loglik) < 1 and not (abs(found.shift) > 0.5).any()
    return [found.loglik, *found.shift]


@checks("by_level", ".")
def by_level(fit, x):
    return fit.by_level(x, "arm")


@checks("coef model reml sigma contrast anova")
def coefficients(fit, x):
    name = fit.coef.index[-1]
    row, test = fit.table().loc[name], fit.contrast({name: 1.0}).iloc[0]
    close([fit.coef[name], *test[["estimate", "stderr"]]], row[["estimate", "estimate", "stderr"]])
    assert fit.anova()["pvalue"].between(0, 1).all() and fit.reml == ("REML" in repr(fit))
    assert not np.any(fit.sigma <= 0)
    assert fit.model.frame.formula in repr(fit)
    return fit.anova()[["statistic", "pvalue"]]


@checks("means slopes", "multinomial")
def means(fit, x):
    name = next(name for name in fit.coef.index if "arm" in name)
    close(np.diff(fit.means("arm", scale="link").table()["estimate"]), fit.coef[name])
    if x in fit.coef:
        close(fit.slopes("x").table()["estimate"], fit.coef[x])
    return inside(fit.means("arm").table())


@checks("effects", "cox")
def marginal_effects(fit, x):
    found = fit.effects("arm", data=DATA)
    first, second = (np.asarray(fit.predict(DATA.assign(arm=arm))).mean(0) for arm in sorted(DATA["arm"].unique()))
    close(found["estimate"], np.ravel(second - first))
    return found[["estimate", "stderr"]]


@checks("predict")
def predictions(fit, x):
    close(fit.predict(DATA[4::-1])[::-1], found := fit.predict(DATA[:5]))
    assert len(found) == 5 and np.isfinite(np.asarray(found)).all()
    return found


@checks("fitted kept", "stream")
def fitted(fit, x):
    assert fit.kept.all() and len(fit.fitted) == len(DATA)
    if not fit.model.frame.residual:
        close(fit.fitted, fit.predict(DATA))
    return fit.fitted


@checks("residuals", "stream|predictor|ordinal|multinomial")
def residuals(fit, x):
    if fit.model.response.has_baseline:
        close(fit.residuals.sum(), 0)
        return fit.residuals
    close((fit.residuals + fit.fitted) * fit.model.frame.columns.get("trials", 1), fit.model.frame.response)
    return fit.residuals


@checks("monte_carlo_error")
def monte_carlo_error(fit, x):
    assert list(fit.monte_carlo_error.index) == [*fit.cov.index, "loglik"] and fit.monte_carlo_error.max() < 0.1
    return fit.monte_carlo_error


@checks("random_cov random_effects random_stderr")
def effects(fit, x):
    assert list(fit.random_cov) == list(fit.random_effects) == list(fit.random_stderr)
    for name, cov in fit.random_cov.items():
        assert np.max(fit.random_stderr[name]) <= np.sqrt(np.max(cov)) + 1e-9  # The data can only add to what is known.
    return np.concatenate([[0], *(np.ravel(each) for each in fit.random_effects.values())])


@checks("group_coefficients", "^(?!glmm|meta|lmm|predictor$)|series|lmm, dispersion")
def group_coefficients(fit, x):
    table, effects = (
        fit.group_coefficients()["a:g" if "a" in fit.params else "g"],
        next(iter(fit.random_effects.values())),
    )
    intercepts = table["estimate"].to_numpy()[:: effects.shape[1]]
    close(intercepts, (0 if fit.model.response.has_baseline else fit.coef.iloc[0]) + effects.iloc[:, 0])
    return table


@checks("predict_function", "ordinal|latent")
def functions_of_rows(fit, x):
    name = next(iter(fit.model.frame.predictors))
    table = fit.predict_function(lambda p, d: p[name] + d["x"], DATA[:3])
    close(table["estimate"], fit.predict(DATA[:3], scale="link", predictor=name) + DATA["x"][:3])
    return table


@checks("residual_cov", "^(?!lmm, series)")
def residual_cov(fit, x):
    variances = np.diag(fit.residual_cov)
    if "specific_sd" in (structure := fit.params["residual"]):
        close(variances, structure["loadings"] ** 2 + structure["specific_sd"] ** 2)
    else:
        close(variances, np.repeat(fit.sigma**2, len(variances) // np.size(fit.sigma)))
    return fit.residual_cov


@checks("simulate", "cox|stream|predictor|quasi")
def simulations(fit, x):
    draws = fit.simulate(20, 0)
    assert draws.shape == (20, fit.nobs) and np.isfinite(draws).all() and draws.std(0).mean() > 0
    return draws


@checks("residual_table", "stream|predictor|multinomial")
def residual_table(fit, x):
    found = fit.residual_table()
    response = found["response"] if "response" in found else -found["martingale"]
    assert len(found) == len(DATA) and not found["quantile"].corr(response, "spearman") < 0.3
    return found


@checks("check", "stream|predictor|quasi|ordinal|multinomial|lifetimes|survey")
def check(fit, x):
    found = fit.check(20)
    assert found["pvalue"].between(0, 1).all()
    return found


@checks("concordance")
def concordance(fit, x):
    found = fit.concordance()
    assert 0.5 < found < 1
    return found


@checks("r2", "cox|stream|predictor|multinomial")
def r2(fit, x):
    found = fit.r2()
    assert 0 < found["marginal"] <= found["conditional"] < 1
    return found


@checks("smooths", "^(?!.*smooth)")
def smooths(fit, x):
    tests = fit.smooths()
    assert tests["edf"].between(1 - 1e-6, 4).all() and tests["pvalue"].between(0, 1).all()
    return tests


@checks("heterogeneity", "^(?!meta)")
def heterogeneity(fit, x):
    close(fit.heterogeneity()["tau"], fit.params["sd"]["g"])
    return fit.heterogeneity()


@checks("quantile survival family", "^lmm|least|meta|predictor|quasi|ordinal|multinomial")
def tails(fit, x):
    rows = {"data": DATA[:1]} if hasattr(fit, "model") else {}
    median = fit.quantile([0.5], **rows)["estimate"].iloc[0]
    assert fit.survival([median], **rows)["estimate"].iloc[0] <= 0.5 + 1e-6
    assert fit.survival([median - 0.01], **rows)["estimate"].iloc[0] > 0.5
    return median


def members(result):
    return {name for name, _ in inspect.getmembers(type(result)) if not name.startswith("_")}


def answers(fit, kind):
    """Each check's numbers, or its refusal."""
    found = {}
    for name, (function, needed, _) in CHECKS.items():
        if needed[0] in members(fit):
            try:
                found[name] = function(fit, SLOPES[kind])
            except ValueError as error:
                found[name] = error
    return found


@cache
def fresh(kind):
    fit = KINDS[kind](DATA)
    return fit, answers(fit, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fresh_fit(kind):
    fit, found = fresh(kind)
    assert members(fit) <= {member for _, needed, _ in CHECKS.values() for member in needed}
    refusals = {name: str(answer) for name, answer in found.items() if isinstance(answer, ValueError)}
    assert {name: text for name, text in refusals.items() if not re.search(CHECKS[name][2], kind)} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle(kind):
    """It may lack a function of the user's, and then says so."""
    fit, expected = fresh(kind)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy.summary()) == str(fit.summary())
    for name, answer in answers(copy, kind).items():
        if not isinstance(answer, ValueError):
            close(answer, expected[name], 1e-4, 1e-6)
        elif not isinstance(expected[name], ValueError):
            assert "pickle" in str(answer) and re.search("likelihood|latent|predictor|distribution|stream", kind), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_fit(kind, tmp_path):
    fit = fresh(kind)[0]
    fit.save(path := tmp_path / "fit.zip")
    given = {"data": batches(DATA) if "stream" in kind else DATA}
    given = {name: value for call in history_of(fit) for name, value in call.arguments.items()} | given
    loaded = jaxmle.load(path, **{name: given[name] for name in jaxmle.load(path)._absent})
    close(loaded.confint(0.9, "wald"), fit.confint(0.9, "wald"))


@pytest.mark.parametrize("kind", BATCHED)
def test_a_batch(kind):
    make, x, (fit, expected) = KINDS[kind], SLOPES[kind], fresh(kind)
    if hasattr(make, "response"):
        fits = make(DATA, np.array([table(1)[make.response], DATA[make.response]], float))
    else:
        fits = make(pd.concat([table(1).assign(k=0), DATA.assign(k=1)], ignore_index=True), "k")
    for batch in (fits, pickle.loads(pickle.dumps(fits))):
        assert list(batch.labels) == [0, 1] and batch.converged[1] and batch.status[1] == fit.status
        close([getattr(batch, name)[1] for name in ("loglik", "aic", "bic", "nobs")], expected["verdict"])
        close([batch.last.loglik[1], batch.loc[1].loglik, batch[1:].loglik[0]], fit.loglik)
        close(batch.table().loc[1, expected["errors"].columns], expected["errors"], 2e-3, 1e-5)
        close(batch.confint(method="wald").loc[1], fit.confint(method="wald"), 2e-3, 1e-5)
        close(batch.cov[1], fit.cov, 2e-3, 1e-5)
        close(estimate(batch, x)[1], estimate(fit, x), 1e-4)
        assert x in str(batch.summary())
        if hasattr(fit, "model"):
            close(batch.coef.loc[1], fit.coef, 1e-4, 1e-6)
            close(batch.anova().loc[1, ["statistic", "pvalue"]], expected["coefficients"], 2e-3)
            close(batch.sigma[1], fit.sigma, 1e-4)
            for name, cov in fit.random_cov.items():
                close(batch.random_cov[name][1], cov, 2e-3, 1e-5)
            if not isinstance(expected["means"], ValueError):
                close(batch.means("arm").table().loc[1, ["estimate", "lower", "upper"]], expected["means"], 1e-3)
    if not isinstance(expected["sandwich"], ValueError):
        close(fits.robust().table().loc[(1, x), ["stderr", "lower", "upper"]], expected["sandwich"], 1e-3)
    for name in ("errors", "held", "clusters", "objective", "profile"):
        if not isinstance(expected[name], ValueError):
            close(CHECKS[name][0](fits[1], x), expected[name], 2e-3, 1e-5)
