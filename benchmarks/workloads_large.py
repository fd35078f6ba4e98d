"""One large dataset, in memory or as a stream."""

import warnings

import numpy as np
from harness import Result, agree, megabytes, reset_peak_memory, timed, workload


def logistic_data(rows, columns):
    """An intercept, and columns whose neighbours correlate 0.7."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    for block in np.array_split(X, rows // 5000):
        for k in range(1, columns):
            block[:, k] = 0.7 * block[:, k - 1] + np.sqrt(1 - 0.7**2) * block[:, k]
    X[:, 0] = 1
    beta = rng.normal(size=columns) / np.sqrt(columns)
    return {"X": X, "y": (rng.logistic(size=rows) < X @ beta).astype(float)}


def fit_logistic(data, columns):
    import jax.numpy as jnp

    import jaxmle

    def loglik(beta, d):
        eta = d["X"] @ beta
        return d["y"] * eta - jnp.logaddexp(0.0, eta)

    return jaxmle.fit(loglik, np.zeros(columns), data)


def against_fastest_peer(columns):
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import LogisticRegression

    data = logistic_data(1_000_000, columns)
    fit, first, warm = timed(lambda: fit_logistic(data, columns), 3)
    peers = {
        "scikit-learn": LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-6),
        "glum": GeneralizedLinearRegressor(family="binomial", alpha=0, fit_intercept=False, gradient_tol=1e-6),
    }
    seconds = {}
    for name, peer in peers.items():
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            seconds[name] = timed(lambda peer=peer: peer.fit(data["X"], data["y"]), 3)[2]
        agree(fit.params, peer.coef_.ravel(), fit.stderr)
    fastest = min(seconds, key=seconds.get)
    return Result(first, warm, fastest, seconds[fastest])


@workload
def large_20():
    """A hand-written logistic regression, 1e6 × 20."""
    return against_fastest_peer(20)


@workload
def large_100():
    """The same, 1e6 × 100."""
    return against_fastest_peer(100)


@workload
def large_scaling():
    """The same, 1e7 × 20: time against 1e6 rows, and memory beyond the data."""
    import jaxmle  # noqa: F401  (Its import is no part of a fit's memory.)

    data = logistic_data(10_000_000, 20)
    size, before = sum(array.nbytes for array in data.values()) / 2**20, reset_peak_memory()
    _, first, warm = timed(lambda: fit_logistic(data, 20), 1)
    extra = megabytes() - before
    tenth = timed(lambda: fit_logistic({name: array[:1_000_000] for name, array in data.items()}, 20))[2]
    note = f"{warm / tenth:.1f} times the time of 1e6 rows; {extra:.0f} MB beyond the data's {size:.0f} MB"
    return Result(first, warm, note=note, holds=warm / tenth < 13 and extra < size / 2)


@workload
def large_stream():
    """A logistic regression on a stream of 1e8 rows and 5 columns, which is 4.5 GB."""
    import jaxmle

    block, passes = logistic_data(500_000, 5), []

    def batches():
        passes.append(1)
        return ({name: array.copy() for name, array in block.items()} for _ in range(200))

    fit, first, warm = timed(lambda: fit_logistic(jaxmle.stream(batches), 5), 1)
    agree(fit.params, fit_logistic(block, 5).params, fit.stderr, 1e-3)
    note = f"{len(passes) // 2} passes; {megabytes():.0f} MB for the whole process"
    return Result(first, warm, note=note, holds=megabytes() < 1000)
