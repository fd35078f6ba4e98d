"""Pictures of a fit, through matplotlib. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from jaxmle.plots.estimates import coefficients, random_effects, residuals
from jaxmle.plots.likelihood import contour, profile
from jaxmle.plots.samples import density, qq

__all__ = ["coefficients", "contour", "density", "profile", "qq", "random_effects", "residuals"]
