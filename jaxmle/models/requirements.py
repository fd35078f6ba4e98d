"""What a ready-made regression asks of its response and its terms, with errors that name the cause."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.table import InputTable
from jaxmle.problem.weights import (
    NO_SAMPLED_GROUPS,
    either_weights,
    naming_the_weights,
    read_sampling_weights,
    with_unit_mean,
)
from jaxmle.regression.response import FamilyResponse
from jaxmle.regression.specification import Specification

# The options that may have a value for each row.
BY_ROW = ("trials", "freq_weights", "sampling_weights", "var_weights", "known_variance")


def require_named(options: Mapping[str, Any]) -> None:
    """Refuse to refit to other data if an option was an array by row. A named column comes along with the new rows."""
    for name in BY_ROW:
        if np.ndim(options.get(name, 0)):
            raise ValueError(
                f"{name} was an array, which belongs to the old rows. To refit to other data, name a column."
            )


def frame_with_weights(
    build: Callable[..., ModelFrame], data: Any, columns: Mapping[str, Any], sampling_weights: Any
) -> ModelFrame:
    """`build(columns=)` with these side `columns`, among which any sampling weights take the frequencies' place."""
    weights, is_sampled = either_weights(columns.get("freq_weights"), sampling_weights)
    if not is_sampled:
        return build(columns=columns)
    table = InputTable(data)
    values = read_sampling_weights(weights, data, lambda _, name: table.values(name))
    with naming_the_weights(True):
        frame = build(columns={**columns, "freq_weights": weights if isinstance(weights, str) else values})
    if any(predictor.syntax.random or predictor.syntax.structured for predictor in frame.predictors.values()):
        raise ValueError(NO_SAMPLED_GROUPS)
    notes = tuple(note.replace("freq_weights", "sampling_weights") for note in frame.notes)
    frame = frame.with_columns(freq_weights=with_unit_mean(frame.columns["freq_weights"]))
    return replace(frame, is_sampled=True, notes=notes)


def require_usable_response(model: Specification) -> ModelFrame:
    """Check the response, trials and weights against the family, and return the frame with proportions as counts."""
    frame, response = model.frame, model.response
    if not isinstance(response, FamilyResponse):
        return frame
    family, y, trials, rows = response.family, frame.response, frame.columns.get("trials"), np.flatnonzero(frame.kept)
    if "var_weights" in frame.columns and not family.takes_var_weights:
        raise ValueError(
            f"var_weights divide a free residual variance, which the {response.name} family lacks. "
            "Use freq_weights for repeated rows, an offset for exposure, trials for binomial counts, or a quasi family "
            "for rates and fractions."
        )
    dispersion = frame.predictors.get("dispersion")
    if dispersion and dispersion.is_empty:
        raise ValueError(
            f"dispersion='~ 0' asks for no residual variation, which jaxmle does not fit. For one {family.extra[0]} in "
            "all rows, leave dispersion out; for correlated residuals alone, use residual= in lmm; for a known one, "
            "write '~ 0 + offset(log(known))'."
        )
    if trials is not None and not family.takes_trials:
        raise ValueError(f"trials are for the binomial family, not {response.name}. For exposure, use an offset.")
    if trials is not None and not family.is_quasi and (trials % 1).any():
        row = np.flatnonzero(trials % 1)[0]
        raise ValueError(f"trials must be whole, but are {trials[row]:g} in row {rows[row]}.")
    if "upper" in frame.columns:
        if model.is_linear or family.support.has_zeros or family.is_quasi or response.zeros:
            raise ValueError(f"{frame.response_name} needs glm or glmm with a continuous family, and no extra zeros.")
        response.sample_of(frame).check(family.names[0], rows)
    elif y is not None:
        if (
            trials is not None
            and (y % 1).any()
            and y.min() >= 0
            and y.max() <= 1
            and "cbind" not in frame.response_name
        ):
            # Fractions can only be proportions, which a table may have rounded.
            counts = y * trials if family.is_quasi else np.round(y * trials)
            if (is_off := abs(counts - y * trials) > np.minimum(0.005 * trials, 0.2) + 1e-9).any():
                row = is_off.argmax()
                raise ValueError(
                    f"The response {frame.response_name!r} is {y[row]:g} in row {rows[row]}, which is neither a "
                    f"count nor a proportion of {trials[row]:g} trials. For any fraction, use quasi_binomial."
                )
            y, note = counts, "The response is read as a proportion of the trials."
            frame = replace(frame, response=counts, notes=(*frame.notes, note))
        if response.is_truncated and not y.all():
            raise ValueError(
                f"hurdle='~ 0' fits a response without zeros, but {frame.response_name!r} is 0 in row "
                f"{rows[np.argmin(y != 0)]}. Drop those rows, or model them with hurdle='~ 1'."
            )
        labels = None if frame.kept.all() else rows
        try:
            family.require_support(
                response.without_extra_zeros(y), frame.response_name, family.names[0], trials, labels
            )
        except ValueError as error:
            if not (family.support.discrete and y.min() >= 0 and (y % 1).any()):
                raise
            advice = "For fractions from 0 to 1, use quasi_binomial; for rates and other amounts, quasi_poisson."
            raise ValueError(f"{error} {advice}") from None
    return frame


