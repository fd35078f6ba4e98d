"""Check by arithmetic what `tracing.rows` proves: that a log-likelihood is the same when its rows are split.

Some rows are evaluated in one piece, and again in another order by the program that the fit used. Those are all the
rows if they take little memory, and otherwise a sample from all over the data.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Traced
from jaxmle.objective.terms import Terms
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import widen
from jaxmle.running.problem import Problem
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.rows import CHANGES_WHEN_SPLIT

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


@immutable()
class Unsplit:
    """A log-likelihood at the coordinates `z`, on rows that `traced` takes in one piece.

    `arrays` are the data's, by their numbers.
    """

    traced: Traced
    settings: Sequence[Setting]
    arrays: dict[int, Array]
    z: np.ndarray

    @np.errstate(all="ignore")
    def agrees_with(self, split: Traced) -> bool:
        """Whether a trace at another number of rows gives the same values to rows in another order."""
        length = split.rows or 1
        drawn = np.random.default_rng(0).integers(len(self._values), size=(math.ceil(4 / length), length))
        split_values = np.concatenate([self._by_row(split, self.z, rows) for rows in drawn])
        is_within = partial(np.allclose, split_values, self._values[drawn.ravel()], TOLERANCE, equal_nan=True)
        return is_within(TOLERANCE) or is_within(TOLERANCE + self._noise)

    @np.errstate(all="ignore")
    def adds_up_to(self, total: Numeric, weights: Array | None) -> bool:
        """Whether `total` is the sum of the rows' values, in which a row of no weight counts for nothing."""
        weights = np.ones(len(self._values)) if weights is None else weights
        terms = (self._values * weights)[weights > 0]
        gap, allowed = abs(terms.sum() - total), TOLERANCE * (1 + abs(terms).sum() / 10)
        return bool(gap <= allowed or gap <= allowed + self._noise * weights.sum())

    @cached_property
    def _values(self) -> np.ndarray:
        return self._by_row(self.traced, self.z, slice(None))

    @cached_property
    def _noise(self) -> float:
        """A bound on a row's rounding error where a formula cancels, which moving the parameters' last digits shows."""
        moved = (self._by_row(self.traced, self.z * (1 + step), slice(None)) for step in (1e-14, -1e-13))
        return 100 * max(np.nan_to_num(abs(values - self._values), posinf=0).max() for values in moved)

    def _by_row(self, traced: Traced, z: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """The log-likelihood of each of the chosen rows, by the program of `traced`."""
        data = {k: widen(self.arrays[k][rows] if traced.has_rows[k] else self.arrays[k]) for k in traced.data_used}
        # A stream's first batch may hold integers where later ones hold fractions.
        data |= {k: np.asarray(data[k], traced.types[k].dtype) for k in traced.row_arrays}
        values = compiled(Terms.output, traced.terms)(z, traced.inputs(self.settings, data))
        values = np.moveaxis(values, traced.output_axis or 0, 0)
        return values.reshape(len(values), -1).sum(1)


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
    if not Unsplit(problem.likelihood.resize(traced, len(rows)), problem.settings, arrays, z).agrees_with(single):
        raise ValueError(f"predictor() needs rows that do not interact, but in loglik {CHANGES_WHEN_SPLIT}.")
