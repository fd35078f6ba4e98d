"""What a regression estimates beside its coefficients: means, covariances, survival curves and pooled effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.models.marginal.means import Means
from jaxmle.models.predictions.hazards import Curves
from jaxmle.models.predictions.rows import Request
from jaxmle.plots.axes import DATA, GUIDE, MODEL, MOST_LABELS, intervals, labelled, on_rows, plain, require_regression
from jaxmle.problem.messages import choose
from jaxmle.regression.response import FamilyResponse
from jaxmle.results.fit import Fit
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.rowwise import rowwise
from jaxmle.tracing.settings import double_precision

MOST_CURVES, MOST_AVERAGED = 10, 500


def means(found: Means, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Draw marginal means or slopes with their intervals. The levels of any `by` run along the horizontal axis.

    Args:
        found: The result of one fit's `means` or `slopes`.
        level: The coverage of the intervals.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    if not isinstance(found, Means) or found._coefficients.labels is not None:
        raise TypeError("means takes the result of one fit's .means(...) or .slopes(...).")
    table = found.table(level)
    across = list(range(found._by or 1))
    index, others = table.index, list(range(len(across), table.index.nlevels))

    def spelled(levels: list[int]) -> list[str]:
        return [" ".join(map(str, row)) for row in zip(*map(index.get_level_values, levels), strict=True)]

    places, labels = pd.factorize(pd.Index(spelled(across)))
    lines, names = pd.factorize(pd.Index(spelled(others) if others else [""] * len(index)))
    ax = labelled(ax, ", ".join(map(str, index.names[: len(across)])), found._title.lower())
    for k, name in enumerate(names):
        rows = table[lines == k]
        x = places[lines == k] + 0.3 * (k - (len(names) - 1) / 2) / len(names)
        errors = abs(rows[["lower", "upper"]].T - rows["estimate"])
        style = "o-" if others else "o"
        ax.errorbar(x, rows["estimate"], errors, fmt=style, markersize=4, capsize=2, label=plain(f" {name}"))
    shown = len(labels) * (len(labels) <= MOST_LABELS)
    ax.set_xticks(range(shown), list(map(plain, labels[:shown])), rotation=90 * (shown > 8))
    ax.set_xlim(-0.5, len(labels) - 0.5)
    if others:
        ax.legend(title=plain(", ".join(map(str, index.names[len(across) :]))), frameon=False, fontsize="small")
    return ax


def covariance(fit: Fit, group: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted correlation matrix, with the standard deviations on its diagonal.

    Args:
        fit: The fit of a formula model.
        group: A random term, by its name in `random_cov`. The default is the structure of `residual=`, or without one
            the first random term.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    fit = require_regression(fit, "covariance")
    is_residual = group is None and (fit.model.frame.residual is not None or not fit.model.effects)
    group = group or next(iter(fit.random_cov), "")
    cov = fit.residual_cov if is_residual else choose("grouping factor", group, fit.random_cov)
    sd, count = np.sqrt(np.diag(cov)), len(cov)
    with np.errstate(invalid="ignore"):
        correlations = cov.to_numpy() / sd / sd[:, None]
    ax = labelled(ax, "residuals" if is_residual else group, "")
    ax.figure.colorbar(ax.imshow(correlations, cmap="RdBu_r", vmin=-1, vmax=1), ax=ax, label="correlation")
    ticks = np.unique(np.linspace(0, count - 1, min(count, 12)).astype(int))
    labels = [plain(cov.index[k]) for k in ticks]
    ax.set_xticks(ticks, labels, rotation=90 * (sum(map(len, labels)) > 30))
    ax.set_yticks(ticks, labels)
    for i, j in np.ndindex(cov.shape) if count <= 8 else ():
        text, is_dark = f"sd\n{sd[i]:.3g}" if i == j else f"{correlations[i, j]:.2f}", abs(correlations[i, j]) > 0.6
        ax.text(j, i, text, ha="center", va="center", size="small", color="white" if is_dark else "black")
    return ax


def forest(fit: Fit, labels: Any = None, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Draw each study of a meta-analysis with its interval, the pooled effect, and the interval for a new study.

    Args:
        fit: The fit of an `lmm` with `known_variance=`.
        labels: The studies' labels, as the name of a column that the formula reads or as a value for each row. The
            default is the levels of the random term, or else the rows' positions.
        level: The coverage of the intervals.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    fit = require_regression(fit, "forest")
    heterogeneity, frame = fit.heterogeneity(level), fit.model.frame
    y, variances, quantile = np.asarray(frame.response), frame.columns["known_variance"], normal_quantile(level)
    names = frame.mean.random[0].levels[frame.mean.random[0].codes] if frame.mean.random else np.flatnonzero(frame.kept)
    names = [*(names if labels is None else on_rows(fit, labels, "labels")), "pooled", "new study"]
    pooled = fit.means().table(level).iloc[0] if frame.mean.fixed.rank > 1 else fit.table(level).iloc[0]
    ends = np.vstack(
        [
            y[:, None] + quantile * np.sqrt(variances)[:, None] * [-1, 1],
            *(summary[["lower", "upper"]] for summary in (pooled, heterogeneity)),
        ]
    )
    ax = intervals(
        labelled(ax, frame.response_name, ""), names, np.r_[y, pooled["estimate"], heterogeneity["estimate"]], *ends.T
    )
    weights, row = 1 / (variances + heterogeneity["tau2"]), len(y)
    ax.scatter(y, range(row), 70 * weights / weights.max(), color=MODEL, marker="s", zorder=3)
    corners = pooled[["lower", "estimate", "upper", "estimate"]]
    ax.fill(corners, [row, row - 0.4, row, row + 0.4], color=DATA, zorder=3)
    ax.axhline(row - 0.5, color=GUIDE, linewidth=0.5)
    return ax


def survival(fit: Fit, by: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the fitted survival curve, averaged over the rows, over Kaplan and Meier's estimate.

    Args:
        fit: The fit of a `glm` or `glmm`, to times that are exact or censored on the right.
        by: A factor of up to 10 levels that each get a curve, as the name of a column that the formula reads or as a
            value for each row.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    fit = require_regression(fit, "survival")
    frame = fit.model.frame
    time = np.asarray(frame.response)
    upper, entry = frame.columns.get("upper", time), frame.columns.get("entry", np.full(len(time), -np.inf))
    if (np.isfinite(upper) & (upper != time)).any():
        raise ValueError("Kaplan and Meier's estimate needs times that are exact or censored on the right.")
    column = pd.Series(np.zeros(len(time))) if by is None else on_rows(fit, by, "by")
    codes, levels = pd.factorize(column, sort=True)
    if len(levels) > MOST_CURVES:
        raise ValueError(f"by has {len(levels):,} levels, and a plot shows at most {MOST_CURVES}. Group them.")
    weights, ax = frame.columns.get("freq_weights", np.ones(len(time))), labelled(ax, "time", "survival")
    for k, level in enumerate(levels):
        rows = np.flatnonzero(codes == k)
        times, places = np.unique(time[rows], return_inverse=True)
        events, leaving = (np.bincount(places, weights[rows] * flags) for flags in (upper[rows] == time[rows], 1))
        entered = np.cumsum(np.bincount(np.searchsorted(times, entry[rows], "right"), weights[rows], len(times) + 1))[
            :-1
        ]
        steps = np.cumprod(1 - events / np.maximum(entered - np.cumsum(leaving) + leaving, 1e-300))
        first = max(entry[rows].min(), min(0.0, times[0]))
        ax.step(np.r_[first, times], np.r_[1, steps], where="post", color=f"C{k}", linewidth=1, alpha=0.6)
        grid, averaged = np.linspace(first, times[-1], 100), rows[:: 1 + len(rows) // MOST_AVERAGED]
        curves = _survival(fit, averaged, grid)
        curves, shares = curves / curves[:, :1], weights[averaged] / weights[averaged].sum()
        ax.plot(grid, shares @ curves, color=f"C{k}", label=plain(f" {level}"))
    ax.set_ylim(0, 1.02)
    if by is not None:
        ax.legend(title=plain(column.name), frameon=False, fontsize="small")
    return ax


def _survival(fit: RegressionFit, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The fitted probabilities that the responses of these `rows` exceed the `times`, with shape (rows, times)."""
    response, frame = fit.model.response, fit.model.frame
    if response.has_baseline:
        with double_precision():
            return Curves(fit._errors.fitted(), None, True).estimates(rows, times)
    if not isinstance(response, FamilyResponse) or fit.model.is_linear or response.is_quasi:
        raise ValueError("survival needs the distribution of a numeric response, from glm or glmm.")

    def of_rows(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value[rows, None] if np.ndim(value) else value for name, value in named.items()}

    with double_precision():
        params = of_rows(Request.of(fit._errors.fitted(), None, True).values())
        settings = of_rows(frame.row_settings)
        return np.exp(rowwise(FamilyResponse.log_tails, response)(times, params, settings)[1])
