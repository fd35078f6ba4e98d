"""The curves and surfaces of a model's smooths."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from jaxmle.models.inference.smooths import SmoothCurve, curve_values, curves_of
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.plots.axes import DATA, GUIDE, MODEL, labelled, require_regression
from jaxmle.problem.messages import choose
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision

MOST_CURVES, MOST_MARKS = 24, 2000


def smooths(
    fit: Any, names: str | Sequence[str] | None = None, level: float = 0.95, *, ax: Axes | None = None
) -> np.ndarray:
    """Draw a panel for each smooth on the scale of its predictor, with a curve and its band or a surface's contours.

    Args:
        fit: A fit whose formulas have a smooth.
        names: Some of the names in `fit.smooths()`. The default is all those of one or two variables.
        level: The share of the curve that the band covers, on average.
        ax: Where to draw a single smooth. The default is a new figure.

    Returns:
        An array of the panels' Axes.
    """
    fit, quantile = require_regression(fit, "smooths"), normal_quantile(level)
    edf, curves = fit.smooths()["edf"], {curve.name: curve for curve in curves_of(fit.model)}
    drawable = {name: curve for name, curve in curves.items() if len(curve.smooth.variables) <= 2}
    names = list(drawable or curves) if names is None else [names] if isinstance(names, str) else names
    chosen = [choose("smooth of one or two variables", name, drawable) for name in names]
    if not 0 < len(chosen) <= (most := MOST_CURVES if ax is None else 1):
        raise ValueError(f"There are {len(chosen)} smooths to draw, and room for {most}. Choose them with names=.")
    panels = [ax] if ax else _panels(len(chosen))
    for panel, curve in zip(panels, chosen, strict=True):
        with double_precision():
            _draw(panel, fit._errors, curve, f"{curve.name}, edf {edf[curve.name]:.1f}", quantile)
    return np.array(panels)


def _panels(count: int) -> list[Axes]:
    columns = count if count <= 3 else int(np.ceil(count**0.5))
    rows = -(-count // columns)
    figure = plt.figure(figsize=(0.5 + 3.6 * columns, 0.4 + 3 * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def _draw(ax: Axes, errors: RegressionUncertainty, curve: SmoothCurve, title: str, quantile: float) -> None:
    """Draw one curve over the range of its rows, which are marked."""
    frame, smooth = errors.model.frame, curve.smooth
    x, by = smooth.inputs({name: frame.covariates[name].column for name in smooth.columns}, pd.RangeIndex(frame.nrows))
    x = x if by is None or smooth.levels is None else x[by[:, curve.number] > 0]
    grids = np.meshgrid(*np.linspace(x.min(0), x.max(0), 200 if x.shape[1] == 1 else 40).T)
    values, stderr = curve_values(errors.fitted(), curve, points := np.column_stack([grid.ravel() for grid in grids]))
    marks, labels = x[:: 1 + len(x) // MOST_MARKS].T, [variable.name for variable in smooth.variables]
    if len(grids) == 1:
        labelled(ax, labels[0], title).axhline(0, color=GUIDE, linewidth=0.6)
        centre, stderr = curve_values(errors.adjusted, curve, points) if errors.adjusted else (values, stderr)
        ends = np.minimum(centre - quantile * stderr, values), np.maximum(centre + quantile * stderr, values)
        ax.fill_between(grids[0], *ends, color=MODEL, alpha=0.2, lw=0)
        ax.plot(grids[0], values, color=MODEL)
        ax.plot(marks[0], 0 * marks[0] + 0.015, "|", color=DATA, alpha=0.5, transform=ax.get_xaxis_transform())
    else:
        filled = labelled(ax, *labels).contourf(*grids, values.reshape(grids[0].shape), 12, cmap="RdBu_r")
        ax.plot(*marks, ".", color="0.2", markersize=1.5)
        ax.figure.colorbar(filled, ax=ax, label=title)
    for axis, variable in zip((ax.xaxis, ax.yaxis), smooth.variables, strict=False):
        if variable.is_column and frame.covariates[variable.name].column.values.dtype.kind == "M":
            axis.set_major_locator(locator := dates.AutoDateLocator())  # It too counts days from 1970.
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
