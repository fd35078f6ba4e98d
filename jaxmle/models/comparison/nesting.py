"""Why one formula model is not a special case of another, where their frames show it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.covariances.known import Known
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.predictor import Grouped, GroupedDesign, GroupedPlaces
from jaxmle.formula.sketch import Sketch, row_arrays
from jaxmle.inference.nesting import MOST_ROWS, spans
from jaxmle.models.comparison.nested_kinds import holds_bracket, holds_structure
from jaxmle.numerics.coded import Coded, dense
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.specification import Specification

_PAIRS = 4_000
# Columns that say what the response is, and the value that their absence stands for.
_DEFINING_COLUMNS = {"trials": ("trials", 1), "entry": ("times of entry", -np.inf)}


def why_not_nested(smaller: Specification, larger: Specification, offsets: np.ndarray) -> str | None:
    """The reason that `smaller` is no special case of `larger`, or None if none is found.

    `offsets` (differences, rows) holds differences between the offsets that `fit_many` added to the two means.
    """
    null, full = smaller.frame, larger.frame
    if smaller.response.is_ready_made != larger.response.is_ready_made:
        return _why_not_spanned(smaller, larger)
    power = -smaller.response.dispersion_power / 2  # The dispersion goes as this power of `var_weights`.
    if smaller.response.link != larger.response.link and not (
        _has_free_means(null) and full.mean.offset is None and not len(offsets)
    ):
        return "the links differ"
    if smaller.response.is_truncated != larger.response.is_truncated:
        return "only one model is truncated at zero"
    only_smaller, only_larger = null.predictors.keys() - full.predictors, full.predictors.keys() - null.predictors
    if only_smaller & {"zero_inflation", "hurdle"} or "hurdle" in only_larger:
        if "hurdle" in full.predictors:
            return "only one model has a hurdle"
        return "only the smaller model has extra zeros"
    for name, (meaning, neutral) in _DEFINING_COLUMNS.items():
        given = [frame.columns[name] for frame in (null, full) if name in frame.columns]
        if len(given) == 1 and (given[0] != neutral).any():
            return f"only one model has {meaning}"
    is_dense = not (smaller.wide_blocks or larger.wide_blocks)
    if held := _held_beyond(smaller, larger, is_dense):
        return f"the larger model fixes {held} where the smaller does not"
    # A stream keeps only a sketch of its rows, so the other model's are sketched in the same way.
    is_sketched = bool(null.batches or full.batches)
    designs = [predictor.fixed.columns for frame in (null, full) for predictor in frame.predictors.values()]
    # A sketch also spares writing out a coded design, unless rows are to be compared with other arrays.
    is_sketched |= any(isinstance(X, Coded) for X in designs) and not (len(offsets) or full.residual)
    arrays = [
        Sketch.of(frame).sums if is_sketched else {key: dense(values) for key, values in row_arrays(frame).items()}
        for frame in (null, full)
    ]
    if (null.batches or full.batches) and len(offsets):
        return "a fit to a stream is not tested against one with the offsets of fit_many"
    if is_dense:
        arrays = list(map(_with_held_as_offsets, arrays, (smaller, larger)))
    for name in dict.fromkeys([*null.predictors, *full.predictors, "dispersion"]):
        (design, offset), (wider, wider_offset) = (_parts(of_model, name, power) for of_model in arrays)
        gap = np.where(np.isclose(offset, wider_offset, 1e-12, 1e-12), 0.0, offset - wider_offset)
        gap = gap[:, None] + np.transpose(offsets) if name == "mean" and len(offsets) else gap
        if any(frame.predictors[name].fixed.wide for frame in (null, full) if name in frame.predictors):
            terms: list[Any] = [
                {term.factors for term in frame.predictors[name].fixed.terms.values()}
                if name in frame.predictors
                else {frozenset()}
                for frame in (null, full)
            ]
            if not all(any(term <= other for other in terms[1]) for term in terms[0]) or gap.any():
                return f"the larger model's {name} terms do not include the smaller's"
        elif name == "dispersion" and (scales := _residual_scales(larger)) is not None:
            if not spans([wider, np.eye(scales.max() + 1)[scales]], [design, gap]):
                return "the larger model's variances do not hold the smaller's"
        elif not spans([wider], [design]):
            return f"the larger model's {name} terms do not span the smaller's"
        elif not spans([wider], [gap]):
            return "the offsets, variance weights or known variances differ"
        if name in null.predictors and not _holds(smaller, larger, name):
            return "the larger model's random terms do not hold the smaller's"
    if not _joined_pairs(smaller) <= _joined_pairs(larger):
        return "only the smaller model has a tag that correlates the effects of two predictors"
    known = [model.residual_kind.known for model in (smaller, larger)]
    if len(given := [matrix for matrix in known if matrix is not None]) == 1 or (
        given and abs(given[0] - given[1]).max() > 1e-10
    ):
        return "the known covariances of the rows differ"
    if null.residual and not holds_structure(null.residual, _for_residuals(smaller, larger)):
        return "the larger model's residual covariance does not hold the smaller's"
    return None


def _for_residuals(smaller: Specification, larger: Specification) -> list[GroupedPlaces]:
    """The larger model's structures that could stand for the smaller's residuals.

    A random term can where the nugget beside it goes to zero, if the smaller model has no other use for that term.
    """
    null, full = smaller.frame, larger.frame
    if full.residual:
        return [full.residual]
    is_scaled = "dispersion" in null.predictors or smaller.log_scale is not None
    is_free = not null.mean.structured and set(null.mean.syntax.random) <= set(full.mean.syntax.random)
    return [term for term in full.mean.structured if is_free and not is_scaled and term.group not in larger.known]


def _residual_scales(model: Specification) -> np.ndarray | None:
    """For each row, which of the residuals' standard deviations it has. None if there is only one."""
    if (term := model.frame.residual) is None or not (model.residual_kind.has_variances or term.syntax.by):
        return None
    return term.slots if model.residual_kind.has_variances else term.places.members[term.slots, 0]


