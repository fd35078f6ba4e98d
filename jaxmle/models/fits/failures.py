"""Why a regression has no maximum, in the user's parameters and with the remedies that a regression has."""

from typing import Any

import numpy as np

from jaxmle.formula.levels import factorize
from jaxmle.models.inference.errors import Fitted
from jaxmle.problem.messages import listing
from jaxmle.regression.coordinates.components import Component
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.general.false_maxima import unbounded_entries
from jaxmle.regression.general.kinked import kinked_effects
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.response import FamilyResponse
from jaxmle.regression.solve import observed_response, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.results.errors import Diagnosis
from jaxmle.solver import status
from jaxmle.solver.solution import Solution, rows_of

_REDUNDANT = (
    "Remove a random term that repeats a fixed one, another's groups or the residual, or a random slope of a variable "
    "that does not vary within its groups."
)
_OF_LINEAR = {
    status.UNBOUNDED: "Here the terms leave {!r} no residual. If it is constant within groups, keep one row for each.",
    status.UNIDENTIFIED: _REDUNDANT,
    status.MAX_STEPS: "Try a larger max_steps, or fewer random effects.",
    status.STALLED: "Try fewer random effects, or uncorrelated ones as in (x || g).",
}
_TREND = "The term may be standing in for a trend: add its time or coordinates to the fixed effects, or try exp."
_TOO_FAR_APART = (
    "The groups of {!r} differ by some {:.0e} residual standard deviations, which leaves too few digits. "
    "Make that factor a fixed effect, or fit the groups' means."
)
# Groups this many residual standard deviations apart can be why a climb stalls.
_FAR = 1e4


def diagnosed(fitted: Fitted) -> tuple[Solution, list[str]]:
    """A failed fit with its status made specific, and the names of any wide coefficients or predictors at fault.

    `INVALID` from a generalized model can mean that the effects have no mode. This finds out whether some fixed effects
    run to infinity, or the likelihood has a kink. If the start itself is unusable, it raises `ValueError`.
    """
    solver, maximum = fitted.solver, fitted.maximum
    if not isinstance(solver, GeneralSolver) or maximum.status != status.INVALID:
        return maximum, []
    if isinstance(solver, TracedSolver):
        return _without_mode(solver, maximum), []
    kinked = kinked_effects(solver.observed_rows, solver.system) if solver.model.response.is_kinked else []
    no_mode = (
        maximum._replace(status=np.array(status.STALLED), cause=np.array(status.KINK if kinked else status.INNER)),
        [list(solver.model.frame.predictors)[k] for k in kinked],
    )
    if solver.method.reml and not solver.model.wide_blocks:
        if (other := _without_reml(solver, maximum)).status in (status.UNBOUNDED, status.UNIDENTIFIED):
            return other, []
        if kinked and other.status != status.INVALID:
            return no_mode
    place = solver.at_mode(maximum._replace(wide=None)).search.place if solver.model.blocks else None
    if place is not None and np.isfinite(place.value) and place.value:
        parameters, moving = Parameters(solver.model), abs(place.step.step) > 0.1
        count = parameters.count - parameters.dense
        if count and (drifts := np.r_[np.zeros(parameters.dense), moving[-count:]]).any():
            names = [parameters.coefficient_names[k] for k in np.flatnonzero(abs(parameters.transform) @ drifts)]
            return maximum._replace(status=np.array(status.UNBOUNDED), cause=np.array(status.UNKNOWN)), names
        return no_mode
    raise ValueError(_bad_start(solver.model))


def _without_reml(solver: GeneralSolver, maximum: Solution) -> Solution:
    """`maximum`, with the last point and the verdict of a fit that integrates no coefficients out."""
    other = solve_one(solver_of(solver.model, solver.method._replace(reml=(), checks_laplace=False)))
    names = "z", "status", "cause", "blamed", "direction"
    return maximum._replace(**{name: getattr(other, name)[0] for name in names})


def _without_mode(solver: TracedSolver, maximum: Solution) -> Solution:
    """The verdict where the joint log-likelihood is finite at the start, but what is integrated out has no mode."""
    if not solver.expanded.model.inner:
        raise ValueError(_bad_start(solver.model))
    if solver.method.reml:
        other = _without_reml(solver, maximum)
        if other.status in (status.UNBOUNDED, status.UNIDENTIFIED):
            return other
    cause = status.KINK if solver.has_inner_kink else status.INNER
    return maximum._replace(status=np.array(status.STALLED), cause=np.array(cause))


def explain(
    model: Specification, maximum: Solution, components: list[Component]
) -> tuple[list[str], Diagnosis, str | None]:
    """The names at fault, what happened, and what to try."""
    blamed, direction, code = maximum.blamed, maximum.direction, int(maximum.status)
    names, predictors = [], set()
    for name, span in model.spans.coefficients.items():
        if blamed[span].any():
            predictor = model.frame.predictors[name]
            names += [predictor.prefix + column for column in predictor.fixed.moved_by(direction[span])]
            predictors.add(name)
    if blamed[model.spans.thresholds].any():
        names += [name for part in components if part.path == ("thresholds",) for name in part.names]
    names = [name for name in names if any(name in part.names for part in components)] or names
    others = [
        (part, name)
        for part in components
        for name, places in zip(part.names, part.coordinates or (), strict=False)
        if blamed[list(places)].any()
    ]
    advice: str | None
    has_variances = any(len(part.path) > 1 for part, _ in others)
    has_fixed = bool(names)
    names += [name for _, name in others]
    if model.is_linear:
        names, advice = _of_linear(model, maximum, names, components)
    else:
        advice = _advice(model, maximum, predictors, has_fixed, has_variances)
    return names, Diagnosis(code, int(maximum.cause), int(maximum.steps), None), advice


