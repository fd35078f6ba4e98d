"""A regression's fits to many responses, or to many groups of rows."""

from dataclasses import dataclass

import numpy as np

from jaxmle.models.result import RegressionResult
from jaxmle.regression.parameters import Point
from jaxmle.results.fits import Fits
from jaxmle.solver.solution import unless_failed


@dataclass(frozen=True, eq=False, repr=False)
class RegressionFits(RegressionResult, Fits):
    """Fits of one regression to many responses or groups of rows. `fits[k]` and `fits.loc[label]` are whole fits."""

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, each response's covariance of a level's random effects."""
        found = {}
        for own in self.model.factors:
            found[own.name] = cov = np.zeros((len(self), len(own.effects), len(own.effects)))
            for root, _, span in (terms := list(self._errors.parameters.term_roots(Point.of(self._solution), own))):
                place = slice(span.start - terms[0][2].start, span.stop - terms[0][2].start)
                cov[:, place, place] = root @ root.mT
        found |= {own.name: np.array([fit.random_cov[own.name] for fit in self]) for own in self.model.fields}
        return unless_failed(found, self.converged)

    @property
    def residual_cov(self) -> np.ndarray:
        """Each response's covariance of the residuals."""
        return unless_failed(np.array([fit.residual_cov for fit in self]), self.converged)
