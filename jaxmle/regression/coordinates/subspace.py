"""The directions in which the coefficients of a predictor are estimated.

A coefficient that `fix=` holds turns its column into an offset, and so takes a direction away.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.formula.design import Design


class Subspace(NamedTuple):
    """The p basis coefficients of a design's dense columns are `origin + directions @ w`, for k free numbers w."""

    origin: np.ndarray  # (p,)
    directions: np.ndarray  # (p, k), orthonormal
    log_scales: np.ndarray  # (k,); their sum turns an integral over w into one over the user's free coefficients

    @classmethod
    def holding(cls, design: Design, held: dict[int, float]) -> "Subspace":
        """The subspace in which some coefficients have `held` values, keyed by position among the design's names."""
        columns, kept = design.basis.columns_in_basis(), ~design.basis.aliased
        values = np.array([held.get(k, np.nan) for k in np.flatnonzero(design.encoding.is_dense)[kept]])
        is_free = np.isnan(values)
        directions, triangle = np.linalg.qr(columns[:, is_free])
        directions, origin = directions * np.sign(triangle.diagonal()), columns[:, ~is_free] @ values[~is_free]
        origin = origin - directions @ (directions.T @ origin)
        return cls(origin, directions, -np.log(abs(triangle.diagonal())))

    def at(self, w: np.ndarray) -> np.ndarray:
        """The basis coefficients (..., p) for the free numbers `w` (..., k)."""
        return self.origin + w @ self.directions.T

    def nearest(self, coefficients: np.ndarray) -> np.ndarray:
        """Project coefficients (..., p) onto the subspace, which changes the fitted rows as little as possible."""
        return self.origin + coefficients @ self.directions @ self.directions.T
