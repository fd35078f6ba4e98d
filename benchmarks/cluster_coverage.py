"""How often 95% intervals from few clusters hold the truth: `python benchmarks/cluster_coverage.py [datasets]`.

A third of the clusters are treated, and x varies both within and between them. The true coefficients are zero. The
clusters hold 20 rows each, or from 3 to 90, and their effects make a correlation of 0.2 on the scale of the link.
"""

import sys

import numpy as np
import pandas as pd
from scipy import stats

import jaxmle


def covered(rng, family, sizes, count):
    """The shares of `count` datasets on one design whose intervals hold zero, by method and coefficient."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    treated = rng.permutation(len(sizes)) < round(len(sizes) / 3)
    x = rng.normal(size=len(sizes))[g] + rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "x": x, "treated": 1.0 * treated[g]})
    effects, shape = 0.5 * rng.normal(size=(count, len(sizes)))[:, g], (count, len(g))
    if family == "gaussian":
        fits = jaxmle.lmm("~ x + treated", data).fit_many(effects + rng.normal(size=shape))
    else:
        fits = jaxmle.glm("~ x + treated", data, family).fit_many(1.0 * (1.8 * effects + rng.logistic(size=shape) > 0))
    default, cr2 = (fits.robust("g", kind=kind).table().dropna() for kind in ("HC0", "CR2"))
    pvalues = {"G - 1": 2 * stats.t.sf(abs(default["statistic"]), len(sizes) - 1), "default": default["pvalue"]}
    table = pd.DataFrame(pvalues | {"CR2": cr2["pvalue"]}, default.index) > 0.05
    return table.groupby(level=1).mean().loc[["treated", "x"]].stack()


def main(count):
    rng, rows = np.random.default_rng(0), {}
    for family in ("gaussian", "binomial"):
        for clusters in (6, 10, 20, 40):
            uneven = np.geomspace(3, 90, clusters).astype(int)
            for name, sizes in {"even": np.full(clusters, 20), "uneven": uneven}.items():
                shares = [covered(rng, family, sizes, count // 10) for _ in range(10)]
                rows[family, clusters, name] = 100 * sum(shares) / len(shares)
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
