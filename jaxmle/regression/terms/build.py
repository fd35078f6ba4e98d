"""Make a model's terms from its parsed formulas."""

from collections.abc import Iterator, Mapping

from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.covariances.known import Known, KnownRoot, KnownSparse
from jaxmle.formula.predictor import GroupedPlaces, Predictor
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.known import KnownPrecisionTerm, KnownRootTerm
from jaxmle.regression.terms.smooth import SmoothTerm
from jaxmle.regression.terms.structured import StructuredTerm
from jaxmle.regression.terms.unstructured import UnstructuredTerm
from jaxmle.regression.terms.wide import WideFactor

# What each name stands for in a formula's name(t | g): a kind of covariance, or a class of term.
Kinds = Mapping[str, Kind | type[RandomTerm[GroupedPlaces]]]


def read_kinds(given: Kinds | None) -> Kinds:
    """The ready-made kinds, and those in the option `kinds`."""
    for name, value in (given or {}).items():
        if not isinstance(value, Kind) and not (isinstance(value, type) and issubclass(value, RandomTerm)):
            raise TypeError(f"kinds[{name!r}] must be made by jaxmle.kind(correlation, init).")
    return {**KINDS, **(given or {})}


def random_terms(predictors: Mapping[str, Predictor], kinds: Kinds, known: Mapping[str, Known]) -> list[RandomTerm]:
    """The unstructured terms, the smooths, and the others. Each goes by its groups' name, unless that is taken."""
    terms: list[RandomTerm] = list(_unstructured(predictors, known))
    terms += [SmoothTerm.of(key, k, p) for k, (key, p) in enumerate(predictors.items()) if p.penalized is not None]
    for direction, (key, predictor) in enumerate(predictors.items()):
        for number, parsed in enumerate(predictor.structured):
            is_taken = any(term.name == predictor.prefix + parsed.group for term in terms)
            name = predictor.prefix + (parsed.syntax.source if is_taken else parsed.group)
            kind, fields = kinds[parsed.syntax.kind], (name, key, direction, parsed, number)
            terms.append(StructuredTerm(*fields, kind) if isinstance(kind, Kind) else kind(*fields))
    return terms


def wide_factors(predictors: Mapping[str, Predictor]) -> list[WideFactor]:
    return [
        WideFactor("", key, direction, indicator, number)
        for direction, (key, predictor) in enumerate(predictors.items())
        for number, indicator in enumerate(predictor.fixed.indicators)
    ]


def _unstructured(predictors: Mapping[str, Predictor], known: Mapping[str, Known]) -> Iterator[UnstructuredTerm]:
    for direction, (key, predictor) in enumerate(predictors.items()):
        for number, group in enumerate(dict.fromkeys(bracket.group for bracket in predictor.random)):
            brackets = tuple(bracket for bracket in predictor.random if bracket.group == group)
            fields = predictor.prefix + group, key, direction, brackets, number
            match known.get(group):
                case KnownRoot() as matrix:
                    yield KnownRootTerm(*fields, matrix)
                case KnownSparse() as matrix:
                    yield KnownPrecisionTerm(*fields, matrix)
                case _:
                    yield UnstructuredTerm(*fields)
