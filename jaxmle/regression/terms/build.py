"""Make a model's terms from its parsed formulas."""

from collections.abc import Iterator, Mapping

from jaxmle.covariances.build import kind_of
from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.covariances.known import Known
from jaxmle.formula.predictor import GroupedPlaces, Predictor
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.factors import FactorTerm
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
            is_taken |= any(other.group == parsed.group for other in predictor.structured[:number])
            name = predictor.prefix + (parsed.syntax.source if is_taken else parsed.group)
            for term in _structured(name, (key, direction), parsed, number, kinds, parsed.group in known):
                terms.append(related(term, known.get(parsed.group)))
    return terms


def _structured(
    name: str, predictor: tuple[str, int], parsed: GroupedPlaces, number: int, kinds: Kinds, is_known: bool
) -> list[RandomTerm]:
    """The term for `kind(t | g)`, or under `by=` one for each level. `predictor` is its name and its position."""
    syntax = parsed.syntax
    if isinstance(given := kinds.get(syntax.kind), type) and not (syntax.by or syntax.options):
        return [given(name, *predictor, parsed, number)]
    kind = kind_of(kinds, syntax)
    build = FactorTerm if kind.form in ("fa", "rr") else StructuredTerm
    if not syntax.by:
        return [build(name, *predictor, parsed, number, kind, is_known)]
    count = len(parsed.places.points)
    return [
        build(f"{name}:{label}", *predictor, parsed.of_level(k, count), number, kind, is_known, (k, count))
        for k, label in enumerate(parsed.places.axes[0].labels)
    ]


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
