"""Fits of a linear mixed model, to one response or to many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import pandas as pd

from jaxmle.inference.bootstrap import generator
from jaxmle.inference.ends import Work
from jaxmle.inference.profile import Surface
from jaxmle.models.linear import Coefficients
from jaxmle.models.lmm import clusters
from jaxmle.models.lmm.degrees import Satterthwaite, kenward_roger
from jaxmle.models.lmm.prediction import Predictions
from jaxmle.models.lmm.reporting import Report
from jaxmle.models.lmm.solve import Solved, rows_of, solve_one
from jaxmle.models.lmm.summary import summary
from jaxmle.models.lmm.surface import on_surfaces, surface
from jaxmle.models.mixed.groups import independent_clusters
from jaxmle.models.requests import check_simulation
from jaxmle.models.results import FormulaFit, FormulaResult, beside
from jaxmle.results.estimated import frozen
from jaxmle.results.estimates import unless_failed
from jaxmle.results.fits import Fits, Last
from jaxmle.results.summary import Summary
from jaxmle.solver.status import BOUNDARY

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm

SATTERTHWAITE = "satterthwaite"


class _Mixed(FormulaResult):
    """What one fit and many share. `ddf` is `"satterthwaite"` or `"kenward-roger"`."""

    model: "Lmm"
    reml: bool
    _report: Report

    @property
    def coef(self) -> Any:
        """The fixed effects by name, NaN where aliased. Many fits have a row per response."""
        return self._coefficients(SATTERTHWAITE).series()

    @property
    def sigma(self) -> Any:
        """The residual standard deviation, of a row with a variance weight of 1."""
        return self.params["sigma"]

    def table(self, level: float = 0.95, *, ddf: str = SATTERTHWAITE) -> pd.DataFrame:
        """The coefficients, with standard errors, degrees of freedom, t tests of zero and t intervals."""
        return self._coefficients(ddf).table(level)

    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        names: str | Sequence[str] | None = None,
        ddf: str = SATTERTHWAITE,
    ) -> pd.DataFrame:
        """Intervals for the coefficients, sigma, the standard deviations and the correlations.

        By default and by `"wald"`, those of the coefficients are `table()`'s. The default for a variance parameter
        near its limit comes from the criterion that was maximized. A `"profile"` is of the likelihood, even after REML.
        """
        ends = super().confint(level, method, names=names)
        if method == "wald" or not (method or (isinstance(self, Fits) and self._replicate_of)):
            own = self.table(level, ddf=ddf)[["lower", "upper"]].to_numpy()
            chosen, count = np.array(self._chosen(names)), len(self.model.frame.mean.fixed.names)
            own = own.reshape(self.loglik.size, count, 2)[:, chosen[chosen < count]]
            ends.loc[np.tile(chosen < count, len(own))] = own.reshape(-1, 2)
        return ends

    def contrast(
        self, hypotheses: Any, *, joint: bool = False, level: float = 0.95, ddf: str = SATTERTHWAITE
    ) -> pd.DataFrame:
        """t tests of linear hypotheses, such as `"a - b = 0"` or a list of them, or their joint F test."""
        return self._coefficients(ddf).contrast(hypotheses, joint, level)

    def anova(self, type: int = 2, *, ddf: str = SATTERTHWAITE) -> pd.DataFrame:
        """An F test of each term, given the others that do not contain it, or given all (`type=3`)."""
        return self._coefficients(ddf).anova(type)

    def _on_surfaces(self, which: np.ndarray, work: Work, quantities: Any = None) -> np.ndarray:
        maximum, offset = self._report.maximum, self.model.frame.mean.offset
        if not isinstance(self, Fits):
            maximum, Y = rows_of(jax.tree.map(np.asarray, maximum), None), np.asarray(self.model.frame.response)[None]
        else:
            Y = self._responses if self._offsets is None else self._responses - self._offsets
        return on_surfaces(
            self.model, Y[which] - (0.0 if offset is None else offset), rows_of(maximum, which), self.reml, work
        )

    def _coefficients(self, ddf: str) -> Coefficients:
        maximum, method = self._report.maximum, str(ddf).lower().replace("_", "-")
        if method not in (SATTERTHWAITE, "kenward-roger"):
            raise ValueError(f"ddf must be 'satterthwaite' or 'kenward-roger', not {ddf!r}.")
        plain = maximum.cov, Satterthwaite(maximum.cov, maximum.cov_spread)
        cov, degrees = plain if method == SATTERTHWAITE else self._kenward_roger
        designs = {"mean": self.model.frame.mean.fixed}
        return Coefficients(designs, maximum.coef, cov, degrees, getattr(self, "labels", None))

    @cached_property
    def _kenward_roger(self) -> tuple[np.ndarray, Satterthwaite]:
        if not self.reml:
            raise ValueError("Kenward and Roger's method is for REML fits. Refit with reml=True.")
        if getattr(self, "_sandwich_note", ""):
            raise ValueError("Kenward and Roger's method takes the model at its word, which robust() does not.")
        return kenward_roger(self.model.reduction, self._report.maximum)

    @property
    def _parameter_count(self) -> float:
        return self.model.frame.mean.fixed.rank + len(self.model.reduction.layout.entries[0]) + 1

    @property
    def _options(self) -> dict[str, Any]:
        return {"reml": self.reml}

    @property
    def _method(self) -> str:
        return "REML" if self.reml else "maximum likelihood"

    def _names(self) -> list[str]:
        coefficients = self.model.frame.mean.fixed.names
        return beside(coefficients, self._report.names[len(coefficients) :])

    def _covariance(self) -> np.ndarray:
        return self._report.covariance()


@dataclass(frozen=True, eq=False, repr=False)
class LmmFit(_Mixed, FormulaFit):
    """A fitted mixed model. `params` has the coefficients as `mean`, `sigma`, and `sd` and `cor` by factor."""

    model: "Lmm"
    reml: bool
    _report: Report
    _solved: Solved

    @classmethod
    def of(cls, model: "Lmm", solved: Solved, reml: bool) -> Self:
        report = Report(model, solved.maximum)
        return cls(report.layout(), report.estimates(solved), False, model, reml, report, solved)

    @property
    def random_cov(self) -> dict[str, pd.DataFrame]:
        """The covariance of a level's random effects, for each grouping factor."""
        factors = self.model.factors.items()
        return {name: pd.DataFrame(self._report.random_cov(name), f.effects, f.effects) for name, f in factors}

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes, for each grouping factor: a row per level and a column per effect."""
        return self._predictions.effects()

    @property
    def random_stderr(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of the random effects given the data and the parameters, shaped like them."""
        return self._predictions.effect_errors()

    @cached_property
    def fitted(self) -> np.ndarray:
        """The prediction for each row kept, with its random effects."""
        return frozen(self.predict())

    @property
    def residuals(self) -> np.ndarray:
        """The response minus `fitted`."""
        return self.model.frame.response - self.fitted

    def predict(
        self,
        data: Any = None,
        random: bool = True,
        *,
        interval: str | None = None,
        level: float = 0.95,
        var_weights: Any = None,
    ) -> Any:
        """The expected response for each row of `data`, or for the fitted rows.

        Args:
            random: Whether to add the effects of each row's groups. Those of an unseen group are zero.
            interval: `"confidence"` for the expected response or `"prediction"` for a new one, which with
                `random=False` comes from new groups. Either gives a table with `estimate`, `lower` and `upper`.
            var_weights: For a prediction interval, those of the new rows: a number or an array.
        """
        return self._predictions.predict(data, random, interval, level, var_weights)

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """New responses with new random effects, in shape `(n, nobs)`. A seed is an integer or a JAX key."""
        check_simulation(self, n)
        return self._predictions.simulate(n, generator(seed))

    def summary(self, *, ddf: str = SATTERTHWAITE) -> Summary:
        """A report: text in a terminal, HTML in a notebook."""
        return summary(self, ddf)

    @cached_property
    def _predictions(self) -> Predictions:
        return Predictions(self.model, self._report.maximum)

    @property
    def _less_offset(self) -> np.ndarray:
        self._require_own_data()
        frame = self.model.frame
        return np.asarray(frame.response) - (0.0 if frame.mean.offset is None else frame.mean.offset)

    @property
    def _usual_bootstrap(self) -> str:
        return "parametric" if self.model.factors else "resample"

    def _standard_residuals(self) -> tuple[str, np.ndarray]:
        return "residual / sigma", self.residuals * np.sqrt(self.model.weights / self._solved.maximum.variance)

    def _surface(self) -> Surface:
        model, y = self.model, self._less_offset

        def refit(**start: np.ndarray) -> "LmmFit":
            return self.of(
                model, model._with_constants(solve_one(model.reduction, y, False, 1000, **start), False), False
            )

        return surface(model, y, self._report.maximum, refit)

    def _sandwich(self, cluster: Any) -> tuple[Self, int | None]:
        self._require_own_data()
        codes = independent_clusters(self.model.frame, list(self.model.factors.values()), cluster)
        report = Report(self.model, clusters.with_sandwich(self.model, self._solved.maximum, self.residuals, codes))
        robust = replace(self, _report=report, _estimates=report.estimates(self._solved))
        return robust, None if codes is None else codes.max() + 1

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        codes = independent_clusters(self.model.frame, list(self.model.factors.values()), cluster)
        solved = clusters.resample(self.model, self._less_offset, self._solved, self.reml, count, entropy, codes)
        return self._replicates(solved, self._repeated_response(count))

    def _replicates(self, findings: Any, responses: Any) -> Fits:
        labels = pd.RangeIndex(len(findings.status), name="dataset")
        return LmmFits.of_many(self.model, findings, self.reml, labels, responses, None)


