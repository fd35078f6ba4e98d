"""Families by their lower-case names."""

from jaxmle.families.base import Family
from jaxmle.families.counts import BetaBinomial, Binomial, NegativeBinomial, NegativeBinomial1, Poisson
from jaxmle.families.extremes import GEV, GeneralizedPareto, Gumbel
from jaxmle.families.positive import Beta, Exponential, Gamma, LogLogistic, LogNormal, Weibull
from jaxmle.families.symmetric import Logistic, Normal, StudentT
from jaxmle.families.tweedie import Tweedie

FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "gaussian": Normal,
    "lognormal": LogNormal,
    "exponential": Exponential,
    "gamma": Gamma,
    "weibull": Weibull,
    "beta": Beta,
    "student_t": StudentT,
    "logistic": Logistic,
    "gumbel": Gumbel,
    "gev": GEV,
    "generalized_pareto": GeneralizedPareto,
    "gpd": GeneralizedPareto,
    "poisson": Poisson,
    "binomial": Binomial,
    "negative_binomial": NegativeBinomial,
    "negative_binomial_1": NegativeBinomial1,
    "beta_binomial": BetaBinomial,
    "tweedie": Tweedie,
    "loglogistic": LogLogistic,
}

# SciPy's and R's names, where spelling alone would suggest the wrong family or none.
KNOWN_AS = {
    "t": "student_t",
    "nb": "negative_binomial",
    "nbinom": "negative_binomial",
    "nbinom2": "negative_binomial",
    "nbinom1": "negative_binomial_1",
    "betabinomial": "beta_binomial",
    "quasipoisson": "quasi_poisson",
    "quasibinomial": "quasi_binomial",
    "Gamma": "gamma",
    "cumulative": "ordinal",
    "categorical": "multinomial",
    "fisk": "loglogistic",
    "negbin": "negative_binomial",
    "bernoulli": "binomial",
    "genextreme": "gev",
    "genpareto": "generalized_pareto",
    "exp": "exponential",
    "lnorm": "lognormal",
}


def family_nests(null: str, full: str) -> bool:
    """Whether the family named `full` holds the one named `null`, at some value or limit of a further parameter."""
    wider = {
        "normal": ("student_t",),
        "exponential": ("gamma", "weibull", "generalized_pareto"),
        "gumbel": ("gev",),
        "poisson": ("negative_binomial", "negative_binomial_1"),
        "binomial": ("beta_binomial", "ordinal", "multinomial"),
        "gamma": ("tweedie",),
    }
    null, full = ({"gaussian": "normal", "gpd": "generalized_pareto"}.get(name, name) for name in (null, full))
    return null == full or full in wider.get(null, ())
