"""Scales, polynomials and splines. `state` keeps what the fitted rows decided, so that new rows get the same curve."""

from typing import Any

import numpy as np

from jaxmle.formula.statistics import MOST_DISTINCT, Statistics, StreamStatistics, recurrence

MAX_COLUMNS = 2_000
MAX_BYTES = 4e9
_MAX_DEGREE = 50


class LearnedState(dict[str, Any]):
    """What one call in a formula has learned from the fitted rows, such as its knots. It is empty until then.

    With a `stream`, the call learns from that stream's statistics in place of its argument's.
    """

    def __init__(self, stream: StreamStatistics | None = None) -> None:
        self.stream = stream

    def statistics(self, x: np.ndarray) -> Statistics:
        return self.stream or Statistics(x)


def from_formulaic(name: str) -> Any:
    """One of formulaic's transforms. The import takes longer than a small fit, so it waits until it is needed."""
    from formulaic.transforms import TRANSFORMS

    module, _, member = name.partition(".")
    return getattr(TRANSFORMS[module], member) if member else TRANSFORMS[name]


def scale(state: LearnedState, x: np.ndarray, center: Any = True, scale: Any = True, *, ddof: float = 1) -> np.ndarray:
    """R's `scale`. `center` and `scale` are each True to learn the value, False to leave it out, or a number."""
    if not state:
        moments = state.statistics(x).moments()
        origin = moments.mean if center is True else float(center)
        squares = moments.squares + moments.size * np.square(moments.mean - origin)
        root_mean_square = np.sqrt(squares / (moments.size - ddof))
        if scale is True:
            state.update(origin=origin, unit=root_mean_square)
        else:
            state.update(origin=origin, unit=1.0 if scale is False else float(scale))
    return (x - state["origin"]) / state["unit"]


def poly(state: LearnedState, x: np.ndarray, degree: int = 1, raw: bool = False) -> dict[int, np.ndarray]:
    """R's `poly`: polynomials of degree 1 to `degree` that are orthonormal on the fitted rows, or `raw` powers."""
    degree = _count("degree", degree, 1, _MAX_DEGREE)
    _require_room(degree, x)
    if raw:
        return {k: x ** (k + 1) for k in range(degree)}
    if not state:
        nodes, weights = state.statistics(x).nodes(degree)
        if len(nodes) <= degree:
            raise ValueError(f"the degree must be less than the number of distinct values, which is {len(nodes)}.")
        state["recurrence"] = recurrence(nodes, weights, degree)
    a, b = state["recurrence"]
    columns: list[Any] = [0.0, 1 / b[0]]
    for k in range(degree):
        columns.append(((x - a[k]) * columns[-1] - b[k] * columns[-2]) / b[k + 1])
    return dict(enumerate(columns[2:], 1))


def b_spline(
    state: LearnedState,
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    intercept: bool = False,
    Boundary_knots: Any = None,
    *,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
) -> dict[int, np.ndarray]:
    """R's `bs`, whose outer pieces continue beyond the boundary. The keywords after the star are formulaic's."""
    degree, intercept = _count("degree", degree, 0, _MAX_DEGREE), bool(intercept or include_intercept)
    if df is not None and knots is not None:
        raise ValueError("give df or knots, not both.")
    width = degree + intercept + (0 if knots is None else np.size(knots))
    if df is not None:
        df = _count("df", df, width, MAX_COLUMNS)
    _require_room(width if df is None else df, x)
    if not state:
        low, high = (lower_bound, upper_bound) if Boundary_knots is None else sorted(Boundary_knots)
        moments = state.statistics(x).moments()
        low, high = moments.low if low is None else low, moments.high if high is None else high
        if knots is None:
            knots = _quantile_knots(state.statistics(x), (df or width) - width, low, high)
        if not ((low < (knots := np.sort(np.ravel(knots)))) & (knots < high)).all():
            raise ValueError(f"its knots {knots[:8].tolist()} must lie strictly between {low:g} and {high:g}.")
        state.update(knots=np.pad(np.r_[low, knots, high], degree, "edge").tolist(), lower_bound=low, upper_bound=high)
    options = {"degree": degree, "include_intercept": intercept, "extrapolation": extrapolation}
    return dict(from_formulaic("bs")(x, **options, _state=state))


