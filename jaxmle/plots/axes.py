"""What the plots share."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from jaxmle.results.fit import Fit

MODEL, DATA, GUIDE = "C0", "C1", "0.55"


def plain(text: Any) -> str:
    """Users' text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def labelled(ax: Axes | None, x: Any, y: Any) -> Axes:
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
