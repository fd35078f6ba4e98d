"""What one fit of a regression shares with many: its coefficients, their tests, and its marginal means."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from jaxmle.models.inference.degrees import Z
from jaxmle.models.inference.smooths import smooth_table
from jaxmle.models.inference.term_ratios import ratio_tests
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.models.marginal.means import Means, marginal_means
from jaxmle.models.separate.stacking import MeansOfEach, always, stacked_tables
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.options import require_flag
from jaxmle.regression.specification import Specification
from jaxmle.results.adjustment import adjusted
from jaxmle.results.result import Result, frozen
from jaxmle.results.wald import exponentiated
from jaxmle.tracing.settings import double_precision


@immutable(eq=False, repr=False)
class RegressionResult(Result):
    """The members that the fits of a regression share, whether there is one or many."""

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
        a family that has none, and NaN where `dispersion=` or `residual="fa(...)"` makes it differ by row.
        """
        ones, response = np.ones_like(self.loglik), self.model.response
        if response.is_numeric and "dispersion" in self.model.frame.predictors:
            return ones * np.nan
        if self._solution.dispersion is not None:
            return np.sqrt(self._solution.dispersion)
        name = response.dispersion_name or "sigma"
        if name in self.params:
            return self.params[name] ** response.sigma_power
        return ones * (
            np.nan if self.model.frame.residual and "known_variance" not in self.model.frame.columns else 1.0
        )

    @property
    def reml(self) -> bool:
        """Whether the coefficients were integrated out."""
        return bool(self._estimator.options.reml)

    @property
    def kept(self) -> np.ndarray:
        """A mask of the rows of the data that were fitted, and not dropped as incomplete."""
        self.model.frame.require_rows()
        return frozen(self.model.frame.kept)

    def table(
        self, level: float = 0.95, *, ddf: str | None = None, exponentiate: bool = False, adjust: str | None = None
    ) -> pd.DataFrame:
        """Tabulate the coefficients with their standard errors, Wald tests of zero and Wald intervals.

        A fit with `predictor` lists its other parameters too.

        Args:
            level: The coverage of the intervals.
            ddf: Where the degrees of freedom come from. `"z"` uses none. A linear model takes `"satterthwaite"` or
                `"kenward-roger"`. Its default is the first, but under a covariance structure it widens a test that
                would reject too often. A meta-analysis with a random term has `"knapp-hartung"` as its default.
            exponentiate: Give odds or rate ratios, with their errors and intervals.
            adjust: Correct the p-values by `"fdr"`, `"holm"` or `"bonferroni"`: of many fits, across the responses.

        Returns:
            A DataFrame indexed by name, or by label and name, with the columns `estimate`, `stderr`, `statistic`,
            `pvalue`, `lower` and `upper`. Where the tests are t tests, it also has `df`.
        """
        if self.model.response.is_ready_made:
            table = self._tabulate(lambda fit: fit._errors.coefficients(ddf).table(level))
        else:
            table = Result.table(self._tested_by(ddf), level)
        return adjusted(exponentiated(table, exponentiate), adjust, self._labels)

    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        names: str | Sequence[str] | None = None,
        ddf: str | None = None,
    ) -> pd.DataFrame:
        """Find intervals for the coefficients, the family's parameters, the standard deviations and the correlations.

        Args:
            level: The coverage of the intervals.
            method: `"wald"` or `"profile"`, or for many fits `"percentile"`. By default and by `"wald"`, the intervals
                of the coefficients are `table()`'s. The default for a parameter near its limit comes from the criterion
                that was maximized. A `"profile"` is of the likelihood, even after REML.
            names: The parameters to report, by their names in `cov`. The default is all.
            ddf: The degrees of freedom of Wald intervals, as in `table`.

        Returns:
            A DataFrame indexed by name, with the columns `lower` and `upper`.
        """
        if ddf is not None and method in ("profile", "percentile"):
            raise ValueError(f"ddf is for Wald intervals, so it does not go with method={method!r}.")
        ends = super(RegressionResult, self._tested_by(ddf)).confint(level, method, names=names)
        has_degrees = self.model.is_linear or self._solution.dispersion is not None
        if has_degrees and (method == "wald" or not (method or (self._replicate_of and self._labels is not None))):
            count = len(self._errors.parameters.coefficient_names)
            t_ends = self.table(level, ddf=ddf)[["lower", "upper"]].to_numpy().reshape(self.loglik.size, count, 2)
            chosen = np.array(self._parameters.chosen(names))
            ends.loc[np.tile(chosen < count, len(t_ends))] = t_ends[:, chosen[chosen < count]].reshape(-1, 2)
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
        """Test linear hypotheses about the coefficients, by Wald's method.

        Args:
            hypotheses: Text such as `"a - b = 0"`, or a list of them; a dict of weights by coefficient, or of texts by
                label; or weights in the order of `coef`, with a row for each hypothesis.
            joint: Test all the hypotheses at once, by F or chi-square.
            level: The coverage of the intervals.
            ddf: The degrees of freedom, as in `table`.
            adjust: A correction of the p-values, as in `table`.

        Returns:
            A DataFrame like that of `table` with a row for each hypothesis, or one row for a joint test.
        """
        require_flag("joint", joint)
        return adjusted(
            self._tabulate(lambda fit: fit._errors.coefficients(ddf).contrast(hypotheses, joint, level)),
            adjust,
            self._labels,
        )

    def anova(
        self, type: int = 2, *, test: str = "wald", ddf: str | None = None, adjust: str | None = None
    ) -> pd.DataFrame:
        """Test each fixed term as a whole.

        Args:
            type: 2 tests a term given the others that do not contain it, and 3 given all the others.
            test: `"wald"`, or `"lr"` for likelihood-ratio tests of type 2. Those refit the model by ML without each
                term, and are the more accurate where a coefficient is large or the events are few.
            ddf: The degrees of freedom, as in `table`.
            adjust: A correction of the p-values, as in `table`.

        Returns:
            A DataFrame with a row for each term, and its F or chi-square `statistic`, `df` and `pvalue`.
        """
        if test == "lr" and type == 2 and ddf is None:
            return adjusted(ratio_tests(self), adjust, self._labels)
        if test != "wald":
            raise ValueError("test must be 'wald', or else 'lr' with type=2 and no ddf.")
        return adjusted(self._tabulate(lambda fit: fit._errors.coefficients(ddf).anova(type)), adjust, self._labels)

    def smooths(self, *, adjust: str | None = None) -> pd.DataFrame:
        """Tabulate each smooth's effective degrees of freedom `edf`, with an approximate test that it is zero.

        The `statistic` is F on `df` degrees of freedom where a scale is estimated, and otherwise chi-square. A straight
        line has an `edf` of 1. `adjust` corrects the p-values, as in `table`.
        """
        if (labels := self._labels) is None:
            with double_precision():
                table = smooth_table(self._estimator.as_modelled(self._modelled))
        else:
            table = stacked_tables(self, lambda fit: fit.smooths(), always)
        return adjusted(table, adjust, labels)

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
        """Estimate the mean response at each level of some factors, adjusted for the other terms.

        Args:
            factors: The name of a column, or several. There is a mean for each combination of their levels.
            by: Further columns, within each level of which the means are given and compared.
            at: Maps any column to a value, or to a list of them. Other numbers are held at their means.
            weights: How the other factors are averaged: `"equal"`, or `"proportional"` to their rows.
            scale: `"response"`, or `"link"` to stay on the scale of the linear predictor. `"probability"` gives the
                chance of each level of an ordinal response, as `"response"` does for a multinomial one.
            random: `"average"` averages the expected response over the random effects, which are otherwise zero.
            predictor: The name of a predictor other than the first, such as `"zero_inflation"`.
            ddf: The degrees of freedom, as in `table`.

        Returns:
            A `Means`, whose `table` lists the means, and whose `pairs`, `versus` and `contrast` compare them.
        """
        return self._means(ddf, factors, by, at, weights, scale, random, predictor, None)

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
        """Estimate the slope of a linear predictor in a numeric column, at each level of some factors.

        Args:
            variable: The name of the numeric column.
            factors, by, at, weights, predictor, ddf: These are as in `means`.

        Returns:
            A `Means` of the slopes, which lists and compares them as it does means.
        """
        return self._means(ddf, factors, by, at, weights, "link", False, predictor, variable)

    def _means(self, *arguments: Any) -> Any:
        """The `marginal_means` of all the fits at once; or of each in turn, if they need its smooths' effects."""
        if self._labels is None or not self.model.frame.has_smooths:
            return marginal_means(self._errors, *arguments)
        return MeansOfEach(self, lambda fit: fit._means(*arguments))

    @property
    def _errors(self) -> RegressionUncertainty:
        return cast(RegressionUncertainty, self._uncertainty)

    def _tabulate(self, table: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        """Apply `table` to all the fits at once, or beside a wide factor, whose errors are not arrays, one by one."""
        if (labels := self._labels) is None or not self.model.wide_blocks:
            return table(self)
        return pd.concat(list(map(table, cast(Any, self))), keys=labels.to_flat_index())

    def _tested_by(self, ddf: str | None) -> Self:
        """Under `ddf="z"`, the fit without its clusters' degrees of freedom."""
        if self._errors.method(ddf) != Z or not self._sandwich or self._sandwich.cluster_df is None:
            return self
        return replace(self, _sandwich=self._sandwich._replace(cluster_df=None, leverage=None))
