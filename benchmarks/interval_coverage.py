"""How often 95% intervals hold the true value: python benchmarks/interval_coverage.py [DATASETS [WORD ...]]."""

import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import poisson
from scipy import special, stats

import jaxmle

CHECKED_PROFILES = 100
WALD_AND_DEFAULT = {"Wald": "wald", "default": None}


def holds(ends, truth):
    """NaN where a dataset has no interval."""
    lower, upper = np.asarray(ends).reshape(-1, 2).T
    return np.where(np.isnan(lower + upper), np.nan, (lower <= truth) & (truth <= upper))


def wald_and_profile(fits, at_truth, name, truth):
    """A profile interval holds the values that the likelihood-ratio test accepts, which is checked on some datasets."""
    pvalues = jaxmle.compare(at_truth, fits)["pvalue"].to_numpy()
    accepted = np.where(fits.converged, pvalues > 0.05, np.nan)
    checked = np.argsort(abs(pvalues - 0.05))[:CHECKED_PROFILES]  # The closest calls.
    np.testing.assert_array_equal(holds(fits[checked].confint(method="profile", names=name), truth), accepted[checked])
    return {"Wald": holds(fits.confint(method="wald", names=name), truth), "profile": accepted}


def weibull_shape(rng, count, rows):
    def loglik(p, x):
        z = p["shape"] * jnp.log(x / p["scale"])
        return jnp.log(p["shape"] / x) + z - jnp.exp(z)

    x, scale = 3 * rng.weibull(1.5, (count, rows)), jaxmle.positive(1.0)
    shapes = jaxmle.positive(1.0), jaxmle.fixed(1.5)
    return wald_and_profile(*(jaxmle.fit_many(loglik, {"shape": s, "scale": scale}, x) for s in shapes), "shape", 1.5)


def logistic_slope(rng, count, rows):
    def loglik(p, d):
        eta = p["intercept"] + p["slope"] * d["x"]
        return d["y"] * eta - jnp.logaddexp(0.0, eta)

    x = rng.normal(size=(count, rows))
    data = {"x": x, "y": (rng.logistic(size=x.shape) < x - 0.5).astype(float)}
    fits = (jaxmle.fit_many(loglik, {"intercept": 0.0, "slope": slope}, data) for slope in (0.0, jaxmle.fixed(1.0)))
    return wald_and_profile(*fits, "slope", 1.0)


def wrong_variance(rng, count, clusters, size):
    """Least squares on rows whose noise grows with x, and is shared within any clusters."""
    loglik = lambda b, d: -((d["y"] - b[0] - b[1] * d["x"]) ** 2) / 2
    labels, ends = np.repeat(np.arange(clusters), size), []
    for _ in range(count):
        x, noise = ((rng.normal(size=clusters)[labels] + rng.normal(size=len(labels))) / 2**0.5 for _ in range(2))
        fit = jaxmle.fit(loglik, np.zeros(2), {"x": x, "y": 1 + 2 * x + noise * np.sqrt((1 + x**2) / 2)})
        ends.append([each.confint().to_numpy()[1] for each in (fit, fit.robust(labels if size > 1 else None))])
    return {method: holds(np.array(ends)[:, k], 2.0) for k, method in enumerate(["Wald", "sandwich"])}


def group_effect(rng, count):
    g = np.repeat(np.arange(8), [3, 9, 5, 4, 8, 6, 10, 5])
    treated = g % 2
    Y = 0.5 * treated + rng.normal(size=(count, 8))[:, g] + rng.normal(size=(count, len(g)))
    fits = jaxmle.lmm("~ treated + (1 | g)", {"treated": treated, "g": g}).fit_many(Y)
    estimate, stderr = fits.table().xs("treated", level="name")[["estimate", "stderr"]].to_numpy().T
    return {
        "Wald, normal": holds(estimate[:, None] + np.outer(stderr, [-1.959964, 1.959964]), 0.5),
        "Satterthwaite": holds(fits.confint(names="treated"), 0.5),
    }


def group_spread(rng, count):
    g = np.repeat(np.arange(8), 5)
    Y = 0.4 * rng.normal(size=(count, 8))[:, g] + rng.normal(size=(count, len(g)))
    fits = jaxmle.lmm("~ 1 + (1 | g)", {"g": g}).fit_many(Y)
    return {label: holds(fits.confint(method=m, names="sd(Intercept|g)"), 0.4) for label, m in WALD_AND_DEFAULT.items()}


