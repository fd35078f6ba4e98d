"""A simulation study: over 100,000 samples of five, ML underestimates a variance and REML does not."""

import numpy as np
from jax.scipy.stats import norm

import jaxmle


def loglik(params, x):
    return norm.logpdf(x, params["mu"], params["sigma"])


samples = np.random.default_rng(0).normal(10, 2, size=(100_000, 5))
init = {"mu": 10.0, "sigma": jaxmle.positive(1.0)}

print("true variance 4")
for method, reml in [("ML", None), ("REML", "mu")]:
    variances = jaxmle.fit_many(loglik, init, samples, reml=reml).params["sigma"] ** 2
    print(f"{method:>4} averages {variances.mean():.3f} +/- {variances.std() / len(variances) ** 0.5:.3f}")
