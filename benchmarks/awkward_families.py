"""Simulate from each family, with and without uneven groups, and count failures, lower maxima and a slope's coverage.

awkward_families.py [COUNT [FAMILY ...]]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxmle

SLOPE, TRIALS = 0.4, 8


def negative_binomial(rng, mean, size):
    return rng.poisson(mean * rng.gamma(size, 1 / size, len(mean)))


def above_zero(rng, mean):
    draws = np.array([negative_binomial(rng, mean, 3) for _ in range(200)])
    return draws[(draws > 0).argmax(0), np.arange(len(mean))]


def tweedie(rng, mean, power):
    counts = rng.poisson(mean ** (2 - power) / (2 - power))
    return rng.gamma(counts * (2 - power) / (power - 1)) * (power - 1) * mean ** (power - 1)


def beta(rng, eta, precision):
    return rng.beta(expit(eta) * precision, expit(-eta) * precision).clip(1e-12, 1 - 1e-12)


# Each draws from a linear predictor, with its other parameters sometimes at or near their limits.
DRAWS = {
    "negative_binomial": lambda r, eta: negative_binomial(r, np.exp(eta), r.choice([0.5, 5, 1e6])),
    "negative_binomial_1": lambda r, eta: negative_binomial(r, np.exp(eta), np.exp(eta) / r.choice([1e-6, 0.3, 3])),
    "poisson zero_inflation": lambda r, eta: r.poisson(np.exp(eta + 1)) * (r.random(len(eta)) > r.choice([0, 0.3])),
    "negative_binomial hurdle": lambda r, eta: above_zero(r, np.exp(eta + 1)) * (r.random(len(eta)) > 0.4),
    "beta_binomial": lambda r, eta: r.binomial(TRIALS, beta(r, eta, r.choice([3, 30, 1e6]))),
    "tweedie": lambda r, eta: tweedie(r, np.exp(eta), r.choice([1.2, 1.5, 1.8])),
    "gamma": lambda r, eta: np.exp(eta) * r.gamma(r.choice([0.5, 5]), size=len(eta)),
    "beta": lambda r, eta: beta(r, eta, r.choice([4, 40])),
    "student_t": lambda r, eta: eta + r.standard_t(r.choice([2, 6, 1e6]), len(eta)),
    "ordinal": lambda r, eta: np.digitize(eta + r.logistic(size=len(eta)), [-1.5, 0, 0.4, 2]),
    "weibull": lambda r, eta: np.exp(eta) * r.weibull(r.choice([0.7, 3]), len(eta)),
    "lognormal": lambda r, eta: np.exp(eta + r.choice([0.3, 1.5]) * r.normal(size=len(eta))),
    "loglogistic": lambda r, eta: np.exp(eta + r.choice([0.3, 1]) * r.logistic(size=len(eta))),
}


def model(name, seed, term):
    rng, (family, *zeros) = np.random.default_rng(seed), name.split()
    sizes = np.ceil(rng.lognormal(1.7, rng.choice([0, 1]), rng.integers(15, 35))).astype(int).clip(1, 60)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, effects = rng.normal(size=len(g)), rng.choice([0, 0.2, 0.8]) * rng.normal(size=len(sizes)) * (seed % 3 > 0)
    data = pd.DataFrame({"y": DRAWS[name](rng, SLOPE * x + effects[g]), "x": x, "g": g})
    left, options = "y", dict.fromkeys(zeros, "~ 1") | ({"trials": TRIALS} if "beta_binomial" in name else {})
    if family in ("weibull", "lognormal", "loglogistic"):
        ends = rng.exponential(rng.choice([1.5, 10]), len(g))
        left, data = "Surv(y, event)", data.assign(y=np.minimum(data["y"], ends), event=data["y"] < ends)
    return (jaxmle.glmm if term else jaxmle.glm)(f"{left} ~ x{term}", data, family, **options)


def fitted(own):
    try:
        return own.fit()
    except jaxmle.FitError as error:
        return error.fit


def outcome(name, seed):
    """A third of the models have no random term, a third an intercept, and a third a slope too, which is truly zero."""
    terms = ["", " + (1 | g)", " + (1 + x | g)"]
    fit = fitted(model(name, seed, terms[seed % 3]))
    smaller = fitted(model(name, seed, terms[seed % 3 - 1])) if seed % 3 else fit
    lower, upper = fit.table().loc["x", ["lower", "upper"]] if fit.converged else (np.nan, np.nan)
    return {
        "family": name,
        "seed": seed,
        "status": str(fit.status),
        "failed": not fit.converged,
        "boundary": fit.status == "boundary",
        "lower": smaller.converged and fit.loglik < smaller.loglik - 1e-4,
        "covers": lower < SLOPE < upper,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds, names = range(int(sys.argv[1]) if len(sys.argv) > 1 else 300), sys.argv[2:] or DRAWS
    table = pd.DataFrame([outcome(name, seed) for name in names for seed in seeds])
    print(table.groupby("family")[["failed", "boundary", "lower", "covers"]].sum().assign(models=len(seeds)))
    print(table[table["failed"] | table["lower"]].to_string())
