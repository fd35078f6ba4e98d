"""Latent variables: a GLMM against the fastest peer, and how hand-written models grow with their latents."""

import numpy as np
import pandas as pd
from harness import Result, agree, megabytes, timed, workload


@workload
def glmm_bernoulli():
    """100,000 binary rows, 5,000 random intercepts, 5 coefficients."""
    import glmm

    import jaxmle

    rng, rows, groups = np.random.default_rng(0), 100_000, 5_000
    g, X = rng.integers(groups, size=rows), rng.normal(size=(rows, 4))
    y = rng.logistic(size=rows) < -0.5 + X @ [0.5, -0.3, 0.2, 0.1] + rng.normal(size=groups)[g]
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y.astype(float), g=pd.Categorical(g))
    formula = "y ~ a + b + c + d + (1 | g)"
    table, first, warm = timed(lambda: jaxmle.glmm(formula, frame, "binomial").fit().table())
    theirs, _, seconds = timed(lambda: glmm.fit(frame, formula, family="binomial"), repeats=3)
    agree(table["estimate"], theirs.beta, table["stderr"])
    return Result(first, warm, "glmm", seconds, 2)


def scaling(fit_of_size, truth):
    """Seconds for 1e6 latents. They may be at most 15 times those for 1e5, in under 2 GB."""
    _, _, smaller = timed(fit_of_size(100_000), repeats=3)
    fit, first, warm = timed(fit_of_size(1_000_000), repeats=2)
    for name, value in truth.items():
        agree(fit.params[name], value, value, within=0.02)
    growth, peak = warm / smaller, megabytes()
    note = f"{growth:.1f} times the {smaller:.2f} s of 1e5 latents; peak {peak:,.0f} MB"
    return Result(first, warm, note=note, holds=growth < 15 and peak < 2000)


@workload
def latent_groups():
    """Hand-written Poisson counts in 1e6 groups of 5."""
    import jax.numpy as jnp
    from jax.scipy.stats import norm, poisson

    import jaxmle

    def joint(p, d):
        rows = poisson.logpmf(d["y"], jnp.exp(p["mu"] + p["u"][d["g"]]))
        return rows.sum() + norm.logpdf(p["u"], 0.0, p["tau"]).sum()

    def fit_of_size(groups):
        rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), 5)
        data = {"g": g, "y": rng.poisson(np.exp(1 + rng.normal(0, 0.5, groups)[g]))}
        init = {"mu": 0.0, "u": jaxmle.latent(np.zeros(groups)), "tau": jaxmle.positive(1.0)}
        return lambda: jaxmle.fit(joint, init, data)

    return scaling(fit_of_size, {"mu": 1.0, "tau": 0.5})


@workload
def latent_series():
    """A hand-written local level model of 1e6 time steps."""
    import jax.numpy as jnp
    from jax.scipy.stats import norm

    import jaxmle

    def joint(p, y):
        return norm.logpdf(y, p["level"], p["noise"]).sum() + norm.logpdf(jnp.diff(p["level"]), 0.0, p["step"]).sum()

    def fit_of_size(steps):
        rng = np.random.default_rng(0)
        y = np.cumsum(rng.normal(0, 0.3, steps)) + rng.normal(size=steps)
        init = {"level": jaxmle.latent(y), "noise": jaxmle.positive(0.5), "step": jaxmle.positive(0.5)}
        return lambda: jaxmle.fit(joint, init, y)

    return scaling(fit_of_size, {"step": 0.3, "noise": 1.0})
