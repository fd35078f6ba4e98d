"""Which predictors get the barrier of `limits.py`, and the limits that a fit with those barriers has reached."""

import numpy as np

from jaxmle.regression.general.limits import BarrierRows, Limits, barrier_weights
from jaxmle.regression.maximum import Responses
from jaxmle.regression.specification import Specification
from jaxmle.solver import status
from jaxmle.solver.solution import Solution
from jaxmle.tracing.rowwise import rowwise


def barriers_of(model: Specification, gap: float) -> dict[str, np.ndarray]:
    """The rows' weights in the barrier of each predictor that can reach a limit. Each stops short of it by `gap`."""
    frame = model.frame
    return {
        name: barrier_weights(predictor.fixed.matrix, frame.columns.get("freq_weights", 1.0), gap)
        for name, predictor in frame.predictors.items()
        if model.response.has_limit(name, frame.is_mixed) and name not in model.constants and predictor.fixed.width
    }


def response_spread(model: Specification, y: np.ndarray) -> np.ndarray:
    """The spread (responses, 1) of each response, against which a barrier measures sigma."""
    spread = np.where(np.isfinite(y), y, 0).std(-1, keepdims=True)
    return np.where((spread > 0) & (not model.response.is_log_linear), spread, 1.0)


def with_limits(
    model: Specification, barriers: dict[str, np.ndarray], maximum: Solution, responses: Responses
) -> Solution:
    """The `maximum`, with a record of the directions in which its coefficients run to a limit."""
    if not barriers:
        return maximum
    predictors, unit = [], response_spread(model, np.asarray(responses.values))
    counts = model.frame.columns.get("freq_weights", 1.0)
    for name, weights in barriers.items():
        predictor, span = model.frame.predictors[name], model.spans.coefficients[name]
        X = predictor.fixed.matrix
        eta = maximum.z[:, span] @ X.T + (0.0 if predictor.offset is None else predictor.offset)
        depth, rate = rowwise(type(model.response).depth, model.response, name)(eta, unit)
        predictors.append(BarrierRows(slice(span.start, span.stop), X, weights * counts, depth, rate))
    limits = Limits.find(maximum.root @ maximum.root.mT, predictors)
    is_held = limits.axes.any((1, 2)) & (maximum.status == status.INTERIOR)
    code = np.where(is_held, status.BOUNDARY, maximum.status)
    return maximum._replace(
        root=limits.others @ maximum.root, loglik=maximum.loglik + limits.gain, status=code, limits=limits
    )
