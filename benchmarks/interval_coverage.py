"""How often 95% intervals hold the true value: python benchmarks/interval_coverage.py [DATASETS [WORD ...]]."""

import sys
import warnings
from functools import partial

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


def band(fit, rows, truth, **options):
    """The share of the `truth` within the confidence intervals of some rows."""
    return holds(fit.predict(rows, interval="confidence", **options)[["lower", "upper"]], truth).mean()


def group_probability(rng, count, sd):
    """Each of 15 groups, with 20 trials."""
    chances, groups = special.expit(rng.normal(-0.5, sd, (count, 15))), {"g": np.arange(15)}
    fits = jaxmle.glmm("~ 1 + (1 | g)", groups, "binomial", trials=20).fit_many(rng.binomial(20, chances))
    return {"confidence": np.array([band(fit, groups, truth) for fit, truth in zip(fits, chances, strict=True)])}


def group_mean(rng, count, sd):
    """Each of 10 groups of 2 to 8 rows."""
    g, means = np.repeat(np.arange(10), [2, 3, 4, 5, 8] * 2), sd * rng.normal(size=(count, 10))
    fits = jaxmle.lmm("~ 1 + (1 | g)", {"g": g}).fit_many(means[:, g] + rng.normal(size=(count, len(g))))
    return {"confidence": np.array([band(fit, {"g": range(10)}, u) for fit, u in zip(fits, means, strict=True)])}


def breeding_values(rng, count, traits):
    """40 animals in families of 5, with a heritability of one half and a genetic correlation of 0.6."""
    family, G = np.arange(40) // 5, np.array([[1, 0.6], [0.6, 1]])[:traits, :traits]
    K = pd.DataFrame((np.eye(40) + (family[:, None] == family)) / 2)
    rows = pd.DataFrame({"animal": np.arange(40).repeat(traits), "trait": ["a", "b"][:traits] * 40})
    values = rng.multivariate_normal(np.zeros(len(rows)), np.kron(K, G), count, method="cholesky")
    terms = {"formula": "~ trait + us(trait | animal)", "residual": "us(trait | animal)"}
    model = jaxmle.lmm(**terms if traits > 1 else {"formula": "~ (1 | animal)"}, data=rows, known_cov={"animal": K})
    pairs = zip(model.fit_many(values + rng.normal(size=values.shape)), values, strict=True)
    # Rows that are given would be conditioned on their own residuals.
    return {"confidence": np.array([band(fit, None, u) if fit.converged else np.nan for fit, u in pairs])}


def smooth_curve(rng, count, height):
    """Two waves of some height, in 100 rows with errors of 1."""
    wave = height * np.cos(4 * np.pi * (x := np.linspace(0, 1, 100)))
    fits = jaxmle.lmm("~ s(x)", {"x": x}).fit_many(wave + rng.normal(size=(count, 100)))
    return {"confidence": np.array([band(fit, None, wave) for fit in fits])}


def structured_slope(rng, count, residual, subjects, visits):
    """The slope of a covariate that varies freely, where the residuals are AR(1) at 0.6."""
    g, t = np.divmod(np.arange(subjects * visits), visits)
    rows = pd.DataFrame({"g": g, "t": t, "arm": g % 2, "x": rng.normal(size=len(g))})
    root = np.linalg.cholesky(0.6 ** abs(np.subtract.outer(range(visits), range(visits))))
    Y = (rng.normal(size=(count, subjects, visits)) @ root.T).reshape(count, -1)
    fits = jaxmle.lmm("~ x", rows, residual=residual).fit_many(Y)
    methods = {"Satterthwaite": "satterthwaite", "default": None, "Kenward-Roger": "kenward-roger"}
    tables = {label: fits.table(ddf=ddf).xs("x", level="name") for label, ddf in methods.items()}
    return {label: holds(table[["lower", "upper"]], 0.0) for label, table in tables.items()}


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
    "effects: a glmm's probabilities, sd 0.8": lambda rng, count: group_probability(rng, count // 5, 0.8),
    "effects: a glmm's probabilities, sd 0.3": lambda rng, count: group_probability(rng, count // 5, 0.3),
    "effects: the means of 10 groups, sd 1": lambda rng, count: group_mean(rng, count // 5, 1.0),
    "effects: the means of 10 groups, sd 0.4": lambda rng, count: group_mean(rng, count // 5, 0.4),
    "effects: breeding values, one trait": lambda rng, count: breeding_values(rng, count // 5, 1),
    "effects: breeding values, two traits": lambda rng, count: breeding_values(rng, count // 5, 2),
    "smooth: a flat line": lambda rng, count: smooth_curve(rng, count // 5, 0.0),
    "smooth: a faint wave": lambda rng, count: smooth_curve(rng, count // 5, 0.4),
    "smooth: a clear wave": lambda rng, count: smooth_curve(rng, count // 5, 1.5),
}
STRUCTURES = [("us(t | g)", 15, 4), ("fa(t | g)", 15, 5), ("ante(t | g)", 12, 5), ("ar1h(t | g, by=arm)", 16, 5)]
STRUCTURES += [("arma(t | g)", 3, 10), ("ar1(g | 1) * ar1(t | 1)", 5, 5)]
SETTINGS |= {
    f"residuals: {kind}, {subjects} by {visits}": partial(
        structured_slope, residual=kind, subjects=subjects, visits=visits
    )
    for kind, subjects, visits in STRUCTURES
}


def main():
    count, rows = int(sys.argv[1]) if sys.argv[1:] else 10_000, []
    warnings.filterwarnings("ignore", r"\d+ of \d+ datasets")  # The table counts them.
    for setting in (name for name in SETTINGS if any(word in name for word in sys.argv[2:] or [""])):
        for method, hits in SETTINGS[setting](np.random.default_rng(0), count).items():
            share, known = np.nanmean(hits), np.isfinite(hits).sum()
            error = np.nanstd(hits) / np.sqrt(known)
            rows.append([setting, method, len(hits), 100 * share, 100 * error, len(hits) - known])
    columns = ["setting", "interval", "datasets", "coverage, %", "Monte Carlo error", "no interval"]
    print(pd.DataFrame(rows, columns=columns).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
