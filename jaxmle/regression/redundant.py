"""Coefficients that a part of the rows cannot determine, such as that of a level which one group of `by=` lacks.

Each column that repeats earlier ones in those rows has a standard normal prior on its coefficient. The others make up
for any value of it, so the likelihood keeps its maximum and its integral, and the fit keeps the coordinates of the
whole table. Whatever depends on such a direction is reported as NaN.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.regression.limits import Limits
from jaxmle.regression.specification import Specification

# Of a column whose mean square in the whole table is 1, what the earlier ones may leave if it repeats them.
_LEFT_OVER = 1e-9
# Stands for the infinite error in a direction that nothing determines.
_VAST = 1e8


class Redundant(NamedTuple):
    """The `coordinates` of such columns, and for each a direction that changes no row: (all coordinates, those)."""

    coordinates: np.ndarray
    directions: np.ndarray

    @classmethod
    def find(cls, model: Specification) -> "Redundant":
        coordinates, directions = [], [np.zeros((model.spans.size, 0))]
        for name, span in model.spans.coefficients.items():
            X = model.frame.predictors[name].fixed.matrix
            triangle, kept = np.linalg.qr(X, mode="r") / np.sqrt(len(X)), list[int]()
            for k, column in enumerate(triangle.T):
                recipe = np.linalg.lstsq(triangle[:, kept], column)[0]
                if np.linalg.norm(column - triangle[:, kept] @ recipe) > _LEFT_OVER:
                    kept.append(k)
                    continue
                direction = np.zeros((model.spans.size, 1))
                direction[span[k]], direction[span.start + np.array(kept, int), 0] = 1.0, -recipe
                coordinates.append(span[k])
                directions.append(direction)
        return cls(np.array(coordinates, int), np.hstack(directions))

    def limits(self) -> Limits:
        """For one response. They mark what is undetermined, and take it out of the covariance."""
        size = len(self.directions)
        axes = np.zeros((size, size))
        axes[:, self.coordinates] = self.directions
        return Limits(_VAST * axes[None], (np.eye(size) - axes)[None], np.zeros((1, size)), np.zeros(1))
