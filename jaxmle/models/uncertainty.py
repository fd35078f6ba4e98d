"""A regression's `Uncertainty`: by its information or a sandwich, with the degrees of freedom that `ddf` asks for."""

from collections.abc import Callable
from dataclasses import field
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxmle.models.coefficients import Coefficients
from jaxmle.models.degrees import KENWARD_ROGER, KNAPP_HARTUNG, SATTERTHWAITE, Z, read_ddf, with_errors
from jaxmle.models.errors import Errors, Fitted, WideErrors
from jaxmle.models.estimates import basis_coefficients, components_of
from jaxmle.models.kenward_roger import as_errors, kenward_roger
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.regression.linear import LinearSolver
from jaxmle.regression.parameters import Component, Parameters
from jaxmle.regression.solve import Solver
from jaxmle.regression.specification import Specification
from jaxmle.results.uncertainty import MOST_IN_COV, Uncertainty
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.tracing.settings import double_precision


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
        return Coefficients(self.parameters, estimate, errors, solution.limits, self.labels, binding=solution.binding)

    def fitted(self, ddf: str | None = None) -> Fitted:
        """One fit with the distribution of its effects, for predictions."""
        return self._fitted_by(self.method(ddf))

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

    def degrees(self, slopes: np.ndarray | None) -> np.ndarray | None:
        """A function's degrees of freedom are those of the part of it that the coefficients make."""
        if not self.has_leverage:
            return self.derived_df
        transform, errors = self.parameters.transform, self.coefficients().errors
        positions = {name: k for k, name in enumerate(self.reported.names)}
        places = [positions[name] for name in self.parameters.coefficient_names]
        if slopes is not None:
            return errors.degrees(slopes[..., places] @ transform)
        df = np.repeat(cast(np.ndarray, self.derived_df), len(positions), -1)
        df[..., places] = errors.degrees(transform)
        return df

    def _leverage(self, method: str | None) -> Any:
        return self.sandwich.leverage if self.sandwich and method != Z else None

    def _shared_df(self, method: str | None) -> Any:
        """The degrees of freedom that all tests of the coefficients share, if they do; None for z tests too."""
        if method == Z:
            return None
        if self.sandwich and self.sandwich.cluster_df is not None:
            return self.sandwich.cluster_df
        if method == KNAPP_HARTUNG or (self.model.is_linear and self.sandwich) or self.solution.dispersion is not None:
            return self.model.frame.nobs - self.model.estimated_rank
        return None

    def _fitted_by(self, method: str | None) -> Fitted:
        if method not in self._fitted:
            solution, factor = with_errors(self.model, self.solution, method)
            # Without a wide factor the effects are all random, and their conditional variance takes no factor.
            scale = factor if self.model.wide_blocks else 1.0
            scale = scale if solution.dispersion is None else solution.dispersion
            df = np.inf if method == Z and self.model.is_linear else self._shared_df(method)
            self._fitted[method] = Fitted(
                self.solver(), solution, df, scale, self.sandwich and self.sandwich.wide_scores, self._leverage(method)
            )
        return self._fitted[method]

    @cached_property
    def _kenward_roger(self) -> list[np.ndarray]:
        """The three results of `kenward_roger`, each with any axis of responses first."""
        if not self.model.is_linear or self.model.wide_blocks:
            raise ValueError("Kenward and Roger's method is for lmm, without a fixed factor of very many levels.")
        batch, solver = self.solution.status.shape, cast(LinearSolver, self.solver())
        if not solver.method.reml:
            raise ValueError("Kenward and Roger's method is for REML fits. Refit with reml=True.")
        if self.sandwich:
            raise ValueError("Kenward and Roger's method takes the model at its word, which robust() does not.")
        with double_precision():
            by_response = [kenward_roger(solver, rows_of(self.solution, k)) for k in np.ndindex(batch)]
        return [np.reshape(parts, (*batch, *parts[0].shape)) for parts in zip(*by_response, strict=True)]
