"""Coefficients, random effects and residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxmle.models.diagnostics import standard_residuals
from jaxmle.models.fit import RegressionFit
from jaxmle.plots.axes import DATA, GUIDE, MODEL, dots, labelled, plain, require_fit
from jaxmle.problem.messages import choose
from jaxmle.results.fit import Fit
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision

MOST_LABELS = 40


def coefficients(
    fit: Fit,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    method: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Estimates with the intervals of `confint`. By default, those of `table()` without a formula's intercept."""
    require_fit(fit)
    if names is None:
        listed = list(fit.table().index)
        names = [name for name in listed if name != "Intercept"] or listed
    fit = fit._by_ml() if method == "profile" and not fit._sandwich_note else fit
    ends = fit.confint(level, method, names=names)
    estimates = fit._tabled(fit._estimates.values)[fit._chosen(names)]
    return _intervals(
        labelled(ax, f"estimate and {100 * level:g}% interval", ""), ends.index, estimates, *ends.T.values
    )


def random_effects(
    fit: Any, group: str | None = None, effect: str | None = None, level: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Conditional modes in order, with intervals from their conditional standard deviations.

    Args:
        group: A mixed model's grouping factor, or the name of a `latent()`. The default is the first.
        effect: One of that factor's effects. The default is the first.
    """
    require_fit(fit)
    if getattr(fit, "random_effects", None):
        group = group or next(iter(fit.random_effects))
        table = choose("grouping factor", group, fit.random_effects)
        effect = effect or table.columns[0]
        modes, errors = choose("effect", effect, dict(table.items())).to_numpy(), fit.random_stderr[group][effect]
        labels, titles = table.index, (f"random effect: {effect}", group)
    else:
        leaves = zip(fit._layout.entries, *fit._estimates[:2], strict=True)
        if not (latents := {entry.name: (entry, *own) for entry, *own in leaves if entry.is_latent}):
            raise ValueError("This fit has no random effects and no latent().")
        entry, modes, errors = choose("latent", group or next(iter(latents)), latents)
        labels, titles = [entry.label(k) for k in range(min(modes.size, MOST_LABELS + 1))], (entry.name, "")
    order, reach = np.argsort(-modes.ravel()), normal_quantile(level) * np.ravel(errors)
    modes, shown = modes.ravel()[order], [labels[k] for k in order] if len(order) <= MOST_LABELS else []
    return _intervals(labelled(ax, *titles), shown, modes, modes - reach[order], modes + reach[order])


def residuals(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """A formula model's standardized residuals against its fitted values, with their mean in stretches of those."""
    require_fit(fit)
    if not isinstance(fit, RegressionFit):
        raise ValueError("residuals needs fitted values, which only a formula model has.")
    with double_precision():
        (name, values), fitted = standard_residuals(fit._fitted), fit.fitted
    ax = labelled(ax, "fitted value", name)
    ax.axhline(0, color=GUIDE, linewidth=1)
    ax.plot(fitted, values, color=DATA, alpha=0.7, markeredgewidth=0, **dots(len(values)))
    cuts = np.quantile(fitted, np.linspace(0, 1, int(np.clip(len(values) // 25, 2, 20)) + 1)[1:-1])
    stretch = np.unique(np.searchsorted(cuts, fitted), return_inverse=True)[1]
    ax.plot(*(np.bincount(stretch, each) / np.bincount(stretch) for each in (fitted, values)), color=MODEL)
    return ax


def _intervals(ax: Axes, labels: Any, estimates: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Axes:
    """A row for each, from the top down. An endless interval runs to the side of the plot."""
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
