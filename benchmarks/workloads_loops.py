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


@workload
def garch():
    """GARCH(1, 1) on 8,000 returns, beside arch."""
    import jax
    import jax.numpy as jnp
    from arch import arch_model
    from jax.scipy.stats import norm

    import jaxmle

    returns, variance = np.random.default_rng(0).normal(size=8000), 1.0
    for t in range(len(returns)):
        returns[t] *= variance**0.5
        variance = 0.04 + 0.07 * returns[t] ** 2 + 0.89 * variance

    def loglik(p, returns):
        step = lambda variance, square: (p[0] + p[1] * square + p[2] * variance, variance)
        return norm.logpdf(returns, 0, jnp.sqrt(jax.lax.scan(step, p.sum(), returns**2)[1]))

    fit, first, warm = timed(lambda: jaxmle.fit(loglik, jaxmle.positive([0.1, 0.1, 0.8]), returns))
    peer, _, seconds = timed(lambda: arch_model(returns, mean="Zero").fit(disp="off", backcast=1.0))
    agree(fit.params, peer.params, fit.stderr)
    return Result(first, warm, "arch", seconds)


@workload
def kalman_filter():
    """An autoregression that is seen with noise, on 6,000 steps, beside statsmodels."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.stats import norm
    from scipy.signal import lfilter
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    import jaxmle

    rng = np.random.default_rng(0)
    y = lfilter([0.6], [1, -0.85], rng.normal(size=6000)) + rng.normal(size=6000)

    def loglik(p, y):
        def step(state, seen):
            mean, variance = state
            total = variance + p["noise"]
            ahead = p["phi"] * (mean + variance / total * (seen - mean))
            return (ahead, p["phi"] ** 2 * variance * p["noise"] / total + p["shock"]), (mean, total)

        means, totals = jax.lax.scan(step, (0.0, p["shock"] / (1 - p["phi"] ** 2)), y)[1]
        return norm.logpdf(y, means, jnp.sqrt(totals))

    init = {"phi": jaxmle.bounded(0.5, -1, 1), "noise": jaxmle.positive(0.5), "shock": jaxmle.positive(0.5)}
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, y))
    peer, _, seconds = timed(lambda: SARIMAX(y, order=(1, 0, 0), measurement_error=True).fit([0.5] * 3, disp=0))
    agree([fit.params[name] for name in init], peer.params, peer.bse)
    return Result(first, warm, "statsmodels", seconds)


@workload
def hidden_markov():
    """Three hidden states of 12,000 counts, beside hmmlearn, which gives no standard errors."""
    import jax
    import jax.numpy as jnp
    from hmmlearn.hmm import PoissonHMM
    from jax.scipy.stats import poisson

    import jaxmle

    rng = np.random.default_rng(0)
    state = np.cumsum(rng.choice(3, 12_000, p=[0.88, 0.08, 0.04])) % 3
    counts, rates, moves = rng.poisson(np.array([2, 7, 15])[state]), np.array([3.0, 6, 11]), 0.1 + 0.7 * np.eye(3)

    def loglik(p, counts):
        def step(belief, density):
            joint = belief * density
            return joint / joint.sum() @ p["moves"], jnp.log(joint.sum())

        return jax.lax.scan(step, jnp.full(3, 1 / 3), poisson.pmf(counts[:, None], p["rates"]))[1]

    def by_hmmlearn():
        model = PoissonHMM(3, n_iter=500, tol=1e-5, params="tl", init_params="", implementation="scaling")
        model.startprob_, model.transmat_, model.lambdas_ = np.full(3, 1 / 3), moves, rates[:, None]
        return model.fit(counts[:, None]).lambdas_[:, 0]

    init = {"moves": jaxmle.simplex(moves), "rates": jaxmle.positive(rates)}
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, counts))
    theirs, _, seconds = timed(by_hmmlearn)
    agree(fit.params["rates"], theirs, fit.stderr["rates"])
    return Result(first, warm, "hmmlearn", seconds)
