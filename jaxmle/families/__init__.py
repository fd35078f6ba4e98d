"""Distributions for hand-written likelihoods, with values and derivatives that stay accurate in the tails.

`Weibull(shape, scale).logpdf(x)` is a JAX expression like any other, in the caller's precision.
"""

from jaxmle.families.base import Family
from jaxmle.families.counts import Binomial, NegativeBinomial, Poisson
from jaxmle.families.extremes import GEV, GeneralizedPareto, Gumbel
from jaxmle.families.positive import Beta, Exponential, Gamma, LogNormal, Weibull
from jaxmle.families.symmetric import Logistic, Normal, StudentT

__all__ = [
    "GEV",
    "Beta",
    "Binomial",
    "Exponential",
    "Family",
    "Gamma",
    "GeneralizedPareto",
    "Gumbel",
    "LogNormal",
    "Logistic",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "Weibull",
]
