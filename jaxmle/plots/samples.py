"""A sample beside the distribution that was fitted to it."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from scipy import special

from jaxmle.fitting.estimator import LikelihoodEstimator
from jaxmle.models.checks.diagnostics import standard_residuals
from jaxmle.models.distributions.fits import DistributionFit
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.numerics.arrays import Array
from jaxmle.objective.terms import SumPart
from jaxmle.plots.axes import DATA, GUIDE, MODEL, dots, labelled, require_fit
from jaxmle.results.fit import Fit
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision

MOST_STEMS = 30


class Curve(NamedTuple):
    """A density, and the rows that it was fitted to. A row is censored where its bounds differ."""

    name: str
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray
    density: Callable[[np.ndarray], np.ndarray]
    is_discrete: bool


def density(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the fitted density over the data.

    With few values, a stem rises from each to the curve: the product of those heights is the likelihood.

    Args:
        fit: The fit of a `distribution`, or of a hand-written likelihood of one column, which may be extended.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    with double_precision():
        curve = (
            _of_family(fit) if isinstance(fit, DistributionFit) and fit._estimator.origin.sample else _of_function(fit)
        )
        is_exact, ends = curve.lower == curve.upper, np.concatenate([curve.lower, curve.upper])
        x, weights, ends = curve.lower[is_exact], curve.weights[is_exact], ends[np.isfinite(ends)]
        has_stems = len(curve.lower) <= MOST_STEMS and (weights == 1).all()
        margin = (0.5 if has_stems else 0.08) * (np.ptp(ends) or 1.0)
        grid = np.linspace(ends.min() - margin, ends.max() + margin, 400)
        grid = np.unique(np.round(grid)) if curve.is_discrete else grid
        heights, at_data = np.split(curve.density(np.append(grid, x if has_stems else [])), [len(grid)])

    ax = labelled(ax, curve.name, "probability" if curve.is_discrete else "density")
    inside = heights > 0
    ax.plot(grid[inside], heights[inside], ".-" if curve.is_discrete else "-", color=MODEL, label="fit", zorder=3)
    if has_stems:
        ax.vlines(x, 0, at_data, color=DATA, linewidth=1)
        ax.plot(x, at_data, "o", color=DATA, markersize=5, zorder=4)
        ax.plot(x, 0 * x, "o", color=DATA, markerfacecolor="white", label="data", clip_on=False, zorder=4)
    elif is_exact.all():
        ax.hist(x, _bins(x, weights, curve.is_discrete), weights=weights, density=True, **_BARS)
    else:  # A histogram of the exact values would be biased.
        ax.plot(x, 0 * x, "|", color=DATA, markersize=12, label="exact", clip_on=False)
    for bound, marker in [(curve.lower, ">"), (curve.upper, "<")]:
        if len(censored := bound[~is_exact & np.isfinite(bound)]):
            label = "censored: above" if marker == ">" else "censored: below"
            ax.plot(censored, 0 * censored, marker, color=GUIDE, markersize=5, label=label, clip_on=False)
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False, loc="best" if is_exact.all() else "upper right")
    return ax


_BARS: dict[str, Any] = {"color": DATA, "alpha": 0.45, "edgecolor": "white", "linewidth": 0.5, "label": "data"}


def qq(fit: Fit, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Draw a sample against its fitted quantiles, or a formula model's residuals against normal quantiles.

    Right-censored values are left out, and the others are placed by Kaplan and Meier's estimate.

    Args:
        fit: The fit of a `distribution` or of a formula model.
        level: The chance that the band holds each ordered value, if the parameters were known.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    normal_quantile(level)
    with double_precision():
        if isinstance(fit, RegressionFit):
            name, lower = standard_residuals(fit._errors.fitted())
            upper, weights = lower, fit.model.frame.columns.get("freq_weights", np.ones(len(lower)))
            quantile: Callable[[np.ndarray], np.ndarray] = special.ndtri
        elif isinstance(fit, DistributionFit):
            name, lower, upper, weights, *_ = _of_family(fit)
            member, below, above = fit._estimator.within_window(fit.params)
            quantile = lambda p: member("quantile", below.flat[0] + p * (above - below).flat[0])
        else:
            raise ValueError("qq needs quantiles, which a log-likelihood alone does not give. Use distribution().")
        if ((lower < upper) & (upper < np.inf)).any():
            raise ValueError("qq needs the order of the values, which left- or interval-censoring hides.")
        order = np.lexsort((upper, lower))
        weights, is_exact, count = weights[order], (lower == upper)[order], weights.sum()
        survival = np.cumprod(1 - is_exact * weights / np.cumsum(weights[::-1])[::-1])
        shares = (1 - (np.append(1, survival[:-1]) + survival) / 2)[is_exact]
        expected, grid = quantile(shares), shares[np.unique(np.linspace(0, len(shares) - 1, 500).astype(int))]
        ranks, tails = count * grid + 0.5, np.array([[1 - level], [1 + level]]) / 2
        line, *band = quantile(np.vstack([grid, special.betaincinv(ranks, count + 1 - ranks, tails)]))

    ax = labelled(ax, "normal quantile" if isinstance(fit, RegressionFit) else "fitted quantile", name)
    if is_exact.all():
        ax.fill_between(line, *band, color=MODEL, alpha=0.15, linewidth=0)
    ax.plot(line, line, color=MODEL)
    ax.plot(expected, lower[order][is_exact], color=DATA, **dots(len(expected)))
    return ax


def _bins(x: np.ndarray, weights: np.ndarray, is_discrete: bool) -> list[float]:
    """The edges of a histogram's bins. For whole numbers, they lie halfway between them."""
    count = int(np.clip(1.5 * weights.sum() ** 0.4, 8, 80))
    if not is_discrete:
        return np.histogram_bin_edges(x, count).tolist()
    width = np.ceil((np.ptp(x) + 1) / max(count, 40))
    return np.arange(x.min() - 0.5, x.max() + width, width).tolist()


