"""How often 95% intervals hold the true value: python benchmarks/interval_coverage.py [DATASETS]."""

import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmle

CHECKED_PROFILES = 100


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
    return {"Wald": holds(fits.confint(names=name), truth), "profile": accepted}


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


SETTINGS = {
    "Weibull shape, 15 values": lambda rng, count: weibull_shape(rng, count, 15),
    "logistic slope, 200 rows": lambda rng, count: logistic_slope(rng, count, 200),
    "lmm, effect between 8 uneven groups": group_effect,
    "slope, 500 rows of unequal variance": lambda rng, count: wrong_variance(rng, count, 500, 1),
    "slope, 100 clusters of 5 such rows": lambda rng, count: wrong_variance(rng, count, 100, 5),
}


def main():
    count, rows = int(sys.argv[1]) if sys.argv[1:] else 10_000, []
    warnings.filterwarnings("ignore", r"\d+ of \d+ datasets")  # The table counts them.
    for setting, simulate in SETTINGS.items():
        for method, hits in simulate(np.random.default_rng(0), count).items():
            share, known = np.nanmean(hits), np.isfinite(hits).sum()
            rows.append([setting, method, 100 * share, 100 * np.sqrt(share * (1 - share) / known), count - known])
    table = pd.DataFrame(rows, columns=["setting", "interval", "coverage, %", "Monte Carlo error", "no interval"])
    print(f"{count:,} datasets each\n{table.round(2).to_string(index=False)}")


if __name__ == "__main__":
    main()
