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
    theirs, _, seconds = timed(lambda: pyfixest.fepois("y ~ a + b + c + d | g", frame, vcov="iid").coef(), repeats=3)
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
