"""Denominator degrees of freedom: how well the coefficients' covariance is itself known.

Both methods describe that by `spread` (..., k, p, p): to first order, the covariance's error is the sum of these k
matrices, each times an independent standard normal.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmle.models.lmm.information import adjust_covariance
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.lmm.reduction import Reduction


@dataclass(frozen=True)
class Satterthwaite:
    cov: np.ndarray
    spread: np.ndarray

    def each(self, rows: np.ndarray) -> np.ndarray:
        variance = ((rows @ self.cov) * rows).sum(axis=-1)
        rows = rows[..., None, :, :]
        with np.errstate(invalid="ignore"):
            return 2 / np.square(((rows @ self.spread) * rows).sum(axis=-1) / variance[..., None, :]).sum(axis=-2)

    def joint(self, rows: np.ndarray) -> tuple[Any, Any]:
        """Fai and Cornelius: match the mean of F to that of its independent components' t^2."""
        rows = rows / np.abs(rows).max()
        # The singular vectors of a root stay accurate where the rows' units differ greatly.
        directions = np.linalg.svd(rows @ _root(self.cov), full_matrices=False)[0]
        df = self.each(directions.mT @ rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            matched = 2 + rows.shape[-2] / (1 / (df - 2)).sum(axis=-1)
        smallest = df.min(axis=-1)
        equal = df.max(axis=-1) - smallest < 1e-6
        return np.where(equal, smallest, np.where(smallest <= 2, 2.0, matched)), 1.0


@dataclass(frozen=True)
class KenwardRoger(Satterthwaite):
    """For one hypothesis, Satterthwaite's formula with the expected information."""

    def joint(self, rows: np.ndarray) -> tuple[Any, Any]:
        q, root = rows.shape[-2], _root(self.cov)
        if q == 1:
            return self.each(rows / np.abs(rows).max())[..., 0], 1.0
        whitened = np.linalg.solve(root.mT, np.linalg.qr((rows @ root).mT)[0])[..., None, :, :]
        errors = whitened.mT @ self.spread @ whitened
        a1, a2 = np.square(np.linalg.trace(errors)).sum(axis=-1), np.square(errors).sum(axis=(-3, -2, -1))
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        b = (a1 + 6 * a2) / (2 * q) / (3 * q + 2 * (1 - g))
        inverse_mean, rest = 1 - a2 / q, 1 - (q + 2 - g) * b
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = (1 + g * b) * (inverse_mean / (1 - (q - g) * b)) ** 2
            df = 4 + (q + 2) * rest / (ratio - rest)
            scale = df * inverse_mean / (df - 2)
        # An exact F on 2 or 4 degrees of freedom has no mean or variance to match: the formulas are 0 / 0.
        is_exact = np.abs(a1 - q * a2) < 1e-6 * a1
        return np.where(is_exact, 2 * q / a2, df), np.where(is_exact, 1.0, scale)


def _root(cov: np.ndarray) -> np.ndarray:
    """A failed fit gets the identity, and its NaN from `spread`."""
    return np.linalg.cholesky(np.where(np.isnan(cov), np.eye(cov.shape[-1]), cov))


def kenward_roger(reduction: Reduction, maximum: Maximum) -> tuple[np.ndarray, KenwardRoger]:
    """The adjusted covariance of the coefficients, and the degrees of freedom that go with it."""
    size, batch = reduction.layout.size, np.shape(maximum.variance)
    variance = np.where(np.isnan(maximum.variance_spread[..., -1]), np.nan, maximum.variance).ravel()
    root = np.nan_to_num(maximum.root.reshape(len(variance), size, size) / np.sqrt(variance)[:, None, None])
    results = adjust_covariance(reduction, root @ root.mT)
    adjusted, cov, spread = ((part.T * variance).T.reshape(*batch, *part.shape[1:]) for part in results)
    return adjusted, KenwardRoger(cov, spread)
