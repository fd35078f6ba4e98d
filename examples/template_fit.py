"""A search for a bump in a simulated spectrum: a binned template fit, and an upper limit on the signal from toys."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, poisson

import jaxmle

mass = np.linspace(100, 160, 20)
signal = 6 * np.exp(-(((mass - 125) / 4) ** 2) / 2)
background = 40 * np.exp(-(mass - 100) / 25)
shape = 0.1 * (mass - 130) / 30  # what one standard deviation of the shape's error does to the background's logarithm
rng = np.random.default_rng(3)


def expected(p):
    return p["strength"] * signal + background * jnp.exp(0.15 * p["nuisance"][0] + shape * p["nuisance"][1])


def loglik(p, d):
    """The counts, and a control measurement of each nuisance parameter."""
    return poisson.logpmf(d["counts"], expected(p)).sum() + norm.logpdf(d["control"], p["nuisance"]).sum()


init = {"strength": jaxmle.positive(1.0), "nuisance": np.zeros(2)}
data = {"counts": rng.poisson(0.3 * signal + 1.1 * background), "control": np.zeros(2)}
fit = jaxmle.fit(loglik, init, data)
print(fit.summary(), end="\n\n")
print(f"95% upper limit from the profile: {fit.confint(0.9, 'profile').loc['strength', 'upper']:.2f}")


def toys(strength, count=2000):
    """Datasets with this strength, and the nuisance parameters that suit the data best beside it."""
    p = fit.refit(fix={"strength": strength}).params
    counts = rng.poisson(np.asarray(expected(p)), (count, len(mass)))
    return {"counts": counts, "control": rng.normal(p["nuisance"], 1, (count, 2))}


def statistic(strength, datasets):
    """The likelihood ratio against this strength. A dataset that prefers more signal is no evidence against it."""
    free = jaxmle.fit_many(loglik, init, datasets)
    held = jaxmle.fit_many(loglik, init, datasets, fix={"strength": strength})
    return np.where(free.params["strength"] < strength, 2 * (free.loglik - held.loglik), 0.0)


# CLs is the p-value with the signal over that without. The limit is the strength at which it falls to 0.05.
strengths, without, cls = np.linspace(0.6, 1.8, 5), toys(0.0), []
observed = {name: values[None] for name, values in data.items()}
for strength in strengths:
    seen = statistic(strength, observed)
    cls.append(np.mean(statistic(strength, toys(strength)) >= seen) / np.mean(statistic(strength, without) >= seen))
    print(f"strength {strength:.1f}: CLs {cls[-1]:.3f}")
print(f"95% upper limit from toys: {np.interp(-np.log(0.05), -np.log(cls), strengths):.2f}")
