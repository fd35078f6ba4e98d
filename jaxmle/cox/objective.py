"""The partial likelihood as an objective for Newton's method, in the coefficients of a design's basis.

The first column of the basis is the intercept, which the partial likelihood cannot see. A quadratic in its coefficient
keeps that at zero. It adds nothing to the maximum, and leaves the other coefficients and their errors as they are.
"""

from functools import cached_property

import numpy as np

from jaxmle.cox.partial import PartialLikelihood
from jaxmle.cox.response import risk_sets, sampled_rows
from jaxmle.cox.risk_sets import RiskSets
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.solver.newton import Point


class StudyRows:
    """Some rows of a frame, with their design and their risk sets."""

    def __init__(self, frame: ModelFrame, rows: np.ndarray | slice = slice(None)) -> None:
        self.frame, self.rows, self.X = frame, rows, frame.mean.fixed.matrix[rows]
        self.offset = 0.0 if frame.mean.offset is None else frame.mean.offset[rows]

    @cached_property
    def sets(self) -> RiskSets:
        return risk_sets(self.frame, None, self.rows)

    @cached_property
    def sample(self) -> "StudyRows | None":
        """A sample of the frame's rows, unless these are one or are few."""
        rows = sampled_rows(self.frame) if isinstance(self.rows, slice) else None
        return None if rows is None else StudyRows(self.frame, rows)


@pytree("cohort")
class CoxObjective:
    """The log partial likelihood of a cohort without frailties. Any `weights` replace those of its frame's rows."""

    cohort: StudyRows
    weights: Array | None = None

    def first_aux(self, z: Array, axes: Array) -> tuple[()]:
        return ()

    def evaluate(self, z: Array, aux: object) -> Point:
        at = self.at(z)
        return self.point(z, at.value, at.observed - at.expected, at.information(self.cohort.X))

    def approximate(self, z: Array, aux: object, is_rough: bool) -> Point:
        """Evaluate with the information of a sample of the rows, scaled up to all the events."""
        if (sample := self.sample) is self or not len(sample.sets.events):
            return self.evaluate(z, aux)
        at, scale = self.at(z), self.sets.terms.weights.sum() / sample.sets.terms.weights.sum()
        return self.point(z, at.value, at.observed - at.expected, scale * sample.at(z).information(sample.cohort.X))

    @cached_property
    def sample(self) -> "CoxObjective":
        """The objective on a sample of the rows, or this one if they are too few for sampling to pay."""
        return self if self.cohort.sample is None else CoxObjective(self.cohort.sample, self.weights)

    @cached_property
    def sets(self) -> RiskSets:
        cohort = self.cohort
        return cohort.sets if self.weights is None else risk_sets(cohort.frame, self.weights, cohort.rows)

    def at(self, z: np.ndarray, added: np.ndarray | float = 0.0) -> PartialLikelihood:
        """The partial likelihood at the coefficients that lead `z`, with some effects `added` to the predictors."""
        X = self.cohort.X
        return PartialLikelihood(self.sets, X @ z[: X.shape[1]] + self.cohort.offset + added)

    def point(self, z: np.ndarray, value: Array, slopes: np.ndarray, information: np.ndarray) -> Point:
        """Join a value, its `slopes` in the rows' predictors and its information, and tie the intercept down."""
        X, stiffness = self.cohort.X, max(1.0, self.sets.terms.weights.sum())
        gradient, hessian = np.pad(slopes @ X, (0, len(z) - X.shape[1])), -(information + information.T) / 2
        gradient[0], hessian[0], hessian[:, 0], hessian[0, 0] = -stiffness * z[0], 0.0, 0.0, -stiffness
        return Point(np.asarray(value - stiffness * z[0] ** 2 / 2), gradient, hessian)
