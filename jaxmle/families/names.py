"""Families by their lower-case names."""

import difflib
import re
from collections.abc import Mapping
from typing import TypeVar

from jaxmle.families.base import Family
from jaxmle.families.counts import Binomial, NegativeBinomial, Poisson
from jaxmle.families.extremes import GEV, GeneralizedPareto, Gumbel
from jaxmle.families.positive import Beta, Exponential, Gamma, LogNormal, Weibull
from jaxmle.families.symmetric import Logistic, Normal, StudentT

Choice = TypeVar("Choice")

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
}

# SciPy's and R's names, where spelling alone would suggest the wrong family or none.
_KNOWN_AS = {
    "t": "student_t",
    "nb": "negative_binomial",
    "nbinom": "negative_binomial",
    "nbinom2": "negative_binomial",
    "negbin": "negative_binomial",
    "bernoulli": "binomial",
    "genextreme": "gev",
    "genpareto": "generalized_pareto",
    "exp": "exponential",
    "lnorm": "lognormal",
}


def choose(what: str, name: object, choices: Mapping[str, Choice]) -> Choice:
    """`choices[name]`, or a `ValueError` that suggests the nearest name and lists the rest."""
    if isinstance(name, str) and name in choices:
        return choices[name]
    spelling = re.sub(r"[\s.-]+", "_", str(name).strip().lower())
    nearest = difflib.get_close_matches(_KNOWN_AS.get(spelling, spelling), list(choices), n=1, cutoff=0.65)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"There is no {what} named {name!r}.{suggestion} The choices are: {', '.join(choices)}.")
