"""Hand-written likelihoods with a `scan`: one long series, and many of unequal length."""

import numpy as np
from harness import Result, agree, timed, workload


@workload
def regime_switching():
    """Two regimes with their own means and variances, on 50,000 steps, beside statsmodels."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.stats import norm
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    import jaxmle

    rng = np.random.default_rng(0)
    regime = np.cumsum(rng.random(50_000) < 0.05) % 2
    y = rng.normal(2.0 * regime, 1 + 0.5 * regime)

    def loglik(p, y):
        def step(belief, density):
            joint = belief @ p["P"] * density
            return joint / joint.sum(), jnp.log(joint.sum())

        stationary = jnp.array([p["P"][1, 0], p["P"][0, 1]])
        return jax.lax.scan(step, stationary / stationary.sum(), norm.pdf(y[:, None], p["mean"], p["sd"]))[1]

    init = {"P": jaxmle.simplex([[0.8, 0.2], [0.2, 0.8]]), "mean": np.array([-0.5, 1]), "sd": jaxmle.positive([1.0, 1])}
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, y))
    model = MarkovRegression(y, 2, switching_variance=True)
    peer, _, seconds = timed(lambda: model.fit([0.8, 0.2, -0.5, 1, 1, 1], disp=0), 0)
    agree(fit.params["mean"], peer.params[2:4], fit.stderr["mean"])
    return Result(first, warm, "statsmodels", seconds)


@workload
def ragged_smoothing():
    """Exponential smoothing of 200 series of 200 to 2,000 steps, beside a loop over statsmodels."""
    import jax
    import pandas as pd
    from jax.scipy.stats import norm
    from statsmodels.tsa.holtwinters import SimpleExpSmoothing

    import jaxmle

    rng = np.random.default_rng(0)
    lengths = rng.integers(200, 2000, 200)
    series = [np.cumsum(rng.normal(0, 0.5, n)) + rng.normal(size=n) for n in lengths]
    table = pd.DataFrame({"shop": np.arange(len(lengths)).repeat(lengths), "y": np.concatenate(series)})

    def loglik(p, d):
        forecasts = jax.lax.scan(lambda level, y: (level + p["alpha"] * (y - level), level), 0.0, d["y"])[1]
        return norm.logpdf(d["y"], forecasts, p["sd"])

    def looped():
        models = (SimpleExpSmoothing(y, initialization_method="known", initial_level=0.0) for y in series)
        return [model.fit().params["smoothing_level"] for model in models]

    init = {"alpha": jaxmle.bounded(0.5, 0, 1), "sd": jaxmle.positive(1.0)}
    fits, first, warm = timed(lambda: jaxmle.fit_many(loglik, init, table, by="shop"))
    peer, _, seconds = timed(looped, 0)
    agree(fits.params["alpha"], peer, fits.stderr["alpha"])
    return Result(first, warm, "statsmodels", seconds)
