"""One hand-written fit: the first of a process, and a custom model of moderate size."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from harness import Result, agree, timed, workload

FIRST_FIT = """
import time
start = time.perf_counter()
import jax
from jax.scipy.stats import norm
imported = time.perf_counter()
import jaxmle
init = {"mu": 0.0, "sigma": jaxmle.positive(1.0)}
fit = lambda: jaxmle.fit(lambda p, x: norm.logpdf(x, p["mu"], p["sigma"]), init, [4.4, 5.3, 5.2, 5.7, 4.7, 4.1])
assert abs(fit().params["sigma"] ** 2 - 1.82 / 6) < 1e-9
first = time.perf_counter()
fit()
print(imported - start, first - imported, time.perf_counter() - first)
"""


@workload
def first_fit():
    """`import jaxmle` and a first fit, against the import of JAX that precedes them."""
    with tempfile.TemporaryDirectory() as bytecode:  # As after an install, which compiles the modules.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        runs = [subprocess.check_output([sys.executable, "-c", FIRST_FIT], env=env).split() for _ in range(6)]
    importing, first, warm = np.median(np.array(runs[1:], float), axis=0)
    note = f"{first / importing:.2f} times the {importing:.2f} s of importing JAX (at most 2)"
    return Result(first, warm, note=note, holds=first <= 2 * importing)


def censored_weibull(xp, beta, log_shape, X, log_time, event):
    z = (log_time - X @ beta) * xp.exp(log_shape)
    return event * (z + log_shape - log_time) - xp.exp(z)


@workload
def custom():
    """A censored Weibull regression: 50,000 rows, 6 parameters."""
    import jax.numpy as jnp
    from iminuit import Minuit

    import jaxmle

    rng = np.random.default_rng(0)
    X = np.c_[np.ones(50_000), rng.normal(size=(50_000, 4))]
    life, censoring = np.exp(X @ [1, 0.5, -0.3, 0.2, 0]) * rng.weibull(1.5, len(X)), rng.exponential(8, len(X))
    data = {"X": X, "log_time": np.log(np.minimum(life, censoring)), "event": (life < censoring).astype(float)}

    def ours():
        loglik = lambda p, d: censored_weibull(jnp, **p, **d)
        return jaxmle.fit(loglik, {"beta": np.zeros(5), "log_shape": 0.0}, data)

    def theirs():
        minuit = Minuit(lambda p: -censored_weibull(np, p[:5], p[5], **data).sum(), np.zeros(6))
        minuit.errordef = Minuit.LIKELIHOOD
        return minuit.migrad().hesse()

    fit, first, warm = timed(ours)
    minuit, _, seconds = timed(theirs)
    agree(fit.table()["estimate"], minuit.values, minuit.errors)
    return Result(first, warm, "iminuit", seconds)