def natural_spline(
    state: LearnedState,
    x: np.ndarray,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> dict[int, np.ndarray]:
    """R's `ns`: the cubic B-splines' combinations that are straight at the boundary, and go on straight beyond it."""
    from scipy.interpolate import BSpline

    if df is not None and knots is not None:
        raise ValueError("give df or knots, not both.")
    least = 1 + bool(intercept)
    df = least + np.size(knots) if knots is not None else _count("df", df or least, least, MAX_COLUMNS)
    _require_room(df, x)
    if not state:
        statistics = state.statistics(x)
        moments = statistics.moments()
        low, high = (moments.low, moments.high) if Boundary_knots is None else sorted(Boundary_knots)
        knots = np.sort(np.ravel(_quantile_knots(statistics, df - least, low, high) if knots is None else knots))
        if not ((low < knots) & (knots < high)).all() or not low < high:
            raise ValueError(f"its knots {knots[:8].tolist()} must lie strictly between {low:g} and {high:g}.")
        knots = np.pad(np.r_[low, knots, high], 3, "edge")
        plain = np.eye(len(knots) - 4)[:, 2 - least :]
        # The null space of the second derivatives at the two ends.
        straight = np.linalg.qr(BSpline(knots, plain, 3)(knots[[0, -1]], 2).T, "complete")[0][:, 2:]
        state.update(knots=knots, coefficients=plain @ straight)
    curve, inside = BSpline(state["knots"], state["coefficients"], 3), np.clip(x, *state["knots"][[0, -1]])
    return dict(enumerate((curve(inside) + (x - inside)[:, None] * curve(inside, 1)).T, 1))


def _quantile_knots(statistics: Statistics, count: int, low: float, high: float) -> np.ndarray:
    """Knots at `count` evenly spaced quantiles. As in R, one on a boundary moves an eighth of the way to the next."""
    knots = statistics.quantiles(np.linspace(0, 1, count + 2)[1:-1], low, high)
    for end in (low, high):
        if len(gaps := knots[knots != end] - end):
            knots[knots == end] += gaps[np.abs(gaps).argmin()] / 8
    return knots


def cubic_spline(
    name: str, state: LearnedState, x: np.ndarray, df: Any = None, knots: Any = None, **options: Any
) -> Any:
    """Formulaic's natural ("cr") or cyclic ("cc") cubic regression spline, which may learn from a stream."""
    if df is not None:
        df = _count("df", df, 1, MAX_COLUMNS)
    _require_room(np.size(knots) + 2 if df is None else df, x)
    spline = from_formulaic(name)
    if not state and (stream := state.stream):
        # The knots are quantiles of the distinct values, and a centring constraint is the mean of the free basis.
        moments, learned = stream.moments(), dict[str, Any]()
        values = np.array([moments.low, moments.high]) if df is None else stream.distinct()
        if values is None:
            raise ValueError(f"its knots need all of over {MOST_DISTINCT:,} distinct values. Give knots=, or use ns.")
        spline(values, df, knots, **options, _state=learned)
        if isinstance(options.get("constraints"), str):
            outside = {"extrapolation": "clip" if options.get("extrapolation") == "clip" else "extend"}
            free = lambda x: np.array([*dict(spline(x, **outside, _state=learned | {"constraints": None})).values()])
            learned["constraints"] = stream.mean_of(free)[None]
        state.update(learned)
    return dict(spline(x, df, knots, **options, _state=state))


def _count(name: str, value: Any, least: int, most: int) -> int:
    if np.ndim(value) or not isinstance(value, int | float) or value % 1 or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to the limit of {most:,}.")
    return int(value)


def _require_room(width: int, x: np.ndarray) -> None:
    if width > MAX_COLUMNS or 8 * width * len(x) > MAX_BYTES:
        raise ValueError(
            f"it would have {width:,} columns and take {8e-9 * width * len(x):,.1f} GB; "
            f"the limits are {MAX_COLUMNS:,} columns and {MAX_BYTES / 1e9:g} GB."
        )
