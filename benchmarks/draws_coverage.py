"""The coverage of 95% intervals from draws, derived profiles and simulated bootstraps: `python draws_coverage.py [n]`.

The model has Poisson counts in 30 groups of 4, with normal effects of standard deviation 0.7.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, poisson

import jaxmle

GROUP, MU, SD, REPLICATES = np.repeat(np.arange(30), 4), 1.0, 0.7, 199


def joint(p, y):
    return poisson.logpmf(y, jnp.exp(p["mu"] + p["u"][GROUP])).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()


def simulate(key, p, y):
    of_effects, of_counts = jax.random.split(key)
    return jax.random.poisson(of_counts, jnp.exp(p["mu"] + p["sd"] * jax.random.normal(of_effects, (30,))[GROUP]))


def log_mean(p):
    """Of the counts, over the population of groups."""
    return p["mu"] + p["sd"] ** 2 / 2


def report(name, ends, truth):
    covers = (ends[0] <= truth) & (truth <= ends[1])
    print(f"{name:<42}{covers.sum():>5} of {covers.size}  {covers.mean():.1%}", flush=True)


def main(count):
    rng, tails, truth = np.random.default_rng(0), [0.025, 0.975], log_mean({"mu": MU, "sd": SD})
    u = rng.normal(0, SD, (count, 30))
    init = {"mu": 0.0, "sd": jaxmle.positive(1.0), "u": jaxmle.latent(np.zeros(30))}
    fits = jaxmle.fit_many(joint, init, rng.poisson(np.exp(MU + u[:, GROUP])))
    for method in ("wald", "profile"):
        report(
            f"the mean, by derive({method})", fits.derive(log_mean, method=method)[["lower", "upper"]].T.values, truth
        )
    draws = fits.sample(1000, 0)
    report("the mean, by draws", np.quantile(log_mean(draws), tails, axis=0), truth)
    report("a group's rate, by draws", np.quantile(draws["mu"] + draws["u"][..., 0], tails, axis=0), MU + u[:, 0])
    replicates = (fit.bootstrap(REPLICATES, k, simulate=simulate) for k, fit in enumerate(fits[: count // 2]))
    ends = [np.nanquantile(log_mean(fitted.params), tails, method="weibull") for fitted in replicates]
    report("the mean, by a simulated bootstrap", np.transpose(ends), truth)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
