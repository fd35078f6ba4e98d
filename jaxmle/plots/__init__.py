"""Pictures of a fit, through matplotlib. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from jaxmle.plots.curves import smooths
from jaxmle.plots.diagnostics import autocorrelation, residuals, variogram
from jaxmle.plots.estimates import all_random_effects, coefficients, random_effects
from jaxmle.plots.likelihood import contour, profile
from jaxmle.plots.reports import covariance, forest, means, survival
from jaxmle.plots.samples import density, qq

__all__ = [
    "all_random_effects",
    "autocorrelation",
    "coefficients",
    "contour",
    "covariance",
    "density",
    "forest",
    "means",
    "profile",
    "qq",
    "random_effects",
    "residuals",
    "smooths",
    "survival",
    "variogram",
]
