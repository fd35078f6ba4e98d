"""Check by arithmetic what `tracing.rows` proves: that a log-likelihood is the same when its rows are split.

Some rows are evaluated in one piece, and again in another order by the program that the fit used. Those are all the
rows if they take little memory, and otherwise a sample from all over the data.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.terms import Terms
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import widen
from jaxmle.running.problem import Problem
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.rows import CHANGES_WHEN_SPLIT, InteractionError
from jaxmle.tracing.substitutes import apply

# The most numbers in one array of an unsplit evaluation, and the rows that stand for data that would pass that.
MOST_UNSPLIT, SAMPLED_ROWS = 2**18, 251
# Mixed rows show in the leading digits. Sums taken in another order, or in float32, differ in the last ones.
TOLERANCE = 1e-5


def unsplit_length(traced: Traced, count: int) -> int:
    """How many of `count` rows to evaluate in one piece. A single row is repeated."""
    return max(2, count if count * traced.row_width <= MOST_UNSPLIT else min(count, SAMPLED_ROWS))


def spread_rows(count: int, length: int) -> np.ndarray:
    """`length` of `count` rows, evenly spaced."""
    return np.arange(length) * count // length


def _values(terms: Terms, z: Array, inputs: Sequence[Array]) -> Array:
    return terms.program.run([*terms.pieces(z), *inputs], apply)[0]


@np.errstate(all="ignore")
def checked_values(
    unsplit: Traced, split: Traced, settings: Sequence[Setting], arrays: dict[int, Array], z: np.ndarray
) -> np.ndarray:
    """The log-likelihood of each row at the coordinates `z`. Raises `InteractionError` unless both traces agree on it.

    `arrays` are the data's, by their numbers, with as many rows as `unsplit` has. `split` may have any other number.
    """

    def by_row(traced: Traced, z: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        data = {
            k: np.asarray(arrays[k], traced.types[k].dtype)[rows] if traced.has_rows[k] else widen(arrays[k])
            for k in traced.data_used
        }
        values = compiled(_values, traced.terms)(z, traced.inputs(settings, data))
        values = np.moveaxis(values, traced.output_axis, 0)
        return values.reshape(len(values), -1).sum(1)

    length, count = split.rows or 1, unsplit.rows or 1
    drawn = np.random.default_rng(0).integers(count, size=(math.ceil(4 / length), length))
    whole = by_row(unsplit, z, slice(None))
    expected, found = whole[drawn.ravel()], np.concatenate([by_row(split, z, rows) for rows in drawn])
    if not np.allclose(found, expected, TOLERANCE, TOLERANCE, equal_nan=True):
        # A formula that cancels is noisy by itself, which a change in the parameters' last digits shows.
        noise = np.nanmax(abs(by_row(unsplit, z * (1 + 1e-14), slice(None)) - whole), initial=0)
        if not np.allclose(found, expected, TOLERANCE, TOLERANCE + 100 * noise, equal_nan=True):
            raise InteractionError(CHANGES_WHEN_SPLIT)
    return whole


@np.errstate(all="ignore")
def is_total_of(values: np.ndarray, weights: Array | None, total: Array) -> bool:
    """Whether `total` is the sum of the rows' values, in which a row of no weight counts for nothing."""
    if weights is not None:
        values = (values * weights)[weights > 0]
    return bool(abs(values.sum() - total) <= TOLERANCE * (1 + abs(values).sum() / math.sqrt(len(values))))


def require_same_by_row(problem: Problem, single: Traced, predictors: Sequence[int]) -> None:
    """Check the trace of one row against the problem's. `predictors` are the numbers of their arrays in the data.

    They and the parameters are first moved off their starts, since a zero hides whatever it multiplies.
    """
    traced, rng = problem.traced, np.random.default_rng(0)
    count = traced.rows or 1
    rows = spread_rows(count, unsplit_length(traced, count))
    arrays = {
        k: problem.data.arrays[k][rows] if traced.has_rows[k] else problem.data.arrays[k] for k in traced.data_used
    }
    arrays |= {k: arrays[k] + rng.uniform(0.05, 0.15, len(rows)) for k in predictors if k in arrays}
    z = problem.starts[0] + rng.uniform(0.05, 0.15, len(problem.starts[0]))
    try:
        checked_values(problem.likelihood.resize(traced, len(rows)), single, problem.settings, arrays, z)
    except InteractionError as error:
        raise ValueError(f"predictor() needs rows that do not interact, but in loglik {error}.") from None
