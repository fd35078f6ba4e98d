"""Count failures, lower maxima and the slope's coverage for fa, rr, by=, arma, ante, products and known matrices.

awkward_kinds.py [COUNT [KIND ...]]

A maximum counts as lower if random starts find one that is higher by 0.001.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd
from scipy import signal

import jaxmle


def awkward(kind, seed):
    """The arguments of `lmm` for a small, ragged dataset, whose truth may have zero variances or no correlation."""
    rng = np.random.default_rng(seed)
    groups, places = rng.choice([15, 40]), rng.choice([5, 6])
    if kind in ("arma", "product"):
        groups, places = ((1, 60), (5, 15), (20, 6))[seed % 3] if kind == "arma" else rng.integers(5, 10, 2)
    cells = pd.MultiIndex.from_product(map(range, (groups, places, 1 + (kind == "fa"))), names=["g", "t", "plot"])
    data = cells.to_frame(index=False).assign(x=rng.normal(size=len(cells)), arm=lambda table: table.g % 2)
    rank, options = rng.choice([1, 2]), {}
    if kind in ("fa", "rr"):
        loadings = rng.normal(0.5, 0.6, (rank, places)) * rng.choice([0, 1, 1, 1], (rank, 1))
        specific = rng.choice([0, 0.5, 1], places) * (kind == "fa")
        effects = rng.normal(size=(groups, rank)) @ loadings + specific * rng.normal(size=(groups, places))
        noise = effects[data.g, data.t] + rng.normal(0, 0.6, len(data))
    else:
        ar, ma = rng.choice([0, 0.5, 0.9, -0.5]), rng.choice([0, 0.5, -0.5, 0.9]) * (kind == "arma")
        effects = signal.lfilter([1, ma], [1, -ar], rng.normal(size=(groups + 30, places + 30)))
        effects = signal.lfilter([1], [1, -0.5], effects, 0) if kind == "product" else effects
        noise = effects[data.g + 30, data.t + 30] * (1 + data.arm * (kind == "by"))
    data = data.assign(y=data.x + noise).sample(frac=0.85, random_state=seed).sort_index()
    term = {"fa": f"fa(t | g, rank={rank})", "rr": f"rr(t | g, rank={rank})", "known": "us(arm | t)"}.get(kind)
    if kind == "known":
        data = data.assign(t=data.g, arm=data.t)[data.t < 2]
        sd, same = rng.uniform(0.2, 1, len(data)), np.equal.outer(*[data.t.to_numpy()] * 2)
        options["known_variance"] = V = np.outer(sd, sd) * (same + np.eye(len(data))) / 2
        between = rng.choice([0, 0.5], 2) * rng.normal(size=(groups, 2)) + rng.choice([0, 0.5]) * rng.normal(
            size=(groups, 1)
        )
        data["y"] = data.x + between[data.t, data.arm] + np.linalg.cholesky(V) @ rng.normal(size=len(data))
    elif not term:
        residuals = {"by": "ar1h(t | g, by=arm)", "product": "ar1(g | 1) * ar1(t | 1)"}
        options["residual"] = residuals.get(kind, f"{kind}(t | g)")
    return {"formula": f"y ~ x + {term or 1}", "data": data, **options}


def outcomes(kind, seed):
    """Yield what happened to one dataset."""
    model = jaxmle.lmm(**awkward(kind, seed))
    try:
        fit = model.fit()
    except jaxmle.FitError as error:
        yield f"failed: {error.fit.status}"
        return
    yield str(fit.status)
    slope = fit.table().loc["x"]
    if slope["lower"] < 1 < slope["upper"]:
        yield "covered"
    try:
        if model.fit(starts=4).loglik > fit.loglik + 1e-3:
            yield "lower maximum"
    except jaxmle.FitError:
        yield "random starts failed"


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    for name in sys.argv[2:] or ("fa", "rr", "by", "arma", "ante", "product", "known"):
        print(name, dict(Counter(outcome for seed in range(count) for outcome in outcomes(name, seed))), flush=True)
