"""Student's t and F distributions, and the columns of a table of t tests."""

from typing import Any

import numpy as np
from scipy import special

from jaxmle.results.wald import half_width


def t_columns(
    estimate: np.ndarray, stderr: np.ndarray, df: Any, level: float, null: Any = 0.0, widening: Any = 1.0
) -> dict[str, np.ndarray]:
    """The columns of a table that tests each estimate against `null`, with intervals of coverage `level`.

    The tests are t on `df` degrees of freedom, or z if that is None. An estimate whose error is zero, as a held
    coefficient's is, has no test, and its interval is one point. The tests and intervals multiply the errors by
    `widening`.
    """
    is_exact = stderr == 0
    statistic = (estimate - null) / np.where(is_exact, np.nan, widening * stderr)
    degrees = {} if df is None else {"df": np.where(stderr > 0, df, np.nan)}
    margin = np.where(is_exact, 0.0, half_width(level, degrees.get("df")) * widening * stderr)
    return {
        "estimate": estimate,
        "stderr": stderr,
        **degrees,
        "statistic": statistic,
        "pvalue": 2 * t_tail(degrees.get("df", np.inf), abs(statistic)),
        "lower": estimate - margin,
        "upper": estimate + margin,
    }


def t_quantile(df: Any, chance: Any) -> Any:
    """The quantile of Student's t, or of the normal where `df` is huge or infinite."""
    return np.where(df > 1e10, special.ndtri(chance), special.stdtrit(np.minimum(df, 1e10), chance))


def t_tail(df: Any, statistic: Any) -> Any:
    """The upper tail of Student's t, or of the normal where `df` is huge or infinite."""
    return np.where(df > 1e10, special.ndtr(-statistic), special.stdtr(np.minimum(df, 1e10), -statistic))


def f_tail(df: Any, den_df: Any, statistic: Any) -> Any:
    """The upper tail of F, or of its chi-square limit where `den_df` is huge or infinite."""
    return np.where(
        den_df > 1e10, special.chdtrc(df, df * statistic), special.fdtrc(df, np.minimum(den_df, 1e10), statistic)
    )
