"""The penalized effects of smooths: their variances, a start for those, and a decomposition of their columns.

Each standard deviation t_j of a predictor's smooths has a row d_j of *penalties*, and effect i has the variance

    v_i = 1 / Σ_j d_ji / t_j².

An effect of `s` has one term in that sum, and an effect of `te` may have one for each margin.
"""

import numpy as np

from jaxmle.covariances.precision import Jet
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.coded import Matrix

# A standard deviation of zero is taken as this, at which the formulas have reached their limits.
_TINY = 1e-30
# Of the correlations of the columns, an eigenvalue below this is taken for zero.
_DEPENDENT = 1e-12
_START_ROUNDS = 8


def effect_scales(sd: Array, penalties: Array) -> Jet:
    """Each effect's root r_i of v_i, with its derivatives in the standard deviations `sd`. Its sign follows theirs.

    With the shares w_ji = v_i d_ji / t_j², the slope in t_j is r w_j / t_j, and the second derivative in t_j and t_l is
    3 r w_j (w_l - [j = l]) / (t_j t_l). Where two of an effect's standard deviations are zero, it is out of the model.
    """
    xp, is_involved = namespace(sd, penalties), penalties > 0
    is_zero = abs(sd) < _TINY
    sd = (sd + 2 * _TINY * is_zero)[:, None]
    precisions = penalties / sd**2
    total = precisions.sum(0)
    sign = (1 - 2 * ((is_involved & (sd < 0)).sum(0) % 2)) * ((is_involved & is_zero[:, None]).sum(0) < 2)
    roots, shares = sign / xp.sqrt(total), precisions / total
    relative = shares / sd

    def curvature(weights: Array) -> Array:
        weighted = 3 * weights * roots * relative
        diagonal = (weighted * (shares - 1) / sd).sum(1)
        return xp.where(np.eye(len(sd), dtype=bool), diagonal, weighted @ relative.T)

    return Jet(roots, roots * relative, curvature)


def diagonal_root(of_triangles: Array, penalties: Array) -> Array:
    """The effects' root as a matrix, from the diagonal matrix of the standard deviations. JAX can differentiate it."""
    return effect_scales(of_triangles.diagonal(), penalties).value * np.eye(penalties.shape[1])


def penalized_root(of_triangles: Jet, penalties: Array) -> Jet:
    """The diagonal root of the effects, from the diagonal root of the standard deviations. Both list all entries."""
    count, width = penalties.shape
    sd_slopes = of_triangles.slopes[:, :: count + 1]
    scales = effect_scales(of_triangles.value[:: count + 1], penalties)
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
