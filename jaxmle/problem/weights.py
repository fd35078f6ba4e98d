"""Frequency weights: a row counts as often as its weight says."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.problem.data import as_numbers, column_of
from jaxmle.problem.labels import index_of, require_same_order


def read_weights(weights: Any, data: Any) -> Array:
    """The option `freq_weights`, which is an array or the name of a column of `data`, as numbers."""
    require_same_order("freq_weights", weights, index_of(data))
    return as_numbers("freq_weights", column_of(data, weights) if isinstance(weights, str) else weights)


def require_weights(weights: Array, rows: int | None) -> None:
    """Refuse weights that are not one finite, non-negative number for each row. Traced ones need only the shape."""
    if weights.shape != (rows,):
        raise ValueError(
            f"freq_weights must have one value for each of the {rows} rows, but has shape {weights.shape}."
        )
    if not is_traced(weights) and not (is_valid := is_weight(np.asarray(weights))).all():
        row = int(np.argmin(is_valid))
        raise ValueError(f"freq_weights must be finite and not negative, but is {weights[row]} in row {row}.")


def is_weight(weights: Array) -> Array:
    return (weights >= 0) & (weights < np.inf)


def replace_weightless(arrays: Sequence[Array], weights: Array) -> list[Array]:
    """Overwrite rows of weight zero with a row that counts, so that what they hold cannot give 0 × NaN.

    The last axis of `weights` runs over rows, and the arrays begin with the axes of `weights`.
    """
    xp = namespace(arrays, weights)
    if xp is np and weights.all():
        return list(arrays)
    source = xp.where(weights > 0, xp.arange(weights.shape[-1]), weights.argmax(-1, keepdims=True))
    return [
        xp.take_along_axis(a, source.reshape(*source.shape, *[1] * (a.ndim - source.ndim)), source.ndim - 1)
        for a in arrays
    ]
