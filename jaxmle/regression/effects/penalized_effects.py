"""The penalized effects of smooths: their variances, a start for those, and a decomposition of their columns.

Each standard deviation t_j of a predictor's smooths has a row d_j of *penalties*, and effect i has the variance

    v_i = 1 / Σ_j p_ji,    where p_ji = d_ji / t_j².

An effect of `s` has one term in that sum, and an effect of `te` may have one for each margin. Where two of its t_j
are zero, v_i has no second derivative, and Newton's method would stall. So it is taken as ε / (Π_j (1 + ε p_ji) - 1),
which is smooth, the same for `s`, and within ε of it for `te`.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.covariances.precision import Jet
from jaxmle.numerics.arrays import Array, Numeric, namespace
from jaxmle.numerics.coded import Matrix

# ε as a share of an effect's sampling variance, which is about the most that it changes a log-likelihood by.
_FLOOR = 1e-7
# A standard deviation of zero is taken as this share of the root of ε, at which the formulas have reached their limits.
_TINY = 1e-25
_ROUNDING = 1e-12
# Of the correlations of the columns, an eigenvalue below this is taken for zero.
_DEPENDENT = 1e-12
_START_ROUNDS = 8


class Roughness(NamedTuple):
    """The `penalties` (variances, effects) of a predictor's smooths, and the ε of their formula.

    The `floor` is ε over the square of a `unit`, which is about the error with which one row measures the predictor.
    """

    penalties: Array
    floor: Numeric

    @classmethod
    def of(cls, penalties: np.ndarray, nrows: int) -> "Roughness":
        return cls(penalties, np.float64(_FLOOR / nrows))

    def scales(self, sd: Array, unit: Numeric) -> Jet:
        """Each effect's root r_i of v_i, with its derivatives in the standard deviations `sd`, whose signs it follows.

        Let b_j = ε p_j / (1 + ε p_j), and let w_j = b_j (1 + v / ε) be the share of p_j in the precision. The slope in
        t_j is r w_j / t_j. The second derivative is 3 r w_j (w_j - 1) / t_j² in t_j, and r w_j (3 w_l - 2 b_l) /
        (t_j t_l) in t_j and t_l.
        """
        xp, floor = namespace(sd, self, unit), self.floor * unit**2
        tiny = _TINY * xp.sqrt(floor)
        sd = (sd + 2 * tiny * (abs(sd) < tiny))[:, None]
        ratios = self.penalties * (floor / sd**2)
        total, bounded = xp.expm1(xp.log1p(ratios).sum(0)), ratios / (1 + ratios)
        sign = 1 - 2 * (((self.penalties > 0) & (sd < 0)).sum(0) % 2)
        roots, shares = sign * xp.sqrt(floor / total), bounded * (1 + 1 / total)
        slopes = roots * shares / sd

        def curvature(weights: Array) -> Array:
            excess = xp.where(abs(shares - 1) < _ROUNDING, 0.0, shares - 1)
            across = weights * slopes @ ((3 * shares - 2 * bounded) / sd).T
            return xp.where(np.eye(len(sd), dtype=bool), 3 * (weights * slopes * excess / sd).sum(1), across)

        return Jet(roots, slopes, curvature)

    def root(self, of_triangles: Array, unit: Numeric) -> Array:
        """The effects' root, from the diagonal matrix of the standard deviations. JAX can differentiate it."""
        return self.scales(of_triangles.diagonal(), unit).value * np.eye(self.penalties.shape[1])

    def expand(self, of_triangles: Jet, unit: Numeric) -> Jet:
        """The same with its derivatives. Both matrices list all their entries."""
        count, width = self.penalties.shape
        sd_slopes, scales = of_triangles.slopes[:, :: count + 1], self.scales(of_triangles.value[:: count + 1], unit)
        square = lambda diagonal: (diagonal[..., None] * np.eye(width)).reshape(*diagonal.shape[:-1], -1)

        def curvature(weights: Array) -> Array:
            assert scales.curvature is not None
            total = sd_slopes @ scales.curvature(weights[:: width + 1]) @ sd_slopes.T
            if of_triangles.curvature is None:
                return total
            return total + of_triangles.curvature((scales.slopes @ weights[:: width + 1] * np.eye(count)).ravel())

        return Jet(square(scales.value), square(sd_slopes @ scales.slopes), curvature)


def likely_variances(gram: np.ndarray, scores: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Rough estimates of the t_j² (responses, variances), from Z'Z and Z'y (responses, effects) for rows of variance 1.

    At a maximum, the squares of the standardized effects add up to their degrees of freedom. Each round multiplies a
    variance by the ratio of the two (MacKay, 1992). It begins with rough curves, so as to miss no fine detail.
    """
    variances = np.full((len(scores), len(penalties)), 1e3)
    for _ in range(_START_ROUNDS):
        precisions = penalties / variances[..., None]
        roots = precisions.sum(1) ** -0.5
        inverse = np.linalg.inv(np.eye(len(gram)) + roots[..., None] * gram * roots[:, None])
        shares, effects = precisions * roots[:, None] ** 2, inverse @ (roots * scores)[..., None]
        freedom = shares @ (1 - np.diagonal(inverse, 0, 1, 2))[..., None]
        variances = (variances * (shares @ effects**2 / freedom.clip(1e-12))[..., 0]).clip(1e-12, 1e9)
    return variances


class DenseQR:
    """A stand-in for `LevelQR` for the penalized `columns` (effects, rows) of smooths, which are all of one level.

    R comes from the eigenvectors of Z'Z. It is not triangular, and has a zero row for each dependence among them.
    """

    count = 1

    def __init__(self, columns: np.ndarray, penalties: np.ndarray) -> None:
        self.columns, self.penalties, self.gram = columns, penalties, columns @ columns.T
        lengths = np.sqrt(self.gram.diagonal() + (self.gram.diagonal() == 0))
        values, vectors = np.linalg.eigh(self.gram / lengths / lengths[:, None])
        is_kept = values > _DEPENDENT
        roots = np.sqrt(np.where(is_kept, values, 1.0))[:, None]
        self.rank, self.triangle = int(is_kept.sum()), (is_kept[:, None] * roots * vectors.T * lengths)[:, None]
        self._inverse = is_kept[:, None] / roots * vectors.T / lengths  # Q' is this times Z'

    def coordinates(self, others: Matrix) -> np.ndarray:
        return (self._inverse @ (self.columns @ others))[:, None]

    def split(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coordinates = self.coordinates(others)
        return coordinates, others - self.columns.T @ (self._inverse.T @ coordinates[:, 0])

    def covariance(self, coordinates: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """A start for the t_j², as diagonal matrices, given Q'y and the residual `variance` of each response."""
        unit = np.sqrt(variance.clip(np.finfo(float).tiny))[:, None]
        relative = likely_variances(self.gram, coordinates[:, 0].T @ self.triangle[:, 0] / unit, self.penalties)
        return (relative * variance[:, None])[..., None] * np.eye(len(self.penalties))
