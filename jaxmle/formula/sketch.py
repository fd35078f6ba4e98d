"""A few random sums of a model's rows, which keep every linear relation among its columns and almost surely add none.

The weight of a row depends only on its position, so the sketches of two models can be compared however their rows
were cut into batches.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxmle.formula.curves import MAX_COLUMNS
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.coded import sums_by

_SUMS = MAX_COLUMNS + 48  # More than a design has columns, or it would span everything.


class Sketch:
    """Random weighted sums of the `nrows` rows seen so far. `sums` has them for each of a frame's `row_arrays`."""

    def __init__(self, process: int = 0) -> None:
        """Each `process` of a fit draws other weights, so that the sketches of their rows add up."""
        self.nrows = 0
        self.sums: dict[Hashable, Any] = {}
        self._rng = np.random.default_rng(process)

    @classmethod
    def of(cls, frame: ModelFrame) -> "Sketch":
        """The sketch of all a frame's rows. That of a stream was made while it was read."""
        if frame.batches:
            return frame.batches.sketch
        sketch = cls()
        sketch.add(frame)
        return sketch

    @classmethod
    def of_all(cls, by_process: Sequence["Sketch"]) -> "Sketch":
        """The sketch of the rows of all processes."""
        whole = cls()
        for sketch in by_process:
            whole.nrows += sketch.nrows
            whole.sums |= {key: whole.sums.get(key, 0.0) + sums for key, sums in sketch.sums.items()}
        return whole

    def add(self, frame: ModelFrame) -> None:
        """Add the next rows. Each goes into one of the sums, with a random weight."""
        weights, places = self._rng.uniform(-1, 1, frame.nrows), (self.nrows + np.arange(frame.nrows)) % _SUMS
        for key, values in row_arrays(frame).items():
            self.sums[key] = self.sums.get(key, 0.0) + sums_by(values, places, _SUMS, weights)
        self.nrows += frame.nrows


def row_arrays(frame: ModelFrame) -> dict[Hashable, Any]:
    """The arrays that decide which distributions a model can give its rows: designs, offsets and variances."""
    arrays: dict[Hashable, Any] = {"ones": np.ones(frame.nrows)}
    for name in frame.columns.keys() & {"var_weights", "known_variance"}:
        arrays[f"log {name}"] = np.log(frame.columns[name])
    for name, predictor in frame.predictors.items():
        arrays[name, "design"] = predictor.fixed.columns
        if predictor.offset is not None:
            arrays[name, "offset"] = predictor.offset
    return arrays
