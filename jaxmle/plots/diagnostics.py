"""A formula model's residuals: against anything, and against each other in time or space."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxmle.formula.places import read_places
from jaxmle.models.checks.diagnostics import standard_residuals
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.plots.axes import DATA, GUIDE, MODEL, MOST_LABELS, dots, labelled, on_rows, plain, require_regression
from jaxmle.problem.options import is_count
from jaxmle.results.fit import Fit
from jaxmle.tracing.settings import double_precision

MOST_PAIRS, DISTANCE_BINS = 2_000_000, 15


def residuals(fit: Fit, against: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw standardized residuals against the fitted values or a column, with a smooth line or each level's mean.

    Args:
        fit: The fit of a formula model.
        against: What to put on the horizontal axis, as the name of a column of the data or as a value for
            each row.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    fit = require_regression(fit, "residuals")
    name, values = _standardized(fit)
    x = _fitted(fit) if against is None else on_rows(fit, against, "against")
    ax = labelled(ax, x.name, name)
    ax.axhline(0, color=GUIDE, linewidth=1)
    if x.dtype.kind in "iufM":
        ax.plot(x, values, color=DATA, alpha=0.7, markeredgewidth=0, **dots(len(values)))
        ax.plot(*_smooth(np.asarray(ax.convert_xunits(x), float), values), color=MODEL)
        return ax
    codes, levels = pd.factorize(x, sort=True)
    places = codes + np.random.default_rng(0).uniform(-0.2, 0.2, len(codes))
    ax.plot(places, values, color=DATA, alpha=0.7, markeredgewidth=0, **dots(len(values)))
    middle = np.arange(len(levels))
    ax.hlines(pd.Series(values).groupby(codes).mean().loc[0:], middle - 0.35, middle + 0.35, color=MODEL, zorder=3)
    shown = len(levels) * (len(levels) <= MOST_LABELS)
    ax.set_xticks(middle[:shown], list(map(plain, levels[:shown])), rotation=90 * (shown > 8))
    return ax


def autocorrelation(fit: Fit, time: Any = None, group: Any = None, lags: int = 15, *, ax: Axes | None = None) -> Axes:
    """Draw the correlation of standardized residuals at each lag, within groups, beside any that was fitted.

    Args:
        fit: The fit of a formula model.
        time: Each row's time in whole numbers, as the name of a column of the data or as a value for each
            row. The default is that of `residual=`.
        group: Each row's group, in the same way. The default is that of `residual=`, or with `time` a single group.
        lags: The longest lag to show.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    if not is_count(lags, 1):
        raise ValueError(f"lags must be a positive whole number, not {lags!r}.")
    pairs = _Pairs(require_regression(fit, "autocorrelation"), time, group, lags)
    if pairs.points.shape[1] > 1 or (pairs.points % 1).any():
        raise ValueError("An autocorrelation needs times that are whole numbers. Use variogram.")
    table = pairs.table[pairs.table["distance"].between(1, lags)].groupby("distance")
    means, half_width = table.mean(), 1.96 / np.sqrt(table.size())
    ax = labelled(ax, "lag", "autocorrelation of residuals")
    ax.fill_between(means.index, -half_width, half_width, color=GUIDE, alpha=0.2, linewidth=0, label="if independent")
    ax.axhline(0, color=GUIDE, linewidth=1)
    ax.vlines(means.index, 0, means["product"], color=DATA)
    ax.plot(means.index, means["product"], "o", color=DATA, markersize=4, label="data")
    if "fitted" in means:
        ax.plot(means.index, means["fitted"], color=MODEL, label="fit")
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False, fontsize="small")
    return ax


