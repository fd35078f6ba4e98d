"""Regressions on fixed factors, and the jobs that follow a fit."""

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload


def policies(rows, levels):
    """Two numbers and a categorical column for each count of `levels`, and a linear predictor of them all."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(size=rows), "value": rng.normal(size=rows)})
    eta = 0.3 * frame["age"].to_numpy() - 0.2 * frame["value"].to_numpy()
    for k, count in enumerate(levels):
        codes = rng.integers(count, size=rows)
        frame[f"f{k}"], eta = pd.Categorical(codes), eta + rng.normal(0, 0.2, count)[codes]
    return frame, eta, rng


def by_glum(X, y):
    from glum import GeneralizedLinearRegressor

    options = {"family": "poisson", "alpha": 0, "drop_first": True, "robust": False, "gradient_tol": 1e-7}
    return GeneralizedLinearRegressor(**options).fit(X, y, store_covariance_matrix=True)


@workload
def glm_factors():
    """400,000 counts on six factors of 4 to 80 levels."""
    import jaxmle

    X, eta, rng = policies(400_000, (80, 45, 25, 16, 10, 4))
    frame = X.assign(y=rng.poisson(np.exp(eta - 1)))
    fit, first, warm = timed(lambda: jaxmle.glm("y ~ .", frame, "poisson").fit())
    theirs, _, seconds = timed(lambda: by_glum(X, frame["y"]))
    agree(fit.coef.iloc[1:], theirs.coef_, fit.stderr["mean"][1:])
    return Result(first, warm, "glum", seconds)


@workload
def predict_factors():
    """Expected counts for 1,000,000 new rows with four factors."""
    import jaxmle

    X, eta, rng = policies(1_030_000, (50, 24, 10, 6))
    old, new, y = X[:30_000], X[30_000:], rng.poisson(np.exp(eta[:30_000]))
    fit, model = jaxmle.glm("y ~ .", old.assign(y=y), "poisson").fit(), by_glum(old, y)
    ours, first, warm = timed(lambda: fit.predict(new))
    theirs, _, seconds = timed(lambda: model.predict(new))
    agree(ours, theirs, 0.01 * theirs)
    return Result(first, warm, "glum", seconds)


@workload
def three_way():
    """Least squares on 500,000 rows, with fixed factors of 20,000, 1,000 and 200 levels, which the peer absorbs."""
    import pyfixest

    import jaxmle

    X, eta, rng = policies(500_000, (20_000, 1000, 200))
    frame = X.assign(y=rng.normal(eta))
    fit, first, warm = timed(lambda: jaxmle.lmm("y ~ .", frame).fit())
    theirs, _, seconds = timed(lambda: pyfixest.feols("y ~ age + value | f0 + f1 + f2", frame, vcov="iid").coef())
    agree(fit.coef[["age", "value"]], theirs, fit.stderr["mean"][1:3])
    return Result(first, warm, "pyfixest", seconds)


@workload
def multinomial():
    """Five unordered levels on eight columns of 150,000 rows. The peer gives no standard errors."""
    from sklearn.linear_model import LogisticRegression

    import jaxmle

    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 8))
    y = (X @ rng.normal(0, 0.4, (8, 5)) + rng.gumbel(size=(len(X), 5))).argmax(1)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=pd.Categorical(y))
    fit, first, warm = timed(lambda: jaxmle.glm("y ~ .", frame, "multinomial").fit())
    theirs, _, seconds = timed(lambda: LogisticRegression(C=np.inf, tol=1e-8).fit(X, y))
    agree(fit.predict(frame[:100]), theirs.predict_proba(X[:100]), 1e-3)
    return Result(first, warm, "scikit-learn", seconds)


@workload
def clustered_errors():
    """The sandwich of a Poisson regression on 1,000,000 rows and 15 columns, in 5,000 clusters."""
    import statsmodels.api as sm
    from statsmodels.stats.sandwich_covariance import cov_cluster

    import jaxmle

    rng = np.random.default_rng(0)
    X, cluster = rng.normal(size=(1_000_000, 15)), rng.integers(5000, size=1_000_000)
    y = rng.poisson(np.exp(X.mean(1) + rng.normal(0, 0.3, 5000)[cluster]))
    fit = jaxmle.glm("y ~ .", pd.DataFrame(X).add_prefix("x").assign(y=y), "poisson").fit()
    peer = sm.Poisson(y, sm.add_constant(X), check_rank=False).fit(fit.coef.to_numpy(), disp=0)
    ours, first, warm = timed(lambda: fit.robust(cluster=cluster).stderr["mean"])
    theirs, _, seconds = timed(lambda: np.sqrt(cov_cluster(peer, cluster).diagonal()))
    agree(ours, theirs, ours, 1e-3)
    return Result(first, warm, "statsmodels", seconds)
