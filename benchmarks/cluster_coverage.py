"""How often 95% intervals from few clusters hold the truth.

`python benchmarks/cluster_coverage.py [DATASETS [SETTING ...]]`.

A third of the clusters are treated, and x varies both within and between them. The true coefficients are zero. The
clusters hold 20 rows each, or from 3 to 90, and their effects make a correlation of 0.2 on the scale of the link.
The last two `FAMILIES` are least squares. A setting is the start of a name such as "cox 10 uneven".
"""

import sys
import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

import jaxmle

FAMILIES = "gaussian", "binomial", "cox", "strata", "two ways"


def covered(rng, family, sizes, count):
    """The shares of `count` datasets on one design whose intervals hold zero, by method and coefficient."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    treated = rng.permutation(len(sizes)) < round(len(sizes) / 3)
    x = rng.normal(size=len(sizes))[g] + rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "x": x, "treated": 1.0 * treated[g], "stratum": g % 2})
    data["period"] = np.arange(len(g)) % 90
    effects, shape = 0.5 * rng.normal(size=(count, len(sizes)))[:, g], (count, len(g))
    if family == "cox":  # The effects bias a marginal hazard ratio toward 1, which is the truth here.
        times = rng.exponential(size=shape) * np.exp(1.3 * effects)
        long = pd.concat([data] * count).assign(time=times.ravel().clip(0, 2), k=np.arange(count).repeat(len(g)))
        fits = jaxmle.glm("Surv(time, time < 2) ~ x + treated", long, "cox").fit_many(by="k")
    elif family != "binomial":
        fits = jaxmle.lmm("~ x + treated", data).fit_many(effects + rng.normal(size=shape))
    else:
        fits = jaxmle.glm("~ x + treated", data, family).fit_many(1.0 * (1.8 * effects + rng.logistic(size=shape) > 0))
    design = {"two ways": {"cluster": ["g", "period"]}, "strata": {"cluster": "g", "strata": "stratum"}}
    default = fits.robust(**design.get(family, {"cluster": "g"})).table().dropna()
    plain = len(sizes) - (2 if family == "strata" else 1)
    pvalues = {"G - 1": 2 * stats.t.sf(abs(default["statistic"]), plain), "default": default["pvalue"]}
    if family in ("gaussian", "binomial"):
        pvalues["CR2"] = fits.robust("g", kind="CR2").table().dropna()["pvalue"]
    table = pd.DataFrame(pvalues, default.index) > 0.05
    return table.groupby(level=1).mean().loc[["treated", "x"]].stack()


def main(count, words):
    warnings.simplefilter("ignore")
    rows = {}
    for family, clusters, name in product(FAMILIES, (6, 10, 20, 40), ("even", "uneven")):
        if any(f"{family} {clusters} {name}".startswith(word) for word in words or [""]):
            sizes = np.full(clusters, 20) if name == "even" else np.geomspace(3, 90, clusters).astype(int)
            shares = [covered(np.random.default_rng(seed), family, sizes, count // 20) for seed in range(20)]
            rows[family, clusters, name] = 100 * sum(shares) / len(shares)
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:])