def _of_linear(
    model: Specification, maximum: Solution, names: list[str], components: list[Component]
) -> tuple[list[str], str]:
    """The names at fault and the advice for a linear model, given the `names` that the solver blamed."""
    code, response, structure = int(maximum.status), model.frame.response_name, model.residual
    sigma = [name for part in components if part.path == ("sigma",) for name in part.names]
    if structure and structure.kind.correlation and code != status.MAX_STEPS:
        if apart := structure.never_together():
            return (
                [f"residual:cor({pair})" for pair in apart],
                f"No {structure.term.group} has both of {apart[0]}. Use a smaller kind, such as toep or ar1h.",
            )
        return names or sigma, "Try a residual structure with fewer parameters, or drop a random term that it repeats."
    if code == status.STALLED and maximum.blamed[model.spans.scaled].any():
        return names, _TREND
    ratio = abs(maximum.z[model.spans.theta]).max(initial=0)
    if code == status.STALLED and ratio > _FAR:
        advice = _TOO_FAR_APART.format(response, ratio)
    else:
        advice = _OF_LINEAR[code].format(response)
    return (sigma if code == status.UNBOUNDED else names) or names or sigma, advice


def _advice(
    model: Specification, maximum: Solution, predictors: set[str], has_fixed: bool, has_variances: bool
) -> str | None:
    """What to try for a model that is not linear, or None to leave the general advice.

    `predictors` names those whose coefficients were blamed. The flags say whether any coefficient or threshold, and any
    parameter of a random term, was.
    """
    response: Any = model.response
    code, has_family = maximum.status, isinstance(response, FamilyResponse)
    if model.effects and unbounded_entries(model, rows_of(maximum, None), observed_response(model)).any():
        return "Here each group has only successes or only failures. Fit one row for each group, with glm."
    if not response.is_ready_made:
        return _REDUNDANT if has_variances and code == status.UNIDENTIFIED else None
    if code == status.MAX_STEPS:
        return "Try a larger max_steps."
    if has_family and np.isinf(model.frame.columns.get("upper", 0.0)).all():
        return "Every value is censored on the right, so the data set no limit to the response."
    if has_family and response.family.has_moving_end and maximum.z[model.spans.scalars][-1] < -0.5:
        return (
            "From a shape of -1 down there is no maximum. Hold the shape, as in fix={'shape': 0}, or use fewer terms."
        )
    if maximum.cause == status.INNER and response.strains_laplace and response.link.name != "log":
        return "Under this link, Laplace's method breaks down for effects of this size. Try the log link."
    if code == status.STALLED and has_family and response.restricts_predictor:
        if response.link.name == "log":
            return (
                "The log link drives the probability of some rows to 1: try the logit link, or poisson with robust()."
            )
        return f"The {response.link.name} link drives the predictor of some rows to zero: try the log link."
    advice = "Check the response for constant or repeated values, and try fewer terms or merged levels."
    if zeros := predictors & {"zero_inflation", "hurdle"}:
        advice = f"Some rows may not tell extra zeros from a low mean. Try fewer terms in {zeros.pop()}, or '~ 1'."
    elif "dispersion" in predictors:
        advice = "The mean may reproduce some rows exactly. Try fewer terms in dispersion, or none."
    elif code == status.UNBOUNDED and maximum.cause == status.UNKNOWN:
        takes_firth = response.takes_firth and not model.blocks
        advice = (
            "Try fit(firth=True), or drop those terms or merge their levels."
            if takes_firth
            else "Drop those terms or merge their levels."
        )
        if has_family and (levels := _constant_levels(model)):
            advice = f"{levels} Leave those rows out, or make that factor a random term."
            advice += " Or try fit(firth=True)." * takes_firth
    return f"{advice} " * has_fixed + _REDUNDANT if has_variances else advice


def _constant_levels(model: Specification) -> str | None:
    """A sentence that names the levels of a fixed factor whose counts are all zero or all successes, if it has any."""
    frame, response = model.frame, model.response
    if frame.batches or frame.response is None or not response.discrete or "upper" in frame.columns:
        return None
    short = frame.columns.get("trials", 1) - frame.response if response.takes_trials else np.ones(frame.nrows)
    factors = (term[0].columns for term in frame.mean.syntax.terms if len(term) == 1 and len(term[0].columns) == 1)
    for covariate in (frame.covariates[name] for (name,) in factors if frame.covariates[name].mean is None):
        codes, levels = factorize(covariate.column.values)
        if (
            codes.min() >= 0
            and (is_constant := np.bincount(codes, frame.response) * np.bincount(codes, short) == 0).any()
        ):
            what = "only failures or only successes" if response.takes_trials else "only zeros"
            return f"There are {what} where {covariate.name!r} is {listing(list(map(str, levels[is_constant])))}."
    return None


def _bad_start(model: Specification) -> str:
    """The message for an unusable start. In a ready-made model, only an offset or a restricted link can cause one."""
    link = model.response.link.name
    offsets = [predictor.offset for predictor in model.frame.predictors.values() if predictor.offset is not None]
    if not model.response.is_ready_made:
        return "The log-likelihood or its derivatives are not finite at the start. Choose another start in init."
    if offsets:
        return (
            f"The log-likelihood is not finite at the start, "
            f"with an offset from {np.min(offsets):g} to {np.max(offsets):g}. "
            f"An offset is on the scale of the link ({link}); under a log link an exposure is offset(log(exposure))."
        )
    other = "another link" if link == "log" else "the log link"
    return f"No start gives every row a valid mean under the {link} link. Try an intercept, or {other}."
