"""Regression from a formula."""

import warnings

import numpy as np
import pandas as pd
from harness import LOOPED_FITS, Result, agree, megabytes, timed, workload
from workloads_large import fit_logistic, logistic_data


@workload
def many_negbin():
    """5,000 negative binomial responses on one design of 100 rows and 4 columns."""
    from statsmodels.api import NegativeBinomial

    import jaxmle

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(100), np.arange(100) % 2, rng.normal(size=(100, 2))])
    means = np.exp(rng.normal([3, 0, 0, 0], [1, 0.5, 0.3, 0.3], (5000, 4)) @ X.T)
    sizes = rng.uniform(1, 8, (5000, 1))
    Y = rng.negative_binomial(sizes, sizes / (sizes + means))
    frame = pd.DataFrame(X[:, 1:], columns=["treated", "a", "b"])

    def by_statsmodels(y):
        result = NegativeBinomial(y, X).fit(disp=0, maxiter=200)
        return (result.params + 0 * result.bse)[:4]

    fits, first, warm = timed(lambda: jaxmle.glm("~ treated + a + b", frame, "negative_binomial").fit_many(Y))
    with warnings.catch_warnings(action="ignore"):
        theirs, _, seconds = timed(lambda: np.array([by_statsmodels(y) for y in Y[:LOOPED_FITS]]))
    assert fits.converged.all()
    done = np.flatnonzero(np.isfinite(theirs).all(1))
    agree(fits.coef.iloc[done], theirs[done], fits.stderr["mean"][done])
    note = f"the peer converged on {len(done)} of {LOOPED_FITS}"
    return Result(first, warm, "statsmodels", seconds * len(Y) / LOOPED_FITS, note)


@workload
def glm_large_20():
    """The logistic regression of large-20 from a data frame: by a formula, and by our hand-written likelihood."""

    import jaxmle

    data = logistic_data(1_000_000, 20)
    frame = pd.DataFrame(data["X"]).add_prefix("x").assign(y=data["y"])

    def by_hand():
        return fit_logistic({"X": np.ascontiguousarray(frame.iloc[:, :20]), "y": frame["y"]}, 20)

    fit, first, warm = timed(lambda: jaxmle.glm("y ~ . - x0", frame, "binomial").fit())
    theirs, _, seconds = timed(by_hand)
    agree(fit.coef, theirs.params, theirs.stderr)
    ready = timed(fit.model.fit)[2], timed(lambda: fit_logistic(data, 20))[2]
    note = "with the design at hand: glm {:.3f} s, hand-written {:.3f} s".format(*ready)
    return Result(first, warm, "hand-written", seconds, note)


@workload
def wide_factor():
    """A Poisson regression of 500,000 rows, with a fixed factor of 5,000 levels."""
    import pyfixest

    import jaxmle

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500_000, 4)), columns=list("abcd")).assign(g=rng.integers(5000, size=500_000))
    frame["y"] = rng.poisson(np.exp(frame.eval("0.4 * a - 0.2 * b + 0.1 * c") + rng.normal(0, 0.5, 5000)[frame["g"]]))
    table, first, warm = timed(
        lambda: jaxmle.glm("y ~ a + b + c + d + C(g)", frame, "poisson").fit().table().loc[list("abcd")]
    )
    theirs, _, seconds = timed(lambda: pyfixest.fepois("y ~ a + b + c + d | g", frame, vcov="iid").coef())
    agree(table["estimate"], theirs, table["stderr"])
    return Result(first, warm, "pyfixest", seconds)


@workload
def glm_stream():
    """A Poisson regression on a stream of 1e8 rows."""
    import jaxmle

    def batches():
        for seed in range(500):
            rng = np.random.default_rng(seed)
            x, arm = rng.normal(size=200_000), rng.integers(3, size=200_000)
            yield {"x": x, "arm": pd.Categorical.from_codes(arm, list("abc")), "y": rng.poisson(np.exp(0.3 * x))}

    fit, first, _ = timed(lambda: jaxmle.glm("y ~ x + arm", jaxmle.stream(batches), "poisson").fit(), repeats=0)
    agree(fit.coef, [0, 0.3, 0, 0], fit.table()["stderr"], within=4)
    return Result(first, np.nan, note=f"peak {megabytes():,.0f} MB", holds=megabytes() < 1000)


def patients(rows):
    """A table of six covariates, and a linear predictor of them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 6))).add_prefix("x")
    return frame, frame.to_numpy() @ np.linspace(-0.4, 0.4, 6), rng


@workload
def lifetimes():
    """A censored Weibull regression by formula, on 60,000 rows."""
    from lifelines import WeibullAFTFitter

    import jaxmle

    frame, eta, rng = patients(60_000)
    life, end = np.exp(eta) * rng.weibull(1.4, len(eta)), rng.uniform(0, 3, len(eta))
    frame = frame.assign(time=np.minimum(life, end), died=life < end)
    fit, first, warm = timed(lambda: jaxmle.glm("Surv(time, died) ~ .", frame, "weibull").fit())
    theirs, _, seconds = timed(lambda: WeibullAFTFitter().fit(frame, "time", "died").params_["lambda_"])
    agree(fit.coef.iloc[1:], theirs[fit.coef.index[1:]], fit.stderr["mean"][1:])
    return Result(first, warm, "lifelines", seconds)


@workload
def ordered_levels():
    """Proportional odds of six levels, on 30,000 rows."""
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    import jaxmle

    X, eta, rng = patients(30_000)
    grade = np.digitize(rng.logistic(eta), [-2, -1, 0, 0.7, 2])
    frame = X.assign(grade=pd.Categorical(grade, ordered=True))
    fit, first, warm = timed(lambda: jaxmle.glm("grade ~ .", frame, "ordinal").fit())
    theirs, _, seconds = timed(lambda: OrderedModel(grade, X, distr="logit").fit(method="bfgs", disp=0))
    agree(fit.coef[X.columns], theirs.params[X.columns], theirs.bse[X.columns])
    return Result(first, warm, "statsmodels", seconds)


@workload
def glm_bootstrap():
    """1,000 draws of the 3,000 rows of a logistic regression. The peer is a loop of statsmodels' fits."""
    from statsmodels.api import Logit, add_constant

    import jaxmle

    X, eta, rng = patients(3000)
    y, design = 1.0 * (rng.logistic(eta) > 0), add_constant(X.to_numpy())
    fit = jaxmle.glm("y ~ .", X.assign(y=y), "binomial").fit()
    replicates, first, warm = timed(lambda: fit.bootstrap(1000, seed=0))
    again = lambda rows: Logit(y[rows], design[rows], check_rank=False).fit(fit.coef.to_numpy(), disp=0).params
    _, _, seconds = timed(lambda: [again(rows) for rows in rng.integers(3000, size=(LOOPED_FITS, 3000))])
    agree(replicates.coef.std(), fit.stderr["mean"], fit.stderr["mean"], 0.15)
    return Result(first, warm, "statsmodels", seconds * 1000 / LOOPED_FITS)
