"""Where the fit of a linear mixed model starts. Arrays have a first axis of responses."""

from typing import NamedTuple

import numpy as np

from jaxmle.regression.effects.levels import LevelQR
from jaxmle.regression.linear.design import LinearDesign
from jaxmle.regression.linear.moments import moment_start
from jaxmle.regression.linear.reduction import ReducedResponses
from jaxmle.regression.specification import Specification


class LinearStart(NamedTuple):
    """A start for the variances."""

    scale: np.ndarray  # sigma if the variances are relative to it, and otherwise 1
    z: np.ndarray  # the coordinates that follow the coefficients
    axes: np.ndarray


def linear_start(design: LinearDesign, responses: ReducedResponses, holds_sigma: bool) -> LinearStart:
    """Start the unstructured terms by the method of moments.

    The structured terms and the residuals then get equal shares of the variance that is left.
    """
    model, (nrows, count) = design.model, responses.residuals.shape
    indicators = () if design.absorption else model.frame.mean.fixed.indicators
    swept = [LevelQR(factor.codes, factor.count, design.weighted(factor.values[None])) for factor in indicators]
    variance, rotation, theta, left = moment_start(
        model.triangles, design.levels, responses, swept, len(design.reduction.within_values)
    )
    if holds_sigma and responses.is_exact.any():  # Such a response still has a maximum, but suggests no start.
        variance = np.where(responses.is_exact, 1.0, variance)
        theta = np.where(responses.is_exact[:, None], np.equal(*model.triangles.entries), theta)
    scale = np.sqrt(variance) if model.is_relative else np.ones(count)
    is_absolute = model.has_known_scale and not model.residual  # The known variances set the scale of theta.
    units = design.unit * (np.ones(count) if model.is_relative or is_absolute else np.sqrt(variance))
    if is_absolute:
        least = np.sqrt(model.sampling_variances.min(initial=1)) / 5
        theta = np.where(theta > 0, np.maximum(theta * np.sqrt(variance)[:, None], least), 0)

    structured = [term for term in model.effects if not term.is_unstructured]
    share = variance * design.unit**2 / (len(structured) + 1)
    weights = np.broadcast_to(1 / share[:, None], (count, nrows))
    parts = [term.informed_start(share[None], units, weights * left.T, weights) for term in structured]
    if model.residual:
        if len(design.levels) == 1 and not swept and design.levels[0].rank < nrows / 2:
            left = design.levels[0].split(left)[1]
        parts.insert(0, model.residual.start(left.T / np.sqrt(len(structured) + 1), share))
    z = np.hstack([np.log(scale)[:, None][:, : model.is_relative], *parts, theta])
    lengths = np.tile(units[:, None], model.triangles.size)
    if model.known and model.residual and model.residual.kind.has_variances:
        _in_trait_units(model, z, rotation, lengths, responses.residuals.T)
    return LinearStart(scale, z, model.axes(rotation, lengths))


def _in_trait_units(
    model: Specification, z: np.ndarray, rotation: np.ndarray, lengths: np.ndarray, residuals: np.ndarray
) -> None:
    """Restart each effect in the units of the rows that it reaches, since traits may differ by orders of magnitude.

    The start `z`, and the `rotation` and the `lengths` of its axes, are changed in place. Each effect is given an
    equal share of the variance of its rows' `residuals` (responses, rows).
    """
    for term, placement in model.unstructured:
        if term.is_in_mean:
            continue
        shares = term.columns**2 / (term.columns**2).sum(1, keepdims=True)
        variances = residuals**2 @ shares.T / (len(model.effects) + 1)
        lengths[:, placement.axes] = np.sqrt(np.where(variances > 0, variances, 1.0))
        rotation[:, placement.axes, placement.axes] = np.eye(term.axis_count)
        z[:, placement.from_end] = np.equal(*term.triangles.entries) / np.sqrt(term.axis_count)
