"""Weights on the rows of a log-likelihood.

A frequency weight says how often a row counts. A sampling weight says how many of the population it stands for. Scaled
to a mean of 1, it enters the fit as a frequency does, and only the sandwich tells them apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.problem.data import as_numbers, column_of
from jaxmle.problem.datasets import Groups
from jaxmle.problem.labels import index_of, require_same_order

NO_SAMPLED_GROUPS = (
    "sampling_weights do not go with effects that rows share: those would need a weight for each stage of sampling, "
    "and the estimates would depend on how the stages are scaled. Fit without them, and use robust(cluster=)."
)
NO_SAMPLED_STREAM = "sampling_weights and their design need every row at once, which a stream cannot give."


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


def either_weights(freq_weights: Any, sampling_weights: Any) -> tuple[Any, bool]:
    """Whichever option was given, and whether that was `sampling_weights`."""
    if freq_weights is not None and sampling_weights is not None:
        raise ValueError("Give freq_weights or sampling_weights, not both. A survey's rows are each one observation.")
    return (freq_weights, False) if sampling_weights is None else (sampling_weights, True)


@contextmanager
def naming_the_weights(is_sampled: bool) -> Iterator[None]:
    """Sampling weights pass through the checks of frequencies, whose errors must then name the user's option."""
    try:
        yield
    except ValueError as error:
        if is_sampled and error.args:
            error.args = (str(error).replace("freq_weights", "sampling_weights"),)
        raise


def read_sampling_weights(weights: Any, data: Any, column: Callable[[Any, str], Any] = column_of) -> np.ndarray:
    """The option `sampling_weights` as numbers. `column(data, name)` reads a column that it names."""
    require_same_order("sampling_weights", weights, index_of(data))
    values = np.asarray(as_numbers("sampling_weights", column(data, weights) if isinstance(weights, str) else weights))
    if not values.ndim:
        raise ValueError(f"sampling_weights must be a column's name or have a value for each row, not {weights!r}.")
    if not (is_valid := is_weight(values)).all():
        place = np.unravel_index(is_valid.argmin(), values.shape)
        what = f"{weights!r} is" if isinstance(weights, str) else "one is"
        raise ValueError(
            f"sampling_weights must be finite and not negative, but {what} "
            f"{'missing' if np.isnan(values[place]) else values[place]} in row {', '.join(map(str, place))}."
        )
    if values.size and not values.any():
        raise ValueError("The data are empty: all sampling_weights are zero.")
    return values.astype(float, copy=False)


def with_unit_mean(weights: np.ndarray, groups: Groups | None = None) -> np.ndarray:
    """Scale the weights so that those above zero have a mean of 1: along the last axis, or within each group."""
    weights = weights / weights.max(-1, keepdims=True, initial=np.finfo(float).tiny)
    if groups is None:
        return weights * ((weights > 0).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True).clip(1))
    ordered, scaled = weights[groups.order], np.empty_like(weights)
    counts, totals = (np.add.reduceat(values, groups.firsts) for values in (1.0 * (ordered > 0), ordered))
    scaled[groups.order] = ordered * np.repeat(counts / np.where(totals > 0, totals, 1), groups.sizes)
    return scaled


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
