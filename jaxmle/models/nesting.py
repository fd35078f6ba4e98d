"""Why one formula model is not a special case of another, where their frames show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.predictor import RandomTerm, StructuredTerm
from jaxmle.inference.nesting import MOST_ROWS, spans
from jaxmle.regression.effects import nests
from jaxmle.regression.specification import Specification

_PAIRS = 4_000
# Each covariance kind, and those that hold it.
_WIDER_KINDS = {
    "diag": ("csh", "ar1h", "toeph", "us"),
    "cs": ("csh", "toep", "toeph", "us"),
    "csh": ("toeph", "us"),
    "ar1": ("ar1h", "toep", "toeph", "us"),
    "ar1h": ("toeph", "us"),
    "toep": ("toeph", "us"),
    "toeph": ("us",),
    **dict.fromkeys(("exp", "matern32", "matern52"), ("toep", "toeph", "us")),
}


def why_not_nested(smaller: Specification, larger: Specification, offsets: Any) -> str | None:
    """`offsets` are further differences in the mean's."""
    null, full, family = smaller.frame, larger.frame, getattr(smaller.response, "family", None)
    power = -family.power / 2 if family else 0.0  # The dispersion goes as this power of `var_weights`.
    if smaller.response.link != larger.response.link and not (
        _has_free_means(null) and full.mean.offset is None and not len(offsets)
    ):
        return "the links differ"
    if {"zero_inflation", "hurdle"} & (
        null.predictors.keys() - full.predictors.keys()
    ) or "hurdle" in full.predictors.keys() - null.predictors.keys():
        return (
            "only the smaller model has extra zeros"
            if "hurdle" not in full.predictors
            else "only one model has a hurdle"
        )
    for name in dict.fromkeys([*null.predictors, *full.predictors, "dispersion"]):
        (own, own_offset), (wider, wider_offset) = (_parts(frame, name, power) for frame in (null, full))
        gap = np.where(np.isclose(own_offset, wider_offset, 1e-12, 1e-12), 0.0, own_offset - wider_offset)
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
        elif name == "dispersion" and full.residual and larger.kinds[full.residual.syntax.kind].has_variances:
            if not spans([wider, np.eye(len(full.residual.places.points))[full.residual.slots]], [own, gap]):
                return "the larger model's variances do not hold the smaller's"
        elif not spans([wider], [own]):
            return f"the larger model's {name} terms do not span the smaller's"
        elif not spans([wider], [gap]):
            return "the offsets or variance weights differ"
        if name in null.predictors and not _holds(smaller, larger, name):
            return "the larger model's random terms do not hold the smaller's"
    if null.residual and not _holds_structure(null.residual, [full.residual] if full.residual else []):
        return "the larger model's residual covariance does not hold the smaller's"
    return None


def _holds(smaller: Specification, larger: Specification, name: str) -> bool:
    own, wider = smaller.frame.predictors[name], larger.frame.predictors.get(name)
    if wider is None:
        return not own.is_mixed
    structures = [*wider.structured, *filter(None, [larger.frame.residual if name == "mean" else None])]
    # Any correlated kind reaches a random intercept of its groups at a limit, or holds one; "us" holds slopes too.
    takes = lambda term, other: (
        nests(other.codes, term.codes) is not None
        and nests(term.codes, other.codes) is not None
        and (
            other.syntax.kind == "us"
            or (
                term.design.names == ("Intercept",)
                and (other.syntax.kind.startswith(("cs", "toep")) or other is not larger.frame.residual)
            )
        )
    )
    rest = [term for term in own.random if not any(takes(term, other) for other in structures)]
    is_known = lambda model: {group for group in model.known if any(term.group == group for term in own.random)}
    if is_known(smaller) != is_known(larger) and len(own.random) >= len(wider.random):
        return False
    return all(_holds_structure(term, structures, wider.random) for term in own.structured) and _covariance_nests(
        rest, wider.random
    )


def _holds_structure(own: StructuredTerm, others: Sequence[StructuredTerm], random: Sequence[RandomTerm] = ()) -> bool:
    kinds = (own.syntax.kind, *_WIDER_KINDS.get(own.syntax.kind, ("us",)))
    alike = [other for other in others if other.syntax.kind in kinds and np.array_equal(other.slots, own.slots)]
    alike += [other for other in random if other.design.rank == len(own.places.points)]  # type: ignore[misc]
    return any(np.array_equal(other.codes, own.codes) for other in alike)


def _has_free_means(frame: ModelFrame) -> bool:
    """Whether each kind of row has a mean of its own, which any link can give it."""
    mean = frame.mean
    values = np.sort(mean.fixed.matrix @ np.random.default_rng(0).standard_normal(mean.fixed.rank))
    return mean.offset is None and not mean.random and (np.diff(values) > 1e-9).sum() + 1 == mean.fixed.rank


def _parts(frame: ModelFrame, name: str, power: float) -> tuple[np.ndarray, np.ndarray]:
    """A predictor's design and offset. One that a model leaves out is a constant."""
    offset = np.zeros(frame.nrows)
    if name == "dispersion":
        offset += power * np.log(frame.columns.get("var_weights", 1.0))
    if (predictor := frame.predictors.get(name)) is None:
        return np.ones(frame.nrows), offset
    return predictor.fixed.matrix, offset + (0.0 if predictor.offset is None else predictor.offset)


def _covariance_nests(null: Sequence[RandomTerm], full: Sequence[RandomTerm]) -> bool:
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

    def components(term: RandomTerm) -> np.ndarray:
        (a, b), Z = np.tril_indices(term.design.rank), term.design.matrix
        products = Z[first][:, a] * Z[second][:, b] + Z[first][:, b] * Z[second][:, a]
        return products * (term.codes[first] == term.codes[second])[:, None]

    return spans(list(map(components, full)), list(map(components, null)))
