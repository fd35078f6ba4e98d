"""What the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxmle.formula.table import read_column
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.problem.labels import as_labels, require_same_order
from jaxmle.problem.messages import choose
from jaxmle.results.fit import Fit

MODEL, DATA, GUIDE = "C0", "C1", "0.55"
MOST_LABELS = 40


def plain(text: Any) -> str:
    """Escape a user's text, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def labelled(ax: Axes | None, x: Any, y: Any) -> Axes:
    """`ax`, or the Axes of a new figure, with these labels on its axes."""
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=plain(x), ylabel=plain(y))
    return ax


def dots(count: int) -> dict[str, Any]:
    """Markers that stay readable, and files that stay small, however many there are."""
    return {"linestyle": "", "marker": "o", "markersize": 4 if count < 500 else 2, "rasterized": count > 5000}


def require_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"A plot takes one Fit, such as model.fit() or fits[0], not a {type(fit).__name__}.")
    fit._require_maximum("be plotted")


def require_regression(fit: Any, plot: str) -> RegressionFit:
    """`fit` itself, if it is a formula model's and still has its rows. `plot` names the caller in the message."""
    require_fit(fit)
    if not isinstance(fit, RegressionFit):
        raise ValueError(f"{plot} needs fitted values, which only a formula model has.")
    fit.model.frame.require_rows()
    return fit


def on_rows(fit: RegressionFit, values: Any, option: str) -> pd.Series:
    """A value for each fitted row, from the name of a column of the data or from the values themselves.

    Those may be given for all the data's rows or only for the fitted ones. `option` names the argument in messages.
    """
    frame = fit.model.frame
    if isinstance(values, str):
        groups = {t.group: t.levels[t.codes] for predictor in frame.predictors.values() for t in predictor.random}
        columns = {name: covariate.column.values for name, covariate in frame.covariates.items() if covariate.column}
        if values not in groups | columns and frame.table.data is not None:
            return read_column(values, frame.table.column(values)).values[frame.kept].rename(values)
        return pd.Series(choose(f"column that the fit keeps for {option}", values, groups | columns)).rename(values)
    column = as_labels(option, values).rename(getattr(values, "name", None) or "")
    if len(column) not in (len(frame.kept), frame.nrows):
        raise ValueError(f"{option} has {len(column):,} values, but the data have {len(frame.kept):,} rows.")
    if frame.index is not None:
        require_same_order(option, values, frame.index if len(column) == len(frame.kept) else frame.index[frame.kept])
    return column[frame.kept] if len(column) == len(frame.kept) else column


def intervals(ax: Axes, labels: Any, estimates: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Axes:
    """Draw a row for each estimate and its interval, from the top down. An infinite end runs to the plot's side."""
    rows, values = np.arange(len(estimates)), np.concatenate([[0], estimates, lower, upper])
    finite = values[np.isfinite(values)]
    margin = 0.05 * (np.ptp(finite) or 1.0)
    limits = finite.min() - margin, finite.max() + margin
    ax.axvline(0, color=GUIDE, linewidth=1)
    ax.hlines(rows, *np.clip([lower, upper], *limits), color=MODEL, linewidth=1.5 if len(labels) else 0.5)
    ax.plot(estimates, rows, color=MODEL, **dots(len(rows)))
    shown = len(labels) if len(labels) <= MOST_LABELS else 0
    ax.set_yticks(rows[:shown], [plain(label) for label in labels[:shown]])
    ax.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5))
    return ax
