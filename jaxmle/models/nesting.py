"""Why one formula model is not a special case of another, where their frames show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.predictor import RandomTerm
from jaxmle.inference.nesting import MOST_ROWS, spans

_PAIRS = 4_000


def why_not_nested(null: ModelFrame, full: ModelFrame, same_link: bool, offsets: Any, power: float) -> str | None:
    """`offsets` are further differences in the mean's, and the dispersion goes as this `power` of `var_weights`."""
    if not same_link and not (_has_free_means(null) and full.mean.offset is None and not len(offsets)):
        return "the links differ"
    if "zero_inflation" in null.predictors.keys() - full.predictors.keys():
        return "only the smaller model has extra zeros"
    for name in dict.fromkeys([*null.predictors, *full.predictors, "dispersion"]):
        (own, own_offset), (wider, wider_offset) = (_parts(frame, name, power) for frame in (null, full))
        if not spans([wider], [own]):
            return f"the larger model's {name} terms do not span the smaller's"
        gap = np.where(np.isclose(own_offset, wider_offset, 1e-12, 1e-12), 0.0, own_offset - wider_offset)
        if not spans([wider], [gap[:, None] + np.transpose(offsets) if name == "mean" and len(offsets) else gap]):
            return "the offsets or variance weights differ"
    if not _covariance_nests(null.mean.random, full.mean.random):
        return "the larger model's random terms do not hold the smaller's"
    return None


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
    if not null:
        return True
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
