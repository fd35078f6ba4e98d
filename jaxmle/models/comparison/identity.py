"""What tells whether two regressions are fits to the same data."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmle.inference.nesting import SUMS, spans
from jaxmle.inference.record import DataIdentity, Mark, mark
from jaxmle.numerics.coded import Coded, Matrix
from jaxmle.regression.maximum import Responses
from jaxmle.regression.response import Density
from jaxmle.regression.specification import Specification
from jaxmle.solver.mode import scrambled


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
    risk_sets = None
    if model.response.has_baseline:
        strata = pd.factorize(frame.columns.get("strata", np.zeros(frame.nrows)))[0]
        risk_sets = mark(np.stack(np.broadcast_arrays(strata, frame.columns.get("entry", -np.inf))))
    is_censored = False if model.response.is_ready_made else None
    if "upper" in frame.columns:
        is_censored = batches.is_censored if batches else bool((frame.columns["upper"] != frame.response).any())
    designs = [(frame.predictors[name].fixed, model.column_values(name, model.fix)) for name in reml]
    integrated = tuple(
        (mark(_told_apart(design.columns)), design.log_det, *(mark(part.codes) for part in design.indicators), *held)
        for design, held in designs
        if design.rank
    )
    return DataIdentity(
        arrays,
        (marked("freq_weights", frame.columns["freq_weights"]),) if "freq_weights" in frame.columns else (),
        integrated or None,
        model.response.discrete if model.response.is_ready_made else None,
        is_censored,
        risk_sets=risk_sets,
    )


def _told_apart(design: Matrix) -> np.ndarray:
    """An array that differs between designs: a coded one's product with a vector of no pattern, or else the design."""
    return design @ scrambled(design.shape[1]) if isinstance(design, Coded) else design


def reads_all(full: Any, null: Any) -> bool:
    """Whether each column that `null`'s hand-written likelihood reads is also read by `full`'s, or in its formulas."""
    known, designs = set(map(mark, full.response.read.values())), full.frame.predictors.values()
    lacking = [values for values in null.response.read.values() if mark(values) not in known]
    return not lacking or spans([predictor.fixed.matrix for predictor in designs], lacking)


def transforms_differently(full: Any, null: Any) -> bool:
    """Whether two hand-written likelihoods add or subtract other forms of one column, such as y and log y.

    A difference that the designs of `full` can make up for does not count.
    """
    designs = [predictor.fixed for predictor in full.frame.predictors.values()]
    if any(design.wide for design in designs):
        return False
    ours, theirs = _added_forms(null), _added_forms(full)
    basis = [np.ones(full.frame.nrows), *(design.matrix for design in designs)]
    for column in ours.keys() & theirs.keys():
        form, other = ours[column], theirs[column]
        if np.isfinite([form, other]).all() and not any(
            np.allclose(form, same, 1e-10, 0) or spans(basis, [form - same]) for same in (other, -other)
        ):
            return True
    return False


def _added_forms(model: Any) -> dict[Mark, np.ndarray]:
    """For each column that meets the parameters just once, and in a sum, the function of it alone that does so."""
    density, forms = model.response.function, dict[Mark, np.ndarray]()
    if not isinstance(density, Density):
        return forms
    program = density.program
    first = program.arity - len(density.columns) - len(density.shared)
    moving = program.downstream(range(first))
    for slot, name in enumerate(density.columns, first):
        reached, others = program.downstream([slot]), program.downstream(set(range(program.arity)) - {slot})
        uses = [
            (op, k)
            for op in program.ops
            if op.outputs[0] in moving
            for k in op.inputs
            if k in reached and k not in moving
        ]
        if len(uses) != 1 or name not in model.frame.columns:
            continue
        ((op, value),), column = uses, model.frame.columns[name]
        if op.name in SUMS and value not in others and column.ndim == 1 and program.slots[value].shape in ((), (1,)):
            forms[mark(column)] = np.ravel(jax.vmap(program.part([slot], [value]).run)([column])[0]).astype(float)
    return forms
