"""Where the fit of a regression of any density starts. Arrays have a first axis of responses."""

import numpy as np

from jaxmle.numerics.arrays import Numeric
from jaxmle.numerics.coded import weighted_cross
from jaxmle.objective.rows import Derivatives, Rows
from jaxmle.policy import policy
from jaxmle.regression.general.sampling import weighted_sample
from jaxmle.regression.linear.moments import FLOOR
from jaxmle.regression.maximum import Responses
from jaxmle.regression.specification import Specification

# On the scale of a log or a logit, the largest standard deviation to start from.
LARGEST_START = 1.2


def coefficient_start(model: Specification, rows: Rows, responses: Responses) -> np.ndarray:
    """Start the coefficients, thresholds and scalars by the response's rule, on a sample of the rows."""
    frame, count = model.frame, len(responses.values)
    size = max(policy().start_rows, 20 * frame.mean.fixed.width)
    sample, weights = weighted_sample([predictor.fixed.for_products for predictor in frame.predictors.values()], size)
    columns = model.response.columns(frame, np.asarray(responses.values))
    d = {name: values[..., sample] for name, values in columns.items() if name in ("y", "trials")}
    z = np.zeros((count, model.spans.size))
    for name in sorted(frame.columns.keys() & {"trials", "freq_weights", "var_weights"}):
        weights = weights * frame.columns[name][sample]

    def project(name: str, target: Numeric) -> np.ndarray:
        """Set a predictor's coefficients in z by least squares on `target`, and return its fitted values.

        The normal equations suffice, since the design is near orthonormal. A column that the sample lacks gets 0.
        """
        k = list(frame.predictors).index(name)
        X = frame.predictors[name].fixed.for_products[sample]
        offset = 0.0 if rows.offsets[k] is None else np.asarray(rows.offsets[k])[..., sample]
        shares = weights / weights.sum()
        gram = weighted_cross(X, shares, X) + 1e-13 * np.eye(X.shape[1])
        coef = np.linalg.solve(gram, (((target - offset) * shares) @ X).T).T
        z[:, model.spans.coefficients[name]] = coef
        return coef @ X.T + offset

    starts, (layout, settings) = model.response.start(d, weights, project), model.response.layout
    z[:, model.spans.thresholds] = starts.get("thresholds", 0.0)
    if model.spans.scalars:
        pairs = zip(layout.entries, settings, strict=True)
        z[:, model.spans.scalars] = layout.start([s._replace(start=starts.get(e.name, s.start)) for e, s in pairs])
    return z


def variance_start(
    model: Specification, z: np.ndarray, derivatives: Derivatives, nrows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Start the variances from the spread of the levels' scores. Returns a copy of z, and the axes.

    `derivatives` are the first two of the rows' log-densities at z, with the effects at zero. The unit of an axis is
    the error with which one row measures its predictor.
    """
    z, shape = z.copy(), (len(z), nrows)
    is_bounded = model.response.is_ready_made and model.response.link.name in ("log", "logit", "probit", "cloglog")
    units = [np.zeros((0, len(z)))]
    for term, placement in model.placed[: len(model.effects)]:
        directions = np.array(term.directions)[:, None]
        # Where the effects add to several predictors, these have a further first axis of effects.
        scores, curvatures = (
            np.nan_to_num([derivatives.get((k,) * order, 0.0) + np.zeros(shape) for k in term.directions])
            for order in (1, 2)
        )
        if len(directions) == 1:
            scores, curvatures = scores[0], curvatures[0]
        weights = np.where(curvatures.mean(-1, keepdims=True) < 0, abs(curvatures), scores**2)
        unit = np.where(weights.any(-1), weights.mean(-1), 1.0) ** -0.5
        total, information = term.level_scores(scores, weights)
        damped = (information + information.mean(-1, keepdims=True) / 2 + 1e-300) ** -2
        variance = ((total**2 - information) * damped).sum(-1) / (information**2 * damped).sum(-1)
        siblings = sum(np.isin(directions, other.directions) for other in model.effects)
        variance = np.fmax(variance / siblings**0.5, 10 * FLOOR * unit**2 * min(1, total.shape[-1] / nrows))
        is_capped = is_bounded | ((directions > 0) & model.response.is_ready_made)
        variance = np.where(is_capped, np.minimum(variance, LARGEST_START**2 / len(variance)), variance)
        z[:, placement.span] = term.informed_start(variance, unit, scores, weights)
        units += [np.broadcast_to(unit, variance.shape)] * term.is_unstructured
    return z, model.axes(np.tile(np.eye(model.triangles.size), (len(z), 1, 1)), np.concatenate(units).T)
