"""Fields and large crossings beside GPBoost. Both sides maximize the likelihood, and give standard errors."""

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload
from workloads_dense import plots


def against_gpboost(model, table, within=0.05, **effects):
    """Time the fit of `model()`, whose one covariate is the dose, beside the peer's with these random effects."""
    import gpboost

    def theirs():
        peer = gpboost.GPModel(**effects)
        peer.fit(table["y"].to_numpy(float), np.column_stack([np.ones(len(table)), table["dose"]]))
        return peer.get_coef(std_err=True).to_numpy()[0]

    fit, first, warm = timed(lambda: model().fit(reml=False))
    coefficients, _, seconds = timed(theirs)
    agree(fit.coef, coefficients, fit.stderr["mean"], within)
    return Result(first, warm, "GPBoost", seconds)


@workload
def matern_field():
    """A Matérn field of 900 places."""
    import jaxmle

    table, mean = plots(rng := np.random.default_rng(0), 900)
    table["y"] = rng.normal(mean)
    model = lambda: jaxmle.lmm("y ~ dose + matern32(u + v | 1)", table)
    return against_gpboost(model, table, gp_coords=table[["u", "v"]].to_numpy(), cov_function="matern")


@workload
def matern_counts():
    """Poisson counts over a Matérn field of 600 places."""
    import jaxmle

    table, mean = plots(rng := np.random.default_rng(0), 600)
    table["y"] = rng.poisson(3 * np.exp(mean))
    model = lambda: jaxmle.glmm("y ~ dose + matern32(u + v | 1)", table, "poisson")
    field = {"gp_coords": table[["u", "v"]].to_numpy(), "cov_function": "matern", "likelihood": "poisson"}
    return against_gpboost(model, table, **field)


def ratings(rows, raters, items):
    """A table of raters crossed at random with items, and a linear predictor with effects for both."""
    rng = np.random.default_rng(0)
    rater, item, dose = rng.integers(raters, size=rows), rng.integers(items, size=rows), rng.normal(size=rows)
    eta = 0.4 * dose + rng.normal(0, 0.7, raters)[rater] + rng.normal(0, 0.5, items)[item]
    return pd.DataFrame({"rater": rater, "item": item, "dose": dose}), eta, rng


@workload
def crossed_ratings():
    """150,000 ratings, with 5,000 raters crossed with 3,000 items. The peer's likelihood is a stochastic estimate."""
    import jaxmle

    table, eta, rng = ratings(150_000, 5000, 3000)
    table["y"] = rng.normal(eta)
    model = lambda: jaxmle.lmm("y ~ dose + (1 | rater) + (1 | item)", table)
    return against_gpboost(model, table, 0.3, group_data=table[["rater", "item"]].to_numpy())


@workload
def crossed_votes():
    """60,000 binary rows, with 2,000 raters crossed with 1,500 items. The peer's likelihood is an estimate too."""
    import jaxmle

    table, eta, rng = ratings(60_000, 2000, 1500)
    table["y"] = 1.0 * (rng.logistic(eta) > 0)
    model = lambda: jaxmle.glmm("y ~ dose + (1 | rater) + (1 | item)", table, "binomial")
    groups = table[["rater", "item"]].to_numpy()
    return against_gpboost(model, table, 0.3, group_data=groups, likelihood="bernoulli_logit")
