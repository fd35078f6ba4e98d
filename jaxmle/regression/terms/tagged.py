"""Brackets such as (1 | a | g), whose tag `a` joins their effects under one covariance, across predictors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy import linalg

from jaxmle.formula.design import Design
from jaxmle.formula.predictor import MAX_EFFECTS, GroupedDesign, Predictor
from jaxmle.numerics.immutable import immutable


class BracketOrigin(NamedTuple):
    """Where a bracket was written."""

    direction: int  # the position of its predictor among the model's
    prefix: str  # of that predictor's names
    number: int  # its position among that predictor's brackets
    width: int  # the number of its effects


@immutable()
class JoinedDesign:
    """The designs of the brackets that share a tag, side by side. It has what a random term reads of a `Design`."""

    parts: tuple[Design, ...]
    names: tuple[str, ...]  # each after its predictor's prefix

    @property
    def rank(self) -> int:
        return len(self.names)

    @property
    def matrix(self) -> np.ndarray:
        return np.hstack([part.matrix for part in self.parts])

    @cached_property
    def transform(self) -> np.ndarray:
        return linalg.block_diag(*(part.transform for part in self.parts))


def brackets_by_term(predictors: Mapping[str, Predictor]) -> dict[str, tuple[list[GroupedDesign], list[BracketOrigin]]]:
    """For the name of each unstructured term, its brackets with those of one tag joined, and where all were written.

    A term goes by its predictor's prefix and its grouping factor; or with a tag, by the factor alone.
    """
    found: dict[str, dict[object, list[tuple[GroupedDesign, BracketOrigin]]]] = {}
    spellings: dict[object, str] = {}
    for direction, predictor in enumerate(predictors.values()):
        for number, bracket in enumerate(predictor.random):
            origin, group = BracketOrigin(direction, predictor.prefix, number, bracket.design.rank), bracket.group
            if bracket.tag and (first := spellings.setdefault(frozenset(bracket.factors), group)) != group:
                raise ValueError(f"Terms with a tag must write their groups alike, not as both {first} and {group}.")
            by_tag = found.setdefault(group if bracket.tag else predictor.prefix + group, {})
            by_tag.setdefault(bracket.tag or origin, []).append((bracket, origin))
    return {
        name: (list(map(_joined, by_tag.values())), [origin for members in by_tag.values() for _, origin in members])
        for name, by_tag in found.items()
    }


def first_bracket(bracket: GroupedDesign) -> GroupedDesign:
    """Of several brackets that a tag has joined, the first as it was written. Any other bracket stays as it is."""
    design: Design | JoinedDesign = bracket.design
    return replace(bracket, design=design.parts[0]) if isinstance(design, JoinedDesign) else bracket


def _joined(members: list[tuple[GroupedDesign, BracketOrigin]]) -> GroupedDesign:
    if not (first := members[0][0]).tag:
        return first
    names = tuple(origin.prefix + name for bracket, origin in members for name in bracket.design.names)
    if len(names) > MAX_EFFECTS:
        raise ValueError(
            f"The tag {first.tag!r} gives each level of {first.group!r} {len(names):,} correlated effects, and the "
            f"limit is {MAX_EFFECTS}."
        )
    return replace(first, design=cast(Design, JoinedDesign(tuple(bracket.design for bracket, _ in members), names)))
