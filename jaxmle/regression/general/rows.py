"""The log-density of a regression's rows, as the `Rows` that its objectives differentiate.

The density's arguments are its *directions*: each predictor, then any two thresholds, then each scalar parameter.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.objective.rows import Rows
from jaxmle.policy import policy
from jaxmle.regression.general.barriers import response_spread
from jaxmle.regression.integrals.laplace import higher_derivatives
from jaxmle.regression.maximum import Responses
from jaxmle.regression.response import barrier_column
from jaxmle.regression.specification import Specification


def density_rows(
    model: Specification, reml: tuple[str, ...], responses: Responses, barriers: dict[str, np.ndarray]
) -> tuple[Rows, list[np.ndarray], np.ndarray]:
    """Build the rows' log-density for a batch of responses, as a function of all the coordinates.

    `reml` names the predictors whose coefficients are integrated out, and `barriers` are those of `barriers_of`.
    Also returns those of the rows' arrays that have a row per response, and which responses are valid.
    """
    frame, y = model.frame, np.asarray(responses.values)
    is_valid = np.asarray(model.response.is_valid(frame, y).all(-1))
    y = y if is_valid.all() else np.where(is_valid[:, None], y, np.nan)
    columns = model.response.columns(frame, y) | {barrier_column(k): v for k, v in barriers.items()}
    if barriers:
        columns["unit"] = response_spread(model, y) + np.zeros(frame.nrows)
    weights = frame.columns.get("freq_weights") if responses.weights is None else responses.weights
    if weights is not None:
        columns["freq_weights"] = weights
    # Codes cannot be traced, which a small model with effects and a kinked one may be.
    may_count = not (reml or model.response.is_kinked) and (
        not model.effects or (model.is_unstructured and frame.nrows >= policy().most_traced_laplace)
    )
    fixed = [predictor.fixed for predictor in frame.predictors.values()]
    designs: list[Any] = [design.for_products if may_count else design.matrix for design in fixed]
    offsets = [predictor.offset for predictor in frame.predictors.values()]
    common = frame.columns.keys() - {"freq_weights"}
    per_response = [values for name, values in columns.items() if values.ndim > 1 and name not in common]
    if responses.offsets is not None:
        per_response.append(responses.offsets + (0.0 if offsets[0] is None else offsets[0]))
        offsets[0] = per_response[-1]
    names, spans = tuple(frame.predictors), tuple(model.spans.coefficients.values())
    if count := model.response.thresholds:  # Two more directions pick the thresholds on each side of a row's level.
        picks = [1.0 * (y[..., None] == np.arange(first, first + count)) for first in (2, 1)]
        names += ("lower", "upper")
        spans += (model.spans.thresholds,) * 2
        designs += picks
        per_response += picks
    spans += tuple(range(k, k + 1) for k in model.spans.scalars)
    designs += [None] * (len(spans) - len(designs))
    offsets += [None] * (len(spans) - len(offsets))
    program, read, shared = model.response.density(names, tuple(columns))
    random = sorted(
        {k for term in model.effects for k in term.directions} | {k for k, name in enumerate(names) if name in reml}
    )
    random = random and sorted({*random, *(term.direction for term in model.terms)})
    higher = higher_derivatives(len(spans), random)
    rows = Rows(program, spans, frame.nrows, designs, offsets, [columns[name] for name in read], shared, higher)
    return rows, per_response, is_valid


def with_coefficients_as_offsets(
    model: Specification, reml: tuple[str, ...], rows: Rows, lead: np.ndarray, places: np.ndarray
) -> tuple[Rows, list[np.ndarray]]:
    """The `rows` with the coefficients of the predictors `reml` held at `lead` (responses, coefficients).

    `places` has the new position of each coordinate that is left. Also returns the new offsets, (responses, rows).
    """
    spans, designs, offsets = list(rows.spans), list(rows.designs), list(rows.offsets)
    first, new = 0, []
    for name in reml:
        k, X = list(model.frame.predictors).index(name), model.frame.predictors[name].fixed.matrix
        offset = offsets[k]
        new.append(lead[:, first : first + X.shape[1]] @ X.T + (0.0 if offset is None else offset))
        spans[k], designs[k], offsets[k], first = range(0), X[:, :0], new[-1], first + X.shape[1]
    spans = [range(places[span.start], places[span.start] + len(span)) if span else range(0) for span in spans]
    return replace(rows, spans=tuple(spans), designs=designs, offsets=offsets), new