@dataclass(frozen=True, eq=False, repr=False)
class LmmFits(_Mixed, Fits):
    """Fits of one mixed model to many responses. `fits[k]` and `fits.loc[label]` are whole `LmmFit`s."""

    model: "Lmm"
    reml: bool
    _report: Report
    _solved: Solved
    _responses: np.ndarray
    _offsets: np.ndarray | None

    @classmethod
    def of_many(
        cls, model: "Lmm", solved: Solved, reml: bool, labels: pd.Index, Y: np.ndarray, offsets: np.ndarray | None
    ) -> Self:
        report = Report(model, solved.maximum)
        found = report.estimates(solved)
        last = Last(found.values, found.loglik)
        if (solved.status > BOUNDARY).any():
            report = Report(model, (verified := _verified(solved)).maximum)
            found = report.estimates(verified)
        return cls(report.layout(), found, False, last, labels, model, reml, report, solved, Y, offsets)

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, each response's covariance of a level's random effects."""
        return {name: self._report.random_cov(name) for name in self.model.factors}

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, str):
            return super().__getitem__(which)
        solved, y = rows_of(self._solved, which), self._responses[which]
        offset = None if self._offsets is None else self._offsets[which]
        if y.ndim == 1:
            model = replace(self.model, frame=self.model.frame.with_response(y, offset))
            result: Any = LmmFit.of(model, _verified(solved), self.reml)
        else:
            result = self.of_many(self.model, solved, self.reml, self.labels[which], y, offset)
        return replace(result, _replicate_of=self._replicate_of)

    @property
    def _findings(self) -> Solved:
        return self._solved


def _verified(solved: Solved) -> Solved:
    maximum, loglik = unless_failed((solved.maximum, solved.loglik), np.asarray(solved.status <= BOUNDARY))
    return solved._replace(maximum=maximum, loglik=loglik)
