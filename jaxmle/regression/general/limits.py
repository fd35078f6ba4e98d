"""Predictors that reach a limit in some rows: no extra zeros in one level, or no overdispersion in another.

The likelihood is finite there, but at infinity along a direction that depends on the response. As in an interior-point
method, a faint barrier stops the climb just short. The fit is then an ordinary maximum, in a resample or a profile too,
and the directions that the barrier alone holds are the limits.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, namespace

# The log-likelihood by which a climb stops short of each limit, and what each row adds to that for its rounding.
_GAP, _GAP_OF_A_ROW = 1e-5, 1e-10
# The barrier sets in around this depth, and is nil in the ordinary range, where it could hide a flat direction.
_ONSET, _POWER = 12.0, 8


def limit_gap(nobs: float) -> float:
    """The log-likelihood by which a fit to `nobs` rows stops short of a limit."""
    return _GAP + _GAP_OF_A_ROW * nobs


def barrier_weights(X: np.ndarray, counts: Numeric, gap: float) -> np.ndarray:
    """Each row's weight in the barrier of a predictor whose design is `X`. `counts` are the frequency weights.

    The weights follow the leverages, so that a rare level is held as firmly as a common one.
    """
    return gap * np.einsum("nk,nk->n", X, X) / (len(X) * counts)


def barrier(depth: Array) -> Array:
    """The barrier at `depth`, which is minus the logarithm of a row's distance from its limit.

    It grows only logarithmically, so that it hardly biases a steep predictor.
    """
    return _ONSET / _POWER * namespace(depth).log1p((depth / _ONSET) ** _POWER)


class BarrierRows(NamedTuple):
    """The rows of one predictor that has a barrier, at the fitted coefficients."""

    span: slice  # the predictor's coordinates
    design: np.ndarray  # (rows, coefficients)
    weights: np.ndarray  # (rows,): in the barrier
    depth: np.ndarray  # (..., rows)
    rate: np.ndarray  # (..., rows): the slope of `depth` in the predictor


class Limits(NamedTuple):
    """The directions, among a fit's coordinates, in which it runs to a limit. Any axis of responses is first."""

    axes: np.ndarray  # a root of the covariance in the directions that the barrier holds, with zero for other columns
    others: np.ndarray  # the projection that leaves those directions out
    drift: np.ndarray  # how the coefficients move while the barrier weakens by a factor of e
    gain: np.ndarray  # the log-likelihood at the limit, less the objective

    @classmethod
    def find(cls, cov: np.ndarray, predictors: list[BarrierRows]) -> "Limits":
        """Find the directions that owe their curvature to the barrier, given the covariance (..., size, size)."""
        cov = np.nan_to_num(cov)
        gain, gradient, curvature = np.zeros(cov.shape[:-2]), np.zeros(cov.shape[:-1]), np.zeros_like(cov)
        for span, X, weights, depth, rate in predictors:
            ratio = np.nan_to_num(depth).clip(0, 1e30) / _ONSET
            slope = weights * ratio ** (_POWER - 1) / (1 + ratio**_POWER)
            gain += barrier(_ONSET * ratio) @ weights
            gradient[..., span] = np.nan_to_num(slope * rate) @ X
            # The likelihood nears its limit exponentially, so its curvature equals the slope of the barrier.
            for k in np.ndindex(gain.shape):
                curvature[k][span, span] = (X.T * slope[k] * np.nan_to_num(rate[k]) ** 2) @ X
        values, vectors = np.linalg.eigh(curvature)
        root = vectors * np.sqrt(values.clip(0))[..., None, :]
        shares, vectors = np.linalg.eigh(root.mT @ cov @ root)
        # The barrier's share of each direction's curvature. Where it holds a steep slope, it loosely holds its origin.
        shares = np.where((shares[..., -1:] > 0.3) & (shares > 1e-3), shares, np.inf)[..., None, :]
        duals = root @ vectors / np.sqrt(shares)
        axes = cov @ duals
        drift = (axes / shares.clip(0.3) @ (axes.mT @ gradient[..., None]))[..., 0]
        return cls(axes, np.eye(cov.shape[-1]) - axes @ duals.mT, drift, gain + (drift * gradient).sum(-1))

    def mark(self, rows: np.ndarray, values: Numeric, root: np.ndarray) -> np.ndarray:
        """Return the `values` of the linear combinations `rows @ estimate`, with those that reach a limit replaced.

        One that runs to the limit becomes infinite, and one that the limit leaves undetermined becomes NaN. `root` is a
        root of the covariance given the limits.
        """
        rows = rows / np.abs(rows).max(-1, keepdims=True, initial=np.finfo(float).tiny)
        size = rows.shape[-1]
        spread = np.linalg.norm(rows @ self.axes[..., :size, :], axis=-1)
        drift = (rows @ self.drift[..., :size, None])[..., 0]
        limit = np.where(abs(drift) > 0.1 * np.sqrt(_GAP) * spread, np.copysign(np.inf, drift), np.nan)
        return np.where(spread > np.linalg.norm(rows @ root[..., :size, :], axis=-1), limit, values)
