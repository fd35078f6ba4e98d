"""Why a regression has no maximum, in the user's coefficients and with the remedies that a regression has."""

import numpy as np

from jaxmle.formula.frame import ModelFrame, coefficient_name
from jaxmle.models.glm.response import Response
from jaxmle.results.errors import FitError
from jaxmle.solver.status import Status


def blame(frame: ModelFrame, response: Response, error: FitError) -> tuple[list[str], str]:
    """The names at fault, and what to try."""
    blamed = {name.partition("[")[0] for name in error.parameters}
    names = [
        coefficient_name(name, column)
        for name, predictor in frame.predictors.items()
        if name in blamed
        for column in predictor.fixed.moved_by(np.atleast_1d(error.direction[name]))
    ]
    return names + [name for name in response.scalars if name in blamed], _advice(response, error.fit.status, blamed)


def _advice(response: Response, status: Status, blamed: set[str]) -> str:
    if status == Status.MAX_STEPS:
        return "Try a larger max_steps."
    if status == Status.STALLED and response.restricts_predictor:
        return f"The {response.family.link.name} link drives the predictor of some rows to zero: try the log link."
    if "zero_inflation" in blamed:
        return "Some rows may not tell extra zeros from a low mean. Try fewer terms in zero_inflation, or '~ 1'."
    if "dispersion" in blamed:
        return "The mean may reproduce some rows exactly. Try fewer terms in dispersion, or none."
    if status == Status.UNBOUNDED and response.takes_firth:
        return "Try fit(firth=True), or drop those terms or merge their levels."
    return "Check the response for constant or repeated values, and try fewer terms or merged levels."


def explain_bad_start(frame: ModelFrame, response: Response) -> str | None:
    """Only an offset, or a link that restricts the predictor, can make the start unusable."""
    link = response.family.link.name
    if offsets := [predictor.offset for predictor in frame.predictors.values() if predictor.offset is not None]:
        low, high = np.min(offsets), np.max(offsets)
        return (
            f"The log-likelihood is not finite at the start, with an offset from {low:g} to {high:g}. "
            f"An offset is on the scale of the link ({link}); under a log link an exposure is offset(log(exposure))."
        )
    if response.restricts_predictor:
        return f"No start gives every row a valid mean under the {link} link. Try an intercept, or the log link."
    return None
