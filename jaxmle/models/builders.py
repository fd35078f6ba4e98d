"""`lmm`, `glm` and `glmm`, which read a formula, its data and its options into a `Model` that is ready to fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxmle.covariances.kinds import Kind
from jaxmle.covariances.known import read_known
from jaxmle.covariances.known_rows import variances_of, with_known_rows
from jaxmle.cox.frailty import require_few_frailties
from jaxmle.cox.response import ProportionalHazards
from jaxmle.formula.batches import streamed_frame
from jaxmle.formula.frame import ModelFrame, model_frame
from jaxmle.models.model import Model
from jaxmle.models.requirements import (
    frame_with_weights,
    require_estimable,
    require_usable_response,
)
from jaxmle.problem.history import recorded_builder
from jaxmle.problem.weights import NO_SAMPLED_GROUPS, NO_SAMPLED_STREAM
from jaxmle.regression.categories import CATEGORICAL
from jaxmle.regression.response import FamilyResponse, Response
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.build import read_kinds
from jaxmle.running.streams import Stream
from jaxmle.tracing.settings import double_precision

_OF_FRAME: dict[str, Any] = CATEGORICAL | {ProportionalHazards.name: ProportionalHazards}
# Other packages' names for the options, and what to write here instead.
_INSTEAD = {
    "weights": "var_weights= divides each row's variance, freq_weights= repeats rows, sampling_weights= is for a "
    "survey, and trials= is for counts",
    "offset": "write offset(...) in the formula",
    "ziformula": "use zero_inflation=",
    "dispformula": "use dispersion=",
    "correlation": "use residual=, as in residual='ar1(time | id)'",
    "REML": "pass reml= to fit()",
    "reml": "pass it to fit()",
    "nAGQ": "pass quadrature= to fit()",
    "vi": "use known_variance=",
}


@recorded_builder
def lmm(
    formula: str,
    data: Any,
    *,
    var_weights: Any = None,
    sampling_weights: Any = None,
    residual: str | None = None,
    dispersion: str | None = None,
    known_variance: Any = None,
    known_cov: Mapping[str, Any] | None = None,
    known_precision: Mapping[str, Any] | None = None,
    kinds: Mapping[str, Kind] | None = None,
    **unknown: Any,
) -> Model:
    """Build a linear mixed model, to be fitted with `.fit()` or `.fit_many()`.

    Args:
        formula: The response and the terms, such as `"y ~ x + (1 + x | g) + ar1(week | g)"`. Random terms are optional.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        var_weights: What each row's residual variance is divided by: a column's name or an array.
        sampling_weights: As in `glm`, whose gaussian model this then is. They go with no random term.
        residual: The residuals' covariance, such as `"us(visit | id)"` or `"ar1(time | 1)"`.
        dispersion: A formula `"~ ..."` for the logarithm of `sigma`.
        known_variance: Each row's residual variance, as in a meta-analysis: a column's name or an array. Or their
            covariance, as a dense or sparse matrix over the rows of `data`.
        known_cov: Maps a grouping factor to a DataFrame, labelled by level, to which the covariance of its effects is
            proportional.
        known_precision: The same for the inverse of that matrix, given as a pair: a SciPy sparse matrix and its labels.
        kinds: Maps names to covariance structures made with `kind`, so that the formula can use them.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    options, structures = _options(lmm, locals()), read_kinds(kinds)
    if sampling_weights is not None and known_variance is not None:
        raise ValueError("known_variance weights the rows already, so it takes no sampling_weights.")
    if sampling_weights is not None:
        if residual is not None:
            raise ValueError(NO_SAMPLED_GROUPS)
        weights = {"var_weights": var_weights, "sampling_weights": sampling_weights}
        return glm(formula, data, dispersion=dispersion, **weights)
    columns = {"var_weights": var_weights, "known_variance": variances_of(known_variance)}
    frame = model_frame(
        formula, data, predictors={"dispersion": dispersion}, columns=columns, residual=residual, kinds=structures
    )
    frame, of_rows = with_known_rows(frame, known_variance)
    response, structures = FamilyResponse.of("gaussian", None, dispersion is not None), {**structures, **of_rows}
    return _built(Model(frame, response, True, structures, read_known(known_cov, known_precision), options))


