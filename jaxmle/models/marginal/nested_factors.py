"""Fixed factors that are nested in others, whose marginal means average only over the cells that exist."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from jaxmle.formula.frame import ModelFrame
from jaxmle.regression.terms.groups import nests

_FIRST_ROWS = 1000


def find_nests(frame: ModelFrame, codes: Mapping[str, np.ndarray], keys: Collection[str]) -> dict[str, list[str]]:
    """For each nested factor, those that it is nested in. `codes` has each factor's level in each row.

    As in emmeans, b is nested in a if each of its levels occurs with one level of a, or if the formula has it only
    in terms with a, as in `a / b`. In the second case, means by b and not by a (the `keys`) take b as crossed,
    since its levels would otherwise be averaged over different levels of a.
    """
    terms = [
        {name for variable in term for name in variable.columns}
        for predictor in frame.predictors.values()
        for term in predictor.syntax.terms
    ]
    names = [name for name in codes if any(name in term for term in terms)]
    only_with = lambda inner, outer: all(outer in term for term in terms if inner in term)
    outers: dict[str, list[str]] = {name: [] for name in names}
    for first, second in itertools.combinations(names, 2):
        pairs = (second, first), (first, second)
        by_rows = [(inner, outer) for inner, outer in pairs if _decides(codes[inner], codes[outer])]
        by_terms = [(inner, outer) for inner, outer in pairs if only_with(inner, outer) > only_with(outer, inner)]
        by_terms = [(inner, outer) for inner, outer in by_terms if inner not in keys or outer in keys]
        for inner, outer in (by_rows + by_terms)[:1]:
            outers[inner].append(outer)
    return {name: factors for name, factors in outers.items() if factors}


def _decides(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each level of `inner` occurs with one level of `outer`. The first rows usually settle it."""
    return all(nests(inner[rows], outer[rows]) is not None for rows in (slice(_FIRST_ROWS), slice(None)))


def linked(nests: Mapping[str, list[str]]) -> list[set[str]]:
    """The sets of factors that nesting ties together."""
    groups: list[set[str]] = []
    for inner, outers in nests.items():
        names = {inner, *outers}
        merged = names.union(*(group for group in groups if group & names))
        groups = [group for group in groups if not group & names] + [merged]
    return groups
