"""The density's derivatives for several responses or nodes in one call, with their rows laid end to end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmle.numerics.arrays import namespace
from jaxmle.numerics.coded import dense
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.rows import Rows
from jaxmle.tracing.partials import Index


class StackedRows:
    """The `rows` of `count` responses as one long table.

    The arrays of `rows` that are listed in `per_response` have a first axis of responses. The others are shared.
    """

    def __init__(self, rows: Rows, per_response: Sequence[np.ndarray], count: int) -> None:
        def laid_out(column: np.ndarray) -> np.ndarray:
            differs = any(column is array for array in per_response)
            return column.ravel() if differs else namespace(column).concatenate([column] * count)

        columns = [laid_out(column) for column in rows.columns]
        self._shape, self._rows = (count, rows.count), replace(rows, count=count * rows.count, columns=columns)

    def predictors(self, z: np.ndarray) -> list[np.ndarray]:
        """The linear predictors without the effects, at the coordinates `z` (responses, coordinates)."""
        rows, etas = self._rows, []
        for span, X, offset in zip(rows.spans, rows.designs, rows.offsets, strict=True):
            eta = z[:, span.start : span.stop]
            if X is not None:
                eta = eta @ X.T if X.ndim == 2 else np.einsum("mk,mnk->mn", eta, dense(X))
            etas.append(eta if offset is None else eta + offset)
        return etas

    def derivatives(self, etas: Sequence[np.ndarray], wanted: Sequence[Index]) -> Derivatives:
        """The `wanted` derivatives of the log-density at these predictors, each in shape (responses, rows)."""
        flat = self._rows.derivatives([namespace(eta).broadcast_to(eta, self._shape).ravel() for eta in etas], wanted)
        return flat.map(lambda values: values.reshape(self._shape))