@recorded_builder
def glm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    **unknown: Any,
) -> Model:
    """Build a regression of independent rows, to be fitted with `.fit()` or `.fit_many()`.

    Args:
        formula: The response and the terms, such as `"y ~ x * group + offset(log(exposure))"` or
            `"Surv(time, event) ~ x"`.
        data: A pandas, polars or Arrow table, a dict of columns, or a `stream` of them. Incomplete rows are dropped.
        family: The response's distribution, such as `gaussian`, `binomial`, `poisson`, `negative_binomial`, `gamma`,
            `ordinal`, `weibull` or `cox`.
        link: The name of a link other than the family's default.
        trials: The number of trials behind each binomial count: a column's name or an array, as are the weights.
        freq_weights: How often each row counts.
        sampling_weights: For how many of a surveyed population each row stands. The errors are then the design's.
        var_weights: What each row's variance is divided by.
        dispersion: A formula `"~ ..."` for the logarithm of the family's first parameter, such as `sigma` or `size`.
        zero_inflation: A formula `"~ ..."` for the log odds of an extra zero.
        hurdle: A formula `"~ ..."` for the log odds of any zero. The other rows follow the family truncated at zero,
            and with `"~ 0"` all do.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    model = _generalized(formula, data, _options(glm, locals()))
    for predictor in model.frame.predictors.values():
        if predictor.is_mixed:
            source = (predictor.syntax.random or predictor.syntax.structured)[0].source
            raise ValueError(f"glm takes no random term such as {source}. Use lmm or glmm.")
    return _built(model)


@recorded_builder
def glmm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    known_cov: Mapping[str, Any] | None = None,
    known_precision: Mapping[str, Any] | None = None,
    kinds: Mapping[str, Kind] | None = None,
    **unknown: Any,
) -> Model:
    """Build a generalized linear mixed model, to be fitted with `.fit()` or `.fit_many()`.

    Any of its formulas may have random terms as in `lmm`, and at least one must.

    Args:
        formula: The response and the terms, such as `"y ~ x + (1 + x | subject) + (1 | item)"`.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        family: The response's distribution, as in `glm`. A quasi family has no likelihood, and is refused.
        link: The name of a link other than the family's default.
        trials: The number of trials behind each binomial count: a column's name or an array, as are the weights.
        freq_weights: How often each row counts. A repeated row stays in its groups.
        sampling_weights: Refused, since random terms would need a weight for each stage of sampling.
        var_weights: What each row's variance is divided by.
        dispersion: A formula `"~ ..."` for the logarithm of the family's first parameter, such as `sigma` or `size`.
        zero_inflation: A formula `"~ ..."` for the log odds of an extra zero.
        hurdle: A formula `"~ ..."` for the log odds of any zero. The other rows follow the family truncated at zero.
        known_cov: Maps a grouping factor to a DataFrame, labelled by level, to which the covariance of its effects is
            proportional.
        known_precision: The same for the inverse of that matrix, given as a pair: a SciPy sparse matrix and its labels.
        kinds: Maps names to covariance structures made with `kind`, so that the formulas can use them.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    model = _generalized(formula, data, _options(glmm, locals()))
    if not (model.frame.is_mixed or model.frame.has_smooths):
        raise ValueError(f"The formula {formula!r} has no random term, such as (1 | group). Add one, or use glm.")
    if model.response.is_quasi:
        raise ValueError(f"{family} has no likelihood to integrate. Use negative_binomial_1 or beta_binomial.")
    return _built(model)


