"""A regression's fits to many responses, or to many groups of rows."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmle.models.fits.result import RegressionResult
from jaxmle.models.separate.stacking import always, stacked_tables
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.results.fits import Fits
from jaxmle.solver.solution import unless_failed


@immutable(eq=False, repr=False)
class RegressionFits(RegressionResult, Fits):
    """The fits of one regression to many responses, groups or markers. `fits[k]` is a `RegressionFit`.

    Their tables are indexed by label and name. A fit has NaN for a parameter that it lacks, and for any test that needs
    that parameter.
    """

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, an array of each fit's covariance of a level's random effects."""
        covariances = {
            term.name: term.covariance_matrix(ModelPoint.of(self._solution), placement)
            if term.is_unstructured
            else np.array([fit.random_cov[term.name] for fit in self])
            for term, placement in self.model.placed
            if not term.is_in_mean
        }
        return unless_failed(covariances, self.converged)

    @property
    def residual_cov(self) -> np.ndarray:
        """An array of each fit's covariance of the residuals."""
        return unless_failed(np.array([fit.residual_cov for fit in self]), self.converged)

    def effects(self, *arguments: Any, **options: Any) -> pd.DataFrame:
        """Estimate each fit's average marginal effects, in one table by label, with NaN where a fit failed.

        The `arguments` and `options` are those of `RegressionFit.effects`.
        """
        return stacked_tables(self, lambda fit: fit.effects(*arguments, **options), always)
