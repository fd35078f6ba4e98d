"""`glmm`: a regression whose mean has random effects, which the estimator integrates out as latents."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.families.regression import regression
from jaxmle.models.glm.model import Glm, read_regression
from jaxmle.models.glmm.likelihood import MixedLikelihood
from jaxmle.models.glmm.reporting import MixedReport
from jaxmle.models.glmm.results import GlmmFit, GlmmFits
from jaxmle.models.glmm.search import conclude, endless_terms, is_better, other_starts, with_best
from jaxmle.models.glmm.start import refine
from jaxmle.models.mixed.factors import Factor, group_terms
from jaxmle.results.errors import Diagnosis, FitError
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits, warn_of_failures
from jaxmle.solver.status import INNER, Status
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

_FEWEST_ROWS_TO_REFINE = 20_000


def glmm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
) -> "Glmm":
    """A generalized linear mixed model, to be fitted with `.fit()` or `.fit_many(Y)`.

    `formula` has random terms as in `lmm`, such as `"y ~ x + (1 + x | subject) + (1 | item)"`. The other arguments
    are those of `glm`. A row that `freq_weights` repeat stays in its groups.
    """
    columns = {"trials": trials, "freq_weights": freq_weights, "var_weights": var_weights}
    frame, response = read_regression(formula, data, regression(family, link), dispersion, zero_inflation, columns)
    for name, predictor in frame.predictors.items():
        if predictor.random and name != "mean":
            raise ValueError(f"Only the mean takes random terms, but {name} has {predictor.syntax.random[0].source}.")
    if not frame.mean.random:
        raise ValueError(f"The formula {formula!r} has no random term, such as (1 | group). Add one, or use glm.")
    return Glmm(frame, response)


@dataclass(frozen=True, repr=False)
class Glmm(Glm):
    """A generalized linear mixed model and its own copy of the data. A fit's model remembers its `quadrature`."""

    quadrature: int = 1
    report_type = MixedReport
    fit_type = GlmmFit
    fits_type = GlmmFits

    def fit(self, *, reml: bool = False, quadrature: int = 1, max_steps: int = 1000) -> Any:  # type: ignore[override]
        """Maximize the marginal likelihood, and verify the maximum.

        Args:
            reml: Integrate the mean's coefficients out with the random effects.
            quadrature: Gauss-Hermite nodes for each effect of a group, if there is one grouping factor. 1 is Laplace.
            max_steps: The most steps that Newton's method may take.
        """
        return Glm.fit(replace(self, quadrature=quadrature), reml=reml, max_steps=max_steps)

    def fit_many(  # type: ignore[override]
        self,
        Y: Any,
        *,
        offset: Any = None,
        reml: bool = False,
        quadrature: int = 1,
        max_steps: int = 1000,
        batch_size: int | None = None,
    ) -> Any:
        """Fit each row of `Y` as the response, as `glm` does, with the options of `fit`."""
        model = replace(self, quadrature=quadrature)
        return Glm.fit_many(model, Y, offset=offset, reml=reml, max_steps=max_steps, batch_size=batch_size)

    @cached_property
    def factors(self) -> dict[str, Factor]:
        return group_terms(self.frame.mean.random)

    @property
    def likelihood(self) -> MixedLikelihood:
        shapes = tuple((term.design.rank, len(term.levels)) for term in self.frame.mean.random)
        intercepts = tuple(bool((term.design.matrix[:, 0] == 1).all()) for term in self.frame.mean.random)
        return MixedLikelihood(self.response, super().likelihood.constants, shapes, intercepts)

    @property
    def data(self) -> dict[str, Any]:
        terms = self.frame.mean.random
        random = {"Z": [term.design.matrix for term in terms], "codes": [term.codes for term in terms]}
        return super().data | dict(self.frame.columns) | random

    def _maximize(self, start: dict[str, Any], data: dict[str, Any], options: dict[str, Any]) -> Fit:
        def attempt(factors: Any) -> tuple[Fit, FitError | None]:
            try:
                return Glm._maximize(self, start | {"root": start["root"] * factors}, data, options), None
            except FitError as error:
                return error.fit, error

        best, error = attempt(1.0)
        endless = endless_terms(report := MixedReport(self, best), data["y"], "mean" in data["offset"])
        factors, needs = other_starts(report)
        for own in factors[needs & ~endless.any()]:
            if is_better((other := attempt(own)[0])._estimates, best._estimates, self):
                best, error = other, None
        if not error and not endless.any():
            return best
        found = conclude(report, best._estimates, endless.any())
        direction, names = jax.tree.map(np.zeros_like, best.params), []
        if endless.any():
            direction["root"] = np.repeat(endless, [s.stop - s.start for s in self.likelihood.spans]) * 1.0
            names = [f"root[{k}]" for k in np.flatnonzero(direction["root"])]
        elif error and found.status == best._estimates.status:
            raise error
        diagnosis = Diagnosis(int(found.status), int(found.cause), int(found.steps), direction)
        raise FitError(replace(best, _estimates=found), names, diagnosis)

    def _maximize_many(self, data: dict[str, Any], options: dict[str, Any]) -> Fits:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* have no verified maximum")  # They are counted once, at the end.
            first, axes = super()._maximize_many(data, options), options["in_axes"]
            found, report = first._findings, MixedReport(self, first)
            is_endless = endless_terms(report, data["y"], "mean" in data["offset"]).any(-1)
            factors, needs = other_starts(report)
            responses, starts = np.nonzero(needs & ~is_endless[:, None])
            if len(responses):
                again = jax.tree.map(lambda own, axis: own if axis is None else own[responses], data, axes)
                again["root_factors"] = factors[starts]
                others = super()._maximize_many(again, options | {"in_axes": axes | {"root_factors": 0}})._findings
                found = with_best(found, others, responses, starts, self)
        found = conclude(report, found, is_endless)
        warn_of_failures(found.status)
        return replace(Fits.of(first._layout, found, False, None), _record=first._record)

    def _start(self, data: dict[str, Any]) -> dict[str, Any]:
        start, mean, response = super()._start(data), self.frame.mean, self.response
        is_plain = not (response.family.extra or response.inflates_zeros or response.restricts_predictor)
        if self.frame.nrows < _FEWEST_ROWS_TO_REFINE or not is_plain:
            return start
        with double_precision():
            return jax.device_get(compiled(refine, self.likelihood, mean.fixed.encoding.has_intercept)(start, data))

    def _options(self, reml: bool, firth: bool, max_steps: int) -> dict[str, Any]:
        return super()._options(reml, firth, max_steps) | {"freq_weights": None, "quadrature": self.quadrature}

    def _blame(self, error: FitError) -> tuple[list[str], str]:
        names, advice = super()._blame(error)
        report, family = MixedReport(self, error.fit), self.response.family
        terms = zip(report.terms, self.likelihood.spans, strict=True)
        blamed = [
            own for own, span in terms if any(f"root[{k}]" in error.parameters for k in range(span.start, span.stop))
        ]
        advice = "Drop those terms or merge their levels." if "firth" in advice else advice
        if endless_terms(report, np.asarray(self.frame.response), self.frame.mean.offset is not None).any():
            advice = "Here each group has only successes or only failures. Fit one row for each group, with glm."
        elif error.fit._estimates.cause == INNER and family.name == "gamma" and family.link.name != "log":
            advice = "Under this link, Laplace's method breaks down for effects of this size. Try the log link."
        elif blamed and error.fit.status != Status.MAX_STEPS:
            advice = f"{advice} " * bool(names) + (
                "Remove a random term that repeats a fixed one, another's groups or the residual, a random slope of a "
                "variable that does not vary within its groups, or one whose groups each have a constant response."
            )
        return names + [name for own in blamed for component in own.components() for name in component.names], advice