def _options(builder: Callable[..., Model], given: dict[str, Any]) -> dict[str, Any]:
    """The builder and its arguments but for the data, from its `locals()`. An unknown option is refused with advice."""
    for name in given["unknown"]:
        advice = _INSTEAD.get(name) or ("use lmm" if name in ("residual", "known_variance") else None)
        raise TypeError(f"{builder.__name__} has no option {name}={f': {advice}' if advice else ''}.")
    return {"builder": builder} | {name: value for name, value in given.items() if name not in ("data", "unknown")}


def _generalized(formula: str, data: Any, options: dict[str, Any]) -> Model:
    """The model of `glm` or `glmm`, before its response is checked."""
    family, link, kinds = options["family"], options["link"], read_kinds(options.get("kinds"))
    # The response's family, or None for one that is built once its rows are known.
    numeric = None if isinstance(family, str) and family in _OF_FRAME else FamilyResponse.of(family, link)
    formulas = {name: options[name] for name in ("dispersion", "zero_inflation", "hurdle")}
    columns = {name: options[name] for name in ("trials", "freq_weights", "var_weights")}
    reads = (numeric or _OF_FRAME[family]).reads
    build = partial(model_frame, formula, predictors=formulas, columns=columns, response=reads, kinds=kinds)

    def check_batch(batch: ModelFrame) -> None:
        if numeric:
            zeros = [name for name in ("zero_inflation", "hurdle") if options[name]]
            model = Specification(batch, _with_zeros(numeric, batch, *zeros[:1]))
            if require_usable_response(model) is not batch:
                raise ValueError("The response is a proportion, but a stream takes counts of successes.")

    if isinstance(data, Stream):
        if (numeric or _OF_FRAME[family]).has_baseline:
            raise ValueError("A Cox model sorts all its rows by time, which a stream does not allow. Pass a table.")
        if options["sampling_weights"] is not None:
            raise ValueError(NO_SAMPLED_STREAM)
        frame = streamed_frame(data.batches, {"mean": formula} | formulas, columns, build, check_batch)
    else:
        frame = frame_with_weights(partial(build, data), data, columns, options["sampling_weights"])
    empty = {name for name, predictor in frame.predictors.items() if predictor.is_empty}
    dropped = empty & {"zero_inflation", "hurdle"}
    frame = replace(frame, predictors={name: p for name, p in frame.predictors.items() if name not in dropped})
    zeros = [name for name in ("zero_inflation", "hurdle") if name in frame.predictors]
    zeros += ["hurdle"] * ("hurdle" in empty)
    if len(zeros) > 1:
        raise ValueError("A hurdle explains every zero, which leaves none for zero_inflation. Give one of them.")
    response: Response
    if numeric:
        response = _with_zeros(replace(numeric, models_dispersion=options["dispersion"] is not None), frame, *zeros)
    elif unused := [name for name in (*formulas, "trials", "var_weights") if options[name] is not None]:
        raise ValueError(f"The {family} family takes no {unused[0]}. For counts of equal rows, use freq_weights.")
    else:
        frame, response = _OF_FRAME[family].of(frame, link)
    return Model(
        frame, response, False, kinds, read_known(options.get("known_cov"), options.get("known_precision")), options
    )


def _with_zeros(response: FamilyResponse, frame: ModelFrame, zeros: str | None = None) -> FamilyResponse:
    """The response with extra zeros of the kind `zeros`: `"zero_inflation"`, `"hurdle"` or None.

    A formula `~ 0` adds no zeros. Under a hurdle, the family is then still truncated at zero.
    """
    if zeros and (zeros not in frame.predictors or frame.predictors[zeros].is_empty):
        is_truncated = zeros == "hurdle" and response.family_has_zeros
        return replace(response, zeros=zeros, is_truncated=True) if is_truncated else response
    return replace(response, zeros=zeros)


def _built(model: Model) -> Model:
    """Finish a builder's model, and refuse one whose response or terms cannot be fitted."""
    model = model.with_frame(require_usable_response(model))
    model = model.with_known_levels() if model.known else model
    with double_precision():
        require_estimable(model)
        if model.response.has_baseline:
            require_few_frailties(model.blocks, model.frame.nrows)
    return model