def variogram(fit: Fit, places: Any = None, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw half the mean squared difference of standardized residuals by distance, beside any fitted curve.

    Args:
        fit: The fit of a formula model.
        places: A list of up to three coordinates, each as the name of a column of the data or as a value for
            each row. The default is those of `residual=`.
        group: Each row's group, in the same way. The default is that of `residual=`, or with `places` a single group.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    table = _Pairs(require_regression(fit, "variogram"), places, group, None).table
    bins = np.ceil(table["distance"].rank(pct=True) * DISTANCE_BINS)
    means, ax = table.groupby(bins).mean(), labelled(ax, "distance", "semivariance of residuals")
    ax.axhline(1, color=GUIDE, linewidth=1)
    ax.plot(means["distance"], means["semivariance"], "o", color=DATA, markersize=4, label="data")
    if "fitted" in means:
        ax.plot(means["distance"], 1 - means["fitted"], color=MODEL, label="fit")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend(frameon=False, fontsize="small")
    return ax


class _Pairs:
    """Pairs of rows within a group: each row with its next `neighbours`, or else all pairs, thinned if too many.

    `table` has each pair's distance, the product and the semivariance of its residuals, and any fitted correlation.
    """

    def __init__(self, fit: RegressionFit, places: Any, group: Any, neighbours: int | None) -> None:
        structure, values = fit.model.frame.residual and fit.model.residual, _standardized(fit)[1]
        if places is None and not structure:
            raise ValueError("This fit has no residual=, so pass the times or places of its rows.")
        if places is None and structure:
            self.points, codes = structure.cells.places.points[structure.cells.slots], structure.cells.codes
        else:
            columns = places if isinstance(places, list) and len(places) <= 3 else [places]
            coordinates = [on_rows(fit, column, "the times or places") for column in columns]
            if any(column.hasnans or column.dtype.kind not in "iufmM" for column in coordinates):
                raise ValueError("The times or places must be numbers or dates, and none may be missing.")
            slots, distinct = read_places("the times or places", coordinates, False, neighbours is not None)
            self.points, codes = distinct.points[slots], np.zeros(len(values), int)
        codes = codes if group is None else pd.factorize(on_rows(fit, group, "group"))[0]
        order, size = np.lexsort((self.points[:, 0], codes)), int(np.bincount(codes + 1).max())
        steps, most = np.arange(1, min(size, (neighbours or size) + 1)), max(DISTANCE_BINS, MOST_PAIRS // len(values))
        steps = steps if len(steps) <= most else np.unique(np.geomspace(1, steps[-1], most).astype(int))
        left = np.concatenate([order[:0], *(order[:-step] for step in steps)])
        right = np.concatenate([order[:0], *(order[step:] for step in steps)])
        if not (is_pair := codes[left] == codes[right]).any():
            raise ValueError("No group has two rows.")
        left, right = left[is_pair], right[is_pair]
        self.table = pd.DataFrame(
            {
                "distance": np.linalg.norm(self.points[left] - self.points[right], axis=1),
                "product": values[left] * values[right] / np.mean(values**2),
                "semivariance": (values[left] - values[right]) ** 2 / 2,
            }
        )
        if structure and places is None and group is None:
            z, cells = fit._solution.z[fit.model.residual_span], structure.cells
            with double_precision():
                sd = np.sqrt(structure.covariance(z, cells, order, cells, order))[np.argsort(order)]
                self.table["fitted"] = structure.covariance(z, cells, left, cells, right) / sd[left] / sd[right]


def _fitted(fit: RegressionFit) -> pd.Series:
    """The fitted values, or for a categorical response the expected position of its level."""
    if np.ndim(fitted := np.asarray(fit.fitted)) == 1:
        return pd.Series(fitted, name="fitted value")
    return pd.Series(fitted @ np.arange(1, fitted.shape[1] + 1), name="expected position among the levels")


def _standardized(fit: RegressionFit) -> tuple[str, np.ndarray]:
    with double_precision():
        return standard_residuals(fit._errors.fitted())


def _smooth(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A grid over `x` and a smooth of `y` on it, by local lines with tricube weights on the nearer half of the rows."""
    chosen = np.flatnonzero(np.isfinite(x + y))
    x, y = (values[chosen[:: 1 + len(chosen) // 20_000]] for values in (x, y))
    grid = np.unique(np.quantile(x, np.linspace(0, 1, 50)))
    gaps = x - grid[:, None]
    gaps /= np.maximum(np.quantile(abs(gaps), 0.5, 1, keepdims=True), np.ptp(x) / 20 or 1.0)
    weights = np.maximum(0, 1 - abs(gaps) ** 3) ** 3 + 1e-12
    weights /= weights.sum(1, keepdims=True)
    centred = gaps - (centre := (weights * gaps).sum(1, keepdims=True))
    slopes = (weights * centred) @ y / ((weights * centred**2).sum(1) + 1e-3)
    return grid, weights @ y - slopes * centre[:, 0]
