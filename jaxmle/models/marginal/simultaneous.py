"""Tukey's and Dunnett's distributions: of the largest of several correlated t statistics."""

from collections.abc import Callable

import numpy as np
from scipy import special

_Z, _STEP = np.linspace(-9, 9, 145, retstep=True)
_WIDTHS = np.linspace(0, 36.5, 731)

# Maps some widths to the chance that the largest absolute z statistic of a family exceeds each.
Tail = Callable[[np.ndarray], np.ndarray]


def tukey(count: int) -> Tail:
    """The tail of the largest pairwise z statistic among `count` independent means of equal variance."""

    def tail(widths: np.ndarray) -> np.ndarray:
        z = _Z - widths[:, None] / 2**0.5  # the smallest of the means
        above, beyond = special.log_ndtr(-z), special.log_ndtr(-z - 2**0.5 * widths[:, None])
        outside = -np.expm1((count - 1) * np.log1p(-np.exp(beyond - above)))
        return count * _STEP * (np.exp((count - 1) * above - z**2 / 2) * outside).sum(1) / np.sqrt(2 * np.pi)

    return tail


def dunnett(correlation: np.ndarray, sides: int = 2) -> Tail:
    """The tail of the largest of some z statistics that compare means with one control, on one side or on both.

    Their `correlation` is fitted by one common factor, which is exact where the control is all that they share.
    """
    off, loadings = correlation - np.diag(correlation.diagonal()), np.full(len(correlation), 0.7)
    for _ in range(200):
        loadings = (
            loadings + np.clip(off @ loadings / np.maximum(loadings @ loadings - loadings**2, 1e-12), -0.98, 0.98)
        ) / 2
    shared = np.linspace(-40, 40, 801)

    def tail(widths: np.ndarray) -> np.ndarray:
        inside = 0.0
        for loading, count in zip(*np.unique(loadings.round(4), return_counts=True), strict=True):
            outside = sum(
                special.ndtr((sign * loading * shared - widths[:, None]) / np.sqrt(1 - loading**2))
                for sign in (1, -1)[:sides]
            )
            inside += count * np.log1p(-np.minimum(outside, 1))
        return -np.expm1(inside) @ np.exp(-(shared**2) / 2) * (shared[1] - shared[0]) / np.sqrt(2 * np.pi)

    return tail


def studentized(
    tail: Tail, statistic: np.ndarray, df: np.ndarray, level: float, sides: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Adjusted p-values for t statistics on `df` degrees of freedom, and the critical values at the coverage `level`.

    `tail` is that of the family's largest z statistic. Both results are shaped like `statistic` and `df`. With one
    of the two `sides`, large statistics count against the null, and small ones do not.
    """
    from scipy.interpolate import CubicSpline

    with np.errstate(all="ignore"):
        # The logarithm of the family's tail over that of a single statistic, which is smooth.
        widths = _WIDTHS if sides == 2 else np.r_[-_WIDTHS[180:0:-1], _WIDTHS]
        ratio = CubicSpline(widths, np.log(tail(widths)) - special.log_ndtr(-widths))
    df, nodes = np.minimum(df, 1e9), np.linspace(-1, 1, 161)

    def chance(t: np.ndarray, df: np.ndarray) -> np.ndarray:
        """The mean over the logarithm of the estimated standard deviation, around where the integrand peaks."""
        t, df = t[..., None], df[..., None]
        log_sd = -np.log1p(t.clip(0) ** 2 / df) / 2 + np.sinh(4 * nodes) / np.sqrt(2 * df) * (1 + 2 / df)
        width = t * np.exp(log_sd)
        log_density = df * (log_sd - np.expm1(2 * log_sd) / 2)
        weights = np.exp(log_density + special.log_ndtr(-width) + df / 2 * np.log1p(t.clip(0) ** 2 / df)) * np.cosh(
            4 * nodes
        )
        inflation = np.exp(ratio(np.clip(width, widths[0], widths[-1])))
        return special.stdtr(df, -t)[..., 0] * (weights * inflation).sum(-1) / weights.sum(-1)

    with np.errstate(all="ignore"):
        # The quantile is smooth in 1 / df, so a few serve any number of tests.
        known = np.exp(np.unique(np.log(df[np.isfinite(df)]).round(8)))
        grid = known if len(known) <= 40 else np.geomspace(known[0], known[-1], 40)
        low = special.stdtrit(grid, 1 - (1 - level) / sides)
        high = special.stdtrit(grid, 1 - (1 - level) / sides / np.exp(ratio(36.0)))
        for _ in range(34):
            is_short = chance(middle := (low + high) / 2, grid) > 1 - level
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        if len(grid) > 1:
            log_critical = CubicSpline(np.log(grid), np.log(high))(np.log(df))
        else:
            log_critical = np.log(np.r_[high, np.nan][0]) + 0 * df
        statistic = abs(statistic) if sides == 2 else statistic
        chunks = (np.array_split(array.ravel(), 1 + array.size // 5000) for array in (statistic, df))
        pvalue = np.concatenate([chance(*chunk) for chunk in zip(*chunks, strict=True)])
        return np.minimum(1, pvalue.reshape(df.shape)), np.exp(log_critical)
