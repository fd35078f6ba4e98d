"""What one fit of a regression shares with many: its coefficients, their tests, and its marginal means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from jaxmle.models.degrees import Z
from jaxmle.models.means import Means, marginal_means
from jaxmle.models.uncertainty import RegressionUncertainty
from jaxmle.problem.options import require_flag
from jaxmle.regression.specification import Specification
from jaxmle.results.adjustment import adjusted
from jaxmle.results.result import Result, frozen
from jaxmle.results.wald import exponentiated


@dataclass(frozen=True, eq=False, repr=False)
class RegressionResult(Result):
    """It holds its model and so its data, and can always fit them again.

    `ddf` is `"z"`; in a linear model `"satterthwaite"`, the default, or `"kenward-roger"`; or in a meta-analysis with
    a random term `"knapp-hartung"`, its default.
    """

    _estimator: Any  # a `RegressionEstimator`

    @property
    def model(self) -> Specification:
        """The model that was fitted, with its data."""
        return self._estimator.model

    @property
    def coef(self) -> Any:
        """The coefficients of every predictor by name, NaN where aliased. Many fits have a row per response."""
        names = self._errors.parameters.coefficient_names
        leaves = dict(zip((part.path for part in self._errors.components), self._values, strict=True))
        values = np.concatenate([leaves[path,] for path in self._errors.parameters.coefficients], -1)
        return pd.Series(values, names) if values.ndim == 1 else pd.DataFrame(values, self._labels, names)

    @property
    def sigma(self) -> Any:
        """The residual standard deviation of a row of weight 1, or the family's `size`, `precision`, `phi` or `shape`.

        For a gamma it is the coefficient of variation, and for a quasi family the root of the dispersion. It is 1 for
        a family that has none, and NaN where `dispersion=` makes it differ by row.
        """
        ones, response = np.ones_like(self.loglik), self.model.response
        if response.is_numeric and "dispersion" in self.model.frame.predictors:
            return ones * np.nan
        if self._solution.dispersion is not None:
            return np.sqrt(self._solution.dispersion)
        name = response.dispersion_name or "sigma"
        return self.params[name] ** response.sigma_power if name in self.params else ones * 1.0

    @property
    def reml(self) -> bool:
        """Whether the coefficients were integrated out."""
        return bool(self._estimator.options.reml)

    @property
    def kept(self) -> np.ndarray:
        """Which rows of the data were fitted."""
        self.model.frame.require_rows()
        return frozen(self.model.frame.kept)

    def table(
        self, level: float = 0.95, *, ddf: str | None = None, exponentiate: bool = False, adjust: str | None = None
    ) -> pd.DataFrame:
        """The coefficients, with standard errors, Wald tests of zero and Wald intervals: t where the model allows.

        A fit with `predictor` lists its other parameters too.

        Args:
            exponentiate: Give odds or rate ratios, with their errors and intervals.
            adjust: Correct the p-values by `"fdr"`, `"holm"` or `"bonferroni"`: of many fits, across the responses.
        """
        table = (
            Result.table(self._tested_by(ddf), level)
            if not self.model.response.is_ready_made
            else self._each(lambda fit: fit._errors.coefficients(ddf).table(level))
        )
        return adjusted(exponentiated(table, exponentiate), adjust, self._labels)

    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        names: str | Sequence[str] | None = None,
        ddf: str | None = None,
    ) -> pd.DataFrame:
        """Intervals for the coefficients, the family's parameters, the standard deviations and the correlations.

        By default and by `"wald"`, those of the coefficients are `table()`'s. The default for a parameter near its
        limit comes from the criterion that was maximized. A `"profile"` is of the likelihood, even after REML.
        """
        if ddf is not None and method in ("profile", "percentile"):
            raise ValueError(f"ddf is for Wald intervals, so it does not go with method={method!r}.")
        ends = super(RegressionResult, self._tested_by(ddf)).confint(level, method, names=names)
        has_degrees = self.model.is_linear or self._solution.dispersion is not None
        if has_degrees and (method == "wald" or not (method or (self._replicate_of and self._labels is not None))):
            own, count = (
                self.table(level, ddf=ddf)[["lower", "upper"]].to_numpy(),
                len(self._errors.parameters.coefficient_names),
            )
            own, chosen = own.reshape(self.loglik.size, count, 2), np.array(self._parameters.chosen(names))
            ends.loc[np.tile(chosen < count, len(own))] = own[:, chosen[chosen < count]].reshape(-1, 2)
        return ends

    def contrast(
        self,
        hypotheses: Any,
        *,
        joint: bool = False,
        level: float = 0.95,
        ddf: str | None = None,
        adjust: str | None = None,
    ) -> pd.DataFrame:
        """Wald tests of linear hypotheses, such as `"a - b = 0"` or a list of them, singly or jointly."""
        require_flag("joint", joint)
        return adjusted(
            self._each(lambda fit: fit._errors.coefficients(ddf).contrast(hypotheses, joint, level)),
            adjust,
            self._labels,
        )

    def anova(self, type: int = 2, *, ddf: str | None = None, adjust: str | None = None) -> pd.DataFrame:
        """A Wald test of each term, given the others that do not contain it, or given all (`type=3`)."""
        return adjusted(self._each(lambda fit: fit._errors.coefficients(ddf).anova(type)), adjust, self._labels)

    def means(
        self,
        factors: Any = (),
        by: Any = (),
        *,
        at: Any = None,
        weights: str = "equal",
        scale: str = "response",
        random: Any = False,
        predictor: str | None = None,
        ddf: str | None = None,
    ) -> Means:
        """Marginal means for the levels of one factor or several, within each level of `by`.

        Args:
            at: A value, or a list of them, for any column. Other numbers are held at their means.
            weights: How the other factors are averaged: `"equal"`, or `"proportional"` to their rows.
            scale: `"link"` leaves the link as it is.
            random: `"average"` averages the expected response over the random effects, which are otherwise zero.
            predictor: The name of a predictor other than the first, such as `"zero_inflation"`.
        """
        return marginal_means(self._errors, ddf, factors, by, at, weights, scale, random, predictor, None)

    def slopes(
        self,
        variable: str,
        factors: Any = (),
        by: Any = (),
        *,
        at: Any = None,
        weights: str = "equal",
        predictor: str | None = None,
        ddf: str | None = None,
    ) -> Means:
        """The slopes of a predictor in a numeric `variable`, averaged as in `means`."""
        return marginal_means(self._errors, ddf, factors, by, at, weights, "link", False, predictor, variable)

    @property
    def _errors(self) -> RegressionUncertainty:
        return cast(RegressionUncertainty, self._uncertainty)

    def _each(self, table: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        """A table of all the fits at once, or where their errors are not arrays, of each in turn."""
        if (labels := self._labels) is None or not self.model.wide_blocks:
            return table(self)
        return pd.concat(list(map(table, cast(Any, self))), keys=labels.to_flat_index())

    def _tested_by(self, ddf: str | None) -> Self:
        """Under `ddf="z"`, the fit without its clusters' degrees of freedom."""
        if self._errors.method(ddf) != Z or not self._sandwich or self._sandwich.cluster_df is None:
            return self
        return replace(self, _sandwich=self._sandwich._replace(cluster_df=None))