def _of_family(fit: DistributionFit) -> Curve:
    """The sample of a `distribution` and its fitted density, within any window of truncation."""
    sample = fit._estimator.sample
    member, below, above = fit._estimator.within_window(fit.params)
    if any(np.ptp(side) for side in (below, above, 0 if sample.trials is None else sample.trials)):
        raise ValueError("The rows differ in their trials or their truncation, so they have no one distribution.")
    weights = np.ones(len(sample.bounds[0])) if sample.weights is None else sample.weights
    first, last = (end.flat[0] for end in sample.window)

    def density(x: np.ndarray) -> np.ndarray:
        return np.where((first <= x) & (x <= last), np.exp(member("logpdf", x)) / (above - below).flat[0], 0.0)

    lower, upper = (bound[weights > 0] for bound in sample.bounds)
    return Curve(sample.name, lower, upper, weights[weights > 0], density, fit.family.support.discrete)


def _of_function(fit: Fit) -> Curve:
    """The sample and the density of a hand-written log-likelihood of one column.

    The function is called on the data and the further points at once, which must leave the data's sum as it was.
    """
    refusal = "density needs a log-likelihood that returns one value for each value of a single column"
    if isinstance(fit, RegressionFit):
        raise ValueError("Each row of a regression has its own density. Use qq or residuals.")
    source = cast(LikelihoodEstimator, fit._estimator).dense_source
    problem, columns = source.problem, source.problem.traced.row_arrays
    if source.stream or len(columns) != 1 or problem.data.arrays[columns[0]].ndim != 1:
        raise ValueError(f"{refusal}.")
    x = np.asarray(problem.data.arrays[columns[0]], float)
    weights = np.ones(len(x)) if problem.weights is None else np.asarray(problem.weights, float)
    x, weights, total = x[weights > 0], weights[weights > 0], source.engine.rows(SumPart.value, source.solution.z)

    def loglik(values: Array) -> Array:
        arrays = [*problem.data.arrays]
        arrays[columns[0]] = values
        return jnp.asarray(problem.likelihood.loglik(jax.tree.map(jnp.asarray, fit.params), problem.data.build(arrays)))

    def density(points: np.ndarray) -> np.ndarray:
        values = np.asarray(loglik(jnp.concatenate([x, points])))
        if values.shape == (len(x) + len(points),) and np.isclose(weights @ values[: len(x)], total, 1e-8, 1e-6):
            return np.nan_to_num(np.exp(values[len(x) :]))
        # An extended likelihood has a term that counts once. Its curve gets an area of 1 over the sample's range.
        across = np.linspace(x.min(), x.max(), 4001)
        alone = np.asarray(jax.vmap(lambda value: loglik(value[None]).sum())(jnp.concatenate([x, across, points])))
        at_data, at_range, at_points = np.split(alone, [len(x), len(x) + len(across)])
        once = 2 * at_data[0] - loglik(jnp.asarray(x[[0, 0]])).sum()
        if not ((x % 1).any() and np.isclose(weights @ (at_data - once) + once, total, 1e-8, 1e-6)):
            raise ValueError(f"{refusal}, whatever the other rows hold, and that has not changed since the fit.")
        return np.nan_to_num(np.exp(at_points - once) / np.trapezoid(np.nan_to_num(np.exp(at_range - once)), across))

    name, is_discrete = problem.data.names[columns[0]], not (x % 1).any() and not density(x[:1] + 0.5).any()
    return Curve("value" if name == "data" else name, x, x, weights, density, is_discrete)
