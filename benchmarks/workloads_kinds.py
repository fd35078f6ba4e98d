"""Covariances with many parameters or a long memory: reduced rank, one for each arm, ARMA, and rows times columns."""

import numpy as np
import pandas as pd
from harness import workload
from scipy import signal
from workloads_dense import near_truth


def crossed(rng, **sizes):
    """A table of all combinations of some numbered factors, with a covariate."""
    table = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes)).to_frame(index=False)
    return table.assign(x=rng.normal(size=len(table)))


def variety_trial():
    table = crossed(rng := np.random.default_rng(0), line=200, site=30)
    effects = rng.normal(size=(200, 2)) @ rng.normal([[0.8], [0]], 0.4, (2, 30)) + rng.normal(size=30)
    table["y"] = rng.normal(0.4 * table["x"] + effects.ravel(), 0.7)
    return table.sample(frac=0.9, random_state=0)


def arms():
    table = crossed(rng := np.random.default_rng(0), id=900, visit=8)
    noise = signal.lfilter([1], [1, -0.6], rng.normal(size=(900, 8))).ravel()
    table = table.assign(arm=table["id"] % 3, y=0.4 * table["x"] + noise * (1 + table["id"] % 3 / 3))
    return table[table["visit"] < rng.integers(4, 14, 900)[table["id"]]]


def series(count, length):
    table = crossed(rng := np.random.default_rng(0), id=count, t=length)
    table["y"] = 0.4 * table["x"] + signal.lfilter([1, 0.4], [1, -0.6], rng.normal(size=(count, length))).ravel()
    return table.sample(frac=0.95, random_state=0)


@workload
def reduced_rank():
    """Two factors for 200 lines at 30 sites, with a tenth of the plots missing."""
    import jaxmle

    table = variety_trial()
    return near_truth(lambda: jaxmle.lmm("y ~ x + C(site) + rr(site | line, rank=2)", table).fit(), {"x": 0.4})


@workload
def covariance_by_arm():
    """An unstructured covariance of 8 visits in each of three arms, for 900 subjects with dropouts."""
    import jaxmle

    table, formula = arms(), "y ~ x + C(arm) * C(visit)"
    return near_truth(lambda: jaxmle.lmm(formula, table, residual="us(visit | id, by=arm)").fit(), {"x": 0.4})


@workload
def arma_panel():
    """ARMA(1, 1) residuals in 40 series of 60 values, with gaps."""
    import jaxmle

    table = series(40, 60)
    return near_truth(lambda: jaxmle.lmm("y ~ x", table, residual="arma(t | id, p=1, q=1)").fit(), {"x": 0.4})


@workload
def arma_long():
    """ARMA(1, 1) residuals in one series of 10,000 values, with gaps."""
    import jaxmle

    table = series(1, 10_000)
    return near_truth(lambda: jaxmle.lmm("y ~ x", table, residual="arma(t | 1, p=1, q=1)").fit(), {"x": 0.4})


@workload
def rows_times_columns():
    """Autoregressive residuals along 30 rows and 20 columns of a field, with some plots missing."""
    import jaxmle

    table = crossed(rng := np.random.default_rng(0), row=30, col=20)
    noise = signal.lfilter([1], [1, -0.6], signal.lfilter([1], [1, -0.3], rng.normal(size=(30, 20))), 0)
    table = table.assign(y=0.4 * table["x"] + noise.ravel()).sample(frac=0.95, random_state=0)
    return near_truth(lambda: jaxmle.lmm("y ~ x", table, residual="ar1(row | 1) * ar1(col | 1)").fit(), {"x": 0.4})
