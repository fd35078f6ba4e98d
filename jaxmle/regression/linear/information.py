"""The expected information of a linear mixed model whose residuals have one variance, and which variances it hides.

The parameters are the entries of the effects' covariance over sigma², and lastly log sigma². Write V_k for the
derivative of V in an entry. Let P be V⁻¹ for ML, and V⁻¹ - V⁻¹X (X'V⁻¹X)⁻¹ X'V⁻¹ for REML. The expected information
(Harville, 1977) is

    tr(P V_k P V_l) / 2  between entries,    tr(P V_k) / 2  with log sigma²,    and    dof / 2  for log sigma².

V is linear in the entries. So tr(P V_k) is the slope, and -tr(P V_k P V_l) the Hessian, of log det V, plus log det
X'V⁻¹X for REML. A `GramExpansion` has both, and no n x n matrix is needed.
"""

from collections.abc import Sequence

import numpy as np

from jaxmle.covariances.precision import Jet, root_of
from jaxmle.regression.effects.prior import Covariance, Prior, Varying
from jaxmle.regression.linear.gaussian import GramExpansion, GramSource, invert

# A direction has no information if it has less than this, with each parameter's scaled to at most 1.
FLAT = 1e-10


def linear_prior(covariances: Sequence[Covariance], psi: np.ndarray) -> Prior:
    """The prior at the definite covariance `psi`, in coordinates that add to the entries of that covariance.

    A unit of an entry's coordinate is the product of its two standard deviations.
    """
    size = -min(covariance.from_end.start for covariance in covariances)
    prior = Prior.at(covariances, np.zeros(size), psi)
    roots = list(prior.roots)
    for k, covariance in enumerate(covariances):
        if covariance.triangles and covariance.axis is not None:
            width, span = covariance.triangles.size, slice(covariance.axis, covariance.axis + covariance.triangles.size)
            units = covariance.triangles.root(np.eye(covariance.triangles.count), np.eye(width))
            sd = np.sqrt(psi.diagonal()[span])
            jet = Jet(psi[span, span].ravel(), (np.maximum(units, units.mT) * sd * sd[:, None]).reshape(len(units), -1))
            roots[k] = Varying(roots[k].span, covariance.of_effects(root_of(jet, width), sd.min()))
    return prior._replace(roots=roots)


def expected_information(expansion: GramExpansion, p: int, dof: float, reml: bool) -> tuple[np.ndarray, np.ndarray]:
    """The information, from an expansion at a `linear_prior`, and a scale for each parameter.

    The scale is about the root of the information that the parameter would have if the `p` fixed effects took none.
    """
    inverse = invert(expansion.gram[:p, :p])[1]
    relative_slopes = inverse @ expansion.gram_slopes[:, :p, :p]
    traces = np.einsum("iab,jba->ij", relative_slopes, relative_slopes)
    hessian = expansion.curvature(reml * np.pad(inverse, (0, len(expansion.gram) - p))) - reml * traces
    slopes = expansion.logdet_slopes + reml * np.trace(relative_slopes, 0, 1, 2)
    information = np.block([[-hessian, slopes[:, None]], [slopes[None], np.full((1, 1), dof)]]) / 2
    return information, np.sqrt(abs(information.diagonal()) + np.r_[traces.diagonal(), 0] + FLAT**2)


def unidentified(
    source: GramSource, covariances: Sequence[Covariance], psi: np.ndarray, dof: float, reml: bool
) -> np.ndarray:
    """Mark the parameters that take part in a direction without information, whatever the response.

    The `source` holds X alone, and the information is taken at the covariance `psi`.
    """
    prior = linear_prior(covariances, psi)
    expansion = source.expand(np.zeros(prior.size), prior)
    information, scale = expected_information(expansion, len(expansion.gram), dof, reml)
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return np.square(vectors[:, values < FLAT]).sum(axis=1) > 1e-6
