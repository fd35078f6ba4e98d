"""What a failed fit says: the parameters at fault, and what to try."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmle.numerics.arrays import Integer
from jaxmle.problem.messages import listing
from jaxmle.solver import status

_NOT_REACHED = "No maximum was reached in {steps} steps; still moving: {names}."
# For each status and cause: what happened, and what to try.
_MESSAGES = {
    (status.UNBOUNDED, status.UNKNOWN): (
        "The likelihood has no finite maximum: it keeps rising with ever more extreme values of {names}. In a "
        "regression this is separation: some outcomes are predicted perfectly.",
        "Try a penalty, or drop or merge those terms. A curve may have a maximum elsewhere: try another start.",
    ),
    (status.UNBOUNDED, status.COLLAPSE): (
        "The likelihood has no finite maximum: it grows without limit with ever more extreme values of {names}. This "
        "happens when a model reproduces data exactly: constant data, too few rows, a component on one point.",
        "Check the data, and the signs and normalizing terms of the formula; or try bounded(), a penalty or starts.",
    ),
    (status.UNIDENTIFIED, status.UNKNOWN): (
        "The data do not identify {names}: the likelihood is flat in that direction, to the precision at hand.",
        "Try fixed(), a penalty or another start, remove a redundant term, or centre covariates far from zero.",
    ),
    (status.UNIDENTIFIED, status.KINK): (
        "The likelihood is flat in {names}. Either the data say nothing about {them}, or the log-likelihood is not "
        "smooth there: between kinks or jumps (abs, max, where, clip) it has no curvature, and so no standard errors.",
        "Try a smooth version of that term, or fixed().",
    ),
    (status.MAX_STEPS, status.UNKNOWN): (_NOT_REACHED, "Try a better start, or a larger max_steps."),
    (status.MAX_STEPS, status.KINK): (
        _NOT_REACHED + " The log-likelihood may not be smooth: it may have a kink (abs, max, where, clip) at its top.",
        "Try a smooth version of that term, a better start, or a larger max_steps.",
    ),
    (status.STALLED, status.KINK): (
        "The log-likelihood is not smooth in {names}: it has a kink or a jump (abs, max, where, clip) at or near its "
        "highest point, so its curvature there gives no standard errors.",
        "Try a smooth version of that term, or fixed().",
    ),
    (status.STALLED, status.SUPPORT): (
        "The likelihood still rises in {names} where it, or a derivative, stops being finite. If the support of the "
        "data depends on a parameter, the highest point is on that boundary and has no standard error.",
        "State such a limit with bounded() or positive(). If this is overflow, as with separation in a regression, "
        "compute on the log scale (jax.numpy.logaddexp).",
    ),
    (status.STALLED, status.INNER): (
        "The integrated parameters have no clear maximum for the values of {names} that the fit moves toward.",
        "Check that the log-likelihood includes the density of each latent(), and under quadrature that it stays "
        "finite far from their mode. Or try another start.",
    ),
    (status.STALLED, status.FLAT): (
        "The likelihood has no curvature in {names} at the highest point found, though it falls on either side, so "
        "there are no standard errors.",
        "Try another start, or parameters in which the likelihood is quadratic at its top.",
    ),
    (status.STALLED, status.ROUNDING): (
        "No maximum was verified: rounding hides the likelihood's curvature in {names}.",
        "Centre covariates that lie far from zero, remove a nearly redundant term, or try another start. "
        "A very stiff prior on latents, as for a long smooth trend, needs fewer of them: put them on a coarser grid.",
    ),
    (status.STALLED, status.UNKNOWN): (
        "No step improves the likelihood, though its gradient in {names} is not zero.",
        "It may have a kink (sqrt or norm at zero), be noisy (float32 arithmetic, cancellation) or have a wrong "
        "custom derivative. Try a smoother or more stable "
        "formula, or another start.",
    ),
}


class Diagnosis(NamedTuple):
    """What the solver found. `direction`, if known, is the one in which the likelihood rises or is flat."""

    code: int
    cause: int
    steps: int
    direction: Any = None


class FitError(RuntimeError):
    """The error that a fit raises if it verifies no maximum. Its message says why, and what to try.

    Attributes:
        fit: The fit at the last point reached. Its `status` says what failed, and it has no standard errors.
        parameters: The names of the parameters at fault.
        direction: The direction in which the likelihood keeps rising or stays flat, or None if that is not known. It is
            shaped like `init`, in unconstrained coordinates.
    """

    def __init__(self, fit: Any, parameters: Sequence[str], diagnosis: Diagnosis, advice: str | None = None) -> None:
        code, cause, steps, self.direction = diagnosis
        self.fit, self.parameters, self._diagnosis, self._advice = fit, list(parameters), diagnosis, advice
        finding, usual_advice = _MESSAGES.get((code, cause)) or _MESSAGES[code, status.UNKNOWN]
        names, them = listing(self.parameters) or "the parameters", "it" if len(parameters) == 1 else "them"
        super().__init__(f"{finding.format(names=names, them=them, steps=steps)} {advice or usual_advice}")

    def explain(self, fit: Any, parameters: Sequence[str], advice: str | None = None) -> "FitError":
        """The same failure in the terms of a model that wraps this fit."""
        return FitError(fit, parameters, self._diagnosis, advice)

    def __reduce__(self) -> tuple[Any, ...]:
        return FitError, (self.fit, self.parameters, self._diagnosis, self._advice)


class HigherMaximumError(FitError):
    """The error that a profile raises if it rises above the fit that it began from.

    Attributes:
        fit: The new fit that the likelihood leads to from there. Check its `converged` before you use it.
    """

    def __init__(self, fit: Any, loglik: float) -> None:
        self.fit, self.parameters, self.direction, self._loglik = fit, [], None, loglik
        found = f"a higher maximum, with a log-likelihood of {fit.loglik:.8g} against {loglik:.8g}"
        if not fit.converged:
            found = f"higher values of the likelihood, which lead to no maximum ({fit.status})"
        RuntimeError.__init__(self, f"Profiling found {found}. That fit is this error's .fit.")

    def __reduce__(self) -> tuple[Any, ...]:
        return HigherMaximumError, (self.fit, self._loglik)


def fit_error(
    fit: Any, code: Integer, cause: Integer, names: Sequence[str], steps: Integer, direction: Any = None
) -> FitError:
    return FitError(fit, names, Diagnosis(int(code), int(cause), int(steps), direction))
