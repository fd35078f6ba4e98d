"""Whether one covariance structure is a special case of another, as a likelihood-ratio test needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmle.covariances.build import kind_of
from jaxmle.covariances.kinds import KINDS
from jaxmle.formula.levels import compress
from jaxmle.formula.predictor import GroupedDesign, GroupedPlaces
from jaxmle.regression.terms.groups import nests

# Each covariance kind, and those that hold it. Any other is held by "us" alone.
_WIDER_KINDS = {
    "diag": ("csh", "ar1h", "toeph", "ante", "fa", "us"),
    "cs": ("csh", "toep", "toeph", "fa", "us"),
    "csh": ("toeph", "fa", "us"),
    "ar1": ("ar1h", "arma", "ante", "toep", "toeph", "us"),
    "ar1h": ("ante", "toeph", "us"),
    "toep": ("toeph", "us"),
    "rr": ("fa", "us"),
    **dict.fromkeys(("arma", "exp", "matern32", "matern52"), ("toep", "toeph", "us")),
}


def holds_structure(term: GroupedPlaces, others: Sequence[GroupedPlaces], random: Sequence[GroupedDesign] = ()) -> bool:
    """Whether a structured term is a special case of one of `others`, or of an unstructured term in `random`."""
    alike = [other.design.rank for other in random if np.array_equal(other.codes, term.codes)]
    is_unstructured = len(term.places.points) in (alike if not term.syntax.by else [sum(alike)])
    return is_unstructured or any(_holds(term, other) for other in others)


def holds_bracket(term: GroupedDesign, other: GroupedPlaces, is_residual: bool) -> bool:
    """Whether a structure holds a bracket such as (1 | g).

    Any correlated kind holds a random intercept of its groups, if only at a limit, and as a term also one of its cells.
    "us" holds slopes too, and "fa" holds uncorrelated effects of its places.
    """
    is_intercept, kind = term.design.names == ("Intercept",), other.syntax.kind
    if not _are_same(term.codes, other.codes):
        return is_intercept and not is_residual and kind != "rr" and _are_same(term.codes, _within(other, other.slots))
    if kind in ("us", "fa") and (kind == "us" or term.design.rank == 1):
        return True
    return is_intercept and (kind.startswith(("cs", "toep")) or not is_residual)


def _holds(term: GroupedPlaces, other: GroupedPlaces) -> bool:
    if term.syntax.by and other.syntax.by:
        levels = (each.places.members[each.slots, 0] for each in (other, term))
        return nests(*levels) is not None and _holds(term.part(0), other.part(0))
    if term.syntax.by or other.syntax.by:
        return not term.syntax.by and _holds(term, other.part(0))
    if other.syntax.parts:
        axes = [other.part(k) for k in range(len(other.syntax.parts))]
        if term.syntax.parts:
            factors = (term.part(k) for k in range(len(term.syntax.parts)))
            return all(any(_holds(factor, axis) for axis in axes) for factor in factors)
        # With no correlation along one axis, its places are groups for the other.
        return any(_holds(term, replace(a, codes=_within(other, b.slots))) for a in axes for b in axes if a is not b)
    kinds = (term.syntax.kind, *_WIDER_KINDS.get(term.syntax.kind, ("us",)))
    if other.syntax.kind not in kinds or not (
        np.array_equal(other.slots, term.slots) and _are_same(term.codes, other.codes)
    ):
        return False
    orders, wider = _orders(term), _orders(other)
    return all(order <= wider.get(name, order) for name, order in orders.items())


def _orders(term: GroupedPlaces) -> dict[str, int]:
    """Its rank, or its orders as an ARMA process."""
    if term.syntax.kind == "ar1":
        return {"p": 1}
    return dict(kind_of(KINDS, term.syntax).options) if term.syntax.kind in KINDS else {}


def _within(term: GroupedPlaces, slots: np.ndarray) -> np.ndarray:
    """A code for each combination of the term's groups and some `slots`."""
    return compress(term.codes.astype(np.int64) * (slots.max() + 1) + slots)[0]


def _are_same(codes: np.ndarray, others: np.ndarray) -> bool:
    return nests(codes, others) is not None and nests(others, codes) is not None
