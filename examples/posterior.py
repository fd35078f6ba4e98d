"""From a fit to a posterior: an Equinox module in the likelihood, and `fit.objective` handed to BlackJAX.

Simulated colony counts on 12 plates, whose effects are integrated out. Needs `pip install blackjax equinox`.
"""

from collections.abc import Callable

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm, poisson

import jaxmle


class DoseResponse(eqx.Module):
    """The logarithm of the mean count. The function that gives its shape is no parameter, and passes through."""

    top: float
    midpoint: float
    slope: float
    shape: Callable

    def __call__(self, log_dose):
        return self.top + self.shape(self.slope * (self.midpoint - log_dose))


def joint(p, d):
    rows = poisson.logpmf(d["count"], jnp.exp(p["curve"](d["log_dose"]) + p["plate"][d["plate"]]))
    return rows.sum() + norm.logpdf(p["plate"], 0, p["sd"]).sum()


rng, plate, log_dose = np.random.default_rng(0), np.repeat(np.arange(12), 8), np.tile(np.linspace(-2, 3, 8), 12)
count = rng.poisson(np.exp(3 + rng.normal(0, 0.3, 12)[plate]) / (1 + np.exp(1.5 * (log_dose - 0.7))))
curve = DoseResponse(2.0, 0.0, 1.0, jax.nn.log_sigmoid)
init = {"curve": curve, "sd": jaxmle.positive(0.5), "plate": jaxmle.latent(np.zeros(12))}
fit = jaxmle.fit(joint, init, {"count": count, "log_dose": log_dose, "plate": plate})
print(fit.summary(), end="\n\n")

# The sampler moves the four parameters, with the logarithm of sd. The fit gives it a start and a mass matrix.
names, estimates = list(fit.cov.index), fit.table()["estimate"].to_numpy()
is_sd = np.array(names) == "sd"
slopes = np.where(is_sd, 1 / estimates, 1)


def log_posterior(x):
    values = jnp.where(is_sd, jnp.exp(x), x)
    prior = norm.logpdf(values, 0, np.where(is_sd, 1, 5)).sum() + x @ is_sd  # half-normal for sd, with the Jacobian
    return fit.objective(dict(zip(names, values, strict=True))) + prior


with jax.enable_x64():
    nuts = blackjax.nuts(log_posterior, 0.6, jnp.asarray(slopes * fit.cov.to_numpy() * slopes[:, None]))

    def step(state, key):
        state, info = nuts.step(key, state)
        return state, (state.position, info.is_divergent)

    start, keys = jnp.where(is_sd, np.log(abs(estimates)), estimates), jax.random.split(jax.random.key(0), 2100)
    chain, is_divergent = jax.jit(lambda start: jax.lax.scan(step, nuts.init(start), keys)[1])(start)

chain = np.asarray(chain)[100:]
draws = pd.DataFrame(np.where(is_sd, np.exp(chain), chain), columns=names)
draws["half-effect dose"] = np.exp(draws["curve.midpoint"])
print(f"Posterior from {len(draws):,} draws, {np.sum(np.asarray(is_divergent))} of them divergent")
print(draws.quantile([0.5, 0.025, 0.975]).T.round(2))
