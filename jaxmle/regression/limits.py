"""Predictors that reach a limit in some rows: no extra zeros in one level, or no overdispersion in another.

The likelihood is finite there, but at infinity along a direction that depends on the response. As in an interior-point
method, a faint barrier stops the climb just short. The fit is then an ordinary maximum, in a resample or a profile too,
and the directions that the barrier alone holds are the limits.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, namespace

# The log-likelihood by which a climb stops short of each limit, and what each row adds to that for its rounding.
_GAP, _GAP_OF_A_ROW = 1e-5, 1e-10
# The barrier sets in around this depth, and is nil in the ordinary range, where it could hide a flat direction.
_ONSET, _POWER = 12.0, 8


def limit_gap(nobs: float) -> float:
    return _GAP + _GAP_OF_A_ROW * nobs


def barrier_weights(X: np.ndarray, counts: Any, gap: float) -> np.ndarray:
    """By leverage, so that a rare level is held as firmly as a common one."""
    return gap * np.einsum("nk,nk->n", X, X) / (len(X) * counts)


def barrier(depth: Array) -> Array:
    """`depth` is minus the logarithm of a row's distance from its limit. Slow growth spares a steep predictor."""
    return _ONSET / _POWER * namespace(depth).log1p((depth / _ONSET) ** _POWER)


class Limits(NamedTuple):
    """In the basis coefficients. Any axis of responses is first."""

    axes: np.ndarray  # a root of the covariance in the directions that the barrier holds, with zero for other columns
    others: np.ndarray  # the projection that leaves those directions out
    drift: np.ndarray  # how the coefficients move while the barrier weakens by a factor of e
    gain: np.ndarray  # the log-likelihood at the limit, less the objective

    @classmethod
    def find(cls, cov: np.ndarray, predictors: list[tuple[slice, np.ndarray, np.ndarray, Any, Any]]) -> "Limits":
        """Each predictor has its span, design, barrier weights, depths, and the depths' slope in the predictor."""
        cov = np.nan_to_num(cov)
        gain, pull, curvature = np.zeros(cov.shape[:-2]), np.zeros(cov.shape[:-1]), np.zeros_like(cov)
        for span, X, weights, depth, rate in predictors:
            ratio = np.nan_to_num(depth).clip(0, 1e30) / _ONSET
            slope = weights * ratio ** (_POWER - 1) / (1 + ratio**_POWER)
            gain += barrier(_ONSET * ratio) @ weights
            pull[..., span] = np.nan_to_num(slope * rate) @ X
            # The likelihood nears its limit exponentially, so its curvature is the slope with which the barrier pulls.
            for k in np.ndindex(gain.shape):
                curvature[k][span, span] = (X.T * slope[k] * np.nan_to_num(rate[k]) ** 2) @ X
        values, vectors = np.linalg.eigh(curvature)
        root = vectors * np.sqrt(values.clip(0))[..., None, :]
        shares, vectors = np.linalg.eigh(root.mT @ cov @ root)
        # The barrier's share of each direction's curvature. Where it holds a steep slope, it loosely holds its origin.
        shares = np.where((shares[..., -1:] > 0.3) & (shares > 1e-3), shares, np.inf)[..., None, :]
        duals = root @ vectors / np.sqrt(shares)
        axes = cov @ duals
        drift = (axes / shares.clip(0.3) @ (axes.mT @ pull[..., None]))[..., 0]
        return cls(axes, np.eye(cov.shape[-1]) - axes @ duals.mT, drift, gain + (drift * pull).sum(-1))

    def mark(self, rows: np.ndarray, values: Any, root: np.ndarray) -> np.ndarray:
        """`values` of `rows @ estimate`, infinite where those go to a limit, and NaN where it leaves them open.

        `root` is that of the covariance given the limits.
        """
        rows = rows / np.abs(rows).max(-1, keepdims=True, initial=np.finfo(float).tiny)
        size = rows.shape[-1]
        spread = np.linalg.norm(rows @ self.axes[..., :size, :], axis=-1)
        drift = (rows @ self.drift[..., :size, None])[..., 0]
        limit = np.where(abs(drift) > 0.1 * np.sqrt(_GAP) * spread, np.copysign(np.inf, drift), np.nan)
        return np.where(spread > np.linalg.norm(rows @ root[..., :size, :], axis=-1), limit, values)
