"""A regression's log-likelihood in plain JAX, as a function of `params`: `fit.objective`, and the tests' oracle."""