def _held_beyond(smaller: Specification, larger: Specification, is_dense: bool) -> str | None:
    """A parameter that the larger model holds at a value that the smaller does not give it.

    A model that lacks a parameter gives it the value zero, unless it lacks the whole random term that it describes.
    If `is_dense`, the predictors' coefficients are passed over, since their columns are compared as offsets.
    """
    if not larger.fix:
        return None
    narrower, wider = Parameters(smaller), Parameters(replace(larger, fix={}))  # A held entry lists no scales.
    shared = {name for part in narrower.catalogue for name in part.names}
    variances = [
        {name for part in parameters.catalogue if part.path[0] == "sd" for name in part.names}
        for parameters in (narrower, wider)
    ]
    # Only then is a standard deviation that the smaller model lacks sure to belong to no term of it.
    added = variances[1] - variances[0] if variances[0] <= variances[1] else set()
    for part in wider.catalogue:
        if is_dense and len(part.path) == 1 and part.path[0] in larger.frame.predictors:
            continue
        for name, scales in zip(part.names, part.scales or [[]] * len(part.names), strict=True):
            in_smaller = smaller.fix.get(name, None if name in shared else 0.0)
            if name in larger.fix and larger.fix[name] != in_smaller and not added.intersection(scales):
                return name
    return None


def _with_held_as_offsets(arrays: Mapping[Hashable, np.ndarray], model: Specification) -> dict[Hashable, np.ndarray]:
    """A model's `row_arrays`, with the columns of its held coefficients moved from the designs to the offsets."""
    moved = dict(arrays)
    for name, space in model.subspaces.items():
        design = arrays[name, "design"]
        moved[name, "design"] = design @ space.directions
        moved[name, "offset"] = design @ space.origin + arrays.get((name, "offset"), 0.0)
    return moved


def _holds(smaller: Specification, larger: Specification, name: str) -> bool:
    """Whether the larger model can reproduce all the smaller's random terms in the predictor `name`."""
    narrower, wider = smaller.frame.predictors[name], larger.frame.predictors.get(name)
    if not set(narrower.syntax.smooths) <= set(wider.syntax.smooths if wider else ()):
        return False
    if wider is None:
        return not narrower.is_mixed
    structures = [*wider.structured, *filter(None, [larger.frame.residual if name == "mean" else None])]

    def takes(term: GroupedDesign, other: GroupedPlaces) -> bool:
        return holds_bracket(term, other, other is larger.frame.residual)

    def alike(term: GroupedDesign | GroupedPlaces, others: Sequence[Grouped]) -> list[Grouped]:
        """Those of the larger model's terms whose groups are related as this term's are, or like its not at all."""
        if (known := smaller.known.get(term.group)) is None:
            return [other for other in others if other is larger.frame.residual or other.group not in larger.known]
        related = (other for other in others if other is not larger.frame.residual and other.group in larger.known)
        return [other for other in related if _is_same_known(term, known, other, larger.known[other.group])]

    rest = [term for term in narrower.random if not any(takes(term, other) for other in alike(term, structures))]
    by_known: dict[str | None, list[GroupedDesign]] = {}
    for term in rest:
        by_known.setdefault(term.group if term.group in smaller.known else None, []).append(term)
    return all(
        holds_structure(term, alike(term, structures), alike(term, wider.random)) for term in narrower.structured
    ) and all(_covariance_nests(terms, alike(terms[0], wider.random)) for terms in by_known.values())


