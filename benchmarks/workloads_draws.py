"""What follows a fit with latents: draws, a conditional mean, a check of Laplace's method and a simulated bootstrap."""

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload


def long_series():
    """A fit of 100,000 counts with an autoregressive state each, and the counts."""
    import jax.numpy as jnp
    from jax.scipy.stats import norm, poisson
    from scipy.signal import lfilter

    import jaxmle

    def joint(p, y):
        states = norm.logpdf(p["u"][0]) + norm.logpdf(p["u"][1:], p["phi"] * p["u"][:-1], p["sd"]).sum()
        return states + poisson.logpmf(y, jnp.exp(p["mu"] + p["u"])).sum()

    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(1 + lfilter([1], [1, -0.9], rng.normal(0, 0.2, 100_000))))
    init = {"mu": 0.0, "phi": 0.5, "sd": jaxmle.positive(0.5), "u": jaxmle.latent(np.zeros(len(y)))}
    return jaxmle.fit(joint, init, y), y


@workload
def joint_draws():
    """1,000 draws of 100,000 latents."""
    fit, _ = long_series()
    spread, first, warm = timed(lambda: fit.sample(1000, 0)["u"][:, :100].std(0))
    agree(spread, fit.stderr["u"][:100], spread, within=0.1)
    return Result(first, warm)


@workload
def conditional_mean():
    """The total rate over 100,000 latents, whose mean is the total count."""
    import jax.numpy as jnp

    fit, y = long_series()
    table, first, warm = timed(lambda: fit.derive(lambda p: jnp.exp(p["mu"] + p["u"]).sum(), bias_correct=True))
    agree(table["estimate"], y.sum(), table["stderr"])
    return Result(first, warm)


@workload
def laplace_check():
    """1,000 draws for 10,000 binary rows in 2,000 groups."""
    import jaxmle

    rng, g = np.random.default_rng(0), np.arange(10_000) // 5
    frame = pd.DataFrame({"y": rng.logistic(size=len(g)) < rng.normal(size=2000)[g], "g": g})
    model = jaxmle.glmm("y ~ 1 + (1 | g)", frame, "binomial")
    fit = model.fit(quadrature=1)
    check, first, warm = timed(lambda: fit.check_laplace(seed=0))
    agree(check.loglik, model.fit(quadrature=15).objective(fit.params), check.stderr, within=4)
    return Result(first, warm)


@workload
def simulated_bootstrap():
    """2,000 parametric replicates of 120 counts in 30 groups."""
    from draws_coverage import GROUP, joint, simulate

    import jaxmle

    rng = np.random.default_rng(0)
    init = {"mu": 0.0, "sd": jaxmle.positive(1.0), "u": jaxmle.latent(np.zeros(30))}
    fit = jaxmle.fit(joint, init, rng.poisson(np.exp(rng.normal(1, 0.7, 30)[GROUP])))
    fits, first, warm = timed(lambda: fit.bootstrap(2000, 0, simulate=simulate))
    agree(np.nanstd(fits.params["mu"]), fit.stderr["mu"], fit.stderr["mu"], within=0.1)
    return Result(first, warm)
