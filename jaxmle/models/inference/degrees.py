"""The methods that give a regression's tests their degrees of freedom, and which is the default."""

from typing import Any

from jaxmle.models.fits.meta import is_meta_analysis, knapp_hartung
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution

SATTERTHWAITE, KENWARD_ROGER, KNAPP_HARTUNG, Z = METHODS = "satterthwaite", "kenward-roger", "knapp-hartung", "z"


def read_ddf(model: Specification, ddf: Any, is_robust: bool) -> str | None:
    """The method that the option `ddf` names, or the model's default. None where no method is needed."""
    if ddf is None:
        return None if is_robust else _default(model)
    if (method := str(ddf).lower().replace("_", "-")) not in METHODS:
        raise ValueError(f"ddf must be 'satterthwaite', 'kenward-roger', 'knapp-hartung' or 'z', not {ddf!r}.")
    if method != Z and not model.is_linear:
        raise ValueError(f"ddf={ddf!r} is for lmm. Leave it out here.")
    if method == KNAPP_HARTUNG and _default(model) != KNAPP_HARTUNG:
        raise ValueError("Knapp and Hartung's method is for a meta-analysis: known_variance= with a random term.")
    if method == KNAPP_HARTUNG and is_robust:
        raise ValueError("Knapp and Hartung's method takes the model at its word, which robust() does not.")
    return method


def with_errors(model: Specification, maximum: Solution, method: str | None = None) -> tuple[Solution, Any]:
    """The maximum with the errors that `method` or the default reports, and the factor in their covariance."""
    is_robust = maximum.residual_squares is None  # A sandwich drops them.
    if (method or _default(model)) != KNAPP_HARTUNG or is_robust:
        return maximum, 1.0
    return knapp_hartung(model, maximum)


def _default(model: Specification) -> str | None:
    """The model's default method, or None if its tests need none.

    A meta-analysis with a random term avoids Satterthwaite's degrees of freedom, which fall far below 1 where one study
    outweighs the rest.
    """
    if not is_meta_analysis(model):
        return SATTERTHWAITE if model.is_linear else None
    if model.grouped:
        return KNAPP_HARTUNG
    return SATTERTHWAITE if "dispersion" in model.frame.predictors else Z
