"""Maximum likelihood and REML for six values, then a model with no closed form."""

import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxmle


def normal(params, x):
    return norm.logpdf(x, params["mu"], params["sigma"])


x = [4.4, 5.3, 5.2, 5.7, 4.7, 4.1]
init = {"mu": 0.0, "sigma": jaxmle.positive(1.0)}

ml = jaxmle.fit(normal, init, x)
reml = jaxmle.fit(normal, init, x, reml="mu")
print(ml.summary())
print(f"\nmean {ml.params['mu']:.5g}")
print(f"variance by ML {ml.params['sigma'] ** 2:.5g}, by REML {reml.params['sigma'] ** 2:.5g}\n")


# Weeks in remission of 21 leukaemia patients on 6-MP (gehan in R's MASS). Twelve had not relapsed when last
# seen, so they contribute the chance of lasting at least that long.
def censored_weibull(params, data):
    z = params["shape"] * jnp.log(data["weeks"] / params["scale"])
    return data["relapsed"] * (z + jnp.log(params["shape"] / data["weeks"])) - jnp.exp(z)


relapses, still_in_remission = [6, 6, 6, 7, 10, 13, 16, 22, 23], [6, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35]
data = {"weeks": relapses + still_in_remission, "relapsed": [1] * 9 + [0] * 12}
init = {"shape": jaxmle.positive(1.0), "scale": jaxmle.positive(10.0)}
print(jaxmle.fit(censored_weibull, init, data).summary())
