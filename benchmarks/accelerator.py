"""Time jobs on this machine's GPU beside its CPU: python benchmarks/accelerator.py [NAME ...]. With no name, all."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats
from workloads_large import fit_logistic, logistic_data
from workloads_many import fit_weibulls, weibull_data

import jaxmle

REPEATING_SECONDS, MOST_CALLS = 3, 12


def logistic(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def small(rng):
    x = rng.gamma(2, 3, 100)
    return lambda: jaxmle.fit(lambda p, x: stats.gamma.logpdf(x, p[0], scale=p[1]), jaxmle.positive(np.ones(2)), x)


def large(rows, columns, is_on_device=False):
    data = logistic_data(rows, columns)
    with jax.enable_x64():
        data = jax.block_until_ready(jax.device_put(data)) if is_on_device else data
    return lambda: fit_logistic(data, columns)


def mixture(rng):
    """Much arithmetic on few bytes."""
    x = rng.standard_t(5, 5_000_000) + 4 * rng.integers(3, size=5_000_000)
    init = {"centres": np.array([-1.0, 3, 9]), "scales": jaxmle.positive(np.ones(3)), "df": jaxmle.positive(8.0)}
    parts = lambda p, x: stats.t.logpdf(x[:, None], p["df"], p["centres"], p["scales"])
    return lambda: jaxmle.fit(lambda p, x: jax.nn.logsumexp(parts(p, x), 1) - np.log(3), init, x)


def glm(rng):
    data, names = logistic_data(4_000_000, 20), [f"x{k}" for k in range(19)]
    frame = pd.DataFrame(data["X"][:, 1:], columns=names).assign(y=data["y"])
    return lambda: jaxmle.glm(f"y ~ {' + '.join(names)}", frame, "binomial").fit()


def weibulls(count):
    x = weibull_data(count)
    return lambda: fit_weibulls(x)


def logistics(rng):
    X = rng.standard_normal((100_000, 200, 5))
    y = 1.0 * (rng.logistic(size=X.shape[:2]) < X @ [0.2, 0.5, -0.5, 0.3, 0])
    return lambda: jaxmle.fit_many(logistic, np.zeros(5), {"X": X, "y": y})


def negbins(rng):
    frame = pd.DataFrame(rng.normal(size=(100, 3)), columns=list("abc"))
    Y = rng.negative_binomial(2, 2 / (2 + np.exp(2 + frame.to_numpy() @ [0.5, -0.3, 0.2])), (100_000, 100))
    return lambda: jaxmle.glm("y ~ a + b + c", frame.assign(y=Y[0]), "negative_binomial").fit_many(Y)


def lmms(rng):
    g, day = np.divmod(np.arange(180), 10)
    u = rng.normal(size=(100_000, 18, 2))[:, g]
    Y = 25 * u[..., 0] + (10 + 6 * u[..., 1]) * day + 25 * rng.normal(size=(100_000, 180))
    return lambda: jaxmle.lmm("y ~ day + (day | g)", pd.DataFrame({"y": Y[0], "day": day, "g": g})).fit_many(Y)


def latents(rng, groups=500_000):
    g = np.repeat(np.arange(groups), 5)
    data = {"g": g, "y": rng.poisson(np.exp(1 + rng.normal(0, 0.5, groups)[g]))}
    init = {"mu": 0.0, "u": jaxmle.latent(np.zeros(groups)), "tau": jaxmle.positive(1.0)}

    def joint(p, d):
        rows = stats.poisson.logpmf(d["y"], jnp.exp(p["mu"] + p["u"][d["g"]]))
        return rows.sum() + stats.norm.logpdf(p["u"], 0.0, p["tau"]).sum()

    return lambda: jaxmle.fit(joint, init, data)


def gaussian_process(rng, n=1500):
    at = rng.uniform(size=(n, 2))
    data = {"distance": np.linalg.norm(at[:, None] - at, axis=-1)}
    data["y"] = np.linalg.cholesky(np.exp(-data["distance"] / 0.2) + 0.3 * np.eye(n)) @ rng.normal(size=n)

    def loglik(p, d):
        covariance = p[0] * jnp.exp(-d["distance"] / p[1]) + p[2] * jnp.eye(n)
        return stats.multivariate_normal.logpdf(d["y"], jnp.zeros(n), covariance)

    return lambda: jaxmle.fit(loglik, jaxmle.positive(np.array([0.5, 0.1, 0.5])), data)


JOBS = {
    "small": small,
    "large-20": lambda _: large(1_000_000, 20),
    "large-200": lambda _: large(1_000_000, 200),
    "large-on-device": lambda _: large(1_000_000, 200, is_on_device=True),
    "mixture": mixture,
    "glm": glm,
    "few-weibull": lambda _: weibulls(20_000),
    "many-weibull": lambda _: weibulls(1_000_000),
    "many-logistic": logistics,
    "many-negbin": negbins,
    "many-lmm": lmms,
    "latents": latents,
    "gaussian-process": gaussian_process,
}


def measure(name, platforms):
    """The seconds of each call, and the log-likelihoods. Starting the backend is not counted."""
    jax.config.update("jax_platforms", platforms)
    jax.block_until_ready(jax.device_put(0.0))
    call, seconds = JOBS[name](np.random.default_rng(0)), []
    while len(seconds) < 2 or (sum(seconds[1:]) < REPEATING_SECONDS and len(seconds) < MOST_CALLS):
        start = time.perf_counter()
        fit = call()
        seconds.append(time.perf_counter() - start)
    assert np.all(fit.converged)
    return seconds, fit.loglik


def main():
    print(f"JAX {jax.__version__}, {multiprocessing.cpu_count()} cores; seconds of the first and the quickest call")
    for name in sys.argv[1:] or JOBS:
        found = {}
        for platforms in ("cpu", "cuda,cpu"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found[platforms] = fresh.submit(measure, name, platforms).result()
        (on_cpu, expected), (on_gpu, loglik) = found.values()
        np.testing.assert_allclose(loglik, expected, rtol=1e-9, atol=1e-6)
        print(
            f"{name:<18} CPU {on_cpu[0]:7.3f} {min(on_cpu):7.3f}   GPU {on_gpu[0]:7.3f} {min(on_gpu):7.3f}", flush=True
        )


if __name__ == "__main__":
    main()