def _why_not_spanned(smaller: Specification, larger: Specification) -> str | None:
    """The same for a family and a hand-written likelihood, whose predictors cannot be matched by name or by link."""
    if smaller.effects and not (larger.effects or larger.response.latents[0].entries):
        return "the larger model's random terms do not hold the smaller's"
    if any(model.wide_blocks or model.frame.batches for model in (smaller, larger)):
        return None
    null, full = ([p.fixed.matrix for p in model.frame.predictors.values()] for model in (smaller, larger))
    read = [values for values in getattr(larger.response, "read", {}).values() if values.shape == (larger.frame.nrows,)]
    is_spanned = spans([np.ones(larger.frame.nrows), *full, *map(np.nan_to_num, read)], null)
    return None if is_spanned else "the larger model's terms do not span the smaller's"


def _joined_pairs(model: Specification) -> set[tuple[str, str, str]]:
    """Each grouping factor with two predictors whose effects a tag correlates."""
    tagged = [
        (name, term) for name, predictor in model.frame.predictors.items() for term in predictor.random if term.tag
    ]
    return {(x.group, a, b) for a, x in tagged for b, y in tagged if a < b and (x.tag, x.group) == (y.tag, y.group)}


def _is_same_known(term: GroupedDesign | GroupedPlaces, known: Known, other: Grouped, other_known: Known) -> bool:
    """Whether two known matrices give the rows proportional covariances, judged by their product with one vector."""
    probe = np.random.default_rng(0).standard_normal(len(term.codes))
    pairs = (term.codes, known), (other.codes, other_known)
    products = [matrix.times(np.bincount(codes, probe, len(matrix.labels)))[codes] for codes, matrix in pairs]
    return spans(products[:1], products[1:])


def _has_free_means(frame: ModelFrame) -> bool:
    """Whether each kind of row has a mean of its own, which any link can give it."""
    mean = frame.mean
    values = np.sort(mean.fixed.columns @ np.random.default_rng(0).standard_normal(mean.fixed.rank))
    return mean.offset is None and not mean.random and (np.diff(values) > 1e-9).sum() + 1 == mean.fixed.rank


def _parts(arrays: Mapping[Hashable, np.ndarray], name: str, power: float) -> tuple[np.ndarray, np.ndarray]:
    """A predictor's design and offset, from `row_arrays`. One that a model leaves out is a constant, unless known."""
    constant = arrays["ones"]
    offset = 0 * constant + arrays.get((name, "offset"), 0.0)
    if name == "dispersion":
        offset += power * arrays.get("log var_weights", 0.0) + arrays.get("log known_variance", 0.0) / 2
        constant = constant * ("log known_variance" not in arrays)
    return arrays.get((name, "design"), constant), offset


def _covariance_nests(null: Sequence[GroupedDesign], full: Sequence[GroupedDesign]) -> bool:
    """Whether the covariance that `null` gives pairs of rows is a linear combination of those that `full` can."""
    if not null or not full:
        return not null
    rng, rows = np.random.default_rng(0), len(null[0].codes)
    firsts, seconds = [], []
    for term in (*null, *full):  # Each row with itself, and with others of its group.
        orders = [np.lexsort((rng.random(rows), term.codes)) for _ in range(1 + _PAIRS // rows)]
        chosen = rng.permutation(len(order := np.concatenate(orders)))[: MOST_ROWS // 4]
        firsts += [order[chosen]] * 2
        seconds += [order[chosen], order[chosen - 1]]
    first, second = np.concatenate(firsts), np.concatenate(seconds)

    def components(term: GroupedDesign) -> np.ndarray:
        (a, b), Z = np.tril_indices(term.design.rank), term.design.matrix
        products = Z[first][:, a] * Z[second][:, b] + Z[first][:, b] * Z[second][:, a]
        return products * (term.codes[first] == term.codes[second])[:, None]

    return spans(list(map(components, full)), list(map(components, null)))
