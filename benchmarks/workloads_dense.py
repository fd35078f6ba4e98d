"""Normal densities with a dense covariance, by formula and by hand."""

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload
from scipy.spatial.distance import cdist


def near_truth(fit, truths):
    """Time a fit, and check that each named estimate lies within two widths of its Wald interval of its true value."""
    table, first, warm = timed(lambda: fit().confint(method="wald", names=list(truths)))
    agree(table.mean(axis=1), list(truths.values()), table["upper"] - table["lower"], within=2)
    return Result(first, warm)


def plots(rng, places):
    """A table of plots with a covariate, and a linear predictor that has a Matérn field in it."""
    where = rng.uniform(0, 20, (places, 2))
    scaled = cdist(where, where) / 1.5
    field = np.linalg.cholesky((1 + scaled) * np.exp(-scaled)) @ rng.normal(size=places)
    table = pd.DataFrame(where, columns=["u", "v"])
    table["dose"] = rng.normal(size=len(table))
    return table, 0.4 * table["dose"] + field


@workload
def two_kinships():
    """Additive and dominance kinships among 1,000."""
    import jaxmle

    rng, n = np.random.default_rng(0), 1000
    markers, dose = rng.normal(size=(2, n, 600)) / 600**0.5, rng.normal(size=n)
    table = {"dose": dose, "additive": np.arange(n), "dominance": np.arange(n)}
    table["y"] = rng.normal(0.4 * dose + (markers @ rng.normal(size=(2, 600, 1))).sum(0)[:, 0])
    known = {name: pd.DataFrame(each @ each.T) for name, each in zip(("additive", "dominance"), markers, strict=True)}
    formula = "y ~ dose + (1 | additive) + (1 | dominance)"
    return near_truth(lambda: jaxmle.lmm(formula, table, known_cov=known).fit(), {"dose": 0.4})


@workload
def gaussian_process():
    """A hand-written Gaussian process on 800 points, with a slope."""
    import jax.numpy as jnp
    from jax.scipy.stats import multivariate_normal

    import jaxmle

    table, mean = plots(rng := np.random.default_rng(0), 800)
    data = {"y": rng.normal(mean, 0.5), "dose": table["dose"].to_numpy(), "gaps": cdist(*2 * [table[["u", "v"]]])}

    def loglik(p, d):
        scaled = d["gaps"] / p["range"]
        cov = p["signal"] * (1 + scaled) * jnp.exp(-scaled) + p["noise"] * jnp.eye(len(scaled))
        return multivariate_normal.logpdf(d["y"], p["dose"] * d["dose"], cov)

    init = dict.fromkeys(["range", "signal", "noise"], jaxmle.positive(1.0)) | {"dose": 0.0}
    return near_truth(lambda: jaxmle.fit(loglik, init, data), {"dose": 0.4, "noise": 0.25})


@workload
def factor_analysis():
    """A hand-written model of one factor, on 200,000 rows of 24 items."""
    import jax.numpy as jnp
    from jax.scipy.stats import multivariate_normal

    import jaxmle

    rng = np.random.default_rng(0)
    items = rng.normal(size=(200_000, 1)) * np.linspace(0.5, 1.5, 24) + rng.normal(size=(200_000, 24))

    def loglik(p, items):
        return multivariate_normal.logpdf(items, p["mean"], jnp.outer(p["load"], p["load"]) + jnp.diag(p["unique"]))

    init = {"mean": np.zeros(24), "load": np.ones(24), "unique": jaxmle.positive(np.full(24, 2.0))}
    return near_truth(lambda: jaxmle.fit(loglik, init, items), {"load[0]": 0.5})