def weak_signal(rng, count):
    """Counts in ten bins, with a bump below one standard error. A lower end alone should hold 97.5% of the time."""
    bins, init = np.arange(10), {"mu": jaxmle.positive(1.0), "b": jaxmle.positive(1.0)}
    background, signal = 100 * np.exp(-bins / 4), 10 * np.exp(-0.5 * (bins - 5) ** 2)
    counts = rng.poisson(background + 0.25 * signal, (count, 10))
    fits = jaxmle.fit_many(lambda p, n: poisson.logpmf(n, p["mu"] * signal + p["b"] * background), init, counts)
    ends = {label: fits.confint(method=method, names="mu") for label, method in WALD_AND_DEFAULT.items()}
    lower_ends = {f"{label}, lower end alone": ~(own["lower"] > 0.25).to_numpy() for label, own in ends.items()}
    return {label: holds(own, 0.25) for label, own in ends.items()} | lower_ends


def return_level(rng, count, shape):
    gev = stats.genextreme(-shape)
    fits = jaxmle.distribution("gev", gev.rvs((count, 200), random_state=rng)).fit_many()
    tables = {label: fits.quantile(0.99, method=m) for label, m in (WALD_AND_DEFAULT | {"profile": "profile"}).items()}
    return {label: holds(table[["lower", "upper"]], gev.ppf(0.99)) for label, table in tables.items()}


def new_response(rng, count, family):
    """Three covariates. Each dataset predicts a ninth row."""
    rows = pd.DataFrame(rng.normal(size=(9, 3)), columns=["a", "b", "c"])
    eta, shape = rows.sum(axis=1).to_numpy() / 4, (count, 9)
    Y = eta + rng.normal(size=shape) if family == "gaussian" else np.exp(eta) * rng.gamma(5, 0.2, shape)
    fits = jaxmle.glm("~ a + b + c", rows[:8], family).fit_many(Y[:, :8])
    ends = [fit.predict(rows[8:], interval="prediction").to_numpy()[0, 1:] for fit in fits]
    return {"prediction": holds(ends, Y[:, 8])}


def group_probability(rng, count):
    """The first of 15 groups, each with 20 trials."""
    chances = special.expit(rng.normal(-0.5, 0.8, (count, 15)))
    fits = jaxmle.glmm("~ 1 + (1 | g)", {"g": np.arange(15)}, "binomial", trials=20).fit_many(rng.binomial(20, chances))
    ends = [fit.predict({"g": [0]}, interval="confidence").to_numpy()[0, 1:] for fit in fits]
    return {"confidence": holds(ends, chances[:, 0])}


# Settings that work through the datasets one at a time take a fifth as many.
SETTINGS = {
    "Weibull shape, 15 values": lambda rng, count: weibull_shape(rng, count, 15),
    "logistic slope, 200 rows": lambda rng, count: logistic_slope(rng, count, 200),
    "lmm, effect between 8 uneven groups": group_effect,
    "slope, 500 rows of unequal variance": lambda rng, count: wrong_variance(rng, count, 500, 1),
    "slope, 100 clusters of 5 such rows": lambda rng, count: wrong_variance(rng, count, 100, 5),
    "lmm, small sd of 8 groups": group_spread,
    "weak positive signal": weak_signal,
    "GEV 0.99 quantile, shape -0.2, 200 values": lambda rng, count: return_level(rng, count, -0.2),
    "GEV 0.99 quantile, shape -0.7, 200 values": lambda rng, count: return_level(rng, count, -0.7),
    "gaussian glm, new response, 8 rows": lambda rng, count: new_response(rng, count // 5, "gaussian"),
    "gamma glm, new response, 8 rows": lambda rng, count: new_response(rng, count // 5, "gamma"),
    "glmm, one group's probability": lambda rng, count: group_probability(rng, count // 5),
}


def main():
    count, rows = int(sys.argv[1]) if sys.argv[1:] else 10_000, []
    warnings.filterwarnings("ignore", r"\d+ of \d+ datasets")  # The table counts them.
    for setting in (name for name in SETTINGS if any(word in name for word in sys.argv[2:] or [""])):
        for method, hits in SETTINGS[setting](np.random.default_rng(0), count).items():
            share, known = np.nanmean(hits), np.isfinite(hits).sum()
            error = np.sqrt(share * (1 - share) / known)
            rows.append([setting, method, len(hits), 100 * share, 100 * error, len(hits) - known])
    columns = ["setting", "interval", "datasets", "coverage, %", "Monte Carlo error", "no interval"]
    print(pd.DataFrame(rows, columns=columns).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
