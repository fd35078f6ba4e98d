"""A regression's fit to one response: its effects, predictions, simulations and diagnostics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import field
from functools import cached_property, partial, wraps
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxmle.models.checks import diagnostics
from jaxmle.models.checks.influence import influence
from jaxmle.models.fits import meta
from jaxmle.models.fits.result import RegressionResult
from jaxmle.models.fits.summary import summary
from jaxmle.models.inference.errors import Fitted, Weights
from jaxmle.models.inference.monte_carlo import monte_carlo_error
from jaxmle.models.marginal.effects import average_effects
from jaxmle.models.predictions import curves, group_values
from jaxmle.models.predictions import expected as prediction
from jaxmle.models.predictions.simulation import simulate
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import listing
from jaxmle.problem.options import generator
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.terms.base import Placement, RandomTerm
from jaxmle.results.fit import Fit
from jaxmle.results.result import frozen
from jaxmle.results.summary import Summary
from jaxmle.tracing.settings import double_precision

Report = TypeVar("Report")


def _kept_in_pickles(report: Callable[["RegressionFit"], Report]) -> Callable[["RegressionFit"], Report]:
    """Decorate a report that calls a user's covariance function. A pickle that lacks the function stores the report."""

    @wraps(report)
    def stored_or_computed(fit: "RegressionFit") -> Report:
        stored, name = fit._pickled_reports, report.__name__
        return deepcopy(stored[name]) if name in stored else report(fit)

    return stored_or_computed


