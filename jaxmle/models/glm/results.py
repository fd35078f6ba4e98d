"""Fits of a regression, reported in the user's coefficients."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from jaxmle.inference.ends import Work
from jaxmle.inference.profile import Surface
from jaxmle.models.glm import prediction
from jaxmle.models.glm.reporting import Report
from jaxmle.models.linear import Coefficients
from jaxmle.models.results import FormulaFit, FormulaResult, beside
from jaxmle.problem.messages import listing
from jaxmle.results.estimated import frozen
from jaxmle.results.estimates import Estimates
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.status import Status

if TYPE_CHECKING:
    from jaxmle.models.glm.model import Glm


class RegressionResult(FormulaResult):
    """What one fit and many share. `_inner` is the estimator's own result, in the designs' bases."""

    model: "Glm"
    _inner: Any

    @property
    def coef(self) -> Any:
        """The coefficients of every predictor by name, NaN where aliased. Many fits have a row per response."""
        return self._coefficients.series()

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficients, with standard errors, Wald tests of zero and Wald intervals."""
        return self._coefficients.table(level)

    def contrast(self, hypotheses: Any, *, joint: bool = False, level: float = 0.95) -> pd.DataFrame:
        """Wald tests of linear hypotheses, such as `"a - b = 0"` or a list of them, singly or jointly."""
        return self._coefficients.contrast(hypotheses, joint, level)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A Wald chi-square test of each term, given the others that do not contain it, or all (`type=3`)."""
        return self._coefficients.anova(type)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inner": replace(self._inner, _record=None)}

    @property
    def _with_problem(self) -> Any:
        """The estimator's result, made again if a pickle or a bootstrap has left it without its problem."""
        self._require_own_data()
        return self._refitted(self._options)._inner if self._inner._record is None else self._inner

    def _on_surfaces(self, which: np.ndarray, work: Work, quantities: Any = None) -> np.ndarray:
        one = self[which[0]] if isinstance(self, Fits) else self
        return self._with_problem._on_surfaces(which, work, one._report.reported)

    @cached_property
    def _report(self) -> Report:
        return self.model.report_type(self.model, self._inner)

    @cached_property
    def _coefficients(self) -> Coefficients:
        return self._report.coefficients(getattr(self, "labels", None))

    @property
    def _parameter_count(self) -> float:
        return self._inner._parameter_count

    @property
    def _method(self) -> str:
        return "Firth's penalized likelihood" if self._is_penalized else self._inner._method

    @property
    def _options(self) -> dict[str, Any]:
        return {"reml": self._inner._layout.count(integrated=True) > 0, "firth": self._is_penalized}

    @property
    def _is_discrete(self) -> bool:
        return self.model.response.family.discrete

    @property
    def _family(self) -> str:
        return self.model.response.family.name

    @property
    def _link(self) -> str:
        return self.model.response.family.link.name

    def _names(self) -> list[str]:
        return beside(self._coefficients.names, self.model.response.scalars)

    def _covariance(self) -> np.ndarray:
        return self._report.covariance()


