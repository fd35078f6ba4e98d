"""Regression from a formula."""

import warnings

import numpy as np
from harness import LOOPED_FITS, Result, agree, timed, workload
from workloads_large import fit_logistic, logistic_data


@workload
def many_negbin():
    """5,000 negative binomial responses on one design of 100 rows and 4 columns."""
    import pandas as pd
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
    return Result(first, warm, "statsmodels", seconds * len(Y) / LOOPED_FITS, 40, note)


@workload
def glm_large_20():
    """The logistic regression of large-20 from a data frame: by a formula, and by our hand-written likelihood."""
    import pandas as pd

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
    return Result(first, warm, "hand-written", seconds, 1, note)
