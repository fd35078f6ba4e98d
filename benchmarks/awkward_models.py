"""Count false failures and lower maxima on awkward mixed models, beside lme4; and the coverage of trials with dropout.

awkward_models.py RSCRIPT [COUNT]
"""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmle

TERMS = [
    "(1 | g)",
    "(1 + x | g)",
    "(1 + x + z | g)",
    "(1 + x || g)",
    "(1 | g) + (1 | h)",
    "(1 | g) + (1 | g:a)",
    "(1 + x | g) + (1 + z | h)",
    "(0 + a | g)",
]
FAMILIES = ["gaussian"] * 4 + ["binomial", "poisson"]
IN_R = """
suppressMessages(library(lme4)); setwd(commandArgs(TRUE)); cases <- read.csv("cases.csv")
one <- function(k) {
  d <- read.csv(paste0(k - 1, ".csv")); f <- as.formula(cases$formula[k]); family <- cases$family[k]
  tryCatch(logLik(if (family == "gaussian") lmer(f, d, REML = cases$reml[k] == "True") else glmer(f, d, family)),
    error = function(e) NA)
}
write.csv(suppressMessages(suppressWarnings(sapply(seq_len(nrow(cases)), one))), "lme4.csv")
"""


def awkward(seed):
    """Uneven groups, variances of zero, singular covariances and covariates far from zero."""
    rng = np.random.default_rng(seed)
    groups, family = rng.integers(5, 30), FAMILIES[seed // len(TERMS) % len(FAMILIES)]
    sizes = np.maximum(1, rng.lognormal(2, rng.choice([0, 0.7, 1.5]), groups)).astype(int).clip(1, 150)
    g = np.repeat(np.arange(groups), sizes + (sizes.sum() < 5 * groups) * 4)
    x, z, h = *rng.normal(size=(2, len(g))), rng.integers(rng.integers(3, 12), size=len(g))
    root = (
        rng.normal(size=(3, 3))
        * rng.choice([0, 0.2, 1], 3)
        * (rng.choice([0.3, 1, 4]) if family == "gaussian" else 0.5)
    )
    effects = rng.standard_t(rng.choice([2, 50]), (groups, 3)).clip(-6, 6) @ root.T
    eta = 0.3 * x + (effects[g] * np.column_stack([x**0, x, z])).sum(1) + rng.choice([0, 0.5]) * rng.normal(size=12)[h]
    draws = {"gaussian": eta + rng.normal(size=len(g)), "binomial": 1 * (rng.logistic(size=len(g)) < eta)}
    y = draws[family] if family in draws else rng.poisson(np.exp(eta.clip(-5, 5)))
    data = pd.DataFrame(
        {"y": y, "x": x + rng.choice([0, 5]), "z": z, "g": g, "h": h, "a": rng.choice(["p", "q"], len(g))}
    )
    return {
        "formula": f"y ~ x + z + {TERMS[seed % len(TERMS)]}",
        "family": family,
        "reml": family == "gaussian" and bool(rng.integers(2)),
    }, data


def ours(case, data):
    try:
        is_linear = case["family"] == "gaussian"
        model = jaxmle.lmm(case["formula"], data) if is_linear else jaxmle.glmm(case["formula"], data, case["family"])
        fit = model.fit(reml=case["reml"])
        if not is_linear:  # The default may have gone on to quadrature, and lme4's value is Laplace's.
            fit = model.fit(quadrature=1)
    except jaxmle.FitError as error:
        fit = error.fit
    return str(fit.status), fit.loglik


def beside_lme4(rscript, count):
    jobs = [awkward(seed) for seed in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        (table := pd.DataFrame([case for case, _ in jobs])).to_csv(Path(folder, "cases.csv"))
        for seed, (_, data) in enumerate(jobs):
            data.to_csv(Path(folder, f"{seed}.csv"))
        Path(folder, "fit.R").write_text(IN_R, encoding="utf-8")
        with subprocess.Popen([rscript, Path(folder, "fit.R"), folder]):
            table[["status", "loglik"]] = [ours(*job) for job in jobs]
        table["gain"] = table["loglik"] - pd.read_csv(Path(folder, "lme4.csv"))["x"]
    # glmer stops its inner search early, which moves its value by up to a few hundredths.
    tie = np.where(table["family"] == "gaussian", 1e-4, 0.05)
    table = table.assign(
        failed=~table["status"].isin(["interior", "boundary"]), lower=table["gain"] < -tie, higher=table["gain"] > tie
    )
    print(
        table.groupby("family")[["failed", "lower", "higher"]].agg("sum").assign(models=table.groupby("family").size())
    )
    print(table[table["failed"] | table["lower"]].to_string())


def trials(count=1000, subjects=50, visits=5):
    """The difference between arms at the last visit, which is zero. A high score makes a subject leave."""
    rng, time = np.random.default_rng(0), np.arange(visits)
    cov = (0.3 + 0.7 * 0.8 ** abs(time - time[:, None])) * np.outer(1 + time / 4, 1 + time / 4)
    design = pd.DataFrame({"id": np.repeat(np.arange(subjects), visits), "visit": np.tile(time, subjects)})
    design, found = design.assign(arm=design["id"] % 2).astype({"visit": "category", "arm": "category"}), Counter()
    for _ in range(count):
        y = rng.multivariate_normal(np.zeros(visits), cov, subjects)
        has_left = np.cumsum(np.pad(rng.logistic(size=y.shape) < y / 2 - 2.5, ((0, 0), (1, 0)))[:, :-1], 1) > 0
        try:
            fit = jaxmle.lmm(
                "y ~ arm * visit", design.assign(y=y.ravel())[~has_left.ravel()], residual="us(visit | id)"
            ).fit()
        except jaxmle.FitError:
            found["failed"] += 1
            continue
        for ddf in ("satterthwaite", "kenward-roger"):
            found[ddf] += fit.means("arm", at={"visit": visits - 1}, ddf=ddf).pairs()["pvalue"].iloc[0] > 0.05
    print(
        f"{count} trials: {found['failed']} failed; covered by",
        {name: int(n) for name, n in found.items() if name != "failed"},
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    beside_lme4(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000)
    trials()
