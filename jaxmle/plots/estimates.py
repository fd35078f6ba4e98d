"""Coefficients and random effects."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from jaxmle.plots.axes import MOST_LABELS, intervals, labelled, require_fit, require_regression
from jaxmle.problem.messages import choose
from jaxmle.problem.options import require_flag
from jaxmle.results.fit import Fit
from jaxmle.results.wald import normal_quantile

MOST_PANELS = 8


def coefficients(
    fit: Fit,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    method: str | None = None,
    *,
    exponentiate: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw estimates with their confidence intervals.

    Args:
        fit: Any fit.
        names: The parameters to show. The default is those of `table()`, without a formula's intercept.
        level: The coverage of the intervals.
        method: How the intervals are found, as in `confint`.
        exponentiate: Show odds, rate or hazard ratios, on a logarithmic axis.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    require_flag("exponentiate", exponentiate)
    if names is None:
        listed = list(fit.table().index)
        names = [name for name in listed if name != "Intercept"] or listed
    fit = fit._by_ml() if method == "profile" and not fit._sandwich else fit
    ends = fit.confint(level, method, names=names)
    estimates = fit._columns[0][fit._parameters.chosen(names)]
    ax = labelled(ax, f"{'ratio' if exponentiate else 'estimate'} and {100 * level:g}% interval", "")
    intervals(ax, ends.index, estimates, *ends.T.values)
    if exponentiate:
        low, high = np.exp(ax.get_xlim())
        locator = LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)) if high > 5 * low else MaxNLocator(5)
        ratios = [ratio for ratio in locator.tick_values(low, high) if low <= ratio <= high]
        ax.set_xticks(np.log(ratios), [f"{ratio:g}" for ratio in ratios])
    return ax


def random_effects(
    fit: Any, group: str | None = None, effect: str | None = None, level: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Draw conditional modes in order, with intervals from their conditional standard deviations.

    Args:
        fit: The fit of a mixed model, or of a likelihood with latents.
        group: A mixed model's grouping factor, or the name of a `latent()`. The default is the first.
        effect: One of that factor's effects. The default is the first.
        level: The coverage of the intervals.
        ax: The Axes to draw on, which are returned. The default is a new figure.
    """
    require_fit(fit)
    if getattr(fit, "random_effects", None):
        group = group or next(iter(fit.random_effects))
        table = choose("grouping factor", group, fit.random_effects)
        effect = effect or table.columns[0]
        modes, errors = choose("effect", effect, dict(table.items())).to_numpy(), fit.random_stderr[group][effect]
        labels, titles = table.index, (f"random effect: {effect}", group)
    else:
        leaves = zip(fit._parameters.layout.entries, *fit._estimates[:2], strict=True)
        if not (latents := {entry.name: (entry, value, stderr) for entry, value, stderr in leaves if entry.is_latent}):
            raise ValueError("This fit has no random effects and no latent().")
        if effect is not None:
            raise ValueError("effect picks among a mixed model's effects. Name a latent() with group.")
        entry, modes, errors = choose("latent", group or next(iter(latents)), latents)
        labels, titles = [entry.label(k) for k in range(min(modes.size, MOST_LABELS + 1))], (entry.name, "")
    order, half_width = np.argsort(-modes.ravel()), normal_quantile(level) * np.ravel(errors)
    modes, shown = modes.ravel()[order], [labels[k] for k in order] if len(order) <= MOST_LABELS else []
    return intervals(labelled(ax, *titles), shown, modes, modes - half_width[order], modes + half_width[order])


def all_random_effects(fit: Any, group: str | None = None, level: float = 0.95) -> np.ndarray:
    """Make a new figure with a panel for each random effect of a grouping factor, all in the order of the first.

    Args:
        fit: The fit of a mixed model.
        group: The grouping factor, which may have up to 8 effects. The default is the first.
        level: The coverage of the intervals.

    Returns:
        An array of the panels' Axes.
    """
    fit = require_regression(fit, "all_random_effects")
    group = group or next(iter(fit.random_effects), "")
    modes = choose("grouping factor", group, fit.random_effects)
    if (count := modes.shape[1]) > MOST_PANELS:
        raise ValueError(
            f"{group!r} has {count} effects, and a figure shows at most {MOST_PANELS}. Use random_effects."
        )
    order, half_widths = np.argsort(-modes.iloc[:, 0].to_numpy()), normal_quantile(level) * fit.random_stderr[group]
    axes = plt.subplots(1, count, figsize=(1 + 2.6 * count, 4), sharey=True, squeeze=False, layout="constrained")[1][0]
    for ax, effect in zip(axes, modes, strict=True):
        estimates, half = (table[effect].to_numpy()[order] for table in (modes, half_widths))
        intervals(
            labelled(ax, effect, group * (ax is axes[0])),
            modes.index[order],
            estimates,
            estimates - half,
            estimates + half,
        )
    return axes
