"""Wald tests and intervals, as arrays."""

from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxmle.problem.options import require_flag

# In half-widths of the interval. From here on, a log-scale interval misses on one side at most 4 times in 100.
NEAR = 4


def normal_quantile(level: float) -> float:
    """The half-width, in standard errors, of a two-sided interval."""
    is_number = isinstance(level, Real) or (getattr(level, "shape", None) == () and np.isrealobj(level))
    if not is_number or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but is {level!r}.")
    return -NormalDist().inv_cdf((1 - float(level)) / 2)


def half_width(level: float, df: Any = None) -> Any:
    """The same for a t interval on `df` degrees of freedom, or with None for a normal one."""
    from scipy.special import stdtrit

    normal = normal_quantile(level)
    return normal if df is None else np.where(df > 1e10, normal, stdtrit(np.minimum(df, 1e10), (1 + level) / 2))


def is_weak(estimate: np.ndarray, stderr: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """Whether an estimate is on a limit, or so near one that a Wald interval on any scale misses too often."""
    with np.errstate(invalid="ignore"):
        is_near = np.minimum(estimate - lower, upper - estimate) < NEAR * normal_quantile(level) * stderr
    return is_near | (np.isnan(stderr) & (~np.isnan(estimate) | np.isfinite(lower)))


def wald_ends(columns: np.ndarray, level: float, df: Any = None) -> np.ndarray:
    """The ends (..., 2) of Wald intervals. `columns` holds the estimates, standard errors and two limits."""
    table = wald_columns(columns[0], columns[1], columns[2], columns[3], level, df)
    return np.stack([table["lower"], table["upper"]], -1)


def cautious_ends(columns: np.ndarray, level: float, df: Any = None) -> np.ndarray:
    """As `wald_ends`, for an estimate near a limit whose likelihood cannot be profiled.

    Each side is the wider of two Wald intervals, one of which can reach the limit.
    """
    estimate, _, lower, upper = columns[..., None]
    reach = (half_width(level, df) * columns[1])[..., None]
    with np.errstate(invalid="ignore"):
        widths = np.clip(abs(wald_ends(columns, level, df) - estimate), reach, 2 * reach)
        return np.clip(estimate + np.array([-1, 1]) * widths, lower, upper)


def exponentiated(table: Any, exponentiate: bool) -> Any:
    """The table of the exponentials, if asked for. The errors follow by the delta method, and the tests stay."""
    if not require_flag("exponentiate", exponentiate):
        return table
    ends = {name: np.exp(table[name]) for name in ("estimate", "lower", "upper")}
    return table.assign(**ends, stderr=table["stderr"] * ends["estimate"])


def wald_columns(
    estimate: np.ndarray, stderr: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float, df: Any = None
) -> dict[str, np.ndarray]:
    """The columns of `table()` for estimates confined between `lower` and `upper`: t tests, given `df`."""
    from scipy.special import expit, exprel, ndtr, stdtr

    reach = half_width(level, df) * stderr * np.array([-1, 1]).reshape(2, *[1] * estimate.ndim)
    with np.errstate(all="ignore"):
        statistic = np.where((lower < 0) & (upper > 0) & (stderr > 0), estimate / stderr, np.nan)
        above, below = estimate - lower, upper - estimate
        # Symmetric on the scale of a logit, a logarithm or the value itself, as the limits require.
        between = lower + (upper - lower) * expit(np.log(above / below) + reach / above + reach / below)
        ends = np.select(
            [stderr == 0, np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower), np.isfinite(upper)],
            [estimate, between, lower + above * np.exp(reach / above), upper - below * np.exp(-reach / below)],
            estimate + reach,
        )
        # The same ends, measured from the estimate where a distant limit would swamp it.
        odds = reach / above + reach / below
        near = estimate + reach * exprel(odds) / (1 + np.expm1(odds) / (1 + below / above))
        ends = np.where((abs(odds) < 0.5) & (odds != 0), near, ends)
    pvalue = 2 * (ndtr(-abs(statistic)) if df is None else stdtr(df, -abs(statistic)))
    return {
        "estimate": estimate,
        "stderr": stderr,
        **({} if df is None else {"df": np.where(np.isnan(stderr), np.nan, df)}),
        "statistic": statistic,
        "pvalue": pvalue,
        "lower": ends[0],
        "upper": ends[1],
    }
