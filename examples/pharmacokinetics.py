"""A drug whose elimination saturates, as a differential equation with no closed form. The data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from jax.scipy.stats import norm

import jaxmle

DOSES, HOURS = np.array([5.0, 20, 80]), np.array([0, 0.5, 1, 2, 4, 6, 8, 12])


def rates(amounts, _, p):
    gut, blood = amounts
    return jnp.stack([-p["absorption"] * gut, p["absorption"] * gut - p["most"] * blood / (p["half"] + blood)])


def log_levels(p):
    return jax.vmap(lambda dose: jnp.log(odeint(rates, jnp.array([dose, 0.0]), HOURS, p)[1:, 1]))(DOSES).ravel()


truth = {"absorption": 1.2, "most": 4.0, "half": 12.0}
levels = np.exp(log_levels(truth) + np.random.default_rng(0).normal(0, 0.08, 21))

init = {
    name: jaxmle.positive(start) for name, start in {"absorption": 1.0, "most": 2.0, "half": 5.0, "sigma": 0.3}.items()
}
fit = jaxmle.fit(lambda p, levels: norm.logpdf(jnp.log(levels), log_levels(p), p["sigma"]), init, levels)
print(fit.summary(), end="\n\n")
print(fit.derive(lambda p: {"half-life at low levels": jnp.log(2) * p["half"] / p["most"]})[["estimate", "stderr"]])