def require_distinct_places(frame: ModelFrame) -> None:
    """Refuse to fit rows that `residual=` puts at one time or place of one group.

    A builder lets them pass, since `fit_many(by=)` may yet part them, as it does a subject's several outcomes.
    """
    if (residual := frame.residual) is None or (pair := residual.first_repeat) is None:
        return
    (first, second), row = np.flatnonzero(frame.kept)[pair], int(pair[0])
    level, slot = int(residual.codes[row]), int(residual.slots[row])
    group = f" for {residual.group} {residual.grouping.labels.tolist()[level]!r}" * bool(residual.syntax.group)
    raise ValueError(
        f"{residual.syntax.source} needs one row per time or place, but rows {first} and {second} both have "
        f"{residual.time} = {residual.places.labels.tolist()[slot]}{group}. "
        "Remove the repeat, or add the structure to the formula as a random term."
    )


def require_estimable(model: Specification) -> None:
    """Refuse a model whose variances the data cannot determine.

    This builds the covariance structures too, so that what they refuse is refused at once.
    """
    frame, is_known = model.frame, "known_variance" in model.frame.columns
    if model.is_linear and (dispersion := frame.predictors.get("dispersion")):
        if dispersion.is_mixed:
            raise ValueError("Random terms in dispersion need Laplace's method. Use glmm with the gaussian family.")
        if dispersion.syntax.smooths:
            raise ValueError("A smooth in dispersion needs Laplace's method. Use glm or glmm with the gaussian family.")
    if frame.has_smooths and model.response.is_quasi:
        raise ValueError(
            "A quasi family has no likelihood to choose a smooth's variance by. Use negative_binomial_1, beta_binomial "
            "or tweedie, or a spline such as ns(x, 5)."
        )
    if model.spans and not model.is_linear:
        return
    if (residual := frame.residual) is not None:
        if is_known and model.residual_kind.has_variances:
            raise ValueError(
                f"{residual.syntax.source} fits variances, which known_variance gives. Use cs, ar1 or exp."
            )
        if residual.first_repeat is None:  # Otherwise the model can be fitted only by groups, which each build theirs.
            _ = model.residual and model.residual.precision
    if not is_known:
        for term in model.terms:
            term.require_replicates(frame.nrows)
        if (rank := frame.mean.fixed.rank) >= frame.nrows:
            raise ValueError(f"{rank:,} coefficients for {frame.nrows:,} rows leave nothing to estimate sigma from.")
        y = frame.response
        if y is not None and frame.mean.offset is not None:
            y = y - frame.mean.offset
        if y is not None and (y == y[0]).all():
            less = "" if frame.mean.offset is None else ", less the offset,"
            raise ValueError(
                f"The response {frame.response_name!r}{less} is constant, so it has no variance to explain."
            )
