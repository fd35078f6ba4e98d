"""The density's derivatives for several responses in one call on the host, with their rows laid end to end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.rows import Rows
from jaxmle.tracing.partials import Index


class StackedRows:
    """`rows` for `count` responses. Its arrays that are in `per_response` have a first axis of responses."""

    def __init__(self, rows: Rows, per_response: Sequence[np.ndarray], count: int) -> None:
        columns = [
            column.ravel() if any(column is each for each in per_response) else np.concatenate([column] * count)
            for column in rows.columns
        ]
        self._shape, self._rows = (count, rows.count), replace(rows, count=count * rows.count, columns=columns)

    def predictors(self, z: np.ndarray) -> list[np.ndarray]:
        """Without the effects, for coordinates with a row per response."""
        rows = self._rows
        parts = ((z[:, span.start : span.stop], X) for span, X in zip(rows.spans, rows.designs, strict=True))
        etas = [b if X is None else b @ X.T if X.ndim == 2 else np.einsum("mk,mnk->mn", b, X) for b, X in parts]
        return [eta if offset is None else eta + offset for eta, offset in zip(etas, rows.offsets, strict=True)]

    def derivatives(self, etas: Sequence[np.ndarray], wanted: Sequence[Index]) -> Derivatives:
        """Each in shape (responses, rows)."""
        found = self._rows.derivatives([np.broadcast_to(eta, self._shape).ravel() for eta in etas], wanted)
        return found.map(lambda values: values.reshape(self._shape))
