"""Distributions for hand-written likelihoods, with values and derivatives that stay accurate in the tails.

`Weibull(shape, scale).logpdf(x)` is a JAX expression like any other, in the caller's precision.
"""

from jaxmle.families.base import Family
from jaxmle.families.counts import NegativeBinomial, NegativeBinomial1, Poisson
from jaxmle.families.extremes import GEV, GeneralizedPareto, Gumbel
from jaxmle.families.lifetimes import Exponential, LogLogistic, LogNormal, Weibull
from jaxmle.families.positive import Beta, Gamma
from jaxmle.families.successes import BetaBinomial, Binomial
from jaxmle.families.symmetric import Logistic, Normal, StudentT
from jaxmle.families.tweedie import Tweedie

__all__ = [
    "GEV",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Exponential",
    "Family",
    "Gamma",
    "GeneralizedPareto",
    "Gumbel",
    "LogLogistic",
    "LogNormal",
    "Logistic",
    "NegativeBinomial",
    "NegativeBinomial1",
    "Normal",
    "Poisson",
    "StudentT",
    "Tweedie",
    "Weibull",
]
