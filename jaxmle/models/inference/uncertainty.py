"""A regression's `Uncertainty`: by its information or a sandwich, with the degrees of freedom that `ddf` asks for."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from jaxmle.covariances.kinds import KINDS
from jaxmle.models.fits.estimates import basis_coefficients, components_of
from jaxmle.models.inference.adjusted_likelihood import adjusted_maximum, with_adjusted_errors
from jaxmle.models.inference.coefficients import Coefficients
from jaxmle.models.inference.degrees import KENWARD_ROGER, KNAPP_HARTUNG, SATTERTHWAITE, Z, read_ddf, with_errors
from jaxmle.models.inference.errors import Errors, Fitted, WideErrors
from jaxmle.models.inference.kenward_roger import as_errors, kenward_roger, resummed
from jaxmle.models.predictions.expected import read_random
from jaxmle.numerics.coded import dense
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.regression.coordinates.parameters import Component, Parameters
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.solve import Solver, residual_df
from jaxmle.regression.specification import Specification
from jaxmle.results.uncertainty import MOST_IN_COV, Uncertainty
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.tracing.settings import double_precision

Report = TypeVar("Report")
# From so many rows for each variance parameter on, Satterthwaite's tests are taken as they are.
_ENOUGH_ROWS = 100


@immutable(eq=False)
class RegressionUncertainty(Uncertainty):
    """The one source of errors for a regression's tables, contrasts, tests of terms, means and predictions."""

    solution: Solution  # its errors are without Knapp and Hartung's factor
    parameters: Parameters
    reported: ParameterMap
    solver: Callable[[], Solver]  # built only where the effects are needed
    labels: Any  # of the responses, if there are many
    _fitted: dict[str | None, Fitted] = field(default_factory=dict, init=False)

    @property
    def model(self) -> Specification:
        return self.parameters.model

    @cached_property
    def components(self) -> list[Component]:
        return components_of(self.parameters, with_errors(self.model, self.solution)[0])[0]

    def method(self, ddf: str | None = None) -> str | None:
        """The method for degrees of freedom that `ddf` names, or the default."""
        return read_ddf(self.model, ddf, bool(self.sandwich))

    def coefficients(self, ddf: str | None = None) -> Coefficients:
        """The coefficients with their errors, ready for any contrast."""
        method = self.method(ddf)
        solution, df = with_errors(self.model, self.solution, method)[0], self._shared_df(method)
        estimate, root = basis_coefficients(self.parameters, solution)
        estimate = np.where(solution.converged[..., None] | (self.labels is None), estimate, np.nan)
        is_satterthwaite = method == SATTERTHWAITE and df is None
        spread = solution.cov_spread if is_satterthwaite else None
        errors: Errors | WideErrors = Errors(root, spread, df, leverage=self._leverage(method))
        if solution.wide_variance is not None and solution.converged:
            errors = WideErrors(self._fitted_by(method), self.parameters.dense, df, is_satterthwaite)
        if method == KENWARD_ROGER:
            errors = as_errors(Errors(root), *self._kenward_roger)
        elif ddf is None and self.checks_satterthwaite:
            adjusted, cov, changes = self._kenward_roger_parts
            errors = Errors(root, spread, adjusted=as_errors(Errors(root), resummed(adjusted, cov), cov, changes))
        return Coefficients(self.parameters, estimate, errors, solution.limits, self.labels, binding=solution.binding)

    def fitted(self, ddf: str | None = None) -> Fitted:
        """One fit with the distribution of its effects, for predictions."""
        return self._fitted_by(self.method(ddf))

    @property
    def checks_satterthwaite(self) -> bool:
        """Whether the default tests are Kenward and Roger's wherever Satterthwaite's would reject too often.

        A covariance structure can have so many parameters that their errors add much to those of the coefficients.
        That share is about four times their number over the rows', so with enough rows it is not worth computing.
        """
        model, count = self.model, self.model.spans.size - self.parameters.dense
        has_users_kind = bool(model.kinds.keys() - KINDS.keys())  # which a pickle may lack
        is_served = self.method() == SATTERTHWAITE and not (model.wide_blocks or model.known or has_users_kind)
        if not (is_served and model.structures and model.frame.nobs < _ENOUGH_ROWS * count):
            return False
        # Their covariance is that of free coefficients. Only REML keeps penalties and constraints off those.
        return bool((method := self.solver().method).reml) or method.penalty is None

    @cached_property
    def adjusted(self) -> Fitted | None:
        """One fit at the maximum of its adjusted likelihood, or None if its own variances serve for intervals."""
        if self.sandwich or (solution := adjusted_maximum(self.solver(), self.solution)) is None:
            return None
        fitted = replace(self, solution=solution).fitted()
        return fitted.with_drift() if self.model.is_linear else fitted

    def with_effects(self, report: Callable[[Fitted], Report], random: Any = True) -> Report:
        """One fit's `report`: a table of estimates with intervals, or a dict of them.

        If it reads smooths, or by `random` the effects of groups, its errors are those of the adjusted likelihood.
        """
        plain: Any = report(self.fitted())
        if not (self.model.frame.has_smooths or read_random(random) is True) or not self.adjusted:
            return cast(Report, plain)
        adjusted: Any = report(self.adjusted)
        if isinstance(plain, dict):
            return cast(Report, {name: with_adjusted_errors(table, adjusted[name]) for name, table in plain.items()})
        return cast(Report, with_adjusted_errors(plain, adjusted))

    def covariance(self) -> np.ndarray:
        """The covariance of all the reported parameters, in shape (..., names, names)."""
        names = self.reported.names
        if len(names) > MOST_IN_COV or (self.model.wide_blocks and self.labels is not None):
            raise ValueError(
                f"This fit has {len(names):,} parameters, too many for a full covariance. Use table or contrast."
            )
        spreads = cast(list[np.ndarray], [part.spread for part in self.components])  # A fit's components all have one.
        spread = np.moveaxis(self.reported.tabled(spreads), 0, -1)
        cov = spread @ spread.mT
        if isinstance(errors := self.coefficients().errors, WideErrors):
            groups = [group for group, _ in self.parameters.coefficients.values() if group]
            places = np.ix_(*[np.concatenate([names.index(group[0]) + np.arange(len(group)) for group in groups])] * 2)
            cov[places] = errors.among(self.parameters.transform, self.fitted()) + 0 * cov[places]
        return cov

    @property
    def derived_df(self) -> np.ndarray | None:
        return np.full(1, self._shared_df(KNAPP_HARTUNG)) if self.method() == KNAPP_HARTUNG else super().derived_df

    @property
    def parameter_df(self) -> np.ndarray | None:
        """None for a linear model, whose variances keep the model's errors beside a sandwich."""
        return None if self.model.is_linear else self.degrees(None)

    @property
    def has_contrast_df(self) -> bool:
        return super().has_contrast_df or self.method() == SATTERTHWAITE

    def degrees(self, slopes: np.ndarray | None) -> np.ndarray | None:
        """A function's degrees of freedom are those of the part of it that the coefficients make.

        Under Satterthwaite's, the rest of its variance counts as known.
        """
        if not self.has_contrast_df:
            return self.derived_df
        transform, errors = self.parameters.transform, self.coefficients(self.method()).errors
        positions = {name: k for k, name in enumerate(self.reported.names)}
        places = [positions[name] for name in self.parameters.coefficient_names]
        if slopes is None:
            df = np.repeat(cast(np.ndarray, self.derived_df), len(positions), -1)
            df[..., places] = errors.degrees(transform)
            return df
        rows = slopes[..., places] @ transform
        if self.sandwich:
            return errors.degrees(rows)
        whole = np.vecdot(slopes @ np.nan_to_num(self.covariance()), slopes)
        with np.errstate(invalid="ignore", divide="ignore"):
            part = errors.stderr(rows) ** 2
            return np.where(part > 0, errors.degrees(rows) * np.square(whole / part), np.inf)

    def _leverage(self, method: str | None) -> Any:
        return self.sandwich.leverage if self.sandwich and method != Z else None

    def _shared_df(self, method: str | None) -> Any:
        """The degrees of freedom that all tests of the coefficients share, if they do; None for z tests too."""
        if method == Z:
            return None
        if self.sandwich and self.sandwich.cluster_df is not None:
            return self.sandwich.cluster_df
        if self.solution.dispersion is not None or method == KNAPP_HARTUNG or (self.model.is_linear and self.sandwich):
            return residual_df(self.model, self.solution)
        return None

    def _fitted_by(self, method: str | None) -> Fitted:
        if method not in self._fitted:
            solution, factor = with_errors(self.model, self.solution, method)
            # Without a wide factor the effects are all random, and their conditional variance takes no factor.
            scale = factor if self.model.wide_blocks else 1.0
            scale = scale if solution.dispersion is None else solution.dispersion
            df = np.inf if method == Z and self.model.is_linear else self._shared_df(method)
            scores, leverage = self.sandwich and self.sandwich.wide_scores, self._leverage(method)
            fitted = Fitted(self.solver(), solution, df, scale, scores, leverage)
            self._fitted[method] = replace(fitted, widening=self._widening) if self.checks_satterthwaite else fitted
        return self._fitted[method]

    def _widening(self, coordinates: Any, df: Any) -> Any:
        return self.coefficients().errors.widening(dense(coordinates)[:, : self.parameters.dense], df)

    @property
    def _kenward_roger(self) -> list[np.ndarray]:
        """`_kenward_roger_parts`, if a user may ask for them."""
        if not self.model.is_linear or self.model.wide_blocks:
            raise ValueError("Kenward and Roger's method is for lmm, without a fixed factor of very many levels.")
        if not self.solver().method.reml:
            raise ValueError("Kenward and Roger's method is for REML fits. Refit with reml=True.")
        if self.sandwich:
            raise ValueError("Kenward and Roger's method takes the model at its word, which robust() does not.")
        return self._kenward_roger_parts

    @cached_property
    def _kenward_roger_parts(self) -> list[np.ndarray]:
        """The three results of `kenward_roger`, each with any axis of responses first."""
        batch, solver = self.solution.status.shape, cast(LinearSolver, self.solver())
        with double_precision():
            by_response = [kenward_roger(solver, rows_of(self.solution, k)) for k in np.ndindex(batch)]
        return [np.reshape(parts, (*batch, *parts[0].shape)) for parts in zip(*by_response, strict=True)]
