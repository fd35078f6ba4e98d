"""The shape of the likelihood in one or two parameters, with the others at their best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy import interpolate, special

from jaxmle.plots.axes import DATA, GUIDE, MODEL, labelled, require_fit
from jaxmle.results.fit import Fit
from jaxmle.results.profiles import Profiles, profiling
from jaxmle.results.wald import normal_quantile

CURVE_POINTS, GRID_POINTS = 50, 17
_CAPTION: dict[str, Any] = {"ha": "center", "va": "top", "size": "small", "backgroundcolor": ("white", 0.8)}


def profile(fit: Fit, name: str, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Draw a parameter's profile log-likelihood and interval, beside the parabola that its standard error assumes.

    Args:
        fit: Any fit.
        name: The parameter, by its name in `cov`.
        level: The coverage of the interval.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    cut = normal_quantile(level) ** 2 / 2
    with profiling(fit) as profiles:
        index = profiles.index(name)
        ends = profiles.intervals([index], level)[0]
        estimate, stderr, *_ = (column[index] for column in profiles.columns)
        grid = _grid(profiles, index, special.chdtr(1, 2 * 1.8 * cut), CURVE_POINTS)
        drops = profiles.drops([index], grid[:, None])

    ax = labelled(ax, name, "relative log-likelihood")
    ax.plot(grid, -drops, color=MODEL, label="profile", zorder=3)
    if stderr > 0:
        ax.plot(grid, -(((grid - estimate) / stderr) ** 2) / 2, "--", color=GUIDE, linewidth=1, label="quadratic")
    shown = np.clip(ends, grid[0], grid[-1])
    label = f"{100 * level:g}%: {ends[0]:.4g} to {ends[1]:.4g}"
    ax.plot(shown, [-cut, -cut], color=DATA, linewidth=2)
    ax.annotate(label, (shown.mean(), -cut), (0, -6), textcoords="offset points", **_CAPTION)
    ax.vlines(shown, -2.2 * cut, -cut, color=DATA, linewidth=1, linestyle=":")
    ax.plot(estimate, 0, "o", color=MODEL, markersize=5)
    ax.set_ylim(-2.2 * cut, 0.12 * cut)
    ax.legend(frameon=False, fontsize="small")
    return ax


def contour(
    fit: Fit, x: str, y: str, levels: Sequence[float] = (0.5, 0.8, 0.95, 0.99), *, ax: Axes | None = None
) -> Axes:
    """Draw joint confidence regions for two parameters, from the likelihood ratio on two degrees of freedom.

    Args:
        fit: Any fit.
        x: The parameter on the horizontal axis, by its name in `cov`.
        y: The parameter on the vertical axis.
        levels: The coverage of each region.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    if x == y:
        raise ValueError(f"contour takes two different parameters, but both are {x!r}.")
    levels = sorted(level for level in np.ravel(levels) if normal_quantile(level))
    cuts = -np.log1p(-np.array(levels))
    with profiling(fit) as profiles:
        indices = [profiles.index(x), profiles.index(y)]
        grids = [_grid(profiles, index, special.chdtr(1, 2.5 * cuts[-1]), GRID_POINTS) for index in indices]
        estimates, targets = profiles.columns[0][indices], np.stack(np.meshgrid(*grids, indexing="ij"), -1)
        drops = profiles.drops(indices, targets.reshape(-1, 2)).reshape(targets.shape[:2])
    if np.isfinite(drops).all():
        spline = interpolate.RectBivariateSpline(*grids, drops)
        grids = [np.linspace(grid[0], grid[-1], 200) for grid in grids]
        drops = spline(*grids)

    ax = labelled(ax, x, y)
    shades = [to_rgba(MODEL, alpha) for alpha in np.linspace(0.5, 0.08, len(cuts))]
    ax.contourf(*grids, drops.T, [-np.inf, *cuts], colors=shades)
    lines = ax.contour(*grids, drops.T, cuts, colors=MODEL, linewidths=0.8)
    ax.clabel(lines, fmt={cut: f"{100 * p:g}%" for cut, p in zip(cuts, levels, strict=True)}, fontsize="small")
    ax.plot(*estimates, "o", color=DATA)
    ax.use_sticky_edges = False
    return ax


def _grid(profiles: Profiles, index: int, level: float, count: int) -> np.ndarray:
    """`count` even steps across the profile interval at `level`, just inside any limit, and cut short if infinite."""
    ends = np.array(profiles.interval(index, min(level, 1 - 1e-15)))
    estimate, stderr, lower, upper = (column[index] for column in profiles.columns)
    known = [value for value in (*ends, estimate) if np.isfinite(value)] or [0.0]
    reach = 8 * (stderr if stderr > 0 else np.abs(known).max() or 1.0)
    first, last = np.clip(np.where(np.isfinite(ends), ends, [min(known) - reach, max(known) + reach]), lower, upper)
    margin = 2e-3 * (last - first)
    return np.linspace(first + margin * (first == lower), last - margin * (last == upper), count)
