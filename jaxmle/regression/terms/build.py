"""Make a model's terms from its parsed formulas."""

from collections.abc import Iterator, Mapping

from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.covariances.known import Known
from jaxmle.formula.predictor import GroupedPlaces, Predictor
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.known import related
from jaxmle.regression.terms.smooth import SmoothTerm
from jaxmle.regression.terms.structured import StructuredTerm
from jaxmle.regression.terms.tagged import brackets_by_term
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
    terms: list[RandomTerm] = [related(term, known.get(group)) for term, group in _unstructured(predictors)]
    terms += [SmoothTerm.of(key, k, p) for k, (key, p) in enumerate(predictors.items()) if p.penalized is not None]
    for direction, (key, predictor) in enumerate(predictors.items()):
        for number, parsed in enumerate(predictor.structured):
            is_taken = any(term.name == predictor.prefix + parsed.group for term in terms)
            name = predictor.prefix + (parsed.syntax.source if is_taken else parsed.group)
            kind, fields = kinds[parsed.syntax.kind], (name, key, direction, parsed, number)
            term = StructuredTerm(*fields, kind, parsed.group in known) if isinstance(kind, Kind) else kind(*fields)
            terms.append(related(term, known.get(parsed.group)))
    return terms


def wide_factors(predictors: Mapping[str, Predictor]) -> list[WideFactor]:
    return [
        WideFactor("", key, direction, indicator, number)
        for direction, (key, predictor) in enumerate(predictors.items())
        for number, indicator in enumerate(predictor.fixed.indicators)
    ]


def _unstructured(predictors: Mapping[str, Predictor]) -> Iterator[tuple[RandomTerm, str]]:
    """Yield each unstructured term, with its grouping factor."""
    for name, (brackets, origins) in brackets_by_term(predictors).items():
        direction, _, number, _ = origins[0]
        fields = name, list(predictors)[direction], direction, tuple(brackets), number
        yield UnstructuredTerm(*fields, origins=tuple(origins)), brackets[0].group
