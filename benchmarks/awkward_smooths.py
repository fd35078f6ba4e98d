"""Fit smooths to small awkward datasets. Count failures, maxima below mgcv's, false rejections and the bands' coverage.

awkward_smooths.py COUNT [RSCRIPT]
"""

import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd

import jaxmle
from jaxmle.models.inference.smooths import curve_values, curves_of
from jaxmle.tracing.settings import double_precision

SHAPES = {
    "line": lambda t: 2 * t,
    "none": lambda t: 0 * t,
    "wave": lambda t: np.sin(2 * np.pi * t),
    "weak": lambda t: 0.3 * np.cos(4 * np.pi * t),
    "bump": lambda t: 2 * np.exp(-20 * (t - 0.5) ** 2),
}
PLACES = {
    "even": lambda rng, n: rng.random(n),
    "ties": lambda rng, n: rng.permutation(np.arange(n) % 12) / 11,
    "gap": lambda rng, n: 0.3 * rng.random(n) + 0.7 * (rng.random(n) < 0.5),
    "skewed": lambda rng, n: rng.random(n) ** 4,
}
# In each, z has no effect.
TERMS = ["s(x) + s(z)", "s(x, bs='cr') + s(z, bs='cc')", "s(x) + te(z, w, k=4)", "s(x, k=6) + s(z, w, k=12)"]


def dataset(seed):
    """A table in natural units, its settings, and the true curve."""
    rng = np.random.default_rng(seed)
    shape, places, terms = (str(rng.choice(list(options))) for options in (SHAPES, PLACES, TERMS))
    family, n = ("gaussian", "gaussian", "poisson", "binomial")[seed % 4], int(rng.choice([40, 80, 200]))
    x, (z, w) = PLACES[places](rng, n := n * (1 + (family == "binomial"))), rng.random((2, n))
    eta = (eta := SHAPES[shape](x)) - eta.mean()
    y = eta + rng.choice([0.2, 1.0]) * rng.normal(size=n)
    y = {"poisson": rng.poisson(np.exp(eta + 0.5)), "binomial": 1 * (rng.logistic(size=n) < eta)}.get(family, y)
    about = {"seed": seed, "family": family, "shape": shape, "places": places, "formula": f"y ~ {terms}"}
    return pd.DataFrame({"x": x, "z": z, "w": w, "y": y}), about, eta


def judged(frame, about, eta):
    """Fit in extreme units. `gain` is the restricted log-likelihood above that of the smoothest model."""
    rng, family, formula = np.random.default_rng(about["seed"]), about["family"], about["formula"]
    x_unit, y_unit = 10.0 ** (rng.choice([-12, 0, 12], 2) * [1, family == "gaussian"])
    frame = frame.assign(x=(frame["x"] + 100) * x_unit, y=frame["y"] * y_unit)
    model = jaxmle.lmm(formula, frame) if family == "gaussian" else jaxmle.glm(formula, frame, family)
    try:
        fit = model.fit(reml=True)
    except jaxmle.FitError as error:
        return about | {"failed": True, "why": str(error)[:70]}
    smoothest = model.fit(reml=True, fix={name: 0 for name in fit.cov.index if name.startswith("sd(")})
    with double_precision():
        of_band = fit._errors.adjusted or fit._errors.fitted()
        values, stderr = curve_values(of_band, next(curves_of(model)), frame[["x"]].to_numpy())
    rejects, covered = fit.smooths()["pvalue"].iloc[1] < 0.05, np.mean(abs(values - eta * y_unit) < 1.96 * stderr)
    return about | {"failed": False, "gain": fit.loglik - smoothest.loglik, "rejects": 1.0 * rejects, "covers": covered}


def gains_in_mgcv(cases, rscript):
    with tempfile.NamedTemporaryFile() as file:
        pd.concat(frame.assign(**about) for frame, about, _ in cases).to_csv(file.name)
        script = f"""
            suppressMessages(library(mgcv))
            for (d in split(x <- read.csv('{file.name}'), x$seed)) cat(tryCatch({{
                setup <- gam(as.formula(d$formula[1]), d$family[1], d, fit = FALSE)
                fit <- gam(G = setup, method = 'REML')
                gam(G = setup, method = 'REML', sp = 1e10 + 0 * fit$sp)$gcv.ubre - fit$gcv.ubre
            }}, error = function(e) NaN), '')
        """
        return np.array(subprocess.check_output([rscript, "-"], input=script, text=True).split(), float)


if __name__ == "__main__":
    cases = [dataset(seed) for seed in range(int(sys.argv[1]))]
    table = pd.DataFrame([judged(*case) for case in cases])
    gap = table["gain"] - (gains_in_mgcv(cases, sys.argv[2]) if sys.argv[2:] else np.nan)
    table = table.assign(gap=gap, below=gap < -0.01, above=gap > 0.01)
    summary = {"seed": "count", "failed": "sum", "below": "sum", "above": "sum", "rejects": "mean", "covers": "mean"}
    for key in ("family", "shape", "formula"):
        print(table.groupby(key).agg(summary).round(3))
    print(table.agg(summary).round(3).to_dict(), table[table["failed"] | table["below"]].to_string(), sep="\n")
