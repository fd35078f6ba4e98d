"""One fit each of a large model that has no peer here, with the memory of its process."""

import numpy as np
import pandas as pd
from harness import Result, agree, megabytes, timed, workload
from scipy import fft, signal, sparse


def once(fit, name, truth, most_megabytes):
    table, first, _ = timed(lambda: fit().confint(method="wald", names=name), repeats=0)
    agree(table.mean(axis=1), truth, table["upper"] - table["lower"], within=1)
    return Result(first, np.nan, note=f"peak {megabytes():,.0f} MB", holds=megabytes() < most_megabytes)


@workload
def lattice():
    """Poisson counts over a hand-written 300 x 300 field."""
    import jax.numpy as jnp
    from jax.scipy.stats import poisson

    import jaxmle

    rng, waves = np.random.default_rng(0), 4 * np.sin(np.pi * np.arange(300) / 600) ** 2
    spectrum = waves + waves[:, None]
    counts = rng.poisson(np.exp(1 + fft.idctn(rng.normal(size=(300, 300)) / np.sqrt(0.3 + 2 * spectrum), norm="ortho")))

    def joint(p, y):
        squares = (
            p["tie"] * sum((jnp.diff(p["u"], axis=k) ** 2).sum() for k in (0, 1)) + p["pull"] * (p["u"] ** 2).sum()
        )
        prior = (jnp.log(p["pull"] + p["tie"] * spectrum).sum() - squares) / 2
        return poisson.logpmf(y, jnp.exp(p["level"] + p["u"])).sum() + prior

    init = {
        "level": 0.0,
        "tie": jaxmle.positive(1.0),
        "pull": jaxmle.positive(1.0),
        "u": jaxmle.latent(np.zeros((300, 300))),
    }
    return once(lambda: jaxmle.fit(joint, init, counts), "level", 1, 2000)


@workload
def volatility():
    """A hand-written stochastic volatility model of 2,000 steps."""
    import jax.numpy as jnp
    from jax.scipy.stats import norm

    import jaxmle

    rng = np.random.default_rng(0)
    returns = rng.normal(size=2000) * np.exp(signal.lfilter([0.25], [1, -0.95], rng.normal(size=2000)) / 2)

    def joint(p, y):
        states = norm.logpdf(p["h"][0], 0, p["sd"] / jnp.sqrt(1 - p["phi"] ** 2))
        states += norm.logpdf(p["h"][1:], p["phi"] * p["h"][:-1], p["sd"]).sum()
        return states + norm.logpdf(y, 0, jnp.exp((p["level"] + p["h"]) / 2)).sum()

    init = {
        "level": 0.0,
        "phi": jaxmle.bounded(0.8, -1, 1),
        "sd": jaxmle.positive(0.5),
        "h": jaxmle.latent(np.zeros(2000)),
    }
    return once(lambda: jaxmle.fit(joint, init, returns), "phi", 0.95, 1000)


@workload
def crossing():
    """A million rows, with 50,000 levels crossed with 5,000 at random."""
    import jaxmle

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.integers(50_000, size=10**6), "b": rng.integers(5000, size=10**6), "x": rng.normal(size=10**6)}
    )
    frame["y"] = (
        frame["x"] + rng.normal(size=50_000)[frame["a"]] + rng.normal(size=5000)[frame["b"]] + rng.normal(size=10**6)
    )
    return once(lambda: jaxmle.lmm("y ~ x + (1 | a) + (1 | b)", frame).fit(), "sigma", 1, 4000)


@workload
def vast_crossing():
    """Two million rows, with 100,000 levels crossed with 100,000 at random, by `approximate=True`."""
    import jaxmle

    rng, rows, levels = np.random.default_rng(0), 2 * 10**6, 100_000
    (a, b), x = rng.integers(levels, size=(2, rows)), rng.normal(size=rows)
    y = rng.normal(x + rng.normal(size=levels)[a] + rng.normal(size=levels)[b])
    frame = pd.DataFrame({"y": y, "x": x, "a": a, "b": b})
    return once(lambda: jaxmle.lmm("y ~ x + (1 | a) + (1 | b)", frame).fit(approximate=True), "sigma", 1, 4000)


@workload
def series():
    """One autoregression of a million values."""
    import jaxmle

    data = {"t": np.arange(10**6), "y": signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=10**6))}
    return once(lambda: jaxmle.lmm("y ~ t", data, residual="ar1(t | 1)").fit(), "residual:rho", 0.7, 2000)


@workload
def kinship():
    """100 traits under one dense kinship of 5,000."""
    import jaxmle

    rng = np.random.default_rng(0)
    markers = rng.normal(size=(5000, 2000)) / 2000**0.5
    Y, known = (
        rng.normal(size=(100, 2000)) @ markers.T + rng.normal(size=(100, 5000)),
        {"id": pd.DataFrame(markers @ markers.T)},
    )
    return once(
        lambda: jaxmle.lmm("~ (1 | id)", {"id": np.arange(5000)}, known_cov=known).fit_many(Y)[0], "sigma", 1, 4000
    )


@workload
def pedigree():
    """100,000 animals in ten generations, each from 100 sires and 2,000 dams."""
    import jaxmle

    rng, n, size = np.random.default_rng(0), 100_000, 10_000
    young = np.arange(size, n)
    sires, dams = (
        (young // size - 1) * size + first + rng.integers(count, size=len(young))
        for first, count in ((0, 100), (100, 2000))
    )
    descent = sparse.eye_array(n) - sparse.csr_array(
        (np.full(2 * len(young), 0.5), (np.r_[young, young], np.r_[sires, dams])), (n, n)
    )
    variances = np.where(np.arange(n) < size, 1, 0.5)
    merits = sparse.linalg.spsolve_triangular(descent.tocsr(), rng.normal(size=n) * variances**0.5)
    known = {"id": (descent.T @ sparse.diags_array(1 / variances) @ descent, np.arange(n))}
    data = {"id": np.arange(n), "y": merits + rng.normal(size=n)}
    return once(lambda: jaxmle.lmm("y ~ (1 | id)", data, known_precision=known).fit(), "sigma", 1, 4000)


@workload
def many_parameters():
    """A hand-written likelihood with 100,000 ordinary intercepts, and its standard errors."""
    from jax.scipy.stats import norm

    import jaxmle

    rng, groups = np.random.default_rng(0), np.repeat(np.arange(100_000), 5)
    data = {"g": groups, "x": (x := rng.normal(size=len(groups))), "y": x + rng.normal(size=len(groups))}
    loglik = lambda p, d: norm.logpdf(d["y"], p["a"][d["g"]] + p["b"] * d["x"], p["sigma"])
    return once(
        lambda: jaxmle.fit(loglik, {"a": np.zeros(100_000), "b": 0.0, "sigma": jaxmle.positive(1.0)}, data),
        "b",
        1,
        2000,
    )