@immutable(eq=False, repr=False)
class RegressionFit(RegressionResult, Fit):
    """The fit of a regression to one response.

    `params` holds a vector of coefficients for each predictor, such as `mean`; the scalar parameters, such as `sigma`;
    and `sd` and `cor` by grouping factor.
    """

    _pickled_reports: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    @_kept_in_pickles
    def random_cov(self) -> Mapping[str, pd.DataFrame]:
        """The covariance of a level's random effects, for each grouping factor or structured term."""
        placed = [(term, placement) for term, placement in self.model.placed if not term.is_in_mean]
        tables = _LazyTables({term.name: partial(self._table_of, term, placement) for term, placement in placed})
        return dict(tables) if self.model.is_unstructured else tables

    @property
    @_kept_in_pickles
    def residual_cov(self) -> pd.DataFrame:
        """The covariance of the residuals among the times or places of `residual=`, for a row of weight 1."""
        if not self.model.frame.residual or not (structure := self.model.residual):
            raise ValueError("residual_cov is for an lmm with residual=. Independent residuals have sigma.")
        span, labels = self.model.residual_span, structure.cells.places.labels
        with double_precision():
            return pd.DataFrame(
                structure.fitted_matrix(self._solution.z[span], self._solution.side[span]), labels, labels
            )

    @property
    @_kept_in_pickles
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """A table of the conditional modes for each grouping factor, with a row per level and a column per effect."""
        return self._effect_tables(lambda posterior, rows: rows @ posterior.modes)

    @property
    @_kept_in_pickles
    def random_stderr(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of the random effects given the data and the parameters, shaped like them."""
        return self._effect_tables(lambda posterior, rows: np.sqrt(posterior.variances(rows)))

    @cached_property
    def monte_carlo_error(self) -> pd.Series:
        """The standard deviation that the probes of `approximate=True` give each estimate, and lastly `loglik`.

        It is zero for an exact fit.
        """
        if not self._estimator.options.is_approximate or not self.converged:
            names = [*self._parameters.names, "loglik"]
            return pd.Series(0.0 if self.converged else np.nan, names, name="monte_carlo_error")
        with double_precision():
            return monte_carlo_error(self._fitted_as_modelled, self._errors.parameters, self._parameters)

    @cached_property
    def fitted(self) -> np.ndarray:
        """The expected response of each row kept, with its random effects. With `trials`, it is a proportion."""
        return frozen(np.asarray(self.predict()))

    @property
    def residuals(self) -> np.ndarray:
        """The response minus `fitted`, which with `trials` is a proportion. `residual_table` has other kinds."""
        frame = self.model.frame
        if not self.model.response.is_numeric:
            raise ValueError("residuals needs a numeric response with an expected value. Try residual_table().")
        with np.errstate(invalid="ignore"):
            return np.asarray(frame.response) / frame.columns.get("trials", 1.0) - self.fitted

    def predict(
        self,
        data: Any = None,
        random: bool | str = True,
        *,
        interval: str | None = None,
        level: float = 0.95,
        scale: str = "response",
        predictor: str | None = None,
        trials: Any = None,
        var_weights: Any = None,
        known_variance: Any = None,
    ) -> Any:
        """Predict the expected response for each row of `data`, or for a categorical response the chance of each level.

        Args:
            data: A table with the columns that the formulas read. The default is the fitted rows.
            random: Whether to use the effects of each row's groups, and what its neighbours say of its residual. Those
                of an unseen group are zero. `"average"` averages over new groups.
            interval: `"confidence"` for the expected response or `"prediction"` for a new one, which with
                `random=False` comes from new groups. Either gives a table with `estimate`, `lower` and `upper`.
            level: The coverage of the interval.
            scale: `"link"` gives the linear predictor instead.
            predictor: One predictor alone, such as `"zero_inflation"` for the chance of an extra zero.
            trials: The rows' numbers of trials, where the result depends on them, as a prediction interval does: a
                number or an array. By default they are read from the column that the model named.
            var_weights: The rows' variance weights, in the same way.
            known_variance: The rows' known variances, in the same way.

        Returns:
            A value for each row, or a DataFrame if there is an `interval` or the response is categorical.
        """
        sides = {"trials": trials, "var_weights": var_weights, "known_variance": known_variance}
        report = lambda fitted: prediction.predict(fitted, data, random, interval, level, scale, predictor, sides)
        with double_precision():
            return (
                self._errors.with_effects(report, random) if interval == "confidence" else report(self._errors.fitted())
            )

    def predict_function(
        self, function: Callable[[Any, Any], Any], data: Any = None, random: bool | str = True, *, level: float = 0.95
    ) -> pd.DataFrame:
        """Estimate any function of each row's parameters, such as a nonlinear model's curve or a group's half-life.

        Args:
            function: A JAX function of the parameters and the table, which it receives as a log-likelihood does, with a
                value of each predictor for each row. It returns a number for each row.
            data: A table with the columns that the formulas and the function read. The default is the fitted rows.
            random: Whether to use the effects of each row's groups. Those of an unseen group are zero, and their
                variance adds to the error. `"average"` averages the function over new groups.
            level: The coverage of the intervals.

        Returns:
            A table with a row for each row, and the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        self._require_maximum("predict a function")
        with double_precision():
            return self._errors.with_effects(
                lambda fitted: group_values.predict_function(fitted, function, data, random, level), random
            )

    def group_coefficients(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        """Estimate each group's coefficients, as its random effects plus the fixed coefficients of the same names.

        Args:
            level: The coverage of the intervals.

        Returns:
            For each term such as (1 + x | g), by its name in `random_effects`, a table that is indexed by `level` and
            `name`, with the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        self._require_maximum("give each group's coefficients")
        with double_precision():
            return self._errors.with_effects(
                lambda fitted: group_values.group_coefficients(fitted, self._errors.parameters, level)
            )

    def effects(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | Sequence[str] = (),
        *,
        data: Any = None,
        random: bool | str = True,
        predictor: str | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate average marginal effects on the scale of the expected response, with tests and intervals.

        The effect of a number is its slope. That of a factor is each level's change from the first, and that of a
        column of zeros and ones is the change from 0 to 1. A categorical response has an effect on each level's chance.

        Args:
            variables: The name of a column, or several. The default is every column that the terms read.
            by: Columns of the table, within each level of which the rows are averaged.
            data: A table of other rows to average over. The default is the fitted rows, with their weights.
            random: Whether each row keeps the effects of its groups, as in `predict`. Otherwise they are zero.
                `"average"` averages each row over new groups, which gives the effect in the population.
            predictor: One predictor alone, through its inverse link.
            level: The coverage of the intervals.

        Returns:
            A DataFrame like that of `table`, with a row for each effect.
        """
        self._require_maximum("have effects")
        with double_precision():
            return average_effects(self._errors, variables, by, data, random, predictor, level)

    def quantile(
        self,
        p: Any,
        data: Any = None,
        random: bool | str = True,
        *,
        level: float = 0.95,
        trials: Any = None,
        var_weights: Any = None,
    ) -> pd.DataFrame:
        """Estimate quantiles of the response for each row, such as the median lifetime, with errors and intervals.

        Args:
            p: A probability strictly between 0 and 1, or several.
            data: A table with the columns that the formulas read. The default is the fitted rows.
            random: Whether to use the effects of each row's groups. `"average"` gives the quantiles of all new groups
                together.
            level: The coverage of the intervals.
            trials: The rows' numbers of trials, as in `predict`.
            var_weights: The rows' variance weights, as in `predict`.

        Returns:
            A table indexed by row and `p`, with the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        sides = {"trials": trials, "var_weights": var_weights}
        with double_precision():
            return self._errors.with_effects(
                lambda fitted: curves.quantiles(fitted, p, data, random, level, sides), random
            )

    def survival(
        self,
        time: Any,
        data: Any = None,
        random: bool | str = True,
        *,
        level: float = 0.95,
        trials: Any = None,
        var_weights: Any = None,
    ) -> pd.DataFrame:
        """Estimate the chance that each row's response exceeds `time`, with errors and intervals.

        Args:
            time: A value of the response, or several.
            data, random, level, trials, var_weights: These are as in `quantile`.

        Returns:
            A table indexed by row and `time`, with the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        sides = {"trials": trials, "var_weights": var_weights}
        with double_precision():
            return self._errors.with_effects(
                lambda fitted: curves.survival(fitted, time, data, random, level, sides), random
            )

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """Draw new responses, with new random effects, and return them as an array of shape `(n, nobs)`.

        Nothing is censored. A categorical response is drawn as its levels if they are numbers, or else their positions.

        Args:
            n: The number of simulations.
            seed: An integer or a JAX key. By default, the draws differ from call to call.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"The number of simulations must be a positive whole number, not {n!r}.")
        self._require_maximum("simulate")
        with double_precision():
            drawn = simulate(self._errors.fitted(), int(n), generator(seed))
        levels = np.array(self.model.frame.response_levels)
        if not self.model.response.is_numeric and levels.dtype.kind in "biuf":
            return levels[drawn.astype(int)] * 1.0
        return drawn

    def residual_table(self, seed: Any = 0) -> pd.DataFrame:
        """Return a table of each row's `response`, `pearson`, `deviance` and `quantile` residuals.

        The last are standard normal if the model holds. They are random in a `glmm`, and where the response is discrete
        or censored. `seed`, an integer or a JAX key, fixes those draws.
        """
        with double_precision():
            return diagnostics.residual_table(self._fitted_as_modelled, generator(seed))

    def check(self, n: int = 1000, seed: Any = 0) -> pd.DataFrame:
        """Test for overdispersion and for excess zeros, against responses simulated from the fit.

        Args:
            n: The number of simulations, at least 20.
            seed: An integer or a JAX key.

        Returns:
            A table of each statistic's `observed` and `expected` value, their `ratio`, and a `pvalue`.
        """
        self._require_maximum("be checked")
        with double_precision():
            return diagnostics.check(self._fitted_as_modelled, n, generator(seed))

    def influence(self, by: Any = None) -> pd.DataFrame:
        """Return a table of each row's `leverage` and `cooks_distance`, and of what it adds to each coefficient.

        That is the estimate less the one without the row, with the variances held: exactly in a linear model, and
        otherwise after one Newton step.

        Args:
            by: A column's name or a label for each row, to leave out whole groups instead.
        """
        self._require_maximum("have influential rows")
        if self._solution.is_on_kink:
            raise ValueError("influence needs the likelihood's curvature, which a kink hides. Refit without the rows.")
        with double_precision():
            return influence(self._fitted_as_modelled, by)

    def r2(self) -> pd.Series:
        """Return Nakagawa's `marginal` and `conditional` R², and the `icc`, as a Series.

        The first counts the fixed terms alone, and the second the random terms too. `icc` is the groups' share of the
        variance that the fixed terms leave.

        An `lmm` or `glm` that is ordinary or weighted least squares has the usual R² for both.
        """
        self._require_maximum("have an R²")
        with double_precision():
            return diagnostics.explained_shares(self._errors.fitted())

    def heterogeneity(self, level: float = 0.95) -> pd.Series:
        """Measure how much the studies of a meta-analysis differ.

        Args:
            level: The coverage of the interval for a new study.

        Returns:
            A Series. `tau` and `tau2` are the standard deviation and the variance between the studies, `Q`, `df` and
            `pvalue` are Cochran's test, and `I2` is the share of the variance that lies between the studies.
            `estimate`, `lower` and `upper` predict a new study's true effect.
        """
        self._require_maximum("report its heterogeneity")
        with double_precision():
            return meta.heterogeneity(self._errors.fitted(), level)

    def summary(self, *, ddf: str | None = None) -> Summary:
        """Return a report of the fit, which shows as text or in a notebook as HTML. `ddf` is as in `table`."""
        return summary(self, ddf)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._pickled_reports or not self.converged or not self._estimator.has_unpicklable_kind:
            return state
        names = ["random_cov", "random_effects", "random_stderr", *["residual_cov"] * bool(self.model.frame.residual)]
        return state | {"_pickled_reports": {name: getattr(self, name) for name in names}}

    def __repr__(self) -> str:
        return f"<Fit of {self.model.frame.formula!r} by {self._method}: {self.status}, loglik {self.loglik:.8g}>"

    @property
    def _fitted_as_modelled(self) -> Fitted:
        """The fit with the errors that the model implies, and no sandwich, as a check of the model needs."""
        return self._estimator.as_modelled(self._modelled)

    def _table_of(self, term: RandomTerm, placement: Placement) -> pd.DataFrame:
        with double_precision():
            matrix = term.covariance_matrix(ModelPoint.of(self._solution), placement)
        return pd.DataFrame(matrix, term.effect_names, term.effect_names)

    def _effect_tables(self, compute: Callable[[Posterior, Weights], np.ndarray]) -> dict[str, pd.DataFrame]:
        """A table for each random term. `compute` takes the effects' distribution, and the term's weights on them."""
        tables, spans = {}, self.model.effect_spans
        for term, span in zip(self.model.effects, spans, strict=False):
            if term.is_in_mean:
                continue
            rows, values = term.to_user, np.full(term.to_user.shape[0], np.nan)
            if self.converged:
                with double_precision():
                    posterior = self._errors.fitted().posterior
                    shape = rows.shape[0], spans[-1].stop
                    columns = rows.indices + span.start
                    values = compute(posterior, type(rows)((rows.data, columns, rows.indptr), shape))
            tables[term.name] = term.table(values)
        return tables


class _LazyTables(Mapping[str, pd.DataFrame]):
    """Tables by name, which are computed only when read, since a long series has no room for its covariance."""

    def __init__(self, tables: Mapping[str, Callable[[], pd.DataFrame]]) -> None:
        self._tables = tables

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self._tables[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"<Covariance tables for {listing(list(map(repr, self)))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