@dataclass(frozen=True, eq=False, repr=False)
class GlmFit(RegressionResult, FormulaFit):
    """A fitted regression. `params` has a vector per predictor, such as `mean`, and the family's scalars."""

    model: "Glm"
    _inner: Fit

    @classmethod
    def of(cls, model: "Glm", inner: Fit) -> Self:
        report = model.report_type(model, inner)
        return cls(report.layout, report.estimates(), inner._is_penalized, model, inner)

    @cached_property
    def fitted(self) -> np.ndarray:
        """The expected response of each row kept; with `trials`, the probability of a success."""
        return frozen(self.predict())

    @property
    def residuals(self) -> np.ndarray:
        """The response minus `fitted`; with `trials`, as a proportion."""
        frame = self.model.frame
        with np.errstate(invalid="ignore"):
            return np.asarray(frame.response) / frame.columns.get("trials", 1.0) - self.fitted

    def predict(
        self,
        data: Any = None,
        random: bool = True,
        *,
        interval: str | None = None,
        level: float = 0.95,
        scale: str = "response",
        trials: Any = None,
        var_weights: Any = None,
    ) -> Any:
        """The expected response for each row of `data`, or for the fitted rows.

        Args:
            random: In a mixed model, whether to add the effects of each row's groups. Those of an unseen group are
                zero, and without them a prediction interval is for new groups.
            interval: `"confidence"` for the expected response or `"prediction"` for a new one. Either gives a table
                with `estimate`, `lower` and `upper`.
            scale: `"link"` gives the mean's linear predictor instead.
            trials: For a prediction interval, those of the new rows: a number or an array. So too `var_weights`.
        """
        columns = {"trials": trials, "var_weights": var_weights}
        return prediction.predict(self._report, data, random, interval, level, scale, columns)

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """New responses from the fitted model, in shape `(n, nobs)`. A seed is an integer or a JAX key."""
        return prediction.simulate(self._report, n, seed)

    def summary(self) -> Summary:
        """A report: text in a terminal, HTML in a notebook."""
        frame, family = self.model.frame, self.model.response.family
        kind = "Mixed regression" if frame.mean.random else "Regression"
        title = f"{frame.formula}\n{kind} ({family.name}, {family.link.name} link) by {self._method}: {self._verdict()}"
        return summarize(title, self._facts(), self._tables(), self._notes())

    def _tables(self) -> dict[str, pd.DataFrame]:
        tables = {"": self.table().rename(columns={"statistic": "z"})}
        if scalars := list(self.model.response.scalars):
            own = self._table(0.95, [len(self._coefficients.names) + k for k in range(len(scalars))])
            tables["Family parameters"] = own.drop(columns=["statistic", "pvalue"])
        return tables

    def _notes(self) -> list[str]:
        response = self.model.response
        notes = self._interval_notes()
        if response.models_dispersion:
            notes.append(f"The dispersion coefficients predict log({response.family.extra[0]}).")
        if response.inflates_zeros:
            notes.append("The zero_inflation coefficients predict the log odds of an extra zero.")
        if self.status == Status.BOUNDARY and (
            on_edge := listing(list(compress(self._names(), self._report.on_edge())))
        ):
            notes.append(f"At its limit: {on_edge}. The other standard errors are conditional on that.")
        return [*notes, *filter(None, [self._sandwich_note]), *self.model.frame.notes]

    @property
    def _usual_bootstrap(self) -> str:
        return "parametric" if self._is_penalized else "resample"

    def _surface(self) -> Surface:
        inner = self._with_problem
        return inner._source.surface(
            self._report.reported, lambda better: self.of(self.model, inner._solved_as(better))
        )

    def _sandwich(self, cluster: Any) -> tuple[Self, int | None]:
        inner, clusters = self._with_problem._sandwich(cluster)
        return self.of(self.model, inner), clusters

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        if self._is_penalized:
            raise ValueError("Firth's penalty belongs to the rows that were fitted. Use method='parametric'.")
        inner = self._with_problem._resampled(count, entropy, cluster)
        return self._replicates(inner._findings, self._repeated_response(count))

    def _replicates(self, findings: Estimates, responses: Any) -> Fits:
        inner = Fits.of(self._inner._layout, findings, self._is_penalized, None)
        return self.model.fits_type.of_many(self.model, inner, inner.labels, responses, None)

    def _standard_residuals(self) -> tuple[str, np.ndarray]:
        return "quantile residual", prediction.quantile_residuals(self._report)


@dataclass(frozen=True, eq=False, repr=False)
class GlmFits(RegressionResult, Fits):
    """Fits of one regression to many responses. `fits[k]` and `fits.loc[label]` are whole `GlmFit`s."""

    model: "Glm"
    _inner: Fits
    _responses: np.ndarray
    _offsets: np.ndarray | None

    @classmethod
    def of_many(cls, model: "Glm", inner: Fits, labels: pd.Index, Y: np.ndarray, offsets: np.ndarray | None) -> Self:
        report = model.report_type(model, inner)
        return cls(
            report.layout, report.estimates(), inner._is_penalized, report.last(), labels, model, inner, Y, offsets
        )

    def __getitem__(self, which: Any) -> Any:
        inner, y = self._inner[which], self._responses[which]
        offset = None if self._offsets is None else self._offsets[which]
        if isinstance(inner, Fit):
            model = replace(self.model, frame=self.model.frame.with_response(y, offset))
            result: Any = model.fit_type.of(model, inner)
        else:
            result = self.of_many(self.model, inner, self.labels[which], y, offset)
        return replace(result, _replicate_of=self._replicate_of)

    @property
    def _findings(self) -> Estimates:
        return self._inner._findings
