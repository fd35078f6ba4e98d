"""What tells whether two regressions are fits to the same data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.inference.nesting import spans
from jaxmle.inference.record import DataIdentity, Mark, mark
from jaxmle.regression.maximum import Responses
from jaxmle.regression.specification import Specification


def identity_of(model: Specification, responses: Responses, reml: Sequence[str]) -> DataIdentity:
    """Fingerprints of a fit's responses and weights, and of the designs that REML integrates out.

    `reml` names the predictors of those designs. A stream's columns were hashed as they were read.
    """
    frame = model.frame
    batches, read = frame.batches, getattr(model.response, "read", None)

    def marked(name: str, values: np.ndarray) -> Mark:
        return Mark((batches.nrows,), batches.column_hashes[name]) if batches else mark(values)

    if read:
        arrays = {name: mark(values) for name, values in read.items()}
    else:
        arrays = {"the response": marked("response", np.squeeze(np.asarray(responses.values)))}
    arrays |= {
        name: marked(name, frame.columns[name]) for name in ("trials", "upper", "entry") if name in frame.columns
    }
    is_censored = False if model.response.is_ready_made else None
    if "upper" in frame.columns:
        is_censored = batches.is_censored if batches else bool((frame.columns["upper"] != frame.response).any())
    designs = [(frame.predictors[name].fixed, model.column_values(name, model.fix)) for name in reml]
    integrated = tuple(
        (mark(design.matrix), design.log_det, *(mark(part.codes) for part in design.indicators), *held)
        for design, held in designs
        if design.rank
    )
    return DataIdentity(
        arrays,
        (marked("freq_weights", frame.columns["freq_weights"]),) if "freq_weights" in frame.columns else (),
        integrated or None,
        model.response.discrete if model.response.is_ready_made else None,
        is_censored,
    )


def reads_all(full: Any, null: Any) -> bool:
    """Whether each column that `null`'s hand-written likelihood reads is also read by `full`'s, or in its formulas."""
    known, designs = set(map(mark, full.response.read.values())), full.frame.predictors.values()
    lacking = [values for values in null.response.read.values() if mark(values) not in known]
    return not lacking or spans([predictor.fixed.matrix for predictor in designs], lacking)
