"""Why a linear mixed model has no maximum, in the user's variances."""

from typing import TYPE_CHECKING

import numpy as np

from jaxmle.results.errors import Diagnosis, FitError
from jaxmle.solver import status

if TYPE_CHECKING:
    from jaxmle.models.lmm.results import LmmFit

_ADVICE = {
    status.UNBOUNDED: "Here the terms leave {!r} no residual. If it is constant within groups, keep one row for each.",
    status.UNIDENTIFIED: (
        "Remove a random term that repeats a fixed one or another's groups, or a random slope of a variable that does "
        "not vary within its groups."
    ),
    status.MAX_STEPS: "Try a larger max_steps, or fewer random effects.",
    status.STALLED: "Try fewer random effects, or uncorrelated ones as in (x || g).",
}
_TOO_FAR_APART = (
    "The groups of {!r} differ by some {:.0e} residual standard deviations, which leaves too few digits. "
    "Make that factor a fixed effect, or fit the groups' means."
)
# Groups this many residual standard deviations apart can be why a climb stalls.
_FAR = 1e4


def explain_failure(fit: "LmmFit") -> FitError:
    solved, model = fit._solved, fit.model
    rows = model.reduction.layout.entries[0][solved.blamed[:-1]]
    names = [
        name
        for own, (_, span) in zip(fit._report.terms, model.term_spans, strict=True)
        if ((span.start <= rows) & (rows < span.stop)).any()
        for component in own.components()
        for name in component.names
    ]
    code, response = int(solved.status), model.frame.response_name
    names = ["sigma"] if code == status.UNBOUNDED else names + ["sigma"] * bool(solved.blamed[-1] or not names)
    advice = _ADVICE[code].format(response)
    with np.errstate(all="ignore"):
        ratio = np.linalg.norm(solved.maximum.root) / np.sqrt(solved.maximum.variance)
    if code == status.STALLED and ratio > _FAR:
        advice = _TOO_FAR_APART.format(response, ratio)
    cause = status.COLLAPSE if code == status.UNBOUNDED else status.UNKNOWN
    return FitError(fit, names, Diagnosis(code, cause, int(solved.steps)), advice)
