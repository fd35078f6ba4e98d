"""Count false failures and lower maxima of covariance structures on awkward data, beside a dense search.

awkward_structures.py [COUNT]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import linalg, optimize

import jaxmle

CORRELATIONS = {
    "ar1": lambda gap, free: np.tanh(free) ** gap,
    "cs": lambda gap, free: np.where(gap == 0, 1, 1 / (1 + np.exp(-2 * free))),
    "exp": lambda gap, free: np.exp(-gap / np.exp(free)),
    "matern32": lambda gap, free: (1 + gap / np.exp(free)) * np.exp(-gap / np.exp(free)),
}
# The kind, whether it is a random term, whether there are random intercepts, and whether it is one field in the plane.
MODELS = [
    ("ar1", False, False, False),
    ("ar1", False, True, False),
    ("ar1", True, False, False),
    ("cs", False, False, False),
    ("exp", False, True, False),
    ("exp", True, False, False),
    ("exp", False, False, True),
    ("exp", True, False, True),
    ("matern32", True, False, False),
    ("matern32", True, False, True),
]


def awkward(seed):
    """Few or uneven groups with gaps, whose truth may be white noise, a random walk, a trend or a constant."""
    rng, (kind, is_term, has_intercepts, is_field) = np.random.default_rng(seed), MODELS[seed % len(MODELS)]
    groups = 1 if is_field else rng.choice([4, 15] if has_intercepts or kind == "cs" else [1, 4, 15])
    sizes = rng.integers(3, 6 + 80 // groups, groups) + 25 * (groups == 1)
    g = np.repeat(np.arange(groups), sizes)
    t = np.concatenate([np.sort(rng.choice(size + size // 3, size, replace=False)) for size in sizes])
    places = rng.uniform(0, 10, (len(g), 2)) if is_field else np.column_stack([t, 0 * t])
    gap, same = np.linalg.norm(places - places[:, None], axis=-1), g == g[:, None]
    cov = rng.choice([0, 1, 9]) * np.exp(-gap / rng.choice([0.3, 3, 100])) + rng.choice([0, 1]) * same * has_intercepts
    x, noise = rng.normal(size=len(g)), rng.choice([0.1, 1]) ** 2 * np.eye(len(g))
    y = x + rng.choice([0, 0, 0.2]) * places[:, 0] + np.linalg.cholesky(cov * same + noise) @ rng.normal(size=len(g))
    data = pd.DataFrame({"y": y, "x": x, "g": g, "t": t, "u": places[:, 0], "v": places[:, 1]})
    structure = f"{kind}({'u + v' if is_field else 't'} | {'g' if groups > 1 else 1})"
    formula = " + ".join(["y ~ x", *[structure] * is_term, *["(1 | g)"] * has_intercepts])
    return formula, None if is_term else structure, bool(rng.integers(2)), data, gap


def dense_maximum(seed):
    (_, _, reml, data, gap), (kind, is_term, has_intercepts, _) = awkward(seed), MODELS[seed % len(MODELS)]
    same, both = np.equal.outer(*2 * [data["g"].to_numpy()]), np.column_stack([data["x"] ** 0, data["x"], data["y"]])
    free = len(data) - 2 * reml

    def minus_loglik(z):
        V = CORRELATIONS[kind](gap, z[0]) * same
        V = np.exp(z[1]) * V + np.eye(len(V)) if is_term else V + has_intercepts * np.exp(z[1]) * same
        root = np.linalg.cholesky(V + 1e-12 * np.eye(len(V)))
        pivots = abs(np.linalg.qr(linalg.solve_triangular(root, both, lower=True), "r").diagonal())
        logdet = np.log(root.diagonal()).sum() + reml * np.log(pivots[:2]).sum()
        return logdet + free / 2 * (1 + np.log(2 * np.pi * pivots[2] ** 2 / free))

    limits = [(-7, 7), (-15, 12)]
    starts = [(shape, size) for shape in (-1, 0.5, 3) for size in (-2, 3)]
    return -min(optimize.minimize(minus_loglik, start, bounds=limits).fun for start in starts)


def ours(seed):
    formula, residual, reml, data, _ = awkward(seed)
    try:
        fit = jaxmle.lmm(formula, data, residual=residual).fit(reml=reml)
    except jaxmle.FitError as error:
        fit = error.fit
    return {"formula": formula, "residual": residual, "reml": reml, "status": str(fit.status), "loglik": fit.loglik}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
    table = pd.DataFrame(map(ours, seeds))
    table["gain"] = table["loglik"] - list(map(dense_maximum, seeds))
    table = table.assign(failed=~table["status"].isin(["interior", "boundary"]), lower=table["gain"] < -1e-3)
    print(table["status"].value_counts(), table[["failed", "lower"]].sum(), sep="\n")
    print(table[table["failed"] | table["lower"]].to_string())
