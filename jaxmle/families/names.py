"""The one list of the families, and their lookup by name."""

from collections.abc import Sequence

from jaxmle.families.base import Family
from jaxmle.families.counts import NegativeBinomial, NegativeBinomial1, Poisson, QuasiPoisson
from jaxmle.families.extremes import GEV, GeneralizedPareto, Gumbel
from jaxmle.families.lifetimes import Exponential, LogLogistic, LogNormal, Weibull
from jaxmle.families.links import Link
from jaxmle.families.positive import Beta, Gamma
from jaxmle.families.successes import BetaBinomial, Binomial, QuasiBinomial
from jaxmle.families.symmetric import Logistic, Normal, StudentT
from jaxmle.families.tweedie import Tweedie
from jaxmle.problem.messages import choose

FAMILIES: dict[str, type[Family]] = {}  # those that `distribution` fits
REGRESSION_FAMILIES: dict[str, type[Family]] = {}  # those that `glm` and `glmm` fit
# `regression/categories.py` fits these. Their number of parameters depends on the data, so they are no `Family`.
_CATEGORICAL, _COX = ("ordinal", "multinomial"), "cox"


def register(*families: type[Family]) -> None:
    """Offer each family under its `names`: as a distribution unless it is quasi, and in regressions if it has links."""
    for family in families:
        if not family.names or not family.ranges():
            raise TypeError(f"{family.__name__} needs `names`, and must be a dataclass with its parameters as fields.")
        if isinstance(family.names, str) or isinstance(family.extra, str):
            raise TypeError(f'In {family.__name__}, `names` and `extra` must be tuples, such as ("shape",).')
        if not isinstance(family.links, Sequence) or not all(isinstance(link, Link) for link in family.links):
            raise TypeError(f"In {family.__name__}, `links` must be a tuple of instances of Link, such as (Log(),).")
        if not family.is_quasi:
            FAMILIES.update(dict.fromkeys(family.names, family))
        if family.links:
            REGRESSION_FAMILIES.update(dict.fromkeys(family.names, family))


# An error lists the first few, so the commonest come first.
register(
    Normal,
    Binomial,
    Poisson,
    NegativeBinomial,
    Gamma,
    Weibull,
    LogNormal,
    Exponential,
    Beta,
    StudentT,
    Logistic,
    Gumbel,
    GEV,
    GeneralizedPareto,
    QuasiPoisson,
    QuasiBinomial,
    NegativeBinomial1,
    BetaBinomial,
    Tweedie,
    LogLogistic,
)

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
    "logistic": "binomial",  # in a regression
    "genextreme": "gev",
    "genpareto": "generalized_pareto",
    "exp": "exponential",
    "lnorm": "lognormal",
}


def regression_family(name: str) -> type[Family]:
    """The family of a numeric response in `glm` or `glmm`, or a `ValueError` that suggests the nearest name."""
    choose("regression family", name, dict.fromkeys([*REGRESSION_FAMILIES, *_CATEGORICAL, _COX]), KNOWN_AS)
    return REGRESSION_FAMILIES[name]


def family_nests(null: str, full: str) -> bool:
    """Whether the family named `full` holds the one named `null`, at some value or limit of a further parameter."""
    if full == _COX:
        return null == full
    if full in _CATEGORICAL:
        return null in (full, *Binomial.names)
    family = (FAMILIES | REGRESSION_FAMILIES)[full]
    return null in (*family.names, *family.holds)
